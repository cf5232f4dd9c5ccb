"""The edition in SQL: installing it, and what it has to do without the extension's C."""

import re

import pytest
import sqlalchemy

from editions import (
    ROLES,
    SCHEMA,
    SCRIPT,
    USAGE,
    database_with,
    empty_database,
    impatient,
    run_file,
)
from harness import ROOT
from support import concurrently, notices, raises_sqlstate
from test_install_script import plant_functions, plant_operators

EVERY_CALL = """
    SELECT {0}.sc_increment('a') FROM pg_catalog.generate_series(1, 40);
    SELECT {0}.sc_set('b', 5), {0}.sc_increment('b'), {0}.sc_increment('c'), {0}.sc_reset('c');
    SELECT {0}.sc_set(('d', 1, NULL)::{0}.sc_counters);
    CALL {0}.sc_compact()
"""


@pytest.fixture
def db(new_database, cluster):
    cluster.psql(ROLES)
    return database_with("sql", new_database)


@pytest.fixture
def keeper(db):
    return db.connect(user="keeper")


def assert_every_call_works(connection, schema=SCHEMA):
    connection.execute(EVERY_CALL.format(schema))
    assert connection.value(f"SELECT {schema}.sc_total('a')") == 40
    assert connection.value(f"SELECT {schema}.sc_set('a', 40)") == 40
    drained = connection.rows(f"DELETE FROM {schema}.sc_counters RETURNING key, total")
    assert sorted(drained) == [("a", 40), ("b", 6), ("d", 1)]


def test_it_names_the_extensions_version():
    (version,) = re.findall(r"version = '(.*)'", (ROOT / "sharded_counter.control").read_text())
    assert SCRIPT.startswith(f"-- sharded_counter {version} ")


def test_it_has_the_extensions_signatures(db, new_database):
    public = """SELECT proname, pg_get_function_arguments(oid), pg_get_function_result(oid),
                       prokind, provolatile, proparallel
                FROM pg_proc WHERE proname ^@ 'sc_' AND proname <> 'sc_regenerate'"""
    ours = set(db.rows(public))
    assert len(ours) == 13
    assert ours <= set(database_with("extension", new_database).rows(public))
    assert db.rows("SELECT extname FROM pg_extension") == [("plpgsql",)]


def test_running_it_again_renews_the_code_and_keeps_the_rest(db, keeper):
    keeper.execute(f"""{USAGE}; GRANT INSERT ON usage, sc_counters TO app;
        CREATE VIEW report AS SELECT calls + total AS n FROM usage, sc_counters;
        INSERT INTO usage VALUES ('a', 1); SELECT sc_increment('a', 10);
        ALTER VIEW usage SET (security_barrier)""")
    db.execute(f"GRANT CREATE ON SCHEMA {SCHEMA} TO app")
    app = db.connect(user="app")
    app.execute("CREATE TABLE theirs (k int PRIMARY KEY, n sc_count); SELECT sc_shard('theirs')")
    dump = ("pg_dump", "--schema-only")
    before = re.sub(r"restrict \w+", "", db.run(*dump).stdout)
    for table in ("usage_buckets", "sc_buckets"):
        keeper.execute(
            f"CREATE OR REPLACE FUNCTION _sc_add(r {table}) RETURNS boolean RETURN false"
        )

    said = run_file(db, "sharded_counter.sql", user="keeper").stderr
    assert "theirs keeps its present functions" in said
    app.execute("INSERT INTO theirs VALUES (1, 1)")
    app.execute(said.partition("run: ")[2].splitlines()[0])
    assert re.sub(r"restrict \w+", "", db.run(*dump).stdout) == before
    app.execute("INSERT INTO usage VALUES ('a', 1); SELECT sc_increment('a', 10)")
    assert keeper.value("TABLE report") == 22


def test_a_migration_can_run_it(db, new_database):
    target = empty_database(new_database)
    connection = target.connect(user="keeper")
    engine = sqlalchemy.create_engine("postgresql+psycopg://", creator=lambda: connection)
    with engine.begin() as migration:
        migration.execute(sqlalchemy.text("BEGIN"))
        migration.execute(sqlalchemy.text(SCRIPT))
        assert migration.scalar(sqlalchemy.text("SHOW search_path")) == SCHEMA
    assert_every_call_works(target.connect(user="keeper"))


