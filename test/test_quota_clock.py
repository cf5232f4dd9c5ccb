"""Quotas on a server whose clock the test sets: calendars, sliding windows, expiry, a model."""

import math
import random
from collections import Counter
from dataclasses import dataclass, field
from datetime import timedelta
from fractions import Fraction
from pathlib import Path

import pytest

from conftest import SETTINGS
from harness import Cluster, instruments
from quotas import Clock, left, reserve, settle, shown, stored, take, utc
from support import LEVELS, Database, concurrently

SECOND, MINUTE, TICK = timedelta(seconds=1), timedelta(minutes=1), timedelta(microseconds=1)
NOON = utc("2024-06-01 12:00")
A_MINUTE = {"period": "1 minute"}
SLIDING = {**A_MINUTE, "sliding": True}


@pytest.fixture(scope="module")
def server(installation):
    library = next(Path("/usr/lib").glob("**/faketime/libfaketime.so.1"), None)
    if library is None:
        pytest.skip("libfaketime is not installed")
    if instruments.chosen() == "sanitize":
        pytest.skip("the sanitizers preload a library of their own")
    with Cluster(installation, {**SETTINGS, "max_worker_processes": 0}) as cluster:
        clock = Clock(cluster, library)
        cluster.start()
        cluster.psql("CREATE EXTENSION sharded_counter")
        yield cluster, clock


@pytest.fixture
def clock(server):
    server[1].set(NOON)
    return server[1]


@pytest.fixture
def db(server):
    with Database(server[0], "postgres") as database:
        database.execute("TRUNCATE sc_quota_buckets, sc_quota_reservations")
        yield database


@pytest.mark.parametrize("zone", ["UTC", "America/New_York", "Pacific/Kiritimati"])
@pytest.mark.parametrize(
    ("period", "origin", "ends"),
    [
        ("1 month", "2001-01-01", ["2024-02-01", "2024-03-01", "2024-04-01"]),
        (
            "1 month",
            "2023-01-31 06:00",
            ["2024-01-31 06:00", "2024-02-29 06:00", "2024-03-31 06:00"],
        ),
        ("1 month", "2030-05-30", ["2023-01-30", "2023-02-28", "2023-03-30"]),
        ("1 year", "2020-02-29", ["2023-02-28", "2024-02-29", "2025-02-28"]),
        ("3 months", "1999-11-30", ["2023-11-30", "2024-02-29", "2024-05-30"]),
        ("30 days", "2024-01-01", ["2024-01-31", "2024-03-01", "2024-03-31"]),
        ("1 day", "2001-01-01", ["2024-03-10", "2024-03-11", "2024-03-12"]),
        ("1 week", "2001-01-01", ["2024-10-28", "2024-11-04"]),
        ("7 hours", "2030-01-01", ["2029-12-31 10:00", "2029-12-31 17:00", "2030-01-01"]),
    ],
)
def test_periods_end_on_the_calendar_in_utc(db, clock, zone, period, origin, ends):
    local = db.connect(settings={"timezone": zone})
    quota = {"period": period, "origin": utc(origin), "limit": 2}
    start = utc(ends[0]) - SECOND
    for end in map(utc, ends):
        clock.set(start)
        assert take(local, **quota)[:4] == (True, 1, 0, end)
        clock.set(end - SECOND)
        assert take(db, **quota)[:4] == (True, 0, 0, end)
        assert take(local, **quota)[:4] == (False, 0, 1, end)
        assert local.rows("SELECT used, resets_at FROM sc_quotas") == [(2, end)]
        start = end
    assert stored(db) == (1, 0)


def test_the_previous_period_fades_evenly(db, clock):
    take(db, 80, **A_MINUTE)
    assert take(db, 40, **SLIDING).retry_after == 60 + 15
    clock.set(NOON + 75 * SECOND)
    assert (left(db, **A_MINUTE), left(db, **SLIDING), shown(db)) == (100, 40, [(0, 0)])
    assert take(db, 30, **SLIDING).remaining == 10
    assert take(db, 30, **SLIDING)[:3] == (False, 10, 15)
    db.execute("CALL sc_compact()")
    clock.set(NOON + 150 * SECOND)
    assert left(db, **SLIDING) == 85
    db.execute("DELETE FROM sc_quotas")
    assert left(db, **SLIDING) == 100


def test_a_take_that_is_open_across_the_edge_counts_in_its_own_period(db, clock):
    other = db.connect()
    other.execute("BEGIN")
    take(other, 60, **A_MINUTE)
    clock.set(NOON + MINUTE)
    assert (left(db, **A_MINUTE), left(db, **SLIDING)) == (100, 40)
    take(other, 10, **A_MINUTE)
    assert (left(db, **A_MINUTE), left(db, **SLIDING)) == (90, 30)


