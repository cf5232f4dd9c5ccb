-- Named counters: what sc_shard would make of a table (key, total, last_seen).

CREATE TABLE sc_buckets (
    key text COLLATE "C",
    bucket integer,
    total @extschema@.sc_count NOT NULL,
    last_seen @extschema@.sc_latest,
    PRIMARY KEY (key, bucket)
) WITH (vacuum_truncate = off, fillfactor = 85, toast.vacuum_truncate = off);
COMMENT ON TABLE sc_buckets IS 'the rows behind sc_counters; a key''s total is the sum of its rows';
COMMENT ON COLUMN sc_buckets.key IS 'the counter''s name';
COMMENT ON COLUMN sc_buckets.bucket IS 'tells the rows of one key apart';
COMMENT ON COLUMN sc_buckets.total IS 'this row''s share of the total';
COMMENT ON COLUMN sc_buckets.last_seen IS 'the latest increment that went into this row';
COMMENT ON INDEX sc_buckets_pkey IS 'finds the rows of a key';
COMMENT ON CONSTRAINT sc_buckets_pkey ON sc_buckets IS 'one row for each key and bucket';
SELECT pg_catalog.pg_extension_config_dump('@extschema@.sc_buckets', '');

CREATE VIEW sc_counters AS
SELECT key, total, last_seen
FROM @extschema@.sc_buckets
WHERE @extschema@._sc_per_key(bucket, ARRAY[]::regprocedure[]);
ALTER VIEW sc_counters ALTER COLUMN total SET DEFAULT 1;
ALTER VIEW sc_counters ALTER COLUMN last_seen SET DEFAULT now();
COMMENT ON VIEW sc_counters IS 'named counters, one row a key; INSERT adds and DELETE resets';
COMMENT ON COLUMN sc_counters.key IS 'the counter''s name';
COMMENT ON COLUMN sc_counters.total IS 'the sum of its increments';
COMMENT ON COLUMN sc_counters.last_seen IS 'when the latest transaction to increment it began';

CREATE TRIGGER sc_write INSTEAD OF INSERT OR UPDATE OR DELETE ON sc_counters
    FOR EACH ROW EXECUTE FUNCTION @extschema@._sc_view_write();
COMMENT ON TRIGGER sc_write ON sc_counters IS 'adds what is inserted, and removes what is deleted';
CREATE TRIGGER sc_refuse_update BEFORE UPDATE ON sc_counters
    FOR EACH STATEMENT EXECUTE FUNCTION @extschema@._sc_view_write();
COMMENT ON TRIGGER sc_refuse_update ON sc_counters IS 'refuses UPDATE';
ALTER TABLE sc_counters ENABLE ALWAYS TRIGGER sc_write;
ALTER TABLE sc_counters ENABLE ALWAYS TRIGGER sc_refuse_update;
CREATE CONSTRAINT TRIGGER sc_counter AFTER DELETE ON sc_buckets FROM sc_counters
    FOR EACH ROW WHEN (false) EXECUTE FUNCTION @extschema@._sc_link('named');
COMMENT ON TRIGGER sc_counter ON sc_buckets IS 'ties the table to its view, and never fires';

-- A trusted install belongs to the bootstrap superuser, whoever asked for it.
ALTER TABLE sc_buckets OWNER TO pg_database_owner;
ALTER VIEW sc_counters OWNER TO pg_database_owner;

CREATE FUNCTION sc_increment(key text, delta bigint DEFAULT 1) RETURNS void
    AS 'MODULE_PATHNAME' LANGUAGE c;
COMMENT ON FUNCTION sc_increment(text, bigint) IS 'adds to a named counter, without waiting';

CREATE FUNCTION sc_total(key text) RETURNS bigint
    AS 'MODULE_PATHNAME' LANGUAGE c STABLE PARALLEL RESTRICTED;
COMMENT ON FUNCTION sc_total(text) IS 'the total of a named counter; 0 for an unknown key';

CREATE FUNCTION sc_reset(key text) RETURNS bigint
    AS 'MODULE_PATHNAME' LANGUAGE c;
COMMENT ON FUNCTION sc_reset(text) IS 'removes a named counter, and returns the amount removed';

CREATE FUNCTION sc_set(key text, total bigint) RETURNS bigint
    AS 'MODULE_PATHNAME' LANGUAGE c;
COMMENT ON FUNCTION sc_set(text, bigint) IS 'gives a named counter a total, and returns the one replaced';

CREATE FUNCTION sc_set("row" anyelement) RETURNS void
    AS 'MODULE_PATHNAME', 'sc_set_row' LANGUAGE c;
COMMENT ON FUNCTION sc_set(anyelement) IS 'gives a key of a sharded table the values of a row';

