-- sharded_counter 1.2 in SQL alone, for servers that load no C extension.  See docs/managed.md.
--
-- Run it as a role with CREATE on the first schema of the search path, which it installs into.
-- Running it again upgrades it, and keeps the counts.  It is one statement, so it is atomic.
-- Released under the PostgreSQL Licence.
--
-- A counter is a view over a bucket table.  A key's value is the merge of its rows there:
--
--   Bucket            Holds                                     Its writer has
--   -1                what sc_set gave the key                  the key's turn
--   0 to 32767        increments                                a claim on that key and bucket
--   32768 to 65535    large transactions' increments, folded    a claim on that bucket of all keys
--   65536 and up      the same, appended until they commit      a number that nobody else has
--
-- A claim is an advisory lock, which is only ever tried for and lasts until the transaction ends.
-- So writers never meet on a row.  After 16 claims a transaction appends rows instead, which keeps
-- its locks few and spares it long chains of its own row versions.  It does so too where 64 buckets
-- are all taken or closed, which keeps a remover's locks few.
--
-- Whoever removes or moves rows closes their buckets: it holds a shared advisory lock on each number,
-- which makes writers pass over it, and waits for the claims that are already out.  Only then, since
-- a claim's holder may want it too, it takes the key's turn, by writing its bucket -1.
--
-- Locks and the sc_sql.* settings only steer writers apart.  No count depends on either.

DO $install$
DECLARE
    home text := pg_catalog.quote_ident(pg_catalog.current_schema());
    callers_path text := pg_catalog.current_setting('search_path');
    is_extension boolean;
    counter record;
    kind record;
BEGIN
PERFORM pg_catalog.set_config('search_path', 'pg_catalog, pg_temp', true);
IF current_setting('server_version_num')::integer < 150000 THEN
    RAISE feature_not_supported USING MESSAGE = 'sharded_counter needs PostgreSQL 15 or later';
ELSIF home IS NULL OR home <> translate(home, '$''' || chr(92), '') THEN
    RAISE invalid_schema_name USING MESSAGE = 'no usable schema has been selected to create in',
        HINT = 'Start search_path with a schema whose name has no $, apostrophe or backslash.';
ELSIF EXISTS (SELECT FROM pg_extension
              WHERE extname = 'sharded_counter' AND extnamespace = home::regnamespace) THEN
    RAISE duplicate_object USING
        MESSAGE = format('extension "sharded_counter" is installed in schema %s', home),
        HINT = 'It has all that this file has. To replace it, run from_extension.sql.';
END IF;

FOR kind IN SELECT * FROM (VALUES
    ('sc_count', 'bigint', 'int8pl'), ('sc_sum', 'numeric', 'numeric_add'),
    ('sc_min', 'numeric', 'numeric_smaller'), ('sc_max', 'numeric', 'numeric_larger'),
    ('sc_earliest', 'timestamptz', 'timestamptz_smaller'),
    ('sc_latest', 'timestamptz', 'timestamptz_larger')) k (name, base, merge)
LOOP
    IF to_regclass(home || '.sc_buckets') IS NULL THEN
        EXECUTE format('CREATE DOMAIN %s.%s AS %s', home, kind.name, kind.base);
    END IF;
    EXECUTE format('CREATE OR REPLACE AGGREGATE %1$s.sc_merge(%1$s.%2$s) (stype = %3$s,'
        ' sfunc = %4$s, combinefunc = %4$s, parallel = safe)', home, kind.name, kind.base, kind.merge);
END LOOP;

