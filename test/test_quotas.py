"""Quotas admit and give back exactly, whatever other transactions are doing."""

import random
import threading
from contextlib import suppress
from functools import partial

import pytest
from psycopg.errors import NumericValueOutOfRange

from quotas import (
    AGE,
    IMPATIENT,
    NO_WORKER,
    begin,
    buffers,
    expire,
    left,
    refund,
    reserve,
    settle,
    shown,
    stored,
    take,
)
from support import concurrently, meanwhile, pgbench, raises_sqlstate


def test_a_crowd_is_admitted_exactly_up_to_the_limit(db, level):
    connections = [db.connect(level=level) for _ in range(40)]
    doors = threading.Barrier(len(connections))

    def use(connection, dice):
        kept = 0
        doors.wait()
        while True:
            amount = dice.choice([1, 1, 2, 5])
            connection.execute("BEGIN; SAVEPOINT s" if dice.random() < 0.5 else "BEGIN")
            for key in dice.sample(["a", "b", "c"], 3):
                take(connection, key=key, limit=10**9)
            if dice.choice([take, reserve])(connection, amount, limit=2000).allowed:
                keep = dice.random() >= 0.25
                connection.execute("COMMIT" if keep else "ROLLBACK")
                kept += amount * keep
            else:
                connection.execute("ROLLBACK")
                if amount == 1:
                    return kept

    users = [partial(use, each, random.Random(i)) for i, each in enumerate(connections)]
    kept, _ = meanwhile(lambda: concurrently(*users), lambda: db.execute("CALL sc_compact()"))
    # Whoever rolls back tries again, so the last refusal has no open take behind it.
    assert sum(kept) == 2000
    assert db.value("SELECT used + reserved FROM sc_quotas WHERE key = 'k'") == 2000


def test_no_period_admits_more_than_the_limit(db):
    db.execute("CREATE TABLE admitted (resets_at timestamptz)")
    script = """INSERT INTO admitted
                SELECT resets_at FROM sc_quota_take('k', 5, '5 ms') WHERE allowed;"""
    periods = "(SELECT count(*) FROM admitted GROUP BY resets_at) periods"
    crowded = partial(db.connect().value, f"SELECT max(count) >= 5 AND count(*) > 2 FROM {periods}")
    meanwhile(
        lambda: pgbench(db, script, clients=16, transactions=400, until=crowded),
        lambda: db.execute("CALL sc_compact()"),
    )
    assert db.value(f"SELECT max(count) FROM {periods}") == 5


def test_no_span_admits_more_than_the_limit_of_a_sliding_window(db):
    """A take is made at some time between the two that are read around it."""
    db.execute("CREATE TABLE admitted (before timestamptz, after timestamptz)")
    script = """INSERT INTO admitted SELECT statement_timestamp(), clock_timestamp()
                FROM sc_quota_take('k', 20, '200 ms', sliding => true) WHERE allowed;"""
    spans = """admitted a, LATERAL (
        SELECT count(*) FROM admitted b
        WHERE b.before >= a.before AND b.after < a.before + '200 ms') span"""
    crowded = partial(db.value, f"SELECT count(*) >= 200 AND max(count) >= 10 FROM {spans}")
    pgbench(db, script, clients=50, transactions=200, until=crowded)
    assert db.value(f"SELECT max(count) FROM {spans}") <= 20


def test_refunds_and_resets_that_race_never_go_below_nothing(db, level):
    db.execute("CREATE TABLE ledger (amount bigint)")
    script = f"""
        INSERT INTO ledger SELECT 2 FROM sc_quota_take('k', 1000000, '{AGE}', 2) WHERE allowed;
        INSERT INTO ledger SELECT -sc_quota_refund('k', '{AGE}', 3);
    """
    least = partial(db.connect().value, "SELECT coalesce(sum(used), 0) FROM sc_quota_buckets")
    run = partial(pgbench, db, script, clients=50, transactions=30, level=level)
    _, seen, _ = meanwhile(run, least, lambda: db.execute("CALL sc_compact()"))
    assert min(seen) >= 0
    assert least() == db.value("SELECT sum(amount) FROM ledger")
    _, seen, _ = meanwhile(run, least, lambda: db.execute("DELETE FROM sc_quotas"))
    assert min(seen) >= 0


