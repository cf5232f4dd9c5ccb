-- What quotas, slots and throttles share.

CREATE FUNCTION _sc_limit_support(internal) RETURNS internal
    AS 'MODULE_PATHNAME', 'sc_limit_support' LANGUAGE c STRICT;
COMMENT ON FUNCTION _sc_limit_support(internal) IS 'internal: planner support for the limiters';

