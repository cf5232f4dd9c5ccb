"""Quotas, slots and throttles, against what one would write in SQL, and Redis."""

import time
from dataclasses import replace
from functools import partial

from bench.cases.asynchronous import EMPTY, redis
from bench.model import Case, Limit, Ratio, Sample, Trial, at
from bench.server import Server, Session
from bench.trials import Job, Load

PLENTY = 1_000_000_000
PERIOD = "'1000 years'"  # so that no load meets the end of one
UPSERT, TAKE, REDIS = "guarded upsert", "sc_quota_take", "Redis, each commit flushed"
ONE, SLOW, MANY = "one key", "5 ms of work", "2,000 keys"
DRAW = "\\set key random(1, 2000)\n"
THROTTLED = (1, 100_000)

PLAIN_TABLE = """CREATE TABLE limits (key text COLLATE "C", period bigint, n bigint,
                                      PRIMARY KEY (key, period))"""
USED = "SELECT sum(used) FROM sc_quotas"
INCR_AND_EXPIRE = (
    "EVAL",
    "local n = redis.call('INCR', KEYS[1]) if n == 1 then redis.call('EXPIRE', KEYS[1], 3600) end"
    " return n",
    "1",
)

TOKENS, TOKEN_SECONDS = 5_000_000, 3600  # none comes back during a load, so they can be counted
BUCKET = f"1, '{TOKEN_SECONDS} s', {{}}, {TOKENS}"
REDIS_THROTTLE = (
    "EVAL",
    "local t = redis.call('TIME') local now = t[1] + t[2] / 1000000"
    " local debt = math.max((redis.call('GET', KEYS[1]) or now) - now, 0) + ARGV[2]"
    " local spare = ARGV[1] * ARGV[2] - debt if spare < 0 then return {0, 0, -spare} end"
    " redis.call('SET', KEYS[1], now + debt, 'EX', math.ceil(debt))"
    " return {1, math.floor(spare / ARGV[2]), 0}",
    "1",
)
REDIS_TOKENS_TAKEN = f"""local now, total = redis.call('TIME')[1] + 1, 0
    for _, key in ipairs(redis.call('KEYS', '*')) do
        total = total + math.ceil((redis.call('GET', key) - now) / {TOKEN_SECONDS})
    end return total"""

SEATS = [
    "CREATE TABLE pools (key text PRIMARY KEY); INSERT INTO pools VALUES ('hot')",
    """CREATE TABLE leases (id uuid PRIMARY KEY DEFAULT gen_random_uuid(), key text,
                            expires_at timestamptz)""",
    "CREATE INDEX ON leases (key, expires_at)",
]
LOCK_AND_COUNT = """BEGIN;
SELECT 1 FROM pools WHERE key = 'hot' FOR UPDATE;
INSERT INTO leases (key, expires_at) SELECT 'hot', now() + '1 minute'
WHERE (SELECT count(*) FROM leases WHERE key = 'hot' AND expires_at > now()) < 100
RETURNING id \\gset
COMMIT;
DELETE FROM leases WHERE id = :id;"""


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


def throttles(keys: int) -> dict[str, Trial]:
    draw = f"\\set key random(1, {keys})\n"
    taken = f"""SELECT sum({TOKENS} - remaining)
                FROM generate_series(1, {keys}) key, sc_throttle(key::text, {BUCKET.format(0)})"""
    command = ["-r", str(keys), *REDIS_THROTTLE, "__rand_int__", str(TOKENS), str(TOKEN_SECONDS)]
    return {
        at(EMPTY, keys): Load([], f"{draw}SELECT :key::text;", total=None),
        at("sc_throttle", keys): Load(
            [], f"{draw}SELECT * FROM sc_throttle(:key, {BUCKET.format(1)});", taken
        ),
        at("Redis script", keys): partial(redis, None, command, total_script=REDIS_TOKENS_TAKEN),
    }


def under_old_snapshot(earlier: int, server: Server) -> Sample:
    """The time of 500 takes, each in its own transaction."""
    take = f"SELECT * FROM sc_quota_take('hot', {PLENTY}, {PERIOD})"
    with server.session() as session, Session(server, session.database) as holder:
        holder.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
        session.execute("SET synchronous_commit = off")
        for count in earlier, 500:
            start = time.perf_counter()
            for _ in range(count):
                session.execute(take)
        seconds = time.perf_counter() - start
        session.expect(f"SELECT ({USED}), {earlier + 500}")
    return {"seconds": seconds}


