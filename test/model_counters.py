"""The model's rules for counters whose view has a text `key` and a `total`."""

from collections import Counter

from hypothesis import strategies as st
from hypothesis.stateful import rule

from model import Transactions, nonzero, sessions
from spills import FILLER_KEYS, FILLER_LENGTH, SPILL_AND_UNDO
from support import LEVELS

KEYS = ["a", "b", ""]
keys = st.sampled_from(KEYS)
deltas = st.integers(-5, 100)

# Long keys that sort between the model's own.  The ledger has only their sum.
FILLER = "filler"
FILLER_ROWS = f"""
    SELECT rpad((ARRAY['0', 'a', 'b'])[i % 3 + 1] || i, {FILLER_LENGTH}), 1
    FROM generate_series(1, {FILLER_KEYS}) i"""
NOT_FILLER = f"octet_length(key) < {FILLER_LENGTH}"

# Steps for rules that do several things at once, as (method, *arguments).
writes = st.one_of(
    st.tuples(st.just("insert"), st.lists(st.tuples(keys, deltas), min_size=1, max_size=3)),
    st.tuples(st.just("delete"), st.lists(keys, min_size=1, max_size=1)),
)
spills = st.sampled_from([("spill_and_undo",), ("spill_and_undo",), ("spill_and_keep",)])


class KeyedCounters(Transactions):
    """Entries are (column, key)."""

    view = buckets = None

    def insertion(self, connection, source):
        """A statement that adds the (key, delta) rows of a query, and the columns it adds to."""
        return f"INSERT INTO {self.view} (key, total) {source}", ["total"]

    def entries(self, row):
        return {("total", row["key"]): row["total"]}

    def ledger_of(self, rows):
        ledger = Counter()
        assert len(rows) == len({row["key"] for (row,) in rows})
        for (row,) in rows:
            ledger.update(self.entries(row))
        return ledger

    def totals(self, connection):
        rows = connection.rows(f"SELECT to_jsonb(v) FROM {self.view} v WHERE {NOT_FILLER}")
        filler = connection.value(f"SELECT sum(total) FROM {self.view} WHERE NOT {NOT_FILLER}")
        return super().totals(connection) | self.ledger_of(rows) | {("total", FILLER): filler}

    def in_transaction(self, session):
        if session not in self.open:
            self._begin(session, LEVELS[0])
        return self.open[session]

    def run_steps(self, session, steps):
        """False if one of them ended the transaction, as a removal or DDL may."""
        transaction = self.open[session]
        for method, *arguments in steps:
            getattr(self, method)(session, *arguments)
            if self.open.get(session) is not transaction:
                return False
        return True

    def spill_and_undo(self, session):
        self.connections[session].execute(SPILL_AND_UNDO)

    def spill_and_keep(self, session):
        self.connections[session].execute(f"INSERT INTO {self.view} (key, total) {FILLER_ROWS}")
        self.record(session, ("total", FILLER), FILLER_KEYS)

    @rule(session=sessions, rows=st.lists(st.tuples(keys, deltas), min_size=1, max_size=4))
    def insert(self, session, rows):
        with self.statement(session) as connection:
            source = "SELECT * FROM unnest(%s::text[], %s::int[])"
            insertion, columns = self.insertion(connection, source)
            connection.execute(insertion, [list(column) for column in zip(*rows, strict=True)])
            for key, delta in rows:
                for column in columns:
                    self.record(session, (column, key), delta)

    @rule(session=sessions, key=keys)
    def look_up(self, session, key):
        with self.statement(session, reads=True) as connection:
            rows = connection.rows(f"SELECT total FROM {self.view} WHERE key = %s", [key])
            assert (rows or [(0,)]) == [(self.visible(session)["total", key],)]

    @rule(session=sessions, chosen=st.lists(keys, min_size=1, unique=True))
    def delete(self, session, chosen):
        contended = [("total", key) for key in chosen]
        with self.statement(session, reads=True, contends_for=contended) as connection:
            deletion = f"DELETE FROM {self.view} v WHERE key = ANY (%s) RETURNING to_jsonb(v)"
            removed = self.ledger_of(connection.rows(deletion, [chosen]))
            visible = self.visible(session)
            assert nonzero(removed) == nonzero({e: visible[e] for e in visible if e[1] in chosen})
            for entry, amount in removed.items():
                self.record(session, entry, -amount, locks=True)

    @rule(session=sessions, runs=st.lists(st.tuples(writes, spills), min_size=1, max_size=6))
    def spread_over_runs(self, session, runs):
        self.in_transaction(session)
        self.run_steps(session, [step for run in runs for step in run])


class NamedCounters(KeyedCounters):
    view, buckets = "sc_counters", "sc_buckets"

    def __init__(self, db):
        super().__init__(db)
        db.execute("TRUNCATE sc_buckets")

    @rule(session=sessions, key=keys, delta=deltas)
    def increment(self, session, key, delta):
        with self.statement(session) as connection:
            connection.execute("SELECT sc_increment(%s, %s)", [key, delta])
            self.record(session, ("total", key), delta)

    @rule(session=sessions, key=keys)
    def total(self, session, key):
        with self.statement(session, reads=True) as connection:
            total = connection.value("SELECT sc_total(%s)", [key])
            assert total == self.visible(session)["total", key]

    @rule(session=sessions, key=keys)
    def reset(self, session, key):
        with self.statement(session, reads=True, contends_for=[("total", key)]) as connection:
            removed = connection.value("SELECT sc_reset(%s)", [key])
            assert removed == self.visible(session)["total", key]
            self.record(session, ("total", key), -removed, locks=True)


class TypedCounters(KeyedCounters):
    """`half` is a value passed by reference, and `extra` a column that DDL adds and drops."""

    view, buckets = "tally", "tally_buckets"
    partitioning = ""

    def __init__(self, db):
        super().__init__(db)
        db.execute(f"""
            DROP TABLE IF EXISTS tally_buckets CASCADE;
            CREATE TABLE tally (half sc_sum, key text COLLATE "C" PRIMARY KEY, total sc_count)
            {self.partitioning};
            SELECT sc_shard('tally')
        """)

    def has_extra(self, connection):
        return connection.value("""
            SELECT count(*) = 1 FROM pg_attribute
            WHERE attrelid = to_regclass('tally') AND attname = 'extra'
        """)

    def insertion(self, connection, source):
        columns = ["total", "extra"] if self.has_extra(connection) else ["total"]
        statement = f"""
            INSERT INTO tally (key, half, {", ".join(columns)})
            SELECT key, delta / 2.0 {", delta" * len(columns)} FROM ({source}) s (key, delta)"""
        return statement, columns

    def entries(self, row):
        assert row["half"] * 2 == row["total"]
        return super().entries(row) | {("extra", row["key"]): row.get("extra") or 0}


class PartitionedCounters(TypedCounters):
    partitioning = "PARTITION BY LIST (key); CREATE TABLE tally_rest PARTITION OF tally DEFAULT"
