"""Counts through joins: each shape of query equals its view, and the rest are refused."""

import psycopg
import pytest

from joins import (
    BY_TAG,
    DISTINCT,
    EVERY_POST,
    ONE_HOP,
    SHAPES,
    TWO_CHILDREN,
    WRITES,
    assert_exact,
    assert_shapes_exact,
    create_forum,
    track,
    track_shapes,
)
from support import raises_sqlstate
from tracked import follow_hint

ON_POSTS = "FROM comments c JOIN posts p ON p.id = c.post_id"
PER_POST = "FROM posts p LEFT JOIN comments c ON c.post_id = p.id"
QUERIES = {
    **SHAPES,
    "no groups": f"SELECT count(*), sum(c.score), avg(c.score) {ON_POSTS} WHERE NOT p.deleted",
    "no aggregate": f"SELECT p.community_id {ON_POSTS} GROUP BY 1",
    "parent first": """SELECT p.community_id, count(*) FROM posts p
                       JOIN comments c ON c.post_id = p.id GROUP BY 1""",
    "joined in where": """SELECT community_id, count(*) FROM comments c, posts p
                          WHERE p.id = c.post_id AND c.score > 0 GROUP BY 1""",
    "using": "SELECT country, count(*) FROM posts JOIN users u (author_id) USING (author_id)"
    " GROUP BY 1",
    "groups from both": f"SELECT p.community_id, c.author_id, count(*) {ON_POSTS} GROUP BY 1, 2",
    "group left out": f"SELECT count(*) {ON_POSTS} GROUP BY p.community_id",
    "sums from both": f"""SELECT p.community_id, sum(p.weight) AS weight, avg(c.score),
                              count(p.weight), sum(c.score) FILTER (WHERE p.deleted)
                          {ON_POSTS} GROUP BY 1""",
    "expressions of both": f"""SELECT c.author_id = p.author_id AS own, sum(c.score * p.weight)
                               {ON_POSTS} WHERE c.score <> p.weight GROUP BY 1""",
    "having": f"""SELECT p.community_id / 10 AS n, sum(c.score) / count(*) AS mean {ON_POSTS}
                  GROUP BY p.community_id HAVING count(*) > 1""",
    "left to the parent": """SELECT p.community_id, count(*) AS n, count(p.id) FROM comments c
                             LEFT JOIN posts p ON p.id = c.post_id AND NOT p.deleted GROUP BY 1""",
    "orphans": """SELECT c.author_id, count(*) FROM comments c
                  LEFT JOIN posts p ON p.id = c.post_id WHERE p.id IS NULL GROUP BY 1""",
    "three hops": """SELECT coalesce(m.name, 'none') AS name, count(*), sum(v.score) FROM votes v
                     JOIN comments c ON c.id = v.comment_id LEFT JOIN posts p ON p.id = c.post_id
                     LEFT JOIN communities m ON m.id = p.community_id GROUP BY 1""",
    "one table twice": f"""SELECT a.country AS poster, b.country, count(*) {ON_POSTS}
                           JOIN users a ON a.id = p.author_id JOIN users b ON b.id = c.author_id
                           GROUP BY 1, 2""",
    "replies": """SELECT above.author_id, count(*), sum(c.score) FROM comments c
                  JOIN comments above ON above.id = c.parent_id GROUP BY 1""",
    "replies to each": """SELECT c.id, count(r.id) FROM comments c
                          LEFT JOIN comments r ON r.parent_id = c.id GROUP BY c.id""",
    "zeros": f"""SELECT p.id, p.weight, count(*) AS n, count(c.id), sum(c.score), max(c.score)
                 {PER_POST} AND c.score > 0 WHERE NOT p.deleted GROUP BY p.id""",
    "zeros rolled up": f"SELECT p.community_id, count(*) AS n, count(c.id) {PER_POST} GROUP BY 1",
    "zeros over two hops": """SELECT m.id, m.name, count(c.id) FROM communities m
                              LEFT JOIN posts p ON p.community_id = m.id AND NOT p.deleted
                              LEFT JOIN comments c ON c.post_id = p.id GROUP BY m.id""",
    "subqueries": """SELECT u.id, u.country,
                         (SELECT count(*) FROM posts p WHERE p.author_id = u.id AND NOT deleted)
                         + (SELECT sum(score) FROM comments WHERE author_id = u.id) AS n,
                         (SELECT max(score) FROM votes WHERE voter = u.id)
                     FROM users u WHERE NOT bot""",
    "a join in a subquery": f"""SELECT m.id, (SELECT count(*) {ON_POSTS} WHERE community_id = m.id)
                                FROM communities m""",
    "distinct without groups": "SELECT count(DISTINCT author_id) FROM comments",
    "distinct beside sums": """SELECT post_id, count(DISTINCT author_id) AS authors, count(*),
                                      sum(score) FROM comments GROUP BY 1""",
    "distinct twice": """SELECT post_id, count(DISTINCT author_id) AS authors,
                                count(DISTINCT score) FILTER (WHERE score > 0)
                         FROM comments GROUP BY 1""",
    "distinct through a join": f"""SELECT p.community_id, count(DISTINCT c.author_id) {ON_POSTS}
                                   GROUP BY 1""",
    "distinct parents": f"SELECT c.author_id, count(DISTINCT p.community_id) {ON_POSTS} GROUP BY 1",
    "distinct for every parent": f"SELECT p.id, count(DISTINCT c.author_id) {PER_POST} GROUP BY 1",
    "extreme of the parent": f"SELECT c.author_id, max(p.weight) {ON_POSTS} GROUP BY 1",
    "tags of the child": """SELECT m.name, tag, count(*) FROM posts p CROSS JOIN unnest(tags) tag
                            JOIN communities m ON m.id = p.community_id GROUP BY 1, 2""",
    "distinct by tag": """SELECT tag, count(DISTINCT author_id) FROM posts, unnest(tags) tag
                          GROUP BY 1""",
    "extreme by tag": "SELECT tag, max(weight) FROM posts, unnest(tags) tag GROUP BY 1",
    "extreme tag": "SELECT community_id, min(tag) FROM posts, unnest(tags) tag GROUP BY 1",
    "not exists": """SELECT community_id, count(*) FROM posts p WHERE NOT EXISTS (
                         SELECT FROM comments WHERE post_id = p.id AND score > 1) GROUP BY 1""",
    "lateral": """SELECT p.id, x.* FROM posts p,
                  LATERAL (SELECT count(*), max(score) FROM comments WHERE post_id = p.id) x""",
    "left to a join": """SELECT m.name, count(*) FROM comments c LEFT JOIN (
                             posts p JOIN communities m ON m.id = p.community_id)
                         ON p.id = c.post_id GROUP BY 1""",
    "constant of a missing row": """SELECT k, count(*) FROM posts p LEFT JOIN (
                                        SELECT post_id, 7 AS k FROM comments GROUP BY 1) x
                                    ON x.post_id = p.id GROUP BY 1""",
    "sums of missing rows": f"""SELECT p.id, sum(coalesce(c.score, 100)),
                                    count(*) FILTER (WHERE c.id IS NULL) {PER_POST} GROUP BY 1""",
    "histogram": """SELECT n, count(*) FROM (SELECT count(*) AS n FROM comments GROUP BY post_id) x
                    GROUP BY 1""",
    "totals joined to a parent": """SELECT p.community_id, sum(n), max(n) FROM (
                                        SELECT post_id, count(*) AS n FROM comments GROUP BY 1) x
                                    JOIN posts p ON p.id = x.post_id GROUP BY 1""",
    "totals as a parent": """SELECT p.id, coalesce(n, 0) AS n FROM posts p LEFT JOIN (
                                 SELECT post_id, count(*) AS n FROM votes GROUP BY 1) x
                             ON x.post_id = p.id""",
}


