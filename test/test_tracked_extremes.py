"""min and max of a count whose rows can go, and functions of the whole row."""

import pytest

from support import concurrently, raises_sqlstate

TABLES = {
    "plain": "CREATE TABLE t (a int, b varchar(9), c pair, d int, x int)",
    "partitioned": """CREATE TABLE t (a int, b varchar(9), c pair, d int, x int)
                          PARTITION BY LIST (a);
                      CREATE TABLE one (x int, d int, c pair, b varchar(9), a int);
                      ALTER TABLE t ATTACH PARTITION one FOR VALUES IN (1);
                      CREATE TABLE rest PARTITION OF t DEFAULT""",
}
ROWS = """INSERT INTO t SELECT nullif(i % 3, 0), nullif(i % 2, 0)::text,
              (ARRAY[NULL, (NULL, NULL), (1, 2)]::pair[])[1 + i / 7 % 3], nullif(i % 5, 0),
              nullif(i * 37 % 101, 1)
          FROM generate_series(1, 500) i"""


@pytest.fixture(params=TABLES)
def table(request, db):
    db.execute(f"CREATE TYPE pair AS (p int, q int); {TABLES[request.param]}; {ROWS}")


def track_with_hinted_indexes(db, query):
    while True:
        try:
            db.execute("CALL sc_track('v', %s)", [query])
            return
        except Exception as error:
            assert error.diag.message_hint.startswith("Run: CREATE INDEX"), error
            db.execute(error.diag.message_hint.removeprefix("Run: "))
            assert db.value("SELECT count(*) < 20 FROM pg_indexes WHERE tablename = 't'")


def assert_equals(db, query):
    as_text = "SELECT r::text FROM ({}) r ORDER BY 1".format
    assert db.rows(as_text("TABLE v")) == db.rows(as_text(query))
    assert db.rows("SELECT sc_verify('v')") == []


@pytest.mark.parametrize(
    "query",
    [
        "SELECT min(x), max(b) FROM t",
        "SELECT 5 AS five, a, NULL::int AS nothing, max(x) FROM t GROUP BY 1, 2, 3",
        "SELECT a, max(a), max(x) - min(x) FILTER (WHERE d > 2) AS span"
        " FROM t WHERE x <> 100 GROUP BY a",
        "SELECT upper(b), c, max(-x) FROM t GROUP BY 1, c HAVING min(x) < 5",
        'SELECT a, b, c, d, min(x::text COLLATE "POSIX"), count(*) FROM t GROUP BY a, b, c, d',
    ],
)
def test_it_equals_the_query(db, table, query):
    track_with_hinted_indexes(db, query)
    for change in "DELETE FROM t WHERE x > 90 OR x < 3", "UPDATE t SET a = d, x = x + d":
        db.execute(f"BEGIN; {change}")
        assert_equals(db, query)
        db.execute("COMMIT")
    for (index,) in db.rows("SELECT indexname FROM pg_indexes WHERE tablename = 't'"):
        db.execute(f"DROP INDEX {index}")
    for change in "SELECT", "TRUNCATE t", ROWS:
        db.execute(change)
        assert_equals(db, query)


@pytest.mark.parametrize("group", ["a = 2 AND b = '1'", "a IS NULL AND b = '1'"])
def test_one_group_reads_one_row(db, table, group):
    db.execute("INSERT INTO t SELECT t.* FROM t, generate_series(1, 40)")
    db.execute("CREATE INDEX ON t (a, b, x) WHERE d > 0; ANALYZE t")
    db.execute("CALL sc_track('v', 'SELECT a, b, max(x) FROM t WHERE d > 0 GROUP BY a, b')")
    reader = db.connect()
    reader.execute("BEGIN")
    assert reader.rows(f"SELECT max FROM v WHERE {group}") == db.rows(
        f"SELECT max(x) FROM t WHERE d > 0 AND {group}"
    )
    assert (
        reader.value("""SELECT sum(seq_tup_read + idx_tup_fetch) FROM pg_stat_xact_user_tables
                           WHERE relname IN ('t', 'one', 'rest')""")
        < 100
    )


