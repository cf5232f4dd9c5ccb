"""Stock under load: nothing is oversold, lost, or refused while it is there."""

import random
import threading
from functools import partial

import pytest
from psycopg import errors

from support import LEVELS, concurrently, meanwhile, pgbench, raises_sqlstate

IMPATIENT = {"lock_timeout": "1ms"}  # any wait at all is an error, however slow the machine


def rows_of(db, key):
    query = "SELECT available FROM sc_stock_buckets WHERE key = %s ORDER BY bucket"
    return [units for (units,) in db.rows(query, [key])]


def left(db, key):
    return db.value("SELECT sc_stock_left(%s)", [key])


def open_take(db, key, amount=1):
    connection = db.connect(settings=IMPATIENT)
    connection.execute("BEGIN")
    assert connection.value("SELECT sc_stock_take(%s, %s)", [key, amount])
    return connection


def test_flash_sale_sells_exactly_the_stock(db, level):
    db.execute("CREATE TABLE sales (units int); SELECT sc_stock_add('k', 1000)")
    connections = [db.connect(level=level) for _ in range(100)]
    doors = threading.Barrier(len(connections))

    def buy(connection, amount, keep):
        connection.execute("BEGIN")
        taken = connection.value("SELECT sc_stock_take('k', %s)", [amount])
        if taken:
            connection.execute("INSERT INTO sales VALUES (%s)", [amount])
        connection.execute("COMMIT" if keep else "ROLLBACK")
        return taken

    def shop(connection, dice):
        doors.wait()
        most = 40
        while most > 0:
            amount = min(dice.choice([1, 1, 1, 2, 3, 7, 40]), most)
            try:
                if not buy(connection, amount, keep=dice.random() >= 0.25):
                    # Nothing is added, so a truthful refusal stays true.
                    assert left(connection, "k") < amount
                    most = amount - 1
            except errors.SerializationFailure:
                assert level != LEVELS[0]
                connection.rollback()

    def audit():
        query = "SELECT available, (SELECT coalesce(sum(units), 0) FROM sales) FROM sc_stock"
        ((available, sold),) = db.rows(query)
        assert available >= 0
        assert available + sold == 1000

    shoppers = [partial(shop, each, random.Random(i)) for i, each in enumerate(connections)]
    meanwhile(lambda: concurrently(*shoppers), audit)
    assert db.value("SELECT sum(units) FROM sales") == 1000
    assert set(rows_of(db, "k")) == {0}


def test_takes_adds_deletes_and_compaction_keep_the_books(db):
    """pgbench fails on a deadlock, and the constraint on an untrue read."""
    db.execute("CREATE TABLE ledger (units bigint, seen bigint CHECK (seen >= 0))")
    script = r"""
        \set amount random_exponential(1, 150, 8)
        \set action random(1, 10)
        BEGIN;
        \if :action <= 2
            INSERT INTO ledger SELECT 4 * :amount FROM sc_stock_add('k', 4 * :amount);
        \else
            INSERT INTO ledger SELECT -1 * :amount, sc_stock_left('k')
            WHERE sc_stock_take('k', :amount);
        \endif
        \if :action % 4 = 0
            ROLLBACK;
        \else
            COMMIT;
        \endif
    """
    compactor, remover, auditor = db.connect(), db.connect(), db.connect()

    def remove():
        try:
            remover.execute("""
                WITH gone AS (DELETE FROM sc_stock WHERE available < 50 RETURNING available)
                INSERT INTO ledger SELECT -available FROM gone
            """)
        except errors.SerializationFailure:
            return False
        return True

    def audit():
        assert auditor.value("""
            SELECT sc_stock_left('k') = (SELECT coalesce(sum(units), 0) FROM ledger)
                   AND NOT EXISTS (SELECT FROM sc_stock_buckets WHERE available < 0)
        """)

    meanwhile(
        lambda: pgbench(db, script, clients=12, transactions=250),
        lambda: compactor.execute("CALL sc_compact('sc_stock')"),
        remove,
        audit,
    )
    audit()


