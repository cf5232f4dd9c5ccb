"""Tracked counts that a release left come out right, or fail loudly."""

import pytest

from support import raises_sqlstate
from tracked import QUERY, assert_exact, cure_by_hint, track, with_auto_repair

SETTLED = "SELECT NOT EXISTS (TABLE v_state)"
GAP = """ALTER TABLE t DISABLE TRIGGER USER; INSERT INTO t VALUES (7, 1);
         ALTER TABLE t ENABLE TRIGGER USER"""
SWAP = "ALTER TABLE t RENAME TO former; CREATE TABLE t (LIKE former)"


def wait_for_verification(db):
    """The worker was not asked at the time, since the tests' servers have it off."""
    with_auto_repair(db).execute("TABLE sc_health")
    db.wait_until(SETTLED)


@pytest.mark.parametrize("inserts_only", [False, True])
def test_an_old_count_follows_todays_rules(old_db, upgrade, inserts_only):
    track(old_db, "partitioned", inserts_only=inserts_only)
    db = upgrade(old_db)
    assert_exact(db)
    db.execute("""SET session_replication_role = replica; INSERT INTO t VALUES (1, 1);
                  RESET session_replication_role;
                  CREATE TEMP TABLE moving AS WITH gone AS (DELETE FROM t2 RETURNING *) TABLE gone;
                  CREATE TABLE t3 PARTITION OF t FOR VALUES IN (2); INSERT INTO t TABLE moving""")
    assert db.rows("TABLE v ORDER BY 1") == [(1, 3, 31), (2, 1, 5)]
    assert db.rows("SELECT FROM sc_health WHERE problem IS NOT NULL") == []
    if not inserts_only:
        db.execute("DELETE FROM v_buckets")
        cure_by_hint(db)
        assert_exact(db)


@pytest.mark.parametrize(
    "bypass",
    [
        GAP,
        "SET session_replication_role = replica; INSERT INTO t VALUES (7, 1)",
        "ALTER TABLE v_buckets SET UNLOGGED; DELETE FROM v_buckets",
    ],
    ids=["gap", "replica", "unlogged"],
)
def test_a_count_that_went_wrong_unseen_is_put_right(old_db, upgrade, bypass):
    track(old_db)
    old_db.execute(bypass)
    db = upgrade(old_db)
    wait_for_verification(db)
    assert_exact(db)
    assert db.rows("SELECT FROM pg_class WHERE relpersistence = 'u'") == []


@pytest.mark.parametrize("inserts_only", [False, True])
@pytest.mark.parametrize(
    "loss", ["ALTER TABLE t DISABLE TRIGGER USER", "DROP TRIGGER v_insert ON t"]
)
def test_a_count_without_its_triggers_is_not_read(old_db, upgrade, loss, inserts_only):
    track(old_db, inserts_only=inserts_only)
    old_db.execute(f"{loss}; INSERT INTO t VALUES (7, 1)")
    db = upgrade(old_db)
    cure_by_hint(db)
    db.execute("INSERT INTO t VALUES (7, 1)")
    assert db.rows("SELECT n FROM v WHERE k = 7") == [(1 if inserts_only else 2,)]


def test_an_inserts_only_count_of_a_swapped_table_is_not_read(release, old_db, upgrade):
    if release.version == "1.0":
        pytest.skip("1.0 recorded no names")
    track(old_db, inserts_only=True)
    old_db.execute(SWAP)
    db = upgrade(old_db)
    with raises_sqlstate("55000", "is stale"):
        db.execute("TABLE v")
    cure_by_hint(db)
    db.execute("INSERT INTO t VALUES (2, 1)")
    assert db.rows("SELECT k, n FROM v ORDER BY 1") == [(1, 2), (2, 2)]


def test_counting_goes_on_before_the_update(old_db, new_library):
    track(old_db, "partitioned")
    old_db.execute("CALL sc_track('ever', %s, true)", [QUERY])
    db = new_library(old_db)
    db.execute("INSERT INTO t VALUES (2, 1); UPDATE t SET k = 1 WHERE x = 5; DELETE FROM t2")
    assert db.rows("TABLE v") == [(1, 3, 35)]
    assert db.rows("TABLE ever ORDER BY 1") == [(1, 2, 30), (2, 2, 6)]
    db.execute("TRUNCATE t")
    assert db.rows("TABLE v") == []


def test_a_count_that_missed_a_subscriptions_rows_is_not_read(old_db, new_library, new_server):
    publisher = new_server({"wal_level": "logical"})
    publisher.execute("CREATE TABLE t (k int, x int); CREATE PUBLICATION p FOR TABLE t")
    track(old_db, inserts_only=True)
    old_db.execute(f"""CREATE SUBSCRIPTION s CONNECTION '{publisher.conninfo()}' PUBLICATION p
                       WITH (enabled = false)""")
    db = new_library(old_db)
    db.execute("ALTER EXTENSION sharded_counter UPDATE")
    cure_by_hint(db)
    assert_exact(db)


def test_an_old_count_of_a_virtual_column(need_version, old_db, upgrade):
    need_version(18)
    old_db.execute("""CREATE TABLE f (b bytea, shown text GENERATED ALWAYS AS (b::text) VIRTUAL);
                      INSERT INTO f VALUES ('a'), ('b')""")
    old_db.execute("CALL sc_track('n', 'SELECT shown, count(*) FROM f GROUP BY 1')")
    db = upgrade(old_db)
    db.execute("SET bytea_output = escape; UPDATE f SET b = 'c'; RESET bytea_output")
    assert db.rows("TABLE n") == [(r"\x63", 2)]


def test_a_data_only_restore_asks_for_the_update(old_db, new_library):
    track(old_db, inserts_only=True)
    script = old_db.run("pg_dump", "--data-only", "--disable-triggers", "-tt", "-tv_*").stdout
    old_db.execute("TRUNCATE t, v_buckets")
    db = new_library(old_db)
    assert "has not been updated" in db.run("psql", "-Xq", input=script).stderr
    db.execute("ALTER EXTENSION sharded_counter UPDATE; TRUNCATE v_buckets")
    db.run("psql", "-Xq", "-vON_ERROR_STOP=1", input=script)
    assert_exact(db)


@pytest.mark.parametrize("change", ["TRUNCATE t1", "DROP TABLE t1"])
def test_an_old_count_follows_its_partitions(old_db, upgrade, change):
    track(old_db, "partitioned")
    db = upgrade(old_db)
    db.execute(change)
    assert db.rows("TABLE v") == [(2, 1, 5)]


def test_a_count_through_joins_over_old_counters(old_db, upgrade):
    old_db.execute("""CREATE TABLE pages (id int PRIMARY KEY, site int);
                      CREATE TABLE hits (page int PRIMARY KEY, n sc_count); SELECT sc_shard('hits');
                      INSERT INTO pages VALUES (1, 7), (2, 7); INSERT INTO hits VALUES (1, 5)""")
    old_db.execute("CALL sc_track('sites', 'SELECT site, count(*) FROM pages GROUP BY 1')")
    db = upgrade(old_db)
    query = """SELECT site, count, sum(n) FROM hits JOIN pages ON id = page JOIN sites USING (site)
               GROUP BY 1, 2"""
    db.execute("CALL sc_track('joined', %s)", [query])
    db.execute("INSERT INTO pages VALUES (3, 7); INSERT INTO hits VALUES (1, 1), (3, 2)")
    assert db.rows("TABLE joined") == [(7, 3, 8)]
    db.execute("CALL sc_compact()")
    assert db.rows("TABLE joined") == [(7, 3, 8)]
