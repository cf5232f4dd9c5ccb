CREATE PROCEDURE sc_track(name text, query text, inserts_only boolean DEFAULT false)
    AS 'MODULE_PATHNAME' LANGUAGE c;
COMMENT ON PROCEDURE sc_track(text, text, boolean) IS
    'creates a view that always equals a GROUP BY query over one table';

CREATE PROCEDURE sc_retrack(counters regclass, query text DEFAULT NULL)
    AS 'MODULE_PATHNAME' LANGUAGE c;
COMMENT ON PROCEDURE sc_retrack(regclass, text) IS
    'gives a tracked count a new query, or reads its own again by the names that it had';

CREATE FUNCTION sc_suspend(counters regclass) RETURNS void
    AS 'MODULE_PATHNAME', 'sc_track_suspend' LANGUAGE c;
COMMENT ON FUNCTION sc_suspend(regclass) IS
    'stops a tracked count until sc_retrack, so that its columns'' types can change';

CREATE FUNCTION _sc_track_suspend(counters regclass) RETURNS void
    AS 'MODULE_PATHNAME', 'sc_track_suspend' LANGUAGE c;
COMMENT ON FUNCTION _sc_track_suspend(regclass) IS
    'internal: stops a tracked count until sc_retrack, so that its columns'' types can change';

CREATE FUNCTION sc_verify(counters regclass) RETURNS TABLE (key jsonb, expected jsonb, actual jsonb)
    AS 'MODULE_PATHNAME' LANGUAGE c STABLE PARALLEL UNSAFE;
COMMENT ON FUNCTION sc_verify(regclass) IS 'the groups in which a tracked count differs from its query';

CREATE FUNCTION sc_repair(counters regclass) RETURNS bigint
    AS 'MODULE_PATHNAME' LANGUAGE c;
COMMENT ON FUNCTION sc_repair(regclass) IS
    'makes a tracked count equal its query again, and returns the number of groups corrected';

CREATE FUNCTION sc_untrack(counters regclass) RETURNS void
    AS 'MODULE_PATHNAME' LANGUAGE c;
COMMENT ON FUNCTION sc_untrack(regclass) IS 'removes a tracked count and its triggers';

CREATE FUNCTION _sc_track_row(counters regclass, VARIADIC "any") RETURNS boolean
    AS 'MODULE_PATHNAME', 'sc_track_row' LANGUAGE c;
COMMENT ON FUNCTION _sc_track_row(regclass, "any") IS 'internal: counts a row of a tracked table';

CREATE FUNCTION _sc_track_truncate() RETURNS trigger
    AS 'MODULE_PATHNAME', 'sc_track_truncate' LANGUAGE c;
COMMENT ON FUNCTION _sc_track_truncate() IS 'internal: follows TRUNCATE of a tracked table';

CREATE FUNCTION _sc_track_refuse() RETURNS trigger
    AS 'MODULE_PATHNAME', 'sc_track_refuse' LANGUAGE c;
COMMENT ON FUNCTION _sc_track_refuse() IS 'internal: refuses writes to a tracked count';

CREATE FUNCTION _sc_track_guard() RETURNS trigger
    AS 'MODULE_PATHNAME', 'sc_track_guard' LANGUAGE c;
COMMENT ON FUNCTION _sc_track_guard() IS
    'internal: notices a write to a tracked count''s own tables';

CREATE FUNCTION _sc_track_ready(state regclass, query regclass, source regclass, inserts_only boolean)
    RETURNS boolean
    AS 'MODULE_PATHNAME', 'sc_track_ready' LANGUAGE c STABLE STRICT PARALLEL RESTRICTED;
COMMENT ON FUNCTION _sc_track_ready(regclass, regclass, regclass, boolean) IS
    'internal: names the parts of a tracked count, and refuses to read one that is not whole';
