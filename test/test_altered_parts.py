"""Plumbing that is called or rearranged by hand ends in an error that says so."""

import pytest

from support import raises_sqlstate

LINK = "EXECUTE FUNCTION _sc_link('source')"
PER_KEY = "WHERE _sc_per_key(bucket, '{}')"
READY = "_sc_track_ready('v_state', 'v_query', 't', false)"
BARE_VIEW = "CREATE OR REPLACE VIEW v AS SELECT 1 AS a, 1::bigint AS count"
TRACKED_VIEW = f"""CREATE OR REPLACE VIEW v AS SELECT 1 AS a, 1::bigint AS count
                   FROM v_buckets {PER_KEY} AND {READY}"""
BUILTIN = """CREATE OR REPLACE VIEW sc_counters AS
             SELECT ''::text COLLATE "C" AS key, 0::sc_count AS total,
                    now()::sc_latest AS last_seen"""


def add_trigger(when, timing="AFTER INSERT ON t"):
    return f"CREATE TRIGGER extra {timing} FOR EACH ROW WHEN (_sc_track_row({when})) {LINK}"


# What is done first, the statement that then fails, its SQLSTATE and words of its message
CASES = [
    ("", "SELECT _sc_per_key(1, '{}')", "0A000", "only be merged by reading"),
    ("", "SELECT _sc_view_write()", "39P01", "must be fired INSTEAD OF"),
    ("", "SELECT _sc_track_truncate()", "39P01", "must be called by a trigger"),
    ("", "SELECT _sc_track_refuse()", "39P01", "must be called by a trigger"),
    ("", "SELECT _sc_after_ddl()", "39P03", "must be fired by an event trigger"),
    ("", "CALL sc_compact(999999)", "42P01", "does not exist"),
    ("TABLE m", "SELECT sc_unshard('m_buckets')", "42809", "is not a counter"),
    (
        f"CREATE VIEW w AS SELECT FROM generate_series(1, 2) bucket {PER_KEY}",
        "SELECT sc_unshard('w')",
        "42809",
        "is not a counter",
    ),
    (
        f"""ALTER EVENT TRIGGER sc_after_ddl DISABLE;
            {add_trigger("'v', NEW.tableoid, NEW.a::text")}; INSERT INTO t VALUES (1)""",
        "TABLE v",
        "55000",
        "is stale",
    ),
    (
        add_trigger("'ever', OLD.tableoid, OLD.a", "AFTER DELETE ON t"),
        "DELETE FROM t",
        "39P01",
        "must be called by a trigger",
    ),
    (
        """CREATE OR REPLACE TRIGGER sc_write INSTEAD OF INSERT ON v
           FOR EACH ROW EXECUTE FUNCTION _sc_view_write(); DROP TRIGGER sc_refuse_write ON v""",
        "INSERT INTO v VALUES (1, 1)",
        "42809",
        "cannot write to tracked counter",
    ),
    (
        f"CREATE OR REPLACE VIEW m AS SELECT k + 0 AS k, n FROM m_buckets {PER_KEY}",
        "INSERT INTO m VALUES (1, 1)",
        "55000",
        "does not show column",
    ),
    *(
        (
            f"{BARE_VIEW}; ALTER TABLE v_buckets {change}; {TRACKED_VIEW}; DELETE FROM t",
            statement,
            "55000",
            message,
        )
        for statement, message in (("TABLE v", "stale"), ("SELECT sc_repair('v')", "were altered"))
        for change in ("ALTER a TYPE text", "ALTER count TYPE sc_sum")
    ),
    (
        TRACKED_VIEW.replace("false", "random() > 1"),
        "SELECT sc_repair('v')",
        "42809",
        "is not a tracked count",
    ),
    *(
        (
            f"{BUILTIN}; ALTER TABLE sc_buckets {change}; {BUILTIN} FROM sc_buckets {PER_KEY}",
            "SELECT sc_increment('a')",
            "55000",
            "is missing or was altered",
        )
        for change in ("DROP last_seen", "ALTER total TYPE sc_sum")
    ),
    (
        """ALTER TABLE m_buckets DROP CONSTRAINT m_pkey;
           CREATE UNIQUE INDEX ON m_buckets (k DESC, bucket)""",
        "TABLE m",
        "55000",
        "no valid unique index",
    ),
    (
        "CREATE TABLE top (LIKE m_buckets) PARTITION BY LIST (k)",
        "ALTER TABLE top ATTACH PARTITION m_buckets DEFAULT; INSERT INTO m VALUES (1, 1)",
        "0A000",
        "a partition of a table that is no counter",
    ),
    (
        "CREATE FUNCTION _sc_track_row(regclass, oid) RETURNS boolean RETURN false",
        "CALL sc_track('w', 'SELECT count(*) FROM t')",
        "42725",
        "is not the extension's",
    ),
    *(
        (
            f"""CREATE TABLE b (k int PRIMARY KEY, flag boolean); {aggregate}""",
            "SELECT sc_shard('b'); INSERT INTO b VALUES (1, true), (1, true)",
            sqlstate,
            message,
        )
        for aggregate, sqlstate, message in (
            (
                """CREATE FUNCTION f(boolean, boolean) RETURNS boolean STRICT RETURN NULL::boolean;
                   CREATE AGGREGATE sc_merge(boolean) (sfunc = f, stype = boolean)""",
                "22004",
                "merged two values into null",
            ),
            (
                """CREATE FUNCTION f(boolean, boolean) RETURNS boolean STRICT
                       RETURN sc_increment('a') IS NULL;
                   CREATE AGGREGATE sc_merge(boolean) (sfunc = f, stype = boolean)""",
                "0A000",
                "cannot change a counter from a function that a counter calls",
            ),
        )
    ),
    *(
        (
            f"""ALTER EVENT TRIGGER sc_after_ddl DISABLE; ALTER TABLE m_buckets ADD extra boolean;
                CREATE OR REPLACE VIEW m AS SELECT k, n, extra FROM m_buckets
                WHERE _sc_per_key(bucket, ARRAY[NULL, '{aggregate}']::regprocedure[])""",
            "TABLE m",
            "42P13",
            "cannot merge column",
        )
        for aggregate in ("count()", "max(int)")
    ),
]


