-- sc_shard, sc_add_column and sc_unshard, and DDL on a sharded table.
\set SHOW_CONTEXT never
\pset null NULL
CREATE ROLE regress_owner;
CREATE ROLE regress_heir;
CREATE ROLE regress_app;
CREATE SCHEMA here AUTHORIZATION regress_owner;
CREATE SCHEMA there AUTHORIZATION regress_owner;
GRANT ALL ON SCHEMA here, there TO PUBLIC;
SET search_path = here, public;

-- All that should carry over.  The owner's own grants differ between versions.
CREATE FUNCTION public.face(regclass) RETURNS TABLE (name name, owner_or_default text,
                                                     grants aclitem[], comment text)
LANGUAGE sql AS $$
    SELECT relname, relowner::regrole::text,
           nullif(ARRAY(SELECT a FROM unnest(relacl) a WHERE a::text NOT LIKE relowner::regrole || '=%'), '{}'),
           obj_description(oid)
    FROM pg_class WHERE oid = $1
    UNION ALL
    (SELECT attname, pg_get_expr(adbin, adrelid), attacl, col_description(attrelid, attnum)
     FROM pg_attribute LEFT JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum)
     WHERE attrelid = $1 AND attnum > 0 AND NOT attisdropped ORDER BY attnum) $$;

SET ROLE regress_owner;
CREATE TABLE votes (gone int, poll serial, option text, n sc_count NOT NULL DEFAULT 1,
                    CONSTRAINT ballot PRIMARY KEY (option, poll) WITH (fillfactor = 80));
ALTER TABLE votes DROP gone;
INSERT INTO votes (option, n) VALUES ('yes', 5);
COMMENT ON TABLE votes IS 'the tally';
COMMENT ON COLUMN votes.n IS 'how many';
COMMENT ON CONSTRAINT ballot ON votes IS 'one row an option';
COMMENT ON INDEX ballot IS 'finds an option';
GRANT SELECT ON votes TO regress_heir WITH GRANT OPTION;
GRANT INSERT (poll, option) ON votes TO regress_app;
SET ROLE regress_heir;
GRANT SELECT ON votes TO regress_app;
SELECT * FROM face('votes');

-- Only the owner shards, and default privileges add nothing.
SELECT sc_shard('votes');
SET ROLE regress_owner;
ALTER DEFAULT PRIVILEGES GRANT DELETE ON TABLES TO regress_app;
BEGIN;
SELECT sc_shard('votes');
ROLLBACK;
SELECT relname, relkind FROM pg_class WHERE relname IN ('votes', 'votes_buckets');
SELECT sc_shard('votes');
ALTER DEFAULT PRIVILEGES REVOKE DELETE ON TABLES FROM regress_app;
SELECT * FROM face('votes');

SET ROLE regress_app;
INSERT INTO votes (poll, option) VALUES (1, 'yes');
INSERT INTO votes (poll, option, n) VALUES (1, 'yes', 100);
SELECT * FROM votes;
SELECT * FROM votes_buckets;
DELETE FROM votes;
CALL sc_compact('votes');
SELECT sc_add_column('votes', 'weight', 'sc_sum');
SELECT sc_unshard('votes');
SET ROLE regress_owner;
INSERT INTO votes (option) VALUES ('no');
INSERT INTO votes VALUES (1, 'yes', NULL);

-- A new column keeps the rest, view options and dependent views included.
ALTER VIEW votes SET (security_barrier);
CREATE VIEW winners AS SELECT option FROM votes WHERE n > 5;
SELECT sc_add_column('votes', 'Weight', 'sc_sum');
INSERT INTO votes VALUES (1, 'yes', 1, 0.5);
SELECT *, (TABLE winners) AS winner FROM votes ORDER BY poll;
SELECT reloptions FROM pg_class WHERE oid = 'votes'::regclass;
DROP VIEW winners;

-- Renaming and moving, with a delta pending
BEGIN;
INSERT INTO votes VALUES (1, 'yes', 1, 0.5);
ALTER VIEW votes RENAME TO tally;
ALTER VIEW tally SET SCHEMA there;
ALTER VIEW there.tally RENAME n TO swapping;
ALTER VIEW there.tally RENAME "Weight" TO n;
ALTER VIEW there.tally RENAME swapping TO bucket;
ALTER TABLE votes_buckets RENAME TO fragments;
INSERT INTO there.tally VALUES (1, 'yes', 1, 0.5);
COMMIT;
SELECT * FROM there.tally ORDER BY poll;

