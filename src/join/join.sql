CREATE FUNCTION _sc_join_stage(query regclass, changes regclass, shared_keys integer[],
                               VARIADIC inputs regclass[]) RETURNS boolean
    AS 'MODULE_PATHNAME', 'sc_join_stage' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;
COMMENT ON FUNCTION _sc_join_stage(regclass, regclass, integer[], regclass[]) IS
    'internal: names the parts of a count through joins';

CREATE FUNCTION _sc_join_changes(part anyelement, only_present boolean) RETURNS SETOF anyelement
    AS 'MODULE_PATHNAME', 'sc_join_changes' LANGUAGE c STABLE PARALLEL UNSAFE;
COMMENT ON FUNCTION _sc_join_changes(anyelement, boolean) IS
    'internal: the groups of a part that have changed since they were filed';

CREATE FUNCTION _sc_join_kept(part regclass, place tid) RETURNS boolean
    AS 'MODULE_PATHNAME', 'sc_join_kept' LANGUAGE c STABLE STRICT PARALLEL UNSAFE;
COMMENT ON FUNCTION _sc_join_kept(regclass, tid) IS 'internal: is a filed row unchanged?';

CREATE FUNCTION _sc_join_single(rows bigint) RETURNS boolean
    AS 'MODULE_PATHNAME', 'sc_join_single' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;
COMMENT ON FUNCTION _sc_join_single(bigint) IS 'internal: refuses to show two rows as one';

CREATE FUNCTION _sc_spelling(anyelement) RETURNS integer
    AS 'MODULE_PATHNAME', 'sc_spelling' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;
COMMENT ON FUNCTION _sc_spelling(anyelement) IS 'internal: tells equal values apart by their bytes';

CREATE FUNCTION _sc_times(interval, bigint) RETURNS interval
    AS 'MODULE_PATHNAME', 'sc_times' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;
COMMENT ON FUNCTION _sc_times(interval, bigint) IS 'internal: multiplies an interval exactly';

