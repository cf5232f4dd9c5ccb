"""A DELETE through any stack of views removes what it would from a plain table."""

import pytest

from support import notices

STACKS = {
    "key": [(True, "SELECT * FROM {t} WHERE k < 4")],
    "merged_column": [(True, "SELECT * FROM {t} WHERE n > 20")],
    "reordered": [(True, "SELECT n, k + 0 AS other, k FROM {t} WHERE k % 2 = 0")],
    "subquery": [(True, "SELECT * FROM {t} t WHERE EXISTS (SELECT FROM few WHERE few.k = t.k)")],
    "whole_row": [(True, "SELECT * FROM {t} t WHERE t::text LIKE '(3,%'")],
    "two_barriers": [
        (True, "SELECT * FROM {t} WHERE k > 1"),
        (True, "TABLE {t}"),
        (True, "SELECT * FROM {t} WHERE n < 50"),
    ],
    "mixed": [
        (False, "SELECT * FROM {t} WHERE k > 1"),
        (True, "SELECT * FROM {t} WHERE k < 6"),
        (False, "SELECT * FROM {t} WHERE k <> 3"),
    ],
}
DELETES = [
    "DELETE FROM {top} RETURNING k, n",
    "DELETE FROM {top} WHERE k > 2 RETURNING k, n",
    "DELETE FROM {top} t USING {base} other WHERE other.k = t.k + 4 RETURNING t.k, t.n",
    "WITH gone AS (DELETE FROM {top} RETURNING k, n) TABLE gone",
]
MERGES = [
    "MERGE INTO {top} t USING few ON few.k = t.k WHEN MATCHED THEN DELETE RETURNING t.k, t.n",
    """MERGE INTO {top} t USING few ON few.k = t.k WHEN NOT MATCHED BY SOURCE THEN DELETE
       WHEN NOT MATCHED THEN DO NOTHING RETURNING t.k, t.n""",
]


@pytest.fixture(params=["", "PARTITION BY RANGE (k)"], ids=["unpartitioned", "partitioned"])
def twins(db, request):
    db.execute(f"CREATE TABLE counter (k int PRIMARY KEY, n sc_count) {request.param}")
    if request.param:
        db.execute("""CREATE TABLE low PARTITION OF counter FOR VALUES FROM (0) TO (3);
                      CREATE TABLE high PARTITION OF counter DEFAULT""")
    db.execute("""
        SELECT sc_shard('counter');
        INSERT INTO counter_buckets SELECT k, 5 * k, b FROM generate_series(1, 8) k,
                                                            generate_series(0, 1) b;
        CREATE TABLE plain AS TABLE counter;
        CREATE TABLE few AS SELECT * FROM unnest('{2,3,7}'::int[]) k
    """)
    return db


def stack_on(db, base, stack):
    top = base
    for level, (barrier, query) in enumerate(stack):
        below, top = top, f"{base}_{level}"
        db.execute(
            f"CREATE VIEW {top} WITH (security_barrier = {barrier}) AS {query.format(t=below)}"
        )
    return {"base": base, "top": top}


def outcome(db, statement, names):
    """In a new session, whose planner has yet to load the library."""
    with db.connect() as session:
        session.execute("BEGIN")
        removed = sorted(session.rows(statement.format(**names)))
        left = session.rows(f"TABLE {names['base']} ORDER BY k")
        session.execute("ROLLBACK")
    return removed, left


@pytest.mark.parametrize("stack", STACKS)
def test_delete(twins, installation, stack):
    counter, plain = (stack_on(twins, base, STACKS[stack]) for base in ("counter", "plain"))
    assert 0 < len(outcome(twins, DELETES[0], plain)[0]) < 8
    for statement in DELETES + MERGES * (installation.version >= 17):
        assert outcome(twins, statement, counter) == outcome(twins, statement, plain), statement


@pytest.mark.parametrize("condition", ["k > 6", "n > 60"])
def test_a_cheap_function_sees_no_hidden_key(twins, condition):
    twins.execute(f"""
        CREATE VIEW guarded WITH (security_barrier) AS SELECT * FROM counter WHERE {condition};
        CREATE FUNCTION peek(k int) RETURNS boolean STABLE COST 0.0001 LANGUAGE plpgsql
            AS $$BEGIN RAISE NOTICE '%', k; RETURN true; END$$
    """)
    session = twins.connect()
    seen = notices(session)
    assert session.execute("DELETE FROM guarded WHERE peek(k)").rowcount == 2
    assert set(seen) == {"7", "8"}


def test_a_counter_whose_own_view_is_a_barrier(twins):
    twins.execute("ALTER VIEW counter SET (security_barrier)")
    counter, plain = (stack_on(twins, base, STACKS["key"]) for base in ("counter", "plain"))
    for statement in DELETES:
        assert outcome(twins, statement, counter) == outcome(twins, statement, plain), statement
