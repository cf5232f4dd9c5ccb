"""Counts through joins, where an expression, a snapshot or a size is out of the ordinary."""

import pytest

from joins import ONE_HOP, WRITES, assert_exact, create_forum, track
from support import concurrently, raises_sqlstate

INNER = "FROM posts p JOIN comments c ON c.post_id = p.id"
LEFT = "FROM posts p LEFT JOIN comments c ON c.post_id = p.id"
QUERIES = {
    "an empty array": f"SELECT c.score <> ALL ('{{}}') AS k, count(*) {LEFT} GROUP BY 1",
    "a function of one value": f"SELECT k, count(*) {INNER}, abs(c.score) k GROUP BY 1",
    "a function that is also a key": f"""SELECT abs(c.score), sum(k) {INNER}, abs(c.score) k
                                         GROUP BY 1""",
    "a domain that has no null": """SELECT p.id, n::int FROM posts p LEFT JOIN (
                                        SELECT post_id, count(*)::known AS n FROM votes GROUP BY 1
                                    ) x ON x.post_id = p.id""",
    "a collation in an extreme": """SELECT hidden, max(name COLLATE "POSIX") < 'd' AS k
                                    FROM communities m JOIN posts p ON p.community_id = m.id
                                    GROUP BY 1""",
}


@pytest.fixture
def forum(db):
    create_forum(db)
    db.execute("CREATE DOMAIN known AS int NOT NULL")
    return db


def assert_follows_writes(connection, query):
    track(connection, query)
    for write in WRITES:
        connection.execute(write)
        assert_exact(connection, query)


@pytest.mark.parametrize("name", QUERIES)
def test_an_unusual_expression(forum, name):
    assert_follows_writes(forum, QUERIES[name])


def test_a_json_path_has_a_value_for_a_missing_row(forum, need_version):
    need_version(17)
    exists = "JSON_EXISTS(jsonb '1', '$ ? ($x == null)' PASSING c.score AS x)"
    assert_follows_writes(forum, f"SELECT p.id, count(*) FILTER (WHERE {exists}) {LEFT} GROUP BY 1")


@pytest.mark.parametrize(
    "query",
    [
        """SELECT count(*) FROM (SELECT id, any_case COLLATE "default" AS word FROM words) x
           JOIN words w USING (id) WHERE x.word = w.other""",
        """SELECT w.id, max(x.any_case COLLATE "default") = w.other AS is_same
           FROM words x JOIN words w USING (id) GROUP BY 1""",
        """SELECT w.id, max(x.any_case COLLATE "C") = w.other AS is_same
           FROM words x JOIN words w USING (id) GROUP BY 1""",
    ],
)
def test_a_collation_that_would_win_or_lose_otherwise_is_refused(db, query):
    if not db.rows("SELECT FROM pg_collation WHERE collname = 'und-x-icu'"):
        pytest.skip("this PostgreSQL was built without ICU")
    db.execute("""CREATE COLLATION blind (provider = icu, locale = 'und-u-ks-level2',
                                          deterministic = false);
                  CREATE TABLE words (id int PRIMARY KEY, any_case text, other text COLLATE blind);
                  INSERT INTO words VALUES (1, 'tea', 'TEA')""")
    with raises_sqlstate("0A000", "COLLATE"):
        track(db, query)


@pytest.mark.parametrize(
    "query",
    [
        f"SELECT p.id, sum(100 / c.score) {LEFT} WHERE c.score <> 0 GROUP BY 1",
        f"SELECT p.id, sum(coalesce(length(c.body), 0)) {LEFT} GROUP BY 1",
        f"SELECT p.id, sum(CASE WHEN length(c.body) > 9 THEN p.weight END) {INNER} GROUP BY 1",
    ],
)
def test_a_writer_does_not_fail_for_what_the_query_never_needs(forum, query):
    forum.execute("ALTER TABLE comments ADD body text; DELETE FROM comments WHERE score = 0")
    track(forum, query)
    forum.execute("INSERT INTO comments VALUES (11, 5, 1, NULL, 0, repeat('x', 5000))")
    assert_exact(forum, query)


