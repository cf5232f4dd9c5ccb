"""A sharded table answers every query as a GROUP BY over its raw events does."""

import pytest

# Each query runs on the counter as {t}, and on a plain table of the same contents.
QUERIES = [
    "SELECT * FROM {t}",
    "SELECT count(*) FROM {t}",
    "SELECT t::text FROM {t} t",
    "SELECT min(a), max(a) FROM {t}",
    "SELECT max(b) FROM {t} WHERE a = 7",
    "SELECT max(n) FROM {t}",
    "SELECT * FROM {t} WHERE a = 7",
    "SELECT * FROM {t} WHERE 7 = a AND b = 'k2'",
    "SELECT * FROM {t} WHERE b = 'k3'",
    "SELECT * FROM {t} WHERE b = 'k3'::name AND a = 7::smallint",
    "SELECT * FROM {t} WHERE a = 7::bigint",
    "SELECT * FROM {t} WHERE a = 4294967303",
    "SELECT * FROM {t} WHERE a = 7.0 OR b LIKE 'k4%'",
    "SELECT * FROM {t} WHERE a = (SELECT 7) AND b = (SELECT NULL::text)",
    "SELECT * FROM {t} WHERE a = (SELECT max(id) - 1 FROM other)",
    "SELECT * FROM {t} WHERE a IN (33, 3, 3, 18, NULL)",
    "SELECT * FROM {t} WHERE a IN (3, 18) AND b IN ('k4', 'k1') ORDER BY a, b",
    "SELECT * FROM {t} WHERE a > 20 AND b IN ('k4', 'k1') ORDER BY a DESC, b DESC",
    "SELECT * FROM {t} WHERE a = 3 OR a = 18 AND n > 50",
    "SELECT * FROM {t} WHERE (a, b) > (12, 'k2') ORDER BY a, b LIMIT 9",
    "SELECT * FROM {t} WHERE (a, b) < (22, 'k2') ORDER BY a DESC, b DESC LIMIT 19",
    "SELECT * FROM {t} ORDER BY b, a DESC LIMIT 30",
    "SELECT a, b FROM {t} WHERE upper(b) = 'K1'",
    "SELECT a, b FROM {t} WHERE a < 5 AND b > 'k1'",
    "SELECT a FROM {t} WHERE n BETWEEN 20 AND 60 AND high IS NOT NULL",
    "SELECT a FROM {t} WHERE high IS NULL",
    "SELECT a, sum(n), max(high) FROM {t} GROUP BY a",
    "SELECT DISTINCT ON (a) a, n FROM {t} ORDER BY a, b",
    "SELECT a, sum(n) OVER (PARTITION BY a ORDER BY b) FROM {t}",
    "SELECT id, b, n FROM other JOIN {t} ON a = id",
    "SELECT id, b, n FROM other JOIN {t} ON a = id::bigint AND b = label",
    "SELECT id, a, b FROM other JOIN {t} ON n = id",
    "SELECT id, b, coalesce(n, -1) FROM other LEFT JOIN {t} ON a = id AND n > 50",
    "SELECT id, x FROM other LEFT JOIN (SELECT a, coalesce(high, 0) x FROM {t}) s ON a = id",
    "SELECT id, a, n FROM other RIGHT JOIN {t} ON a = id",
    "SELECT id, a, n FROM other FULL JOIN {t} ON a = id",
    "SELECT id FROM other WHERE EXISTS (SELECT FROM {t} WHERE a = id AND n > 90)",
    "SELECT id FROM other WHERE NOT EXISTS (SELECT FROM {t} WHERE a = id AND b = label)",
    "SELECT id FROM other WHERE id NOT IN (SELECT a FROM {t} WHERE n > 90)",
    "SELECT a, n FROM {t} WHERE a IN (SELECT id FROM other)",
    "SELECT a, n FROM {t} WHERE n > (SELECT sum(id) FROM other WHERE id < a)",
    "SELECT id, (SELECT sum(n) FROM {t} WHERE a = id) FROM other",
    "SELECT id, (SELECT sum(n) FROM {t} WHERE b = label AND a > id) FROM other",
    "SELECT id, n FROM other, LATERAL (SELECT n FROM {t} WHERE a = id ORDER BY b DESC LIMIT 2) s",
    "SELECT id, x FROM other LEFT JOIN LATERAL (SELECT n + id x FROM {t} WHERE a = id) s ON true",
    "SELECT x.a, x.n + y.n FROM {t} x JOIN {t} y USING (a, b)",
    "SELECT a, x.n, y.high FROM {t} x LEFT JOIN {t} y USING (a) WHERE x.b = 'k1'",
    "SELECT a, x.n - y.n FROM {t} x FULL JOIN plain y USING (a, b)",
    "SELECT n FROM {t} WHERE a = 3 UNION ALL SELECT n FROM {t} WHERE a = 18",
    "SELECT * FROM {t}_large WHERE a < 20",
    "SELECT * FROM {t}_large JOIN other ON a = id",
    "SELECT * FROM {t}_guarded JOIN other ON a = id WHERE b = 'k1'",
    "SELECT * FROM {t} WHERE now() IS NOT NULL AND a = 7",
    "WITH RECURSIVE r AS (SELECT 1 i UNION SELECT a + 1 FROM r JOIN {t} ON a = i) TABLE r",
]

PLANNER_SETTINGS = [
    "",
    "enable_seqscan enable_bitmapscan enable_hashjoin enable_mergejoin enable_sort",
    "enable_seqscan enable_indexscan enable_hashjoin enable_mergejoin enable_material",
    "enable_seqscan enable_bitmapscan enable_hashjoin enable_nestloop enable_hashagg",
    "enable_indexscan enable_bitmapscan enable_mergejoin enable_nestloop",
]

