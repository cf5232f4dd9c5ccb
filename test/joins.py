"""A small forum, and counts through its joins, for the tests of those."""

from collections import Counter

import psycopg

from tracked import follow_hint

TABLES = ("communities", "users", "posts", "comments", "votes")
SCHEMA = """
    CREATE TABLE communities (id int PRIMARY KEY, name text, hidden boolean);
    CREATE TABLE users (id int PRIMARY KEY, country text, bot boolean);
    CREATE TABLE posts (id int PRIMARY KEY, community_id int, author_id int, deleted boolean,
                        weight int, tags text[]);
    CREATE TABLE comments (id int PRIMARY KEY, post_id int, author_id int, parent_id int,
                           score int);
    CREATE TABLE votes (id int PRIMARY KEY, post_id int, comment_id int, voter int, score int)
"""
VIEWS = """CREATE TABLE views (post_id int, day int, hits sc_count, PRIMARY KEY (post_id, day));
           SELECT sc_shard('views')"""
# There are parents without children, orphans, and nulls in every sort of column.
ROWS = """
    INSERT INTO communities VALUES (10, 'tea', false), (20, 'cats', false), (30, 'spam', true),
        (40, NULL, NULL);
    INSERT INTO users VALUES (1, 'pe', false), (2, 'jp', false), (3, NULL, true), (4, 'pe', NULL);
    INSERT INTO posts VALUES (1, 10, 1, false, 2, '{a,b}'), (2, 10, 2, false, 3, '{a,a}'),
        (3, 20, 1, false, NULL, '{a,NULL}'), (4, 20, 3, true, 1, '{}'), (5, 30, 9, false, 5, NULL),
        (6, NULL, NULL, NULL, 1, '{c}'), (7, 99, 2, false, 0, '{b}');
    INSERT INTO comments VALUES (1, 1, 1, NULL, 5), (2, 1, 2, 1, -1), (3, 1, 2, 1, NULL),
        (4, 2, 3, NULL, 7), (5, 3, 1, NULL, 2), (6, 4, 4, 5, 2), (7, 6, NULL, 99, 0),
        (8, 9, 1, NULL, 4), (9, NULL, 2, 8, 1), (10, 7, 9, NULL, 3);
    INSERT INTO votes VALUES (1, 1, 1, 1, 1), (2, 1, 1, 2, 1), (3, 1, 2, 3, -1), (4, 2, 4, 1, NULL),
        (5, 3, 5, 4, 1), (6, 9, 99, 1, 1), (7, NULL, NULL, 9, -1), (8, 4, 8, 2, 1)
"""
# Each changes some count, whatever came before it.
WRITES = [
    "INSERT INTO comments VALUES (11, 1, 3, 2, 9), (12, 5, 1, NULL, 1), (13, 8, 1, 12, 6)",
    "INSERT INTO votes VALUES (11, 5, 12, 1, 1), (12, 8, 13, 5, -1), (13, 2, 2, 2, 1)",
    "UPDATE posts SET community_id = 20, tags = '{b,c}' WHERE id = 1",
    "INSERT INTO posts VALUES (8, 10, 5, false, 4, '{c,a}'), (9, 50, 1, false, 1, '{d}')",
    "INSERT INTO users VALUES (5, 'jp', false); INSERT INTO communities VALUES (50, 'new', false)",
    "UPDATE posts SET deleted = NOT deleted, weight = 7 WHERE id IN (2, 4)",
    "UPDATE users SET bot = NOT bot, country = 'fr' WHERE id IN (1, 3)",
    "UPDATE comments SET post_id = 3, author_id = 4, score = score - 3 WHERE id IN (1, 4)",
    "UPDATE communities SET hidden = NOT hidden, name = 'tea' WHERE id IN (20, 30)",
    "DELETE FROM comments WHERE id IN (2, 11); UPDATE votes SET score = -score WHERE id < 4",
    "UPDATE posts SET id = 11 WHERE id = 3; DELETE FROM posts WHERE id = 1",
    "DELETE FROM communities WHERE id = 10; DELETE FROM users WHERE id = 2",
    "DELETE FROM votes WHERE id > 2",
    "DELETE FROM posts",
]

ONE_HOP = """SELECT p.community_id, count(*) FROM comments c JOIN posts p ON p.id = c.post_id
             WHERE NOT p.deleted GROUP BY 1"""
