"""What the extension and the edition in SQL both promise.  Every test runs on each."""

import datetime
import random
import time
from decimal import Decimal
from functools import partial

import psycopg
import pytest

from editions import ROLES, SCHEMA, USAGE, database_with, impatient, locks_held
from support import concurrently, meanwhile, notices, pgbench, raises_sqlstate

MANY = 40  # more increments than the edition in SQL makes in place


@pytest.fixture(params=["extension", "sql"])
def db(request, new_database, cluster):
    cluster.psql(ROLES)
    return database_with(request.param, new_database)


@pytest.fixture
def keeper(db):
    return db.connect(user="keeper")


def totals(connection):
    return dict(connection.rows("SELECT key, total FROM sc_counters"))


def finishing(db, blocked, statement, release):
    """Runs a statement, which must wait until release() is called, and returns its rows."""

    def let_go():
        db.wait_until_blocked(blocked.info.backend_pid)
        release()

    return concurrently(partial(blocked.rows, statement), let_go)[0]


def test_named_counters(keeper):
    keeper.execute("SELECT sc_increment('a'), sc_increment(delta => 41, key => 'a')")
    keeper.execute("INSERT INTO sc_counters (key) VALUES ('b'), ('b'), ('B'), ('')")
    with keeper.cursor().copy("COPY sc_counters (key, total) FROM STDIN") as copy:
        copy.write("b\t-7\n")
    assert keeper.rows("SELECT key, total FROM sc_counters ORDER BY key") == [
        ("", 1), ("B", 1), ("a", 42), ("b", -5)
    ]  # fmt: skip
    assert keeper.rows("SELECT sc_total('a'), sc_total('unknown')") == [(42, 0)]
    assert keeper.value("SELECT bool_and(last_seen <= now()) FROM sc_counters")
    assert keeper.rows("SELECT sc_reset('a'), sc_reset('a'), sc_reset('unknown')") == [(42, 0, 0)]
    assert keeper.rows("SELECT sc_set('b', 9), sc_set('b', 8), sc_set('c', 0)") == [(-5, 9, 0)]
    assert keeper.rows("DELETE FROM sc_counters WHERE total = 1 RETURNING total") == [(1,), (1,)]
    assert totals(keeper) == {"b": 8, "c": 0}


def test_a_transaction_agrees_with_a_ledger(db, level):
    connection, draw = db.connect(user="keeper", level=level), random.Random(1)
    ledger = {}
    for ending in ("COMMIT", "ROLLBACK", "COMMIT"):
        connection.execute("BEGIN; SAVEPOINT s")
        before, saved = dict(ledger), dict(ledger)
        for step in draw.choices(["add", "set", "reset", "save", "undo"], [12, 1, 1, 2, 1], k=90):
            key, n = draw.choice("abc"), draw.randint(-9, 99)
            if step == "add":
                connection.execute("SELECT sc_increment(%s, %s)", [key, n])
                ledger[key] = ledger.get(key, 0) + n
            elif step == "set":
                assert connection.value("SELECT sc_set(%s, %s)", [key, n]) == ledger.get(key, 0)
                ledger[key] = n
            elif step == "reset":
                assert connection.value("SELECT sc_reset(%s)", [key]) == ledger.pop(key, 0)
            elif step == "save":
                connection.execute("SAVEPOINT s")
                saved = dict(ledger)
            else:
                connection.execute("ROLLBACK TO s")
                ledger = dict(saved)
            assert totals(connection) == ledger
        connection.execute(ending)
        ledger = ledger if ending == "COMMIT" else before
        assert totals(db) == ledger


