"""The frame of a command that works on one throw-away server."""

import sys
from collections.abc import Callable
from typing import NoReturn

from harness import Cluster, HarnessError, Settings, temporary_installation


def run_on_server(body: Callable[[Cluster], int], settings: Settings | None = None) -> NoReturn:
    """Call body with a running server that has the extension; exit with its result."""
    try:
        with temporary_installation() as installation, Cluster(installation, settings) as cluster:
            cluster.start()
            cluster.psql("CREATE EXTENSION sharded_counter")
            status = body(cluster)
    except HarnessError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        status = 130
    sys.exit(status)