def test_what_an_open_transaction_gives_back_is_given_back_once(db):
    take(db, 10)
    first, second = begin(db), begin(db)
    assert refund(first, 7) == 7
    assert refund(second, 7) == 3
    assert left(db) == 90
    second.execute("ROLLBACK")
    second.execute("DELETE FROM sc_quotas")
    first.execute("COMMIT")
    assert take(db, 100).allowed
    assert shown(db) == [(100, 0)]

    first.execute("BEGIN; DELETE FROM sc_quotas")
    assert refund(second, 5) == 0


def test_a_refund_leaves_reservations_and_open_takes_alone(db):
    take(db, 1)
    reserve(db, 20)
    take(begin(db), 30)
    assert (refund(db, 100), left(db)) == (1, 50)


@pytest.mark.parametrize("holder", ["an old snapshot", "its own transaction"])
def test_a_take_does_not_read_the_versions_that_cannot_be_pruned(db, holder):
    call = f"sc_quota_take('k', 1000000, '{AGE}', sign(i)::int)"
    begin(db, level="repeatable read").execute("SELECT count(*) FROM sc_quota_buckets")
    taker = db.connect() if holder == "an old snapshot" else begin(db)
    end = "COMMIT;" if holder == "an old snapshot" else ""
    costs = []
    for count in 500, 7500:
        taker.execute(
            f"DO $$ BEGIN FOR i IN 1..{count} LOOP PERFORM {call}; {end} END LOOP; END $$"
        )
        costs.append(buffers(taker, f"SELECT FROM generate_series(1, 100) i, {call}"))
    assert costs[1] < 1.5 * costs[0]
    assert left(db, limit=10**6) == 10**6 - 8200
    with raises_sqlstate("23505"):
        taker.execute("INSERT INTO sc_quota_buckets TABLE sc_quota_buckets")


def test_takes_leave_the_session_knowing_which_columns_are_the_key(db):
    taker = db.connect(settings=IMPATIENT)
    for _ in range(2):
        take(taker)
    begin(db).execute("SELECT FROM sc_quota_buckets FOR KEY SHARE")
    with raises_sqlstate("55P03"):
        taker.execute("UPDATE sc_quota_buckets SET key = 'other'")


@pytest.mark.parametrize("index", ["", "CREATE INDEX ON sc_quota_buckets (origin)"])
def test_every_index_finds_a_row_that_has_left_its_page(db, index):
    db.execute(f"CREATE EXTENSION amcheck; {index}")
    db.execute(f"""SELECT FROM generate_series(1, 1000) i,
                               sc_quota_take('k', 5000, '{AGE}', sign(i)::int)""")
    db.execute("""SELECT bt_index_parent_check(indexrelid, heapallindexed => true) FROM pg_index
                  WHERE indrelid = 'sc_quota_buckets'::regclass""")
    assert left(db, limit=5000) == 4000


def test_takes_that_race_an_update_by_hand_all_count(db):
    script = f"SELECT sc_quota_take('k', 1000000, '{AGE}');"
    # One row at a time, since an UPDATE of several can deadlock with a take that it delays.
    by_hand = partial(
        db.connect().execute,
        """UPDATE sc_quota_buckets SET used = used
           WHERE bucket = (SELECT bucket FROM sc_quota_buckets ORDER BY random() LIMIT 1)""",
    )
    meanwhile(lambda: pgbench(db, script, clients=4, transactions=1000), by_hand)
    assert shown(db) == [(4000, 0)]


