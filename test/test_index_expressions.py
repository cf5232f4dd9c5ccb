"""Indexes on expressions of a counter's columns, and ordinary ones on its key columns."""

import pytest

from support import notices, raises_sqlstate
from totals import WITH_INDEX, indexed_rows, spread

RATIO = "SELECT k FROM t WHERE down <> 0 ORDER BY up / down DESC LIMIT 2"
PARTITIONING = """PARTITION BY RANGE (k);
    CREATE TABLE low PARTITION OF t FOR VALUES FROM (0) TO (50);
    CREATE TABLE high (down sc_count, up sc_count, k int NOT NULL);
    ALTER TABLE t ATTACH PARTITION high DEFAULT"""


def create(db, layout=""):
    db.execute(f"""CREATE TABLE t (k int PRIMARY KEY, up sc_count, down sc_count) {layout};
                  INSERT INTO t SELECT i, 3 * i, 2 FROM generate_series(1, 100) i;
                  SELECT sc_shard('t')""")


def unsettled(db):
    return db.rows("SELECT DISTINCT k FROM t_buckets WHERE bucket <> 0 ORDER BY k")


@pytest.mark.parametrize("layout", ["", PARTITIONING], ids=["plain", "partitioned"])
def test_it_serves_orders_pages_and_ranges(db, layout):
    create(db, layout)
    db.execute("CALL sc_create_index('t', '(up - down) DESC, k DESC')")
    spread(db, "INSERT INTO t VALUES (1, 148, 0), (100, 0, 100)")
    order = "ORDER BY up - down DESC, k DESC LIMIT 2"
    assert indexed_rows(db, f"SELECT k, up - down FROM t {order}") == [(1, 297), (99, 295)]
    page = f"SELECT k FROM t WHERE (up - down, k) < (100, 34) {order}"
    assert indexed_rows(db, page) == [(100,), (33,)]
    db.execute("CALL sc_create_index('t', '(1 / down)')")
    db.execute("INSERT INTO t VALUES (70, 0, -2)")
    assert indexed_rows(db, "SELECT sum(k) FROM t WHERE up - down BETWEEN 97 AND 98") == [(133,)]


@pytest.mark.parametrize(
    "columns", ["mean", "score", "coalesce(mean, 5)", "(n * score)", "round(mean / n, 1)"]
)
def test_any_column_of_a_tracked_count(db, new_database, columns):
    query = (
        "SELECT k, count(*) AS n, avg(x) AS mean, coalesce(sum(x), 0) AS score FROM s GROUP BY k"
    )
    db.execute("""CREATE TABLE s AS SELECT i % 50 AS k, CASE WHEN i % 10 > 0 THEN i - 99 END AS x
                  FROM generate_series(1, 220) i""")
    db.execute("CALL sc_track('v', %s)", [query])
    db.execute("CALL sc_create_index('v', %s)", [columns])
    spread(db, "INSERT INTO s VALUES (3, 500), (60, NULL)")
    db.execute("DELETE FROM s WHERE k = 7 OR x = 12")
    copy = new_database(extension=False)
    copy.run("psql", "-Xq", "-vON_ERROR_STOP=1", input=db.run("pg_dump").stdout)
    copy.execute("CALL sc_retrack('v', %s)", [query.replace("k, ", "k, sum(k), ")])
    for each in db, copy:
        assert indexed_rows(each, f"SELECT {columns} FROM v ORDER BY 1") == each.rows(
            f"SELECT {columns} FROM v_query ORDER BY 1"
        )


def test_a_part_of_a_total_fails_nobody(db):
    create(db)
    db.execute("CALL sc_create_index('t', '(up / down)')")
    writer = db.connect()
    writer.execute("BEGIN; INSERT INTO t VALUES (1, 0, 0); PREPARE TRANSACTION 'busy'")
    db.execute("INSERT INTO t VALUES (1, 997, 1)")
    writer.execute("COMMIT PREPARED 'busy'")
    db.connect().execute("INSERT INTO t VALUES (1, 0, -2)")
    assert indexed_rows(db, RATIO) == [(1,), (100,)]
    db.execute("CALL sc_compact('t')")
    assert unsettled(db) == []


