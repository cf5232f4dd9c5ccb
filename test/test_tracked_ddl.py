"""DDL that changes a tracked query's result, with no row trigger, makes its count stale."""

import pytest

from support import concurrently, meanwhile, raises_sqlstate

STATE = "SELECT state FROM sc_status WHERE kind = 'tracked'"


def assert_stale(connection):
    assert connection.value(STATE) == "stale"
    # In a block, so that an open transaction survives the error.
    connection.execute("""
        DO $$BEGIN PERFORM * FROM v; RAISE 'it was read';
        EXCEPTION WHEN object_not_in_prerequisite_state THEN ASSERT SQLERRM ~ 'is stale'; END$$
    """)


def assert_exact(connection):
    assert connection.value(STATE) == "ready"
    assert connection.rows("TABLE v") == connection.rows("TABLE v_query")


@pytest.fixture
def addresses(db):
    db.execute("""
        CREATE DOMAIN code AS text;
        CREATE TYPE address AS (city text, zip code); CREATE DOMAIN home AS address;
        CREATE TABLE person (name text); CREATE TYPE visit AS (place address);
        CREATE TYPE street AS RANGE (subtype = address, multirange_type_name = streets);
        CREATE TABLE t (a address, h home, many address[], p person, v visit, spans streets);
        INSERT INTO t VALUES ('(x,)', '(x,1)', '{"(x,1)"}', '(x)', '("(x,1)")', '{["(x,1)",)}')
    """)
    return db


ADD = "ALTER TYPE address ADD ATTRIBUTE street text"


@pytest.mark.parametrize(
    ("condition", "ddl"),
    [
        ("a IS NOT NULL", "ALTER TYPE address DROP ATTRIBUTE zip"),
        ("a IS NOT NULL", "DROP DOMAIN code CASCADE"),
        ("h IS NOT NULL", ADD),
        ("many[1] IS NOT NULL", ADD),
        ("(v).place IS NOT NULL", ADD),
        ("lower(spans) IS NOT NULL", ADD),
        ("p IS NOT NULL", "ALTER TABLE person ADD age int"),
    ],
)
def test_an_attribute_comes_or_goes(addresses, condition, ddl):
    addresses.execute("CALL sc_track('v', %s)", [f"SELECT count(*) FROM t WHERE {condition}"])
    before = addresses.value("TABLE v")
    session = addresses.connect()  # which has yet to load the library
    session.execute(f"BEGIN; SAVEPOINT s; {ddl}")
    assert_stale(session)
    session.execute("ROLLBACK TO s")
    assert_exact(session)
    session.execute(f"{ddl}; SAVEPOINT s; SELECT sc_repair('v'); ROLLBACK TO s; COMMIT")
    assert_stale(addresses)
    addresses.execute("SELECT sc_repair('v')")
    assert addresses.value("TABLE v") == 1 - before


@pytest.mark.parametrize(
    "query",
    [
        "SELECT (a).city, count(*) FROM t GROUP BY 1",
        "SELECT a, count(h) FROM t GROUP BY 1",
        "SELECT count(*) FROM t WHERE p IS NOT NULL",
    ],
)
def test_a_new_attribute_that_changes_nothing(addresses, query):
    addresses.execute("CALL sc_track('v', %s)", [query])
    addresses.execute(f"{ADD}; INSERT INTO t SELECT * FROM t")
    assert_exact(addresses)


def test_an_attribute_of_a_key_cannot_go(addresses):
    addresses.execute("CALL sc_track('v', 'SELECT many FROM t GROUP BY 1', true)")
    with raises_sqlstate("2BP01", "groups by that type"):
        addresses.execute("ALTER TYPE address DROP ATTRIBUTE zip")


def test_the_state_that_the_commit_writes(addresses):
    addresses.execute("CALL sc_track('v', 'SELECT count(*) FROM t WHERE h IS NOT NULL')")
    addresses.execute("""
        CREATE FUNCTION peek() RETURNS trigger LANGUAGE plpgsql AS $$
        DECLARE c refcursor := 'left_open';
        BEGIN OPEN c FOR TABLE pg_class; MOVE c; RETURN NEW; END $$;
        CREATE TRIGGER peek BEFORE INSERT ON v_state FOR EACH ROW EXECUTE FUNCTION peek()
    """)
    addresses.execute(f"BEGIN; {ADD}; SET TRANSACTION READ ONLY; COMMIT")
    assert addresses.rows("SELECT name FROM pg_cursors WHERE name <> ''") == []
    assert_stale(addresses)


def test_an_attribute_cannot_go_during_the_commit(addresses):
    addresses.execute("CALL sc_track('v', 'SELECT count(*) FROM t WHERE h IS NOT NULL')")
    with raises_sqlstate("0A000", "during commit"):
        addresses.execute("""
            CREATE TEMP TABLE brief () ON COMMIT DROP;
            ALTER TYPE address ADD ATTRIBUTE extra brief; SELECT sc_repair('v')
        """)
    assert_exact(addresses)