TWO_HOPS = """SELECT m.name, count(*), sum(c.score) FROM comments c JOIN posts p ON p.id = c.post_id
              JOIN communities m ON m.id = p.community_id WHERE NOT m.hidden GROUP BY 1"""
EVERY_POST = """SELECT p.id, p.community_id, coalesce(sum(v.score), 0) AS score
                FROM posts p LEFT JOIN votes v ON v.post_id = p.id GROUP BY p.id"""
TWO_CHILDREN = """SELECT p.id, (SELECT count(*) FROM comments c WHERE c.post_id = p.id) AS comments,
                         (SELECT count(*) FROM votes v WHERE v.post_id = p.id) AS votes
                  FROM posts p"""
TWO_PARENTS = """SELECT c.author_id, sum(v.score) FROM votes v
                 JOIN comments c ON c.id = v.comment_id JOIN users u ON u.id = v.voter
                 WHERE NOT u.bot GROUP BY 1"""
DISTINCT = "SELECT post_id, count(DISTINCT author_id) FROM comments GROUP BY 1"
EXTREMES = """SELECT p.community_id, min(c.score), max(c.score)
              FROM comments c JOIN posts p ON p.id = c.post_id GROUP BY 1"""
BY_TAG = """SELECT tag, count(*) FROM comments c JOIN posts p ON p.id = c.post_id,
            unnest(p.tags) tag GROUP BY 1"""
BUSY_POSTS = """SELECT community_id, count(*) FROM (
                    SELECT p.community_id FROM posts p JOIN comments c ON c.post_id = p.id
                    GROUP BY p.id HAVING count(*) >= 2) x GROUP BY 1"""

# One of each, by the name of its view
SHAPES = {
    "one_hop": ONE_HOP,
    "two_hops": TWO_HOPS,
    "every_post": EVERY_POST,
    "two_children": TWO_CHILDREN,
    "two_parents": TWO_PARENTS,
    "authors": DISTINCT,
    "extremes": EXTREMES,
    "by_tag": BY_TAG,
    "busy_posts": BUSY_POSTS,
}


def create_forum(connection):
    connection.execute(f"{SCHEMA}; {ROWS}")


def track(connection, query, name="v"):
    connection.execute("CALL sc_track(%s, %s)", [name, query])


def track_shapes(connection):
    for name, query in SHAPES.items():
        track(connection, query, name)


def assert_exact(connection, query, name="v", where="true"):
    """Compares in one statement, and so in one snapshot."""
    rows = connection.rows(f"""SELECT true, * FROM {name} WHERE {where}
                               UNION ALL SELECT false, * FROM ({query}) query WHERE {where}""")
    counted, expected = (
        Counter(repr(row[1:]) for row in rows if row[0] == side) for side in (True, False)
    )
    assert counted == expected, f"{name} WHERE {where}: {query}"


def assert_shapes_exact(connection):
    for name, query in SHAPES.items():
        assert_exact(connection, query, name)


PROBLEMS = "SELECT counters, problem FROM sc_health WHERE problem IS NOT NULL"
OBJECTS = """
    SELECT relname::text, relowner::regrole::text FROM pg_class WHERE oid >= 16384
        AND relnamespace <> 'pg_toast'::regnamespace
    UNION ALL SELECT tgname || ' on ' || tgrelid::regclass, NULL FROM pg_trigger
    UNION ALL SELECT proname, proowner::regrole::text FROM pg_proc WHERE oid >= 16384
    UNION ALL SELECT nspname, nspowner::regrole::text FROM pg_namespace"""


def objects(db):
    return set(db.rows(OBJECTS))


def follow_writes(connection, query, name="v"):
    for write in WRITES[:-1]:
        connection.execute(write)
        assert_exact(connection, query, name)


def wait_until_readable(db, view="v"):
    db.wait_until("SELECT state = 'ready' FROM sc_health WHERE counters = %s", [view])


def assert_exact_or_stale(db, query):
    """A change that is not followed fails reads, and their hint mends that."""
    try:
        assert_exact(db, query)
    except psycopg.errors.ObjectNotInPrerequisiteState:
        follow_hint(db, "TABLE v")
        assert_exact(db, query)
