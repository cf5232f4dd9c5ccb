"""A function in FROM, such as unnest, by which one row counts in any number of groups."""

import pytest

from support import raises_sqlstate
from tracked import follow_hint, unseen

TABLE = """
    CREATE TYPE item AS (sku text, amount int);
    CREATE TABLE t (id int, tags text[], numbers int[], path text, doc jsonb, items item[]);
    INSERT INTO t VALUES
        (1, '{a,b}', '{1,2,3}', 'x/y/z', '{"a": 1, "b": 2}', ARRAY[('p', 2), NULL]::item[]),
        (2, '{a,a}', '{5}', 'x/y', '[1, 2]', ARRAY[('p', 3), ('q', NULL)]::item[]),
        (3, '{a,NULL}', '{}', 'x', '{"a": 7}', '{}'),
        (4, '{}', '{NULL,4}', '', '7', NULL),
        (5, NULL, NULL, NULL, NULL, NULL);
    CREATE FUNCTION ancestors(path text) RETURNS SETOF text IMMUTABLE LANGUAGE sql AS $$
        SELECT array_to_string(parts[:n], '/')
        FROM string_to_array(path, '/') parts, generate_subscripts(parts, 1) n $$;
    CREATE FUNCTION halves(n int) RETURNS TABLE (half int, rest int) IMMUTABLE LANGUAGE plpgsql
        AS 'BEGIN WHILE n > 0 LOOP half = n / 2; rest = n % 2; n = half; RETURN NEXT; END LOOP;
            END';
    CREATE FUNCTION pairs(n int) RETURNS SETOF record IMMUTABLE LANGUAGE sql
        AS 'SELECT i, i::text FROM generate_series(1, n) i'
"""
BY_TAG = "SELECT tag, count(*) FROM t, unnest(tags) tag GROUP BY 1"
QUERIES = [
    BY_TAG,
    "SELECT tag, sum(id) FROM t CROSS JOIN LATERAL unnest(tags) tag WHERE tag <> 'b' GROUP BY 1",
    "SELECT n, count(tag) FROM t, unnest(tags) WITH ORDINALITY u (tag, n) GROUP BY n",
    "SELECT tag, count(*) FROM t LEFT JOIN LATERAL unnest(tags) tag ON true GROUP BY 1",
    "SELECT i, n, count(*) FROM t LEFT JOIN unnest(numbers) WITH ORDINALITY u (n, i) ON n > id"
    " WHERE n IS DISTINCT FROM 3 GROUP BY 1, 2",
    "SELECT tag, count(*) FROM t JOIN unnest(tags) tag ON tag > 'a' OR id = 2 GROUP BY 1",
    "SELECT tag, sum(n), count(*) FROM t, unnest(tags, numbers) u (tag, n) GROUP BY 1",
    "SELECT tag, avg(m) FROM t, unnest(tags) tag, unnest(numbers) n, generate_series(1, n) m"
    " WHERE n + length(tag) <> 3 GROUP BY 1",
    "SELECT count(*), sum(n) FROM t, unnest(numbers) n",
    "SELECT level, count(*) FROM generate_series(1, 3) level, t WHERE id > level GROUP BY 1",
    "SELECT n, count(*) FROM t, generate_series(1, 2) n GROUP BY 1",
    "SELECT key, sum(value::int) FROM t, jsonb_each_text(doc)"
    " WHERE jsonb_typeof(doc) = 'object' GROUP BY 1",
    "SELECT sku, sum(amount), count(*) FROM t, unnest(items) GROUP BY 1",
    "SELECT a, count(*) FROM t, ancestors(path) a GROUP BY 1 HAVING count(*) > 1",
    "SELECT rest, sum(half) FROM t, halves(id) GROUP BY 1",
    "SELECT b, sum(a) FROM t, pairs(id) AS (a int, b text) GROUP BY 1",
    "SELECT size, count(*) FROM t, cardinality(tags) size GROUP BY 1",
    "SELECT u.id, count(t.*) FROM t, unnest(numbers) u (id) GROUP BY 1",
]
WRITES = [
    "INSERT INTO t SELECT t.* FROM t, generate_series(1, 60)",
    "UPDATE t SET tags = tags || '{c,a}', numbers = numbers[2:], path = 'w/' || path WHERE id < 5",
    "UPDATE t SET id = id + 1, doc = '{\"c\": 3}' WHERE id % 2 = 0",
    "DELETE FROM t WHERE id = 3",
]


