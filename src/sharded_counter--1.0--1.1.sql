\echo Use "ALTER EXTENSION sharded_counter UPDATE" to load this file. \quit

-- Leaves the catalog as a fresh install has it.  Like the install script it runs as the
-- superuser, so the rules in preamble.sql hold here too.

-- A logical subscriber compares whole rows of a tracked count's bucket table.
CREATE FUNCTION _sc_stats_eq(@extschema@.sc_stats, @extschema@.sc_stats) RETURNS boolean
    AS 'MODULE_PATHNAME', 'sc_stats_eq' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;
COMMENT ON FUNCTION _sc_stats_eq(@extschema@.sc_stats, @extschema@.sc_stats) IS
    'internal: equality of sc_stats';
CREATE FUNCTION _sc_stats_hash(@extschema@.sc_stats) RETURNS integer
    AS 'MODULE_PATHNAME', 'sc_stats_hash' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;
COMMENT ON FUNCTION _sc_stats_hash(@extschema@.sc_stats) IS 'internal: hash of sc_stats';
CREATE OPERATOR @extschema@.= (
    leftarg = @extschema@.sc_stats, rightarg = @extschema@.sc_stats,
    function = @extschema@._sc_stats_eq, commutator = OPERATOR(@extschema@.=),
    restrict = pg_catalog.eqsel, join = pg_catalog.eqjoinsel, hashes);
COMMENT ON OPERATOR @extschema@.= (@extschema@.sc_stats, @extschema@.sc_stats) IS
    'are all five figures equal?';
CREATE OPERATOR CLASS sc_stats_ops DEFAULT FOR TYPE @extschema@.sc_stats USING hash AS
    OPERATOR 1 @extschema@.=, FUNCTION 1 @extschema@._sc_stats_hash(@extschema@.sc_stats);
COMMENT ON OPERATOR CLASS sc_stats_ops USING hash IS 'makes = the equality of sc_stats';
COMMENT ON OPERATOR FAMILY sc_stats_ops USING hash IS 'holds the operator class sc_stats_ops';

-- One set of event triggers, and one function for writes to views, serve every kind.
DROP EVENT TRIGGER sc_track_before_ddl;
DROP EVENT TRIGGER sc_track_after_ddl;
DROP EVENT TRIGGER sc_track_after_drop;
DROP FUNCTION @extschema@._sc_track_event();

DROP EVENT TRIGGER sc_before_ddl;
CREATE EVENT TRIGGER sc_before_ddl ON ddl_command_start
    EXECUTE FUNCTION @extschema@._sc_before_ddl();
ALTER EVENT TRIGGER sc_before_ddl ENABLE ALWAYS;
COMMENT ON EVENT TRIGGER sc_before_ddl IS 'prepares counters for DDL';
COMMENT ON FUNCTION _sc_before_ddl() IS 'internal: prepares counters for DDL';

DROP EVENT TRIGGER sc_after_ddl;
CREATE EVENT TRIGGER sc_after_ddl ON ddl_command_end
    WHEN TAG IN ('CREATE TABLE', 'ALTER TABLE', 'CREATE FOREIGN TABLE', 'ALTER FOREIGN TABLE',
                 'CREATE INDEX', 'CREATE TRIGGER', 'CREATE RULE', 'ALTER VIEW', 'CREATE SCHEMA',
                 'ALTER DOMAIN', 'ALTER INDEX', 'CREATE FUNCTION', 'CREATE VIEW',
                 'CREATE POLICY', 'ALTER POLICY')
    EXECUTE FUNCTION @extschema@._sc_after_ddl();
COMMENT ON EVENT TRIGGER sc_after_ddl IS 'refuses what a bucket table cannot honour';
ALTER EVENT TRIGGER sc_after_ddl ENABLE ALWAYS;

CREATE OR REPLACE TRIGGER sc_write INSTEAD OF INSERT OR UPDATE OR DELETE ON @extschema@.sc_stock
    FOR EACH ROW EXECUTE FUNCTION @extschema@._sc_view_write();
CREATE OR REPLACE TRIGGER sc_refuse_update BEFORE UPDATE ON @extschema@.sc_stock
    FOR EACH STATEMENT EXECUTE FUNCTION @extschema@._sc_view_write();
DROP FUNCTION @extschema@._sc_stock_write();

COMMENT ON PROCEDURE sc_compact(regclass) IS
    'brings each key back to one row, in one counter or in all that the caller may DELETE from';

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
    PRIMARY KEY (key, period, monthly, origin, bucket)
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
    id uuid PRIMARY KEY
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
COMMENT ON INDEX sc_quota_reservations_pkey IS 'finds a reservation to settle';
COMMENT ON CONSTRAINT sc_quota_reservations_pkey ON sc_quota_reservations IS 'one row for each reservation';
COMMENT ON INDEX sc_quota_reservations_expiry_idx IS 'finds the reservations of a quota that have expired';
SELECT pg_catalog.pg_extension_config_dump('@extschema@.sc_quota_reservations', '');

