"""The upkeep worker recounts a stale tracked count, with every setting at its default."""

import re
import time

import pytest

from support import raises_sqlstate
from totals import UPKEEP

EVENTS = """
    CREATE TABLE events (day int, n int) PARTITION BY LIST (day);
    CREATE TABLE day_1 PARTITION OF events FOR VALUES IN (1);
    CREATE TABLE day_2 PARTITION OF events FOR VALUES IN (2);
    INSERT INTO events VALUES (1, 10), (2, 20), (2, 5)"""
READY = "SELECT state = 'ready' FROM sc_health WHERE counters = 'v'"
# Unlike a read or sc_health, this does not ask for the worker.
RECOUNTED = "SELECT NOT EXISTS (TABLE v_state)"
PROBLEM = "SELECT problem FROM sc_health WHERE counters = 'v'"


@pytest.fixture
def db(db):
    db.execute(f"ALTER DATABASE {db.name} SET sharded_counter.auto_repair = on")
    db.disconnect()
    return db


def wait_for_a_round(db):
    """Until the worker has come and gone.  Each look asks for it, so it cannot be missed."""
    db.wait_until(f"SELECT NOT ({READY}) AND EXISTS ({UPKEEP})")
    db.wait_until(f"SELECT NOT EXISTS ({UPKEEP})")


def stale_count(db, query, settings=None):
    """Loses day 1 to a detach, which is what pg_partman's retention does."""
    db.execute(f"CALL sc_track('v', '{query}')")
    db.connect(settings=settings).execute("ALTER TABLE events DETACH PARTITION day_1 CONCURRENTLY")


def test_it_is_on_by_default(db):
    assert (
        db.value("SELECT boot_val FROM pg_settings, sc_total('') WHERE name ~ 'auto_rep'") == "on"
    )


def test_nobody_has_to_repair_after_a_partition_goes(db):
    db.execute(EVENTS)
    stale_count(db, "SELECT sum(n) FROM events")
    db.wait_until(RECOUNTED)
    assert db.value("TABLE v") == 25


def test_the_change_can_commit_long_after_it_was_made(db):
    db.execute(f"{EVENTS}; CALL sc_track('v', 'SELECT sum(n) FROM events')")
    changer = db.connect()
    changer.execute("BEGIN; DROP TABLE day_1")
    time.sleep(4)
    changer.execute("COMMIT")
    db.wait_until(RECOUNTED)
    assert db.value("TABLE v") == 25


@pytest.mark.parametrize("asker", ["read", "sc_health"])
def test_a_request_that_was_lost_is_made_again(db, asker):
    db.execute(EVENTS)
    stale_count(db, "SELECT sum(n) FROM events", {"sharded_counter.auto_repair": "off"})
    time.sleep(1.5)
    assert db.rows(UPKEEP) == []
    if asker == "read":
        with raises_sqlstate("55000", "is stale"):
            db.execute("TABLE v")
    else:
        assert not db.value(READY)
    db.wait_until(RECOUNTED)
    assert db.value("TABLE v") == 25


def test_it_counts_as_the_owner_and_backs_off(db, owner):
    owner.execute(f"""{EVENTS}; CREATE TABLE faults ();
        CREATE FUNCTION f(n int) RETURNS int IMMUTABLE LANGUAGE plpgsql AS $$ BEGIN
            IF EXISTS (TABLE public.faults) THEN RAISE 'row % as %', n, current_user; END IF;
            RETURN n;
        END $$""")
    owner.execute("CALL sc_track('v', 'SELECT sum(f(n)) FROM events')")
    db.execute("CREATE ROLE monitor LOGIN IN ROLE pg_monitor; INSERT INTO faults DEFAULT VALUES")
    start = db.cluster.logfile.stat().st_size
    began = time.monotonic()
    owner.execute("ALTER TABLE events DETACH PARTITION day_1 CONCURRENTLY")

    def attempts():
        return len(re.findall("WARNING: +could not repair", db.cluster.log(start)))

    # Each look asks again.  The pauses are of 2 and 4 seconds at least.
    while attempts() < 3:
        db.value(PROBLEM)
        time.sleep(0.05)
    assert time.monotonic() - began > 6
    assert owner.value(PROBLEM).endswith("recounting it failed: row 20 as owner")
    assert db.connect(user="monitor").value(PROBLEM).endswith("failed with SQLSTATE P0001")

    db.execute("DELETE FROM faults")
    db.wait_until(RECOUNTED)
    assert (db.value("TABLE v"), db.value(PROBLEM)) == (25, None)


