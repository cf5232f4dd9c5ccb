"""Random calls on a quota agree with a log of every take, under a clock that the test sets."""

import random
from dataclasses import dataclass, field
from datetime import timedelta

import pytest

from quotas import NOON, left, open_or_close_level, refund, reserve, settle, shown, take
from support import LEVELS

pytest_plugins = ["clocks"]

SECOND, MINUTE, TICK = timedelta(seconds=1), timedelta(minutes=1), timedelta(microseconds=1)
A_MINUTE = {"period": "1 minute"}


@pytest.fixture
def db(clocked_db):
    return clocked_db


def period_of(time):
    return (time - NOON) // MINUTE


@dataclass
class Books:
    """What one transaction sees of a quota."""

    takes: list = field(default_factory=list)  # (time, amount), and refunds as negative ones
    held: dict = field(default_factory=dict)  # by id: (period, amount, expiry)

    def copy(self):
        return Books(self.takes.copy(), self.held.copy())

    def used(self, period):
        return sum(n for time, n in self.takes if period_of(time) == period)

    def reserved(self, period, now):
        return sum(n for made, n, expiry in self.held.values() if made == period and expiry > now)

    def load(self, now, window=None):
        """Of the present period, and of the last one's takes that are still in the window."""
        period = period_of(now)
        load = self.used(period) + self.reserved(period, now)
        if window:
            recent = sum(
                n
                for time, n in self.takes
                if period_of(time) == period - 1 and time > now - window and n > 0
            )
            load += min(recent, self.used(period - 1)) + self.reserved(period - 1, now)
        return load


class Model:
    """One session does anything.  Others hold takes open, which it must count."""

    def __init__(self, db, clock, seed):
        self.db, self.clock, self.dice = db, clock, random.Random(seed)
        self.main = db.connect()
        self.books = [Books()]  # as committed, then at BEGIN and at each savepoint
        self.others = {db.connect(level=level): [] for level in LEVELS}
        self.answers = []

    @property
    def period(self):
        return period_of(self.clock.now)

    def loads(self, now, *, sliding):
        """The least and the most that a call may count: a window has up to a tenth to spare."""
        books = self.books[-1].copy()
        for taken in self.others.values():
            books.takes += taken
        return [books.load(now, sliding and window) for window in (MINUTE, 1.1 * MINUTE)]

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
        least, most = self.loads(now, sliding=sliding)
        if answer.allowed:
            assert least <= limit - amount - answer.remaining <= most
        else:
            assert amount > limit - most
            assert max(limit - most, 0) <= answer.remaining <= max(limit - least, 0)
        assert (answer.retry_after is None) == (amount > limit)
        if answer.reservation:
            self.answers.append(answer)
            self.books[-1].held[answer.reservation] = self.period, amount, now + seconds * SECOND
        elif answer.allowed:
            self.books[-1].takes.append((now, amount))
        elif answer.retry_after is not None:
            retry = now + timedelta(seconds=answer.retry_after)
            before, after = (self.loads(time, sliding=sliding) for time in (retry - TICK, retry))
            assert after[0] <= limit - amount < before[1]
            if self.dice.random() < 0.2:
                self.follow(retry, limit - amount, sliding=sliding)

    def follow(self, retry, room, *, sliding):
        """The amount fits at the time that a refusal gave, and no sooner."""
        for time, fits in (retry - TICK, False), (retry, True):
            self.clock.set(time)
            assert take(self.main, 0, limit=room, sliding=sliding, **A_MINUTE).allowed == fits

    def settle(self):
        if self.answers:
            answer, amount = self.dice.choice(self.answers[-4:]), self.dice.randint(0, 50)
            held = self.books[-1].held.pop(answer.reservation, None)
            assert settle(self.main, answer, amount) == bool(held)
            if held:
                time = min(self.clock.now, answer.resets_at - TICK)
                self.books[-1].takes.append((time, amount))

    def refund(self):
        books, amount = self.books[-1], self.dice.randint(0, 30)
        given = refund(self.main, amount, **A_MINUTE)
        assert given == min(amount, books.used(self.period))
        books.takes.append((self.clock.now, -given))

    def reset(self):
        books = self.books[-1]
        self.main.execute("DELETE FROM sc_quotas")
        for period in self.period - 1, self.period:
            books.takes.append((NOON + period * MINUTE, -books.used(period)))
        books.held = {name: (made, 0, expiry) for name, (made, _, expiry) in books.held.items()}

    def compact(self):
        self.dice.choice([self.main, self.db]).execute("CALL sc_compact()")

    def open_or_close(self):
        open_or_close_level(self.main, self.books, self.dice, keep_chance=0.6)

    def act_elsewhere(self):
        other, taken = self.dice.choice(list(self.others.items()))
        if not taken or self.dice.random() < 0.4:
            other.execute("SELECT" if taken else "BEGIN")
            assert take(other, 7, limit=10**6, **A_MINUTE).allowed
            taken.append((self.clock.now, 7))
            return
        keep = self.dice.random() < 0.6
        other.execute("COMMIT" if keep else "ROLLBACK")
        for books in self.books if keep else []:
            books.takes += taken
        taken.clear()

    def wait(self):
        self.clock.set(self.clock.now + self.dice.choice([0.25, 3, 10, 20, 70]) * SECOND)

    def check(self):
        now = self.clock.now
        for connection, books in (self.main, self.books[-1]), (self.db, self.books[0]):
            expected = books.used(self.period), books.reserved(self.period, now)
            assert shown(connection) == ([expected] if books.load(now, 2 * MINUTE) else [])

        # Others must allow for every way that the open transactions could end.
        seen = 10**6 - left(self.db, limit=10**6, **A_MINUTE)
        if len(self.books) == 1:
            assert seen == self.loads(now, sliding=False)[0]
        elif all(books.held.keys() >= self.books[0].held.keys() for books in self.books):
            taken = sum(Books(each).used(self.period) for each in self.others.values())
            assert seen >= taken + max(books.load(now) for books in self.books)


@pytest.mark.parametrize("seed", range(4))
def test_random_calls_agree_with_a_model(db, clock, seed):
    model = Model(db, clock, seed)
    steps = {
        model.ask: 10,
        model.settle: 4,
        model.refund: 2,
        model.reset: 0.5,
        model.compact: 1,
        model.open_or_close: 3,
        model.act_elsewhere: 4,
        model.wait: 3,
    }
    for step in model.dice.choices(list(steps), list(steps.values()), k=700):
        step()
        model.check()
