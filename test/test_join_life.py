"""A count through joins lives as a count on one table does, and is one count to its user."""

import contextlib
import itertools

import psycopg
import pytest

from joins import (
    DISTINCT,
    EVERY_POST,
    ONE_HOP,
    ROWS,
    SCHEMA,
    SHAPES,
    TABLES,
    TWO_HOPS,
    WRITES,
    assert_exact,
    assert_shapes_exact,
    create_forum,
    track,
    track_shapes,
)
from support import meanwhile, notices, pgbench, raises_sqlstate
from tracked import follow_hint, unseen, with_auto_repair

ONE_TABLE = "SELECT post_id AS community_id, count(*) FROM comments GROUP BY 1"
PROBLEMS = "SELECT counters, problem FROM sc_health WHERE problem IS NOT NULL"
OBJECTS = """
    SELECT relname::text, relowner::regrole::text FROM pg_class WHERE oid >= 16384
        AND relnamespace <> 'pg_toast'::regnamespace
    UNION ALL SELECT tgname || ' on ' || tgrelid::regclass, NULL FROM pg_trigger
    UNION ALL SELECT proname, proowner::regrole::text FROM pg_proc WHERE oid >= 16384
    UNION ALL SELECT nspname, nspowner::regrole::text FROM pg_namespace"""


@pytest.fixture
def forum(db):
    create_forum(db)
    return db


def objects(db):
    return set(db.rows(OBJECTS))


def follow_writes(connection, query, name="v"):
    for write in WRITES[:-1]:
        connection.execute(write)
        assert_exact(connection, query, name)


def wait_until_readable(db, view="v"):
    db.wait_until("SELECT state = 'ready' FROM sc_health WHERE counters = %s", [view])


def assert_exact_or_stale(db, query):
    """A change that is not followed fails reads, and their hint mends that."""
    try:
        assert_exact(db, query)
    except psycopg.errors.ObjectNotInPrerequisiteState:
        follow_hint(db, "TABLE v")
        assert_exact(db, query)


# Starting, verifying and repairing


def churn(connection):
    """A chore that moves rows of every table about."""
    numbers = itertools.count(1000)

    def write():
        n = next(numbers)
        connection.execute(f"INSERT INTO comments VALUES ({n}, {n % 9}, {n % 4}, NULL, {n % 5})")
        connection.execute(f"UPDATE posts SET community_id = {n % 4 * 10} WHERE id = {n % 7}")
        connection.execute(f"UPDATE communities SET hidden = NOT hidden WHERE id = {n % 3 * 10}")
        connection.execute(f"INSERT INTO votes VALUES ({n}, {n % 8}, {n - 3}, {n % 5}, 1)")
        connection.execute(f"DELETE FROM comments WHERE id = {n - 20}")

    return write


def test_backfill_repair_and_retrack_under_writes(forum):
    forum.execute("""INSERT INTO comments SELECT -i, i % 9, i % 50, NULL, i % 7
                     FROM generate_series(1, 3000) i""")

    def work():
        track_shapes(forum)
        assert_shapes_exact(forum)
        for name in "two_hops", "two_parents", "busy_posts":
            assert forum.value("SELECT sc_repair(%s)", [name]) == 0
            assert forum.rows("SELECT * FROM sc_verify(%s)", [name]) == []
            forum.execute("CALL sc_retrack(%s)", [name])

    meanwhile(work, churn(forum.connect()))
    assert_shapes_exact(forum)


def test_a_backfill_beyond_its_memory(db):
    db.execute(f"""{SCHEMA}; SET maintenance_work_mem = '1MB'; SET work_mem = '64kB';
        INSERT INTO posts SELECT i, i % 7000, 1, false FROM generate_series(1, 15000) i;
        INSERT INTO comments SELECT i, i % 16000 FROM generate_series(1, 30000) i""")
    track(db, ONE_HOP)
    assert_exact(db, ONE_HOP)
    db.execute(
        "BEGIN; UPDATE posts SET community_id = id % 5000; DELETE FROM comments WHERE id < 9000"
    )
    assert_exact(db, ONE_HOP)
    db.execute("COMMIT")
    assert_exact(db, ONE_HOP)


@pytest.mark.parametrize("ending", ["COMMIT", "ROLLBACK"])
def test_tracking_inside_a_migration(forum, ending):
    before = objects(forum)
    forum.execute(f"BEGIN; {WRITES[0]}")
    track(forum, TWO_HOPS)
    forum.execute(WRITES[2])
    assert_exact(forum, TWO_HOPS)
    forum.execute(ending)
    if ending == "COMMIT":
        assert_exact(forum, TWO_HOPS)
    else:
        assert objects(forum) == before


def test_a_backfill_that_meets_a_bad_row_leaves_nothing(forum):
    before = objects(forum)
    with raises_sqlstate("22012"):
        track(forum, ONE_HOP.replace("count(*)", "sum(10 / p.weight)"))
    assert objects(forum) == before


