-- Time zones, refunds, slots and throttles in one session.  The clock plays no part.
\set SHOW_CONTEXT never
\set age '''1000 years'''
SET timezone = 'UTC';
SET datestyle = 'ISO';

-- However its columns are picked, a call runs once.
SELECT (sc_quota_take('star', 100, :age)).*;
SELECT allowed, remaining FROM (SELECT (sc_quota_reserve('star', 100, :age, 10)).*) answer;
SELECT allowed, remaining FROM (SELECT (sc_slot_acquire('star', 5)).*) answer;
SELECT (sc_throttle('star', 5, :age)).*;
SELECT used, reserved, (SELECT count(*) FROM sc_slots) AS slots,
       (SELECT remaining FROM sc_throttle('star', 5, :age, 0)) AS tokens
FROM sc_quotas;
-- In the select list it runs for each row.
SELECT i, (sc_quota_take('rows', 2, :age)).allowed FROM generate_series(1, 3) i;

-- Looks and throttles write nothing.
BEGIN READ ONLY;
SELECT remaining FROM sc_quota_take('star', 100, :age, 0, sliding => true);
SELECT remaining FROM sc_quota_reserve('star', 100, :age, 0);
SELECT remaining FROM sc_throttle('star', 5, :age);
COMMIT;
DELETE FROM sc_quotas;
DELETE FROM sc_slots RETURNING key;

-- The zone is part of a quota, and gives the default origin.
SELECT zone, remaining, resets_at
FROM unnest('{UTC,utc,Asia/Tokyo,asia/TOKYO,Etc/GMT+5}'::text[]) zone,
     sc_quota_take('z', 10, :age, time_zone => zone);
SELECT remaining FROM sc_quota_reserve('z', 10, :age, 3, origin => '2001-01-01', time_zone => 'Asia/Tokyo');
SELECT remaining FROM sc_quota_reserve('z', 10, :age, 4);
SELECT origin, time_zone, used, reserved FROM sc_quotas ORDER BY 1, 2;
DELETE FROM sc_quotas WHERE time_zone = 'UTC' RETURNING used, reserved;
SELECT sc_quota_refund('z', :age, 1, time_zone => 'Asia/Tokyo') AS tokyo, sc_quota_refund('z', :age, 1) AS utc;
SELECT origin, time_zone, used, reserved FROM sc_quotas ORDER BY 1, 2;

-- An origin that moves would make a new quota of every call.
SELECT remaining FROM sc_quota_take('moving', 10, :age, origin => now());
SELECT remaining FROM sc_quota_take('moving', 10, :age, origin => now());
SELECT remaining FROM sc_quota_reserve('moving', 10, :age, 1, origin => CURRENT_TIMESTAMP - interval '1 day');
SELECT remaining FROM sc_quotas, sc_quota_take(key, 10, :age, origin => origin) WHERE key = 'moving';

-- A refund stops at nothing, and rolls back.
SELECT resets_at FROM sc_quota_take('r', 10, :age, 6) \gset
BEGIN;
SELECT sc_quota_refund('r', :age, 100);
ROLLBACK;
SELECT sc_quota_refund('r', :age, 4, :'resets_at'), sc_quota_refund('r', :age, 1, '2001-01-01'),
       sc_quota_refund('r', :age, 0), sc_quota_refund('r', :age, 4), sc_quota_refund('r', :age, 4);

-- Slots
SELECT slot AS first FROM sc_slot_acquire('s', 2, '1 hour') \gset
SELECT slot AS second FROM sc_slot_acquire('s', 2, '2 hours') \gset
SELECT slots, allowed, remaining, round(retry_after / 3600) AS hours, slot
FROM generate_series(0, 2) slots, sc_slot_acquire('s', slots);
SELECT sc_slot_renew(:'first', '3 hours'), sc_slot_release(:'second'), sc_slot_release(:'second'),
       sc_slot_renew(:'second'), sc_slot_release(gen_random_uuid());
