"""The throw-away servers do what the other tests rely on."""

import os

from harness import Cluster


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