def test_errors(keeper):
    keeper.execute(f"""{USAGE}; SELECT sc_increment('k', 5); CREATE TABLE plain (k int);
        CREATE TABLE strict (k int PRIMARY KEY CHECK (k > 0), n sc_count NOT NULL)
            PARTITION BY RANGE (k);
        CREATE TABLE low PARTITION OF strict FOR VALUES FROM (-9) TO (9);
        SELECT sc_shard('strict')""")
    long = "repeat('k', 2001)"
    for statement, sqlstate, message in [
        ("SELECT sc_increment(NULL)", "22004", "key must not be null"),
        ("SELECT sc_increment('k', NULL)", "22004", "delta must not be null"),
        ("SELECT sc_total(NULL)", "22004", "key must not be null"),
        ("SELECT sc_reset(NULL)", "22004", "key must not be null"),
        ("SELECT sc_set('k', NULL)", "22004", "total must not be null"),
        ("SELECT sc_set(NULL::usage)", "22004", "row must not be null"),
        ("SELECT sc_shard(NULL)", "22004", "counters must not be null"),
        ("INSERT INTO sc_counters VALUES ('k', 1), ('k', NULL)", "22004", 'column "total" of'),
        ("INSERT INTO usage VALUES ('a', NULL)", "22004", 'column "day" of counter "usage"'),
        ("SELECT sc_set((1, NULL)::strict)", "22004", 'column "n" of counter "strict"'),
        (f"SELECT sc_increment({long})", "54000", 'too long for counter "sc_counters"'),
        (f"SELECT sc_total({long})", "54000", "too long"),
        (f"SELECT sc_reset({long})", "54000", "too long"),
        (f"SELECT sc_set({long}, 1)", "54000", "too long"),
        ("INSERT INTO usage VALUES (repeat('k', 1997), 1)", "54000", "too long"),
        ("INSERT INTO strict VALUES (-1, 1)", "23514", "violates check constraint"),
        ("INSERT INTO strict VALUES (10, 1)", "23514", "no partition"),
        ("SELECT sc_set((10, 1)::strict)", "23514", "no partition"),
        ("SELECT sc_increment('k', 9223372036854775807)", "22003", "range"),
        ("UPDATE sc_counters SET total = 0 WHERE false", "0A000", "cannot update counter"),
        ("INSERT INTO usage VALUES ('a', 1) ON CONFLICT DO NOTHING", "0A000", "ON CONFLICT"),
        ("SELECT FROM sc_counters FOR UPDATE", "0A000", None),
        ("SELECT sc_set(ROW('a', 1))", "42809", "record is not the row type of a counter"),
        ("SELECT sc_set(7)", "42809", "integer is not the row type of a counter"),
        ("SELECT sc_set(ROW(1)::plain)", "42809", '"plain" is not a counter'),
        ("CALL sc_compact('plain')", "42809", '"plain" is not a counter'),
        ("SELECT sc_shard('usage')", "42809", "already part of a counter"),
        ("SELECT sc_shard('usage_buckets')", "42809", "already part of a counter"),
    ]:
        with raises_sqlstate(sqlstate, message):
            keeper.execute(statement)
    keeper.execute("INSERT INTO usage VALUES (repeat('k', 1996), 1)")
    keeper.execute("SET default_transaction_read_only = on")
    for call in ("sc_increment('k')", "sc_reset('k')", "sc_set('k', 1)"):
        with raises_sqlstate("25006"):
            keeper.execute(f"SELECT {call}")
    assert totals(keeper) == {"k": 5}


def test_privileges_are_those_on_the_view(db, keeper):
    keeper.execute(USAGE)
    app = db.connect(user="app")
    needs = {
        "SELECT sc_total('k')": {"SELECT"},
        "TABLE usage": {"SELECT"},
        "SELECT sc_increment('k')": {"INSERT"},
        "INSERT INTO usage VALUES ('a', 1)": {"INSERT"},
        "SELECT sc_reset('k')": {"DELETE"},
        "DELETE FROM usage": {"DELETE"},
        "CALL sc_compact('usage')": {"DELETE"},
        "SELECT sc_set('k', 1)": {"INSERT", "DELETE"},
        "SELECT sc_set(('a', 1, 1, 1, NULL)::usage)": {"INSERT", "DELETE"},
        "TABLE sc_buckets": {"never"},
        "TABLE usage_buckets": {"never"},
    }
    for granted in (["UPDATE"], ["SELECT"], ["INSERT"], ["DELETE"], ["INSERT", "DELETE"]):
        keeper.execute(f"""REVOKE ALL ON sc_counters, usage FROM app;
                           GRANT {", ".join(granted)} ON sc_counters, usage TO app""")
        for statement, needed in needs.items():
            if needed <= set(granted):
                app.execute(statement)
            else:
                with raises_sqlstate("42501"):
                    app.execute(statement)

    # It is the current role that counts, and not the session's.
    keeper.execute("""REVOKE ALL ON sc_counters FROM app; SELECT sc_set('k', 3);
        CREATE FUNCTION take() RETURNS bigint SECURITY DEFINER RETURN sc_reset('k');
        CREATE TABLE mine (k int PRIMARY KEY, n sc_count); GRANT ALL ON mine TO app""")
    assert app.value("SELECT take()") == 3
    with raises_sqlstate("42501", "must be owner"):
        app.execute("SELECT sc_shard('mine')")


