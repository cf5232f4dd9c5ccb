"""Random interleavings of increments, takes, savepoints, resets and compaction match a ledger."""

from hypothesis import strategies as st
from hypothesis.stateful import rule, run_state_machine_as_test

from model import Transactions, nonzero, sessions

KEYS = ["a", "b", ""]
keys = st.sampled_from(KEYS)
deltas = st.integers(-5, 100)


def named(key):
    return ("named", key)


class NamedCounters(Transactions):
    def __init__(self, db):
        super().__init__(db)
        db.execute("TRUNCATE sc_buckets")

    def totals(self, connection):
        rows = connection.rows("SELECT key, total FROM sc_counters")
        assert len(rows) == len(dict(rows))
        return super().totals(connection) | {named(key): total for key, total in rows}

    @rule(session=sessions, key=keys, delta=deltas)
    def increment(self, session, key, delta):
        with self.statement(session) as connection:
            connection.execute("SELECT sc_increment(%s, %s)", [key, delta])
            self.record(session, named(key), delta)

    @rule(session=sessions, rows=st.lists(st.tuples(keys, deltas), min_size=1, max_size=4))
    def insert(self, session, rows):
        with self.statement(session) as connection:
            connection.execute(
                "INSERT INTO sc_counters (key, total) SELECT * FROM unnest(%s::text[], %s::int[])",
                [list(column) for column in zip(*rows, strict=True)],
            )
            for key, delta in rows:
                self.record(session, named(key), delta)

    @rule(session=sessions, key=keys)
    def total(self, session, key):
        with self.statement(session, reads=True) as connection:
            total = connection.value("SELECT sc_total(%s)", [key])
            assert total == self.visible(session)[named(key)]

    @rule(session=sessions, key=keys)
    def reset(self, session, key):
        with self.statement(session, reads=True, contends_for=[named(key)]) as connection:
            removed = connection.value("SELECT sc_reset(%s)", [key])
            assert removed == self.visible(session)[named(key)]
            self.record(session, named(key), -removed, locks=True)

    @rule(session=sessions, chosen=st.lists(keys, min_size=1, unique=True))
    def delete(self, session, chosen):
        with self.statement(session, reads=True, contends_for=map(named, chosen)) as connection:
            removed = connection.rows(
                "DELETE FROM sc_counters WHERE key = ANY (%s) RETURNING key, total", [chosen]
            )
            visible = self.visible(session)
            assert nonzero(dict(removed)) == nonzero({key: visible[named(key)] for key in chosen})
            for key, total in removed:
                self.record(session, named(key), -total, locks=True)

    @rule(session=sessions)
    def spill(self, session):
        """Push what is pending out to disk, with long keys that are then rolled back."""
        with self.statement(session) as connection:
            connection.execute("""
                SAVEPOINT filler;
                SELECT count(sc_increment(lpad(i::text, 1000))) FROM generate_series(1, 1500) i;
                ROLLBACK TO filler;
                RELEASE filler
            """)


def item(key):
    return ("stock", key)


class Stock(Transactions):
    items = st.sampled_from(KEYS[:2])
    amounts = st.one_of(st.integers(1, 5), st.integers(1, 120))

    def __init__(self, db):
        super().__init__(db)
        db.execute("TRUNCATE sc_stock_buckets")

    def totals(self, connection):
        rows = connection.rows("SELECT key, available, sc_stock_left(key) FROM sc_stock")
        assert all(0 <= by_view == by_function for _, by_view, by_function in rows)
        return super().totals(connection) | {item(key): units for key, units, _ in rows}

    @rule(session=sessions, key=items, amount=amounts)
    def add(self, session, key, amount):
        with self.statement(session) as connection:
            connection.execute("SELECT sc_stock_add(%s, %s)", [key, amount])
            self.record(session, item(key), amount)

    @rule(session=sessions, key=items, amounts=st.lists(amounts, min_size=1, max_size=3))
    def take(self, session, key, amounts):
        with self.statement(session, reads=True, contends_for=[item(key)]) as connection:
            for amount in amounts:
                taken = connection.value("SELECT sc_stock_take(%s, %s)", [key, amount])
                assert taken == (self.visible(session)[item(key)] >= amount)
                if taken:
                    self.record(session, item(key), -amount, locks=True)

    @rule(session=sessions, key=items)
    def withdraw(self, session, key):
        with self.statement(session, reads=True, contends_for=[item(key)]) as connection:
            rows = connection.rows("DELETE FROM sc_stock WHERE key = %s RETURNING available", [key])
            removed = sum(units for (units,) in rows)
            assert removed == self.visible(session)[item(key)]
            self.record(session, item(key), -removed, locks=True)


def test_named_counters(db):
    run_state_machine_as_test(lambda: NamedCounters(db))


def test_stock(db):
    run_state_machine_as_test(lambda: Stock(db))
