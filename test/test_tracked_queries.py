"""Less usual queries: each is counted exactly, or refused with the reason."""

import pytest

from support import notices, raises_sqlstate

WIDE = ", ".join(f"c{i} int" for i in range(49))
TABLE = f"""CREATE TABLE t (a int, small smallint, place point, x xid, {WIDE});
            INSERT INTO t (a, small) VALUES (1, 2), (1, -7), (NULL, 3)"""


@pytest.mark.parametrize(
    ("query", "reason"),
    [
        ("SELECT count(*)", "no table"),
        ("SELECT count(*) FROM generate_series(1, 2)", "a FROM item that is no table"),
        ("SELECT count(*) FROM t TABLESAMPLE system (50)", "TABLESAMPLE"),
        ("SELECT sum(a ORDER BY a) FROM t", "ORDER BY in sum"),
        ("SELECT bit_or(a) FROM t", "aggregate bit_or"),
        ("SELECT array_agg(a ORDER BY a) FROM t", "aggregate array_agg"),
        ("SELECT n FROM (SELECT count(*) AS n FROM t) s", "no table to start from"),
        ("SELECT grouping(a) FROM t GROUP BY a", "GROUPING"),
        ("SELECT count(*) * random() FROM t", r"random\(\), which is not immutable"),
        ("SELECT a FROM t GROUP BY a HAVING now() > '2000-01-01'", "not immutable"),
        ("SELECT x FROM t GROUP BY x", "which has no order"),
        ("SELECT count(ctid) FROM t", "a system column"),
        (f"SELECT sum({WIDE.replace(' int,', ' +')[:-4]}) FROM t", "more than 48 columns"),
        ("SELECT count(*) INTO u FROM t UNION SELECT 1", "INTO"),
    ],
)
def test_refused(db, query, reason):
    db.execute(TABLE)
    with raises_sqlstate("0A000", reason):
        db.execute("CALL sc_track('v', %s)", [query])


@pytest.mark.parametrize(
    "query",
    [
        "SELECT a, sum(small), avg(small) FROM t GROUP BY a",
        "SELECT a AS bucket, count(*) AS sc_rows, count(small) AS bucket_1 FROM t GROUP BY a",
        "SELECT count(*) FROM t WHERE (a, small) > (1, 0)",
        "SELECT a, coalesce(sum(c1), 0), sum(small) / count(*) AS r, sum(small) * 0.5 AS h"
        " FROM t GROUP BY a",
        "SELECT a + count(*), 'x' AS c FROM t GROUP BY a HAVING count(*) > 1 AND sum(small) < 0",
        "SELECT count(*) FROM t GROUP BY a, small % 2",
        "SELECT count(*) + 1 FROM t HAVING sum(small) > 0",
        "SELECT count(*) + 1 FROM t HAVING sum(small) < 0",
        "SELECT 100 / count(*) FROM t GROUP BY small",
        "SELECT extract(year FROM date '2000-01-01' + a), 'year' AS unit FROM t GROUP BY 2, a",
        "SELECT normalize(a::text, NFC), 'NFC' AS form FROM t GROUP BY 2, a",
        "SELECT count(t.*), count(*) FILTER (WHERE t IS NOT NULL) AS full FROM t",
    ],
)
def test_counted(db, query):
    db.execute(TABLE)
    db.execute("""CREATE TRIGGER v_insert BEFORE UPDATE ON t
                  FOR EACH ROW EXECUTE FUNCTION suppress_redundant_updates_trigger()""")
    db.execute("CALL sc_track('v', %s)", [query])
    db.execute("INSERT INTO t SELECT * FROM t; DELETE FROM t WHERE small = 2")
    assert db.rows("TABLE v ORDER BY 1") == db.rows(f"{query} ORDER BY 1")
    assert db.rows("SELECT sc_verify('v')") == []


def test_a_temporary_name(db):
    db.execute(TABLE)
    with raises_sqlstate("0A000", "cannot be temporary"):
        db.execute("CALL sc_track('pg_temp.v', 'SELECT count(*) FROM t')")


def test_a_null_group_in_a_message(db):
    db.execute(TABLE)
    db.execute("CALL sc_track('v', 'SELECT a, count(*) FROM t GROUP BY a', true)")
    db.execute(f"INSERT INTO v_buckets VALUES (NULL, 1, {2**63 - 1})")
    with raises_sqlstate("22003", "WHERE a IS NULL"):
        db.execute("TABLE v")


def test_a_slow_backfill_reports_progress(db):
    db.execute("""
        CREATE TABLE t AS SELECT generate_series(1, 1024) AS a;
        CREATE FUNCTION slow(a int) RETURNS boolean IMMUTABLE LANGUAGE plpgsql
            AS 'BEGIN IF a = 1 THEN PERFORM pg_sleep(2); END IF; RETURN true; END'
    """)
    session = db.connect()
    seen = notices(session)
    session.execute("CALL sc_track('v', 'SELECT count(*) FROM t WHERE slow(a)')")
    assert seen == ["filling public.v: 1024 rows read"]