@pytest.fixture
def t(db):
    db.execute(TABLE)
    return db


def track_all(db, *, inserts_only=False):
    for number, query in enumerate(QUERIES):
        db.execute("CALL sc_track(%s, %s, %s)", [f"v{number}", query, inserts_only])


def assert_all_exact(db):
    for number, query in enumerate(QUERIES):
        counted = sorted(db.rows(f"TABLE v{number}"), key=repr)
        assert counted == sorted(db.rows(query), key=repr), query


def test_a_hand_count(t):
    t.execute("CALL sc_track('v', %s)", [BY_TAG])
    assert t.rows("TABLE v ORDER BY 1") == [("a", 4), ("b", 1), (None, 1)]
    t.execute("UPDATE t SET tags = '{b,c}' WHERE id = 2; DELETE FROM t WHERE id = 3")
    assert t.rows("TABLE v ORDER BY 1") == [("a", 1), ("b", 2), ("c", 1)]


def test_each_shape_follows_writes(t):
    track_all(t)
    assert_all_exact(t)
    for write in WRITES:
        t.execute(f"BEGIN; {write}")
        assert_all_exact(t)
        t.execute("COMMIT")
    for number in range(len(QUERIES)):
        assert t.rows("SELECT sc_verify(%s)", [f"v{number}"]) == []
    t.execute("TRUNCATE t")
    assert_all_exact(t)


def test_verify_and_repair(t):
    t.execute("CALL sc_track('v', %s)", [BY_TAG])
    unseen(t, "DELETE FROM t WHERE id = 1")
    assert t.rows("SELECT key->>'tag', expected FROM sc_verify('v')") == [
        ("a", {"count": 3}),
        ("b", None),
    ]
    assert t.value("SELECT sc_repair('v')") == 2
    assert t.rows("TABLE v ORDER BY 1") == [("a", 3), (None, 1)]


@pytest.mark.parametrize("inserts_only", [False, True])
def test_a_dump_whole_and_in_two_parts(t, new_database, inserts_only):
    track_all(t, inserts_only=inserts_only)
    for parts in ([], ["--schema-only"], ["--data-only"]):
        if parts != ["--data-only"]:
            copy = new_database(extension=False)
        copy.run("psql", "-Xq", "-vON_ERROR_STOP=1", input=t.run("pg_dump", *parts).stdout)
        if parts != ["--schema-only"]:
            copy.execute("INSERT INTO t SELECT * FROM t")
            assert_all_exact(copy)


@pytest.mark.parametrize("inserts_only", [False, True])
def test_retracking_onto_a_narrower_table(t, inserts_only):
    t.execute("ALTER TABLE t RENAME TO first")
    t.execute("CREATE TABLE t AS SELECT 1 AS c1, 2 AS c2, 3 AS c3, * FROM first")
    kept = [number for number, query in enumerate(QUERIES) if "t.*" not in query]
    for number in kept:
        t.execute("CALL sc_track(%s, %s, %s)", [f"v{number}", QUERIES[number], inserts_only])
    t.execute("BEGIN; ALTER TABLE t RENAME TO old; ALTER TABLE first RENAME TO t")
    for number in kept:
        t.execute("CALL sc_retrack(%s)", [f"v{number}"])
    t.execute("COMMIT; DROP TABLE old")
    t.execute("CALL sc_track(%s, %s)", [f"v{len(kept)}", QUERIES[-1]])
    t.execute(WRITES[0])
    assert_all_exact(t)


def test_retracking_to_a_function_and_back(t):
    t.execute("CALL sc_track('v', 'SELECT tags[1] AS tag, count(*) FROM t GROUP BY 1')")
    t.execute("CALL sc_retrack('v', %s)", [BY_TAG])
    assert t.rows("TABLE v ORDER BY 1") == [("a", 4), ("b", 1), (None, 1)]
    follow_hint(t, "ALTER TABLE t ALTER tags TYPE text[] USING tags || '{b}'")
    assert t.rows("TABLE v ORDER BY 1") == [("a", 4), ("b", 6), (None, 1)]
    t.execute("CALL sc_retrack('v', 'SELECT tags[1] AS tag, count(*) FROM t GROUP BY 1')")
    assert t.rows("TABLE v ORDER BY 1") == [("a", 3), ("b", 2)]