def in_one_transaction(count: int) -> Job:
    take = f"sc_quota_take('hot', {PLENTY}, {PERIOD}, sign(i)::int)"
    return Job(
        [],
        f"SELECT count(*) FROM generate_series(1, N({count})) i, {take}",
        f"SELECT ({USED}), N({count})",
    )


CASES = [
    Case(
        "quotas",
        "Quotas",
        """32 clients take from a quota that does not run out: one key, the same with 5 ms of other
        work before the commit, and 2,000 keys. The upsert is `ON CONFLICT DO UPDATE ... WHERE n <
        limit`. Redis runs `INCR` and `EXPIRE` in one script. Like PostgreSQL it flushes its log
        before it answers (`appendfsync always`), and neither side pipelines.""",
        {
            **{at(name, ONE): take for name, take in takes("'hot'").items()},
            at(REDIS, ONE): partial(redis, "always", [*INCR_AND_EXPIRE, "hot"]),
            **{at(name, SLOW): with_work(take) for name, take in takes("'hot'").items()},
            **{at(name, MANY): take for name, take in takes(":key", DRAW).items()},
            at(REDIS, MANY): partial(
                redis, "always", ["-r", "2000", *INCR_AND_EXPIRE, "__rand_int__"]
            ),
        },
        [
            Ratio(at(TAKE, ONE), at(UPSERT, ONE)),
            Ratio(at(TAKE, SLOW), at(UPSERT, SLOW)),
            Ratio(at(TAKE, MANY), at(UPSERT, MANY)),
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
        [Ratio(at(TAKE, rows), "one plain row") for rows in (1, 32)],
    ),
    Case(
        "reservations",
        "Quotas: reservations",
        """32 clients reserve on one key and then settle, in two transactions. The number is that
        of the other reservations open on the key.""",
        {at("reserve and settle", held): reservations(held) for held in (10, 1000)},
        [Ratio(at("reserve and settle", 1000), at("reserve and settle", 10), at_least=[0.5])],
    ),
    Case(
        "quota-history",
        "Quotas: row versions that cannot be pruned",
        """One client takes from one quota: 500 times, after so many takes under another
        connection's snapshot; or so many times in one transaction.""",
        {
            **{at("old snapshot", n): partial(under_old_snapshot, n) for n in (10, 8_000)},
            **{at("one transaction", n): in_one_transaction(n) for n in (10_000, 100_000)},
        },
        [
            Ratio(at("old snapshot", 8_000), at("old snapshot", 10), "seconds", at_most=[1.5]),
            Ratio(
                at("one transaction", 100_000),
                at("one transaction", 10_000),
                "seconds",
                at_most=[13],
            ),
        ],
        columns=["seconds"],
    ),
    Case(
        "slots",
        "Slots",
        """32 clients acquire one of a key's 100 slots and then release it, in two transactions.
        In SQL they lock the key's row, count its leases and insert one, and later delete that.""",
        {
            "FOR UPDATE and count": Load(
                SEATS, LOCK_AND_COUNT, total=None, check="SELECT count(*), 0 FROM leases"
            ),
            "sc_slot_acquire": Load(
                [],
                "SELECT slot FROM sc_slot_acquire('hot', 100) \\gset\n"
                "SELECT sc_slot_release(:slot);",
                total=None,
                check="SELECT count(*), 0 FROM sc_slot_buckets",
            ),
        },
        [Ratio("sc_slot_acquire", "FOR UPDATE and count")],
        columns=["rate", "p99"],
    ),
    Case(
        "throttle",
        "Throttles",
        """32 clients draw from buckets that do not run out: one, or any of 100,000. Redis runs the
        same algorithm as a script. Neither side keeps anything on disk, or pipelines.""",
        {name: trial for keys in THROTTLED for name, trial in throttles(keys).items()},
        [
            Ratio(at("sc_throttle", keys), at(other, keys))
            for keys in THROTTLED
            for other in (EMPTY, "Redis script")
        ],
        columns=["rate", "p99"],
    ),
]
