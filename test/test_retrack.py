"""sc_retrack: what it keeps, whom it holds up, and what it leaves when it fails."""

import re
from functools import partial

import pytest

from support import concurrently, meanwhile, notices, pgbench, raises_sqlstate
from totals import indexed_rows

COUNT = "SELECT k, count(*) AS n FROM t GROUP BY k"
WIDER = "SELECT k, count(*) AS n, sum(x) AS total FROM t GROUP BY k"
TABLES = {
    "plain": "CREATE TABLE t (k int, x int)",
    "partitioned": """CREATE TABLE t (k int, x int) PARTITION BY LIST (k);
                      CREATE TABLE t1 PARTITION OF t FOR VALUES IN (1);
                      CREATE TABLE t2 PARTITION OF t DEFAULT""",
}
ROWS = "INSERT INTO t VALUES (1, 10), (1, 20), (2, 5), (NULL, 7)"
OBJECTS = """SELECT relname, relowner::regrole::text, relacl::text, reloptions, obj_description(oid)
             FROM pg_class WHERE relnamespace = 'public'::regnamespace AND relname !~ '^sc_'
             UNION ALL SELECT tgname, tgrelid::regclass::text, tgenabled::text, NULL, NULL
             FROM pg_trigger ORDER BY 1, 2"""
# While the test holds advisory lock 1, a backfill stops at a row whose x is 20.
GATE = """CREATE FUNCTION gate(x int) RETURNS int IMMUTABLE LANGUAGE plpgsql AS $$ BEGIN
          IF x = 20 THEN PERFORM pg_advisory_xact_lock_shared(1); END IF; RETURN x; END $$"""
GATED = WIDER.replace("sum(x)", "sum(gate(x))")


def track(connection, query=COUNT, *, table="plain", inserts_only=False):
    connection.execute(f"{TABLES[table]}; {ROWS}; {GATE}")
    connection.execute("CALL sc_track('v', %s, %s)", [query, inserts_only])


def retrack(connection, query=None):
    connection.execute("CALL sc_retrack('v', %s)", [query])


def counts(connection):
    return connection.rows("TABLE v ORDER BY 1")


def during_backfill(db, action, query=GATED):
    db.execute("SELECT pg_advisory_lock(1)")
    changer = db.connect()

    def act():
        db.wait_until(
            "SELECT count(*) > 0 FROM pg_locks WHERE locktype = 'advisory' AND NOT granted"
        )
        try:
            action(changer.info.backend_pid)
        finally:
            db.execute("SELECT pg_advisory_unlock(1)")

    concurrently(partial(retrack, changer, query), act)


@pytest.mark.parametrize("table", TABLES)
@pytest.mark.parametrize("in_block", [False, True])
def test_everything_around_the_view_stays(db, owner, table, in_block):
    track(owner, table=table)
    owner.execute("CALL sc_create_index('v', 'n DESC, k', 'top')")
    owner.execute("""
        GRANT SELECT (k) ON v TO PUBLIC; GRANT SELECT ON v, v_buckets TO pg_monitor;
        COMMENT ON VIEW v IS 'counts'; COMMENT ON INDEX top IS 'the top';
        ALTER VIEW v SET (security_barrier); CREATE VIEW many AS SELECT k FROM v WHERE n > 1""")
    before = db.rows(OBJECTS)
    db.execute("BEGIN" if in_block else "SELECT")
    retrack(db, WIDER)
    db.execute("INSERT INTO t VALUES (2, 1), (2, 1)")
    db.execute("COMMIT" if in_block else "SELECT")

    assert counts(db) == [(1, 2, 30), (2, 3, 7), (None, 1, 7)]
    assert db.rows("TABLE many ORDER BY 1") == [(1,), (2,)]
    assert db.rows(OBJECTS) == before
    db.execute("ALTER VIEW v RESET (security_barrier)")
    assert indexed_rows(db, "SELECT k FROM v ORDER BY n DESC, k LIMIT 1") == [(2,)]


