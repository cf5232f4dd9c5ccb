-- Members of pg_monitor see every counter in sc_status.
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

