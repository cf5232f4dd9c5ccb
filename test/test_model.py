"""Random interleavings of writes, savepoints, spills, cursors and DDL match a ledger."""

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import rule, run_state_machine_as_test

from model import Transactions, sessions
from model_counters import (
    FILLER,
    KEYS,
    NOT_FILLER,
    NamedCounters,
    PartitionedCounters,
    TypedCounters,
)
from model_cursors import Cursors
from model_ddl import PartitionDDL, ShardedTableDDL
from spills import LEAST_MEMORY, SPILL_AND_UNDO
from totals import WITH_INDEX, uses_index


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


class NamedWithCursors(Cursors, NamedCounters):
    pass


class TypedWithCursors(Cursors, ShardedTableDDL, TypedCounters):
    pass


class PartitionedWithCursors(Cursors, PartitionDDL, PartitionedCounters):
    pass


class Ranked(Transactions):
    """Every read of all totals is repeated through an index on them."""

    def __init__(self, db):
        super().__init__(db)
        db.execute(f"CALL sc_create_index('{self.view}', 'total DESC')")

    def teardown(self):
        super().teardown()
        self.db.execute(f"DROP INDEX IF EXISTS {self.view}_total_idx")

    def totals(self, connection):
        query = f"SELECT total, key FROM {self.view} WHERE {NOT_FILLER} ORDER BY total DESC"
        connection.execute(WITH_INDEX)
        # While the table is unsharded, the index of that name is a plain one.
        has_index = connection.value(f"""SELECT EXISTS (SELECT FROM pg_index
            WHERE indexrelid = to_regclass('{self.view}_total_idx') AND indpred IS NOT NULL)""")
        assert uses_index(connection, query) == has_index
        rows = connection.rows(query)
        connection.execute("RESET enable_sort; RESET enable_seqscan")
        totals = super().totals(connection)
        assert [total for total, _ in rows] == sorted((total for total, _ in rows), reverse=True)
        assert sorted((key, total) for total, key in rows) == sorted(
            (key, total)
            for (column, key), total in totals.items()
            if column == "total" and key != FILLER
        )
        return totals


class RankedNamed(Ranked, NamedCounters):
    pass


class RankedPartitioned(Ranked, PartitionDDL, PartitionedCounters):
    pass


def run(machine, db, *, share):
    fewer = settings(max_examples=int(settings().max_examples * share))
    run_state_machine_as_test(lambda: machine(db), settings=fewer)


def test_named_counters(db):
    run(NamedCounters, db, share=0.5)


def test_stock(db):
    run(Stock, db, share=1)


@pytest.mark.parametrize("machine", [NamedWithCursors, TypedWithCursors, PartitionedWithCursors])
def test_cursors_and_ddl(db, machine):
    run(machine, db, share=0.3)


@pytest.mark.parametrize("machine", [RankedNamed, RankedPartitioned])
def test_indexes_on_totals(new_server, machine):
    # The model knows when rows move, so the rule "compact" stands in for the upkeep worker.
    run(machine, new_server({"max_worker_processes": 0}), share=0.3)


def test_the_models_spill_reaches_a_file(db):
    connection = db.connect(settings=LEAST_MEMORY)
    connection.execute(f"BEGIN; SELECT sc_increment('a'); {SPILL_AND_UNDO}")
    assert connection.value("SELECT count(*) FROM pg_ls_tmpdir()") > 0
