"""Counters on a Citus coordinator with two workers, set up as docs/scaling.md says."""

import pytest

from doc_examples import example
from support import meanwhile, pgbench, raises_sqlstate

SETTINGS = {
    "shared_preload_libraries": "citus",
    "citus.local_hostname": "127.0.0.1",
    "citus.node_conninfo": "sslmode=disable",
    "citus.shard_count": 4,
    "citus.enable_statistics_collection": False,
}
HOUR = "2030-01-01 00:00Z"


@pytest.fixture
def start(new_server, need_extension):
    need_extension("citus")

    def node(**settings):
        db = new_server(SETTINGS | settings, extension=False, tcp=True)
        db.execute("CREATE EXTENSION citus")
        return db

    return node


def add_worker(coordinator, worker):
    coordinator.execute("SELECT citus_add_node('127.0.0.1', %s)", [worker.cluster.port])


def set_up(coordinator, workers):
    port = coordinator.cluster.port
    coordinator.execute("SELECT citus_set_coordinator_host('127.0.0.1', %s)", [port])
    if not workers:
        coordinator.execute("UPDATE pg_dist_node SET shouldhaveshards = true")
    for worker in workers:
        add_worker(coordinator, worker)
    coordinator.execute("CREATE ROLE app LOGIN")
    coordinator.cluster.psql(example("docs/scaling.md", "create_distributed_table"))
    coordinator.execute("SET citus.enable_unsafe_triggers = on")
    coordinator.workers = workers
    return coordinator


@pytest.fixture
def citus(start):
    return set_up(start(), [start(), start()])


@pytest.mark.parametrize("workers", [2, 0], ids=["two_workers", "one_server"])
def test_transactions_read_their_own_increments(start, workers):
    citus = set_up(start(), [start() for _ in range(workers)])
    citus.execute("""
        CREATE TABLE log (total bigint); GRANT ALL ON log TO app;
        CREATE FUNCTION by_view() RETURNS bigint STABLE LANGUAGE plpgsql
        AS $$BEGIN RETURN (SELECT total FROM sc_counters WHERE key = 'a'); END$$
    """)
    app = citus.connect(user="app")

    def assert_total(expected):
        assert app.value("SELECT sc_total('a')") == expected
        assert app.rows("SELECT total, sc_total('a') FROM (TABLE sc_counters OFFSET 0) c") == [
            (expected, expected)
        ]
        assert app.value("SELECT by_view()") == expected

    app.execute("BEGIN; SELECT sc_increment('a', 1)")
    assert app.value("INSERT INTO log VALUES (by_view()) RETURNING total") == 1
    app.execute("COMMIT; BEGIN; SELECT sc_increment('a', 10); SAVEPOINT s")
    app.execute("SELECT sc_increment('a', 100)")
    assert_total(111)
    app.execute("ROLLBACK TO s")
    assert_total(11)
    app.execute("SELECT sc_increment('a', 1000)")
    assert app.value("SELECT by_view()") == 1011
    assert citus.value("SELECT sc_total('a')") == 1
    app.execute("COMMIT; BEGIN; SELECT sc_increment('a', 5)")
    assert_total(1016)
    app.execute("ROLLBACK")
    assert_total(1011)


def test_an_ordinary_distributed_table_is_left_alone(start):
    citus = set_up(start(), [])
    citus.execute("CREATE TABLE events (id int); SELECT create_distributed_table('events', 'id')")
    citus.execute("SELECT sc_total('a')")
    citus.execute("INSERT INTO events VALUES (1)")
    assert citus.rows("TABLE events") == [(1,)]


def test_indexes_on_totals_are_refused(citus):
    with raises_sqlstate("0A000", "not supported for distributed counter"):
        citus.execute("CALL sc_create_index('usage', 'requests')")


def test_one_key_goes_to_one_worker(citus):
    connection, issued = citus.connect(), []
    connection.add_notice_handler(lambda notice: issued.append(notice.message_primary))
    connection.execute("SET citus.log_remote_commands = on")
    for statement in (
        "SELECT sc_increment('a')",
        "SELECT sc_total('a')",
        "SELECT total FROM sc_counters WHERE key = 'a'",
        "SELECT sc_reset('a')",
        f"INSERT INTO usage VALUES (7, '{HOUR}', 1)",
        "SELECT sum(requests) FROM usage WHERE tenant = 7",
    ):
        issued.clear()
        connection.execute(statement)
        assert len([command for command in issued if "_buckets_" in command]) == 1, statement