def test_a_total_that_has_no_entry_fails_only_queries_that_work_it_out(db):
    create(db)
    db.execute("CALL sc_create_index('t', '(up / down)')")
    db.execute("CALL sc_create_index('t', 'up, (1 / down)')")
    db.execute("INSERT INTO t VALUES (100, 0, -2), (200, 1, 0)")
    db.execute("CALL sc_compact('t')")
    assert unsettled(db) == [(100,), (200,)]
    assert indexed_rows(db, RATIO) == [(99,), (98,)]
    assert indexed_rows(db, "SELECT k FROM t WHERE down <> 0 AND up / down = 3") == [(2,)]
    assert indexed_rows(db, "SELECT k FROM t ORDER BY up LIMIT 1") == [(200,)]
    assert db.rows("SELECT * FROM sc_health WHERE problem IS NOT NULL") == []
    with raises_sqlstate("22012"):
        db.execute(f"{WITH_INDEX}; SELECT k FROM t ORDER BY up / down LIMIT 1")
    with raises_sqlstate("22012"):
        db.execute("CALL sc_create_index('t', '(1 / (down - 2))')")


def test_a_cast_that_is_not_supported_fails_no_writer(db):
    db.execute("CREATE TABLE t (k int, x numeric); CREATE INDEX ON t (k, x)")
    db.execute("CALL sc_track('v', 'SELECT k, max(x) FROM t GROUP BY k')")
    db.execute("CALL sc_create_index('v', '(max::int)')")
    db.execute("INSERT INTO t VALUES (1, 'NaN')")
    assert db.rows("SELECT k, max::text FROM v") == [(1, "NaN")]


def test_a_hidden_key_does_not_fail_the_query(db, owner):
    create(db)
    db.execute("CALL sc_create_index('t', '(up / down)')")
    db.execute("""INSERT INTO t VALUES (100, 0, -2); GRANT SELECT ON t TO owner;
                  ALTER TABLE t_buckets ENABLE ROW LEVEL SECURITY;
                  CREATE POLICY p ON t_buckets USING (k IN (SELECT generate_series(1, 50)))""")
    top = "SELECT k FROM t ORDER BY up / down DESC LIMIT 1"
    assert indexed_rows(db, top, user="owner") == [(50,)]


def test_an_entry_that_is_too_long(db):
    db.execute("CREATE TABLE t (k int PRIMARY KEY, n sc_sum); SELECT sc_shard('t')")
    db.execute("CALL sc_create_index('t', 'n')")
    digits = "(SELECT string_agg(abs(hashint4(i))::text, '') FROM generate_series(1, 900) i)"
    db.execute(f"INSERT INTO t VALUES (1, {digits}::numeric), (2, 5)")
    assert indexed_rows(db, "SELECT k FROM t ORDER BY n") == [(2,), (1,)]


def test_a_users_function_runs_as_the_owner(db, owner):
    create(owner)
    owner.execute("""CREATE FUNCTION rank_of(n bigint) RETURNS bigint IMMUTABLE LANGUAGE plpgsql AS
                     $$ BEGIN ASSERT current_user = 'owner'; RETURN -n; END $$""")
    db.execute("CALL sc_create_index('t', '(rank_of(up) + rank_of(1))')")
    spread(db, "INSERT INTO t VALUES (1, 500, 0)")
    db.execute("CALL sc_compact('t')")
    top = "SELECT k FROM t ORDER BY rank_of(up) + rank_of(1) LIMIT 2"
    assert indexed_rows(db, top, user="owner") == [(1,), (100,)]


def test_it_follows_unsharding_and_sharding(db):
    create(db)
    db.execute("CALL sc_create_index('t', 'abs(up - 100), (k % 7 - down) DESC', 'near')")
    db.execute("ALTER VIEW t RENAME up TO yes; SELECT sc_unshard('t')")
    assert db.value("SELECT pg_get_indexdef('near'::regclass)").endswith(
        "(abs(((yes)::bigint - 100)), (((k % 7) - (down)::bigint)) DESC)"
    )
    db.execute("CREATE INDEX of_key ON t ((k % 2)); SELECT sc_shard('t')")
    assert indexed_rows(db, "SELECT k FROM t ORDER BY abs(yes - 100) LIMIT 2") == [(33,), (34,)]
    assert "WHERE" not in db.value("SELECT pg_get_indexdef('of_key'::regclass)")


