"""A count through joins adds no wait and no failure to the writers of its tables."""

import contextlib
import itertools

import psycopg
import pytest

from joins import (
    ONE_HOP,
    SHAPES,
    TWO_HOPS,
    WRITES,
    assert_exact,
    assert_shapes_exact,
    create_forum,
    track,
    track_shapes,
)
from support import meanwhile, pgbench, raises_sqlstate


@pytest.fixture
def forum(db):
    create_forum(db)
    return db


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
