"""sc_health: each way in which a counter is or may be wrong, and the remedy for it."""

import pytest

from doc_examples import example
from support import concurrently, notices, raises_sqlstate
from tracked import AS_A_DUMP, QUERY, TABLES, track, unseen

SHARDED = "CREATE TABLE v (k int PRIMARY KEY, n sc_count); SELECT sc_shard('v')"
GAP = """ALTER TABLE t DISABLE TRIGGER v_insert; INSERT INTO t VALUES (7, 1);
         ALTER TABLE t ENABLE TRIGGER v_insert"""


def problems(db):
    return db.rows("SELECT counters, state, problem FROM sc_health WHERE problem IS NOT NULL")


def definition_of(db, trigger):
    return db.value("SELECT pg_get_triggerdef(oid) FROM pg_trigger WHERE tgname = %s", [trigger])


def cure(db, state, words):
    """The one problem has these words, sc_status agrees, and the remedy ends it."""
    ((name, shown, problem),) = problems(db)
    assert (shown, words in problem) == (state, True), problem
    assert db.value("SELECT state FROM sc_status WHERE counters = %s::regclass", [name]) == state
    db.execute(db.value("SELECT remedy FROM sc_health WHERE counters = %s", [name]))
    assert db.rows("SELECT DISTINCT state, problem, remedy FROM sc_health") == [
        ("ready", None, None)
    ]


def assert_counts_again(db):
    db.execute("""INSERT INTO t VALUES (1, 1), (3, 3); UPDATE t SET x = x + 1;
                  DELETE FROM t WHERE x = 11""")
    assert db.rows("TABLE v ORDER BY 1") == db.rows("TABLE v_query ORDER BY 1")
    db.execute("TRUNCATE t")
    assert db.rows("TABLE v") == []


def test_sound_counters(db):
    track(db)
    assert db.rows("TABLE sc_health ORDER BY 1") == [
        ("sc_counters", "ready", None, None, None),
        ("sc_quotas", "ready", None, None, None),
        ("sc_slots", "ready", None, None, None),
        ("sc_stock", "ready", None, None, None),
        ("v", "ready", "t", None, None),
    ]


@pytest.mark.parametrize("table", TABLES)
@pytest.mark.parametrize("event", ["insert", "update", "delete", "truncate"])
def test_a_trigger_that_is_off_or_gone(db, owner, table, event):
    track(owner, table)
    for change, words in [
        (f"ALTER TABLE t DISABLE TRIGGER v_{event}", "disabled"),
        (f"ALTER TABLE t ENABLE REPLICA TRIGGER v_{event}", "disabled"),
        (f"DROP TRIGGER v_{event} ON t", "missing"),
    ]:
        owner.execute(f"{change}; INSERT INTO t VALUES (1, 10), (2, 2)")
        cure(owner, "stale", words)
        assert_counts_again(db)


def test_a_trigger_that_is_off_on_one_partition(db):
    track(db, "partitioned")
    db.execute("ALTER TABLE t1 DISABLE TRIGGER v_insert; INSERT INTO t VALUES (1, 1)")
    cure(db, "stale", "disabled")
    assert_counts_again(db)


@pytest.mark.parametrize("table", TABLES)
def test_triggers_that_were_off_for_a_while(db, table):
    track(db, table)
    for _ in range(3):
        db.execute(GAP)
    assert db.value("SELECT count(*) FROM v_state") == 1
    cure(db, "stale", "is stale")
    assert_counts_again(db)


def test_a_negative_group_warns(db):
    track(db)
    unseen(db, "INSERT INTO t VALUES (7, 1)")
    reader = db.connect()
    warnings = notices(reader)
    db.execute("DELETE FROM t WHERE k = 7")
    assert reader.rows("SELECT n FROM v WHERE k = 2") == [(1,)]
    assert warnings == []
    assert reader.rows("SELECT k FROM v WHERE k > 2") == [(7,)]
    assert warnings == ['tracked count "v" has a group with fewer than no rows']


