-- A column's type says how its values merge.  src/table/merge.c knows these by name.

CREATE DOMAIN sc_count AS bigint;
COMMENT ON DOMAIN sc_count IS 'a bigint that merges by adding';
CREATE AGGREGATE sc_merge(@extschema@.sc_count) (
    sfunc = pg_catalog.int8pl, combinefunc = pg_catalog.int8pl,
    stype = bigint, parallel = safe);
COMMENT ON AGGREGATE sc_merge(@extschema@.sc_count) IS 'merges by adding';

CREATE DOMAIN sc_sum AS numeric;
COMMENT ON DOMAIN sc_sum IS 'a numeric that merges by adding';
CREATE AGGREGATE sc_merge(@extschema@.sc_sum) (
    sfunc = pg_catalog.numeric_add, combinefunc = pg_catalog.numeric_add,
    stype = numeric, parallel = safe);
COMMENT ON AGGREGATE sc_merge(@extschema@.sc_sum) IS 'merges by adding';

CREATE DOMAIN sc_min AS numeric;
COMMENT ON DOMAIN sc_min IS 'a numeric that merges by keeping the least';
CREATE AGGREGATE sc_merge(@extschema@.sc_min) (
    sfunc = pg_catalog.numeric_smaller, combinefunc = pg_catalog.numeric_smaller,
    stype = numeric, parallel = safe);
COMMENT ON AGGREGATE sc_merge(@extschema@.sc_min) IS 'merges by keeping the least';

CREATE DOMAIN sc_max AS numeric;
COMMENT ON DOMAIN sc_max IS 'a numeric that merges by keeping the greatest';
CREATE AGGREGATE sc_merge(@extschema@.sc_max) (
    sfunc = pg_catalog.numeric_larger, combinefunc = pg_catalog.numeric_larger,
    stype = numeric, parallel = safe);
COMMENT ON AGGREGATE sc_merge(@extschema@.sc_max) IS 'merges by keeping the greatest';

CREATE DOMAIN sc_earliest AS timestamptz;
COMMENT ON DOMAIN sc_earliest IS 'a timestamptz that merges by keeping the earliest';
CREATE AGGREGATE sc_merge(@extschema@.sc_earliest) (
    sfunc = pg_catalog.timestamptz_smaller, combinefunc = pg_catalog.timestamptz_smaller,
    stype = timestamptz, parallel = safe);
COMMENT ON AGGREGATE sc_merge(@extschema@.sc_earliest) IS 'merges by keeping the earliest';

CREATE DOMAIN sc_latest AS timestamptz;
COMMENT ON DOMAIN sc_latest IS 'a timestamptz that merges by keeping the latest';
CREATE AGGREGATE sc_merge(@extschema@.sc_latest) (
    sfunc = pg_catalog.timestamptz_larger, combinefunc = pg_catalog.timestamptz_larger,
    stype = timestamptz, parallel = safe);
COMMENT ON AGGREGATE sc_merge(@extschema@.sc_latest) IS 'merges by keeping the latest';

