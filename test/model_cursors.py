"""The model's rules for cursors, kept open across writes, spills, savepoints and DDL.

A cursor on the view must give what its query gave at DECLARE.  A function in a cursor starts
its reads later, and which of the transaction's writes are "earlier" is then not promised.  So
each total that it gives must be one that the key has had while the cursor was open.
"""

from collections import Counter
from dataclasses import dataclass, field

from hypothesis import strategies as st
from hypothesis.stateful import precondition, rule
from psycopg import Error, errors

from model import sessions
from model_counters import KEYS, NOT_FILLER, spills, writes
from model_ddl import BucketTableDDL, alterations
from support import LEVELS

# Setting model.divisor to 0 makes a FETCH fail in the midst of its scan.
TOTAL = "total / current_setting('model.divisor')::int"
EACH_KEY = f"unnest(ARRAY{sorted(KEYS)}) k"
SCAN = f"SELECT key, {TOTAL} AS total FROM {{view}} WHERE {NOT_FILLER} ORDER BY key"
PROBES = f"SELECT k AS key, (SELECT {TOTAL} FROM {{view}} WHERE key = k) AS total FROM {EACH_KEY}"
QUERIES = [
    SCAN,
    f"{SCAN} DESC",
    PROBES,
    f"""SELECT key, {TOTAL} FROM {EACH_KEY},
        LATERAL (SELECT * FROM {{view}} WHERE key >= k AND {NOT_FILLER} ORDER BY key LIMIT 2) v""",
]

PAIRS = "SELECT jsonb_build_array(key, total) FROM"
FUNCTIONS = {
    "lazy_probes": f"LANGUAGE sql STABLE AS $$ {PAIRS} ({PROBES}) q $$",
    "lazy_scan": f"LANGUAGE sql STABLE AS $$ {PAIRS} ({SCAN}) q $$",
    "volatile_probes": f"LANGUAGE sql VOLATILE AS $$ {PAIRS} ({PROBES}) q $$",
    "plpgsql_scan": f"""LANGUAGE plpgsql STABLE AS $$
        BEGIN RETURN QUERY {PAIRS} ({SCAN}) q; END $$""",
}
CALLS = 4

queries = st.sampled_from(QUERIES)
functions = st.sampled_from(list(FUNCTIONS))
options = st.sampled_from(["NO SCROLL CURSOR", "CURSOR", "SCROLL CURSOR"])
cursor_choices = st.integers(0, 3)
counts = st.sampled_from([1, 2, 3, 1, 20])
steps = st.one_of(writes, spills, st.tuples(st.just("alter"), st.just("release"), alterations))
some_steps = st.lists(steps, min_size=1, max_size=3)
few_steps = st.just([]) | some_steps
ADD_TO_EVERY_KEY = ("insert", [(key, 1000) for key in KEYS])


@dataclass(eq=False)
class Cursor:
    name: str
    session: int
    hold: bool
    may_fail = False


@dataclass(eq=False)
class ViewCursor(Cursor):
    rows: list
    scroll: bool
    position: int = 0  # 0 is before the first row

    def fetch(self, connection, count):
        if count < 0 and self.scroll:
            expected = self.rows[: max(self.position - 1, 0)][::-1][:-count]
        else:
            count = abs(count)
            expected = self.rows[self.position :][:count]
        assert connection.rows(f"FETCH {count} {self.name}") == expected
        self.position = min(max(self.position + count, 0), len(self.rows) + 1)

    def witness(self, transaction, committed):
        pass


@dataclass(eq=False)
class FunctionCursor(Cursor):
    volatile: bool
    bases: list  # the committed ledgers that it may read
    changes: list = field(default_factory=list)  # each state of its transaction's own
    unread: list = field(
        default_factory=lambda: [(call, key) for call in range(CALLS) for key in sorted(KEYS)]
    )

    def fetch(self, connection, count):
        rows = connection.rows(f"FETCH {abs(count)} {self.name}")
        totals = {(call, key): total or 0 for call, (key, total) in rows}
        assert [place for place in self.unread if place in totals] == [
            (call, key) for call, (key, _) in rows
        ]
        at_end = len(rows) < abs(count)
        passed = len(self.unread) if at_end else self.unread.index(list(totals)[-1]) + 1
        for call, key in self.unread[:passed]:
            entry = ("total", key)
            possible = {base[entry] + own[entry] for base in self.bases for own in self.changes}
            assert totals.get((call, key), 0) in possible
        del self.unread[:passed]

    def witness(self, transaction, committed):
        self.changes.append(transaction.changes)
        if transaction.level == LEVELS[0] and (self.volatile or transaction.has_moved_rows):
            self.bases.append(Counter(committed))