EXECUTE replace($edition$

---- Claims

-- A session's lock is the only kind that can be given back.  Nothing can fail while it is held.
CREATE OR REPLACE FUNCTION @home@._sc_is_open(buckets regclass, bucket integer) RETURNS boolean
RETURN pg_try_advisory_lock(buckets::integer, bucket) AND pg_advisory_unlock(buckets::integer, bucket);

CREATE OR REPLACE FUNCTION @home@._sc_claim_id(buckets regclass, key_hash bigint, bucket integer)
RETURNS bigint IMMUTABLE
RETURN (buckets::bigint << 32) # bucket # CASE WHEN bucket < 32768 THEN key_hash ELSE 0 END;

CREATE OR REPLACE FUNCTION @home@._sc_claim(buckets regclass, key_hash bigint, bucket integer) RETURNS boolean
RETURN pg_try_advisory_xact_lock(@home@._sc_claim_id(buckets, key_hash, bucket))
    AND @home@._sc_is_open(buckets, bucket);

-- Closes some buckets of a key, and returns those that no writer holds any longer.
CREATE OR REPLACE FUNCTION @home@._sc_close(buckets regclass, key_hash bigint, wanted integer[], wait boolean)
RETURNS integer[] LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_advisory_xact_lock_shared(buckets::integer, b) FROM unnest(wanted) b WHERE b BETWEEN 0 AND 65535;
    BEGIN
        IF wait THEN
            PERFORM pg_advisory_xact_lock_shared(@home@._sc_claim_id(buckets, key_hash, b))
            FROM unnest(wanted) b WHERE b BETWEEN 0 AND 65535;
        ELSE
            wanted := ARRAY(SELECT b FROM unnest(wanted) b WHERE b NOT BETWEEN 0 AND 65535
                OR pg_try_advisory_xact_lock_shared(@home@._sc_claim_id(buckets, key_hash, b)));
        END IF;
        RAISE SQLSTATE 'SC000';  -- gives the claims back, or a drain would fill the lock table
    EXCEPTION WHEN SQLSTATE 'SC000' THEN
        RETURN wanted;
    END;
END $$;

-- Did this transaction write a row that it can see, and that is recent?
CREATE OR REPLACE FUNCTION @home@._sc_is_own(writer xid) RETURNS boolean
RETURN writer = pg_current_xact_id()::xid OR 'in progress' = pg_xact_status(
    (pg_current_xact_id()::text::bigint + age(pg_current_xact_id()::xid) - age(writer))::text::xid8);

---- Refusals

CREATE OR REPLACE FUNCTION @home@._sc_name(relation regclass) RETURNS text STABLE
RETURN (SELECT relname FROM pg_class WHERE oid = relation);

-- The refusals that several functions share
CREATE OR REPLACE FUNCTION @home@._sc_refuse(fault text, subject text) RETURNS boolean
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    CASE fault
    WHEN 'null' THEN RAISE null_value_not_allowed USING MESSAGE = subject || ' must not be null';
    WHEN 'unknown' THEN RAISE wrong_object_type USING MESSAGE = format('"%s" is not a counter', subject);
    WHEN 'long' THEN RAISE program_limit_exceeded USING MESSAGE = format('key is too long for counter "%s"', subject),
        DETAIL = 'The limit is 2000 bytes.', HINT = 'Count under a hash of the key, such as md5().';
    WHEN 'stranger' THEN RAISE object_not_in_prerequisite_state USING
        MESSAGE = format('the functions of "%s" were written for another counter', subject),
        HINT = 'If its bucket table was renamed, call sc_regenerate() on the counter.';
    WHEN 'replica' THEN RAISE object_not_in_prerequisite_state USING
        MESSAGE = format('cannot change counter "%s" while session_replication_role is replica', subject),
        HINT = 'First run: SET session_replication_role = origin;';
    END CASE;
END $$;

CREATE OR REPLACE FUNCTION @home@._sc_refuse_update() RETURNS trigger
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RAISE feature_not_supported USING MESSAGE = format('cannot update counter "%s"', TG_TABLE_NAME),
        HINT = 'INSERT the difference, or give the key a value with sc_set().';
END $$;

---- Calls that need the owner's rights

-- A SECURITY DEFINER function cannot tell who called it.  So a call is a row inserted into a view
-- that is open to all: this trigger checks it as the caller, and the next runs it as the owner.
CREATE OR REPLACE FUNCTION @home@._sc_authorize() RETURNS trigger
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE counters regclass := (SELECT typrelid FROM pg_type WHERE oid = pg_typeof(NEW.counter));
BEGIN
    IF has_table_privilege(counters, 'DELETE') AND (NEW.command IN ('reset', 'compact') OR (
        SELECT bool_and(has_column_privilege(counters, attnum, 'INSERT'))
        FROM pg_attribute WHERE attrelid = counters AND attnum > 0))
    THEN
        RETURN NEW;
    END IF;
    RAISE insufficient_privilege USING MESSAGE = 'permission denied for view ' || @home@._sc_name(counters);
END $$;

-- There is no registry.  The view for a counter's calls is named like its trigger's function.
CREATE OR REPLACE VIEW @home@._sc_parts AS
SELECT v.oid::regclass AS counters, v.relowner AS owner, calls.oid::regclass AS calls,
    (SELECT min(tgrelid)::regclass FROM pg_trigger
        WHERE (tgfoid, tgname, tgparentid) = (f.oid, 'sc_fold', 0)) AS buckets
FROM pg_class v JOIN pg_trigger w ON (w.tgrelid, w.tgname) = (v.oid, 'sc_write') JOIN pg_proc f ON f.oid = w.tgfoid
JOIN pg_class calls ON (calls.relname, calls.relnamespace) = (proname, pronamespace)
JOIN pg_trigger a ON (a.tgrelid, a.tgfoid) = (calls.oid, '@home@._sc_authorize()'::regprocedure);

CREATE OR REPLACE FUNCTION @home@._sc_call(counters regclass, command text, counter anyelement, number bigint)
RETURNS bigint LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE target regclass := (SELECT p.calls FROM @home@._sc_parts p WHERE p.counters = _sc_call.counters);
BEGIN
    IF target IS NULL THEN
        PERFORM @home@._sc_refuse('unknown', @home@._sc_name(counters));
    ELSIF current_setting('session_replication_role') = 'replica' THEN
        PERFORM @home@._sc_refuse('replica', @home@._sc_name(counters));
    END IF;
    EXECUTE format('INSERT INTO %s VALUES ($1, %s, $3) RETURNING number', target,
        CASE command WHEN 'compact' THEN 'NULL' ELSE '$2' END) INTO number USING command, counter, number;
    RETURN number;
END $$;

---- What each counter gets

-- Plans are kept only for SQL that names its table, so this is filled in for each.  In it, r is
-- the row in hand and t a stored one.  Its functions run under the trigger's search_path.
CREATE OR REPLACE FUNCTION @home@._sc_template() RETURNS text IMMUTABLE RETURN $template$

-- With GROUP BY, a join would aggregate every key.  Here a key's first row stands for it.  That is
-- known by its place: an old snapshot can show a removed row beside our own in the same bucket.
-- BETWEEN leaves no row out, but is taken to, so statistics from a time of few keys mislead no plan.
CREATE OR REPLACE VIEW {view} ({view_columns}) {view_options} AS
SELECT {shown} FROM {table} r, LATERAL (
    SELECT {merged_values} FROM {table} t WHERE {same_key} AND t.{bucket} BETWEEN r.{bucket} AND 2147483647) merged
WHERE r.ctid = (SELECT t.ctid FROM {table} t WHERE {same_key} ORDER BY t.{bucket} LIMIT 1);

-- These hold on to both relations: DROP VIEW is refused, and after a rename a write fails, rather
-- than go to another table that has taken the name.
CREATE FUNCTION {schema}._sc_row({view}, {table}) RETURNS {table} IMMUTABLE RETURN ROW({from_view})::{table};
CREATE FUNCTION {schema}._sc_view({table}) RETURNS oid IMMUTABLE RETURN {view_oid};

CREATE FUNCTION {schema}._sc_check(r {table}) RETURNS boolean RETURN CASE
    WHEN {null_column} IS NOT NULL
        THEN {home}._sc_refuse('null'::text, format('column "%s" of counter "%s"', {null_column}, {name}))
    WHEN {key_bytes} > 2000 THEN {home}._sc_refuse('long'::text, {name}::text) ELSE true END;

-- Tries r's bucket first.  At SERIALIZABLE it only appends, and nothing is folded: an upsert
-- counts as a read there, and writers that read can fail each other.
CREATE FUNCTION {schema}._sc_add(r {table}) RETURNS boolean {body}
DECLARE tries integer;
BEGIN
    -- The setting is a tally of the claims so far.
    WHILE (octet_length(current_setting('sc_sql.claims', true)) < 16) IS NOT FALSE AND r.{bucket} < 64
        AND current_setting('transaction_isolation') <> 'serializable'
    LOOP
        IF {home}._sc_claim({oid}, {key_hash}, r.{bucket})
            AND set_config('sc_sql.claims', concat(current_setting('sc_sql.claims', true), '|'), true) IS NOT NULL
        THEN
            IF current_setting('transaction_isolation') = 'read committed' THEN
                INSERT INTO {table} AS t VALUES (r.*) {on_conflict} DO UPDATE SET {merge};
                RETURN true;
            END IF;
            BEGIN
                INSERT INTO {table} AS t VALUES (r.*) {on_conflict} DO UPDATE SET {merge};
                RETURN true;
            EXCEPTION WHEN serialization_failure THEN NULL;  -- the row is newer than our snapshot
            END;
        END IF;
        -- The clock picks among 32 buckets.  When all are taken, or closed, there are more.
        LOOP
            tries := coalesce(tries + 1, 1);
            r.{bucket} := CASE WHEN tries >= 32 THEN tries
                ELSE 1 + date_part('microseconds', clock_timestamp())::integer % 31 END;
            EXIT WHEN tries = 64 OR {home}._sc_is_open({oid}, r.{bucket});
        END LOOP;
    END LOOP;

    LOOP
        r.{bucket} := nextval({sequence});
        INSERT INTO {table} VALUES (r.*) {on_conflict} DO NOTHING;
        EXIT WHEN FOUND;
    END LOOP;
    IF current_setting({folding}, true) IS DISTINCT FROM 'on'
        AND current_setting('transaction_isolation') <> 'serializable'
    THEN
        PERFORM set_config({folding}, 'on', true);
        SET CONSTRAINTS {schema}.sc_fold DEFERRED;
        INSERT INTO {table} AS t VALUES (r.*) {on_conflict} DO UPDATE SET {bucket} = t.{bucket};  -- fires it
    END IF;
    RETURN true;
END {quote};

-- At commit, merges the rows that this transaction has appended.  A snapshot that lasts could be
-- too old for any stored row, so then each key gets a new one, as it does if no bucket is free.
CREATE FUNCTION {schema}._sc_fold(r {table}, first_appended integer) RETURNS void {by_index} {body}
BEGIN
    PERFORM set_config({folding}, '', true);
    IF current_setting('transaction_read_only')::boolean THEN
        RETURN;
    END IF;
    r.{bucket} := coalesce((SELECT b FROM generate_series(32768, 32783) b
        WHERE current_setting('transaction_isolation') <> 'repeatable read' AND {home}._sc_claim({oid}, 0::bigint, b)
        LIMIT 1), nextval({sequence}));
    WITH gone AS (DELETE FROM {table} t WHERE t.{bucket} >= 65536 AND t.{bucket} >= first_appended
                  AND {home}._sc_is_own(t.xmin) RETURNING *)
    INSERT INTO {table} AS t SELECT {merged_row} FROM gone t GROUP BY {keys} {on_conflict} DO UPDATE SET {merge};
END {quote};

-- A row that is inserted and deleted at once still makes the next to insert it wait for our end.
CREATE FUNCTION {schema}._sc_take_turn(r {table}) RETURNS void {by_index} {body}
BEGIN
    r.{bucket} := -1;
    INSERT INTO {table} AS t VALUES (r.*) {on_conflict} DO UPDATE SET {bucket} = -1 WHERE false;
    IF FOUND THEN
        DELETE FROM {table} t WHERE {same_key} AND t.{bucket} = -1;
    END IF;
END {quote};

-- Deletes closed buckets, and returns their merge, with the number of the first.
CREATE FUNCTION {schema}._sc_remove(r {table}, closed integer[]) RETURNS {table} {by_index} {body}
BEGIN
    r.{bucket} := closed[1];
    IF closed[1] IS NULL THEN
        RETURN NULL;
    END IF;
    -- IS TRUE has the list hashed.  It can be as long as the table.
    WITH gone AS (DELETE FROM {table} t WHERE {same_key} AND t.{bucket} IN (SELECT unnest(closed)) IS TRUE RETURNING *)
    SELECT {merged_row} INTO STRICT r FROM gone t GROUP BY {keys};
    RETURN r;
END {quote};

-- Removes a key, or without waiting what is free of it.  Its buckets can change until we have the turn.
CREATE FUNCTION {schema}._sc_drain(r {table}, wait boolean) RETURNS {table} {by_index} {body}
BEGIN
    PERFORM {home}._sc_close({oid}, {key_hash},
        ARRAY(SELECT t.{bucket} FROM {table} t WHERE {same_key}), true) WHERE wait;
    PERFORM {schema}._sc_take_turn(r);
    RETURN {schema}._sc_remove(r, {home}._sc_close({oid}, {key_hash},
        ARRAY(SELECT t.{bucket} FROM {table} t WHERE {same_key} ORDER BY 1), wait));
END {quote};

-- RETURNING shows the row that DELETE's scan saw, whatever we do, so what has come since goes back.
CREATE FUNCTION {schema}._sc_delete(r {table}, leaf regclass, buckets integer[], tids tid[])
RETURNS boolean {by_index} {body}
DECLARE removed {table};
BEGIN
    PERFORM {home}._sc_close({oid}, {key_hash}, buckets, true), {schema}._sc_take_turn(r);
    IF NOT EXISTS (SELECT FROM {table} t WHERE {same_key}) THEN
        RETURN false;
    END IF;
    -- currtid2 follows updates, so this holds unless somebody has removed one of the rows.
    IF NOT EXISTS (SELECT currtid2(leaf::text, unnest(tids)) EXCEPT SELECT t.ctid FROM {table} t WHERE {same_key}) THEN
        removed := {schema}._sc_remove(r, buckets);
        IF {unchanged} THEN
            RETURN true;
        ELSIF {separable} THEN
            removed.{bucket} := 0; {subtract}
            RETURN {schema}._sc_add(removed);
        END IF;
    END IF;
    RAISE serialization_failure USING MESSAGE = 'could not serialize access due to concurrent update',
        DETAIL = format('Another transaction changed counter "%s".', {name}),
        HINT = 'The transaction might succeed if retried.';
END {quote};

-- Being STABLE, like its caller, this sees the rows that DELETE's scan saw.
CREATE FUNCTION {schema}._sc_delete_scanned(r {table}) RETURNS boolean STABLE {by_index} {body}
BEGIN
    RETURN {schema}._sc_delete(r, min(t.tableoid)::regclass, array_agg(t.{bucket}), array_agg(t.ctid))
    FROM {table} t WHERE {same_key};
END {quote};

-- Compacts the keys that have a row in the next few pages.  Returns where to go on, or null.
CREATE FUNCTION {schema}._sc_compact({table}, page bigint) RETURNS bigint {by_index} SET lock_timeout = 1 {body}
DECLARE r {table};
BEGIN
    FOR r IN SELECT DISTINCT ON ({keys}) t.* FROM {table} t
        WHERE t.ctid >= format('(%s,0)', page)::tid AND t.ctid < format('(%s,0)', page + 8)::tid
    LOOP
        CONTINUE WHEN NOT EXISTS (SELECT FROM {table} t WHERE {same_key} OFFSET 1);
        BEGIN
            r := {schema}._sc_drain(r, false);
            INSERT INTO {table} SELECT r.* WHERE r.{bucket} IS NOT NULL;
        EXCEPTION WHEN lock_not_available OR serialization_failure THEN NULL;  -- it is in use
        WHEN numeric_value_out_of_range THEN RAISE WARNING 'skipping a key of % whose total is out of range', {oid};
        END;
    END LOOP;
    RETURN page + 8 FROM (SELECT {oid} UNION SELECT relid FROM pg_partition_tree({oid})) p (part)
    HAVING max(pg_relation_size(part)) > (page + 8) * current_setting('block_size')::integer;
END {quote};

-- Runs 'reset', 'set' or 'compact'.  Only a named counter tells what was removed.
CREATE FUNCTION {schema}._sc_run(r {table}, command text, number bigint) RETURNS bigint {body}
DECLARE removed {table};
BEGIN
    IF command = 'compact' THEN
        RETURN {schema}._sc_compact(r, number);
    END IF;
    removed := CASE WHEN {schema}._sc_check(r) THEN {schema}._sc_drain(r, true) END;
    IF command = 'set' THEN
        r.{bucket} := -1;
        INSERT INTO {table} VALUES (r.*);
    END IF;
    RETURN {amount};
END {quote};

CREATE VIEW {calls} AS SELECT NULL::text AS command, NULL::{view} AS counter, NULL::bigint AS number WHERE false;

-- The one way in to the owner's rights.  Whoever is granted EXECUTE can put it on a table of their own.
CREATE FUNCTION {calls}() RETURNS trigger STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp {body}
DECLARE r {table};
BEGIN
    IF TG_RELID = {schema}._sc_view(r) AND TG_OP = 'INSERT' THEN
        r := {schema}._sc_row(NEW, NULL::{table});
        RETURN CASE WHEN {schema}._sc_check(r) AND {schema}._sc_add(r) THEN NEW END;
    ELSIF TG_RELID = {schema}._sc_view(r) AND TG_OP = 'DELETE' THEN
        RETURN CASE WHEN {schema}._sc_delete_scanned({schema}._sc_row(OLD, NULL::{table})) THEN OLD END;
    ELSIF {oid} IN (TG_RELID, pg_partition_root(TG_RELID)) THEN
        PERFORM {schema}._sc_fold(r, NEW.{bucket});
    ELSIF TG_RELID = {calls_oid} THEN
        NEW.number := {schema}._sc_run(CASE WHEN NEW.command <> 'compact'
            THEN {schema}._sc_row(NEW.counter, NULL::{table}) END, NEW.command, NEW.number);
    ELSE
        PERFORM {home}._sc_refuse('stranger'::text, TG_TABLE_NAME::text);
    END IF;
    RETURN NEW;
END {quote};

CREATE TRIGGER sc_write INSTEAD OF INSERT OR UPDATE OR DELETE ON {view} FOR EACH ROW EXECUTE FUNCTION {calls}();
CREATE TRIGGER sc_authorize INSTEAD OF INSERT ON {calls} FOR EACH ROW EXECUTE FUNCTION {home}._sc_authorize();
CREATE TRIGGER sc_run INSTEAD OF INSERT ON {calls} FOR EACH ROW EXECUTE FUNCTION {calls}();
CREATE CONSTRAINT TRIGGER sc_fold AFTER UPDATE OF {bucket} ON {table} INITIALLY DEFERRED
    FOR EACH ROW EXECUTE FUNCTION {calls}();
CREATE OR REPLACE TRIGGER sc_refuse_update BEFORE UPDATE ON {view} EXECUTE FUNCTION {home}._sc_refuse_update();
-- ON CONFLICT DO NOTHING would add what it was meant to skip.  Any such rule has it refused.
CREATE OR REPLACE RULE sc_refuse_on_conflict AS ON UPDATE TO {view} DO ALSO NOTHING;
$template$;

-- The template's words for the columns.  The view has the table's, in order, without the bucket.
CREATE OR REPLACE FUNCTION @home@._sc_column_words(counters regclass, buckets regclass) RETURNS jsonb
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
WITH stored AS (
    SELECT attnum, attname, quote_ident(attname) AS name, attnotnull, typcategory, atttypid::regtype AS type,
        attnum = conkey[cardinality(conkey)] AS is_bucket, equals.operator,
        CASE WHEN attnum = ANY (conkey) THEN NULL WHEN typname IN ('sc_count', 'sc_sum') THEN 'sum'
             WHEN typname IN ('sc_min', 'sc_earliest') THEN 'min' ELSE 'max' END AS merge, typname,
        count(*) FILTER (WHERE attnum <> conkey[cardinality(conkey)]) OVER (ORDER BY attnum) AS place
    FROM pg_constraint JOIN pg_index ON indexrelid = conindid
    JOIN pg_attribute ON attrelid = conrelid AND attnum > 0 AND NOT attisdropped JOIN pg_type y ON y.oid = atttypid
    -- The key's own equality: under this search_path, = would compare a citext as text.
    LEFT JOIN LATERAL (
        SELECT format('OPERATOR(%s.%s)', oprnamespace::regnamespace, oprname)
        FROM pg_opclass c JOIN pg_amop ON (amopfamily, amoplefttype, amoprighttype, amopstrategy)
            = (opcfamily, opcintype, opcintype, 3) JOIN pg_operator o ON o.oid = amopopr
        WHERE c.oid = indclass[array_position(conkey, attnum) - 1]) equals (operator) ON true
    WHERE conrelid = buckets AND contype = 'p'
), columns AS (
    SELECT s.*, CASE WHEN NOT is_bucket THEN coalesce(v.attname, s.attname) END AS shown, merge IS NOT NULL AS is_value,
        merge IS NULL AND NOT is_bucket AS is_key, format('%s(t.%s)::%s', merge, name, type) AS merged
    FROM stored s LEFT JOIN pg_attribute v ON v.attrelid = counters AND v.attnum = place ORDER BY s.attnum
)
SELECT to_jsonb(words) FROM (SELECT
    min(name) FILTER (WHERE is_bucket) AS bucket,
    string_agg(quote_ident(shown), ', ') AS view_columns,
    string_agg(CASE WHEN is_key THEN 'r.' WHEN is_value THEN 'merged.' END || name, ', ') AS shown,
    string_agg(coalesce('($1).' || quote_ident(shown), '0'), ', ') AS from_view,
    string_agg(CASE WHEN is_key THEN 't.' || name WHEN is_value THEN merged ELSE 'r.' || name END, ', ') AS merged_row,
    'CASE ' || string_agg(format('WHEN num_nulls(r.%s) = 1 THEN %L', name, shown), ' ')
        FILTER (WHERE attnotnull AND NOT is_bucket) || ' END' AS null_column,
    string_agg('t.' || name, ', ') FILTER (WHERE is_key) AS keys,
    string_agg(format('t.%s %s r.%1$s', name, operator), ' AND ') FILTER (WHERE is_key) AS same_key,
    'hash_record_extended(ROW(' || string_agg('r.' || name, ', ') FILTER (WHERE is_key) || '), 0)' AS key_hash,
    string_agg(format(CASE WHEN typcategory = 'S' THEN 'octet_length(r.%s::text)' ELSE 'pg_column_size(r.%s)' END,
        name), ' + ') FILTER (WHERE is_key) AS key_bytes,
    string_agg(merged || ' AS ' || name, ', ') FILTER (WHERE is_value) AS merged_values,
    string_agg(format('%s = ' || CASE merge WHEN 'sum' THEN 'coalesce(t.%1$s + excluded.%1$s, ' WHEN 'min'
        THEN 'least(' ELSE 'greatest(' END || 't.%1$s, excluded.%1$s)', name), ', ') FILTER (WHERE is_value) AS merge,
    string_agg(format('removed.%s IS NOT DISTINCT FROM r.%1$s', name), ' AND ') FILTER (WHERE is_value) AS unchanged,
    -- An extreme that has not changed hides the newcomers' own.  The latest time is a safe bound.
    string_agg(format(CASE WHEN typname = 'sc_latest' THEN 'true' WHEN merge = 'sum'
        THEN '(r.%s - r.%1$s = 0) IS NOT FALSE' ELSE '(removed.%s <> r.%1$s) IS NOT FALSE' END, name), ' AND ')
        FILTER (WHERE is_value) AS separable,
    coalesce(string_agg(format('removed.%s := removed.%1$s - coalesce(r.%1$s, 0);', name), ' ')
        FILTER (WHERE merge = 'sum'), '') AS subtract
    FROM columns) words
$$;

-- Revokes the grants on a relation and its columns, and returns statements that put them on another.
CREATE OR REPLACE FUNCTION @home@._sc_take_grants(source regclass, target text) RETURNS text
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    grants text;
    grantees text;
BEGIN
    SELECT string_agg(format('GRANT %s %s ON %s TO %s %s;', privilege_type, columns, target, whom,
        CASE WHEN is_grantable THEN 'WITH GRANT OPTION' END), ' '), string_agg(DISTINCT whom, ', ')
    INTO grants, grantees
    FROM pg_class, LATERAL (SELECT '', relacl UNION ALL SELECT format('(%I)', attname), attacl FROM pg_attribute
                            WHERE attrelid = source AND NOT attisdropped) a (columns, acl),
        aclexplode(acl), coalesce(nullif(grantee, 0)::regrole::text, 'PUBLIC') whom
    WHERE oid = source AND grantee <> relowner;
    EXECUTE format('REVOKE ALL ON %s FROM %s CASCADE', source, coalesce(grantees, 'PUBLIC'));
    RETURN coalesce(grants, '');
END $$;
SELECT @home@._sc_take_grants('@home@._sc_parts', '');
GRANT SELECT ON @home@._sc_parts TO PUBLIC;

CREATE OR REPLACE FUNCTION @home@._sc_options(relation regclass) RETURNS text STABLE
RETURN (SELECT 'WITH (' || string_agg(format('%I = %L', option_name, option_value), ', ') || ')'
        FROM pg_class, pg_options_to_table(reloptions) WHERE oid = relation);

-- A name that no relation has, with the stem cut short or a number added if need be
CREATE OR REPLACE FUNCTION @home@._sc_free_name(schema regnamespace, stem text, suffix text) RETURNS text STABLE
RETURN (SELECT name FROM generate_series(0, 999) n, LATERAL (
            SELECT concat(left(stem, length), suffix, nullif(n, 0)) FROM generate_series(63, 1, -1) length
            WHERE octet_length(concat(left(stem, length), suffix, nullif(n, 0))) <= 63 LIMIT 1) fitting (name)
        WHERE to_regclass(format('%s.%I', schema, name)) IS NULL LIMIT 1);

-- The functions that the template made along with this view for calls
CREATE OR REPLACE FUNCTION @home@._sc_functions(buckets regclass, calls regclass) RETURNS regprocedure[] STABLE
RETURN (SELECT array_agg(f.oid) FROM pg_class b, pg_class c, pg_proc f
        WHERE (b.oid, c.oid, pronamespace, proowner) = (buckets, calls, c.relnamespace, c.relowner)
            AND (proname = c.relname OR proname ^@ '_sc_' AND b.reltype = ANY (proargtypes)));

-- Drops what the template made, but for the counter's view.
CREATE OR REPLACE FUNCTION @home@._sc_strip(counters regclass) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    EXECUTE coalesce((SELECT
        format('DROP TRIGGER sc_write ON %s; DROP TRIGGER sc_fold ON %s; DROP VIEW %s; DROP FUNCTION %s',
            p.counters, p.buckets, p.calls, array_to_string(@home@._sc_functions(p.buckets, p.calls), ', '))
        FROM @home@._sc_parts p WHERE p.counters = _sc_strip.counters), '');
END $$;

-- Makes a counter of a view and a table whose primary key ends in the bucket, or renews its parts.
CREATE OR REPLACE FUNCTION @home@._sc_equip(counters regclass, buckets regclass) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    words jsonb := @home@._sc_column_words(counters, buckets);
    schema regnamespace := (SELECT relnamespace FROM pg_class WHERE oid = buckets);
    owner regrole := (SELECT relowner FROM pg_class WHERE oid = counters);
    numbers text := pg_get_serial_sequence(buckets::text, (parse_ident(words ->> 'bucket'))[1]);
    calls text;
    quote text;
    worst record;
BEGIN
    SELECT attname, typnamespace = '@home@'::regnamespace
        AND typname IN ('sc_count', 'sc_sum', 'sc_min', 'sc_max', 'sc_earliest', 'sc_latest') AS merges INTO worst
    FROM pg_attribute JOIN pg_type y ON y.oid = atttypid JOIN pg_constraint ON (conrelid, contype) = (attrelid, 'p')
    WHERE attrelid = buckets AND attnum > 0 AND attnum <> ALL (conkey) ORDER BY merges, attnum;
    IF NOT FOUND THEN
        RAISE invalid_table_definition USING HINT = 'To count, add a column of type sc_count.',
            MESSAGE = format('table "%s" has no column besides its key', @home@._sc_name(counters));
    ELSIF NOT worst.merges THEN
        RAISE datatype_mismatch USING MESSAGE = format('column "%s" is neither key nor mergeable', worst.attname),
            HINT = 'Add it to the primary key, or give it a counter type such as sc_count or sc_latest.';
    END IF;

    EXECUTE format('ALTER TABLE %s OWNER TO %s', buckets, owner);
    PERFORM @home@._sc_strip(counters);
    calls := format('%s.%I', schema, @home@._sc_free_name(schema, '_' || @home@._sc_name(buckets), '_calls'));
    IF to_regprocedure(calls || '()') IS NOT NULL THEN  -- DROP TABLE has no way to take it along
        EXECUTE format('DROP FUNCTION %s()', calls);
    END IF;
    IF numbers IS NULL THEN
        numbers := format('%s.%I', schema, @home@._sc_free_name(schema, @home@._sc_name(buckets), '_seq'));
        EXECUTE format('CREATE SEQUENCE %1$s AS integer MINVALUE 65536 CYCLE; ALTER SEQUENCE %1$s OWNER TO %4$s;'
            ' ALTER SEQUENCE %1$s OWNED BY %2$s.%3$s; CREATE INDEX ON %2$s (%3$s) WHERE %3$s >= 65536',
            numbers, buckets, words ->> 'bucket', owner);
    END IF;
    BEGIN
        EXECUTE format('SELECT %s FROM (SELECT) one LEFT JOIN %s r ON false', words ->> 'key_hash', buckets);
    EXCEPTION WHEN undefined_function THEN  -- all keys of a type with no hash share their claims
        words := words || jsonb_build_object('key_hash', '0::bigint');
    END;
    words := words || jsonb_build_object(
        'home', '@home@', 'schema', schema, 'view', counters, 'table', buckets, 'calls', calls,
        'name', quote_literal(@home@._sc_name(counters)), 'oid', format('%L::regclass', buckets),
        'calls_oid', format('%L::regclass', calls), 'view_oid', format('%L::regclass', counters),
        'sequence', quote_literal(numbers), 'folding', quote_literal('sc_sql.folding_' || to_hex(hashtext(buckets::text))),
        'view_options', coalesce(@home@._sc_options(counters), ''),
        'on_conflict', (SELECT format('ON CONFLICT ON CONSTRAINT %I', conname) FROM pg_constraint
                        WHERE conrelid = buckets AND contype = 'p'),
        -- A plan that was made while the table was small would make a large transaction quadratic.
        'by_index', 'SET enable_seqscan = off SET jit = off SET plan_cache_mode = force_generic_plan',
        'amount', CASE counters WHEN to_regclass('@home@.sc_counters') THEN 'coalesce(removed.total, 0)' ELSE 'NULL' END);
    -- One pass, and a quote that no name can contain, so that a name is never taken for SQL.
    quote := '$sc_' || left(encode(sha256(textsend(words::text)), 'hex'), 24) || '$';
    words := words || jsonb_build_object('quote', quote, 'body',
        format(E'LANGUAGE plpgsql AS %s\n#variable_conflict use_variable', quote));
    EXECUTE (SELECT string_agg(coalesce(words ->> piece[1], piece[2]), '' ORDER BY n) FROM regexp_matches(
        @home@._sc_template(), '[{]([a-z_]+)[}]|([^{]+)', 'g') WITH ORDINALITY m (piece, n));

    -- ALTER DEFAULT PRIVILEGES may have opened the new objects to others.
    PERFORM @home@._sc_take_grants(calls::regclass, '');
    EXECUTE format('REVOKE ALL ON FUNCTION %s() FROM PUBLIC%s', calls, string_agg(', ' || grantee::regrole, ''))
    FROM pg_proc, aclexplode(proacl) WHERE oid = calls::regproc AND grantee NOT IN (0, proowner);
    EXECUTE format('GRANT SELECT, INSERT ON %1$s TO PUBLIC; ALTER VIEW %1$s OWNER TO %2$s;', calls, owner)
        || string_agg(format('ALTER FUNCTION %s OWNER TO %s;', f, owner), ' ')
        FROM unnest(@home@._sc_functions(buckets, calls::regclass)) f;
END $$;

CREATE OR REPLACE FUNCTION @home@.sc_regenerate(counters regclass) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM @home@._sc_equip(p.counters, p.buckets) FROM @home@._sc_parts p WHERE p.counters = sc_regenerate.counters;
    IF NOT FOUND THEN
        PERFORM @home@._sc_refuse('unknown', @home@._sc_name(counters));
    END IF;
END $$;

---- Sharding

-- A stored row is only part of a key's value, so whatever would judge it, or react to it, is refused.
CREATE OR REPLACE FUNCTION @home@._sc_check_table(root regclass) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE fault record;
BEGIN
    IF NOT EXISTS (SELECT FROM pg_constraint WHERE conrelid = root AND contype = 'p') THEN
        RAISE invalid_table_definition USING MESSAGE = format('table "%s" has no primary key', @home@._sc_name(root)),
            HINT = 'Give it one that says what is counted.';
    END IF;
    SELECT f.* INTO fault
    FROM pg_class c JOIN pg_constraint k ON k.conrelid = c.oid AND k.contype = 'p', LATERAL (
        SELECT 'it has row security', format('ALTER TABLE %s DISABLE ROW LEVEL SECURITY', c.oid::regclass)
        WHERE relrowsecurity
        UNION ALL SELECT 'it is a typed table', format('ALTER TABLE %s NOT OF', c.oid::regclass) WHERE reloftype <> 0
        UNION ALL SELECT 'it takes part in inheritance',
            format('ALTER TABLE %s NO INHERIT %s', inhrelid::regclass, inhparent::regclass)
        FROM pg_inherits WHERE c.oid IN (inhrelid, inhparent) AND relkind = 'r' AND NOT relispartition
        UNION ALL SELECT format('column "%s" is generated', attname), format('ALTER TABLE %s ALTER COLUMN %I DROP %s',
            root, attname, CASE attidentity WHEN '' THEN 'EXPRESSION' ELSE 'IDENTITY' END)
        FROM pg_attribute WHERE attrelid = c.oid AND NOT attisdropped AND (attidentity <> '' OR attgenerated <> '')
        UNION ALL SELECT format('constraint "%s" cannot be kept', conname),
            format('ALTER TABLE %s DROP CONSTRAINT %I', conrelid::regclass, conname)
        FROM pg_constraint WHERE c.oid IN (conrelid, confrelid) AND (contype IN ('f', 'u', 'x')
            OR contype = 'p' AND condeferrable OR contype = 'c' AND NOT conkey <@ k.conkey)
        UNION ALL SELECT format('index "%s" is a second unique key, or covers a merged column',
            @home@._sc_name(indexrelid)), format('DROP INDEX %s', indexrelid::regclass)
        FROM pg_index WHERE indrelid = c.oid AND NOT indisprimary AND (indisunique OR EXISTS (SELECT FROM pg_depend
            WHERE (classid, objid, refobjid) = (c.tableoid, indexrelid, c.oid) AND refobjsubid <> ALL (k.conkey || 0)))
        UNION ALL SELECT format('it has %s "%s"', lower(sort), name),
            format('DROP %s %I ON %s', sort, name, c.oid::regclass)
        FROM (SELECT 'TRIGGER', tgname FROM pg_trigger
              WHERE tgrelid = c.oid AND NOT tgisinternal AND tgname <> 'sc_fold'
              UNION ALL SELECT 'RULE', rulename FROM pg_rewrite WHERE ev_class = c.oid
              UNION ALL SELECT 'POLICY', polname FROM pg_policy WHERE polrelid = c.oid) o (sort, name)
        UNION ALL SELECT format('publication "%s" has only part of it', pubname),
            format('ALTER PUBLICATION %I DROP TABLE %s', pubname, c.oid::regclass)
        FROM pg_publication_rel JOIN pg_publication p ON p.oid = prpubid
        WHERE prrelid = c.oid AND (prattrs IS NOT NULL OR prqual IS NOT NULL)) f (problem, remedy)
    WHERE c.oid IN (SELECT root UNION SELECT relid FROM pg_partition_tree(root)) ORDER BY c.oid <> root, problem;
    IF FOUND THEN
        RAISE feature_not_supported USING HINT = format('To do without it, run: %s;', fault.remedy),
            MESSAGE = format('table "%s" cannot hold counters: %s', @home@._sc_name(root), fault.problem);
    END IF;
END $$;

CREATE OR REPLACE FUNCTION @home@.sc_shard(counters regclass) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    rel pg_class := (SELECT c FROM pg_class c WHERE oid = counters);
    name text := counters;
    parts regclass[] := ARRAY(SELECT counters UNION SELECT relid FROM pg_partition_tree(counters));
    bucket text := 'bucket';
    dependent text;
    steps text;
BEGIN
    IF counters IS NULL THEN
        PERFORM @home@._sc_refuse('null', 'counters');
    ELSIF NOT pg_has_role(rel.relowner, 'USAGE') THEN
        RAISE insufficient_privilege USING MESSAGE = 'must be owner of table ' || rel.relname;
    ELSIF EXISTS (SELECT FROM @home@._sc_parts p WHERE rel.oid IN (p.counters, p.buckets)) THEN
        RAISE wrong_object_type USING MESSAGE = format('"%s" is already part of a counter', rel.relname);
    ELSIF rel.relkind NOT IN ('r', 'p') OR rel.relispartition THEN
        RAISE wrong_object_type USING MESSAGE = format(CASE WHEN rel.relispartition
            THEN 'cannot shard partition "%s" alone' ELSE '"%s" is not a table' END, rel.relname);
    ELSIF rel.relpersistence = 't' THEN
        RAISE feature_not_supported USING MESSAGE = format('cannot shard temporary table "%s"', rel.relname);
    END IF;
    EXECUTE format('LOCK TABLE %s', name);
    PERFORM @home@._sc_check_table(counters);
    -- These would follow the table, and take its buckets for whole rows.
    SELECT pg_describe_object(classid, objid, objsubid) INTO dependent
    FROM pg_class c JOIN pg_type y ON y.oid = reltype JOIN pg_depend ON deptype = 'n'
        AND (refclassid, refobjid) IN ((c.tableoid, c.oid), (y.tableoid, y.oid), (y.tableoid, typarray))
    WHERE c.oid = ANY (parts) AND classid NOT IN ('pg_constraint'::regclass, 'pg_attrdef'::regclass);
    IF FOUND THEN
        RAISE dependent_objects_still_exist USING HINT = 'Drop that, and create it again afterwards.',
            MESSAGE = format('cannot shard "%s" because %s depends on it', rel.relname, dependent);
    END IF;

    WHILE EXISTS (SELECT FROM pg_attribute WHERE attrelid = counters AND attname = bucket) LOOP
        bucket := 'sc_' || bucket;
    END LOOP;
    EXECUTE format('ALTER TABLE %s RENAME TO %I', name,
        @home@._sc_free_name(rel.relnamespace, rel.relname, '_buckets'));
    SELECT format('CREATE VIEW %1$s AS TABLE %2$s; ALTER VIEW %1$s OWNER TO %3$s; COMMENT ON VIEW %1$s IS %4$L;',
            name, counters, rel.relowner::regrole, obj_description(counters, 'pg_class'))
        || string_agg(format('COMMENT ON COLUMN %s.%I IS %L; ALTER VIEW %1$s ALTER %2$I %4$s;', name, attname,
            col_description(counters, attnum),
            coalesce('SET DEFAULT ' || pg_get_expr(adbin, adrelid), 'DROP DEFAULT')), ' ')
    INTO steps FROM pg_attribute LEFT JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum)
    WHERE attrelid = counters AND attnum > 0 AND NOT attisdropped;
    EXECUTE steps;
    PERFORM @home@._sc_take_grants(name::regclass, '');  -- those of ALTER DEFAULT PRIVILEGES
    EXECUTE @home@._sc_take_grants(counters, name);

    SELECT format('ALTER TABLE %1$s DROP CONSTRAINT %2$I, ADD %3$I integer NOT NULL DEFAULT 0;'
        ' ALTER TABLE %1$s ADD CONSTRAINT %2$I PRIMARY KEY (%4$s, %3$I) %5$s %6$s;', counters, conname, bucket,
        (SELECT string_agg(quote_ident(attname), ', ' ORDER BY array_position(conkey, attnum))
         FROM pg_attribute WHERE attrelid = counters AND attnum = ANY (conkey)), @home@._sc_options(conindid),
        (SELECT format('USING INDEX TABLESPACE %I', spcname) FROM pg_class i
         JOIN pg_tablespace s ON s.oid = reltablespace WHERE i.oid = conindid))
    INTO steps FROM pg_constraint WHERE conrelid = counters AND contype = 'p';
    -- VACUUM would lock writers out while it truncates.  A replica identity goes with its index.
    EXECUTE concat(steps, string_agg(format('ALTER TABLE %s SET (vacuum_truncate = off, toast.vacuum_truncate = off)',
        oid::regclass) || CASE relreplident WHEN 'i' THEN ', REPLICA IDENTITY DEFAULT;' ELSE ';' END, ' '))
    FROM pg_class WHERE oid = ANY (parts) AND relkind = 'r';
    PERFORM @home@._sc_equip(name::regclass, counters);
