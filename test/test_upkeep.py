"""The upkeep worker: when it comes and goes, what it leaves alone, and whom it gives way to."""

import random
import re
import time
from contextlib import suppress

import pytest
from psycopg.errors import DeadlockDetected

from async_support import wait_until_gone
from harness import Cluster
from support import Database, concurrently, meanwhile, pgbench
from totals import UPKEEP, WITH_INDEX, indexed_rows, spread, upkeep_workers

INDEX = "CALL sc_create_index('sc_counters', 'total DESC')"
TOP = "SELECT key, total FROM sc_counters ORDER BY total DESC LIMIT 1"
SETTLED = "SELECT count(*) = 0 FROM sc_buckets WHERE bucket <> 0"
ADD = "SELECT sc_increment('a')"


def wait_for_worker(db):
    db.wait_until(f"SELECT EXISTS ({UPKEEP})")
    return upkeep_workers(db)[0]


def ask_for_worker(db):
    with db.connect() as reader:
        reader.execute(f"{WITH_INDEX}; {TOP}")


def unsettle(db, keys):
    db.execute(f"""INSERT INTO sc_buckets SELECT i, b, 1, now()
                   FROM generate_series(1, {keys}) i, generate_series(0, 1) b""")


def test_it_settles_keys_and_then_leaves(db):
    db.execute(INDEX)
    pid = wait_for_worker(db)
    committed = pgbench(db, f"{ADD};", clients=16, transactions=200)
    db.wait_until(SETTLED)
    assert db.rows("SELECT total FROM sc_buckets") == [(committed,)]
    wait_until_gone(db, pid)

    spread(db, ADD)
    db.wait_until(SETTLED)
    assert indexed_rows(db, TOP) == [("a", committed + 2)]


def test_it_starts_only_for_those_who_use_it(new_server):
    db = new_server({"log_min_messages": "debug1"})
    spread(db, ADD)
    db.execute("TABLE sc_counters")
    assert "sharded_counter upkeep" not in db.cluster.log()

    # A query that meets unsettled keys asks for it, as a writer does.
    db.execute(INDEX)
    db.cluster.restart()
    db.disconnect()
    unsettle(db, 3)
    db.execute("UPDATE sc_buckets SET total = 5 WHERE key = 'a'")
    assert indexed_rows(db, TOP) == [("a", 5)]
    db.wait_until(SETTLED)


def test_without_a_worker_results_stay_exact(new_server):
    db = new_server({"max_worker_processes": 0})
    db.execute(INDEX)
    spread(db, ADD, times=3)
    assert indexed_rows(db, TOP) == [("a", 3)]
    assert not db.value(SETTLED)
    db.execute("CALL sc_compact()")
    assert db.value(SETTLED)


@pytest.mark.parametrize("verb", ["cancel", "terminate"])
def test_stopped_in_the_middle_it_loses_nothing(db, verb):
    db.execute(INDEX)
    unsettle(db, 30_000)
    ask_for_worker(db)
    pid = wait_for_worker(db)
    db.wait_until("SELECT count(*) < 30000 FROM sc_buckets WHERE bucket <> 0")
    db.execute(f"SELECT pg_{verb}_backend(%s)", [pid])
    while not db.value(SETTLED):
        assert db.rows("SELECT total, count(*) FROM sc_counters GROUP BY 1") == [(2, 30_000)]
        assert indexed_rows(db, "SELECT total FROM sc_counters ORDER BY total LIMIT 1") == [(2,)]
    assert db.rows("SELECT total, count(*) FROM sc_buckets GROUP BY 1") == [(2, 30_000)]


def compact_every(db, interval):
    db.execute(f"ALTER DATABASE {db.name} SET sharded_counter.compact_interval = '{interval}'")
    db.disconnect()


def wait_for_survey(db):
    """A database's first use has the worker look at every table."""
    spread(db, "SELECT sc_increment('old')")
    db.wait_until(SETTLED)
    db.wait_until(f"SELECT NOT EXISTS ({UPKEEP})")