def test_it_refuses_to_install(db, new_database):
    beside = database_with("extension", new_database)
    with raises_sqlstate("42710", 'extension "sharded_counter" is installed'):
        beside.execute(SCRIPT)
    db.execute('CREATE SCHEMA "a\'b"; CREATE SCHEMA taken; CREATE TABLE taken.sc_counters ()')
    for path, sqlstate in [("missing", "3F000"), ('"a\'b"', "3F000"), ("taken", "42P07")]:
        with raises_sqlstate(sqlstate):
            db.execute(f"SET search_path = {path}; {SCRIPT}")
    with raises_sqlstate("42501", "permission denied for schema"):
        empty_database(new_database).connect(user="app").execute(SCRIPT)


def test_default_privileges_open_and_close_nothing(db, new_database):
    target = empty_database(new_database)
    keeper, app = target.connect(user="keeper"), target.connect(user="app")
    keeper.execute("""ALTER DEFAULT PRIVILEGES GRANT ALL ON TABLES TO app;
                      ALTER DEFAULT PRIVILEGES GRANT ALL ON FUNCTIONS TO app""")
    keeper.execute(SCRIPT)
    assert target.rows("""
        SELECT relname FROM pg_class WHERE relowner = 'keeper'::regrole AND relkind IN ('r', 'v')
            AND has_table_privilege('app', oid, 'UPDATE, DELETE, TRIGGER')
        UNION ALL SELECT proname FROM pg_proc
        WHERE prosecdef AND has_function_privilege('app', oid, 'EXECUTE')""") == []  # fmt: skip
    keeper.execute("ALTER DEFAULT PRIVILEGES REVOKE ALL ON FUNCTIONS FROM app, PUBLIC")
    keeper.execute("CREATE TABLE t (k int PRIMARY KEY, n sc_count); SELECT sc_shard('t')")
    app.execute("INSERT INTO t VALUES (1, 1); SELECT sc_set((2, 2)::t)")
    assert app.value("SELECT sum(n) FROM t") == 3


def test_the_view_for_calls_gives_no_privilege(db, keeper):
    keeper.execute("SELECT sc_increment('a'); GRANT SELECT, INSERT ON sc_counters TO app")
    app = db.connect(user="app")
    for command in ("'reset'", "'set'", "'compact'", "'other'", "NULL"):
        with raises_sqlstate("42501"):
            app.execute(f"INSERT INTO _sc_buckets_calls VALUES ({command}, ('a', 0, NULL), 0)")
    with raises_sqlstate("42501"):
        app.execute("SELECT _sc_drain(('a', 0, 0, NULL)::sc_buckets, true)")
    assert app.value("SELECT sc_total('a')") == 1


@pytest.mark.parametrize(
    "trigger", ["sc_write BEFORE INSERT", "sc_write BEFORE DELETE", "sc_fold AFTER INSERT"]
)
def test_the_owners_function_serves_no_other_table(db, keeper, trigger):
    keeper.execute("GRANT EXECUTE ON FUNCTION _sc_buckets_calls() TO app")
    app = db.connect(user="app")
    app.execute(f"""CREATE TEMP TABLE mine (bucket int);
        CREATE TRIGGER {trigger} ON mine FOR EACH ROW EXECUTE FUNCTION _sc_buckets_calls()""")
    with raises_sqlstate("55000", "written for another counter"):
        app.execute("INSERT INTO mine VALUES (0); DELETE FROM mine")


def test_a_hostile_search_path(db, keeper):
    db.execute("CREATE SCHEMA shared AUTHORIZATION app; GRANT USAGE ON SCHEMA shared TO PUBLIC")
    keeper.execute("GRANT ALL ON sc_counters TO app")
    app = db.connect(user="app")
    plant_functions(app, ["current_setting", "set_config", "concat", "nextval", "now", "format"])
    plant_operators(app)
    app.execute("""CREATE TEMP TABLE sc_buckets (); CREATE TEMP TABLE pg_class ();
                   CREATE DOMAIN pg_temp.tid AS int; CREATE DOMAIN pg_temp.regclass AS int""")
    for connection in (keeper, app):
        connection.execute(f"SET search_path = {SCHEMA}, pg_temp, shared, pg_catalog")
    keeper.execute(SCRIPT)
    keeper.execute("CREATE TABLE t (k int PRIMARY KEY, n sc_count); SELECT sc_shard('t')")
    assert_every_call_works(app)


@pytest.mark.parametrize(
    "setting",
    [
        "SET sc_sql.claims = 'more than sixteen bytes'",
        "SELECT set_config(substring(prosrc FROM 'sc_sql.folding_\\w+'), 'on', false)"
        " FROM pg_proc WHERE proname = '_sc_fold'",
        "SET plan_cache_mode = force_generic_plan; SET enable_indexscan = off",
        "SET standard_conforming_strings = off; SET array_nulls = off; SET row_security = off",
        "SET quote_all_identifiers = on; SET transform_null_equals = on",
    ],
)
def test_no_setting_changes_a_count(keeper, setting):
    keeper.execute(setting)
    keeper.execute(SCRIPT)
    assert_every_call_works(keeper)