@pytest.fixture
def forum(db):
    create_forum(db)
    return db


def columns_of(connection, query):
    return [(column.name, column.type_code) for column in connection.execute(query).description]


def assert_each_group_exact(connection, query):
    """A condition on the first column takes another way through the view."""
    cursor = connection.execute(query)
    first = f'"{cursor.description[0].name}"'
    for value in sorted({row[0] for row in cursor}, key=repr)[:3]:
        where = f"{first} IS NULL" if value is None else f"{first} = '{value}'"
        assert_exact(connection, query, where=where)


@pytest.mark.parametrize("name", QUERIES)
def test_a_shape_follows_every_table(forum, name):
    query = QUERIES[name]
    track(forum, query)
    assert columns_of(forum, "TABLE v") == columns_of(forum, query)
    assert_exact(forum, query)

    forum.execute("BEGIN")
    for write in WRITES:
        forum.execute(write)
        assert_exact(forum, query)
    forum.execute("ROLLBACK")

    for number, write in enumerate(WRITES):
        level = "REPEATABLE READ" if number % 3 else "READ COMMITTED"
        forum.execute(f"BEGIN ISOLATION LEVEL {level}; {write}")
        assert_each_group_exact(forum, query)
        forum.execute("COMMIT")
        assert_exact(forum, query)
        if number % 5 == 4:
            forum.execute("CALL sc_compact()")
            assert_exact(forum, query)
    assert forum.rows("SELECT * FROM sc_verify('v')") == []


