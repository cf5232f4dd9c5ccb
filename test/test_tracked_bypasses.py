"""Whatever bypasses a tracked count's triggers leaves it right, or unreadable until it is."""

import pytest

from support import raises_sqlstate
from tracked import QUERY, TABLES, assert_exact, cure_by_hint, track, with_auto_repair


@pytest.fixture(params=TABLES)
def table(request):
    return request.param


@pytest.mark.parametrize("inserts_only", [False, True])
def test_a_replica_session_is_counted(db, owner, table, inserts_only):
    track(owner, table, inserts_only=inserts_only)
    if table == "partitioned":
        owner.execute("CREATE TABLE t9 PARTITION OF t FOR VALUES IN (9)")
    loader = db.connect(settings={"session_replication_role": "replica"})
    loader.execute("INSERT INTO t VALUES (1, 1), (9, 9)")
    assert db.rows("TABLE v ORDER BY 1") == [(1, 3, 31), (2, 1, 5), (9, 1, 9)]
    if not inserts_only:
        loader.execute("UPDATE t SET k = 1 WHERE k = 9; DELETE FROM t WHERE k = 2")
        assert db.rows("TABLE v") == [(1, 4, 40)]
        loader.execute("TRUNCATE t")
        assert db.rows("TABLE v") == []


def test_tracking_takes_no_ownership_of_the_table(db, owner):
    db.execute(f"{TABLES['partitioned']}; GRANT SELECT, TRIGGER ON t, t1, t2 TO owner")
    owner.execute("CALL sc_track('v', %s)", [QUERY])
    db.execute("SET session_replication_role = replica; INSERT INTO t VALUES (1, 1)")
    assert db.rows("TABLE v") == [(1, 1, 1)]


@pytest.mark.parametrize("inserts_only", [False, True])
@pytest.mark.parametrize("which", ["ALL", "USER"])
@pytest.mark.parametrize(
    ("table", "altered"), [("plain", "t"), ("partitioned", "t"), ("partitioned", "t1")]
)
def test_disabling_all_triggers_spares_ours(db, table, altered, which, inserts_only):
    track(db, table, inserts_only=inserts_only)
    db.execute("""CREATE FUNCTION fail() RETURNS trigger LANGUAGE plpgsql
                      AS $$ BEGIN RAISE 'fired'; END $$;
                  CREATE TRIGGER mine BEFORE INSERT ON t FOR EACH ROW EXECUTE FUNCTION fail()""")
    db.execute(f"ALTER TABLE {altered} DISABLE TRIGGER {which}")
    db.execute("INSERT INTO t VALUES (1, 1)")
    assert db.rows("SELECT n FROM v WHERE k = 1") == [(3,)]
    db.execute(f"ALTER TABLE {altered} ENABLE TRIGGER {which}")
    with raises_sqlstate("P0001", "fired"):
        db.execute("INSERT INTO t VALUES (1, 1)")
    db.execute("SET session_replication_role = replica; INSERT INTO t VALUES (1, 1)")
    assert db.rows("SELECT n FROM v WHERE k = 1") == [(4,)]


LOSSES = [
    "ALTER TABLE t DISABLE TRIGGER v_{}",
    "ALTER TABLE t ENABLE REPLICA TRIGGER v_{}",
    "DROP TRIGGER v_{} ON t",
]


@pytest.mark.parametrize("event", ["insert", "update", "delete", "truncate"])
def test_a_trigger_lost_by_name_fails_reads(db, owner, table, event):
    track(owner, table)
    for loss in LOSSES:
        owner.execute(f"{loss.format(event)}; INSERT INTO t VALUES (1, 1); UPDATE t SET x = x + 1")
        cure_by_hint(owner)
        assert_exact(db)


@pytest.mark.parametrize("loss", LOSSES)
def test_a_trigger_lost_where_no_event_trigger_saw(db, table, loss):
    track(db, table)
    reader = db.connect()
    assert_exact(reader)
    db.execute(f"""ALTER EVENT TRIGGER sc_before_ddl DISABLE;
                   ALTER EVENT TRIGGER sc_after_ddl DISABLE;
                   {loss.format("update")}; UPDATE t SET x = 0""")
    assert db.rows("TABLE v_state") == []
    cure_by_hint(reader)
    assert_exact(reader)


