"""Sharded tables beside unusual types, and beside what their owners do to the bucket table."""

import pytest

from support import concurrently, raises_sqlstate


@pytest.fixture
def wide(db):
    """A counter with key 1 in three buckets."""
    db.execute("""
        CREATE DOMAIN id AS integer;
        CREATE TABLE t (k id PRIMARY KEY, n sc_count);
        SELECT sc_shard('t');
        INSERT INTO t_buckets (k, n, bucket) SELECT 1, 1, generate_series(0, 2)
    """)
    return db


def test_a_new_column_ignores_its_domains_default(wide):
    wide.execute("""
        CREATE DOMAIN credits AS integer DEFAULT 100;
        CREATE AGGREGATE sc_merge(credits) (sfunc = int4pl, stype = integer);
        SELECT sc_add_column('t', 'c', 'credits')
    """)
    assert wide.rows("TABLE t") == [(1, 3, None)]


def test_an_aggregate_gets_the_columns_collation(db):
    db.execute("""
        CREATE FUNCTION collation_of(a text, b text) RETURNS text STRICT LANGUAGE plpgsql
            AS 'BEGIN RETURN pg_collation_for(a); END';
        CREATE AGGREGATE sc_merge(text) (sfunc = collation_of, stype = text);
        CREATE TABLE t (k integer PRIMARY KEY, s text COLLATE "POSIX");
        SELECT sc_shard('t');
        INSERT INTO t VALUES (1, 'a'), (1, 'b')
    """)
    assert db.value("SELECT s FROM t") == '"POSIX"'


def test_a_domains_new_check_sees_pending_keys(wide):
    wide.execute("BEGIN; INSERT INTO t VALUES (-1, 1)")
    with raises_sqlstate("23514"):
        wide.execute("ALTER DOMAIN id ADD CHECK (VALUE > 0)")


def test_errors_use_the_views_column_names(wide):
    wide.execute("ALTER VIEW t RENAME COLUMN k TO post")
    with raises_sqlstate("22004", 'column "post"'):
        wide.execute("INSERT INTO t VALUES (NULL, 1)")


def test_no_partitioning_by_bucket(db):
    db.execute("""
        CREATE TABLE t (k integer PRIMARY KEY, n sc_count) PARTITION BY LIST (k);
        SELECT sc_shard('t')
    """)
    with raises_sqlstate("0A000", "key columns only"):
        db.execute("CREATE TABLE part PARTITION OF t_buckets DEFAULT PARTITION BY HASH (bucket)")


def test_an_overflow_names_no_key_that_the_reader_may_not_see(wide):
    wide.execute("""
        INSERT INTO t_buckets (k, n, bucket) SELECT 4711, 9e18, generate_series(0, 1);
        CREATE ROLE app LOGIN; GRANT SELECT (n) ON t TO app
    """)
    for user, shown in (("postgres", True), ("app", False)):
        with raises_sqlstate("22003") as caught:
            wide.connect(user=user).execute("SELECT n FROM t")
        assert ("4711" in caught.value.diag.message_hint) == shown


def test_a_broken_counter_stops_no_other(wide):
    wide.execute("""
        ALTER TABLE t_buckets DROP CONSTRAINT t_pkey;
        INSERT INTO sc_buckets SELECT 'a', generate_series(0, 2), 1, now()
    """)
    admin, warnings = wide.connect(), []
    admin.add_notice_handler(lambda notice: warnings.append(notice.message_primary))
    admin.execute("CALL sc_compact()")
    assert [warning.split(":")[0] for warning in warnings] == ['skipping broken counter "t"']
    assert admin.rows("SELECT counters::text, state, bucket_rows FROM sc_status ORDER BY 1") == [
        ("sc_counters", "ready", 1),
        ("sc_quotas", "ready", 0),
        ("sc_slots", "ready", 0),
        ("sc_stock", "ready", 0),
        ("t", "broken", None),
    ]


def test_a_delete_leaves_a_row_that_was_given_to_another_key(wide):
    mover, remover = wide.connect(), wide.connect()
    mover.execute("BEGIN; UPDATE t_buckets SET k = 2")

    def commit():
        wide.wait_until_blocked(remover.info.backend_pid)
        mover.execute("COMMIT")

    assert concurrently(lambda: remover.rows("DELETE FROM t RETURNING *"), commit)[0] == []
    assert wide.rows("TABLE t") == [(2, 3)]


