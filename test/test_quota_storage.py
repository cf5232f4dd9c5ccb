"""The rows of quotas through crashes, copies, upkeep and changes by hand."""

import pytest

from async_support import wait_until_gone
from quotas import (
    IMPATIENT,
    NO_WORKER,
    begin,
    expire,
    left,
    reserve,
    settle,
    shown,
    stored,
    take,
)
from support import raises_sqlstate
from totals import UPKEEP, upkeep_workers


def test_prepared_and_committed_takes_survive_a_crash(new_server):
    db = new_server()
    held = reserve(db, 10)
    for amount, end in (20, "PREPARE TRANSACTION 'kept'"), (30, "PREPARE TRANSACTION 'undone'"):
        other = begin(db)
        other.execute("SAVEPOINT s")
        take(other, amount)
        other.execute(end)
    take(begin(db), 40)
    assert left(db) == 0
    db.execute("CHECKPOINT")
    db.cluster.crash()
    db.cluster.start()
    db.disconnect()

    assert take(db.connect(settings=IMPATIENT)).remaining == 39
    db.execute("COMMIT PREPARED 'kept'")
    db.execute("ROLLBACK PREPARED 'undone'")
    assert settle(db, held, 4)
    assert (left(db), shown(db)) == (75, [(25, 0)])


def test_a_standby_shows_quotas_and_takes_over(new_server):
    db = new_server(NO_WORKER)
    take(db, 1)
    reserve(db, 50)
    expire(db)
    held = reserve(db, 20)
    standby = new_server(standby_of=db.cluster)
    standby.cluster.wait_for_replay(db.cluster)
    assert shown(standby) == [(1, 20)]
    assert left(standby) == 79
    with raises_sqlstate("25006"):
        take(standby)
    standby.cluster.promote()
    assert settle(standby, held, 9)
    assert left(standby) == 90


def test_a_dump_keeps_use_and_reservations(db, new_database):
    take(db, 1)
    held = reserve(db, 20)
    copy = new_database(extension=False)
    copy.run("psql", "-Xq", "-vON_ERROR_STOP=1", input=db.run("pg_dump").stdout)
    assert shown(copy) == [(1, 20)]
    assert settle(copy, held, 9)
    assert left(copy) == 90


def test_a_node_counts_what_has_arrived_and_changes_only_its_own(new_server):
    db = new_server(NO_WORKER)
    other = db.connect(settings={"sharded_counter.node_id": 2})
    take(other, 10)
    held = reserve(other, 20)
    assert take(db, 1).remaining == 69
    with raises_sqlstate("55000", match="another node"):
        settle(db, held, 5)
    with raises_sqlstate("55000", match="another node"):
        db.execute("DELETE FROM sc_quotas")
    expire(db)
    db.execute("CALL sc_compact()")
    assert (left(db), stored(db)) == (89, (2, 1))
    assert settle(other, held, 5)
    assert shown(db) == [(16, 0)]


def test_the_worker_removes_what_lapses_and_then_leaves(db):
    take(db, 5)
    reserve(db, 7, expires_after="1 s")
    db.execute("SELECT sc_quota_take(i::text, 1, '1 s') FROM generate_series(1, 2500) i")
    db.wait_until(f"SELECT EXISTS ({UPKEEP})")
    (pid,) = upkeep_workers(db)
    db.wait_until("SELECT count(DISTINCT key) = 1 AND sum(reserved) = 0 FROM sc_quota_buckets")
    wait_until_gone(db, pid)
    assert left(db) == 95

    db.execute("DELETE FROM sc_quotas")
    db.wait_until("SELECT count(*) = 0 FROM sc_quota_buckets")


def test_the_worker_removes_what_a_late_settlement_wrote(db):
    held = reserve(db, 7, period="3 s", expires_after="1 ms", origin=db.value("SELECT now()"))
    db.wait_until("SELECT count(*) = 0 FROM sc_quota_buckets")
    take(db, key="brief", period="1 ms")  # its sweep finds nothing else to come back for
    db.wait_until("SELECT count(*) = 0 FROM sc_quota_buckets")
    assert settle(db, held, 5)
    db.wait_until("SELECT count(*) = 0 FROM sc_quota_buckets")


def test_any_call_after_a_restart_brings_the_worker_back(new_server):
    db = new_server(NO_WORKER)
    take(db, key="brief", period="1 ms")
    db.cluster.configure({"max_worker_processes": 2})
    db.cluster.restart()
    db.disconnect()
    assert not take(db, 101).allowed
    db.wait_until("SELECT count(*) = 0 FROM sc_quota_buckets")


@pytest.mark.parametrize(
    "change",
    [
        "ALTER TABLE sc_quota_reservations ALTER amount TYPE text",
        "ALTER TABLE sc_quota_reservations DROP COLUMN node",
        "ALTER TABLE sc_quota_reservations RENAME TO other",
        "ALTER TABLE sc_quota_reservations ALTER period DROP NOT NULL;"
        "UPDATE sc_quota_reservations SET period = NULL",
        "UPDATE sc_quota_reservations SET expires_at = 'infinity'",
        "ALTER TABLE sc_quota_reservations DROP CONSTRAINT sc_quota_reservations_pkey",
    ],
)
def test_an_altered_table_of_reservations_is_an_error(db, change):
    held = reserve(db, 5)
    db.execute(change)
    with raises_sqlstate("55000", match="sc_quota_reservations.* missing or was altered"):
        settle(db, held, 1)


@pytest.mark.parametrize("slices", ["{}", "{1,2}", "{{1,NULL}}", "{" + "{1,2}," * 32 + "{1,2}}"])
def test_altered_slices_are_an_error_until_they_are_null(db, slices):
    take(db)
    db.execute("UPDATE sc_quota_buckets SET slices = %s", [slices])
    with raises_sqlstate("55000", match="Set it to null"):
        take(db)
    db.execute("UPDATE sc_quota_buckets SET slices = NULL")
    assert take(db, sliding=True).remaining == 98


def test_no_other_table_can_be_linked_as_quotas(db, owner):
    owner.execute("""
        CREATE TABLE mine (key text COLLATE "C", period interval, monthly boolean,
            origin timestamptz, bucket integer, resets_at sc_latest NOT NULL,
            a sc_count NOT NULL, b sc_count NOT NULL, c sc_count NOT NULL, d sc_count NOT NULL,
            PRIMARY KEY (key, period, monthly, origin, bucket));
        CREATE VIEW forged AS SELECT * FROM mine WHERE _sc_per_key(bucket, ARRAY[]::regprocedure[])
    """)
    with raises_sqlstate("42P16", match='form of a "quota" counter'):
        owner.execute("""
            CREATE CONSTRAINT TRIGGER sc_counter AFTER DELETE ON mine FROM forged
            FOR EACH ROW WHEN (false) EXECUTE FUNCTION _sc_link('quota'); TABLE forged""")


def test_a_tenant_resets_only_what_its_barrier_view_shows(db, owner):
    for key in "mine", "theirs":
        reserve(db, 5, key=key)
    db.execute("""CREATE VIEW own WITH (security_barrier) AS
                  SELECT * FROM sc_quotas WHERE key = 'mine' AND reserved > 0;
                  GRANT SELECT, DELETE ON own TO owner""")
    assert owner.rows("DELETE FROM own RETURNING key, reserved") == [("mine", 5)]
    assert db.rows("SELECT key FROM sc_quotas") == [("theirs",)]
