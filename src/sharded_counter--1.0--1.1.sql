\echo Use "ALTER EXTENSION sharded_counter UPDATE" to load this file. \quit

-- Leaves the catalog as a fresh install has it.  Like the install script it runs as the
-- superuser, so the rules in preamble.sql hold here too.

-- A logical subscriber compares whole rows of a tracked count's bucket table.
CREATE FUNCTION _sc_stats_eq(@extschema@.sc_stats, @extschema@.sc_stats) RETURNS boolean
    AS 'MODULE_PATHNAME', 'sc_stats_eq' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;
COMMENT ON FUNCTION _sc_stats_eq(@extschema@.sc_stats, @extschema@.sc_stats) IS
    'internal: equality of sc_stats';
CREATE FUNCTION _sc_stats_hash(@extschema@.sc_stats) RETURNS integer
    AS 'MODULE_PATHNAME', 'sc_stats_hash' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;
COMMENT ON FUNCTION _sc_stats_hash(@extschema@.sc_stats) IS 'internal: hash of sc_stats';
CREATE OPERATOR @extschema@.= (
    leftarg = @extschema@.sc_stats, rightarg = @extschema@.sc_stats,
    function = @extschema@._sc_stats_eq, commutator = OPERATOR(@extschema@.=),
    restrict = pg_catalog.eqsel, join = pg_catalog.eqjoinsel, hashes);
COMMENT ON OPERATOR @extschema@.= (@extschema@.sc_stats, @extschema@.sc_stats) IS
    'are all five figures equal?';
CREATE OPERATOR CLASS sc_stats_ops DEFAULT FOR TYPE @extschema@.sc_stats USING hash AS
    OPERATOR 1 @extschema@.=, FUNCTION 1 @extschema@._sc_stats_hash(@extschema@.sc_stats);
COMMENT ON OPERATOR CLASS sc_stats_ops USING hash IS 'makes = the equality of sc_stats';
COMMENT ON OPERATOR FAMILY sc_stats_ops USING hash IS 'holds the operator class sc_stats_ops';