class Cursors(BucketTableDDL):
    def __init__(self, db):
        super().__init__(db)
        self.held = []  # those that outlived their transactions
        for connection in self.connections:
            connection.execute("SET model.divisor = 1")
        for name, definition in FUNCTIONS.items():
            body = definition.format(view=self.view)
            db.execute(f"CREATE OR REPLACE FUNCTION {name}() RETURNS SETOF jsonb {body}")

    def session_for(self, choice):
        """Mostly one session, since the faults sought take many steps in one transaction."""
        return super().session_for(choice // 2)

    def cursors_of(self, session):
        return [cursor for work in self.open[session].stack for cursor in work.cursors]

    def _all_cursors(self):
        return [cursor for session in self.open for cursor in self.cursors_of(session)] + self.held

    def _fetchable(self):
        return [
            cursor
            for cursor in self._all_cursors()
            if self.session_may_run(cursor.session) and not self._could_outlive_relation(cursor)
        ]

    def session_may_run(self, session):
        return session in self.open or not self.locked_by_ddl()

    def _could_outlive_relation(self, cursor):
        """PostgreSQL itself cannot roll back a relation that a suspended function has open."""
        if cursor in self.held or isinstance(cursor, ViewCursor):
            return False
        stack = self.open[cursor.session].stack
        depth = next(depth for depth, work in enumerate(stack) if cursor in work.cursors)
        return any(work.has_reshaped for work in stack[depth + 1 :])

    def _witness(self, session):
        for cursor in self.cursors_of(session):
            cursor.witness(self.open[session], self.committed)

    def _close(self, cursor):
        self.connections[cursor.session].execute(f"CLOSE {cursor.name}")
        stack = self.open[cursor.session].stack if cursor.session in self.open else []
        for cursors in [self.held, *(work.cursors for work in stack)]:
            if cursor in cursors:
                cursors.remove(cursor)

    def _declare(self, cursor, option, query):
        hold = "WITH HOLD" if cursor.hold else ""
        self.connections[cursor.session].execute(
            f"DECLARE {cursor.name} {option} {hold} FOR {query}"
        )
        self.open[cursor.session].stack[-1].cursors.append(cursor)
        self.open[cursor.session].has_had_cursor = True
        self._witness(cursor.session)

    def _fetch(self, cursor, count, *, sabotage=False):
        session = cursor.session
        with self.statement(session) as connection:
            self._witness(session)
            if not (sabotage or cursor.may_fail):
                cursor.fetch(connection, count)
                return
            depth = self._savepoint(session)
            connection.execute(f"SET LOCAL model.divisor = {int(not sabotage)}")
            try:
                cursor.fetch(connection, count)
            except Error as error:
                expected = cursor.may_fail or isinstance(error, errors.DivisionByZero)
                if connection.broken or not expected:
                    raise
                # Left open, so that what its scan holds lingers until the transaction ends.
                for work in self.open[session].stack:
                    work.cursors = [other for other in work.cursors if other is not cursor]
            self._rollback_to(session, depth)
            self._release(session, depth)

    def after_ddl(self, session, reshaped):
        """A SQL function keeps its plan for the whole query, whatever that names."""
        super().after_ddl(session, reshaped)
        self._witness(session)
        for cursor in self.cursors_of(session):
            cursor.may_fail |= reshaped and isinstance(cursor, FunctionCursor)

    def _rollback_to(self, session, depth):
        super()._rollback_to(session, depth)
        self._witness(session)

    def _commit(self, session):
        for cursor in self.cursors_of(session):
            if cursor.hold and cursor.may_fail:
                self._close(cursor)
        self._witness(session)
        transaction, cursors = self.open[session], self.cursors_of(session)
        super()._commit(session)
        if transaction.committed:
            self.held += [cursor for cursor in cursors if cursor.hold]

    def _prepare(self, session):
        for cursor in self.cursors_of(session):
            if cursor.hold:
                self._close(cursor)
        super()._prepare(session)

    @rule(session=sessions, query=queries, option=options, hold=st.booleans(), then=few_steps)
    def declare_on_view(self, session, query, option, hold, then):
        self.in_transaction(session)
        query = query.format(view=self.view)
        with self.statement(session, reads=True) as connection:
            rows = connection.rows(query)
            visible = self.visible(session)
            assert all((total or 0) == visible["total", key] for key, total in rows)
            name = f"c{next(self.clock)}"
            cursor = ViewCursor(name, session, hold, rows, scroll=option.startswith("SCROLL"))
            self._declare(cursor, option, query)
        # A scan reads its deltas at the first FETCH, by when they may have changed.
        if then and session in self.open and self.run_steps(session, then):
            self._fetch(cursor, 2)

    @rule(session=sessions, function=functions, hold=st.booleans(), count=st.integers(1, 3))
    def declare_on_function(self, session, function, hold, count):
        transaction = self.in_transaction(session)
        # PostgreSQL starts a SQL function over if it was first run in a savepoint that has ended.
        if len(transaction.stack) > 1 and "LANGUAGE sql" in FUNCTIONS[function]:
            self._release(session, 1)
        base = self.committed if transaction.level == LEVELS[0] else transaction.snapshot
        name = f"c{next(self.clock)}"
        cursor = FunctionCursor(name, session, hold, "volatile" in function, [Counter(base)])
        with self.statement(session, reads=True):
            # In the select list, a SQL function runs only as far as each FETCH needs.
            query = f"SELECT call, {function}() FROM generate_series(0, {CALLS - 1}) call"
            self._declare(cursor, "NO SCROLL CURSOR", query)
            cursor.fetch(self.connections[session], count)

    def _choose(self, choice):
        cursors = self._fetchable()
        return cursors[choice % len(cursors)]

    @precondition(_fetchable)
    @rule(choice=cursor_choices, count=counts, backward=st.booleans())
    def fetch(self, choice, count, backward):
        self._fetch(self._choose(choice), -count if backward else count)

    @precondition(_fetchable)
    @rule(choice=cursor_choices, count=counts)
    def fail_a_fetch(self, choice, count):
        self._fetch(self._choose(choice), count, sabotage=True)

    def _fetch_across_rollback(self, cursor, inside, count, after):
        session = cursor.session
        transaction = self.in_transaction(session)
        depth = self._savepoint(session)
        if not self.run_steps(session, inside):
            return
        self._fetch(cursor, count)
        if self.open.get(session) is not transaction:
            return
        self._rollback_to(session, depth)
        if self.run_steps(session, after) and cursor in self._fetchable():
            self._fetch(cursor, 3)

    @precondition(_fetchable)
    @rule(choice=cursor_choices, inside=some_steps, count=counts, after=few_steps)
    def fetch_across_rollback(self, choice, inside, count, after):
        self._fetch_across_rollback(self._choose(choice), inside, count, after)

    @rule(
        function=functions,
        before=st.just([ADD_TO_EVERY_KEY]) | few_steps,
        inside=some_steps,
        after=few_steps,
    )
    def suspend_function_across_rollback(self, function, before, inside, after):
        """A scan starts in a savepoint and goes on after it: too long a story for chance."""
        session = self.session_for(0)
        self.insert(session, [(key, 200) for key in KEYS])
        if session in self.open:
            self._commit(session)
        self.in_transaction(session)
        if not self.run_steps(session, before):
            return
        self.declare_on_function(session, function, hold=False, count=len(KEYS))
        if session in self.open:
            self._fetch_across_rollback(self.cursors_of(session)[-1], inside, 1, after)

    @precondition(_fetchable)
    @rule(choice=cursor_choices)
    def finish_cursor(self, choice):
        cursor = self._choose(choice)
        self._fetch(cursor, 20)
        if cursor in self._all_cursors():
            self._close(cursor)
