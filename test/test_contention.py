"""Named counters under load: exact, never waiting, never aborting, draining exactly."""

import time
from functools import partial

import psycopg
import pytest

from support import concurrently, meanwhile, pgbench

ONE_BUCKET = {"sharded_counter.buckets": 1}
HOT_KEY = "SELECT sc_increment('hot');"


def waits(db):
    """The waits for a row or a claim that the server has logged in this database."""
    return [
        line
        for line in db.cluster.log().splitlines()
        if f" {db.name} LOG:" in line and "still waiting" in line and "extension of" not in line
    ]


@pytest.mark.parametrize("settings", [{}, ONE_BUCKET], ids=["default", "one_bucket"])
def test_shuffled_keys_never_wait_or_fail(db, level, settings):
    script = "\n".join(
        ["BEGIN;"] + ["\\set k random(1, 5)\nSELECT sc_increment(:k::text);"] * 5 + ["COMMIT;"]
    )
    # log_lock_waits reports whatever outlasts deadlock_timeout.
    settings = {**settings, "deadlock_timeout": "1ms"}
    committed = pgbench(db, script, clients=32, transactions=60, level=level, settings=settings)
    assert db.value("SELECT sum(total) FROM sc_counters") == 5 * committed
    assert waits(db) == []


def test_increments_never_wait_for_resets_or_compaction(db, level):
    # These two may wait, and for long if a writer is kept off the processor.
    resetter, compactor = (db.connect(settings={"log_lock_waits": "off"}) for _ in range(2))
    removed = []

    def slow_reset():
        with resetter.transaction():
            removed.append(resetter.value("SELECT sc_reset('hot')"))
            time.sleep(0.01)

    load = partial(pgbench, db, HOT_KEY, clients=8, transactions=600, level=level)
    committed, _, _ = meanwhile(
        lambda: load(settings={"deadlock_timeout": "1ms"}, until=lambda: any(removed)),
        slow_reset,
        lambda: compactor.execute("CALL sc_compact()"),
    )
    assert sum(removed) + db.value("SELECT sc_total('hot')") == committed
    assert waits(db) == []


def test_every_snapshot_agrees_with_a_ledger(db, level):
    db.execute("CREATE TABLE ledger (key text, delta bigint)")
    script = r"""
        \set k random(1, 3)
        \set delta random(-5, 20)
        BEGIN;
        SELECT sc_increment(:k::text, :delta);
        INSERT INTO ledger VALUES (:k, :delta);
        SAVEPOINT s;
        INSERT INTO sc_counters (key, total) VALUES (:k, 1000);
        INSERT INTO ledger VALUES (:k, 1000);
        \if :delta % 2 = 0
            ROLLBACK TO s;
        \endif
        \if :delta % 5 = 0
            ROLLBACK;
        \else
            COMMIT;
        \endif
    """
    differences = """
        SELECT key, expected, total, sc_total(key)
        FROM (SELECT key, sum(delta) AS expected FROM ledger GROUP BY key) AS l
        FULL JOIN sc_counters USING (key)
        WHERE expected IS DISTINCT FROM total OR total <> sc_total(key)
    """
    checker, compactor = db.connect(), db.connect()
    checks = []
    load = partial(pgbench, db, script, clients=16, transactions=150, level=level)
    meanwhile(
        lambda: load(until=lambda: len(checks) > 1),
        lambda: checks.append(checker.rows(differences)),
        lambda: compactor.execute("CALL sc_compact()"),
    )
    assert [rows for rows in checks if rows] == []
    assert db.rows(differences) == []
    assert db.value("SELECT count(*) FROM sc_counters") == 3


@pytest.mark.parametrize(
    "upkeep",
    [
        "VACUUM (FREEZE) sc_buckets",
        "VACUUM FULL sc_buckets",
        "REINDEX TABLE CONCURRENTLY sc_buckets",
    ],
    ids=["vacuum", "vacuum_full", "reindex"],
)
def test_upkeep_beside_writers_loses_nothing(db, upkeep):
    keeper, reader = db.connect(), db.connect()
    committed, _, totals = meanwhile(
        lambda: pgbench(db, HOT_KEY, clients=4, transactions=500),
        lambda: keeper.execute(upkeep),
        lambda: reader.value("SELECT sc_total('hot')"),
    )
    assert totals == sorted(totals)
    assert db.value("SELECT sc_total('hot')") == committed


def test_increment_after_every_bucket_changed(db, level):
    settings = {"sharded_counter.buckets": 4}
    late = db.connect(level=level, settings=settings)
    late.execute("BEGIN")
    late.execute("SELECT 1")
    committed = pgbench(db, HOT_KEY, clients=4, transactions=100, settings=settings)
    db.execute("""
        INSERT INTO sc_buckets SELECT 'hot', b, 1, now() FROM generate_series(0, 3) AS b
        ON CONFLICT (key, bucket) DO UPDATE SET total = sc_buckets.total + 1
    """)
    late.execute(HOT_KEY)
    late.execute("COMMIT")
    assert db.value("SELECT sc_total('hot')") == committed + 4 + 1


@pytest.mark.parametrize("settings", [{}, ONE_BUCKET], ids=["default", "one_bucket"])
def test_open_and_prepared_increments_hold_nobody_up(db, level, settings):
    db.execute(HOT_KEY)
    left_open = db.connect(level=level, settings=settings)
    left_open.execute(f"BEGIN; {HOT_KEY}")
    writer = db.connect(level=level, settings={**settings, "lock_timeout": "100ms"})
    for number in range(20):
        writer.execute(f"BEGIN; {HOT_KEY} PREPARE TRANSACTION 'held {number}'")
    for _ in range(200):
        writer.execute(HOT_KEY)
    assert db.value("SELECT sc_total('hot')") == 201

    left_open.execute("COMMIT")
    for number in range(20):
        db.execute(f"{'COMMIT' if number < 15 else 'ROLLBACK'} PREPARED 'held {number}'")
    assert db.value("SELECT sc_total('hot')") == 201 + 1 + 15


