"""A partition that comes, goes or is emptied adjusts a tracked count, which stays readable.

No worker recounts on these servers, so a count that reads right has followed by itself.
"""

import pytest

from support import concurrently, meanwhile, raises_sqlstate
from totals import spread
from tracked import unseen

QUERIES = {
    "sums": "SELECT k, count(*), sum(x), avg(x) FILTER (WHERE x > 2) FROM t GROUP BY k",
    "extremes": "SELECT k, count(*), min(x), max(x) FROM t GROUP BY k",
    "whole": "SELECT count(*), sum(width(t)) FROM t",
    "elements": "SELECT e, count(*) FROM t, unnest(ARRAY[k, x]) e GROUP BY e",
    "middle": "SELECT k, sum(x) FROM mid GROUP BY k",
}
ATTACH = "ALTER TABLE t ATTACH PARTITION loose FOR VALUES FROM (50) TO (60)"
DETACH = "ALTER TABLE t DETACH PARTITION first"
CHANGES = [
    "DROP TABLE first",
    "DROP TABLE mid_1",
    "DROP TABLE rest",
    "DROP TABLE IF EXISTS first, nothing, mid_1, first, loose",
    "TRUNCATE first",
    "TRUNCATE mid",
    "TRUNCATE first, mid_1, rest, first",
    "TRUNCATE first; INSERT INTO t VALUES (1, 1, 7); TRUNCATE first; INSERT INTO t VALUES (2)",
    DETACH,
    "ALTER TABLE t DETACH PARTITION mid",
    "ALTER TABLE t DETACH PARTITION rest; ALTER TABLE t ATTACH PARTITION rest DEFAULT",
    "ALTER TABLE mid DETACH PARTITION mid_1; DROP TABLE mid_1",
    ATTACH,
    f"{ATTACH}; DELETE FROM t WHERE x = 3; DROP TABLE loose",
    "INSERT INTO first VALUES (1, 9, 9); UPDATE t SET x = x + 1; DROP TABLE first",
]


@pytest.fixture
def t(db, owner):
    """Two levels, a default partition, and a tree that is not attached, in other column orders."""
    owner.execute("""
        CREATE TABLE t (day int, k int, x int) PARTITION BY RANGE (day);
        CREATE TABLE first PARTITION OF t FOR VALUES FROM (0) TO (10);
        CREATE TABLE mid (x int, day int, k int) PARTITION BY RANGE (day);
        CREATE TABLE mid_1 PARTITION OF mid FOR VALUES FROM (10) TO (20);
        CREATE TABLE mid_2 PARTITION OF mid FOR VALUES FROM (20) TO (30);
        ALTER TABLE t ATTACH PARTITION mid FOR VALUES FROM (10) TO (30);
        CREATE TABLE rest PARTITION OF t DEFAULT;
        CREATE INDEX ON t (k, x);
        INSERT INTO t SELECT i % 40, nullif(i % 7, 6), i FROM generate_series(1, 400) i;
        INSERT INTO t VALUES (1, 100, 1);
        CREATE TABLE loose (k int, gone int, x int, day int) PARTITION BY LIST (k);
        ALTER TABLE loose DROP gone;
        CREATE TABLE loose_1 PARTITION OF loose FOR VALUES IN (1);
        CREATE TABLE loose_2 PARTITION OF loose DEFAULT;
        INSERT INTO loose VALUES (1, -5, 50), (1, 3, 51), (200, 1000, 52);
        CREATE FUNCTION width(t) RETURNS int IMMUTABLE LANGUAGE plpgsql
            AS 'BEGIN RETURN $1.day - $1.x; END'""")
    for name, query in QUERIES.items():
        owner.execute("CALL sc_track(%s, %s)", [name, query])
    return owner


def assert_exact(connection, names=QUERIES):
    for name in names:
        assert connection.rows(f"TABLE {name} ORDER BY 1") == connection.rows(
            f"TABLE {name}_query ORDER BY 1"
        ), name


