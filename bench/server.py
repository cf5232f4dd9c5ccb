"""The server that one case runs on, and pgbench against it.

In SQL, N(1_000_000) stands for that number times --scale.
"""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import psycopg

from harness import Cluster, Installation, Settings

TUNED: Settings = {
    "shared_buffers": "2GB",
    "max_connections": 300,
    # A checkpoint would fall on one contender and not on the next.
    "max_wal_size": "16GB",
    "checkpoint_timeout": "1h",
}


class WrongResultError(Exception):
    """A contender gave a wrong answer, so its speed means nothing."""


@dataclass(frozen=True)
class Data:
    """Rows too slow to load for each round: they get a database, which the rounds share."""

    name: str
    statements: Sequence[str]


class Transaction(NamedTuple):
    end: float  # seconds since the epoch
    client: int
    latency: float | None  # in milliseconds; None if it failed


class Session:
    def __init__(self, server: "Server", database: str) -> None:
        self.server = server
        self.database = database
        self.connection = psycopg.connect(server.cluster.conninfo(database), autocommit=True)

    def __enter__(self) -> "Session":
        return self

    def __exit__(self, *_: object) -> None:
        self.connection.close()

    def execute(self, sql: str) -> psycopg.Cursor[Any]:
        return self.connection.execute(self.server.scaled(sql).encode(), prepare=False)

    def value(self, sql: str) -> Any:
        return self.execute(sql).fetchall()[0][0]

    def expect(self, sql: str) -> None:
        """Run a query of two columns: what is there, and what should be."""
        actual, expected = self.execute(sql).fetchall()[0]
        if actual != expected:
            raise WrongResultError(f"got {actual}, not {expected}, from: {sql}")

    def wal_position(self) -> int:
        return int(self.value("SELECT pg_current_wal_insert_lsn() - '0/0'"))

    def next_xid(self) -> int:
        return int(self.value("SELECT pg_snapshot_xmax(pg_current_snapshot())::text"))

    def pgbench(
        self, script: str, clients: int, length: str, settings: Mapping[str, str] | None = None
    ) -> list[Transaction]:
        """Run a script, and return its transactions in the order in which they ended."""
        threads = min(clients, max(2, (os.cpu_count() or 1) // 2))
        options = " ".join(
            f"-c {name}=" + value.replace(" ", r"\ ") for name, value in (settings or {}).items()
        )
        with TemporaryDirectory(dir=self.server.cluster.directory) as logs:
            self.server.cluster.run(
                *("pgbench", "--no-vacuum", "--protocol=prepared", "--file=-", length),
                *(f"--client={clients}", f"--jobs={threads}", "--log", f"--log-prefix={logs}/log"),
                input=self.server.scaled(script),
                dbname=self.database,
                env={"PGOPTIONS": options},
            )
            lines = [line for log in Path(logs).iterdir() for line in log.read_text().splitlines()]
        return sorted(map(_parse, lines), key=lambda transaction: transaction.end)


def _parse(line: str) -> Transaction:
    client, _, latency, _, seconds, microseconds = line.split()
    end = int(seconds) + int(microseconds) / 1e6
    return Transaction(end, int(client), int(latency) / 1000 if latency.isdigit() else None)


class Server:
    def __init__(self, cluster: Cluster, seconds: int, scale: float) -> None:
        self.cluster = cluster
        self.seconds = seconds
        self.scale = scale
        self._loaded: set[Data] = set()

    def size(self, number: int) -> int:
        return max(1, round(number * self.scale))

    def scaled(self, sql: str) -> str:
        return re.sub(r"\bN\(([\d_]+)\)", lambda match: str(self.size(int(match[1]))), sql)

    def session(self, setup: Sequence[str] = (), data: Data | None = None) -> Session:
        """Run setup in data's database, or else in one with nothing but a new extension."""
        database = data.name if data else "postgres"
        install = "CREATE EXTENSION sharded_counter"
        if data is None:
            self._execute(database, "DROP SCHEMA public CASCADE", "CREATE SCHEMA public", install)
        elif data not in self._loaded:
            self._execute("postgres", f"CREATE DATABASE {database}")
            self._execute(database, install, *data.statements, "VACUUM ANALYZE")
            self._loaded.add(data)
            os.sync()  # or the kernel writes the load out during somebody's round
        self._execute(database, *setup)
        return Session(self, database)  # a new backend, whose memory owes nothing to the set-up

    def _execute(self, database: str, *statements: str) -> None:
        with Session(self, database) as session:
            for sql in statements:
                session.execute(sql)


@contextmanager
def running_server(
    installation: Installation, settings: Settings, seconds: int, scale: float, *, tcp: bool = False
) -> Iterator[Server]:
    with Cluster(installation, settings, tcp=tcp) as cluster:
        cluster.start()
        os.sync()
        yield Server(cluster, seconds, scale)
