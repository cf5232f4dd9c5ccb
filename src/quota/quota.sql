-- Quotas: counters that admit only so much in each period.

CREATE TABLE sc_quota_buckets (
    key text COLLATE "C",
    period interval,
    monthly boolean,
    origin timestamptz,
    bucket integer,
    resets_at @extschema@.sc_latest NOT NULL,
    used @extschema@.sc_count NOT NULL,
    reserved @extschema@.sc_count NOT NULL,
    previous_used @extschema@.sc_count NOT NULL,
    previous_reserved @extschema@.sc_count NOT NULL,
    time_zone text COLLATE "C" DEFAULT 'UTC',
    slices bigint[],
    PRIMARY KEY (key, period, monthly, origin, time_zone, bucket)
) WITH (fillfactor = 90, vacuum_truncate = off, toast.vacuum_truncate = off);
COMMENT ON TABLE sc_quota_buckets IS 'the rows behind sc_quotas; each has a share of two periods';
COMMENT ON COLUMN sc_quota_buckets.key IS 'the quota''s name';
COMMENT ON COLUMN sc_quota_buckets.period IS 'the length of the quota''s periods';
COMMENT ON COLUMN sc_quota_buckets.monthly IS 'tells a month from 30 days';
COMMENT ON COLUMN sc_quota_buckets.origin IS 'the time that the periods count from';
COMMENT ON COLUMN sc_quota_buckets.bucket IS 'tells the rows of one quota apart';
COMMENT ON COLUMN sc_quota_buckets.resets_at IS 'the end of this row''s period';
COMMENT ON COLUMN sc_quota_buckets.used IS 'this row''s share of that period''s use';
COMMENT ON COLUMN sc_quota_buckets.reserved IS 'this row''s share of that period''s reservations';
COMMENT ON COLUMN sc_quota_buckets.previous_used IS 'as used, for the period before';
COMMENT ON COLUMN sc_quota_buckets.previous_reserved IS 'as reserved, for the period before';
COMMENT ON COLUMN sc_quota_buckets.time_zone IS 'the zone whose clock turns days and months';
COMMENT ON COLUMN sc_quota_buckets.slices IS 'when this row''s use leaves a sliding window';
COMMENT ON INDEX sc_quota_buckets_pkey IS 'finds the rows of a quota';
COMMENT ON CONSTRAINT sc_quota_buckets_pkey ON sc_quota_buckets IS 'one row for each quota and bucket';
SELECT pg_catalog.pg_extension_config_dump('@extschema@.sc_quota_buckets', '');

CREATE TABLE sc_quota_reservations (
    key text COLLATE "C" NOT NULL,
    period interval NOT NULL,
    monthly boolean NOT NULL,
    origin timestamptz NOT NULL,
    released boolean NOT NULL,
    expires_at timestamptz NOT NULL,
    resets_at timestamptz NOT NULL,
    amount bigint NOT NULL,
    node integer NOT NULL,
    id uuid PRIMARY KEY,
    time_zone text COLLATE "C" NOT NULL DEFAULT 'UTC'
) WITH (vacuum_truncate = off, toast.vacuum_truncate = off);
CREATE INDEX sc_quota_reservations_expiry_idx
    ON sc_quota_reservations (key, period, monthly, origin, released, expires_at);
