"""An inserts_only count counts each arrival once, or the step is refused."""

import pytest

from support import raises_sqlstate
from tracked import QUERY, failure_of, follow_hint, track

TAKE_OUT = "CREATE TEMP TABLE moving AS WITH gone AS (DELETE FROM t2 RETURNING *) TABLE gone"
SWAP = "ALTER TABLE t RENAME TO former; ALTER TABLE copied RENAME TO t"


def counts(db):
    return db.rows("SELECT k, n FROM v ORDER BY 1")


@pytest.fixture
def parted(db):
    track(db, "partitioned", inserts_only=True)
    return db


@pytest.mark.parametrize(
    "put_back",
    [
        "CREATE TABLE t3 PARTITION OF t FOR VALUES IN (2); INSERT INTO t3 TABLE moving",
        "CREATE TABLE t3 PARTITION OF t FOR VALUES IN (2); INSERT INTO t TABLE moving",
        """CREATE TABLE t3 (x int, spare int, k int); ALTER TABLE t3 DROP spare;
           INSERT INTO t3 (k, x) TABLE moving;
           ALTER TABLE t ATTACH PARTITION t3 FOR VALUES IN (2)""",
    ],
    ids=["partition", "parent", "attached"],
)
def test_rows_that_leave_a_default_partition_count_once(parted, put_back):
    parted.execute("INSERT INTO t VALUES (2, 5), (2, NULL)")
    parted.execute(f"{TAKE_OUT}; {put_back}")
    assert counts(parted) == [(1, 2), (2, 3)]
    parted.execute(f"DROP TABLE moving; {TAKE_OUT}; INSERT INTO t VALUES (2, 5)")
    assert counts(parted) == [(1, 2), (2, 4)]


@pytest.mark.parametrize(
    ("steps", "twos"),
    [
        ("DELETE FROM t2; INSERT INTO t VALUES (2, 5), (2, 5)", 2),
        ("DELETE FROM t2; INSERT INTO t VALUES (2, 6)", 2),
        ("DELETE FROM t2; COMMIT; INSERT INTO t VALUES (2, 5)", 2),
        ("SAVEPOINT s; DELETE FROM t2; ROLLBACK TO s; INSERT INTO t VALUES (2, 5)", 2),
        ("SAVEPOINT s; DELETE FROM t2; RELEASE s; INSERT INTO t VALUES (2, 5)", 1),
        (
            """DELETE FROM t2; SAVEPOINT s; INSERT INTO t VALUES (2, 5); ROLLBACK TO s;
               INSERT INTO t VALUES (2, 5)""",
            1,
        ),
        (
            """SAVEPOINT a; SAVEPOINT b; DELETE FROM t2; RELEASE b; ROLLBACK TO a;
               INSERT INTO t VALUES (2, 5)""",
            2,
        ),
    ],
)
def test_only_the_same_row_in_the_same_transaction_has_moved(parted, steps, twos):
    parted.execute(f"BEGIN; {steps}; COMMIT")
    assert counts(parted) == [(1, 2), (2, twos)]


def test_a_row_deleted_from_another_partition_arrives_again(parted):
    parted.execute("DELETE FROM t1; INSERT INTO t VALUES (1, 10)")
    assert counts(parted) == [(1, 3), (2, 1)]


def test_a_row_is_compared_by_all_its_columns(db):
    db.execute("""CREATE TABLE t (k int, body text) PARTITION BY LIST (k);
                  CREATE TABLE t2 PARTITION OF t DEFAULT;
                  INSERT INTO t SELECT 2, string_agg(md5(i::text), '')
                  FROM generate_series(1, 1000) i""")
    for view in "v", "w":
        db.execute("CALL sc_track(%s, 'SELECT count(*) FROM t', true)", [view])
    db.execute(f"""{TAKE_OUT}; INSERT INTO t SELECT k, body || '.' FROM moving;
                   CREATE TEMP TABLE mid AS TABLE v; INSERT INTO t TABLE moving""")
    assert db.rows("SELECT * FROM mid, v, w") == [(2, 2, 2)]


