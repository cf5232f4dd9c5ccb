CREATE FUNCTION _sc_kinds() RETURNS text[]
    AS 'MODULE_PATHNAME', 'sc_kinds' LANGUAGE c STABLE;
COMMENT ON FUNCTION _sc_kinds() IS 'internal: the kinds of counter';

CREATE FUNCTION _sc_track_state(counters regclass) RETURNS text
    AS 'MODULE_PATHNAME', 'sc_track_state' LANGUAGE c STABLE STRICT;
COMMENT ON FUNCTION _sc_track_state(regclass) IS 'internal: ready, broken, backfilling or stale';

CREATE FUNCTION _sc_bucket_rows(counters regclass) RETURNS bigint
    AS 'MODULE_PATHNAME', 'sc_bucket_rows' LANGUAGE c STABLE STRICT;
COMMENT ON FUNCTION _sc_bucket_rows(regclass) IS 'internal: counts a counter''s stored rows';

SET LOCAL search_path = pg_catalog, pg_temp;
CREATE VIEW @extschema@.sc_status AS
SELECT counters,
       kind,
       @extschema@._sc_track_state(counters) AS state,
       @extschema@._sc_bucket_rows(counters) AS bucket_rows,
       (SELECT sum(pg_stat_get_dead_tuples(part)) FROM unnest(parts) part)::bigint AS dead_rows,
       (SELECT sum(pg_total_relation_size(part)) FROM unnest(parts) part)::bigint AS bytes
FROM (SELECT tgconstrrelid::regclass AS counters,
             split_part(encode(tgargs, 'escape'), E'\\000', 1) AS kind,
             ARRAY(SELECT tgrelid UNION SELECT relid::oid FROM pg_partition_tree(tgrelid)
                   UNION SELECT tgrelid FROM pg_trigger
                   WHERE tgname = 'sc_part' AND tgconstrrelid = link.tgconstrrelid) AS parts
      FROM pg_trigger link
      WHERE tgname = 'sc_counter' AND tgparentid = 0 AND tgconstrrelid <> 0
        AND tgrelid NOT IN (SELECT tgrelid FROM pg_trigger WHERE tgname = 'sc_part')) links
WHERE kind = ANY (@extschema@._sc_kinds())
  AND (has_table_privilege(counters, 'SELECT') OR pg_has_role('pg_monitor', 'USAGE'));
SET LOCAL search_path = @extschema@, pg_temp;
COMMENT ON VIEW sc_status IS 'each counter''s state and size, for its readers and for pg_monitor';
COMMENT ON COLUMN sc_status.counters IS 'the counter''s view';
COMMENT ON COLUMN sc_status.kind IS 'named, typed, tracked, stock, quota or slot';
COMMENT ON COLUMN sc_status.state IS 'ready or broken; for a tracked count also backfilling or stale';
COMMENT ON COLUMN sc_status.bucket_rows IS 'rows in the bucket table, counted by reading it';
COMMENT ON COLUMN sc_status.dead_rows IS 'estimated row versions waiting for VACUUM';
COMMENT ON COLUMN sc_status.bytes IS 'size of the bucket table with its indexes';
GRANT SELECT ON sc_status TO PUBLIC;

CREATE FUNCTION _sc_diagnose(counters regclass)
    RETURNS TABLE (state text, source regclass, problem text, remedy text)
    AS 'MODULE_PATHNAME', 'sc_diagnose' LANGUAGE c STABLE STRICT ROWS 1;
COMMENT ON FUNCTION _sc_diagnose(regclass) IS 'internal: examines a counter, if the caller may';

SET LOCAL search_path = pg_catalog, pg_temp;
CREATE VIEW @extschema@.sc_health AS
SELECT relid::regclass::text AS counters, state, source::text, problem, remedy
FROM (SELECT tgconstrrelid FROM pg_trigger
      WHERE tgname = 'sc_counter' AND tgparentid = 0 AND tgconstrrelid <> 0
        AND split_part(encode(tgargs, 'escape'), E'\\000', 1) = ANY (@extschema@._sc_kinds())
      UNION -- A counter that has lost its link is known by its view.
      SELECT ev_class FROM pg_proc p
      JOIN pg_depend ON (refclassid, refobjid) = ('pg_proc'::regclass, p.oid)
      JOIN pg_rewrite r ON (classid, objid) = ('pg_rewrite'::regclass, r.oid)
      WHERE proname = '_sc_per_key' AND probin IS NOT NULL) views (relid),
     @extschema@._sc_diagnose(relid);
SET LOCAL search_path = @extschema@, pg_temp;
COMMENT ON VIEW sc_health IS 'what is wrong with each counter, for its readers and for pg_monitor';
COMMENT ON COLUMN sc_health.counters IS 'the counter''s view';
COMMENT ON COLUMN sc_health.state IS 'as in sc_status, or locked while DDL holds the counter';
COMMENT ON COLUMN sc_health.source IS 'the table that a tracked count counts';
COMMENT ON COLUMN sc_health.problem IS 'the worst that is or may be wrong; null if nothing is';
COMMENT ON COLUMN sc_health.remedy IS 'the statement that cures it';
GRANT SELECT ON sc_health TO PUBLIC;