def test_adds_find_rows_that_vanish_under_them(db):
    """A row may be deleted between an add's survey and its claims."""
    script = "SELECT sc_stock_add('k', 400);"
    remover = db.connect()
    _, removed = meanwhile(
        lambda: pgbench(db, script, clients=8, transactions=1500),
        lambda: sum(units for (units,) in remover.rows("DELETE FROM sc_stock RETURNING available")),
    )
    assert sum(removed) + left(db, "k") == 8 * 1500 * 400


def test_baskets_in_key_order_never_deadlock(db):
    db.execute("INSERT INTO sc_stock VALUES ('a', 3000), ('b', 3000), ('c', 3000)")
    script = r"""
        \set amount random(1, 60)
        SELECT sc_stock_take('a', :amount), sc_stock_take('b', 61 - :amount),
               sc_stock_take('c', 20);
    """
    pgbench(db, script, clients=16, transactions=10)
    assert left(db, "c") == 0


def test_one_add_lets_as_many_takes_stay_open_as_there_are_buckets(db):
    db.execute("SELECT sc_stock_add('k', 100000)")
    buyers = [open_take(db, "k") for _ in range(64)]
    db.connect(settings=IMPATIENT).execute("SELECT sc_stock_add('k', 1); CALL sc_compact()")
    for buyer in buyers:
        buyer.commit()
    assert left(db, "k") == 100000 - 64 + 1


@pytest.mark.parametrize("before", [1, 1000, 100000])
def test_takes_do_not_wait_for_a_prepared_add(db, before):
    db.execute("SELECT sc_stock_add('k', %s)", [before])
    db.execute("BEGIN; SELECT sc_stock_add('k', 10000000); PREPARE TRANSACTION 'add'")
    open_take(db, "k").commit()
    db.execute("COMMIT PREPARED 'add'")
    assert left(db, "k") == before + 10000000 - 1


def test_a_transaction_keeps_to_the_row_it_has(db):
    db.execute("SELECT sc_stock_add('k', 100000)")
    greedy = open_take(db, "k")
    greedy.execute("SELECT sc_stock_take('k') FROM generate_series(1, 500)")
    assert db.value("SELECT count(*) FROM sc_stock_buckets WHERE xmax <> 0") == 1


def test_a_take_that_had_to_wait_spreads_its_row(db):
    db.connect(settings={"sharded_counter.buckets": 1}).execute("SELECT sc_stock_add('k', 10000)")
    assert rows_of(db, "k") == [10000]
    first, second = open_take(db, "k"), db.connect()

    def commit_first():
        db.wait_until_blocked(second.info.backend_pid)
        first.commit()

    concurrently(lambda: second.execute("SELECT sc_stock_take('k')"), commit_first)
    assert (len(rows_of(db, "k")), left(db, "k")) == (64, 9998)


def test_a_refusal_keeps_nothing_even_after_waiting(db):
    db.execute("SELECT sc_stock_add('k', 64)")
    first, second = open_take(db, "k"), db.connect()
    second.execute("BEGIN")

    def commit_first():
        db.wait_until_blocked(second.info.backend_pid)
        first.commit()

    taken, _ = concurrently(lambda: second.value("SELECT sc_stock_take('k', 64)"), commit_first)
    assert not taken
    assert not second.value("SELECT sc_stock_take('unknown')")
    assert second.value("SELECT pg_current_xact_id_if_assigned()") is None
    kinds = second.rows("SELECT DISTINCT locktype FROM pg_locks WHERE pid = pg_backend_pid()")
    assert sorted(kinds) == [("relation",), ("virtualxid",)]
    open_take(db, "k", 63)


@pytest.mark.parametrize(
    "step",
    [
        "PERFORM sc_stock_take('k')",
        "PERFORM sc_stock_take('k'), sc_stock_left('k')",
        "PERFORM sc_stock_take('k', 2), sc_stock_add('k', 1)",
        "BEGIN PERFORM sc_stock_take('k'); EXCEPTION WHEN raise_exception THEN END",
    ],
)
def test_many_takes_in_a_transaction_write_each_row_twice_at_most(db, step):
    """Versions that cannot be pruned are what would make them quadratic."""
    db.execute("SELECT sc_stock_add('k', 3000)")
    connection = db.connect()
    connection.execute(f"BEGIN; DO $$ BEGIN FOR i IN 1..3100 LOOP {step}; END LOOP; END $$")
    updates = connection.value(
        "SELECT pg_stat_get_xact_tuples_updated('sc_stock_buckets'::regclass)"
    )
    assert 64 <= updates <= 2 * 64
    connection.commit()
    assert left(db, "k") == (2 if "add" in step else 0)  # from 1 it goes 2, 1, 2, ...


