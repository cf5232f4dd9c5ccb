CREATE TYPE sc_stats;
CREATE FUNCTION _sc_stats_in(cstring) RETURNS @extschema@.sc_stats
    AS 'MODULE_PATHNAME', 'sc_stats_in' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;
CREATE FUNCTION _sc_stats_out(@extschema@.sc_stats) RETURNS cstring
    AS 'MODULE_PATHNAME', 'sc_stats_out' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;
CREATE FUNCTION _sc_stats_recv(internal) RETURNS @extschema@.sc_stats
    AS 'MODULE_PATHNAME', 'sc_stats_recv' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;
CREATE FUNCTION _sc_stats_send(@extschema@.sc_stats) RETURNS bytea
    AS 'MODULE_PATHNAME', 'sc_stats_send' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;
CREATE TYPE sc_stats (
    input = @extschema@._sc_stats_in, output = @extschema@._sc_stats_out,
    receive = @extschema@._sc_stats_recv, send = @extschema@._sc_stats_send,
    alignment = double, storage = main);
COMMENT ON TYPE sc_stats IS 'the exact count, sum, sum of squares, minimum and maximum of numbers';
COMMENT ON FUNCTION _sc_stats_in(cstring) IS 'internal: text input of sc_stats';
COMMENT ON FUNCTION _sc_stats_out(@extschema@.sc_stats) IS 'internal: text output of sc_stats';
COMMENT ON FUNCTION _sc_stats_recv(internal) IS 'internal: binary input of sc_stats';
COMMENT ON FUNCTION _sc_stats_send(@extschema@.sc_stats) IS 'internal: binary output of sc_stats';

CREATE CAST (smallint AS @extschema@.sc_stats) WITH INOUT AS ASSIGNMENT;
COMMENT ON CAST (smallint AS @extschema@.sc_stats) IS 'the statistics of one number';
CREATE CAST (integer AS @extschema@.sc_stats) WITH INOUT AS ASSIGNMENT;
COMMENT ON CAST (integer AS @extschema@.sc_stats) IS 'the statistics of one number';
CREATE CAST (bigint AS @extschema@.sc_stats) WITH INOUT AS ASSIGNMENT;
COMMENT ON CAST (bigint AS @extschema@.sc_stats) IS 'the statistics of one number';
CREATE CAST (numeric AS @extschema@.sc_stats) WITH INOUT AS ASSIGNMENT;
COMMENT ON CAST (numeric AS @extschema@.sc_stats) IS 'the statistics of one number';
CREATE CAST (real AS @extschema@.sc_stats) WITH INOUT AS ASSIGNMENT;
COMMENT ON CAST (real AS @extschema@.sc_stats) IS 'the statistics of one number';
CREATE CAST (double precision AS @extschema@.sc_stats) WITH INOUT AS ASSIGNMENT;
COMMENT ON CAST (double precision AS @extschema@.sc_stats) IS 'the statistics of one number';

CREATE FUNCTION _sc_stats_merge(@extschema@.sc_stats, @extschema@.sc_stats)
    RETURNS @extschema@.sc_stats
    AS 'MODULE_PATHNAME', 'sc_stats_merge' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;
COMMENT ON FUNCTION _sc_stats_merge(@extschema@.sc_stats, @extschema@.sc_stats) IS
    'internal: the statistics of two sets of numbers together';
CREATE AGGREGATE sc_merge(@extschema@.sc_stats) (
    sfunc = @extschema@._sc_stats_merge, combinefunc = @extschema@._sc_stats_merge,
    stype = @extschema@.sc_stats, parallel = safe);
COMMENT ON AGGREGATE sc_merge(@extschema@.sc_stats) IS 'merges statistics';

CREATE FUNCTION sc_avg(stats @extschema@.sc_stats) RETURNS numeric
    AS 'MODULE_PATHNAME' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;
COMMENT ON FUNCTION sc_avg(@extschema@.sc_stats) IS 'avg() of the numbers';

CREATE FUNCTION sc_stddev(stats @extschema@.sc_stats) RETURNS numeric
    AS 'MODULE_PATHNAME' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;
COMMENT ON FUNCTION sc_stddev(@extschema@.sc_stats) IS 'stddev() of the numbers';

CREATE FUNCTION sc_summary(stats @extschema@.sc_stats,
                           OUT count bigint, OUT sum numeric, OUT min numeric, OUT max numeric)
    AS 'MODULE_PATHNAME' LANGUAGE c IMMUTABLE PARALLEL SAFE;
COMMENT ON FUNCTION sc_summary(@extschema@.sc_stats) IS
    'count(), sum(), min() and max() of the numbers';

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