@pytest.mark.parametrize(
    ("table", "change", "differences"),
    [
        ("comments", "DELETE FROM comments WHERE id = 1", [(10, 3, 4)]),
        ("posts", "UPDATE posts SET community_id = 10 WHERE id = 3", [(10, 5, 4), (20, None, 1)]),
    ],
)
def test_verify_and_repair(forum, table, change, differences):
    track(forum, ONE_HOP)
    unseen(forum, change, table)
    listed = "SELECT key->'community_id', expected->'count', actual->'count' FROM sc_verify('v')"
    assert forum.rows(listed) == differences
    assert forum.value("SELECT sc_repair('v')") == len(differences)
    assert forum.rows(listed) == []
    follow_writes(forum, ONE_HOP)


@pytest.mark.parametrize("table", ["comments", "posts", "communities"])
def test_a_trigger_that_is_off_fails_reads_until_a_repair(forum, table):
    track(forum, TWO_HOPS)
    triggers = "SELECT tgname FROM pg_trigger WHERE tgrelid = %s::regclass AND tgtype & 8 > 0"
    for (trigger,) in forum.rows(triggers, [table]):
        forum.execute(f"ALTER TABLE {table} DISABLE TRIGGER {trigger}")
    forum.execute(f"DELETE FROM {table} WHERE id IN (1, 10)")
    with raises_sqlstate("55000", '"v"'):
        forum.execute("TABLE v")
    ((name, remedy),) = forum.rows("SELECT counters, remedy FROM sc_health WHERE problem > ''")
    assert name == "v"
    forum.execute(remedy)
    assert forum.rows(PROBLEMS) == []
    follow_writes(forum, TWO_HOPS)


@pytest.mark.parametrize(
    "bypass",
    [
        "SET session_replication_role = replica",
        "; ".join(f"ALTER TABLE {table} DISABLE TRIGGER ALL" for table in TABLES),
    ],
    ids=["replica", "disabled"],
)
def test_a_loader_does_not_get_past_it(forum, bypass):
    track(forum, TWO_HOPS)
    forum.execute(bypass)
    follow_writes(forum, TWO_HOPS)


def test_no_table_of_its_own_can_be_changed_unnoticed(forum):
    tables = "SELECT oid::regclass::text FROM pg_class WHERE relkind = 'r' AND oid >= 16384"
    before = set(forum.rows(tables))
    track(forum, TWO_HOPS)
    for (table,) in sorted(set(forum.rows(tables)) - before):
        for change in f"DELETE FROM {table}", f"TRUNCATE {table}":
            forum.execute(change)
            assert_exact_or_stale(forum, TWO_HOPS)


# One count to its user


def test_one_row_in_health_and_status(forum):
    track(forum, TWO_HOPS)
    own = "counters::text !~ '^sc_'"
    assert forum.rows(f"SELECT counters, state, problem FROM sc_health WHERE {own}") == [
        ("v", "ready", None)
    ]
    assert forum.rows(f"SELECT counters::text, kind, state FROM sc_status WHERE {own}") == [
        ("v", "tracked", "ready")
    ]


def test_status_has_the_bytes_of_all_parts(forum):
    track(forum, TWO_HOPS)
    assert forum.value("""
        SELECT bytes = (SELECT sum(pg_total_relation_size(oid)) FROM pg_class
                        WHERE relname ~ '^v_(._)?buckets$')
        FROM sc_status WHERE counters = 'v'::regclass""")


def test_sc_compact_leaves_nothing_unfiled_beside_the_worker(db):
    db.execute("""CREATE TABLE p (id int PRIMARY KEY, k int); CREATE TABLE c (pid int, n int);
                  CREATE FUNCTION slow(int) RETURNS int IMMUTABLE LANGUAGE sql
                  AS 'SELECT $1 FROM pg_sleep($1)'; INSERT INTO p VALUES (1, 1)""")
    track(db, "SELECT sum(slow(k * n)) FROM p JOIN c ON pid = id")
    worker_sleeps = "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'PgSleep'"
    unfiled = "SELECT count(*) FROM v_2_buckets WHERE bucket <> -1"
    db.execute("INSERT INTO c VALUES (1, 1)")
    db.wait_until(
        f"SELECT ({worker_sleeps} AND datname = current_database()) > 0 OR ({unfiled}) = 0"
    )
    db.execute("INSERT INTO c VALUES (1, 0)")
    db.execute("CALL sc_compact('v')")
    assert db.value(unfiled) == 0


