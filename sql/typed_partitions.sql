-- Partitioned tables: routing, locks, changing the partitions, and packing.
\set SHOW_CONTEXT never
SET client_min_messages = warning; -- a slow compaction reports its progress
CREATE TABLE usage (tenant text, day int, n sc_count, peak sc_max, PRIMARY KEY (tenant, day))
    PARTITION BY RANGE (day);
CREATE TABLE usage_0 PARTITION OF usage FOR VALUES FROM (MINVALUE) TO (10);
CREATE TABLE usage_10 PARTITION OF usage FOR VALUES FROM (10) TO (20) PARTITION BY LIST (tenant);
CREATE TABLE usage_10_ab PARTITION OF usage_10 FOR VALUES IN ('a', 'b');
CREATE TABLE usage_10_rest (peak sc_max, gone int, day int NOT NULL, n sc_count, tenant text NOT NULL)
    PARTITION BY HASH (day, tenant);
ALTER TABLE usage_10_rest DROP gone;
CREATE TABLE usage_10_h0 PARTITION OF usage_10_rest FOR VALUES WITH (MODULUS 2, REMAINDER 0);
CREATE TABLE usage_10_h1 PARTITION OF usage_10_rest FOR VALUES WITH (MODULUS 4, REMAINDER 1);
CREATE TABLE usage_10_h3 PARTITION OF usage_10_rest FOR VALUES WITH (MODULUS 4, REMAINDER 3);
ALTER TABLE usage_10 ATTACH PARTITION usage_10_rest DEFAULT;
CREATE VIEW keys AS
SELECT chr(96 + t) AS tenant, day FROM generate_series(1, 5) t, generate_series(0, 19) day;
INSERT INTO usage SELECT *, 1, 5 FROM keys;

SELECT sc_shard('usage_10_ab');
CREATE INDEX in_the_way ON usage_10_h1 (n);
SELECT sc_shard('usage');
DROP INDEX in_the_way;
SELECT sc_shard('usage');

-- Every key goes where PostgreSQL put it.
INSERT INTO usage SELECT *, 2, 7 FROM keys;
SELECT n, peak, count(*) FROM usage GROUP BY n, peak;
CALL sc_compact('usage');
SELECT bucket_rows FROM sc_status WHERE counters = 'usage'::regclass;
INSERT INTO usage VALUES ('a', 20, 1);

-- A write locks only the way down to its partition, and that from the call on.
CREATE VIEW locked AS
SELECT DISTINCT relname, mode FROM pg_locks JOIN pg_class c ON c.oid = relation
WHERE pid = pg_backend_pid() AND relname LIKE 'usage%' AND relkind IN ('r', 'p') ORDER BY 1, 2;
\c
SET client_min_messages = warning;
BEGIN;
INSERT INTO usage VALUES ('a', 15, 1);
SELECT relname, max(mode) FROM locked GROUP BY 1 ORDER BY 1;
ROLLBACK;

-- New partitions, created or attached
CREATE TABLE usage_20 PARTITION OF usage_buckets FOR VALUES FROM (20) TO (30);
CREATE TABLE usage_30 (bucket int NOT NULL, peak sc_max, n sc_count, day int NOT NULL,
                       tenant text NOT NULL CONSTRAINT known CHECK (tenant <> ''),
                       CONSTRAINT small CHECK (n < 10));
INSERT INTO usage_30 VALUES (0, 1, 2, 30, 'a'), (1, 3, 4, 30, 'a');
ALTER TABLE usage_buckets ATTACH PARTITION usage_30 FOR VALUES FROM (30) TO (40);
ALTER TABLE usage_30 DROP CONSTRAINT small;
ALTER TABLE usage_buckets ATTACH PARTITION usage_30 FOR VALUES FROM (30) TO (40);
INSERT INTO usage VALUES ('a', 20, 1, 1), ('a', 30, 10, 2);
INSERT INTO usage VALUES ('', 30, 1, 1);
SELECT * FROM usage WHERE day >= 20 ORDER BY day;
SELECT relname, reloptions FROM pg_class WHERE relname IN ('usage_0', 'usage_20', 'usage_30')
ORDER BY 1;
ALTER TABLE usage_20 ADD CHECK (n > 0);
CREATE TABLE usage_40 PARTITION OF usage_buckets (UNIQUE (day)) FOR VALUES FROM (40) TO (50);