def test_a_negative_group_warns_once_through_an_index(db):
    track(db)
    db.execute("CALL sc_create_index('v', 'n')")
    unseen(db, "INSERT INTO t VALUES (7, 1), (8, 1)")
    db.execute("DELETE FROM t WHERE k > 2")
    reader = db.connect(settings={"enable_sort": "off"})
    warnings = notices(reader)
    assert reader.rows("SELECT n FROM v ORDER BY n LIMIT 2") == [(-1,), (-1,)]
    assert len(warnings) == 1


def test_a_trigger_that_was_dropped_and_made_again(db):
    track(db)
    trigger = definition_of(db, "v_insert")
    db.execute(f"DROP TRIGGER v_insert ON public.t; INSERT INTO t VALUES (1, 1); {trigger}")
    cure(db, "stale", "is stale")
    assert_counts_again(db)


@pytest.mark.parametrize("aggregate", ["sum", "max"])
def test_truncating_does_not_hide_that_a_trigger_is_gone(db, aggregate):
    db.execute(f"{TABLES['plain']}; CREATE INDEX ON t (k, x)")
    db.execute("CALL sc_track('v', %s)", [QUERY.replace("sum", aggregate)])
    trigger = definition_of(db, "v_insert")
    db.execute(f"DROP TRIGGER v_insert ON t; TRUNCATE t; INSERT INTO t VALUES (1, 1); {trigger}")
    cure(db, "stale", "is stale")
    assert_counts_again(db)


def test_a_trigger_that_was_replaced(db):
    track(db)
    trigger = definition_of(db, "v_update")
    trigger = trigger.replace("CREATE", "CREATE OR REPLACE")
    db.execute(f"""CREATE OR REPLACE TRIGGER v_update BEFORE UPDATE ON t FOR EACH ROW
                   EXECUTE FUNCTION suppress_redundant_updates_trigger();
                   UPDATE t SET k = 2; {trigger}""")
    cure(db, "stale", "is stale")
    db.execute(trigger.replace("UPDATE ON", "UPDATE OF x ON"))
    cure(db, "stale", "replaced")
    db.execute("UPDATE t SET k = 4")
    assert_counts_again(db)


def test_other_triggers_raise_no_alarm(db):
    track(db)
    db.execute("""CREATE TRIGGER mine BEFORE UPDATE ON t FOR EACH ROW
                  EXECUTE FUNCTION suppress_redundant_updates_trigger();
                  ALTER TABLE t DISABLE TRIGGER mine; DROP TRIGGER mine ON t;
                  ALTER TABLE t ENABLE ALWAYS TRIGGER v_insert""")
    assert problems(db) == []


def test_a_repair_under_way_does_not_clear_a_later_gap(db):
    track(db)
    db.execute(GAP)
    repairer = db.connect()
    repairer.execute("BEGIN; SELECT sc_repair('v')")
    db.execute(GAP)
    repairer.execute("COMMIT")
    cure(db, "stale", "is stale")


@pytest.mark.parametrize(("table", "written"), [("plain", "t"), ("partitioned", "t1")])
def test_a_repair_waits_for_a_writer_that_no_trigger_saw(db, table, written):
    track(db, table)
    db.execute(f"ALTER TABLE {written} DISABLE TRIGGER v_insert")
    writer, repairer = db.connect(), db.connect()
    writer.execute(f"BEGIN; INSERT INTO {written} VALUES (1, 1)")

    def commit_late():
        db.wait_until(
            "SELECT pg_blocking_pids(%s) <> '{}' OR NOT EXISTS (TABLE v_state)",
            [repairer.info.backend_pid],
        )
        writer.execute("COMMIT")

    concurrently(lambda: repairer.execute("SELECT sc_repair('v')"), commit_late)
    assert (db.rows("TABLE v ORDER BY 1"), problems(db)) == ([(1, 3, 31), (2, 1, 5)], [])