def test_health_shows_that_filing_fails(db):
    db.execute("CREATE TABLE p (id int PRIMARY KEY, k int); CREATE TABLE c (pid int, n int)")
    track(db, "SELECT sum(6 / (k - n)) FROM p JOIN c ON pid = id")
    db.execute("INSERT INTO p VALUES (1, 1); INSERT INTO c VALUES (1, 1)")
    db.wait_until(f"SELECT EXISTS ({PROBLEMS})")
    assert db.rows(PROBLEMS) == [("v", "filing its changes failed: division by zero")]
    db.execute("UPDATE c SET n = 3")
    db.wait_until(f"SELECT NOT EXISTS ({PROBLEMS})")
    assert db.value("TABLE v") == -3


def test_a_count_that_another_is_built_on_stays(forum):
    track(forum, ONE_HOP)
    track(forum, "SELECT max(count) FROM v", "w")
    with raises_sqlstate("2BP01", '"w" is built on it'):
        forum.execute("SELECT sc_untrack('v')")


@pytest.mark.parametrize(
    "removal", ["SELECT sc_untrack('v')", "DROP VIEW v CASCADE", "DROP OWNED BY owner CASCADE"]
)
def test_removing_it_leaves_nothing(forum, owner, removal):
    forum.execute(f"GRANT SELECT, TRIGGER ON {', '.join(TABLES)} TO owner")
    before = objects(forum)
    track(owner, TWO_HOPS)
    forum.execute(removal)
    assert objects(forum) == before
    for write in WRITES:
        forum.execute(write)


@pytest.mark.parametrize(
    "drop", ["DROP TABLE comments", "DROP TABLE communities", "ALTER TABLE posts DROP community_id"]
)
def test_it_goes_with_any_table_or_column_that_it_reads(forum, drop):
    before = objects(forum)
    track(forum, TWO_HOPS)
    with raises_sqlstate("2BP01"):
        forum.execute(drop)
    forum.execute(f"{drop} CASCADE")
    assert objects(forum) <= before
    forum.execute("UPDATE posts SET id = -id")


def test_what_is_built_on_it_keeps_it(forum):
    track(forum, ONE_HOP)
    track(forum, "SELECT count AS n, count(*) FROM v GROUP BY 1", "above")
    with raises_sqlstate("2BP01"):
        forum.execute("SELECT sc_untrack('v')")
    forum.execute("SELECT sc_untrack('above')")
    follow_writes(forum, ONE_HOP)


def test_a_new_owner_gets_all_of_it(forum, owner):
    forum.execute(f"GRANT SELECT, TRIGGER ON {', '.join(TABLES)} TO owner")
    before = objects(forum)
    track(forum, TWO_HOPS)
    forum.execute("ALTER VIEW v OWNER TO owner")
    assert {role for _, role in objects(forum) - before} == {"owner", None}
    follow_writes(forum, TWO_HOPS)
    assert owner.value("SELECT sc_repair('v')") == 0
    owner.execute("SELECT sc_untrack('v')")
    assert objects(forum) == before


def test_everything_can_be_renamed(forum):
    track(forum, ONE_HOP)
    forum.execute("""
        CREATE SCHEMA other; ALTER VIEW v RENAME TO w; ALTER VIEW w RENAME count TO n;
        ALTER VIEW w SET SCHEMA other; ALTER TABLE posts RENAME community_id TO board;
        ALTER TABLE posts RENAME TO topics; ALTER TABLE comments SET SCHEMA other;
        UPDATE topics SET board = 20 WHERE id = 2; DELETE FROM other.comments WHERE id = 1""")
    moved = [(10, 2), (20, 2), (99, 1)]
    assert forum.rows("SELECT community_id, n FROM other.w ORDER BY 1") == moved
    assert forum.value("SELECT sc_repair('other.w')") == 0
    forum.execute("CALL sc_retrack('other.w')")
    assert forum.rows("SELECT community_id, n FROM other.w ORDER BY 1") == moved
    assert forum.rows(PROBLEMS) == []


def test_a_long_name_and_its_neighbour(forum):
    forum.execute("CREATE TABLE v_1 (); CREATE TABLE v_buckets ()")
    for name in "v", "n" * 63, "n" * 62 + "m", '"V w"':
        track(forum, TWO_HOPS, name)
    forum.execute(WRITES[2])
    for name in "v", "n" * 63, "n" * 62 + "m", '"V w"':
        assert_exact(forum, TWO_HOPS, name)


# Retracking


def test_retracking_between_one_table_and_joins(forum):
    before = objects(forum)
    track(forum, ONE_TABLE)
    forum.execute("CREATE ROLE reader; GRANT SELECT ON v TO reader; CREATE VIEW mine AS TABLE v")
    distinct = DISTINCT.replace("post_id", "post_id AS community_id")
    for query, write in zip([ONE_HOP, distinct, ONE_HOP, ONE_TABLE], WRITES, strict=False):
        forum.execute("CALL sc_retrack('v', %s)", [query])
        forum.execute(write)
        assert_exact(forum, query, "mine")
        assert forum.value("SELECT has_table_privilege('reader', 'v', 'SELECT')")
        assert forum.rows(PROBLEMS) == []
    forum.execute("DROP VIEW mine; SELECT sc_untrack('v')")
    assert objects(forum) == before