def test_a_take_heeds_what_an_update_would(db):
    take(db)
    held = reserve(db, 5)
    db.execute("""CREATE PUBLICATION quotas FOR TABLE sc_quota_buckets;
                  ALTER TABLE sc_quota_buckets REPLICA IDENTITY NOTHING""")
    with raises_sqlstate("55000", match="replica identity"):
        take(db)

    # An overrun in the period before adds no slice, and this one has lapsed.
    db.execute("""DROP PUBLICATION quotas;
                  ALTER TABLE sc_quota_buckets ALTER slices SET NOT NULL;
                  UPDATE sc_quota_buckets SET slices = '{{0,1}}';
                  UPDATE sc_quota_reservations SET resets_at = origin""")
    with raises_sqlstate("23502"):
        settle(db, held, 6)


@pytest.mark.parametrize("savepoint", ["", "SAVEPOINT s"])
def test_transactions_that_refund_their_own_takes_lose_no_refund(db, savepoint):
    take(db, 5)
    both = begin(db), begin(db)
    for connection in both:
        take(connection, 10)
        connection.execute(savepoint)
        assert refund(connection, 10) == 10
    assert (refund(db, 8), left(db)) == (5, 80)
    for connection in both:
        connection.execute("COMMIT")
    assert left(db) == 100


def test_a_crowd_gets_back_all_that_it_took(db, level):
    db.execute("CREATE TABLE refunds (amount bigint)")
    cycle = f"""SELECT sc_quota_take('k', 1000000, '{AGE}', 10);
                INSERT INTO refunds SELECT sc_quota_refund('k', '{AGE}', 10);
             """
    script = f"{cycle} BEGIN;\n {cycle} SAVEPOINT s;\n {cycle} COMMIT;"
    pgbench(db, script, clients=4, transactions=300, level=level)
    assert db.rows("SELECT amount, count(*) FROM refunds GROUP BY 1") == [(10, 3600)]


def test_a_refund_still_counts_in_a_row_that_its_transaction_swept(new_server):
    db = new_server(NO_WORKER)
    take(db, 5)
    other = begin(db)
    take(other, 10)
    assert refund(other, 20) == 15
    other.execute("CALL sc_compact()")
    assert stored(other) == (0, 0)
    take(other, 3)
    assert refund(db, 5) == 0
    other.execute("COMMIT")
    assert shown(db) == [(3, 0)]


@pytest.mark.parametrize("sweep", [False, True])
def test_open_takes_count_at_the_end_of_a_long_history(new_server, sweep):
    db = new_server(NO_WORKER)
    begin(db, level="repeatable read").execute("SELECT count(*) FROM sc_quota_buckets")
    for _ in range(200):
        take(db, limit=1000)
    other = begin(db)
    if sweep:
        db.execute("UPDATE sc_quota_buckets SET resets_at = resets_at - interval '2000 years'")
        other.execute("CALL sc_compact()")
    held = reserve(other, 500, limit=1000)
    other.execute("SAVEPOINT s")
    assert settle(other, held, 0)
    for _ in range(100):
        take(other, limit=1000)
    assert (left(db, limit=1000), left(other, limit=1000)) == ((500, 900) if sweep else (300, 700))


def test_what_is_all_given_back_leaves_no_rows(new_server):
    db = new_server(NO_WORKER)
    assert settle(db, reserve(db, 5), 0)
    assert stored(db) == (0, 0)

    # Neither of these can tell that it is the last.
    racing = [(begin(db), reserve(db, 5)) for _ in range(2)]
    for connection, held in racing:
        assert settle(connection, held, 0)
    for connection, _ in racing:
        connection.execute("COMMIT")
    assert stored(db) == (3, 0)
    db.execute("CALL sc_compact()")
    assert stored(db) == (0, 0)


def test_the_worker_removes_what_is_all_refunded(db):
    take(db, 5)
    assert refund(db, 5) == 5
    other = begin(db)
    take(other, 5, key="at once")
    assert refund(other, 5, key="at once") == 5
    other.execute("COMMIT")
    db.wait_until("SELECT count(*) = 0 FROM sc_quota_buckets")


