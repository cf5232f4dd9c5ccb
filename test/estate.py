"""A database with every kind of counter, for the tests of backups, replicas and upgrades.

It belongs to "keeper", who is no superuser, and "app" has grants in it.
"""

from totals import indexed_rows

ROLES = "CREATE ROLE keeper LOGIN; CREATE ROLE app LOGIN"

# 63 bytes, so that the names derived from it have to be cut.
TRAFFIC = r'''"Web ""logs"""."it's the ""traffic"" of a day; \ é -- and so on, up to the very "'''
SCORES = """SELECT post, count(*) AS comments, sum(score) AS score, avg(score) AS mean
            FROM comments WHERE NOT hidden GROUP BY post"""
PEAKS = "SELECT post, max(score) AS best FROM comments GROUP BY post"
VOTES = "SELECT count(*) AS votes FROM votes"

SETUP = [
    "CREATE EXTENSION sharded_counter",
    "GRANT SELECT, INSERT, DELETE ON sc_counters TO app",
    f'''
    CREATE SCHEMA "Web ""logs""";
    CREATE FUNCTION either(a integer, b integer) RETURNS integer STRICT RETURN a | b;
    CREATE AGGREGATE "Web ""logs""".sc_merge(integer) (sfunc = either, stype = integer);
    CREATE TABLE {TRAFFIC} (
        "The ""day""" integer, bucket text, hits sc_count DEFAULT 1, latency sc_stats,
        flags integer, PRIMARY KEY ("The ""day""", bucket)) PARTITION BY RANGE ("The ""day""");
    CREATE TABLE early PARTITION OF {TRAFFIC} FOR VALUES FROM (0) TO (2);
    CREATE TABLE late PARTITION OF {TRAFFIC} DEFAULT;
    CREATE INDEX ON {TRAFFIC} (bucket);
    GRANT USAGE ON SCHEMA "Web ""logs""" TO app;
    GRANT SELECT, INSERT ON {TRAFFIC} TO app;
    SELECT sc_shard($${TRAFFIC}$$);
    SELECT sc_add_column($${TRAFFIC}$$, 'it''s "max"', 'sc_max');
    CREATE MATERIALIZED VIEW report AS SELECT sum(hits) FROM {TRAFFIC}
    ''',
    """
    CREATE TABLE comments (id serial PRIMARY KEY, post integer, score integer,
                           hidden boolean DEFAULT false);
    CREATE TABLE votes (id serial PRIMARY KEY) PARTITION BY HASH (id);
    CREATE TABLE even_votes PARTITION OF votes FOR VALUES WITH (MODULUS 2, REMAINDER 0);
    CREATE TABLE odd_votes PARTITION OF votes FOR VALUES WITH (MODULUS 2, REMAINDER 1);
    GRANT ALL ON comments, comments_id_seq, votes, votes_id_seq TO app
    """,
    f"CALL sc_track('scores', $${SCORES}$$)",
    f"CALL sc_track('peaks', $${PEAKS}$$, inserts_only => true)",
    f"CALL sc_track('vote_count', $${VOTES}$$)",
    "GRANT SELECT ON scores TO app",
    "GRANT SELECT, INSERT, UPDATE ON sc_stock TO app",
]

WRITES = [
    "SELECT sc_increment('hot', 2)",
    "INSERT INTO sc_counters (key, total) VALUES ('', 1), ('gone', 1)",
    "SELECT sc_reset('gone')",
    f"INSERT INTO {TRAFFIC} VALUES (1, 'a', 1, 1.5, 1, 7), (1, 'a', 1, 2.5, 4, 9)",
    f"INSERT INTO {TRAFFIC} VALUES (5, '', 3)",
    "INSERT INTO comments (post, score) VALUES (1, 2), (1, 4), (NULL, 1), (2, 9)",
    "DELETE FROM comments WHERE post = 2",
    "INSERT INTO votes SELECT FROM generate_series(1, 5)",
    "SELECT sc_stock_add('sku', 1000)",
    "SELECT sc_stock_take('sku', 3)",
]


def expected_counts(rounds):
    """What each query gives after write() has run this many times."""
    n = rounds
    return {
        "SELECT key, total FROM sc_counters": [("", n), ("hot", 2 * n)],
        f'SELECT hits, sc_avg(latency), flags, "it\'s ""max""" FROM {TRAFFIC}': [
            (2 * n, 2, 5, 9),
            (3 * n, None, None, None),
        ],
        "TABLE scores": [(1, 2 * n, 6 * n, 3), (None, n, n, 1)],
        "TABLE peaks": [(1, 4), (2, 9), (None, 1)],
        "TABLE vote_count": [(5 * n,)],
        "TABLE sc_stock": [("sku", 997 * n)],
    }


def create(db):
    """Fill a database that keeper owns, with two rounds of writes, in several buckets."""
    keeper = db.connect(user="keeper")
    for statement in SETUP:
        keeper.execute(statement)
    write(db)
    keeper.execute("BEGIN; SELECT FROM sc_buckets FOR SHARE; SELECT FROM early FOR SHARE")
    write(db)
    keeper.execute("COMMIT")
    assert keeper.value("SELECT count(*) FROM sc_buckets") == 4
    keeper.close()


INDEXES = {
    "sc_counters": "total DESC",
    TRAFFIC: '"it\'s ""max""" NULLS FIRST',
    "scores": "score",
    "peaks": "best DESC",
}


def create_indexes(db):
    with db.connect(user="keeper") as keeper, keeper.transaction():
        for view, columns in INDEXES.items():
            keeper.execute("CALL sc_create_index(%s, %s)", [view, columns])


def assert_indexes_serve(db):
    for view, columns in INDEXES.items():
        assert indexed_rows(db, f"SELECT v::text FROM {view} v ORDER BY {columns}")


def write(db):
    with db.connect(user="app") as app:
        for statement in WRITES:
            app.execute(statement)


def assert_counts(db, rounds):
    for query, rows in expected_counts(rounds).items():
        assert db.rows(f"{query} ORDER BY 1") == rows, query


def definitions(db):
    """Each counter's kind and state, and every relation's owner, options and grants.

    MAINTAIN is left out, since PostgreSQL 16 lacks it.
    """
    return [
        db.rows("SELECT counters::text, kind, state FROM sc_status ORDER BY 1"),
        db.rows("""
            SELECT oid::regclass::text, relowner::regrole::text, reloptions,
                   ARRAY(SELECT grantee::regrole || ' ' || privilege_type
                         FROM aclexplode(coalesce(relacl, acldefault('r', relowner)))
                         WHERE privilege_type <> 'MAINTAIN' ORDER BY 1)
            FROM pg_class WHERE oid >= 16384 AND relkind IN ('r', 'p', 'v') ORDER BY 1
        """),
    ]


def assert_carries_on(db, rounds):
    """The counts are there, and writing and compaction work."""
    assert_counts(db, rounds)
    write(db)
    with db.connect(user="keeper") as keeper:
        keeper.execute("CALL sc_compact()")
        assert keeper.value("SELECT count(*) FROM sc_buckets") == 2
    assert_counts(db, rounds + 1)
