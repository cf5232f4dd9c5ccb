"""The threads of the torture run: clients, the checker, and those who get in their way."""

import itertools
import random
import threading
import traceback
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import psycopg

from stress.kinds import ASYNC, ASYNC_TOTALS, SHARED_SCRIPTS, Kind, Operation

Connection = psycopg.Connection[tuple[Any, ...]]

LEVELS = ("READ COMMITTED", "REPEATABLE READ", "SERIALIZABLE")
KEYS = 40  # more than one batch of the write path

CANCELED, TERMINATED = "57014", "57P01"
SERIALIZATION_FAILURE, DEADLOCK = "40001", "40P01"


@dataclass
class Record:
    """What the threads share: the server, and what each of them was told by it."""

    conninfo: str
    kinds: Sequence[Kind]
    seed: int
    server_is_up: threading.Event = field(default_factory=threading.Event)
    over: threading.Event = field(default_factory=threading.Event)
    committed: set[int] = field(default_factory=set)
    rolled_back: set[int] = field(default_factory=set)
    acknowledged: Counter[str] = field(default_factory=Counter)  # to sharers, by key
    in_doubt: Counter[str] = field(default_factory=Counter)
    faults: list[str] = field(default_factory=list)
    tally: Counter[str] = field(default_factory=Counter)
    _tally_lock: threading.Lock = field(default_factory=threading.Lock)

    def count(self, event: str, times: int = 1) -> None:
        with self._tally_lock:
            self.tally[event] += times

    def check_total(self, connection: Connection, key: str) -> None:
        """For a sharer's key, while that sharer is not adding to it."""
        ((total,),) = connection.execute(f"SELECT sc_total('{key}')")
        least, doubt = self.acknowledged[key], self.in_doubt[key]
        if not least <= total <= least + doubt:
            self.faults.append(f"shared: {key} is {total}, not {least} and at most {doubt} more")

    def connect(self, name: str, options: str = "") -> Connection:
        return psycopg.connect(
            self.conninfo,
            autocommit=True,
            prepare_threshold=None,
            application_name=name,
            options=options,
        )


def differences(connection: Connection, kinds: Sequence[Kind]) -> list[str]:
    """Each kind is compared in one statement, and so within one snapshot."""
    return [f"{kind.name}: {row}" for kind in kinds for row in connection.execute(kind.differences)]


def finish_prepared(connection: Connection, pattern: str) -> None:
    """A prepared transaction's name says how it is to end."""
    for (gid,) in connection.execute(
        "SELECT gid FROM pg_prepared_xacts WHERE gid LIKE %s", [pattern]
    ).fetchall():
        # The backend that we lost may still be at it.
        with suppress(psycopg.errors.UndefinedObject, psycopg.errors.ObjectNotInPrerequisiteState):
            connection.execute(f"{gid.split()[-1]} PREPARED '{gid}'")


class Actor(threading.Thread):
    """Repeats step() until the run is over, connecting again whenever it has to."""

    options = ""

    def __init__(self, record: Record, name: str) -> None:
        super().__init__(name=name, daemon=True)
        self.record = record
        self.random = random.Random(f"{record.seed} {name}")

    def step(self, connection: Connection) -> None:
        raise NotImplementedError

    def run(self) -> None:
        while self.record.server_is_up.wait() and not self.record.over.is_set():
            try:
                with self.record.connect(self.name, self.options) as connection:
                    while not self.record.over.is_set():
                        with suppress(psycopg.errors.QueryCanceled):
                            self.step(connection)
            except Exception as error:
                if not _is_interruption(error):
                    self.record.faults.append(f"{self.name}: {traceback.format_exc()}")
                    return


def _is_interruption(error: Exception) -> bool:
    lost_or_refused = (None, TERMINATED, "57P02", "57P03")
    return isinstance(error, psycopg.OperationalError) and error.sqlstate in lost_or_refused


class Client(Actor):
    """Runs random transactions.  Every third client is an adder, which only adds."""

    def __init__(self, record: Record, number: int) -> None:
        self.number = number
        self.is_adder = number % 3 == 0 and any(op.only_adds for op in _operations(record))
        super().__init__(record, f"{'adder' if self.is_adder else 'client'} {number}")
        self.operations = [op for op in _operations(record) if op.only_adds or not self.is_adder]
        self.transactions = itertools.count(number * 10**9)
        self.may_have_prepared = False

    def step(self, connection: Connection) -> None:
        if connection.info.transaction_status != psycopg.pq.TransactionStatus.IDLE:
            connection.execute("ROLLBACK")
        if self.may_have_prepared:
            finish_prepared(connection, f"{self.number} %")
            self.may_have_prepared = False

        number = next(self.transactions)
        level = self.random.choice(LEVELS)
        ending = "COMMIT" if self.random.random() < 0.9 else "ROLLBACK"
        two_phase = self.random.random() < 0.15
        body = self._block(depth=0)
        try:
            connection.execute(
                f"BEGIN ISOLATION LEVEL {level}; INSERT INTO transactions VALUES ({number})"
            )
            for statement in body:
                cursor = connection.execute(statement)
                if cursor.description and (rows := cursor.fetchall()):
                    self.record.faults.append(f"{self.name}, {level}: {statement} gave {rows}")
            self.may_have_prepared = two_phase
            gid = f"{self.number} {number} {ending}"
            connection.execute(f"PREPARE TRANSACTION '{gid}'" if two_phase else ending)
        except psycopg.Error as error:
            if not self._may_fail(error, level):
                raise
            self.record.count(f"failed with {error.sqlstate}")
            self.record.rolled_back.add(number)
            return
        (self.record.committed if ending == "COMMIT" else self.record.rolled_back).add(number)
        self.record.count("prepared", two_phase)

    def _block(self, depth: int) -> list[str]:
        statements = []
        for _ in range(self.random.randint(1, 3)):
            if depth < 2 and self.random.random() < 0.2:
                undo = f"ROLLBACK TO s{depth}; " if self.random.random() < 0.5 else ""
                inner = self._block(depth + 1)
                statements += [f"SAVEPOINT s{depth}", *inner, f"{undo}RELEASE s{depth}"]
            else:
                statements.append(self._statement())
        return statements

    def _statement(self) -> str:
        (operation,) = self.random.choices(self.operations, [op.weight for op in self.operations])
        return operation.sql.format(
            client=self.number,
            key=int(KEYS * self.random.random() ** 3),
            amount=self.random.randint(1, 9),
        )

    def _may_fail(self, error: psycopg.Error, level: str) -> bool:
        if self.is_adder:  # it conflicts with SERIALIZABLE readers, as any INSERT does
            return error.sqlstate == CANCELED or (
                level == "SERIALIZABLE" and "read/write dependencies" in str(error)
            )
        return error.sqlstate in (CANCELED, SERIALIZATION_FAILURE, DEADLOCK)