@pytest.mark.parametrize("remedy", ["SELECT sc_repair('v')", "CALL sc_retrack('v')"])
def test_a_restored_trigger_fires_on_a_replica(db, remedy):
    track(db)
    subscriber = db.connect(settings={"session_replication_role": "replica"})
    for change in "ALTER TABLE t DISABLE TRIGGER v_insert", "DROP TRIGGER v_insert ON t":
        db.execute(change)
        db.execute(remedy)
        subscriber.execute("INSERT INTO t VALUES (1, 1)")
        assert db.rows("TABLE v ORDER BY 1") == db.rows("TABLE v_query ORDER BY 1")


def test_a_gap_survives_a_dump(db, new_database):
    track(db)
    db.execute(GAP)
    copy = new_database(extension=False)
    copy.run("psql", "-Xq", "-vON_ERROR_STOP=1", input=db.run("pg_dump").stdout)
    cure(copy, "stale", "is stale")


@pytest.mark.parametrize("table", TABLES)
@pytest.mark.parametrize(
    "change", ["DROP TRIGGER v_insert ON public.t", GAP.replace(" t ", " public.t ")]
)
def test_an_inserts_only_count_that_a_restore_broke_keeps_its_history(db, table, change):
    track(db, table, inserts_only=True)
    db.execute("DELETE FROM t")
    db.connect().execute(f"{AS_A_DUMP}; {change}")
    cure(db, "stale", "missing" if "DROP" in change else "is stale")
    db.execute("INSERT INTO t VALUES (2, 1)")
    assert db.rows("TABLE v ORDER BY 1") == [(1, 2, 30), (2, 2, 6)]


@pytest.mark.parametrize(
    ("change", "state", "words"),
    [
        ("DELETE FROM v_buckets", "stale", "stale"),
        ("SELECT sc_suspend('v')", "stale", "suspended"),
        ("INSERT INTO v_state VALUES ('backfilling')", "backfilling", "interrupted"),
        (
            "CREATE OR REPLACE VIEW v_query AS " + QUERY.replace("sum(x)", "sum(k)"),
            "stale",
            "replaced",
        ),
        (
            "ALTER TABLE t RENAME TO old; CREATE TABLE t (LIKE old); INSERT INTO t TABLE old",
            "ready",
            "table public.t is no longer",
        ),
        ("ALTER TABLE t RENAME x TO y; ALTER TABLE t ADD x int", "ready", "column x is no longer"),
        ("ALTER TABLE t ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY", "broken", "hides"),
        ("ALTER TABLE t ENABLE ROW LEVEL SECURITY, OWNER TO postgres", "broken", "hides"),
        ("REVOKE INSERT ON v_buckets FROM owner", "broken", "permission denied"),
        ("REVOKE TRUNCATE ON v_state FROM owner", "broken", "may not change its state table"),
    ],
)
def test_a_change_to_a_tracked_table(db, owner, change, state, words):
    track(owner, "partitioned")
    db.execute(f"{change}; GRANT ALL ON t TO owner")
    cure(db, state, words)
    assert_counts_again(db)


def test_a_replacement_that_was_left(db):
    track(db)
    with db.connect() as reader, raises_sqlstate("55P03"):
        reader.execute("BEGIN; TABLE t")
        db.connect(settings={"lock_timeout": "100ms"}).execute("CALL sc_retrack('v')")
    cure(db, "ready", "left")


def test_a_backfill_under_way_is_no_problem(db):
    track(db)
    db.execute("INSERT INTO v_state VALUES ('backfilling')")
    db.connect().execute("BEGIN; SELECT sc_repair('v')")
    assert db.rows("SELECT state, problem FROM sc_health WHERE counters = 'v'") == [
        ("backfilling", None)
    ]


def test_a_backfill_that_ends_during_a_scrape_is_no_problem(db):
    track(db)
    db.execute("INSERT INTO v_state VALUES ('backfilling')")
    scraper = db.connect()
    scraper.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT")
    db.execute("SELECT sc_repair('v')")
    assert problems(scraper) == []


