"""Sharded tables under many writers, beside other sessions' DDL, and through a dump."""

import random
from functools import partial

import psycopg
import pytest

from support import concurrently, meanwhile, pgbench, raises_sqlstate
from totals import indexed_rows

PARTITIONED = """
    CREATE TABLE t (k int PRIMARY KEY, n sc_count) PARTITION BY RANGE (k);
    CREATE TABLE t_0 PARTITION OF t FOR VALUES FROM (0) TO (10);
    CREATE TABLE t_10 PARTITION OF t FOR VALUES FROM (10) TO (20);
    SELECT sc_shard('t');
"""


def drain(connection, statement):
    try:
        return connection.rows(statement)
    except psycopg.errors.SerializationFailure:
        return []


@pytest.mark.parametrize("columns", ["", ", stats sc_stats"], ids=["separable", "inseparable"])
def test_deletes_and_compaction_lose_nothing_to_writers(db, columns):
    db.execute(f"""
        CREATE TABLE t (k int PRIMARY KEY, n sc_count, total sc_sum {columns})
            PARTITION BY HASH (k);
        CREATE TABLE t_0 PARTITION OF t FOR VALUES WITH (MODULUS 2, REMAINDER 0);
        CREATE TABLE t_1 PARTITION OF t FOR VALUES WITH (MODULUS 2, REMAINDER 1);
        SELECT sc_shard('t')""")
    script = f"\\set k random(1, 4)\nINSERT INTO t VALUES (:k, 1, 0.5 {', 3' if columns else ''})"
    counted = "(sc_summary(stats)).count" if columns else "n"
    delete = f"DELETE FROM t WHERE k = %d RETURNING n, total * 2, {counted}"

    def deleter(seed):
        connection, keys = db.connect(), random.Random(seed)
        return lambda: drain(connection, delete % keys.randint(1, 4))

    written, first, second, _ = meanwhile(
        partial(pgbench, db, script, clients=6, transactions=250),
        deleter(1),
        deleter(2),
        partial(db.connect().execute, "CALL sc_compact('t')"),
    )
    rest = [db.rows(delete % k) for k in range(1, 5)]
    removed = [row for rows in first + second + rest for row in rows]
    assert [sum(column) for column in zip(*removed, strict=True)] == [written] * 3


def test_writers_carry_on_through_sharding_and_new_columns(db):
    db.execute("CREATE TABLE t (k int PRIMARY KEY, n sc_count); INSERT INTO t VALUES (1, 1)")
    writer, owner = db.connect(), db.connect()
    writer.execute("PREPARE add AS INSERT INTO t (k, n) VALUES (1, 1)")
    for command in ("sc_shard('t')", "sc_add_column('t', 'x', 'sc_sum')"):
        owner.execute(f"BEGIN; SELECT {command}")

        def commit():
            db.wait_until_blocked(writer.info.backend_pid)
            owner.execute("COMMIT")

        concurrently(partial(writer.execute, "EXECUTE add"), commit)
    assert db.rows("SELECT * FROM t") == [(1, 3, None)]


def test_an_old_snapshot_hides_nothing_from_ddl(db):
    db.execute("CREATE TABLE t (k int PRIMARY KEY, n sc_count)")
    owner = db.connect(level="repeatable read")
    owner.execute("BEGIN; SELECT 1")
    db.execute("CREATE VIEW v AS TABLE t")
    with raises_sqlstate("2BP01", "public.v depends on it"):
        owner.execute("SELECT sc_shard('t')")

    owner.execute("ROLLBACK; BEGIN; SELECT 1")
    db.execute("DROP VIEW v; ALTER TABLE t ALTER n SET DEFAULT 5")
    owner.execute("SELECT sc_shard('t'); INSERT INTO t (k) VALUES (1); COMMIT")
    assert db.rows("TABLE t") == [(1, 5)]

    # A bucket that sc_unshard cannot see, it cannot fold.
    owner.execute("BEGIN; SELECT 1")
    db.execute("INSERT INTO t_buckets VALUES (1, 2, 99)")
    with raises_sqlstate("40001"):
        owner.execute("SELECT sc_unshard('t')")
    owner.execute("ROLLBACK; BEGIN; SELECT sc_unshard('t'); COMMIT")
    assert db.rows("TABLE t") == [(1, 7)]


def test_detach_concurrently_waits_for_a_pending_write(db):
    db.execute(PARTITIONED)
    writer, owner = db.connect(), db.connect()
    writer.execute("BEGIN; INSERT INTO t VALUES (1, 5)")

    def commit():
        db.wait_until_blocked(owner.info.backend_pid)
        writer.execute("INSERT INTO t VALUES (11, 7); COMMIT")

    detach = "ALTER TABLE t_buckets DETACH PARTITION t_0 CONCURRENTLY"
    concurrently(partial(owner.execute, detach), commit)
    assert db.rows("TABLE t") == [(11, 7)]
    with raises_sqlstate("23514", "no partition"):
        writer.execute("INSERT INTO t VALUES (1, 5)")
    db.execute("DROP TABLE t_buckets CASCADE")
    assert db.rows("SELECT k, n FROM t_0") == [(1, 5)]