def assert_stale(connection):
    with raises_sqlstate("55000", "is stale"):
        connection.execute("TABLE sums")
    connection.execute("SELECT sc_repair(counters) FROM sc_status WHERE kind = 'tracked'")
    assert_exact(connection)


def rows_of(connection):
    return connection.value("SELECT sum(count) FROM sums")


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_followed_and_can_be_rolled_back(db, t, change):
    fresh = db.connect(user="owner")  # which has not loaded the library
    fresh.execute(f"BEGIN; SAVEPOINT s; {change}")
    assert_exact(fresh)
    fresh.execute("ROLLBACK TO s")
    assert_exact(fresh)
    assert rows_of(fresh) == 401
    fresh.execute(f"{change}; RELEASE s; INSERT INTO t VALUES (25, 1, 1); COMMIT")
    assert_exact(t)
    assert t.rows("TABLE sums_state") == []


def test_a_group_goes_with_its_last_partition(t):
    t.execute("DROP TABLE first")
    assert t.rows("SELECT * FROM extremes WHERE k IN (0, 100)") == [(0, 43, 14, 399)]
    assert rows_of(t) == 300


def test_an_indexed_max_goes_with_its_partition(t):
    t.execute("CALL sc_create_index('extremes', 'max DESC')")
    top = "SELECT k, max FROM extremes ORDER BY max DESC LIMIT 1"
    t.execute(ATTACH)
    assert t.rows(top) == [(200, 1000)]
    t.execute("TRUNCATE loose; DROP TABLE first")
    assert t.rows(top) == [(0, 399)]
    assert_exact(t)


def test_a_count_through_a_join_follows_too(db, t):
    t.execute("CREATE TABLE names AS SELECT k, k % 2 AS odd FROM generate_series(0, 200) k")
    t.execute("ALTER TABLE names ADD PRIMARY KEY (k)")
    query = "SELECT odd, count(*), max(x) FROM t JOIN names USING (k) GROUP BY odd"
    t.execute("CALL sc_track('joined', %s)", [query])
    old = db.connect(level="repeatable read")
    old.execute("BEGIN; SELECT 1")
    for change in ATTACH, DETACH, "TRUNCATE mid", "DROP TABLE rest":
        t.execute(change)
        assert_exact(t, ["joined"])
    assert t.rows("TABLE joined ORDER BY 1") == [(0, 1, 1000), (1, 2, 3)]
    with raises_sqlstate("40001"):
        old.execute("TABLE joined")


def test_dropping_a_level_that_is_tracked_itself(t):
    t.execute("DROP TABLE mid_1, mid CASCADE")
    assert_exact(t, QUERIES.keys() - {"middle"})
    assert rows_of(t) == 201


@pytest.mark.parametrize("change", ["DROP TABLE first", "TRUNCATE first", DETACH, ATTACH])
def test_no_other_partition_is_read(db, t, change):
    changer = db.connect()
    changer.execute(f"BEGIN; {change}")
    assert changer.rows("""SELECT sum(seq_scan + idx_scan) FROM pg_stat_xact_user_tables
                           WHERE relname IN ('mid_1', 'mid_2')""") == [(0,)]


@pytest.mark.parametrize(
    "change", ["TRUNCATE t", "TRUNCATE first, t", "DROP TABLE first, t CASCADE"]
)
def test_no_partition_is_read_when_the_whole_table_goes(db, t, change):
    t.execute("""CREATE OR REPLACE FUNCTION width(t) RETURNS int IMMUTABLE LANGUAGE plpgsql
                 AS 'BEGIN RAISE $$a row was read$$; END'""")
    t.execute(change)
    if "DROP" not in change:
        assert t.rows("TABLE whole") == [(0, None)]


@pytest.mark.parametrize(
    "failure",
    [
        "DROP TABLE first, nothing",
        "DROP TABLE first, mid",
        "ALTER TABLE t DETACH PARTITION mid_1",
        "ALTER TABLE t ATTACH PARTITION loose FOR VALUES FROM (51) TO (60)",
    ],
)
def test_a_statement_that_fails_changes_nothing(t, failure):
    t.execute(f"""DO $$BEGIN {failure}; ASSERT false; EXCEPTION WHEN OTHERS THEN
                  INSERT INTO first VALUES (1, 1, 1); ALTER TABLE first SET (fillfactor = 50);
                  END$$""")
    assert_exact(t)
    assert rows_of(t) == 402


