"""An index on a tracked min or max, whose rows can be deleted."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from support import concurrently, notices, raises_sqlstate
from totals import WITH_INDEX, indexed_rows, spread, uses_index
from tracked import unseen, with_auto_repair

QUERY = "SELECT k, count(*) AS n, max(x) AS last, min(x) AS first FROM t GROUP BY k"
TOP = "SELECT k, last FROM v ORDER BY last DESC LIMIT 3"
INDEX = "CALL sc_create_index('v', 'last DESC')"
UNSETTLED = "SELECT k FROM v_buckets WHERE bucket <> 0 ORDER BY k"
PARTITIONED = """PARTITION BY RANGE (x);
                 CREATE TABLE low PARTITION OF t FOR VALUES FROM (0) TO (981);
                 CREATE TABLE high PARTITION OF t FOR VALUES FROM (981) TO (2000)"""
ATTACH = "ALTER TABLE t ATTACH PARTITION loose FOR VALUES FROM (2000) TO (9000)"


def create(db, layout=""):
    """Group k has the values 10k to 10k + 2."""
    db.execute(f"""CREATE TABLE t (k int, x int) {layout}; CREATE INDEX ON t (k, x);
                   INSERT INTO t SELECT k, 10 * k + i
                   FROM generate_series(1, 100) k, generate_series(0, 2) i""")
    db.execute("CALL sc_track('v', %s)", [QUERY])


@pytest.fixture
def indexed(new_server):
    """On a server with no worker, so that a key stays as its writer left it."""
    db = new_server({"max_worker_processes": 0})
    create(db)
    db.execute(INDEX)
    return db


@pytest.fixture
def partitioned(new_server):
    """The same, with group 100 in doubt, and a table that could be attached"""
    db = new_server({"max_worker_processes": 0})
    create(db, PARTITIONED)
    db.execute(INDEX)
    db.execute("DELETE FROM t WHERE x = 1002; CREATE TABLE loose (LIKE t)")
    return db


def assert_exact(connection):
    assert connection.rows("TABLE v ORDER BY k") == connection.rows("TABLE v_query ORDER BY k")


@pytest.mark.parametrize(
    "call",
    ["{}", "BEGIN; {}; COMMIT", "DO $$ BEGIN {}; COMMIT; END $$"],
    ids=["top", "block", "do"],
)
def test_the_first_index_stores_them(db, owner, call):
    create(owner)
    owner.execute("CREATE VIEW above AS TABLE v; GRANT SELECT ON v TO PUBLIC")
    said = notices(owner)
    owner.execute(call.format(INDEX))
    owner.execute(call.format("CALL sc_create_index('v', '(last - first), first')"))
    assert said == ['counting "v" again, to store its min and max']
    owner.execute("DELETE FROM t WHERE x IN (1002, 990, 991, 992, 30)")
    assert indexed_rows(db, TOP) == [(100, 1001), (98, 982), (97, 972)]
    by_span = "SELECT k FROM above ORDER BY last - first, first LIMIT 3"
    assert indexed_rows(db, by_span) == [(3,), (100,), (1,)]
    assert db.rows("SELECT * FROM sc_health WHERE problem IS NOT NULL") == []


def test_bad_input_changes_nothing(db):
    create(db)
    for sqlstate, columns in ("42703", "last, none"), ("42P17", "(last * random())"):
        with raises_sqlstate(sqlstate):
            db.execute("CALL sc_create_index('v', %s)", [columns])
    with raises_sqlstate("25001"):
        db.connect(level="repeatable read").execute(f"BEGIN; {INDEX}")
    db.execute("ALTER TABLE t RENAME TO old; CREATE TABLE t (LIKE old INCLUDING ALL)")
    with raises_sqlstate("55000", "no longer the one that it counts"):
        db.execute(INDEX)
    assert db.rows("TABLE v_buckets ORDER BY k LIMIT 1") == [(1, 0, 3)]


def test_only_losing_an_extreme_unsettles_a_group(indexed):
    db = indexed
    db.execute("INSERT INTO t VALUES (1, 5000), (2, 0), (200, 7)")
    db.execute("DELETE FROM t WHERE x = 31")
    db.execute("DELETE FROM t WHERE k = 4")
    assert db.rows(UNSETTLED) == []
    db.execute("DELETE FROM t WHERE x IN (1002, 50)")
    db.execute("INSERT INTO t VALUES (4, 41)")
    assert db.rows(UNSETTLED) == [(4,), (5,), (100,)]
    assert indexed_rows(db, TOP) == [(1, 5000), (100, 1001), (99, 992)]
    db.execute("CALL sc_compact('v')")
    assert db.rows(UNSETTLED) == []
    assert_exact(db)
    reader = db.connect()
    reader.execute(f"{WITH_INDEX}; BEGIN")
    assert reader.rows(TOP) == [(1, 5000), (100, 1001), (99, 992)]
    assert reader.value("SELECT pg_stat_get_xact_numscans('t_k_x_idx'::regclass)") == 0


def test_a_busy_row_keeps_the_doubt(indexed):
    """The row that compaction cannot have still holds the value that was deleted."""
    db = indexed
    spread(db, "INSERT INTO t VALUES (7, 5000)", 3)
    db.execute("BEGIN; INSERT INTO t VALUES (7, 71); PREPARE TRANSACTION 'first bucket'")
    db.execute("DELETE FROM t WHERE x = 5000")
    db.execute("CALL sc_compact('v')")
    assert indexed_rows(db, TOP)[0] == (100, 1002)
    db.execute("COMMIT PREPARED 'first bucket'")
    assert_exact(db)


def test_a_part_that_adds_up_to_nothing_keeps_its_values(indexed):
    db = indexed
    db.execute("BEGIN; INSERT INTO t VALUES (7, 71); PREPARE TRANSACTION 'first bucket'")
    spread(db, "UPDATE t SET x = 5000 WHERE ctid = (SELECT min(ctid) FROM t WHERE x = 71)", 1)
    db.execute("BEGIN; INSERT INTO t VALUES (7, 71); PREPARE TRANSACTION 'second bucket'")
    db.execute("UPDATE t SET x = 6000 WHERE x = 5000")
    db.execute("COMMIT PREPARED 'second bucket'")
    db.execute("DELETE FROM t WHERE ctid = (SELECT max(ctid) FROM t WHERE x = 71)")
    db.execute("CALL sc_compact('v')")
    assert indexed_rows(db, TOP)[0] == (7, 6000)
    db.execute("COMMIT PREPARED 'first bucket'")


def test_a_write_that_commits_during_compaction_is_kept(indexed):
    """Compaction has its snapshot, and waits in the lookup for an earlier group."""
    db = indexed
    db.execute("DELETE FROM t WHERE x IN (12, 21, 22)")
    compactor, holder = db.connect(), db.connect()
    holder.execute("BEGIN; ALTER INDEX t_k_x_idx SET TABLESPACE pg_default")
    with ThreadPoolExecutor(1) as pool:
        compaction = pool.submit(compactor.execute, "CALL sc_compact('v')")
        db.wait_until_blocked(compactor.info.backend_pid)
        holder.execute("INSERT INTO t VALUES (2, 21); COMMIT")
        compaction.result()
    assert indexed_rows(db, "SELECT last FROM v ORDER BY last LIMIT 2") == [(11,), (21,)]


def test_each_snapshot_has_its_own(indexed):
    db = indexed
    db.execute("DELETE FROM t WHERE x = 1002")
    old, own = db.connect(level="repeatable read"), db.connect()
    old.execute(f"{WITH_INDEX}; BEGIN; SELECT 1")
    db.execute("DELETE FROM t WHERE x = 1001")
    db.execute("CALL sc_compact('v')")
    own.execute(f"{WITH_INDEX}; BEGIN; DECLARE before CURSOR FOR {TOP}")
    own.execute(f"SAVEPOINT s; DELETE FROM t WHERE x >= 992; DECLARE after CURSOR FOR {TOP}")
    own.execute("DELETE FROM t WHERE x = 991")
    assert uses_index(old, TOP)
    assert old.rows(TOP)[0] == (100, 1001)
    assert own.rows("FETCH before") == [(100, 1000)]
    assert own.rows("FETCH after") == [(99, 991)]
    assert own.rows(TOP)[0] == (99, 990)
    own.execute("ROLLBACK TO s")
    assert own.rows(TOP)[0] == (100, 1000)


def test_the_worker_settles_them(db):
    create(db)
    db.execute(INDEX)
    db.execute("DELETE FROM t WHERE x % 10 = 2")
    db.wait_until(f"SELECT NOT EXISTS ({UNSETTLED})")
    assert indexed_rows(db, TOP) == [(100, 1001), (99, 991), (98, 981)]


def test_verify_and_repair_see_a_wrong_extreme(indexed):
    db = indexed
    db.execute("DELETE FROM t WHERE x = 502")
    assert db.value("SELECT sc_repair('v')") == 0
    unseen(db, "UPDATE t SET x = CASE x WHEN 11 THEN 5000 ELSE 1001 END WHERE x IN (11, 1002)")
    assert db.rows("SELECT key FROM sc_verify('v')") == [({"k": 1},), ({"k": 100},)]
    assert db.value("SELECT sc_repair('v')") == 2
    assert db.value("SELECT sc_repair('v')") == 0
    assert indexed_rows(db, TOP) == [(1, 5000), (100, 1001), (99, 992)]


def test_none_is_renewed_beside_a_repair(indexed):
    db = indexed
    db.execute("DELETE FROM t WHERE x = 1002")
    repairer = db.connect()
    repairer.execute("BEGIN; SELECT sc_repair('v')")
    db.execute("CALL sc_compact('v')")
    assert db.rows(UNSETTLED) == [(100,)]


def test_partitions_come_and_go(db):
    create(with_auto_repair(db), PARTITIONED)
    db.execute(INDEX)
    for change, top in (
        ("ALTER TABLE t DETACH PARTITION high", (98, 980)),
        ("ALTER TABLE t ATTACH PARTITION high DEFAULT", (100, 1002)),
        ("TRUNCATE high", (98, 980)),
        ("TRUNCATE t; INSERT INTO t VALUES (98, 1)", (98, 1)),
    ):
        db.execute(change)
        db.wait_until("SELECT NOT EXISTS (TABLE v_state)")
        assert indexed_rows(db, TOP)[0] == top
        assert_exact(db)


def open_cursor(db):
    """It has yet to reach the group that is in doubt."""
    reader = db.connect()
    reader.execute(f"{WITH_INDEX}; BEGIN; DECLARE c CURSOR FOR TABLE v ORDER BY k; FETCH c")
    return reader


@pytest.mark.parametrize("change", ["DROP TABLE high", "TRUNCATE t", ATTACH])
def test_a_change_of_the_table_waits_for_a_reader(partitioned, change):
    db = partitioned
    db.execute("INSERT INTO loose VALUES (100, 5000)")
    reader = open_cursor(db)
    with raises_sqlstate("55P03"):
        db.execute(f"SET LOCAL lock_timeout = 1; {change}")
    assert reader.rows("FETCH ALL c")[-1] == (100, 2, 1001, 1000)


def test_a_reader_looks_nothing_up_in_a_partition_that_was_emptied_since(partitioned):
    reader = open_cursor(partitioned)
    partitioned.execute("TRUNCATE high")
    with raises_sqlstate("40001"):
        reader.execute("FETCH ALL c")


@pytest.mark.parametrize(
    ("change", "waiter", "expected"),
    [
        ("DROP TABLE high", TOP, [(98, 980), (97, 972), (96, 962)]),
        ("TRUNCATE high", "SELECT sc_verify('v')", []),
        ("TRUNCATE high", "CALL sc_compact('v')", None),
    ],
)
def test_waiting_for_a_change_fails_nobody(partitioned, change, waiter, expected):
    db = partitioned
    changer, other = db.connect(), db.connect()
    changer.execute(f"BEGIN; {change}")

    def commit():
        db.wait_until_blocked(other.info.backend_pid)
        changer.execute("COMMIT")

    cursor = concurrently(lambda: other.execute(waiter), commit)[0]
    assert (cursor.fetchall() if cursor.description else None) == expected
    assert_exact(db)


def test_rows_that_reach_a_partition_as_it_is_attached_lock_readers_out(partitioned):
    db = partitioned
    writer, attacher = db.connect(), db.connect()
    writer.execute("BEGIN; LOCK loose IN ROW EXCLUSIVE MODE")

    def write():
        db.wait_until_blocked(attacher.info.backend_pid)
        writer.execute("INSERT INTO loose VALUES (100, 5000); COMMIT")

    concurrently(lambda: attacher.execute(f"BEGIN; {ATTACH}"), write)
    with raises_sqlstate("55P03"):
        db.execute(f"SET LOCAL lock_timeout = 1; {TOP}")


def test_other_indexes_are_kept(db):
    create(db)
    db.execute("CREATE INDEX by_remainder ON v_buckets ((k % 7), k)")
    db.execute(INDEX)
    assert db.value("SELECT pg_get_indexdef('by_remainder'::regclass)") == (
        "CREATE INDEX by_remainder ON public.v_buckets USING btree (((k % 7)), k)"
    )


def test_it_survives_a_dump_renames_and_a_new_query(indexed, new_database):
    indexed.execute("DELETE FROM t WHERE x = 1002")
    db = new_database(extension=False)
    db.run("psql", "-Xq", "-vON_ERROR_STOP=1", input=indexed.run("pg_dump").stdout)
    assert indexed_rows(db, TOP)[0] == (100, 1001)
    db.execute("BEGIN; DELETE FROM t WHERE x = 1001; TABLE v")
    db.execute("ALTER TABLE t RENAME TO u; ALTER TABLE u RENAME x TO y")
    assert db.rows(TOP)[0] == (100, 1000)
    db.execute("ROLLBACK")
    db.execute("CALL sc_retrack('v', %s)", [QUERY.replace("FROM t", "FROM t WHERE x < 992")])
    assert indexed_rows(db, TOP)[0] == (99, 991)
    db.execute("SELECT sc_suspend('v'); ALTER TABLE t ALTER x TYPE bigint")
    db.execute("CALL sc_retrack('v')")
    assert indexed_rows(db, TOP)[0] == (99, 991)
    db.execute("SELECT sc_drop_index('v_last_idx')")
    db.execute("CALL sc_retrack('v')")
    assert db.rows("TABLE v_buckets ORDER BY k LIMIT 1") == [(1, 0, 3)]


@pytest.mark.parametrize(
    ("query", "index"),
    [
        ("SELECT a, b, max(x) AS m FROM t WHERE x <> 97 GROUP BY a, b", "a, b, x"),
        ("SELECT a, min(x) FILTER (WHERE b > '1') AS m FROM t GROUP BY a", "a, x"),
        ("SELECT b, max(x) AS m FROM t GROUP BY b HAVING max(x) > 50 AND min(x) < 9", "b, x"),
        ('SELECT a, max(b COLLATE "POSIX") AS m FROM t GROUP BY a', 'a, b COLLATE "POSIX"'),
        ("SELECT a, max(ARRAY[x, a]) AS m FROM t GROUP BY a", "a, (ARRAY[x, a])"),
        ("SELECT a, coalesce(min(x / 7.0), 0) AS m FROM t GROUP BY a", "a, (x / 7.0)"),
    ],
)
def test_it_equals_the_query(db, query, index):
    db.execute(f"""CREATE TABLE t (a int, b varchar(9), x int); CREATE INDEX ON t ({index});
                   INSERT INTO t SELECT nullif(i % 13, 0), nullif(i % 11, 0)::text,
                                        nullif(i * 37 % 101, 1) FROM generate_series(1, 500) i""")
    db.execute("CALL sc_track('v', %s)", [query])
    db.execute("CALL sc_create_index('v', 'm')")
    for change in (
        "DELETE FROM t WHERE x > 90 OR x < 3 OR b = '9'",
        "UPDATE t SET x = nullif(x - a, 40), a = nullif(a / 2, 1)",
        "CALL sc_compact('v')",
    ):
        db.execute(change)
        assert indexed_rows(db, "SELECT m FROM v ORDER BY m") == db.rows(
            "SELECT m FROM v_query ORDER BY m"
        )
        assert db.rows("SELECT sc_verify('v')") == []


def test_its_reader_needs_no_rights_to_the_table(db, owner):
    create(db)
    db.execute(INDEX)
    db.execute("GRANT SELECT ON v TO owner")
    db.execute("INSERT INTO t VALUES (100, 5000)")
    db.execute("DELETE FROM t WHERE x = 5000")
    assert owner.rows(TOP)[0] == (100, 1002)


def test_serializable_readers_of_the_top_conflict(indexed):
    first, second = (indexed.connect(level="serializable") for _ in range(2))
    for connection, x in (first, 1002), (second, 992):
        connection.execute(
            f"{WITH_INDEX}; BEGIN; {TOP}; DELETE FROM t WHERE (k, x) = ({x // 10}, {x})"
        )
    first.execute("COMMIT")
    with raises_sqlstate("40001"):
        second.execute("COMMIT")