@pytest.mark.parametrize(
    "index", ["(x, a)", "(a)", "(a, d, x)", "(a, x) WHERE d > 0", "USING brin (a, x)"]
)
def test_an_index_that_cannot_find_it(db, table, index):
    db.execute(f"CREATE INDEX ON t {index}")
    with raises_sqlstate("0A000", r"CREATE INDEX ON public.t \(a, x\)"):
        db.execute("CALL sc_track('v', 'SELECT a, max(x) FROM t GROUP BY a')")


def test_an_index_in_another_order_will_do(db, table):
    query = "SELECT a, d, max(x) FROM t GROUP BY a, d"
    db.execute("CREATE INDEX ON t (d, a DESC, x DESC NULLS LAST, b)")
    db.execute("CALL sc_track('v', %s)", [query])
    assert_equals(db, query)


def test_a_whole_row_is_no_group(db, table):
    with raises_sqlstate("0A000", "GROUP BY on a whole row"):
        db.execute("CALL sc_track('v', 'SELECT count(*) FROM t GROUP BY t')")


def test_a_reader_does_not_deadlock_with_truncate(db, table):
    track_with_hinted_indexes(db, "SELECT a, max(x) FROM t GROUP BY a")
    reader, truncater = db.connect(), db.connect(settings={"lock_timeout": "1ms"})
    truncater.execute("BEGIN; LOCK t")

    def truncate_meanwhile():
        db.wait_until_blocked(reader.info.backend_pid)
        truncater.execute("TRUNCATE t; COMMIT")

    assert concurrently(lambda: reader.rows("TABLE v"), truncate_meanwhile)[0] == []


def test_its_reader_needs_no_rights_to_the_table(db, table, owner):
    track_with_hinted_indexes(db, "SELECT max(x) FROM t")
    db.execute("GRANT SELECT ON v TO owner")
    assert owner.rows("TABLE v") == [(100,)]


def test_a_function_of_the_whole_row(db, table, new_database):
    db.execute("""CREATE FUNCTION shape(r anyelement) RETURNS int IMMUTABLE LANGUAGE plpgsql
                  AS 'BEGIN RETURN length(r::text) + r.a; END'""")
    query = "SELECT shape(t), sum(x) FROM t GROUP BY 1"
    db.execute("CALL sc_track('v', %s)", [query])
    db.execute("UPDATE t SET a = d, b = 'long' WHERE x > 50; DELETE FROM t WHERE x < 9")
    assert_equals(db, query)
    for change in "ADD e int DEFAULT 1", "ALTER e TYPE text USING 'other'", "DROP e":
        db.execute(f"ALTER TABLE t {change}; {ROWS}")
        with raises_sqlstate("55000", "stale"):
            db.execute("TABLE v")
        db.execute("SELECT sc_repair('v')")
        assert_equals(db, query)
    copy = new_database(extension=False)
    copy.run("psql", "-Xq", "-vON_ERROR_STOP=1", input=db.run("pg_dump").stdout)
    copy.execute("DELETE FROM t WHERE x < 30")
    assert_equals(copy, query)


@pytest.mark.parametrize(
    "query",
    [
        "SELECT a, max(x) FROM t GROUP BY a HAVING 1000 / count(*) > 0 AND 10 / (a - 2) < 0",
        "SELECT a, 10 / (a - 2) AS ratio, max(x) / count(*) AS share FROM t GROUP BY a",
    ],
)
def test_nothing_is_worked_out_for_an_emptied_group(db, table, query):
    track_with_hinted_indexes(db, query)
    db.execute("DELETE FROM t WHERE a = 2")
    assert_equals(db, query)


def test_a_null_group_is_ordered_by_the_aggregates_type(db, need_extension):
    need_extension("citext")
    db.execute("""CREATE EXTENSION citext; CREATE TABLE t (a int, b citext COLLATE "C");
                  INSERT INTO t VALUES (NULL, 'a'), (NULL, 'B');
                  CREATE INDEX ON t (a, (b::text))""")
    query = "SELECT a, pg_catalog.max(b) FROM t GROUP BY a"
    db.execute("CALL sc_track('v', %s)", [query])
    assert_equals(db, query)