def test_a_prepared_transaction(db, t):
    t.execute(f"BEGIN; {ATTACH}; TRUNCATE first; PREPARE TRANSACTION 'p'")
    assert rows_of(db) == 401
    t.execute("COMMIT PREPARED 'p'")
    assert_exact(t)
    assert rows_of(t) == 303


@pytest.mark.parametrize("change", ["DROP TABLE first", "TRUNCATE first", DETACH])
def test_an_open_writer_is_waited_for(db, t, change):
    writer, changer = db.connect(), db.connect(level="repeatable read")
    writer.execute("BEGIN; INSERT INTO first VALUES (1, 1, 1)")
    changer.execute("BEGIN; SELECT 1")

    def commit():
        db.wait_until_blocked(changer.info.backend_pid)
        writer.execute("COMMIT")

    concurrently(lambda: changer.execute(change), commit)
    # Its snapshot never had the row that it has taken out.
    changer.execute("SAVEPOINT s")
    with raises_sqlstate("40001"):
        changer.execute("TABLE sums")
    changer.execute("ROLLBACK TO s; COMMIT")
    assert_exact(t)


@pytest.mark.parametrize("change", ["DROP TABLE first", "TRUNCATE first", DETACH, ATTACH])
def test_an_older_snapshot_is_refused(db, t, change):
    old = db.connect(level="repeatable read")
    old.execute("BEGIN; SELECT 1")
    t.execute(change)
    t.execute("VACUUM sums_state")
    with raises_sqlstate("40001", "stale for this snapshot"):
        old.execute("TABLE sums")
    old.execute("ROLLBACK")
    assert_exact(old)


def test_an_older_snapshot_cannot_verify(db, t):
    old = db.connect(level="repeatable read")
    old.execute("BEGIN; SELECT 1")
    t.execute("DROP TABLE first")
    with raises_sqlstate("40001"):
        old.execute("SELECT sc_verify('sums')")


def test_an_older_snapshot_minds_no_empty_partition(db, t):
    t.execute("TRUNCATE loose")
    old = db.connect(level="repeatable read")
    old.execute("BEGIN; SELECT 1")
    t.execute(f"{ATTACH}; TRUNCATE loose; DROP TABLE loose")
    assert_exact(old)


def read_across(db, reading, change):
    """At READ COMMITTED, in a statement that has its snapshot before the change and reads after."""
    db.execute(f"""CREATE FUNCTION reading() RETURNS numeric STABLE LANGUAGE plpgsql
                   AS $$BEGIN PERFORM pg_advisory_xact_lock(1); RETURN ({reading}); END$$""")
    reader, changer = db.connect(), db.connect()
    changer.execute("BEGIN; SELECT pg_advisory_xact_lock(1)")

    def commit():
        db.wait_until_blocked(reader.info.backend_pid)
        changer.execute(f"{change}; COMMIT")

    return concurrently(lambda: reader.value("SELECT reading()"), commit)[0]


def test_a_running_statement_reads_the_counts_of_its_snapshot(db, t):
    assert read_across(db, "SELECT sum(count) FROM sums", "DROP TABLE first") == 401


def test_a_running_statement_gets_no_old_count_with_a_new_max(db, t):
    with raises_sqlstate("40001"):
        read_across(db, "SELECT max(max) FROM extremes", ATTACH)


@pytest.mark.parametrize("change", ["DROP TABLE first", ATTACH])
def test_a_running_verification_finds_no_difference(db, t, change):
    assert read_across(db, "SELECT count(*) FROM sc_verify('sums')", change) == 0


