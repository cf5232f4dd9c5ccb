"""Queries by indexes on a tracked count, against its rows, under seeded random writes.

The rows themselves are the model: each check reads them, and the count, in one snapshot.
"""

import itertools
import random
from collections import defaultdict
from functools import partial

import psycopg
import pytest

from support import LEVELS, concurrently, meanwhile
from totals import UPKEEP, WITH_INDEX, uses_index

GROUPS, VALUES = 4, 30  # so few that extremes tie, and are deleted, all the time
QUERY = """SELECT k, max(x) AS last, min(x) AS first, coalesce(sum(x), 0) AS total, count(*) AS n
           FROM t GROUP BY k"""

# An index's expression, and its value for a group's values
ORDERS = {
    "last": max,
    "first": min,
    "(last - first)": lambda values: max(values) - min(values),
    "(total / n)": lambda values: sum(values) // len(values),
}


def create(db):
    db.execute("CREATE TABLE t (id serial, k int, x int); CREATE INDEX ON t (k, x)")
    db.execute("CALL sc_track('v', %s)", [QUERY])
    for order in ORDERS:
        db.execute("CALL sc_create_index('v', %s)", [f"{order}, k"])


def write(dice, connection):
    k, x = dice.randrange(GROUPS), dice.randrange(VALUES)
    rows = f"""id IN (SELECT id FROM t WHERE k = {k} ORDER BY {dice.choice(["x", "x DESC", "id"])}
                      LIMIT {dice.choice([1, 1, 1, 9])} FOR UPDATE SKIP LOCKED)"""
    connection.execute(
        dice.choice(
            [
                *[f"INSERT INTO t (k, x) VALUES ({k}, {x})"] * 4,
                *[f"DELETE FROM t WHERE {rows}"] * 2,
                f"UPDATE t SET x = {x} WHERE {rows}",
                f"UPDATE t SET k = {x % GROUPS} WHERE {rows}",
            ]
        )
    )


def check(dice, connection):
    order = dice.choice(list(ORDERS))
    backward = dice.random() < 0.5
    after = (dice.choice([VALUES if backward else -1, dice.randrange(VALUES)]), 2)
    limit = dice.choice([1, 3, GROUPS])
    direction, beyond = ("DESC", "<") if backward else ("ASC", ">")
    page = f"""SELECT ARRAY[{order}, k] FROM v WHERE ({order}, k) {beyond} {after}
               ORDER BY {order} {direction}, k {direction} LIMIT {limit}"""
    both = f"SELECT ARRAY({page}), ARRAY(SELECT ARRAY[k, x] FROM t)"
    assert uses_index(connection, page)
    ((found, rows),) = connection.rows(both)

    groups = defaultdict(list)
    for k, x in rows:
        groups[k].append(x)
    entries = sorted(((ORDERS[order](xs), k) for k, xs in groups.items()), reverse=backward)
    expected = [e for e in entries if (e < after if backward else e > after)][:limit]
    assert list(map(tuple, found)) == expected


class Client:
    def __init__(self, db, name, dice):
        self.name = name
        self.dice = dice
        self.connection = db.connect()
        self.connection.execute(f"{WITH_INDEX}; SET jit = off")
        self.checks = 0
        self.steps = self.transactions()

    def transaction(self):
        dice, run = self.dice, self.connection.execute
        run(f"BEGIN ISOLATION LEVEL {dice.choice(LEVELS)}; SAVEPOINT s")
        for _ in range(dice.randint(1, 4)):
            yield
            if (roll := dice.random()) < 0.55:
                write(dice, self.connection)
            elif roll < 0.85:
                check(dice, self.connection)
                self.checks += 1
            else:
                run(dice.choice(["SAVEPOINT s", *["ROLLBACK TO s"] * 2, "CALL sc_compact('v')"]))
        yield
        if dice.random() < 0.4:
            run(dice.choice(["COMMIT"] * 7 + ["ROLLBACK"]))
            return
        # This keeps its buckets busy, so that others write around them.
        run(f"PREPARE TRANSACTION '{self.name}'")
        for _ in range(dice.randint(1, 12)):
            yield
        run(f"{dice.choice(['COMMIT'] * 7 + ['ROLLBACK'])} PREPARED '{self.name}'")

    def transactions(self):
        while True:
            try:
                yield from self.transaction()
            except psycopg.errors.SerializationFailure:
                self.connection.execute("ROLLBACK")

    def run(self, steps):
        for _ in range(steps):
            next(self.steps)


def finish(db, dice, clients):
    assert sum(client.checks for client in clients) > 100
    for client in clients:
        client.connection.close()
    for (name,) in db.rows("SELECT gid FROM pg_prepared_xacts"):
        db.execute(f"COMMIT PREPARED '{name}'")
    db.execute(f"{WITH_INDEX}; SET jit = off")
    for _ in range(20):
        check(dice, db)
    assert db.rows("SELECT sc_verify('v')") == []


@pytest.mark.parametrize("seed", range(3))
def test_in_turns(new_server, seed):
    """With no worker, so that a seed always gives the same history."""
    db = new_server({"max_worker_processes": 0})
    create(db)
    dice = random.Random(seed)
    clients = [Client(db, f"client {n}", dice) for n in range(6)]
    for _ in range(3000):
        dice.choice(clients).run(1)
        if dice.random() < 0.05:
            db.execute("CALL sc_compact('v')")
            assert db.rows("TABLE v ORDER BY k") == db.rows("TABLE v_query ORDER BY k")
    finish(db, dice, clients)


@pytest.mark.parametrize("compacting", [False, True], ids=["worker", "sc_compact"])
def test_all_at_once(db, compacting):
    create(db)
    clients = [Client(db, f"client {n}", random.Random(n)) for n in range(4)]
    chores = [partial(db.connect().execute, "CALL sc_compact('v')")] * compacting
    rounds = set()

    def work():
        """Until the worker has had a few rounds beside the clients"""
        for burst in itertools.count(1):
            concurrently(*(partial(client.run, 200) for client in clients))
            rounds.update(db.rows(UPKEEP.replace("pid", "state_change")))
            if burst >= 6 and (compacting or len(rounds) > 3):
                return

    meanwhile(work, *chores)
    finish(db, random.Random(0), clients)
    db.wait_until(
        "SELECT (SELECT count(*) FROM v) = (SELECT count(*) FROM v_buckets WHERE sc_rows <> 0)"
    )
