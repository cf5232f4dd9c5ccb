-- Throttles: token buckets in shared memory.

CREATE FUNCTION sc_throttle(
    key text, quota bigint, period interval, amount bigint DEFAULT 1, burst bigint DEFAULT NULL,
    OUT allowed boolean, OUT remaining bigint, OUT retry_after double precision)
    RETURNS SETOF record AS 'MODULE_PATHNAME' LANGUAGE c ROWS 1
    SUPPORT @extschema@._sc_limit_support;
COMMENT ON FUNCTION sc_throttle(text, bigint, interval, bigint, bigint) IS
    'takes from a token bucket, outside the transaction';

CREATE FUNCTION _sc_throttle_status(
    OUT keys bigint, OUT capacity bigint, OUT evictions bigint, OUT early_refusals bigint)
    AS 'MODULE_PATHNAME', 'sc_throttle_status' LANGUAGE c;
COMMENT ON FUNCTION _sc_throttle_status() IS 'internal: looks over the memory of sc_throttle';

CREATE VIEW sc_throttle_status AS SELECT * FROM @extschema@._sc_throttle_status();
COMMENT ON VIEW sc_throttle_status IS 'the memory of sc_throttle, for the whole server since its start';
COMMENT ON COLUMN sc_throttle_status.keys IS 'the buckets that are not full';
COMMENT ON COLUMN sc_throttle_status.capacity IS 'how many there is room for; 0 before the first call';
COMMENT ON COLUMN sc_throttle_status.evictions IS 'buckets that were forgotten for want of room';
COMMENT ON COLUMN sc_throttle_status.early_refusals IS 'calls that were refused in case theirs was one of those';
GRANT SELECT ON sc_throttle_status TO PUBLIC;

