"""Reads of named counters, and how costs grow with keys and with history."""

from dataclasses import replace
from functools import partial
from statistics import median

from bench.cases.contenders import EVERYONE, HOT, NAMES, NOT_DURABLE, ONE_ROW, SHARDED, Contender
from bench.model import Case, Chart, Ratio, Sample, at
from bench.server import Data, Server, Session
from bench.trials import Load

EVENTS = (1_600, 16_000, 160_000)
KEYS = (1_000_000, 10_000_000)
FIRST_KEY = 100_000_000  # keys of one length sort as their numbers do, and so load quickly


def write_history(session: Session, load: Load, events: int) -> None:
    load.run(session, each=max(2, session.server.size(events // load.clients)))


def reads(contender: Contender) -> Load:
    read = contender.read.format(key=HOT)
    rows = {"rows": f"SELECT count(*) FROM {contender.table}"}
    check = f"SELECT ({read.rstrip(';')}), ({contender.total})"
    return Load(contender.setup, read, total=None, check=check, probes=rows)


def cold_reads(contender: Contender) -> Load:
    return replace(reads(contender), setup=[*contender.setup, contender.increment.format(key=HOT)])


def hot_reads(events: int, server: Server) -> Sample:
    with server.session() as session:
        write_history(session, SHARDED.load(), events)
        return reads(SHARDED).run(session)[0]


def after_history(events: int, server: Server) -> Sample:
    """Both loads share one history, which is slow to write."""
    with server.session() as session:
        write_history(session, SHARDED.load(settings=NOT_DURABLE), events)
        read_rate = reads(SHARDED).run(session)[0]["rate"]
        return {"read_rate": read_rate, "write_rate": SHARDED.load().run(session)[0]["rate"]}


def among_keys(keys: int, statement: str, total: str | None) -> Load:
    rows = f"""INSERT INTO sc_buckets
               SELECT {FIRST_KEY} + generate_series(1, N({keys})), 0, 1, now()"""
    last = f"({FIRST_KEY} + N({keys}))::text"
    return Load(
        [],
        f"\\set key {FIRST_KEY} + random(1, N({keys}))\n{statement.format(key=':key')}",
        total,
        check=f"SELECT sc_total({last}), sum(total) FROM sc_buckets WHERE key = {last}",
        data=Data(f"keys_{keys}", (rows,)),
    )


def grow(contender: Contender, events: int, server: Server) -> Sample:
    with server.session(contender.setup) as session:
        wal = -session.wal_position()
        write_history(session, contender.load(clients=4, settings=NOT_DURABLE), events)
        wal += session.wal_position()
        storage = session.value(f"SELECT pg_total_relation_size('{contender.table}')")
        session.execute(f"VACUUM ANALYZE {contender.table}")
        log = session.pgbench(contender.read.format(key=HOT), 1, "--transactions=25")
    read = median(t.latency for t in log if t.latency is not None)
    return {"wal_written": wal / 1024, "storage": storage / 1024, "read": read}


CASES = [
    Case(
        "read",
        "Reading a total",
        """32 clients read one key: a cold one, written once, or a hot one, to which 32 clients
        have just added 8,000 times.""",
        {
            "one plain row": cold_reads(ONE_ROW),
            "sc_total, cold": cold_reads(SHARDED),
            "sc_total, hot": partial(hot_reads, 8_000),
        },
        [
            Ratio("sc_total, cold", "one plain row"),
            Ratio("sc_total, hot", "one plain row"),
        ],
        columns=["rate", "rows"],
        rounds=5,
    ),
    Case(
        "keys",
        "Ten times the keys",
        "32 clients draw evenly from 1 or 10 million stored keys. The rounds share the rows.",
        {
            at(name, keys): among_keys(keys, statement, total)
            for name, statement, total in (
                ("sc_increment", SHARDED.increment, SHARDED.total),
                ("sc_total", SHARDED.read, None),
            )
            for keys in KEYS
        },
        [
            Ratio(at(name, KEYS[0]), at(name, KEYS[1]), at_most=[1.3])
            for name in ("sc_increment", "sc_total")
        ],
    ),
    Case(
        "history",
        "Ten times the history",
        "32 clients on one key, after 16,000 or 160,000 transactions have added to it.",
        {f"after {events:,}": partial(after_history, events) for events in (16_000, 160_000)},
        [
            Ratio("after 16,000", "after 160,000", metric, at_most=[1.3])
            for metric in ("write_rate", "read_rate")
        ],
        columns=["write_rate", "read_rate"],
    ),
    Case(
        "growth",
        "WAL, storage and read time as events add up",
        """4 clients add to one key as many times as the row says, with `synchronous_commit` off
        to save time. Then the table is measured, vacuumed, and read by one client.""",
        {at(c.name, events): partial(grow, c, events) for events in EVENTS for c in EVERYONE},
        columns=["wal_written", "storage", "read"],
        charts=[
            Chart(
                "storage",
                "What one key's increments write and keep",
                ["wal_written", "storage"],
                NAMES,
                "increments",
                EVENTS,
                logarithmic=False,
            ),
            Chart("read", "Reading one key's total", ["read"], NAMES, "past increments", EVENTS),
        ],
        rounds=1,
    ),
]
