-- What sc_shard refuses, and what a bucket table refuses later.
\set SHOW_CONTEXT never

-- Sets up a table t, runs each hint's last choice until the command takes it, and undoes everything.
CREATE PROCEDURE follow_hints(setup text, command text DEFAULT 'sc_shard') LANGUAGE plpgsql AS $$
DECLARE
    hint text;
BEGIN
    EXECUTE setup;
    FOR attempt IN 1..4 LOOP
        BEGIN
            EXECUTE format('SELECT %s(%L)', command, 't');
            RAISE INFO 'done';
            EXIT;
        EXCEPTION WHEN OTHERS THEN
            GET STACKED DIAGNOSTICS hint = PG_EXCEPTION_HINT;
            RAISE INFO '%: %', SQLSTATE, SQLERRM USING HINT = hint;
        END;
        EXECUTE substring(hint FROM '.*run: (.*)');
    END LOOP;
    ROLLBACK;
END $$;
CREATE FUNCTION pass() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NEW; END';
CREATE TABLE other (k int PRIMARY KEY);
CREATE DOMAIN positive AS bigint CHECK (VALUE > 0);

-- Keys and columns
CALL follow_hints('CREATE TABLE t (k int, "Day" date, n sc_count)');
CALL follow_hints('CREATE TABLE t (n sc_count)');
CALL follow_hints('CREATE TABLE t (k int PRIMARY KEY)');
CALL follow_hints('CREATE TABLE t (k int PRIMARY KEY, n int DEFAULT 1, x float8, note text)');
CALL follow_hints('CREATE TABLE t (k int PRIMARY KEY, seen timestamp)');
CALL follow_hints('CREATE TABLE t (k int PRIMARY KEY, n positive)');
CALL follow_hints('CREATE TABLE t (k int PRIMARY KEY DEFERRABLE, n sc_count)');
CALL follow_hints('CREATE TABLE t (k int, n sc_count, PRIMARY KEY (k) INCLUDE (n))');
CALL follow_hints('CREATE TABLE t (k int GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
                                   n sc_count GENERATED ALWAYS AS (k) STORED)');
CALL follow_hints('CREATE TYPE pair AS (k int, n sc_count); CREATE TABLE t OF pair (PRIMARY KEY (k))');

-- Whatever is attached to the table
CREATE TABLE t (k int PRIMARY KEY, n sc_count);
CALL follow_hints('ALTER TABLE t ADD FOREIGN KEY (k) REFERENCES other DEFERRABLE INITIALLY DEFERRED');
CALL follow_hints('ALTER TABLE other ADD FOREIGN KEY (k) REFERENCES t');
CALL follow_hints('ALTER TABLE t ADD CHECK (n >= 0)');
CALL follow_hints('ALTER TABLE t ADD UNIQUE (n)');
CALL follow_hints('CREATE UNIQUE INDEX twin ON t (k)');
CALL follow_hints('ALTER TABLE t ADD EXCLUDE (k WITH =)');
CALL follow_hints('CREATE INDEX ON t USING hash ((-n)); CREATE INDEX ON t (k) WHERE n > 0');
CALL follow_hints('CREATE TRIGGER audit BEFORE INSERT ON t FOR EACH ROW EXECUTE FUNCTION pass()');
CALL follow_hints('CREATE RULE quiet AS ON DELETE TO t DO INSTEAD NOTHING');
CALL follow_hints('ALTER TABLE t ENABLE ROW LEVEL SECURITY; CREATE POLICY big ON t USING (n > 1)');
CALL follow_hints('CREATE TABLE child () INHERITS (t)');
CALL follow_hints('ALTER TABLE t INHERIT other');

-- Whatever depends on it, or on its row type
CALL follow_hints('CREATE VIEW v AS TABLE t; CREATE MATERIALIZED VIEW m AS TABLE t');
CALL follow_hints('CREATE FUNCTION f() RETURNS numeric RETURN (SELECT max(n) FROM t)');
CALL follow_hints($$CREATE FUNCTION f() RETURNS SETOF t LANGUAGE sql AS 'TABLE t'$$);
CALL follow_hints('ALTER TABLE other ADD history t[]; CREATE TYPE holder AS (held t)');
CALL follow_hints('CREATE RULE tally AS ON INSERT TO other DO ALSO UPDATE t SET n = n + 1');
SET client_min_messages = error;
CALL follow_hints('CREATE PUBLICATION p FOR TABLE t (k, n)');
RESET client_min_messages;

