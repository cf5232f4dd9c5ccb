"""Runs pg_regress or its isolation twin on one file, and compares what it printed."""

import difflib
import shutil
import tempfile
from pathlib import Path

import pytest

from harness import ROOT
from support import server_options


def actual_output(cluster, driver, source, settings=None):
    """Run one script or spec in a new database that has the extension."""
    with tempfile.TemporaryDirectory(dir=cluster.installation.scratch) as name:
        # The driver gets a copy with an empty expected file; comparing is done here.
        directory = Path(name)
        (directory / source.parent.name).mkdir()
        shutil.copy(source, directory / source.parent.name)
        (directory / "expected").mkdir()
        (directory / "expected" / f"{source.stem}.out").touch()
        result = cluster.run(
            cluster.installation.test_driver(driver),
            f"--bindir={cluster.installation.bindir}",
            *("--dbname=contrib_regression", "--load-extension=sharded_counter"),
            *("--encoding=UTF8", "--no-locale", source.stem),
            cwd=directory,
            env={"PGOPTIONS": server_options(settings or {}), "PGISOLATIONTIMEOUT": "30"},
            check=False,
        )
        output = directory / "results" / f"{source.stem}.out"
        assert output.exists(), result.stdout + result.stderr
        return output.read_text()


def compare(actual, expected_file, saved_as):
    """Fail unless actual equals the file; leave it, and any difference, in saved_as."""
    saved_as.parent.mkdir(exist_ok=True)
    saved_as.write_text(actual)
    diff_file = saved_as.with_suffix(".diff")
    diff_file.unlink(missing_ok=True)
    names = [str(path.relative_to(ROOT)) for path in (expected_file, saved_as)]
    if not expected_file.exists():
        pytest.fail(f"{names[0]} is missing; the output is in {names[1]}", pytrace=False)
    expected = expected_file.read_text()
    if actual != expected:
        lines = difflib.unified_diff(expected.splitlines(True), actual.splitlines(True), *names)
        diff_file.write_text("".join(lines))
        pytest.fail(diff_file.read_text(), pytrace=False)
