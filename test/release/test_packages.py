"""HEAD installs, and counts, from the release archive, from a .deb and from a git URL.

Each is built outside the checkout, and goes into a private copy of PostgreSQL.
"""

import json
import os
import re
import shutil
from pathlib import Path

import pytest

from harness import ROOT, Cluster
from harness.installation import run

JOBS = os.cpu_count() or 1


def clone(directory):
    run("git", "clone", "--quiet", ROOT.as_uri(), directory)
    return directory


def unpack(archive, directory):
    run("tar", "-xf", archive, "-C", directory)
    return directory / archive.name.removesuffix(".tar.gz")


def make_install(source, postgres):
    for goal in ("all", "install"):
        run("make", f"-j{JOBS}", goal, *postgres.make_options, cwd=source, env=postgres.environment)


def assert_counts(postgres, source):
    """Count, and then run the regression tests that came with the source."""
    with Cluster(postgres, {"fsync": False, "max_prepared_transactions": 10}) as server:
        server.start()
        server.psql("CREATE EXTENSION sharded_counter")
        server.psql("SELECT sc_increment('a'); SELECT sc_increment('a', 41)")
        assert server.psql("SELECT sc_total('a')") == "42"
        server.run("make", "-s", "installcheck", f"PG_CONFIG={postgres.pg_config}", cwd=source)


@pytest.fixture(scope="module")
def archive(tmp_path_factory, installation):
    source = clone(tmp_path_factory.mktemp("dist"))
    run("make", "dist", f"PG_CONFIG={installation.pg_config}", cwd=source)
    (path,) = source.glob("*.tar.gz")
    return path


def test_versions_agree(archive, tmp_path):
    source = unpack(archive, tmp_path)
    meta = json.loads((source / "META.json").read_text())
    provided = meta["provides"]["sharded_counter"]
    control = (source / provided["file"]).read_text()
    version = meta["version"]
    assert archive.name == f"sharded_counter-{version}.tar.gz"
    assert provided["version"] == version
    assert f"default_version = '{version.rpartition('.')[0]}'" in control
    assert re.match(rf"\S+ \({re.escape(version)}-", (source / "debian/changelog").read_text())


def test_archive(archive, bare_postgres, tmp_path):
    source = unpack(archive, tmp_path)
    make_install(source, bare_postgres)
    assert_counts(bare_postgres, source)


def test_the_archive_counts_without_a_build(archive, bare_postgres, tmp_path):
    script = unpack(archive, tmp_path) / "managed/sharded_counter.sql"
    with Cluster(bare_postgres, {"fsync": False}) as server:
        server.start()
        server.psql("CREATE ROLE app LOGIN; GRANT CREATE ON SCHEMA public TO app")
        server.run("psql", "-X", "-vON_ERROR_STOP=1", "--username=app", f"--file={script}")
        assert server.psql("SELECT FROM sc_increment('a', 42); SELECT sc_total('a')") == "42"


def test_git_url(bare_postgres, tmp_path):
    source = clone(tmp_path)
    make_install(source, bare_postgres)
    assert run("git", "status", "--porcelain", cwd=source).stdout == ""
    assert_counts(bare_postgres, source)


def test_deb(archive, bare_postgres, tmp_path):
    version = bare_postgres.version
    if bare_postgres.pg_config != Path(f"/usr/lib/postgresql/{version}/bin/pg_config"):
        pytest.skip("a .deb is for a PostgreSQL that came as one")
    source = unpack(archive, tmp_path)
    release = source.name.rpartition("-")[2]
    shutil.copy(archive, tmp_path / f"sharded-counter_{release}.orig.tar.gz")
    environment = {
        **os.environ,
        "PG_SUPPORTED_VERSIONS": str(version),
        "DEB_BUILD_OPTIONS": "nocheck",  # those tests run below, on the package itself
    }
    run("pg_buildext", "updatecontrol", cwd=source, env=environment)
    run("dpkg-buildpackage", "--no-sign", "-Pnocheck", f"-j{JOBS}", cwd=source, env=environment)

    (package,) = tmp_path.glob(f"postgresql-{version}-sharded-counter_{release}-*.deb")
    assert f"postgresql-{version}" in run("dpkg-deb", "--field", package, "Depends").stdout
    run("dpkg-deb", "--extract", package, bare_postgres.scratch / "install")
    assert_counts(bare_postgres, source)