def test_writers_neither_wait_nor_fail_and_drains_are_exact(citus, level):
    held = citus.connect()
    held.execute("BEGIN; SELECT sc_increment('x', 1000); TABLE sc_counters")
    script = r"""
        \set first random(0, 1)
        BEGIN;
        SELECT sc_increment(chr(120 + :first));
        SELECT sc_increment(chr(121 - :first));
        COMMIT;
    """
    settings = {"sharded_counter.buckets": 1, "lock_timeout": "10s"}
    done = pgbench(citus, script, clients=6, transactions=20, level=level, settings=settings)
    held.execute("COMMIT")

    drainer, compactor = citus.connect(), citus.connect()
    more, drained, _ = meanwhile(
        lambda: pgbench(citus, script, clients=6, transactions=40),
        lambda: drainer.value("SELECT sc_reset('x')"),
        lambda: compactor.execute("CALL sc_compact()"),
    )
    assert sum(drained) + citus.value("SELECT sc_total('x')") == 1000 + done + more
    citus.execute("CALL sc_compact()")
    assert citus.rows("SELECT total FROM sc_buckets WHERE key = 'y'") == [(done + more,)]


def test_the_role_that_was_checked_writes(citus):
    citus.execute("CREATE ROLE visitor LOGIN")
    citus.execute("""CREATE FUNCTION hit() RETURNS void SECURITY DEFINER LANGUAGE plpgsql
                     AS $$BEGIN PERFORM sc_increment('a'); END$$""")
    visitor = citus.connect(user="visitor")
    visitor.execute("BEGIN; SELECT hit()")
    citus.execute("CREATE ROLE another")  # which invalidates every description
    visitor.execute("SELECT FROM pg_am; COMMIT")
    assert citus.value("SELECT sc_total('a')") == 1


def test_many_keys_take_few_locks_and_rows(citus):
    load = "INSERT INTO sc_counters SELECT i FROM generate_series(1, 2000) i"
    citus.execute(f"BEGIN; {load}")
    assert citus.value("SELECT sum(total) FROM sc_counters") == 2000
    assert citus.value("SELECT count(*) FROM pg_locks WHERE objsubid = x'5343'::int") == 33
    citus.execute("COMMIT")
    citus.execute(load)
    assert citus.rows("SELECT count(*), sum(total) FROM sc_buckets") == [(2000, 4000)]
    assert citus.value("SELECT bucket_rows FROM sc_status WHERE kind = 'named'") == 2000


def test_partitions_and_every_way_of_merging(citus):
    for statement in (
        "CREATE FUNCTION either(a int, b int) RETURNS int STRICT IMMUTABLE RETURN a | b",
        "CREATE AGGREGATE sc_merge(int) (sfunc = either, stype = int)",
    ):
        citus.execute(statement)
    for name, extra, values in (("built_in", "", ""), ("own_type", "bits int,", ", {bits}")):
        citus.cluster.psql(f"""
            CREATE TABLE {name} (k text, day int, total sc_sum, low sc_min, stats sc_stats, {extra}
                                 PRIMARY KEY (k, day)) PARTITION BY RANGE (day);
            CREATE TABLE {name}_0 PARTITION OF {name} FOR VALUES FROM (0) TO (10);
            SELECT sc_shard('{name}');
            SET citus.enable_unsafe_triggers = on;
            SELECT create_distributed_table('{name}_buckets', 'k');
            CREATE TABLE {name}_1 PARTITION OF {name}_buckets FOR VALUES FROM (10) TO (20);
        """)
        for x, bits in (("1.5", 1), ("NULL", 2), ("0.5", 4)):
            row = f"{x}, {x}, {x}{values.format(bits=bits)}"
            citus.execute(f"INSERT INTO {name} VALUES ('a', 1, {row}), ('a', 11, {row})")
        citus.execute(f"INSERT INTO {name}_buckets (k, day, total, bucket) VALUES ('a', 11, 8, 99)")
        query = f"SELECT day, total, low, sc_avg(stats) FROM {name} ORDER BY day"
        assert citus.rows(query) == [(1, 2, 0.5, 1), (11, 10, 0.5, 1)]
        citus.execute(f"CALL sc_compact('{name}')")
        citus.execute(f"DROP TABLE {name}_0")
        assert citus.rows(query) == [(11, 10, 0.5, 1)]
    assert citus.rows("SELECT bits FROM own_type_buckets") == [(7,)]


