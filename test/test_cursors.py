"""Scans and pending deltas that outlive a savepoint, or the cursor that made them."""

import pytest

from spills import LEAST_MEMORY, SPILL_AND_UNDO
from support import raises_sqlstate

# A SQL function's query starts at its first row, and so inside the savepoint of that FETCH.
FUNCTIONS = """
    CREATE FUNCTION totals() RETURNS SETOF bigint LANGUAGE sql STABLE AS $$
        SELECT (SELECT total::bigint FROM sc_counters WHERE key = k) FROM unnest('{a,d}'::text[]) k
    $$;
    CREATE FUNCTION scan(descending boolean) RETURNS SETOF text LANGUAGE sql STABLE AS $$
        (SELECT key || total FROM sc_counters WHERE NOT descending ORDER BY key) UNION ALL
        (SELECT key || total FROM sc_counters WHERE descending ORDER BY key DESC)
    $$
"""
WRITE_EARLY = "ALTER DOMAIN unrelated SET NOT NULL"


@pytest.fixture
def hundreds(db):
    db.execute(f"{FUNCTIONS}; CREATE DOMAIN unrelated AS int")
    db.execute("SELECT sc_increment(k, 100) FROM unnest('{a,b,c,d}'::text[]) k")
    return db


def fetch(db, count):
    return [value for (value,) in db.rows(f"FETCH {count} c")]


@pytest.mark.parametrize(
    ("before", "inside", "expected"),
    [
        ("", "SELECT sc_increment('other')", 100),
        ("", "SELECT sc_increment('d', 5)", 100),
        ("SELECT sc_increment('d', 5)", WRITE_EARLY, 105),
        ("SELECT sc_increment('d', 5)", "SELECT sc_reset('d')", 105),
    ],
)
def test_a_probe_after_its_savepoint_is_rolled_back(hundreds, before, inside, expected):
    hundreds.execute(
        f"BEGIN; {before}; DECLARE c CURSOR FOR SELECT totals() FROM unnest('{{1,2}}'::int[])"
    )
    assert fetch(hundreds, 2) == [100, expected]
    hundreds.execute(f"SAVEPOINT s; {inside}")
    assert fetch(hundreds, 1) == [100]
    hundreds.execute("ROLLBACK TO s; SELECT count(*) FROM pg_class")  # which reuses the memory
    assert fetch(hundreds, 1) == [expected]


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize("inside", [WRITE_EARLY, "SELECT sc_reset('b'), sc_reset('c')"])
@pytest.mark.parametrize("ending", ["", "RELEASE inner_one"])
def test_a_scan_after_its_savepoint_is_rolled_back(hundreds, descending, inside, ending):
    rows = sorted(["a100", "b105", "c105", "d100"], reverse=descending)
    hundreds.execute(f"""
        BEGIN; SELECT sc_increment('b', 5), sc_increment('c', 5);
        DECLARE c CURSOR FOR SELECT scan({descending}) FROM generate_series(1, 2)
    """)
    assert fetch(hundreds, 4) == rows
    hundreds.execute(f"SAVEPOINT outer_one; SAVEPOINT inner_one; {inside}")
    assert fetch(hundreds, 1) == rows[:1]
    hundreds.execute(f"{ending}; ROLLBACK TO outer_one")
    assert fetch(hundreds, "ALL") == rows[1:]


def test_a_scan_that_caught_up_sees_no_later_write(hundreds):
    hundreds.execute("""
        BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT sc_increment('d', 5);
        DECLARE c CURSOR FOR SELECT scan(false) WHERE sc_reset('a') > 0
    """)
    assert fetch(hundreds, 1) == ["b100"]
    hundreds.execute(f"{WRITE_EARLY}; SELECT sc_increment('d', 1000)")
    assert fetch(hundreds, "ALL") == ["c100", "d105"]


LOCKS = """SELECT count(*) FROM pg_locks WHERE pid = pg_backend_pid()
           AND (relation = ANY (%s::regclass[]) AND mode = 'RowExclusiveLock'
                OR locktype = 'advisory')"""


@pytest.mark.parametrize(
    ("write", "tables", "advisory", "read"),
    [
        ("INSERT INTO m VALUES (1, 1)", ["m", "m_buckets", "m_1"], 0, "SELECT n FROM m"),
        ("PERFORM sc_increment('a')", ["sc_counters", "sc_buckets"], 0, "SELECT sc_total('a')"),
        ("INSERT INTO t VALUES (1)", ["v", "v_buckets"], 0, "TABLE v"),
        (
            "PERFORM sc_stock_add('a', 1)",
            ["sc_stock", "sc_stock_buckets"],
            1,
            "SELECT sc_stock_left('a')",
        ),
    ],
)
def test_a_failed_fetch_leaves_pending_deltas_their_locks(db, write, tables, advisory, read):
    db.execute(f"""
        CREATE TABLE m (k int PRIMARY KEY, n sc_count) PARTITION BY LIST (k);
        CREATE TABLE m_1 PARTITION OF m DEFAULT; SELECT sc_shard('m'); CREATE TABLE t (k int);
        CREATE FUNCTION hit(g int) RETURNS int LANGUAGE plpgsql
            AS $$BEGIN {write}; RETURN 1 / (2 - g); END$$
    """)
    db.execute("CALL sc_track('v', 'SELECT count(*) FROM t')")
    db.execute("BEGIN; DECLARE c CURSOR FOR SELECT hit(g) FROM generate_series(1, 2) g")
    db.execute("FETCH c; SAVEPOINT s")
    with raises_sqlstate("22012"):
        db.execute("FETCH c")
    db.execute("ROLLBACK TO s")
    assert db.value(LOCKS, [tables]) == len(tables) + advisory
    db.execute("COMMIT")
    assert db.value(read) == 1