def test_a_hand_count(forum):
    track(forum, ONE_HOP)
    track(forum, TWO_CHILDREN, "w")
    assert forum.rows("TABLE v ORDER BY 1") == [(10, 4), (20, 1), (99, 1)]
    assert forum.rows("SELECT * FROM w WHERE id IN (1, 5) ORDER BY 1") == [(1, 3, 3), (5, 0, 0)]
    forum.execute("UPDATE posts SET community_id = 20 WHERE id = 1")
    forum.execute("INSERT INTO posts VALUES (9, 30, 1, false)")
    assert forum.rows("TABLE v ORDER BY 1") == [(10, 1), (20, 4), (30, 1), (99, 1)]
    assert forum.rows("SELECT * FROM w WHERE id = 9") == [(9, 1, 1)]


@pytest.mark.parametrize(
    "below", ["SELECT post_id AS id, count(*) AS score FROM votes GROUP BY 1", EVERY_POST]
)
@pytest.mark.parametrize(
    "query",
    [
        "SELECT score, count(*) FROM below GROUP BY 1",
        "SELECT p.author_id, sum(score) FROM below JOIN posts p USING (id) GROUP BY 1",
    ],
)
def test_a_count_over_a_tracked_count(forum, below, query):
    track(forum, below, "below")
    track(forum, query)
    for write in WRITES:
        forum.execute(f"BEGIN; {write}")
        assert_exact(forum, query)
        forum.execute("COMMIT")
        assert_exact(forum, query)


@pytest.mark.parametrize("mover_first", [False, True])
def test_a_post_moves_while_it_gains_comments(forum, level, mover_first):
    track(forum, ONE_HOP)
    mover, commenter = (forum.connect(level=level, settings={"lock_timeout": "5s"}) for _ in "ab")
    commenter.execute("BEGIN; INSERT INTO comments (id, post_id) VALUES (11, 1), (12, 1)")
    mover.execute("BEGIN; UPDATE posts SET community_id = 20 WHERE id = 1")
    two = "SELECT * FROM v WHERE community_id < 30 ORDER BY 1"
    assert forum.rows(two) == [(10, 4), (20, 1)]
    (mover if mover_first else commenter).execute("COMMIT")
    assert forum.rows(two) == ([(10, 1), (20, 4)] if mover_first else [(10, 6), (20, 1)])
    forum.execute("CALL sc_compact()")
    (commenter if mover_first else mover).execute("COMMIT")
    assert forum.rows(two) == [(10, 1), (20, 6)]
    forum.execute("CALL sc_compact()")
    assert forum.rows(two) == [(10, 1), (20, 6)]