def test_a_superuser_who_shards_runs_no_check_of_the_owners(db, owner):
    """The index is made again from its text, and parsing a constant checks its domain."""
    owner.execute("""CREATE FUNCTION who() RETURNS boolean LANGUAGE plpgsql
                     AS $$ BEGIN RAISE NOTICE '%', current_user; RETURN true; END $$;
                     CREATE DOMAIN weight AS int CHECK (who());
                     CREATE TABLE t (k int PRIMARY KEY, n sc_count);
                     CREATE INDEX ON t ((n * ('{2}'::weight[])[k]))""")
    db.execute("REVOKE CREATE ON SCHEMA public FROM owner, PUBLIC")
    superuser = db.connect()
    said = notices(superuser)
    superuser.execute("SELECT sc_shard('t'); SELECT sc_unshard('t')")
    assert said == ["owner", "owner"]


def test_on_named_counters_it_survives_a_dump(db, new_database):
    db.execute("SELECT sc_increment('a', -5), sc_increment('b', 3)")
    db.execute("CALL sc_create_index('sc_counters', 'abs(total)')")
    db.execute("CREATE FUNCTION mine(n bigint) RETURNS bigint IMMUTABLE RETURN n")
    with raises_sqlstate("0A000", "built-in"):
        db.execute("CALL sc_create_index('sc_counters', 'mine(total)')")
    copy = new_database(extension=False)
    copy.run("psql", "-Xq", "-vON_ERROR_STOP=1", input=db.run("pg_dump").stdout)
    assert indexed_rows(copy, "SELECT key FROM sc_counters ORDER BY abs(total)") == [("b",), ("a",)]


@pytest.mark.parametrize("layout", ["", "PARTITION BY HASH (post)"], ids=["plain", "partitioned"])
@pytest.mark.parametrize(
    ("index", "clauses"),
    [
        ("day, post", "ORDER BY day, post"),
        ("day, post", "WHERE (day, post) < (5, 9) AND n > 1 ORDER BY day DESC, post DESC"),
        ("day DESC", "WHERE day > 2 ORDER BY day DESC"),
        ("(day * post)", "ORDER BY day * post"),
    ],
)
def test_an_ordinary_index_on_key_columns_gives_the_order(db, level, layout, index, clauses):
    db.execute(f"CREATE TABLE t (post int, day int, n sc_count, PRIMARY KEY (post, day)) {layout}")
    for n in range(2 if layout else 0):
        db.execute(f"CREATE TABLE t{n} PARTITION OF t FOR VALUES WITH (MODULUS 2, REMAINDER {n})")
    rows = "SELECT i / 7, i % 7, i % 3 FROM generate_series({}) i".format
    db.execute(f"INSERT INTO t {rows('1, 200')}; CREATE INDEX ON t ({index}); SELECT sc_shard('t')")
    spread(db, f"INSERT INTO t {rows('1, 250, 4')}", 3)
    reader = db.connect(level=level)
    reader.execute(f"BEGIN; INSERT INTO t {rows('1, 300, 5')}")
    query = f"SELECT day, post, n FROM t {clauses}"
    sorted_by = {"day, post": lambda row: row[:2], "day DESC": lambda row: row[0]}.get(
        index, lambda row: row[0] * row[1]
    )
    expected = reader.rows(query.replace("FROM t", "FROM (TABLE t OFFSET 0) t"))
    reader.execute(WITH_INDEX)
    assert "Sort  " not in str(reader.rows(f"EXPLAIN {query}"))
    found = reader.rows(query)
    assert sorted(found) == sorted(expected)
    assert list(map(sorted_by, found)) == list(map(sorted_by, expected))


def test_the_planner_chooses_an_ordinary_index_for_a_page(db):
    db.execute("""CREATE TABLE t (post int, day int, n sc_count, PRIMARY KEY (post, day));
                  INSERT INTO t SELECT i, i % 3, 1 FROM generate_series(1, 5000) i;
                  CREATE INDEX ON t (day); SELECT sc_shard('t'); ANALYZE t_buckets""")
    reader = db.connect()
    reader.execute("BEGIN")
    assert reader.rows("SELECT day FROM t ORDER BY day DESC LIMIT 5") == [(2,)] * 5
    assert (
        reader.value("""SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_xact_user_tables
                           WHERE relname = 't_buckets'""")
        < 20
    )
