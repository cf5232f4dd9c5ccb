"""The throw-away servers do what the other tests rely on."""

import os

import psycopg
import pytest

from harness import Cluster, instruments
from harness.installation import run

PROBE = """
#include "postgres.h"
#include "fmgr.h"
#include "utils/memutils.h"

PG_MODULE_MAGIC;
PG_FUNCTION_INFO_V1(probe);

Datum
probe(PG_FUNCTION_ARGS)
{
    MemoryContext context = AllocSetContextCreate(TopMemoryContext, "probe", ALLOCSET_SMALL_SIZES);
    Datum *chunk = MemoryContextAllocZero(context, 200);

    MISTAKE;
}
"""


def test_crash_is_followed_by_recovery(new_server):
    server = new_server().cluster
    server.psql("CREATE TABLE t AS SELECT 7 AS n")
    server.crash()
    server.start()
    assert "automatic recovery in progress" in server.log()
    assert server.psql("TABLE t") == "7"


def test_standby_follows_and_can_be_promoted(new_server):
    primary = new_server().cluster
    standby = new_server(standby_of=primary).cluster
    primary.psql("CREATE TABLE t AS SELECT 7 AS n")
    standby.wait_for_replay(primary)
    assert standby.psql("SELECT n, pg_is_in_recovery() FROM t") == "7|t"
    standby.promote()
    assert standby.psql("SELECT pg_is_in_recovery()") == "f"


def test_settings_apply_and_nothing_is_left(installation):
    with Cluster(installation, {"work_mem": "5MB"}, tcp=True) as server:
        server.start()
        server.configure({"max_connections": 17})
        server.restart("smart")
        query = "SELECT current_setting('work_mem'), current_setting('max_connections')"
        assert server.run("psql", "-XAt", "-h127.0.0.1", "-c", query).stdout == "5MB|17\n"
    assert not server.directory.exists()


def test_memory_is_at_its_minimum_only_on_request(db):
    wanted = bool(os.environ.get("SC_SMALL_MEMORY"))
    for name in ("work_mem", "maintenance_work_mem"):
        assert (
            db.value("SELECT setting = min_val FROM pg_settings WHERE name = %s", [name]) == wanted
        )


@pytest.mark.skipif(instruments.chosen() != "sanitize", reason="needs --sanitize")
@pytest.mark.parametrize(
    ("mistake", "report"),
    [
        ("pfree(chunk); return chunk[20]", "heap-use-after-free"),
        ("MemoryContextReset(context); return chunk[20]", "heap-use-after-free"),
        ("MemoryContextDelete(context); return chunk[20]", "heap-use-after-free"),
        ("return chunk[25]", "heap-buffer-overflow"),
    ],
    ids=["freed", "reset", "deleted", "overrun"],
)
def test_sanitizer_sees_into_contexts(installation, new_server, mistake, report):
    library = installation.private_directory("probe.") / "probe.so"
    run(
        *("gcc", "-shared", "-fPIC", f"-I{installation.headers}", f"-DMISTAKE={mistake}"),
        *(*instruments.compiler_flags().split(), "-o", library, "-xc", "-"),
        input=PROBE,
    )
    db = new_server(extension=False)
    if report == "heap-buffer-overflow" and db.value("SHOW debug_assertions") == "on":
        pytest.skip("this server pads a chunk, and checks the padding itself")
    db.execute(f"CREATE FUNCTION probe() RETURNS bigint AS '{library}' LANGUAGE c")
    with pytest.raises(psycopg.OperationalError):
        db.execute("SELECT probe()")
    assert report in instruments.new_reports(installation)