END $$;

---- The other functions.  They run as the caller, whose privileges on the view decide.

CREATE OR REPLACE FUNCTION @home@.sc_increment(key text, delta bigint DEFAULT 1) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF key IS NULL OR delta IS NULL THEN
        PERFORM @home@._sc_refuse('null', CASE WHEN key IS NULL THEN 'key' ELSE 'delta' END);
    ELSIF pg_catalog.texteq(pg_catalog.current_setting('session_replication_role'), 'replica') THEN
        PERFORM @home@._sc_refuse('replica', 'sc_counters');
    END IF;
    INSERT INTO @home@.sc_counters VALUES (key, delta, pg_catalog.now());
END $$;

CREATE OR REPLACE FUNCTION @home@.sc_total(key text) RETURNS bigint
LANGUAGE plpgsql STABLE PARALLEL RESTRICTED SET enable_seqscan = off AS $$
#variable_conflict use_variable
BEGIN
    IF key IS NULL THEN
        PERFORM @home@._sc_refuse('null', 'key');
    ELSIF pg_catalog.int4gt(pg_catalog.octet_length(key), 2000) THEN
        PERFORM @home@._sc_refuse('long', 'sc_counters');
    END IF;
    RETURN coalesce((SELECT c.total FROM @home@.sc_counters c
                     WHERE c.key OPERATOR(pg_catalog.=) key COLLATE pg_catalog."C" LIMIT 1), 0);
