"""A statement that reads a counter and also changes it sees only totals that have existed."""

import pytest

from support import concurrently, raises_sqlstate

FUNCTIONS = """
    CREATE FUNCTION pause() RETURNS text RETURN pg_advisory_xact_lock(1)::text;
    CREATE FUNCTION run(statement text) RETURNS text LANGUAGE plpgsql
        AS $$BEGIN EXECUTE statement; RETURN ''; END$$;
    CREATE FUNCTION by_view() RETURNS bigint STABLE LANGUAGE plpgsql
        AS $$BEGIN RETURN (SELECT total FROM sc_counters WHERE key = 'a'); END$$
"""
WRITE_EARLY = "run('ALTER TABLE sc_buckets SET (fillfactor = 90)')"


@pytest.fixture
def hundred(db):
    db.execute(
        f"{FUNCTIONS}; INSERT INTO sc_buckets VALUES ('a', 0, 100, now()), ('a', 1, 0, now())"
    )
    return db


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("SELECT pause(), sc_reset('a'), sc_total('a')", ("", 101, 0)),
        ("SELECT pause(), run('CALL sc_compact()'), sc_total('a'), by_view()", ("", "", 101, 101)),
        ("DELETE FROM sc_counters WHERE pause() = '' RETURNING total, sc_total(key)", (100, 1)),
    ],
)
def test_after_another_transactions_increment(hundred, query, expected):
    reader, writer = hundred.connect(), hundred.connect()
    writer.execute("SELECT pg_advisory_lock(1)")

    def increment():
        hundred.wait_until_blocked(reader.info.backend_pid)
        writer.execute("SELECT sc_increment('a')")
        writer.execute("SELECT pg_advisory_unlock(1)")

    assert concurrently(lambda: reader.rows(query), increment)[0] == [expected]


@pytest.mark.parametrize(("change", "after"), [("sc_reset('a')", None), (WRITE_EARLY, 105)])
def test_stable_function_with_a_pending_delta(hundred, change, after):
    hundred.execute("BEGIN; SELECT sc_increment('a', 5)")
    ((first, _, second),) = hundred.rows(f"SELECT by_view(), {change}, by_view()")
    assert (first, second) == (105, after)


def test_a_change_leaves_other_counters_in_the_snapshot(hundred):
    reader, writer = hundred.connect(), hundred.connect()
    writer.execute("SELECT sc_stock_add('k', 1)")
    reader.execute("BEGIN; DECLARE c CURSOR FOR SELECT sc_total('a')")
    writer.execute("SELECT sc_increment('a')")
    assert reader.value("SELECT sc_stock_take('k')")
    assert reader.value("FETCH c") == 100


@pytest.fixture(params=["stored", "pending"])
def halves(db, request):
    db.execute("CREATE TABLE t (k integer PRIMARY KEY, n sc_count); SELECT sc_shard('t')")
    if request.param == "pending":
        db.execute("BEGIN")
    db.execute("INSERT INTO t VALUES (1, 100)")
    return db


def test_a_join_deletes_a_key_once(halves):
    inserted = halves.rows("""
        WITH gone AS (DELETE FROM t USING (VALUES (1), (1)) twice (k) WHERE t.k = twice.k
                      RETURNING t.*)
        INSERT INTO t SELECT k, n / 2 FROM gone RETURNING *
    """)
    assert inserted == halves.rows("TABLE t") == [(1, 50)]


def test_a_delete_keeps_what_its_statement_inserts(db):
    db.execute("""
        CREATE TABLE t (k integer PRIMARY KEY, high sc_max, stats sc_stats); SELECT sc_shard('t');
        INSERT INTO t VALUES (1, 5, 5), (2, 9, 9)
    """)
    read = "SELECT k, high, sc_avg(stats) FROM t ORDER BY k"
    db.execute(
        "WITH d AS (DELETE FROM t RETURNING *) INSERT INTO t SELECT k + 1, high, stats FROM d"
    )
    assert db.rows(read) == [(2, 5, 5), (3, 9, 9)]

    replace = "WITH d AS (DELETE FROM t WHERE k = 3) INSERT INTO t VALUES (3, 1, 1)"
    db.execute(f"BEGIN; {replace}")
    assert db.rows(read) == [(2, 5, 5), (3, 1, 1)]
    with raises_sqlstate("27000", "already changed by the current command"):
        db.execute(replace)


@pytest.mark.parametrize("earlier", ["", "INSERT INTO jobs VALUES (5, 'other')"])
def test_a_recheck_does_not_see_its_own_statements_deltas(db, earlier):
    db.execute("CREATE TABLE jobs (id, state, seen) AS SELECT generate_series(1, 4), 'new', 0")
    db.execute("CALL sc_track('v', 'SELECT state, count(*) FROM jobs GROUP BY state')")
    update = """UPDATE jobs j SET state = 'done',
                seen = (SELECT count FROM v WHERE v.state = j.state)
                WHERE id < 5 RETURNING seen"""
    assert rechecked(db, f"BEGIN; {earlier}", update) == [(4,)] * 4


def test_a_recheck_does_not_see_its_own_statements_reset(hundred):
    hundred.execute("CREATE TABLE jobs AS SELECT i AS id, 0 AS seen FROM generate_series(1, 4) i")
    update = """UPDATE jobs
                SET seen = (SELECT total FROM sc_counters WHERE key = left('ab', id / id))
                WHERE sc_reset('a') >= 0 RETURNING seen"""
    assert rechecked(hundred, "BEGIN", update) == [(100,)] * 4


def rechecked(db, start, update):
    """The update's rows, where it has had to wait for another of job 4."""
    first, second = db.connect(), db.connect()
    first.execute("BEGIN; UPDATE jobs SET seen = -1 WHERE id = 4")
    second.execute(start)

    def commit():
        db.wait_until_blocked(second.info.backend_pid)
        first.execute("COMMIT")

    return concurrently(lambda: second.rows(update), commit)[0]
