"""The node that merges buckets behaves as a scan of a plain table does."""

import pytest

from sql_keys import key_type
from support import raises_sqlstate

BY_INDEX = "SET enable_seqscan = off; SET enable_bitmapscan = off"
BY_BITMAP = "SET enable_seqscan = off; SET enable_indexscan = off"
PARALLEL = (
    "SET parallel_setup_cost = 0; SET parallel_tuple_cost = 0; SET min_parallel_table_scan_size = 0"
)


@pytest.mark.parametrize("plan", [BY_INDEX, BY_BITMAP, "SET enable_indexscan = off", PARALLEL])
@pytest.mark.parametrize(
    "subquery",
    ["(SELECT max(item) FROM orders)", "(SELECT max(item) FROM orders WHERE item >= o.least)"],
)
def test_a_subquery_has_the_querys_snapshot(db, plan, subquery):
    """The counter itself is read afresh, since the statement has taken from it."""
    db.execute(f"""
        CREATE TABLE orders AS SELECT 'a' AS item;
        SELECT sc_stock_add('a', 10), sc_stock_add('b', 20);
        CREATE FUNCTION buy() RETURNS boolean LANGUAGE sql
            AS $$INSERT INTO orders VALUES ('b'); SELECT sc_stock_take('a')$$;
        CREATE FUNCTION last_item() RETURNS text STABLE LANGUAGE plpgsql AS $$BEGIN
            RETURN (SELECT (SELECT key || available FROM sc_stock WHERE key = {subquery})
                    FROM unnest('{{a}}'::text[]) o (least));
        END$$""")
    db.execute(plan)
    assert db.rows("SELECT buy(), last_item()") == [(True, "a9")]


@pytest.mark.parametrize("partitioned", [False, True])
@pytest.mark.parametrize("verb", ["DELETE FROM t_buckets", "UPDATE t_buckets SET n = 0"])
def test_current_of_is_refused(db, partitioned, verb):
    layout = "PARTITION BY LIST (k); CREATE TABLE p PARTITION OF t DEFAULT" if partitioned else ""
    db.execute(f"""CREATE TABLE t (k int PRIMARY KEY, n sc_count) {layout};
                   SELECT sc_shard('t'); INSERT INTO t VALUES (1, 1)""")
    db.execute("BEGIN; DECLARE c CURSOR FOR TABLE t; FETCH c")
    with raises_sqlstate("24000", "not a simply updatable scan"):
        db.execute(f"{verb} WHERE CURRENT OF c")


@pytest.fixture
def twins(db):
    """The counter t and the table plain, with the same rows and the same indexes"""
    db.execute("""
        CREATE TABLE plain (a bigint, b int, n bigint, PRIMARY KEY (a, b));
        CREATE TABLE t (a bigint, b int, n sc_count, PRIMARY KEY (a, b));
        INSERT INTO plain SELECT i, i % 7, i FROM generate_series(1, 3000) i;
        INSERT INTO t TABLE plain; SELECT sc_shard('t');
        CREATE FUNCTION ids(step int) RETURNS int[] STABLE LANGUAGE plpgsql
            AS 'BEGIN RETURN ARRAY(SELECT generate_series(4000, 1, -step)) || NULL::int; END';
        CREATE FUNCTION same(i int) RETURNS int STABLE LANGUAGE plpgsql AS 'BEGIN RETURN i; END';
        CREATE INDEX ON plain (n);
        SET track_functions = pl""")
    db.execute("CALL sc_create_index('t', 'n')")
    db.execute("ANALYZE")
    return db


def rows_and_calls(db, query):
    calls = "SELECT coalesce(sum(calls), 0) FROM pg_stat_xact_user_functions"
    before = db.value(calls)
    return sorted(db.rows(query)), db.value(calls) - before


@pytest.mark.parametrize("plan", [BY_INDEX, BY_BITMAP])
@pytest.mark.parametrize("pending", [False, True])
def test_an_index_condition_calls_a_function_as_on_a_plain_table(twins, plan, pending):
    twins.execute(f"{plan}; BEGIN")
    if pending:
        twins.execute("""
            INSERT INTO t SELECT i, i % 7, 1 FROM generate_series(2800, 3500) i;
            INSERT INTO plain SELECT i, i % 7, 1 FROM generate_series(2800, 3500) i
                ON CONFLICT (a, b) DO UPDATE SET n = plain.n + 1""")
    for condition in [
        "a = ANY (ids(3))",
        "a = ANY (ids(3)) AND b = ANY (ids(2))",
        "a > same(2900) AND a <= same(3100)",
        "a > ANY (ids(700))",
        "(a, b) > (same(3400), same(3))",
        "n > same(2900)",
        "n = ANY (ids(3))",
        *(["a = ANY (ids(9)) OR a > same(3490)"] if plan == BY_BITMAP else []),
    ]:
        rows, calls = rows_and_calls(twins, f"SELECT * FROM t WHERE {condition}")
        expected, most = rows_and_calls(twins, f"SELECT * FROM plain WHERE {condition}")
        assert rows == expected, condition

        # The planner calls it too, for each estimate.
        explained = f"EXPLAIN SELECT * FROM t WHERE {condition}"
        plain_explained = f"EXPLAIN SELECT * FROM plain WHERE {condition}"
        assert (
            calls - rows_and_calls(twins, explained)[1]
            == most - rows_and_calls(twins, plain_explained)[1]
        ), condition


