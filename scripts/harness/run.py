"""`scripts/test run` and `scripts/test psql`: one program against a throw-away server."""

import sys

from harness import Cluster
from harness.command import run_on_server


def run_program(cluster: Cluster) -> int:
    log = cluster.installation.output / "server.log"
    try:
        return cluster.run_in_foreground(*sys.argv[1:])
    finally:
        log.write_text(cluster.log())


if __name__ == "__main__":
    run_on_server(run_program, {"max_prepared_transactions": 100})
