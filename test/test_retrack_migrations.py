"""Tracked counts through the migrations that tools and people run."""

import re

import psycopg
import pytest

from support import raises_sqlstate

QUERY = "SELECT k, count(*) AS n, sum(x) AS total, max(x) AS high FROM t GROUP BY k"
SETUP = """CREATE TABLE t (k int, x int); CREATE INDEX ON t (k, x);
           INSERT INTO t VALUES (1, 10), (1, 20)"""
SWAP = "ALTER TABLE t RENAME TO former; ALTER TABLE copied RENAME TO t"
COPY = "CREATE TABLE copied (LIKE t INCLUDING ALL); INSERT INTO copied TABLE t"


@pytest.fixture(params=[False, True], ids=["all_writes", "inserts_only"])
def inserts_only(request, db):
    db.execute(SETUP)
    db.execute("CALL sc_track('v', %s, %s)", [QUERY, request.param])
    return request.param


@pytest.fixture
def recountable(db):
    db.execute(SETUP)
    db.execute("CALL sc_track('v', %s)", [QUERY])


def counts(db):
    return db.rows("TABLE v ORDER BY 1")


def hint_of(db, statement):
    with pytest.raises(psycopg.Error) as caught:
        db.execute(statement)
    return caught.value.diag.message_hint


def follow_hint(db, statement):
    for step in hint_of(db, statement).removeprefix("Run: ").split(";")[:-1]:
        db.execute(step.replace("this statement", statement))


@pytest.mark.parametrize(
    "swap",
    [
        f"{COPY}; {SWAP}",
        """ALTER TABLE t RENAME k TO former; ALTER TABLE t ADD k bigint;
           UPDATE t SET k = former; CREATE INDEX ON t (k, x)""",
        """CREATE SCHEMA aside; ALTER TABLE t SET SCHEMA aside;
           CREATE TABLE t (x int, k int) PARTITION BY LIST (k); CREATE INDEX ON t (k, x);
           CREATE TABLE rest PARTITION OF t DEFAULT; INSERT INTO t SELECT x, k FROM aside.t""",
    ],
    ids=["table", "column", "schema"],
)
def test_a_count_stays_with_the_old_object_until_it_is_retracked(db, inserts_only, swap):
    db.execute(f"BEGIN; {swap}; SAVEPOINT s; INSERT INTO t (k, x) VALUES (1, 5)")
    assert counts(db)[0] == (1, 2, 30, 20)
    db.execute("ROLLBACK TO s; CALL sc_retrack('v'); COMMIT")
    db.execute("""DROP TABLE IF EXISTS former, aside.t; ALTER TABLE t DROP IF EXISTS former;
                  INSERT INTO t (k, x) VALUES (1, 30)""")
    assert counts(db) == [(1, 3, 60, 30)]


def test_plain_renames_keep_their_objects(db, inserts_only):
    db.execute("""ALTER TABLE t RENAME x TO y; ALTER TABLE t RENAME TO u;
                  ALTER VIEW v RENAME total TO amount; ALTER VIEW v RENAME TO w""")
    db.execute("CALL sc_retrack('w')")
    db.execute("INSERT INTO u VALUES (1, 1)")
    assert db.rows("SELECT n, amount FROM w") == [(3, 31)]


def test_the_names_survive_a_dump(db, recountable, new_database):
    db.execute(f"{COPY}; {SWAP}")
    copy = new_database(extension=False)
    copy.run("psql", "-Xq", "-vON_ERROR_STOP=1", input=db.run("pg_dump").stdout)
    copy.execute("CALL sc_retrack('v')")
    copy.execute("INSERT INTO t VALUES (1, 1)")
    assert counts(copy) == [(1, 3, 31, 20)]