READERS = """
    CREATE FUNCTION by_query(k text) RETURNS bigint STABLE LANGUAGE plpgsql
        AS 'BEGIN RETURN (SELECT total FROM sc_counters WHERE key = k); END';
    CREATE FUNCTION by_loop(k text) RETURNS bigint STABLE LANGUAGE plpgsql AS
        'DECLARE n bigint; BEGIN FOR n IN SELECT sc_total(k) LOOP RETURN n; END LOOP; END';
    CREATE FUNCTION afresh(k text) RETURNS bigint VOLATILE LANGUAGE plpgsql
        AS 'BEGIN RETURN sc_total(k); END'
"""


@pytest.mark.parametrize("before", [0, 5])
@pytest.mark.parametrize(
    ("meanwhile", "now"),
    [
        ("SELECT sc_increment('a', 10)", 110),
        (f"SELECT sc_increment('a', 10); {WRITE_EARLY}", 110),
        (f"SELECT sc_increment('a', 10); {SPILL_AND_UNDO}", 110),
        ("SELECT sc_reset('a')", None),
    ],
    ids=["increment", "early write", "spill", "reset"],
)
def test_a_function_sees_its_cursors_moment(hundreds, level, before, meanwhile, now):
    hundreds.execute(READERS)
    reader = hundreds.connect(level=level, settings=LEAST_MEMORY)
    reader.execute("BEGIN")
    if before:  # or else the library is not even loaded
        reader.execute("SELECT sc_increment('a', %s)", [before])
    reader.execute("""DECLARE c CURSOR FOR SELECT by_query('a'), by_loop('a'), afresh('a')
                      FROM generate_series(1, 2)""")
    reader.execute("DECLARE held CURSOR WITH HOLD FOR SELECT sc_total('a')")
    reader.execute(meanwhile)
    then = 100 + before
    assert reader.rows("FETCH c") == [(then, then, now + before if now else 0)]
    reader.execute("SELECT sc_increment('a', 1000)")
    assert reader.rows("FETCH c")[0][:2] == (then, then)
    reader.execute("COMMIT")
    assert reader.value("FETCH held") == then


def test_a_cursor_is_older_than_the_library(hundreds):
    hundreds.execute(READERS)
    reader = hundreds.connect()
    reader.execute("BEGIN; DECLARE c CURSOR FOR SELECT by_query('a'), by_loop('a')")
    reader.execute("SELECT sc_increment('a', 10)")
    assert reader.rows("FETCH c") == [(100, 100)]


def test_a_cursor_sees_its_own_increments_as_any_statement_does(hundreds):
    query = "SELECT sc_increment('a'), sc_total('a') FROM generate_series(1, 2)"
    hundreds.execute(f"BEGIN; DECLARE c CURSOR FOR {query}")
    assert [hundreds.rows("FETCH c")[0][1] for _ in range(2)] == [101, 102]


def test_a_take_in_a_cursor_acts_on_the_present(db, level):
    taker = db.connect(level=level)
    taker.execute("SELECT sc_stock_add('a', 1)")
    taker.execute("BEGIN; DECLARE c CURSOR FOR SELECT sc_stock_left('a'), sc_stock_take('a')")
    assert taker.value("SELECT sc_stock_take('a')")
    assert taker.rows("FETCH c") == [(1, False)]


def test_a_failed_cursor_has_no_hold_on_later_reads(hundreds):
    hundreds.execute("BEGIN; DECLARE c CURSOR FOR SELECT 1 / (i - 1) FROM generate_series(1, 2) i")
    with raises_sqlstate("22012"):
        hundreds.execute("SAVEPOINT s; FETCH c")
    hundreds.execute("ROLLBACK TO s")
    for total in range(101, 106):
        hundreds.execute("SELECT sc_increment('a')")
        assert hundreds.value("SELECT sc_total('a')") == total


def test_a_cursor_has_no_hold_on_the_statement_that_opened_it(db):
    db.execute("""CREATE FUNCTION opener(int) RETURNS int STABLE LANGUAGE plpgsql
                  AS 'DECLARE c refcursor; BEGIN OPEN c FOR SELECT 1; RETURN 0; END'""")
    rows = db.rows(
        "SELECT opener(i), sc_increment('a'), sc_total('a') FROM generate_series(1, 3) i"
    )
    assert [row[2] for row in rows] == [1, 2, 3]