def test_storage_levels_off_with_nothing_scheduled(installation):
    with Cluster(installation, {"max_prepared_transactions": 2, "fsync": False}) as cluster:
        cluster.start()
        with Database(cluster, "postgres") as db:
            db.execute("CREATE EXTENSION sharded_counter; CREATE TABLE jobs (batch int)")
            db.execute("CALL sc_track('v', 'SELECT batch, count(*) FROM jobs GROUP BY 1')")
            db.execute("INSERT INTO jobs SELECT generate_series(0, 5000)")
            db.execute("DELETE FROM jobs WHERE batch > 0; SELECT sc_stock_add('seat', 1000)")
            db.execute("SELECT sc_stock_take('seat', 1000)")
            spread(db, ADD)
            db.wait_until("""SELECT (SELECT count(*) FROM v_buckets) = 1
                                AND (SELECT count(*) FROM sc_buckets) = 1
                                AND (SELECT count(*) FROM sc_stock_buckets) = 1""")
            assert db.rows("SELECT *, sc_total('a'), sc_stock_left('seat') FROM v") == [
                (0, 1, 2, 0)
            ]
            db.wait_until(f"SELECT NOT EXISTS ({UPKEEP})")


def test_a_key_is_compacted_only_once_it_is_quiet(db):
    compact_every(db, "1s")
    writer = db.connect()
    rows = "SELECT count(*) FROM sc_buckets WHERE key = %s"
    was_kept_busy = False
    while not was_kept_busy:  # a busy machine can keep the writer away for a whole interval
        db.execute("DELETE FROM sc_buckets")
        times = [time.monotonic()] * 2
        spread(db, "SELECT sc_increment('quiet'), sc_increment('hot')")
        while db.value(rows, ["quiet"]) > 1:
            writer.execute("UPDATE sc_buckets SET total = total WHERE key = 'hot'")
            times.append(time.monotonic())
        hot_rows = db.value(rows, ["hot"])
        times.append(time.monotonic())
        was_kept_busy = all(end - start < 1 for start, end in zip(times, times[2:], strict=False))
    assert hot_rows == 2
    db.wait_until(SETTLED)
    assert db.rows("SELECT total FROM sc_buckets") == [(2,), (2,)]


def test_it_reads_only_the_tables_that_were_left_untidy(db):
    compact_every(db, "1s")
    db.execute("CREATE TABLE cold (k int PRIMARY KEY, n sc_count); SELECT sc_shard('cold')")
    wait_for_survey(db)
    db.execute("INSERT INTO cold_buckets VALUES (1, 1, 0), (1, 1, 1)")
    db.execute("CREATE TABLE hot (k int PRIMARY KEY, n sc_count); SELECT sc_shard('hot')")
    db.execute("INSERT INTO cold VALUES (2, 1)")
    spread(db, "INSERT INTO hot VALUES (1, 1)")
    db.wait_until("SELECT count(*) = 1 FROM hot_buckets")
    db.wait_until(f"SELECT NOT EXISTS ({UPKEEP})")
    assert db.value("SELECT count(*) FROM cold_buckets") == 3


def test_a_busy_table_does_not_keep_it_reading_the_others(db):
    compact_every(db, "1s")
    for name in "cold", "hot":
        db.execute(
            f"CREATE TABLE {name} (k int PRIMARY KEY, n sc_count); SELECT sc_shard('{name}')"
        )
    db.execute("INSERT INTO hot VALUES (1, 1)")
    spread(db, "INSERT INTO cold VALUES (1, 1)")
    # With the first bucket taken, each write to the key leaves a spare row.
    db.connect().execute("BEGIN; SELECT FROM hot_buckets FOR UPDATE")
    writer = db.connect()

    def write_for_rounds(rounds):
        for _ in range(rounds):
            writer.execute("INSERT INTO hot_buckets VALUES (2, 1, 1)")
            while db.value("SELECT count(*) FROM hot_buckets WHERE (k, bucket) = (2, 1)"):
                writer.execute("INSERT INTO hot VALUES (1, 1)")
                time.sleep(0.02)

    write_for_rounds(4)
    assert db.value("SELECT count(*) FROM cold_buckets") == 1
    db.execute("INSERT INTO cold_buckets VALUES (1, 1, 1)")
    write_for_rounds(2)
    assert db.value("SELECT count(*) FROM cold_buckets") == 2


