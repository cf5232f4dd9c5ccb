"""pg_upgrade from 16 to 18, as part of the tests on 18."""

import shutil
from pathlib import Path

import pytest

import estate
from harness import Cluster, temporary_installation
from quotas import left, reserve, settle
from support import Database, raises_sqlstate

PACKAGED = Path("/usr/lib/postgresql/16/bin/pg_config")


@pytest.fixture
def old_installation(installation, monkeypatch):
    if installation.version != 18:
        pytest.skip("pg_upgrade from 16 is tested on PostgreSQL 18")
    monkeypatch.delenv("SC_IN_PLACE", raising=False)
    if Path("/usr/include/postgresql/16/server/postgres.h").exists():
        monkeypatch.delenv("SC_CONDA_VERSION", raising=False)
        monkeypatch.setenv("PG_CONFIG", str(PACKAGED))
    elif shutil.which("micromamba"):
        monkeypatch.setenv("SC_CONDA_VERSION", "16")
    else:
        pytest.skip("needs postgresql-16 with postgresql-server-dev-16, or micromamba")
    with temporary_installation() as old:
        yield old


@pytest.mark.timeout(900)  # it may have to fetch PostgreSQL 16 and build for it
def test_from_16_to_18(old_installation, installation):
    with (
        Cluster(old_installation, {"fsync": False}) as old,
        Cluster(installation, {"fsync": False}, initdb_options=["--no-data-checksums"]) as new,
    ):
        old.start()
        old.psql(f"{estate.ROLES}; CREATE DATABASE shop OWNER keeper")
        with Database(old, "shop") as before:
            estate.create(before)
            estate.create_indexes(before)
            held = reserve(before, 20)
            definitions = estate.definitions(before)
        old.stop()

        new.run_as_owner(
            *("pg_upgrade", "--no-sync", "--old-bindir", old_installation.bindir),
            *("--old-datadir", old.datadir, "--new-datadir", new.datadir),
        )

        new.start()
        with Database(new, "shop") as after:
            assert estate.definitions(after) == definitions
            estate.assert_indexes_serve(after)
            assert (left(after), settle(after, held, 5), left(after)) == (80, True, 95)
            estate.assert_carries_on(after, 2)
            # The event triggers came along, and named counters are still part of a dump.
            with raises_sqlstate("2BP01", "its counts would be lost"):
                after.execute(f"DROP VIEW {estate.TRAFFIC} CASCADE")
            assert "COPY public.sc_buckets" in after.run("pg_dump").stdout