-- The view and its table have one owner, whichever is given away.
RESET ROLE;
ALTER VIEW there.tally OWNER TO pg_database_owner;
SELECT relowner::regrole FROM pg_class WHERE relname IN ('tally', 'fragments');
ALTER TABLE fragments OWNER TO regress_owner;
SELECT relowner::regrole FROM pg_class WHERE relname IN ('tally', 'fragments');

-- Back, with what was changed on the view
SET ROLE regress_owner;
ALTER VIEW there.tally ALTER bucket SET DEFAULT 2;
ALTER VIEW there.tally ALTER poll DROP DEFAULT;
COMMENT ON COLUMN there.tally.n IS 'how heavy';
GRANT DELETE, INSERT (option) ON there.tally TO regress_app;
INSERT INTO fragments VALUES (1, 'yes', 10, 77, 10);
SELECT sc_unshard('there.tally');
SELECT * FROM face('there.tally');
SELECT pg_get_indexdef(conindid), obj_description(oid), obj_description(conindid)
FROM pg_constraint WHERE conname = 'ballot';
SELECT relkind, reloptions, (SELECT count(*) FROM pg_trigger WHERE tgrelid = c.oid) AS triggers
FROM pg_class c WHERE relname IN ('tally', 'fragments');
UPDATE there.tally SET bucket = bucket + 1;
SELECT * FROM there.tally ORDER BY poll;

-- A column named "bucket" is the user's, whenever it comes.
SELECT sc_shard('there.tally');
SELECT sc_add_column('there.tally', 'sc_bucket', 'sc_max');
INSERT INTO there.tally VALUES (1, 'yes', 1, 1, 7);
SELECT * FROM there.tally ORDER BY poll;

-- DROP leaves nothing, pending deltas included.
BEGIN;
INSERT INTO there.tally VALUES (1, 'yes');
DROP TABLE there.tally_buckets CASCADE;
COMMIT;
SELECT relname FROM pg_class WHERE relnamespace IN ('here'::regnamespace, 'there'::regnamespace);
CREATE TABLE t (k int PRIMARY KEY, n sc_count);
SELECT sc_shard('t');
ALTER VIEW t SET SCHEMA there;
DROP SCHEMA there CASCADE;
SELECT relname FROM pg_class WHERE relnamespace = 'here'::regnamespace;

-- Pending deltas are counted once across each command, kept or rolled back.
CREATE TABLE t (k int PRIMARY KEY, n sc_count);
BEGIN;
SELECT sc_shard('t');
INSERT INTO t VALUES (1, 1);
SAVEPOINT s;
INSERT INTO t VALUES (1, 1000);
SELECT sc_add_column('t', 'x', 'sc_sum');
INSERT INTO t VALUES (1, 1000, 1);
SELECT * FROM t;
ROLLBACK TO s;
INSERT INTO t VALUES (1, 2);
SAVEPOINT s;
SELECT sc_unshard('t');
SELECT * FROM t;
ROLLBACK TO s;
INSERT INTO t VALUES (1, 4);
SAVEPOINT s;
ALTER TABLE t_buckets ADD CHECK (k > 1);
ROLLBACK TO s;
DROP TABLE t_buckets CASCADE;
ROLLBACK TO s;
TRUNCATE t_buckets;
ROLLBACK TO s;
SELECT * FROM t;
SELECT sc_add_column('t', 'y', 'sc_max');
INSERT INTO t VALUES (1, 8, 3);
ALTER TABLE t_buckets SET (fillfactor = 90);
INSERT INTO t VALUES (1, 16, 2);
RELEASE s;
COMMIT;
SELECT * FROM t;
BEGIN;
INSERT INTO t VALUES (1, 32), (2, 1);
SELECT sc_unshard('t');
SELECT sc_shard('t');
INSERT INTO t VALUES (1, 64);
COMMIT;
SELECT * FROM t ORDER BY k;

-- A merge aggregate runs as the table's owner, so it changes hands first.
CREATE FUNCTION longer(a text, b text) RETURNS text LANGUAGE sql STRICT
    RETURN CASE WHEN length(b) > length(a) THEN b ELSE a END;
CREATE AGGREGATE sc_merge(text) (sfunc = longer, stype = text);
SELECT sc_add_column('t', 'longest', 'text');
RESET ROLE;
ALTER VIEW t OWNER TO regress_heir;
ALTER AGGREGATE here.sc_merge(text) OWNER TO regress_heir;
ALTER VIEW t OWNER TO regress_heir;
INSERT INTO t (k, longest) VALUES (2, 'abc'), (2, 'a');
SELECT longest FROM t WHERE k = 2;

SET client_min_messages = warning;
DROP SCHEMA here CASCADE;
DROP FUNCTION face;
DROP ROLE regress_owner, regress_heir, regress_app;
