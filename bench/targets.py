"""The figures that somebody would choose the extension by, and what each should come to."""

from typing import NamedTuple

from bench.cases import CASES
from bench.cases.asynchronous import ASYNC, EMPTY
from bench.cases.contenders import INSERT_ONLY, ONE_ROW, OURS
from bench.cases.indexes import COLUMN, TRACKED
from bench.cases.managed import IN_SQL
from bench.cases.quotas import MANY, ONE, SLOW, TAKE, UPSERT
from bench.model import Figure, Limit, Ratio, at

ROW, LOG = ONE_ROW.name, INSERT_ONLY.name


class Target(NamedTuple):
    case: str
    work: str
    against: str
    figure: Figure


def rate(ours: str, theirs: str, at_least: float, setting: str | int | None = None) -> Ratio:
    if setting is not None:
        ours, theirs = at(ours, setting), at(theirs, setting)
    return Ratio(ours, theirs, at_least=[at_least])


TARGETS = [
    Target("hot-key", "One key, 32 clients", "a plain row", rate(OURS, ROW, 4)),
    Target("hot-key", "One key, 32 clients", "an insert-only table", rate(OURS, LOG, 1.4)),
    Target("clients", "One key, 8 clients", "an insert-only table", rate(OURS, LOG, 0.95, 8)),
    Target("clients", "One key, one client", "a plain row", rate(OURS, ROW, 0.9, 1)),
    Target("zipf", "Zipf over 100,000 keys", "an insert-only table", rate(OURS, LOG, 1.1)),
    Target(
        "isolation",
        "One key, SERIALIZABLE",
        "an insert-only table",
        rate(OURS, LOG, 0.85, "serializable"),
    ),
    Target(
        "read", "Reading a hot total", "a plain row", rate("sc_total, hot", "one plain row", 0.9)
    ),
    Target("tracked", "A tracked insert", "an untracked one", rate("tracked", "untracked", 0.8)),
    Target(
        "tracked-bulk",
        "A tracked COPY",
        "an untracked one",
        Ratio(at("untracked", "COPY"), at("tracked", "COPY"), "seconds", at_least=[0.9]),
    ),
    *(
        Target(
            "join-reads",
            f"Reading a count through a join while 32 clients write, {read}: time",
            "an indexed column",
            Limit(read, "over_plain", at_most=[most]),
        )
        for read, most in (("one group", 2.5), ("top 25", 10))
    ),
    *(
        Target(
            "join-writes", f"An insert, {hops}, {posts}", against, rate(hops, other, least, posts)
        )
        for hops, posts, against, other, least in (
            ("one hop", "Zipf", "an untracked one", "untracked", 0.6),
            ("two hops", "Zipf", "an untracked one", "untracked", 0.5),
            ("one hop", "one post", "a trigger", "trigger", 4),
        )
    ),
    Target(
        "join-backfill",
        "Starting a count through a join: time",
        "the query",
        Ratio("sc_track", "stored query", "seconds", at_most=[5]),
    ),
    Target(
        "index-reads",
        "Top 25, all keys settled: time",
        "an indexed column",
        Ratio(at("top 25", "plain column"), at("top 25", "settled"), at_most=[3]),
    ),
    Target(
        "index-reads",
        "Top 25, 1,000 keys unsettled: time",
        "an indexed column",
        Ratio(at("top 25", "plain column"), at("top 25", "1,000 unsettled"), at_most=[20]),
    ),
    *(
        target
        for name in ("max", "expression")
        for target in (
            Target(
                "index-columns",
                f"Top 25 by a tracked {name}: time",
                "an indexed column",
                Ratio(at(f"top by {name}", COLUMN), at(f"top by {name}", TRACKED), at_most=[2]),
            ),
            Target(
                "index-busy",
                "The same, while 32 clients write",
                "an indexed column",
                Ratio(at(name, TRACKED), at(name, COLUMN), "read", at_most=[10]),
            ),
        )
    ),
    *(
        Target(
            "index-columns",
            f"Inserts under those indexes, {keys}",
            "a trigger",
            rate(at(trial, TRACKED), at(trial, COLUMN), least),
        )
        for keys, trial, least in (
            ("cold keys", "cold inserts", 0.9),
            ("one key", "hot inserts", 3),
        )
    ),
    Target(
        "expiry",
        "Dropping a partition, as ten times more remains: time",
        "the same before",
        Ratio(at("DROP TABLE", 1_000_000), at("DROP TABLE", 100_000), "seconds", at_most=[1.2]),
    ),
    *(
        Target(
            "verify",
            f"sc_verify, a million groups, by {way}: time",
            "the query",
            Ratio(at("sc_verify", way), at("the query", way), "seconds", at_most=[4]),
        )
        for way in ("table", "index")
    ),
    Target(
        "compaction-idle",
        "sc_compact with nothing to fold: time",
        "a scan of the buckets",
        Ratio("sc_compact", "scan", "seconds", at_most=[2]),
    ),
    Target(
        "stock",
        "Taking stock, one key",
        "a guarded UPDATE",
        rate("sc_stock_take", "guarded UPDATE", 4, "32 clients"),
    ),
    Target("quotas", "A quota's take, one key", "a guarded upsert", rate(TAKE, UPSERT, 4, ONE)),
    Target(
        "quotas",
        "The same, with 5 ms of other work",
        "a guarded upsert",
        rate(TAKE, UPSERT, 20, SLOW),
    ),
    Target(
        "quotas", "A quota's take, 2,000 keys", "a guarded upsert", rate(TAKE, UPSERT, 0.95, MANY)
    ),
    Target(
        "refusals",
        "A refused take, after a rush",
        "reading a plain row",
        rate(at(TAKE, 32), "one plain row", 0.7),
    ),
    Target(
        "slots",
        "A slot, one key",
        "FOR UPDATE and a count",
        rate("sc_slot_acquire", "FOR UPDATE and count", 2),
    ),
    Target(
        "throttle",
        "sc_throttle, 100,000 keys",
        "a Redis script",
        rate("sc_throttle", "Redis script", 1, 100_000),
    ),
    Target(
        "async-zipf", "sc_increment_async, Zipf", "an empty statement", rate(ASYNC.name, EMPTY, 0.9)
    ),
    Target(
        "managed-writes",
        "The edition in SQL, one key",
        "a plain row",
        rate(IN_SQL.name, ROW, 5, "one key"),
    ),
]

for target in TARGETS:
    figure = target.figure
    trials = {figure.trial} if isinstance(figure, Limit) else {figure.over, figure.under}
    if not trials <= CASES[target.case].trials.keys():
        raise ValueError(f"case {target.case} lacks a trial for: {target.work}")