COLUMNS = "(a int, b text, n sc_count, high sc_max, PRIMARY KEY (a, b))"
PARTITIONS = """
    CREATE TABLE {t}_1 PARTITION OF {t} FOR VALUES FROM (MINVALUE) TO (15);
    CREATE TABLE {t}_2 (high sc_max, b text NOT NULL, n sc_count, a int NOT NULL);
    ALTER TABLE {t} ATTACH PARTITION {t}_2 FOR VALUES FROM (15) TO (MAXVALUE);
"""
VIEWS = """
    CREATE VIEW {t}_large AS SELECT a, n FROM {t} WHERE n > 50;
    CREATE VIEW {t}_guarded WITH (security_barrier) AS SELECT * FROM {t} WHERE high > 10;
"""


@pytest.fixture(params=["unpartitioned", "partitioned"])
def reader(request, db):
    """A transaction in which keys are stored in several buckets, pending, or both."""
    connection = db.connect()
    for name in ("counter", "plain"):
        if request.param == "partitioned":
            definition = f"{COLUMNS} PARTITION BY RANGE (a); {PARTITIONS.format(t=name)}"
        else:
            definition = COLUMNS
        connection.execute(f"CREATE TABLE {name} {definition}")
    connection.execute(f"""
        CREATE INDEX ON counter (b);
        CREATE INDEX ON counter (upper(b));
        CREATE INDEX ON counter (b DESC) WHERE a < 5;
        SELECT sc_shard('counter');
        {VIEWS.format(t="counter")} {VIEWS.format(t="plain")}

        SELECT setseed(0.25);
        CREATE TABLE events AS
        SELECT (random() * 35)::int AS a, 'k' || (random() * 5)::int AS b,
               (random() * 60)::int AS n, nullif(i % 3, 0) * i AS high, i
        FROM generate_series(1, 500) i;
        INSERT INTO plain SELECT a, b, sum(n), max(high) FROM events GROUP BY a, b;
        INSERT INTO counter_buckets SELECT * FROM events WHERE i <= 350;
        CREATE TABLE other AS
        SELECT nullif(id, 2) AS id, 'k' || id % 5 AS label FROM generate_series(-1, 36, 3) id;
    """)
    connection.execute("VACUUM ANALYZE counter_buckets, plain, other")
    connection.execute("""
        SET enable_partitionwise_join = on;
        SET enable_partitionwise_aggregate = on;
        BEGIN;
        INSERT INTO counter SELECT a, b, n, high FROM events WHERE i > 350;
    """)
    return connection


def answer(connection, query):
    rows = connection.rows(query)
    return rows if "ORDER BY" in query.rsplit(")", 1)[-1] else sorted(rows, key=repr)


def disable(connection, names):
    everything = {name for names in PLANNER_SETTINGS for name in names.split()}
    connection.execute(
        "".join(f"SET {name} = {name not in names.split()};" for name in sorted(everything))
    )


def test_queries(reader):
    expected = {query: answer(reader, query.format(t="plain")) for query in QUERIES}
    assert sum(not rows for rows in expected.values()) == 2  # those that ask for nothing
    plans = ""
    for names in PLANNER_SETTINGS:
        disable(reader, names)
        for query, rows in expected.items():
            statement = query.format(t="counter")
            assert answer(reader, statement) == rows, f"{statement}, without {names}"
            plans += "".join(line for (line,) in reader.rows(f"EXPLAIN (COSTS OFF) {statement}"))
    for node in (
        *("Seq Scan on counter", "Bitmap Heap Scan on counter", "Index Scan Backward"),
        *("_b_idx", "_upper_idx", "Nested Loop", "Merge Join", "Hash Full Join", "SubPlan"),
    ):
        assert node in plans

    # With nothing pending any more, and with parallel plans made free
    disable(reader, "")
    reader.execute("""COMMIT; SET parallel_setup_cost = 0; SET parallel_tuple_cost = 0;
                      SET min_parallel_table_scan_size = 0""")
    for query, rows in expected.items():
        assert answer(reader, query.format(t="counter")) == rows, query


def test_cursors_and_generic_plans(reader):
    reader.execute("""
        SET plan_cache_mode = force_generic_plan;
        PREPARE one (int) AS SELECT sum(n) FROM counter WHERE a = $1;
    """)
    for a, total in reader.rows("SELECT a, sum(n) FROM plain GROUP BY a"):
        assert reader.value(f"EXECUTE one({a})") == total

    rows = reader.rows("SELECT * FROM plain ORDER BY a, b")
    reader.execute("DECLARE c SCROLL CURSOR WITH HOLD FOR SELECT * FROM counter ORDER BY a, b")
    assert reader.rows("FETCH 10 FROM c") == rows[:10]

    # The cursor does not see this, and the statement does not read its own rows.
    reader.execute("INSERT INTO counter SELECT * FROM counter")
    assert reader.rows("FETCH BACKWARD 3 FROM c") == rows[8:5:-1]
    assert reader.rows("FETCH 100 FROM c") == rows[7:107]
    reader.execute("COMMIT")
    assert reader.rows("FETCH ALL FROM c") == rows[107:]
    assert reader.rows("SELECT a, b, n / 2, high FROM counter ORDER BY a, b") == rows


@pytest.mark.parametrize("reader", ["partitioned"], indirect=True)
def test_joins_are_partitionwise_and_pruned(reader):
    def plan(query):
        return [line.strip(" ->") for (line,) in reader.rows(f"EXPLAIN (COSTS OFF) {query}")]

    disable(reader, "enable_mergejoin enable_nestloop")
    assert plan("SELECT * FROM counter JOIN plain USING (a, b)").count("Hash Join") == 2
    assert "counter_2" not in "".join(plan("SELECT * FROM counter WHERE a = 7"))