@pytest.mark.parametrize("loss", LOSSES[::2])
def test_a_trigger_that_comes_back_is_recounted_unasked(db, table, loss):
    track(db, table)
    trigger = db.value("""SELECT pg_get_triggerdef(oid) FROM pg_trigger
                          WHERE (tgrelid, tgname) = ('t'::regclass, 'v_insert')""")
    db.execute(f"{loss.format('insert')}; INSERT INTO t VALUES (1, 1)")
    with_auto_repair(db).execute(
        trigger if "DROP" in loss else "ALTER TABLE t ENABLE TRIGGER v_insert"
    )
    db.wait_until("SELECT NOT EXISTS (TABLE v_state)")
    db.execute("SET session_replication_role = replica; INSERT INTO t VALUES (1, 1)")
    assert db.rows("SELECT n FROM v WHERE k = 1") == [(4,)]


@pytest.mark.parametrize(
    "edit",
    [
        "INSERT INTO v_buckets VALUES (1, 7, 1, 1, 1)",
        "UPDATE v_buckets SET total = 0",
        "DELETE FROM v_buckets",
        "TRUNCATE v_buckets",
        "TRUNCATE v_buckets, v_state",
        "DELETE FROM v_buckets; DELETE FROM v_state",
        "COPY v_buckets FROM PROGRAM 'echo 1,7,1,1,1' (FORMAT csv)",
        "ALTER TABLE v_buckets DISABLE TRIGGER ALL; DELETE FROM v_buckets",
        "ALTER TABLE v_buckets DISABLE TRIGGER sc_guard; DELETE FROM v_buckets",
        "SET session_replication_role = replica; DELETE FROM v_buckets",
        "DELETE FROM v_buckets; DELETE FROM v_state",
        f"CREATE OR REPLACE VIEW v_query AS {QUERY.replace('GROUP', 'WHERE k > 1 GROUP')}",
    ],
)
def test_a_change_to_its_own_parts(db, edit):
    track(with_auto_repair(db), "partitioned")
    editor = db.connect()  # which has not loaded the library
    editor.execute(f"BEGIN; {edit}; SAVEPOINT s")
    with raises_sqlstate("55000", "is stale"):
        editor.execute("TABLE v")
    editor.execute("ROLLBACK TO s; COMMIT")
    db.wait_until("SELECT NOT EXISTS (TABLE v_state)")
    assert_exact(db)


def test_a_change_that_is_rolled_back_leaves_it_readable(db):
    track(db)
    db.execute("BEGIN; SAVEPOINT s; DELETE FROM v_buckets; ROLLBACK TO s; COMMIT")
    assert db.rows("TABLE v_state") == []
    assert_exact(db)


def test_truncating_every_table(db, table):
    track(db, table)
    db.execute("TRUNCATE v_buckets, t, v_state")
    assert db.rows("TABLE v") == []
    db.execute("INSERT INTO t VALUES (1, 1)")
    assert db.rows("TABLE v") == [(1, 1, 1)]


@pytest.mark.parametrize("part", ["v_buckets", "v_state"])
def test_its_tables_stay_logged_and_guarded(db, part):
    track(db)
    with raises_sqlstate("0A000", "cannot be unlogged"):
        db.execute(f"ALTER TABLE {part} SET UNLOGGED")
    for statement in (
        f"DROP TRIGGER sc_guard ON {part}",
        f"CREATE OR REPLACE TRIGGER sc_guard BEFORE DELETE ON {part} EXECUTE FUNCTION _sc_link()",
    ):
        with raises_sqlstate("2BP01", "needs it"):
            db.execute(statement)