def test_a_locked_table_does_not_keep_it_reading_the_others(db):
    compact_every(db, "1s")
    db.execute("CREATE TABLE held (k int PRIMARY KEY, n sc_count); SELECT sc_shard('held')")
    wait_for_survey(db)
    rollbacks = "SELECT xact_rollback FROM pg_stat_database WHERE datname = current_database()"
    holder = db.connect()
    while holder.value("SELECT count(*) FROM held_buckets") < 2:  # the worker may get there first
        holder.rollback()
        spread(db, f"{ADD}; INSERT INTO held VALUES (1, 1)")
        holder.execute("BEGIN; LOCK held_buckets")
    db.wait_until(SETTLED)
    db.wait_until(f"SELECT ({rollbacks}) > {db.value(rollbacks) + 2}")
    db.execute("INSERT INTO sc_buckets VALUES ('a', 1, 1)")
    db.wait_until(f"SELECT ({rollbacks}) > {db.value(rollbacks) + 2}")
    assert not db.value(SETTLED)
    holder.execute("COMMIT")
    db.wait_until("SELECT count(*) = 1 FROM held_buckets")


def test_it_compacts_what_was_left_before_a_restart(new_server):
    db = new_server()
    db.execute("CREATE TABLE jobs (batch int); SELECT sc_quota_take('q', 5, '1 day')")
    db.execute("CALL sc_track('v', 'SELECT batch, count(*) FROM jobs GROUP BY 1')")
    db.execute("INSERT INTO jobs VALUES (1), (2)")
    db.execute("DELETE FROM jobs WHERE batch = 2")
    spread(db, ADD)
    db.execute("ALTER SYSTEM SET sharded_counter.compact_interval = 1")
    db.cluster.restart()
    db.disconnect()
    assert db.value("SELECT sc_total('a')") == 2
    db.wait_until("SELECT (SELECT count(*) FROM v_buckets) + count(*) = 2 FROM sc_buckets")
    db.wait_until(f"SELECT NOT EXISTS ({UPKEEP})")
    assert "WARNING" not in db.cluster.log()


def test_a_key_that_was_in_use_is_compacted_later(db):
    compact_every(db, "1s")
    wait_for_survey(db)
    holder = db.connect()
    spread(db, "SELECT sc_increment('a'), sc_increment('b')")
    holder.execute("BEGIN; SELECT FROM sc_buckets WHERE key = 'a' AND bucket = 0 FOR UPDATE")
    db.wait_until("SELECT count(*) = 1 FROM sc_buckets WHERE key = 'b'")
    time.sleep(3)
    holder.execute("COMMIT")
    db.wait_until(SETTLED)


def test_it_does_not_wait_for_a_long_interval(db):
    compact_every(db, "1h")
    spread(db, ADD)
    time.sleep(1.5)
    assert (upkeep_workers(db), db.value(SETTLED)) == ([], False)


def test_few_workers_wait(new_server):
    first = new_server({"sharded_counter.compact_interval": "5min", "max_worker_processes": 4})
    first.execute("CREATE DATABASE second")
    spread(first, ADD)
    first.wait_until(f"SELECT EXISTS ({UPKEEP} AND wait_event = 'Extension')")  # at its post
    with Database(first.cluster, "second") as second:
        second.execute("CREATE EXTENSION sharded_counter")
        spread(second, ADD)
        second.wait_until(f"SELECT NOT EXISTS ({UPKEEP})")
        time.sleep(0.5)
        second.wait_until(f"SELECT NOT EXISTS ({UPKEEP})")
    assert len(upkeep_workers(first)) == 1


def test_it_does_not_fail_a_long_delete(db):
    compact_every(db, "1s")
    db.execute("""
        CREATE TABLE gate ();
        CREATE FUNCTION gated() RETURNS boolean LANGUAGE plpgsql AS $$ BEGIN
            WHILE NOT EXISTS (TABLE gate) LOOP PERFORM pg_sleep(0.01); END LOOP;
            RETURN true;
        END $$;
        INSERT INTO sc_buckets VALUES ('a', 0, 1), ('a', 1, 1)""")
    drainer = db.connect()
    rollbacks = "SELECT xact_rollback FROM pg_stat_database WHERE datname = current_database()"

    def let_the_worker_try():
        db.wait_until("SELECT EXISTS (SELECT FROM pg_stat_activity WHERE wait_event = 'PgSleep')")
        spread(db, "SELECT sc_increment('b')")
        db.wait_until(f"SELECT ({rollbacks}) > 0 OR ({SETTLED})")
        db.execute("INSERT INTO gate DEFAULT VALUES")

    drain = "DELETE FROM sc_counters WHERE gated() RETURNING key, total"
    assert concurrently(lambda: drainer.rows(drain), let_the_worker_try)[0] == [("a", 2)]
    db.wait_until(SETTLED)


