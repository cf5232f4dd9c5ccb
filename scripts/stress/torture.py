"""`scripts/torture`: crash a busy server again and again, and find nothing lost.

The seed fixes what each client tries and when the crashes come, but not how the
clients interleave.
"""

import argparse
import random
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from harness import Cluster, HarnessError, Installation, temporary_installation
from harness.cluster import TROUBLE
from stress.actors import (
    Checker,
    Client,
    Janitor,
    Record,
    Saboteur,
    Sharer,
    differences,
    finish_prepared,
)
from stress.kinds import ASYNC, ASYNC_TOTALS, KINDS, LIFE, SHARED, Kind

STALL_SECONDS = 120
SHARERS = 24


def start_server(cluster: Cluster, kinds: Sequence[Kind], clients: int) -> None:
    cluster.configure(
        {
            # A killed server loses nothing that it gave the kernel, but commit_delay needs this.
            "fsync": SHARED in kinds,
            "max_connections": 2 * (clients + SHARERS) + 20,
            "max_prepared_transactions": 2 * clients,
            "deadlock_timeout": "50ms",
            "shared_buffers": "32MB",
            "jit": False,
            "log_min_error_statement": "panic",
            "search_path": "public, counting",
            "shared_preload_libraries": "sharded_counter" if ASYNC in kinds else "",
        }
    )
    cluster.start()
    cluster.psql("""
        CREATE SCHEMA counting;
        CREATE EXTENSION sharded_counter SCHEMA counting;
        CREATE TABLE transactions (number bigint)
    """)
    for kind in kinds:
        cluster.psql(kind.setup)


def _let_run(record: Record, commits: int) -> None:
    """Wait for this many more commits, and for a whole check that began after the call."""
    commits += len(record.committed)
    checks = record.tally["checks"] + 2
    progress, deadline = -1, 0.0
    while not record.faults:
        missing = max(commits - len(record.committed), 0) + max(checks - record.tally["checks"], 0)
        if missing == 0:
            return
        if missing != progress:
            progress, deadline = missing, time.monotonic() + STALL_SECONDS
        elif time.monotonic() > deadline:
            record.faults.append(f"no progress for {STALL_SECONDS} seconds")
        time.sleep(0.005)


def audit(record: Record, last_life: str) -> None:
    """The final check, with nobody else at work."""
    with record.connect("audit") as connection:
        finish_prepared(connection, "%")
        record.faults += differences(connection, record.kinds)
        for key in record.acknowledged:
            record.check_total(connection, key)
        stored = {number for (number,) in connection.execute("TABLE transactions")}
        if missing := record.committed - stored:
            record.faults.append(f"acknowledged commits are missing: {sorted(missing)}")
        if revived := record.rolled_back & stored:
            record.faults.append(f"transactions that rolled back are there: {sorted(revived)}")
        for key, total, owed in connection.execute(ASYNC_TOTALS) if ASYNC in record.kinds else []:
            if key.startswith(last_life) and total != owed:
                record.faults.append(f"async: a clean shutdown left {key} at {total} of {owed}")
            record.count("async units committed", int(owed))
            record.count("async units lost in crashes", int(owed - total))


def torture(
    installation: Installation,
    kinds: Sequence[Kind],
    *,
    seed: int,
    clients: int,
    crashes: int,
    commits: int,
    report: Callable[[str], None] = lambda _: None,
) -> Record:
    """Run until the last crash or the first fault; commits is the mean between crashes."""
    with Cluster(installation) as cluster:
        start_server(cluster, kinds, clients)
        record = Record(cluster.conninfo(), kinds, seed)
        actors = [Checker(record), Janitor(record, "janitor"), Saboteur(record, "saboteur")]
        actors += [Client(record, number) for number in range(clients)]
        actors += [Sharer(record, number) for number in range(SHARERS) if SHARED in kinds]
        lives = random.Random(seed)
        try:
            record.server_is_up.set()
            for actor in actors:
                actor.start()
            for crash in range(1, crashes + 1):
                _let_run(record, lives.randint(1, 2 * commits))
                if record.faults:
                    break
                record.server_is_up.clear()
                cluster.crash()
                cluster.start()
                record.server_is_up.set()
                record.count("crashes")
                report(f"crash {crash} of {crashes}, after {len(record.committed):,} commits")
            _let_run(record, 2 * commits)
            last_life = "" if record.faults else cluster.psql(f"SELECT {LIFE}")

            # The clean shutdown also meets the clients at work.
            record.server_is_up.clear()
            cluster.stop()
        finally:
            record.over.set()
            record.server_is_up.set()
        for actor in actors:
            actor.join()
        if not record.faults:
            cluster.start()
            audit(record, last_life)

        log = cluster.log()
        record.faults += [f"server log: {match[0]}" for match in TROUBLE.finditer(log)]
        (installation.output / "torture.log").write_text(log)
    return record


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/torture")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--clients", type=int, default=100)
    parser.add_argument("--crashes", type=int, default=100)
    parser.add_argument("--commits", type=int, default=200, help="between crashes, on average")
    parser.add_argument("--kind", action="append", choices=KINDS, help="by default, all")
    options = vars(parser.parse_args())
    kinds = [KINDS[name] for name in dict.fromkeys(options.pop("kind") or KINDS)]
    if kinds == [SHARED]:
        parser.error("--kind shared needs another kind, whose commits time the crashes")

    with temporary_installation() as installation:
        record = torture(
            installation, kinds, **options, report=lambda line: print(line, flush=True)
        )
    totals = {"committed": len(record.committed), "rolled back": len(record.rolled_back)}
    for event, times in sorted({**totals, **record.tally}.items()):
        print(f"{times:>10,} {event}")
    for fault in record.faults[:20]:
        print(f"FAULT {fault}")
    print(f"seed {record.seed}: {len(record.faults) or 'no'} faults")
    return 1 if record.faults else 0


if __name__ == "__main__":
    try:
        with suppress(KeyboardInterrupt):
            sys.exit(main())
    except HarnessError as error:
        sys.exit(f"error: {error}")
    sys.exit(130)
