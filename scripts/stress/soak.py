"""`scripts/soak`: one backend's memory stays level, however long it works.

Memory is what the backend's contexts have in use.  It is read after a warm-up, and
again after the work.
"""

import argparse
import re
from collections.abc import Sequence
from dataclasses import dataclass

from harness import Cluster
from harness.command import run_on_server

# PostgreSQL remembers something of every relation that a backend has seen, dropped or not.
IS_CATALOG_CACHE = "name IN ('CacheMemoryContext', 'Type information cache', 'MdSmgr')"

# Caches come and go with other processes' work, such as autovacuum's.
SLACK_BYTES = 96 * 1024

SETUP = """
CREATE FUNCTION either(a integer, b integer) RETURNS integer STRICT RETURN a | b;
CREATE AGGREGATE sc_merge(integer) (sfunc = either, stype = integer);
CREATE TABLE typed (k text PRIMARY KEY, total sc_sum, stats sc_stats, flags integer);
SELECT sc_shard('typed');
CREATE TABLE source (k integer, n numeric);
CREATE TABLE spare (k integer, n numeric);
CREATE TABLE plain (k integer);
CALL sc_track('tracked', 'SELECT k, count(*), sum(n) FROM source GROUP BY k');
"""

# One transaction each, in words that both SQL and PL/pgSQL accept.
TRANSACTIONS = [
    "INSERT INTO sc_counters (key) SELECT 'k' || (random() * 5000)::integer",
    "INSERT INTO typed VALUES ('a', 1.5, 2, 1), ('a', 1, 3, 2), ('b', 1, 1, 1), ('c', 1, 1, 1)",
    "INSERT INTO source VALUES (1, 1.5)",
    "DELETE FROM source",
    "SELECT sc_increment('hot'), sc_total('hot'), (SELECT total FROM typed WHERE k = 'a')",
    "SELECT sc_reset('hot')",
    "SELECT sc_stock_add('sku', 2), sc_stock_take('sku'), sc_stock_left('sku')",
    "SELECT sc_increment_async('hot')",
    "SELECT sc_increment('hot')",
    "DELETE FROM sc_counters WHERE key = 'hot'",
]

COUNTERS = [
    """CREATE TABLE t (k text PRIMARY KEY CHECK (k <> ''), stats sc_stats, flags integer);
       SELECT FROM sc_shard('t');
       INSERT INTO t VALUES ('a', 1, 1), ('b', 1, 1), ('c', 1, 1);
       INSERT INTO t VALUES ('a', 2, 2);
       SELECT FROM t WHERE flags = 0;
       DELETE FROM t;
       DROP VIEW t;""",
    """CALL sc_track('t', 'SELECT k + 1 AS k, sum(n) FROM spare WHERE n > 0 GROUP BY 1');
       INSERT INTO spare VALUES (1, 1);
       DELETE FROM spare;
       SELECT FROM sc_untrack('t');""",
]


PLAIN_TABLE_AND_VIEW = """
    CREATE TABLE p (k text PRIMARY KEY CHECK (k <> ''), stats sc_stats, flags integer);
    CREATE VIEW t AS SELECT k, count(*) FROM p GROUP BY k;
    INSERT INTO p VALUES ('a', 1, 1);
    SELECT FROM t WHERE t IS NULL;
    DELETE FROM p WHERE p IS NOT NULL AND flags = 1;
    DROP VIEW t;
    DROP TABLE p;"""


@dataclass(frozen=True)
class Growth:
    work: str
    bytes: int
    remark: str = ""

    @property
    def is_level(self) -> bool:
        return self.bytes <= SLACK_BYTES


def _session_growth(cluster: Cluster, steps: Sequence[str], count: int) -> tuple[int, int]:
    """Outside PostgreSQL's catalog caches, and inside them."""
    cycle = "\n".join(steps) + "\n"
    reading = f"""\\o
        SELECT sum(used_bytes) FROM pg_backend_memory_contexts
        GROUP BY {IS_CATALOG_CACHE} ORDER BY {IS_CATALOG_CACHE};
        \\o /dev/null
    """
    script = f"{reading}{cycle * 10}{reading}{cycle * (count // len(steps))}{reading}"
    *_, before, cached_before, after, cached_after = map(int, cluster.psql(script).split())
    return after - before, cached_after - cached_before


def _procedure_growth(cluster: Cluster, steps: Sequence[str], count: int) -> int:
    cycle = "".join(f"{re.sub('^SELECT', 'PERFORM', step)}; COMMIT;\n" for step in steps)
    last = count // len(steps)
    script = f"""
        CREATE PROCEDURE pg_temp.work(INOUT growth bigint) LANGUAGE plpgsql AS $$
        DECLARE
            readings bigint[];
        BEGIN
            FOR i IN -10 .. {last} LOOP
                {cycle}
                IF i <= 0 OR i = {last} THEN
                    readings[sign(i)] := sum(used_bytes) FROM pg_backend_memory_contexts;
                END IF;
            END LOOP;
            growth := readings[1] - readings[0];
        END $$;
        CALL pg_temp.work(NULL)"""
    return int(cluster.psql(script))


def in_a_session(cluster: Cluster, transactions: int) -> Growth:
    growth = _session_growth(cluster, [f"{step};" for step in TRANSACTIONS], transactions)
    return Growth(f"{transactions:,} transactions", sum(growth))


def in_a_procedure(cluster: Cluster, transactions: int) -> Growth:
    """Here the memory that is current at COMMIT outlasts the transaction."""
    plain = _procedure_growth(
        cluster, ["INSERT INTO plain VALUES (1)"] * len(TRANSACTIONS), transactions
    )
    return Growth(
        f"{transactions:,} transactions in one procedure",
        _procedure_growth(cluster, TRANSACTIONS, transactions) - plain,
        f"beyond the {plain:+,} of as many plain INSERTs",
    )


def over_counters(cluster: Cluster, tables: int) -> Growth:
    growth, cached = _session_growth(cluster, COUNTERS, tables)
    _, plain = _session_growth(cluster, [PLAIN_TABLE_AND_VIEW], tables)
    return Growth(
        f"{tables:,} counters created and dropped",
        growth,
        f"outside the catalog caches ({cached:+,} there; {plain:+,} with plain tables and views)",
    )


def soak(cluster: Cluster, transactions: int, tables: int) -> int:
    cluster.psql(SETUP)
    level = True
    for measure, count in (
        (in_a_session, transactions),
        (in_a_procedure, transactions),
        (over_counters, tables),
    ):
        growth = measure(cluster, count)
        verdict = "level" if growth.is_level else "GROWS"
        print(f"{growth.work}: {verdict}, {growth.bytes:+,} bytes {growth.remark}", flush=True)
        level &= growth.is_level
    return 0 if level else 1


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="scripts/soak")
    parser.add_argument("--transactions", type=int, default=1_000_000)
    parser.add_argument("--tables", type=int, default=1_000)
    options = parser.parse_args()
    run_on_server(
        lambda cluster: soak(cluster, options.transactions, options.tables), {"fsync": False}
    )