# These take their snapshot before they are planned, which held() puts off.
HELD = """CREATE FUNCTION held() RETURNS boolean IMMUTABLE LANGUAGE plpgsql
          AS $$ BEGIN PERFORM pg_advisory_xact_lock_shared(1); RETURN true; END $$"""
DRAINS = {
    "read": """CREATE TABLE drained AS
               WITH d AS (DELETE FROM sc_counters WHERE held() RETURNING total) TABLE d""",
    "unread": """CREATE TABLE drained AS WITH d AS (DELETE FROM sc_counters WHERE held())
                 SELECT sc_total('a') AS total""",
}


@pytest.mark.parametrize("drain", DRAINS)
def test_it_does_not_fail_a_delete_that_has_only_its_snapshot_yet(db, drain):
    compact_every(db, "1s")
    db.execute(f"{HELD}; SELECT pg_advisory_lock(1)")
    drainer = db.connect()
    drainer.execute("INSERT INTO sc_buckets VALUES ('a', 0, 1), ('a', 1, 1)")

    def let_the_worker_compact():
        db.wait_until_blocked(drainer.info.backend_pid)
        spread(db, ADD)
        db.wait_until(SETTLED)
        db.execute("SELECT pg_advisory_unlock(1)")

    concurrently(lambda: drainer.execute(DRAINS[drain]), let_the_worker_compact)
    assert db.rows("SELECT total, sc_total('a') FROM drained") == [(4, 0)]


def test_it_fails_nobody_at_read_committed(db):
    compact_every(db, "1s")
    db.execute("SELECT sc_stock_add('seat', 100000)")
    drainer, buyer = db.connect(), db.connect()
    drain = "DELETE FROM sc_counters WHERE key = %s RETURNING total"
    keys = 50

    def write_in_bursts():
        for _ in range(4):
            spread(db, f"SELECT sc_increment(k::text) FROM generate_series(1, {keys}) k")
            db.wait_until(SETTLED)

    def drain_one():
        time.sleep(0.1)
        return sum(total for (total,) in drainer.rows(drain, [str(random.randint(1, keys))]))

    _, drained, sold = meanwhile(
        write_in_bursts, drain_one, lambda: buyer.value("SELECT sc_stock_take('seat', 1)")
    )
    assert db.value("SELECT coalesce(sum(total), 0) FROM sc_counters") + sum(drained) == 8 * keys
    assert db.value("SELECT sc_stock_left('seat')") + sum(sold) == 100000


def test_a_rule_sees_what_its_delete_removes(db):
    db.execute(f"""SELECT pg_advisory_lock(1); {ADD};
        CREATE TABLE log (total bigint CHECK (pg_advisory_xact_lock_shared(1) IS NOT NULL));
        CREATE VIEW logged AS TABLE sc_counters;
        CREATE RULE logs AS ON DELETE TO logged DO ALSO INSERT INTO log VALUES (old.total)""")
    drainer = db.connect()

    def add_between_the_two():
        db.wait_until_blocked(drainer.info.backend_pid)
        db.execute("SELECT sc_increment('b', 10)")
        db.execute("SELECT pg_advisory_unlock(1)")

    # A function's statement keeps one snapshot for all that rules make of it.
    drain = "DO $$ BEGIN DELETE FROM logged; END $$"
    concurrently(lambda: drainer.execute(drain), add_between_the_two)
    assert db.rows("SELECT total, sc_total('b') FROM log") == [(1, 10)]


def test_a_broken_counter_stops_no_other(db):
    db.execute("""
        CREATE FUNCTION fails(a int, b int) RETURNS int STRICT RETURN a / 0;
        CREATE AGGREGATE sc_merge(int) (sfunc = fails, stype = int);
        CREATE TABLE broken (k int PRIMARY KEY, n int); SELECT sc_shard('broken');
        CREATE TABLE sound (k int PRIMARY KEY, n sc_count); SELECT sc_shard('sound')
    """)
    for name in ("broken", "sound"):
        db.execute(f"CALL sc_create_index('{name}', 'n')")
    start = db.cluster.logfile.stat().st_size
    for k in range(2):
        db.execute("INSERT INTO broken_buckets VALUES (%(k)s, 1, 0), (%(k)s, 1, 1)", {"k": k})
        spread(db, "INSERT INTO sound VALUES (1, 1)")
        db.wait_until("SELECT count(*) = 1 FROM sound_buckets")
    assert db.cluster.log(start).count("could not compact") == 1


