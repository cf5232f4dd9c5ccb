"""A count through joins, under partitions, TRUNCATE, indexes, dumps and replication."""

import pytest

from joins import (
    DISTINCT,
    EVERY_POST,
    ONE_HOP,
    PROBLEMS,
    ROWS,
    SCHEMA,
    SHAPES,
    TABLES,
    TWO_HOPS,
    WRITES,
    assert_exact,
    assert_shapes_exact,
    create_forum,
    follow_writes,
    objects,
    track,
    track_shapes,
    wait_until_readable,
)
from support import raises_sqlstate
from tracked import with_auto_repair


@pytest.fixture
def forum(db):
    create_forum(db)
    return db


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
