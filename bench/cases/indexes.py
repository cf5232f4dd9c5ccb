"""Indexes on totals: queries by them, and what they cost writers."""

from dataclasses import replace
from functools import partial
from statistics import median
from threading import Event, Thread

from bench.cases.contenders import SHARDED, ZIPF
from bench.model import Case, Figure, Limit, Ratio, Sample, Trial, at
from bench.server import TUNED, Data, Server, Session
from bench.trials import Load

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


def unsettled_keys(load: Load, server: Server) -> Sample:
    counts: list[int] = []
    finished = Event()
    with server.session(data=INDEXED_KEYS) as session, Session(server, session.database) as probe:

        def watch() -> None:
            while not finished.wait(server.seconds / 200):
                counts.append(
                    probe.value("SELECT count(DISTINCT key) FROM sc_buckets WHERE bucket <> 0")
                )

        thread = Thread(target=watch)
        thread.start()
        try:
            sample = load.run(session)[0]
        finally:
            finished.set()
            thread.join()
    third = len(counts) // 3
    first, last = median(counts[:third]), median(counts[-third:])
    return sample | {"first_keys": first, "last_keys": last, "growth": (last + 1) / (first + 1)}


UNSETTLING: dict[str, Trial] = {
    "shared commits": partial(unsettled_keys, ZIPF_INCREMENTS),
    "sharing off": partial(
        unsettled_keys, replace(ZIPF_INCREMENTS, settings={"sharded_counter.share_commits": "off"})
    ),
}

CASES = [
    Case(
        "index-reads",
        "Indexes on totals: queries",
        """One client queries a million posts, or ten million, by score. There is no worker, so
        that keys stay unsettled. Each ratio of rates is that of the times, the other way up.""",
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
