-- Every way to write a tracked table.  Each result can be checked by hand, and sc_verify
-- compares it with the query.
\pset null NULL
CREATE TABLE posts (id int PRIMARY KEY);
INSERT INTO posts VALUES (1), (2), (3);
CREATE TABLE comments (
    id int PRIMARY KEY,
    post int REFERENCES posts ON DELETE CASCADE ON UPDATE SET NULL,
    score int, deleted boolean DEFAULT false, spam boolean DEFAULT false, body text);
INSERT INTO comments (id, post, score) VALUES (1, 1, 10), (2, 1, NULL), (3, 2, NULL);
CALL sc_track('counts', $$
    SELECT post, count(*) AS n, count(score) AS scored, sum(score), avg(score),
           count(*) FILTER (WHERE score > 5) AS good
    FROM comments WHERE NOT deleted AND NOT spam GROUP BY post $$);
CALL sc_track('total', 'SELECT count(*), sum(score) FROM comments');

-- The query's names, types and NULLs
SELECT attname, atttypid::regtype FROM pg_attribute WHERE attrelid = 'counts'::regclass AND attnum > 0;
SELECT * FROM counts ORDER BY post;

CREATE VIEW summary AS
SELECT (SELECT string_agg(format('%s: %s rows, %s', coalesce(post::text, 'NULL'), n,
                                 coalesce(sum::text, 'NULL')), '; ' ORDER BY post) FROM counts) AS counts,
       (SELECT count FROM total) AS total,
       (SELECT count(*) FROM sc_verify('counts')) + (SELECT count(*) FROM sc_verify('total')) AS wrong;
\pset tuples_only on
\pset format unaligned

-- Two flags, then a move to another group with a new amount
UPDATE comments SET deleted = true, spam = true WHERE id = 1;
TABLE summary;
UPDATE comments SET deleted = false WHERE id = 1;
TABLE summary;
UPDATE comments SET spam = false, post = 2, score = 7 WHERE id = 1;
TABLE summary;
DELETE FROM comments WHERE id = 1;
TABLE summary;

-- COPY, ON CONFLICT, MERGE and a writable CTE
COPY comments (id, post, score) FROM stdin;
4	3	1
5	3	2
\.
TABLE summary;
INSERT INTO comments (id, post, score) VALUES (4, 1, 100), (6, 1, 5)
ON CONFLICT (id) DO UPDATE SET score = excluded.score;
INSERT INTO comments (id, post, score) VALUES (4, 1, 1000) ON CONFLICT DO NOTHING;
TABLE summary;
MERGE INTO comments USING (VALUES (2), (5), (7)) s (i) ON id = i
WHEN MATCHED AND i = 2 THEN DELETE
WHEN MATCHED THEN UPDATE SET post = 2
WHEN NOT MATCHED THEN INSERT (id, post, score) VALUES (i, 1, 3);
TABLE summary;
WITH gone AS (DELETE FROM comments WHERE id = 7 RETURNING *)
INSERT INTO comments (id, post, score) SELECT 8, 3, score FROM gone;
TABLE summary;

-- Foreign-key actions
DELETE FROM posts WHERE id = 2;
UPDATE posts SET id = 30 WHERE id = 3;
TABLE summary;

-- Triggers that change the row, skip it, or write the table again
CREATE FUNCTION meddle() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF TG_WHEN = 'BEFORE' THEN
        NEW.score := NEW.score * 2;
        RETURN CASE WHEN NEW.id <> 13 THEN NEW END;
    END IF;
    RAISE NOTICE 'post 1 has % comments', (SELECT n FROM counts WHERE post = 1);
    UPDATE comments SET score = score + 1 WHERE id = NEW.id;
    RETURN NULL;
END $$;
CREATE TRIGGER a BEFORE INSERT ON comments FOR EACH ROW EXECUTE FUNCTION meddle();
CREATE TRIGGER b AFTER INSERT ON comments FOR EACH ROW EXECUTE FUNCTION meddle();
INSERT INTO comments (id, post, score) VALUES (12, 1, 10), (13, 1, 1000);
TABLE summary;
DROP FUNCTION meddle CASCADE;

