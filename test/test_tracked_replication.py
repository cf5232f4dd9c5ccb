"""Tracked counts on a logical publisher and its subscriber."""

import pytest

from support import raises_sqlstate
from tracked import QUERY, TABLES, assert_exact, cure_by_hint

WIDER = QUERY.replace("AS total", "AS total, count(*) FILTER (WHERE x > 9) AS large")
AUTO_REPAIR = {"sharded_counter.auto_repair": True}
SYNCED = "SELECT bool_and(srsubstate = 'r') FROM pg_subscription_rel"


class Pair:
    """Both have table t, with counts "v", and "ever" with inserts_only."""

    def __init__(self, new_server):
        self.publisher = new_server({"wal_level": "logical", **AUTO_REPAIR})
        self.subscriber = new_server({"wal_retrieve_retry_interval": "50ms", **AUTO_REPAIR})
        self.both = (self.publisher, self.subscriber)
        for db in self.both:
            db.execute(TABLES["partitioned"].replace("x int", "x int, PRIMARY KEY (k, x)"))
            db.execute("CREATE TABLE beats (n serial)")
            db.execute("CALL sc_track('v', %s)", [QUERY])
            db.execute("CALL sc_track('ever', %s, true)", [QUERY])
        self.publisher.execute("INSERT INTO t VALUES (1, 10), (1, 20), (2, 5)")
        self.written = 100

    def subscribe(self, tables):
        self.publisher.execute(f"CREATE PUBLICATION p FOR {tables}")
        self.subscriber.execute(
            f"CREATE SUBSCRIPTION s CONNECTION '{self.publisher.conninfo()}' PUBLICATION p"
        )
        self.subscriber.wait_until(SYNCED)

    def refresh(self):
        self.subscriber.execute("ALTER SUBSCRIPTION s REFRESH PUBLICATION")
        self.subscriber.wait_until(SYNCED)

    def write(self):
        self.written += 1
        self.publisher.execute(f"""
            INSERT INTO t SELECT k, {self.written} FROM generate_series(1, 3) k;
            DELETE FROM t WHERE (k, x) = (1, {self.written - 1})""")

    def catch_up(self):
        beat = self.publisher.value("INSERT INTO beats DEFAULT VALUES RETURNING n")
        self.subscriber.wait_until("SELECT count(*) FROM beats WHERE n = %s", [beat])

    def assert_agree(self):
        self.write()
        self.catch_up()
        assert_exact(self.subscriber)
        for query in "TABLE v ORDER BY 1", "SELECT k, n, total FROM ever ORDER BY 1":
            assert self.subscriber.rows(query) == self.publisher.rows(query)
        assert self.subscriber.rows("SELECT * FROM sc_health WHERE problem IS NOT NULL") == []


@pytest.fixture
def pair(new_server):
    return Pair(new_server)


def test_a_subscriber_counts_a_source_that_it_receives(pair):
    pair.subscribe("TABLE t, beats")
    pair.assert_agree()
    for db in pair.both:
        db.execute("CREATE TABLE t9 PARTITION OF t FOR VALUES IN (9)")
    pair.refresh()
    pair.publisher.execute("INSERT INTO t VALUES (9, 9)")
    pair.assert_agree()
    pair.publisher.execute("TRUNCATE t")
    pair.catch_up()
    pair.subscriber.wait_until("SELECT NOT EXISTS (TABLE v_state)")
    pair.assert_agree()


def test_a_subscriber_that_receives_the_counts_too(pair):
    pair.subscribe("ALL TABLES")
    pair.assert_agree()
    pair.publisher.execute("TRUNCATE t")
    pair.assert_agree()

    for db in pair.both:
        db.execute("DROP TABLE t1")
    for db in pair.both:
        db.wait_until("SELECT NOT EXISTS (TABLE v_state)")
    pair.assert_agree()


def test_a_count_is_not_read_while_it_is_copied(pair):
    pair.publisher.execute("CREATE PUBLICATION p FOR ALL TABLES")
    pair.subscriber.execute(f"""CREATE SUBSCRIPTION s CONNECTION '{pair.publisher.conninfo()}'
                                PUBLICATION p WITH (enabled = false)""")
    with raises_sqlstate("55000", "is being copied"):
        pair.subscriber.execute("TABLE v")


