CREATE FUNCTION _sc_before_ddl() RETURNS event_trigger
    AS 'MODULE_PATHNAME', 'sc_before_ddl' LANGUAGE c;
COMMENT ON FUNCTION _sc_before_ddl() IS 'internal: prepares counters for DDL';

CREATE EVENT TRIGGER sc_before_ddl ON ddl_command_start
    EXECUTE FUNCTION @extschema@._sc_before_ddl();
COMMENT ON EVENT TRIGGER sc_before_ddl IS 'prepares counters for DDL';

CREATE FUNCTION _sc_after_ddl() RETURNS event_trigger
    AS 'MODULE_PATHNAME', 'sc_after_ddl' LANGUAGE c;
COMMENT ON FUNCTION _sc_after_ddl() IS 'internal: refuses what a bucket table cannot honour';

CREATE EVENT TRIGGER sc_after_ddl ON ddl_command_end
    WHEN TAG IN ('CREATE TABLE', 'ALTER TABLE', 'CREATE FOREIGN TABLE', 'ALTER FOREIGN TABLE',
                 'CREATE INDEX', 'CREATE TRIGGER', 'CREATE RULE', 'ALTER VIEW', 'CREATE SCHEMA',
                 'ALTER DOMAIN', 'ALTER INDEX', 'CREATE FUNCTION', 'CREATE VIEW',
                 'CREATE POLICY', 'ALTER POLICY')
    EXECUTE FUNCTION @extschema@._sc_after_ddl();
COMMENT ON EVENT TRIGGER sc_after_ddl IS 'refuses what a bucket table cannot honour';

CREATE FUNCTION _sc_after_drop() RETURNS event_trigger
    AS 'MODULE_PATHNAME', 'sc_after_drop' LANGUAGE c;
COMMENT ON FUNCTION _sc_after_drop() IS 'internal: drops a bucket table with its view';

CREATE EVENT TRIGGER sc_after_drop ON sql_drop EXECUTE FUNCTION @extschema@._sc_after_drop();
COMMENT ON EVENT TRIGGER sc_after_drop IS 'drops a bucket table with its view';

CREATE FUNCTION _sc_after_subscribing() RETURNS event_trigger
    AS 'MODULE_PATHNAME', 'sc_after_subscribing' LANGUAGE c;
COMMENT ON FUNCTION _sc_after_subscribing() IS 'internal: refuses a publisher with our node_id';

CREATE EVENT TRIGGER sc_after_subscribing ON ddl_command_end
    WHEN TAG IN ('CREATE SUBSCRIPTION', 'ALTER SUBSCRIPTION')
    EXECUTE FUNCTION @extschema@._sc_after_subscribing();
COMMENT ON EVENT TRIGGER sc_after_subscribing IS 'refuses a publisher with our node_id';
ALTER EVENT TRIGGER sc_after_subscribing ENABLE ALWAYS;

ALTER EVENT TRIGGER sc_before_ddl ENABLE ALWAYS;
ALTER EVENT TRIGGER sc_after_ddl ENABLE ALWAYS;
ALTER EVENT TRIGGER sc_after_drop ENABLE ALWAYS;

