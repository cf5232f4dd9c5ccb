"""A tracked count equals its query in odd sessions and beside odd DDL, or says that it cannot."""

import pytest

from support import concurrently, raises_sqlstate


@pytest.fixture
def parted(db):
    db.execute("""
        CREATE TABLE p (d integer) PARTITION BY RANGE (d);
        CREATE TABLE low PARTITION OF p FOR VALUES FROM (0) TO (10);
        CREATE TABLE high PARTITION OF p FOR VALUES FROM (10) TO (20);
        CREATE TABLE loose (d integer)
    """)
    db.execute("CALL sc_track('v', 'SELECT count(*) FROM p')")
    return db


ATTACH = "ATTACH PARTITION loose FOR VALUES FROM (20) TO (30)"


def test_attaching_counts_only_for_the_new_parent(parted):
    parted.execute("INSERT INTO loose VALUES (21), (22), (23)")
    parted.execute("CALL sc_track('own', 'SELECT count(*) FROM loose')")
    for name, table in (("own_ever", "loose"), ("all_ever", "p")):
        parted.execute(f"CALL sc_track('{name}', 'SELECT count(*) FROM {table}', true)")
    parted.execute(f"ALTER TABLE p {ATTACH}; ALTER TABLE IF EXISTS missing {ATTACH}")
    assert parted.rows("SELECT (TABLE own), (TABLE own_ever), (TABLE all_ever)") == [(3, 3, 3)]


def test_no_repair_while_a_detach_is_pending(parted):
    writer = parted.connect()
    writer.execute("BEGIN; INSERT INTO p VALUES (1), (2), (11)")
    with raises_sqlstate("55P03"):
        parted.connect(settings={"lock_timeout": "100ms"}).execute(
            "ALTER TABLE p DETACH PARTITION low CONCURRENTLY"
        )
    with raises_sqlstate("55000", "being detached"):
        parted.execute("SELECT sc_repair('v')")
    writer.execute("COMMIT")
    parted.execute("ALTER TABLE p DETACH PARTITION low FINALIZE; SELECT sc_repair('v')")
    assert parted.value("TABLE v") == 1


def test_an_old_snapshot_cannot_read_past_its_own_attach(parted):
    old = parted.connect(level="repeatable read")
    old.execute("BEGIN; SELECT 1")
    parted.execute("INSERT INTO loose VALUES (21)")
    old.execute(f"ALTER TABLE p {ATTACH}; SELECT sc_repair('v'); SAVEPOINT s")
    with raises_sqlstate("40001"):
        old.execute("TABLE v")
    old.execute("ROLLBACK TO s; COMMIT")
    assert old.value("TABLE v") == 1


@pytest.mark.parametrize(("timing", "tables"), [("AFTER", "loose, p"), ("BEFORE", "low, loose")])
def test_rows_that_another_truncate_trigger_writes(parted, timing, tables):
    parted.execute(f"""
        CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql
            AS 'BEGIN INSERT INTO p VALUES (1); RETURN NULL; END';
        CREATE TRIGGER audit {timing} TRUNCATE ON loose EXECUTE FUNCTION note();
        TRUNCATE {tables}
    """)
    if timing == "AFTER":
        assert parted.value("TABLE v") == 1
    else:
        with raises_sqlstate("55000", "stale"):
            parted.execute("TABLE v")


@pytest.mark.parametrize(
    "condition",
    ["s IS DISTINCT FROM 'spam'", "NULLIF(s, 'spam') IS NULL", "CASE s WHEN 'spam' THEN true END"],
)
def test_an_operator_that_could_not_be_stored(db, need_extension, condition):
    need_extension("citext")
    db.execute(
        "CREATE EXTENSION citext; CREATE TABLE mail (s citext); INSERT INTO mail VALUES ('Spam')"
    )
    with raises_sqlstate("0A000", "an extension's operator"):
        db.execute("CALL sc_track('v', %s)", [f"SELECT count(*) FROM mail WHERE {condition}"])
    db.execute("CALL sc_track('v', $$SELECT count(*) FROM mail WHERE s IN ('spam', 'junk')$$)")
    assert db.value("TABLE v") == 1


def test_constants_survive_the_sessions_output_settings(db):
    db.execute("""
        CREATE TABLE t (at timestamptz, f float8);
        INSERT INTO t VALUES ('2024-01-01 02:00+05:30', 0.1::float8 + 0.2::float8)
    """)
    odd = db.connect()
    odd.execute("SET timezone = 'Asia/Kolkata'; SET datestyle = 'SQL'; SET extra_float_digits = 0")
    odd.execute("""CALL sc_track('v', $$
        SELECT count(*) FROM t WHERE at >= '2024-01-01' AND f = '0.30000000000000004'$$)""")
    assert db.value("TABLE v") == 1


@pytest.mark.parametrize(
    "setting", ["bytea_output = escape", "extra_float_digits = 0", "quote_all_identifiers = on"]
)
def test_a_row_leaves_the_group_that_it_joined(db, setting):
    db.execute("CREATE TABLE t (b bytea, f float8, s text)")
    db.execute(
        "CALL sc_track('v', 'SELECT b::text, f::text, quote_ident(s) FROM t GROUP BY 1, 2, 3')"
    )
    db.execute("INSERT INTO t VALUES ('a', 0.1::float8 + 0.2::float8, 'a')")
    db.execute(f"SET {setting}; DELETE FROM t")
    assert db.rows("TABLE v") == []


