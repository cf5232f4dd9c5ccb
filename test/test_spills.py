"""Every operation that can leave memory, at a size at which it does."""

import pytest

from spills import LEAST_MEMORY, SPILL_AND_UNDO
from support import notices, raises_sqlstate

KEYS = 12_000
SERIES = f"generate_series(1, {KEYS}) i"
PAGE = "'page:/' || repeat('x', hashint4(i) & 63) || i"


@pytest.fixture
def small(db):
    """A connection with the least memory.  spills(), which is added to it, runs a statement."""
    connection = db.connect(settings={**LEAST_MEMORY, "log_temp_files": 0})
    connection.execute("SET client_min_messages = log")
    seen = notices(connection)

    def spills(statement):
        """Runs a statement that must have used a temporary file, and returns its cursor."""
        seen.clear()
        cursor = connection.execute(statement)
        assert any(notice.startswith("temporary file") for notice in seen), statement
        return cursor

    connection.spills = spills
    return connection


def test_compacting_100_000_keys_with_default_settings(db):
    db.execute(f"""INSERT INTO sc_buckets SELECT {PAGE}, b, 1
                   FROM generate_series(1, 100000) i, generate_series(0, 1) b""")
    db.execute("CALL sc_compact()")
    assert db.rows("SELECT count(*), sum(total) FROM sc_buckets") == [(100_000, 200_000)]


