"""Many small transactions on named counters."""

from bench.cases.contenders import (
    ALTERNATIVES,
    CLOCK,
    EVERYONE,
    HOT,
    INSERT_ONLY,
    NAMES,
    NOT_DURABLE,
    NOT_SHARING,
    ONE_ROW,
    OURS,
    SHARDED,
    ZIPF,
    Contender,
    at_random,
    buckets,
    by_clock,
)
from bench.model import Case, Chart, Limit, Ratio, Sample, at
from bench.server import Server, Session
from bench.trials import Load, after_warm_up, rate

CLIENTS = (1, 8, 64, 256)
LEVELS = ("repeatable read", "serializable")
ALONE = "sharing off"
AGAINST_EACH = [Ratio(OURS, other.name) for other in ALTERNATIVES]


def five_keys(contender: Contender, *, shuffled: bool = True) -> Load:
    lines = ["\\set seed random(1, 1000000000)", "BEGIN;"]
    for i in range(5):
        key = f"permute({i}, 5, :seed)" if shuffled else i
        lines += [f"\\set key {key}", contender.increment.format(key=":key")]
    return Load(contender.setup, "\n".join([*lines, "COMMIT;"]), contender.total, adds=5)


def under_old_snapshot(server: Server) -> Sample:
    load = SHARDED.load(probes={"rows": "SELECT count(*) FROM sc_buckets"})
    with server.session() as session, Session(server, session.database) as report:
        report.execute("BEGIN ISOLATION LEVEL REPEATABLE READ")
        report.expect(f"SELECT sc_total({HOT}), 0")
        sample, log = load.run(session)
        report.expect(f"SELECT sc_total({HOT}), 0")
    steady, window = after_warm_up(log, load.clients), server.seconds / 10
    first = rate([t for t in steady if t.end <= steady[0].end + window])
    last = rate([t for t in steady if t.end >= steady[-1].end - window])
    return sample | {"first_rate": first, "last_rate": last, "rate_kept": last / first}


CASES = [
    Case(
        "hot-key",
        "One hot key",
        "32 clients add to one key, once a transaction. WAL includes the commit record.",
        {**{c.name: c.load() for c in EVERYONE}, ALONE: SHARDED.load(settings=NOT_SHARING)},
        [
            Ratio(OURS, ONE_ROW.name),
            Ratio(OURS, CLOCK.name),
            Ratio(OURS, INSERT_ONLY.name),
            Ratio(ALONE, INSERT_ONLY.name),
        ],
        columns=["rate", "p99", "wal", "xids"],
        rounds=7,
        seconds=2,
    ),
    Case(
        "clients",
        "From 1 to 256 clients",
        "One hot key. The number in each row is that of the clients.",
        {
            at(c.name, n): c.load(clients=n, stretch=3 if n == 256 else 1)
            for n in CLIENTS
            for c in EVERYONE
        },
        [
            Ratio(at(OURS, 1), at(ONE_ROW.name, 1)),
            *(Ratio(at(OURS, n), at(INSERT_ONLY.name, n)) for n in (8, 256)),
        ],
        columns=["rate", "p99"],
        charts=[
            Chart(
                "throughput",
                "Durable increments of one hot key",
                ["rate"],
                NAMES,
                "clients",
                CLIENTS,
                logarithmic=False,
            ),
            Chart("latency", "Latency on one hot key", ["p99"], NAMES, "clients", CLIENTS),
        ],
    ),
    Case(
        "five-keys",
        "Five keys a transaction",
        """32 clients add to the same five keys in a random order. One row and clock buckets
        deadlock on that, so they are given the keys sorted.""",
        {
            **{at(c.name, "sorted"): five_keys(c, shuffled=False) for c in (ONE_ROW, CLOCK)},
            **{c.name: five_keys(c) for c in (INSERT_ONLY, SHARDED)},
        },
        [
            Ratio(OURS, INSERT_ONLY.name),
            Limit(OURS, "failed", at_most=[0]),
        ],
        columns=["rate", "p99", "failed"],
        rounds=5,
    ),
    Case(
        "isolation",
        "REPEATABLE READ and SERIALIZABLE",
        "32 clients on one hot key. Failed transactions are not retried, and are not in the rate.",
        {
            at(c.name, level): c.load(settings={"default_transaction_isolation": level})
            for level in LEVELS
            for c in EVERYONE
        },
        [
            *(Ratio(at(OURS, level), at(INSERT_ONLY.name, level)) for level in LEVELS),
            *(Limit(at(OURS, level), "failed", at_most=[0]) for level in LEVELS),
        ],
        columns=["rate", "failed"],
    ),
    Case(
        "zipf",
        "Hot and cold keys together",
        "32 clients draw from 100,000 keys by Zipf's law, with exponent 1.1.",
        {
            c.name: c.load(
                ":key",
                ZIPF,
                probes={
                    "rows_a_key": f"SELECT count(*)::float / count(DISTINCT key) FROM {c.table}"
                },
            )
            for c in EVERYONE
        },
        [*AGAINST_EACH, Limit(OURS, "rows_a_key", at_most=[1.1])],
        columns=["rate", "events", "rows_a_key"],
        seconds=2,
    ),
    Case(
        "cold-key",
        "One client on cold keys",
        "One client draws evenly from 100,000 keys, so that there is no contention to remove.",
        {c.name: c.load(":key", "\\set key random(1, 100000)\n", clients=1) for c in EVERYONE},
        AGAINST_EACH,
        columns=["rate", "wal"],
    ),
    Case(
        "old-snapshot",
        "An old snapshot",
        """32 clients add to one key for 60 seconds while a snapshot, like pg_dump's, keeps every
        old row version alive. The first and the last tenth of the run are compared.""",
        {OURS: under_old_snapshot},
        [Limit(OURS, "rate_kept", at_least=[0.9]), Limit(OURS, "rows", at_most=[256])],
        columns=["first_rate", "last_rate", "events"],
        rounds=1,
        seconds=60,
    ),
    Case(
        "no-sync",
        "With synchronous_commit = off",
        "32 clients on one hot key, with no wait for the disk to hide the processor's work.",
        {c.name: c.load(settings=NOT_DURABLE) for c in EVERYONE},
        AGAINST_EACH,
    ),
    Case(
        "bucket-counts",
        "Clock and random buckets",
        """20 clients on one key, with the contenders of M. Planchard's post "Manual Record
        Sharding for High-Performance Updates in Postgres", on the tables described above.""",
        {
            c.name: c.load(clients=20)
            for c in (
                ONE_ROW,
                *(buckets(f"{n:,} clock buckets", by_clock(n)) for n in (100, 1000)),
                *(buckets(f"{n:,} random buckets", at_random(n)) for n in (100, 1000)),
                INSERT_ONLY,
                SHARDED,
            )
        },
        [Ratio(OURS, other) for other in (ONE_ROW.name, "1,000 clock buckets", INSERT_ONLY.name)],
    ),
    Case(
        "vote",
        "A vote",
        "32 clients vote for one of four options.",
        {
            c.name: c.load(":key", "\\set key random(1, 4)\n")
            for c in (ONE_ROW, buckets("10 random bins", at_random(10)), INSERT_ONLY, SHARDED)
        },
        [
            Ratio(OURS, ONE_ROW.name),
            Ratio(OURS, "10 random bins"),
            Ratio(OURS, INSERT_ONLY.name),
        ],
        columns=["rate", "wal"],
        rounds=5,
    ),
]