def test_an_inserts_only_backfill_keeps_a_commit_that_is_under_way(db):
    db.execute("CREATE TABLE t (); INSERT INTO t DEFAULT VALUES")
    db.execute("CALL sc_track('v', 'SELECT count(*) FROM t', inserts_only => true)")
    db.execute("INSERT INTO v_state VALUES ('backfilling')")  # as if it had been cancelled
    db.execute("BEGIN; INSERT INTO t DEFAULT VALUES; PREPARE TRANSACTION 'writer'")
    filler = db.connect()

    def commit():
        db.wait_until_blocked(filler.info.backend_pid)
        db.execute("COMMIT PREPARED 'writer'")

    concurrently(lambda: filler.execute("SELECT sc_repair('v')"), commit)
    assert db.value("TABLE v") == 2


@pytest.mark.parametrize(
    "statement",
    [
        """MERGE INTO p USING (VALUES (1), (2)) v (i) ON id = i
           WHEN MATCHED THEN UPDATE SET g = 2 WHEN NOT MATCHED THEN INSERT VALUES (i, 1)""",
        """WITH moved AS (UPDATE p SET g = 2 RETURNING id)
           INSERT INTO p SELECT count(*) + 2, 1 FROM moved""",
    ],
    ids=["merge", "with"],
)
def test_a_move_that_never_arrives_hides_no_insert(db, statement):
    db.execute("""
        CREATE TABLE p (id int, g int) PARTITION BY LIST (g);
        CREATE TABLE p1 PARTITION OF p FOR VALUES IN (1);
        CREATE TABLE p2 PARTITION OF p FOR VALUES IN (2);
        CREATE FUNCTION skip() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END';
        CREATE TRIGGER skip BEFORE INSERT ON p2 FOR EACH ROW EXECUTE FUNCTION skip();
        INSERT INTO p VALUES (1, 1)
    """)
    db.execute("CALL sc_track('v', 'SELECT count(*) FROM p', inserts_only => true)")
    db.execute(statement)
    assert (db.rows("TABLE p"), db.value("TABLE v")) == ([(2, 1)], 2)


def test_moves_in_a_source_that_is_itself_a_partition(db):
    db.execute("""
        CREATE TABLE top (g int) PARTITION BY RANGE (g);
        CREATE TABLE p PARTITION OF top FOR VALUES FROM (1) TO (3) PARTITION BY LIST (g);
        CREATE TABLE p1 PARTITION OF p FOR VALUES IN (1);
        CREATE TABLE p2 PARTITION OF p FOR VALUES IN (2);
        CREATE TABLE outside PARTITION OF top DEFAULT;
        INSERT INTO top VALUES (1), (2), (9)
    """)
    db.execute("CALL sc_track('v', 'SELECT count(*) FROM p', inserts_only => true)")
    db.execute("UPDATE top SET g = CASE g WHEN 1 THEN 2 WHEN 2 THEN 9 ELSE 1 END")
    assert db.value("TABLE v") == 3  # one moved within, one left and one arrived


@pytest.mark.parametrize("ending", ["", "COMMIT"])
def test_no_condition_sees_an_emptied_group(db, ending):
    db.execute("CREATE TABLE t (code text); CREATE TABLE wanted AS SELECT 1 AS code")
    db.execute("CALL sc_track('v', 'SELECT code, count(*) FROM t GROUP BY code')")
    db.execute("INSERT INTO t VALUES ('1'), ('typo')")
    db.execute(f"BEGIN; INSERT INTO t VALUES ('slip'); DELETE FROM t WHERE code <> '1'; {ending}")
    for query in (
        "SELECT * FROM v WHERE code::int = 1",
        "SELECT * FROM v WHERE 1 / count = 1",
        "SELECT v.* FROM wanted, LATERAL (SELECT * FROM v WHERE v.code::int = wanted.code) v",
    ):
        assert db.rows(query) == [("1", 1)]


def test_an_insert_that_reads_a_moves_returning(db):
    db.execute("""
        CREATE TABLE p (g int) PARTITION BY LIST (g);
        CREATE TABLE p1 PARTITION OF p FOR VALUES IN (1); CREATE TABLE p2 PARTITION OF p DEFAULT;
        INSERT INTO p VALUES (1), (1)
    """)
    db.execute("CALL sc_track('v', 'SELECT g, count(*) FROM p GROUP BY g', inserts_only => true)")
    db.execute("WITH moved AS (UPDATE p SET g = 2 RETURNING g) INSERT INTO p SELECT 3 FROM moved")
    assert db.rows("TABLE v ORDER BY g") == [(1, 2), (3, 2)]


def test_more_counts_on_a_table_than_a_session_keeps_conditions_for(db):
    counts = range(130)
    db.execute("CREATE TABLE t (a integer, b integer)")
    for n in counts:
        db.execute(f"CALL sc_track('v{n}', 'SELECT sum({'ab'[n % 2]} + {n}) FROM t')")
    for _ in range(2):
        db.execute("INSERT INTO t VALUES (1, 10), (2, 20)")
        db.execute("UPDATE t SET a = 3, b = 30 WHERE a = 1")
        db.execute("DELETE FROM t WHERE a = 2")
    sums = [db.value(f"TABLE v{n}") for n in counts]
    assert sums == [2 * ((30 if n % 2 else 3) + n) for n in counts]