@pytest.mark.parametrize("call", ["CALL sc_compact()", "BEGIN; CALL sc_compact(); COMMIT"])
def test_compacting_every_kind(db, small, call):
    rows = f"FROM {SERIES}, generate_series(0, 1) b"
    db.execute("CREATE TABLE t (k text)")
    db.execute("CALL sc_track('v', 'SELECT k, count(*) FROM t GROUP BY k')")
    db.execute(f"""
        CREATE TABLE m (k text PRIMARY KEY, total sc_sum, stats sc_stats); SELECT sc_shard('m');
        INSERT INTO m_buckets SELECT {PAGE}, 0.5, 3, b {rows};
        INSERT INTO sc_stock_buckets SELECT {PAGE}, b, 1 {rows};
        INSERT INTO v_buckets SELECT {PAGE}, b, CASE b WHEN 0 THEN 1 ELSE -(i % 2) END {rows}
    """)
    small.spills(call)
    assert db.rows("SELECT count(*), sum(total), sc_avg(sc_merge(stats)) FROM m_buckets") == [
        (KEYS, KEYS, 3)
    ]
    assert db.rows("SELECT count(*), sum(available) FROM sc_stock_buckets") == [(KEYS, 2 * KEYS)]
    assert db.rows("SELECT count(*), sum(sc_rows) FROM v_buckets") == [(KEYS // 2, KEYS // 2)]


def test_ddl_on_a_sharded_table(db, small):
    fill = f"INSERT INTO m SELECT {PAGE}, 1 FROM {SERIES}"
    db.execute("CREATE TABLE m (k text PRIMARY KEY, n sc_count); SELECT sc_shard('m')")
    small.spills(f"{fill}; SELECT sc_add_column('m', 'high', 'sc_max'); {fill}")
    db.execute(f"INSERT INTO m_buckets (k, n, bucket) SELECT {PAGE}, 1, 999 FROM {SERIES}")
    small.spills(f"{fill}; SELECT sc_unshard('m')")
    assert db.rows("SELECT n, count(*) FROM m GROUP BY n") == [(4, KEYS)]


@pytest.mark.parametrize("inserts_only", [False, True])
def test_tracking(db, small, inserts_only):
    fill = f"INSERT INTO t SELECT {PAGE}, i FROM {SERIES}"
    db.execute(f"CREATE TABLE t (k text, x numeric); {fill}; {fill}")
    small.spills(f"CALL sc_track('v', 'SELECT k, sum(x) FROM t GROUP BY k', {inserts_only})")
    small.spills(fill)
    assert db.rows("TABLE v ORDER BY k") == db.rows("TABLE v_query ORDER BY k")
    if not inserts_only:
        db.execute("UPDATE v_buckets SET sum = sum + 1 WHERE k LIKE '%0'")
        assert small.spills("SELECT count(*) FROM sc_verify('v')").fetchone() == (KEYS // 10,)
        assert small.spills("SELECT sc_repair('v')").fetchone() == (KEYS // 10,)
        small.spills("DELETE FROM t")
        assert db.rows("TABLE v") == []


def test_stock(db, small):
    small.spills(f"""
        SELECT count(sc_stock_add({PAGE}, 3)) FROM {SERIES};
        SELECT count(sc_stock_add({PAGE}, 1)) FROM {SERIES};
        SELECT 1 / bool_and(sc_stock_take({PAGE}, 3) AND NOT sc_stock_take({PAGE}, 2))::int
        FROM {SERIES}
    """)
    assert db.rows("SELECT available, count(*) FROM sc_stock GROUP BY 1") == [(1, KEYS)]


def test_delete(db, small):
    db.execute(f"INSERT INTO sc_counters (key) SELECT {PAGE} FROM {SERIES}")
    removed = small.spills(f"""
        INSERT INTO sc_counters (key) SELECT {PAGE} FROM {SERIES};
        WITH gone AS (DELETE FROM sc_counters RETURNING total) SELECT sum(total) FROM gone
    """)
    assert removed.nextset() and removed.fetchone() == (2 * KEYS,)
    assert db.rows("TABLE sc_buckets") == []


def test_many_partitions(db, small):
    db.execute("CREATE TABLE m (k int PRIMARY KEY, n sc_count) PARTITION BY HASH (k)")
    for i in range(40):
        db.execute(f"CREATE TABLE m{i} PARTITION OF m FOR VALUES WITH (MODULUS 40, REMAINDER {i})")
    db.execute("SELECT sc_shard('m'); CREATE TABLE seen (n numeric)")
    fill = f"INSERT INTO m SELECT i, 1 FROM {SERIES};"
    small.spills(
        f"{fill * 4} INSERT INTO seen SELECT sum((SELECT n FROM m WHERE k = i)) FROM {SERIES}"
    )
    assert db.rows("SELECT (TABLE seen), sum(n) FROM m") == [(4 * KEYS, 4 * KEYS)]


@pytest.fixture
def pairs(small):
    small.execute(f"""
        CREATE TABLE m (a int, b text, n sc_count, PRIMARY KEY (a, b)); SELECT sc_shard('m');
        BEGIN; INSERT INTO m SELECT i, lpad(({KEYS} - i)::text, 100, '0'), 1 FROM {SERIES}
    """)
    return small


def probes(connection, condition):
    value = "lpad(i::text, 100, '0')"
    inner = f"SELECT sum(n) FROM m WHERE {condition.format(value)}"
    return connection.value(f"SELECT sum(({inner})) FROM generate_series(0, 1999) i")


@pytest.mark.parametrize(
    "condition", ["b = {}", "b BETWEEN {0} AND {0}", "b IN ({}, '')", "b = {} OR a = 12000 - i"]
)
def test_a_key_index(pairs, condition):
    assert probes(pairs, condition) == 2000
    indexes = (
        "SELECT count(*) - 1 FROM pg_backend_memory_contexts WHERE name = 'sharded_counter pending'"
    )
    assert pairs.value(indexes) == 1
    more = f"INSERT INTO m SELECT -i, lpad((i - 1)::text, 100, '0'), 10 FROM {SERIES}"
    pairs.execute(f"SAVEPOINT s; {more}")
    assert probes(pairs, condition) == 22_000
    pairs.execute("ROLLBACK TO s")
    assert probes(pairs, condition) == 2000
    pairs.execute(more)
    assert probes(pairs, condition) == 22_000


@pytest.mark.parametrize("order", ["ASC", "DESC"])
def test_a_long_list(pairs, order):
    keys = pairs.rows(f"""SELECT a FROM m WHERE a = ANY (ARRAY(SELECT i / 2 FROM {SERIES}))
                          ORDER BY a {order}, b {order}""")
    assert keys == sorted(((a,) for a in range(1, KEYS // 2 + 1)), reverse=order == "DESC")


# Runs are merged once searching them has cost as much as that does.
READ_UNTIL_MERGED = "SELECT DISTINCT sc_total(left('ab', i / i)) FROM generate_series(1, 300) i"


def test_a_failed_merge_of_runs_loses_nothing(small):
    small.execute("BEGIN")
    for _ in range(6):
        small.execute(f"SELECT sc_increment('a'); {SPILL_AND_UNDO}")
    small.execute("SAVEPOINT s; SET LOCAL temp_file_limit = 1")
    with raises_sqlstate("53400"):
        small.execute(READ_UNTIL_MERGED)
    small.execute("ROLLBACK TO s")
    assert small.rows(READ_UNTIL_MERGED) == [(6,)]


def test_runs_that_overflow_only_on_the_way(db, small):
    small.execute("BEGIN")
    for delta in (2**63 - 1, 2**63 - 1, 5, 1 - 2**63, 1 - 2**63):
        small.execute(f"SELECT sc_increment('a', {delta}); {SPILL_AND_UNDO}")
    assert small.rows(READ_UNTIL_MERGED) == [(5,)]
    small.execute("COMMIT")
    assert db.rows("SELECT key, total FROM sc_counters") == [("a", 5)]