def test_a_retrack_that_fails_leaves_the_count(forum):
    track(forum, ONE_HOP)
    before = objects(forum)
    with raises_sqlstate("22012"):
        forum.execute("CALL sc_retrack('v', %s)", [ONE_HOP.replace("(*)", "(10 / p.weight)")])
    assert objects(forum) == before
    follow_writes(forum, ONE_HOP)


def test_a_key_becomes_a_bigint(forum):
    track(forum, ONE_HOP)
    follow_hint(forum, "ALTER TABLE posts ALTER id TYPE bigint")
    follow_writes(forum, ONE_HOP)


def test_a_parent_is_swapped_for_its_copy(forum):
    track(forum, ONE_HOP)
    forum.execute("""CREATE TABLE new (LIKE posts INCLUDING ALL); INSERT INTO new TABLE posts;
                     ALTER TABLE posts RENAME TO old; ALTER TABLE new RENAME TO posts""")
    forum.execute("CALL sc_retrack('v')")
    forum.execute("DROP TABLE old")
    follow_writes(forum, ONE_HOP)


# Privileges and policies


@pytest.mark.parametrize("lacking", ["SELECT ON comments", "SELECT ON posts", "TRIGGER ON posts"])
def test_tracking_takes_select_and_trigger_on_every_table(forum, owner, lacking):
    forum.execute(f"GRANT SELECT, TRIGGER ON comments, posts TO owner; REVOKE {lacking} FROM owner")
    with raises_sqlstate("42501", lacking.split()[-1]):
        track(owner, ONE_HOP)


def test_writers_and_readers_need_and_gain_nothing_more(forum):
    forum.execute("CREATE ROLE writer LOGIN; CREATE ROLE reader LOGIN")
    forum.execute(f"GRANT ALL ON {', '.join(TABLES)} TO writer")
    before = objects(forum)
    track(forum, TWO_HOPS)
    forum.execute("GRANT SELECT ON v TO reader")
    writer, reader = forum.connect(user="writer"), forum.connect(user="reader")
    for write in WRITES[:-1]:
        writer.execute(f"BEGIN ISOLATION LEVEL REPEATABLE READ; {write}; COMMIT")
        assert set(reader.rows("TABLE v")) == set(forum.rows(TWO_HOPS))
    readable = """SELECT relname FROM pg_class
                  WHERE relname = ANY (%s) AND has_table_privilege(oid, 'SELECT')"""
    parts = [name for name, _ in objects(forum) - before]
    assert reader.rows(readable, [parts]) == [("v",)]
    assert writer.rows(readable, [parts]) == []
    for call in "sc_repair", "sc_untrack":
        with raises_sqlstate("42501"):
            reader.execute(f"SELECT {call}('v')")


def test_a_function_runs_as_the_owner_whoever_writes_or_reads(forum, owner):
    forum.execute("GRANT SELECT, TRIGGER ON comments, posts TO owner")
    owner.execute("""CREATE FUNCTION who(int, int) RETURNS text IMMUTABLE LANGUAGE plpgsql
                     AS 'BEGIN RETURN current_user; END'""")
    track(owner, ONE_HOP.replace("p.community_id", "who(p.weight, c.score)"))
    forum.execute(f"BEGIN; {WRITES[0]}; {WRITES[3]}")
    assert forum.rows("TABLE v") == [("owner", 10)]
    forum.execute("COMMIT")
    assert forum.rows("TABLE v") == [("owner", 10)]


def test_a_policy_binds_its_readers(forum):
    track(forum, ONE_HOP)
    forum.execute("""CREATE ROLE reader LOGIN; GRANT SELECT ON v TO reader;
        GRANT ALL ON posts TO reader; ALTER TABLE v_buckets ENABLE ROW LEVEL SECURITY;
        CREATE POLICY own ON v_buckets USING (community_id = 20)""")
    reader = forum.connect(user="reader")
    reader.execute("BEGIN; UPDATE posts SET community_id = id * 10 WHERE id < 3")
    assert reader.rows("TABLE v") == [(20, 2)]
    reader.execute("COMMIT")
    assert reader.rows("TABLE v") == [(20, 2)]
    forum.execute("CALL sc_retrack('v')")
    assert reader.rows("TABLE v") == [(20, 2)]
    assert_exact(forum, ONE_HOP)


def test_row_security_on_a_parent(forum, owner):
    forum.execute("GRANT SELECT, TRIGGER ON comments, posts TO owner")
    track(owner, ONE_HOP)
    forum.execute("ALTER TABLE posts ENABLE ROW LEVEL SECURITY")
    with pytest.raises(psycopg.Error, match=r"row.* security"):
        owner.execute("TABLE v")
    with pytest.raises(psycopg.Error, match=r"row.* security"):
        track(owner, ONE_HOP, "w")
    superuser = forum.connect()
    warnings = notices(superuser)
    track(superuser, ONE_HOP, "w")
    assert [warning for warning in warnings if "row security" in warning and '"w"' in warning]


