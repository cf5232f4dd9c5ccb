"""A hint's statements run as they are given, and cure the error.

The extension is in a schema that is not on the search_path, and the names need quoting.
"""

import re

import psycopg
import pytest

from harness.cluster import TROUBLE
from support import Database

NAMES = {
    "sc": '"Ext s"',
    "s": '"My s"',
    "t": '"My s"."It\'s"',
    "t_text": "'\"My s\".\"It''s\"'",
    "t_buckets": '"My s"."It\'s_buckets"',
    "v": '"My s"."A v"',
    "v_text": '\'"My s"."A v"\'',
    **{f"v_{part}": f'"My s"."A v_{part}"' for part in ("buckets", "query", "state")},
}
TABLE = 'CREATE TABLE {t} ("K" int PRIMARY KEY, "N" {sc}.sc_count)'
SHARD = "SELECT {sc}.sc_shard({t_text})"
SHARDED = f"{TABLE}; {SHARD}"
SOURCE = 'CREATE TABLE {t} ("K" int, "X" int); INSERT INTO {t} VALUES (1, 2)'
UNTRACK = "SELECT {sc}.sc_untrack({v_text})"
TOWER = """CREATE VIEW {s}."B" AS TABLE BASE; CREATE VIEW {s}."C" AS TABLE {s}."B";
           CREATE MATERIALIZED VIEW {s}."D" AS SELECT FROM BASE, {s}."C";
           CREATE FUNCTION {s}."F"() RETURNS SETOF {s}."C" LANGUAGE sql
               BEGIN ATOMIC TABLE {s}."C"; END;
           CREATE VIEW {s}."A" AS SELECT FROM {s}."F"()"""


def track(select='"K", count(*), sum("X") FROM {t} GROUP BY 1', inserts_only=False):
    return f"CALL {{sc}}.sc_track({{v_text}}, $$SELECT {select}$$, {inserts_only})"


TRACKED = f"{SOURCE}; {track()}"


class Session:
    """Fills in the names."""

    def __init__(self, connection):
        self.connection = connection

    def run(self, statement):
        return self.connection.execute(statement.format(**NAMES))

    def error(self, statement):
        with pytest.raises(psycopg.Error) as caught:
            self.run(statement)
        return caught.value.diag

    def hint(self, statement):
        return self.error(statement).message_hint or ""

    def follow(self, statement, choice=0):
        """Run one of the choices that the statement's hint gives, and return the hint."""
        hint = self.hint(statement)
        steps = re.findall(r"[Rr]un: (.*?;)(?= To |$)", hint)[choice]
        for step in steps.split(";")[:-1]:
            self.connection.execute(step.replace("this statement", statement.format(**NAMES)))
        return hint


@pytest.fixture(scope="module")
def database(shared_cluster):
    """One for the whole file, since creating the extension takes longer than a test."""
    shared_cluster.psql("CREATE DATABASE hints")
    shared_cluster.psql(
        "CREATE SCHEMA {sc}; CREATE EXTENSION sharded_counter SCHEMA {sc}".format(**NAMES), "hints"
    )
    yield "hints"
    shared_cluster.psql("DROP DATABASE hints (FORCE)")


@pytest.fixture
def session(shared_cluster, database):
    start = shared_cluster.logfile.stat().st_size
    with Database(shared_cluster, database) as db:
        session = Session(db.connect())
        session.run("CREATE SCHEMA {s}")
        yield session
        Session(db.connect()).run(
            'DROP SCHEMA {s} CASCADE; DROP ROLE IF EXISTS "An heir", "A stranger"'
        )
    assert not TROUBLE.search(shared_cluster.log(start))