def test_a_waiting_writer_follows_its_key_to_a_new_partition(db):
    db.execute(f"{PARTITIONED} CREATE TABLE t_rest PARTITION OF t_buckets DEFAULT")
    db.execute("CREATE TABLE t_20 (LIKE t_buckets)")
    writer, owner = db.connect(), db.connect()
    owner.execute("BEGIN")
    owner.execute("ALTER TABLE t_buckets ATTACH PARTITION t_20 FOR VALUES FROM (20) TO (30)")

    def commit():
        db.wait_until_blocked(writer.info.backend_pid)
        owner.execute("COMMIT")

    concurrently(partial(writer.execute, "INSERT INTO t VALUES (25, 1)"), commit)
    assert db.rows("SELECT k, n FROM t_20") == [(25, 1)]


def test_packing_holds_up_one_partition_only(db):
    db.execute(f"{PARTITIONED} INSERT INTO t VALUES (2, 1), (1, 1)")
    owner = db.connect()
    owner.execute("BEGIN; CALL sc_compact('t_0')")
    writer = db.connect(settings={"lock_timeout": "50ms"})
    with raises_sqlstate("55P03"):
        writer.execute("INSERT INTO t VALUES (1, 1)")
    writer.execute("SET lock_timeout = '30s'")
    writer.execute("INSERT INTO t VALUES (11, 1)")
    assert writer.rows("SELECT n FROM t WHERE k = 11") == [(1,)]


SCHEMA = """
    CREATE EXTENSION sharded_counter;
    CREATE SCHEMA reports;
    CREATE FUNCTION longer(a text, b text) RETURNS text LANGUAGE sql STRICT
        RETURN CASE WHEN length(b) > length(a) THEN b ELSE a END;
    CREATE AGGREGATE sc_merge(text) (sfunc = longer, stype = text);
    CREATE TABLE t (k int PRIMARY KEY, n sc_count DEFAULT 1, stats sc_stats) PARTITION BY LIST (k);
    CREATE TABLE t_1 PARTITION OF t FOR VALUES IN (1);
    CREATE TABLE t_rest (stats sc_stats, n sc_count, k int NOT NULL);
    ALTER TABLE t ATTACH PARTITION t_rest DEFAULT;
    GRANT INSERT, SELECT ON t TO app;
    GRANT USAGE ON SCHEMA reports TO app;
    COMMENT ON TABLE t IS 'kept';
    SELECT sc_shard('t');
    SELECT sc_add_column('t', 'word', 'text');
    ALTER VIEW t RENAME TO renamed;
    ALTER VIEW renamed SET SCHEMA reports;
    INSERT INTO t_buckets (k, n, stats, word, bucket)
    VALUES (1, 1, 0.5, 'a', 0), (1, 2, 1.5, 'abc', 7), (2, 4, 'NaN', NULL, 0);
"""


def test_dump_and_restore(cluster, new_database, tmp_path):
    """All as the database's owner, who is no superuser."""
    cluster.psql("CREATE ROLE keeper LOGIN; CREATE ROLE app LOGIN")
    source = new_database(extension=False, owner="keeper")
    source.connect(user="keeper").execute(SCHEMA)
    archive = tmp_path / "dump"
    source.run("pg_dump", "-Ukeeper", "-Fc", "-f", archive)

    for options in (["--jobs=3"], ["--single-transaction"]):
        target = new_database(extension=False, owner="keeper")
        target.run(
            "pg_restore", "-Ukeeper", "--exit-on-error", "-d", target.name, *options, archive
        )
        app = target.connect(user="app")
        app.execute("INSERT INTO reports.renamed (k, stats, word) VALUES (1, 1, 'ab'), (2, 1, 'z')")
        assert app.rows(
            "SELECT k, n, sc_avg(stats)::text, word FROM reports.renamed ORDER BY k"
        ) == [
            (1, 4, "1.00000000000000000000", "abc"),
            (2, 5, "NaN", "z"),
        ]
        assert app.value("SELECT obj_description('reports.renamed'::regclass)") == "kept"

    keeper = target.connect(user="keeper")
    keeper.execute("SELECT sc_unshard('reports.renamed')")
    assert keeper.rows("SELECT k, n FROM reports.renamed ORDER BY k") == [(1, 4), (2, 5)]


@pytest.mark.parametrize("partitioned", [False, True])
def test_an_index_on_totals_outlasts_a_change_of_columns(db, partitioned):
    db.execute(f"""
        CREATE TABLE scores (id int PRIMARY KEY, score sc_count, old sc_count)
        {"PARTITION BY LIST (id); CREATE TABLE rest PARTITION OF scores DEFAULT" * partitioned};
        SELECT sc_shard('scores'); INSERT INTO scores VALUES (1, 5), (2, 7), (1, 5);
        CALL sc_create_index('scores', 'score DESC NULLS LAST, id', '"The best"');
        CALL sc_create_index('scores', 'old');
        COMMENT ON INDEX "The best" IS 'kept'; ALTER VIEW scores RENAME score TO points""")
    indexes = """SELECT indexname, substring(indexdef FROM 'btree (.*)'),
                        obj_description(quote_ident(indexname)::regclass)
                 FROM pg_indexes WHERE tablename ~ '^scores' AND indexname !~ 'pkey|unsettled'"""

    db.execute("SELECT sc_unshard('scores'); ALTER TABLE scores DROP old")
    assert db.rows(indexes) == [("The best", "(points DESC NULLS LAST, id)", "kept")]
    db.execute("SELECT sc_shard('scores')")
    assert db.rows(indexes) == [
        ("The best", "(points DESC NULLS LAST, id) WHERE (bucket = 0)", "kept")
    ]
    top = "SELECT id, points FROM scores ORDER BY points DESC NULLS LAST LIMIT 1"
    assert indexed_rows(db, top) == [(1, 10)]
