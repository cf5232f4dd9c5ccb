"""The pg_regress suite: each file of sql/ alone, then all through `make installcheck`."""

import pytest

from expected_output import actual_output, compare
from harness import ROOT

NAMES = sorted(path.stem for path in (ROOT / "sql").glob("*.sql"))


@pytest.mark.parametrize("name", NAMES)
def test_regress(name, cluster, output_directory, pytestconfig):
    actual = actual_output(cluster, "regress/pg_regress", ROOT / "sql" / f"{name}.sql")
    expected_file = ROOT / "expected" / f"{name}.out"
    if pytestconfig.getoption("accept"):
        expected_file.write_text(actual)
    compare(actual, expected_file, output_directory / "regress" / f"{name}.out")


def test_make_installcheck(cluster, output_directory):
    """Here the files share a database, so this fails if one does not clean up."""
    results = output_directory / "installcheck"
    result = cluster.run(
        *("make", "-s", "installcheck", f"PG_CONFIG={cluster.installation.pg_config}"),
        f"EXTRA_REGRESS_OPTS=--outputdir='{results}'",
        cwd=ROOT,
        check=False,
    )
    if result.returncode != 0:
        diffs = results / "regression.diffs"
        details = diffs.read_text() if diffs.exists() else ""
        pytest.fail(result.stdout + result.stderr + details, pytrace=False)
    assert f"All {len(NAMES)} tests passed" in result.stdout
