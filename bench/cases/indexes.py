"""Indexes on totals: queries by them, and what they cost writers."""

from dataclasses import replace
from functools import partial
from statistics import median
from threading import Event, Thread

from bench.cases.contenders import SHARDED, ZIPF
from bench.model import Case, Figure, Limit, Ratio, Sample, Trial, at
from bench.server import TUNED, Data, Server, Session
from bench.trials import Job, Load

MILLION, TEN_MILLION = 1_000_000, 10_000_000
PLAIN, SETTLED, UNSETTLED, LARGE = "plain column", "settled", "1,000 unsettled", "ten million"

QUERIES = {
    "top 25": "SELECT post, score FROM {table} ORDER BY score DESC LIMIT 25",
    "top 25 of a group": (
        "SELECT post, score FROM {table} WHERE community = 3 ORDER BY score DESC LIMIT 25"
    ),
    "threshold": "SELECT post, score FROM {table} WHERE score > N({keys}) - 26",
}
INDEXES = ("score DESC", "community, score DESC")


def posts(table: str, score_type: str, keys: int) -> list[str]:
    """Each score is taken once, in an order that has nothing to do with the key's."""
    return [
        f"CREATE TABLE {table} (post int, community int, score {score_type})",
        f"""INSERT INTO {table} SELECT i, i % 100, i * 7919::bigint % N({keys})
            FROM generate_series(1, N({keys})) i""",
        f"ALTER TABLE {table} ADD PRIMARY KEY (post, community)",
    ]


def counter(table: str, keys: int) -> list[str]:
    return [
        *posts(table, "sc_count", keys),
        f"SELECT sc_shard('{table}')",
        *(f"CALL sc_create_index('{table}', '{columns}')" for columns in INDEXES),
    ]


SCORES = Data(
    "scores",
    (
        *posts("plain", "bigint", MILLION),
        *(f"CREATE INDEX ON plain ({columns})" for columns in INDEXES),
        *counter("settled", MILLION),
        *counter("unsettled", MILLION),
        """INSERT INTO unsettled_buckets SELECT i, i % 100, 0, 1
           FROM generate_series(1, N(1_000_000), 999) i LIMIT 1000""",
        *counter("large", TEN_MILLION),
    ),
)
TABLES = {PLAIN: "plain", SETTLED: "settled", UNSETTLED: "unsettled", LARGE: "large"}


def query(text: str, table: str) -> Load:
    keys = TEN_MILLION if table == "large" else MILLION
    sql = text.format(table=table, keys=keys)
    by_sort = sql.replace("BY score", "BY score + 0").replace("WHERE score", "WHERE score + 0")
    check = (
        f"SELECT count(*), 25 FROM ({sql}) found"
        if table == "large"
        else f"SELECT (SELECT sum(post) FROM ({sql}) a), (SELECT sum(post) FROM ({by_sort}) b)"
    )
    return Load([], sql + ";", total=None, clients=1, check=check, data=SCORES)


def read_figures(name: str) -> list[Figure]:
    """A query's time is the inverse of its one client's rate."""
    return [
        Ratio(at(name, PLAIN), at(name, SETTLED)),
        Ratio(at(name, PLAIN), at(name, UNSETTLED)),
        Ratio(at(name, SETTLED), at(name, LARGE), at_most=[1.5]),
    ]


KEYS = "INSERT INTO sc_buckets SELECT generate_series(1, N(1_000_000)), 0, 1, now()"
INDEX = "CALL sc_create_index('sc_counters', 'total DESC')"
UNINDEXED_KEYS, INDEXED_KEYS = Data("unindexed", (KEYS,)), Data("indexed", (KEYS, INDEX))
ZIPF_INCREMENTS = SHARDED.load(":key", ZIPF)

VOTES = (
    "CREATE TABLE votes (id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, post int, vote int)"
)
FIRST_VOTES = "INSERT INTO votes (post, vote) SELECT generate_series(1, N(1_000_000)), 1"
SCORE = "SELECT post, sum(vote) AS score FROM votes GROUP BY post"
BY_TRIGGER = Data(
    "by_trigger",
    (
        VOTES,
        FIRST_VOTES,
        f"CREATE TABLE scores AS {SCORE}",
        "ALTER TABLE scores ADD PRIMARY KEY (post); CREATE INDEX ON scores (score DESC)",
        """CREATE FUNCTION count_vote() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
           UPDATE scores SET score = score + NEW.vote WHERE post = NEW.post; RETURN NULL; END $$""",
        "CREATE TRIGGER counts AFTER INSERT ON votes FOR EACH ROW EXECUTE FUNCTION count_vote()",
    ),
)
BY_TRACKING = Data(
    "by_tracking",
    (
        VOTES,
        FIRST_VOTES,
        f"CALL sc_track('scores', '{SCORE}')",
        "CALL sc_create_index('scores', 'score DESC')",
    ),
)