@pytest.mark.parametrize(("choice", "rows"), [(0, [(1, 7, 2)]), (1, [(1, 14, 2)])])
@pytest.mark.parametrize("partitioned", [False, True])
def test_a_plain_column_can_join_the_key_or_be_merged(session, choice, rows, partitioned):
    session.run(
        'CREATE TABLE {t} ("K" int PRIMARY KEY, "Tenant id" int, n {sc}.sc_count)'
        + ' PARTITION BY LIST ("K"); CREATE TABLE {s}.p PARTITION OF {t} DEFAULT' * partitioned
    )
    session.run("INSERT INTO {t} VALUES (1, 7, 1)")
    session.follow(SHARD, choice)
    session.run(SHARD + "; INSERT INTO {t} VALUES (1, 7, 1)")
    assert session.run("TABLE {t}").fetchall() == rows


@pytest.mark.parametrize(
    "surrogate", ["serial", "int GENERATED ALWAYS AS IDENTITY", "uuid DEFAULT gen_random_uuid()"]
)
@pytest.mark.parametrize(
    "natural",
    [
        'ALTER TABLE {t} ADD UNIQUE ("Path", day)',
        'ALTER TABLE {t} ADD UNIQUE ("Path", day) DEFERRABLE',
        'CREATE UNIQUE INDEX ON {t} ("Path", day)',
    ],
    ids=["constraint", "deferrable", "index"],
)
def test_a_natural_key_replaces_a_surrogate(session, surrogate, natural):
    add = """INSERT INTO {t} ("Path", day, n) VALUES ('/', 1, 1)"""
    session.run(f"""CREATE TABLE {{t}} ("Id" {surrogate} PRIMARY KEY, day int, "Path" text,
                                        n {{sc}}.sc_count); {natural}; {add}""")
    assert 'ADD PRIMARY KEY ("Path", day);' in session.follow(SHARD)
    session.run(f"{SHARD}; {add}")
    assert session.run("TABLE {t}").fetchall() == [(1, "/", 2)]


@pytest.mark.parametrize(
    "keys", ['id serial PRIMARY KEY, UNIQUE (day, "M"),', "PRIMARY KEY (day),", ""]
)
def test_a_null_is_replaced_before_its_column_joins_the_key(session, keys):
    session.run(f"""CREATE TABLE {{t}} (day date, "M" text, {keys} n {{sc}}.sc_count);
                    INSERT INTO {{t}} (day, n) VALUES ('2030-01-01', 5)""")
    update = re.search("first run: (.*?;)", session.hint(SHARD))[1]
    session.connection.execute(update.replace("<value>", "'none'"))
    session.follow(SHARD)
    session.run(SHARD)
    assert session.run('SELECT "M", n FROM {t}').fetchall() == [("none", 5)]


