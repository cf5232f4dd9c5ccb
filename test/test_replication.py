"""Streaming and logical replication."""

import pytest

import estate
from doc_examples import example
from support import raises_sqlstate

PROBLEMS = "SELECT problem, remedy FROM sc_health WHERE problem IS NOT NULL"


@pytest.fixture
def keepers_server(new_server):
    def start(settings=None):
        db = new_server(settings, extension=False)
        db.execute(f"{estate.ROLES}; ALTER DATABASE postgres OWNER TO keeper")
        return db

    return start


def test_standby_is_read_and_then_promoted(keepers_server, new_server):
    primary = keepers_server()
    estate.create(primary)
    standby = new_server(standby_of=primary.cluster)
    estate.write(primary)
    primary.execute("CALL sc_compact()")
    primary.execute("BEGIN; SELECT sc_increment('hot', 100); PREPARE TRANSACTION 'in doubt'")
    standby.cluster.wait_for_replay(primary.cluster)

    estate.assert_counts(standby, 3)
    assert standby.value("SELECT sc_total('hot')") == 6
    assert estate.definitions(standby) == estate.definitions(primary)
    for statement in [*estate.WRITES, "CALL sc_compact()"]:
        with raises_sqlstate("25006"):
            standby.execute(statement)

    primary.cluster.crash()
    standby.cluster.promote()
    standby.execute("SELECT sc_increment('hot', -100)")  # beside the prepared transaction's row
    standby.execute("COMMIT PREPARED 'in doubt'")
    estate.assert_carries_on(standby, 3)


def test_unlogged_counter_leaves_sc_status_readable_on_a_standby(new_server):
    primary = new_server()
    primary.execute("""
        CREATE UNLOGGED TABLE t (k integer PRIMARY KEY, n sc_count);
        SELECT sc_shard('t');
        INSERT INTO t VALUES (1, 1)
    """)
    standby = new_server(standby_of=primary.cluster)
    assert standby.rows("SELECT bucket_rows FROM sc_status WHERE counters = 't'::regclass") == [
        (None,)
    ]


@pytest.fixture
def pair(keepers_server):
    """A publisher with counts, and a subscriber-to-be with the same schema and none."""
    publisher = keepers_server({"wal_level": "logical"})
    subscriber = keepers_server({"wal_retrieve_retry_interval": "10ms"})
    estate.create(publisher)
    subscriber.cluster.psql(publisher.run("pg_dump", "--schema-only").stdout)
    return publisher, subscriber


def subscribe(publisher, subscriber, tables):
    publisher.execute(f"CREATE PUBLICATION p FOR {tables}")
    subscriber.execute(f"CREATE SUBSCRIPTION s CONNECTION '{publisher.conninfo()}' PUBLICATION p")
    subscriber.wait_until("SELECT bool_and(srsubstate = 'r') FROM pg_subscription_rel")


def catch_up(publisher, subscriber):
    """Changes are applied in order, so those before a last comment have arrived with it."""
    last = publisher.value(
        "INSERT INTO comments (hidden, post, score) VALUES (true, 1, 0) RETURNING id"
    )
    subscriber.wait_until("SELECT count(*) FROM comments WHERE id = %s", [last])


def test_publishing_all_tables(pair):
    publisher, subscriber = pair
    subscribe(publisher, subscriber, "ALL TABLES")
    estate.assert_carries_on(publisher, 2)
    catch_up(publisher, subscriber)
    estate.assert_counts(subscriber, 3)
    assert subscriber.rows(PROBLEMS) == []


@pytest.mark.parametrize("with_key", [False, True], ids=["as_tracked", "with_primary_key"])
def test_a_tracked_count_of_statistics(new_server, installation, with_key):
    publisher = new_server({"wal_level": "logical"})
    subscriber = new_server({"wal_retrieve_retry_interval": "10ms"})
    for db in (publisher, subscriber):
        db.execute("CREATE TABLE calls (path text, ms numeric)")
        db.execute("""CALL sc_track('latency', 'SELECT path, sc_merge(ms::sc_stats) AS ms
                                                FROM calls GROUP BY path', true)""")
    if with_key:
        subscriber.execute(example("docs/tracked-counts.md", "ADD PRIMARY KEY"))
    subscribe(publisher, subscriber, "ALL TABLES")
    paths = ["/", "/"] if with_key else ["/", "/", None, None]
    for path in paths:
        publisher.execute("INSERT INTO calls VALUES (%s, 1.5)", [path])
    publisher.execute("CALL sc_compact()")
    publisher.execute("INSERT INTO calls VALUES ('/', 3)")
    subscriber.wait_until("SELECT count(*) > %s FROM calls", [len(paths)])
    subscriber.execute("DROP SUBSCRIPTION s")  # its worker reports its statistics as it leaves

    statistics = "FROM pg_stat_user_tables WHERE relname = 'latency_buckets'"
    subscriber.wait_until(f"SELECT n_tup_upd > 0 {statistics}")
    read_without_index = subscriber.value(f"SELECT seq_tup_read {statistics}")
    assert (read_without_index == 0) == (with_key or installation.version >= 16)
    assert subscriber.value("SELECT ms FROM latency WHERE path = '/'") == "(3,6.0,13.50,1.5,3)"
    assert subscriber.rows("TABLE latency ORDER BY 1") == publisher.rows("TABLE latency ORDER BY 1")


def test_session_replication_role(db):
    db.execute("SET session_replication_role = replica")
    db.execute("SELECT sc_increment('a')")
    db.execute("INSERT INTO sc_counters (key, total) VALUES ('a', 10)")
    assert db.value("SELECT sc_total('a')") == 11
