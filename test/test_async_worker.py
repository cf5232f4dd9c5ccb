"""The worker behind sc_increment_async: signals, shutdowns and database commands."""

import time
from contextlib import suppress

import psycopg
import pytest

from async_support import (
    PRELOADED,
    UNHURRIED,
    WORKERS,
    flushed,
    locked,
    on_worker_write,
    start_worker,
    status,
    stored,
    terminate,
    wait_until_gone,
    workers,
)
from harness import HarnessError
from support import Database, concurrently, raises_sqlstate

HUNDRED_KEYS = "SELECT sc_increment_async(i::text, i) FROM generate_series(1, 100) i"
HUNDRED_TOTALS = {str(i): i for i in range(1, 101)}


def restart(db, mode="fast"):
    db.cluster.stop(mode)
    db.disconnect()
    db.cluster.start()


def other_database(db, name, options=""):
    """A database with the extension, on the same server."""
    db.execute(f"CREATE DATABASE {name} {options}")
    other = Database(db.cluster, name)
    other.execute("CREATE EXTENSION sharded_counter")
    return other


def test_workers_come_and_go_and_the_last_slot_is_shared(new_server):
    db = new_server({**PRELOADED, "max_worker_processes": 1, "max_logical_replication_workers": 0})
    with other_database(db, "second") as second:
        assert db.rows(WORKERS) == []
        pid = start_worker(db)
        with locked(db):  # which keeps that worker from being idle
            db.execute("SELECT sc_increment_async('a')")
            second.execute("SELECT sc_increment_async('a', 10), sc_increment_async('a', 20)")
            assert stored(second) == {"a": 30}
            assert second.rows("SELECT pending_keys, fallbacks FROM sc_async_status") == [(0, 2)]
        wait_until_gone(db, pid)
        assert stored(db) == {"a": 1}
        assert status(db, "last_flush") is not None
        start_worker(second)
        second.execute("SELECT sc_increment_async('a', 40)")
        assert flushed(second) == {"a": 70}


def test_shutdowns_lose_nothing_and_a_crash_repeats_nothing(new_server):
    db = new_server(UNHURRIED)
    for done, mode in enumerate(["smart", "fast"]):
        start_worker(db)
        db.execute("SELECT sc_increment_async('a')")
        assert db.value("SELECT sc_total('a')") == done
        db.disconnect()
        restart(db, mode)
    assert stored(db) == {"a": 2}

    # The holder of the lock is ended by the same signal as the worker.
    start_worker(db)
    db.connect().execute("BEGIN; LOCK sc_counters")
    db.execute("SELECT sc_increment_async('a')")
    restart(db)
    assert stored(db) == {"a": 3}

    pid = start_worker(db)
    db.execute("SELECT sc_increment_async('a')")
    terminate(db, pid)
    start_worker(db)
    db.execute("SELECT sc_increment_async('a', 100)")
    restart(db, "immediate")
    start_worker(db)
    assert stored(db) == {"a": 4}
    assert status(db, "pending_keys") == 1  # start_worker's own


def test_a_fast_shutdown_under_load_keeps_every_acknowledged_call(new_server):
    db = new_server(UNHURRIED)
    start_worker(db)

    def count(session, key):
        acknowledged = 0
        with suppress(psycopg.OperationalError):
            while True:
                session.execute("SELECT sc_increment_async(%s)", [key])
                acknowledged += 1
        return acknowledged

    def stop():
        db.wait_until("SELECT pending_keys = 9 FROM sc_async_status")
        db.cluster.stop("fast")

    sessions = {str(number): db.connect() for number in range(8)}
    *counts, _ = concurrently(*(lambda k=key: count(sessions[k], k) for key in sessions), stop)
    restart(db)
    totals = stored(db)
    for key, acknowledged in zip(sessions, counts, strict=True):
        assert totals[key] - acknowledged in (0, 1)  # one may have committed unanswered


def test_the_worker_waits_for_a_commit_that_is_under_way(new_server):
    db = new_server(
        {**UNHURRIED, "synchronous_standby_names": "absent", "synchronous_commit": "local"}
    )
    db.execute("CREATE TABLE t (); ALTER DATABASE postgres SET synchronous_commit = on")
    pid = start_worker(db)
    session = db.connect()

    def shut_down():
        db.wait_until("SELECT count(*) = 1 FROM pg_stat_activity WHERE wait_event = 'SyncRep'")
        db.execute("SELECT pg_terminate_backend(%s)", [pid])
        assert flushed(db) == {}
        db.cluster.stop("fast")

    def commit():
        with suppress(psycopg.OperationalError):
            session.execute("INSERT INTO t DEFAULT VALUES; SELECT sc_increment_async('a')")

    concurrently(commit, shut_down)
    restart(db)
    assert db.value("SELECT count(*) FROM t") == 1
    assert stored(db) == {"a": 1}


