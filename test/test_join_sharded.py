"""A count over a sharded table, whose increments reach it as they are made."""

import pytest

from joins import VIEWS, assert_exact, create_forum, track
from spills import LEAST_MEMORY
from support import meanwhile, pgbench, raises_sqlstate
from tracked import with_auto_repair

QUERIES = {
    "by_post": "SELECT post_id, sum(hits) FROM views GROUP BY 1",
    "popular": "SELECT day, count(*), max(hits) FROM views WHERE hits >= 5 GROUP BY 1",
    "by_community": """SELECT community_id, sum(hits), count(*)
                       FROM views JOIN posts p ON p.id = post_id GROUP BY 1""",
}
PARTITIONED = """
    CREATE TABLE views (post_id int, day int, hits sc_count, PRIMARY KEY (post_id, day))
        PARTITION BY RANGE (day);
    CREATE TABLE first PARTITION OF views FOR VALUES FROM (0) TO (2);
    CREATE TABLE second PARTITION OF views FOR VALUES FROM (2) TO (100000);
    SELECT sc_shard('views')"""
WRITES = [
    "INSERT INTO views VALUES (1, 1, 1), (1, 2, 5), (3, 1, 2), (9, 1, 6), (4, 2, 0)",
    "UPDATE posts SET community_id = 20 WHERE id = 1",
    "INSERT INTO views VALUES (2, 1, -9)",
    "INSERT INTO views VALUES (1, 1, 3); DELETE FROM views WHERE post_id = 1 AND day = 1",
    "INSERT INTO views VALUES (3, 1, 1); SELECT sc_set(ROW(3, 1, 50)::views)",
    "SAVEPOINT s; INSERT INTO views VALUES (5, 2, 7); DELETE FROM views; ROLLBACK TO s",
    "SAVEPOINT s; INSERT INTO views VALUES (5, 2, 7); RELEASE s",
]


def start(db, table=VIEWS):
    create_forum(db)
    db.execute(f"{table}; INSERT INTO views VALUES (1, 1, 4), (2, 1, 9), (2, 2, 5)")
    for name, query in QUERIES.items():
        track(db, query, name)
    return db


@pytest.fixture(params=[VIEWS, PARTITIONED], ids=["plain", "partitioned"])
def forum(db, request):
    return start(db, request.param)


def assert_all_exact(connection):
    for name, query in QUERIES.items():
        assert_exact(connection, query, name)


def follow(connection, writes):
    for write in writes:
        for step in f"BEGIN; {write}", "COMMIT", "CALL sc_compact()":
            connection.execute(step)
            assert_all_exact(connection)


def test_it_follows_every_kind_of_write(forum, level):
    assert forum.rows("TABLE by_community") == [(10, 18, 3)]
    follow(forum.connect(level=level), WRITES)
    assert forum.rows("TABLE by_community ORDER BY 1") == [(10, 5, 2), (20, 55, 3), (30, 7, 1)]


def test_increments_beyond_their_memory(forum):
    many = "INSERT INTO views SELECT i % 9, i, i % 7 FROM generate_series(1, 20000) i"
    session = forum.connect(settings=LEAST_MEMORY)
    for step in f"BEGIN; {many}", f"SAVEPOINT s; {many}", "ROLLBACK TO s", "COMMIT":
        session.execute(step)
        assert_all_exact(session)


def test_a_cursor_keeps_its_groups(forum):
    forum.execute("BEGIN; INSERT INTO views VALUES (1, 1, 1)")
    forum.execute("DECLARE c CURSOR FOR TABLE by_post ORDER BY 1")
    forum.execute("INSERT INTO views VALUES (1, 1, 100); DELETE FROM views WHERE post_id = 2")
    assert forum.rows("FETCH ALL c") == [(1, 5), (2, 14)]


def test_truncate(forum):
    add = "INSERT INTO views VALUES (3, 1, 8)"
    follow(forum, [f"{add}; TRUNCATE views_buckets; {add}", *WRITES[:2]])


@pytest.mark.parametrize(
    "change",
    [
        "DROP TABLE first",
        "TRUNCATE first",
        "ALTER TABLE views_buckets DETACH PARTITION first",
        "INSERT INTO views VALUES (1, 1, 6); TRUNCATE first",
        "INSERT INTO views VALUES (1, 1, 6); DROP TABLE first",
    ],
)
def test_a_partition_expires(db, change):
    start(with_auto_repair(db), PARTITIONED).execute(change)
    db.wait_until("SELECT bool_and(state = 'ready') FROM sc_health")
    assert db.rows("TABLE by_post") == [(2, 5)]
    follow(db, ["INSERT INTO views VALUES (1, 2, 6)"])


def test_a_parallel_restore(forum, new_database, tmp_path):
    forum.execute(WRITES[0])
    forum.run("pg_dump", "--format=custom", "--file", tmp_path / "dump")
    copy = new_database(extension=False)
    copy.run("pg_restore", "--exit-on-error", "--jobs=3", "--dbname", copy.name, tmp_path / "dump")
    follow(copy, WRITES[1:4])


def test_many_writers_of_one_key(db, level):
    db.execute(f"ALTER DATABASE {db.name} SET sharded_counter.compact_interval = 10")
    start(db)
    script = "INSERT INTO views VALUES (1, 1, 1);"
    reader, janitor = db.connect(), db.connect()
    added, *_ = meanwhile(
        lambda: pgbench(db, script, clients=6, transactions=50, level=level),
        lambda: assert_all_exact(reader),
        lambda: janitor.execute("CALL sc_compact()"),
    )
    assert db.value("SELECT sum FROM by_post WHERE post_id = 1") == 4 + added


def test_extremes_and_exact_sums(db):
    db.execute("""CREATE TABLE m (site int, day int, cost sc_sum, low sc_min, high sc_max,
                                  PRIMARY KEY (site, day)); SELECT sc_shard('m')""")
    track(db, "SELECT site, sum(cost) AS cost, min(low), sum(high) FROM m GROUP BY 1")
    db.execute("INSERT INTO m VALUES (1, 1, 0.5, 4, 4), (1, 2, 0.5, 2, 2)")
    for step in "BEGIN; INSERT INTO m VALUES (1, 1, 1.0, 1, 9)", "COMMIT", "CALL sc_compact()":
        db.execute(step)
        assert db.rows("TABLE v") == [(1, 2, 1, 11)]
    db.execute("DELETE FROM m WHERE day = 1")
    assert db.rows("TABLE v") == [(1, 0.5, 2, 2)]


def test_the_table_stays_sharded_while_it_is_counted(db):
    start(db)
    with raises_sqlstate("2BP01"):
        db.execute("SELECT sc_unshard('views')")
    follow(db, WRITES[:1])


@pytest.mark.parametrize("view", ["sc_counters", "sc_stock", "sc_quotas"])
def test_built_in_counters_are_refused(db, view):
    with raises_sqlstate("0A000", view):
        track(db, f"SELECT count(*) FROM {view}")
