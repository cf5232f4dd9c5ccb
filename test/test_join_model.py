"""Random queries through joins equal their views, after each of many random writes.

Connections take turns, and keep off each other's rows.  So any wait is a count's doing, as
is any failure but that of a SERIALIZABLE transaction, which the comparisons make a reader.
A seed fixes the queries and the steps.  --hypothesis-profile explore tries many more.
"""

import random
from dataclasses import dataclass, field

import psycopg
import pytest
from hypothesis import settings

from join_queries import Queries
from joins import SCHEMA, VIEWS, assert_exact, track
from support import LEVELS

SEEDS = range(settings().max_examples // 5)
QUERIES, SESSIONS, STEPS = 4, 3, 150

IDS = {"communities": 4, "users": 4, "posts": 7, "comments": 14, "votes": 14}
TRUTHS = ["false", "false", "true", "NULL"]
AMOUNTS = ["1", "1", "-1", "2", "5", "NULL"]


def references(table):
    return [*map(str, range(1, IDS[table] + 1)), "NULL"]


COLUMNS = {
    "communities": {"name": ["'tea'", "'cats'", "NULL"], "hidden": TRUTHS},
    "users": {"country": ["'pe'", "'jpn'", "NULL"], "bot": TRUTHS},
    "posts": {
        "community_id": references("communities"),
        "author_id": references("users"),
        "deleted": TRUTHS,
        "weight": AMOUNTS,
        "tags": ["'{a}'", "'{a,b}'", "'{b,b}'", "'{a,NULL}'", "'{}'", "NULL"],
    },
    "comments": {
        "post_id": references("posts"),
        "author_id": references("users"),
        "parent_id": references("comments"),
        "score": AMOUNTS,
    },
    "votes": {
        "post_id": references("posts"),
        "comment_id": references("comments"),
        "voter": references("users"),
        "score": AMOUNTS,
    },
}


@dataclass
class Session:
    connection: psycopg.Connection
    level: str | None = None  # of its transaction
    savepoints: int = 0
    written: set = field(default_factory=set)  # as (table, id)
    missed: set = field(default_factory=set)  # written by others since its snapshot


class Model:
    def __init__(self, db, seed):
        self.random = random.Random(seed)
        self.outsider = db.connect(settings={"lock_timeout": "20s"})
        self.sessions = [
            Session(db.connect(settings={"lock_timeout": "20s"})) for _ in range(SESSIONS)
        ]
        self.prepared = {}  # the rows that each has written
        self.views = {}
        self.steps = 0

        self.run(self.outsider, f"{SCHEMA}; {VIEWS}")
        for table, ids in IDS.items():
            self.run(
                self.outsider,
                self.insert(table, self.random.sample(range(1, ids + 1), ids * 2 // 3)),
            )
        queries = Queries(self.random)
        for number in range(QUERIES):
            self.views[f"v{number}"] = query = queries.any()
            print(f"CALL sc_track('v{number}', $${query}$$);")
            track(self.outsider, query, f"v{number}")

    def run(self, connection, statement):
        """What is printed is shown if the test fails."""
        print(f"{statement};  -- {connection.info.backend_pid}")
        connection.execute(statement, prepare=False)

    def insert(self, table, ids):
        rows = (
            f"({', '.join([str(id), *map(self.random.choice, COLUMNS[table].values())])})"
            for id in ids
        )
        return f"INSERT INTO {table} VALUES {', '.join(rows)}"

    def write(self, session):
        table = self.random.choices(list(IDS), [1, 1, 3, 3, 2])[0]
        taken = session.missed.union(
            *self.prepared.values(), *(s.written for s in self.sessions if s is not session)
        )
        free = [id for id in range(1, IDS[table] + 1) if (table, id) not in taken]
        if not free:
            return
        ids = self.random.sample(free, self.random.randint(1, min(3, len(free))))
        rows = f"id IN ({', '.join(map(str, ids))})"
        column, values = self.random.choice(list(COLUMNS[table].items()))
        upsert = (
            f"{self.insert(table, ids)} ON CONFLICT (id) DO UPDATE SET {column} = excluded.{column}"
        )
        statements = [
            upsert,
            f"UPDATE {table} SET {column} = {self.random.choice(values)} WHERE {rows}",
            f"DELETE FROM {table} WHERE {rows}",
            f"""UPDATE {table} SET id = {ids[0]} WHERE id = {ids[-1]}
                AND NOT EXISTS (SELECT FROM {table} WHERE id = {ids[0]})""",
        ]
        session.written |= {(table, id) for id in ids}
        self.run(session.connection, self.random.choices(statements, [5, 4, 2, 1])[0])
        if session.level is None:
            self.publish(self.end(session))

    def increment(self, session):
        post, day, hits = (self.random.randint(*span) for span in [(1, 7), (1, 2), (-1, 3)])
        self.run(session.connection, f"INSERT INTO views VALUES ({post}, {day}, {hits})")

    def publish(self, rows):
        for session in self.sessions:
            if session.level in LEVELS[1:]:
                session.missed |= rows

    def end(self, session):
        written = session.written
        session.level, session.savepoints, session.written, session.missed = None, 0, set(), set()
        return written

    def begin(self, session):
        session.level = self.random.choice(LEVELS)
        self.run(session.connection, f"BEGIN ISOLATION LEVEL {session.level}; SELECT")

    def savepoint(self, session):
        if session.savepoints and self.random.random() < 0.6:
            self.run(session.connection, self.random.choice(["ROLLBACK TO s; ", ""]) + "RELEASE s")
            session.savepoints -= 1
        else:
            self.run(session.connection, "SAVEPOINT s")
            session.savepoints += 1

    def finish(self, session):
        name = f"step {self.steps}"
        ending = self.random.choices(
            ["COMMIT", "ROLLBACK", f"PREPARE TRANSACTION '{name}'"], [6, 1, 2]
        )[0]
        self.run(session.connection, ending)
        written = self.end(session)
        if ending == "COMMIT":
            self.publish(written)
        elif ending != "ROLLBACK":
            self.prepared[name] = written

    def finish_prepared(self):
        name = self.random.choice(list(self.prepared))
        ending = self.random.choice(["COMMIT", "COMMIT", "ROLLBACK"])
        self.run(self.outsider, f"{ending} PREPARED '{name}'")
        self.publish(self.prepared.pop(name))

    def compare(self, connection):
        """One of the views whole, and a part of another."""
        for where in "true", self.random.choice(["c0 = 1", "c0 = 2", "c0 > 2", "c0 IS NULL"]):
            name = self.random.choice(list(self.views))
            assert_exact(connection, self.views[name], name, where)

    def compare_all(self):
        for name, query in self.views.items():
            assert_exact(self.outsider, query, name)

    def step(self):
        self.steps += 1
        session = self.random.choice(self.sessions)
        if session.level is None:
            action = self.random.choices([self.begin, self.write, self.increment], [6, 3, 1])[0]
        else:
            actions = [self.write, self.increment, self.savepoint, self.finish]
            action = self.random.choices(actions, [6, 1, 2, 3])[0]
        try:
            action(session)
            if session.level != "serializable" or self.random.random() < 0.3:
                self.compare(session.connection)
        except psycopg.errors.SerializationFailure as error:
            assert session.level == "serializable" and "read/write dependencies" in str(error)
            self.run(session.connection, "ROLLBACK")
            self.end(session)
        if self.prepared and self.random.random() < 0.15:
            self.finish_prepared()
        if self.random.random() < 0.08:
            self.run(self.outsider, "CALL sc_compact()")
        if self.steps % 10 == 0:
            self.compare_all()

    def close(self):
        for session in self.sessions:
            session.connection.close()
        while self.prepared:
            self.finish_prepared()
        self.compare_all()
        self.run(self.outsider, "CALL sc_compact()")
        self.compare_all()
        for name in self.views:
            assert self.outsider.value("SELECT sc_repair(%s)", [name]) == 0


@pytest.mark.parametrize("seed", SEEDS)
def test_views_equal_their_queries(db, seed):
    db.execute(f"ALTER DATABASE {db.name} SET jit = off")
    if seed % 2:
        db.execute(f"ALTER DATABASE {db.name} SET sharded_counter.compact_interval = 10")
    model = Model(db, seed)
    for _ in range(STEPS):
        model.step()
    model.close()