SELECT key, slot = :'first' AS is_first, expires_at > now() + '2 hours' AS is_renewed FROM sc_slots;
DELETE FROM sc_slots USING generate_series(1, 2) RETURNING key;
SELECT sc_slot_renew(:'first'), count(*) FROM sc_slot_buckets;
INSERT INTO sc_slots VALUES ('s', gen_random_uuid(), now());
UPDATE sc_slots SET expires_at = 'infinity';

-- A throttle's burst is its quota, unless it is given.
SELECT amount, allowed, remaining, round(retry_after / 86400 / 360) AS years
FROM unnest('{0,3,3,6,2,0}'::int[]) amount, sc_throttle('t', 5, :age, amount);
SELECT amount, allowed, remaining
FROM unnest('{3,2,1}'::int[]) amount, sc_throttle('burst', 5, :age, amount, burst => 2);
SELECT * FROM sc_throttle('none', 0, :age);

-- Bad input changes nothing.
CREATE FUNCTION fault(call text) RETURNS text LANGUAGE plpgsql AS $$
BEGIN
    EXECUTE 'SELECT sc_' || call;
    RETURN 'none';
EXCEPTION WHEN OTHERS THEN RETURN SQLSTATE || ' ' || SQLERRM;
END $$;
SELECT call, fault(call) FROM unnest(ARRAY[
    $$quota_take('k', 1, '1 s', time_zone => NULL)$$, $$quota_take('k', 1, '1 s', time_zone => '')$$,
    $$quota_take('k', 1, '1 s', time_zone => 'Mars/Base')$$,
    $$quota_take('k', 1, '1 s', time_zone => 'UTC+9')$$,
    $$quota_take('k', 1, '1 s', time_zone => '+09:00')$$,
    $$quota_take('k', 1, '1 s', time_zone => 'JST')$$,
    $$quota_take('k', 1, '1 s', time_zone => repeat('z', 300))$$,
    $$quota_refund(NULL, '1 s', 1)$$, $$quota_refund('k', NULL, 1)$$, $$quota_refund('k', '1 s', NULL)$$,
    $$quota_refund('k', '1 s', -1)$$, $$quota_refund('k', '0', 1)$$,
    $$quota_refund('k', '1 s', 1, 'infinity')$$, $$quota_refund('k', '1 s', 1, origin => 'infinity')$$,
    $$quota_refund(repeat('k', 1976), '1 s', 1)$$,
    $$slot_acquire(NULL, 1)$$, $$slot_acquire('k', NULL)$$, $$slot_acquire('k', 1, NULL)$$,
    $$slot_acquire('k', -1)$$, $$slot_acquire('k', 1, '0')$$, $$slot_acquire('k', 1, '1001 years')$$,
    $$slot_acquire(repeat('k', 1977), 1)$$, $$slot_release(NULL)$$, $$slot_renew(NULL)$$,
    $$slot_renew(gen_random_uuid(), '-1 s')$$,
    $$throttle(NULL, 1, '1 s')$$, $$throttle('k', NULL, '1 s')$$, $$throttle('k', 1, NULL)$$,
    $$throttle('k', 1, '1 s', NULL)$$, $$throttle('k', -1, '1 s')$$, $$throttle('k', 1, '-1 s')$$,
    $$throttle('k', 1, '1 s', -1)$$, $$throttle('k', 1, '1 s', 1, -1)$$, $$throttle('k', 1, '1001 years')$$,
    $$throttle('k', 1, '1 year', 1, 2000)$$, $$throttle('k', 0, '1 s', 1, 1)$$,
    $$throttle(repeat('k', 2001), 1, '1 s')$$]) call \g (format=unaligned)
BEGIN READ ONLY;
SELECT fault(call) FROM unnest(ARRAY[
    $$quota_refund('k', '1 s', 1)$$, $$slot_acquire('k', 1)$$, $$slot_renew(gen_random_uuid())$$,
    $$slot_release(gen_random_uuid())$$]) call;
ROLLBACK;

DROP FUNCTION fault;
TRUNCATE sc_quota_buckets, sc_quota_reservations, sc_slot_buckets;