def test_a_type_waits_for_writers_that_counted_by_it(addresses):
    addresses.execute("CALL sc_track('v', 'SELECT count(*) FROM t WHERE h IS NOT NULL')")
    writer, changer = addresses.connect(), addresses.connect()
    writer.execute("BEGIN; INSERT INTO t (h) SELECT h FROM t")

    def commit():
        addresses.wait_until_blocked(changer.info.backend_pid)
        writer.execute("COMMIT")

    concurrently(lambda: changer.execute(f"{ADD}; SELECT sc_repair('v')"), commit)
    assert addresses.value("TABLE v") == 0


@pytest.fixture
def parted(db):
    db.execute("""
        CREATE TABLE p (id int) PARTITION BY LIST (id);
        CREATE TABLE p1 PARTITION OF p FOR VALUES IN (1);
        CREATE TABLE nested PARTITION OF p FOR VALUES IN (2, 3) PARTITION BY LIST (id);
        CREATE TABLE loose AS SELECT 2 AS id;
        INSERT INTO p VALUES (1)
    """)
    db.execute("CALL sc_track('v', 'SELECT count(*) FROM p')")
    return db


def unseen(db, ddl):
    """Runs DDL with no event trigger, as event_triggers = off does from PostgreSQL 17 on."""
    triggers = [name for (name,) in db.rows("SELECT evtname FROM pg_event_trigger")]
    for switch in ("DISABLE", "ENABLE ALWAYS"):
        db.execute("; ".join(f"ALTER EVENT TRIGGER {name} {switch}" for name in triggers))
        if switch == "DISABLE":
            db.execute(ddl)


@pytest.mark.parametrize(
    "ddl",
    [
        "CREATE TABLE p4 PARTITION OF p FOR VALUES IN (4); INSERT INTO p VALUES (4); TRUNCATE p4",
        "ALTER TABLE nested ATTACH PARTITION loose FOR VALUES IN (2)",
        "ALTER TABLE p DETACH PARTITION p1",
        "DROP TABLE p1",
    ],
)
def test_partitions_that_change_unseen(parted, ddl):
    reader, old = parted.connect(), parted.connect(level="repeatable read")
    assert_exact(reader)
    old.execute("BEGIN; SELECT 1")
    unseen(parted, ddl)
    assert_stale(reader)
    parted.execute("SELECT sc_repair('v')")
    assert_exact(reader)
    with raises_sqlstate("40001"):
        old.execute("TABLE v")
    old.execute("ROLLBACK")

    for (leaf,) in parted.rows("SELECT relid::text FROM pg_partition_tree('p') WHERE isleaf"):
        parted.execute(f"TRUNCATE {leaf}")
        assert_exact(reader)


def test_reads_beside_new_partitions_do_not_fail(parted):
    reader = parted.connect()

    def come_and_go():
        for _ in range(40):
            parted.execute("CREATE TABLE p3 PARTITION OF nested FOR VALUES IN (3)")
            parted.execute("ALTER TABLE nested DETACH PARTITION p3")
            parted.execute("DROP TABLE p3")

    _, reads = meanwhile(come_and_go, lambda: reader.value("TABLE v"))
    assert set(reads) == {1}


@pytest.fixture
def virtual(db, need_version):
    need_version(18)
    db.execute("""
        CREATE TABLE p (id int, a int, g int GENERATED ALWAYS AS (a * 2) VIRTUAL)
            PARTITION BY LIST (id);
        CREATE TABLE p1 (g int GENERATED ALWAYS AS (a * 2) VIRTUAL, a int, id int);
        ALTER TABLE p ATTACH PARTITION p1 FOR VALUES IN (1);
        INSERT INTO p VALUES (1, 1)
    """)
    db.execute("CALL sc_track('v', 'SELECT g, count(*) FROM p GROUP BY g')")
    return db


def test_a_partition_gets_its_own_virtual_expression(virtual):
    virtual.execute("ALTER TABLE p1 ALTER COLUMN g SET EXPRESSION AS (a * 3)")
    with raises_sqlstate("0A000", 'virtual column "g" differs'):
        virtual.execute("SELECT sc_repair('v')")
    assert_stale(virtual)
    virtual.execute("ALTER TABLE p ALTER COLUMN g SET EXPRESSION AS (a * 3); SELECT sc_repair('v')")
    virtual.execute("UPDATE p SET a = 2")
    assert virtual.rows("TABLE v") == [(6, 1)]


def test_a_new_partition_with_another_virtual_expression(virtual):
    with raises_sqlstate("0A000", 'virtual column "g" differs'):
        virtual.execute(
            "CREATE TABLE p2 PARTITION OF p (g GENERATED ALWAYS AS (a) VIRTUAL) FOR VALUES IN (2)"
        )