@pytest.mark.parametrize("pending", [False, True])
def test_an_array_of_keys_takes_linear_work(db, pending):
    """Counted in calls of the key's comparison, with which the operator is written too."""
    db.execute(key_type().replace("LANGUAGE sql", "LANGUAGE sql SET jit = off"))
    db.execute("CREATE TABLE t (k tag PRIMARY KEY, n sc_count); SELECT sc_shard('t')")
    db.execute("ALTER OPERATOR = (tag, tag) SET (restrict = eqsel); SET track_functions = 'all'")
    db.execute(BY_INDEX)
    work = []
    for count in 100, 1000:
        keys = f"SELECT ROW(i::text)::tag FROM generate_series(1, {count}) i"
        db.execute(f"TRUNCATE t_buckets; BEGIN; INSERT INTO t SELECT *, 1 FROM ({keys}) s")
        db.execute("SELECT" if pending else "COMMIT; BEGIN")
        rows, calls = rows_and_calls(db, f"SELECT count(*) FROM t WHERE k = ANY (ARRAY({keys}))")
        assert rows == [(count,)]
        work.append(calls)
        db.execute("ROLLBACK")
    assert work[0] * 5 < work[1] < work[0] * 20


def test_a_pending_key_meets_what_a_partial_index_implies(db):
    db.execute("""
        CREATE TABLE t (a int, b int, n sc_count, PRIMARY KEY (a, b)); SELECT sc_shard('t');
        CREATE INDEX partial ON t_buckets (b) WHERE a % 2 = 0;
        INSERT INTO t SELECT i, i % 100, 1 FROM generate_series(1, 20000) i;
        """)
    db.execute("ANALYZE")
    query = "SELECT a FROM t WHERE b = 200 AND a % 2 = 0"
    db.execute("BEGIN; INSERT INTO t VALUES (1, 200, 1), (2, 200, 1), (4, 201, 1)")
    for plan in BY_INDEX, f"RESET enable_bitmapscan; {BY_BITMAP}":
        db.execute(plan)
        assert "partial" in str(db.rows(f"EXPLAIN {query}"))
        assert db.rows(query) == [(2,)]


@pytest.mark.parametrize("plan", [BY_INDEX, BY_BITMAP])
def test_a_scan_that_is_started_again_twice_before_it_is_read(db, plan):
    db.execute("""
        CREATE TABLE t (a int, k text, n sc_count, PRIMARY KEY (a, k)); SELECT sc_shard('t');
        CREATE INDEX ON t_buckets (k);
        INSERT INTO t SELECT i, 'k' || i, 1 FROM generate_series(1, 20000) i""")
    db.execute(f"ANALYZE; {plan}; SET app.k = 'k1'; BEGIN; INSERT INTO t VALUES (0, 'x', 1)")
    assert db.rows("""
        SELECT (SELECT sum(n) FROM t WHERE k = current_setting('app.k') AND i <> 2)
        FROM generate_series(1, 3) i""") == [(1,), (None,), (1,)]


@pytest.mark.parametrize(
    "more", ["INSERT INTO t VALUES (2, 'k2', 1)", "INSERT INTO t_buckets VALUES (2, 'k2', 1, 1)"]
)
def test_a_bitmaps_recheck_splits_no_key(db, more):
    db.execute("""
        CREATE TABLE t (a int, b text, n sc_count, PRIMARY KEY (a, b)); SELECT sc_shard('t');
        CREATE INDEX ON t_buckets USING hash (b);
        INSERT INTO t SELECT i, 'k' || i, 8 FROM generate_series(1, 20000) i""")
    db.execute(f"ANALYZE; {BY_BITMAP}; BEGIN; {more}")
    query = "SELECT * FROM t WHERE (a, n) < (2, 5) OR b = 'k3'"
    assert "BitmapOr" in str(db.rows(f"EXPLAIN {query}"))
    assert sorted(db.rows(query)) == [(1, "k1", 8), (3, "k3", 8)]