@pytest.mark.parametrize("column", ["k", "x"])
def test_the_hint_widens_a_column(db, inserts_only, column):
    db.execute("GRANT SELECT ON v TO PUBLIC; DELETE FROM t WHERE x = 10")
    follow_hint(db, f"ALTER TABLE t ALTER {column} TYPE bigint")
    db.execute(f"INSERT INTO t ({column}) VALUES (1e10)")
    assert counts(db) == [
        (1, 2, 30, 20) if inserts_only else (1, 1, 20, 20),
        (10**10, 1, None, None) if column == "k" else (None, 1, 10**10, 10**10),
    ]
    assert db.value("SELECT has_table_privilege('public', 'v', 'SELECT')")


def test_a_suspended_count_says_so(db, recountable):
    db.execute("SELECT sc_suspend('v'); DELETE FROM t WHERE x = 10")
    for statement in "TABLE v", "SELECT sc_repair('v')":
        with raises_sqlstate("55000", "is suspended"):
            db.execute(statement)
    follow_hint(db, "TABLE v")
    assert counts(db) == [(1, 1, 20, 20)]


@pytest.mark.parametrize("views", [["v_query", "v"], ["v", "v_query"], ["v_query"], ["v"]])
@pytest.mark.parametrize("change", ["SELECT", "ALTER TABLE copied ALTER x TYPE smallint"])
def test_an_online_migration_fails_no_write(db, views, change):
    db.execute(SETUP)
    db.execute("CALL sc_track('v', 'SELECT k, count(*), sum(x) FROM t GROUP BY k')")
    writer = db.connect()
    triggers = db.rows(
        "SELECT pg_get_triggerdef(oid) FROM pg_trigger WHERE tgrelid = 't'::regclass"
    )
    definitions = [db.value("SELECT pg_get_viewdef(%s)", [view]) for view in views]
    steps = [
        f"CREATE TABLE copied (LIKE t INCLUDING ALL); {change}",
        *(sql.replace("ON public.t ", "ON copied ") for (sql,) in triggers),
        "INSERT INTO copied TABLE t",
        SWAP,
        *(
            f"CREATE OR REPLACE VIEW {v} AS {sql}"
            for v, sql in zip(views, definitions, strict=True)
        ),
    ]
    for step in steps:
        db.execute(step)
        writer.execute("INSERT INTO t VALUES (2, 1), (3, 1); UPDATE t SET x = x + 1")
        writer.execute("DELETE FROM t WHERE k = 3")
    follow_hint(db, "TABLE v")
    writer.execute("INSERT INTO t VALUES (2, 1); DROP TABLE former")
    assert counts(db) == db.rows("SELECT k, count(*), sum(x) FROM t GROUP BY k ORDER BY k")


@pytest.mark.parametrize(
    "edit", [("v_insert", "again"), (r"CREATE(.*)new.k, new.x", r"CREATE OR REPLACE\1new.x, new.k")]
)
def test_a_trigger_that_would_count_wrongly_makes_it_stale(db, recountable, edit):
    trigger = db.value("SELECT pg_get_triggerdef(oid) FROM pg_trigger WHERE tgname = 'v_insert'")
    db.execute(re.sub(*edit, trigger))
    with raises_sqlstate("55000"):
        db.execute("SELECT sc_repair('v')")
    follow_hint(db, "TABLE v")
    db.execute("INSERT INTO t VALUES (1, 2)")
    assert counts(db) == [(1, 3, 32, 20)]


def test_replacing_a_view_by_itself_changes_nothing(db, inserts_only):
    for view in "v", "v_query":
        db.execute(
            f"CREATE OR REPLACE VIEW {view} AS {db.value('SELECT pg_get_viewdef(%s)', [view])}"
        )
    assert counts(db) == [(1, 2, 30, 20)]


def test_an_hour_in_a_named_zone(db, installation):
    db.execute("CREATE TABLE t (at timestamptz); INSERT INTO t VALUES (now())")
    hour = "date_trunc('hour', at, 'Asia/Kolkata')"
    track = "CALL sc_track('v', $$SELECT {}, count(*) FROM t GROUP BY 1$$)".format
    if installation.version < 16:
        db.execute(track(hint_of(db, track(hour)).removeprefix("Write it as: ")))
    else:
        db.execute(track(hour))
    assert counts(db) == db.rows(f"SELECT {hour}, 1 FROM t")


