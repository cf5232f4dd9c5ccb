CREATE FUNCTION _sc_after_subscribing() RETURNS event_trigger
    AS 'MODULE_PATHNAME', 'sc_after_subscribing' LANGUAGE c;
COMMENT ON FUNCTION _sc_after_subscribing() IS 'internal: refuses a publisher with our node_id';

CREATE EVENT TRIGGER sc_after_subscribing ON ddl_command_end
    WHEN TAG IN ('CREATE SUBSCRIPTION', 'ALTER SUBSCRIPTION')
    EXECUTE FUNCTION @extschema@._sc_after_subscribing();
COMMENT ON EVENT TRIGGER sc_after_subscribing IS 'refuses a publisher with our node_id';
ALTER EVENT TRIGGER sc_after_subscribing ENABLE ALWAYS;

-- The view of a tracked count's query no longer reads its table as the count's owner.
DO $$
DECLARE
    query regclass;
BEGIN
    FOR query IN
        SELECT c.oid FROM pg_catalog.pg_trigger JOIN pg_catalog.pg_class c ON c.oid = tgrelid
        WHERE tgname = 'sc_counter' AND relkind = 'v'
            AND tgfoid = '@extschema@._sc_link()'::pg_catalog.regprocedure
    LOOP
        EXECUTE pg_catalog.format('ALTER VIEW %s SET (security_invoker)', query);
    END LOOP;
END $$;