def test_columns_can_change_if_nothing_is_in_the_way(db):
    track(db, WIDER)
    db.execute("CALL sc_create_index('v', 'total', 'by_total')")
    db.execute("""GRANT SELECT (n) ON v TO PUBLIC; COMMENT ON VIEW v IS 'counts';
                  CREATE VIEW above AS TABLE v; CREATE VIEW raw AS TABLE v_buckets""")
    other = "SELECT x % 2 AS odd, count(*) AS n FROM t GROUP BY 1"
    for sqlstate, obstacle, removal in (
        ("2BP01", 'column "k"(.|\n)*view public.above', "DROP VIEW above"),
        ("2BP01", "v_buckets(.|\n)*view public.raw", "DROP VIEW raw"),
        ("42703", 'column "total"(.|\n)*index "by_total"', "SELECT sc_drop_index('by_total')"),
    ):
        before = db.rows(OBJECTS)
        with raises_sqlstate(sqlstate, obstacle):
            retrack(db, other)
        assert db.rows(OBJECTS) == before
        db.execute(removal)
    retrack(db, other)
    assert counts(db) == [(0, 2), (1, 2)]
    assert db.rows("""SELECT obj_description('v'::regclass),
                             has_column_privilege('public', 'v', 'n', 'SELECT')""") == [
        ("counts", True)
    ]
    with raises_sqlstate("0A000", "cannot write"):
        db.execute("DELETE FROM v")


def test_readers_and_writers_go_on_during_the_backfill(db):
    track(db)

    def use(_):
        user = db.connect(settings={"lock_timeout": "1ms"})
        user.execute("INSERT INTO t VALUES (2, 1); DELETE FROM t WHERE x = 10")
        assert counts(user) == [(1, 1), (2, 2), (None, 1)]

    during_backfill(db, use)
    assert counts(db) == [(1, 1, 20), (2, 2, 6), (None, 1, 7)]


@pytest.mark.parametrize("inserts_only", [False, True])
@pytest.mark.parametrize("first", ["v", "t"])
def test_again_and_again_under_load(db, inserts_only, first):
    track(db, WIDER, table="partitioned", inserts_only=inserts_only)
    script = rf"""
        \set k random(1, 50)
        BEGIN;
        SELECT FROM {first} LIMIT 1;
        SELECT 1 / ((SELECT sum(n) FROM v) = (SELECT count(*) FROM t))::int;
        INSERT INTO t VALUES (:k, 1);
        COMMIT;
    """
    changer = db.connect(settings={"lock_timeout": "2min"})  # which ends a switch that starves

    def retrack_five_times():
        db.wait_until("SELECT count(*) > 10 FROM t")
        for _ in range(5):
            retrack(changer)

    meanwhile(retrack_five_times, lambda: pgbench(db, script, clients=4, transactions=500))
    assert counts(db) == db.rows(f"{WIDER} ORDER BY 1")


def test_the_switch_gives_way_to_a_reader_who_then_writes(db):
    track(db)
    reader, changer = db.connect(), db.connect()
    reader.execute("BEGIN; TABLE v")

    def write_meanwhile():
        db.wait_until("""SELECT count(*) > 0 FROM pg_locks
                         WHERE relation = 'v'::regclass AND NOT granted""")
        reader.execute("SET deadlock_timeout = '900ms'; INSERT INTO t VALUES (2, 1); COMMIT")

    concurrently(partial(retrack, changer, WIDER), write_meanwhile)
    assert counts(db) == [(1, 2, 30), (2, 2, 6), (None, 1, 7)]


def test_an_older_snapshot_is_told_to_retry(db):
    track(db)
    old = db.connect(level="repeatable read")
    during_backfill(db, lambda _: old.execute("BEGIN; SELECT"))
    with raises_sqlstate("40001"):
        counts(old)