def test_an_open_cancellation_costs_no_other_its_refund(new_server):
    db = new_server(NO_WORKER)
    take(db, 50)
    assert refund(db, 50) == 50
    other = begin(db)
    assert settle(other, reserve(other, 1), 0)
    take(other)
    take(db, 10)
    assert refund(db, 10) == 10


def test_resets_and_settlements_under_load_keep_the_books(db):
    db.execute("CREATE TABLE ledger (amount bigint)")
    script = f"""
        \\set amount random(0, 9)
        SELECT reservation FROM sc_quota_reserve('k', 1000000000, '{AGE}', 5, '1 ms') \\gset
        INSERT INTO ledger SELECT :amount::bigint WHERE sc_quota_settle(:reservation, :amount);
    """
    reset = "WITH gone AS (DELETE FROM sc_quotas RETURNING -used) INSERT INTO ledger TABLE gone"
    chores = [partial(db.connect().execute, sql) for sql in (reset, reset, "CALL sc_compact()")]
    was_reset = partial(db.value, "SELECT EXISTS (SELECT FROM ledger WHERE amount < 0)")
    done, *_ = meanwhile(
        lambda: pgbench(db, script, clients=8, transactions=200, until=was_reset), *chores
    )
    owed = db.value("SELECT sum(amount) FROM ledger")
    assert db.value("SELECT count(*) FROM ledger") > done
    assert left(db, limit=10**9) == 10**9 - owed
    assert db.value("SELECT coalesce(sum(reserved), 0) FROM sc_quota_buckets") == 0


def test_settlements_that_race_cannot_pass_the_range_of_bigint(db):
    connections = [db.connect() for _ in range(8)]
    doors = threading.Barrier(len(connections))

    def overrun(connection, reservations):
        for held in reservations:
            doors.wait()
            with suppress(NumericValueOutOfRange):
                settle(connection, held, 2**62)

    keys = [str(i) for i in range(100)]
    concurrently(
        *[partial(overrun, each, [reserve(db, 1, key=key) for key in keys]) for each in connections]
    )
    assert set(shown(db)) == {(2**62, 7)}


def test_more_open_takes_than_buckets_wait_for_nothing(db):
    for _ in range(100):
        assert take(begin(db)).allowed
    assert take(begin(db))[:2] == (False, 0)


@pytest.mark.parametrize("undo", [False, True])
def test_serializable_takes_in_savepoints_do_not_fail_each_other(db, undo):
    """A savepoint keeps its predicate lock on a row that it updates.  Three lock the page."""
    for key in "abcdefgh":
        take(db, key=key)
    first, second = (begin(db, level="serializable") for _ in range(2))
    for connection, keys in (first, "abc"), (second, "def"):
        connection.execute("SAVEPOINT s")
        for key in keys:
            take(connection, key=key)
        if undo:
            connection.execute("ROLLBACK TO s")
    for connection, keys in (first, "dg"), (second, "ah"):
        for key in keys:
            take(connection, key=key)
    first.execute("COMMIT")
    second.execute("COMMIT")


def test_serializable_settlements_in_savepoints_do_not_fail_each_other(db):
    held = [reserve(db, 5, key=key) for key in "abcdefgh"]
    connections = [begin(db, level="serializable") for _ in range(2)]
    for connection, reservation in zip(connections * 4, held, strict=True):
        connection.execute("SAVEPOINT s")
        assert settle(connection, reservation, 1)
    for connection in connections:
        connection.execute("COMMIT")
    assert set(shown(db)) == {(1, 0)}


def test_a_refusal_holds_no_lock_and_no_transaction_id(db):
    reserve(db, 100)
    refused = begin(db)
    assert not take(refused).allowed
    assert not reserve(refused, 1).allowed
    assert not refused.rows("""SELECT locktype FROM pg_locks WHERE pid = pg_backend_pid()
                               AND locktype NOT IN ('relation', 'virtualxid')""")