def test_adding_a_worker_moving_a_shard_and_dropping(citus, start):
    citus.execute(f"INSERT INTO usage VALUES (7, '{HOUR}', 1); SELECT sc_increment('a')")
    citus.execute(f"INSERT INTO usage_buckets VALUES (7, '{HOUR}', 2, 99)")
    added = start()
    add_worker(citus, added)
    for table, key in (("usage_buckets", "7"), ("sc_buckets", "a")):
        citus.execute(f"""
            SELECT citus_move_shard_placement(shardid, nodename, nodeport,
                                              '127.0.0.1', {added.cluster.port}, 'block_writes')
            FROM citus_shards
            WHERE shardid = get_shard_id_for_distribution_column('{table}', '{key}')
        """)
    citus.execute(f"INSERT INTO usage VALUES (7, '{HOUR}', 4)")
    citus.workers[0].execute("SELECT sc_increment('a')")
    assert citus.value("SELECT requests FROM usage") == 7
    assert added.value("SELECT total FROM sc_counters") == 2

    citus.execute("BEGIN; TABLE usage; TRUNCATE usage_buckets; COMMIT")
    citus.execute("DROP TABLE usage_buckets CASCADE")
    assert citus.rows("SELECT logicalrelid::text FROM pg_dist_partition") == [("sc_buckets",)]
    added.execute("SET citus.show_shards_for_app_name_prefixes = '*'")
    assert added.rows("SELECT relname FROM pg_class WHERE relname ~ '^usage(_b|$)'") == []


def test_what_does_not_work_is_refused(citus):
    citus.cluster.psql("""
        SET citus.enable_unsafe_triggers = on;
        SELECT sc_stock_add('a', 5);
        SELECT create_distributed_table('sc_stock_buckets', 'key');
        SELECT create_distributed_table('sc_quota_buckets', 'key');
        CREATE TABLE askew (k int PRIMARY KEY, n sc_count);
        SELECT sc_shard('askew');
        SELECT create_distributed_table('askew_buckets', 'bucket');
        CREATE TABLE plain (k int PRIMARY KEY, n sc_count);
        SELECT create_distributed_table('plain', 'k');
        CREATE ROLE viewer LOGIN;
        GRANT INSERT ON sc_counters TO viewer;
    """)
    for statement, message in (
        ("DELETE FROM usage WHERE tenant = 7", "cannot delete from distributed counter"),
        ("SELECT sc_stock_take('a')", "stock counting is not supported"),
        ("SELECT sc_stock_add('a', 1)", "stock counting is not supported"),
        ("SELECT sc_quota_take('a', 1, '1 s')", "quota counting is not supported"),
        ("TABLE askew", "distributed by its bucket number"),
        ("INSERT INTO askew VALUES (1, 1)", "distributed by its bucket number"),
        ("SELECT sc_shard('plain')", "cannot shard distributed table"),
        ("CALL sc_track('v', 'SELECT count(*) FROM plain')", "Citus keeps its rows"),
        ("SELECT sc_unshard('usage')", "not supported for distributed"),
        ("SELECT sc_add_column('usage', 'm', 'sc_max')", "not supported for distributed"),
        ("BEGIN; CALL sc_compact('usage')", "inside a transaction block"),
        ("BEGIN; SELECT sc_increment('a'); PREPARE TRANSACTION 'p'", "cannot use 2PC"),
    ):
        with raises_sqlstate("0A000", message):
            citus.connect().execute(statement)
    with raises_sqlstate("2BP01", "its counts would be lost"):
        citus.execute("DROP VIEW usage")
    viewer = citus.connect(user="viewer")
    with raises_sqlstate("42501", "permission denied for table sc_buckets"):
        viewer.execute("BEGIN; SELECT sc_increment('a')")
    assert citus.value("SELECT sc_total('a')") == 0


def test_rows_survive_a_rebuild_by_citus(citus):
    citus.execute(f"INSERT INTO usage_buckets VALUES (7, '{HOUR}', 1, 0), (7, '{HOUR}', 2, 1)")
    citus.execute("SELECT undistribute_table('usage_buckets')")
    with raises_sqlstate("42809", "is not the bucket table of a counter"):
        citus.execute("TABLE usage")
    assert citus.value("SELECT sum(requests) FROM usage_buckets") == 3


def test_asynchronous_increments_are_ordinary_ones(start):
    citus = set_up(start(shared_preload_libraries="citus, sharded_counter"), [start(), start()])
    for _ in range(3):
        citus.execute("SELECT sc_increment_async('a')")
    assert citus.value("SELECT sum(total) FROM sc_buckets") == 3
