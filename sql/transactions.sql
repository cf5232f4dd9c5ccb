-- A transaction reads its own increments, which commit or roll back with it.
SELECT sc_increment('k', 1);
BEGIN;
SELECT sc_increment('k', 10), sc_increment('new', 10);
SELECT key, total, sc_total(key) FROM sc_counters ORDER BY key;
ROLLBACK;
SELECT key, total FROM sc_counters;

-- Savepoints: rolled back to more than once, released, and released into one that is
-- then rolled back.
BEGIN;
SELECT sc_increment('k', 10);
SAVEPOINT a;
SELECT sc_increment('k', 2000);
ROLLBACK TO a;
SELECT sc_increment('k', 3000);
SAVEPOINT b;
SELECT sc_increment('k', 4000), sc_increment('new');
RELEASE b;
SELECT sc_total('k');
ROLLBACK TO a;
SAVEPOINT c;
SELECT sc_increment('k', 100);
COMMIT;
SELECT key, total FROM sc_counters;

-- A reset takes the transaction's own increments too, and can be rolled back.
BEGIN;
SELECT sc_increment('k', 1000);
SAVEPOINT a;
SELECT sc_reset('k');
SELECT count(*) FROM sc_counters;
SELECT sc_increment('k', 5);
SELECT sc_total('k');
ROLLBACK TO a;
SELECT sc_total('k');
SAVEPOINT b;
DELETE FROM sc_counters RETURNING key, total;
RELEASE b;
SELECT sc_increment('k', 7), sc_increment('brief', 2);
SELECT sc_reset('brief');
COMMIT;
SELECT key, total FROM sc_counters;

-- So with TRUNCATE.
BEGIN;
SELECT sc_increment('k', 10);
SAVEPOINT a;
TRUNCATE sc_buckets;
SELECT sc_total('k');
ROLLBACK TO a;
COMMIT;
SELECT sc_total('k');
BEGIN;
SELECT sc_increment('k', 10);
TRUNCATE sc_buckets;
SELECT sc_increment('after');
COMMIT;
SELECT key, total FROM sc_counters;
-- A table truncated twice in a transaction keeps its file the second time.
BEGIN;
TRUNCATE sc_buckets;
SELECT sc_increment('k');
TRUNCATE sc_buckets;
COMMIT;
SELECT count(*) FROM sc_counters;

-- Commands that rewrite the table or its index lose nothing.
BEGIN;
SELECT sc_increment('k', 3);
SAVEPOINT a;
ALTER TABLE sc_buckets ALTER total SET STATISTICS -1;
SELECT sc_total('k');
ROLLBACK TO a;
REINDEX TABLE sc_buckets;
ALTER TABLE sc_buckets SET UNLOGGED;
ALTER TABLE sc_buckets SET LOGGED;
COMMIT;
SELECT sc_reset('k');

-- EXCEPTION blocks: only the even numbers are kept.
DO $$
BEGIN
    FOR i IN 1..10 LOOP
        BEGIN
            PERFORM sc_increment('k', i);
            PERFORM 1 / (1 - i % 2);
        EXCEPTION WHEN division_by_zero THEN
            PERFORM sc_increment('failures');
        END;
    END LOOP;
END $$;
SELECT sc_reset('k') AS evens, sc_reset('failures') AS failures;

-- A hundred nested blocks, of which the innermost forty are undone together.
CREATE FUNCTION nest(depth int) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM sc_increment('k');
    IF depth < 100 THEN PERFORM nest(depth + 1); END IF;
    IF depth = 61 THEN RAISE 'undo'; END IF;
EXCEPTION WHEN raise_exception THEN
END $$;
SELECT nest(1);
SELECT sc_reset('k');
DROP FUNCTION nest;

-- A procedure that commits, also from inside a loop over the view.
CREATE PROCEDURE batches() LANGUAGE plpgsql AS $$
DECLARE
    counter record;
BEGIN
    PERFORM sc_increment('a', 1);
    COMMIT;
    PERFORM sc_increment('a', 20);
    ROLLBACK;
    PERFORM sc_increment('b', 300);
    FOR counter IN SELECT * FROM sc_counters ORDER BY key LOOP
        PERFORM sc_increment('sum', counter.total);
        COMMIT AND CHAIN;
    END LOOP;
END $$;
CALL batches();
SELECT key, total FROM sc_counters ORDER BY key;
DROP PROCEDURE batches;
TRUNCATE sc_buckets;

-- A held cursor runs at COMMIT, and its increments count.
BEGIN;
DECLARE held CURSOR WITH HOLD FOR SELECT sc_increment('k') FROM generate_series(1, 3);
COMMIT;
CLOSE held;
SELECT sc_reset('k');

-- An increment was allowed when it was made.
BEGIN;
SELECT sc_increment('k');
SET TRANSACTION READ ONLY;
COMMIT;
SELECT sc_reset('k');

-- Within a statement the view stands still, as a table would.
BEGIN;
INSERT INTO sc_counters (key, total) VALUES ('a', 1), ('b', 2);
INSERT INTO sc_counters (key, total) SELECT key || '+', total FROM sc_counters;
INSERT INTO sc_counters (key, total)
SELECT 'a', (SELECT total FROM sc_counters WHERE key = k) FROM unnest('{a,a,a}'::text[]) AS k;
SELECT key, total FROM sc_counters ORDER BY key;
-- Move one key's count to another, and add to a key while draining it.
WITH moved AS (DELETE FROM sc_counters WHERE key = 'a' RETURNING total)
INSERT INTO sc_counters (key, total) SELECT 'b', total FROM moved;
WITH drained AS (DELETE FROM sc_counters WHERE key = 'b' RETURNING key, total)
INSERT INTO sc_counters (key, total) SELECT key, total * 10 FROM drained;
-- A join that matches a key twice removes it, and returns it, once.
DELETE FROM sc_counters USING (VALUES ('a+'), ('a+')) AS v (k) WHERE key = k RETURNING key, total;
COMMIT;
SELECT key, total FROM sc_counters ORDER BY key;
DELETE FROM sc_counters USING (VALUES ('b+'), ('b+')) AS v (k) WHERE key = k RETURNING key, total;
TRUNCATE sc_buckets;
