"""A throw-away PostgreSQL cluster.

Each listens on a Unix socket in a private directory, so any number can run at once.
The server is a child of this process in a session of its own: Ctrl-C reaches it only
through close().
"""

from __future__ import annotations

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from harness.installation import HarnessError, Installation, run, uninterrupted

Settings = Mapping[str, str | int | float | bool]
StopMode = Literal["smart", "fast", "immediate"]

SUPERUSER = "postgres"

# What no server's log should hold: a crash, a failed assertion, a leak.
TROUBLE = re.compile(
    r"^.*(PANIC:|TRAP:|terminated by signal|WARNING: .*"
    r"(leak|not closed|still active|non-empty SPI stack|problem in alloc set|you don't own a lock)"
    r").*$",
    re.MULTILINE,
)

_STOP_SIGNALS = {"smart": signal.SIGTERM, "fast": signal.SIGINT, "immediate": signal.SIGQUIT}
_TIMEOUT = 120  # seconds for a server to start or stop


class Cluster:
    """A stopped cluster with PostgreSQL's default settings, apart from those given.

    With standby_of it starts from a base backup of that running cluster, takes over its
    settings and streams from it.  With tcp it also listens on a free loopback port.
    """

    def __init__(
        self,
        installation: Installation,
        settings: Settings | None = None,
        *,
        standby_of: Cluster | None = None,
        initdb_options: Sequence[str] = (),
        tcp: bool = False,
    ) -> None:
        self.installation = installation
        self.directory = installation.private_directory("cluster.")  # holds the socket
        self.datadir = self.directory / "data"
        self.logfile = self.directory / "server.log"
        self.port = _free_port() if tcp else 5432
        self.server_environment: Mapping[str, str] = {}  # more variables, from the next start
        self._postmaster: subprocess.Popen[bytes] | None = None
        self._crashed = False

        if standby_of:
            self.run_as_owner(
                "pg_basebackup",
                *("--dbname", standby_of.conninfo(), "--pgdata", self.datadir),
                *("--write-recovery-conf", "--checkpoint=fast", "--no-sync"),
            )
        elif initdb_options:
            self._initdb(self.datadir, initdb_options)
        else:
            self.run_as_owner("cp", "-Rp", self._pristine_datadir(), self.datadir)
        self.configure(
            {
                "listen_addresses": "127.0.0.1" if tcp else "",
                "port": self.port,
                "unix_socket_directories": str(self.directory),
                **({} if standby_of else installation.settings),
                **(settings or {}),
            }
        )

    def __enter__(self) -> Cluster:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def configure(self, settings: Settings) -> None:
        """Set parameters in postgresql.conf; they apply from the next start or reload."""
        with (self.datadir / "postgresql.conf").open("a") as conf:
            for name, value in settings.items():
                quoted = str(value).replace("\\", "\\\\").replace("'", "''")
                conf.write(f"{name} = '{quoted}'\n")

    def start(self) -> None:
        """Start the server and wait until it takes connections."""
        if self._postmaster:
            raise HarnessError("the server is already running")
        with self.logfile.open("ab") as log:
            self._postmaster = subprocess.Popen(
                [self.installation.bindir / "postgres", "-D", self.datadir],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=self.directory,
                env={**self.environment(), **self.server_environment},
                start_new_session=True,
                **self.installation.server_user,
            )
        deadline = time.monotonic() + _TIMEOUT
        while not self._is_ready(self._postmaster.pid):
            if self._postmaster.poll() is not None or time.monotonic() > deadline:
                self.stop("immediate")
                raise HarnessError(f"the server did not start:\n{self.log()[-4000:]}")
            time.sleep(0.01)
        self._crashed = False

    def stop(self, mode: StopMode = "fast") -> None:
        if self._postmaster:
            self._postmaster.send_signal(_STOP_SIGNALS[mode])
            self._postmaster.wait(_TIMEOUT)
            self._postmaster = None

    def restart(self, mode: StopMode = "fast") -> None:
        self.stop(mode)
        self.start()

    def reload(self) -> None:
        self.psql("SELECT pg_reload_conf()")

    def crash(self) -> None:
        """SIGKILL the postmaster and each of its children (Linux only); start() recovers."""
        if not self._postmaster:
            raise HarnessError("the server is not running")
        with uninterrupted():
            # Stopped, it can neither fork another child nor free a listed one's pid.
            self._postmaster.send_signal(signal.SIGSTOP)
            os.waitpid(self._postmaster.pid, os.WUNTRACED)
            children = [pid for pid, parent in _live_processes() if parent == self._postmaster.pid]
            for pid in children:
                os.kill(pid, signal.SIGKILL)
            while any(pid in children for pid, _ in _live_processes()):
                time.sleep(0.01)
            self._postmaster.kill()
            self._postmaster.wait()
            self._postmaster = None
            self._crashed = True

    def promote(self) -> None:
        self.psql("SELECT pg_promote()")

    def wait_for_replay(self, primary: Cluster) -> None:
        """Wait until this standby shows all that the primary has committed."""
        position = primary.psql("SELECT pg_current_wal_flush_lsn()")
        self.wait_until(f"SELECT pg_last_wal_replay_lsn() >= '{position}'")

    def wait_until(self, query: str, dbname: str = "postgres") -> None:
        deadline = time.monotonic() + _TIMEOUT
        while self.psql(query, dbname) != "t":
            if time.monotonic() > deadline:
                raise HarnessError(f"still not true after {_TIMEOUT} s: {query}")
            time.sleep(0.02)

    def close(self) -> None:
        """Stop the server and remove its files."""
        if self._crashed:  # only a server can free the shared memory that it left
            with suppress(HarnessError):
                self.start()
        with uninterrupted():
            self.stop("immediate")
            shutil.rmtree(self.directory, ignore_errors=True)

    def log(self, offset: int = 0) -> str:
        with self.logfile.open("rb") as log:
            log.seek(offset)
            return log.read().decode(errors="replace")

    def conninfo(self, dbname: str = "postgres", user: str = SUPERUSER) -> str:
        return f"host={self.directory} port={self.port} dbname={dbname} user={user}"

    def environment(self, dbname: str = "postgres") -> dict[str, str]:
        """Variables that point PostgreSQL's client programs at this server."""
        return {
            **self.installation.environment,
            "PGHOST": str(self.directory),
            "PGPORT": str(self.port),
            "PGUSER": SUPERUSER,
            "PGDATABASE": dbname,
        }

    def run(
        self, *command: str | Path, dbname: str = "postgres", **options: Any
    ) -> subprocess.CompletedProcess[str]:
        """Run a client such as pg_dump or pgbench; options are subprocess.run's."""
        environment = {**self.environment(dbname), **options.pop("env", {})}
        return run(*command, env=environment, **options)

    def run_as_owner(
        self, *command: str | Path, **options: Any
    ) -> subprocess.CompletedProcess[str]:
        """Run a program that works on the cluster's files, such as pg_upgrade."""
        return self.run(*command, cwd=self.directory, **self.installation.server_user, **options)

    def psql(self, script: str, dbname: str = "postgres") -> str:
        """Run SQL, stopping at the first error, and return its bare output."""
        return self.run(
            "psql", "-XAtq", "-vON_ERROR_STOP=1", dbname=dbname, input=script
        ).stdout.strip()

    def run_in_foreground(self, *command: str, dbname: str = "postgres") -> int:
        """Give the terminal to a client, Ctrl-C included, and return its exit status."""
        # A handler, unlike SIG_IGN, is not passed on to the program.
        previous = signal.signal(signal.SIGINT, lambda *_: None)
        try:
            streams = {"stdin": None, "stdout": None, "stderr": None}
            return self.run(*command, dbname=dbname, check=False, **streams).returncode
        finally:
            signal.signal(signal.SIGINT, previous)

    def _initdb(self, datadir: Path, options: Sequence[str] = ()) -> None:
        locale = "C.UTF-8" if sys.platform == "linux" else "C"
        self.run_as_owner(
            "initdb",
            *("--pgdata", datadir, "--username", SUPERUSER, "--auth=trust", "--no-sync"),
            *("--encoding=UTF8", f"--locale={locale}", "--lc-messages=C", *options),
        )

    def _pristine_datadir(self) -> Path:
        """One initdb serves an installation's clusters, since copying is much faster."""
        pristine = self.installation.scratch / "pristine"
        if not pristine.exists():
            self._initdb(self.datadir)
            self.datadir.rename(pristine)
        return pristine

    def _is_ready(self, pid: int) -> bool:
        try:
            lines = (self.datadir / "postmaster.pid").read_text().splitlines()
        except FileNotFoundError:
            return False
        return len(lines) > 7 and lines[0] == str(pid) and lines[7].strip() == "ready"


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def _live_processes() -> list[tuple[int, int]]:
    """The pid and the parent's pid of every process that is not a zombie."""
    found = []
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError):  # it ended meanwhile
            state, parent = Path("/proc", pid, "stat").read_bytes().rpartition(b")")[2].split()[:2]
            if state != b"Z":
                found.append((int(pid), int(parent)))
    return found