# The set-up, the statement, and how many hints it takes
CURES = {
    "no key": ('CREATE TABLE {t} ("K" int, n {sc}.sc_count)', SHARD, 1),
    "no key, and a column without order": (
        'CREATE TABLE {t} ("K" int, "J" json, n {sc}.sc_count)',
        SHARD,
        2,
    ),
    "no key, and id is taken": ("CREATE TABLE {t} (id {sc}.sc_count)", SHARD, 1),
    "only a key, called n": ("CREATE TABLE {t} (n int PRIMARY KEY)", SHARD, 1),
    "text": (TABLE + '; ALTER TABLE {t} ADD "Note" text', SHARD, 1),
    "check": (TABLE + '; ALTER TABLE {t} ADD CHECK ("N" > 0)', SHARD, 1),
    "index": (TABLE + '; CREATE INDEX ON {t} ("K") WHERE "N" > 0', SHARD, 1),
    "rule": (TABLE + '; CREATE RULE "R" AS ON DELETE TO {t} DO INSTEAD NOTHING', SHARD, 1),
    "trigger": (
        TABLE + '; CREATE TRIGGER "T" BEFORE UPDATE ON {t} FOR EACH ROW'
        " EXECUTE FUNCTION suppress_redundant_updates_trigger()",
        SHARD,
        1,
    ),
    "child": (TABLE + '; CREATE TABLE {s}."C" () INHERITS ({t})', SHARD, 1),
    "publication": (TABLE + '; CREATE PUBLICATION "P" FOR TABLE {t} ("K")', SHARD, 1),
    "domain under a view": (
        """CREATE DOMAIN {s}."D" AS {sc}.sc_count CHECK (VALUE > 0);
           CREATE TABLE {t} (k int PRIMARY KEY, "N" {s}."D", m {sc}.sc_count);
           CREATE VIEW {v} AS TABLE {t}""",
        SHARD,
        3,
    ),
    "surrogate in use": (
        """CREATE TABLE {t} (id serial PRIMARY KEY, k int UNIQUE, n {sc}.sc_count);
           CREATE VIEW {v} AS TABLE {t}; CREATE TABLE {s}."R" (id int REFERENCES {t})""",
        SHARD,
        3,
    ),
    "surrogate, partitioned": (
        """CREATE TABLE {t} (id serial, day int, k int, n {sc}.sc_count,
                             PRIMARY KEY (id, day), UNIQUE (k, day)) PARTITION BY LIST (day);
           CREATE TABLE {s}.p PARTITION OF {t} DEFAULT""",
        SHARD,
        1,
    ),
    "another table's policy": (
        TABLE + '; CREATE TABLE {s}.o (); CREATE POLICY "P" ON {s}.o USING (EXISTS (TABLE {t}))',
        SHARD,
        1,
    ),
    "view on a column of the row type": (
        TABLE + '; CREATE TABLE {s}.o (k int, "H" {t}); CREATE VIEW {v} AS TABLE {s}.o',
        SHARD,
        1,
    ),
    "shard under views": (f"{TABLE}; {TOWER.replace('BASE', '{t}')}", SHARD, 1),
    "unshard under views": (
        f"{SHARDED}; {TOWER.replace('BASE', '{t}')}",
        "SELECT {sc}.sc_unshard({t_text})",
        1,
    ),
    "unshard with a trigger": (
        SHARDED + '; CREATE TRIGGER "T" AFTER INSERT ON {t}'
        " EXECUTE FUNCTION suppress_redundant_updates_trigger()",
        "SELECT {sc}.sc_unshard({t_text})",
        1,
    ),
    "untrack under a view": (TRACKED + '; CREATE VIEW {s}."B" AS TABLE {v}', UNTRACK, 1),
    **{
        f"untrack under views on {part}": (f"{TRACKED}; {TOWER.replace('BASE', part)}", UNTRACK, 1)
        for part in ("{v}", "{v_buckets}", "{v_query}", "{v_state}")
    },
    "partition to attach": (
        f"""{TABLE} PARTITION BY LIST ("K"); {SHARD};
            CREATE TABLE {{s}}."P" (LIKE {{t_buckets}}, CHECK ("N" > 0))""",
        'ALTER TABLE {t_buckets} ATTACH PARTITION {s}."P" DEFAULT',
        1,
    ),
    "extreme": (SOURCE, track('"K", max("X") FROM {t} GROUP BY 1'), 1),
    "extreme of expressions": (
        SOURCE + '; CREATE FUNCTION {s}."F"(int) RETURNS text IMMUTABLE LANGUAGE plpgsql'
        " AS 'BEGIN RETURN $1; END'",
        track('"K" % 2, min({s}."F"("X") COLLATE "C") FROM {t} GROUP BY 1'),
        1,
    ),
    "backfilling": (TRACKED + "; INSERT INTO {v_state} VALUES ('backfilling')", "TABLE {v}", 1),
    "backfilling inserts": (
        f"{SOURCE}; {track(inserts_only=True)}; INSERT INTO {{v_state}} VALUES ('backfilling')",
        "TABLE {v}",
        1,
    ),
    "stale": (TRACKED + "; DELETE FROM {v_buckets}", "TABLE {v}", 1),
    "suspended": (TRACKED + "; SELECT {sc}._sc_track_suspend({v_text})", "TABLE {v}", 1),
    "replaced query": (
        TRACKED + "; CREATE OR REPLACE VIEW {v_query} AS"
        ' SELECT "K", count(*), sum("K") FROM {t} GROUP BY 1',
        "TABLE {v}",
        1,
    ),
    "altered parts": (
        TRACKED + "; ALTER TABLE {v_buckets} ADD more {sc}.sc_count",
        "SELECT {sc}.sc_repair({v_text})",
        1,
    ),
    "aggregate's owner": (
        """CREATE FUNCTION {s}.longer(text, text) RETURNS text RETURN greatest($1, $2);
           CREATE AGGREGATE {s}.sc_merge(text) (sfunc = {s}.longer, stype = text, initcond = '');
           CREATE TABLE {t} (k int PRIMARY KEY, x text); CREATE ROLE "An heir";"""
        + SHARD
        + '; CREATE ROLE "A stranger"; ALTER AGGREGATE {s}.sc_merge(text) OWNER TO "A stranger"',
        'ALTER VIEW {t} OWNER TO "An heir"',
        1,
    ),
    "owner's privileges": (
        SHARDED + '; CREATE ROLE "An heir"; ALTER VIEW {t} OWNER TO "An heir";'
        ' GRANT USAGE ON SCHEMA {s}, {sc} TO PUBLIC; REVOKE UPDATE ON {t_buckets} FROM "An heir"',
        "INSERT INTO {t} VALUES (1, 1)",
        1,
    ),
    **{
        f"overflow of {name}": (
            f"""CREATE TYPE {{s}}."Pair" AS (a int, b text);
                CREATE TABLE {{t}} ("K" {key} PRIMARY KEY, n {{sc}}.sc_count); {SHARD};
                INSERT INTO {{t_buckets}} SELECT {value}, 9e18, generate_series(0, 1)""",
            "TABLE {t}",
            1,
        )
        for name, key, value in [
            ("text", "text", r"'it''s \'"),
            ("a row", '{s}."Pair"', """'(1,a)'::{s}."Pair" """),
        ]
    },
}


