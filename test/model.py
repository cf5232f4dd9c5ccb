"""A Hypothesis model of transactions on several connections, for any kind of counter.

The model is a ledger.  A transaction's changes are signed amounts, a removal being the
negative of what it returned, and a read must give the committed ledger as of its
snapshot plus those changes.  Entries are keyed by (kind, key).

One thread drives every connection, so a statement that waited would never be released;
lock_timeout turns the wait into an error, which only statements that may wait survive.
While a transaction holds the locks of DDL, it gets every statement.

Transactions here knows no kind of counter.  A subclass for each kind adds its rules and
its totals(), and a machine may inherit from several of them.
"""

import itertools
import time
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from psycopg import OperationalError, errors

from spills import LEAST_MEMORY, SPILL_AND_UNDO
from support import LEVELS

SESSIONS = 3
choices = st.integers(0, SESSIONS - 1)
sessions = st.builds(lambda machine, choice: machine.session_for(choice), st.runner(), choices)


@dataclass
class Work:
    """What a transaction has done since its start, or since one savepoint."""

    changes: Counter = field(default_factory=Counter)
    locked: set = field(default_factory=set)  # entries whose rows it may hold
    has_ddl: bool = False
    has_reshaped: bool = False  # by DDL that makes, drops or rewrites relations
    cursors: list = field(default_factory=list)

    def absorb(self, released):
        self.changes.update(released.changes)
        self.locked |= released.locked
        self.has_ddl |= released.has_ddl
        self.has_reshaped |= released.has_reshaped
        self.cursors += released.cursors


@dataclass
class Transaction:
    level: str
    snapshot: Counter  # the committed ledger at its start
    started: int  # the model's clock then
    stack: list = field(default_factory=lambda: [Work()])
    has_read: bool = False
    has_moved_rows: bool = False  # by removal or DDL, even if since rolled back
    has_had_cursor: bool = False
    committed: bool = False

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


def reconnect(db):
    """Waits out a crash, so that Hypothesis can go on to shrink the steps that caused it."""
    db.disconnect()
    deadline = time.monotonic() + 60
    while True:
        try:
            prepared = db.rows(
                "SELECT gid FROM pg_prepared_xacts WHERE database = current_database()"
            )
            break
        except OperationalError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.05)
    for (name,) in prepared:
        db.execute(f"ROLLBACK PREPARED '{name}'")


def nonzero(ledger):
    return {entry: amount for entry, amount in ledger.items() if amount}


