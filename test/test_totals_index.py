"""Indexes on totals: building them beside others, and keeping results exact."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from spills import LEAST_MEMORY
from support import meanwhile, raises_sqlstate
from totals import WITH_INDEX, indexed_rows, spread, uses_index

TOP = "SELECT k, n FROM t ORDER BY n DESC LIMIT 3"
ODD_NAME = '"it\'s, ""new"""'
PARTITIONING = """PARTITION BY RANGE (k);
    CREATE TABLE low PARTITION OF t FOR VALUES FROM (MINVALUE) TO (50);
    CREATE TABLE high PARTITION OF t FOR VALUES FROM (50) TO (1000) PARTITION BY HASH (k);
    CREATE TABLE even PARTITION OF high FOR VALUES WITH (MODULUS 2, REMAINDER 0);
    CREATE TABLE odd (n sc_count, k int NOT NULL);
    ALTER TABLE high ATTACH PARTITION odd FOR VALUES WITH (MODULUS 2, REMAINDER 1)"""

either_layout = pytest.mark.parametrize("layout", ["", PARTITIONING], ids=["plain", "partitioned"])


def create(db, layout="", keys=100):
    db.execute(f"""
        CREATE TABLE t (k int PRIMARY KEY, n sc_count) {layout};
        INSERT INTO t SELECT i, i FROM generate_series(1, {keys}) i;
        SELECT sc_shard('t')
    """)


def partial_indexes(db):
    rows = db.rows("""SELECT indexrelid::regclass::text FROM pg_index
                      WHERE indpred IS NOT NULL ORDER BY 1""")
    return [name for (name,) in rows]


@pytest.fixture
def pool():
    with ThreadPoolExecutor(2) as pool:
        yield pool


@either_layout
@pytest.mark.parametrize(
    "call",
    ["{}", "BEGIN; {}; COMMIT", "DO $$ BEGIN {}; COMMIT; END $$"],
    ids=["top", "block", "do"],
)
def test_created_from_anywhere(db, owner, layout, call, level):
    create(owner, layout)
    spread(db, "INSERT INTO t VALUES (7, 100), (51, 30)")
    db.connect(user="owner", level=level).execute(call.format("CALL sc_create_index('t', 'n')"))
    assert indexed_rows(db, TOP) == [(7, 207), (51, 111), (100, 100)]
    assert len(partial_indexes(db)) == (10 if layout else 2)
    assert not [name for name in partial_indexes(db) if "unfinished" in name]
    owner.execute("SELECT sc_drop_index('t_n_idx')")
    assert partial_indexes(db) == []


@either_layout
def test_built_beside_writers(db, layout):
    create(db, layout, keys=900)
    writers = [db.connect() for _ in range(3)]
    chores = [lambda w=w: w.execute("INSERT INTO t VALUES (1, 1000), (60, 1)") for w in writers]
    _, *writes = meanwhile(lambda: db.execute("CALL sc_create_index('t', 'n')"), *chores)
    assert indexed_rows(db, TOP)[0] == (1, 1 + 1000 * sum(map(len, writes)))


def test_a_build_that_waits_holds_no_writer_up_and_cancels_cleanly(db, pool):
    create(db)
    builder, slow = db.connect(), db.connect()
    slow.execute("BEGIN; INSERT INTO t VALUES (1, 1)")
    build = pool.submit(builder.execute, "CALL sc_create_index('t', 'n')")
    db.wait_until_blocked(builder.info.backend_pid)
    db.connect(settings={"lock_timeout": "1s"}).execute("INSERT INTO t VALUES (2, 1000)")
    builder.cancel()
    with raises_sqlstate("57014"):
        build.result()
    assert partial_indexes(db) == []
    slow.execute("COMMIT")
    builder.execute("CALL sc_create_index('t', 'n')")
    assert indexed_rows(db, TOP)[0] == (2, 1002)


