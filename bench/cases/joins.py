"""Counts through joins: comments a community, and a site, with two million under 100,000 posts."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median

from bench.model import Case, Limit, Ratio, Sample, at
from bench.server import TUNED, Data, Server, Session
from bench.trials import WARM_UP_SECONDS, Job, Load

COMMENTS, POSTS = 2_000_000, 100_000
ON_POSTS = "FROM comments c JOIN posts p ON p.id = c.post"
ONE_HOP = f"SELECT p.community AS id, count(*) AS total {ON_POSTS} WHERE NOT p.deleted GROUP BY 1"
TWO_HOPS = f"""SELECT m.site AS id, count(*) AS total {ON_POSTS}
               JOIN communities m ON m.id = p.community WHERE NOT p.deleted GROUP BY 1"""


def forum(times: int = 1) -> tuple[str, ...]:
    """Half of the comments are on post 1, and post 2 has ten."""
    comments, posts = f"N({COMMENTS * times})", f"N({POSTS * times})"
    return (
        """CREATE TABLE communities AS SELECT id, id % 10 AS site FROM generate_series(0, 999) id;
           ALTER TABLE communities ADD PRIMARY KEY (id)""",
        f"""CREATE TABLE posts AS SELECT id, id % 1000 AS community, false AS deleted
            FROM generate_series(1, {posts}) id;
            ALTER TABLE posts ADD PRIMARY KEY (id)""",
        f"""CREATE TABLE comments (id bigint GENERATED ALWAYS AS IDENTITY, post int, body text);
            INSERT INTO comments (post, body)
            SELECT CASE WHEN i <= 10 THEN 2 WHEN i % 2 = 0 THEN 1
                        ELSE 3 + i / 2 % ({posts} - 2) END, 'a comment'
            FROM generate_series(1, {comments}) i;
            ALTER TABLE comments ADD PRIMARY KEY (id)""",
    )


def track(query: str) -> str:
    return f"CALL sc_track('counts', '{query}')"


def differences(query: str) -> str:
    return f"""SELECT count(*), 0 FROM counts FULL JOIN ({query}) truth USING (id)
               WHERE counts.total IS DISTINCT FROM truth.total"""


STORE = f"CREATE TABLE counts AS {ONE_HOP}; ALTER TABLE counts ADD PRIMARY KEY (id)"
UNTRACKED = Data("untracked", forum())
BY_ONE_HOP = Data("one_hop", (*forum(), track(ONE_HOP)))
BY_TWO_HOPS = Data("two_hops", (*forum(), track(TWO_HOPS)))
BY_TRIGGER = Data(
    "by_trigger",
    (
        *forum(),
        "ALTER TABLE posts ADD comments bigint DEFAULT 0",
        """CREATE FUNCTION count_row() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
           UPDATE posts SET comments = comments + 1 WHERE id = NEW.post; RETURN NULL; END $$""",
        "CREATE TRIGGER adds AFTER INSERT ON comments FOR EACH ROW EXECUTE FUNCTION count_row()",
    ),
)
INDEXED = Data(
    "indexed",
    (
        *forum(),
        STORE.replace("counts", "plain") + "; CREATE INDEX ON plain (total DESC)",
        track(ONE_HOP),
        "CALL sc_create_index('counts', 'total DESC')",
    ),
)

ZIPF = f"\\set post random_zipfian(1, N({POSTS}), 1.1)\n"
ONE_POST = "\\set post 1\n"


def comment(posts: str, data: Data, query: str | None = None) -> Load:
    return Load(
        [],
        posts + "INSERT INTO comments (post, body) VALUES (:post, 'a comment');",
        "SELECT sum(total) FROM counts" if query else "SELECT count(*) FROM comments",
        check=differences(query) if query else None,
        data=data,
    )


READS_A_TURN = 20


def processor_ms(session: Session) -> float:
    """The backend's own time.  By the clock, a read is mostly a wait for the processor."""
    statistics = Path(f"/proc/{session.connection.info.backend_pid}/schedstat").read_text()
    return int(statistics.split()[0]) / 1e6


@dataclass(frozen=True)
class ReadsBesideWriters:
    """One client reads the count and a plain copy of it by turns, so both meet the same load."""

    query: str

    def __call__(self, server: Server) -> Sample:
        times: dict[str, list[float]] = {"plain": [], "counts": []}
        with (
            server.session(data=INDEXED) as session,
            Session(server, session.database) as reader,
            ThreadPoolExecutor(1) as pool,
        ):
            for table in times:
                reader.execute(f"PREPARE {table} AS {self.query.format(table)}")
            before = reader.value("SELECT max(id) FROM comments")
            writers = pool.submit(comment(ZIPF, INDEXED, ONE_HOP).run, session)
            while reader.value("SELECT max(id) FROM comments") == before and not writers.done():
                time.sleep(0.01)
            time.sleep(WARM_UP_SECONDS / 2)
            end = time.monotonic() + server.seconds
            while time.monotonic() < end:
                for table, taken in times.items():
                    start = processor_ms(reader)
                    for _ in range(READS_A_TURN):
                        reader.execute(f"EXECUTE {table}")
                    taken.append((processor_ms(reader) - start) / READS_A_TURN)
            sample = writers.result()[0]
        plain, counts = median(times["plain"]), median(times["counts"])
        return sample | {"read": counts, "plain_read": plain, "over_plain": counts / plain}


