"""Sharded tables: writes through the view, queries on it, and packing."""

from dataclasses import replace
from functools import partial

from bench.cases.contenders import HOT, OURS, SHARDED
from bench.model import Case, Limit, Ratio, Sample
from bench.server import TUNED, Data, Server
from bench.trials import Job, Load

USAGE = """CREATE TABLE usage (
    tenant text COLLATE "C", period int, hits sc_count, PRIMARY KEY (tenant, period))"""
SHARD = "SELECT sc_shard('usage')"
VIEW_INSERT = Load(
    [USAGE, SHARD],
    f"INSERT INTO usage VALUES ({HOT}, 1, 1);",
    "SELECT sum(hits) FROM usage WHERE period = 1",
    stretch=2,
)
PARTITIONS = Data(
    "partitions",
    (
        f"{USAGE} PARTITION BY LIST (period)",
        """DO $$ BEGIN FOR i IN 1..N(2_500) LOOP
           EXECUTE format('CREATE TABLE usage_%s PARTITION OF usage FOR VALUES IN (%s)', i, i);
           END LOOP; END $$""",
        SHARD,
    ),
)

LIKES = Data(
    "likes",
    (
        "CREATE TABLE likes (post int PRIMARY KEY, total sc_count)",
        "INSERT INTO likes SELECT generate_series(1, N(1_000_000)), 1",
        "SELECT sc_shard('likes')",
        "CREATE TABLE posts (id int PRIMARY KEY)",
        "INSERT INTO posts SELECT generate_series(1, N(1_000_000), 10)",
    ),
)
PAGE = "(SELECT id FROM posts WHERE id > N(500_000) ORDER BY id LIMIT 50) AS page"
PAGES = {
    "inner join": f"SELECT total FROM {PAGE} JOIN likes ON post = id",
    "left join": f"SELECT total FROM {PAGE} LEFT JOIN likes ON post = id",
    "keyset paging": "SELECT total FROM likes WHERE post > N(500_000) ORDER BY post LIMIT 50",
}


def buffers(query: str, server: Server) -> Sample:
    with server.session(data=LIKES) as session:
        session.expect(f"SELECT sum(total), 50 FROM ({query}) AS rows")
        plan = session.value(f"EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON) {query}")[0]["Plan"]
    return {"buffers": plan["Shared Hit Blocks"] + plan["Shared Read Blocks"]}


def scan(source: str) -> Job:
    query = f"SELECT sum(total), N(1_000_000) FROM {source}"
    return Job([], query, query, LIKES)


def pack(server: Server) -> Sample:
    setup = [
        f"{USAGE} PARTITION BY RANGE (period)",
        "CREATE TABLE usage_old PARTITION OF usage FOR VALUES FROM (0) TO (240)",
        """INSERT INTO usage SELECT i % N(5_000), i / N(5_000), 1
           FROM generate_series(0, 240 * N(5_000) - 1) AS i""",
        SHARD,
    ]
    pages = "SELECT count(DISTINCT (ctid::text::point)[0]) FROM usage_old WHERE tenant = '0'"
    with server.session(setup) as session:
        before = session.value(pages)
        session.execute("CALL sc_compact('usage_old')")
        session.expect("SELECT sum(hits), 240 * N(5_000) FROM usage")
        return {"pages_before": before, "pages_after": session.value(pages)}


CASES = [
    Case(
        "view-insert",
        "INSERT on a sharded table",
        """32 clients add to one key through the view, a row at a time. With 2,500 partitions the
        rounds share the table, and empty the partition that they write.""",
        {
            OURS: SHARDED.load(stretch=2),
            "INSERT": VIEW_INSERT,
            "INSERT, partitioned": replace(
                VIEW_INSERT, setup=["TRUNCATE usage_1"], data=PARTITIONS
            ),
        },
        [
            Ratio("INSERT", OURS),
            Ratio("INSERT, partitioned", "INSERT"),
        ],
        settings={**TUNED, "max_locks_per_transaction": 256},  # to make the partitions
    ),
    Case(
        "view-queries",
        "Queries on a sharded table",
        "The view has a million keys. A page of 50 rows is joined to it, or all of it is read.",
        {
            **{name: partial(buffers, query) for name, query in PAGES.items()},
            "GROUP BY on buckets": scan(
                "(SELECT sum(total) AS total FROM likes_buckets GROUP BY post) AS groups"
            ),
            "full scan": scan("likes"),
        },
        [
            *(Limit(name, "buffers", at_most=[999]) for name in PAGES),
            Ratio("full scan", "GROUP BY on buckets", "seconds"),
        ],
        columns=["seconds"],
    ),
    Case(
        "packing",
        "Packing a partition",
        "The pages that hold one key's 240 periods, among 5,000 keys written in time order.",
        {"sc_compact": pack},
        [Limit("sc_compact", "pages_after", at_most=[10])],
        columns=["pages_before"],
        rounds=1,
    ),
]
