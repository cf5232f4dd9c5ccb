-- Quotas gain time zones and slices.  The counter has to be sound after each statement.

CREATE OR REPLACE VIEW sc_quotas AS
SELECT key, period, origin, used, reserved, resets_at
FROM @extschema@.sc_quota_buckets
WHERE @extschema@._sc_per_key(bucket,
    ARRAY[NULL, NULL, NULL, NULL, NULL, 'pg_catalog.max(anyarray)']::regprocedure[]);
ALTER TABLE sc_quota_buckets
    ADD COLUMN time_zone text COLLATE "C" DEFAULT 'UTC',
    ADD COLUMN slices bigint[],
    DROP CONSTRAINT sc_quota_buckets_pkey,
    ADD PRIMARY KEY (key, period, monthly, origin, time_zone, bucket);
ALTER TABLE sc_quota_reservations ADD COLUMN time_zone text COLLATE "C" NOT NULL DEFAULT 'UTC';
CREATE OR REPLACE VIEW sc_quotas AS
SELECT key, period, origin, used, reserved, resets_at, time_zone
FROM @extschema@.sc_quota_buckets
WHERE @extschema@._sc_per_key(bucket,
    ARRAY[NULL, NULL, NULL, NULL, NULL, 'pg_catalog.max(anyarray)']::regprocedure[]);
COMMENT ON COLUMN sc_quota_buckets.time_zone IS 'the zone whose clock turns days and months';
COMMENT ON COLUMN sc_quota_buckets.slices IS 'when this row''s use leaves a sliding window';
COMMENT ON INDEX sc_quota_buckets_pkey IS 'finds the rows of a quota';
COMMENT ON CONSTRAINT sc_quota_buckets_pkey ON sc_quota_buckets IS 'one row for each quota and bucket';
COMMENT ON COLUMN sc_quota_reservations.time_zone IS 'as in sc_quota_buckets';
COMMENT ON COLUMN sc_quotas.time_zone IS 'the zone whose clock turns its days and months';

ALTER FUNCTION sc_quota_take(text, bigint, interval, bigint, boolean, timestamptz)
    RENAME TO sc_quota_take_1_1;
ALTER FUNCTION sc_quota_reserve(text, bigint, interval, bigint, interval, timestamptz)
    RENAME TO sc_quota_reserve_1_1;

-- The default origin stands for midnight on 1 January 2001 in the time zone.
CREATE FUNCTION sc_quota_take(
    key text, quota bigint, period interval, amount bigint DEFAULT 1,
    sliding boolean DEFAULT false, origin timestamptz DEFAULT '4714-12-01 00:00+00 BC',
    time_zone text DEFAULT 'UTC',
    OUT allowed boolean, OUT remaining bigint, OUT retry_after double precision,
    OUT resets_at timestamptz)
    RETURNS SETOF record AS 'MODULE_PATHNAME' LANGUAGE c ROWS 1
    SUPPORT @extschema@._sc_limit_support;
COMMENT ON FUNCTION sc_quota_take(text, bigint, interval, bigint, boolean, timestamptz, text) IS
    'takes an amount from a quota, if it fits in the present period';

CREATE FUNCTION sc_quota_reserve(
    key text, quota bigint, period interval, amount bigint,
    expires_after interval DEFAULT '10 minutes', origin timestamptz DEFAULT '4714-12-01 00:00+00 BC',
    time_zone text DEFAULT 'UTC',
    OUT allowed boolean, OUT remaining bigint, OUT retry_after double precision,
    OUT resets_at timestamptz, OUT reservation uuid)
    RETURNS SETOF record AS 'MODULE_PATHNAME' LANGUAGE c ROWS 1
    SUPPORT @extschema@._sc_limit_support;
COMMENT ON FUNCTION sc_quota_reserve(text, bigint, interval, bigint, interval, timestamptz, text) IS
    'holds an amount of a quota, if it fits, until it is settled or expires';

CREATE FUNCTION sc_quota_refund(
    key text, period interval, amount bigint, resets_at timestamptz DEFAULT NULL,
    origin timestamptz DEFAULT '4714-12-01 00:00+00 BC', time_zone text DEFAULT 'UTC')
    RETURNS bigint AS 'MODULE_PATHNAME' LANGUAGE c;
COMMENT ON FUNCTION sc_quota_refund(text, interval, bigint, timestamptz, timestamptz, text) IS
    'gives back what was taken in the present period, and returns how much';

-- A view or a BEGIN ATOMIC function holds on to the very function that it calls.  One
-- that is held becomes an ordinary function of the database, which calls the new one.
SET LOCAL search_path = pg_catalog, pg_temp;
DO $do$
DECLARE
    former regprocedure;
    called text;
    style text := current_setting('DateStyle');
BEGIN
    -- In another style, the default origin could be read back as another time.
    PERFORM set_config('DateStyle', 'ISO', true);
    FOR former, called IN
        SELECT p.oid, proname FROM pg_proc p
        JOIN pg_depend ON (classid, objid, deptype) = ('pg_proc'::regclass, p.oid, 'e')
        JOIN pg_extension e ON e.oid = refobjid AND extname = 'sharded_counter'
        WHERE proname IN ('sc_quota_take_1_1', 'sc_quota_reserve_1_1')
    LOOP
        BEGIN
            EXECUTE format('DROP FUNCTION %s', former);
        EXCEPTION WHEN dependent_objects_still_exist THEN
            EXECUTE format(
                'CREATE OR REPLACE FUNCTION %s(%s) BEGIN ATOMIC'
                ' SELECT * FROM %s($1, $2, $3, $4, $5, $6, ''UTC''::text); END',
                former::regproc, pg_get_function_arguments(former),
                '@extschema@.' || replace(called, '_1_1', ''));
            EXECUTE format('ALTER EXTENSION sharded_counter DROP FUNCTION %s', former);
            EXECUTE format('ALTER FUNCTION %s OWNER TO pg_database_owner', former);
        END;
    END LOOP;
    PERFORM set_config('DateStyle', style, true);
END
$do$;
SET LOCAL search_path = @extschema@, pg_temp;

COMMENT ON COLUMN sc_status.kind IS 'named, typed, tracked, stock, quota or slot';