def test_hiding_a_post_does_not_read_its_comments(forum):
    forum.execute("INSERT INTO comments (id, post_id) SELECT generate_series(11, 20010), 1")
    track(forum, ONE_HOP)
    holder = forum.connect()
    holder.execute("BEGIN; LOCK comments")
    forum.execute("SET lock_timeout = '5s'")
    for deleted, comments in (True, 1), (False, 20004):
        before = forum.value("SELECT pg_current_wal_insert_lsn()")
        forum.execute("UPDATE posts SET deleted = %s WHERE id = 1", [deleted])
        assert forum.value("SELECT pg_current_wal_insert_lsn() - %s", [before]) < 200_000
        assert forum.value("SELECT count FROM v WHERE community_id = 10") == comments


@pytest.mark.parametrize("action", ["CASCADE", "SET NULL"])
def test_foreign_keys_act_through_every_table(forum, action):
    for child, column, parent in (
        ("posts", "community_id", "communities"),
        ("comments", "post_id", "posts"),
        ("votes", "comment_id", "comments"),
        ("votes", "post_id", "posts"),
    ):
        forum.execute(f"""ALTER TABLE {child} ADD FOREIGN KEY ({column}) REFERENCES {parent}
                          ON DELETE {action} ON UPDATE {action} NOT VALID""")
    forum.execute("DELETE FROM votes WHERE id > 5; DELETE FROM comments WHERE id = 8")
    track_shapes(forum)
    for write in (
        "UPDATE communities SET id = 21 WHERE id = 20",
        "UPDATE posts SET id = 12 WHERE id = 2",
        "DELETE FROM communities WHERE id = 10",
        "DELETE FROM posts WHERE id = 3",
    ):
        forum.execute(f"BEGIN; {write}")
        assert_shapes_exact(forum)
        forum.execute("COMMIT")
        assert_shapes_exact(forum)


def test_one_statement_inserts_children_before_their_parent(forum):
    forum.execute("""ALTER TABLE comments ADD FOREIGN KEY (post_id) REFERENCES posts
                     DEFERRABLE INITIALLY DEFERRED NOT VALID""")
    track_shapes(forum)
    forum.execute("""WITH new AS (INSERT INTO comments VALUES (11, 8, 1), (12, 8, 2) RETURNING *)
                     INSERT INTO posts SELECT max(post_id), 40, 1, false FROM new""")
    assert forum.value("SELECT count FROM one_hop WHERE community_id = 40") == 2
    assert_shapes_exact(forum)


def test_two_parents_swap_keys(forum):
    track_shapes(forum)
    forum.execute("BEGIN")
    for old, new in (1, 0), (3, 1), (0, 3):
        forum.execute("UPDATE posts SET id = %s WHERE id = %s", [new, old])
        assert_shapes_exact(forum)
    forum.execute("COMMIT")
    assert forum.rows("TABLE one_hop ORDER BY 1") == [(10, 2), (20, 3), (99, 1)]


def test_two_parents_swap_keys_that_are_checked_at_commit(forum):
    forum.execute("""ALTER TABLE posts DROP CONSTRAINT posts_pkey,
                     ADD PRIMARY KEY (id) DEFERRABLE INITIALLY DEFERRED""")
    track(forum, ONE_HOP)
    forum.execute("UPDATE posts SET id = 4 - id WHERE id IN (1, 3)")
    assert forum.rows("TABLE v ORDER BY 1") == [(10, 2), (20, 3), (99, 1)]
    forum.execute("BEGIN; UPDATE posts SET id = 1 WHERE id = 3")
    assert_exact(forum, ONE_HOP)