def test_a_basket_of_many_items_holds_few_locks(db):
    db.execute("INSERT INTO sc_stock SELECT i, 3 FROM generate_series(1, 3000) i")
    db.execute("BEGIN")
    assert db.value("SELECT bool_and(sc_stock_take(key, 2)) FROM sc_stock")
    assert db.value("SELECT count(*) FROM pg_locks WHERE pid = pg_backend_pid()") < 20
    db.execute("COMMIT")
    assert db.rows("SELECT count(*), sum(available) FROM sc_stock_buckets") == [(3000, 3000)]


def test_rows_locked_by_hand_are_waited_for(db):
    db.execute("SELECT sc_stock_add('k', 5)")
    lockers, buyer = [db.connect(), db.connect()], db.connect(settings=IMPATIENT)
    for locker in lockers:
        locker.execute("BEGIN; SELECT FROM sc_stock_buckets FOR SHARE")
    with raises_sqlstate("55P03"):
        buyer.execute("SELECT sc_stock_take('k')")
    lockers[0].commit()
    assert lockers[1].value("SELECT sc_stock_take('k')")


def test_stock_survives_a_crash_and_a_dump(new_server, new_database):
    db = new_server()
    db.execute("SELECT sc_stock_add('k', 100)")
    db.execute("SELECT sc_stock_take('k', 1)")
    db.execute("BEGIN; SELECT sc_stock_take('k', 30); PREPARE TRANSACTION 'kept'")
    db.execute("BEGIN; SELECT sc_stock_take('k', 4); PREPARE TRANSACTION 'undone'")
    open_take(db, "k", 8)
    db.cluster.restart("immediate")
    db.disconnect()

    assert left(db, "k") == 99
    with raises_sqlstate("55P03"):
        open_take(db, "k", 69)
    db.execute("COMMIT PREPARED 'kept'")
    db.execute("ROLLBACK PREPARED 'undone'")

    copy = new_database(extension=False)
    copy.run("psql", "--set=ON_ERROR_STOP=1", input=db.run("pg_dump").stdout)
    for each in db, copy:
        assert each.rows("SELECT sc_stock_take('k', 70), sc_stock_take('k', 69)") == [(False, True)]


def test_a_small_add_to_a_huge_item(db):
    db.execute(f"SELECT sc_stock_add('a', {2**63 - 3})")
    db.execute("BEGIN; SELECT sc_stock_add('a', 2)")
    assert db.rows("SELECT mode FROM pg_locks WHERE locktype = 'advisory'") == [("ExclusiveLock",)]
    with raises_sqlstate("22003"):
        db.execute("SELECT sc_stock_add('a', 1)")


def test_a_purse_that_is_written_before_ddl(db, level):
    session = db.connect(level=level)
    session.execute("BEGIN; SELECT sc_stock_add('a', 100)")
    session.execute("ALTER TABLE sc_stock_buckets SET (fillfactor = 90)")
    assert session.value("SELECT sum(available) FROM sc_stock_buckets") == 100


def test_a_join_withdraws_an_item_once(db):
    db.execute("SELECT sc_stock_add('a', 5)")
    twice = "DELETE FROM sc_stock USING generate_series(1, 2) RETURNING available"
    assert db.rows(twice) == [(5,)]


def test_withdrawing_what_the_same_statement_took_from(db):
    db.execute("SELECT sc_stock_add('a', 5)")
    other, session = db.connect(), db.connect()
    other.execute("SELECT pg_advisory_lock(1)")

    def restock():
        db.wait_until_blocked(session.info.backend_pid)
        other.execute("UPDATE sc_stock_buckets SET available = 9")
        other.execute("SELECT pg_advisory_unlock(1)")

    withdraw = """DELETE FROM sc_stock
                  WHERE CASE WHEN pg_advisory_xact_lock(1) IS NOT NULL THEN sc_stock_take(key) END
                  RETURNING available"""
    assert concurrently(lambda: session.rows(withdraw), restock)[0] == [(5,)]
    assert db.value("SELECT sc_stock_left('a')") == 3