def _operations(record: Record) -> list[Operation]:
    return [operation for kind in record.kinds for operation in kind.operations]


class Sharer(Actor):
    """Only increments, and so shares its commits.  Always reads what it was told it added."""

    # Slow commits make the crowd that sharing needs.
    options = "-c commit_delay=3000 -c commit_siblings=0 -c deadlock_timeout=2s"

    def __init__(self, record: Record, number: int) -> None:
        super().__init__(record, f"adder and sharer {number}")
        self.key = f"l{number}"
        record.acknowledged[self.key] = record.in_doubt[self.key] = 0

    def step(self, connection: Connection) -> None:
        if connection.info.transaction_status != psycopg.pq.TransactionStatus.IDLE:
            connection.execute("ROLLBACK")
        amount = self.random.randint(1, 9)
        try:
            connection.execute(
                self.random.choice(SHARED_SCRIPTS).format(key=self.key, amount=amount)
            )
        except psycopg.Error as error:
            self.record.in_doubt[self.key] += 0 if error.sqlstate == CANCELED else amount
            raise
        self.record.acknowledged[self.key] += amount
        self.record.count("commits of sharers")
        self.record.check_total(connection, self.key)


class Checker(Actor):
    def __init__(self, record: Record) -> None:
        super().__init__(record, "checker")
        self.async_seen: dict[str, int] = {}

    def step(self, connection: Connection) -> None:
        self.record.faults += differences(connection, self.record.kinds)
        for row in connection.execute(
            """SELECT application_name, wait_event, query FROM pg_stat_activity
               WHERE application_name LIKE 'adder%' AND wait_event_type = 'Lock'
               AND wait_event IN ('transactionid', 'tuple', 'advisory')"""
        ):
            self.record.faults.append(f"an increment waited: {row}")
        grouped = connection.execute(
            """SELECT FROM pg_stat_activity
               WHERE application_name LIKE '%sharer%' AND wait_event = 'Extension'"""
        )
        self.record.count("sharers seen in a group", grouped.rowcount)
        if ASYNC in self.record.kinds:
            for key, total, _ in connection.execute(ASYNC_TOTALS):
                if total < self.async_seen.get(key, 0):
                    self.record.faults.append(f"async: {key} fell from {self.async_seen[key]}")
                self.async_seen[key] = total
        self.record.count("checks")


class Janitor(Actor):
    """Does the maintenance that must change no total."""

    def step(self, connection: Connection) -> None:
        chore = self.random.choices(("compact", "repair", "vacuum", "checkpoint"), (8, 2, 1, 1))[0]
        if chore == "compact":
            connection.execute("CALL sc_compact()")
            self.record.count("compactions")
        elif chore == "repair":
            for view in (view for kind in self.record.kinds for view in kind.repairable):
                if connection.execute("SELECT sc_repair(%s)", [view]).fetchone() != (0,):
                    self.record.faults.append(f"{view}: sc_repair found something to correct")
        elif chore == "vacuum":
            connection.execute("VACUUM (ANALYZE, SKIP_LOCKED) sc_buckets")
        elif chore == "checkpoint":
            connection.execute("CHECKPOINT")
        self.record.over.wait(0.02)


class Saboteur(Actor):
    """Cancels and terminates anyone but the checker, background workers included."""

    def step(self, connection: Connection) -> None:
        victims = connection.execute(
            """SELECT pid FROM pg_stat_activity WHERE datname = current_database()
               AND pid <> pg_backend_pid() AND application_name <> 'checker'
               AND (state = 'active' OR backend_type LIKE 'sharded_counter%') ORDER BY pid"""
        ).fetchall()
        if victims:
            verb = self.random.choices(("cancel", "terminate"), (3, 1))[0]
            connection.execute(f"SELECT pg_{verb}_backend(%s)", self.random.choice(victims))
            self.record.count(f"{verb} requests")
        self.record.over.wait(0.03)