def held_in_the_build(db, pool, builder, holder, statement):
    """Lets the build past its first wait, and then has it wait for the holder's statement."""
    first = db.connect()
    first.execute("BEGIN; INSERT INTO t VALUES (1, 0)")
    build = pool.submit(builder.execute, "CALL sc_create_index('t', 'n')")
    db.wait_until_blocked(builder.info.backend_pid)
    holder.execute(statement)
    first.execute("COMMIT")
    db.wait_until("SELECT count(*) > 0 FROM pg_class WHERE relname ~ '^_sc_unfinished'")
    db.wait_until_blocked(builder.info.backend_pid)
    return build


@pytest.mark.parametrize("verb", ["cancel", "terminate"])
def test_what_cannot_be_dropped_at_once_goes_with_the_next_build(db, pool, verb):
    create(db)
    builder, holder = db.connect(), db.connect()
    warnings = []
    builder.add_notice_handler(lambda notice: warnings.append(notice.message_primary))
    build = held_in_the_build(db, pool, builder, holder, "BEGIN; INSERT INTO t VALUES (2, 1000)")
    db.execute(f"SELECT pg_{verb}_backend(%s)", [builder.info.backend_pid])
    with raises_sqlstate("57014" if verb == "cancel" else "57P01"):
        build.result()
    assert len(warnings) == (verb == "cancel")
    holder.execute("COMMIT")
    db.execute("CALL sc_create_index('t', 'n')")
    assert partial_indexes(db) == ["t_buckets_unsettled_idx", "t_n_idx"]
    assert indexed_rows(db, TOP)[0] == (2, 1002)


@either_layout
def test_a_failed_build_leaves_nothing(db, pool, layout):
    create(db, layout)
    builder, holder = db.connect(), db.connect()
    build = held_in_the_build(
        db, pool, builder, holder, "BEGIN; INSERT INTO t VALUES (2, 1), (60, 1), (61, 1), (62, 1)"
    )
    holder.execute("CREATE TABLE t_n_idx (); COMMIT")
    with raises_sqlstate("42P07"):
        build.result()
    assert partial_indexes(db) == []
    assert builder.value("SELECT count(*) FROM pg_locks WHERE relation = 't'::regclass") == 0


def test_two_builds_take_turns(db, pool):
    create(db)
    first, second, holder = db.connect(), db.connect(), db.connect()
    build = held_in_the_build(db, pool, first, holder, "BEGIN; INSERT INTO t VALUES (2, 1)")
    other = pool.submit(second.execute, "CALL sc_create_index('t', 'n')")
    db.wait_until_blocked(second.info.backend_pid)
    holder.execute("COMMIT")
    build.result()
    other.result()
    assert partial_indexes(db) == ["t_buckets_unsettled_idx", "t_n_idx", "t_n_idx1"]


def test_whatever_changes_the_table_the_index_follows(db):
    create(db, PARTITIONING)
    db.execute("CALL sc_create_index('t', 'n')")
    for statement, top in [
        ("DELETE FROM t WHERE n > 99", [(99, 99), (98, 98), (97, 97)]),
        ("DELETE FROM t_buckets WHERE k = 99", [(98, 98), (97, 97), (96, 96)]),
        ("INSERT INTO t_buckets VALUES (98, -98, 3 * 65536)", [(97, 97), (96, 96), (95, 95)]),
        ("ALTER TABLE t_buckets DETACH PARTITION high", [(49, 49), (48, 48), (47, 47)]),
        ("TRUNCATE low", []),
        ("ALTER TABLE t_buckets ATTACH PARTITION high DEFAULT", [(97, 97), (96, 96), (95, 95)]),
        ("DROP TABLE high; INSERT INTO t VALUES (1, 1)", [(1, 1)]),
        (
            """CREATE TABLE late (LIKE t_buckets); INSERT INTO late VALUES (70, 1, 0), (70, 1, 1);
               ALTER TABLE t_buckets ATTACH PARTITION late DEFAULT""",
            [(70, 2), (1, 1)],
        ),
        ("CREATE ROLE heir; ALTER VIEW t OWNER TO heir", [(70, 2), (1, 1)]),
        ("REINDEX TABLE CONCURRENTLY t_buckets", [(70, 2), (1, 1)]),
        ("CALL sc_compact('low')", [(70, 2), (1, 1)]),
    ]:
        db.execute(statement)
        assert indexed_rows(db, TOP) == top, statement