KEYS = {
    "polymorphic": (
        "id int PRIMARY KEY",
        "kind text, owner int",
        "c.kind = 'Post' AND c.owner = p.id",
        ["1", "2"],
        ["'Post', 1", "'User', 1", "'Post', 2", "NULL, 2"],
    ),
    "int to bigint": (
        "id bigint PRIMARY KEY",
        "owner int",
        "c.owner = p.id",
        ["1", "4294967297"],
        ["1", "1", "2"],
    ),
    "bigint to int": (
        "id int PRIMARY KEY",
        "owner bigint",
        "c.owner = p.id",
        ["1", "2"],
        ["1", "4294967297", "2"],
    ),
    "numeric": (
        "id numeric UNIQUE",
        "owner numeric",
        "c.owner = p.id",
        ["1.0", "2"],
        ["1.00", "1"],
    ),
    "varchar to text": (
        "id text PRIMARY KEY",
        "owner varchar(9)",
        "c.owner = p.id",
        ["'a'", "'A'"],
        ["'a'", "'A'", "'A'"],
    ),
    "citext": (
        "id citext PRIMARY KEY",
        "owner citext",
        "c.owner = p.id",
        ["'Tea'", "'cats'"],
        ["'tea'", "'TEA'", "'Cats'"],
    ),
    "two columns": (
        "tenant int, id int, PRIMARY KEY (tenant, id)",
        "tenant int, owner int",
        "c.tenant = p.tenant AND c.owner = p.id",
        ["1, 1", "2, 1"],
        ["1, 1", "2, 1", "2, 1", "NULL, 1"],
    ),
    "null keys": (
        "id int UNIQUE",
        "owner int",
        "c.owner = p.id",
        ["NULL", "NULL", "1"],
        ["1", "NULL", "NULL"],
    ),
    "an expression of the child": (
        "id int PRIMARY KEY",
        "doc jsonb",
        "(c.doc->>'owner')::int = p.id",
        ["1", "2"],
        ["""'{"owner": 1}'""", "'{}'", """'{"owner": 2}'"""],
    ),
}


@pytest.mark.parametrize("name", KEYS)
def test_a_kind_of_key(db, need_extension, name):
    parent, child, condition, parents, children = KEYS[name]
    if name == "citext":
        need_extension("citext")
        db.execute("CREATE EXTENSION citext")
    db.execute(f"CREATE TABLE p (g int, {parent}); CREATE TABLE c (n int, {child})")
    queries = {
        "v": f"SELECT g, count(*) FROM c JOIN p ON {condition} GROUP BY 1",
        "w": f"SELECT g, count(n) FROM p LEFT JOIN c ON {condition} GROUP BY 1",
    }
    for view, query in queries.items():
        track(db, query, view)
    for write in (
        *(f"INSERT INTO c VALUES ({n}, {values})" for n, values in enumerate(children)),
        *(f"INSERT INTO p VALUES ({g}, {values})" for g, values in enumerate(parents)),
        "INSERT INTO c SELECT * FROM c",
        "UPDATE p SET g = g + 1",
        "DELETE FROM c WHERE n = 1",
    ):
        db.execute(write)
        for view, query in queries.items():
            assert_exact(db, query, view)
    assert db.rows("TABLE v")


@pytest.mark.parametrize(
    "query",
    [
        "SELECT count(*) FROM c JOIN p ON id = owner WHERE word = name::text",
        "SELECT day + span, count(*) FROM c JOIN p ON id = owner GROUP BY 1",
        "SELECT word || price AS a, word || zero AS b FROM c JOIN p ON id = owner GROUP BY 1, 2",
        "SELECT sum(span) FROM c JOIN p ON id = owner",
        "SELECT id, name, price, span, count(day) FROM p LEFT JOIN c ON id = owner GROUP BY id",
        "SELECT id, name, (SELECT count(*) FROM c WHERE owner = id) FROM p",
    ],
)
def test_a_value_changes_to_an_equal_one(db, need_extension, query):
    need_extension("citext")
    db.execute("""CREATE EXTENSION citext; CREATE TABLE c (owner int, word text, day date);
        CREATE TABLE p (id int PRIMARY KEY, name citext, price numeric, span interval, zero real);
        INSERT INTO p VALUES (1, 'Tea', 1.0, '1 month', 0);
        INSERT INTO c VALUES (1, 'Tea', '2025-02-01')""")
    track(db, query)
    spelled = "SELECT x::text FROM ({}) x".format
    before = db.rows(spelled(query))
    change = "UPDATE p SET name = 'TEA', price = 1.00, span = '30 days', zero = '-0'"
    for step in f"BEGIN; {change}", "COMMIT", "CALL sc_compact()":
        db.execute(step)
        assert db.rows(spelled("TABLE v")) == db.rows(spelled(query)) != before