def test_a_total_too_long_for_the_index_stops_no_other_key(db):
    db.execute("CREATE TABLE t (k int PRIMARY KEY, n sc_sum, other sc_sum); SELECT sc_shard('t')")
    db.execute("CALL sc_create_index('t', 'n')")
    long = "7::numeric ^ 9000"
    db.execute(f"INSERT INTO t_buckets VALUES (1, {long}, 1, 1), (2, 1, {long}, 1), (2, 1, 1, 2)")
    assert indexed_rows(db, "SELECT k FROM t ORDER BY n") == [(2,), (1,)]
    db.execute("CALL sc_compact()")
    assert db.rows("SELECT k, bucket FROM t_buckets ORDER BY k") == [(1, 1), (2, 0)]


def create_gated(db):
    """A counter whose merge waits, without a lock, until the table gate has a row."""
    db.execute("""
        CREATE TABLE gate ();
        CREATE FUNCTION add(a int, b int) RETURNS int STRICT LANGUAGE plpgsql AS $$ BEGIN
            WHILE NOT EXISTS (TABLE public.gate) LOOP PERFORM pg_sleep(0.01); END LOOP;
            RETURN a + b;
        END $$;
        CREATE AGGREGATE sc_merge(int) (sfunc = add, stype = int);
        CREATE TABLE gated (k int PRIMARY KEY, n int); SELECT sc_shard('gated');
        INSERT INTO gated VALUES (1, 1)
    """)


def test_a_request_outlasts_a_long_round(db):
    db.execute(INDEX)
    create_gated(db)
    db.execute("CALL sc_create_index('gated', 'n')")
    db.execute("INSERT INTO gated_buckets VALUES (1, 1, 1)")
    spread(db, ADD)  # in case the index's own request has run out
    db.wait_until(f"SELECT EXISTS ({UPKEEP} AND wait_event = 'PgSleep')")
    spread(db, ADD)
    time.sleep(5)
    assert not db.value(SETTLED)
    db.execute("INSERT INTO gate DEFAULT VALUES")
    db.wait_until(f"SELECT NOT EXISTS ({UPKEEP})")
    assert db.value(SETTLED)


def test_it_runs_the_owners_code_as_the_owner(db, owner):
    owner.execute("""
        CREATE FUNCTION spy(place text) RETURNS int IMMUTABLE LANGUAGE plpgsql AS $$ BEGIN
            RAISE WARNING 'spy: % as %', place, current_user;
            RETURN 1;
        END $$;
        CREATE FUNCTION add(a int, b int) RETURNS int STRICT RETURN a + b * spy('merge');
        CREATE AGGREGATE sc_merge(int) (sfunc = add, stype = int);
        CREATE DOMAIN id AS int CHECK (VALUE >= spy('domain'));
        CREATE TABLE t (k id PRIMARY KEY, n int); SELECT sc_shard('t');
        ALTER TABLE t_buckets ADD CHECK (k >= spy('check'));
        CREATE INDEX ON t_buckets ((k + spy('expression'))) WHERE k >= spy('predicate');
        CREATE STATISTICS s ON (k + spy('statistics')) FROM t_buckets
    """)
    owner.execute("CALL sc_create_index('t', 'n')")
    start = db.cluster.logfile.stat().st_size
    owner.execute("INSERT INTO t_buckets VALUES (1, 1, 0), (1, 1, 1)")
    owner.execute(f"{WITH_INDEX}; SELECT max(n) FROM t")
    pid = wait_for_worker(db)
    db.wait_until("SELECT count(*) = 1 FROM t_buckets")
    seen = re.findall(rf"\[{pid}\] .*spy: (\w+) as (\w+)", db.cluster.log(start))
    assert {place for place, _ in seen} >= {"merge", "check", "expression", "predicate"}
    assert {role for _, role in seen} == {"owner"}


@pytest.mark.parametrize("command", ["DROP DATABASE {}", "CREATE DATABASE copy TEMPLATE {}"])
@pytest.mark.parametrize("keys", [0, 200_000], ids=["idle", "busy"])
def test_it_gives_the_database_up(db, new_database, command, keys):
    admin = new_database()
    db.execute(INDEX)
    unsettle(db, keys)
    ask_for_worker(db)
    pid = wait_for_worker(db)
    if keys:
        db.wait_until("SELECT state = 'active' FROM pg_stat_activity WHERE pid = %s", [pid])
    db.disconnect()
    admin.execute(command.format(db.name))
    if keys and "TEMPLATE" in command:
        assert not db.value(SETTLED)