def test_readers_of_a_max_wait_for_an_attach(db, t):
    t.execute("DROP TABLE rest")  # ATTACH would lock that
    reader = db.connect()
    t.execute(f"BEGIN; {ATTACH}")
    assert rows_of(reader) == 301

    def commit():
        db.wait_until_blocked(reader.info.backend_pid)
        t.execute("COMMIT")

    read = "SELECT count, min FROM extremes WHERE k = 1"
    assert concurrently(lambda: reader.rows(read), commit)[0] == [(46, -5)]


def test_the_worker_settles_keys_beside_an_open_change(db, t):
    t.execute("CALL sc_create_index('sums', 'count')")
    t.execute("BEGIN; TRUNCATE first")
    spread(db, "INSERT INTO mid_1 (day, k, x) VALUES (10, 1, 1)")
    db.wait_until("SELECT NOT EXISTS (SELECT FROM sums_buckets WHERE bucket <> 0)")


def test_a_recount_waits_for_an_attach(db):
    """Or its snapshot would lack the counts of the rows that its scan comes to find."""
    db.execute("""CREATE TABLE t (day int) PARTITION BY RANGE (day);
                  CREATE TABLE loose AS SELECT 50 AS day""")
    db.execute("CALL sc_track('v', 'SELECT count(*) FROM t')")
    attacher, repairer = db.connect(), db.connect()
    attacher.execute(f"BEGIN; {ATTACH}")

    def commit():
        db.wait_until_blocked(repairer.info.backend_pid)
        attacher.execute("COMMIT")

    assert concurrently(lambda: repairer.value("SELECT sc_repair('v')"), commit)[0] == 0
    assert db.value("TABLE v") == 1


WRITE = "LANGUAGE plpgsql AS 'BEGIN INSERT INTO {} (day, k, x) VALUES ({}, 1, 1); {} END'".format


@pytest.mark.parametrize("timing", ["BEFORE", "AFTER"])
def test_a_trigger_that_writes_during_truncate(t, timing):
    t.execute(f"""CREATE FUNCTION f() RETURNS trigger {WRITE("t", 1, "RETURN NULL;")};
                  CREATE TRIGGER z {timing} TRUNCATE ON first EXECUTE FUNCTION f();
                  TRUNCATE first""")
    assert_stale(t)


@pytest.mark.parametrize(
    ("change", "event", "table", "day"),
    [
        ("DROP TABLE first", "z ON ddl_command_start", "t", 1),
        (DETACH, "z ON ddl_command_start", "t", 1),
        (ATTACH, "a ON ddl_command_end", "loose", 50),
    ],
)
def test_an_event_trigger_that_writes_meanwhile(db, t, change, event, table, day):
    db.execute(f"""CREATE FUNCTION f() RETURNS event_trigger {WRITE("public." + table, day, "")};
                   CREATE EVENT TRIGGER {event} WHEN tag IN ('DROP TABLE', 'ALTER TABLE')
                   EXECUTE FUNCTION f()""")
    t.execute(change)
    assert_stale(t)


@pytest.mark.parametrize("table", ["mid", "mid_1"])
def test_a_copy_of_the_trigger_takes_no_row_out_twice(t, table):
    t.execute(f"""CREATE TRIGGER copy BEFORE TRUNCATE ON {table} WHEN ('sums'::regclass IS NOT NULL)
                  EXECUTE FUNCTION _sc_track_truncate(); TRUNCATE mid_1, mid""")
    assert_stale(t)


def test_a_partition_that_was_attached_unseen_is_not_taken_out(db, t):
    db.execute(f"""ALTER EVENT TRIGGER sc_after_ddl DISABLE; {ATTACH};
                   ALTER EVENT TRIGGER sc_after_ddl ENABLE ALWAYS""")
    t.execute("DROP TABLE loose")
    assert_stale(t)


def test_a_partition_that_was_detached_unseen_is_not_counted_again(db, t):
    unseen(db, DETACH, "loose")
    t.execute("ALTER TABLE t ATTACH PARTITION first FOR VALUES FROM (0) TO (10)")
    assert_stale(t)


