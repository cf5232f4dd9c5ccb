"""Forming a group of committing transactions at will, and holding it at any step."""

import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from harness.installation import run

CROWD = 8
AHEAD, LEADER = 1, 2  # gates

# A commit in flight is waited for during a hundredth of this.
PATIENT = {"deadlock_timeout": "10000s"}


def build_commit_hook(installation):
    directory = installation.scratch / "commit_hook"
    library = directory / "commit_hook.so"
    if not library.exists():
        directory.mkdir(exist_ok=True)
        shutil.copy(Path(__file__).with_name("commit_hook.c"), directory)
        pgxs = run(installation.pg_config, "--pgxs").stdout.strip()
        make = ("make", "-f", pgxs, f"PGXS={pgxs}", "MODULES=commit_hook")
        make += installation.make_options
        run(*make, library.name, cwd=directory, env=installation.environment | {"COPT": ""})
    return library


@dataclass
class Commit:
    """A transaction that is running in a thread."""

    connection: object
    pid: int
    future: object

    def result(self):
        return self.future.result(timeout=60)


@contextmanager
def stopped(commit):
    os.kill(commit.pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(commit.pid, signal.SIGCONT)


class Lane(ExitStack):
    """Holds enough commits open, at the gate AHEAD, that the next one has to lead a group."""

    def __init__(self, db, level=None):
        super().__init__()
        self.db = db
        self.level = level
        self.hook = build_commit_hook(db.cluster.installation)
        self.keeper = db.connect()
        self.crowd = []
        self.commits = []
        self.pool = self.enter_context(ThreadPoolExecutor(200))
        self.callback(self._end_stragglers)

    def connect(self, *, gate=0, settings=None, **options):
        libraries = {"session_preload_libraries": f"{self.hook},sharded_counter"}
        settings = {**libraries, **PATIENT, "commit_hook.gate": gate, **(settings or {})}
        connection = self.db.connect(settings=settings, **{"level": self.level, **options})
        # Nothing is known of the transaction in which a library is loaded.
        connection.execute("SELECT")
        return connection

    def start(self, connection, statement, *params):
        """Run a statement or a function, and return when it has ended or is waiting."""
        work = statement if callable(statement) else lambda: connection.execute(statement, *params)
        commit = Commit(connection, connection.info.backend_pid, self.pool.submit(work))
        self.commits.append(commit)
        self.waits_for(commit)
        return commit

    def waits_for(self, commit):
        """Its wait event, or None once it has ended.  A signal wakes a waiter for a moment."""
        while not commit.future.done():
            for (event,) in self.db.rows(
                """SELECT wait_event FROM pg_stat_activity WHERE pid = %s
                   AND (wait_event_type IN ('Extension', 'Lock') OR wait_event = 'SyncRep')""",
                [commit.pid],
            ):
                return event
        return None

    def wait_until(self, commit, event):
        self.db.wait_until(
            "SELECT wait_event = %s FROM pg_stat_activity WHERE pid = %s", [event, commit.pid]
        )

    def fill(self, statement="SELECT sc_increment('crowd')", **options):
        connections = [self.connect(gate=AHEAD, **options) for _ in range(CROWD + 1)]
        self.close_gate(AHEAD)
        self.crowd = [self.start(connection, statement) for connection in connections]

    def join(self, statement, connection=None):
        """Start a transaction that has to lead the open group, or join it."""
        commit = self.start(connection or self.connect(), statement)
        assert self.waits_for(commit) == "Extension", commit.result()
        return commit

    def lead(self, statement, **options):
        """The same for a leader that will stop after writing, at the gate LEADER."""
        connection = self.connect(gate=LEADER, **options)
        self.close_gate(LEADER)
        return self.join(statement, connection)

    def let_write(self, leader):
        self.drain()
        self.wait_until(leader, "advisory")

    def drain(self):
        self.open_gate(AHEAD)
        for commit in self.crowd:
            commit.result()

    def close_gate(self, gate):
        self.keeper.execute("SELECT pg_advisory_lock(%s)", [gate])

    def open_gate(self, gate):
        assert self.keeper.value("SELECT pg_advisory_unlock(%s)", [gate])

    def _end_stragglers(self):
        self.keeper.close()
        stuck = [commit.pid for commit in self.commits if not commit.future.done()]
        if stuck:
            self.db.execute("SELECT pg_terminate_backend(pid) FROM unnest(%s::int[]) pid", [stuck])
