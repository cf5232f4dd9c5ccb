CREATE FUNCTION _sc_per_key_support(internal) RETURNS internal
    AS 'MODULE_PATHNAME', 'sc_per_key_support' LANGUAGE c STRICT;
COMMENT ON FUNCTION _sc_per_key_support(internal) IS 'internal: planner support for _sc_per_key';

CREATE FUNCTION _sc_per_key(bucket integer, aggregates regprocedure[]) RETURNS boolean
    AS 'MODULE_PATHNAME', 'sc_per_key' LANGUAGE c STABLE PARALLEL RESTRICTED
    SUPPORT @extschema@._sc_per_key_support;
COMMENT ON FUNCTION _sc_per_key(integer, regprocedure[]) IS
    'internal: makes a scan of a bucket table return one merged row a key';