def test_without_the_index_of_unsettled_keys_it_is_not_used(db):
    create(db)
    db.execute("CALL sc_create_index('t', 'n')")
    reader = db.connect()
    reader.execute(f"{WITH_INDEX}; PREPARE top AS {TOP}; EXECUTE top")
    db.execute("DROP INDEX t_buckets_unsettled_idx; INSERT INTO t_buckets VALUES (1, 1000, 1)")
    assert reader.rows("EXECUTE top")[0] == (1, 1001)


@pytest.mark.parametrize("key", ['k COLLATE "POSIX"', "k text_pattern_ops"])
def test_a_key_index_with_an_order_of_its_own(db, key):
    db.execute(f"""
        CREATE TABLE t (k text PRIMARY KEY, n sc_count); SELECT sc_shard('t');
        ALTER TABLE t_buckets DROP CONSTRAINT t_pkey;
        CREATE UNIQUE INDEX ON t_buckets ({key}, bucket);
    """)
    db.execute("CALL sc_create_index('t', 'n')")
    spread(db, "INSERT INTO t VALUES ('a', 1), ('B', 2)")
    assert indexed_rows(db, TOP) == [("B", 4), ("a", 2)]


@pytest.mark.parametrize("keys", [100, 10_000], ids=["all remembered", "too many"])
def test_settled_rows_move_between_one_sessions_queries(new_server, keys):
    """A session remembers where it found the settled row of each unsettled key."""
    db = new_server({"max_worker_processes": 0})
    create(db, keys=keys)
    db.execute("CALL sc_create_index('t', 'n')")
    each = f"FROM generate_series(1, {keys}) i"
    spare = f"INSERT INTO t_buckets SELECT i, 1, 1 {each}"
    reversed_rows = f"INSERT INTO t_buckets SELECT {keys} + 1 - i, 7 * i, 0 {each}"
    reader, old_reader = db.connect(), db.connect(level="repeatable read")
    query = "SELECT k, n FROM t ORDER BY n DESC"
    truth = "SELECT k, sum(n) FROM t_buckets GROUP BY k ORDER BY 2 DESC"
    for connection in reader, old_reader:
        connection.execute(WITH_INDEX)

    for statements in (
        [spare],
        ["INSERT INTO t SELECT k, k FROM t"],
        ["VACUUM FULL t_buckets"],
        ["DELETE FROM t_buckets WHERE bucket = 0", "VACUUM t_buckets"],
        [reversed_rows],
        ["TRUNCATE t_buckets", reversed_rows, spare],
    ):
        for statement in statements:
            db.execute(statement)
        assert uses_index(reader, query)
        expected = sorted(db.rows(truth))
        assert sorted(reader.rows(query)) == sorted(reader.rows(query)) == expected

    old_reader.execute("BEGIN")
    before = old_reader.rows(query)
    db.execute("INSERT INTO t SELECT k, 1000 * k FROM t")
    assert old_reader.rows(query) == before
    old_reader.execute("COMMIT")
    assert old_reader.rows(query) == db.rows(truth) != before


def test_an_old_snapshot_keeps_its_order(db):
    create(db)
    db.execute("CALL sc_create_index('t', 'n')")
    spread(db, "INSERT INTO t VALUES (7, 100)")
    reader = db.connect()
    reader.execute(f"{WITH_INDEX}; BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT")
    spread(db, "INSERT INTO t VALUES (8, 1000), (7, -100)")
    db.execute("CALL sc_compact()")
    db.execute("DELETE FROM t WHERE k = 100")
    assert uses_index(reader, TOP)
    assert reader.rows(TOP) == [(7, 207), (100, 100), (99, 99)]