def test_another_roles_parts_cannot_be_borrowed(forum, owner):
    forum.execute("GRANT SELECT, TRIGGER ON comments, posts TO owner")
    track(forum, ONE_HOP.replace("NOT p.deleted", "p.deleted"), "secret")
    track(owner, ONE_HOP)
    forum.execute("UPDATE posts SET community_id = 77 WHERE deleted")
    theirs = {row for row in objects(forum) if row[0].startswith("secret")}
    forged = owner.value("SELECT pg_get_viewdef('v')").replace("'v_1'", "'secret_1'")
    assert "secret_1" in forged
    owner.execute(f"CREATE OR REPLACE VIEW v AS {forged}")
    for statement in "TABLE v", "SELECT sc_verify('v')", "SELECT sc_repair('v')":
        with raises_sqlstate("55000", "lost the link"):
            owner.execute(statement)
    owner.execute("SELECT sc_untrack('v')")
    assert theirs <= objects(forum)
    assert forum.rows("TABLE secret") == [(77, 1)]


@pytest.mark.parametrize(
    "call", ["_sc_join_changes(NULL::v_1_buckets, false)", "_sc_join_kept('v_1_buckets', '(0,1)')"]
)
def test_the_changes_of_a_part_cannot_be_asked_for(forum, owner, call):
    track(forum, ONE_HOP)
    forum.execute(WRITES[0])
    with raises_sqlstate("0A000", "only a tracked count"):
        owner.execute(f"SELECT * FROM {call}")


# Partitions, TRUNCATE and indexes


@pytest.fixture
def partitioned(db):
    db.execute(
        SCHEMA.replace("text[])", "text[]) PARTITION BY RANGE (id)", 1).replace(
            "score int);", "score int) PARTITION BY RANGE (id);", 1
        )
    )
    for table in "posts", "comments":
        for name, bounds in ("low", "(0) TO (3)"), ("high", "(3) TO (99)"):
            db.execute(f"CREATE TABLE {table}_{name} PARTITION OF {table} FOR VALUES FROM {bounds}")
    db.execute(ROWS)
    return db


def test_partitioned_tables(partitioned):
    track(partitioned, TWO_HOPS)
    partitioned.execute("""CREATE TABLE posts_new PARTITION OF posts FOR VALUES FROM (99) TO (200);
        INSERT INTO posts_new VALUES (100, 20); UPDATE comments SET post_id = 100 WHERE id = 3;
        UPDATE comments SET id = 0 WHERE id = 5; UPDATE posts SET id = 0 WHERE id = 7""")
    follow_writes(partitioned, TWO_HOPS)


@pytest.mark.parametrize("table", ["posts", "comments"])
@pytest.mark.parametrize(
    "change",
    [
        "DROP TABLE {0}_low",
        "TRUNCATE {0}_low",
        "ALTER TABLE {0} DETACH PARTITION {0}_low; DELETE FROM {0}_low",
        "ALTER TABLE {0} DETACH PARTITION {0}_low CONCURRENTLY",
        """CREATE TABLE more (LIKE {0}); INSERT INTO more SELECT * FROM {0} WHERE id = 1;
           UPDATE more SET id = 99;
           ALTER TABLE {0} ATTACH PARTITION more FOR VALUES FROM (99) TO (100)""",
    ],
    ids=["drop", "truncate", "detach", "concurrently", "attach"],
)
def test_a_partition_comes_or_goes_with_nobodys_help(partitioned, table, change):
    db = with_auto_repair(partitioned)
    track(db, TWO_HOPS)
    db.execute("UPDATE comments SET post_id = 99 WHERE id = 6")
    db.execute(change.format(table))
    wait_until_readable(db)
    assert_exact(db, TWO_HOPS)
    db.execute("UPDATE posts SET community_id = 10; DELETE FROM comments WHERE id = 5")
    assert_exact(db, TWO_HOPS)


@pytest.mark.parametrize("read", ["TABLE v", "SELECT * FROM sc_verify('v')"])
def test_a_snapshot_from_before_a_partition_left(partitioned, read):
    track(partitioned, ONE_HOP)
    old = partitioned.connect()
    old.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
    partitioned.execute("DROP TABLE comments_low")
    with raises_sqlstate("40001", '"v"'):
        old.execute(read)