def test_a_transaction_folds_its_rows_once(keeper):
    many = "SELECT sc_increment('a') FROM generate_series(1, 100)"
    keeper.execute(f"BEGIN; SET CONSTRAINTS ALL IMMEDIATE; SAVEPOINT s; {many}; ROLLBACK TO s")
    keeper.execute(f"{many}; SET CONSTRAINTS ALL IMMEDIATE; {many}; COMMIT")
    assert keeper.rows("SELECT bucket, total FROM sc_buckets ORDER BY 1") == [(0, 16), (32768, 184)]
    keeper.execute(f"BEGIN; {many}; SET TRANSACTION READ ONLY; COMMIT")
    assert keeper.value("SELECT sc_total('a')") == 300


def test_a_fold_leaves_the_rows_of_others(db, keeper):
    many = "SELECT sc_increment('a') FROM generate_series(1, 20)"
    writer = impatient(db)
    writer.execute(f"BEGIN; {many}")
    db.connect(user="keeper", level="serializable").execute("SELECT sc_increment('b', 5)")
    keeper.execute("BEGIN; SELECT sc_reset('b')")
    writer.execute("COMMIT")
    keeper.execute("ROLLBACK")
    assert keeper.rows("SELECT key, total FROM sc_counters ORDER BY 1") == [("a", 20), ("b", 5)]


def test_serializable_increments_are_rows_until_compacted(db):
    connection = db.connect(user="keeper", level="serializable")
    connection.execute("BEGIN; SELECT sc_increment('a') FROM generate_series(1, 30)")
    assert db.rows("SELECT FROM pg_locks WHERE mode = 'SIReadLock'") == []
    connection.execute("COMMIT")
    assert db.value("SELECT count(*) FROM sc_buckets") == 30
    connection.execute("CALL sc_compact()")
    assert db.rows("SELECT total FROM sc_buckets") == [(30,)]


def test_a_key_of_many_rows_is_removed_by_a_hashed_list(db, keeper):
    keeper.execute(
        "INSERT INTO sc_buckets SELECT 'a', 70000 + i, 1 FROM generate_series(1, 9000) i"
    )
    admin = db.connect()
    plans = notices(admin)
    admin.execute("""LOAD 'auto_explain'; SET work_mem = '64kB';
        SET auto_explain.log_min_duration = 0; SET auto_explain.log_nested_statements = on;
        SET auto_explain.log_level = notice""")
    assert admin.value("SELECT sc_reset('a')") == 9000
    (removal,) = (plan for plan in plans if "WITH gone" in plan)
    assert "hashed SubPlan" in removal


def test_a_remover_does_not_chase_writers_through_the_buckets(db, keeper):
    writer = impatient(db)
    keeper.execute("BEGIN")
    for _ in range(150):
        writer.execute("SELECT sc_increment('a') FROM generate_series(1, 17)")
        assert keeper.value("SELECT sc_reset('a')") == 17
    assert db.value("SELECT count(*) FROM pg_locks WHERE locktype = 'advisory'") <= 64 + 16


def test_a_waiting_reset_holds_up_no_increment(db, keeper):
    keeper.execute("SELECT sc_increment('a', 100)")
    keeper.execute("BEGIN; SELECT sc_increment('a', 10)")
    resetter = db.connect(user="keeper")

    def increment():
        db.wait_until_blocked(resetter.info.backend_pid)
        impatient(db).execute("SELECT sc_increment('a')")
        keeper.execute("COMMIT")

    removed, _ = concurrently(lambda: resetter.value("SELECT sc_reset('a')"), increment)
    assert (removed, keeper.value("SELECT sc_total('a')")) == (111, 0)
    assert db.rows("SELECT FROM pg_locks WHERE locktype = 'advisory'") == []


def test_a_delete_waits_for_a_claim_whose_row_is_not_written_yet(db, keeper):
    keeper.execute("""
        CREATE FUNCTION gate() RETURNS boolean RETURN current_setting('application_name') <> 'slow'
            OR pg_advisory_xact_lock_shared(1)::text = '';
        CREATE TABLE t (k int PRIMARY KEY CHECK (k > 0 AND gate()), n sc_count);
        INSERT INTO t VALUES (1, 100); SELECT sc_shard('t'), pg_advisory_lock(1)""")
    writer = db.connect(user="keeper", settings={"application_name": "slow"})
    deleter = db.connect(user="keeper")

    def delete():
        db.wait_until_blocked(writer.info.backend_pid)
        return deleter.value("DELETE FROM t RETURNING n")

    def open_gate():
        db.wait_until_blocked(deleter.info.backend_pid)
        keeper.execute("SELECT pg_advisory_unlock(1)")

    removed, *_ = concurrently(
        delete, open_gate, lambda: writer.execute("INSERT INTO t VALUES (1, 5)")
    )
    assert (removed, keeper.value("SELECT n FROM t")) == (100, 5)