@pytest.mark.parametrize("key", ["shown", "shown_of(f)"])
def test_a_virtual_column_is_worked_out_under_the_counts_settings(db, need_version, key):
    need_version(18)
    db.execute("""CREATE TABLE f (b bytea, shown text GENERATED ALWAYS AS (b::text) VIRTUAL);
                  CREATE FUNCTION shown_of(f) RETURNS text IMMUTABLE LANGUAGE plpgsql
                      AS 'BEGIN RETURN $1.shown; END'""")
    db.execute("CALL sc_track('n', %s)", [f"SELECT {key}, count(*) FROM f GROUP BY 1"])
    odd = db.connect(settings={"bytea_output": "escape"})
    db.execute("INSERT INTO f VALUES ('a'), ('b')")
    odd.execute("INSERT INTO f VALUES ('a'), (NULL); UPDATE f SET b = 'c' WHERE b = 'b'")
    assert db.rows("TABLE n ORDER BY 1") == [(r"\x61", 2), (r"\x63", 1), (None, 1)]
    odd.execute("DELETE FROM f")
    assert db.rows("TABLE n") == []


def test_a_virtual_column_that_reads_the_time_zones_abbreviations(db, need_version):
    need_version(18)
    db.execute("""CREATE TABLE f (at timestamptz, local timestamp
                      GENERATED ALWAYS AS (at AT TIME ZONE 'IST') VIRTUAL) PARTITION BY RANGE (at);
                  CREATE TABLE rest PARTITION OF f DEFAULT""")
    db.execute("CALL sc_track('n', 'SELECT local, count(*) FROM f GROUP BY 1')")
    insert = "INSERT INTO f VALUES ('2020-01-01 00:00+00')"
    db.execute(insert)
    db.connect(settings={"timezone_abbreviations": "India"}).execute(insert)
    assert db.rows("SELECT local::text, count FROM n") == [("2020-01-01 02:00:00", 2)]


@pytest.mark.parametrize("result", ["avg(x)", "sum(x)::text", "sum(x) / 3", "scale(sum(x))"])
def test_verify_and_repair_agree_on_decimal_places(db, result):
    db.execute("CREATE TABLE t (x numeric); INSERT INTO t VALUES (1), (0), (0), (1e-30)")
    db.execute("CALL sc_track('v', %s)", [f"SELECT {result} FROM t"])
    db.execute("DELETE FROM t WHERE x = 1e-30")
    assert (db.rows("SELECT FROM sc_verify('v')"), db.value("SELECT sc_repair('v')")) == ([], 0)
    db.execute("ALTER TABLE t DISABLE TRIGGER v_insert; INSERT INTO t VALUES (1e-9)")
    assert len(db.rows("SELECT FROM sc_verify('v')")) == 1
    assert db.value("SELECT sc_repair('v')") == 1
    assert db.rows("SELECT FROM sc_verify('v')") == []


@pytest.mark.parametrize(("passed", "other"), [("old", "new"), ("new", "old")])
def test_a_forged_trigger_that_reads_a_version_that_it_does_not_pass(owner, passed, other):
    track(owner)
    owner.execute(f"""
        CREATE TRIGGER forged AFTER UPDATE ON t FOR EACH ROW
            WHEN (_sc_track_row('v', {passed}.tableoid, {other}.k + 1, {passed}.x, {passed}.ctid))
            EXECUTE FUNCTION _sc_link('source')""")
    with raises_sqlstate("39P01", "must be called by a trigger that sc_track made"):
        owner.execute("SET bytea_output = escape; UPDATE t SET x = 0")


def test_a_child_table_that_no_event_trigger_saw(db):
    track(db)
    reader = db.connect()
    assert_exact(reader)
    db.execute("""ALTER EVENT TRIGGER sc_after_ddl DISABLE;
                  CREATE TABLE child () INHERITS (t); INSERT INTO child VALUES (1, 1)""")
    with raises_sqlstate("55000", "is stale"):
        reader.execute("TABLE v")
    with raises_sqlstate("0A000", "inherit"):
        reader.execute("SELECT sc_repair('v')")
    db.execute("DROP TABLE child")
    assert_exact(reader)
