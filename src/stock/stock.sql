-- Stock: a counter that never goes below zero.

CREATE TABLE sc_stock_buckets (
    key text COLLATE "C",
    bucket integer,
    available @extschema@.sc_count NOT NULL,
    PRIMARY KEY (key, bucket)
) WITH (vacuum_truncate = off, toast.vacuum_truncate = off);
COMMENT ON TABLE sc_stock_buckets IS 'the rows behind sc_stock; a key''s stock is the sum of its rows';
COMMENT ON COLUMN sc_stock_buckets.key IS 'the item''s name';
COMMENT ON COLUMN sc_stock_buckets.bucket IS 'tells the rows of one key apart';
COMMENT ON COLUMN sc_stock_buckets.available IS 'this row''s share of the stock; never negative';
COMMENT ON INDEX sc_stock_buckets_pkey IS 'finds the rows of a key';
COMMENT ON CONSTRAINT sc_stock_buckets_pkey ON sc_stock_buckets IS 'one row for each key and bucket';
SELECT pg_catalog.pg_extension_config_dump('@extschema@.sc_stock_buckets', '');

CREATE VIEW sc_stock AS
SELECT key, available
FROM @extschema@.sc_stock_buckets
WHERE @extschema@._sc_per_key(bucket, ARRAY[]::regprocedure[]);
COMMENT ON VIEW sc_stock IS 'stock, one row a key; INSERT adds and DELETE removes';
COMMENT ON COLUMN sc_stock.key IS 'the item''s name';
COMMENT ON COLUMN sc_stock.available IS 'the units added and not yet taken';

CREATE TRIGGER sc_write INSTEAD OF INSERT OR UPDATE OR DELETE ON sc_stock
    FOR EACH ROW EXECUTE FUNCTION @extschema@._sc_view_write();
COMMENT ON TRIGGER sc_write ON sc_stock IS 'adds what is inserted, and removes what is deleted';
CREATE TRIGGER sc_refuse_update BEFORE UPDATE ON sc_stock
    FOR EACH STATEMENT EXECUTE FUNCTION @extschema@._sc_view_write();
COMMENT ON TRIGGER sc_refuse_update ON sc_stock IS 'refuses UPDATE';
ALTER TABLE sc_stock ENABLE ALWAYS TRIGGER sc_write;
ALTER TABLE sc_stock ENABLE ALWAYS TRIGGER sc_refuse_update;
CREATE CONSTRAINT TRIGGER sc_counter AFTER DELETE ON sc_stock_buckets FROM sc_stock
    FOR EACH ROW WHEN (false) EXECUTE FUNCTION @extschema@._sc_link('stock');
COMMENT ON TRIGGER sc_counter ON sc_stock_buckets IS 'ties the table to its view, and never fires';

ALTER TABLE sc_stock_buckets OWNER TO pg_database_owner;
ALTER VIEW sc_stock OWNER TO pg_database_owner;

CREATE FUNCTION sc_stock_add(key text, amount bigint) RETURNS void
    AS 'MODULE_PATHNAME' LANGUAGE c;
COMMENT ON FUNCTION sc_stock_add(text, bigint) IS 'adds units to an item''s stock';

CREATE FUNCTION sc_stock_take(key text, amount bigint DEFAULT 1) RETURNS boolean
    AS 'MODULE_PATHNAME' LANGUAGE c;
COMMENT ON FUNCTION sc_stock_take(text, bigint) IS
    'takes units from an item''s stock; false, with nothing taken, if there are too few';

CREATE FUNCTION sc_stock_left(key text) RETURNS bigint
    AS 'MODULE_PATHNAME' LANGUAGE c STABLE PARALLEL RESTRICTED;
COMMENT ON FUNCTION sc_stock_left(text) IS 'the units left of an item; 0 for an unknown key';

