"""Reading beside a transaction's own pending deltas: ten times the work, in one transaction."""

from bench.model import Case, Ratio, at
from bench.server import TUNED
from bench.trials import Job

TEN_TIMES = 15  # quadratic cost would give a hundred


def each(call: str, keys: int) -> str:
    return f"SELECT count({call}) FROM generate_series(1, N({keys})) AS i"


def keyed_calls(keys: int) -> dict[str, Job]:
    add = each("sc_increment(md5(i::text))", keys)
    counted = f"SELECT count(*), N({keys}) FROM sc_counters WHERE total = 1"
    return {
        "sc_total": Job([], f"{add}; {each('1 / sc_total(md5(i::text))', keys)}", counted),
        "sc_total of a hot key": Job(
            [],
            each(
                "sc_increment(md5(i::text))::text || sc_increment('')::text || sc_total('')", keys
            ),
            counted,
        ),
        "sc_stock_add": Job(
            [],
            each("sc_stock_add(md5(i::text), 1)", keys),
            f"SELECT count(*), N({keys}) FROM sc_stock",
        ),
    }


SPILLED = (8_000, 80_000, 800_000)

PAIRS = [
    "CREATE TABLE pairs (a int, b int, n sc_count, PRIMARY KEY (a, b))",
    "INSERT INTO pairs SELECT i, i, 1 FROM generate_series(1, N(200_000)) AS i",
    "CREATE INDEX ON pairs (b)",
    "SELECT sc_shard('pairs')",
    "ANALYZE pairs_buckets",
    "CREATE TABLE found (n numeric)",
    "SET jit = off",
]
PROBES = {
    "range": "SELECT sum(n) FROM pairs WHERE a > i - 1 AND a < i + 1",
    "IN": "SELECT sum(n) FROM pairs WHERE a IN (i, -i)",
    "previous key": "SELECT n FROM pairs WHERE a <= i ORDER BY a DESC, b DESC LIMIT 1",
    "secondary index": "SELECT sum(n) FROM pairs WHERE b = i",
    "OR": "SELECT sum(n) FROM pairs WHERE a = i OR b = i",
    "secondary range": "SELECT sum(n) FROM pairs WHERE b BETWEEN i AND i",
}
PENDING = (2_000, 20_000)


def probes(query: str, keys: int) -> Job:
    """Each probe is a statement of its own, which can keep nothing for the next."""
    return Job(
        PAIRS,
        f"""DO $$ DECLARE total numeric := 0; BEGIN
            INSERT INTO pairs SELECT i, i, 1 FROM generate_series(1, N({keys})) AS i;
            FOR i IN 1..N({keys}) LOOP total := total + ({query}); END LOOP;
            INSERT INTO found VALUES (total); END $$""",
        f"SELECT n, 2 * N({keys}) FROM found",
    )


def compaction(keys: int) -> Job:
    return Job(
        [
            f"""INSERT INTO sc_buckets SELECT 'page:/' || md5(i::text), b, 1
                FROM generate_series(1, N({keys})) AS i, generate_series(0, 1) AS b"""
        ],
        "CALL sc_compact()",
        f"SELECT count(*), N({keys}) FROM sc_buckets WHERE total = 2",
    )


CASES = [
    Case(
        "after-spill",
        "Keyed calls after deltas have spilled",
        """One transaction adds to so many keys, and reads each, or a hot key after each. With
        `maintenance_work_mem = 1MB`, the smallest size just spills.""",
        {at(call, keys): job for keys in SPILLED for call, job in keyed_calls(keys).items()},
        [
            Ratio(at(call, 10 * keys), at(call, keys), "seconds", at_most=[TEN_TIMES])
            for call in keyed_calls(1)
            for keys in SPILLED[:-1]
        ],
        columns=["seconds"],
        settings={**TUNED, "maintenance_work_mem": "1MB"},
    ),
    Case(
        "probes",
        "Probes beside pending deltas",
        "One transaction adds to so many of 200,000 keys `(a, b)`, and runs a query for each.",
        {at(name, keys): probes(PROBES[name], keys) for name in PROBES for keys in PENDING},
        [
            Ratio(at(name, PENDING[1]), at(name, PENDING[0]), "seconds", at_most=[TEN_TIMES])
            for name in PROBES
        ],
        columns=["seconds"],
    ),
    Case(
        "compaction",
        "Compacting a million keys",
        "`CALL sc_compact()` on keys of two rows each, with PostgreSQL's default settings.",
        {at("sc_compact", keys): compaction(keys) for keys in (100_000, 1_000_000)},
        [
            Ratio(
                at("sc_compact", 1_000_000),
                at("sc_compact", 100_000),
                "seconds",
                at_most=[TEN_TIMES],
            )
        ],
        columns=["seconds"],
        settings={},
    ),
]
