"""hll and tdigest as counter types, declared as the recipes declare them."""

from functools import partial

import psycopg
import pytest

from support import meanwhile, pgbench


def add_numbers(db, column, value):
    """Merge 1 to 1200 into one key from several clients, during compaction."""
    db.execute(f"""CREATE TABLE t (k int PRIMARY KEY, n sc_count, sketch {column});
                   CREATE SEQUENCE numbers;
                   SELECT sc_shard('t')""")
    script = f"INSERT INTO t SELECT 1, 1, {value} FROM nextval('numbers') x"
    meanwhile(
        partial(pgbench, db, script, clients=6, transactions=200),
        partial(db.connect().execute, "CALL sc_compact('t')"),
    )


def test_hll_equals_one_built_in_a_single_pass(db, need_extension):
    need_extension("hll")
    db.execute("""CREATE EXTENSION hll;
                  CREATE AGGREGATE sc_merge(hll) (sfunc = hll_union, stype = hll)""")
    add_numbers(db, "hll(11, 5)", "hll_empty(11, 5) || hll_hash_bigint(x % 900)")
    direct = db.value(
        "SELECT hll_add_agg(hll_hash_bigint(x), 11, 5)::text FROM generate_series(0, 899) x"
    )
    assert db.rows("SELECT n, sketch::text FROM t") == [(1200, direct)]

    # The column's parameters keep out a sketch that could not be merged.
    with pytest.raises(psycopg.DataError, match="register count does not match"):
        db.execute("INSERT INTO t VALUES (1, 1, hll_empty(12, 5))")
    assert db.rows("DELETE FROM t RETURNING sketch::text") == [(direct,)]


def test_tdigest_counts_every_value_and_finds_the_percentiles(db, need_extension):
    need_extension("tdigest")
    db.execute("""
        CREATE EXTENSION tdigest;
        CREATE AGGREGATE sc_merge(tdigest) (
            sfunc = tdigest_add_digest, stype = internal, finalfunc = tdigest_digest)""")
    add_numbers(db, "tdigest", "tdigest_add(NULL, x * 7 % 1200, 100)")
    assert db.rows("SELECT n, tdigest_count(sketch) FROM t") == [(1200, 1200)]
    percentiles = db.value("SELECT tdigest_percentile(sketch, ARRAY[0.5, 0.99]) FROM t")
    assert percentiles == [pytest.approx(600, abs=60), pytest.approx(1188, abs=12)]
    assert db.rows("DELETE FROM t RETURNING tdigest_count(sketch)") == [(1200,)]
