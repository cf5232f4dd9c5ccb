-- Each counter type, and the statements that a sharded table takes.
SET timezone = 'UTC';
SET datestyle = 'ISO';
\set SHOW_CONTEXT never
\pset null NULL

CREATE TABLE measures (
    k int PRIMARY KEY, n sc_count, total sc_sum, low sc_min, high sc_max,
    first sc_earliest, last sc_latest, stats sc_stats);
SELECT sc_shard('measures');

-- The same three rows merge alike in one statement (1), in three transactions (2),
-- across stored buckets (3), and between a stored row and pending ones (4).
CREATE TABLE events (i int, x numeric, at timestamptz);
INSERT INTO events VALUES (1, 2.5, '2030-01-02'), (2, -1, '2030-01-03'), (3, 10, '2030-01-01');
INSERT INTO measures SELECT 1, i, x, x, x, at, at, x FROM events;
INSERT INTO measures SELECT 2, i, x, x, x, at, at, x FROM events WHERE i = 1;
INSERT INTO measures SELECT 2, i, x, x, x, at, at, x FROM events WHERE i = 2;
INSERT INTO measures SELECT 2, i, x, x, x, at, at, x FROM events WHERE i = 3;
INSERT INTO measures_buckets SELECT 3, i, x, x, x, at, at, x, i FROM events;
INSERT INTO measures SELECT 4, i, x, x, x, at, at, x FROM events WHERE i = 1;
BEGIN;
INSERT INTO measures SELECT 4, i, x, x, x, at, at, x FROM events WHERE i > 1;
SELECT * FROM measures ORDER BY k;
COMMIT;

-- Roll-ups
SELECT sc_merge(n) n, sc_merge(total) total, sc_merge(low) low, sc_merge(high) high,
       sc_merge(first) first, sc_merge(last) last, sc_merge(stats) stats
FROM measures;
SELECT sc_avg(stats), sc_stddev(stats), (sc_summary(stats)).* FROM measures WHERE k = 1;
SELECT avg(x), stddev(x), count(x), sum(x), min(x), max(x) FROM events;

-- Compaction leaves one row a key, and the same values.
SET client_min_messages = warning; -- a slow compaction reports its progress
CALL sc_compact('measures');
RESET client_min_messages;
SELECT counters, kind, state, bucket_rows FROM sc_status WHERE kind = 'typed';
SELECT * FROM measures WHERE k = 3;

-- NULL changes nothing, and a column that never had a value stays NULL.
INSERT INTO measures (k) VALUES (1), (5);
INSERT INTO measures (k, n) VALUES (5, 7);
SELECT * FROM measures WHERE k IN (1, 5) ORDER BY k;
SELECT sc_avg(stats), sc_stddev(stats), (sc_summary(stats)).* FROM measures WHERE k = 5;
INSERT INTO measures (n) VALUES (1);

-- COPY takes a number or a whole state; RETURNING shows what was added or removed.
COPY measures (k, n, stats) FROM stdin;
6	1	3.5
6	2	(2,3,5,1,2)
\.
INSERT INTO measures (k, n) VALUES (6, 10) RETURNING k, n;
DELETE FROM measures WHERE n > 6 RETURNING k, n, stats;
SELECT k FROM measures ORDER BY k;
TRUNCATE measures_buckets;

-- NaN and infinity
TRUNCATE events;
INSERT INTO events (i, x) VALUES
    (1, 1), (1, 'NaN'), (2, 1), (2, 'Infinity'), (3, 'Infinity'), (3, '-Infinity'), (4, 'NaN');
INSERT INTO measures (k, total, low, high, stats) SELECT i, x, x, x, x FROM events;
SELECT k, total, low, high, sc_avg(stats), sc_stddev(stats) FROM measures ORDER BY k;
SELECT i, sum(x), min(x), max(x), avg(x), stddev(x) FROM events GROUP BY i ORDER BY i;

-- sc_stats takes every kind of number.
INSERT INTO measures (k, stats) VALUES (9, 1::smallint);
INSERT INTO measures (k, stats) VALUES (9, 2);
INSERT INTO measures (k, stats) VALUES (9, 3::bigint);
INSERT INTO measures (k, stats) VALUES (9, 0.5::real);
INSERT INTO measures (k, stats) VALUES (9, 0.1::float8);
INSERT INTO measures (k, stats) VALUES (9, ' 1e1 ');
SELECT stats FROM measures WHERE k = 9;

-- A count never wraps.
INSERT INTO measures (k, n) VALUES (10, 9223372036854775807), (10, 1);

-- What to write instead
UPDATE measures SET n = n + 1 WHERE false;
INSERT INTO measures (k, n) VALUES (11, 1) ON CONFLICT (k) DO UPDATE SET n = measures.n + 1;
INSERT INTO measures (k, n) VALUES (11, 1) ON CONFLICT DO NOTHING;
WITH added AS (INSERT INTO measures (k, n) VALUES (11, 1) ON CONFLICT (k) DO NOTHING) SELECT;
SELECT * FROM measures FOR UPDATE;
-- A new session has yet to load the library.
\c
INSERT INTO measures (k, n) VALUES (11, 1) ON CONFLICT DO NOTHING;
SELECT count(*) FROM measures WHERE k >= 10;

-- Any type joins in with an aggregate: one that repeats a built-in function, or any other.
CREATE AGGREGATE sc_merge(boolean) (sfunc = boolor_statefunc, stype = boolean);
CREATE FUNCTION set_union(a int[], b int[]) RETURNS int[] LANGUAGE sql STRICT
    RETURN ARRAY(SELECT DISTINCT unnest(a || b) ORDER BY 1);
CREATE AGGREGATE sc_merge(int[]) (sfunc = set_union, stype = int[]);
CREATE TABLE own (k int PRIMARY KEY, flag boolean, n sc_count, members int[]);
SELECT sc_shard('own');
INSERT INTO own VALUES (1, false, 1, '{3}'), (1, true, 1, '{1,3}');
INSERT INTO own VALUES (1, false, 1, '{2}'), (1, NULL, 1, NULL);
SELECT * FROM own;

-- The aggregate is remembered, not looked for again.
ALTER AGGREGATE sc_merge(int[]) RENAME TO renamed;
CREATE AGGREGATE sc_merge(int[]) (sfunc = array_cat, stype = int[]);
INSERT INTO own VALUES (1, NULL, 1, '{0,3}');
SELECT * FROM own;
DROP AGGREGATE sc_merge(int[]);
ALTER AGGREGATE renamed(int[]) RENAME TO sc_merge;

-- Deltas that outgrew memory are merged at commit.
SET maintenance_work_mem = '1MB';
INSERT INTO own SELECT i % 9000 + 10, NULL, 1, CASE WHEN i % 9000 = 0 THEN ARRAY[i] END
FROM generate_series(0, 18000) i;
RESET maintenance_work_mem;
SELECT * FROM own WHERE k = 10;

-- Dropping a part with CASCADE does not take the other columns' counts along.
SET client_min_messages = warning;
DROP AGGREGATE sc_merge(int[]) CASCADE;
ALTER TABLE own_buckets DROP COLUMN flag CASCADE;
RESET client_min_messages;
SELECT * FROM own WHERE k = 1;

-- An aggregate has to return its argument's type.
CREATE AGGREGATE sc_merge(text) (sfunc = textcat, stype = text, finalfunc = textlen);
SELECT sc_add_column('own', 'note', 'text');

DROP TABLE measures_buckets, own_buckets CASCADE;
DROP TABLE events;
DROP AGGREGATE sc_merge(boolean), sc_merge(int[]), sc_merge(text);
DROP FUNCTION set_union;