-- Pending deltas go with a partition that is detached or dropped, and come back with it.
BEGIN;
INSERT INTO usage VALUES ('a', 20, 2, 1), ('a', 30, 20, 1);
SAVEPOINT s;
ALTER TABLE usage_buckets DETACH PARTITION usage_20;
DROP TABLE usage_30;
SELECT * FROM usage WHERE day >= 20;
SELECT sum(n) FROM usage_20;
ROLLBACK TO s;
SELECT * FROM usage WHERE day >= 20 ORDER BY day;
ALTER TABLE usage_buckets DETACH PARTITION usage_20;
ALTER TABLE usage_buckets ATTACH PARTITION usage_20 FOR VALUES FROM (20) TO (30);
INSERT INTO usage VALUES ('a', 20, 4, 1), ('a', 30, 40, 1);
DROP TABLE usage_30;
COMMIT;
SELECT * FROM usage WHERE day >= 20;

-- A delta pending in the default partition keeps a new partition from taking its key.
CREATE TABLE usage_rest PARTITION OF usage_buckets DEFAULT;
CREATE TABLE usage_50 (LIKE usage_buckets);
BEGIN;
INSERT INTO usage VALUES ('a', 55, 1, 1);
SAVEPOINT s;
CREATE TABLE usage_5x PARTITION OF usage_buckets FOR VALUES FROM (50) TO (60);
ROLLBACK TO s;
ALTER TABLE usage_buckets ATTACH PARTITION usage_50 FOR VALUES FROM (50) TO (60);
ROLLBACK TO s;
ALTER TABLE usage_buckets ATTACH PARTITION usage_50 FOR VALUES FROM (50) TO (55);
INSERT INTO usage VALUES ('a', 54, 2, 1), ('a', 55, 4, 1);
COMMIT;
SELECT tableoid::regclass, day, sum(n) FROM usage_buckets WHERE day >= 50 GROUP BY 1, 2 ORDER BY 2;

-- Packing: only a leaf that is named, and only that leaf is locked against writers.
TRUNCATE usage_buckets;
INSERT INTO usage_buckets (tenant, day, n, bucket)
SELECT 't' || tenant, day, 1, bucket
FROM generate_series(0, 9) day, generate_series(1, 500) tenant, generate_series(0, 1) bucket
WHERE bucket = 0 OR tenant = 500 ORDER BY day, tenant;
CREATE VIEW scatter AS
SELECT count(DISTINCT (ctid::text::point)[0]) > 2 AS scattered,
       (SELECT count(*) FROM usage_0) AS bucket_rows, (SELECT sum(n) FROM usage) AS total
FROM usage_0 WHERE tenant = 't250';
TABLE scatter;
CALL sc_compact('usage');
CALL sc_compact();
CALL sc_compact('usage_buckets');
TABLE scatter;
INSERT INTO usage_buckets (tenant, day, n, bucket) VALUES ('t250', 1, 1, 9);
BEGIN;
CALL sc_compact('usage_10');
SELECT * FROM locked WHERE mode NOT IN ('AccessShareLock', 'RowExclusiveLock');
CALL sc_compact('usage_0');
SELECT DISTINCT relname FROM locked WHERE mode NOT IN ('AccessShareLock', 'RowExclusiveLock');
COMMIT;
TABLE scatter;
DROP VIEW scatter;

-- A new column reaches every partition, and sc_unshard keeps the partitions.
TRUNCATE usage_buckets;
BEGIN;
INSERT INTO usage SELECT *, 1, 5 FROM keys;
SELECT sc_add_column('usage', 'bytes', 'sc_sum');
INSERT INTO usage SELECT *, 2, 3, 0.5 FROM keys;
COMMIT;
INSERT INTO usage_buckets SELECT *, 4, 1, 99, 0.25 FROM keys;
SELECT sc_unshard('usage');
SELECT n, peak, bytes, count(*), count(DISTINCT tableoid) AS partitions FROM usage GROUP BY 1, 2, 3;

-- DROP takes every partition, but none that was detached.
SELECT sc_shard('usage');
ALTER TABLE usage_buckets DETACH PARTITION usage_10;
ALTER TABLE usage_buckets DETACH PARTITION usage_0;
SELECT count(*) AS triggers FROM pg_trigger WHERE tgrelid::regclass::text ~ '^usage_(0|10)';
DROP VIEW usage, keys, locked;
SELECT relname FROM pg_class WHERE relname LIKE 'usage%' AND relkind IN ('r', 'p') ORDER BY 1;
DROP TABLE usage_0, usage_10;