END $$;

CREATE OR REPLACE FUNCTION @home@.sc_reset(key text) RETURNS bigint
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM @home@._sc_refuse('null', 'key') WHERE key IS NULL;
    RETURN @home@._sc_call('@home@.sc_counters', 'reset', ROW(key, 0, now())::@home@.sc_counters, NULL);
END $$;

CREATE OR REPLACE FUNCTION @home@.sc_set(key text, total bigint) RETURNS bigint
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM @home@._sc_refuse('null', CASE WHEN key IS NULL THEN 'key' ELSE 'total' END)
        WHERE num_nulls(key, total) > 0;
    RETURN @home@._sc_call('@home@.sc_counters', 'set', ROW(key, total, now())::@home@.sc_counters, NULL);
END $$;

CREATE OR REPLACE FUNCTION @home@.sc_set("row" anyelement) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE counters regclass := (SELECT nullif(typrelid, 0) FROM pg_type WHERE oid = pg_typeof($1));
BEGIN
    PERFORM @home@._sc_refuse('null', 'row') WHERE num_nulls($1) = 1;
    IF counters IS NULL THEN
        RAISE wrong_object_type USING MESSAGE = format('type %s is not the row type of a counter', pg_typeof($1)),
            HINT = 'Cast the row to the name of the sharded table.';
    END IF;
    PERFORM @home@._sc_call(counters, 'set', $1, NULL);
