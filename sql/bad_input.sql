\set SHOW_CONTEXT never

-- Each error comes from the call that caused it, and the transaction's other counts
-- stay whole.
\set ON_ERROR_ROLLBACK on
BEGIN;
SELECT sc_increment('k', 5);

SELECT sc_increment(NULL);
\echo :SQLSTATE
SELECT sc_increment('k', NULL);
\echo :SQLSTATE
SELECT sc_total(NULL);
\echo :SQLSTATE
SELECT sc_reset(NULL);
\echo :SQLSTATE
INSERT INTO sc_counters (key, total) VALUES ('k', 100), (NULL, 1);
\echo :SQLSTATE
INSERT INTO sc_counters (key, total) VALUES ('k', NULL);
\echo :SQLSTATE
COPY sc_counters (key, total) FROM stdin;
k	100
\N	1
\.

-- The limit on a key does not depend on how well it compresses.
SELECT sc_increment(repeat('k', 10000));
\echo :SQLSTATE
INSERT INTO sc_counters (key, total) VALUES (repeat('k', 10000), 1);
\echo :SQLSTATE
SELECT left(string_agg(md5(i::text), ''), 2000) AS longest FROM generate_series(1, 63) AS i \gset
SELECT sc_increment(:'longest');
SELECT sc_increment(:'longest' || '+');

UPDATE sc_counters SET total = 0;
\echo :SQLSTATE
COMMIT;
\set ON_ERROR_ROLLBACK off
SELECT length(key), total FROM sc_counters ORDER BY 1;

-- A read-only transaction can only read.
SET default_transaction_read_only = on;
SELECT sc_increment('k');
\echo :SQLSTATE
SELECT sc_reset('k');
\echo :SQLSTATE
CALL sc_compact();
\echo :SQLSTATE
SELECT sc_total('k');
RESET default_transaction_read_only;

-- It is checked on every call, not only the first.
BEGIN;
SELECT sc_increment('k');
SET TRANSACTION READ ONLY;
SELECT sc_increment('k');
ROLLBACK;

\set VERBOSITY sqlstate
SET sharded_counter.buckets = 0;
TRUNCATE sc_buckets;
