-- Every function and view, against a role for each privilege on every counter's view.
-- Each row names the roles that are allowed.
\set SHOW_CONTEXT never
SET client_min_messages = warning; -- a slow compaction reports its progress
CREATE ROLE regress_none;
CREATE ROLE regress_select;
CREATE ROLE regress_insert;
CREATE ROLE regress_update;
CREATE ROLE regress_delete;
CREATE ROLE regress_others;
CREATE ROLE regress_owner;
CREATE SCHEMA matrix AUTHORIZATION regress_owner;
GRANT USAGE ON SCHEMA matrix TO PUBLIC;
SET search_path = matrix, public;

SET ROLE regress_owner;
CREATE TABLE plain (k int PRIMARY KEY, n sc_count);
CREATE TABLE typed (k int PRIMARY KEY, n sc_count) PARTITION BY LIST (k);
CREATE TABLE part PARTITION OF typed DEFAULT;
SELECT sc_shard('typed');
INSERT INTO typed VALUES (1, 1);
CALL sc_create_index('typed', 'n DESC', 'ranked');
CREATE TABLE tenants (k int PRIMARY KEY, n sc_count);
SELECT sc_shard('tenants');
INSERT INTO tenants VALUES (1, 1), (2, 1);
ALTER TABLE tenants_buckets ENABLE ROW LEVEL SECURITY;
CREATE POLICY first ON tenants_buckets USING (k = 1);
GRANT SELECT ON tenants TO regress_select;
GRANT INSERT ON tenants TO regress_insert;
CREATE TABLE source (k int);
CALL sc_track('tracked', 'SELECT count(*) FROM source');
RESET ROLE;
SELECT sc_increment('k'), sc_stock_add('k', 1), (sc_quota_take('k', 9, '1000 years')).allowed;
SELECT allowed FROM sc_slot_acquire('k', 9, '1 day');

GRANT SELECT ON sc_counters, sc_stock, sc_quotas, sc_slots, typed, tracked, plain, source TO regress_select;
GRANT INSERT ON sc_counters, sc_stock, sc_quotas, sc_slots, typed, tracked, plain, source TO regress_insert;
GRANT UPDATE ON sc_counters, sc_stock, sc_quotas, sc_slots, typed, tracked, plain, source TO regress_update;
GRANT DELETE ON sc_counters, sc_stock, sc_quotas, sc_slots, typed, tracked, plain, source TO regress_delete;
GRANT TRUNCATE, REFERENCES, TRIGGER ON sc_counters, sc_stock, sc_quotas, sc_slots, typed, tracked, plain, source
    TO regress_others;

-- A query that finds nothing was not allowed to see anything.
CREATE FUNCTION allowed(who text, statement text) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    rows bigint;
BEGIN
    PERFORM set_config('role', 'regress_' || who, true);
    EXECUTE statement;
    GET DIAGNOSTICS rows = ROW_COUNT;
    RAISE 'undo it';
EXCEPTION
    WHEN raise_exception THEN RETURN rows > 0 OR statement NOT LIKE 'SELECT%';
    WHEN insufficient_privilege THEN RETURN false;
END $$;