def test_an_open_take_still_counts_when_what_its_transaction_settled_expires(db, clock):
    held = reserve(db, 100, expires_after="1 minute")
    other = db.connect()
    other.execute("BEGIN")
    assert settle(other, held, 0)
    assert take(other, 100).allowed
    clock.set(NOON + MINUTE)
    assert left(db) == 0


@pytest.fixture
def pausable(db):
    """A write, made under the brief lock, waits for whoever holds advisory lock 1."""
    db.execute("""
        CREATE FUNCTION pause(text) RETURNS boolean IMMUTABLE LANGUAGE plpgsql AS $$ BEGIN
            PERFORM pg_advisory_xact_lock_shared(1) FROM pg_locks
            WHERE pid = pg_backend_pid() AND locktype = 'advisory' AND objsubid > 2;
            RETURN true;
        END $$;
        ALTER TABLE sc_quota_buckets ADD CHECK (pause(key))""")
    yield
    db.disconnect()
    db.execute("DROP FUNCTION pause CASCADE")


@pytest.mark.parametrize("later", [0 * MINUTE, MINUTE], ids=["current", "previous"])
@pytest.mark.usefixtures("pausable")
def test_a_refusal_that_rests_on_open_takes_waits_its_turn(db, clock, later):
    """Without the lock it could count both a take that is rolled back, and the one after it."""
    other, slow, refused = (db.connect() for _ in range(3))
    other.execute("BEGIN")
    other.execute("SELECT pg_advisory_xact_lock(1)")
    take(other, 100, **A_MINUTE)
    clock.set(NOON + later)
    assert not take(refused, **SLIDING).allowed

    def ask_again():
        db.wait_until_blocked(slow.info.backend_pid)
        return take(refused, **SLIDING)

    def roll_back():
        try:
            db.wait_until_blocked(refused.info.backend_pid)
        finally:
            other.execute("ROLLBACK")

    _, answer, _ = concurrently(lambda: take(slow, 7, limit=200, **A_MINUTE), ask_again, roll_back)
    assert answer[:2] == (True, 92)


def test_a_clock_that_steps_back_reopens_no_period(db, clock):
    take(db, 100, **A_MINUTE)
    clock.set(NOON + 5 * MINUTE)
    other = db.connect()
    other.execute("BEGIN")
    take(other, 100, **A_MINUTE)
    clock.set(NOON + MINUTE)
    for end in "SELECT", "COMMIT", "CALL sc_compact()":
        other.execute(end)
        assert take(db, **A_MINUTE)[:4] == (False, 0, 300, NOON + 6 * MINUTE)
    assert shown(db) == [(100, 0)]

    # After a reset the quota goes by the clock again.
    db.execute("DELETE FROM sc_quotas")
    db.execute("CALL sc_compact()")
    assert take(db, **A_MINUTE).resets_at == NOON + 2 * MINUTE


@pytest.mark.parametrize("chore", ["SELECT", "CALL sc_compact()"])
def test_a_reservation_expires_and_can_be_settled_for_a_day(db, clock, chore):
    first, second = (reserve(db, 40, expires_after=f"{n} minutes") for n in (1, 2))
    assert [take(db, amount).retry_after for amount in (21, 60, 61)] == [60, 60, 120]
    clock.set(NOON + MINUTE - SECOND)
    db.execute(chore)
    assert (left(db), shown(db)) == (20, [(0, 80)])
    clock.set(NOON + MINUTE)
    db.execute(chore)
    assert (left(db), shown(db)) == (60, [(0, 40)])
    clock.set(NOON + timedelta(days=1) + MINUTE)
    db.execute(chore)
    assert (left(db), shown(db)) == (100, [])
    assert (settle(db, first, 1), settle(db, second, 2)) == (False, True)
    db.execute("CALL sc_compact()")
    assert (shown(db), stored(db)[1]) == ([(2, 0)], 0)


def test_a_settlement_goes_to_the_period_of_its_reservation(db, clock):
    first, second = (reserve(db, 10, **A_MINUTE) for _ in range(2))
    clock.set(NOON + MINUTE)
    take(db, 1, **A_MINUTE)
    assert settle(db, first, 50)
    assert (left(db, **A_MINUTE), left(db, **SLIDING)) == (99, 39)
    clock.set(NOON + 2 * MINUTE)
    assert settle(db, second, 50)
    assert left(db, **SLIDING) == 99
    clock.set(NOON + 3 * MINUTE)
    db.execute("CALL sc_compact()")
    assert stored(db) == (0, 0)


