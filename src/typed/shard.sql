CREATE FUNCTION sc_shard(counters regclass) RETURNS void
    AS 'MODULE_PATHNAME' LANGUAGE c;
COMMENT ON FUNCTION sc_shard(regclass) IS
    'turns a table into a counter: a view of the same name over a bucket table';

CREATE FUNCTION sc_add_column(counters regclass, column_name text, column_type text) RETURNS void
    AS 'MODULE_PATHNAME' LANGUAGE c;
COMMENT ON FUNCTION sc_add_column(regclass, text, text) IS 'adds a merged column to a sharded table';

CREATE FUNCTION sc_unshard(counters regclass) RETURNS void
    AS 'MODULE_PATHNAME' LANGUAGE c;
COMMENT ON FUNCTION sc_unshard(regclass) IS 'turns a sharded table back into a plain one';