def test_each_type_merges_as_its_aggregate(keeper):
    keeper.execute("""
        CREATE TABLE events AS
        SELECT i % 7 AS k, nullif(i % 5, 0) AS n, CASE WHEN i % 7 > 0 THEN i / 8.0 END AS x,
               '2030-01-01'::timestamptz + nullif(i % 11, 3) * interval '1 hour' AS at
        FROM generate_series(1, 200) i UNION ALL VALUES (1, 1, 'NaN'::numeric, NULL::timestamptz);
        CREATE TABLE t (n sc_count, s sc_sum, lo sc_min, k int PRIMARY KEY, hi sc_max,
                        first sc_earliest, last sc_latest);
        SELECT sc_shard('t')""")
    for part in range(3):
        keeper.execute(f"""INSERT INTO t SELECT n, x, x, k, x, at, at FROM events
                           WHERE coalesce(n, 0) % 3 = {part} ORDER BY at""")
    columns = "sum(n), sum(x), min(x), {}, max(x), min(at), max(at)"
    wanted = keeper.rows(f"SELECT ({columns.format('k')})::text FROM events GROUP BY k ORDER BY k")
    assert keeper.rows("SELECT t::text FROM t ORDER BY k") == wanted
    keeper.execute("CALL sc_compact('t')")
    assert keeper.value("SELECT count(*) FROM t_buckets") == 7
    assert keeper.value("""SELECT (sc_merge(n), sc_merge(s), sc_merge(lo), 0, sc_merge(hi),
                                   sc_merge(first), sc_merge(last))::text FROM t""") == (
        keeper.value(f"SELECT ({columns.format(0)})::text FROM events")
    )
    assert sorted(keeper.rows("DELETE FROM t RETURNING t::text")) == sorted(wanted)
    assert keeper.rows("TABLE t_buckets") == []


def test_set_replaces_every_column(keeper):
    keeper.execute(f"{USAGE}; INSERT INTO usage VALUES ('a', 1, 5, 5, now()), ('a', 2, 6, 6, NULL)")
    keeper.execute("SELECT sc_set(ROW('a', 1, 2, NULL, NULL)::usage)")
    keeper.execute("SELECT sc_set((tenant, day + 1, calls * 2, cost, seen)::usage) FROM usage")
    keeper.execute("INSERT INTO usage VALUES ('a', 3)")
    assert keeper.rows("TABLE usage ORDER BY day") == [
        ("a", 1, 2, None, None), ("a", 2, 4, None, None), ("a", 3, 13, 6, None)
    ]  # fmt: skip


@pytest.mark.parametrize(
    ("key", "same", "other"),
    [
        ("numeric", ["1.0", "1.00"], "2"),
        ("public.citext", ["a", "A"], "b"),
        ("interval", ["1 day", "24 hours"], "1 hour"),
        ("bit(2)", ["01", "01"], "10"),  # has no hash
        ("int[]", ["{1}", "{ 1 }"], "{1,2}"),
    ],
)
def test_equal_values_are_one_key(db, keeper, need_extension, key, same, other):
    if "citext" in key:
        need_extension("citext")
        db.execute("CREATE EXTENSION citext SCHEMA public")
    keeper.execute(f"CREATE TABLE t (k {key} PRIMARY KEY, n sc_count); SELECT sc_shard('t')")
    keeper.execute(f"BEGIN; INSERT INTO t VALUES ('{same[0]}', 1)")
    impatient(db).execute(f"INSERT INTO t VALUES ('{same[1]}', 2), ('{other}', 10)")
    keeper.execute("COMMIT")
    assert keeper.rows("SELECT n FROM t ORDER BY n") == [(3,), (10,)]
    assert keeper.rows("DELETE FROM t WHERE n = 3 RETURNING n") == [(3,)]
    assert keeper.rows("SELECT n FROM t_buckets") == [(10,)]


def test_names_stay_text(keeper):
    name = '"{table} $$ %s \'; --"'
    columns = ["r", "t", "found", "bucket", '"{quote} $body$ ""%I\\"', "removed", "merged", '"new"']
    keeper.execute(f"""CREATE TABLE {name} (r int, t text, dropped int,
        {" sc_count, ".join(columns[2:])} sc_max, PRIMARY KEY (t, r));
        ALTER TABLE {name} DROP dropped""")
    keeper.execute("SELECT sc_shard(%s)", [name])
    keeper.execute(f"INSERT INTO {name} SELECT 1, 'a', 1, 2, 3, 4, 5, generate_series(1, {MANY})")
    keeper.execute(f"SELECT sc_set((2, 'a', 0, 0, 0, 0, 0, 0)::{name})")
    keeper.execute("CALL sc_compact()")
    assert keeper.rows(f"DELETE FROM {name} WHERE r = 1 RETURNING {', '.join(columns)}") == [
        (1, "a", 40, 80, 120, 160, 200, 40)
    ]
    longest = "é" * 31
    keeper.execute(f"""CREATE TABLE {longest} (k int PRIMARY KEY, n sc_count);
        SELECT sc_shard('{longest}'); SELECT sc_set((1, 2)::{longest})""")
    assert keeper.rows(f"TABLE {longest}") == [(1, 2)]


