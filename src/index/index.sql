CREATE PROCEDURE sc_create_index(counters regclass, columns text, name text DEFAULT NULL)
    AS 'MODULE_PATHNAME' LANGUAGE c;
COMMENT ON PROCEDURE sc_create_index(regclass, text, text) IS
    'indexes a counter by its key and merged columns, for ORDER BY and range conditions';

CREATE FUNCTION sc_drop_index(name regclass) RETURNS void
    AS 'MODULE_PATHNAME' LANGUAGE c;
COMMENT ON FUNCTION sc_drop_index(regclass) IS 'removes an index that sc_create_index made';
