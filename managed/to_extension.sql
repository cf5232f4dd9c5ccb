-- Replaces the edition in SQL, in the first schema of the search path, by the extension.
-- Run it as a superuser, once the extension's files are installed.  See docs/managed.md.
--
-- The extension adopts the types, views and functions as they are, so whatever depends on them
-- stays.  It is one statement, and locks the counters against readers and writers until it commits.

DO $$
DECLARE
    home text := pg_catalog.quote_ident(pg_catalog.current_schema());
    callers_path text := pg_catalog.current_setting('search_path');
    adopted text[] := ARRAY['FUNCTION %s.sc_increment(text, bigint)', 'FUNCTION %s.sc_total(text)',
        'FUNCTION %s.sc_reset(text)', 'FUNCTION %s.sc_set(text, bigint)', 'FUNCTION %s.sc_set(anyelement)',
        'FUNCTION %s.sc_shard(regclass)', 'PROCEDURE %s.sc_compact(regclass)'];
    afterwards text := '';
    grants text;
    part record;
    words jsonb;
    object text;
BEGIN
    PERFORM pg_catalog.set_config('search_path', 'pg_catalog, pg_temp', true);
    IF to_regclass(home || '._sc_parts') IS NULL THEN
        RAISE undefined_object USING HINT = 'Start search_path with the schema that has it.',
            MESSAGE = format('the edition in SQL is not installed in schema %s', home);
    ELSIF current_setting('transaction_isolation') <> 'read committed' THEN
        RAISE feature_not_supported USING MESSAGE = 'cannot move counters above READ COMMITTED',
            HINT = 'First run: SET default_transaction_isolation = ''read committed'';';
    END IF;

    -- Under pg_tle the objects belong to an extension of their own.
    FOR part IN SELECT e.oid, extname FROM pg_extension e JOIN pg_depend ON (refclassid, refobjid) = (e.tableoid, e.oid)
        WHERE (classid, objid, deptype) = ('pg_class'::regclass, to_regclass(home || '._sc_parts'), 'e')
    LOOP
        EXECUTE string_agg(format('ALTER EXTENSION %I DROP %s %s;', part.extname, o.type, o.identity), ' ')
            || format('DROP EXTENSION %I', part.extname)
        FROM pg_depend d, pg_identify_object(classid, objid, objsubid) o
        WHERE (refclassid, refobjid, deptype) = ('pg_extension'::regclass, part.oid, 'e')
            AND NOT EXISTS (SELECT FROM pg_depend WHERE (classid, objid, deptype) = (d.classid, d.objid, 'i'));
    END LOOP;

    FOR part IN EXECUTE format('SELECT * FROM %s._sc_parts', home) LOOP
        EXECUTE format('LOCK TABLE %s', part.counters);
        EXECUTE format('SELECT %1$s._sc_column_words($1, $2)'
            ' || jsonb_build_object(''options'', %1$s._sc_options($1))', home)
            INTO words USING part.counters, part.buckets;
        EXECUTE format('SELECT %s._sc_strip($1)', home) USING part.counters;
        EXECUTE format('DROP RULE sc_refuse_on_conflict ON %1$s; DROP TRIGGER sc_refuse_update ON %1$s;'
            ' DROP SEQUENCE %2$s;',
            part.counters, pg_get_serial_sequence(part.buckets::text, (parse_ident(words ->> 'bucket'))[1]))
            || coalesce(string_agg(format('DROP INDEX %s;', indexrelid::regclass), ' '), '') FROM pg_index
            WHERE indrelid = part.buckets
                AND pg_get_expr(indpred, indrelid) = format('(%s >= 65536)', words ->> 'bucket');

        -- To the extension, the other bucket numbers would mean other servers.
        EXECUTE format('WITH gone AS (DELETE FROM %1$s WHERE %2$s NOT BETWEEN 0 AND 65535 RETURNING *)'
            ' INSERT INTO %1$s AS t SELECT %3$s FROM gone t, (SELECT 0) r (%2$s) GROUP BY %4$s, r.%2$s'
            ' ON CONFLICT (%5$s, %2$s) DO UPDATE SET %6$s', part.buckets, words ->> 'bucket', words ->> 'merged_row',
            words ->> 'keys', (SELECT string_agg(quote_ident(attname), ', ') FROM pg_constraint JOIN pg_attribute
                               ON attrelid = conrelid AND attnum = ANY (trim_array(conkey, 1))
                               WHERE conrelid = part.buckets AND contype = 'p'), words ->> 'merge');

        IF part.counters = to_regclass(home || '.sc_counters') THEN
            -- pg_dump leaves out the grants that an object had when it joined an extension.
            FOREACH object IN ARRAY ARRAY[part.counters, part.buckets] LOOP
                EXECUTE format('SELECT %s._sc_take_grants($1::regclass, $1)', home) INTO grants USING object;
                afterwards := afterwards || grants
                    || format('GRANT ALL ON %s TO %s WITH GRANT OPTION;', object, part.owner::regrole);
                EXECUTE format('ALTER TABLE %s OWNER TO pg_database_owner', object);
            END LOOP;
        ELSE
            afterwards := afterwards || format(
                'CREATE OR REPLACE VIEW %2$s (%4$s) %5$s AS SELECT %6$s FROM %3$s'
                    ' WHERE %1$s._sc_per_key(%7$s, ARRAY[]::regprocedure[]);'
                'CREATE TRIGGER sc_write INSTEAD OF INSERT OR UPDATE OR DELETE ON %2$s'
                    ' FOR EACH ROW EXECUTE FUNCTION %1$s._sc_view_write();'
                'CREATE TRIGGER sc_refuse_update BEFORE UPDATE ON %2$s EXECUTE FUNCTION %1$s._sc_view_write();'
                'CREATE CONSTRAINT TRIGGER sc_counter AFTER DELETE ON %3$s FROM %2$s FOR EACH ROW WHEN (false)'
                ' EXECUTE FUNCTION %1$s._sc_link(''typed'');',
                home, part.counters, part.buckets, words ->> 'view_columns', words ->> 'options',
                (SELECT string_agg(quote_ident(attname), ', ' ORDER BY attnum) FROM pg_attribute
                    WHERE attrelid = part.buckets
                 AND attnum > 0 AND NOT attisdropped AND quote_ident(attname) <> words ->> 'bucket'),
                     words ->> 'bucket');
        END IF;
    END LOOP;
    EXECUTE format('DROP VIEW %1$s._sc_parts; DROP FUNCTION %1$s.sc_regenerate, %2$s', home,
        (SELECT string_agg(oid::regprocedure::text, ', ') FROM pg_proc
         WHERE pronamespace = home::regnamespace AND proname ^@ '_sc_'));

    -- This version is empty, and its update is the install script for a schema that has these objects.
    EXECUTE format('CREATE EXTENSION sharded_counter SCHEMA %s VERSION ''sql''', home);
    FOREACH object IN ARRAY ARRAY['sc_count', 'sc_sum', 'sc_min', 'sc_max', 'sc_earliest', 'sc_latest'] LOOP
        adopted := adopted || ('DOMAIN %s.' || object) || ('AGGREGATE %s.sc_merge(%1$s.' || object || ')');
    END LOOP;
    FOREACH object IN ARRAY adopted LOOP
        EXECUTE format('ALTER %1$s OWNER TO CURRENT_USER;'
            ' ALTER EXTENSION sharded_counter ADD %1$s', format(object, home));
    END LOOP;
    EXECUTE format('ALTER EXTENSION sharded_counter ADD TABLE %1$s.sc_buckets;'
        'ALTER EXTENSION sharded_counter ADD VIEW %1$s.sc_counters; ALTER EXTENSION sharded_counter UPDATE;', home);
    EXECUTE afterwards;
    PERFORM set_config('search_path', callers_path, true);
END $$;
