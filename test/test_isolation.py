"""Each spec of test/isolation/specs/, with each level as the default isolation level.

expected/NAME.out holds the outcome at READ COMMITTED.  A stricter level has a file,
NAME.repeatable_read.out or NAME.serializable.out, only if it differs from the level below.
"""

import pytest

from expected_output import actual_output, compare
from harness import ROOT
from support import LEVELS

DIRECTORY = ROOT / "test" / "isolation"
NAMES = sorted(path.stem for path in (DIRECTORY / "specs").glob("*.spec"))


def own_file(name, level):
    suffix = "" if level == LEVELS[0] else "." + level.replace(" ", "_")
    return DIRECTORY / "expected" / f"{name}{suffix}.out"


def expected_file(name, level):
    candidates = [own_file(name, each) for each in LEVELS[: LEVELS.index(level) + 1]]
    return next((path for path in reversed(candidates) if path.exists()), candidates[0])


def accept(actual, name, level):
    own_file(name, level).unlink(missing_ok=True)
    inherited = expected_file(name, level)
    if not inherited.exists() or inherited.read_text() != actual:
        own_file(name, level).write_text(actual)


@pytest.mark.parametrize("name", NAMES)
def test_isolation(name, level, cluster, output_directory, pytestconfig):
    actual = actual_output(
        cluster,
        "isolation/pg_isolation_regress",
        DIRECTORY / "specs" / f"{name}.spec",
        # A slow compaction would report its progress.
        {"default_transaction_isolation": level, "client_min_messages": "warning"},
    )
    assert "setup failed" not in actual, actual
    if pytestconfig.getoption("accept"):
        accept(actual, name, level)
    saved_as = output_directory / "isolation" / own_file(name, level).name
    compare(actual, expected_file(name, level), saved_as)
