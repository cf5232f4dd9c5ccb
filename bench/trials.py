"""The ways to measure one contender once.  Each checks the result before it reports a speed."""

import re
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from threading import Event, Thread

from bench.model import Sample
from bench.server import Data, Server, Session, Transaction, WrongResultError
from harness import HarnessError

WARM_UP = 10  # transactions of each client, which fill its caches and settle its plans
WARM_UP_SECONDS = 1  # at the least; a timed load runs this much longer
SHORTEST = 0.3  # seconds that must be left after the warm-up


@dataclass(frozen=True)
class Load:
    """pgbench's clients repeat a script, and a total must grow by what they committed."""

    setup: Sequence[str]
    script: str
    total: str | None  # None for a script that adds nothing
    adds: int = 1  # to the total, by each transaction
    clients: int = 32
    stretch: int = 1  # times the case's seconds, where clients are slow to warm up
    settings: Mapping[str, str] = field(default_factory=dict)
    probes: Mapping[str, str] = field(default_factory=dict)  # queries for further metrics
    check: str | None = None  # for Session.expect, afterwards
    patience: float = 0  # seconds that the total may lag
    data: Data | None = None

    def __call__(self, server: Server) -> Sample:
        with server.session(self.setup, self.data) as session:
            return self.run(session)[0]

    def run(self, session: Session, each: int | None = None) -> tuple[Sample, list[Transaction]]:
        """Run for the case's seconds, or for that many transactions of each client."""
        seconds = session.server.seconds * self.stretch
        length = f"--transactions={each}" if each else f"--time={seconds + WARM_UP_SECONDS}"
        before = self._total(session)
        wal, xids = -session.wal_position(), -session.next_xid()
        log = session.pgbench(self.script, self.clients, length, self.settings)
        wal, xids = wal + session.wal_position(), xids + session.next_xid()
        committed = sum(transaction.latency is not None for transaction in log)
        self._verify(session, before + committed * self.adds)

        steady = after_warm_up(log, self.clients)
        latencies = sorted(t.latency for t in steady if t.latency is not None)
        # pgbench's seconds include connecting, which a slow machine can spend them all on.
        if not each and (not latencies or steady[-1].end - steady[0].end < SHORTEST):
            if self.stretch > 8:
                raise HarnessError(f"the clients did not get going in {seconds} seconds")
            return replace(self, stretch=self.stretch * 2).run(session)
        sample = {
            "rate": rate(steady),
            "p99": latencies[len(latencies) * 99 // 100],
            "wal": wal / committed,
            "xids": xids / committed,
            "failed": 100 * (1 - committed / len(log)),
            "events": committed,
        }
        return sample | {name: float(session.value(sql)) for name, sql in self.probes.items()}, log

    def _total(self, session: Session) -> int:
        return int(session.value(self.total) or 0) if self.total else 0

    def _verify(self, session: Session, expected: int) -> None:
        deadline = time.monotonic() + self.patience
        while self.total and (total := self._total(session)) != expected:
            if time.monotonic() >= deadline:
                raise WrongResultError(f"the total is {total}, but the commits make {expected}")
            time.sleep(0.05)
        if self.check:
            session.expect(self.check)


def after_warm_up(log: Sequence[Transaction], clients: int) -> Sequence[Transaction]:
    """Leave out the first second, and more until every client is warm, but at most half."""
    done: Counter[int] = Counter()
    for index, transaction in enumerate(log[: len(log) // 2]):
        done[transaction.client] += 1
        clients -= done[transaction.client] == WARM_UP
        if clients == 0 and transaction.end >= log[0].end + WARM_UP_SECONDS:
            return log[index:]
    return log[len(log) // 2 :]


def rate(log: Sequence[Transaction]) -> float:
    """Commits a second, from the end of the first transaction to the end of the last."""
    return sum(t.latency is not None for t in log[1:]) / (log[-1].end - log[0].end)


@dataclass(frozen=True)
class Job:
    """One client runs one statement, timed to the end of its commit."""

    setup: Sequence[str]
    statement: str
    check: str  # for Session.expect
    data: Data | None = None
    watch_memory: bool = False

    def __call__(self, server: Server) -> Sample:
        sample: Sample = {}
        with server.session(self.setup, self.data) as session:
            session.execute("LOAD 'sharded_counter'")
            with _peak_memory(session, sample) if self.watch_memory else nullcontext():
                start = time.perf_counter()
                session.execute(self.statement)
                sample["seconds"] = time.perf_counter() - start
            session.expect(self.check)
        return sample


@contextmanager
def _peak_memory(session: Session, sample: Sample) -> Iterator[None]:
    """Poll the backend's private memory: the kernel's own peak includes shared buffers."""
    status = Path(f"/proc/{session.connection.info.backend_pid}/status")
    finished = Event()

    def poll() -> None:
        while not finished.wait(0.01 if "memory" in sample else 0):
            megabytes = int(re.findall(r"RssAnon:\s*(\d+)", status.read_text())[0]) / 1024
            sample["memory"] = max(sample.get("memory", 0), megabytes)

    thread = Thread(target=poll)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()