def votes(data: Data) -> Load:
    vote = "INSERT INTO votes (post, vote) VALUES (1, 1);"
    return Load([], vote, "SELECT score FROM scores WHERE post = 1", data=data)


def watched(load: Load, data: Data, sql: str, server: Server) -> tuple[Sample, list[float]]:
    """The load's sample, and the values that a query had meanwhile."""
    seen: list[float] = []
    finished = Event()
    with server.session(data=data) as session, Session(server, session.database) as probe:

        def watch() -> None:
            while not finished.wait(server.seconds / 200):
                seen.append(probe.value(sql))

        thread = Thread(target=watch)
        thread.start()
        try:
            return load.run(session)[0], seen
        finally:
            finished.set()
            thread.join()


def unsettled_keys(load: Load, server: Server) -> Sample:
    unsettled = "SELECT count(DISTINCT key) FROM sc_buckets WHERE bucket <> 0"
    sample, counts = watched(load, INDEXED_KEYS, unsettled, server)
    third = len(counts) // 3
    first, last = median(counts[:third]), median(counts[-third:])
    return sample | {"first_keys": first, "last_keys": last, "growth": (last + 1) / (first + 1)}


UNSETTLING: dict[str, Trial] = {
    "shared commits": partial(unsettled_keys, ZIPF_INCREMENTS),
    "sharing off": partial(
        unsettled_keys, replace(ZIPF_INCREMENTS, settings={"sharded_counter.share_commits": "off"})
    ),
}

COLUMN, TRACKED = "indexed column", "tracked"
ORDERS = {"max": "latest", "expression": "up - down"}
THREADS = """SELECT thread, count(*) AS n, max(id) AS latest, count(*) FILTER (WHERE liked) AS up,
                    count(*) FILTER (WHERE NOT liked) AS down FROM replies GROUP BY thread"""
REPLIES = (
    "CREATE TABLE replies (id bigint GENERATED ALWAYS AS IDENTITY, thread int, liked boolean)",
    """INSERT INTO replies (thread, liked)
       SELECT 1 + i * 7919::bigint % N(1_000_000), i % 3 > 0
       FROM generate_series(1, N(1_000_000)) i""",
    "CREATE INDEX ON replies (thread, id)",
)
REPLY_TRIGGER = """CREATE FUNCTION count_reply() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    UPDATE threads SET n = n + 1, latest = greatest(latest, NEW.id), up = up + NEW.liked::int,
                       down = down + (NOT NEW.liked)::int WHERE thread = NEW.thread;
    RETURN NULL; END $$;
    CREATE TRIGGER counts AFTER INSERT ON replies FOR EACH ROW EXECUTE FUNCTION count_reply()"""


def top_threads(order: str) -> str:
    return f"SELECT thread, {order} AS rank FROM threads ORDER BY {order} DESC LIMIT 25"


def timer(name: str) -> str:
    """A function that gives the milliseconds of one query, as the server sees them."""
    return f"""CREATE FUNCTION time_{name}() RETURNS float8 LANGUAGE plpgsql AS $$
               DECLARE began timestamptz = clock_timestamp(); BEGIN
               PERFORM FROM ({top_threads(ORDERS[name])}) top;
               RETURN 1000 * extract(epoch FROM clock_timestamp() - began); END $$"""


FORUMS = {
    COLUMN: Data(
        "threads_by_trigger",
        (
            *REPLIES,
            f"CREATE TABLE threads WITH (fillfactor = 85) AS {THREADS}",
            "ALTER TABLE threads ADD PRIMARY KEY (thread)",
            *(f"CREATE INDEX ON threads (({order}) DESC)" for order in ORDERS.values()),
            REPLY_TRIGGER,
            *map(timer, ORDERS),
        ),
    ),
    TRACKED: Data(
        "threads_by_tracking",
        (
            *REPLIES,
            f"CALL sc_track('threads', '{THREADS}')",
            *(f"CALL sc_create_index('threads', '({order}) DESC')" for order in ORDERS.values()),
            *map(timer, ORDERS),
        ),
    ),
}


def same_ranks(order: str) -> str:
    expected = top_threads(order).replace("FROM threads", f"FROM ({THREADS}) threads")
    return f"""SELECT (SELECT sum(rank) FROM ({top_threads(order)}) a),
                      (SELECT sum(rank) FROM ({expected}) b)"""