def test_what_a_shutdown_cannot_write_is_stored_afterwards_once(new_server):
    db = new_server(PRELOADED)
    with other_database(db, "second") as second:
        for each in db, second:
            start_worker(each)
            flushed(each)
            each.execute(f"BEGIN; LOCK sc_buckets; PREPARE TRANSACTION '{each.name}'")
            each.execute(HUNDRED_KEYS)
        second.execute(
            "SELECT sc_increment_async(rpad(i::text, 2000)) FROM generate_series(1, 9) i"
        )
        for mode in "fast", "smart":
            second.disconnect()
            db.disconnect()
            restart(db, mode)
            assert (status(db, "pending_keys"), status(second, "pending_keys")) == (100, 109)

        # Nothing is dropped for want of room.
        second.disconnect()
        db.cluster.stop()
        db.cluster.configure({"max_worker_processes": 1})
        with pytest.raises(HarnessError, match="Increase max_worker_processes"):
            db.cluster.start()
        db.cluster.configure({"max_worker_processes": 8})
        restart(db)

        for each in db, second:
            each.execute(f"ROLLBACK PREPARED '{each.name}'")
        assert flushed(db) == HUNDRED_TOTALS
        assert flushed(second) == HUNDRED_TOTALS | {str(i).ljust(2000): 1 for i in range(1, 10)}
    for mode in "immediate", "fast":
        restart(db, mode)
        assert flushed(db) == HUNDRED_TOTALS
    assert "dropped" not in db.cluster.log()


def test_a_copy_of_the_server_leaves_saved_increments_to_the_original(new_server):
    db = new_server(PRELOADED)
    start_worker(db)
    db.execute("BEGIN; LOCK sc_buckets; PREPARE TRANSACTION 'p'")
    db.execute("SELECT sc_increment_async('a', 7)")
    db.cluster.configure({"shared_preload_libraries": ""})
    restart(db)
    db.execute("ROLLBACK PREPARED 'p'")
    copy = new_server(PRELOADED, standby_of=db.cluster)
    db.cluster.configure(PRELOADED)
    restart(db)
    assert flushed(db) == {"a": 7}
    copy.cluster.wait_for_replay(db.cluster)
    copy.cluster.promote()
    assert flushed(copy) == {"a": 7}


def test_a_server_in_recovery_takes_up_no_saved_increments(new_server):
    """It may be a copy of the files, whose original stores them too."""
    db = new_server(PRELOADED)
    start_worker(db)
    db.execute("BEGIN; LOCK sc_buckets; PREPARE TRANSACTION 'p'")
    db.execute("SELECT sc_increment_async('a', 7)")
    db.cluster.stop()
    (db.cluster.datadir / "standby.signal").touch()
    restart(db)
    db.cluster.promote()
    db.execute("ROLLBACK PREPARED 'p'")
    assert flushed(db) == {}
    assert "dropped asynchronous increments of 7 for key 'a'" in db.cluster.log()


def test_a_worker_that_cannot_connect_keeps_its_queue(new_server):
    db = new_server(PRELOADED)
    with other_database(db, "second") as second:
        start_worker(second)
        version = db.cluster.datadir / second.value(
            "SELECT 'base/' || oid || '/PG_VERSION' FROM pg_database WHERE datname = 'second'"
        )
        on_worker_write(
            second,
            """IF NOT pg_try_advisory_xact_lock_shared(1) THEN
                   PERFORM set_config('exit_on_error', 'on', true);
                   RAISE 'doomed';
               END IF""",
        )
        second.execute("SELECT pg_advisory_lock(1)")
        version.rename(version.with_name("away"))
        second.execute("SELECT sc_increment_async('a', 7)")
        while db.cluster.log().count("is not a valid data directory") < 4:
            assert status(second, "pending_keys") > 0
            time.sleep(0.05)
        version.with_name("away").rename(version)
        second.execute("SELECT pg_advisory_unlock(1)")
        assert flushed(second) == {"a": 7}