def test_a_history_keeps_its_functions(t):
    query = "SELECT tag, count(*), max(id){} FROM t, unnest({}) tag GROUP BY 1".format
    t.execute("CALL sc_track('v', %s, true)", [query("", "tags")])
    t.execute("DELETE FROM t WHERE id > 1")
    with raises_sqlstate("0A000", "other functions in FROM"):
        t.execute("CALL sc_retrack('v', %s)", [query("", "tags[2:]")])
    t.execute("CALL sc_retrack('v', %s)", [query(", sum(id)", "tags")])
    assert t.rows("TABLE v ORDER BY 1") == [("a", 4, 3, 1), ("b", 1, 1, 1), (None, 1, 3, None)]


def test_results_beyond_work_mem_and_an_error_among_them(db):
    db.execute("CREATE TABLE t (n int, zero int); SET work_mem = '64kB'")
    db.execute("""CALL sc_track('v', $$SELECT i % 2, count(*) FROM t, generate_series(1, n) i
                                       WHERE 1 / (i - zero) < 2 GROUP BY 1$$)""")
    with raises_sqlstate("22012"):
        db.execute("INSERT INTO t VALUES (50000, 40000)")
    db.execute("INSERT INTO t VALUES (50001, 0), (2, 0)")
    assert db.rows("TABLE v ORDER BY 1") == [(0, 25001), (1, 25002)]


def test_a_function_keeps_no_memory_from_row_to_row(db):
    db.execute("CREATE TABLE t (doc jsonb)")
    db.execute("CALL sc_track('v', 'SELECT key, count(*) FROM t, jsonb_each(doc) GROUP BY 1')")
    db.execute("""INSERT INTO t SELECT '{"a": 1}' FROM generate_series(1, 20000)""")
    held = "SELECT sum(total_bytes) FROM pg_backend_memory_contexts WHERE name ~ 'counter expander'"
    assert 0 < db.value(held) < 1_000_000


def test_the_function_runs_as_the_owner(db, owner):
    owner.execute("""
        CREATE TABLE t (n int); GRANT INSERT ON t TO PUBLIC;
        CREATE FUNCTION who(int) RETURNS SETOF text IMMUTABLE LANGUAGE plpgsql
            AS 'BEGIN RETURN NEXT current_user; END';
        REVOKE EXECUTE ON FUNCTION who FROM PUBLIC""")
    owner.execute("CALL sc_track('v', 'SELECT who, count(*) FROM t, who(n) GROUP BY 1')")
    db.execute("CREATE ROLE writer LOGIN")
    db.connect(user="writer").execute("INSERT INTO t VALUES (1)")
    assert db.rows("TABLE v") == [("owner", 1)]


def test_an_argument_takes_select_on_its_column(t, owner):
    t.execute("GRANT SELECT (id), TRIGGER ON t TO owner")
    with raises_sqlstate("42501"):
        owner.execute(
            "CALL sc_track('v', 'SELECT tag, sum(id) FROM t, unnest(tags) tag GROUP BY 1')"
        )


def test_an_element_type_gains_an_attribute(t):
    query = "SELECT sku, n, sum(amount) FROM t, unnest(items) WITH ORDINALITY i (sku, amount, n)"
    t.execute("CALL sc_track('v', %s)", [f"{query} WHERE sku = 'p' GROUP BY 1, 2"])
    t.execute("ALTER TYPE item ADD ATTRIBUTE note text")
    t.execute("INSERT INTO t (items) VALUES (ARRAY[('p', 10, 'gift')]::item[])")
    t.execute("SELECT sc_repair('v')")
    assert t.rows("TABLE v") == [("p", 1, 15)]


@pytest.mark.parametrize(
    ("query", "reason"),
    [
        ("SELECT count(*) FROM t, pg_listening_channels()", r"pg_listening_channels\(\), which is"),
        ("SELECT tag::date FROM t, unnest(tags) tag GROUP BY 1", r"\(tag\)::date, which is not"),
        ("SELECT count(*) FROM t LEFT JOIN unnest(tags) ON random() < 0.5", r"random\(\), which"),
        ("SELECT count(e.*) FROM t, jsonb_each(doc) e", "the whole row of a function"),
        ("SELECT count(*) FROM generate_series(1, 9) n LEFT JOIN t ON id = n", "outer join|unique"),
    ],
)
def test_refused(t, query, reason):
    with raises_sqlstate("0A000", reason):
        t.execute("CALL sc_track('v', %s)", [query])
