-- Slots: a limit on the work that is in flight.

CREATE TABLE sc_slot_buckets (
    key text COLLATE "C",
    acquired_at timestamptz,
    slot uuid,
    bucket integer,
    expires_at @extschema@.sc_latest NOT NULL,
    released @extschema@.sc_count NOT NULL,
    oldest_held @extschema@.sc_latest NOT NULL,
    PRIMARY KEY (key, acquired_at, slot, bucket)
) WITH (fillfactor = 90, vacuum_truncate = off, toast.vacuum_truncate = off);
CREATE INDEX sc_slot_buckets_slot_idx ON sc_slot_buckets (slot);
COMMENT ON TABLE sc_slot_buckets IS 'the rows behind sc_slots';
COMMENT ON COLUMN sc_slot_buckets.key IS 'the name of the limit';
COMMENT ON COLUMN sc_slot_buckets.acquired_at IS 'orders the slots of a key';
COMMENT ON COLUMN sc_slot_buckets.slot IS 'what sc_slot_acquire returned';
COMMENT ON COLUMN sc_slot_buckets.bucket IS 'tells the rows of one slot apart';
COMMENT ON COLUMN sc_slot_buckets.expires_at IS 'the slot is held until the latest of these';
COMMENT ON COLUMN sc_slot_buckets.released IS 'if not 0 in any of its rows, the slot is free';
COMMENT ON COLUMN sc_slot_buckets.oldest_held IS 'the slots that the key gave out before this time are free';
COMMENT ON INDEX sc_slot_buckets_pkey IS 'finds the slots of a key';
COMMENT ON CONSTRAINT sc_slot_buckets_pkey ON sc_slot_buckets IS 'one row for each slot and bucket';
COMMENT ON INDEX sc_slot_buckets_slot_idx IS 'finds a slot to renew or release';
SELECT pg_catalog.pg_extension_config_dump('@extschema@.sc_slot_buckets', '');

CREATE VIEW sc_slots AS
SELECT key, slot, expires_at
FROM @extschema@.sc_slot_buckets
WHERE @extschema@._sc_per_key(bucket, ARRAY[]::regprocedure[]);
COMMENT ON VIEW sc_slots IS 'the slots that are held; DELETE releases';
COMMENT ON COLUMN sc_slots.key IS 'the name of the limit';
COMMENT ON COLUMN sc_slots.slot IS 'what sc_slot_acquire returned';
COMMENT ON COLUMN sc_slots.expires_at IS 'when it is free, unless it is renewed';

CREATE TRIGGER sc_write INSTEAD OF INSERT OR UPDATE OR DELETE ON sc_slots
    FOR EACH ROW EXECUTE FUNCTION @extschema@._sc_view_write();
COMMENT ON TRIGGER sc_write ON sc_slots IS 'releases what is deleted';
CREATE TRIGGER sc_refuse_update BEFORE UPDATE ON sc_slots
    FOR EACH STATEMENT EXECUTE FUNCTION @extschema@._sc_view_write();
COMMENT ON TRIGGER sc_refuse_update ON sc_slots IS 'refuses UPDATE';
ALTER TABLE sc_slots ENABLE ALWAYS TRIGGER sc_write;
ALTER TABLE sc_slots ENABLE ALWAYS TRIGGER sc_refuse_update;
CREATE CONSTRAINT TRIGGER sc_counter AFTER DELETE ON sc_slot_buckets FROM sc_slots
    FOR EACH ROW WHEN (false) EXECUTE FUNCTION @extschema@._sc_link('slot');
COMMENT ON TRIGGER sc_counter ON sc_slot_buckets IS 'ties the table to its view, and never fires';

ALTER TABLE sc_slot_buckets OWNER TO pg_database_owner;
ALTER VIEW sc_slots OWNER TO pg_database_owner;

CREATE FUNCTION sc_slot_acquire(
    key text, slots integer, expires_after interval DEFAULT '1 minute',
    OUT allowed boolean, OUT remaining bigint, OUT retry_after double precision, OUT slot uuid)
    RETURNS SETOF record AS 'MODULE_PATHNAME' LANGUAGE c ROWS 1
    SUPPORT @extschema@._sc_limit_support;
COMMENT ON FUNCTION sc_slot_acquire(text, integer, interval) IS
    'holds one of a key''s slots, if one is free, until it is released or expires';

CREATE FUNCTION sc_slot_renew(slot uuid, expires_after interval DEFAULT '1 minute') RETURNS boolean
    AS 'MODULE_PATHNAME' LANGUAGE c;
COMMENT ON FUNCTION sc_slot_renew(uuid, interval) IS
    'sets a slot to expire this long from now; false if it is no longer held';

CREATE FUNCTION sc_slot_release(slot uuid) RETURNS boolean
    AS 'MODULE_PATHNAME' LANGUAGE c;
COMMENT ON FUNCTION sc_slot_release(uuid) IS 'frees a slot; false if it is no longer held';