END $$;

-- Compacting runs a counter's triggers, so a stranger's is left until it is asked for by name.
CREATE OR REPLACE FUNCTION @home@._sc_compactable() RETURNS regclass[]
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    installer oid := (SELECT relowner FROM pg_class WHERE oid = '@home@._sc_parts'::regclass);
    part record;
    chosen regclass[] := ARRAY[]::regclass[];
BEGIN
    FOR part IN SELECT * FROM @home@._sc_parts WHERE has_table_privilege(counters, 'DELETE') ORDER BY counters LOOP
        IF part.owner = installer OR pg_has_role(part.owner, current_user, 'MEMBER') THEN
            chosen := chosen || part.counters;
        ELSE
            RAISE WARNING 'skipping counter %, which belongs to another role', part.counters
                USING HINT = format('Run: CALL %s.sc_compact(%L);', '@home@', part.counters);
        END IF;
    END LOOP;
    RETURN chosen;
END $$;

CREATE OR REPLACE PROCEDURE @home@.sc_compact(counters regclass DEFAULT NULL) LANGUAGE plpgsql AS $$
DECLARE
    may_commit boolean;
    page bigint;
BEGIN
    -- This always fails, and only the message tells whether the block alone was in the way.
    BEGIN
        COMMIT;
    EXCEPTION WHEN invalid_transaction_termination THEN
        may_commit := SQLERRM OPERATOR(pg_catalog.~) 'subtransaction';
    END;
    FOREACH counters IN ARRAY CASE WHEN counters IS NULL THEN @home@._sc_compactable() ELSE ARRAY[counters] END LOOP
        page := 0;
        WHILE page IS NOT NULL LOOP
            IF may_commit THEN  -- at SERIALIZABLE it would fail, and fail readers
                COMMIT;
                SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
            END IF;
            page := @home@._sc_call(counters, 'compact', false, page);
            IF may_commit THEN
                COMMIT;
            END IF;
        END LOOP;
    END LOOP;