class Transactions(RuleBasedStateMachine):
    def __init__(self, db):
        super().__init__()
        self.db = db
        settings = {"lock_timeout": "30ms", **LEAST_MEMORY}
        self.connections = [db.connect(settings=settings) for _ in range(SESSIONS + 1)]
        self.outsider = self.connections.pop()  # never in a transaction
        self.open = {}  # by session
        self.prepared = {}  # by name
        self.committed = Counter()
        self.clock = itertools.count()
        self.rewritten = {}  # when each entry's rows last changed

    def teardown(self):
        reconnect(self.db)

    def totals(self, connection):
        """Every entry as the connection reads it; each kind adds its own."""
        return {}

    # For the rules of each kind of counter.

    def session_for(self, choice):
        return next(iter(self.open)) if self.locked_by_ddl() else choice

    def locked_by_ddl(self):
        return any(work.has_ddl for each in self.open.values() for work in each.stack)

    def after_ddl(self, session, reshaped):
        """For rules whose expectations DDL changes."""

    def assert_reads_right(self, session):
        assert nonzero(self.totals(self.connections[session])) == nonzero(self.visible(session))

    def visible(self, session):
        transaction = self.open[session]
        base = self.committed if transaction.level == LEVELS[0] else transaction.snapshot
        return added(base, transaction.changes)

    def record(self, session, entry, amount, *, locks=False):
        work = self.open[session].stack[-1]
        work.changes[entry] += amount
        if locks:
            work.locked.add(entry)
            self.open[session].has_moved_rows = True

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

    def _prepare(self, session):
        name = f"model {next(self.clock)}"
        blocks_everyone = self.locked_by_ddl()
        with self.statement(session) as connection:
            connection.execute(f"PREPARE TRANSACTION '{name}'")
            transaction = self.prepared[name] = self.open.pop(session)
            transaction.stack[0].locked |= set(transaction.changes)
            if blocks_everyone:
                self._finish_prepared(name, commit=True)

    def _finish_prepared(self, name, *, commit):
        self.outsider.execute(f"{'COMMIT' if commit else 'ROLLBACK'} PREPARED '{name}'")
        transaction = self.prepared.pop(name)
        if commit:
            self._apply(transaction)

    def _savepoint(self, session):
        """Returns the depth to leave it by."""
        stack = self.open[session].stack
        self.connections[session].execute(f"SAVEPOINT s{len(stack)}")
        stack.append(Work())
        return len(stack) - 1

    def _release(self, session, depth):
        stack = self.open[session].stack
        self.connections[session].execute(f"RELEASE s{depth}")
        for work in stack[depth:]:
            stack[depth - 1].absorb(work)
        del stack[depth:]

    def _rollback_to(self, session, depth):
        self.connections[session].execute(f"ROLLBACK TO s{depth}")
        self.open[session].stack[depth:] = [Work()]

    def _rollback(self, session):
        self.connections[session].rollback()
        del self.open[session]

    def _apply(self, transaction):
        transaction.committed = True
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

    @precondition(lambda self: len(self.open) < SESSIONS and not self.locked_by_ddl())
    @rule(level=st.sampled_from(LEVELS), buckets=st.sampled_from([1, 2, 64]))
    def begin(self, level, buckets):
        session = min(set(range(SESSIONS)) - set(self.open))
        self.connections[session].execute(f"SET sharded_counter.buckets = {buckets}")
        self._begin(session, level)

    @precondition(lambda self: self.open)
    @rule(choice=choices, how=st.sampled_from(["commit", "prepare", "rollback"]))
    def end(self, choice, how):
        session = self._pick(choice)
        if how == "commit":
            self._commit(session)
        elif how == "rollback":
            self._rollback(session)
        else:
            self._prepare(session)

    @precondition(lambda self: self.prepared)
    @rule(choice=choices, commit=st.booleans())
    def finish_prepared(self, choice, commit):
        self._finish_prepared(list(self.prepared)[choice % len(self.prepared)], commit=commit)

    @precondition(lambda self: self.open)
    @rule(choice=choices)
    def savepoint(self, choice):
        self._savepoint(self._pick(choice))

    @precondition(_has_savepoint)
    @rule(choice=choices, back=st.integers(0, 2), keep=st.booleans())
    def leave_savepoint(self, choice, back, keep):
        session = self._pick(choice, with_savepoint=True)
        depth = max(1, len(self.open[session].stack) - 1 - back)
        (self._release if keep else self._rollback_to)(session, depth)

    @precondition(lambda self: self.open)
    @rule(choice=choices)
    def spill(self, choice):
        self.connections[self._pick(choice)].execute(SPILL_AND_UNDO)

    @precondition(lambda self: not self.locked_by_ddl())
    @rule()
    def compact(self):
        self.outsider.execute("CALL sc_compact()")
        self.rewritten.update(dict.fromkeys(self.committed, next(self.clock)))

    @rule(session=sessions)
    def read_everything(self, session):
        with self.statement(session, reads=True):
            self.assert_reads_right(session)

    @invariant()
    def every_reader_agrees(self):
        if not self.locked_by_ddl():
            assert nonzero(self.totals(self.outsider)) == nonzero(self.committed)
        # A SERIALIZABLE transaction that read would be allowed to fail from then on.
        for session, transaction in self.open.items():
            if transaction.level != "serializable":
                self.assert_reads_right(session)
