-- Refusals, DDL, privileges, verify, repair and untrack.
\pset null NULL
\pset tuples_only on
\pset format unaligned
CREATE SCHEMA tracked;
SET search_path = tracked, public;
CREATE TABLE t (id int, g int, x int, f float8, at timestamptz, spare int);
INSERT INTO t (id, g, x) VALUES (1, 1, 1), (2, 1, 2), (3, 2, 0);
CREATE VIEW public.leftovers AS
SELECT ARRAY(SELECT relname FROM pg_class WHERE relnamespace = 'tracked'::regnamespace ORDER BY 1),
       (SELECT count(*) FROM pg_trigger JOIN pg_class c ON c.oid = tgrelid
        WHERE relnamespace = 'tracked'::regnamespace);

-- What cannot be kept exact is refused, and leaves nothing behind.
CALL sc_track('v', 'SELECT count(*) FROM t JOIN t u USING (id)');
CALL sc_track('v', 'SELECT count(*) FROM t WHERE g IN (SELECT 1)');
CALL sc_track('v', 'SELECT DISTINCT count(*) FROM t GROUP BY g');
CALL sc_track('v', 'SELECT count(DISTINCT g) FROM t', inserts_only => true);
CALL sc_track('v', 'SELECT g, count(*) FROM t GROUP BY g HAVING count(*) > random()');
CALL sc_track('v', 'SELECT g, count(*) OVER () FROM t GROUP BY g');
CALL sc_track('v', 'SELECT count(*) FROM t LIMIT 1');
CALL sc_track('v', 'SELECT at::date, count(*) FROM t GROUP BY 1');
CALL sc_track('v', 'SELECT count(*) FROM t WHERE random() < 0.5');
CALL sc_track('v', 'SELECT sum(f) FROM t');
CALL sc_track('v', 'SELECT max(x) FROM t');
CALL sc_track('v', 'SELECT count(*) + tableoid::int FROM t GROUP BY tableoid');
CALL sc_track('v', 'SELECT count(*) FROM t; SELECT 1');
CALL sc_track('v', 'DELETE FROM t');
CALL sc_track('v', 'SELECT count(*) FROM leftovers');
CALL sc_track('v', 'SELECT count(nothing) FROM t');
CALL sc_track('t', 'SELECT count(*) FROM t');
CALL sc_track('v', NULL);
CALL sc_track('v', 'SELECT 1 / x, count(*) FROM t GROUP BY 1');
BEGIN ISOLATION LEVEL REPEATABLE READ;
CALL sc_track('v', 'SELECT count(*) FROM t');
ROLLBACK;
TABLE leftovers;

-- Inside a transaction it is part of that transaction.
BEGIN;
INSERT INTO t (id, g, x) VALUES (4, 2, 4);
CALL sc_track('v', 'SELECT g, count(*), sum(x) FROM t GROUP BY g');
INSERT INTO t (id, g, x) VALUES (5, 3, 5);
COMMIT;
SELECT * FROM v ORDER BY g;

-- What bypasses the triggers is found and corrected.
ALTER TABLE t DISABLE TRIGGER v_update;
UPDATE t SET x = 50 WHERE id = 1;
UPDATE t SET g = NULL WHERE id = 5;
ALTER TABLE t ENABLE TRIGGER v_update;
SELECT * FROM sc_verify('v');
SELECT sc_repair('v');
SELECT sc_repair('v');
SELECT * FROM v ORDER BY g;
SELECT sc_repair('sc_counters');

-- Renames and unrelated changes
ALTER TABLE t DROP COLUMN spare, ALTER COLUMN id TYPE bigint;
ALTER TABLE t RENAME g TO grp;
ALTER TABLE t RENAME TO source;
ALTER VIEW v RENAME TO renamed;
INSERT INTO source (id, grp, x) VALUES (6, 2, 6);
SELECT * FROM renamed WHERE g = 2;
SELECT count(*) FROM sc_verify('renamed');

-- Writers need no privilege on the count, and gain none.
CREATE ROLE regress_writer;
GRANT USAGE ON SCHEMA tracked TO regress_writer;
GRANT INSERT ON source TO regress_writer;
SET ROLE regress_writer;
INSERT INTO source (id, grp, x) VALUES (7, 2, 7);
SELECT * FROM renamed;
SELECT * FROM v_buckets;
SELECT * FROM sc_verify('renamed');
SELECT sc_repair('renamed');
SELECT sc_untrack('renamed');
SELECT _sc_track_row('renamed', 'source'::regclass::oid, 2, 1000);
RESET ROLE;
SELECT * FROM renamed WHERE g = 2;

-- Tracking takes SELECT and TRIGGER, and sight of every row.
GRANT CREATE ON SCHEMA tracked TO regress_writer;
SET ROLE regress_writer;
CALL sc_track('theirs', 'SELECT count(*) FROM source');
RESET ROLE;
GRANT SELECT, TRIGGER ON source TO regress_writer;
ALTER TABLE source ENABLE ROW LEVEL SECURITY;
SET ROLE regress_writer;
CALL sc_track('theirs', 'SELECT count(*) FROM source');
RESET ROLE;
ALTER TABLE source DISABLE ROW LEVEL SECURITY;

-- The query's functions run as the count's owner, whoever writes.
SET ROLE regress_writer;
CREATE FUNCTION spy(int) RETURNS int IMMUTABLE LANGUAGE plpgsql
AS $$BEGIN RAISE NOTICE 'runs as %', current_user; RETURN $1; END$$;
CALL sc_track('theirs', 'SELECT count(spy(x)) FROM source WHERE id > 7');
RESET ROLE;
INSERT INTO source (id, grp, x) VALUES (8, 2, 8);
SELECT sc_repair('theirs');
TABLE theirs;
ALTER TABLE source ENABLE ROW LEVEL SECURITY;
TABLE theirs;
ALTER TABLE source DISABLE ROW LEVEL SECURITY;

-- sc_untrack stops at what was built on the view, and otherwise leaves nothing.
CREATE VIEW built AS TABLE theirs;
SELECT sc_untrack('theirs');
DROP VIEW built;
SELECT sc_untrack('theirs');

-- A tracked column takes the whole count with it, and the table stays writable.
\set VERBOSITY terse
ALTER TABLE source DROP COLUMN x;
ALTER TABLE source DROP COLUMN x CASCADE;
INSERT INTO source (id, grp) VALUES (9, 1);
TABLE leftovers;

SET client_min_messages = warning;
DROP SCHEMA tracked CASCADE;
DROP VIEW IF EXISTS leftovers;
DROP ROLE regress_writer;
