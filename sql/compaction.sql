\set SHOW_CONTEXT never
SET client_min_messages = warning; -- a slow compaction reports its progress

-- Each key becomes one row, with the same total and the latest time.
INSERT INTO sc_buckets (key, bucket, total, last_seen) VALUES
    ('wide', 0, 1, '2001-01-01'), ('wide', 3, 20, '2001-01-03'), ('wide', 7, 300, '2001-01-02'),
    ('no first bucket', 2, 4, '2001-01-01'), ('no first bucket', 5, 50, '2001-01-01'),
    ('cancels out', 0, 6, '2001-01-01'), ('cancels out', 1, -6, '2001-01-01'),
    ('narrow', 0, 7, '2001-01-01');
CREATE TABLE before AS TABLE sc_counters;
CALL sc_compact();
SELECT key, total, to_char(last_seen, 'YYYY-MM-DD') AS last_seen FROM sc_buckets ORDER BY key;
(TABLE before EXCEPT TABLE sc_counters) UNION ALL (TABLE sc_counters EXCEPT TABLE before);

-- With nothing to fold, nothing is written.
DROP TABLE before;
CREATE TABLE before AS SELECT ctid AS place, xmin AS writer FROM sc_buckets;
CALL sc_compact('sc_counters');
SELECT ctid, xmin::text FROM sc_buckets EXCEPT SELECT place, writer::text FROM before;
TRUNCATE sc_buckets;

-- Many keys take several transactions, so that no row is held for long.
INSERT INTO sc_buckets SELECT k, b, k + b, now()
FROM generate_series(1, 12000) AS k, generate_series(0, 1) AS b;
CALL sc_compact();
SELECT count(*), count(*) FILTER (WHERE total = 2 * key::int + 1) AS exact,
       count(DISTINCT xmin::text) > 1 AS in_batches
FROM sc_buckets;
TRUNCATE sc_buckets;

-- From a procedure, beside that procedure's own increments.
INSERT INTO sc_buckets VALUES ('k', 0, 1, now()), ('k', 1, 20, now());
DO $$
BEGIN
    PERFORM sc_increment('k', 300);
    CALL sc_compact();
    PERFORM sc_increment('k', 4000);
END $$;
SELECT sc_total('k');

-- Only counters can be compacted.
CALL sc_compact('before');
\echo :SQLSTATE
DROP TABLE before;
TRUNCATE sc_buckets;
