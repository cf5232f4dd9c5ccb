-- A key needs no declaring, and is 0 until it is incremented.
SELECT sc_total('home');
SELECT sc_increment('home');
SELECT sc_increment('home', 10);
SELECT sc_increment('home', -3);
SELECT sc_total('home'), pg_typeof(sc_total('home'));

-- INSERT and COPY add, to old keys and new.
INSERT INTO sc_counters (key, total) VALUES ('home', 2), ('about', 5), ('about', 1);
COPY sc_counters (key, total) FROM stdin;
about	10
help	-4
\.
SELECT key, total FROM sc_counters ORDER BY key;

-- A statement does not see its own increments, so this doubles each total once.
INSERT INTO sc_counters (key, total) SELECT key, total FROM sc_counters;
SELECT key, total FROM sc_counters ORDER BY key;

-- A reset returns what it removed.
SELECT sc_reset('home');
SELECT sc_reset('home'), sc_reset('never used');
DELETE FROM sc_counters WHERE total < 0 RETURNING key, total;
SELECT key, total FROM sc_counters ORDER BY key;

-- A key that comes to zero stays until it is removed.
SELECT sc_increment('about', -32);
SELECT key, total FROM sc_counters;
DELETE FROM sc_counters;
SELECT count(*) FROM sc_buckets;

-- last_seen is the time of the latest increment, and serves to expire keys.
INSERT INTO sc_counters VALUES ('old', 1, '2001-01-02'), ('old', 1, '2001-01-01'),
                               ('revived', 1, '2001-01-01');
SELECT sc_increment('revived');
INSERT INTO sc_counters (key, total) VALUES ('new', 1);
SELECT key, last_seen BETWEEN now() - interval '1 hour' AND now() AS recent
FROM sc_counters ORDER BY key;
DELETE FROM sc_counters WHERE last_seen < now() - interval '30 days'
RETURNING key, total, last_seen = '2001-01-02' AS kept_the_latest;
TRUNCATE sc_buckets;

-- Keys are data, compared byte for byte.
SELECT count(sc_increment(key, n))
FROM unnest(ARRAY['', ' ', 'a', 'A', 'a ', '%', 'NULL', '$1', E'\\',
                  $$'); DROP TABLE sc_buckets; --$$]) WITH ORDINALITY AS k (key, n);
SELECT quote_literal(key) AS key, total, sc_total(key) FROM sc_counters ORDER BY total;
SELECT sc_reset('%'), sc_reset('');
SELECT count(sc_increment(key)) FROM unnest(ARRAY[U&'\00E9', U&'e\0301', U&'\00E9']) AS key;
SELECT sc_total(U&'\00E9') AS composed, sc_total(U&'e\0301') AS decomposed;
TRUNCATE sc_buckets;

-- A key from a table may arrive compressed, or with a short header.
CREATE TABLE stored_keys (key text, filler text);
ALTER TABLE stored_keys ALTER filler SET STORAGE plain;
INSERT INTO stored_keys VALUES (repeat('k', 1000), repeat('f', 3000)), ('k', '');
BEGIN;
SELECT pg_column_compression(key) IS NOT NULL AS compressed, sc_increment(key) FROM stored_keys;
SELECT sc_increment(repeat('k', 1000)), sc_increment('k');
SELECT length(key), sc_total(key) FROM stored_keys;
COMMIT;
SELECT length(key), total FROM sc_counters ORDER BY key;
DROP TABLE stored_keys;
TRUNCATE sc_buckets;

-- Totals never depend on the number of buckets.
SET sharded_counter.buckets = 64;
DO $$ BEGIN FOR i IN 1..200 LOOP PERFORM sc_increment('hot'); COMMIT; END LOOP; END $$;
SET sharded_counter.buckets = 1;
SELECT sc_increment('hot');
SELECT sc_total('hot'), (SELECT sum(total) FROM sc_buckets) AS stored;
RESET sharded_counter.buckets;

-- Replication tools turn triggers off; the function counts all the same.
SET session_replication_role = replica;
SELECT sc_increment('hot');
RESET session_replication_role;
SELECT sc_reset('hot');
