import os
from contextlib import ExitStack
from dataclasses import dataclass

import pytest

from harness import ROOT, Cluster
from harness.cluster import TROUBLE
from harness.installation import Installation, bare_installation, run
from support import Database

RELEASES = {
    "1.0": "3333a04486bb0a986c138e853bd1901e3365763e",
    "1.1": "199293e9ce11371851f760044ce23dafd6395f5f",
}


@dataclass(frozen=True)
class Release:
    version: str
    installation: Installation


def private_postgres():
    """A private PostgreSQL that has never seen the extension."""
    if os.environ.get("SC_IN_PLACE"):
        pytest.fail("these tests need a copy of PostgreSQL; leave out --in-place", pytrace=False)
    with bare_installation() as installation:
        assert not installation.has_extension("sharded_counter")
        yield installation


bare_postgres = pytest.fixture(private_postgres, name="bare_postgres")


@pytest.fixture(scope="session", params=RELEASES)
def release(request, tmp_path_factory):
    """Each release in turn, built from its commit and installed in a private PostgreSQL."""
    version, commit = request.param, RELEASES[request.param]
    source = tmp_path_factory.mktemp("release")
    archive = run("git", "archive", f"--output={source}/tar", commit, cwd=ROOT, check=False)
    if archive.returncode != 0:
        pytest.fail(
            f"this test builds {version} from commit {commit}, which this checkout lacks; use a"
            f" clone with its history, as after git fetch --unshallow\n{archive.stderr}",
            pytrace=False,
        )
    run("tar", "-xf", "tar", cwd=source)
    for postgres in private_postgres():
        make = ("make", f"-j{os.cpu_count() or 1}", "install", *postgres.make_options)
        run(*make, cwd=source, env=postgres.environment)
        yield Release(version, postgres)


@pytest.fixture
def old_db(release):
    """The database "postgres", with the extension, on a new server that runs the release."""
    with Cluster(release.installation, {"fsync": False, "autovacuum": False}) as server:
        server.start()
        server.psql("CREATE EXTENSION sharded_counter")
        with Database(server, "postgres") as db:
            yield db


@pytest.fixture
def new_library(new_server):
    """Gives a copy of a release's database under the working tree's files, not yet updated."""
    with ExitStack() as checks:

        def copy(old):
            db = new_server(standby_of=old.cluster)
            db.cluster.promote()
            checks.callback(assert_no_trouble, db.cluster)
            return db

        yield copy


@pytest.fixture(params=["update", "dump"])
def upgrade(request, new_library, new_server):
    """Gives a copy of a release's database that was taken to the working tree, by each path."""

    def copy(old):
        if request.param == "update":
            db = new_library(old)
            db.execute("ALTER EXTENSION sharded_counter UPDATE")
            return db
        db = new_server(extension=False)
        roles = old.cluster.run("pg_dumpall", "--roles-only").stdout
        db.cluster.psql(roles.replace("CREATE ROLE postgres;", ""))
        db.cluster.psql(old.run("pg_dump").stdout)
        return db

    return copy


def assert_no_trouble(server):
    assert not TROUBLE.search(server.log())
