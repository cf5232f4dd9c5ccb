"""Counters work whatever their schemas allow, and whatever the caller's search_path holds."""

import pytest


@pytest.fixture
def closed(new_database):
    """The extension in a schema that the owner of its tables, pg_database_owner, cannot use."""
    db = new_database(extension=False)
    db.execute("""
        CREATE SCHEMA ext;
        CREATE EXTENSION sharded_counter SCHEMA ext;
        CREATE ROLE app LOGIN;
        CREATE TABLE t (k integer PRIMARY KEY, latency ext.sc_stats);
        SELECT ext.sc_shard('t');
        GRANT SELECT, INSERT, DELETE ON t, ext.sc_counters TO app
    """)
    return db


def test_first_temporary_table_of_a_session(closed):
    """It changes the effective search_path, after which PostgreSQL parses kept plans again."""
    closed.execute("GRANT USAGE ON SCHEMA ext TO app")
    app = closed.connect(user="app")
    # Sessions reuse temporary schemas, and then no catalog change announces theirs.
    for _ in range(20):
        schemas = closed.value("SELECT count(*) FROM pg_namespace")
        before = app.value("SELECT ext.sc_total('a')")
        app.execute("SELECT ext.sc_increment('a')")
        app.execute("SELECT ext.sc_increment('a')")
        app.execute("CREATE TEMP TABLE scratch ()")
        app.execute("SELECT ext.sc_increment('a')")
        assert app.value("SELECT ext.sc_total('a')") == before + 3
        if closed.value("SELECT count(*) FROM pg_namespace") == schemas:
            return
        pid = app.info.backend_pid
        app.close()
        closed.wait_until("SELECT count(*) = 0 FROM pg_stat_get_activity(%s)", [pid])
        app = closed.connect(user="app")


def test_a_grant_on_the_view_needs_no_usage_of_the_extensions_schema(closed):
    closed.execute("CREATE ROLE keeper; ALTER VIEW t OWNER TO keeper")
    app = closed.connect(user="app")
    app.execute("INSERT INTO t VALUES (1, 2), (1, 4)")
    app.execute("INSERT INTO t VALUES (1, 6)")
    assert app.value("SELECT count(latency) FROM t") == 1
    assert closed.value("SELECT ext.sc_avg(latency) FROM t") == 4
