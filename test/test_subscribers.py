"""A subscriber loses neither its publisher's counts nor its own."""

import pytest

from support import raises_sqlstate
from totals import spread

SCHEMA = """
    CREATE TABLE t (k int PRIMARY KEY, n sc_count) PARTITION BY LIST (k);
    CREATE TABLE rest PARTITION OF t DEFAULT; SELECT sc_shard('t');
    CREATE TABLE own (k int PRIMARY KEY, n sc_count); SELECT sc_shard('own')"""
ADD = "SELECT sc_increment('a', 10); INSERT INTO t VALUES (1, 10)"
WRITES = [
    "SELECT sc_increment('a')",
    "SELECT sc_increment_async('a')",
    "SELECT sc_reset('a')",
    "SELECT sc_set('a', 1)",
    "INSERT INTO t VALUES (2, 1)",
    "DELETE FROM t",
    "SELECT sc_unshard('t')",
    "SELECT sc_stock_add('seat', 1)",
    "SELECT sc_stock_take('seat')",
    "SELECT sc_quota_take('q', 5, '1 day')",
]


@pytest.fixture
def pair(new_server):
    def start(publishers_id=0, subscribers_id=0):
        publisher = new_server({"wal_level": "logical", "sharded_counter.node_id": publishers_id})
        subscriber = new_server(
            {"wal_retrieve_retry_interval": "10ms", "sharded_counter.node_id": subscribers_id}
        )
        for db in publisher, subscriber:
            db.execute(SCHEMA)
        publisher.execute("""
            CREATE PUBLICATION p FOR TABLE sc_buckets, t_buckets, sc_stock_buckets, sc_quota_buckets
            WITH (publish_via_partition_root); CREATE PUBLICATION nothing""")
        subscribe = f"CREATE SUBSCRIPTION s CONNECTION '{publisher.conninfo()}' PUBLICATION "
        return publisher, subscriber, subscribe

    return start


def wait_for_totals(subscriber, total):
    subscriber.wait_until(f"SELECT sc_total('a') = {total} AND (SELECT n FROM t) = {total}")


def test_a_copy_is_not_changed(pair):
    publisher, subscriber, subscribe = pair()
    spread(publisher, ADD, times=3)
    publisher.execute("SELECT sc_stock_add('seat', 5)")
    # This session has found before that the tables were its own.
    subscriber.execute(f"BEGIN; {ADD}; ROLLBACK")
    subscriber.connect().execute(subscribe + "p")
    subscriber.wait_until("SELECT bool_and(srsubstate = 'r') FROM pg_subscription_rel")

    for write in WRITES:
        with raises_sqlstate("55000", "a copy of its publisher's"):
            subscriber.execute(write)
    spread(subscriber, "INSERT INTO own VALUES (1, 1)")
    subscriber.execute("CALL sc_compact()")
    assert subscriber.rows("SELECT n FROM own_buckets") == [(2,)]
    assert subscriber.rows("SELECT problem FROM sc_health WHERE problem IS NOT NULL") == []
    spread(publisher, ADD, times=10)
    wait_for_totals(subscriber, 130)

    # The hint
    subscriber.execute("SET sharded_counter.node_id = 2")
    subscriber.execute(ADD)
    publisher.execute(ADD)
    wait_for_totals(subscriber, 150)

    subscriber.execute("RESET sharded_counter.node_id")
    subscriber.connect().execute("DROP SUBSCRIPTION s")
    subscriber.execute(ADD)
    wait_for_totals(subscriber, 160)


def test_two_servers_with_one_id_cannot_subscribe(pair):
    publisher, subscriber, subscribe = pair(7, 7)
    publisher.execute(ADD)
    with raises_sqlstate("55000", "node 7 too"):
        subscriber.execute(subscribe + "p")
    assert publisher.rows("TABLE pg_replication_slots") == []

    subscriber.execute(subscribe + "nothing")
    with raises_sqlstate("55000", "node 7 too"):
        subscriber.execute("ALTER SUBSCRIPTION s ADD PUBLICATION p")
    subscriber.execute("ALTER DATABASE postgres SET sharded_counter.node_id = 8")
    subscriber.disconnect()
    subscriber.execute("ALTER SUBSCRIPTION s ADD PUBLICATION p")
    subscriber.execute(ADD)
    wait_for_totals(subscriber, 20)
