"""What 1.0 stored, and all that it offered, works with the working tree.

There are three ways there: the new library under 1.0's catalog, as after a package upgrade;
ALTER EXTENSION UPDATE; and restoring a dump.
"""

import os
import re
from datetime import date
from pathlib import Path

import pytest

import estate
from async_support import PRELOADED, flushed, start_worker
from doc_examples import Page
from harness import ROOT, Cluster
from harness.cluster import TROUBLE
from harness.installation import run
from quotas import reserve, settle, shown
from support import Database
from test_install_script import assert_planted_objects_unused, plant_objects

RELEASE = "3333a04486bb0a986c138e853bd1901e3365763e"  # 1.0

CALLS = Path(__file__).with_name("calls.md").read_text()
UPDATE = "ALTER EXTENSION sharded_counter UPDATE"
SETTINGS = {
    **PRELOADED,
    "sharded_counter.async_memory": "2MB",
    "track_functions": "all",
    "autovacuum": False,
    "fsync": False,
}

# The statements that keeper fills each database with.  "shop" has the estate too.
DATABASES = {
    "shop": [
        """
        CREATE AGGREGATE sc_merge(boolean) (sfunc = boolor_statefunc, stype = boolean);
        CREATE TABLE typed (
            key text PRIMARY KEY, n sc_count, total sc_sum, low sc_min, high sc_max,
            first sc_earliest, last sc_latest, stats sc_stats, flag boolean);
        SELECT sc_shard('typed');
        INSERT INTO typed VALUES ('k', 1, 1.5, 1, 1, '2030-01-01', '2030-01-01', 1, true),
                                 ('k', 1, 2, 5, 5, '2030-01-03', '2030-01-03', 3, false);

        CREATE TABLE daily (day integer PRIMARY KEY, calls sc_count) PARTITION BY LIST (day);
        CREATE TABLE daily_1 PARTITION OF daily FOR VALUES IN (1);
        SELECT sc_shard('daily');
        INSERT INTO daily VALUES (1, 10);

        CREATE TABLE orders (shop integer, amount integer) PARTITION BY LIST (shop);
        CREATE TABLE orders_1 PARTITION OF orders FOR VALUES IN (1);
        CREATE TABLE orders_2 PARTITION OF orders FOR VALUES IN (2);
        INSERT INTO orders VALUES (1, 10), (2, 20)
        """,
        "CALL sc_track('order_totals', 'SELECT shop, sum(amount) FROM orders GROUP BY shop')",
        "CALL sc_track('ever_ordered', 'SELECT count(*) FROM orders', inserts_only => true)",
        # The estate's total is right only if the worker's share is kept.
        "SELECT sc_increment('hot', -7), sc_increment_async('hot', 7)",
    ],
    "elsewhere": ["CREATE SCHEMA shared; CREATE EXTENSION sharded_counter SCHEMA shared"],
    "tokyo": [
        """
        ALTER DATABASE tokyo SET TimeZone = 'Asia/Tokyo';
        SET TimeZone = 'Asia/Tokyo';
        CREATE EXTENSION sharded_counter;
        CREATE FUNCTION day_of(ts timestamptz) RETURNS date IMMUTABLE LANGUAGE plpgsql
            AS 'BEGIN RETURN ts::date; END';
        CREATE TABLE events (id integer, ts timestamptz);
        INSERT INTO events SELECT i, '2030-01-01 20:00+00' FROM generate_series(1, 3) i
        """,
        """CALL sc_track('by_abbreviation', $$SELECT (ts AT TIME ZONE 'CST')::date AS day, count(*)
                                              FROM events GROUP BY 1$$)""",
        "CALL sc_track('by_function', 'SELECT day_of(ts) AS day, count(*) FROM events GROUP BY 1')",
    ],
}

MEMBERS = """
    SELECT objid FROM pg_depend, pg_extension e
    WHERE refobjid = e.oid AND extname = 'sharded_counter' AND deptype = 'e'
"""

# PostgreSQL counts no calls of these.  The first never fires, the planner replaces the second
# by way of the third, and the rest are a type's binary form, which has a test of its own.
UNCOUNTED = {"_sc_link", "_sc_per_key", "_sc_per_key_support", "_sc_stats_recv", "_sc_stats_send"}

# No statement can call these, and nothing outside the extension names them.
RETIRED = {"_sc_stock_write()", "_sc_track_event()"}


def fill(server):
    server.psql(estate.ROLES)
    for name, statements in DATABASES.items():
        server.psql(f"CREATE DATABASE {name} OWNER keeper")
        with Database(server, name) as db:
            if name == "shop":
                estate.create(db)
                start_worker(db)
            keeper = db.connect(user="keeper")
            for statement in statements:
                keeper.execute(statement)
            if name == "shop":
                flushed(db)