@pytest.mark.parametrize("tables", ["ALL TABLES", "TABLES IN SCHEMA public"])
def test_retracking_the_same_query_on_the_publisher_alone(pair, tables):
    pair.subscribe(tables)
    holder = pair.publisher.connect()  # gives each group a second row
    holder.execute("BEGIN; SELECT FROM v_buckets, ever_buckets FOR SHARE")
    pair.write()
    holder.execute("COMMIT")
    pair.publisher.execute("CALL sc_retrack('v')")
    pair.publisher.execute("BEGIN; CALL sc_retrack('ever'); COMMIT")
    pair.assert_agree()
    assert "ERROR" not in pair.subscriber.cluster.log()
    assert pair.publisher.rows("SELECT FROM pg_class WHERE relpersistence = 'u'") == []


@pytest.mark.parametrize("first", ["publisher", "subscriber"])
def test_retracking_with_a_new_column_on_both(pair, first):
    pair.subscribe("ALL TABLES")
    pair.assert_agree()
    for db in pair.both if first == "publisher" else reversed(pair.both):
        for view in "v", "ever":
            db.execute("CALL sc_retrack(%s, %s)", [view, WIDER])
        pair.write()
    pair.assert_agree()
    pair.refresh()
    pair.assert_agree()
    assert pair.subscriber.rows("TABLE ever ORDER BY 1") == pair.publisher.rows(
        "TABLE ever ORDER BY 1"
    )


def test_a_copy_of_another_query_is_not_read(pair):
    pair.subscribe("ALL TABLES")
    pair.publisher.execute(
        "CALL sc_retrack('v', %s)", [QUERY.replace("GROUP", "WHERE k > 1 GROUP")]
    )
    pair.write()
    pair.catch_up()
    with raises_sqlstate("55000", "copy"):
        pair.subscriber.execute("SELECT sc_repair('v')")
    cure_by_hint(pair.subscriber)
    pair.write()
    pair.catch_up()
    assert_exact(pair.subscriber)


@pytest.mark.parametrize(
    "again",
    [
        "CALL sc_retrack('v')",
        f"SELECT sc_untrack('v'); CALL sc_track('v', '{QUERY}')",
        f"DROP VIEW v, v_query CASCADE; CALL sc_track('v', '{QUERY}')",
    ],
)
def test_a_subscriber_that_takes_a_count_over_counts_once(pair, again):
    pair.subscribe("ALL TABLES")
    pair.assert_agree()
    pair.subscriber.execute(again)
    pair.assert_agree()
    pair.refresh()
    pair.assert_agree()


def test_a_row_that_changes_partition_on_the_subscriber_alone(pair):
    pair.publisher.execute("CREATE TABLE u (k int PRIMARY KEY)")
    pair.subscriber.execute("""CREATE TABLE u (k int PRIMARY KEY) PARTITION BY LIST (k);
                               CREATE TABLE u1 PARTITION OF u FOR VALUES IN (1);
                               CREATE TABLE u2 PARTITION OF u DEFAULT""")
    pair.subscriber.execute("CALL sc_track('n', 'SELECT k, count(*) FROM u GROUP BY k', true)")
    pair.subscribe("TABLE u, beats")
    pair.publisher.execute("""INSERT INTO u VALUES (1); UPDATE u SET k = 2; UPDATE u SET k = 1;
                              DELETE FROM u; INSERT INTO u VALUES (3)""")
    pair.catch_up()
    assert pair.subscriber.rows("TABLE n ORDER BY 1") == [(1, 1), (3, 1)]


def test_a_subscription_is_no_restore(pair):
    pair.subscriber.execute("ALTER ROLE postgres SET check_function_bodies = off")
    pair.subscriber.execute("INSERT INTO t VALUES (1, 1)")
    pair.subscribe("TABLE t, beats")
    assert pair.subscriber.rows("TABLE ever ORDER BY 1") == [(1, 3, 31), (2, 1, 5)]


def test_an_indexed_max_on_a_subscriber_alone_is_never_null(pair):
    index, top = "CALL sc_create_index('top', 'max')", "TABLE top ORDER BY max"
    for db in pair.both:
        db.execute("CALL sc_track('top', 'SELECT k, max(x) FROM t GROUP BY k')")
    pair.subscribe("ALL TABLES")
    pair.subscriber.execute(index)
    assert pair.subscriber.rows(top) == [(2, 5), (1, 20)]
    pair.subscriber.execute("ALTER SUBSCRIPTION s REFRESH PUBLICATION")
    pair.subscriber.wait_until(
        f"SELECT sync_error_count > 0 OR ({SYNCED}) FROM pg_stat_subscription_stats"
    )
    with raises_sqlstate("55000", "being copied"):
        pair.subscriber.execute(top)
    pair.publisher.execute(index)
    pair.refresh()
    pair.publisher.execute("DELETE FROM t WHERE x = 20")
    pair.catch_up()
    assert pair.subscriber.rows(top) == [(2, 5), (1, 10)]
