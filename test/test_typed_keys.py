"""Keys of any btree type, which are one key exactly if that type calls them equal."""

import psycopg
import pytest

# The type, then its keys in order, each in the spellings that it equates.
KEYS = {
    "numeric": [["-0", "0.0"], ["1.0", "1.00", "1"], ["NaN"]],
    "float8": [["-0", "0"], ["1.5"], ["NaN", "-NaN"]],
    "interval": [["1 hour"], ["1 day", "24 hours"], ["1 month", "30 days"]],
    "bpchar": [["a", "a  "], ["b ", "b"]],
    "varchar(5)": [[""], ["a"], ["a "]],
    "timestamptz": [["2030-01-01 00:00+00", "2030-01-01 01:00+01"], ["infinity"]],
    "inet": [["10.0.0.1", "10.0.0.1/32"], ["::1"]],
    "bytea": [[""], [r"\x00"], [r"\x0000"]],
    "jsonb": [["[]"], ['{"a": 1.0}', '{"a": 1.00}']],
    "mood": [["sad"], ["ok"], ["happy"]],
    "numeric[]": [["{}"], ["{1.0,NULL}", "{1.00,NULL}"], ["{2}"]],
    "numrange": [["empty"], ["[1.0,2)", "[1.00,2.0)"]],
    "pair": [["(1.0,a)", "(1.00,a)"], ["(1,)"]],
    "positive": [["1.0", "1.00"], ["2"]],
    # These have no hash function.
    "varbit": [["0"], ["1"], ["10"]],
    "money": [["1", "1.00"], ["2"]],
    "tsvector": [["a b", "b a"], ["a b c"]],
    "money[]": [["{1}"], ["{1,2}"]],
}

TYPES = """
    CREATE TYPE mood AS ENUM ('sad', 'happy');
    ALTER TYPE mood ADD VALUE 'ok' BEFORE 'happy';
    CREATE TYPE pair AS (x numeric, y text);
    CREATE DOMAIN positive AS numeric CHECK (VALUE > 0);
"""


def check_keys(db, key_type, keys):
    """Every spelling is written three ways: stored in its own bucket, committed and pending."""
    connection = db.connect()
    connection.execute(f"""CREATE TABLE t (k {key_type}, tenant int, n sc_count,
                                           PRIMARY KEY (k, tenant));
                           SELECT sc_shard('t')""")
    spellings = [spelling for key in keys for spelling in key]
    cast = f"%s::text::{key_type}"
    for bucket, spelling in enumerate(spellings):
        connection.execute(f"INSERT INTO t_buckets VALUES ({cast}, 1, 1, %s)", [spelling, bucket])
    for spelling in spellings:
        connection.execute(f"INSERT INTO t VALUES ({cast}, 1, 10)", [spelling])
    connection.execute("BEGIN")
    for spelling in spellings:
        connection.execute(f"INSERT INTO t VALUES ({cast}, 1, 100)", [spelling])

    totals = [(111 * len(key),) for key in keys]
    for seqscan in ("on", "off"):
        connection.execute(f"SET enable_seqscan = {seqscan}")
        assert connection.rows("SELECT n FROM t ORDER BY k") == totals, key_type
        for key, total in zip(keys, totals, strict=True):
            assert connection.rows(f"SELECT n FROM t WHERE k = {cast}", key[-1:]) == [total]
            # A condition that tells spellings apart still gets all of a key or none of it.
            assert connection.rows(
                f"SELECT n FROM t WHERE record_image_eq(ROW(k), ROW({cast}))", key[-1:]
            ) in ([], [total]), key_type
    connection.execute("COMMIT")

    connection.execute("CALL sc_compact('t')")
    assert connection.rows("SELECT n FROM t_buckets ORDER BY k") == totals, key_type
    deleted = connection.rows(f"DELETE FROM t WHERE k = {cast} RETURNING n", keys[0][-1:])
    assert deleted + connection.rows("SELECT n FROM t ORDER BY k") == totals, key_type
    connection.execute("DROP TABLE t_buckets CASCADE")
    connection.close()


def test_built_in_types(db):
    db.execute(TYPES)
    for key_type, keys in KEYS.items():
        check_keys(db, key_type, keys)


def test_citext_outside_the_search_path(db, need_extension):
    need_extension("citext")
    db.execute("""CREATE SCHEMA far; CREATE EXTENSION citext SCHEMA far;
                  CREATE TABLE hidden (k far.citext PRIMARY KEY, n sc_count);
                  SELECT sc_shard('hidden')""")
    db.execute("INSERT INTO hidden VALUES ('a', 1), ('A', 2)")
    db.execute("INSERT INTO hidden VALUES ('A', 4)")
    assert db.rows("SELECT lower(k), n FROM hidden") == [("a", 7)]

    db.execute(f"ALTER DATABASE {db.name} SET search_path = public, far")
    check_keys(db, "citext", [["a", "A"], ["Bb", "bB", "bb"]])


def test_nondeterministic_collation(db):
    try:
        db.execute("""CREATE COLLATION caseless
                      (provider = icu, locale = 'und-u-ks-level2', deterministic = false)""")
    except psycopg.errors.FeatureNotSupported:
        pytest.skip("this PostgreSQL was built without ICU")
    check_keys(db, "text COLLATE caseless", [["a", "A"], ["á", "Á"], ["B", "b"]])