END $$;
$edition$, '@home@', home);

IF to_regclass(home || '.sc_buckets') IS NULL THEN
    EXECUTE replace($named$
        CREATE TABLE @home@.sc_buckets (
            key text COLLATE "C", bucket integer, total @home@.sc_count NOT NULL, last_seen @home@.sc_latest,
            PRIMARY KEY (key, bucket)) WITH (vacuum_truncate = off, fillfactor = 85, toast.vacuum_truncate = off);
        CREATE VIEW @home@.sc_counters AS SELECT key, total, last_seen FROM @home@.sc_buckets;
        ALTER VIEW @home@.sc_counters ALTER total SET DEFAULT 1, ALTER last_seen SET DEFAULT now();
        SELECT @home@._sc_take_grants('@home@.sc_buckets', ''), @home@._sc_take_grants('@home@.sc_counters', '');
    $named$, '@home@', home);
END IF;
EXECUTE format('SELECT %s._sc_equip($1, $2)', home)
    USING to_regclass(home || '.sc_counters'), to_regclass(home || '.sc_buckets');

-- ALTER DEFAULT PRIVILEGES may have withheld this from the functions that we have just written.
EXECUTE (SELECT format('GRANT EXECUTE ON ROUTINE %s TO PUBLIC', string_agg(oid::regprocedure::text, ', '))
         FROM pg_proc WHERE pronamespace = home::regnamespace AND proname ~ '^_?sc_' AND NOT prosecdef
             AND xmin = (SELECT xmin FROM pg_proc WHERE oid = (home || '.sc_total(text)')::regprocedure));

-- Under pg_tle the table belongs to an extension, and pg_dump would leave its rows out.
SELECT EXISTS (SELECT FROM pg_depend WHERE (classid, objid, deptype)
    = ('pg_class'::regclass, to_regclass(home || '.sc_buckets'), 'e')) INTO is_extension;
IF is_extension THEN
    PERFORM pg_extension_config_dump(to_regclass(home || '.sc_buckets'), '');
    PERFORM pg_extension_config_dump(to_regclass(home || '.sc_buckets_seq'), '');
END IF;
FOR counter IN EXECUTE format('SELECT * FROM %s._sc_parts WHERE counters <> $1', home)
    USING to_regclass(home || '.sc_counters')
LOOP
    IF counter.owner = quote_ident(current_user)::regrole AND NOT is_extension THEN
        EXECUTE format('SELECT %s.sc_regenerate($1)', home) USING counter.counters;
    ELSE
        RAISE NOTICE 'counter % keeps its present functions', counter.counters
            USING HINT = format('As its owner, run: SELECT %s.sc_regenerate(%L);', home, counter.counters);
    END IF;
END LOOP;
PERFORM set_config('search_path', callers_path, true);
END $install$;