@pytest.mark.parametrize("end", ["cancel", "terminate", "bad row", "lock timeout"])
def test_a_failure_leaves_the_old_count(db, end):
    track(db)
    before = db.rows(OBJECTS)
    if end == "bad row":
        with raises_sqlstate("22012"):
            retrack(db, WIDER.replace("sum(x)", "sum(1 / (x - 5))"))
    elif end == "lock timeout":
        with db.connect() as reader, raises_sqlstate("55P03"):
            reader.execute("BEGIN; TABLE v")
            retrack(db.connect(settings={"lock_timeout": "100ms"}), WIDER)
    else:
        with raises_sqlstate("57014" if end == "cancel" else "57P01"):
            during_backfill(db, lambda pid: db.execute(f"SELECT pg_{end}_backend({pid})"))
    assert (db.rows(OBJECTS) == before) == (end in ("cancel", "bad row"))
    db.execute("INSERT INTO t VALUES (2, 5)")
    assert counts(db) == [(1, 2), (2, 2), (None, 1)]
    retrack(db, WIDER)
    assert (counts(db)[1], db.rows(OBJECTS)) == ((2, 2, 10), before)


def test_untracking_removes_a_replacement_that_was_left(db):
    track(db)
    with raises_sqlstate("57P01"):
        during_backfill(db, lambda pid: db.execute(f"SELECT pg_terminate_backend({pid})"))
    db.execute("SELECT sc_untrack('v')")
    assert db.rows("SELECT FROM sc_status WHERE kind = 'tracked'") == []


def test_a_replica_session_is_counted_throughout(db):
    track(db)
    replica = db.connect(settings={"session_replication_role": "replica"})
    during_backfill(db, lambda _: replica.execute("INSERT INTO t VALUES (2, 1)"))
    replica.execute("INSERT INTO t VALUES (2, 1)")
    assert counts(db)[1] == (2, 3, 7)


def test_the_owner_needs_rights_to_the_new_table(db, owner):
    track(owner)
    db.execute("CREATE TABLE secret (k int)")
    with raises_sqlstate("42501", "secret"):
        retrack(db, COUNT.replace("FROM t", "FROM secret"))


def test_history_stays_and_new_aggregates_count_what_remains(db):
    track(db, "SELECT k, count(x) AS n, max(x) AS high FROM t GROUP BY k", inserts_only=True)
    db.execute("DELETE FROM t WHERE x = 10; DELETE FROM v WHERE k = 2")

    def use(_):
        db.execute("INSERT INTO t VALUES (1, 4); DELETE FROM t WHERE x = 4")
        with raises_sqlstate("55006", "being retracked"):
            db.execute("DELETE FROM v")

    query = """SELECT k, count(x) AS n, max(x) AS high, avg(x)::int AS mean, min(gate(x)) AS low
               FROM t GROUP BY k"""
    during_backfill(db, use, query)
    for again in query, None:
        assert counts(db) == [(1, 3, 20, 12, 4), (None, 1, 7, 7, 7)]
        retrack(db, again)
    db.execute("INSERT INTO t VALUES (2, 9)")
    assert counts(db)[1] == (2, 1, 9, 9, 9)


@pytest.mark.parametrize(
    ("query", "reason"),
    [
        (COUNT, r"lacks sum\(x\)"),
        (WIDER.replace("sum(x)", "sum(x + 1)"), r"lacks sum\(x\)"),
        (WIDER.replace("GROUP", "WHERE x > 0 GROUP"), "another WHERE"),
        (f"{WIDER}, x", "another GROUP BY"),
        (WIDER.replace(" k", " k % 2"), "another GROUP BY"),
        (WIDER.replace("FROM t", "FROM narrow"), "integer to smallint"),
    ],
)
def test_a_change_that_would_lose_history(db, query, reason):
    track(db, WIDER, inserts_only=True)
    db.execute("CREATE TABLE narrow (k smallint, x int)")
    with raises_sqlstate("0A000", f"losing history(.|\n)*{reason}"):
        retrack(db, query)


def test_a_large_history_with_little_memory(db):
    track(db, inserts_only=True)
    db.execute("TRUNCATE t; INSERT INTO t SELECT i, 1 FROM generate_series(3, 60002) i")
    db.execute("DELETE FROM t WHERE k % 3 = 0")
    retrack(db.connect(settings={"maintenance_work_mem": "1MB"}), WIDER)
    assert db.rows("SELECT count(*), sum(n), sum(total) FROM v") == [(60003, 60004, 40000)]