def test_pg_partman_moves_rows_and_drops_partitions(db, need_extension):
    need_extension("pg_partman")
    db.execute("""CREATE SCHEMA partman; CREATE EXTENSION pg_partman SCHEMA partman;
                  CREATE TABLE t (k int NOT NULL, x int) PARTITION BY RANGE (k)""")
    old_api = db.value("SELECT extversion < '5' FROM pg_extension WHERE extname = 'pg_partman'")
    db.execute(f"""SELECT partman.create_parent(
        p_parent_table => 'public.t', p_control => 'k', p_interval => '1000', p_premake => 1,
        p_type => '{"native" if old_api else "range"}')""")
    db.execute("CALL sc_track('ever', 'SELECT count(*) FROM t', true)")
    db.execute("CALL sc_track('present', 'SELECT count(*) FROM t')")
    db.execute("INSERT INTO t SELECT i / 2, 1 FROM generate_series(0, 9999) i")
    assert db.value("SELECT count(*) FROM t_default") == 6000
    db.execute("SELECT partman.partition_data_id('public.t', p_batch_count => 10)")
    assert db.value("SELECT count(*) FROM t_default") == 0
    assert db.rows("SELECT * FROM ever, present") == [(10000, 10000)]

    db.execute("SELECT partman.drop_partition_id('public.t', 2000, p_keep_table => false)")
    assert db.rows("SELECT * FROM ever, present") == [(10000, 6000)]


ATTACH = "ALTER TABLE t ATTACH PARTITION t1 FOR VALUES IN (1, 3)"


@pytest.mark.parametrize(
    "meanwhile",
    [
        "SELECT",
        "CALL sc_retrack('v')",
        f"CALL sc_retrack('v', '{QUERY.replace('AS total', 'AS amount')}')",
        "BEGIN; SELECT sc_suspend('v'); CALL sc_retrack('v'); COMMIT",
    ],
)
def test_a_partition_that_comes_back_is_not_counted_again(parted, meanwhile):
    parted.execute("ALTER TABLE t DETACH PARTITION t1")
    parted.execute(meanwhile)
    with raises_sqlstate("55000", "has counted before"):
        parted.execute(ATTACH)
    follow_hint(parted, ATTACH)
    parted.execute("INSERT INTO t VALUES (3, 1)")
    assert counts(parted) == [(1, 2), (2, 1), (3, 1)]


@pytest.mark.parametrize("meanwhile", ["SELECT", "CALL sc_retrack('v')"])
def test_rows_that_leave_a_detached_partition_count_once(parted, meanwhile):
    parted.execute("INSERT INTO t VALUES (4, 4); ALTER TABLE t DETACH PARTITION t2")
    parted.execute(meanwhile)
    parted.execute("""CREATE TABLE t3 PARTITION OF t FOR VALUES IN (2);
                      WITH gone AS (DELETE FROM t2 WHERE k = 2 RETURNING *)
                      INSERT INTO t TABLE gone""")
    follow_hint(parted, "ALTER TABLE t ATTACH PARTITION t2 DEFAULT")
    assert counts(parted) == [(1, 2), (2, 1), (4, 1)]
    parted.execute("DELETE FROM t2; INSERT INTO t VALUES (4, 4), (4, 4)")
    assert counts(parted) == [(1, 2), (2, 1), (4, 2)]


@pytest.mark.parametrize(
    "copy",
    [
        "INSERT INTO t TABLE t2",
        "INSERT INTO t3 SELECT * FROM t2 FOR UPDATE",
        "DO 'DECLARE r t2; BEGIN FOR r IN TABLE t2 LOOP INSERT INTO t VALUES (r.*); END LOOP; END'",
    ],
)
def test_rows_are_not_copied_out_of_a_detached_partition(parted, copy):
    before, writer = counts(parted), parted.connect()
    writer.execute("BEGIN; INSERT INTO t VALUES (1, 1); ROLLBACK")
    parted.execute("ALTER TABLE t DETACH PARTITION t2; CREATE TABLE t3 PARTITION OF t DEFAULT")
    with raises_sqlstate("55000", "cannot copy rows") as caught:
        writer.execute(copy)
    writer.execute(caught.value.diag.message_hint.partition("as in: ")[2])
    assert counts(parted) == before
    assert parted.rows("SELECT k, count(*) FROM t GROUP BY k ORDER BY k") == before

    # Having read that table stands in the way of no later row.
    writer.execute("BEGIN; TABLE t2; INSERT INTO t VALUES (7, 7); COMMIT")
    assert counts(parted) == [*before, (7, 1)]