def test_sharding_carries_everything_over(db, keeper):
    db.execute(f"GRANT CREATE ON SCHEMA {SCHEMA} TO app")
    app = db.connect(user="app")
    app.execute("""
        CREATE TABLE t (k serial, day int DEFAULT 7, n sc_count DEFAULT 3,
                        CONSTRAINT the_key PRIMARY KEY (day, k) WITH (fillfactor = 70));
        CREATE INDEX ON t (k); CREATE TABLE t_buckets (); INSERT INTO t DEFAULT VALUES;
        ALTER TABLE t REPLICA IDENTITY USING INDEX the_key;
        COMMENT ON TABLE t IS 'it''s'; COMMENT ON COLUMN t.n IS 'how many';
        GRANT INSERT ON t TO keeper WITH GRANT OPTION; GRANT SELECT (n) ON t TO PUBLIC""")
    looks = """SELECT relowner::regrole::text, obj_description(oid), col_description(oid, 3),
                      relacl::text, (SELECT array_agg(attacl::text) FROM pg_attribute
                                     WHERE attrelid = oid AND attnum > 0)
               FROM pg_class WHERE oid = 't'::regclass"""
    before = db.rows(looks)
    db.execute("ALTER DEFAULT PRIVILEGES GRANT ALL ON TABLES TO PUBLIC; SELECT sc_shard('t')")
    assert db.rows(looks) == before
    keeper.execute("INSERT INTO t (k) VALUES (1)")
    app.execute("INSERT INTO t DEFAULT VALUES; SELECT sc_set((9, 9, 9)::t)")
    assert app.rows("TABLE t ORDER BY k") == [(1, 7, 6), (2, 7, 3), (9, 9, 9)]
    assert db.rows("""SELECT pg_get_indexdef(indexrelid) ~ 'day, k, bucket. WITH .fillfactor',
                             relname, relreplident, reloptions
                      FROM pg_index JOIN pg_class ON oid = indrelid
                      WHERE indexrelid = 'the_key'::regclass""") == [
        (True, "t_buckets1", "d", ["vacuum_truncate=off"])
    ]
    with raises_sqlstate("42501"):
        keeper.execute("SELECT n FROM t_buckets1")


def test_what_cannot_be_sharded(keeper):
    table = "CREATE TABLE t (k int PRIMARY KEY, n sc_count)"
    by_k = "PARTITION BY LIST (k)"
    trigger = "EXECUTE FUNCTION suppress_redundant_updates_trigger()"
    for setup, sqlstate in [
        ("CREATE TABLE t (k int, n sc_count)", "42P16"),
        ("CREATE TABLE t (k int PRIMARY KEY)", "42P16"),
        ("CREATE TABLE t (k int PRIMARY KEY, n sc_count, m bigint)", "42804"),
        ("CREATE VIEW t AS SELECT 1", "42809"),
        (f"CREATE TABLE p (k int) {by_k}; CREATE TABLE t PARTITION OF p DEFAULT", "42809"),
        (table.replace("TABLE", "TEMP TABLE"), "0A000"),
        (table.replace("KEY", "KEY DEFERRABLE"), "0A000"),
        (table.replace("KEY", "KEY GENERATED ALWAYS AS IDENTITY"), "0A000"),
        (table.replace("sc_count", "sc_count GENERATED ALWAYS AS (k) STORED"), "0A000"),
        (table.replace("sc_count", "sc_count CHECK (n >= 0)"), "0A000"),
        (table.replace("sc_count", "sc_count UNIQUE"), "0A000"),
        (f"{table}; CREATE UNIQUE INDEX ON t (abs(k))", "0A000"),
        (f"{table}; CREATE INDEX ON t (k) WHERE n > 0", "0A000"),
        (f"{table}; CREATE TABLE child (k int REFERENCES t)", "0A000"),
        (f"{table}; CREATE TABLE child () INHERITS (t)", "0A000"),
        (f"{table}; CREATE TRIGGER x BEFORE UPDATE ON t FOR EACH ROW {trigger}", "0A000"),
        (f"{table}; CREATE RULE x AS ON DELETE TO t DO INSTEAD NOTHING", "0A000"),
        (f"{table} {by_k}; CREATE TABLE p PARTITION OF t (CHECK (n > 0)) DEFAULT", "0A000"),
        (f"{table}; CREATE VIEW v AS TABLE t", "2BP01"),
        (f"{table}; CREATE FUNCTION f(t) RETURNS int RETURN 1", "2BP01"),
    ]:  # fmt: skip
        keeper.execute(f"BEGIN; {setup}; SAVEPOINT s")
        with raises_sqlstate(sqlstate) as caught:
            keeper.execute("SELECT sc_shard('t')")
        _, is_remedy, remedy = (caught.value.diag.message_hint or "").partition("without it, run: ")
        if is_remedy and "DEFERRABLE" not in setup:
            keeper.execute(f"ROLLBACK TO s; {remedy} SELECT sc_shard('t')")
        keeper.execute("ROLLBACK")


