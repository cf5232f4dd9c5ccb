import os

import pytest

from harness.installation import bare_installation


def private_postgres():
    """A private PostgreSQL that has never seen the extension."""
    if os.environ.get("SC_IN_PLACE"):
        pytest.fail("these tests need a copy of PostgreSQL; leave out --in-place", pytrace=False)
    with bare_installation() as installation:
        assert not installation.has_extension("sharded_counter")
        yield installation


bare_postgres = pytest.fixture(private_postgres, name="bare_postgres")
module_postgres = pytest.fixture(private_postgres, name="module_postgres", scope="module")