COMMENT ON TABLE sc_quota_reservations IS 'the reservations that can still be settled';
COMMENT ON COLUMN sc_quota_reservations.key IS 'as in sc_quota_buckets';
COMMENT ON COLUMN sc_quota_reservations.period IS 'as in sc_quota_buckets';
COMMENT ON COLUMN sc_quota_reservations.monthly IS 'as in sc_quota_buckets';
COMMENT ON COLUMN sc_quota_reservations.origin IS 'as in sc_quota_buckets';
COMMENT ON COLUMN sc_quota_reservations.released IS 'has the amount been taken off the quota''s rows?';
COMMENT ON COLUMN sc_quota_reservations.expires_at IS 'when the amount stops counting';
COMMENT ON COLUMN sc_quota_reservations.resets_at IS 'the end of the period that it was made in';
COMMENT ON COLUMN sc_quota_reservations.amount IS 'what was reserved';
COMMENT ON COLUMN sc_quota_reservations.node IS 'the node that made it';
COMMENT ON COLUMN sc_quota_reservations.id IS 'what sc_quota_reserve returned';
COMMENT ON COLUMN sc_quota_reservations.time_zone IS 'as in sc_quota_buckets';
COMMENT ON INDEX sc_quota_reservations_pkey IS 'finds a reservation to settle';
COMMENT ON CONSTRAINT sc_quota_reservations_pkey ON sc_quota_reservations IS 'one row for each reservation';
COMMENT ON INDEX sc_quota_reservations_expiry_idx IS 'finds the reservations of a quota that have expired';
SELECT pg_catalog.pg_extension_config_dump('@extschema@.sc_quota_reservations', '');

-- Every merged column must have a rule, though the kind merges whole rows in their place.
CREATE VIEW sc_quotas AS
SELECT key, period, origin, used, reserved, resets_at, time_zone
FROM @extschema@.sc_quota_buckets
WHERE @extschema@._sc_per_key(bucket,
    ARRAY[NULL, NULL, NULL, NULL, NULL, 'pg_catalog.max(anyarray)']::regprocedure[]);
COMMENT ON VIEW sc_quotas IS 'the quotas in use, as of the present period; DELETE resets';
COMMENT ON COLUMN sc_quotas.key IS 'the quota''s name';
COMMENT ON COLUMN sc_quotas.period IS 'the length of its periods';
COMMENT ON COLUMN sc_quotas.origin IS 'the time that they count from';
COMMENT ON COLUMN sc_quotas.used IS 'what has been taken and settled in the present period';
COMMENT ON COLUMN sc_quotas.reserved IS 'what is reserved in it, and has not expired';
COMMENT ON COLUMN sc_quotas.resets_at IS 'when it ends';
COMMENT ON COLUMN sc_quotas.time_zone IS 'the zone whose clock turns its days and months';

CREATE TRIGGER sc_write INSTEAD OF INSERT OR UPDATE OR DELETE ON sc_quotas
    FOR EACH ROW EXECUTE FUNCTION @extschema@._sc_view_write();
COMMENT ON TRIGGER sc_write ON sc_quotas IS 'resets what is deleted';
CREATE TRIGGER sc_refuse_update BEFORE UPDATE ON sc_quotas
    FOR EACH STATEMENT EXECUTE FUNCTION @extschema@._sc_view_write();
COMMENT ON TRIGGER sc_refuse_update ON sc_quotas IS 'refuses UPDATE';
ALTER TABLE sc_quotas ENABLE ALWAYS TRIGGER sc_write;
ALTER TABLE sc_quotas ENABLE ALWAYS TRIGGER sc_refuse_update;
CREATE CONSTRAINT TRIGGER sc_counter AFTER DELETE ON sc_quota_buckets FROM sc_quotas
    FOR EACH ROW WHEN (false) EXECUTE FUNCTION @extschema@._sc_link('quota');
COMMENT ON TRIGGER sc_counter ON sc_quota_buckets IS 'ties the table to its view, and never fires';

ALTER TABLE sc_quota_buckets OWNER TO pg_database_owner;
ALTER TABLE sc_quota_reservations OWNER TO pg_database_owner;
ALTER VIEW sc_quotas OWNER TO pg_database_owner;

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

CREATE FUNCTION sc_quota_settle(reservation uuid, amount bigint) RETURNS boolean
    AS 'MODULE_PATHNAME' LANGUAGE c;
COMMENT ON FUNCTION sc_quota_settle(uuid, bigint) IS
    'charges the true amount in place of a reservation; false if there is none to settle';

