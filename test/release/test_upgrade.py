"""What each release stored, and all that it offered, works with the working tree."""

import re
from datetime import date
from pathlib import Path

import pytest

import estate
from async_support import PRELOADED, flushed, start_worker
from doc_examples import Page
from harness import Cluster
from harness.cluster import TROUBLE
from quotas import reserve, settle, shown
from support import Database, raises_sqlstate
from test_install_script import assert_planted_objects_unused, plant_objects

# The calls that each release added
CALLS = {
    version: Path(__file__).with_name(f"calls-{version}.md").read_text()
    for version in ("1.0", "1.1")
}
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

# PostgreSQL counts no calls of these.  The first never fires, the planner replaces the second and
# calls the next two, and the rest are a type's binary form, which has a test of its own.
UNCOUNTED = {
    "_sc_link",
    "_sc_per_key",
    "_sc_per_key_support",
    "_sc_limit_support",
    "_sc_stats_recv",
    "_sc_stats_send",
}

# No statement can call these, and nothing outside the extension names them.
RETIRED = {"_sc_stock_write()", "_sc_track_event()", "sharded_counter.protect_drops"}

# These have gained arguments or columns, at their ends.  The pages of calls still use them.
WIDENED = re.compile(r"sc_quota(_take\(|_reserve\(|s$|_buckets$|_reservations$)")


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
    # And only one made since 1.1 has a fillfactor.
    dump = dump.replace("WITH (fillfactor='85', vacuum_truncate", "WITH (vacuum_truncate")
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
def old_server(release):
    """A running server with the release, which the tests copy and leave as it is."""
    with Cluster(release.installation, SETTINGS) as server:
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
def server(request, release, old_server, new_server):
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
    assert (version == release.version) == (request.param == "not_updated")
    yield server
    assert not TROUBLE.search(server.log())


def by(*paths):
    return pytest.mark.parametrize("server", paths, indirect=True)


UPDATED = ("update_by_postgres", "update_by_keeper", "dump")


def assert_everything_works(server, release, offered):
    calls = "".join(page for version, page in CALLS.items() if version <= release.version)
    with Database(server, "shop") as db:
        estate.assert_carries_on(db, 2)
        db.execute("SELECT pg_stat_reset()")
        problems = Page(calls).check(db)
        assert not problems, "\n".join(problems)
        counted = db.rows("SELECT funcid::regprocedure::text FROM pg_stat_user_functions")

    statements = "".join(re.findall(r"(?s)```sql(.*?)```", calls))
    used = {
        *(signature for (signature,) in counted),
        *(name.replace(",text)", ")") for (name,) in counted if WIDENED.match(name)),
        *(f"sc_merge({type_})" for type_ in re.findall(r"sc_merge\(x::(\w+)\)", statements)),
        *re.findall(r"(?:FROM|SET|SHOW) ([\w.]+)", statements),
    }
    unused = {name for names in offered.values() for name in names} - used
    assert {name.partition("(")[0] for name in unused} <= UNCOUNTED


def test_calls_are_those_of_the_release(release, old_server):
    with Cluster(old_server.installation, standby_of=old_server) as copy:
        copy.start()
        copy.promote()
        assert_everything_works(copy, release, interface(old_server))


@by(*UPDATED)
def test_counters_and_calls(server, release, old_server):
    offered, now = interface(old_server), interface(server)
    for kind, definitions in offered.items():
        assert definitions
        kept = {name: each for name, each in definitions.items() if not WIDENED.match(name)}
        assert {name: now[kind].get(name) for name in kept} == kept
    with Database(server, "shop") as db, Database(old_server, "shop") as old:
        # The options that an upgrade sets; test_upgrade_named.py and _policies.py cover them.
        db.execute("ALTER TABLE sc_buckets RESET (fillfactor)")
        for (query,) in db.rows(
            "SELECT oid::regclass::text FROM pg_class WHERE relname ~ '_query$'"
        ):
            db.execute(f"ALTER VIEW {query} RESET (security_invoker)")
        for before, after in zip(estate.definitions(old), estate.definitions(db), strict=True):
            known = {row[0] for row in before}
            assert [row for row in after if row[0] in known or row[0][:3] != "sc_"] == before
    assert_everything_works(server, release, offered)


@by("not_updated")
def test_reads_and_writes_need_no_update(server):
    with Database(server, "shop") as db:
        estate.assert_counts(db, 2)
        estate.write(db)
        estate.assert_counts(db, 3)
        db.execute("SELECT sc_increment_async('late', 5)")
        assert flushed(db)["late"] == 5
        db.execute("CREATE TABLE unrelated (n integer); ALTER TABLE unrelated ADD m integer")


@by("not_updated")
def test_all_else_asks_for_the_update(server, release):
    statements = [
        "CALL sc_track('new', 'SELECT count(*) FROM orders')",
        "SELECT sc_add_column('typed', 'more', 'sc_count')",
        "SELECT sc_unshard('typed')",
        "SELECT sc_shard('typed')",
        *{
            "1.0": [
                "INSERT INTO sc_stock VALUES ('seat', 1)",
                "ALTER TABLE orders DETACH PARTITION orders_1 CONCURRENTLY",
            ],
            "1.1": [
                "CALL sc_create_index('daily', 'calls')",
                "CALL sc_retrack('order_totals')",
            ],
        }[release.version],
    ]
    with Database(server, "shop") as db:
        keeper = db.connect(user="keeper")
        for statement in statements:
            with raises_sqlstate("55000", "has not been updated") as caught:
                keeper.execute(statement)
        keeper.execute(caught.value.diag.message_hint.removeprefix("Run: "))
        for statement in statements:
            keeper.execute(statement)
        assert keeper.value("SELECT n FROM typed") == 2


@by("update_by_keeper")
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
            ALTER TABLE comments RENAME TO former; ALTER TABLE copied RENAME TO comments;
            CALL sc_retrack('peaks')""")
        for name in "scores", "vote_count":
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


@by("not_updated")
def test_planted_objects_are_not_used(server, installation):
    with Database(server, "elsewhere") as db:
        owner = db.connect(user="keeper")
        plant_objects(owner, installation)
        owner.execute(UPDATE)
        assert_planted_objects_unused(db)


@by(*UPDATED)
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