@pytest.mark.parametrize("case", CURES)
def test_the_hint_cures_the_error(session, case):
    setup, statement, hints = CURES[case]
    session.run(setup)
    for _ in range(hints):
        session.follow(statement)
    session.run(statement)


def test_the_hint_changes_the_type_of_a_tracked_column(session):
    session.run(TRACKED)
    session.follow('ALTER TABLE {t} ALTER "X" TYPE bigint')
    session.run("INSERT INTO {t} VALUES (1, 1e10)")
    assert session.run("TABLE {v}").fetchall() == [(1, 2, 10**10 + 2)]


def test_the_hint_drops_a_virtual_column(session, need_version):
    need_version(18)
    session.run(TABLE + '; ALTER TABLE {t} ADD "V" int GENERATED ALWAYS AS ("K") VIRTUAL')
    session.follow(SHARD)
    session.run(SHARD)


def test_the_hint_shards_the_whole_table(session):
    session.run(TABLE + ' PARTITION BY LIST ("K"); CREATE TABLE {s}.p PARTITION OF {t} DEFAULT')
    session.follow("SELECT {sc}.sc_shard('{s}.p')")
    session.run("TABLE {t_buckets}")


def test_the_hint_drops_an_index_that_was_left_behind(session):
    session.run(SHARDED)
    session.follow('CREATE INDEX CONCURRENTLY ON {t_buckets} ("N")')
    session.run('CREATE INDEX ON {t_buckets} ("K")')


def test_each_node_removes_its_share(session):
    session.run(SHARDED)
    for node in 1, 2:
        session.run(f"SET sharded_counter.node_id = {node}; INSERT INTO {{t}} VALUES (1, {node})")
    session.follow("DELETE FROM {t}")
    session.run("SET sharded_counter.node_id = 1")
    assert session.run("DELETE FROM {t} RETURNING *").fetchall() == [(1, 1)]


