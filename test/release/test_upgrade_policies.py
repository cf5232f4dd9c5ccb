"""Counters that a release made come under the rules for policies and drops."""

import pytest

from support import raises_sqlstate

PROBLEMS = "SELECT problem FROM sc_health WHERE problem IS NOT NULL"


def test_a_policy_that_tells_equal_keys_apart_fails_whom_it_binds(release, old_db, upgrade):
    if release.version == "1.0":
        pytest.skip("1.0 has no row security")
    old_db.execute("""
        CREATE EXTENSION citext; CREATE ROLE app LOGIN;
        CREATE TABLE usage (tenant citext PRIMARY KEY, calls sc_count); SELECT sc_shard('usage');
        INSERT INTO usage VALUES ('APP', 5); GRANT SELECT, INSERT ON usage TO app;
        ALTER TABLE usage_buckets ENABLE ROW LEVEL SECURITY;
        CREATE POLICY own ON usage_buckets USING (tenant::text = current_user)""")
    db = upgrade(old_db)
    app = db.connect(user="app")
    for statement in "INSERT INTO usage VALUES ('app', 100)", "TABLE usage":
        with raises_sqlstate("0A000", 'equal values of "tenant"'):
            app.execute(statement)
    assert db.rows(PROBLEMS) == [('policy "own" can tell equal values of "tenant" apart',)]
    db.execute("INSERT INTO usage VALUES ('APP', 1)")

    db.execute("ALTER POLICY own ON usage_buckets USING (tenant = current_user::citext)")
    assert (app.rows("TABLE usage"), db.rows(PROBLEMS)) == ([("APP", 6)], [])


def test_the_query_of_a_count_is_read_under_the_tables_policies(old_db, upgrade):
    old_db.execute("""
        CREATE ROLE app LOGIN; ALTER DEFAULT PRIVILEGES GRANT SELECT ON TABLES TO app;
        CREATE TABLE t (tenant text); INSERT INTO t VALUES ('app'), ('other')""")
    old_db.execute("CALL sc_track('v', 'SELECT tenant, count(*) FROM t GROUP BY 1')")
    db = upgrade(old_db)
    db.execute("""ALTER TABLE t ENABLE ROW LEVEL SECURITY;
                  CREATE POLICY own ON t USING (tenant = current_user)""")
    assert db.connect(user="app").rows("TABLE v_query") == [("app", 1)]


def test_old_counts_are_not_dropped_unasked(old_db, upgrade):
    old_db.execute("""
        CREATE TABLE billing (k int PRIMARY KEY, n sc_count); SELECT sc_shard('billing');
        INSERT INTO billing VALUES (1, 250);
        CREATE TABLE t (a int, b int); INSERT INTO t VALUES (1, 2)""")
    old_db.execute("CALL sc_track('present', 'SELECT sum(a) FROM t')")
    old_db.execute("CALL sc_track('ever', 'SELECT sum(b) FROM t', true)")
    db = upgrade(old_db)
    for drop in "DROP VIEW billing", "DROP TABLE t CASCADE":
        with raises_sqlstate("2BP01", "its counts would be lost"):
            db.execute(drop)
    db.execute("ALTER TABLE t DROP a CASCADE")
    assert db.rows("SELECT * FROM billing, ever") == [(1, 250, 2)]
