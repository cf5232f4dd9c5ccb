"""Quotas, against a guarded upsert of one row, and Redis."""

from dataclasses import replace
from functools import partial

from bench.cases.asynchronous import redis
from bench.model import Case, Limit, Ratio, at
from bench.trials import Load

PLENTY = 1_000_000_000
PERIOD = "'1000 years'"  # so that no load meets the end of one
UPSERT, TAKE, REDIS = "guarded upsert", "sc_quota_take", "Redis INCR and EXPIRE"
ONE, SLOW, MANY = "one key", "5 ms of work", "2,000 keys"

PLAIN_TABLE = """CREATE TABLE limits (key text COLLATE "C", period bigint, n bigint,
                                      PRIMARY KEY (key, period))"""
USED = "SELECT sum(used) FROM sc_quotas"
INCR_AND_EXPIRE = (
    "EVAL",
    "local n = redis.call('INCR', KEYS[1]) if n == 1 then redis.call('EXPIRE', KEYS[1], 3600) end"
    " return n",
    "1",
)


def takes(key: str, draw: str = "") -> dict[str, Load]:
    return {
        UPSERT: Load(
            [PLAIN_TABLE],
            f"""{draw}INSERT INTO limits VALUES ({key}, extract(epoch FROM now())::bigint >> 40, 1)
                ON CONFLICT (key, period) DO UPDATE SET n = limits.n + 1 WHERE limits.n < {PLENTY}
                RETURNING n;""",
            "SELECT sum(n) FROM limits",
        ),
        TAKE: Load(
            [],
            f"{draw}SELECT * FROM sc_quota_take({key}, {PLENTY}, {PERIOD});",
            USED,
            probes={
                "rows_a_key": "SELECT count(*)::float / count(DISTINCT key) FROM sc_quota_buckets"
            },
        ),
    }


def with_work(take: Load) -> Load:
    return replace(take, script=f"BEGIN;\n{take.script}\n\\sleep 5 ms\nCOMMIT;")


def refusals(rows: int) -> Load:
    """The quota has as many rows as there were transactions open while it was used up."""
    return Load(
        [
            f"SELECT sc_quota_take('hot', 100, {PERIOD}, 101 - {rows})",
            f"""INSERT INTO sc_quota_buckets
                SELECT key, period, monthly, origin, i, resets_at, 1, 0, 0, 0
                FROM sc_quota_buckets, generate_series(1, {rows} - 1) i""",
        ],
        f"SELECT * FROM sc_quota_take('hot', 100, {PERIOD});",
        USED,
        adds=0,
    )


def reservations(held: int) -> Load:
    reserve = f"sc_quota_reserve('hot', {PLENTY}, {PERIOD}, {{}})"
    return Load(
        [f"SELECT count(*) FROM generate_series(1, {held}) i, {reserve.format('i')}"],
        f"SELECT reservation FROM {reserve.format(5)} \\gset\n"
        "SELECT sc_quota_settle(:reservation, 1);",
        USED,
        check=f"SELECT count(*), {held} FROM sc_quota_reservations",
    )


CASES = [
    Case(
        "quotas",
        "Quotas",
        """32 clients take from a quota that does not run out: one key, the same with 5 ms of other
        work before the commit, and 2,000 keys. The upsert is `ON CONFLICT DO UPDATE ... WHERE n <
        limit`. Redis runs both commands in one script, and keeps nothing on disk.""",
        {
            **{at(name, ONE): take for name, take in takes("'hot'").items()},
            at(REDIS, ONE): partial(redis, [*INCR_AND_EXPIRE, "hot"]),
            **{at(name, SLOW): with_work(take) for name, take in takes("'hot'").items()},
            **{
                at(name, MANY): take
                for name, take in takes(":key", "\\set key random(1, 2000)\n").items()
            },
            at(REDIS, MANY): partial(redis, ["-r", "2000", *INCR_AND_EXPIRE, "__rand_int__"]),
        },
        [
            Ratio(at(TAKE, ONE), at(UPSERT, ONE), at_least=[3]),
            Ratio(at(TAKE, SLOW), at(UPSERT, SLOW), at_least=[20]),
            Ratio(at(TAKE, MANY), at(UPSERT, MANY), at_least=[0.9]),
            Limit(at(TAKE, MANY), "rows_a_key", at_most=[1.2]),
            Ratio(at(TAKE, ONE), at(REDIS, ONE)),
            Ratio(at(TAKE, MANY), at(REDIS, MANY)),
        ],
        columns=["rate", "p99"],
    ),
    Case(
        "refusals",
        "Quotas: refused calls",
        """32 clients call on one key that has run out. It is one row if it was used up slowly, and
        32 if they all took at once.""",
        {
            "one plain row": Load(
                [PLAIN_TABLE, "INSERT INTO limits VALUES ('hot', 0, 100)"],
                "SELECT n FROM limits WHERE key = 'hot' AND period = 0;",
                total=None,
            ),
            **{at(TAKE, rows): refusals(rows) for rows in (1, 32)},
        },
        [Ratio(at(TAKE, rows), "one plain row", at_least=[0.6]) for rows in (1, 32)],
    ),
    Case(
        "reservations",
        "Quotas: reservations",
        """32 clients reserve on one key and then settle, in two transactions. The number is that
        of the other reservations open on the key.""",
        {at("reserve and settle", held): reservations(held) for held in (10, 1000)},
        [Ratio(at("reserve and settle", 1000), at("reserve and settle", 10), at_least=[0.5])],
    ),
]