def test_a_partition_of_another_owner_with_row_security(db, t):
    db.execute("""CREATE ROLE keeper LOGIN; CREATE ROLE cleaner LOGIN;
                  ALTER TABLE first OWNER TO keeper; ALTER TABLE mid_1 OWNER TO keeper;
                  ALTER TABLE first ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
                  GRANT TRUNCATE ON first TO cleaner""")
    db.connect(user="cleaner").execute("TRUNCATE first")
    db.connect(user="keeper").execute("DROP TABLE mid_1")
    assert_exact(t)
    db.execute("REVOKE SELECT ON mid_2 FROM owner; DROP TABLE mid_2")
    assert_stale(t)


@pytest.mark.parametrize("change", ["DROP TABLE first", DETACH, ATTACH])
def test_a_stranger_is_refused_before_it_takes_a_lock(db, t, change):
    db.execute("CREATE ROLE stranger LOGIN")
    t.execute("BEGIN; TABLE t")
    with raises_sqlstate("42501"):
        db.connect(user="stranger", settings={"lock_timeout": "20s"}).execute(change)


def test_a_row_that_cannot_be_counted_is_not_attached(db):
    db.execute("""CREATE TABLE t (day int, x numeric) PARTITION BY RANGE (day);
                  CREATE TABLE loose AS SELECT 50 AS day, 'NaN'::numeric AS x""")
    db.execute("CALL sc_track('v', 'SELECT sum(x) FROM t')")
    with raises_sqlstate("22003", "cannot sum NaN"):
        db.execute(ATTACH)
    db.execute(f"UPDATE loose SET x = 3; {ATTACH}")
    assert db.value("TABLE v") == 3


def test_a_virtual_column(db, need_version):
    need_version(18)
    db.execute("""CREATE TABLE t (day int, twice int GENERATED ALWAYS AS (day * 2))
                      PARTITION BY RANGE (day);
                  CREATE TABLE first PARTITION OF t FOR VALUES FROM (0) TO (10);
                  CREATE TABLE loose (LIKE t INCLUDING GENERATED);
                  INSERT INTO t VALUES (1); INSERT INTO loose VALUES (50)""")
    db.execute("CALL sc_track('v', 'SELECT sum(twice) FROM t')")
    db.execute(f"{ATTACH}; DROP TABLE first")
    assert db.value("TABLE v") == 100


@pytest.mark.parametrize("keep_table", [False, True])
def test_pg_partman_maintenance_beside_readers_and_writers(db, need_extension, keep_table):
    need_extension("pg_partman")
    db.execute("""CREATE SCHEMA partman; CREATE EXTENSION pg_partman SCHEMA partman;
                  CREATE TABLE t (id bigint NOT NULL, k int) PARTITION BY RANGE (id)""")
    old_api = db.value("SELECT extversion < '5' FROM pg_extension WHERE extname = 'pg_partman'")
    db.execute(f"""SELECT partman.create_parent(
        p_parent_table => 'public.t', p_control => 'id', p_interval => '100', p_premake => 2,
        p_type => '{"native" if old_api else "range"}')""")
    db.execute(
        "UPDATE partman.part_config SET retention = '250', retention_keep_table = %s", [keep_table]
    )
    db.execute("CALL sc_track('v', 'SELECT k, count(*) FROM t GROUP BY k')")
    reader, writer = db.connect(), db.connect()

    def maintain():
        for first in range(0, 1500, 100):
            db.execute(f"INSERT INTO t SELECT {first} + i, i % 4 FROM generate_series(0, 99) i")
            db.execute("CALL partman.run_maintenance_proc()")

    # Locking the table first keeps the writer out of a deadlock with pg_partman.
    _, spreads, _ = meanwhile(
        maintain,
        lambda: reader.value("SELECT coalesce(max(count) - min(count), 0) FROM v WHERE k < 4"),
        lambda: writer.execute("""LOCK ONLY t IN SHARE UPDATE EXCLUSIVE MODE;
                                  INSERT INTO t SELECT min(id), 4 FROM t HAVING count(*) > 0"""),
    )
    assert set(spreads) == {0}
    assert db.value("SELECT min(id) FROM t") == 1200
    assert db.value("SELECT sum(count) FROM v WHERE k < 4") == 300
    assert_exact(db, ["v"])