@pytest.mark.parametrize("tables", ["posts", "comments", "votes, users", ", ".join(TABLES)])
def test_truncate(forum, tables):
    track_shapes(forum)
    forum.execute(f"BEGIN; {WRITES[0]}; SAVEPOINT s; TRUNCATE {tables}")
    assert_shapes_exact(forum)
    forum.execute("ROLLBACK TO s")
    assert_shapes_exact(forum)
    forum.execute(f"{WRITES[2]}; TRUNCATE {tables}; {WRITES[3]}; COMMIT")
    assert_shapes_exact(forum)
    forum.execute(ROWS.replace(";", " ON CONFLICT DO NOTHING;") + " ON CONFLICT DO NOTHING")
    assert_shapes_exact(forum)


def test_truncating_every_table_of_the_schema(forum):
    track_shapes(forum)
    tables = "SELECT string_agg(tablename, ', ') FROM pg_tables WHERE schemaname = 'public'"
    forum.execute(f"TRUNCATE {forum.value(tables)}")
    forum.execute(ROWS)
    assert_shapes_exact(forum)


def test_it_stays_exact_without_its_unique_index(forum):
    track(forum, ONE_HOP)
    forum.execute("ALTER TABLE posts DROP CONSTRAINT posts_pkey")
    forum.execute("INSERT INTO posts VALUES (1, 10, 1, false), (1, 20, 1, false)")
    assert forum.rows("TABLE v ORDER BY 1") == [(10, 7), (20, 4), (99, 1)]
    assert forum.value("SELECT sc_repair('v')") == 0
    follow_writes(forum.connect(), ONE_HOP)


def buffers_of(connection, query):
    plan = connection.value(f"EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON) {query}")[0]["Plan"]
    return plan["Shared Hit Blocks"] + plan["Shared Read Blocks"]


def test_a_front_page_by_index(db):
    db.execute(f"""{SCHEMA}; INSERT INTO posts SELECT i, i % 4 FROM generate_series(1, 20000) i;
        INSERT INTO votes SELECT i, i * 3, 1, 1, i % 2 * 2 * i - i
        FROM generate_series(1, 5000) i""")
    track(db, EVERY_POST)
    db.execute("CALL sc_create_index('v', 'community_id, score DESC')")
    db.execute("VACUUM ANALYZE")
    page = "SELECT id, score FROM {} x WHERE community_id = 1 ORDER BY score DESC LIMIT 5".format
    assert "v_community_id_score_idx" in str(db.rows(f"EXPLAIN {page('v')}"))
    for write in (
        "INSERT INTO votes VALUES (0, 5, 1, 1, 9000)",
        "UPDATE posts SET community_id = 1 WHERE id = 14991",
        "DELETE FROM posts WHERE id = 14997",
    ):
        db.execute(f"BEGIN ISOLATION LEVEL REPEATABLE READ; {write}")
        assert db.rows(page("v")) == db.rows(page(f"({EVERY_POST})"))
        db.execute("COMMIT")
        assert db.rows(page("v")) == db.rows(page(f"({EVERY_POST})"))
    assert buffers_of(db, page("v")) < 100
    assert buffers_of(db, "SELECT score FROM v WHERE id = 5") < 100
    db.execute("CALL sc_retrack('v')")
    db.execute("ANALYZE")
    assert "v_community_id_score_idx" in str(db.rows(f"EXPLAIN {page('v')}"))


# Dumps and replication


@pytest.mark.parametrize(
    "runs",
    [[["--jobs=3"]], [["--single-transaction"]], [["--schema-only"], ["--data-only"]]],
    ids=["parallel", "single", "two parts"],
)
def test_a_restore(partitioned, new_database, tmp_path, runs):
    track_shapes(partitioned)
    for write in WRITES[:4]:
        partitioned.execute(f"BEGIN ISOLATION LEVEL REPEATABLE READ; {write}; COMMIT")
    partitioned.run("pg_dump", "--format=custom", "--file", tmp_path / "dump")
    copy = with_auto_repair(new_database(extension=False))
    for options in runs:
        copy.run(
            "pg_restore", "--exit-on-error", "--dbname", copy.name, *options, tmp_path / "dump"
        )
    for name in SHAPES if len(runs) > 1 else []:
        wait_until_readable(copy, name)
    assert_shapes_exact(copy)
    for write in WRITES[4:8]:
        copy.execute(write)
    assert_shapes_exact(copy)
    assert copy.rows(PROBLEMS) == []


def test_a_restore_over_itself_and_then_a_removal(forum, tmp_path):
    before = objects(forum)
    track(forum, TWO_HOPS)
    forum.run("pg_dump", "--format=custom", "--file", tmp_path / "dump")
    forum.execute(WRITES[-1])
    forum.run(
        "pg_restore",
        "--exit-on-error",
        "--clean",
        "--if-exists",
        "--dbname",
        forum.name,
        tmp_path / "dump",
    )
    follow_writes(forum, TWO_HOPS)
    forum.execute("DROP VIEW v CASCADE")
    assert objects(forum) == before