def quiet_page(order: str, data: Data) -> Load:
    return Load([], f"{top_threads(order)};", None, clients=1, check=same_ranks(order), data=data)


def replies(thread: str, data: Data) -> Load:
    script = f"\\set thread {thread}\nINSERT INTO replies (thread, liked) VALUES (:thread, true);"
    return Load([], script, "SELECT sum(n) FROM threads", check=same_ranks("latest"), data=data)


ANY_THREAD = "random(1, N(1_000_000))"


def busy_page(name: str, data: Data, server: Server) -> Sample:
    sample, times = watched(replies(ANY_THREAD, data), data, f"SELECT time_{name}()", server)
    return sample | {"read": median(times)}


SCAN = "SELECT count(*), N(1_000_000) FROM threads_buckets WHERE bucket = 0"
WARM_UP = ["SET max_parallel_workers_per_gather = 0", "TABLE threads LIMIT 1", SCAN]

CASES = [
    Case(
        "index-reads",
        "Indexes on totals: queries",
        """One client queries a million posts, or ten million, by score. There is no worker, so
        the same keys stay unsettled, and the session remembers where their rows are. Each ratio
        of rates is that of the times, the other way up.""",
        {
            at(name, kind): query(text, table)
            for name, text in QUERIES.items()
            for kind, table in TABLES.items()
        },
        [figure for name in QUERIES for figure in read_figures(name)],
        settings={**TUNED, "max_worker_processes": 0},
    ),
    Case(
        "index-writes",
        "Indexes on totals: writes",
        """32 clients write a counter of a million keys, with the upkeep worker running. The votes
        go to one post, whose score is a tracked sum or an indexed column that a trigger keeps.""",
        {
            **{
                at(name, kind): replace(load, data=data)
                for name, load in (("one key", SHARDED.load()), ("Zipf", ZIPF_INCREMENTS))
                for kind, data in (("no index", UNINDEXED_KEYS), ("index", INDEXED_KEYS))
            },
            at("votes", "trigger"): votes(BY_TRIGGER),
            at("votes", "tracked"): votes(BY_TRACKING),
        },
        [
            Ratio(at("one key", "index"), at("one key", "no index")),
            Ratio(at("Zipf", "index"), at("Zipf", "no index")),
            Ratio(at("votes", "tracked"), at("votes", "trigger")),
        ],
        columns=["rate", "wal"],
        rounds=5,
        seconds=2,
    ),
    Case(
        "index-columns",
        "Indexes on a max and an expression",
        """A million threads sort by their latest reply, and by up - down: as a tracked count, and
        as columns that a trigger keeps. One client reads the top 25, or 32 insert replies.""",
        {
            at(name, kind): trial
            for kind, data in FORUMS.items()
            for name, trial in {
                **{f"top by {name}": quiet_page(order, data) for name, order in ORDERS.items()},
                "cold inserts": replies(ANY_THREAD, data),
                "hot inserts": replies("1", data),
            }.items()
        },
        [
            *(
                Ratio(at(f"top by {name}", COLUMN), at(f"top by {name}", TRACKED))
                for name in ORDERS
            ),
            *(
                Ratio(at(name, TRACKED), at(name, COLUMN))
                for name in ("cold inserts", "hot inserts")
            ),
        ],
        seconds=2,
    ),
    Case(
        "index-busy",
        "The same indexes, beside writers",
        """32 clients reply to any of those threads. Another reads the top 25 now and then, and
        its median time is taken inside the server.""",
        {
            at(name, kind): partial(busy_page, name, data)
            for name in ORDERS
            for kind, data in FORUMS.items()
        },
        [Ratio(at(name, TRACKED), at(name, COLUMN), "read") for name in ORDERS],
        columns=["rate", "read"],
        seconds=4,
    ),
    Case(
        "compaction-idle",
        "Compacting a million groups that need none",
        "`sc_compact` on those threads, and one process's scan of their bucket table.",
        {
            "sc_compact": Job(WARM_UP, "CALL sc_compact('threads')", SCAN, FORUMS[TRACKED]),
            "scan": Job(WARM_UP, SCAN, SCAN, FORUMS[TRACKED]),
        },
        [Ratio("sc_compact", "scan", "seconds")],
        columns=["seconds"],
    ),
    Case(
        "index-upkeep",
        "Indexes on totals: unsettled keys",
        """32 clients draw keys by Zipf's law for 60 seconds. The first and the last third of the
        run are compared, by the median number of keys that are not settled.""",
        UNSETTLING,
        [Limit(name, "growth", at_most=[1.5]) for name in UNSETTLING],
        columns=["rate", "first_keys", "last_keys"],
        rounds=1,
        seconds=60,
    ),
]