def test_a_column_without_equality_can_be_verified(forum):
    track(forum, "SELECT p.id, weight::text::json FROM posts p JOIN users u ON u.id = author_id")
    assert forum.rows("SELECT * FROM sc_verify('v')") == []


def test_truncating_does_not_hide_damage_that_is_newer_than_its_snapshot(forum):
    track(forum, ONE_HOP)
    truncator = forum.connect(level="repeatable read")
    truncator.execute("BEGIN; SELECT 1")
    forum.execute("UPDATE v_buckets SET sc_rows = sc_rows + 5")
    truncator.execute("TRUNCATE comments; COMMIT")
    assert forum.rows("TABLE v") == []


def test_open_readers_do_not_make_each_write_spill(forum):
    track(forum, f"SELECT c.id, count(*) {INNER} GROUP BY 1")
    forum.execute("INSERT INTO comments (id, post_id) SELECT generate_series(11, 510), 1")
    forum.execute("BEGIN; SET LOCAL maintenance_work_mem = '1MB'; SET LOCAL work_mem = '4MB'")
    for number in range(10):
        forum.execute(f"DECLARE reader{number} CURSOR FOR TABLE v")
    forum.execute("INSERT INTO comments (id, post_id) SELECT generate_series(511, 520), 1")
    own_files = (
        "SELECT * FROM pg_ls_tmpdir() WHERE name ^@ format('pgsql_tmp%s.', pg_backend_pid())"
    )
    assert forum.rows(own_files) == []


@pytest.mark.parametrize(
    "call", ["sc_track('w', 'SELECT count(*) FROM v_1')", "sc_create_index('v_1', 'sc_total_0')"]
)
def test_nothing_is_built_on_a_part(forum, call):
    track(forum, ONE_HOP)
    with raises_sqlstate("42809", 'is a part of tracked count "v"'):
        forum.execute(f"CALL {call}")


@pytest.mark.parametrize(
    "value",
    [
        "ARRAY['calm'::mood]",
        "ROW('calm', 1.0)::feeling",
        "ARRAY[ROW('calm', 1.0)::feeling]",
        "moods('calm', 'wild')",
        "moods_multirange(moods('calm', 'wild'))",
        "'infinity'::float8 - 'infinity'",
    ],
)
def test_a_value_whose_bytes_change_in_a_restore(forum, new_database, tmp_path, value):
    forum.execute(f"""CREATE TYPE mood AS ENUM ('calm', 'wild');
                      CREATE TYPE feeling AS (mood mood, strength numeric);
                      CREATE TYPE moods AS RANGE (subtype = mood);
                      CREATE TABLE t AS SELECT 1 AS id, {value} AS x;
                      ALTER TABLE t ADD PRIMARY KEY (id)""")
    track(forum, "SELECT id, x FROM t JOIN posts USING (id)")
    forum.run("pg_dump", "--format=custom", "--file", tmp_path / "dump")
    copy = new_database(extension=False)
    copy.run("pg_restore", "--exit-on-error", "--dbname", copy.name, tmp_path / "dump")
    copy.execute("DELETE FROM t")
    assert copy.rows("TABLE v") == []


@pytest.mark.parametrize(
    "form",
    [
        "{}",
        "ARRAY[NULL, {}]",
        "ROW(1, {})::pair",
        "numrange(0, {})",
        "nummultirange(numrange({}, 2))",
    ],
)
def test_equal_values_keep_their_spellings(forum, form):
    forum.execute(f"""CREATE TYPE pair AS (a numeric, b numeric);
                      CREATE TABLE t AS SELECT 1 AS id, {form.format("1.0")} AS x;
                      ALTER TABLE t ADD PRIMARY KEY (id)""")
    track(forum, "SELECT id, x FROM t JOIN posts USING (id)")
    forum.execute(f"UPDATE t SET x = {form.format('1.00')}")
    assert forum.rows("SELECT x::text FROM v") == forum.rows("SELECT x::text FROM t")


