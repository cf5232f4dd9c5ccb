"""One tracked count, "v" of table "t", for the tests of what can go wrong with it."""

import psycopg
import pytest

QUERY = "SELECT k, count(*) AS n, sum(x) AS total FROM t GROUP BY k"
AS_A_DUMP = "SET check_function_bodies = off; SELECT set_config('search_path', '', false)"
TABLES = {
    "plain": "CREATE TABLE t (k int, x int)",
    "partitioned": """CREATE TABLE t (k int, x int) PARTITION BY LIST (k);
                      CREATE TABLE t1 PARTITION OF t FOR VALUES IN (1);
                      CREATE TABLE t2 PARTITION OF t DEFAULT""",
}


def track(connection, table="plain", *, inserts_only=False):
    connection.execute(f"{TABLES[table]}; INSERT INTO t VALUES (1, 10), (1, 20), (2, 5)")
    connection.execute("CALL sc_track('v', %s, %s)", [QUERY, inserts_only])


def assert_exact(connection):
    assert connection.rows("TABLE v ORDER BY 1") == connection.rows("TABLE v_query ORDER BY 1")


def failure_of(connection, statement):
    with pytest.raises(psycopg.Error) as caught:
        connection.execute(statement)
    return caught.value.diag


def follow_hint(connection, statement):
    """The statement fails, and the steps in its hint, which may include it, do not."""
    steps = failure_of(connection, statement).message_hint.partition("un: ")[2].split(";")[:-1]
    assert steps
    for step in steps:
        connection.execute(step.replace("this statement", statement))


def cure_by_hint(connection):
    follow_hint(connection, "TABLE v")


def with_auto_repair(db):
    """As it is by default, though not on the servers of the tests."""
    db.execute(f"ALTER DATABASE {db.name} SET sharded_counter.auto_repair = on")
    db.execute("SET sharded_counter.auto_repair = on")
    return db


def unseen(db, statements, table="t"):
    """Changes rows behind a count's back, which takes turning the event triggers off."""
    switch = "ALTER EVENT TRIGGER sc_before_ddl {0}; ALTER EVENT TRIGGER sc_after_ddl {0}".format
    db.execute(f"""{switch("DISABLE")}; ALTER TABLE {table} DISABLE TRIGGER USER; {statements};
                   ALTER TABLE {table} ENABLE TRIGGER USER; {switch("ENABLE ALWAYS")}""")