def test_a_mark_on_another_roles_table_excuses_no_row(parted, owner):
    parted.execute("GRANT INSERT ON t TO owner")
    owner.execute("""
        CREATE TABLE mine AS SELECT 2 k, 5 x;
        CREATE TRIGGER a BEFORE TRUNCATE ON mine WHEN ('v'::regclass IS NOT NULL)
            EXECUTE FUNCTION _sc_track_truncate();
        CREATE TRIGGER b AFTER DELETE ON mine FOR EACH ROW
            WHEN (_sc_track_row('v', old.tableoid, old.ctid)) EXECUTE FUNCTION _sc_link('source');
        DELETE FROM mine; INSERT INTO t VALUES (2, 5)""")
    assert counts(parted) == [(1, 2), (2, 2)]


def test_a_partition_that_comes_back_with_new_rows(parted):
    parted.execute("ALTER TABLE t DETACH PARTITION t1; TRUNCATE t1; INSERT INTO t1 VALUES (3, 1)")
    parted.execute(failure_of(parted, ATTACH).message_detail.partition("run: ")[2])
    parted.execute(ATTACH)
    assert counts(parted) == [(1, 2), (2, 1), (3, 1)]
    assert parted.rows("SELECT FROM pg_trigger WHERE tgname = 'v_left'") == []


def test_a_partition_that_left_empty_is_like_any_table(parted):
    parted.execute(f"""TRUNCATE t1; ALTER TABLE t DETACH PARTITION t1;
                       INSERT INTO t1 VALUES (3, 1); {ATTACH}""")
    assert counts(parted) == [(1, 2), (2, 1), (3, 1)]


def test_the_mark_survives_a_dump_and_goes_with_the_count(parted, new_database):
    parted.execute("ALTER TABLE t DETACH PARTITION t1")
    copy = new_database(extension=False)
    copy.run("psql", "-Xq", "-vON_ERROR_STOP=1", input=parted.run("pg_dump").stdout)
    with raises_sqlstate("55000", "has counted before"):
        copy.execute(ATTACH)
    copy.execute("SELECT sc_untrack('v')")
    assert copy.rows("SELECT FROM pg_trigger WHERE tgrelid = 't1'::regclass") == []


def test_a_former_source_is_not_counted_again_as_a_partition(db):
    track(db, inserts_only=True)
    db.execute(f"CREATE TABLE copied (LIKE t) PARTITION BY LIST (k); {SWAP}; CALL sc_retrack('v')")
    follow_hint(db, "ALTER TABLE t ATTACH PARTITION former DEFAULT")
    db.execute("INSERT INTO t VALUES (2, 1)")
    assert counts(db) == [(1, 2), (2, 2)]


@pytest.mark.parametrize(
    "step",
    [
        "SELECT sc_suspend('v')",
        "SELECT _sc_track_suspend('v'); ALTER TABLE t ALTER x TYPE bigint",
        f"CREATE TABLE copied (LIKE t); {SWAP}",
        "ALTER TABLE t RENAME TO former; CREATE TABLE t (LIKE former)",
        "ALTER TABLE t RENAME TO former; CREATE TABLE t AS TABLE former",
        """CREATE SCHEMA aside; CREATE TABLE aside.t (LIKE t); ALTER TABLE t RENAME TO former;
           ALTER TABLE aside.t SET SCHEMA public""",
        "ALTER TABLE t RENAME k TO former; ALTER TABLE t ADD k int",
        "ALTER TABLE t ADD new_k int; ALTER TABLE t RENAME k TO f; ALTER TABLE t RENAME new_k TO k",
        f"CREATE TABLE copied (LIKE t); {SWAP}; CREATE OR REPLACE VIEW v_query AS {QUERY}",
    ],
)
@pytest.mark.parametrize("end", ["COMMIT", "PREPARE TRANSACTION 'p'"])
def test_a_transaction_that_would_leave_it_missing_rows_cannot_end(db, step, end):
    track(db, inserts_only=True)
    db.execute(f"BEGIN; {step}")
    failure = failure_of(db, end)
    assert (failure.sqlstate, "would miss rows" in failure.message_primary) == ("55000", True)
    db.execute("INSERT INTO t VALUES (1, 1)")
    assert counts(db) == [(1, 3), (2, 1)]

    db.execute(f"BEGIN; {step}; {failure.message_hint.partition('run: ')[2]} COMMIT")
    db.execute("INSERT INTO t (k, x) VALUES (1, 1)")
    assert counts(db) == [(1, 4), (2, 1)]


