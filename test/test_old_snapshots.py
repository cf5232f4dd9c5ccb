"""What a snapshot sees of rows that were changed around the counter's own rules."""

import pytest

from support import raises_sqlstate
from totals import WITH_INDEX, uses_index

SCORES = """
    CREATE TABLE t (k int PRIMARY KEY, n sc_count, note sc_sum) {};
    SELECT sc_shard('t');
    INSERT INTO t_buckets VALUES (1, 2, 7::numeric ^ 9000, 0), (1, 3, 0, 1), (2, 8, 0, 0)"""
PARTITIONED = "PARTITION BY LIST (k); CREATE TABLE rest PARTITION OF t DEFAULT"
READ = "SELECT k, n FROM t ORDER BY k"
OLD_LEVELS = ["repeatable read", "serializable"]


@pytest.mark.parametrize("partitioning", ["", PARTITIONED], ids=["plain", "partitioned"])
@pytest.mark.parametrize("again", [False, True])
def test_a_snapshot_from_before_unsharding(db, partitioning, again):
    db.execute(SCORES.format(partitioning))
    loaded, fresh = (db.connect(level=level) for level in OLD_LEVELS)
    loaded.execute("BEGIN; SELECT sc_total('')")
    fresh.execute("BEGIN; SELECT")
    db.execute("SELECT sc_unshard('t')" + "; SELECT sc_shard('t')" * again)

    with raises_sqlstate("40001"):
        loaded.execute(READ)
    loaded.execute("ROLLBACK")
    assert loaded.rows(READ) == [(1, 5), (2, 8)]
    if not again:
        assert fresh.rows(READ) == [(1, 5), (2, 8)]
        assert fresh.value("SELECT note = 7::numeric ^ 9000 FROM t WHERE k = 1")


@pytest.mark.parametrize(
    "change", ["VACUUM FULL t_buckets", "SELECT sc_add_column('t', 'm', 'sc_max')"]
)
def test_other_changes_leave_an_old_snapshot_alone(db, change):
    db.execute(SCORES.format(""))
    reader = db.connect(level="repeatable read")
    reader.execute("BEGIN; SELECT sc_total('')")
    db.execute("INSERT INTO t VALUES (1, 100)")
    db.execute(change)
    assert reader.rows(READ) == [(1, 5), (2, 8)]


@pytest.mark.parametrize("also", ["", "INSERT INTO t VALUES (1, 0)", "INSERT INTO t VALUES (2, 0)"])
def test_a_row_inserted_by_hand_beside_one_that_has_gone(db, also):
    db.execute("""CREATE TABLE t (k int PRIMARY KEY, n sc_count); SELECT sc_shard('t');
                  INSERT INTO t VALUES (1, 5), (2, 8), (3, 1)""")
    db.execute("CALL sc_create_index('t', 'n')")
    session = db.connect(level="repeatable read")
    session.execute(f"{WITH_INDEX}; COMMIT; BEGIN; SELECT")
    db.execute("DELETE FROM t WHERE k = 1")
    session.execute(f"INSERT INTO t_buckets VALUES (1, 6, 0), (4, 2, 0); {also}")
    for query, expected in [
        ("TABLE t ORDER BY n DESC", [(1, 11), (2, 8), (4, 2), (3, 1)]),
        ("SELECT * FROM t WHERE n = 11", [(1, 11)]),
        ("SELECT * FROM t WHERE n = 5", []),
    ]:
        assert uses_index(session, query)
        assert session.rows(query) == expected