def test_signals_and_failures_count_everything_once(new_server):
    db = new_server(PRELOADED)
    expected = dict.fromkeys(HUNDRED_TOTALS, 0)

    def count():
        db.execute(HUNDRED_KEYS)
        for key, amount in HUNDRED_TOTALS.items():
            expected[key] += amount

    # Terminated before it can write, it stays until it has.
    pid = start_worker(db)
    with locked(db):
        count()
        db.execute("SELECT pg_terminate_backend(%s)", [pid])
        impatient = db.connect(settings={"lock_timeout": "1ms"})
        with raises_sqlstate("55P03"):  # once its queue is closed, calls need the table
            while True:
                impatient.execute("SELECT sc_increment_async('', 0)")
        assert workers(db) == [pid]
    wait_until_gone(db, pid)
    assert stored(db) == expected

    # From here it stops, with some rows written, while we hold advisory lock 1.
    # If we also hold lock 2, it then dies.
    on_worker_write(
        db,
        """IF pg_current_xact_id_if_assigned() IS NOT NULL THEN
               PERFORM pg_advisory_xact_lock_shared(1);
               IF NOT pg_try_advisory_xact_lock_shared(2) THEN
                   PERFORM set_config('exit_on_error', 'on', true);
                   RAISE 'doomed';
               END IF;
           END IF""",
    )
    for signal in ("pg_cancel_backend", "pg_terminate_backend", None):
        pid = start_worker(db)
        flushed(db)
        errors = status(db, "errors")
        db.execute("SELECT pg_advisory_lock(1)")
        count()
        db.wait_until_blocked(pid)
        count()
        if signal:
            db.execute(f"SELECT {signal}(%s)", [pid])
        else:  # a FATAL error
            db.execute("SELECT pg_advisory_lock(2)")
        if signal == "pg_cancel_backend":
            db.wait_until("SELECT errors > %s FROM sc_async_status", [errors])
        db.execute("SELECT pg_advisory_unlock(1)")
        if signal != "pg_cancel_backend":
            wait_until_gone(db, pid)
        db.execute("SELECT pg_advisory_unlock_all()")
        assert flushed(db) == expected
    assert "FATAL:  doomed" in db.cluster.log()


def test_database_commands_make_the_worker_write_and_leave(new_server):
    db = new_server(UNHURRIED)
    db.execute("CREATE ROLE boss LOGIN CREATEDB")
    boss = db.connect(user="boss")

    def count_in(name):
        with Database(db.cluster, name) as other:
            start_worker(other)
            other.execute("SELECT sc_increment_async('a')")
            return other.value("SELECT sc_total('a')")

    # Not even counts that cannot be written stand in the way.
    with other_database(db, "broken", "OWNER boss") as broken:
        on_worker_write(broken, "RAISE disk_full")
        start_worker(broken)
        broken.execute("SELECT sc_increment_async('doomed', 3)")
    boss.execute("DROP DATABASE broken")

    other_database(db, "first", "OWNER boss").disconnect()
    assert count_in("first") == 0
    boss.execute("CREATE DATABASE copy TEMPLATE first")
    assert count_in("copy") == 1
    assert count_in("first") == 1
    boss.execute("ALTER DATABASE first RENAME TO renamed")
    assert count_in("renamed") == 2
    boss.execute("DROP DATABASE renamed")

    with Database(db.cluster, "copy") as copy:
        copy.connect(user="boss").execute("BEGIN; LOCK sc_counters")
        copy.connect(user="boss").execute("SELECT sc_increment_async('a')")
        boss.execute("DROP DATABASE copy WITH (FORCE)")

    while "dropped asynchronous increments of 3 for key 'doomed'" not in db.cluster.log():
        time.sleep(0.02)
    db.wait_until(f"SELECT NOT EXISTS ({WORKERS})")


def test_settings_of_the_database_do_not_reach_the_worker_but_a_reload_does(new_server):
    db = new_server(UNHURRIED)
    db.execute("CREATE ROLE nobody")
    on_worker_write(db, "RAISE LOG 'level %', current_setting('transaction_isolation')")
    for setting in (
        "role = nobody",
        "default_transaction_read_only = on",
        "default_transaction_isolation = serializable",
    ):
        db.execute(f"ALTER DATABASE postgres SET {setting}")
    start_worker(db)
    db.execute("SELECT sc_increment_async('a')")
    assert stored(db) == {}
    db.cluster.configure(PRELOADED)
    db.execute("SELECT pg_reload_conf()")  # a new connection would be nobody
    assert flushed(db) == {"a": 1}
    assert "LOG:  level read committed" in db.cluster.log()


def test_a_standby_refuses_calls_until_it_is_promoted(new_server):
    primary = new_server(PRELOADED)
    standby = new_server(standby_of=primary.cluster)
    assert status(standby, "active") is False
    with raises_sqlstate("25006"):
        standby.execute("SELECT sc_increment_async('a')")
    standby.cluster.promote()
    start_worker(standby)
    standby.execute("SELECT sc_increment_async('a')")
    assert flushed(standby) == {"a": 1}
