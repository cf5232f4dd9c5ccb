-- The view answers any query as a plain table with the same rows would.  Of the keys
-- 001 to 300, some are stored in several buckets, some only pending, and some both.
CREATE TABLE plain (key text COLLATE "C" PRIMARY KEY, total bigint);
CREATE TABLE wanted AS SELECT to_char(i, 'FM000') AS name FROM generate_series(0, 310, 7) AS i;
INSERT INTO wanted VALUES (NULL), ('014');
ANALYZE wanted;
INSERT INTO sc_buckets SELECT to_char(k, 'FM000'), b, k * b, now()
FROM generate_series(2, 300, 2) AS k, generate_series(k % 3, 3) AS b;

BEGIN;
SELECT count(sc_increment(to_char(k, 'FM000'), k)) FROM generate_series(3, 300, 3) AS k;
INSERT INTO plain
SELECT key, sum(total)
FROM (SELECT key, total FROM sc_buckets
      UNION ALL SELECT to_char(k, 'FM000'), k FROM generate_series(3, 300, 3) AS k) AS parts
GROUP BY key;

-- Runs a query with the table, then the view, for "@"; returns NULL if they differ.
CREATE FUNCTION agreed_rows(query text) RETURNS int LANGUAGE plpgsql AS $$
DECLARE
    collect text := 'SELECT ARRAY(SELECT q::text FROM (%s) AS q)';
    expected text[];
    actual text[];
BEGIN
    EXECUTE format(collect, replace(query, '@', 'plain')) INTO expected;
    EXECUTE format(collect, replace(query, '@', 'sc_counters')) INTO actual;
    RETURN CASE WHEN actual = expected THEN cardinality(actual) END;
END $$;

-- The same under each method of one kind, scan or join, with the others discouraged.
CREATE FUNCTION agreed_rows(query text, methods text[]) RETURNS int[] LANGUAGE plpgsql AS $$
DECLARE
    method text;
    results int[];
BEGIN
    FOREACH method IN ARRAY methods LOOP
        PERFORM set_config('enable_' || m, (m = method)::text, true) FROM unnest(methods) AS m;
        results := results || agreed_rows(query);
    END LOOP;
    PERFORM set_config('enable_' || m, 'on', true) FROM unnest(methods) AS m;
    RETURN results;
END $$;
\set scans '''{seqscan,indexscan,bitmapscan}'''
\set joins '''{nestloop,hashjoin,mergejoin}'''
SET LOCAL jit = off;

SELECT condition, agreed_rows(query, :scans) AS forward,
       agreed_rows(query || ' DESC', :scans) AS backward
FROM unnest(ARRAY[
    $$true$$, $$key = '002'$$, $$key = '003'$$, $$'006' = key$$, $$key = '007'$$,
    $$key = (SELECT NULL)$$, $$key IS NULL$$, $$key IS NOT NULL$$, $$key <> '006'$$,
    $$key < '009'$$, $$key <= '009'$$, $$key > '297'$$, $$'297' <= key$$,
    $$key > '010' AND key < '020'$$, $$key > '020' AND key < '010'$$,
    $$key > '010' AND key > '290'$$, $$key = '003' AND key > (SELECT '004')$$,
    $$key IN ('009', '002', '009', '007', NULL)$$, $$key = ANY ('{}')$$,
    $$key < ANY ('{004,007}')$$, $$key = '002' OR key = '003'$$,
    $$key LIKE '01%'$$, $$starts_with(key, '01')$$, $$key LIKE '%5'$$, $$key = '006'::name$$,
    $$key COLLATE "POSIX" < '009'$$, $$(key, total) > ('294', 0)$$,
    $$total = 42$$, $$total > 1800$$, $$key = to_char(total, 'FM000')$$]) AS condition,
     format('SELECT key, total FROM @ WHERE %s ORDER BY key', condition) AS query;