RESET = "SELECT sc_reset('hot')"
DELETE = """
    WITH removed AS (DELETE FROM sc_counters WHERE key = 'hot' RETURNING total)
    SELECT coalesce(sum(total), 0) FROM removed
"""


@pytest.mark.parametrize("drain", [RESET, DELETE], ids=["reset", "delete"])
def test_draining_a_hot_key_succeeds_at_read_committed(db, drain):
    drainer = db.connect()
    removed = []

    def drained_twice():
        return sum(amount > 0 for amount in removed) > 1

    committed, _ = meanwhile(
        lambda: pgbench(db, HOT_KEY, clients=8, transactions=600, until=drained_twice),
        lambda: removed.append(drainer.value(drain)),
    )
    assert sum(removed) + db.value("SELECT sc_total('hot')") == committed


@pytest.mark.parametrize(
    "drains", [(RESET, RESET), (RESET, DELETE), (DELETE, DELETE)], ids=["resets", "both", "deletes"]
)
def test_racing_drains_remove_exactly_what_they_return(db, level, drains):
    def drain(connection, statement):
        try:
            return connection.value(statement)
        except psycopg.errors.SerializationFailure:
            return 0

    compactor = db.connect()
    committed, first, second, _ = meanwhile(
        lambda: pgbench(db, HOT_KEY, clients=4, transactions=800),
        *(partial(drain, db.connect(level=level), statement) for statement in drains),
        lambda: compactor.execute("CALL sc_compact()"),
    )
    assert min(first + second) >= 0
    assert sum(first + second) + db.value("SELECT sc_total('hot')") == committed


def test_serializable_limit_check_never_overshoots(db):
    limits = range(1, 61)

    def admit(connection):
        """Add to each limit's key for as long as it is under the limit."""
        admitted = 0
        for limit in limits:
            while True:
                try:
                    with connection.transaction():
                        if connection.value("SELECT sc_total(%s)", [str(limit)]) >= limit % 6 + 1:
                            break
                        connection.execute("SELECT sc_increment(%s)", [str(limit)])
                    admitted += 1
                except psycopg.errors.SerializationFailure:
                    pass
        return admitted

    # These rewrite the rows, at a level that takes no part in conflict detection.
    compactor, rewriter = db.connect(), db.connect()
    admitted, _, _ = meanwhile(
        lambda: concurrently(*(partial(admit, db.connect(level="serializable")) for _ in range(6))),
        lambda: compactor.execute("CALL sc_compact()"),
        lambda: rewriter.execute("SELECT sc_increment(key, 0) FROM sc_counters"),
    )
    totals = dict(db.rows("SELECT key::int, total FROM sc_counters"))
    assert totals == {limit: limit % 6 + 1 for limit in limits}
    assert sum(admitted) == sum(totals.values())


@pytest.mark.parametrize(
    "statement",
    [
        "SELECT FROM sc_buckets FOR UPDATE",
        "SELECT FROM sc_buckets FOR KEY SHARE",
        "UPDATE sc_buckets SET total = total",
        "DELETE FROM sc_buckets",
        "INSERT INTO sc_buckets SELECT 'hot', b, 0, now() FROM generate_series(1, 8) AS b",
    ],
    ids=["lock", "share", "update", "delete", "insert"],
)
def test_increments_step_around_rows_held_by_hand(db, statement):
    db.execute(HOT_KEY)
    holder = db.connect()
    holder.execute(f"BEGIN; {statement}")
    writer = db.connect(settings={"sharded_counter.buckets": 8, "lock_timeout": "100ms"})
    for _ in range(50):
        writer.execute(HOT_KEY)
    holder.execute("ROLLBACK")
    assert db.value("SELECT sc_total('hot')") == 51


def test_wide_transactions_never_wait_or_fail(db, level):
    """Enough keys at once for batched writes, which could be planned to lock more."""
    script = "SELECT count(sc_increment(i::text)) FROM generate_series(1, 100) AS i;"
    settings = {"deadlock_timeout": "1ms", "enable_tidscan": "off", "enable_nestloop": "off"}
    committed = pgbench(db, script, clients=8, transactions=40, level=level, settings=settings)
    assert db.rows("SELECT total, count(*) FROM sc_counters GROUP BY total") == [(committed, 100)]
    assert waits(db) == []


def test_a_width_past_the_setting_shrinks_again(db):
    writer = db.connect(settings={"sharded_counter.buckets": 1})
    db.execute("INSERT INTO sc_buckets SELECT 'a', generate_series(0, 3), 0")
    db.execute("BEGIN; SELECT FROM sc_buckets FOR UPDATE")
    writer.execute("SELECT sc_increment('a')")
    db.execute("COMMIT")
    writer.execute(
        "DO $$BEGIN FOR i IN 1..600 LOOP PERFORM sc_increment('a'); COMMIT; END LOOP; END$$"
    )
    first = "SELECT total FROM sc_buckets WHERE bucket = 0"
    before = db.value(first)
    writer.execute(
        "DO $$BEGIN FOR i IN 1..50 LOOP PERFORM sc_increment('a'); COMMIT; END LOOP; END$$"
    )
    assert db.value(first) == before + 50