def test_partitions(keeper):
    keeper.execute("""
        CREATE TABLE t (k int PRIMARY KEY, n sc_count) PARTITION BY RANGE (k);
        CREATE TABLE low (n sc_count, k int NOT NULL);
        ALTER TABLE t ATTACH PARTITION low FOR VALUES FROM (0) TO (2);
        SELECT sc_shard('t'); CREATE TABLE high PARTITION OF t_buckets DEFAULT""")
    keeper.execute(f"INSERT INTO t SELECT i % 4, 1 FROM generate_series(1, 4 * {MANY}) i")
    keeper.execute("SELECT sc_set((3, 7)::t)")
    assert sorted(keeper.rows("DELETE FROM t WHERE k IN (1, 2) RETURNING *")) == [(1, 40), (2, 40)]
    keeper.execute("CALL sc_compact('t')")
    assert keeper.rows("SELECT k, n FROM t_buckets ORDER BY k") == [(0, 40), (3, 7)]
    keeper.execute("ALTER TABLE t_buckets DETACH PARTITION low")
    assert keeper.rows("TABLE t") == [(3, 7)]
    keeper.execute("ALTER TABLE t_buckets ATTACH PARTITION low FOR VALUES FROM (0) TO (2)")
    assert keeper.rows("TABLE t ORDER BY k") == [(0, 40), (3, 7)]


def test_only_a_drop_of_the_bucket_table_takes_the_counts(keeper):
    keeper.execute(f"{USAGE}; INSERT INTO usage VALUES ('a', 1)")
    with raises_sqlstate("2BP01"):
        keeper.execute("DROP VIEW usage")
    keeper.execute("ALTER VIEW usage RENAME TO old; ALTER VIEW old RENAME calls TO n")
    keeper.execute("INSERT INTO old VALUES ('a', 1)")
    assert keeper.value("DELETE FROM old RETURNING n") == 2
    keeper.execute(f"DROP TABLE usage_buckets CASCADE; {USAGE}; INSERT INTO usage VALUES ('b', 1)")
    assert keeper.rows("SELECT tenant, calls FROM usage_buckets") == [("b", 1)]


def test_a_join_reads_only_its_keys(keeper):
    keeper.execute("""INSERT INTO sc_buckets SELECT i, i % 2, 1 FROM generate_series(1, 20000) i;
                      CREATE TABLE wanted AS SELECT '7'::text COLLATE "C" AS key""")
    keeper.execute("ANALYZE sc_buckets, wanted")
    query = "SELECT total FROM wanted JOIN sc_counters USING (key)"
    assert keeper.value(query) == 1
    (plan,) = keeper.value(f"EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON) {query}")
    assert plan["Plan"]["Shared Hit Blocks"] + plan["Plan"]["Shared Read Blocks"] < 30


def test_plans_from_a_time_of_one_key_scan_no_table(keeper):
    keeper.execute("""ALTER TABLE sc_buckets SET (autovacuum_enabled = off);
        INSERT INTO sc_buckets SELECT 'hot', i, 1 FROM generate_series(0, 31) i""")
    keeper.execute("ANALYZE sc_buckets")
    for _ in range(10):
        keeper.execute("""SELECT sc_increment('a'); SELECT sc_total('a');
                          DELETE FROM sc_counters WHERE key = 'a'""")
    keeper.execute("INSERT INTO sc_buckets SELECT i, 0, 1 FROM generate_series(1, 3000) i")
    scans = "SELECT seq_scan FROM pg_stat_xact_user_tables WHERE relname = 'sc_buckets'"
    for statement, result in [
        ("SELECT sum(total) FROM sc_counters", 3032),
        ("SELECT sum(sc_total(i::text)) FROM generate_series(1, 100) i", 100),
        ("DELETE FROM sc_counters WHERE length(key) = 2 RETURNING total", 1),
    ]:
        keeper.execute("BEGIN")
        before = keeper.value(scans)
        assert keeper.rows(statement)[0] == (result,)
        assert keeper.value(scans) - before <= 1, statement
        keeper.execute("COMMIT")


