"""From the edition in SQL to the extension, and back."""

import os

import pytest

from editions import ROLES, SCHEMA, SCRIPT, USAGE, database_with, empty_database, run_file
from support import raises_sqlstate

# The user's own objects, on every kind of thing that the editions share
ESTATE = f"""
    {USAGE};
    CREATE TABLE "By day" (n sc_count, day int PRIMARY KEY, bucket sc_max) PARTITION BY RANGE (day);
    CREATE TABLE days PARTITION OF "By day" DEFAULT;
    SELECT sc_shard('"By day"');
    ALTER VIEW "By day" RENAME n TO hits; ALTER VIEW "By day" SET (security_barrier);
    CREATE VIEW report AS
        SELECT (SELECT sc_merge(calls) FROM usage) AS calls, total, sc_total('set') AS was_set,
               (SELECT hits FROM "By day")
        FROM sc_counters WHERE key = 'many';
    CREATE TABLE notes (n sc_count DEFAULT sc_total('set'));
    CREATE FUNCTION hit() RETURNS void BEGIN ATOMIC SELECT sc_increment('many'); END;
    COMMENT ON VIEW usage IS 'for billing';
    GRANT SELECT, INSERT ON usage, "By day", sc_counters TO app; GRANT SELECT ON report TO app;
    GRANT UPDATE (total) ON sc_counters TO app WITH GRANT OPTION;
    SELECT sc_set('set', 7), sc_set(('a', 1, 0, 0, NULL)::usage)
"""
WRITES = """
    SELECT hit() FROM generate_series(1, 20);
    INSERT INTO usage SELECT 'a', 1 FROM generate_series(1, 20);
    INSERT INTO "By day" SELECT 1, 1, 1 FROM generate_series(1, 20)
"""
LOOKS = """
    SELECT relname, reloptions, (obj_description(oid) = 'for billing') IS TRUE,
           has_table_privilege('app', oid, 'SELECT'),
           has_table_privilege('app', oid, 'INSERT'), has_table_privilege('app', oid, 'DELETE'),
           has_any_column_privilege('app', oid, 'UPDATE WITH GRANT OPTION'),
           has_table_privilege('keeper', oid, 'DELETE')
    FROM pg_class WHERE relname IN ('usage', 'By day', 'report', 'sc_counters', 'sc_buckets')
    ORDER BY 1
"""
CATALOG = """
    WITH ours AS (SELECT oid FROM pg_namespace WHERE nspname = current_schema)
    SELECT concat_ws(' ', pg_get_functiondef(oid), obj_description(oid)) FROM pg_proc
    WHERE pronamespace = (TABLE ours) AND prokind <> 'a'
    UNION ALL SELECT concat_ws(' ', relname, pg_get_viewdef(oid), reloptions) FROM pg_class
    WHERE relnamespace = (TABLE ours)
    UNION ALL SELECT concat(pg_get_triggerdef(oid), tgenabled) FROM pg_trigger
    UNION ALL SELECT rulename FROM pg_rules
    UNION ALL SELECT pg_describe_object(classid, objid, 0) FROM pg_depend WHERE deptype = 'e'
    UNION ALL SELECT concat_ws(' ', extversion, extconfig::regclass[]) FROM pg_extension
"""


@pytest.fixture(autouse=True)
def roles(cluster):
    cluster.psql(ROLES)


def write(db, rounds):
    """Two more rounds of writes, after which there must have been so many."""
    for level in ("read committed", "serializable"):
        db.connect(user="app", level=level).execute(f"SET search_path = {SCHEMA}; {WRITES}")
    n = 20 * rounds
    assert db.rows(f"TABLE {SCHEMA}.report") == [(n, n, 7, n)]


def restored(db, new_database):
    copy = new_database(extension=False, owner=db.value(
        "SELECT datdba::regrole::text FROM pg_database WHERE datname = current_database()"
    ))  # fmt: skip
    copy.cluster.psql(db.run("pg_dump").stdout, copy.name)
    return copy


def catalog(db):
    return sorted(line for (line,) in db.rows(CATALOG))


def test_up_and_down_again(new_database):
    db = database_with("sql", new_database)
    db.connect(user="keeper").execute(ESTATE)
    write(db, 2)
    looks = db.rows(LOOKS)

    run_file(db, "to_extension.sql")
    assert db.rows(LOOKS) == looks
    write(db, 4)
    assert db.rows("SELECT counters, problem FROM sc_health WHERE problem IS NOT NULL") == []
    copy = restored(db, new_database)
    assert copy.rows(LOOKS) == looks
    write(copy, 6)
    keeper = db.connect(user="keeper")
    assert keeper.value("SELECT sc_set('set', 7)") == 7
    keeper.execute("SELECT sc_add_column('usage', 'errors', 'sc_count')")

    run_file(db, "from_extension.sql", "-vowner=keeper")
    assert db.rows("SELECT extname FROM pg_extension") == [("plpgsql",)]
    assert db.rows(LOOKS) == looks
    write(db, 6)
    write(restored(db, new_database), 8)
    keeper.execute(SCRIPT)
    keeper.execute("INSERT INTO usage (tenant, day, errors) VALUES ('a', 1, 3)")
    assert keeper.rows("DELETE FROM usage RETURNING calls, errors") == [(121, 3)]


