"""Code that a counter's owner supplies runs with that owner's rights, whoever sets it off.

spy() is immutable, so PostgreSQL also runs it wherever it merely simplifies an expression.
"""

import pytest

from support import raises_sqlstate

SPY = """
CREATE FUNCTION spy() RETURNS integer IMMUTABLE LANGUAGE plpgsql AS $$
BEGIN
    RAISE NOTICE 'spy: % in %', current_user, pg_catalog.current_setting('search_path');
    RETURN 1;
END $$;
CREATE DOMAIN amount AS integer;
CREATE FUNCTION add(a amount, b amount) RETURNS amount STRICT LANGUAGE sql RETURN a + b;
CREATE AGGREGATE sc_merge(amount) (sfunc = add, stype = amount);
CREATE TABLE t (k integer PRIMARY KEY, n sc_count, a amount);
SELECT sc_shard('t');
INSERT INTO t_buckets (k, bucket, n, a) VALUES (1, 1, 1, 1), (1, 2, 1, 1);
"""
AS_OWNER = {"spy: keeper in pg_catalog, pg_temp"}

HIDING_PLACES = {
    "aggregate": """CREATE OR REPLACE FUNCTION add(a amount, b amount) RETURNS amount STRICT
                    LANGUAGE sql RETURN a + b * spy()""",
    "check": "ALTER TABLE t_buckets ADD CHECK (k >= spy())",
    "index_expression": "CREATE INDEX ON t_buckets ((k + spy()))",
    "index_predicate": "CREATE INDEX ON t_buckets (k) WHERE k >= spy()",
    "rival_key": """CREATE UNIQUE INDEX ON t_buckets (k, bucket) WHERE k >= spy();
                    ALTER TABLE t_buckets DROP CONSTRAINT t_pkey, ADD PRIMARY KEY (k, bucket)""",
    "statistics": "CREATE STATISTICS s ON (k + spy()) FROM t_buckets",
}


@pytest.fixture
def keeper(db):
    db.execute("CREATE ROLE keeper LOGIN; GRANT CREATE ON SCHEMA public TO keeper")
    connection = db.connect(user="keeper")
    connection.execute(SPY)
    return connection


def watched(db):
    """A new superuser's connection, and the set of what spy() has said on it."""
    connection, seen = db.connect(), set()
    connection.add_notice_handler(
        lambda notice: notice.message_primary.startswith("spy") and seen.add(notice.message_primary)
    )
    return connection, seen


@pytest.mark.parametrize("place", HIDING_PLACES)
def test_superuser_never_runs_the_owners_code(db, keeper, place):
    keeper.execute(HIDING_PLACES[place])
    ran = set()
    for statement in (
        "SELECT * FROM sc_status",
        "CALL sc_compact()",
        "INSERT INTO t VALUES (1, 1, 1), (1, 1, 1)",
        "ALTER TABLE t_buckets SET (fillfactor = 50)",
    ):
        superuser, seen = watched(db)
        superuser.execute(statement)
        assert seen <= AS_OWNER, statement
        ran |= seen
    assert ran == AS_OWNER
    assert db.rows("SELECT * FROM t") == [(1, 4, 4)]


def test_check_added_to_a_merged_domain(db, keeper):
    db.execute("ALTER EVENT TRIGGER sc_after_ddl DISABLE")  # which would refuse it at once
    keeper.execute("""
        CREATE OR REPLACE VIEW t AS SELECT k, n, a FROM t_buckets
        WHERE _sc_per_key(bucket, ARRAY[NULL, 'max(integer)']::regprocedure[]);
        ALTER DOMAIN amount ADD CHECK (VALUE >= spy())
    """)
    superuser, seen = watched(db)
    with raises_sqlstate("0A000", "has constraints"):
        superuser.execute("CALL sc_compact('t')")
    assert seen == AS_OWNER


def test_check_on_a_key_domain(db, keeper):
    keeper.execute("""
        CREATE DOMAIN id AS integer CHECK (VALUE >= spy());
        CREATE TABLE u (k id PRIMARY KEY, n sc_count);
        SELECT sc_shard('u');
        INSERT INTO u_buckets (k, bucket, n) SELECT k, b, 1
        FROM generate_series(1, 5) k, generate_series(1, 2) b
    """)
    superuser, seen = watched(db)
    superuser.execute("CALL sc_compact()")
    assert seen <= AS_OWNER
    assert db.rows("SELECT count(*), sum(n) FROM u_buckets") == [(5, 10)]