def test_status_does_not_deadlock_with_a_cascading_drop(db):
    track(db)
    blocker, reader, dropper = db.connect(), db.connect(), db.connect()
    blocker.execute("BEGIN; LOCK v_buckets")

    def drop():
        db.wait_until_blocked(reader.info.backend_pid)
        dropper.execute("DROP VIEW v_query CASCADE")

    def release():
        db.wait_until_blocked(dropper.info.backend_pid)
        blocker.execute("COMMIT")

    states, _, _ = concurrently(
        lambda: reader.rows("SELECT state FROM sc_status WHERE kind = 'tracked'"), drop, release
    )
    assert states == [("locked",)]


@pytest.mark.parametrize(
    "change",
    ["DROP TRIGGER sc_counter ON v_buckets", "ALTER TRIGGER sc_counter ON v_buckets RENAME TO x"],
)
def test_a_counter_without_its_link(db, change):
    db.execute(f"{SHARDED}; {change}")
    assert problems(db) == [("v", "broken", "its view and its bucket table are no longer linked")]


@pytest.mark.parametrize(
    "body",
    [
        "RAISE 'slow' USING HINT = 'Run: ALTER ROLE owner SUPERUSER;'",
        "RAISE 'slow' USING HINT = 'To do without it, run: ALTER ROLE owner SUPERUSER;'",
    ],
)
def test_an_owners_function_cannot_give_a_remedy(db, owner, body):
    function = """CREATE OR REPLACE FUNCTION low() RETURNS int IMMUTABLE LANGUAGE plpgsql
                  AS $$ BEGIN {}; END $$""".format
    owner.execute(function("RETURN 0"))
    owner.execute(SHARDED.replace("KEY", "KEY CHECK (k > low())"))
    owner.execute(function(body))
    assert db.rows("SELECT state, problem, remedy FROM sc_health WHERE counters = 'v'") == [
        ("broken", "slow", None)
    ]


@pytest.mark.parametrize(
    "change",
    [
        "DROP TRIGGER sc_write ON v",
        """DROP TRIGGER sc_write ON v; CREATE TRIGGER mine INSTEAD OF INSERT ON v
           FOR EACH ROW EXECUTE FUNCTION _sc_view_write()""",
    ],
)
def test_a_view_without_its_trigger(db, change):
    db.execute(f"{SHARDED}; {change}")
    cure(db, "broken", "trigger of its view")
    db.execute("INSERT INTO v VALUES (1, 1), (1, 2)")
    assert db.rows("TABLE v") == [(1, 3)]


@pytest.mark.parametrize(
    "table",
    [
        SHARDED,
        """CREATE TABLE v ("K k" text COLLATE "C", bucket int, n sc_count,
                           PRIMARY KEY (bucket, "K k")) PARTITION BY HASH (bucket);
           CREATE TABLE v1 PARTITION OF v FOR VALUES WITH (MODULUS 1, REMAINDER 0);
           SET sharded_counter.node_id = 3; SELECT sc_shard('v')""",
        """CREATE TABLE t (k text); CALL sc_track('v',
               'SELECT k COLLATE "C", count(*) AS n FROM t GROUP BY 1')""",
    ],
    ids=["plain", "partitioned", "tracked"],
)
def test_an_index_without_that_of_unsettled_keys(db, table):
    def is_used():
        plan = db.rows("EXPLAIN SELECT * FROM v ORDER BY n LIMIT 1")
        return any("Index Scan using" in line and "_n_idx" in line for (line,) in plan)

    db.execute(f"BEGIN; {table}; CALL sc_create_index('v', 'n'); COMMIT; SET enable_sort = off")
    assert is_used()
    db.execute("DROP INDEX v_buckets_unsettled_idx; RESET sharded_counter.node_id")
    assert not is_used()
    cure(db, "ready", "that of unsettled keys is missing")
    assert is_used()


def test_an_index_that_is_half_built_is_no_problem(db):
    db.execute(f"{SHARDED}; CREATE INDEX _sc_unfinished_idx ON v_buckets (n) WHERE bucket = 0")
    assert problems(db) == []


