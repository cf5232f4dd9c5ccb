"""The edition in SQL alone, which is installed beside the extension, in a schema of its own."""

from dataclasses import replace

from bench.cases.contenders import HOT, ONE_ROW, SHARDED, Contender
from bench.cases.growth import cold_reads, reads, write_history
from bench.model import Case, Limit, Ratio, Sample, at
from bench.server import Server
from bench.trials import Job, Load
from harness import ROOT

IN_SQL = Contender(
    "SQL edition",
    [
        "DROP SCHEMA IF EXISTS managed CASCADE; CREATE SCHEMA managed; SET search_path = managed",
        (ROOT / "managed/sharded_counter.sql").read_text(),
    ],
    "SELECT managed.sc_increment({key});",
    "SELECT managed.sc_total({key});",
    "managed.sc_buckets",
)
EXTENSION = replace(SHARDED, name="extension")
COLD = "\\set key random(1, 100000)\n"
SIZES = (100_000, 1_000_000)
SHAPES = {"one key": HOT, "distinct keys": "'key:' || i"}


def with_other_work(contender: Contender) -> Load:
    script = f"BEGIN;\n{contender.increment.format(key=HOT)}\n\\sleep 5 ms\nCOMMIT;"
    return replace(contender.load(), script=script, stretch=2)


def hot_reads(server: Server) -> Sample:
    with server.session(IN_SQL.setup) as session:
        write_history(session, IN_SQL.load(), 8_000)
        return reads(IN_SQL).run(session)[0]


def one_transaction(key: str, size: int) -> Job:
    return Job(
        IN_SQL.setup,
        f"SELECT count(managed.sc_increment({key})) FROM generate_series(1, N({size})) AS i",
        f"SELECT sum(total), N({size}) FROM {IN_SQL.table}",
    )


def locks_kept(server: Server) -> Sample:
    with server.session(IN_SQL.setup) as session:
        session.execute("BEGIN")
        session.execute(one_transaction(SHAPES["distinct keys"], SIZES[-1]).statement)
        held = "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory'"
        return {"locks": float(session.value(held))}


CASES = [
    Case(
        "managed-writes",
        "Increments in SQL alone",
        """32 clients add to one key, at once or with 5 ms of other work before the commit, or draw
        evenly from 100,000 cold keys.""",
        {
            at(contender.name, setting): load
            for contender in (ONE_ROW, IN_SQL, EXTENSION)
            for setting, load in {
                "one key": contender.load(),
                "other work": with_other_work(contender),
                "cold keys": contender.load(":key", COLD),
            }.items()
        },
        [
            Ratio(at(IN_SQL.name, setting), at(ONE_ROW.name, setting))
            for setting in ("one key", "other work", "cold keys")
        ],
        columns=["rate", "p99"],
        rounds=5,
    ),
    Case(
        "managed-read",
        "Reading a total in SQL alone",
        """32 clients read one key: a cold one, written once, or a hot one, to which 32 clients
        have just added 8,000 times.""",
        {"one plain row": cold_reads(ONE_ROW), "cold": cold_reads(IN_SQL), "hot": hot_reads},
        [Ratio("one plain row", key) for key in ("cold", "hot")],
        columns=["rate", "rows"],
    ),
    Case(
        "managed-bulk",
        "A large transaction in SQL alone",
        "One client increments so many times, and commits.",
        {at(shape, n): one_transaction(key, n) for shape, key in SHAPES.items() for n in SIZES},
        [
            Ratio(at(shape, SIZES[1]), at(shape, SIZES[0]), "seconds", at_most=[13])
            for shape in SHAPES
        ],
        columns=["seconds"],
        rounds=1,
    ),
    Case(
        "managed-locks",
        "Locks in SQL alone",
        "One transaction has incremented a million keys.",
        {IN_SQL.name: locks_kept},
        [Limit(IN_SQL.name, "locks", at_most=[16])],
        columns=["locks"],
        rounds=1,
    ),
]
