CREATE FUNCTION sc_set(key text, total bigint) RETURNS bigint
    AS 'MODULE_PATHNAME' LANGUAGE c;
COMMENT ON FUNCTION sc_set(text, bigint) IS 'gives a named counter a total, and returns the one replaced';

CREATE FUNCTION sc_set("row" anyelement) RETURNS void
    AS 'MODULE_PATHNAME', 'sc_set_row' LANGUAGE c;
COMMENT ON FUNCTION sc_set(anyelement) IS 'gives a key of a sharded table the values of a row';

