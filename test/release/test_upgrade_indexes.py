"""Indexes on totals that a release made go on working, and its counts take the new ones."""

import pytest

from totals import indexed_rows

QUERY = "SELECT k, sum(x) AS total, max(x) AS last FROM t GROUP BY k"


@pytest.mark.parametrize("release", ["1.1"], indirect=True)
def test_an_old_index_and_an_old_max(old_db, upgrade):
    old_db.execute("""CREATE TABLE t AS SELECT i % 10 AS k, i AS x FROM generate_series(1, 30) i;
                      CREATE INDEX ON t (k, x); SELECT sc_increment('a', 2), sc_increment('b')""")
    old_db.execute("CALL sc_track('v', %s)", [QUERY])
    old_db.execute("CALL sc_create_index('v', 'total DESC')")
    old_db.execute("CALL sc_create_index('sc_counters', 'total')")
    db = upgrade(old_db)
    by_total = "TABLE v ORDER BY total DESC LIMIT 1"
    db.execute("DELETE FROM t WHERE x = 30")
    assert indexed_rows(db, by_total) == [(9, 57, 29)]
    assert indexed_rows(db, "SELECT key FROM sc_counters ORDER BY total") == [("b",), ("a",)]
    db.execute("CALL sc_create_index('v', 'last DESC')")
    db.execute("DELETE FROM t WHERE x = 29")
    assert indexed_rows(db, by_total) == [(8, 54, 28)]
    assert indexed_rows(db, "TABLE v ORDER BY last DESC LIMIT 1") == [(8, 54, 28)]
