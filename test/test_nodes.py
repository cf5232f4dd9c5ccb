"""Many primaries on logical replication, set up as docs/scaling.md says."""

import itertools
from functools import partial

import pytest

from doc_examples import example
from support import concurrently, meanwhile, pgbench, raises_sqlstate

scaling = partial(example, "docs/scaling.md")

SCHEMA = """
    CREATE TABLE typed (k int PRIMARY KEY, n sc_count, high sc_max, stats sc_stats)
        PARTITION BY RANGE (k);
    CREATE TABLE typed_all PARTITION OF typed DEFAULT;
    SELECT sc_shard('typed');
    CREATE TABLE ledger (k int, amount int)
"""
LOAD = r"""
    \set k random(1, 2)
    \set amount random(1, 9)
    BEGIN;
    SELECT sc_increment('hot', :amount);
    INSERT INTO typed VALUES (:k, 1, :amount, :amount::int);
    INSERT INTO ledger VALUES (:k, :amount);
    COMMIT;
"""
TOTALS = """SELECT sc_total('hot'), k, n, high, (sc_summary(stats)).sum
            FROM typed WHERE k > 0 ORDER BY k"""
tokens = itertools.count()


class Nodes:
    def __init__(self, new_server, version):
        self.new_server = new_server
        self.has_origin = version >= 16
        self.by_id = {}
        self.links = set()

    def __getitem__(self, node):
        return self.by_id[node]

    def start(self, node, *, filtered=True, node_id=None):
        node_id = node if node_id is None else node_id
        db = self.by_id[node] = self.new_server(
            {
                "wal_level": "logical",
                "sharded_counter.node_id": node_id,
                "wal_retrieve_retry_interval": "10ms",
                "max_worker_processes": 16,
                "max_logical_replication_workers": 12,
                "max_replication_slots": 20,
                "max_wal_senders": 20,
                "wal_writer_delay": "10ms",
            },
            tcp=True,
        )
        db.execute(SCHEMA)
        own = f" WHERE (bucket / 65536 = {node_id})" if filtered else ""
        tables = ", ".join(f"{t}_buckets{own}" for t in ("sc", "typed", "sc_stock"))
        db.execute(
            scaling("CREATE PUBLICATION").replace("sc_buckets WHERE (bucket / 65536 = 1)", tables)
        )
        return db

    def subscribe(self, source, target, *, copy=True):
        options = ["origin = none"] * self.has_origin + [f"copy_data = {copy}"]
        self[target].execute(
            scaling("CREATE SUBSCRIPTION")
            .replace("node_2_to_1", f"node_{source}_to_{target}")
            .replace(
                "node2 dbname=app", f"127.0.0.1 port={self[source].cluster.port} user=postgres"
            )
            .replace("origin = none", ", ".join(options))
        )
        self[target].wait_until("SELECT bool_and(srsubstate = 'r') FROM pg_subscription_rel")
        self.links.add((source, target))

    def unsubscribe(self, source, target):
        self[target].execute(f"DROP SUBSCRIPTION node_{source}_to_{target}")
        self.links.remove((source, target))

    def mesh(self, *ids, filtered=True):
        for node in ids:
            self.start(node, filtered=filtered)
        for source, target in itertools.permutations(ids, 2):
            self.subscribe(source, target, copy=filtered)

    def settle(self):
        """Changes are applied in order, so all before a fresh key have arrived with it."""
        for source, target in self.links:
            token = -1 - next(tokens)
            self[source].execute("INSERT INTO typed VALUES (%s, 1)", [token])
            self[target].wait_until("SELECT count(*) FROM typed WHERE k = %s", [token])

    def load(self, *ids):
        """Write one key on all these nodes at once, while each compacts."""
        compactors = [partial(self[n].connect().execute, "CALL sc_compact()") for n in ids]
        loads = [partial(pgbench, self[n], LOAD, clients=4, transactions=60) for n in ids]
        meanwhile(lambda: concurrently(*loads), *compactors)

    def assert_converged(self, *readers):
        self.settle()
        ledger = [row for db in self.by_id.values() for row in db.rows("TABLE ledger")]
        by_key = {k: [amount for key, amount in ledger if key == k] for k in (1, 2)}
        total = sum(amount for _, amount in ledger)
        expected = [(total, k, len(a), max(a), sum(a)) for k, a in by_key.items()]
        for node in readers:
            assert self[node].rows(TOTALS) == expected
            assert "ERROR:  duplicate key" not in self[node].cluster.log()


@pytest.fixture
def nodes(new_server, installation):
    return Nodes(new_server, installation.version)