SELECT n, agreed_rows(query, :scans) AS scans, agreed_rows(query, :joins) AS joins
FROM unnest(ARRAY[
    $$SELECT count(*) FROM @$$,
    $$SELECT min(key), max(key) FROM @$$,
    $$SELECT total FROM @ ORDER BY total DESC LIMIT 5$$,
    $$SELECT key FROM @ WHERE key > '100' ORDER BY key LIMIT 5 OFFSET 2$$,
    $$SELECT to_json(c)::jsonb - 'last_seen' FROM @ c ORDER BY key$$,
    $$SELECT name, total FROM wanted JOIN @ ON key = name ORDER BY 1$$,
    $$SELECT name, total FROM wanted LEFT JOIN @ ON key = name ORDER BY 1$$,
    $$SELECT name, total FROM wanted FULL JOIN @ ON key = name ORDER BY 1, 2$$,
    $$SELECT key FROM @ WHERE NOT EXISTS (SELECT FROM wanted WHERE name = key) ORDER BY 1$$,
    $$SELECT a.key, b.total FROM @ a JOIN @ b USING (key) ORDER BY 1$$,
    $$SELECT * FROM (SELECT key, total FROM @ UNION ALL SELECT key, -total FROM @) u
      WHERE key < '005' ORDER BY 1, 2$$,
    $$SELECT name FROM wanted WHERE name IN (SELECT key FROM @ WHERE total > 1000) ORDER BY 1$$,
    $$SELECT (SELECT total FROM @ WHERE key > name ORDER BY key LIMIT 1) FROM wanted ORDER BY name$$
    ]) WITH ORDINALITY AS q (query, n);
ROLLBACK;

-- Parallel workers have no pending increments, so no plan may leave the reading to them.
BEGIN;
SET LOCAL max_parallel_workers_per_gather = 2;
SET LOCAL parallel_setup_cost = 0;
SET LOCAL parallel_tuple_cost = 0;
SET LOCAL min_parallel_table_scan_size = 0;
SET LOCAL min_parallel_index_scan_size = 0;
SET LOCAL parallel_leader_participation = off;
SELECT count(set_config(name, 'on', true)) FROM pg_settings
WHERE name IN ('force_parallel_mode', 'debug_parallel_query');
PREPARE joined AS SELECT sum(total) FROM wanted JOIN sc_counters ON key = name;
EXECUTE joined;
SELECT sc_increment('007', 1000000);
EXECUTE joined;
SELECT sum(sc_total(name)) FROM wanted WHERE name IS NOT NULL;
SELECT count(sc_increment('007')) FROM wanted;
SELECT total FROM sc_counters WHERE key = '007';
-- A function that wrongly claims to be safe there gets an error, not a wrong count.
CREATE FUNCTION run(statement text) RETURNS boolean PARALLEL SAFE LANGUAGE plpgsql
    AS $$ BEGIN EXECUTE statement; RETURN true; END $$;
\set VERBOSITY terse
SAVEPOINT s;
SELECT count(*) FROM wanted WHERE run($$SELECT sc_total('007')$$);
ROLLBACK TO s;
SELECT count(*) FROM wanted WHERE run($$TABLE sc_counters$$);
ROLLBACK TO s;
SELECT count(*) FROM wanted WHERE run($$SELECT sc_increment('007')$$);
ROLLBACK;
DROP TABLE plain, wanted;
TRUNCATE sc_buckets;

-- A cursor shows the counts as they were when it was declared, in both directions.
INSERT INTO sc_counters (key, total) VALUES ('a', 1), ('c', 3);
BEGIN;
INSERT INTO sc_counters (key, total) VALUES ('b', 20), ('c', 30);
DECLARE c SCROLL CURSOR WITH HOLD FOR SELECT key, total FROM sc_counters ORDER BY key;
SELECT sc_increment('a', 100), sc_increment('d', 400);
FETCH 1 FROM c;
SELECT sc_reset('b'), sc_increment('c', 300);
FETCH ALL FROM c;
FETCH BACKWARD 2 FROM c;
COMMIT;
FETCH FIRST FROM c;
CLOSE c;
SELECT key, total FROM sc_counters ORDER BY key;

-- It outlives a savepoint that is rolled back while it is being read.
BEGIN;
SELECT sc_increment('e', 5);
DECLARE c CURSOR FOR SELECT key, total FROM sc_counters ORDER BY key;
SAVEPOINT s;
SELECT sc_increment('e', 50);
FETCH 1 FROM c;
ROLLBACK TO s;
FETCH ALL FROM c;
COMMIT;
TRUNCATE sc_buckets;