def test_the_replica_role_is_refused(db):
    db.execute("SET session_replication_role = replica")
    for call in (
        "SELECT sc_increment('a')",
        "SELECT sc_set('a', 1)",
        "CALL sc_compact('sc_counters')",
    ):
        with raises_sqlstate("55000") as caught:
            db.execute(call)
    db.execute(caught.value.diag.message_hint.partition("run: ")[2])
    assert_every_call_works(db)


def test_a_renamed_table_is_never_taken_for_another(db, keeper):
    for name in "ab":
        keeper.execute(f"CREATE TABLE {name} (k int PRIMARY KEY, n sc_count)")
        keeper.execute(f"SELECT sc_shard('{name}'); INSERT INTO {name} VALUES (1, 1)")
    keeper.execute("ALTER TABLE a_buckets RENAME TO old; ALTER TABLE b_buckets RENAME TO a_buckets")
    for name in "ab":
        with pytest.raises(Exception, match=r"does not exist|written for another counter"):
            keeper.execute(f"INSERT INTO {name} VALUES (1, 100)")
        keeper.execute(f"SELECT sc_regenerate('{name}'); INSERT INTO {name} VALUES (1, 1)")
    assert keeper.rows("SELECT a.n, b.n FROM a, b") == [(2, 2)]

    db.execute("ALTER VIEW a OWNER TO app; SELECT sc_regenerate('a')")
    app = db.connect(user="app")
    app.execute("INSERT INTO a VALUES (1, 1)")
    assert app.value("DELETE FROM a RETURNING n") == 3
    with raises_sqlstate("42501"):
        app.execute("SELECT sc_regenerate('b')")


def test_a_column_can_be_added(keeper):
    keeper.execute(f"{USAGE}; INSERT INTO usage VALUES ('a', 1)")
    with raises_sqlstate("42804"):
        keeper.execute("ALTER TABLE usage_buckets ADD note text; SELECT sc_regenerate('usage')")
    keeper.execute("ALTER TABLE usage_buckets ADD errors sc_count; SELECT sc_regenerate('usage')")
    keeper.execute("INSERT INTO usage (tenant, day, errors) VALUES ('a', 1, 2), ('a', 1, 3)")
    assert keeper.rows("DELETE FROM usage RETURNING calls, errors") == [(3, 5)]


def test_the_schema_can_be_renamed(db, keeper):
    keeper.execute(USAGE)
    db.execute(f"ALTER SCHEMA {SCHEMA} RENAME TO moved")
    keeper.execute(f"SET search_path = moved; {SCRIPT}; INSERT INTO usage VALUES ('a', 1)")
    assert keeper.value("DELETE FROM usage RETURNING calls") == 1
    assert_every_call_works(keeper, "moved")


def test_a_cascade_from_the_view_leaves_the_counts(keeper):
    keeper.execute(f"{USAGE}; INSERT INTO usage VALUES ('a', 1); DROP VIEW usage CASCADE")
    assert keeper.value("SELECT sum(calls) FROM usage_buckets") == 1


def test_compacting_everything_runs_no_strangers_code(db):
    db.execute(f"GRANT CREATE ON SCHEMA {SCHEMA} TO app")
    db.connect(user="app").execute(
        f"{USAGE}; INSERT INTO usage_buckets (tenant, day, bucket) VALUES ('a', 1, 0), ('a', 1, 1)"
    )
    admin = db.connect()
    said = notices(admin)
    admin.execute("CALL sc_compact()")
    assert len(said) == 1
    assert db.value("SELECT count(*) FROM usage_buckets") == 2
    admin.execute("CALL sc_compact('usage')")
    assert db.rows("SELECT calls FROM usage_buckets") == [(2,)]


def test_what_needs_the_extension_is_refused(keeper):
    for setup, sqlstate in [
        ("ALTER TABLE t ENABLE ROW LEVEL SECURITY", "0A000"),
        ("CREATE POLICY own ON t USING (k > 0)", "0A000"),
        ("CREATE DOMAIN likes AS sc_count; ALTER TABLE t ADD m likes", "42804"),
    ]:
        with raises_sqlstate(sqlstate):
            keeper.execute(
                f"CREATE TABLE t (k int PRIMARY KEY, n sc_count); {setup}; SELECT sc_shard('t')"
            )