@dataclass
class Books:
    """What one transaction sees of a quota: use by period, and reservations by id."""

    used: Counter = field(default_factory=Counter)
    held: dict = field(default_factory=dict)  # (period, amount, expiry)

    def copy(self):
        return Books(self.used.copy(), self.held.copy())

    def reserved(self, period, now):
        return sum(n for made, n, expiry in self.held.values() if made == period and expiry > now)

    def load(self, now, *, sliding):
        period, elapsed = divmod(now - NOON, MINUTE)
        current, previous = (self.used[p] + self.reserved(p, now) for p in (period, period - 1))
        return current + math.ceil(sliding * previous * (1 - Fraction(elapsed // TICK, 60 * 10**6)))


class Model:
    """One session does anything.  Others hold takes open, which it must count."""

    def __init__(self, db, clock, seed):
        self.db, self.clock, self.dice = db, clock, random.Random(seed)
        self.main = db.connect()
        self.books = [Books()]  # as committed, then at BEGIN and at each savepoint
        self.others = {db.connect(level=level): Counter() for level in LEVELS}
        self.answers = []

    @property
    def period(self):
        return (self.clock.now - NOON) // MINUTE

    def load(self, now, *, sliding):
        books = self.books[-1].copy()
        for taken in self.others.values():
            books.used.update(taken)
        return books.load(now, sliding=sliding)

    def ask(self):
        amount, limit = self.dice.randint(0, 40), self.dice.choice([30, 100, 100])
        seconds = self.dice.choice([0, 0, 10, 100])
        sliding = not seconds and self.dice.random() < 0.6
        if seconds:
            answer = reserve(
                self.main, amount, limit=limit, expires_after=f"{seconds} s", **A_MINUTE
            )
        else:
            answer = take(self.main, amount, limit=limit, sliding=sliding, **A_MINUTE)
        now = self.clock.now
        room = limit - self.load(now, sliding=sliding)
        assert answer[:2] == ((True, room - amount) if amount <= room else (False, max(room, 0)))
        assert (answer.retry_after is None) == (amount > limit)
        if answer.reservation:
            self.answers.append(answer)
            self.books[-1].held[answer.reservation] = self.period, amount, now + seconds * SECOND
        elif answer.allowed:
            self.books[-1].used[self.period] += amount
        elif answer.retry_after is not None:
            retry = now + timedelta(seconds=answer.retry_after)
            before, after = (self.load(time, sliding=sliding) for time in (retry - TICK, retry))
            assert after <= limit - amount < before

    def settle(self):
        if self.answers:
            answer, amount = self.dice.choice(self.answers[-4:]), self.dice.randint(0, 50)
            held = self.books[-1].held.pop(answer.reservation, None)
            assert settle(self.main, answer, amount) == bool(held)
            if held:
                self.books[-1].used[held[0]] += amount

    def reset(self):
        books = self.books[-1]
        self.main.execute("DELETE FROM sc_quotas")
        books.used.clear()
        books.held = {name: (made, 0, expiry) for name, (made, _, expiry) in books.held.items()}

    def compact(self):
        self.dice.choice([self.main, self.db]).execute("CALL sc_compact()")

    def open_or_close(self):
        depth = len(self.books)
        if depth == 1 or (depth < 4 and self.dice.random() < 0.4):
            self.main.execute("BEGIN" if depth == 1 else "SAVEPOINT s")
            self.books.append(self.books[-1].copy())
        elif self.dice.random() < 0.6:
            self.main.execute("COMMIT" if depth == 2 else "RELEASE s")
            del self.books[-2]
        else:
            self.main.execute("ROLLBACK" if depth == 2 else "ROLLBACK TO s; RELEASE s")
            self.books.pop()

    def act_elsewhere(self):
        other, taken = self.dice.choice(list(self.others.items()))
        if not taken or self.dice.random() < 0.4:
            other.execute("SELECT" if taken else "BEGIN")
            assert take(other, 7, limit=10**6, **A_MINUTE).allowed
            taken[self.period] += 7
            return
        keep = self.dice.random() < 0.6
        other.execute("COMMIT" if keep else "ROLLBACK")
        for books in self.books if keep else []:
            books.used.update(taken)
        taken.clear()

    def wait(self):
        self.clock.set(self.clock.now + self.dice.choice([0.25, 3, 10, 20, 70]) * SECOND)

    def check(self):
        now = self.clock.now
        for connection, books in (self.main, self.books[-1]), (self.db, self.books[0]):
            expected = books.used[self.period], books.reserved(self.period, now)
            assert shown(connection) == ([expected] if books.load(now, sliding=True) else [])

        # Others must allow for every way that the open transactions could end.
        seen = 10**6 - left(self.db, limit=10**6, **A_MINUTE)
        if len(self.books) == 1:
            assert seen == self.load(now, sliding=False)
        elif all(books.held.keys() >= self.books[0].held.keys() for books in self.books):
            taken = sum(each[self.period] for each in self.others.values())
            assert seen >= taken + max(books.load(now, sliding=False) for books in self.books)


@pytest.mark.parametrize("seed", range(4))
def test_random_calls_agree_with_a_model(db, clock, seed):
    model = Model(db, clock, seed)
    steps = {
        model.ask: 10,
        model.settle: 4,
        model.reset: 0.5,
        model.compact: 1,
        model.open_or_close: 3,
        model.act_elsewhere: 4,
        model.wait: 3,
    }
    for step in model.dice.choices(list(steps), list(steps.values()), k=700):
        step()
        model.check()
