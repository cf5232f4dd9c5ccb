"""A Hypothesis model of transactions on several connections, for any kind of counter.

The model is a ledger.  A transaction's changes are signed amounts, a removal being the
negative of what it returned, and a read must give the committed ledger as of its
snapshot plus those changes.  Entries are keyed by (kind, key).

One thread drives every connection, so a statement that waited would never be released;
lock_timeout turns the wait into an error, which only statements that may wait survive.

Transactions here knows no kind of counter.  A subclass for each kind adds its rules and
its totals(), and a machine may inherit from several of them.
"""

import itertools
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from psycopg import errors

from support import LEVELS

SESSIONS = 3
sessions = st.integers(0, SESSIONS - 1)


@dataclass
class Work:
    """What a transaction has done since its start, or since one savepoint."""

    changes: Counter = field(default_factory=Counter)
    locked: set = field(default_factory=set)  # entries whose rows it may hold


@dataclass
class Transaction:
    level: str
    snapshot: Counter  # the committed ledger at its start
    started: int  # the model's clock then
    stack: list = field(default_factory=lambda: [Work()])
    has_read: bool = False

    @property
    def changes(self):
        return added(*(work.changes for work in self.stack))

    @property
    def locked(self):
        return set().union(*(work.locked for work in self.stack))


def added(*ledgers):
    """Counter's own + would drop the negative amounts."""
    total = Counter()
    for ledger in ledgers:
        total.update(ledger)
    return total


def nonzero(ledger):
    return {entry: amount for entry, amount in ledger.items() if amount}