def test_increments_never_wait(db, keeper, level):
    keeper.execute(
        "SELECT sc_increment(key, 100) FROM unnest('{x, reset, set, deleted}'::text[]) key"
    )
    keeper.execute("INSERT INTO sc_buckets VALUES ('wide', 0, 50), ('wide', 1, 50)")
    many = f"SELECT sc_increment('x') FROM generate_series(1, {MANY})"
    holders = [
        "SELECT sc_increment('x'), sc_increment('new')",
        many,
        "SELECT sc_reset('reset')",
        "SELECT sc_set('set', 7)",
        "DELETE FROM sc_counters WHERE key = 'deleted'",
        "CALL sc_compact()",
    ]
    for number, statement in reversed(list(enumerate(holders))):
        keeper.execute(f"BEGIN; {statement}; PREPARE TRANSACTION '{number}'")
    open_one = impatient(db, level=level)
    open_one.execute("BEGIN; SELECT sc_increment('x'), sc_increment('new')")

    writer = impatient(db, level=level)
    keys = "unnest('{x, new, reset, set, deleted, wide}'::text[])"
    writer.execute(f"SELECT sc_increment(key) FROM {keys} key")
    writer.execute(f"SELECT sc_increment(key) FROM {keys} key, generate_series(1, {MANY})")
    open_one.execute("SELECT sc_increment('wide'); COMMIT")
    for number in range(len(holders)):
        keeper.execute(f"COMMIT PREPARED '{number}'")
    assert totals(keeper) == {
        "x": 183, "new": 43, "reset": 41, "set": 48, "deleted": 41, "wide": 142
    }  # fmt: skip


def test_increments_never_fail_each_other(db, level):
    script = rf"""
        \set a random(1, 3)
        \set b random(1, 3)
        \set more random(0, 9) / 9 * {MANY}
        BEGIN;
        SELECT sc_increment(:a::text);
        SELECT sc_increment(:b::text);
        SELECT sc_increment((i % 3 + 1)::text, 0) FROM generate_series(1, :more) i;
        COMMIT;
    """
    done = pgbench(
        db, script, clients=12, transactions=60, level=level, settings={"role": "keeper"}
    )
    assert sum(totals(db).values()) == 2 * done


def test_a_snapshot_is_kept(db, keeper):
    reader = db.connect(user="keeper", level="repeatable read")
    keeper.execute("SELECT sc_increment('a', 10)")
    reader.execute("BEGIN; SELECT sc_total('a')")
    for _ in range(2):
        keeper.execute(f"SELECT sc_increment('a') FROM generate_series(1, {MANY})")
    keeper.execute("CALL sc_compact()")
    reader.execute(f"SELECT sc_increment('a', 100) FROM generate_series(1, {MANY})")
    assert reader.value("SELECT sc_total('a')") == 4010
    reader.execute("COMMIT")
    assert totals(keeper) == {"a": 4090}


def test_a_snapshot_shows_a_key_once_after_a_reset(db, keeper):
    keeper.execute("SELECT sc_increment('a', 10)")
    reader = db.connect(user="keeper", level="repeatable read")
    reader.execute("BEGIN; SELECT sc_total('a')")
    keeper.execute("SELECT sc_reset('a')")
    reader.execute("SELECT sc_increment('a')")
    assert reader.rows("SELECT key, total FROM sc_counters") == [("a", 11)]
    reader.execute("COMMIT")
    assert totals(keeper) == {"a": 1}


def test_statements_that_meet_a_key_twice(keeper):
    keeper.execute("SELECT sc_increment('a', 10), sc_increment('b', 20)")
    assert keeper.rows("""DELETE FROM sc_counters USING (VALUES ('a'), ('a')) twice (k)
                          WHERE key = k RETURNING total""") == [(10,)]  # fmt: skip
    keeper.execute("""WITH moved AS (DELETE FROM sc_counters RETURNING key, total)
                      INSERT INTO sc_counters SELECT key, total / 2 FROM moved""")
    assert totals(keeper) == {"b": 10}
    assert keeper.rows("""WITH added AS (INSERT INTO sc_counters VALUES ('b', 3) RETURNING key)
        DELETE FROM sc_counters WHERE key IN (TABLE added) RETURNING total""") == [(10,)]
    assert totals(keeper) == {"b": 3}