@pytest.mark.parametrize(
    ("write", "total"),
    [
        ("INSERT INTO t VALUES (100, 1000); ALTER TABLE t_buckets SET (fillfactor = 80)", 1100),
        ("INSERT INTO t_buckets VALUES (100, 1, 1), (100, 1, 2); CALL sc_compact('t')", 102),
    ],
    ids=["early_write", "compaction"],
)
def test_a_write_does_not_reuse_a_bucket_that_its_snapshot_still_sees(db, write, total):
    create(db)
    db.execute("CALL sc_create_index('t', 'n')")
    reader = db.connect()
    reader.execute(f"{WITH_INDEX}; BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT")
    db.execute("DELETE FROM t WHERE k = 100")
    reader.execute(write)
    assert uses_index(reader, TOP)
    assert reader.rows(TOP) == [(100, total), (99, 99), (98, 98)]


def test_many_changed_keys_and_little_memory(db):
    create(db, keys=60_000)
    db.execute("CALL sc_create_index('t', 'n')")
    db.execute("INSERT INTO t_buckets SELECT i, -i, 3 * 65536 FROM generate_series(3, 60000, 3) i")
    reader = db.connect(settings=LEAST_MEMORY)
    reader.execute(f"BEGIN; {WITH_INDEX}")
    reader.execute("INSERT INTO t SELECT i, 7 FROM generate_series(2, 90000, 2) i")
    expected = {
        k: (k if k <= 60_000 and k % 3 else 0) + (0 if k % 2 else 7)
        for k in range(1, 90_001)
        if k <= 60_000 or k % 2 == 0
    }
    in_order = "SELECT k, n FROM t ORDER BY n DESC"
    assert uses_index(reader, in_order)
    rows = reader.rows(in_order)
    assert (len(rows), dict(rows)) == (len(expected), expected)
    assert [n for _, n in rows] == sorted(expected.values(), reverse=True)

    # A lossy bitmap brings rows of other buckets along.
    reader.execute("SET enable_indexscan = off")
    in_range = "SELECT k, n FROM t WHERE n < 59000"
    assert uses_index(reader, in_range)
    assert sorted(reader.rows(in_range)) == [(k, n) for k, n in expected.items() if n < 59000]


def test_a_recheck_sees_the_row_that_was_joined(db, pool):
    create(db)
    db.execute("CALL sc_create_index('t', 'n')")
    db.execute("CREATE TABLE posts AS SELECT 7 AS id, 0::bigint AS seen, 0 AS edits")
    spread(db, "INSERT INTO t VALUES (7, 100)")
    updater, editor = db.connect(), db.connect()
    editor.execute("BEGIN; UPDATE posts SET edits = 1")
    updater.execute(WITH_INDEX)
    update = "UPDATE posts SET seen = n + (SELECT max(n) FROM t) FROM t WHERE n = id + 200"
    assert uses_index(updater, update)
    waiting = pool.submit(updater.execute, update)
    db.wait_until_blocked(updater.info.backend_pid)
    editor.execute("INSERT INTO t VALUES (7, 1); COMMIT")
    waiting.result()
    assert db.rows("TABLE posts") == [(7, 414, 1)]


def test_a_recheck_outlives_the_savepoint_that_it_began_in(db):
    create(db)
    db.execute("CALL sc_create_index('t', 'n')")
    db.execute("CREATE TABLE posts AS SELECT generate_series(1, 2) AS id")
    query = "SELECT id, (SELECT min(n) FROM t WHERE n > id) FROM posts FOR UPDATE"
    reader = db.connect()
    reader.execute(f"{WITH_INDEX}; BEGIN; INSERT INTO t VALUES (13, 1)")
    assert uses_index(reader, query)
    reader.execute(f"DECLARE c CURSOR FOR {query}")
    db.execute("UPDATE posts SET id = id + 10")
    reader.execute("SAVEPOINT s; INSERT INTO t VALUES (14, -1); FETCH c; ROLLBACK TO s")
    assert reader.rows("FETCH c") == [(12, 14)]