class Transactions(RuleBasedStateMachine):
    def __init__(self, db):
        super().__init__()
        self.db = db
        settings = {"lock_timeout": "30ms", "maintenance_work_mem": "1MB"}
        self.connections = [db.connect(settings=settings) for _ in range(SESSIONS + 1)]
        self.outsider = self.connections.pop()  # never in a transaction
        self.open = {}  # by session
        self.prepared = {}  # by name
        self.committed = Counter()
        self.clock = itertools.count()
        self.rewritten = {}  # when each entry's rows last changed

    def teardown(self):
        self.db.disconnect()
        for name in self.prepared:
            self.db.execute(f"ROLLBACK PREPARED '{name}'")

    def totals(self, connection):
        """Every entry as the connection reads it; each kind adds its own."""
        return {}

    # For the rules of each kind of counter.

    def visible(self, session):
        transaction = self.open[session]
        base = self.committed if transaction.level == LEVELS[0] else transaction.snapshot
        return added(base, transaction.changes)

    def record(self, session, entry, amount, *, locks=False):
        work = self.open[session].stack[-1]
        work.changes[entry] += amount
        if locks:
            work.locked.add(entry)

    @contextmanager
    def statement(self, session, *, reads=False, contends_for=()):
        """Yield the session's connection, in a transaction: its own, or one for the block.

        A failure that the promises allow ends the block and rolls the transaction back.
        """
        alone = session not in self.open
        if alone:
            self._begin(session, LEVELS[0])
        transaction = self.open[session]
        transaction.has_read |= reads
        try:
            yield self.connections[session]
        except (errors.LockNotAvailable, errors.SerializationFailure) as error:
            if not self._may_fail(transaction, error, set(contends_for)):
                raise
            self._rollback(session)
        else:
            if alone:
                self._commit(session)

    def _may_fail(self, transaction, error, entries):
        if isinstance(error, errors.LockNotAvailable):
            others = [*self.open.values(), *self.prepared.values()]
            return any(entries & other.locked for other in others if other is not transaction)
        if transaction.level == "serializable" and transaction.has_read:
            return True
        stale = any(self.rewritten.get(entry, -1) > transaction.started for entry in entries)
        return stale and transaction.level != LEVELS[0]

    def _begin(self, session, level):
        self.connections[session].execute(f"BEGIN ISOLATION LEVEL {level}; SELECT 1")
        self.open[session] = Transaction(level, self.committed.copy(), next(self.clock))

    def _commit(self, session):
        with self.statement(session) as connection:
            connection.execute("COMMIT")
            self._apply(self.open.pop(session))

    def _rollback(self, session):
        self.connections[session].rollback()
        del self.open[session]

    def _apply(self, transaction):
        self.committed.update(transaction.changes)
        self.rewritten.update(dict.fromkeys(transaction.changes, next(self.clock)))

    def _pick(self, choice, *, with_savepoint=False):
        eligible = [s for s, t in self.open.items() if len(t.stack) > with_savepoint]
        return eligible[choice % len(eligible)]

    def _has_savepoint(self):
        return any(len(transaction.stack) > 1 for transaction in self.open.values())

    @initialize(levels=st.lists(st.sampled_from(LEVELS), max_size=SESSIONS))
    def start(self, levels):
        for session, level in enumerate(levels):
            self._begin(session, level)

    @precondition(lambda self: len(self.open) < SESSIONS)
    @rule(level=st.sampled_from(LEVELS), buckets=st.sampled_from([1, 2, 64]))
    def begin(self, level, buckets):
        session = min(set(range(SESSIONS)) - set(self.open))
        self.connections[session].execute(f"SET sharded_counter.buckets = {buckets}")
        self._begin(session, level)

    @precondition(lambda self: self.open)
    @rule(choice=sessions, how=st.sampled_from(["commit", "prepare", "rollback"]))
    def end(self, choice, how):
        session = self._pick(choice)
        if how == "commit":
            self._commit(session)
        elif how == "rollback":
            self._rollback(session)
        else:
            name = f"model {next(self.clock)}"
            with self.statement(session) as connection:
                connection.execute(f"PREPARE TRANSACTION '{name}'")
                transaction = self.prepared[name] = self.open.pop(session)
                transaction.stack[0].locked |= set(transaction.changes)

    @precondition(lambda self: self.prepared)
    @rule(choice=sessions, commit=st.booleans())
    def finish_prepared(self, choice, commit):
        name = list(self.prepared)[choice % len(self.prepared)]
        self.outsider.execute(f"{'COMMIT' if commit else 'ROLLBACK'} PREPARED '{name}'")
        transaction = self.prepared.pop(name)
        if commit:
            self._apply(transaction)

    @precondition(lambda self: self.open)
    @rule(choice=sessions)
    def savepoint(self, choice):
        session = self._pick(choice)
        stack = self.open[session].stack
        self.connections[session].execute(f"SAVEPOINT s{len(stack)}")
        stack.append(Work())

    @precondition(_has_savepoint)
    @rule(choice=sessions, back=st.integers(0, 2), keep=st.booleans())
    def leave_savepoint(self, choice, back, keep):
        session = self._pick(choice, with_savepoint=True)
        stack = self.open[session].stack
        depth = max(1, len(stack) - 1 - back)
        self.connections[session].execute(f"{'RELEASE' if keep else 'ROLLBACK TO'} s{depth}")
        if keep:
            for work in stack[depth:]:
                stack[depth - 1].changes.update(work.changes)
                stack[depth - 1].locked |= work.locked
        stack[depth:] = [] if keep else [Work()]

    @rule()
    def compact(self):
        self.outsider.execute("CALL sc_compact()")
        self.rewritten.update(dict.fromkeys(self.committed, next(self.clock)))

    @rule(session=sessions)
    def read_everything(self, session):
        with self.statement(session, reads=True) as connection:
            assert nonzero(self.totals(connection)) == nonzero(self.visible(session))

    @invariant()
    def every_reader_agrees(self):
        assert nonzero(self.totals(self.outsider)) == nonzero(self.committed)
        # A SERIALIZABLE transaction that read would be allowed to fail from then on.
        for session, transaction in self.open.items():
            if transaction.level != "serializable":
                assert nonzero(self.totals(self.connections[session])) == nonzero(
                    self.visible(session)
                )
