"""Which transactions may share a commit: those that nothing can fail afterwards."""

import psycopg
import pytest

from groups import Lane
from sql_keys import key_type
from support import raises_sqlstate

ADD = "SELECT sc_increment('k')"
INSERT = "INSERT INTO t VALUES ('k', 1)"

SETUP = """
    CREATE TABLE plain (k text);
    CREATE TABLE t (key text PRIMARY KEY, total sc_count);
    SELECT sc_shard('t');
    CREATE FUNCTION doom() RETURNS integer LANGUAGE c AS '{hook}', 'fail_at_commit';
    CREATE FUNCTION doom_trigger() RETURNS trigger LANGUAGE c AS '{hook}', 'fail_at_commit';
    CREATE FUNCTION mislabelled() RETURNS integer IMMUTABLE LANGUAGE plpgsql
        AS 'BEGIN RETURN doom(); END';
    CREATE DOMAIN doomed AS text CHECK (doom() = 0);
    CREATE VIEW other AS SELECT 1 AS n;
    CREATE TRIGGER dooms INSTEAD OF INSERT ON other FOR EACH ROW EXECUTE FUNCTION doom_trigger();
"""


@pytest.fixture
def lane(db):
    with Lane(db) as lane:
        db.execute(SETUP.format(hook=lane.hook))
        yield lane


def open_group(lane, statement="SELECT sc_increment('crowd')"):
    lane.fill(statement)
    return lane.join(statement)


def writes_alone(lane, connection, work):
    """While a group is open, a transaction that ends has not joined it."""
    commit = lane.start(connection, work)
    assert commit.future.done(), f"{work} is waiting for {lane.waits_for(commit)}"
    return commit.result()


def test_what_only_adds_joins(db, lane):
    leader = open_group(lane)
    prepared, recovered = lane.connect(), lane.connect()
    prepared.execute(f"PREPARE add AS {ADD}")
    recovered.execute("BEGIN")
    with raises_sqlstate("22012"):
        recovered.execute("SELECT 1 / 0")
    recovered.execute("ROLLBACK")

    members = [
        lane.join("EXECUTE add", prepared),
        lane.join(ADD, recovered),
        lane.join(f"START TRANSACTION; {ADD}; SELECT sc_total('k'), now(); {ADD}; END"),
        lane.join("SELECT sc_increment(lower(k)) FROM unnest('{K,K}'::text[]) k"),
        lane.join("SELECT sc_increment(i::text) FROM generate_series(1, 16) i"),
    ]
    lane.drain()
    for commit in (leader, *members):
        commit.result()
    assert db.value("SELECT sc_total('k')") == 6


def test_what_does_more_writes_alone(db, lane):
    open_group(lane)
    listener = db.connect()
    listener.execute("LISTEN news")
    statements = [
        "NOTIFY news",
        "SELECT pg_notify('news', '')",
        "INSERT INTO plain VALUES ('k')",
        "SELECT FROM plain",
        "SELECT pg_current_xact_id()",  # marked STABLE
        "SAVEPOINT s",
        "SET LOCAL work_mem = '1MB'",
        INSERT,
        "SELECT sc_increment(i::text) FROM generate_series(1, 16) i",
        "SELECT sc_increment(repeat('k', 1000))",
    ]
    connection = lane.connect()
    for statement in statements:
        writes_alone(lane, connection, f"BEGIN; {statement}; {ADD}; COMMIT")
        writes_alone(lane, connection, f"BEGIN; {ADD}; {statement}; COMMIT")
    assert db.value("SELECT sc_total('k')") == 2 * len(statements)
    assert len(list(listener.notifies(timeout=10, stop_after=4))) == 4


def test_work_that_is_left_for_the_commit_fails_it_with_no_count(db, lane):
    db.execute("CREATE TRIGGER dooms BEFORE INSERT ON sc_counters EXECUTE FUNCTION doom_trigger()")
    open_group(lane)
    connection = lane.connect()

    def as_parameter():
        oid = db.value("SELECT 'doomed'::regtype::oid")
        with connection.transaction():
            connection.pgconn.exec_params(b"SELECT $1", [b"x"], [oid])
            connection.execute(ADD)

    for work in (
        f"{ADD}, doom()",
        f"{ADD}, mislabelled()",
        f"INSERT INTO other VALUES (1); {ADD}",
        "INSERT INTO sc_counters VALUES ('k')",
        "DO $$ BEGIN COMMIT; PERFORM doom(), sc_increment('k'); END $$",
        as_parameter,
    ):
        with raises_sqlstate("P0001", "the commit hook failed"):
            writes_alone(lane, connection, work)
    assert db.value("SELECT sc_total('k')") == 0


