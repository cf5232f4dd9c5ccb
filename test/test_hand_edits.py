"""A statement run by hand on a bucket table, between a writer's probe and its write."""

import pytest

from support import concurrently, raises_sqlstate

# Our own statements are the only ones here that run with enable_seqscan off.
GATE = """
    CREATE FUNCTION gate(key text) RETURNS boolean LANGUAGE plpgsql AS $$
    BEGIN
        IF current_setting('enable_seqscan') = 'off' THEN
            PERFORM pg_advisory_xact_lock_shared(1);
        END IF;
        RETURN true;
    END $$;
    ALTER TABLE sc_buckets ADD CHECK (gate(key));
    ALTER TABLE sc_stock_buckets ADD CHECK (gate(key))
"""


def interrupted(db, statement, edit):
    """The statement's result, where the edit commits just before its first UPDATE."""
    db.execute(f"{GATE}; SELECT pg_advisory_lock(1)")
    writer = db.connect()

    def slip_in():
        db.wait_until_blocked(writer.info.backend_pid)
        db.execute(edit)
        db.execute("SELECT pg_advisory_unlock(1)")

    return concurrently(lambda: writer.execute(statement), slip_in)[0]


@pytest.mark.parametrize("keys", [1, 5], ids=["alone", "batch"])
@pytest.mark.parametrize(
    ("edit", "total"), [("UPDATE sc_buckets SET total = 100", 101), ("DELETE FROM sc_buckets", 1)]
)
def test_an_increment_is_written_again(db, keys, edit, total):
    add = f"SELECT sc_increment(i::text) FROM generate_series(1, {keys}) i"
    db.execute(add)
    interrupted(db, add, f"{edit} WHERE key = '{keys}'")
    assert [n for (n,) in db.rows("SELECT total FROM sc_counters ORDER BY key")] == [
        *[2] * (keys - 1),
        total,
    ]


@pytest.mark.parametrize(
    ("rows", "statement", "left"),
    [
        ([0], "SELECT sc_stock_add('a', 3)", 13),
        ([5], "SELECT sc_stock_take('a', 3)", 12),
        ([2, 2], "SELECT sc_stock_take('a', 3)", 11),
    ],
    ids=["add", "take", "gather"],
)
def test_stock_is_moved_again(db, rows, statement, left):
    db.execute(
        """INSERT INTO sc_stock_buckets
           SELECT 'a', i - 1, units FROM unnest(%s::int[]) WITH ORDINALITY r (units, i)""",
        [rows],
    )
    edit = "UPDATE sc_stock_buckets SET available = available + 10 WHERE bucket = 0"
    interrupted(db, statement, edit)
    assert db.value("SELECT sc_stock_left('a')") == left


def test_a_sweep_of_stock_gives_up(db):
    db.execute("INSERT INTO sc_stock_buckets VALUES ('a', 0, 1), ('a', 1, 1)")
    edit = "UPDATE sc_stock_buckets SET available = 11 WHERE bucket = 0"
    with raises_sqlstate("40001"):
        interrupted(db, "CALL sc_compact()", edit)
    assert db.value("SELECT sc_stock_left('a')") == 12