def test_a_tables_own_policy_is_no_dependent(session):
    session.run(TABLE + '; CREATE POLICY own ON {t} USING ("K" = 1)')
    session.run(SHARD)


def test_a_bucket_table_is_not_attached(session):
    session.run(SHARDED + '; CREATE TABLE {s}.whole (LIKE {t_buckets}) PARTITION BY LIST ("K")')
    attach = "ALTER TABLE {s}.whole ATTACH PARTITION {t_buckets} DEFAULT"
    assert "sc_unshard()" in session.hint(attach)

    session.run(f"""ALTER EVENT TRIGGER sc_after_ddl DISABLE; {attach};
                    ALTER EVENT TRIGGER sc_after_ddl ENABLE ALWAYS""")
    assert "DETACH" in session.follow("INSERT INTO {t} VALUES (1, 1)")
    session.run("INSERT INTO {t} VALUES (1, 1)")


@pytest.mark.parametrize(
    ("setup", "table", "functions"),
    [
        (SHARDED, "{t_buckets}", {"sc_create_index", "sc_unshard", "sc_add_column"}),
        (TRACKED, "{v_buckets}", {"sc_create_index"}),
        ("", "{sc}.sc_buckets", {"sc_create_index"}),
        ("", "{sc}.sc_stock_buckets", set()),
        ("", "{sc}.sc_quota_buckets", set()),
    ],
    ids=["typed", "tracked", "named", "stock", "quota"],
)
def test_a_hint_names_only_functions_that_take_the_counter(session, setup, table, functions):
    session.run(setup)
    columns = [column.name for column in session.run(f"TABLE {table}").description]
    merged = '"{}"'.format(next(name for name in reversed(columns) if name != "bucket"))

    def named(statement):
        return set(re.findall(r"(sc_\w+)\(\)", session.hint(statement)))

    assert named(f"CREATE INDEX ON {table} ({merged})") == functions & {"sc_create_index"}
    assert named(f"ALTER TABLE {table} ADD note text") == functions & {"sc_add_column"}
    for statement in (
        f"ALTER TABLE {table} ADD CHECK ({merged} IS NOT NULL)",
        f"ALTER TABLE {table} ADD UNIQUE ({merged})",
        f"ALTER TABLE {table} DROP {merged} CASCADE",
        f"CREATE RULE quiet AS ON INSERT TO {table} DO INSTEAD NOTHING",
        f"CREATE TABLE {{s}}.child () INHERITS ({table})",
    ):
        assert named(statement) == functions & {"sc_unshard"}, statement


def test_an_expression_of_an_aggregate_is_tracked(session):
    session.run(SOURCE + ";" + track('sum("X") * 0.5 FROM {t}'))
    assert session.run("TABLE {v}").fetchall() == [(1,)]


@pytest.mark.parametrize(
    ("select", "cause"),
    [
        ('sum("X") * 0.5, "K" FROM {t}', '"It\'s.K" must appear in the GROUP BY'),
        ("(SELECT count(*) FROM {t})", "a subquery"),
        ('(SELECT sum("X")) FROM {t}', "a subquery"),
        ("n FROM (SELECT count(*) AS n FROM {t}) s", "a subquery"),
        ('array_agg("X" ORDER BY "X") FROM {t}', "aggregate array_agg()"),
        ('"K", array_agg(DISTINCT "X" ORDER BY "X") FROM {t} GROUP BY 1', "aggregate array_agg()"),
    ],
)
def test_a_refused_query_is_told_the_true_cause(session, select, cause):
    session.run(SOURCE)
    error = session.error(track(select))
    assert cause in error.message_primary
    assert not re.search(r"\?column\?|Add count|Leave it out", error.message_hint or "")