def test_a_dump_without_the_parents_rows(forum, new_database):
    track(forum, ONE_HOP)
    copy = with_auto_repair(new_database(extension=False))
    script = forum.run("pg_dump", "--exclude-table-data", "posts").stdout
    copy.run("psql", "-Xq", "-vON_ERROR_STOP=1", input=script)
    copy.wait_until("""SELECT CASE WHEN state = 'ready'
                                   THEN NOT EXISTS (SELECT FROM sc_verify('v')) END
                       FROM sc_health WHERE counters = 'v'""")
    assert copy.rows("TABLE v") == []


@pytest.mark.parametrize(
    "published", ["ALL TABLES", f"TABLE beats, {', '.join(TABLES)}"], ids=["all", "sources"]
)
def test_a_subscriber(new_server, published):
    publisher = new_server({"wal_level": "logical"})
    subscriber = new_server(
        {"wal_retrieve_retry_interval": "50ms", "max_sync_workers_per_subscription": 3}
    )
    queries = {"v": TWO_HOPS, "w": DISTINCT}
    for db in publisher, subscriber:
        db.execute(f"{SCHEMA}; CREATE TABLE beats (n serial)")
        for name, query in queries.items():
            track(db, query, name)
    publisher.execute(f"{ROWS}; CREATE PUBLICATION p FOR {published}")
    subscriber.execute(f"CREATE SUBSCRIPTION s CONNECTION '{publisher.conninfo()}' PUBLICATION p")
    subscriber.wait_until("SELECT bool_and(srsubstate = 'r') FROM pg_subscription_rel")
    for number, write in enumerate([*WRITES[:-1], "TRUNCATE comments", WRITES[0]]):
        level = "REPEATABLE READ" if number % 2 else "READ COMMITTED"
        publisher.execute(f"BEGIN ISOLATION LEVEL {level}; {write}; COMMIT")
        if number % 4 == 3:
            for db in publisher, subscriber:
                db.execute("CALL sc_compact()")
        beat = publisher.value("INSERT INTO beats DEFAULT VALUES RETURNING n")
        subscriber.wait_until("SELECT count(*) FROM beats WHERE n = %s", [beat])
        for name, query in queries.items():
            assert_exact(subscriber, query, name)
    assert subscriber.rows(PROBLEMS) == []


def test_a_standby_and_a_crash(new_server):
    primary = new_server()
    create_forum(primary)
    track_shapes(primary)
    standby = new_server(standby_of=primary.cluster)
    primary.execute(f"BEGIN; {WRITES[2]}; PREPARE TRANSACTION 'move'")
    primary.execute(f"BEGIN ISOLATION LEVEL REPEATABLE READ; {WRITES[0]}; COMMIT")
    standby.cluster.wait_for_replay(primary.cluster)
    assert_shapes_exact(standby)
    primary.disconnect()
    primary.cluster.restart("immediate")
    for step in WRITES[7], "CALL sc_compact()", "COMMIT PREPARED 'move'", "CALL sc_compact()":
        primary.execute(step)
        assert_shapes_exact(primary)


# Writers

RACERS = [
    "INSERT INTO comments VALUES (100 + {n}, 1, 1, NULL, 9)",
    "DELETE FROM comments WHERE id = {n}",
    "UPDATE posts SET community_id = 30 - community_id WHERE id = {n}",
    "INSERT INTO posts VALUES (7 + {n}, 10, 1, false, 1, '{{a}}')",
    "UPDATE communities SET hidden = NOT hidden WHERE id = 10 * {n}",
]


def outcomes_of_races(db, level, check):
    """For each pair of writers of different rows, the SQLSTATE of any failure."""
    settings = {"lock_timeout": "5s", "enable_seqscan": "off"}
    one, other = (db.connect(level=level, settings=settings) for _ in "ab")
    outcomes = {}
    for first, second in itertools.product(RACERS, repeat=2):
        try:
            one.execute(f"BEGIN; {first.format(n=1)}")
            other.execute(f"BEGIN; {second.format(n=2)}")
            one.execute("PREPARE TRANSACTION 'first'")
            other.execute("COMMIT")
        except psycopg.Error as error:
            outcomes[first, second] = error.sqlstate
            other.execute("ROLLBACK")
        db.execute("COMMIT PREPARED 'first'")
        check(db)
        db.execute("""DELETE FROM comments WHERE id > 100; DELETE FROM posts WHERE id > 7;
                      INSERT INTO comments VALUES (1, 1, 1), (2, 1, 2) ON CONFLICT DO NOTHING""")
    return outcomes


def test_writers_wait_and_fail_only_as_on_untracked_tables(forum, new_database, level):
    untracked = new_database()
    create_forum(untracked)
    track_shapes(forum)
    expected = outcomes_of_races(untracked, level, lambda _: None)
    assert outcomes_of_races(forum, level, assert_shapes_exact) == expected


