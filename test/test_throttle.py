"""sc_throttle: a model in exact fractions, races, a lack of memory, standbys and restarts."""

import math
import random
from datetime import timedelta
from fractions import Fraction

import pytest

from quotas import AGE, IMPATIENT, NOON, begin, row
from support import Database, concurrently, pgbench, raises_sqlstate

pytest_plugins = ["clocks"]

TICK = timedelta(microseconds=1)
STATUS = "SELECT keys, capacity, evictions, early_refusals FROM sc_throttle_status"


def throttle(connection, amount=1, *, key="k", quota=5, period=AGE, **named):
    return row(connection, "sc_throttle", key, quota, period, amount, **named)


@pytest.mark.parametrize(
    ("quota", "ticks", "burst"),
    [
        (5, 60 * 10**6, 5),
        (3, 10**6, 1),
        (7, 1000, 50),
        (10**9 + 7, 10**6, 10**9 + 7),
        (2**63 - 1, 3600 * 10**6, 2**63 - 1),
        (10**15 + 1, 30 * 86400 * 10**6, 3 * 10**15),
    ],
)
def test_random_calls_agree_with_a_bucket_of_fractions(clocked_db, clock, quota, ticks, burst):
    dice, rate, tokens = random.Random(quota), Fraction(quota, ticks), Fraction(burst)
    limit = {"key": str(quota), "quota": quota, "period": ticks * TICK, "burst": burst}
    for _ in range(400):
        amount = dice.choice([0, 1, dice.randint(0, burst), math.floor(tokens), burst + 1])
        amount = min(amount, 2**63 - 1)
        wait = None if amount > burst else max(math.ceil((amount - tokens) / rate), 0)
        tokens -= amount * (wait == 0)
        expected = (wait == 0, math.floor(tokens), wait and wait / 10**6)
        assert throttle(clocked_db, amount, **limit) == expected

        wait = wait or 1
        passed = dice.choice([0, 0, wait - 1, wait, dice.randint(0, ticks // 2)])
        clock.set(clock.now + passed * TICK)
        tokens = min(tokens + passed * rate, burst)


def test_a_clock_that_steps_back_gives_no_tokens(clocked_db, clock):
    limit = {"key": "back", "period": "5 s"}
    assert throttle(clocked_db, 5, **limit) == (True, 0, 0)
    clock.set(NOON - timedelta(seconds=10))
    assert throttle(clocked_db, **limit) == (False, 0, 11)


def test_a_crowd_gets_exactly_the_burst(db):
    def rush(connection):
        return connection.value(f"""
            SELECT count(*) FROM generate_series(1, 20000) i,
                sc_throttle('k', 600000, '{AGE}', sign(i)::int) WHERE allowed""")

    connections = [db.connect() for _ in range(50)]
    assert sum(concurrently(*[lambda c=each: rush(c) for each in connections])) == 600000


def test_a_crowd_gets_no_more_than_the_rate(db):
    db.execute("CREATE TABLE admitted (before timestamptz, after timestamptz)")
    script = """INSERT INTO admitted SELECT statement_timestamp(), clock_timestamp()
                FROM sc_throttle('k', 100, '1 s', burst => 10) WHERE allowed;"""
    while db.value("SELECT count(*) FROM admitted") < 100:
        pgbench(db, script, clients=50, transactions=200)
    assert db.value("""SELECT count(*) <= 10 + 100 * extract(epoch FROM max(after) - min(before))
                       FROM admitted""")


def test_a_failed_login_keeps_its_attempt_and_writes_nothing(db):
    login = begin(db)
    assert throttle(login) == (True, 4, 0)
    assert login.value("SELECT pg_current_xact_id_if_assigned()") is None
    with raises_sqlstate("22012"):
        login.execute("SELECT 1 / 0")
    login.execute("ROLLBACK")
    assert throttle(db) == (True, 3, 0)


def test_it_waits_for_no_lock_and_follows_a_new_installation(db):
    user, ddl = db.connect(settings=IMPATIENT), begin(db)
    ddl.execute("LOCK TABLE sc_quotas")
    assert throttle(user) == (True, 4, 0)
    ddl.execute("DROP EXTENSION sharded_counter; CREATE EXTENSION sharded_counter; COMMIT")
    assert throttle(user) == (True, 3, 0)


def test_databases_and_periods_do_not_share_keys(db, new_database):
    assert throttle(db, 5)[0]
    assert throttle(new_database(), 5)[0]
    assert throttle(db, 5, period="999 years")[0]
    assert not throttle(db, period="12000 months")[0]


def test_without_room_it_refuses_early_and_never_admits_more(new_server):
    db = new_server({"sharded_counter.throttle_memory": "16kB"})
    db.execute("CREATE ROLE watcher LOGIN IN ROLE pg_monitor")
    watcher = db.connect(user="watcher")
    assert watcher.rows(STATUS) == [(0, 0, 0, 0)]
    admitted = f"""
        SELECT count(*) FILTER (WHERE allowed)
        FROM generate_series(1, 5) round, generate_series(%s::int, %s::int) i,
             sc_throttle(i::text, 3, '{AGE}', sign(round)::int) GROUP BY i"""
    assert set(db.rows(admitted, [1, 100])) == {(3,)}
    assert watcher.rows(STATUS) == [(100, 656, 0, 0)]

    assert {count for (count,) in db.rows(admitted, [101, 5000])} <= {0, 1, 2, 3}
    assert set(db.rows(admitted, [1, 100])) == {(0,)}
    ((keys, capacity, evictions, early_refusals),) = watcher.rows(STATUS)
    assert keys == capacity == 656
    assert evictions > 0
    assert early_refusals > 0

    # The memory keeps its size, for those who come later too.
    db.execute("ALTER SYSTEM SET sharded_counter.throttle_memory = '1MB'")
    db.execute("SELECT pg_reload_conf()")
    db.wait_until("SELECT current_setting('sharded_counter.throttle_memory') = '1MB'")
    assert not throttle(db.connect(), key="1", quota=3)[0]


def test_a_flood_of_keys_refuses_none_of_another_period_or_database(new_server):
    db = new_server({"sharded_counter.throttle_memory": "64kB"})
    admitted = """SELECT count(*) FROM generate_series(1, %s) i,
                  sc_throttle(%s::text || i, 1, %s::interval) WHERE allowed"""
    assert db.value(admitted, [20000, "flood", "30 days"]) < 20000
    assert [db.value(admitted, [300, "other", "1 hour"]) for _ in range(2)] == [300, 0]
    db.execute("CREATE DATABASE second")
    with Database(db.cluster, "second") as second:
        second.execute("CREATE EXTENSION sharded_counter")
        assert [second.value(admitted, [300, "flood", "30 days"]) for _ in range(2)] == [300, 0]


def test_buckets_that_are_full_again_make_room(clocked_db, clock):
    flood = """SELECT count(*) FROM generate_series(1, 200000) i,
               sc_throttle(%s::text || i, 1, '1 s') WHERE allowed"""
    for second, prefix in enumerate("abcd"):
        clock.set(NOON + timedelta(seconds=second))
        assert clocked_db.value(flood, [prefix]) == 200000
    assert clocked_db.value("SELECT evictions FROM sc_throttle_status") == 0


def test_a_standby_has_its_own_buckets_and_a_restart_forgets(new_server):
    db = new_server()
    assert throttle(db, 5)[0]
    standby = new_server(standby_of=db.cluster)
    assert [throttle(standby, 3)[0] for _ in range(2)] == [True, False]
    db.cluster.restart()
    db.disconnect()
    assert throttle(db, 5)[0]
