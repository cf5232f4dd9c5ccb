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

-- One set of event triggers, and one function for writes to views, serve every kind.
DROP EVENT TRIGGER sc_track_before_ddl;
DROP EVENT TRIGGER sc_track_after_ddl;
DROP EVENT TRIGGER sc_track_after_drop;
DROP FUNCTION @extschema@._sc_track_event();

DROP EVENT TRIGGER sc_before_ddl;
CREATE EVENT TRIGGER sc_before_ddl ON ddl_command_start
    EXECUTE FUNCTION @extschema@._sc_before_ddl();
ALTER EVENT TRIGGER sc_before_ddl ENABLE ALWAYS;
COMMENT ON EVENT TRIGGER sc_before_ddl IS 'prepares counters for DDL';
COMMENT ON FUNCTION _sc_before_ddl() IS 'internal: prepares counters for DDL';

DROP EVENT TRIGGER sc_after_ddl;
CREATE EVENT TRIGGER sc_after_ddl ON ddl_command_end
    WHEN TAG IN ('CREATE TABLE', 'ALTER TABLE', 'CREATE FOREIGN TABLE', 'ALTER FOREIGN TABLE',
                 'CREATE INDEX', 'CREATE TRIGGER', 'CREATE RULE', 'ALTER VIEW', 'CREATE SCHEMA',
                 'ALTER DOMAIN', 'ALTER INDEX', 'CREATE FUNCTION')
    EXECUTE FUNCTION @extschema@._sc_after_ddl();
COMMENT ON EVENT TRIGGER sc_after_ddl IS 'refuses what a bucket table cannot honour';
ALTER EVENT TRIGGER sc_after_ddl ENABLE ALWAYS;

CREATE OR REPLACE TRIGGER sc_write INSTEAD OF INSERT OR UPDATE OR DELETE ON @extschema@.sc_stock
    FOR EACH ROW EXECUTE FUNCTION @extschema@._sc_view_write();
CREATE OR REPLACE TRIGGER sc_refuse_update BEFORE UPDATE ON @extschema@.sc_stock
    FOR EACH STATEMENT EXECUTE FUNCTION @extschema@._sc_view_write();
DROP FUNCTION @extschema@._sc_stock_write();

COMMENT ON PROCEDURE sc_compact(regclass) IS
    'brings each key back to one row, in one counter or in all that the caller may DELETE from';

CREATE PROCEDURE sc_create_index(counters regclass, columns text, name text DEFAULT NULL)
    AS 'MODULE_PATHNAME' LANGUAGE c;
COMMENT ON PROCEDURE sc_create_index(regclass, text, text) IS
    'indexes a counter by its key and merged columns, for ORDER BY and range conditions';

CREATE FUNCTION sc_drop_index(name regclass) RETURNS void
    AS 'MODULE_PATHNAME' LANGUAGE c;
COMMENT ON FUNCTION sc_drop_index(regclass) IS 'removes an index that sc_create_index made';

CREATE FUNCTION _sc_kinds() RETURNS text[]
    AS 'MODULE_PATHNAME', 'sc_kinds' LANGUAGE c STABLE;
COMMENT ON FUNCTION _sc_kinds() IS 'internal: the kinds of counter';

SET LOCAL search_path = pg_catalog, pg_temp;
CREATE OR REPLACE VIEW @extschema@.sc_status AS
SELECT counters,
       kind,
       @extschema@._sc_track_state(counters) AS state,
       @extschema@._sc_bucket_rows(counters) AS bucket_rows,
       (SELECT sum(pg_stat_get_dead_tuples(part)) FROM unnest(parts) part)::bigint AS dead_rows,
       (SELECT sum(pg_total_relation_size(part)) FROM unnest(parts) part)::bigint AS bytes
FROM (SELECT tgconstrrelid::regclass AS counters,
             split_part(encode(tgargs, 'escape'), E'\\000', 1) AS kind,
             ARRAY(SELECT tgrelid UNION SELECT relid::oid FROM pg_partition_tree(tgrelid)) AS parts
      FROM pg_trigger
      WHERE tgname = 'sc_counter' AND tgparentid = 0 AND tgconstrrelid <> 0) links
WHERE kind = ANY (@extschema@._sc_kinds()) AND has_table_privilege(counters, 'SELECT');
SET LOCAL search_path = @extschema@, pg_temp;