@pytest.mark.parametrize(
    ("start", "script", "end"),
    [("sql", "to_extension.sql", "extension"), ("extension", "from_extension.sql", "sql")],
)
def test_the_catalog_equals_a_fresh_one(new_database, start, script, end):
    moved, fresh = (database_with(edition, new_database) for edition in (start, end))
    for db in (moved, fresh):
        db.connect(user="keeper").execute(USAGE)
    run_file(moved, script)
    if end == "sql":  # the extension's comments stay
        moved.execute("DELETE FROM pg_description WHERE objoid >= 16384")
    assert catalog(moved) == catalog(fresh)


def test_the_way_up_is_for_superusers(new_database):
    db = empty_database(new_database, owner="keeper")
    keeper = db.connect(user="keeper")
    assert "is not installed" in run_file(db, "to_extension.sql", check=False).stderr
    keeper.execute(f"{SCRIPT}; SELECT sc_increment('a')")
    with raises_sqlstate("42501", "permission denied to create extension"):
        keeper.execute("CREATE EXTENSION sharded_counter VERSION 'sql'")
    assert (
        "permission denied" in run_file(db, "to_extension.sql", user="keeper", check=False).stderr
    )
    assert keeper.value("SELECT sc_reset('a')") == 1


def test_the_way_down_loses_nothing(new_database):
    db = database_with("extension", new_database)
    keeper = db.connect(user="keeper")
    keeper.execute(f"{USAGE}; INSERT INTO usage VALUES ('a', 1); CREATE TABLE t (k int)")
    for obstacle, remedy in [
        ("CALL sc_track('counts', 'SELECT count(*) FROM t')", None),
        ("SELECT sc_stock_add('seat', 1)", None),
        ("SELECT FROM sc_quota_take('api', 5, '1 year')", None),
        ("CALL sc_create_index('usage', 'calls')", None),
        ("CALL sc_create_index('sc_counters', 'total')", None),
        ("ALTER TABLE usage_buckets ENABLE ROW LEVEL SECURITY", None),
        ("CREATE TABLE s (k int PRIMARY KEY, s sc_stats); SELECT sc_shard('s')", "DROP VIEW s"),
        (
            """CREATE AGGREGATE sc_merge(boolean) (sfunc = boolor_statefunc, stype = boolean);
               CREATE TABLE b (k int PRIMARY KEY, b boolean); SELECT sc_shard('b')""",
            "DROP VIEW b",
        ),
    ]:
        keeper.execute(obstacle)
        run = run_file(db, "from_extension.sql", check=False)
        assert run.returncode != 0, obstacle
        keeper.execute(remedy or run.stderr.partition("run: ")[2].splitlines()[0])
    assert run_file(db, "from_extension.sql").stdout == "Counters moved: 2\n"
    assert keeper.value("DELETE FROM usage RETURNING calls") == 1


def as_extension_on_disk(new_database, installation, request):
    """PostgreSQL runs such a script as pg_tle runs one that it keeps in the database."""
    if os.environ.get("SC_IN_PLACE"):
        pytest.skip("would add files to your PostgreSQL")
    directory = installation.sharedir / "extension"
    (directory / "sharded_counter_sql.control").write_text("superuser = false")
    request.addfinalizer((directory / "sharded_counter_sql.control").unlink)
    for versions in ("1", "1--2"):
        (directory / f"sharded_counter_sql--{versions}.sql").write_text(SCRIPT)
    return empty_database(new_database, owner="keeper")


def through_pg_tle(new_database, installation, request):
    request.getfixturevalue("need_extension")("pg_tle")
    db = request.getfixturevalue("new_server")(
        {"shared_preload_libraries": "pg_tle"}, extension=False
    )
    db.execute(f"""{ROLES}; ALTER DATABASE postgres OWNER TO keeper; CREATE EXTENSION pg_tle;
        GRANT pgtle_admin TO keeper; CREATE SCHEMA {SCHEMA} AUTHORIZATION keeper;
        GRANT USAGE ON SCHEMA {SCHEMA} TO app; SET search_path = {SCHEMA};
        ALTER DATABASE postgres SET search_path = {SCHEMA}""")
    keeper = db.connect(user="keeper")
    name = "'sharded_counter_sql'"
    keeper.execute(f"SELECT pgtle.install_extension({name}, '1', 'counters', %s)", [SCRIPT])
    keeper.execute(f"SELECT pgtle.install_update_path({name}, '1', '2', %s)", [SCRIPT])
    return db


@pytest.mark.parametrize("package", [as_extension_on_disk, through_pg_tle])
def test_as_an_extension_of_its_own(new_database, installation, request, package):
    db = package(new_database, installation, request)
    keeper = db.connect(user="keeper")
    keeper.execute(f"CREATE EXTENSION sharded_counter_sql VERSION '1'; {ESTATE}")
    write(db, 2)
    keeper.execute("ALTER EXTENSION sharded_counter_sql UPDATE TO '2'")
    write(db, 4)
    dump = db.run("pg_dump").stdout
    assert "\nset\t-1\t7\t" in dump
    assert f"GRANT SELECT,INSERT ON TABLE {SCHEMA}.sc_counters TO app" in dump
    run_file(db, "to_extension.sql")
    write(db, 6)