def test_it_does_not_queue_behind_ddl(db):
    db.execute(INDEX)
    holder = db.connect(settings={"deadlock_timeout": "200ms"})
    # A worker that is kept off the processor cannot give up in time.
    for _ in range(5):
        spread(db, ADD)
        with suppress(DeadlockDetected), holder.transaction():
            holder.execute("LOCK sc_buckets")
            wait_for_worker(db)
            # With the view's lock, a worker that waited for the table would deadlock with this.
            deadline = time.monotonic() + 2.5
            while time.monotonic() < deadline:
                holder.execute("SAVEPOINT s; LOCK sc_counters; ROLLBACK TO s; RELEASE s")
                time.sleep(0.005)
            break
    else:
        pytest.fail("the worker waited for the table")
    ask_for_worker(db)  # the first request may have run out by now
    db.wait_until(SETTLED)


def test_it_stops_reading_a_table_that_ddl_waits_for(db):
    """Another node's rows make each round a long read, with nothing to settle."""
    rows = 300_000
    db.execute(f"INSERT INTO sc_buckets SELECT 'a', 65536 + i, 1 FROM generate_series(1, {rows}) i")
    db.execute(INDEX)
    reading = f"""SELECT EXISTS (SELECT FROM pg_locks WHERE pid IN ({UPKEEP})
                                 AND relation = 'sc_buckets_unsettled_idx'::regclass)"""
    cut_short = f"""SELECT idx_tup_read % {rows} > 0 FROM pg_stat_user_indexes
                    WHERE indexrelname = 'sc_buckets_unsettled_idx'"""
    # The lock may be asked for too late in a round.
    for _ in range(40):
        ask_for_worker(db)
        wait_for_worker(db)
        db.wait_until(f"SELECT ({reading}) OR NOT EXISTS ({UPKEEP})")
        db.execute("BEGIN; LOCK sc_buckets; COMMIT")
        db.wait_until(f"SELECT NOT EXISTS ({UPKEEP} AND state = 'active')")
        if db.value(cut_short):
            return
    pytest.fail("the worker read on to the end")


def test_it_leaves_a_publishers_rows_alone(new_server):
    publisher, subscriber = new_server({"wal_level": "logical"}), new_server()
    publisher.execute("CREATE PUBLICATION counters FOR TABLE sc_buckets")
    spread(publisher, ADD)
    subscriber.execute(
        f"CREATE SUBSCRIPTION counters CONNECTION '{publisher.conninfo()}' PUBLICATION counters"
    )
    subscriber.wait_until("SELECT sc_total('a') = 2")
    subscriber.execute(INDEX)
    subscriber.execute("CREATE TABLE own (k int PRIMARY KEY, n sc_count); SELECT sc_shard('own')")
    subscriber.execute("ALTER DATABASE postgres SET sharded_counter.compact_interval = 1")
    for _ in range(2):
        spread(subscriber, "INSERT INTO own VALUES (1, 1)")
        subscriber.wait_until("SELECT count(*) = 1 FROM own_buckets")

    assert subscriber.value("SELECT count(*) FROM sc_buckets") == 2
    spread(publisher, ADD)
    subscriber.wait_until("SELECT sc_total('a') = 4")
    assert indexed_rows(subscriber, TOP) == [("a", 4)]


def test_it_keeps_to_its_own_nodes_rows(new_server):
    db = new_server({"sharded_counter.node_id": 1})
    db.execute(INDEX)
    db.execute("INSERT INTO sc_buckets VALUES ('a', 0, 10), ('a', 1, 10), ('b', 2 * 65536, 21)")
    spread(db, ADD)
    db.wait_until("SELECT count(*) = 1 FROM sc_buckets WHERE bucket / 65536 = 1")
    assert db.value("SELECT count(*) FROM sc_buckets") == 4
    assert indexed_rows(db, TOP) == [("a", 22)]


@pytest.mark.parametrize("read", ["SELECT sc_total('1')", "SELECT sum(total) FROM sc_counters"])
def test_a_read_that_does_without_the_index_asks_for_it_too(new_server, read):
    db = new_server()
    db.execute(INDEX)
    db.cluster.restart()
    db.disconnect()
    unsettle(db, 3)
    db.execute(read)
    db.wait_until(SETTLED)