def test_drains_are_exact(db, keeper, level):
    keeper.execute(USAGE)
    script = rf"""
        \set k random(1, 2)
        \set n 1 + random(0, 9) / 9 * {MANY - 1}
        BEGIN;
        SELECT sc_increment(:k::text, {MANY} / :n) FROM generate_series(1, :n);
        INSERT INTO usage VALUES ('a', :k, 1, 0.5, now());
        COMMIT;
    """

    def chore(statement):
        connection = db.connect(user="keeper", level=level)

        def once():
            try:
                cursor = connection.execute(statement)
            except (psycopg.errors.SerializationFailure, psycopg.errors.DeadlockDetected):
                return []
            return [n for (n,) in cursor] if cursor.description else []

        return once

    done, *results = meanwhile(
        lambda: pgbench(db, script, clients=6, transactions=50),
        chore("SELECT sc_reset('1')"),
        chore("SELECT sc_set('1', 0)"),
        chore("DELETE FROM sc_counters WHERE key = '1' RETURNING total"),
        chore("DELETE FROM sc_counters WHERE key = '2' RETURNING total"),
        chore("CALL sc_compact()"),
        chore("DELETE FROM usage WHERE day = 1 RETURNING cost"),
        chore("DELETE FROM usage WHERE day = 1 RETURNING cost"),
    )
    removed = [[n for rows in result for n in rows] for result in results]
    named = [n for amounts in removed[:4] for n in amounts] + list(totals(db).values())
    costs = removed[5] + removed[6] + [cost for (cost,) in db.rows("SELECT cost FROM usage")]
    assert (sum(named), sum(costs)) == (done * MANY, done * Decimal("0.5"))
    assert min(named + costs) >= 0


SLOW_DELETE = "DELETE FROM t WHERE pg_advisory_xact_lock(sign(n)::int) IS NOT NULL RETURNING n"
NOON = datetime.datetime(2030, 1, 1, 12, tzinfo=datetime.timezone.utc)


@pytest.mark.parametrize(
    ("meanwhile_run", "returned", "left"),
    [
        ("INSERT INTO t VALUES (1, 5, 20, NULL)", [(100,)], [(1, 5, 20, NOON)]),
        ("INSERT INTO t VALUES (1, 5, 3, NULL)", None, [(1, 105, 10, NOON)]),
        ("INSERT INTO t VALUES (1, 0, 3, NULL)", [(100,)], []),
        ("DELETE FROM t", [], []),
        ("SELECT sc_set((1, 200, 20, NULL)::t)", None, [(1, 200, 20, None)]),
        ("DELETE FROM t; INSERT INTO t VALUES (1, 5, 20, NULL)", None, [(1, 5, 20, None)]),
    ],
)
def test_a_key_changes_under_a_delete(db, keeper, meanwhile_run, returned, left):
    keeper.execute(f"""CREATE TABLE t (k int PRIMARY KEY, n sc_count, hi sc_max, at sc_latest);
        INSERT INTO t VALUES (1, 100, 10, '{NOON}'); SELECT sc_shard('t'), pg_advisory_lock(1)""")

    def change():
        keeper.execute(meanwhile_run)
        keeper.execute("SELECT pg_advisory_unlock(1)")

    delete = partial(finishing, db, db.connect(user="keeper"), SLOW_DELETE, change)
    if returned is None:
        with raises_sqlstate("40001"):
            delete()
    else:
        assert delete() == returned
    assert keeper.rows("TABLE t") == left


@pytest.mark.parametrize("start", [None, 10])
@pytest.mark.parametrize("ending", ["COMMIT", "ROLLBACK"])
def test_setters_take_turns(db, keeper, start, ending):
    if start:
        keeper.execute(f"SELECT sc_increment('k', {start})")
    keeper.execute("BEGIN; SELECT sc_set('k', 99)")
    impatient(db).execute("SELECT sc_set('other', 1)")
    replaced = finishing(
        db,
        db.connect(user="keeper"),
        "SELECT sc_set('k', 200)",
        lambda: keeper.execute(f"SELECT sc_set('k', 100); {ending}"),
    )
    assert replaced == [(100 if ending == "COMMIT" else start or 0,)]
    assert totals(keeper) == {"k": 200, "other": 1}


@pytest.mark.parametrize(
    "removal", ["SELECT sc_reset('k')", "DELETE FROM sc_counters RETURNING total"]
)
def test_a_writer_can_remove_the_key_that_another_is_removing(db, keeper, removal):
    keeper.execute("SELECT sc_increment('k', 10)")
    keeper.execute("BEGIN; SELECT sc_increment('k')")
    other = db.connect(user="keeper")
    pid, results = other.info.backend_pid, []

    def remove_too():
        # Only the edition in SQL makes the other wait.
        while not results and not db.value(f"SELECT pg_blocking_pids({pid})"):
            time.sleep(0.01)
        results.append(keeper.rows(removal))
        keeper.execute("COMMIT")

    concurrently(lambda: results.append(other.rows(removal)), remove_too)
    assert (sum(n for rows in results for (n,) in rows), totals(keeper)) == (11, {})


