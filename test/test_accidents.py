"""Tools and settings that could lose counts unnoticed: drops, replica mode, and pg_repack."""

import pytest

from support import meanwhile, pgbench, raises_sqlstate

COUNTERS = """
    CREATE SCHEMA app; SET search_path = app, public;
    CREATE TABLE votes (k int PRIMARY KEY, n sc_count) PARTITION BY LIST (k);
    CREATE TABLE ones PARTITION OF votes FOR VALUES IN (1);
    CREATE TABLE rest PARTITION OF votes DEFAULT;
    SELECT sc_shard('votes'); INSERT INTO votes VALUES (1, 1);
    CREATE TABLE t (k int PRIMARY KEY); INSERT INTO t VALUES (1);
    CALL sc_track('present', 'SELECT count(*) FROM t');
    CALL sc_track('ever', 'SELECT count(*) FROM t', true)"""
IN_APP = {"search_path": "app,public"}
REPLICA = {"session_replication_role": "replica", "search_path": "app,public"}


def restore_of(db, new_database):
    restored = new_database(extension=False)
    restored.run("psql", "-Xq", "-vON_ERROR_STOP=1", input=db.run("pg_dump").stdout)
    return restored


@pytest.mark.parametrize(
    "statement",
    [
        "DROP VIEW votes",
        "DELETE FROM votes; INSERT INTO votes VALUES (2, 1); DROP VIEW votes",
        "CREATE SCHEMA views; ALTER VIEW votes SET SCHEMA views; DROP SCHEMA views CASCADE",
        "SET session_replication_role = replica; DROP VIEW votes",
        "DROP VIEW ever CASCADE",
        "DROP VIEW ever_query CASCADE",
        "DROP TABLE ever_state CASCADE",
        "DROP TABLE t CASCADE",
    ],
)
def test_counts_that_nobody_named_are_not_dropped(db, statement):
    db.execute(COUNTERS)
    dropper = db.connect(settings=IN_APP)
    with raises_sqlstate("2BP01", "its counts would be lost") as caught:
        dropper.execute(statement)
    assert db.rows("SELECT * FROM votes, ever") == [(1, 1, 1)]
    dropper.execute(caught.value.diag.message_hint.split("run: ")[1])
    gone = "votes" if "votes" in statement else "ever"
    assert db.rows("SELECT relname FROM pg_class WHERE relname ~ %s", [f"^{gone}"]) == []


def test_a_dropped_column_takes_only_a_count_that_can_be_recomputed(db, new_database):
    db.execute("""
        CREATE TABLE t (a int, b int); INSERT INTO t VALUES (1, 2);
        CALL sc_track('present', 'SELECT sum(a) FROM t');
        CALL sc_track('ever', 'SELECT sum(b) FROM t', true)""")
    for each in restore_of(db, new_database), db:
        with raises_sqlstate("2BP01", "view public.ever because"):
            each.execute("ALTER TABLE t DROP b CASCADE")
        each.execute("ALTER TABLE t DROP a CASCADE")
        assert each.rows("SELECT *, to_regclass('present_buckets') FROM ever") == [(2, None)]


@pytest.mark.parametrize(
    ("statement", "gone"),
    [
        ("DROP TABLE votes_buckets CASCADE", "votes"),
        ("DROP TABLE ones", "ones"),
        ("SELECT sc_untrack('ever')", "ever_buckets"),
        ("DROP TABLE ever_buckets CASCADE", "ever_state"),
        ("DROP SCHEMA app CASCADE", "votes_buckets"),
        ("DROP EXTENSION sharded_counter CASCADE", "sc_buckets"),
    ],
)
def test_counts_go_when_they_or_their_container_are_named(db, statement, gone):
    db.execute(f"{COUNTERS}; SELECT sc_increment('a')")
    db.connect(settings=IN_APP).execute(statement)
    assert db.value("SELECT to_regclass(%s)", [gone]) is None


def test_a_clean_restore_replaces_the_counts(db):
    db.execute("""
        CREATE TABLE v (k int PRIMARY KEY, n sc_count); SELECT sc_shard('v');
        CREATE TABLE t (k int); CALL sc_track('ever', 'SELECT count(*) FROM t', true)""")
    add = "INSERT INTO v VALUES (1, 5); SELECT sc_increment('a', 3); INSERT INTO t VALUES (1)"
    db.execute(add)
    dump = db.run("pg_dump", "--clean").stdout
    db.execute(add)
    db.run("psql", "-v", "ON_ERROR_STOP=1", input=dump)
    assert db.rows("SELECT n, sc_total('a'), count FROM v, ever") == [(5, 3, 1)]