@pytest.mark.parametrize("filtered", [True, False], ids=["row_filters", "origin_alone"])
def test_three_primaries_converge_through_a_crash_and_a_cut(nodes, filtered):
    if not (filtered or nodes.has_origin):
        pytest.skip("origin = none needs PostgreSQL 16")
    nodes.mesh(2, 1, 32767, filtered=filtered)
    nodes.load(2, 1, 32767)

    nodes[1].disconnect()
    nodes[1].cluster.crash()
    nodes.load(2, 32767)
    nodes[1].cluster.start()

    cut = [(source, target) for source, target in nodes.links if 2 in (source, target)]
    for source, target in cut:
        nodes[target].execute(f"ALTER SUBSCRIPTION node_{source}_to_{target} DISABLE")
    nodes.load(2, 1, 32767)
    for source, target in cut:
        nodes[target].execute(f"ALTER SUBSCRIPTION node_{source}_to_{target} ENABLE")
    nodes.assert_converged(2, 1, 32767)

    for db in nodes.by_id.values():
        db.execute("CALL sc_compact()")
    nodes.assert_converged(2, 1, 32767)
    for db in nodes.by_id.values():
        assert db.rows("SELECT bucket FROM sc_buckets ORDER BY 1") == [
            (65536,),
            (131072,),
            (2147418112,),
        ]


def test_two_nodes_feed_a_hub(nodes):
    for node in (1, 2, 9):
        nodes.start(node)
    nodes.load(1, 2)
    nodes.subscribe(1, 9)
    nodes.subscribe(2, 9)
    nodes.load(1, 2, 9)
    nodes.assert_converged(9)


def test_adding_and_retiring_a_node(nodes):
    nodes.mesh(1, 2)
    nodes.load(1, 2)
    nodes.start(3)
    nodes.load(1, 2, 3)
    for old in (1, 2):
        nodes.subscribe(old, 3)
        nodes.subscribe(3, old)
    nodes.assert_converged(1, 2, 3)
    total = nodes[1].value("SELECT sc_total('hot')")

    for old in (1, 2):
        nodes.unsubscribe(old, 3)
        nodes.unsubscribe(3, old)
    nodes[1].execute(scaling("WITH retired"))
    nodes[2].execute(scaling("DELETE FROM sc_buckets WHERE bucket / 65536 = 3;"))
    nodes.assert_converged(1, 2)

    drain = scaling("'api:7'").replace("api:7", "hot")
    shares = [nodes[n].rows(drain.replace("= 1", f"= {n}")) for n in (1, 2)]
    assert sum(amount for share in shares for (amount,) in share) == total
    nodes.settle()
    assert [nodes[n].value("SELECT count(*) FROM sc_buckets") for n in (1, 2)] == [0, 0]


def test_roll_call_finds_a_shared_id(nodes):
    for node, node_id in ((1, 1), (2, 2), (3, 2)):
        nodes.start(node, node_id=node_id).execute(f"SELECT sc_increment('node:{node}')")
    nodes.subscribe(2, 1)
    assert nodes[1].rows(scaling("shared_by")) == []
    nodes.subscribe(3, 1)
    assert nodes[1].rows(scaling("shared_by")) == [(2, ["node:2", "node:3"])]


def test_subscribed_tables_are_not_counted_twice(nodes):
    source, copy = nodes.start(1), nodes.start(2)
    for db in (source, copy):
        db.execute("CREATE TABLE plain (k int PRIMARY KEY, n sc_count)")
        db.execute("CALL sc_track('entries', 'SELECT count(*) FROM ledger')")
    source.execute("""ALTER PUBLICATION counters ADD TABLE plain, ledger, entries_buckets;
                      INSERT INTO plain VALUES (1, 1); INSERT INTO ledger VALUES (1, 1)""")
    nodes.subscribe(1, 2)

    assert copy.value("TABLE entries") == 1
    for statement in ("INSERT INTO ledger VALUES (1, 1)", "TRUNCATE ledger"):
        with raises_sqlstate("55000", "kept by another node"):
            copy.execute(statement)
    with raises_sqlstate("55000", "its rows may be another node's"):
        copy.execute("SELECT sc_shard('plain')")


def test_a_client_cannot_choose_its_node(new_server):
    db = new_server({"sharded_counter.node_id": 7})
    db.execute("CREATE ROLE app LOGIN; GRANT ALL ON sc_counters TO app")

    early = db.connect(user="app")
    early.execute("SET sharded_counter.node_id = 0")  # only a placeholder as yet
    early.execute("SELECT sc_increment('a')")
    with raises_sqlstate("42501"):
        early.execute("SET sharded_counter.node_id = 0")

    for value in ("0", "3", "nonsense", ""):
        client = db.connect(user="app", settings={"sharded_counter.node_id": value})
        with raises_sqlstate("55000", "without a valid"):
            client.execute("SELECT sc_increment('a')")
    assert db.rows("SELECT bucket / 65536, total FROM sc_buckets") == [(7, 1)]


def test_asynchronous_increments_stay_in_the_range(new_server):
    db = new_server({"shared_preload_libraries": "sharded_counter", "sharded_counter.node_id": 7})
    db.wait_until("SELECT pending_keys > 0 FROM sc_increment_async('a'), sc_async_status")
    db.wait_until("SELECT pending_keys = 0 FROM sc_async_status")
    assert db.rows("SELECT DISTINCT bucket / 65536 FROM sc_buckets") == [(7,)]