@pytest.mark.parametrize(
    ("change", "statement", "sqlstate", "message"), CASES, ids=range(len(CASES))
)
def test_error(db, change, statement, sqlstate, message):
    db.execute("""
        CREATE TABLE m (k int PRIMARY KEY, n sc_count); SELECT sc_shard('m');
        CREATE TABLE t (a int); INSERT INTO t VALUES (1)
    """)
    db.execute("CALL sc_track('v', 'SELECT a, sum(a) AS count FROM t GROUP BY a')")
    db.execute("CALL sc_track('ever', 'SELECT count(*) FROM t', true)")
    db.execute(change)
    with raises_sqlstate(sqlstate, message):
        db.execute(statement)


def test_a_link_that_fires_does_nothing(db):
    db.execute(
        "CREATE TABLE t (a int); CREATE TRIGGER stray AFTER INSERT ON t EXECUTE FUNCTION _sc_link()"
    )
    db.execute("CALL sc_track('v', 'SELECT count(*) FROM t')")
    db.execute("INSERT INTO t VALUES (1); ALTER TABLE t ADD b int")
    assert db.value("TABLE v") == 1


def test_the_status_of_what_is_no_counter(db):
    for relation in ("999999", "pg_class"):
        assert db.rows(
            "SELECT _sc_track_state(%(r)s), _sc_bucket_rows(%(r)s)", {"r": relation}
        ) == [(None, None)]


def test_a_counter_that_is_locked_is_not_called_broken(db):
    db.connect().execute("BEGIN; LOCK sc_buckets")
    with raises_sqlstate("55P03"):
        db.connect(settings={"lock_timeout": "10ms"}).execute("SELECT state FROM sc_status")
