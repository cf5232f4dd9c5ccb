-- When privileges are checked.  privilege_matrix.sql has who may do what.
\set SHOW_CONTEXT never
SET client_min_messages = warning; -- a slow compaction reports its progress
CREATE ROLE regress_nobody;
CREATE ROLE regress_reader;
CREATE ROLE regress_adder;
CREATE ROLE regress_remover;
GRANT SELECT ON sc_counters TO regress_reader;
GRANT INSERT ON sc_counters TO regress_adder;
GRANT DELETE ON sc_counters TO regress_remover;
SELECT sc_increment('k', 5);

-- The write at COMMIT needs nothing more, and a role cannot read what it has added.
SET ROLE regress_adder;
BEGIN;
SELECT sc_increment('k');
SAVEPOINT s;
SELECT sc_total('k');
ROLLBACK TO s;
COMMIT;
RESET ROLE;
SELECT sc_total('k');

-- Each call is checked, as the role that makes it and with the grants of the moment.
BEGIN;
SET ROLE regress_adder;
SELECT sc_increment('k');
SET ROLE regress_nobody;
SAVEPOINT s;
SELECT sc_increment('k');
ROLLBACK TO s;
RESET ROLE;
REVOKE INSERT ON sc_counters FROM regress_adder;
SET ROLE regress_adder;
SAVEPOINT s;
SELECT sc_increment('k');
ROLLBACK TO s;
COMMIT;
RESET ROLE;
SELECT sc_total('k');

-- So is membership of a role.
GRANT regress_reader TO regress_nobody;
SET ROLE regress_nobody;
SELECT sc_total('k');
RESET ROLE;
REVOKE regress_reader FROM regress_nobody;
SET ROLE regress_nobody;
SELECT sc_total('k');
RESET ROLE;

-- sc_compact() passes over what the caller may not compact; naming it is an error.
INSERT INTO sc_buckets VALUES ('wide', 0, 1, now()), ('wide', 1, 2, now());
SET ROLE regress_reader;
CALL sc_compact('sc_counters');
CALL sc_compact();
RESET ROLE;
SELECT count(*) FROM sc_buckets WHERE key = 'wide';
SET ROLE regress_remover;
CALL sc_compact();
RESET ROLE;
SELECT count(*) FROM sc_buckets WHERE key = 'wide';

REVOKE ALL ON sc_counters FROM regress_reader, regress_remover;
DROP ROLE regress_nobody, regress_reader, regress_adder, regress_remover;
TRUNCATE sc_buckets;