def test_a_take_after_a_refusal_sees_what_has_changed(db):
    other = begin(db)
    take(other, 100)
    assert not take(db).allowed
    other.execute("ROLLBACK")
    assert take(db, 100).allowed
    assert not take(db).allowed
    other.execute("DELETE FROM sc_quotas")
    assert take(db).remaining == 99


def test_a_take_does_not_queue_behind_a_waiting_reset(db):
    take(db, 10)
    first, second = begin(db), db.connect()
    first.execute("DELETE FROM sc_quotas")

    def take_meanwhile():
        db.wait_until_blocked(second.info.backend_pid)
        assert take(db.connect(settings=IMPATIENT), 5).remaining == 85
        first.execute("COMMIT")

    deleted, _ = concurrently(lambda: second.execute("DELETE FROM sc_quotas"), take_meanwhile)
    assert (deleted.rowcount, shown(db)) == (0, [(5, 0)])


def test_a_transaction_can_reset_again_while_another_waits(db):
    take(db, 10)
    first, second = begin(db), db.connect()
    first.execute("DELETE FROM sc_quotas")

    def reset_again():
        db.wait_until_blocked(second.info.backend_pid)
        take(first, 5)
        assert first.rows("DELETE FROM sc_quotas RETURNING used") == [(5,)]
        first.execute("COMMIT")

    deleted, _ = concurrently(lambda: second.execute("DELETE FROM sc_quotas"), reset_again)
    assert (deleted.rowcount, left(db)) == (0, 100)


def test_a_slow_reset_does_not_give_back_what_another_has(db):
    take(db, 10)
    db.execute("SELECT pg_advisory_lock(1)")
    slow = db.connect()

    def reset_and_use_meanwhile():
        db.wait_until_blocked(slow.info.backend_pid)
        db.execute("DELETE FROM sc_quotas")
        db.execute("CALL sc_compact()")
        take(db, 30)
        db.execute("SELECT pg_advisory_unlock(1)")

    late = "DELETE FROM sc_quotas WHERE pg_advisory_xact_lock(sign(used)::int)::text = ''"
    deleted, _ = concurrently(lambda: slow.execute(late), reset_and_use_meanwhile)
    assert (deleted.rowcount, shown(db)) == (0, [(30, 0)])


def test_what_a_savepoint_could_bring_back_still_counts(db):
    other = begin(db)
    held = reserve(other, 80)
    other.execute("SAVEPOINT s")
    assert settle(other, held, 10)
    assert (left(other), left(db)) == (90, 20)
    other.execute("ROLLBACK TO s; COMMIT")
    assert shown(db) == [(0, 80)]


def test_a_transaction_counts_once_for_what_it_reserves_and_settles(db):
    other = begin(db)
    for _ in range(5):
        assert settle(other, reserve(other, 50), 1)
    assert left(db) == 100 - 4 - 50


@pytest.mark.parametrize("give_back", ["settle", "reset", "compact"])
def test_an_open_take_is_not_hidden_by_what_its_transaction_gave_back(new_server, give_back):
    db = new_server(NO_WORKER)
    held = reserve(db, 100)
    expire(db)
    take(db, 1)  # or the row would come to nothing, and be swept
    other = begin(db)
    if give_back == "settle":
        assert settle(other, held, 0)
    elif give_back == "reset":
        other.execute("DELETE FROM sc_quotas")
    else:
        other.execute("CALL sc_compact()")
    assert left(db) == 99
    assert take(other, 99).allowed
    assert left(db) == 0


def test_an_open_take_counts_in_a_row_that_its_transaction_swept(new_server):
    db = new_server(NO_WORKER)
    take(db, 100)
    db.execute("DELETE FROM sc_quotas")
    other = begin(db)
    other.execute("CALL sc_compact()")
    assert stored(other) == (0, 0)
    take(other, 60)
    assert left(db) == 40