def test_a_foreign_server_can_fail_the_commit(db, lane, need_extension):
    need_extension("postgres_fdw")
    db.execute(f"""
        CREATE EXTENSION postgres_fdw;
        CREATE SERVER self FOREIGN DATA WRAPPER postgres_fdw OPTIONS (
            host '{db.cluster.directory}', dbname '{db.name}', application_name 'remote');
        CREATE USER MAPPING FOR postgres SERVER self;
        CREATE FOREIGN TABLE remote (k text) SERVER self OPTIONS (table_name 'plain')
    """)
    open_group(lane)
    connection = lane.connect()
    connection.execute(f"BEGIN; TABLE remote; {ADD}")
    db.execute("""SELECT pg_terminate_backend(pid, 60000) FROM pg_stat_activity
                  WHERE application_name = 'remote'""")
    with pytest.raises(psycopg.Error, match="connection"):
        writes_alone(lane, connection, "COMMIT")
    assert db.value("SELECT sc_total('k')") == 0


def test_a_temporary_table_that_is_only_named_counts(db, lane):
    open_group(lane)
    connection = lane.connect()
    connection.execute("CREATE TEMP TABLE scratch (k text) ON COMMIT DELETE ROWS")
    connection.execute(f"BEGIN; {ADD}")
    connection.pgconn.prepare(b"unused", b"TABLE scratch")
    writes_alone(lane, connection, "COMMIT")


def test_a_procedure_writes_alone(db, lane):
    open_group(lane)
    body = "COMMIT; PERFORM sc_increment('k'); COMMIT; PERFORM sc_increment('k');"
    writes_alone(lane, lane.connect(), f"DO $$ BEGIN {body} END $$")
    assert db.value("SELECT sc_total('k')") == 2


def test_sessions_that_write_alone(db, lane):
    open_group(lane)
    db.execute("SELECT pg_replication_origin_create('elsewhere')")
    replaying = lane.connect()
    replaying.execute("SELECT pg_replication_origin_session_setup('elsewhere')")
    connections = [
        replaying,
        lane.connect(settings={"sharded_counter.share_commits": "off"}),
        lane.connect(settings={"synchronous_commit": "off"}),
    ]
    for connection in connections:
        writes_alone(lane, connection, ADD)
    assert db.value("SELECT sc_total('k')") == len(connections)
    replaying.execute("SELECT pg_replication_origin_session_reset()")
    db.execute("SELECT pg_replication_origin_drop('elsewhere')")


def test_a_transaction_that_loads_the_library_writes_alone(db, lane):
    open_group(lane)
    connection = db.connect(settings={"session_preload_libraries": lane.hook})
    with raises_sqlstate("P0001"):
        writes_alone(lane, connection, f"SELECT doom(); {ADD}")
    assert db.value("SELECT sc_total('k')") == 0


def test_a_prepared_transaction_writes_alone(db, lane):
    open_group(lane)
    connection = lane.connect()
    writes_alone(lane, connection, f"BEGIN; {ADD}; PREPARE TRANSACTION 'undone'")
    connection.execute("ROLLBACK PREPARED 'undone'")
    assert db.value("SELECT sc_total('k')") == 0


@pytest.mark.parametrize(
    "change",
    [
        "ALTER TABLE t_buckets ADD CHECK (key <> '')",
        "CREATE INDEX ON t_buckets (lower(key))",
        "CREATE INDEX ON t_buckets (key) WHERE key <> ''",
        "CREATE INDEX ON t_buckets (key, key)",
        "CREATE INDEX ON t_buckets USING spgist (key)",
        "CREATE STATISTICS s ON (lower(key)) FROM t_buckets",
        """CREATE FUNCTION either(a int, b int) RETURNS int STRICT RETURN a | b;
           CREATE AGGREGATE sc_merge(int) (sfunc = either, stype = int);
           SELECT sc_add_column('t', 'flags', 'int')""",
        """CREATE AGGREGATE sc_merge(numeric) (sfunc = numeric_add, stype = numeric);
           SELECT sc_add_column('t', 'price', 'numeric(3)')""",
    ],
)
def test_tables_whose_writes_could_fail_or_run_a_users_code(db, lane, change):
    db.execute(change)
    lane.fill(INSERT)
    writes_alone(lane, lane.connect(), INSERT)


@pytest.mark.parametrize(("type_", "key"), [("tag", "ROW('k')"), ("tag[]", "ARRAY[ROW('k')::tag]")])
def test_keys_that_compare_by_a_users_function_are_written_alone(db, lane, type_, key):
    db.execute(f"{key_type()} CREATE TABLE u (k {type_} PRIMARY KEY, n sc_count)")
    db.execute("SELECT sc_shard('u')")
    add = f"INSERT INTO u VALUES ({key}, 1)"
    lane.fill(add)
    writes_alone(lane, lane.connect(), add)


def test_stock_is_written_alone(db, lane):
    add = "INSERT INTO sc_stock VALUES ('k', 1)"
    lane.fill(add)
    writes_alone(lane, lane.connect(), add)