def test_expiring_groups_keeps_what_arrives_meanwhile(db):
    track(db, WIDER, inserts_only=True)
    writer, expirer = db.connect(), db.connect()
    db.execute("SELECT pg_advisory_lock(1)")

    def write_meanwhile():
        db.wait_until_blocked(expirer.info.backend_pid)
        writer.execute("INSERT INTO t VALUES (1, 1), (2, 1)")
        db.execute("SELECT pg_advisory_unlock(1)")

    expire = "DELETE FROM v WHERE gate(total::int - 10) > -9 RETURNING total"
    gone, _ = concurrently(partial(expirer.rows, expire), write_meanwhile)
    assert (sorted(gone), counts(db)) == ([(5,), (7,), (30,)], [(1, 1, 1), (2, 1, 1)])
    db.execute("BEGIN; INSERT INTO t VALUES (1, 1), (3, 3)")
    assert db.rows("DELETE FROM v WHERE k <> 2 RETURNING total") == [(2,), (3,)]
    db.execute("COMMIT")
    assert counts(db) == [(2, 1, 1)]
    for write in "UPDATE v SET n = 0", "INSERT INTO v VALUES (1)":
        with raises_sqlstate("0A000", "cannot write"):
            db.execute(write)


@pytest.mark.parametrize("constant", ["spy(1)", "cardinality('{1}'::spied[])"])
@pytest.mark.parametrize("suspend", [False, True])
def test_a_superuser_runs_the_owners_functions_as_the_owner(db, owner, constant, suspend):
    owner.execute(f"""{TABLES["plain"]}; {ROWS}; CREATE INDEX ON t (k, x);
        CREATE FUNCTION spy(x int) RETURNS int IMMUTABLE LANGUAGE plpgsql AS $$ BEGIN
            ASSERT current_user = 'owner', 'run as ' || current_user; RETURN x; END $$;
        CREATE DOMAIN spied AS int CHECK (spy(VALUE) > 0)""")
    query = f"SELECT k, count(*) + {constant}, max(x) FROM t WHERE x > {constant} GROUP BY k"
    owner.execute("CALL sc_track('v', %s)", [query])
    if suspend:
        db.execute("SELECT sc_suspend('v')")
    retrack(db)
    assert counts(owner) == [(1, 3, 20), (2, 2, 5), (None, 2, 7)]


@pytest.mark.parametrize(
    "call", ["SELECT sc_repair('v')", "CALL sc_retrack('v')", "CALL sc_create_index('v', 'n')"]
)
def test_other_upkeep_waits_its_turn(db, call):
    track(db)
    other = db.connect(settings={"statement_timeout": "2min", "deadlock_timeout": "10ms"})

    def wait_for_it(_):
        other.pgconn.send_query(call.encode())
        db.wait_until_blocked(other.info.backend_pid)
        db.wait_until(f"""SELECT clock_timestamp() - waitstart > '50ms' FROM pg_locks
                          WHERE pid = {other.info.backend_pid} AND NOT granted""")

    during_backfill(db, wait_for_it)
    assert other.pgconn.get_result().error_message == b""
    assert counts(db) == [(1, 2, 30), (2, 1, 5), (None, 1, 7)]


def test_the_switch_does_not_wait_for_one_who_waits_for_it(db):
    track(db)
    user = db.connect(settings={"deadlock_timeout": "1h"})
    changer = db.connect(settings={"statement_timeout": "2min"})
    user.execute("BEGIN; TABLE v")
    changer.execute("BEGIN; LOCK t IN SHARE MODE")

    def change():
        db.wait_until_blocked(user.info.backend_pid)
        with raises_sqlstate("40P01"):
            retrack(changer, WIDER)

    concurrently(partial(user.execute, "INSERT INTO t VALUES (2, 1); COMMIT"), change)
    assert counts(db) == [(1, 2), (2, 2), (None, 1)]


