"""Fixtures for a server whose clock the test sets."""

from pathlib import Path

import pytest

from harness import Cluster, instruments
from quotas import NOON
from support import Database


class Clock:
    """Stands still between calls of set(), so no timeout and no sleep ever ends."""

    def __init__(self, cluster, library):
        self.cluster = cluster
        self.file = cluster.directory / "clock"
        self.set(NOON)
        cluster.server_environment = {
            "LD_PRELOAD": str(library),
            "FAKETIME_TIMESTAMP_FILE": str(self.file),
            "FAKETIME_NO_CACHE": "1",
            "FAKETIME_DONT_FAKE_MONOTONIC": "1",
            "TZ": "UTC",
        }

    def set(self, time):
        self.now = time
        new = self.file.with_suffix(".new")
        new.write_text(f"{time:%Y-%m-%d %H:%M:%S.%f}5\n")  # or it is rounded down by 1 microsecond
        new.chmod(0o644)
        new.replace(self.file)


@pytest.fixture(scope="module")
def module_clock(installation):
    library = next(Path("/usr/lib").glob("**/faketime/libfaketime.so.1"), None)
    if library is None:
        pytest.skip("libfaketime is not installed")
    if instruments.chosen() == "sanitize":
        pytest.skip("the sanitizers preload a library of their own")
    with Cluster(installation, {"fsync": False, "max_worker_processes": 0}) as cluster:
        clock = Clock(cluster, library)
        cluster.start()
        cluster.psql("CREATE EXTENSION sharded_counter")
        yield clock


@pytest.fixture
def clock(module_clock):
    module_clock.set(NOON)
    return module_clock


@pytest.fixture
def clocked_db(clock):
    with Database(clock.cluster, "postgres") as db:
        db.execute("TRUNCATE sc_quota_buckets, sc_quota_reservations, sc_slot_buckets")
        yield db