-- A failed statement and a savepoint count nothing.
BEGIN;
INSERT INTO comments (id, post) VALUES (20, 1);
SAVEPOINT s;
INSERT INTO comments (id, post) VALUES (21, 1), (20, 1);
ROLLBACK TO s;
TABLE summary;
ROLLBACK;

-- An UPDATE that changes nothing tracked writes no counter row.
CREATE TABLE before AS SELECT ctid AS place FROM counts_buckets;
UPDATE comments SET body = 'edited', score = score;
SELECT count(*) FROM counts_buckets WHERE ctid NOT IN (TABLE before);

-- Compaction removes emptied groups.
SELECT count(DISTINCT post) FROM counts_buckets;
SET client_min_messages = warning;
CALL sc_compact('counts');
RESET client_min_messages;
SELECT post, sc_rows FROM counts_buckets ORDER BY 1;

-- TRUNCATE: rolled back, direct and by CASCADE.  Other counters are untouched.
SELECT sc_increment('bystander');
BEGIN;
INSERT INTO comments (id, post, score) VALUES (30, 1, 1);
TRUNCATE comments;
TABLE summary;
ROLLBACK;
TABLE summary;
BEGIN;
INSERT INTO comments (id, post, score) VALUES (30, 1, 1);
TRUNCATE comments;
INSERT INTO comments (id, post, score) VALUES (31, 1, 2);
COMMIT;
TABLE summary;
TRUNCATE posts CASCADE;
TABLE summary;
TABLE total;
SELECT sc_reset('bystander');

-- The view itself takes no writes.
INSERT INTO counts (post, n) VALUES (1, 1);
UPDATE counts SET n = 0;
DELETE FROM total;

-- Groups are as GROUP BY has them.
CREATE TABLE odd (a text, b text, v numeric);
CALL sc_track('by_text', 'SELECT a, b, count(*) FROM odd GROUP BY a, b');
CALL sc_track('by_number', 'SELECT v, count(*), sum(v) FROM odd GROUP BY v');
INSERT INTO odd VALUES (NULL, NULL, 1.0), ('', NULL, 1.00), ('NULL', NULL, NULL), (NULL, NULL, 1);
INSERT INTO odd VALUES ('a:b', 'c', NULL), ('a', 'b:c', NULL), (NULL, NULL, 1.000);
SELECT quote_nullable(a), b, count FROM by_text ORDER BY a COLLATE "C";
SELECT v = 1, count, sum = 4 FROM by_number ORDER BY 1;

-- A row that cannot be counted fails its own statement.
CALL sc_track('by_inverse', 'SELECT 1 / v AS inverse, count(*) FROM odd GROUP BY 1');
INSERT INTO odd (v) VALUES (0);
INSERT INTO odd (v) VALUES ('NaN');
INSERT INTO odd (a) VALUES (repeat('x', 2001));
SELECT sum(count) FROM by_text;

-- inserts_only keeps its history.
CREATE TABLE readings (sensor int, value numeric);
INSERT INTO readings VALUES (1, 5), (1, 2);
CALL sc_track('seen', $$
    SELECT sensor, count(*), min(value), max(value), sc_merge(value::sc_stats) AS stats
    FROM readings GROUP BY sensor $$, inserts_only => true);
INSERT INTO readings VALUES (1, 11);
UPDATE readings SET value = 100;
DELETE FROM readings;
TRUNCATE readings;
SET client_min_messages = warning;
CALL sc_compact('seen');
SELECT sensor, count, min, max, sc_avg(stats) = 6 FROM seen;
SELECT * FROM sc_verify('seen');
SELECT sc_repair('seen');

SELECT sc_untrack('seen');
DROP TABLE posts, comments, before, odd, readings CASCADE;