def test_descending_order_while_the_index_is_swapped(db):
    """gate() holds the planner between choosing a path and making its plan."""
    db.execute("""
        CREATE TABLE t (k integer PRIMARY KEY, n sc_count);
        SELECT sc_shard('t');
        INSERT INTO t_buckets (k, n) SELECT generate_series(1, 10000), 1;
        ANALYZE t_buckets;
        CREATE FUNCTION gate() RETURNS integer STABLE LANGUAGE plpgsql
            AS 'BEGIN PERFORM pg_advisory_xact_lock_shared(1); PERFORM FROM pg_am; RETURN 0; END'
    """)
    old, indexer, reader = db.connect(level="repeatable read"), db.connect(), db.connect()
    old.execute("BEGIN; SELECT 1")
    db.execute("SELECT pg_advisory_lock(1)")

    def read():
        db.wait_until_blocked(indexer.info.backend_pid)
        return reader.rows("""SELECT k FROM t, generate_series(1, 1) i
                              WHERE k + i <> ALL (ARRAY[gate()]) ORDER BY k DESC LIMIT 2""")

    def swap():
        db.wait_until_blocked(reader.info.backend_pid)
        old.execute("COMMIT")
        db.wait_until("SELECT to_regclass('t_pkey_ccold') IS NOT NULL")
        db.execute("SELECT pg_advisory_unlock(1)")

    rows, *_ = concurrently(
        read, swap, lambda: indexer.execute("REINDEX TABLE CONCURRENTLY t_buckets")
    )
    assert rows == [(10000,), (9999,)]


def test_a_nodes_number_is_not_part_of_the_schema(db):
    db.execute("""
        SET sharded_counter.node_id = 1;
        CREATE TABLE t (k integer PRIMARY KEY, n sc_count);
        INSERT INTO t VALUES (1, 1);
        SELECT sc_shard('t')
    """)
    assert db.value("SELECT bucket FROM t_buckets") == 65536
    assert "65536" not in db.run("pg_dump", "--schema-only").stdout


@pytest.mark.parametrize(("stored", "arriving"), [("NaN", "1"), ("Infinity", "1"), ("1", "NULL")])
def test_a_delete_that_cannot_tell_what_arrived(db, stored, arriving):
    db.execute("CREATE TABLE t (k int PRIMARY KEY, n sc_count, total sc_sum); SELECT sc_shard('t')")
    db.execute(f"INSERT INTO t VALUES (1, 1, '{stored}')")
    writer, deleter = db.connect(), db.connect()
    writer.execute(f"BEGIN; UPDATE t_buckets SET n = 2, total = total + {arriving}")

    def commit():
        db.wait_until_blocked(deleter.info.backend_pid)
        writer.execute("COMMIT")

    with raises_sqlstate("40001", "cannot separate them"):
        concurrently(lambda: deleter.execute("DELETE FROM t"), commit)


def test_a_delete_of_counts_keeps_what_its_statement_adds_to_a_pending_key(db):
    db.execute("CREATE TABLE t (k int PRIMARY KEY, n sc_count); SELECT sc_shard('t')")
    db.execute("BEGIN; INSERT INTO t VALUES (1, 5)")
    db.execute("WITH gone AS (DELETE FROM t) INSERT INTO t VALUES (1, 2)")
    assert db.rows("TABLE t") == [(1, 2)]


def test_the_keys_tablespace_and_a_replica_identity(db):
    db.execute("SET allow_in_place_tablespaces = on")
    db.execute(f"CREATE TABLESPACE {db.name} LOCATION ''")
    db.execute(f"""
        CREATE TABLE t (k int PRIMARY KEY USING INDEX TABLESPACE {db.name}, n sc_count);
        ALTER TABLE t REPLICA IDENTITY USING INDEX t_pkey; SELECT sc_shard('t')
    """)
    assert db.rows("""SELECT tablespace, relreplident FROM pg_indexes, pg_class
                      WHERE indexname = 't_pkey' AND relname = 't_buckets'""") == [(db.name, "d")]
    db.execute("DROP TABLE t_buckets CASCADE")
    db.execute(f"DROP TABLESPACE {db.name}")
