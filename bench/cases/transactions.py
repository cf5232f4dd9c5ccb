"""One client's large transactions on named counters."""

from bench.cases.contenders import HOT, ONE_ROW, OURS
from bench.model import Case, Limit, Ratio, at
from bench.trials import Job

# PostgreSQL's input function for void ignores its arguments and returns at once.
NOTHING = "CREATE FUNCTION nothing(text, bigint) RETURNS void AS 'void_in' LANGUAGE internal"

COUNTING_TRIGGER = [
    "CREATE TABLE events (id int)",
    f"""CREATE FUNCTION count_event() RETURNS trigger LANGUAGE plpgsql
        AS $$ BEGIN PERFORM sc_increment({HOT}); RETURN NULL; END $$""",
    "CREATE TRIGGER counts AFTER INSERT ON events FOR EACH ROW EXECUTE FUNCTION count_event()",
]
INSERT = "INSERT INTO events VALUES (i);"
WAYS_IN = {
    "COPY": "COPY events FROM PROGRAM 'seq N({rows})'",
    "single INSERTs": f"DO $$ BEGIN FOR i IN 1..N({{rows}}) LOOP {INSERT} END LOOP; END $$",
    "EXCEPTION blocks": f"""DO $$ BEGIN FOR i IN 1..N({{rows}}) LOOP
        BEGIN {INSERT} EXCEPTION WHEN unique_violation THEN NULL; END; END LOOP; END $$""",
}


def calls(function: str, adds: int) -> Job:
    return Job(
        [NOTHING],
        f"SELECT count({function}({HOT}, 1)) FROM (SELECT generate_series(1, N(1_000_000))) AS s",
        f"SELECT sc_total({HOT}), {adds} * N(1_000_000)",
    )


def each_key_once(table: str, keys: int) -> str:
    return f"SELECT (count(*), min(total), max(total))::text, '(N({keys}),1,1)' FROM {table}"


def distinct_keys(keys: int, *, watch_memory: bool = False) -> Job:
    return Job(
        [],
        f"SELECT count(sc_increment('key:' || i)) FROM generate_series(1, N({keys})) AS i",
        each_key_once("sc_buckets", keys),
        watch_memory=watch_memory,
    )


CASES = [
    Case(
        "calls",
        "A million calls in one transaction",
        "On one key, beside a volatile C function with the same arguments that does nothing.",
        {"empty function": calls("nothing", 0), OURS: calls("sc_increment", 1)},
        [Ratio(OURS, "empty function", "seconds")],
        columns=["seconds"],
        rounds=7,
    ),
    Case(
        "row-trigger",
        "A row trigger in a large transaction",
        """A PL/pgSQL trigger adds to one key for each of 10,000 or 100,000 rows. Linear cost
        gives ten times the time, and quadratic cost a hundred; the guard allows for noise.""",
        {
            at(way, rows): Job(
                COUNTING_TRIGGER, sql.format(rows=rows), f"SELECT sc_total({HOT}), N({rows})"
            )
            for way, sql in WAYS_IN.items()
            for rows in (10_000, 100_000)
        },
        [Ratio(at(way, 100_000), at(way, 10_000), "seconds", at_most=[12]) for way in WAYS_IN],
        columns=["seconds"],
    ),
    Case(
        "bulk",
        "A million keys in one transaction",
        "A call for each new key, beside one INSERT ... SELECT ... ON CONFLICT on a plain table.",
        {
            "set-based upsert": Job(
                ONE_ROW.setup,
                """INSERT INTO counts SELECT 'key:' || i, 1 FROM generate_series(1, N(1_000_000)) i
                   ON CONFLICT (key) DO UPDATE SET total = counts.total + excluded.total""",
                each_key_once("counts", 1_000_000),
            ),
            OURS: distinct_keys(1_000_000),
        },
        [Ratio(OURS, "set-based upsert", "seconds")],
        columns=["seconds"],
    ),
    Case(
        "bulk-memory",
        "Five million keys in one transaction",
        "With PostgreSQL's default settings.",
        {OURS: distinct_keys(5_000_000, watch_memory=True)},
        [Limit(OURS, "memory", at_most=[256])],
        columns=["seconds"],
        rounds=1,
        settings={},
    ),
]