def test_arrays_that_are_null_or_empty_or_repeat(forum):
    track(forum, BY_TAG)
    assert forum.rows("TABLE v ORDER BY 1") == [("a", 6), ("b", 4), ("c", 1), (None, 1)]
    for tags, times in ("NULL", 0), ("'{}'", 0), ("'{z,NULL}'", 1), ("'{z,z}'", 2):
        forum.execute(f"UPDATE posts SET tags = {tags} WHERE id = 1")
        assert forum.value("SELECT coalesce(sum(count), 0) FROM v WHERE tag = 'z'") == 3 * times
        assert_exact(forum, BY_TAG)


@pytest.mark.parametrize("deleter_first", [False, True])
def test_an_authors_last_comment_goes_while_their_next_comes(forum, level, deleter_first):
    track(forum, DISTINCT)
    deleter, adder = (forum.connect(level=level, settings={"lock_timeout": "5s"}) for _ in "ab")
    deleter.execute("BEGIN; DELETE FROM comments WHERE id = 1")
    adder.execute("BEGIN; INSERT INTO comments VALUES (11, 1, 1)")
    readers = []
    for writer in (deleter, adder) if deleter_first else (adder, deleter):
        readers.append(forum.connect(level="repeatable read"))
        readers[-1].execute("BEGIN; SELECT FROM users")
        writer.execute("COMMIT")
    forum.execute("CALL sc_compact()")
    authors = [each.value("SELECT count FROM v WHERE post_id = 1") for each in (*readers, forum)]
    assert authors == [2, 1 if deleter_first else 2, 2]


def test_a_cursor_keeps_its_groups_through_later_writes(forum):
    track(forum, ONE_HOP)
    forum.execute("BEGIN; UPDATE posts SET community_id = 20 WHERE id = 2")
    forum.execute("DECLARE groups CURSOR FOR TABLE v ORDER BY 1")
    forum.execute("UPDATE posts SET community_id = 30; DELETE FROM comments WHERE id < 3")
    assert forum.rows("FETCH ALL groups") == [(10, 3), (20, 2), (99, 1)]


def test_the_view_joins_and_is_prepared_like_a_table(forum):
    track(forum, EVERY_POST)
    forum = forum.connect()
    forum.execute("SET plan_cache_mode = force_generic_plan; SET enable_hashjoin = off")
    reads = [
        "SELECT u.id, (SELECT score FROM {} x WHERE x.id = u.id) FROM users u ORDER BY 1",
        "SELECT name, score FROM communities m JOIN {} x ON community_id = m.id ORDER BY 1, 2",
        "SELECT * FROM {} x WHERE id = ANY ('{{1,3,8}}') ORDER BY id DESC",
        "SELECT * FROM {} x WHERE score > 0 AND id BETWEEN 2 AND 9 ORDER BY id",
    ]
    forum.execute("BEGIN")
    for write in WRITES:
        forum.execute(write)
        for read in reads:
            counted = forum.execute(read.format("v"), prepare=True).fetchall()
            assert counted == forum.rows(read.format(f"({EVERY_POST})")), read


