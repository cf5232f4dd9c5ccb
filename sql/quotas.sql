-- Quotas in one session.  The period is so long that the clock plays no part.
\set SHOW_CONTEXT never
\set age '''1000 years'''
SET timezone = 'UTC';
SET datestyle = 'ISO';
SET intervalstyle = 'postgres';
CREATE VIEW quotas AS SELECT key, used, reserved FROM sc_quotas ORDER BY key;

-- There is nothing to declare, and the limit is the call's own.
SELECT * FROM sc_quota_take('a', 3, :age);
SELECT allowed, remaining FROM sc_quota_take('a', 3, :age, 3);
SELECT allowed, remaining FROM sc_quota_take('a', 3, :age, 2);
SELECT allowed, remaining, retry_after > 3e10 AS waits FROM sc_quota_take('a', 3, :age);
SELECT allowed, remaining FROM sc_quota_take('a', 10, :age);
SELECT allowed, remaining FROM sc_quota_take('a', 2, :age);
SELECT * FROM sc_quotas;

-- What could never fit has no time to retry at.  An amount of 0 only looks.
BEGIN;
SELECT * FROM sc_quota_take('a', 10, :age, 11);
SELECT * FROM sc_quota_take('none', 0, :age);
SELECT * FROM sc_quota_take('a', 10, :age, 0);
SELECT * FROM sc_quota_reserve('a', 10, :age, 11);
SELECT * FROM sc_quota_reserve('new', 10, :age, 0);
SELECT pg_current_xact_id_if_assigned();
COMMIT;

-- A quota is its key, period and origin.
SELECT period, origin, remaining
FROM (VALUES ('1000 years'::interval, '2001-01-01'::timestamptz), ('12000 months', '2001-01-01'),
             ('360000 days', '2001-01-01'), ('8640000 hours', '2001-01-01'),
             ('1000 years', '2002-01-01')) v (period, origin),
     sc_quota_take('b', 10, period, origin => origin);
SELECT period, origin, used FROM sc_quotas WHERE key = 'b' ORDER BY origin, period::text;
DELETE FROM sc_quotas WHERE period::text = '360000 days' RETURNING used;
SELECT period, origin, used FROM sc_quotas WHERE key = 'b' ORDER BY origin;
DELETE FROM sc_quotas;

-- A reservation counts until it is settled, once, for more or for less.
SELECT reservation AS first FROM sc_quota_reserve('r', 100, :age, 60) \gset
SELECT allowed, remaining, reservation, round(retry_after / 60) AS minutes
FROM sc_quota_reserve('r', 100, :age, 41);
SELECT reservation AS second FROM sc_quota_reserve('r', 100, :age, 30) \gset
SELECT reservation AS third FROM sc_quota_reserve('r', 100, :age, 10) \gset
TABLE quotas;
SELECT sc_quota_settle(:'first', 25), sc_quota_settle(:'first', 25), sc_quota_settle(:'third', 0),
       sc_quota_settle(gen_random_uuid(), 1);
TABLE quotas;
SELECT sc_quota_settle(:'second', 90);
TABLE quotas;
SELECT allowed, remaining FROM sc_quota_take('r', 100, :age, 0);

-- Savepoints
BEGIN;
SELECT remaining FROM sc_quota_take('s', 10, :age, 1);
SAVEPOINT s;
SELECT reservation AS undone FROM sc_quota_reserve('s', 10, :age, 9) \gset
DELETE FROM sc_quotas WHERE key = 'r';
TABLE quotas;
ROLLBACK TO s;
SELECT sc_quota_settle(:'undone', 5);
SELECT remaining FROM sc_quota_take('s', 10, :age, 2);
COMMIT;
TABLE quotas;

-- A reset gives everything back, once, and its reservations can still be settled.
SELECT reservation AS kept FROM sc_quota_reserve('s', 10, :age, 7) \gset
DELETE FROM sc_quotas USING (VALUES ('s'), ('s')) twice (key) WHERE sc_quotas.key = twice.key
RETURNING used, reserved;
SELECT remaining FROM sc_quota_take('s', 10, :age, 0);
SELECT sc_quota_settle(:'kept', 4);
TABLE quotas;
DELETE FROM sc_quotas;