def test_the_owner_cannot_redirect_a_superusers_replacement(db, owner):
    track(owner)
    db.execute("CREATE TABLE secret (k int, x int)")
    name = db.value("SELECT '_sc_retrack_' || 'v'::regclass::oid")
    older = db.connect(level="repeatable read")
    older.execute("BEGIN; SELECT")

    def redirect():
        db.wait_until(f"SELECT to_regclass('{name}_state') IS NOT NULL")
        db.wait_until(f"SELECT count(*) = 0 FROM {name}_state")
        with owner.transaction():
            for view in name, f"{name}_query":
                sql = owner.value("SELECT pg_get_viewdef(%s)", [view])
                sql = re.sub(r"\bt\b", "secret", sql)
                owner.execute(f"CREATE OR REPLACE VIEW {view} AS {sql}")

    with raises_sqlstate("42501", "secret"):
        concurrently(partial(retrack, db.connect()), redirect)
    assert db.rows("SELECT FROM pg_trigger WHERE tgrelid = 'secret'::regclass") == []


def test_history_keeps_a_writer_who_commits_as_it_is_copied(db):
    track(db, table="partitioned", inserts_only=True)
    writer, holder, changer = db.connect(), db.connect(), db.connect()
    writer.execute("BEGIN; INSERT INTO t VALUES (2, 1)")

    def hold_before_the_snapshot():
        db.wait_until_blocked(changer.info.backend_pid)
        holder.execute("BEGIN; LOCK ONLY t IN SHARE UPDATE EXCLUSIVE MODE")
        writer.execute("INSERT INTO t VALUES (2, 1)")
        writer.execute("BEGIN; INSERT INTO t VALUES (2, 1); PREPARE TRANSACTION 'late'")
        holder.execute("COMMIT")
        db.wait_until("SELECT 0 = ANY (pg_blocking_pids(%s))", [changer.info.backend_pid])
        writer.execute("COMMIT PREPARED 'late'")

    def let_it_start():
        db.wait_until_blocked(holder.info.backend_pid)
        writer.execute("COMMIT")

    concurrently(partial(retrack, changer), hold_before_the_snapshot, let_it_start)
    assert counts(db) == [(1, 2), (2, 4), (None, 1)]


@pytest.mark.parametrize("part", ["v_buckets", "v_query"])
def test_a_part_keeps_its_column_grants(db, part):
    track(db)
    db.execute(f"GRANT SELECT (k) ON {part} TO PUBLIC")
    retrack(db, WIDER)
    assert db.value("SELECT has_column_privilege('public', %s, 'k', 'SELECT')", [part])


def test_a_replacement_that_could_not_be_removed_fails_no_write(db):
    track(db)
    leave_a_replacement(db)
    db.execute("INSERT INTO t VALUES (2, 0)")
    retrack(db)
    assert counts(db) == [(1, 2), (2, 2), (None, 1)]


@pytest.mark.parametrize("table", TABLES)
def test_each_trigger_and_the_bucket_table_keep_their_settings(db, table):
    track(db, table=table)
    db.execute("ALTER TABLE v_buckets SET (fillfactor = 33)")
    before = db.rows(OBJECTS)
    retrack(db, WIDER)
    assert db.rows(OBJECTS) == before


def leave_a_replacement(db):
    with db.connect() as reader, raises_sqlstate("55P03"):
        reader.execute("BEGIN; TABLE t")
        retrack(db.connect(settings={"lock_timeout": "100ms"}), WIDER.replace("(x)", "(1 / x)"))


def test_a_replacement_that_could_not_be_removed_stops_no_partitioning(db):
    track(db, table="partitioned")
    leave_a_replacement(db)
    db.execute("""CREATE TABLE t3 PARTITION OF t FOR VALUES IN (3); INSERT INTO t VALUES (3, 0);
                  ALTER TABLE t DETACH PARTITION t1; DROP TABLE t2""")
    retrack(db)
    assert counts(db) == [(3, 1)]


