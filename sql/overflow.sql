-- Overflow never wraps: it is an error where it is first seen.
\set SHOW_CONTEXT never
\set max 9223372036854775807
SET client_min_messages = warning; -- a slow compaction reports its progress
SET sharded_counter.buckets = 1;

-- Both ends of bigint can be reached.
SELECT sc_increment('top', :max), sc_increment('bottom', -:max - 1);
SELECT key, total FROM sc_counters ORDER BY key;

-- Among a transaction's own increments, it is seen at the call.
BEGIN;
SELECT sc_increment('k', :max);
SAVEPOINT s;
SELECT sc_increment('k', 1);
\echo :SQLSTATE
ROLLBACK TO s;
COMMIT;
SELECT sc_reset('k');

-- Against a stored bucket, by a read or else at COMMIT, which then stores nothing.
BEGIN;
SELECT sc_increment('top');
SELECT sc_total('top');
\echo :SQLSTATE
ROLLBACK;
BEGIN;
SELECT sc_increment('another'), sc_increment('bottom', -1);
COMMIT;
\echo :SQLSTATE
SELECT key, total FROM sc_counters ORDER BY key;
TRUNCATE sc_buckets;

-- Between buckets, by whatever adds them up.  Other keys are unharmed.
INSERT INTO sc_buckets VALUES ('it''s big', 0, :max - 1, now()), ('it''s big', 1, :max - 1, now()),
                              ('small', 0, 1, now());
SELECT sc_total('it''s big');
\echo :SQLSTATE
SELECT key, total FROM sc_counters;
\echo :SQLSTATE
SELECT sc_reset('it''s big');
\echo :SQLSTATE
CALL sc_compact();
SELECT key, total FROM sc_counters WHERE key = 'small';
SELECT key, bucket, total FROM sc_buckets ORDER BY key, bucket;

-- A total that fits is read, even if a part of its sum would not.
INSERT INTO sc_buckets VALUES ('fits', 0, :max, now()), ('fits', 1, 5, now()), ('fits', 2, -6, now());
SELECT sc_total('fits'), sc_reset('fits');

-- The statement in the hint removes the key.
DO $$
DECLARE
    hint text;
BEGIN
    PERFORM sc_total('it''s big');
EXCEPTION WHEN numeric_value_out_of_range THEN
    GET STACKED DIAGNOSTICS hint = PG_EXCEPTION_HINT;
    EXECUTE substring(hint FROM 'DELETE FROM .*''');
END $$;
SELECT key, total FROM sc_counters;
TRUNCATE sc_buckets;
