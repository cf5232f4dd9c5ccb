"""No setting of a writer's changes a tracked count, nor who its functions run as."""

import psycopg
import pytest

from support import notices

COLUMNS = "ts timestamptz, j jsonb, b bytea, s text"
ROW = """('2026-01-02 01:00+00', '{"at": "2026-01-01 10:00", "day": "01/02/2026"}', 'a', 'cats')"""
WRAPPER = """CREATE FUNCTION f(ts timestamptz, s text) RETURNS text IMMUTABLE LANGUAGE plpgsql
             AS $$BEGIN RETURN {}; END$$"""

# The expression, the body of f() if it has one, the writer's setting, and the version needed
CASES = {
    "abbreviation": ("ts AT TIME ZONE 'CST'", None, "timezone_abbreviations = 'Australia'", 15),
    "zone_defines_it": ("ts AT TIME ZONE 'CST'", None, "timezone = 'Asia/Shanghai'", 18),
    "constant": (
        "ts < timestamp '2026-01-02 00:00' AT TIME ZONE 'CST'",
        None,
        "timezone_abbreviations = 'Australia'",
        15,
    ),
    "xml_zone": ("xmlelement(name a, ts)::text", None, "timezone = 'Asia/Tokyo'", 15),
    "xml_binary": ("xmlelement(name a, b)::text", None, "xmlbinary = hex", 15),
    "json_zone": ("JSON_VALUE(j, '$.at' RETURNING timestamptz)", None, "timezone = 'Japan'", 17),
    "json_date": ("JSON_VALUE(j, '$.day' RETURNING date)", None, "datestyle = 'DMY'", 17),
    "wrapped_zone": ("f(ts, s)", "ts::date", "timezone = 'America/Lima'", 15),
    "wrapped_search": ("f(ts, s)", "to_tsvector(s)", "default_text_search_config = simple", 15),
    "wrapped_array": ("f(ts, s)", "(left(s, 0) || '{NULL}')::text[]", "array_nulls = off", 15),
}


def has_xml(db):
    try:
        db.execute("SELECT xmlelement(name a)")
    except psycopg.errors.FeatureNotSupported:
        return False
    return True


@pytest.mark.parametrize("recorded", [True, False], ids=["recorded", "defaults"])
@pytest.mark.parametrize("case", CASES)
def test_a_row_leaves_the_group_that_it_joined(db, need_version, case, recorded):
    expression, body, setting, version = CASES[case]
    need_version(version)
    if "xml" in expression and not has_xml(db):
        pytest.skip("the server was built without XML")
    query = f"SELECT {expression} AS g, count(*) FROM t GROUP BY 1"
    db.execute(f"CREATE TABLE t ({COLUMNS}); INSERT INTO t VALUES {ROW}")
    if body:
        db.execute(WRAPPER.format(body))
    db.execute("CALL sc_track('v', %s)", [query])
    if not recorded:
        forget_settings(db)

    writer = db.connect()
    writer.execute(f"SET {setting}")
    assert writer.rows(query) != db.rows(query)
    writer.execute(f"DELETE FROM t; INSERT INTO t VALUES {ROW}, {ROW}")
    assert db.rows("TABLE v") == db.rows(query)
    assert writer.rows("SELECT * FROM sc_verify('v')") == []
    assert writer.value("SELECT sc_repair('v')") == 0
    assert writer.rows(query) != db.rows(query)  # it has its own setting back


@pytest.mark.parametrize("setting", ["datestyle = 'German'", "intervalstyle = iso_8601"])
def test_an_extensions_function_that_prints(db, need_extension, setting):
    need_extension("hstore")
    db.execute("""
        CREATE EXTENSION hstore; CREATE TYPE span AS (start date, length interval);
        CREATE TABLE t (s span); INSERT INTO t VALUES ('(2026-01-02,1 day)')
    """)
    db.execute("CALL sc_track('v', 'SELECT avals(hstore(s)) FROM t GROUP BY 1')")
    db.execute(f"SET {setting}; DELETE FROM t")
    assert db.rows("TABLE v") == []


def forget_settings(db, arguments=""):
    db.execute(f"""CREATE OR REPLACE TRIGGER sc_counter AFTER DELETE ON v_query
                   WHEN ('v'::regclass IS NULL) EXECUTE FUNCTION _sc_link({arguments})""")


def track_by_day(db):
    db.execute(f"CREATE TABLE t ({COLUMNS}); {WRAPPER.format('ts::date')}")
    db.execute("CALL sc_track('v', 'SELECT f(ts, s) FROM t GROUP BY 1')")


def day_for(db, zone):
    writer = db.connect(settings={"TimeZone": zone})
    writer.execute(f"TRUNCATE t; INSERT INTO t VALUES {ROW}")
    return writer.value("TABLE v")


def test_the_zone_is_that_of_the_session_that_tracked(db, new_database):
    db.execute("SET timezone = 'America/Lima'")
    track_by_day(db)
    assert day_for(db, "UTC") == "2026-01-01"
    copy = new_database(extension=False)
    copy.cluster.psql(db.run("pg_dump").stdout, copy.name)
    assert day_for(copy, "UTC") == "2026-01-01"


@pytest.mark.parametrize(
    ("arguments", "later"),
    [("", "2026-01-01"), ("'TimeZone=Nowhere/Known', 'role=postgres'", "2026-01-02")],
)
def test_without_a_record_it_is_the_databases(new_server, arguments, later):
    db = new_server({"timezone": "America/Lima"})
    track_by_day(db)
    forget_settings(db, arguments)
    assert day_for(db, "Asia/Tokyo") == "2026-01-01"
    db.execute("ALTER DATABASE postgres SET timezone = 'UTC'")
    db.execute("ALTER ROLE postgres SET timezone = 'America/Lima'")
    assert day_for(db, "America/Lima") == later


def test_a_setting_that_changes_between_rows(db):
    track_by_day(db)
    db.execute("""
        INSERT INTO t (ts, s) SELECT '2026-01-02 01:00+00', set_config('timezone', zone, true)
        FROM unnest('{America/Lima,Asia/Tokyo}'::text[]) zone
    """)
    assert db.value("SELECT count(*) FROM v") == 1


@pytest.mark.parametrize(
    ("expression", "version"),
    [
        ("JSON_VALUE(j, '$.a' RETURNING checked)", 17),
        ("JSON_QUERY(j, '$' RETURNING boxed)", 17),
        ("populate_record(NULL::boxed, hstore('a', j->>'a'))", 15),
        ("(j->>'a')::int::checked", 15),
        ("ARRAY[(j->>'a')::int]::checked[]", 15),
    ],
)
def test_a_domains_check_runs_as_the_owner(
    db, owner, need_version, need_extension, expression, version
):
    need_version(version)
    need_extension("hstore")
    db.execute("CREATE EXTENSION hstore")
    owner.execute("""
        CREATE FUNCTION who(int) RETURNS boolean IMMUTABLE LANGUAGE plpgsql
            AS $$BEGIN RAISE NOTICE '%', current_user; RETURN true; END$$;
        CREATE DOMAIN checked AS int CHECK (public.who(VALUE));
        CREATE TYPE boxed AS (a checked);
        CREATE TABLE t (j jsonb)
    """)
    owner.execute("CALL sc_track('v', %s)", [f"SELECT count({expression}) FROM t"])
    superuser = db.connect()
    seen = notices(superuser)
    superuser.execute("""INSERT INTO t VALUES ('{"a": 1}')""")
    assert set(seen) == {"owner"}
    assert db.value("TABLE v") == 1