def test_an_open_settlement_of_an_expired_reservation_counts_for_its_amount(new_server):
    db = new_server(NO_WORKER)
    held = reserve(db, 70)
    expire(db)
    assert settle(begin(db), held, 20)
    assert left(db) == 80


def test_an_open_overrun_is_not_hidden_by_the_release_of_an_expired_reservation(new_server):
    db = new_server(NO_WORKER)
    expired = reserve(db, 70)
    expire(db)
    held = reserve(db, 10)
    other = begin(db)
    assert settle(other, expired, 0)
    assert settle(other, held, 60)
    assert left(db) == 40


def test_takes_in_more_savepoints_than_a_snapshot_lists(db):
    other = begin(db)
    for i in range(90):
        other.execute("SAVEPOINT s")
        take(other)
        other.execute("ROLLBACK TO s" if i % 9 == 8 else "RELEASE s")
    take(db, key="later")  # puts them all below the next snapshot's xmax
    assert left(db) == 20
    other.execute("PREPARE TRANSACTION 'many'")
    assert left(db) == 20
    db.execute("ROLLBACK PREPARED 'many'")
    assert left(db) == 100


def test_a_key_that_is_stored_out_of_line(db):
    key = random.Random(0).randbytes(987).hex()
    first, second = (reserve(db, 10, key=key) for _ in range(2))
    assert db.value("""SELECT pg_relation_size(reltoastrelid) > 0 FROM pg_class
                       WHERE relname = 'sc_quota_reservations'""")
    assert settle(db, first, 3)
    assert (left(db, key=key), shown(db)) == (87, [(3, 10)])
    db.execute("DELETE FROM sc_quotas")
    db.execute("CALL sc_compact()")
    assert settle(db, second, 4)
    assert (left(db, key=key), shown(db)) == (96, [(4, 0)])


def test_an_old_snapshot_shows_its_own_takes_once(db):
    take(db, 1)
    old = begin(db, level="repeatable read")
    assert shown(old) == [(1, 0)]
    take(db, 10)
    assert take(old, 20).remaining == 69
    assert shown(old) == [(21, 0)]


def test_many_calls_in_one_transaction(db):
    """Its row versions fill many pages, and its reservations many index pages."""
    other = begin(db)
    assert other.rows(f"""
        SELECT count(*) FILTER (WHERE t.allowed), count(r.reservation)
        FROM generate_series(1, 3000) i, sc_quota_take('k', 5000, '{AGE}', sign(i)::int) t,
             sc_quota_reserve('k', 5000, '{AGE}', least(i, t.remaining + 1, 1)) r
    """) == [(2500, 2500)]
    assert left(db, limit=6000) == 1000
    other.execute("COMMIT")
    assert (shown(db), stored(db)) == ([(2500, 2500)], (1, 2500))
    expire(db)
    assert left(db, limit=6000) == 3500
    db.execute("CALL sc_compact()")
    assert left(db, limit=6000) == 3500


def test_a_takes_result_in_any_shape_of_query(db):
    take = "sc_quota_take('k', 100, '1000 years')"
    queries = [
        f"SELECT b FROM {take} q (a, b)",
        f"SELECT (to_json(q) ->> 'remaining')::int FROM {take} q",
        f"SELECT remaining * ordinality FROM {take} WITH ORDINALITY",
        f"SELECT remaining * i FROM ROWS FROM (abs(-1), {take}) q (i)",
        f"SELECT ({take}).remaining",
        "SELECT remaining FROM unnest('{k}'::text[]) k, sc_quota_take(k, 100, '1000 years')",
    ]
    for n, query in enumerate(queries):
        db.execute(f"CREATE VIEW v{n} AS {query}; EXPLAIN VERBOSE TABLE v{n}")
        assert db.value(query) == 99 - 2 * n
        assert db.value(f"TABLE v{n}") == 98 - 2 * n
