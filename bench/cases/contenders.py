"""Named counters, and the ways to count without them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from bench.trials import Load

HOT = "'hot'"
# Exponents nearer 1 make pgbench spend much of its time drawing the number.
ZIPF = "\\set key random_zipfian(1, 100000, 1.1)\n"
NOT_DURABLE = {"synchronous_commit": "off"}
NOT_SHARING = {"sharded_counter.share_commits": "off"}


@dataclass(frozen=True)
class Contender:
    name: str
    setup: Sequence[str]
    increment: str  # this and read have a place for the {key}
    read: str
    table: str = "counts"

    @property
    def total(self) -> str:
        return f"SELECT sum(total) FROM {self.table}"

    def load(self, key: str = HOT, draw: str = "", **options: Any) -> Load:
        """One increment a transaction, after the pgbench commands in draw."""
        return Load(self.setup, draw + self.increment.format(key=key), self.total, **options)


def buckets(name: str, pick: str) -> Contender:
    return Contender(
        name,
        ['CREATE TABLE counts (key text COLLATE "C", bucket int, total bigint,'
         " PRIMARY KEY (key, bucket))"],
        f"INSERT INTO counts VALUES ({{key}}, {pick}, 1) ON CONFLICT (key, bucket)"
        " DO UPDATE SET total = counts.total + excluded.total;",
        "SELECT sum(total) FROM counts WHERE key = {key};",
    )  # fmt: skip


def by_clock(count: int) -> str:
    return f"date_part('microseconds', clock_timestamp())::int % {count}"


def at_random(count: int) -> str:
    return f"floor(random() * {count})::int"


ONE_ROW = Contender(
    "one row",
    ['CREATE TABLE counts (key text COLLATE "C" PRIMARY KEY, total bigint)'],
    "INSERT INTO counts VALUES ({key}, 1) ON CONFLICT (key)"
    " DO UPDATE SET total = counts.total + excluded.total;",
    "SELECT total FROM counts WHERE key = {key};",
)
CLOCK = buckets("clock buckets", by_clock(128))
INSERT_ONLY = Contender(
    "insert-only",
    ['CREATE TABLE counts (key text COLLATE "C", total bigint)', "CREATE INDEX ON counts (key)"],
    "INSERT INTO counts VALUES ({key}, 1);",
    "SELECT sum(total) FROM counts WHERE key = {key};",
)
SHARDED = Contender(
    "sc_increment", [], "SELECT sc_increment({key});", "SELECT sc_total({key});", "sc_buckets"
)

ALTERNATIVES = (ONE_ROW, CLOCK, INSERT_ONLY)
EVERYONE = (*ALTERNATIVES, SHARDED)
NAMES = [contender.name for contender in EVERYONE]
OURS = SHARDED.name