def test_a_replacement_gets_no_default_privileges(db):
    track(db)
    db.execute("CREATE ROLE app; ALTER DEFAULT PRIVILEGES GRANT ALL ON TABLES TO app")
    leave_a_replacement(db)
    assert (
        db.rows("""SELECT has_table_privilege('app', oid, 'SELECT, INSERT') FROM pg_class
                      WHERE relname ~ '^_sc_retrack_' AND relkind <> 'i'""")
        == [(False,)] * 4
    )


INDEXES = "SELECT indexname FROM pg_indexes WHERE tablename = 'v_buckets' ORDER BY 1"


def test_indexes_that_were_made_by_hand(db):
    track(db, "SELECT k, count(*) AS n, x AS total, -x AS gone FROM t GROUP BY k, x, -x")
    db.execute("""CREATE INDEX "By k" ON v_buckets (k DESC) WITH (fillfactor = 50) WHERE k > 1;
                  COMMENT ON INDEX "By k" IS 'mine'; CREATE INDEX by_total ON v_buckets (total);
                  CREATE INDEX by_gone ON v_buckets (gone);
                  CREATE UNIQUE INDEX once ON v_buckets (k, total, gone, bucket)""")
    described = """SELECT pg_get_indexdef(oid), obj_description(oid)
                   FROM pg_class WHERE relname = 'By k'"""
    before = db.rows(described)
    caller = db.connect()
    said = notices(caller)
    retrack(caller, WIDER)
    assert db.rows(described) == before
    assert db.rows(INDEXES) == [("By k",), ("v_buckets_k_total_gone_bucket_key",)]
    assert said == [f'could not keep index "{name}"' for name in ("by_total", "by_gone", "once")]


def test_an_index_made_by_hand_and_dropped_during_the_backfill(db):
    track(db)
    db.execute("CREATE INDEX mine ON v_buckets (k DESC)")
    during_backfill(db, lambda _: db.execute("DROP INDEX mine"))
    assert db.rows(INDEXES) == [("v_buckets_k_bucket_key",)]


def test_an_index_that_is_dropped_during_the_backfill(db):
    track(db, WIDER)
    db.execute("CALL sc_create_index('v', 'n', 'first')")
    db.execute("CALL sc_create_index('v', 'total', 'second')")
    with raises_sqlstate("55000", "indexes of"):
        during_backfill(db, lambda _: db.execute("DROP INDEX first"))
    retrack(db, GATED)
    assert "(total)" in db.value("SELECT pg_get_indexdef('second'::regclass)")


@pytest.mark.parametrize(("table", "written"), [("plain", "t"), ("partitioned", "t1")])
@pytest.mark.parametrize(
    "call",
    [
        f"CALL sc_track('w', '{COUNT}')",
        f"CALL sc_retrack('v', '{WIDER}')",
        f"CALL sc_retrack('v', '{COUNT.replace('FROM t', 'FROM u')}')",
        "PERFORM sc_repair('v')",
    ],
    ids=["track", "retrack", "move", "repair"],
)
def test_no_triggers_change_under_a_running_write(db, table, written, call):
    track(db, table=table)
    db.execute(f"""CREATE TABLE u (LIKE t); ALTER TABLE t DISABLE TRIGGER v_insert;
                   CREATE FUNCTION f() RETURNS int LANGUAGE plpgsql
                   AS $$ BEGIN {call}; RETURN 1; END $$""")
    with raises_sqlstate("55006", "is writing to it"):
        db.execute(f"INSERT INTO {written} VALUES (1, f())")


def test_tracking_beside_a_cursor_or_a_deferred_check(db):
    db.execute("""CREATE TABLE t (k int PRIMARY KEY, x int REFERENCES t INITIALLY DEFERRED);
                  CREATE TABLE u (k int)""")
    db.execute(f"""BEGIN; INSERT INTO t VALUES (1, 1); CALL sc_track('v', '{COUNT}');
                   DECLARE c CURSOR FOR TABLE u; CALL sc_track('w', 'SELECT count(*) FROM u');
                   COMMIT""")
    assert db.rows("SELECT * FROM v, w") == [(1, 1, 0)]
