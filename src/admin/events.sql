CREATE FUNCTION _sc_before_index() RETURNS event_trigger
    AS 'MODULE_PATHNAME', 'sc_before_index' LANGUAGE c;
COMMENT ON FUNCTION _sc_before_index() IS 'internal: refuses a second unique key on a bucket table';

CREATE EVENT TRIGGER sc_before_index ON ddl_command_start WHEN TAG IN ('CREATE INDEX')
    EXECUTE FUNCTION @extschema@._sc_before_index();
COMMENT ON EVENT TRIGGER sc_before_index IS 'refuses a second unique key on a bucket table';

CREATE FUNCTION _sc_after_ddl() RETURNS event_trigger
    AS 'MODULE_PATHNAME', 'sc_after_ddl' LANGUAGE c;
COMMENT ON FUNCTION _sc_after_ddl() IS 'internal: refuses what a bucket table cannot honour';

CREATE EVENT TRIGGER sc_after_ddl ON ddl_command_end
    WHEN TAG IN ('CREATE TABLE', 'ALTER TABLE', 'CREATE FOREIGN TABLE', 'ALTER FOREIGN TABLE',
                 'CREATE INDEX', 'CREATE TRIGGER', 'CREATE RULE', 'ALTER VIEW', 'CREATE SCHEMA',
                 'ALTER DOMAIN')
    EXECUTE FUNCTION @extschema@._sc_after_ddl();
COMMENT ON EVENT TRIGGER sc_after_ddl IS 'refuses what a bucket table cannot honour';

CREATE FUNCTION _sc_after_drop() RETURNS event_trigger
    AS 'MODULE_PATHNAME', 'sc_after_drop' LANGUAGE c;
COMMENT ON FUNCTION _sc_after_drop() IS 'internal: drops a bucket table with its view';

CREATE EVENT TRIGGER sc_after_drop ON sql_drop EXECUTE FUNCTION @extschema@._sc_after_drop();
COMMENT ON EVENT TRIGGER sc_after_drop IS 'drops a bucket table with its view';

ALTER EVENT TRIGGER sc_before_index ENABLE ALWAYS;
ALTER EVENT TRIGGER sc_after_ddl ENABLE ALWAYS;
ALTER EVENT TRIGGER sc_after_drop ENABLE ALWAYS;