def test_many_writers_of_one_parent_all_commit(forum, level):
    forum.execute("CREATE SEQUENCE ids START 100")
    forum.execute(f"ALTER DATABASE {forum.name} SET sharded_counter.compact_interval = 10")
    queries = {name: SHAPES[name] for name in ("two_hops", "every_post", "authors")}
    for name, query in queries.items():
        track(forum, query, name)
    script = """\\set n random(1, 3)
        BEGIN;
        INSERT INTO comments VALUES (nextval('ids'), :n, :client_id, NULL, 1);
        INSERT INTO votes VALUES (nextval('ids'), 4 - :n, 1, 1, 1);
        INSERT INTO posts VALUES (nextval('ids'), 10, 1, false);
        COMMIT;"""
    reader, janitor = forum.connect(), forum.connect()

    def check():
        for name, query in queries.items():
            assert_exact(reader, query, name)

    meanwhile(
        lambda: pgbench(forum, script, clients=6, transactions=40, level=level),
        check,
        lambda: janitor.execute("CALL sc_compact()"),
    )
    check()


@pytest.mark.parametrize("ending", ["COMMIT", "ROLLBACK"])
@pytest.mark.parametrize("filing", ["CALL sc_compact()", "SELECT sc_repair('v')"])
def test_nobody_waits_for_a_filing_or_files_it_again(forum, level, filing, ending):
    track(forum, TWO_HOPS)
    forum.execute(f"{WRITES[0]}; {WRITES[2]}")
    forum.execute("BEGIN")
    forum.execute(filing)
    forum.execute("PREPARE TRANSACTION 'filing'; SET lock_timeout = '5s'")
    writer = forum.connect(level=level, settings={"lock_timeout": "5s"})
    writer.execute("INSERT INTO comments VALUES (20, 1); UPDATE posts SET community_id = 10")
    forum.execute("CALL sc_compact()")
    writer.execute(f"BEGIN; {WRITES[7]}")
    assert_exact(writer, TWO_HOPS)
    forum.execute(f"{ending} PREPARED 'filing'")
    assert_exact(writer, TWO_HOPS)
    writer.execute("COMMIT")
    forum.execute("CALL sc_compact()")
    assert_exact(forum, TWO_HOPS)


def test_an_error_over_two_tables_lasts_until_the_row_is_corrected(forum):
    query = ONE_HOP.replace("count(*)", "sum(100 / (p.weight - c.score))")
    track(forum, query)
    track(forum, TWO_HOPS, "w")
    forum.execute("INSERT INTO comments VALUES (20, 1, 1, NULL, 2)")
    with raises_sqlstate("22012"):
        forum.execute("TABLE v")
    with contextlib.suppress(psycopg.errors.DivisionByZero):
        forum.execute("CALL sc_compact()")
    assert_exact(forum, TWO_HOPS, "w")
    forum.execute("UPDATE comments SET score = 3 WHERE id = 20")
    assert_exact(forum, query)
    forum.execute("CALL sc_compact()")
    assert_exact(forum, query)


def test_a_snapshot_that_sees_two_parents_with_one_key(forum):
    track(forum, ONE_HOP)
    old = forum.connect(level="repeatable read")
    old.execute("BEGIN; SELECT FROM users")
    forum.execute("DELETE FROM posts WHERE id = 1")
    old.execute("INSERT INTO posts VALUES (1, 20, 1, false)")
    assert old.value("SELECT count FROM v WHERE community_id = 20") == 4
    old.execute("COMMIT")
    assert forum.rows("TABLE v ORDER BY 1") == [(10, 1), (20, 4), (99, 1)]


@pytest.mark.parametrize("write", [WRITES[0], WRITES[2]], ids=["child", "parent"])
def test_serializable_readers_of_the_view_conflict_with_its_writers(forum, write):
    """Each acts on what the other is about to change, so one of them has to fail."""
    track(forum, ONE_HOP)
    one, other = (forum.connect(level="serializable") for _ in "ab")
    for session in one, other:
        session.execute("BEGIN; SELECT count FROM v WHERE community_id = 10")
    with raises_sqlstate("40001"):
        one.execute(write)
        other.execute("INSERT INTO comments VALUES (20, 2)")
        one.execute("COMMIT")
        other.execute("COMMIT")


def test_the_worker_files_what_commits_leave(forum):
    """So reads cost as little after a load as before it."""
    forum.execute(f"ALTER DATABASE {forum.name} SET sharded_counter.compact_interval = 10")
    track(forum, ONE_HOP)
    forum.connect(level="repeatable read").execute("""
        INSERT INTO posts SELECT i, i, 1, false FROM generate_series(100, 2099) i;
        INSERT INTO comments SELECT i, i FROM generate_series(100, 2099) i""")
    forum.wait_until("SELECT count(*) >= 2000 FROM v_buckets")
    assert_exact(forum, ONE_HOP)