def test_a_cursor_outlives_savepoints_that_it_does_not_depend_on(db):
    create(db)
    db.execute("CALL sc_create_index('t', 'n')")
    reader = db.connect()
    reader.execute(f"{WITH_INDEX}; BEGIN; SAVEPOINT s; DELETE FROM t WHERE k = 99")
    reader.execute("DECLARE c NO SCROLL CURSOR FOR SELECT k FROM t ORDER BY n DESC; FETCH c")
    reader.execute("RELEASE s; SAVEPOINT later; DELETE FROM t; ROLLBACK TO later")
    assert reader.value("FETCH c") == 98


@pytest.mark.parametrize("order", ["ORDER BY n DESC", "WHERE n > 0"])
@pytest.mark.parametrize(
    "change",
    [
        "DELETE FROM t WHERE k = 1",
        "INSERT INTO t VALUES (99, 5)",
        "INSERT INTO t VALUES (1, 1000), (2, 1000), (50, -20)",
        "INSERT INTO t SELECT k, 0 FROM t",
    ],
)
def test_a_query_outlives_a_change_that_it_saw(db, need_version, change, order):
    need_version(18)  # before that, PostgreSQL starts the function again
    create(db)
    db.execute("INSERT INTO t SELECT k, -n % 10 FROM t")  # for ties
    db.execute("INSERT INTO t SELECT k, 10 FROM t")
    db.execute("CALL sc_create_index('t', 'n')")
    db.execute(f"""CREATE FUNCTION ranked() RETURNS SETOF t STABLE LANGUAGE sql
                   AS 'SELECT * FROM t {order}'""")
    totals = dict(db.rows("TABLE t"))
    assert uses_index(db, f"SELECT * FROM t {order}")
    reader = db.connect()
    reader.execute(
        f"{WITH_INDEX}; BEGIN; DECLARE c CURSOR FOR SELECT (r).* FROM (SELECT ranked() r) s"
    )
    reader.execute(f"SAVEPOINT s; {change}")
    before = dict(reader.rows("FETCH 7 c"))
    reader.execute("ROLLBACK TO s")
    after = reader.rows("FETCH ALL c")
    assert sorted(after) == sorted(row for row in totals.items() if row[0] not in before)
    if "ORDER" in order:
        assert [n for _, n in after] == sorted((n for _, n in after), reverse=True)


@pytest.mark.parametrize(
    ("before", "rise"),
    [
        ("SELECT", "INSERT INTO t VALUES ({}, 1000)"),
        ("SELECT", "INSERT INTO t VALUES ({} + 5000, 1000)"),
        # Its first bucket is busy, so the rise goes into another.
        ("SELECT FROM t_buckets WHERE k <= 2 FOR SHARE", "INSERT INTO t VALUES ({}, 1000)"),
    ],
)
def test_serializable_readers_of_a_threshold_conflict(db, before, rise):
    create(db, keys=900)
    db.execute("CALL sc_create_index('t', 'n')")
    db.connect().execute(f"BEGIN; {before}")
    sessions = [db.connect(level="serializable") for _ in range(2)]
    over = "SELECT k FROM t WHERE n > 950"
    for k, session in enumerate(sessions, 1):
        session.execute(f"{WITH_INDEX}; SET enable_bitmapscan = off; ANALYZE t_buckets")
        session.execute("BEGIN")
        assert uses_index(session, over)
        assert session.rows(over) == []
        session.execute(rise.format(k))
    sessions[0].execute("COMMIT")
    with raises_sqlstate("40001"):
        sessions[1].execute("COMMIT")