-- The whole range of bigint can be used, again and again, but not passed.
\set max 9223372036854775807
SELECT count(*) FILTER (WHERE sc_quota_settle(reservation, 0))
FROM generate_series(1, 3) i, sc_quota_reserve('big', :max, :age, :max - 3 + i);
SELECT reservation AS big FROM sc_quota_reserve('big', :max, :age, :max) \gset
SELECT sc_quota_settle(:'big', 0);
SELECT reservation AS big FROM sc_quota_reserve('big', :max, :age, :max - 1) \gset
SELECT reservation AS small FROM sc_quota_reserve('big', :max, :age, 1) \gset
SELECT allowed, remaining FROM sc_quota_take('big', :max, :age, sliding => true);
SELECT sc_quota_settle(:'small', 2);
SELECT sc_quota_settle(:'small', 0);
SELECT sc_quota_settle(:'big', :max);
TABLE quotas;
DELETE FROM sc_quotas;
SELECT allowed, remaining FROM sc_quota_take('big', :max, :age, :max);
DELETE FROM sc_quotas RETURNING used;

-- Bad input changes nothing.
CREATE FUNCTION fault(call text) RETURNS text LANGUAGE plpgsql AS $$
BEGIN
    EXECUTE 'SELECT sc_quota_' || call;
    RETURN 'none';
EXCEPTION WHEN OTHERS THEN RETURN SQLSTATE || ' ' || SQLERRM;
END $$;
SELECT call, fault(call) FROM unnest(ARRAY[
    $$take(NULL, 1, '1 s')$$, $$take('k', NULL, '1 s')$$, $$take('k', 1, NULL)$$,
    $$take('k', 1, '1 s', NULL)$$, $$take('k', 1, '1 s', 1, NULL)$$,
    $$take('k', 1, '1 s', origin => NULL)$$, $$reserve('k', 1, '1 s', 1, NULL)$$,
    $$settle(NULL, 1)$$, $$settle(gen_random_uuid(), NULL)$$,
    $$take('k', -1, '1 s')$$, $$take('k', 1, '1 s', -1)$$, $$settle(gen_random_uuid(), -1)$$,
    $$take('k', 1, '0')$$, $$take('k', 1, '-1 month')$$, $$take('k', 1, '1 day -25 hours')$$,
    $$take('k', 1, '-200000000 days')$$, $$take('k', 1, '999 us')$$,
    $$take('k', 1, '1 month 1 day')$$, $$take('k', 1, '1.5 months')$$,
    $$take('k', 1, '1 s', origin => 'infinity')$$, $$take('k', 1, '1 s', origin => '-infinity')$$,
    $$reserve('k', 1, '1 s', 1, '0')$$, $$reserve('k', 1, '1 s', 1, '-1 s')$$,
    $$take('k', 1, '1001 years')$$, $$take('k', 1, '200000000 days')$$,
    $$reserve('k', 1, '1 s', 1, '1001 years')$$, $$take(repeat('k', 1976), 1, '1 s')$$]) call;
SELECT count(*) FROM sc_quotas;
SELECT remaining FROM sc_quota_reserve(repeat('k', 1975), 5, :age, 1);
SELECT allowed FROM sc_quota_take('k', 1, '1 ms', origin => '294276-12-31');
SELECT allowed FROM sc_quota_take('k', 1, '7 months', origin => '4713-01-01 BC');

INSERT INTO sc_quotas VALUES ('k', '1 s', now(), 1, 0, now());
UPDATE sc_quotas SET used = 0;
CALL sc_create_index('sc_quotas', 'used');
SELECT sc_unshard('sc_quotas');
BEGIN READ ONLY;
SELECT sc_quota_take('k', 1, '1 s');
ROLLBACK;

DROP VIEW quotas;
DROP FUNCTION fault;
TRUNCATE sc_quota_buckets, sc_quota_reservations;