def interface(server):
    """What callers rely on, by kind and name."""
    queries = {
        "routines": f"""
            SELECT oid::regprocedure::text, prokind, pg_get_function_arguments(oid),
                   pg_get_function_result(oid)
            FROM pg_proc WHERE oid IN ({MEMBERS})""",
        "relations": f"""
            SELECT attrelid::regclass::text,
                   array_agg(attname || ' ' || format_type(atttypid, atttypmod) ORDER BY attnum)
            FROM pg_attribute WHERE attrelid IN ({MEMBERS}) AND attnum > 0 GROUP BY 1""",
        "settings": """
            SELECT name, vartype, unit, context, min_val, max_val
            FROM pg_settings WHERE starts_with(name, 'sharded_counter.')""",
    }
    with Database(server, "shop") as db:
        return {
            kind: {row[0]: row[1:] for row in db.rows(query) if row[0] not in RETIRED}
            for kind, query in queries.items()
        }


def catalog(db):
    """The schema as pg_upgrade sees it, which spells out an extension's own objects."""
    dump = db.run("pg_dump", "--schema-only", "--binary-upgrade").stdout
    # Only a count made since 1.0 records its creator's settings.
    dump = re.sub(r"(?m)^(CREATE TRIGGER sc_counter .*\._sc_link)\(.*\);$", r"\1();", dump)
    varying = (
        r"binary_upgrade_(set_next|create_empty_extension)|relfrozenxid =|^WHERE oid = '\d"  # ids
        r"|set.missing.value"  # a restore writes these into the rows
        r"|^\\(un)?restrict"  # the dump's random key
    )
    extension = """
        SELECT extversion, extnamespace::regnamespace::text, extconfig::regclass[]::text,
               extcondition
        FROM pg_extension WHERE extname = 'sharded_counter'
    """
    lines = [line for line in dump.splitlines() if line and not re.search(varying, line)]
    return [*lines, *db.rows(extension)]


@pytest.fixture(scope="module")
def old_server(module_postgres, tmp_path_factory):
    """A running server with 1.0, which the tests copy and leave as it is."""
    source = tmp_path_factory.mktemp("release")
    archive = run("git", "archive", f"--output={source}/tar", RELEASE, cwd=ROOT, check=False)
    if archive.returncode != 0:
        pytest.fail(
            f"this test builds 1.0 from commit {RELEASE}, which this checkout lacks; use a clone"
            f" with its history, as after git fetch --unshallow\n{archive.stderr}",
            pytrace=False,
        )
    run("tar", "-xf", "tar", cwd=source)
    make = ("make", f"-j{os.cpu_count() or 1}", "install", *module_postgres.make_options)
    run(*make, cwd=source, env=module_postgres.environment)
    with Cluster(module_postgres, SETTINGS) as server:
        server.start()
        fill(server)
        yield server


@pytest.fixture(scope="module")
def fresh_server(installation):
    with Cluster(installation, SETTINGS) as server:
        server.start()
        fill(server)
        yield server


@pytest.fixture
def server(request, old_server, new_server):
    """The old server's databases under the working tree's files, by the path named."""
    if request.param == "dump":
        server = new_server(SETTINGS, extension=False).cluster
        server.psql(estate.ROLES)
        for name in DATABASES:
            server.psql(old_server.run("pg_dump", "--create", dbname=name).stdout)
    else:
        server = new_server(standby_of=old_server).cluster
        server.promote()
    if request.param.startswith("update_by_"):
        for name in DATABASES:
            with Database(server, name) as db:
                db.connect(user=request.param.removeprefix("update_by_")).execute(UPDATE)

    version = server.psql("SELECT extversion FROM pg_extension WHERE oid >= 16384", "shop")
    assert (version == "1.0") == (request.param == "library")
    yield server
    assert not TROUBLE.search(server.log())


def by(*paths):
    return pytest.mark.parametrize("server", paths, indirect=True)


UPDATED = ("update_by_postgres", "update_by_keeper", "dump")
by_every_path = by("library", *UPDATED)


def assert_everything_works(server, offered):
    with Database(server, "shop") as db:
        estate.assert_carries_on(db, 2)
        db.execute("SELECT pg_stat_reset()")
        problems = Page(CALLS).check(db)
        assert not problems, "\n".join(problems)
        counted = db.rows("SELECT funcid::regprocedure::text FROM pg_stat_user_functions")

    statements = "".join(re.findall(r"(?s)```sql(.*?)```", CALLS))
    used = {
        *(signature for (signature,) in counted),
        *(f"sc_merge({type_})" for type_ in re.findall(r"sc_merge\(x::(\w+)\)", statements)),
        *re.findall(r"(?:FROM|SET|SHOW) ([\w.]+)", statements),
    }
    unused = {name for names in offered.values() for name in names} - used
    assert {name.partition("(")[0] for name in unused} <= UNCOUNTED


def test_calls_are_those_of_the_release(old_server):
    with Cluster(old_server.installation, standby_of=old_server) as copy:
        copy.start()
        copy.promote()
        assert_everything_works(copy, interface(old_server))