def test_serializable_reader_conflicts_after_a_writer_that_is_not(db):
    """The row version that it read is not the one that the other transaction updates."""
    create(db, keys=5000)
    db.execute("CALL sc_create_index('t', 'n')")
    db.execute("CREATE TABLE awards (k int)")
    judge, spoiler = (db.connect(level="serializable") for _ in range(2))
    judge.execute(f"{WITH_INDEX}; BEGIN")
    assert judge.value("SELECT k FROM t ORDER BY n DESC LIMIT 1") == 5000
    db.execute("INSERT INTO t VALUES (5000, -4000)")
    spoiler.execute("BEGIN; TABLE awards; DELETE FROM t WHERE k = 5000; COMMIT")
    with raises_sqlstate("40001"):
        judge.execute("INSERT INTO awards VALUES (5000); COMMIT")


def test_a_standby_uses_it(new_server):
    db = new_server()
    create(db)
    db.execute("CALL sc_create_index('t', 'n')")
    standby = new_server(standby_of=db.cluster)
    db.execute("INSERT INTO t_buckets VALUES (7, 200, 3 * 65536)")
    standby.cluster.wait_for_replay(db.cluster)
    assert indexed_rows(standby, TOP) == [(7, 207), (100, 100), (99, 99)]


@pytest.mark.parametrize("options", [[], ["--schema-only"], ["--clean", "--if-exists"]])
def test_indexes_on_named_counters_survive_a_dump(db, new_database, options):
    db.execute("SELECT sc_increment('a', 1), sc_increment('b', 2)")
    for columns, name in [("total DESC", None), ("last_seen, key", ODD_NAME), ("key", "gone")]:
        db.execute("CALL sc_create_index('sc_counters', %s, %s)", [columns, name])
    db.execute("ALTER INDEX sc_counters_total_idx RENAME TO leaders")
    db.execute("DROP INDEX gone")
    definitions = "SELECT indexdef FROM pg_indexes WHERE tablename = 'sc_buckets' ORDER BY 1"

    copy = new_database(extension=False)
    for _ in range(2 if "--clean" in options else 1):
        copy.cluster.psql(db.run("pg_dump", *options).stdout, copy.name)
    assert len(db.rows(definitions)) == 4
    assert copy.rows(definitions) == db.rows(definitions)
    assert indexed_rows(copy, "SELECT key FROM sc_counters ORDER BY total DESC") == (
        [] if "--schema-only" in options else [("b",), ("a",)]
    )

    functions = "SELECT count(*) FROM pg_proc WHERE proname = '_sc_counters_indexes'"
    copy.execute("DROP EXTENSION sharded_counter")
    db.execute("SELECT sc_drop_index('leaders'), sc_drop_index(%s)", [ODD_NAME])
    assert (copy.value(functions), db.value(functions)) == (0, 0)


def test_the_list_of_indexes_gives_no_rights(db, owner):
    with raises_sqlstate("42501"):
        owner.execute("""CREATE FUNCTION _sc_counters_indexes(text[] DEFAULT '{mine,total}')
                         RETURNS void LANGUAGE sql AS '' """)


def test_a_join_does_not_add_up_many_pending_keys_for_each_row(db):
    db.execute("""
        CREATE TABLE t (id int PRIMARY KEY, s sc_count);
        INSERT INTO t SELECT i, i FROM generate_series(1, 50000) i;
        SELECT sc_shard('t'); CALL sc_create_index('t', 's'); ANALYZE t_buckets;
        PREPARE probes AS SELECT id FROM generate_series(1, 100) g JOIN t ON s = g
    """)
    db.execute("BEGIN; INSERT INTO t SELECT i, 1 FROM generate_series(1, 5000) i")
    assert not uses_index(db, "EXECUTE probes")
    db.execute("COMMIT")
    assert uses_index(db, "EXECUTE probes")
