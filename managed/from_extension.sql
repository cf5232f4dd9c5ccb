-- Replaces the extension by the edition in SQL, in the same schema.  See docs/managed.md.
-- Run it with psql, as a superuser.  The edition goes to the database's owner, or to the role in
-- psql's variable "owner".
--
-- The types, views and functions that both editions have stay as they are, and so does whatever
-- depends on them.  It is one transaction, and locks the counters against readers and writers.

\set ON_ERROR_STOP on
BEGIN ISOLATION LEVEL READ COMMITTED;
SET LOCAL search_path = pg_catalog, pg_temp;
SELECT (SELECT extnamespace::regnamespace FROM pg_extension WHERE extname = 'sharded_counter') AS home,
    pg_get_userbyid(datdba) AS database_owner FROM pg_database WHERE datname = current_database() \gset
\if :{?owner} \else \set owner :database_owner \endif
SET LOCAL sc_sql.owner = :'owner';

CREATE TEMP TABLE moving ON COMMIT DROP AS
SELECT tgconstrrelid::regclass AS counters, tgrelid::regclass AS buckets, rtrim(tgargs, '\x00') AS kind
FROM pg_trigger JOIN pg_proc f ON f.oid = tgfoid
WHERE (tgname, proname, tgparentid) = ('sc_counter', '_sc_link', 0) AND tgconstrrelid <> 0;

DO $$
DECLARE
    extension pg_extension := (SELECT e FROM pg_extension e WHERE extname = 'sharded_counter');
    home regnamespace := extension.extnamespace;
    released text[] := ARRAY['TABLE %s.sc_buckets', 'VIEW %s.sc_counters',
        'FUNCTION %s.sc_increment(text, bigint)', 'FUNCTION %s.sc_total(text)',
        'FUNCTION %s.sc_reset(text)', 'FUNCTION %s.sc_set(text, bigint)', 'FUNCTION %s.sc_set(anyelement)',
        'FUNCTION %s.sc_shard(regclass)', 'PROCEDURE %s.sc_compact(regclass)'];
    part record;
    object text;
    has_rows boolean;
BEGIN
    IF home IS NULL THEN
        RAISE undefined_object USING MESSAGE = 'extension "sharded_counter" does not exist';
    ELSIF to_regprocedure(home || '.sc_set(anyelement)') IS NULL THEN
        RAISE object_not_in_prerequisite_state USING MESSAGE = 'extension "sharded_counter" has not been updated',
            HINT = 'Run: ALTER EXTENSION sharded_counter UPDATE;';
    END IF;
    FOR part IN SELECT counters FROM moving WHERE kind = 'tracked' LOOP
        RAISE feature_not_supported USING
            MESSAGE = format('the edition in SQL cannot keep tracked count %s', part.counters),
            HINT = format('To do without it, run: SELECT %s.sc_untrack(%L);', home, part.counters);
    END LOOP;
    EXECUTE 'LOCK TABLE ' || string_agg(counters::text, ', ') FROM moving;
    FOREACH object IN ARRAY array_remove(extension.extconfig::regclass[], to_regclass(home || '.sc_buckets')) LOOP
        EXECUTE format('SELECT EXISTS (TABLE %s)', object) INTO has_rows;
        IF has_rows THEN
            RAISE feature_not_supported USING MESSAGE = format('the edition in SQL cannot keep the rows of %s', object),
                HINT = format('To do without them, run: TRUNCATE %s;', object);
        END IF;
    END LOOP;

    DELETE FROM moving WHERE kind NOT IN ('named', 'typed');
    EXECUTE string_agg(format('ALTER EVENT TRIGGER %I DISABLE;', evtname), ' ')
    FROM pg_event_trigger e JOIN pg_depend ON (classid, objid, refobjid) = (e.tableoid, e.oid, extension.oid);
    FOR part IN SELECT * FROM moving JOIN pg_class ON oid = counters LOOP
        EXECUTE format('DROP TRIGGER sc_counter ON %2$s; DROP TRIGGER sc_write ON %1$s;'
            ' DROP TRIGGER sc_refuse_update ON %1$s;'
            'CREATE OR REPLACE VIEW %1$s %3$s AS %4$s', part.counters, part.buckets,
            'WITH (' || array_to_string(part.reloptions, ', ') || ')',
            regexp_replace(pg_get_viewdef(part.counters), 'WHERE [^\n]*_sc_per_key[^\n]*$', ''));
    END LOOP;
    FOREACH object IN ARRAY ARRAY['sc_count', 'sc_sum', 'sc_min', 'sc_max', 'sc_earliest', 'sc_latest'] LOOP
        released := released || ('DOMAIN %s.' || object) || ('AGGREGATE %s.sc_merge(%1$s.' || object || ')');
    END LOOP;
    FOREACH object IN ARRAY released LOOP
        EXECUTE format('ALTER EXTENSION sharded_counter DROP %1$s; ALTER %1$s OWNER TO %2$I',
            format(object, home), current_setting('sc_sql.owner'));
    END LOOP;
END $$;

-- This fails if anything still needs the extension, such as a column of type sc_stats.
DROP EXTENSION sharded_counter;

SET LOCAL ROLE :"owner";
SET LOCAL search_path = :home;
\ir sharded_counter.sql
SET LOCAL ROLE NONE;
SET LOCAL search_path = pg_catalog, pg_temp;
SELECT count(:home._sc_check_table(buckets)) AS moved, count(:home._sc_equip(counters, buckets)) FROM moving \gset
COMMIT;
\echo Counters moved: :moved