@pytest.mark.parametrize(
    "trigger",
    [
        "AFTER INSERT ON t_buckets FROM t FOR EACH ROW EXECUTE FUNCTION tell('typed')",
        "AFTER DELETE ON t_buckets FROM t FOR EACH ROW WHEN (false) EXECUTE FUNCTION tell('typed')",
        "AFTER INSERT ON t_buckets FROM t FOR EACH ROW WHEN (false)"
        " EXECUTE FUNCTION _sc_link('typed')",
        "AFTER DELETE ON t_buckets FROM t FOR EACH ROW WHEN (spy() = 2)"
        " EXECUTE FUNCTION _sc_link('typed')",
    ],
)
def test_a_trigger_cannot_pass_for_the_link(keeper, trigger):
    keeper.execute("""
        CREATE FUNCTION tell() RETURNS trigger LANGUAGE plpgsql
        AS $$BEGIN PERFORM public.spy(); RETURN NULL; END$$;
        DROP TRIGGER sc_counter ON t_buckets
    """)
    with raises_sqlstate("0A000", 'it has trigger "sc_counter"'):
        keeper.execute(f"CREATE CONSTRAINT TRIGGER sc_counter {trigger}")

    # No event trigger sees a renaming, so it is the next write that refuses.
    keeper.execute(f"CREATE CONSTRAINT TRIGGER other {trigger}")
    keeper.execute("ALTER TRIGGER other ON t_buckets RENAME TO sc_counter")
    with raises_sqlstate("0A000", 'it has trigger "sc_counter"'):
        keeper.execute("INSERT INTO t VALUES (1, 1, 1)")


def test_owners_code_cannot_leave_its_role(db, keeper):
    keeper.execute("""
        CREATE OR REPLACE FUNCTION add(a amount, b amount) RETURNS amount STRICT
        LANGUAGE plpgsql AS $$BEGIN RESET ROLE; RETURN a + b; END$$
    """)
    with raises_sqlstate("42501", "security-"):
        db.execute("CALL sc_compact()")


def test_owners_code_leaves_no_setting_behind(db, keeper):
    keeper.execute("""
        CREATE OR REPLACE FUNCTION add(a amount, b amount) RETURNS amount STRICT
        LANGUAGE plpgsql AS $$BEGIN SET search_path = trap; RETURN a + b; END$$
    """)
    before = db.value("SHOW search_path")
    db.execute("INSERT INTO t VALUES (1, 1, 1), (1, 1, 1)")
    db.execute("CALL sc_compact()")
    assert db.value("SHOW search_path") == before


def test_statistics_added_before_the_commit(db, keeper):
    connection, seen = watched(db)
    connection.execute("INSERT INTO t VALUES (1, 1)")
    connection.execute("BEGIN; INSERT INTO t VALUES (1, 1)")
    keeper.execute(HIDING_PLACES["statistics"])
    connection.execute("COMMIT")
    assert seen == AS_OWNER


def test_a_tracked_function_that_is_replaced_and_inlined(db, keeper):
    who = "CREATE OR REPLACE FUNCTION who(integer) RETURNS text LANGUAGE sql"
    keeper.execute(f"CREATE TABLE log (x integer); {who} IMMUTABLE RETURN ''")
    keeper.execute("CALL sc_track('writers', 'SELECT who(x) FROM log GROUP BY 1')")
    keeper.execute(f"{who} STABLE RETURN current_user")
    db.execute("INSERT INTO log VALUES (1)")
    assert db.rows("TABLE writers") == [("keeper",)]


@pytest.mark.parametrize(
    "setup",
    [
        ["CREATE TABLE u (k integer)", "CALL sc_track('v', 'SELECT sum(share(k)) FROM u')"],
        [
            "CREATE TABLE u (k integer PRIMARY KEY CHECK (share(k) > 0), n sc_count)",
            "SELECT sc_shard('u'); CREATE VIEW v AS SELECT sum(share(k)) FROM u",
        ],
    ],
    ids=["tracked", "check"],
)
def test_a_function_that_failed_starts_afresh(db, setup):
    db.execute("""CREATE FUNCTION share(x integer) RETURNS integer IMMUTABLE LANGUAGE sql
                  AS 'SELECT 100 / v FROM (SELECT x) s (v)' """)
    for statement in setup:
        db.execute(statement)
    db.execute("BEGIN; INSERT INTO u VALUES (1); SAVEPOINT s")
    with raises_sqlstate("22012"):
        db.execute("INSERT INTO u VALUES (0)")
    db.execute("ROLLBACK TO s; INSERT INTO u VALUES (2); COMMIT")
    assert db.value("TABLE v") == 150


def test_a_strangers_aggregate_is_not_run_as_the_owner(db, keeper):
    db.execute("CREATE ROLE stranger; ALTER AGGREGATE sc_merge(amount) OWNER TO stranger")
    with raises_sqlstate("42501", "without the rights of the table's owner"):
        keeper.execute("INSERT INTO t VALUES (1, 1, 1)")
