CREATE FUNCTION sc_set(key text, total bigint) RETURNS bigint
    AS 'MODULE_PATHNAME' LANGUAGE c;
COMMENT ON FUNCTION sc_set(text, bigint) IS 'gives a named counter a total, and returns the one replaced';

CREATE FUNCTION sc_set("row" anyelement) RETURNS void
    AS 'MODULE_PATHNAME', 'sc_set_row' LANGUAGE c;
COMMENT ON FUNCTION sc_set(anyelement) IS 'gives a key of a sharded table the values of a row';

-- A fillfactor that the owner has chosen stays.
DO $$
BEGIN
    IF (SELECT relkind OPERATOR(pg_catalog.=) 'r' AND reloptions::pg_catalog.text OPERATOR(pg_catalog.~) 'fillfactor' IS NOT TRUE
        FROM pg_catalog.pg_class
        WHERE oid OPERATOR(pg_catalog.=) pg_catalog.to_regclass('@extschema@.sc_buckets')::pg_catalog.oid) THEN
        ALTER TABLE @extschema@.sc_buckets SET (fillfactor = 85);
    END IF;
END $$;

