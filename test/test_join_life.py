"""A count through joins lives as a count on one table does, and is one count to its user."""

import itertools

import psycopg
import pytest

from joins import (
    DISTINCT,
    ONE_HOP,
    PROBLEMS,
    SCHEMA,
    TABLES,
    TWO_HOPS,
    WRITES,
    assert_exact,
    assert_exact_or_stale,
    assert_shapes_exact,
    create_forum,
    follow_writes,
    objects,
    track,
    track_shapes,
)
from support import meanwhile, notices, raises_sqlstate
from tracked import follow_hint, unseen

ONE_TABLE = "SELECT post_id AS community_id, count(*) FROM comments GROUP BY 1"


@pytest.fixture
def forum(db):
    create_forum(db)
    return db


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