@by_every_path
def test_counters_and_calls(server, old_server):
    offered, now = interface(old_server), interface(server)
    for kind, definitions in offered.items():
        assert definitions
        assert {name: now[kind].get(name) for name in definitions} == definitions
    with Database(server, "shop") as db, Database(old_server, "shop") as old:
        for before, after in zip(estate.definitions(old), estate.definitions(db), strict=True):
            assert [row for row in after if not re.match("sc_(quota|health)", row[0])] == before
    assert_everything_works(server, offered)


@by("library")
def test_binary_copy_of_stats(server, old_server):
    with Database(old_server, "shop") as old, Database(server, "shop") as db:
        copy_out = "COPY (SELECT stats FROM typed) TO STDOUT (FORMAT binary)"
        with old.connect().cursor().copy(copy_out) as copy:
            stored = b"".join(copy)
        with db.connect().cursor().copy(copy_out) as copy:
            assert b"".join(copy) == stored
        db.execute("CREATE TABLE copied (stats sc_stats)")
        with db.connect().cursor().copy("COPY copied FROM STDIN (FORMAT binary)") as copy:
            copy.write(stored)
        assert db.value("TABLE copied") == "(2,4,10,1,3)"


@by(*UPDATED)
def test_catalog_equals_a_fresh_one(server, fresh_server):
    for name in DATABASES:
        with Database(server, name) as db, Database(fresh_server, name) as fresh:
            assert catalog(db) == catalog(fresh), name


@by(*UPDATED)
def test_old_counters_take_indexes_on_totals(server):
    with Database(server, "shop") as db:
        estate.create_indexes(db)
        estate.write(db)
        estate.assert_indexes_serve(db)
        estate.assert_counts(db, 3)


@by(*UPDATED)
def test_old_counts_are_retracked_by_their_names(server):
    with Database(server, "shop") as db:
        keeper = db.connect(user="keeper")
        keeper.execute("""
            CREATE TABLE copied (LIKE comments INCLUDING ALL); INSERT INTO copied TABLE comments;
            GRANT ALL ON copied TO app;
            ALTER TABLE comments RENAME TO former; ALTER TABLE copied RENAME TO comments""")
        for name in "scores", "peaks", "vote_count":
            keeper.execute("CALL sc_retrack(%s)", [name])
        estate.assert_carries_on(db, 2)


@by(*UPDATED)
def test_old_counts_follow_a_change_of_type(server):
    with Database(server, "tokyo") as db:
        keeper = db.connect(user="keeper", settings={"TimeZone": "UTC"})
        keeper.execute("SELECT _sc_track_suspend('by_function')")
        keeper.execute("CALL sc_retrack('by_function')")
        assert keeper.rows("TABLE by_function") == [(date(2030, 1, 2), 3)]
    with Database(server, "shop") as db:
        keeper = db.connect(user="keeper")
        keeper.execute("SELECT _sc_track_suspend('order_totals')")
        keeper.execute("ALTER TABLE orders ALTER amount TYPE numeric")
        keeper.execute("CALL sc_retrack('order_totals')")
        keeper.execute("INSERT INTO orders VALUES (1, 0.5)")
        assert keeper.rows("TABLE order_totals ORDER BY 1") == [(1, 10.5), (2, 20)]


@by(*UPDATED)
def test_the_databases_owner_gets_quotas(server):
    with Database(server, "shop") as db:
        keeper = db.connect(user="keeper")
        assert settle(keeper, reserve(keeper, 20), 5)
        assert shown(keeper) == [(5, 0)]


@by(*UPDATED)
def test_old_counters_are_healthy_and_count_in_replica_mode(server):
    with Database(server, "shop") as db:
        assert db.rows("SELECT DISTINCT state, problem FROM sc_health") == [("ready", None)]
        assert db.rows("""SELECT DISTINCT tgenabled FROM pg_trigger
                          WHERE tgname ~ '^sc_(write|refuse)'""") == [("A",)]
        replica = db.connect(settings={"session_replication_role": "replica"})
        replica.execute("INSERT INTO sc_counters VALUES ('new', 4)")
        assert db.value("SELECT sc_total('new')") == 4


@by("library")
def test_planted_objects_are_not_used(server, installation):
    with Database(server, "elsewhere") as db:
        owner = db.connect(user="keeper")
        plant_objects(owner, installation)
        owner.execute(UPDATE)
        assert_planted_objects_unused(db)


@by_every_path
@pytest.mark.parametrize(
    ("count", "day"), [("by_abbreviation", date(2030, 1, 1)), ("by_function", date(2030, 1, 2))]
)
def test_old_counts_group_by_the_databases_settings(server, count, day):
    """Under the writer's own settings, each row would fall on the other day."""
    with Database(server, "tokyo") as db:
        settings = {"TimeZone": "America/Los_Angeles", "timezone_abbreviations": "Australia"}
        writer = db.connect(user="keeper", settings=settings)
        writer.execute("DELETE FROM events WHERE id = 1")
        assert db.rows(f"TABLE {count}") == [(day, 2)]
        assert writer.rows("SELECT * FROM sc_verify(%s)", [count]) == []