def retype_history(db, query, old, values, new):
    db.execute(f"CREATE TABLE t (k {old}); INSERT INTO t VALUES {values}")
    db.execute("CALL sc_track('v', %s, true)", [query])
    db.execute(f"CREATE TABLE copied (k {new}); {SWAP}; CALL sc_retrack('v')")


@pytest.mark.parametrize(
    ("query", "old", "values", "new"),
    [
        ("SELECT k, count(*) FROM t GROUP BY k", "varchar(9)", "('abc'), ('abd')", "varchar(2)"),
        ("SELECT k, count(*) FROM t GROUP BY k", "numeric", "(1.1), (1.2)", "numeric(5, 0)"),
        ("SELECT k, count(*) FROM t GROUP BY k", "int", "(16777216), (16777217)", "real"),
        ("SELECT max(k) FROM t", "bigint", "(16777217)", "real"),
        ("SELECT max(k) FROM t", 'text COLLATE "C"', "('a'), ('B')", 'text COLLATE "und-x-icu"'),
    ],
)
def test_a_type_that_cannot_hold_the_history(db, query, old, values, new):
    if "icu" in new and not db.rows("SELECT FROM pg_collation WHERE collname = 'und-x-icu'"):
        pytest.skip("this PostgreSQL was built without ICU")
    with raises_sqlstate("0A000", "losing history"):
        retype_history(db, query, old, values, new)
    assert counts(db) == db.rows(f"{query} ORDER BY 1")


@pytest.mark.parametrize("new", ["varchar(3)", "varchar(20)", 'text COLLATE "C"'])
def test_a_type_that_can_hold_the_history(db, new):
    query = "SELECT k, count(*) FROM t GROUP BY k"
    retype_history(db, query, "varchar(9)", "('abc'), (NULL)", new)
    assert counts(db) == [("abc", 1), (None, 1)]


def test_history_is_kept_through_an_implicit_cast(db):
    db.execute("CREATE TABLE t (k varchar); INSERT INTO t VALUES ('a')")
    db.execute("CALL sc_track('v', 'SELECT max(k) FROM t', true)")
    db.execute("DELETE FROM t")
    db.execute("CALL sc_retrack('v', 'SELECT max(k), count(*) FROM t')")
    assert counts(db) == [("a", 1)]


def test_suspending_keeps_a_renamed_table_whose_name_was_reused(db, recountable):
    db.execute("ALTER TABLE t RENAME TO u; CREATE TABLE t (LIKE u INCLUDING ALL)")
    follow_hint(db, "ALTER TABLE u ALTER x TYPE bigint")
    db.execute("INSERT INTO u VALUES (1, 1); INSERT INTO t VALUES (2, 2)")
    assert counts(db) == [(1, 3, 31, 20)]


def test_a_move_is_announced(db, inserts_only):
    notices = []
    changer = db.connect()
    changer.add_notice_handler(lambda notice: notices.append(notice.message_primary))
    changer.execute("CALL sc_retrack('v')")
    changer.execute(f"{COPY}; {SWAP}; CALL sc_retrack('v')")
    assert [notice for notice in notices if "moves" in notice] == [
        'tracked count "v" moves to what is now table public.t'
    ]


def test_the_hint_covers_every_count_that_the_statement_touches(db, inserts_only):
    db.execute("CALL sc_track('by_key', 'SELECT k, count(*) FROM t GROUP BY k', true)")
    db.execute("CALL sc_track('in_all', 'SELECT sum(x) FROM t')")
    follow_hint(db, "ALTER TABLE t ALTER k TYPE bigint, ALTER x TYPE bigint")
    db.execute("INSERT INTO t VALUES (1, 1)")
    assert db.rows("SELECT * FROM v, by_key, in_all") == [(1, 3, 31, 20, 1, 3, 31)]