def test_a_set_never_adds_to_one_that_it_cannot_see(db, keeper):
    late = db.connect(user="keeper", level="repeatable read")
    late.execute("BEGIN; SELECT sc_total('k')")
    keeper.execute("SELECT sc_set('k', 100); SELECT sc_increment('k')")
    keeper.execute("CALL sc_compact()")
    with raises_sqlstate("40001"):
        late.execute("SELECT sc_set('k', 200)")
    assert totals(keeper) == {"k": 101}


def test_racing_setters_end_on_one_value(db):
    script = r"""
        \set k random(1, 40)
        SELECT sc_set(:k::text, 100 + :client_id);
    """
    pgbench(db, script, clients=8, transactions=60)
    assert set(totals(db).values()) <= set(range(100, 108))


def test_compaction_passes_over_what_is_in_use(db, keeper):
    keeper.execute("""INSERT INTO sc_buckets SELECT k, b, 1
                      FROM generate_series(0, 2) b, generate_series(1, 700) k""")
    keeper.execute("BEGIN; SELECT sc_reset('1'), sc_increment('2')")
    compactor = db.connect(user="keeper", settings={"statement_timeout": "60s"})
    compactor.execute("CALL sc_compact('sc_counters')")
    keeper.execute("ROLLBACK")
    assert set(totals(db).values()) == {3}
    assert db.value("SELECT count(*) FROM sc_buckets WHERE key NOT IN ('1', '2')") == 698
    assert db.value("SELECT count(DISTINCT xmin::text) FROM sc_buckets WHERE key > '2'") > 1


def test_compaction_passes_over_a_total_out_of_range(keeper):
    keeper.execute("""INSERT INTO sc_buckets
                      VALUES ('a', 0, 9e18), ('a', 1, 9e18), ('b', 0, 1), ('b', 1, 1)""")
    said = notices(keeper)
    keeper.execute("CALL sc_compact()")
    assert ["out of range" in warning for warning in said] == [True]
    keeper.execute("DELETE FROM sc_buckets WHERE key = 'a'")
    assert keeper.rows("SELECT key, total FROM sc_buckets") == [("b", 2)]


def test_compaction_fails_no_serializable_reader(db, keeper):
    keeper.execute("INSERT INTO sc_buckets VALUES ('a', 0, 1), ('a', 1, 1)")
    reader, compactor = (db.connect(user="keeper", level="serializable") for _ in range(2))
    reader.execute("BEGIN; SELECT sc_total('a')")
    compactor.execute("""DO $$ BEGIN
        CALL sc_compact();
        ASSERT current_setting('transaction_isolation') = 'serializable';
    END $$""")
    assert db.value("SELECT count(*) FROM sc_buckets") == 1
    reader.execute("SELECT sc_increment('a'); COMMIT")
    assert totals(keeper) == {"a": 3}


def test_large_transactions_hold_few_locks(keeper):
    keeper.execute("BEGIN")
    keeper.execute("SELECT count(sc_increment((i % 10000)::text)) FROM generate_series(1, 20000) i")
    keeper.execute("SELECT count(sc_set(i::text, 2)) FROM generate_series(1, 1000) i")
    keeper.execute("DELETE FROM sc_counters WHERE key LIKE '9%'")
    assert locks_held(keeper) < 50
    keeper.execute("COMMIT")
    assert keeper.rows("SELECT count(*), min(total), max(total) FROM sc_counters") == [(8889, 2, 2)]
    assert keeper.value("SELECT count(*) FROM sc_buckets") < 8889 + 20


def test_a_dump_restores(db, keeper, new_database):
    keeper.execute(f"{USAGE}; GRANT ALL ON usage, sc_counters TO app")
    writes = f"""SELECT sc_increment('a') FROM generate_series(1, {MANY}); SELECT sc_set('b', 2);
                 INSERT INTO usage SELECT 'a', 1 FROM generate_series(1, {MANY})"""
    keeper.execute(writes)
    copy = new_database(extension=False)
    copy.cluster.psql(db.run("pg_dump").stdout, copy.name)
    app = copy.connect(user="app")
    app.execute(f"SET search_path = {SCHEMA}; {writes}")
    assert totals(app) == {"a": 80, "b": 2}
    assert app.value("DELETE FROM usage RETURNING calls") == 80