def change_post(change: str, post: int) -> Load:
    update = f"UPDATE posts SET {change} WHERE id = {post};"
    return Load([], update, total=None, clients=1, check=differences(ONE_HOP), data=BY_ONE_HOP)


CHANGES = {"move": "community = (community + 1) % 1000", "soft-delete": "deleted = NOT deleted"}
CLEAR = """DO $$ BEGIN
           IF EXISTS (SELECT FROM sc_status WHERE kind = 'tracked') THEN
               PERFORM sc_untrack('counts');
           END IF;
           DROP TABLE IF EXISTS counts; END $$"""
BACKFILL = Job([CLEAR], track(ONE_HOP), differences(ONE_HOP), UNTRACKED, watch_memory=True)
MAINTENANCE_MB = 64

CASES = [
    Case(
        "join-reads",
        "Joins: reads beside writers",
        """32 clients insert comments on posts drawn by Zipf's law. One more reads the comments of
        1,000 communities, from the count and from a plain table by turns. A read's time is the
        median of its backend's processor time.""",
        {
            "one group": ReadsBesideWriters("SELECT total FROM {} WHERE id = 7"),
            "the busiest": ReadsBesideWriters("SELECT total FROM {} WHERE id = 1"),
            "top 25": ReadsBesideWriters("SELECT id, total FROM {} ORDER BY total DESC LIMIT 25"),
        },
        [
            Limit("one group", "over_plain"),
            Limit("the busiest", "over_plain"),
            Limit("top 25", "over_plain"),
        ],
        columns=["read", "plain_read", "rate"],
        seconds=2,
    ),
    Case(
        "join-writes",
        "Joins: new children",
        """32 clients insert comments, on posts drawn by Zipf's law or all on one. They are counted
        by community, one join away, or by site, two away. The trigger keeps a column
        of the post.""",
        {
            at("untracked", "Zipf"): comment(ZIPF, UNTRACKED),
            at("one hop", "Zipf"): comment(ZIPF, BY_ONE_HOP, ONE_HOP),
            at("two hops", "Zipf"): comment(ZIPF, BY_TWO_HOPS, TWO_HOPS),
            at("trigger", "one post"): comment(ONE_POST, BY_TRIGGER),
            at("one hop", "one post"): comment(ONE_POST, BY_ONE_HOP, ONE_HOP),
            at("two hops", "one post"): comment(ONE_POST, BY_TWO_HOPS, TWO_HOPS),
        },
        [
            Ratio(at("one hop", "Zipf"), at("untracked", "Zipf")),
            Ratio(at("two hops", "Zipf"), at("untracked", "Zipf")),
            Ratio(at("one hop", "one post"), at("trigger", "one post")),
            Ratio(at("two hops", "one post"), at("trigger", "one post")),
        ],
        columns=["rate", "p99", "wal"],
        seconds=2,
    ),
    Case(
        "join-parents",
        "Joins: changing a parent",
        """One client moves a post from community to community, or hides and restores it. Each ratio
        of rates is that of the times, the other way up.""",
        {
            at(name, children): change_post(change, post)
            for name, change in CHANGES.items()
            for children, post in (("ten comments", 2), ("a million", 1))
        },
        [Ratio(at(name, "ten comments"), at(name, "a million"), at_most=[2]) for name in CHANGES],
    ),
    Case(
        "join-backfill",
        "Joins: backfill",
        f"""Tracking starts on two million comments, beside CREATE TABLE AS with the same query, and
        on ten times as many comments and posts. `maintenance_work_mem` is {MAINTENANCE_MB} MB.""",
        {
            "stored query": replace(BACKFILL, statement=STORE),
            "sc_track": BACKFILL,
            "ten times": replace(BACKFILL, data=Data("larger", forum(10))),
        },
        [
            Ratio("sc_track", "stored query", "seconds"),
            Ratio("ten times", "sc_track", "seconds", at_most=[12]),
            Limit("ten times", "memory", at_most=[MAINTENANCE_MB]),
        ],
        columns=["seconds", "memory"],
        settings={**TUNED, "maintenance_work_mem": f"{MAINTENANCE_MB}MB"},
    ),
]