CREATE TABLE attempts AS SELECT * FROM unnest(ARRAY[
    $$SELECT sc_total('k')$$,
    $$SELECT sc_increment('k')$$,
    $$SELECT sc_increment_async('k')$$,
    $$SELECT sc_reset('k')$$,
    $$SELECT sc_set('k', 1)$$,
    $$SELECT * FROM sc_counters$$,
    $$INSERT INTO sc_counters VALUES ('k')$$,
    $$DELETE FROM sc_counters$$,
    $$DELETE FROM sc_counters RETURNING *$$,
    $$CALL sc_compact('sc_counters')$$,
    $$SELECT * FROM sc_async_status$$,
    $$SELECT * FROM _sc_async_status()$$,

    $$SELECT sc_stock_left('k')$$,
    $$SELECT sc_stock_add('k', 1)$$,
    $$SELECT sc_stock_take('k')$$,
    $$SELECT * FROM sc_stock$$,
    $$INSERT INTO sc_stock VALUES ('k', 1)$$,
    $$DELETE FROM sc_stock$$,
    $$CALL sc_compact('sc_stock')$$,

    $$SELECT sc_quota_take('k', 9, '1 day')$$,
    $$SELECT sc_quota_reserve('k', 9, '1 day', 1)$$,
    $$SELECT sc_quota_settle(gen_random_uuid(), 1)$$,
    $$SELECT * FROM sc_quotas$$,
    $$DELETE FROM sc_quotas$$,
    $$CALL sc_compact('sc_quotas')$$,
    $$SELECT sc_quota_refund('k', '1 day', 1)$$,
    $$SELECT sc_throttle('k', 9, '1 day')$$,
    $$SELECT * FROM sc_throttle_status, _sc_throttle_status()$$,

    $$SELECT sc_slot_acquire('k', 9)$$,
    $$SELECT sc_slot_renew(gen_random_uuid())$$,
    $$SELECT sc_slot_release(gen_random_uuid())$$,
    $$SELECT * FROM sc_slots$$,
    $$DELETE FROM sc_slots$$,

    $$SELECT sc_shard('plain')$$,
    $$SELECT * FROM typed$$,
    $$INSERT INTO typed VALUES (1, 1)$$,
    $$DELETE FROM typed$$,
    $$CALL sc_compact('typed')$$,
    $$CALL sc_compact('part')$$,
    $$SELECT sc_add_column('typed', 'm', 'sc_max')$$,
    $$SELECT sc_unshard('typed')$$,
    $$CALL sc_create_index('typed', 'n')$$,
    $$SELECT sc_drop_index('ranked')$$,

    $$SELECT * FROM tenants WHERE k = 1$$,
    $$SELECT * FROM tenants WHERE k = 2$$,
    $$INSERT INTO tenants VALUES (1, 1)$$,
    $$INSERT INTO tenants VALUES (2, 1)$$,
    $$SELECT _sc_bucket_rows('tenants') WHERE _sc_bucket_rows('tenants') > 0$$,
    $$CREATE POLICY more ON tenants_buckets USING (true)$$,
    $$ALTER TABLE tenants ENABLE ALWAYS TRIGGER sc_write$$,

    $$CALL sc_track('another', 'SELECT count(*) FROM source')$$,
    $$SELECT * FROM tracked$$,
    $$SELECT count(*) FROM sc_verify('tracked')$$,
    $$CALL sc_compact('tracked')$$,
    $$SELECT sc_repair('tracked')$$,
    $$CALL sc_retrack('tracked')$$,
    $$SELECT sc_suspend('tracked')$$,
    $$SELECT _sc_track_suspend('tracked')$$,
    $$SELECT sc_untrack('tracked')$$,

    $$SELECT * FROM sc_status$$,
    $$SELECT * FROM sc_health$$,
    $$SELECT * FROM _sc_diagnose('tracked')$$,
    $$SELECT _sc_bucket_rows('typed')$$,
    $$SELECT _sc_track_state('tracked')$$,
    $$SELECT * FROM sc_buckets$$,
    $$SELECT * FROM sc_stock_buckets$$,
    $$SELECT * FROM sc_quota_buckets$$,
    $$SELECT * FROM sc_quota_reservations$$,
    $$SELECT * FROM sc_slot_buckets$$,
    $$SELECT * FROM part WHERE _sc_per_key(bucket, '{}')$$,
    $$SELECT count(*) FROM tracked_buckets$$,
    $$SELECT * FROM tracked_query$$,
    $$DELETE FROM tracked_state$$,
    $$TRUNCATE typed_buckets$$]) WITH ORDINALITY a (statement, position);
SELECT statement,
       (SELECT string_agg(who, ', ')
        FROM unnest('{none,select,insert,update,delete,others,owner}'::text[]) who
        WHERE allowed(who, statement)) AS allowed
FROM attempts ORDER BY position;

-- What is not in the matrix touches no count, or is for PostgreSQL alone to call.
SELECT DISTINCT proname FROM pg_proc
WHERE proname ~ '^_?sc_' AND prorettype NOT IN ('trigger'::regtype, 'event_trigger'::regtype)
  AND proname !~ '^_?sc_stats' AND NOT EXISTS (SELECT FROM attempts WHERE statement ~ (proname || '\('))
ORDER BY 1;

-- A view or a trigger of one's own opens no way in.
GRANT CREATE ON SCHEMA matrix TO regress_none;
SET ROLE regress_none;
CREATE VIEW forged AS SELECT key, total, last_seen FROM sc_buckets
WHERE _sc_per_key(bucket, ARRAY[]::regprocedure[]);
CREATE TRIGGER sc_write INSTEAD OF INSERT ON forged FOR EACH ROW EXECUTE FUNCTION _sc_view_write();
SELECT * FROM forged;
INSERT INTO forged VALUES ('k', 100);
CALL sc_compact('forged');
RESET ROLE;
SELECT sc_total('k'), sc_stock_left('k');

DROP SCHEMA matrix CASCADE;
REVOKE ALL ON sc_counters, sc_stock, sc_quotas, sc_slots
    FROM regress_select, regress_insert, regress_update, regress_delete, regress_others;
DROP ROLE regress_none, regress_select, regress_insert, regress_update, regress_delete,
    regress_others, regress_owner;
TRUNCATE sc_buckets, sc_stock_buckets, sc_quota_buckets, sc_slot_buckets;