CREATE VIEW sc_quotas AS
SELECT key, period, origin, used, reserved, resets_at
FROM @extschema@.sc_quota_buckets
WHERE @extschema@._sc_per_key(bucket, ARRAY[]::regprocedure[]);
COMMENT ON VIEW sc_quotas IS 'the quotas in use, as of the present period; DELETE resets';
COMMENT ON COLUMN sc_quotas.key IS 'the quota''s name';
COMMENT ON COLUMN sc_quotas.period IS 'the length of its periods';
COMMENT ON COLUMN sc_quotas.origin IS 'the time that they count from';
COMMENT ON COLUMN sc_quotas.used IS 'what has been taken and settled in the present period';
COMMENT ON COLUMN sc_quotas.reserved IS 'what is reserved in it, and has not expired';
COMMENT ON COLUMN sc_quotas.resets_at IS 'when it ends';

CREATE TRIGGER sc_write INSTEAD OF INSERT OR UPDATE OR DELETE ON sc_quotas
    FOR EACH ROW EXECUTE FUNCTION @extschema@._sc_view_write();
COMMENT ON TRIGGER sc_write ON sc_quotas IS 'resets what is deleted';
CREATE TRIGGER sc_refuse_update BEFORE UPDATE ON sc_quotas
    FOR EACH STATEMENT EXECUTE FUNCTION @extschema@._sc_view_write();
COMMENT ON TRIGGER sc_refuse_update ON sc_quotas IS 'refuses UPDATE';
CREATE CONSTRAINT TRIGGER sc_counter AFTER DELETE ON sc_quota_buckets FROM sc_quotas
    FOR EACH ROW WHEN (false) EXECUTE FUNCTION @extschema@._sc_link('quota');
COMMENT ON TRIGGER sc_counter ON sc_quota_buckets IS 'ties the table to its view, and never fires';

ALTER TABLE sc_quota_buckets OWNER TO pg_database_owner;
ALTER TABLE sc_quota_reservations OWNER TO pg_database_owner;
ALTER VIEW sc_quotas OWNER TO pg_database_owner;

CREATE FUNCTION sc_quota_take(
    key text, quota bigint, period interval, amount bigint DEFAULT 1,
    sliding boolean DEFAULT false, origin timestamptz DEFAULT '2001-01-01 00:00+00',
    OUT allowed boolean, OUT remaining bigint, OUT retry_after double precision,
    OUT resets_at timestamptz)
    AS 'MODULE_PATHNAME' LANGUAGE c;
COMMENT ON FUNCTION sc_quota_take(text, bigint, interval, bigint, boolean, timestamptz) IS
    'takes an amount from a quota, if it fits in the present period';

CREATE FUNCTION sc_quota_reserve(
    key text, quota bigint, period interval, amount bigint,
    expires_after interval DEFAULT '10 minutes', origin timestamptz DEFAULT '2001-01-01 00:00+00',
    OUT allowed boolean, OUT remaining bigint, OUT retry_after double precision,
    OUT resets_at timestamptz, OUT reservation uuid)
    AS 'MODULE_PATHNAME' LANGUAGE c;
COMMENT ON FUNCTION sc_quota_reserve(text, bigint, interval, bigint, interval, timestamptz) IS
    'holds an amount of a quota, if it fits, until it is settled or expires';

CREATE FUNCTION sc_quota_settle(reservation uuid, amount bigint) RETURNS boolean
    AS 'MODULE_PATHNAME' LANGUAGE c;
COMMENT ON FUNCTION sc_quota_settle(uuid, bigint) IS
    'charges the true amount in place of a reservation; false if there is none to settle';

CREATE PROCEDURE sc_create_index(counters regclass, columns text, name text DEFAULT NULL)
    AS 'MODULE_PATHNAME' LANGUAGE c;
COMMENT ON PROCEDURE sc_create_index(regclass, text, text) IS
    'indexes a counter by its key and merged columns, for ORDER BY and range conditions';

CREATE FUNCTION sc_drop_index(name regclass) RETURNS void
    AS 'MODULE_PATHNAME' LANGUAGE c;
COMMENT ON FUNCTION sc_drop_index(regclass) IS 'removes an index that sc_create_index made';

CREATE PROCEDURE sc_retrack(counters regclass, query text DEFAULT NULL)
    AS 'MODULE_PATHNAME' LANGUAGE c;
