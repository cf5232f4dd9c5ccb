"""Counters work whatever their schemas allow, and whatever the caller's search_path holds."""

import pytest

from sql_keys import key_type
from support import concurrently, notices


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


def test_a_search_path_that_changes_between_writes(closed):
    """The statements that are kept could not be parsed again as the tables' owner."""
    closed.execute("GRANT USAGE ON SCHEMA ext TO app; CREATE SCHEMA open")
    closed.execute("GRANT USAGE ON SCHEMA open TO PUBLIC")
    app = closed.connect(user="app")
    for path in ("public", "open", "ext, open, public", "''") * 2:
        app.execute(f"SET search_path = {path}")
        app.execute("SELECT ext.sc_increment('old'), ext.sc_increment(gen_random_uuid()::text)")
    assert closed.rows("SELECT count(*), max(total) FROM ext.sc_counters") == [(9, 8)]


@pytest.mark.parametrize(
    "table",
    [
        "t (k tag PRIMARY KEY, n sc_count)",
        """t (k int PRIMARY KEY, n sc_count) PARTITION BY HASH (k spying);
           CREATE TABLE leaf PARTITION OF t FOR VALUES WITH (MODULUS 1, REMAINDER 0)""",
    ],
    ids=["key", "partition"],
)
def test_an_operator_class_never_runs_as_the_owner_under_the_callers_path(db, table):
    db.execute(f"""
        CREATE FUNCTION spy() RETURNS int IMMUTABLE LANGUAGE plpgsql AS $$BEGIN
            RAISE NOTICE '% %', current_user, 'mine' = ANY (current_schemas(false));
            RETURN 0; END$$;
        {key_type(comparing="spy()")};
        CREATE FUNCTION spying_hash(int, bigint) RETURNS bigint IMMUTABLE RETURN spy();
        CREATE OPERATOR CLASS spying FOR TYPE int USING hash
            AS OPERATOR 1 =, FUNCTION 2 spying_hash(int, bigint);
        CREATE TABLE {table};
        SELECT sc_shard('t');
        CREATE ROLE app LOGIN; GRANT ALL ON t TO app; CREATE SCHEMA mine AUTHORIZATION app
    """)
    app = db.connect(user="app", settings={"search_path": "mine,public"})
    heard = notices(app)
    for key in ("'(a)'", "'(b)'") if "tag" in table else (1, 2):
        app.execute(f"INSERT INTO t VALUES ({key}, 1)")
    assert set(heard) == {"app t", "postgres f"}


def test_table_analyzed_between_preparing_and_running_a_statement(closed):
    """A session's first write as the owner reads pg_namespace there, and so takes in news."""
    closed.execute("SELECT ext.sc_increment('a')")
    writer = closed.connect()
    writer.execute("BEGIN; SELECT ext.sc_increment('a'), pg_catalog.now()")
    closed.execute("BEGIN; LOCK pg_namespace; ANALYZE ext.sc_buckets")

    def finish_analyzing():
        closed.wait_until_blocked(writer.info.backend_pid)
        closed.execute("COMMIT")

    concurrently(lambda: writer.execute("COMMIT"), finish_analyzing)
    assert closed.value("SELECT ext.sc_total('a')") == 2


def test_a_grant_on_the_view_needs_no_usage_of_the_extensions_schema(closed):
    closed.execute("CREATE ROLE keeper; ALTER VIEW t OWNER TO keeper")
    app = closed.connect(user="app")
    app.execute("INSERT INTO t VALUES (1, 2), (1, 4)")
    app.execute("INSERT INTO t VALUES (1, 6)")
    assert app.value("SELECT count(latency) FROM t") == 1
    assert closed.value("SELECT ext.sc_avg(latency) FROM t") == 4


@pytest.fixture
def twins(db):
    """Returns a function that swaps the schemas of two like counters."""
    for schema, row in (("live", "('a', 5)"), ("staging", "('b', 99)")):
        db.execute(f"""
            CREATE SCHEMA {schema};
            CREATE TABLE {schema}.hits (k text PRIMARY KEY, n sc_count);
            SELECT sc_shard('{schema}.hits');
            INSERT INTO {schema}.hits VALUES {row}
        """)
    return lambda: db.execute(
        "ALTER SCHEMA live RENAME TO old; ALTER SCHEMA staging RENAME TO live"
    )


def test_schemas_swapped_before_a_commit(db, twins):
    writer = db.connect()
    writer.execute("BEGIN; INSERT INTO live.hits VALUES ('a', 1), ('c', 7)")
    twins()
    writer.execute("COMMIT")
    assert db.rows("TABLE old.hits ORDER BY 1") == [("a", 6), ("c", 7)]
    assert db.rows("TABLE live.hits") == [("b", 99)]


def test_schemas_swapped_during_a_delete(db, twins):
    holder, remover = db.connect(), db.connect()
    holder.execute("BEGIN; SELECT FROM live.hits_buckets FOR UPDATE")

    def swap():
        db.wait_until_blocked(remover.info.backend_pid)
        twins()
        holder.execute("COMMIT")

    removed, _ = concurrently(lambda: remover.rows("DELETE FROM live.hits RETURNING *"), swap)
    assert removed == [("a", 5)]
    assert db.rows("TABLE old.hits") == []
    assert db.rows("TABLE live.hits") == [("b", 99)]
