"""The way out that an error of tracking gives does work."""

import pytest

from tracked import failure_of, follow_hint


@pytest.fixture
def t(db):
    db.execute("""CREATE TABLE t (k int, x int, tags text[], created_at timestamptz);
                  INSERT INTO t VALUES (1, 1, '{a,b}', now()), (1, 2000000000, '{a}', now()),
                      (1, 4, NULL, now() - interval '9 days'), (1, NULL, '{a}', now()),
                      (2, 7, '{}', now())""")
    return db


def refusal(db, query):
    failure = failure_of(db, f"CALL sc_track('v', $${query}$$)")
    return failure.message_primary, failure.message_hint


@pytest.mark.parametrize(
    "aggregate", ["stddev", "stddev_samp", "stddev_pop", "variance", "var_samp", "var_pop"]
)
def test_a_spread_is_built_from_sums(t, aggregate):
    query = "SELECT k, {} AS spread FROM t GROUP BY k".format
    formula = refusal(t, query(f"{aggregate}(x)"))[1].removeprefix("Write it as: ")
    t.execute("CALL sc_track('v', %s)", [query(formula)])
    rounded = "SELECT k, spread::real FROM ({}) q ORDER BY k".format
    assert t.rows(rounded("TABLE v")) == t.rows(rounded(query(f"{aggregate}(x)")))


@pytest.mark.parametrize("aggregate", ["bool_or", "bool_and", "every"])
def test_a_truth_is_built_from_a_count(db, aggregate):
    db.execute("""CREATE TABLE t (k int, x bool);
                  INSERT INTO t VALUES (1, true), (2, false), (3, true), (3, false)""")
    query = "SELECT k, {} FROM t GROUP BY k".format
    formula = refusal(db, query(f"{aggregate}(x)"))[1].removeprefix("Write it as: ")
    db.execute("CALL sc_track('v', %s)", [query(formula)])
    assert db.rows("TABLE v ORDER BY k") == db.rows(query(f"{aggregate}(x)") + " ORDER BY k")


def test_a_median_is_read_from_counts_by_value(t):
    median = "SELECT percentile_cont(0.5) WITHIN GROUP (ORDER BY x) FROM"
    assert "Add the value to GROUP BY" in refusal(t, f"{median} t")[1]
    t.execute("CALL sc_track('v', 'SELECT x, count(*) FROM t GROUP BY x')")
    assert t.value(f"{median} v, generate_series(1, count)") == t.value(f"{median} t") == 5.5


def test_a_set_returning_function_goes_into_from(t):
    hint = refusal(t, "SELECT unnest(tags), count(*) FROM t GROUP BY 1")[1]
    clause = hint.partition("as in: ")[2].replace("posts", "t")
    t.execute("CALL sc_track('v', %s)", [f"SELECT tag, count(*) {clause} GROUP BY 1"])
    assert t.rows("TABLE v ORDER BY 1") == [("a", 3), ("b", 1)]


@pytest.mark.parametrize("kind", ["timestamptz", "timestamp", "date"])
@pytest.mark.parametrize(
    ("query", "rows"),
    [
        ("SELECT count(*) FROM t WHERE created_at > now() - interval '7 days'", [(4,)]),
        ("SELECT count(*) FROM t WHERE created_at > current_date + 7", [(0,)]),
        (
            "SELECT k, count(*) AS n, sum(k) FROM t WHERE x < 9 AND created_at > current_date - 7"
            " AND created_at < current_date + 7 GROUP BY k",
            [(1, 1, 1), (2, 1, 2)],
        ),
        (
            "SELECT tag, count(*) FROM t, unnest(tags) tag"
            " WHERE current_timestamp - created_at < '7 days' GROUP BY 1",
            [("a", 3), ("b", 1)],
        ),
    ],
)
def test_a_recent_span_is_a_view_over_counts_by_day(t, kind, query, rows):
    t.execute(f"ALTER TABLE t ALTER created_at TYPE {kind}")
    assert "a condition on" in refusal(t, query)[0]
    follow_hint(t, f"CALL sc_track('v', $${query}$$)")
    assert t.rows("TABLE v ORDER BY 1") == t.rows(f"{query} ORDER BY 1") == rows


def test_a_recent_average_is_read_from_counts_by_day(t):
    query = "SELECT avg(k) FROM t WHERE created_at > now() - interval '7 days'"
    hint = refusal(t, query)[1]
    assert hint.startswith("The result would change with no row written")
    day = hint.partition("as in ")[2].partition(", and")[0]
    t.execute(
        "CALL sc_track('v', %s)", [f"SELECT {day} AS day, sum(k), count(k) FROM t GROUP BY 1"]
    )
    recent = "SELECT sum(sum) / sum(count) FROM v WHERE day > current_date - 7"
    assert t.value(recent) == t.value(query) == 1.25


@pytest.mark.parametrize("inserts_only", [False, True])
@pytest.mark.parametrize("old", ["text", "varchar(9)"])
@pytest.mark.parametrize("test", ["= 'paid'", "IN ('paid', 'sent')", "NOT IN ('new', 'sent')"])
def test_a_column_becomes_an_enum(db, test, old, inserts_only):
    db.execute(f"""CREATE TYPE state AS ENUM ('new', 'paid', 'sent'); CREATE TABLE t (state {old});
                   INSERT INTO t VALUES ('new'), ('paid')""")
    db.execute(
        "CALL sc_track('v', %s, %s)", [f"SELECT count(*) FROM t WHERE state {test}", inserts_only]
    )
    follow_hint(db, "ALTER TABLE t ALTER state TYPE state USING state::state")
    db.execute("INSERT INTO t VALUES ('new'), ('paid')")
    assert db.value("TABLE v") == 2


def test_a_query_that_no_longer_fits_is_asked_for(db):
    db.execute("CREATE TABLE t (s text); INSERT INTO t VALUES ('12')")
    db.execute("CALL sc_track('v', 'SELECT sum(length(s)) FROM t')")
    db.execute("SELECT sc_suspend('v'); ALTER TABLE t ALTER s TYPE int USING s::int")
    assert failure_of(db, "CALL sc_retrack('v')").message_hint.startswith("Give sc_retrack a query")
    assert db.rows("SELECT problem, remedy FROM sc_health WHERE problem IS NOT NULL") == [
        ("it is suspended, and sc_retrack needs a query for the new types", None)
    ]
    db.execute("CALL sc_retrack('v', 'SELECT sum(s) FROM t')")
    assert db.value("TABLE v") == 12
