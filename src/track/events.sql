CREATE FUNCTION _sc_track_event() RETURNS event_trigger
    AS 'MODULE_PATHNAME', 'sc_track_event' LANGUAGE c;
COMMENT ON FUNCTION _sc_track_event() IS 'internal: follows DDL on tracked tables';

CREATE EVENT TRIGGER sc_track_before_ddl ON ddl_command_start
    EXECUTE FUNCTION @extschema@._sc_track_event();
CREATE EVENT TRIGGER sc_track_after_drop ON sql_drop
    EXECUTE FUNCTION @extschema@._sc_track_event();
CREATE EVENT TRIGGER sc_track_after_ddl ON ddl_command_end
    WHEN TAG IN ('CREATE TABLE', 'ALTER TABLE', 'CREATE FOREIGN TABLE', 'ALTER FOREIGN TABLE',
                 'ALTER VIEW', 'CREATE SCHEMA')
    EXECUTE FUNCTION @extschema@._sc_track_event();
COMMENT ON EVENT TRIGGER sc_track_before_ddl IS 'follows DETACH CONCURRENTLY on tracked tables';
COMMENT ON EVENT TRIGGER sc_track_after_drop IS 'follows dropped partitions of tracked tables';
COMMENT ON EVENT TRIGGER sc_track_after_ddl IS 'follows new and detached partitions of tracked tables';

ALTER EVENT TRIGGER sc_track_before_ddl ENABLE ALWAYS;
ALTER EVENT TRIGGER sc_track_after_drop ENABLE ALWAYS;
ALTER EVENT TRIGGER sc_track_after_ddl ENABLE ALWAYS;