-- Other relations
CREATE TEMP TABLE mine (k int PRIMARY KEY, n sc_count);
SELECT sc_shard('mine');
SELECT sc_shard('t_pkey');
SELECT sc_shard('sc_counters');
SELECT sc_shard('sc_buckets');
SELECT sc_shard(NULL);
SELECT sc_unshard('t');
SELECT sc_unshard('sc_counters');
SELECT sc_add_column('sc_counters', 'x', 'sc_sum');

-- A refusal changed nothing.
SELECT relname, relkind, relnatts FROM pg_class WHERE relname IN ('t', 't_buckets');

-- The same things, added later
SELECT sc_shard('t');
INSERT INTO t VALUES (1, 1);
ALTER TABLE t_buckets ADD FOREIGN KEY (k) REFERENCES other NOT VALID;
\set VERBOSITY terse
CREATE TABLE referrer (k int, b int, FOREIGN KEY (k, b) REFERENCES t_buckets);
ALTER TABLE t_buckets ADD CHECK (n >= 0);
ALTER TABLE t_buckets ADD CHECK (bucket < 100);
ALTER TABLE t_buckets ADD UNIQUE (k);
CREATE UNIQUE INDEX ON t_buckets (k);
CREATE UNIQUE INDEX CONCURRENTLY ON t_buckets (k);
CREATE INDEX ON t_buckets (n);
CREATE TRIGGER audit BEFORE INSERT ON t_buckets FOR EACH ROW EXECUTE FUNCTION pass();
CREATE RULE quiet AS ON INSERT TO t_buckets DO INSTEAD NOTHING;
CREATE POLICY big ON t_buckets USING (n > 1);
CREATE TABLE child () INHERITS (t_buckets);
ALTER TABLE t_buckets INHERIT other;
ALTER TABLE t_buckets ADD note text;
ALTER TABLE t_buckets ADD more sc_count;
\set VERBOSITY default
CREATE DOMAIN flags AS int;
CREATE AGGREGATE sc_merge(flags) (sfunc = int4or, stype = int);
SELECT sc_add_column('t', 'seen', 'flags');
ALTER DOMAIN flags ADD CHECK (VALUE < 8);
SELECT indexrelid::regclass FROM pg_index WHERE indrelid = 't_buckets'::regclass;

-- CONCURRENTLY leaves an index behind, which stops neither writes nor reads.
CREATE INDEX CONCURRENTLY leftover ON t_buckets (n);
INSERT INTO t VALUES (1, 1);
SELECT * FROM t WHERE n = 2;
DROP INDEX leftover;

-- What concerns the key alone is honoured, at the call.
ALTER TABLE t_buckets ADD CHECK (k > 0);
CREATE INDEX ON t_buckets ((-k));
REINDEX INDEX CONCURRENTLY t_pkey;
BEGIN;
INSERT INTO t VALUES (0, 1);
ROLLBACK;

-- With event triggers off, the first write refuses.
ALTER EVENT TRIGGER sc_after_ddl DISABLE;
ALTER TABLE t_buckets ADD CONSTRAINT sneaked CHECK (n < 3);
ALTER EVENT TRIGGER sc_after_ddl ENABLE ALWAYS;
INSERT INTO t VALUES (1, 1);
ALTER TABLE t_buckets DROP CONSTRAINT sneaked;

-- sc_add_column and sc_unshard
SELECT sc_add_column('t', 'n', 'sc_sum');
SELECT sc_add_column('t', 'x', 'bigint');
SELECT sc_add_column('t', 'x', NULL);
CALL follow_hints('CREATE VIEW v AS TABLE t;
                   CREATE TRIGGER audit AFTER INSERT ON t EXECUTE FUNCTION pass();
                   CREATE RULE tell AS ON INSERT TO t DO ALSO NOTIFY added', 'sc_unshard');
SELECT * FROM t;

DROP TABLE t_buckets CASCADE;
DROP TABLE other, mine;
DROP AGGREGATE sc_merge(flags);
DROP ROUTINE follow_hints, pass;
DROP DOMAIN positive, flags;