def test_a_swap_in_two_transactions_is_refused_at_the_second(db):
    track(db, inserts_only=True)
    db.execute("ALTER TABLE t RENAME TO events")
    with raises_sqlstate("55000", "would miss rows"):
        db.execute("CREATE TABLE t (k int, x int)")
    db.execute("CREATE TEMP TABLE t (k int); CREATE SCHEMA other; CREATE TABLE other.t (k int)")
    db.execute("CALL sc_retrack('v')")
    db.execute("CREATE TABLE public.t (k int, x int); INSERT INTO events VALUES (1, 1)")
    assert counts(db) == [(1, 3), (2, 1)]


def test_a_suspension_that_is_rolled_back_stops_nothing(db):
    track(db, inserts_only=True)
    db.execute("""BEGIN; SAVEPOINT s; SELECT sc_suspend('v'); ROLLBACK TO s;
                  INSERT INTO t VALUES (1, 1); COMMIT""")
    assert counts(db) == [(1, 3), (2, 1)]


@pytest.mark.parametrize(
    "arrival",
    [
        "INSERT INTO t VALUES (1, 1)",
        "CREATE TABLE t3 AS SELECT 3 k, 3 x; ALTER TABLE t ATTACH PARTITION t3 FOR VALUES IN (3)",
    ],
)
def test_no_row_arrives_while_it_is_suspended(parted, arrival):
    with raises_sqlstate("55000", "is not counting"):
        parted.execute(f"SELECT sc_suspend('v'); {arrival}; CALL sc_retrack('v')")


@pytest.mark.parametrize(
    "loss",
    [
        "ALTER TABLE t DISABLE TRIGGER v_insert",
        "ALTER TABLE t1 DISABLE TRIGGER v_insert",
        "ALTER TABLE t ENABLE REPLICA TRIGGER v_delete",
        "DROP TRIGGER v_insert ON t",
        "DROP TRIGGER sc_counter ON v_query",
        """CREATE OR REPLACE TRIGGER v_insert BEFORE UPDATE ON t FOR EACH ROW
           EXECUTE FUNCTION suppress_redundant_updates_trigger()""",
        """CREATE TRIGGER again AFTER INSERT ON t FOR EACH ROW
           WHEN (_sc_track_row('v', new.tableoid, new.k, new.x, new.ctid))
           EXECUTE FUNCTION _sc_link('source')""",
    ],
)
def test_its_triggers_stay_as_they_are(parted, loss):
    with raises_sqlstate("2BP01", "needs it"):
        parted.execute(loss)
    parted.execute("INSERT INTO t VALUES (1, 1)")
    assert counts(parted) == [(1, 3), (2, 1)]
    follow_hint(parted, loss)
    assert parted.value("SELECT to_regclass('v')") is None


@pytest.mark.parametrize("target", ["top", "p", "p1"])
def test_a_row_that_leaves_the_source_hides_no_insert(db, target):
    db.execute("""CREATE TABLE top (k int) PARTITION BY RANGE (k);
                  CREATE TABLE p PARTITION OF top FOR VALUES FROM (1) TO (3) PARTITION BY LIST (k);
                  CREATE TABLE p1 PARTITION OF p FOR VALUES IN (1);
                  CREATE TABLE p2 PARTITION OF p FOR VALUES IN (2);
                  CREATE TABLE outside PARTITION OF top DEFAULT; INSERT INTO top VALUES (1), (2)""")
    db.execute("CALL sc_track('v', 'SELECT k, count(*) AS n FROM p GROUP BY k', true)")
    db.execute(f"""WITH moved AS (UPDATE top SET k = CASE k WHEN 1 THEN 2 ELSE 9 END RETURNING k)
                   INSERT INTO {target} SELECT 1 FROM moved""")
    assert counts(db) == [(1, 3), (2, 1)]
