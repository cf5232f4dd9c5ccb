"""Throw-away PostgreSQL servers with a fresh build of the extension.

Shared by the demo, the tests and the benchmarks, and needs only the standard library:

    with temporary_installation() as installation, Cluster(installation) as cluster:
        cluster.start()
        cluster.psql("CREATE EXTENSION sharded_counter")
"""

from harness.cluster import Cluster, Settings
from harness.installation import ROOT, HarnessError, Installation, temporary_installation

__all__ = ["ROOT", "Cluster", "HarnessError", "Installation", "Settings", "temporary_installation"]