@pytest.mark.parametrize(
    ("query", "part"),
    [
        ("SELECT count(*) FROM comments c JOIN votes v ON v.post_id = c.post_id", "votes|post_id"),
        ("SELECT count(*) FROM comments c JOIN posts p ON p.id < c.post_id", "posts|post_id"),
        (f"SELECT count(*) {ON_POSTS} OR p.id = c.parent_id", "posts|post_id"),
        ("SELECT count(*) FROM comments, users", "users"),
        ("SELECT count(*) FROM comments c FULL JOIN posts p ON p.id = c.post_id", "FULL"),
        (f"SELECT sum(p.weight * random()::int) {ON_POSTS}", r"random\(\)"),
        (f"SELECT count(*) {ON_POSTS} AND random() < 0.5", r"random\(\)"),
        (f"SELECT sum(c.score::real) {ON_POSTS}", "of type real"),
        (f"SELECT array_agg(c.id) {ON_POSTS}", "array_agg"),
        (f"SELECT count(p.xmin) {ON_POSTS}", "system column"),
        (f"SELECT count(*) {ON_POSTS} GROUP BY ROLLUP (p.id)", "ROLLUP"),
        (f"SELECT rank() OVER (ORDER BY count(*)) {ON_POSTS} GROUP BY p.id", "window function"),
        (f"SELECT count(*) {ON_POSTS} GROUP BY p.id LIMIT 3", "LIMIT"),
        ("SELECT count(*) FROM (SELECT id FROM posts GROUP BY 1 LIMIT 3) x", "LIMIT"),
        (
            "SELECT id, (SELECT count(*) FROM votes v WHERE v.post_id > p.id) FROM posts p",
            "votes|post_id|subquery",
        ),
        ("SELECT id, (SELECT score FROM votes v WHERE v.post_id = p.id) FROM posts p", "subquery"),
        (
            "SELECT count(*) FROM posts p TABLESAMPLE system (5) JOIN votes ON p.id = post_id",
            "TABLESAMPLE",
        ),
        ("SELECT count(*) FROM comments c JOIN pg_class k ON k.oid = c.id::oid", "pg_class"),
    ],
)
def test_a_refusal_names_the_part(forum, query, part):
    relations = forum.value("SELECT count(*) FROM pg_class")
    with pytest.raises(psycopg.Error, match=part) as caught:
        track(forum, query)
    assert caught.value.sqlstate in ("0A000", "42809", "42501")
    assert forum.value("SELECT count(*) FROM pg_class") == relations


@pytest.mark.parametrize("query", [ONE_HOP, DISTINCT, TWO_CHILDREN])
def test_inserts_only_stays_with_one_table(forum, query):
    with raises_sqlstate("0A000", "inserts_only"):
        forum.execute("CALL sc_track('v', %s, true)", [query])


def test_a_condition_on_the_present_becomes_a_view_over_days(forum):
    forum.execute("ALTER TABLE comments ADD at timestamptz DEFAULT now()")
    forum.execute("UPDATE comments SET at = now() - interval '9 days' WHERE id = 1")
    query = (
        f"SELECT community_id, count(*) {ON_POSTS} WHERE at > now() - interval '7 days' GROUP BY 1"
    )
    follow_hint(forum, f"CALL sc_track('v', $${query}$$)")
    assert forum.value("SELECT count FROM v WHERE community_id = 10") == 3
    assert_exact(forum, query)


@pytest.mark.parametrize(
    "write", ["INSERT INTO v VALUES (1, 1)", "UPDATE v SET count = 0", "DELETE FROM v"]
)
def test_the_view_cannot_be_written(forum, write):
    track(forum, ONE_HOP)
    with raises_sqlstate("0A000", "cannot write"):
        forum.execute(write)


def test_a_read_of_one_parent_works_out_no_other(db):
    db.execute("""CREATE TABLE p (id bigint PRIMARY KEY, k int); CREATE TABLE c (pid int, n int);
                  INSERT INTO p VALUES (1, 1), (2, 1)""")
    query = "SELECT id, sum(6 / (k - n)) FROM p LEFT JOIN c ON pid = id GROUP BY id"
    track(db, query)
    db.execute("BEGIN; INSERT INTO c VALUES (1, 3), (2, 1); SAVEPOINT s")
    assert db.rows("SELECT * FROM v WHERE id = 1") == [(1, -3)]
    assert db.rows("SELECT * FROM v WHERE id = %s", [1]) == [(1, -3)]
    with raises_sqlstate("22012"):
        db.execute("SELECT * FROM v WHERE id = 2")
    db.execute("ROLLBACK")
