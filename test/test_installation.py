"""Installing, moving and removing the extension, whoever does it and wherever it goes."""

import pytest

from support import raises_sqlstate


def test_a_database_owner_installs_and_grants(db, new_database):
    db.execute("CREATE ROLE keeper LOGIN; CREATE ROLE app LOGIN")
    database = new_database(extension=False, owner="keeper")
    owner, app = database.connect(user="keeper"), database.connect(user="app")
    owner.execute("CREATE EXTENSION sharded_counter")
    owner.execute("SELECT sc_increment('k', 2)")
    with raises_sqlstate("42501"):
        app.execute("SELECT sc_increment('k')")

    owner.execute("GRANT SELECT, INSERT ON sc_counters TO app")
    app.execute("SELECT sc_increment('k')")
    assert app.value("SELECT sc_total('k')") == 3
    owner.execute("CALL sc_compact()")
    assert owner.rows("SELECT key, total FROM sc_buckets") == [("k", 3)]
    assert owner.value("SELECT count(*) FROM sc_status") >= 1
    owner.execute("DROP EXTENSION sharded_counter")


@pytest.mark.parametrize("search_path", ["public, pg_catalog", "''"])
def test_our_own_objects_are_used(new_database, search_path):
    db = new_database(extension=False)
    ours = '"Odd; schema"'
    db.execute(f"""
        CREATE SCHEMA {ours};
        CREATE FUNCTION wrong(bigint, bigint) RETURNS bigint RETURN 1 / ($1 - $1);
        CREATE FUNCTION wrong(text, text) RETURNS boolean RETURN 1 / (length($1) * 0) > 0;
        CREATE OPERATOR + (FUNCTION = wrong, LEFTARG = bigint, RIGHTARG = bigint);
        CREATE OPERATOR - (FUNCTION = wrong, LEFTARG = bigint, RIGHTARG = bigint);
        CREATE OPERATOR = (FUNCTION = wrong, LEFTARG = text, RIGHTARG = text);
        CREATE TABLE sc_buckets (key text, bucket int, total bigint, last_seen timestamptz);
        CREATE TEMP TABLE sc_buckets (LIKE public.sc_buckets);
        CREATE TEMP TABLE sc_counters (key text, total bigint);
        SET search_path = {search_path};
        CREATE EXTENSION sharded_counter SCHEMA {ours};
        SET sharded_counter.buckets = 1;
    """)
    for _ in range(2):
        db.execute(f"SELECT {ours}.sc_increment('k', 2)")
        db.execute(f"INSERT INTO {ours}.sc_counters (key, total) VALUES ('k', 3)")
    db.execute(f"INSERT INTO {ours}.sc_buckets VALUES ('k', 1, 100, now())")
    assert db.value(f"SELECT {ours}.sc_total('k')") == 110
    db.execute(f"CALL {ours}.sc_compact()")
    assert db.rows(f"DELETE FROM {ours}.sc_counters RETURNING key, total") == [("k", 110)]
    db.execute(f"SELECT {ours}.sc_increment('k')")
    assert db.value(f"SELECT {ours}.sc_reset('k')") == 1
    assert db.value(f"SELECT count(*) FROM {ours}.sc_status") >= 1
    assert db.rows("TABLE public.sc_buckets UNION ALL TABLE pg_temp.sc_buckets") == []


def test_renaming_the_schema_needs_no_reconnect(new_database):
    db = new_database(extension=False)
    db.execute("CREATE SCHEMA old; CREATE EXTENSION sharded_counter SCHEMA old")
    other = db.connect(settings={"sharded_counter.buckets": 1})
    for _ in range(2):
        other.execute("SELECT old.sc_increment('k')")
    db.execute("ALTER SCHEMA old RENAME TO new")
    other.execute("SELECT new.sc_increment('k')")
    assert other.value("SELECT new.sc_reset('k')") == 3


def test_recreating_needs_no_reconnect(db):
    other = db.connect()
    for schema in ("public", "elsewhere"):
        other.execute("SELECT sc_increment('k', 100)")
        db.execute("DROP EXTENSION sharded_counter")
        db.execute(f"CREATE SCHEMA IF NOT EXISTS {schema}")
        db.execute(f"CREATE EXTENSION sharded_counter SCHEMA {schema}")
        other.execute(f"SET search_path = {schema}")
        other.execute("SELECT sc_increment('k')")
        assert other.rows("SELECT total, sc_total(key) FROM sc_counters") == [(1, 1)]


def test_a_rolled_back_install_can_be_redone(new_database):
    db = new_database(extension=False)
    install = "CREATE EXTENSION sharded_counter; SELECT sc_increment('k')"
    db.execute(f"BEGIN; {install}; ROLLBACK")
    db.execute(f"BEGIN; SAVEPOINT s; {install}; ROLLBACK TO s; {install}; COMMIT")
    assert db.value("SELECT sc_total('k')") == 1


def test_pending_increments_go_with_a_dropped_extension(db):
    db.execute("""
        BEGIN;
        SELECT sc_increment('k', 100);
        DROP EXTENSION sharded_counter;
        CREATE EXTENSION sharded_counter;
        SELECT sc_increment('k');
        COMMIT
    """)
    assert db.value("SELECT sc_total('k')") == 1


def test_pending_increments_return_if_the_drop_is_undone(db):
    db.execute("""
        BEGIN;
        SELECT sc_increment('k', 100);
        SAVEPOINT s;
        DROP EXTENSION sharded_counter;
        ROLLBACK TO s;
        COMMIT
    """)
    assert db.value("SELECT sc_total('k')") == 100


@pytest.mark.parametrize(
    ("statement", "result"),
    [
        ("SELECT total FROM sc_counters", 5),
        ("SELECT sc_total('k')", 5),
        ("SELECT sc_reset('k')", 5),
        ("DELETE FROM sc_counters RETURNING total", 5),
        ("SELECT count(*) > 0 FROM sc_status", True),
    ],
)
def test_any_statement_can_be_a_session_s_first(db, statement, result):
    """The library is not preloaded, so nothing may count on its hooks being there."""
    db.execute("INSERT INTO sc_buckets VALUES ('k', 0, 2, now()), ('k', 1, 3, now())")
    assert db.connect().value(statement) == result


def test_a_plan_made_before_the_first_increment_sees_it(db):
    db.execute("BEGIN")
    db.execute("PREPARE totals AS SELECT key, total FROM sc_counters")
    assert db.rows("EXECUTE totals") == []
    db.execute("SELECT sc_increment('k')")
    assert db.rows("EXECUTE totals") == [("k", 1)]
