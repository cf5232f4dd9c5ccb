\pset tuples_only on
\pset format unaligned
SET client_min_messages = warning; -- a slow compaction reports its progress

-- An unknown key has nothing, and a take from it leaves nothing.
SELECT sc_stock_left('cup'), sc_stock_take('cup');
SELECT count(*) FROM sc_stock;

-- A take is all or nothing, and the last unit sells.
SELECT sc_stock_add('cup', 5);
SELECT sc_stock_take('cup', 6), sc_stock_take('cup', 4), sc_stock_take('cup', 2);
SELECT sc_stock_take('cup'), sc_stock_take('cup');
TABLE sc_stock;

-- A small item is one row.  A large add is spread at once, and a take gathers it.
SELECT sc_stock_add('seat', 2000);
SELECT key, count(*), min(available), max(available) FROM sc_stock_buckets GROUP BY 1 ORDER BY 1;
SELECT sc_stock_take('seat', 2001), sc_stock_take('seat', 1997);
SELECT sc_stock_left('seat');
CALL sc_compact('sc_stock');
SELECT key, available FROM sc_stock_buckets ORDER BY 1;

-- A transaction takes from its own adds, and follows savepoints.
BEGIN;
SELECT sc_stock_add('seat', 10);
SAVEPOINT s;
SELECT sc_stock_take('seat', 12);
SELECT sc_stock_left('seat');
ROLLBACK TO s;
SELECT sc_stock_take('seat', 2), sc_stock_take('seat', 12);
SELECT available FROM sc_stock WHERE key = 'seat';
ROLLBACK;
SELECT sc_stock_left('seat');

-- The view adds and removes.
INSERT INTO sc_stock VALUES ('cup', 2), ('cup', 3);
UPDATE sc_stock SET available = 0;
DELETE FROM sc_stock WHERE key = 'cup' RETURNING *;

-- A sold-out take writes nothing, and locks no row.
BEGIN;
SELECT sc_stock_take('seat', 4);
SELECT pg_current_xact_id_if_assigned() IS NULL;
SELECT count(*) FROM pg_locks WHERE pid = pg_backend_pid() AND locktype IN ('advisory', 'tuple');
COMMIT;

-- Bad input changes nothing.
\set VERBOSITY sqlstate
SELECT sc_stock_add(NULL, 1);
SELECT sc_stock_take('seat', NULL);
SELECT sc_stock_left(NULL);
SELECT sc_stock_add('seat', 0);
SELECT sc_stock_take('seat', -1);
INSERT INTO sc_stock VALUES ('seat', -1);
SELECT sc_stock_add('seat', 9223372036854775805);
SELECT sc_stock_take(repeat('x', 2001));
BEGIN READ ONLY;
SELECT sc_stock_take('seat');
ROLLBACK;
TABLE sc_stock;

-- The whole range can be used.
SELECT sc_stock_add('seat', 9223372036854775804);
SELECT sc_stock_take('seat', 9223372036854775807);
SELECT sc_stock_left('seat');

TRUNCATE sc_stock_buckets;
