SET client_min_messages = warning; -- a slow compaction reports its progress
ALTER TABLE sc_buckets SET (autovacuum_enabled = off);
INSERT INTO sc_buckets SELECT k, b, 1, now()
FROM generate_series(1, 100) AS k, generate_series(0, 2) AS b;
SELECT counters, kind, state, bucket_rows,
       bytes = pg_total_relation_size('sc_buckets') AS bytes_with_index
FROM sc_status WHERE kind = 'named';

-- Compaction turns bucket rows into dead ones.  Those are known from the statistics,
-- which a backend sends in batches.
CALL sc_compact();
SELECT pg_stat_force_next_flush();
SELECT bucket_rows, dead_rows > 0 AS has_dead_rows FROM sc_status WHERE kind = 'named';

-- A role sees only the counters that it may read.
CREATE ROLE regress_watcher;
SET ROLE regress_watcher;
SELECT counters FROM sc_status;
RESET ROLE;
GRANT SELECT ON sc_counters TO regress_watcher;
SET ROLE regress_watcher;
SELECT counters, bucket_rows FROM sc_status;
RESET ROLE;

DROP OWNED BY regress_watcher;
DROP ROLE regress_watcher;
ALTER TABLE sc_buckets RESET (autovacuum_enabled);
TRUNCATE sc_buckets;