def test_an_owner_who_may_not_look_up_extremes(db, owner):
    role = owner.execute("SELECT current_user").fetchone()[0]
    db.execute(f"""{TABLES["plain"]}; CREATE INDEX ON t (k, x); INSERT INTO t VALUES (1, 10);
                   GRANT SELECT (k, x), TRIGGER ON t TO {role}""")
    owner.execute("CALL sc_track('v', 'SELECT k, max(x) FROM t GROUP BY k')")
    owner.execute("CALL sc_track('stored', 'SELECT k, max(x) FROM t GROUP BY k', true)")
    owner.execute("CALL sc_track('sums', %s)", [QUERY])
    assert problems(db) == []
    db.execute(f"REVOKE SELECT (x) ON t FROM {role}")
    with raises_sqlstate("42501"):
        db.execute("TABLE v")
    cure(db, "broken", "may not read its table")
    assert db.rows("TABLE v") == [(1, 10)]


def test_an_index_that_is_far_behind(new_server):
    db = new_server({"max_worker_processes": 0})
    db.execute(SHARDED)
    db.execute("CALL sc_create_index('v', 'n')")
    db.execute("INSERT INTO v_buckets SELECT k, 1, 1 FROM generate_series(1, 9999) k")
    assert problems(db) == []
    db.execute("INSERT INTO v_buckets VALUES (0, 1, 1)")
    cure(db, "ready", "far behind")


@pytest.mark.parametrize(
    ("hold", "words"),
    [
        ("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT", "process"),
        ("BEGIN; SELECT pg_current_xact_id(); PREPARE TRANSACTION 'old'", "transaction 'old'"),
    ],
)
def test_bloat_under_an_old_snapshot(db, hold, words):
    db.execute(f"{SHARDED}; INSERT INTO v SELECT k, 1 FROM generate_series(1, 10) k")
    db.connect().execute(hold)
    assert problems(db) == []
    db.execute("""DO $$ BEGIN FOR i IN 1..1100 LOOP
                  INSERT INTO v SELECT k, 1 FROM generate_series(1, 10) k; COMMIT;
                  END LOOP; END $$""")
    db.execute("SELECT pg_stat_force_next_flush()")
    cure(db, "ready", words)


def test_a_monitor_sees_every_counter_and_no_count(db):
    track(db)
    db.execute(f"{GAP}; CREATE ROLE watcher LOGIN IN ROLE pg_monitor; CREATE ROLE app LOGIN")
    watcher, app = db.connect(user="watcher"), db.connect(user="app")
    assert watcher.rows("TABLE sc_health") == db.rows("TABLE sc_health")
    assert [row[0] for row in watcher.rows(example("docs/operations.md", "FROM sc_health"))] == [
        "v"
    ]
    sizes = "SELECT counters::text, kind, state, bucket_rows, bytes FROM sc_status ORDER BY 1"
    assert watcher.rows(sizes) == db.rows(sizes) != []
    assert app.rows("TABLE sc_status") == app.rows("TABLE sc_health") == []
    assert app.rows("SELECT * FROM _sc_diagnose('v')") == []
    db.execute("GRANT SELECT ON v TO app")
    assert app.rows("SELECT counters FROM sc_health") == [("v",)]


def test_a_scrape_reads_no_rows_keeps_no_locks_and_waits_for_no_ddl(db):
    track(db)
    db.execute("CALL sc_create_index('v', 'n')")
    db.connect().execute("BEGIN; LOCK sc_stock")
    scraper = db.connect()
    scraper.execute("BEGIN")
    assert scraper.rows("SELECT counters, state FROM sc_health WHERE state <> 'ready'") == [
        ("sc_stock", "locked")
    ]
    assert scraper.rows("""SELECT sum(seq_scan + seq_tup_read + coalesce(idx_tup_fetch, 0))
                           FROM pg_stat_xact_user_tables WHERE relname <> 'v_state'""") == [(0,)]
    assert not scraper.rows("""SELECT FROM pg_locks WHERE pid = pg_backend_pid()
                               AND relation::regclass::text ~ '^(t|v.*|.*buckets)$'""")