COMMENT ON PROCEDURE sc_retrack(regclass, text) IS
    'gives a tracked count a new query, or reads its own again by the names that it had';

CREATE FUNCTION _sc_track_suspend(counters regclass) RETURNS void
    AS 'MODULE_PATHNAME', 'sc_track_suspend' LANGUAGE c;
COMMENT ON FUNCTION _sc_track_suspend(regclass) IS
    'internal: stops a tracked count until sc_retrack, so that its columns'' types can change';

-- sc_retrack goes by the names that a count's table and columns have now.
CREATE FUNCTION _sc_track_record_names() RETURNS void
    AS 'MODULE_PATHNAME', 'sc_track_record_names' LANGUAGE c;
SELECT @extschema@._sc_track_record_names();
DROP FUNCTION @extschema@._sc_track_record_names();

CREATE FUNCTION _sc_kinds() RETURNS text[]
    AS 'MODULE_PATHNAME', 'sc_kinds' LANGUAGE c STABLE;
COMMENT ON FUNCTION _sc_kinds() IS 'internal: the kinds of counter';

SET LOCAL search_path = pg_catalog, pg_temp;
CREATE OR REPLACE VIEW @extschema@.sc_status AS
SELECT counters,
       kind,
       @extschema@._sc_track_state(counters) AS state,
       @extschema@._sc_bucket_rows(counters) AS bucket_rows,
       (SELECT sum(pg_stat_get_dead_tuples(part)) FROM unnest(parts) part)::bigint AS dead_rows,
       (SELECT sum(pg_total_relation_size(part)) FROM unnest(parts) part)::bigint AS bytes
FROM (SELECT tgconstrrelid::regclass AS counters,
             split_part(encode(tgargs, 'escape'), E'\\000', 1) AS kind,
             ARRAY(SELECT tgrelid UNION SELECT relid::oid FROM pg_partition_tree(tgrelid)) AS parts
      FROM pg_trigger
      WHERE tgname = 'sc_counter' AND tgparentid = 0 AND tgconstrrelid <> 0) links
WHERE kind = ANY (@extschema@._sc_kinds()) AND has_table_privilege(counters, 'SELECT');
SET LOCAL search_path = @extschema@, pg_temp;
COMMENT ON COLUMN sc_status.kind IS 'named, typed, tracked, stock or quota';

CREATE FUNCTION _sc_diagnose(counters regclass)
    RETURNS TABLE (state text, source regclass, problem text, remedy text)
    AS 'MODULE_PATHNAME', 'sc_diagnose' LANGUAGE c STABLE STRICT ROWS 1;
COMMENT ON FUNCTION _sc_diagnose(regclass) IS 'internal: examines a counter, if the caller may';

SET LOCAL search_path = pg_catalog, pg_temp;
CREATE VIEW @extschema@.sc_health AS
SELECT relid::regclass::text AS counters, state, source::text, problem, remedy
FROM (SELECT tgconstrrelid FROM pg_trigger
      WHERE tgname = 'sc_counter' AND tgparentid = 0 AND tgconstrrelid <> 0
        AND split_part(encode(tgargs, 'escape'), E'\\000', 1) = ANY (@extschema@._sc_kinds())
      UNION -- A counter that has lost its link is known by its view.
      SELECT ev_class FROM pg_proc p
      JOIN pg_depend ON (refclassid, refobjid) = ('pg_proc'::regclass, p.oid)
      JOIN pg_rewrite r ON (classid, objid) = ('pg_rewrite'::regclass, r.oid)
      WHERE proname = '_sc_per_key' AND probin IS NOT NULL) views (relid),
     @extschema@._sc_diagnose(relid);
SET LOCAL search_path = @extschema@, pg_temp;
COMMENT ON VIEW sc_health IS 'what is wrong with each counter, for its readers and for pg_monitor';
COMMENT ON COLUMN sc_health.counters IS 'the counter''s view';
COMMENT ON COLUMN sc_health.state IS 'as in sc_status, or locked while DDL holds the counter';
COMMENT ON COLUMN sc_health.source IS 'the table that a tracked count counts';
COMMENT ON COLUMN sc_health.problem IS 'the worst that is or may be wrong; null if nothing is';
COMMENT ON COLUMN sc_health.remedy IS 'the statement that cures it';
GRANT SELECT ON sc_health TO PUBLIC;

-- Writes to a view count under session_replication_role = replica too.
CREATE FUNCTION _sc_fire_view_triggers_always() RETURNS void
    AS 'MODULE_PATHNAME', 'sc_fire_view_triggers_always' LANGUAGE c;
SELECT @extschema@._sc_fire_view_triggers_always();
DROP FUNCTION @extschema@._sc_fire_view_triggers_always();