def test_what_loses_nothing_is_allowed(db):
    db.execute(COUNTERS)
    dropper = db.connect(settings=IN_APP)
    for statement in [
        "CALL sc_retrack('ever')",
        "CALL sc_retrack('present')",
        "DROP VIEW present CASCADE",
        "DROP TABLE rest",
        "SELECT sc_add_column('votes', 'm', 'sc_max')",
        "ALTER TABLE votes_buckets DETACH PARTITION ones",
        "ALTER TABLE votes_buckets ATTACH PARTITION ones FOR VALUES IN (1)",
        "SELECT sc_unshard('votes')",
    ]:
        dropper.execute(statement)
    assert db.rows("SELECT n, count FROM votes, ever") == [(1, 1)]
    dropper.execute("CALL sc_track('again', 'SELECT count(*) FROM t')")
    dropper.execute("DELETE FROM ever; DELETE FROM votes; SELECT sc_shard('votes')")
    dropper.execute("DROP TABLE t CASCADE; DROP VIEW votes")
    assert db.rows("SELECT FROM pg_class WHERE relnamespace = 'app'::regnamespace") == []


@pytest.mark.parametrize("restored", [False, True])
def test_writes_to_a_view_count_in_replica_mode(db, new_database, restored):
    db.execute(COUNTERS)
    if restored:
        dumped, db = db, new_database(extension=False)
        for section in "pre-data", "data", "post-data":
            dump = dumped.run("pg_dump", f"--section={section}").stdout
            db.run("psql", "-Xq", "-vON_ERROR_STOP=1", input=dump)

    def fresh():
        return db.connect(settings=REPLICA)

    fresh().execute("INSERT INTO votes VALUES (1, 2)")
    fresh().execute("INSERT INTO sc_counters VALUES ('a', 4)")
    fresh().execute("INSERT INTO sc_stock VALUES ('a', 5)")
    with fresh().cursor().copy("COPY votes FROM STDIN") as copy:
        copy.write_row((1, 10))
    assert db.rows("SELECT n, sc_total('a'), sc_stock_left('a') FROM app.votes") == [(13, 4, 5)]
    for refused in "INSERT INTO present VALUES (1)", "UPDATE votes SET n = 0":
        with raises_sqlstate("0A000"):
            fresh().execute(refused)
    fresh().execute("DELETE FROM votes")
    assert db.rows("TABLE app.votes") == []


def test_only_the_owner_enables_only_our_triggers(db, owner):
    db.execute(COUNTERS)
    with raises_sqlstate("42501", "must be owner"):
        owner.execute("ALTER TABLE sc_counters ENABLE ALWAYS TRIGGER sc_write")
    with raises_sqlstate("42809"):
        db.execute("ALTER TABLE sc_counters ENABLE ALWAYS TRIGGER another")


def test_pg_repack_under_writes(new_server, need_extension):
    need_extension("pg_repack")
    db = new_server({"shared_preload_libraries": "sharded_counter"})
    db.execute(f"""{COUNTERS}; CREATE EXTENSION pg_repack; CREATE SEQUENCE ids START 2;
                   ALTER DATABASE postgres SET search_path = app, public;
                   CALL sc_create_index('votes', 'n DESC'); SELECT sc_stock_add('s', 1e6::int)""")
    script = r"""
        \set k random(1, 200)
        INSERT INTO votes VALUES (1, 1), (:k, 1);
        SELECT sc_increment('k' || :k);
        SELECT sc_increment_async('k' || :k);
        SELECT sc_stock_take('s');
        SELECT sc_quota_settle(reservation, 1)
        FROM sc_quota_reserve('q', 1e6::int, '1000 years', 1);
        INSERT INTO t VALUES (nextval('ids'));
    """
    compactor = db.connect()
    done, reports, _ = meanwhile(
        lambda: pgbench(db, script, clients=4, transactions=400),
        lambda: db.run("pg_repack", "--no-kill-backend", env={"PGAPPNAME": "pg_regress"}).stderr,
        lambda: compactor.execute("CALL sc_compact()"),
    )
    for table in "app.ones", "public.sc_buckets", "public.sc_quota_reservations":
        assert f'repacking table "{table}"' in reports[0]
    db.wait_until("SELECT pending_keys = 0 FROM sc_async_status")
    assert db.rows("""
        SELECT (SELECT sum(n) FROM votes), (SELECT sum(total) FROM sc_counters),
               sc_stock_left('s'), (SELECT used + reserved FROM sc_quotas),
               (TABLE present), (TABLE ever)""") == [
        (2 * done + 1, 2 * done, 10**6 - done, done, done + 1, done + 1)
    ]
    assert db.rows("SELECT problem FROM sc_health WHERE problem IS NOT NULL") == []