@pytest.mark.parametrize(
    "swap",
    [
        f"CREATE TABLE copied (x int, k int); INSERT INTO copied (k, x) TABLE t; {SWAP}",
        "ALTER TABLE t RENAME k TO former; ALTER TABLE t ADD k int; UPDATE t SET k = former",
    ],
    ids=["table", "column"],
)
def test_a_replaced_query_keeps_its_own_columns(db, inserts_only, swap):
    db.execute(f"BEGIN; {swap}; CREATE INDEX ON t (k, x); CREATE INDEX ON t (x, k)")
    db.execute(f"CREATE OR REPLACE VIEW v_query AS {QUERY}")
    db.execute("CALL sc_retrack('v'); COMMIT")
    db.execute("INSERT INTO t (k, x) VALUES (1, 30)")
    assert counts(db) == [(1, 3, 60, 30)]


@pytest.mark.parametrize(
    "change",
    [
        "SELECT sc_suspend('v'); ALTER TABLE t ALTER {} TYPE numeric",
        "CREATE TABLE copied (LIKE t); ALTER TABLE copied ALTER {} TYPE numeric; " + SWAP,
    ],
    ids=["suspended", "swapped"],
)
@pytest.mark.parametrize(
    ("column", "argument", "total"),
    [("c", "c", "0.8"), ("a", "coalesce(a + 1, b)", "2.8"), ("a", "coalesce(a, n::bigint)", "0.8")],
)
def test_a_cast_for_the_old_type_does_not_round_the_new(db, change, column, argument, total):
    query = f"SELECT sum({argument}) FROM t"
    db.execute("CREATE DOMAIN cents AS int; CREATE TABLE t (c cents, a int, b bigint, n numeric)")
    db.execute("CALL sc_track('v', %s)", [query])
    db.execute(change.format(column))
    with raises_sqlstate("42804", "cast from numeric to"):
        db.execute("CALL sc_retrack('v')")
    db.execute("CALL sc_retrack('v', %s)", [query])
    db.execute(f"INSERT INTO t ({column}) VALUES (0.4), (0.4)")
    assert db.value("SELECT sum::text FROM v") == total


def test_a_querys_own_casts_outlast_a_change_of_type(db):
    db.execute("CREATE TABLE t (k int, n numeric); INSERT INTO t VALUES (1, 1.6)")
    db.execute("CALL sc_track('v', 'SELECT k::text, sum(n::int + k) FROM t GROUP BY 1')")
    follow_hint(db, "ALTER TABLE t ALTER k TYPE bigint")
    assert counts(db) == [("1", 3)]


@pytest.mark.parametrize(("before", "after"), [("off", "on"), ("on", "off")])
def test_a_suspended_query_means_the_same_in_any_session(db, before, after):
    db.execute(r"CREATE TABLE t (s text); INSERT INTO t VALUES ('a\b')")
    db.execute("CALL sc_track('v', %s)", [r"SELECT count(*) FROM t WHERE s = 'a\b'"])
    db.execute(f"SET standard_conforming_strings = {before}; SELECT sc_suspend('v')")
    db.execute(f"SET standard_conforming_strings = {after}")
    db.execute("CALL sc_retrack('v')")
    assert counts(db) == [(1,)]


def test_a_refused_change_of_type_is_undone_by_a_savepoint(db):
    db.execute("CREATE DOMAIN cents AS int; CREATE TABLE t (k int, c cents)")
    db.execute("CALL sc_track('v', 'SELECT k, sum(c) FROM t GROUP BY k')")
    db.execute("BEGIN; SET LOCAL maintenance_work_mem = '1MB'")
    db.execute("INSERT INTO t SELECT k, 2 FROM generate_series(1, 30000) k; SAVEPOINT s")
    assert db.rows("SELECT FROM pg_ls_tmpdir()")
    db.execute("SELECT sc_suspend('v'); ALTER TABLE t ALTER c TYPE numeric")
    with raises_sqlstate("42804", "cast from numeric to"):
        db.execute("CALL sc_retrack('v')")
    db.execute("ROLLBACK TO s; INSERT INTO t VALUES (1, 1); COMMIT")
    assert db.rows("SELECT count(*), sum(sum) FROM v") == [(30000, 60001)]