def test_it_gives_way_to_ddl(db):
    db.execute(f"""{EVENTS}; CREATE TABLE slow ();
        INSERT INTO events SELECT 2, 0 FROM generate_series(1, 300000);
        CREATE FUNCTION f(n int) RETURNS int IMMUTABLE LANGUAGE plpgsql AS $$ BEGIN
            IF EXISTS (TABLE public.slow) THEN
                PERFORM pg_sleep(0.001);
            END IF;
            RETURN n;
        END $$""")
    db.execute("CALL sc_track('v', 'SELECT sum(f(n)) FROM events')")
    db.execute("INSERT INTO slow DEFAULT VALUES")
    db.execute("ALTER TABLE events DETACH PARTITION day_1 CONCURRENTLY")
    db.wait_until(f"SELECT EXISTS ({UPKEEP} AND wait_event = 'PgSleep')")
    db.execute("SET lock_timeout = '60s'; LOCK events; DELETE FROM slow")
    db.wait_until(RECOUNTED)
    assert db.value("TABLE v") == 25


def test_it_gives_way_while_it_reads_the_counts(db):
    groups = 100_000
    db.execute(f"{EVENTS}; INSERT INTO events SELECT 1, -i FROM generate_series(4, {groups}) i")
    stale_count(db, "SELECT n, count(*) FROM events GROUP BY 1")
    recounting = f"""SELECT EXISTS (SELECT FROM pg_locks WHERE pid IN ({UPKEEP})
                     AND relation = 'v'::regclass AND mode = 'ShareUpdateExclusiveLock')"""
    read = "SELECT idx_tup_fetch FROM pg_stat_user_tables WHERE relname = 'v_buckets'"
    # The lock may be asked for too late in a round, which then finishes the recount.
    for _ in range(20):
        before = db.value(read)
        db.wait_until(f"SELECT ({recounting}) OR ({RECOUNTED})")
        db.execute("BEGIN; LOCK events; COMMIT")
        db.wait_until(f"SELECT ({read}) > {before}")
        if db.value(read) - before < groups and not db.value(RECOUNTED):
            return
        db.wait_until(READY)
        db.wait_until(f"SELECT NOT EXISTS ({UPKEEP})")  # and so has reported all that it read
        for verb in "DISABLE", "ENABLE":
            db.execute(f"ALTER TABLE events {verb} TRIGGER v_insert")
    pytest.fail("the worker read on to the end")


def test_it_leaves_a_trigger_that_was_turned_off(db):
    db.execute(EVENTS)
    stale_count(db, "SELECT sum(n) FROM events", {"sharded_counter.auto_repair": "off"})
    db.execute("ALTER TABLE events DISABLE TRIGGER v_insert")
    assert not db.value(READY)
    wait_for_a_round(db)
    assert db.rows("SELECT DISTINCT tgenabled FROM pg_trigger WHERE tgname = 'v_insert'") == [
        ("D",)
    ]

    db.execute("INSERT INTO events VALUES (2, 100); ALTER TABLE events ENABLE TRIGGER v_insert")
    db.wait_until(READY)
    assert db.value("TABLE v") == 125


def test_pg_partman_retention(db, need_extension):
    need_extension("pg_partman")
    db.execute("""
        CREATE SCHEMA partman; CREATE EXTENSION pg_partman SCHEMA partman;
        CREATE TABLE events (id int NOT NULL) PARTITION BY RANGE (id)""")
    old = db.value("SELECT extversion < '5' FROM pg_extension WHERE extname = 'pg_partman'")
    kind = "'native', " if old else ""
    db.execute(f"SELECT partman.create_parent('public.events', 'id', {kind}'10')")
    db.execute("INSERT INTO events SELECT generate_series(0, 39)")
    db.execute("CALL sc_track('v', 'SELECT count(*) FROM events')")
    db.execute("UPDATE partman.part_config SET retention = '15', retention_keep_table = false")
    db.execute("SELECT partman.run_maintenance()")
    db.wait_until(RECOUNTED)
    assert db.value("TABLE v") == db.value("SELECT count(*) FROM events") == 20


def test_recounting_does_not_turn_compaction_on(db):
    db.execute(EVENTS)
    stale_count(db, "SELECT day, count(*) FROM events GROUP BY day")
    db.wait_until(RECOUNTED)
    db.wait_until(f"SELECT NOT EXISTS ({UPKEEP})")
    assert db.rows("SELECT day, sc_rows FROM v_buckets ORDER BY 1") == [(1, 0), (2, 2)]