@pytest.mark.parametrize(
    "statement",
    ["ALTER VIEW mine OWNER TO owner", "CREATE OR REPLACE VIEW mine AS SELECT 2 AS n"],
)
def test_ddl_on_another_view_waits_for_nothing_new(forum, owner, statement):
    track(forum, ONE_HOP)
    forum.execute("CREATE VIEW mine AS SELECT id AS n FROM users")
    forum.connect().execute("BEGIN; SELECT sc_untrack('v'); LOCK users")
    forum.execute(f"SET lock_timeout = '1s'; {statement}")
    assert forum.rows("SELECT FROM pg_views WHERE viewname = 'mine'") == [()]


def test_a_count_is_not_retracked_from_under_one_that_came_meanwhile(forum):
    track(forum, "SELECT post_id, count(*) FROM votes GROUP BY 1")
    forum.execute("""CREATE FUNCTION gate(int) RETURNS boolean IMMUTABLE LANGUAGE plpgsql
                     AS 'BEGIN PERFORM pg_advisory_xact_lock_shared(1); RETURN $1 > 0; END';
                     SELECT pg_advisory_lock(1)""")
    retracker = forum.connect()

    def retrack():
        query = "SELECT post_id, count(*) FROM votes WHERE gate(score) GROUP BY 1"
        with raises_sqlstate("2BP01", '"w" is built on it'):
            retracker.execute("CALL sc_retrack('v', %s)", [query])

    def build_on_it():
        forum.wait_until_blocked(retracker.info.backend_pid)
        try:
            track(forum, "SELECT sum(count) FROM v", "w")
        finally:
            forum.execute("SELECT pg_advisory_unlock(1)")

    concurrently(retrack, build_on_it)
    assert_exact(forum, "SELECT sum(count) FROM v", "w")


def test_a_count_cannot_be_built_on_itself(forum):
    track(forum, "SELECT post_id, count(*) FROM votes GROUP BY 1")
    with raises_sqlstate("2BP01"):
        forum.execute("CALL sc_retrack('v', 'SELECT post_id, count(*) FROM v GROUP BY 1')")


def test_a_backfill_does_not_compare_every_pair_of_rows(db):
    """The planner expects two such conditions to leave one row."""
    db.execute("""CREATE TABLE t AS SELECT generate_series(1, 300) AS id, 1 AS a, 1 AS b;
                  ALTER TABLE t ADD PRIMARY KEY (id);
                  CREATE FUNCTION same(int) RETURNS int IMMUTABLE LANGUAGE plpgsql COST 1
                      AS 'BEGIN RETURN $1; END';
                  SET track_functions = 'all'""")
    query = """SELECT count(*) FROM (TABLE t) p JOIN (TABLE t) c ON p.id = same(c.id)
               WHERE (p.a, p.b, c.a, c.b) = (1, 1, 1, 1)"""
    db.execute("BEGIN")
    track(db, query)
    assert db.rows("TABLE v") == [(300,)]
    assert 300 <= db.value("SELECT pg_stat_get_xact_function_calls('same'::regproc)") < 3000


def test_a_table_is_no_part_for_the_name_of_a_trigger(forum):
    forum.execute("""CREATE FUNCTION f() RETURNS trigger LANGUAGE plpgsql
                         AS 'BEGIN RETURN NEW; END';
                     CREATE TRIGGER sc_part AFTER INSERT ON users EXECUTE FUNCTION f()""")
    forum.execute("DROP FUNCTION f CASCADE")
    assert forum.value("SELECT count(*) FROM users") == 4


def test_an_error_quotes_no_group_that_a_policy_hides(db):
    db.execute("""CREATE TABLE p (id int PRIMARY KEY, s text); CREATE TABLE c (pid int, s text);
                  INSERT INTO p VALUES (1, '1'), (2, 'secret'); CREATE ROLE tenant LOGIN""")
    track(db, "SELECT id, sum((p.s || c.s)::int) FROM p JOIN c ON pid = id GROUP BY id")
    db.execute("""ALTER TABLE v_buckets ENABLE ROW LEVEL SECURITY; GRANT SELECT ON v TO tenant;
                  CREATE POLICY own ON v_buckets USING (id < 2); INSERT INTO c VALUES (2, '0')""")
    with raises_sqlstate("22P02", "secret"):
        db.execute("TABLE v")
    with raises_sqlstate("22000", "^could not run the query of a tracked count"):
        db.connect(user="tenant").execute("TABLE v")
