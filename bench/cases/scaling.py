"""Counters on several servers, all on this machine and sharing its cores."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import permutations
from statistics import median

from bench.cases.contenders import HOT, SHARDED, ZIPF
from bench.model import Case, Ratio, Sample, at
from bench.server import TUNED, Server, Session, WrongResultError, running_server
from bench.trials import Load
from harness import Settings

PATIENCE = 120  # seconds for the nodes to agree
ALONE, MESH = "one server", "one of three primaries"
LOCAL, DISTRIBUTED = "not distributed", "two workers"
LOADS = {"hot key": SHARDED.load(), "Zipf": SHARDED.load(":key", ZIPF)}


@contextmanager
def more_servers(like: Server, settings: Sequence[Settings]) -> Iterator[list[Server]]:
    start = partial(running_server, like.cluster.installation, tcp=True)
    with ExitStack() as stack:
        yield [
            stack.enter_context(start({**TUNED, **own}, like.seconds, like.scale))
            for own in settings
        ]


def milliseconds_to_agree(writer: Session, readers: Sequence[Session]) -> float:
    start = time.perf_counter()
    total = f"SELECT sc_total({HOT})"
    expected = writer.value(total)
    while any(reader.value(total) != expected for reader in readers):
        if time.perf_counter() - start > PATIENCE:
            raise WrongResultError(f"the nodes did not reach {expected}")
        time.sleep(0.0002)
    return (time.perf_counter() - start) * 1000


def connect_primaries(nodes: Sequence[Session]) -> None:
    for node_id, node in enumerate(nodes, 1):
        node.execute(
            f"CREATE PUBLICATION own FOR TABLE sc_buckets WHERE (bucket / 65536 = {node_id})"
        )
    for source, target in permutations(range(len(nodes)), 2):
        nodes[target].execute(
            f"""CREATE SUBSCRIPTION node_{source}_to_{target}
                CONNECTION '{nodes[source].server.cluster.conninfo()}'
                PUBLICATION own WITH (copy_data = false)"""
        )


def primaries(count: int, server: Server) -> Sample:
    settings: list[Settings] = [
        {
            "wal_level": "logical",
            "wal_retrieve_retry_interval": "10ms",
            "sharded_counter.node_id": node_id,
        }
        for node_id in range(1, count + 1)
    ]
    with more_servers(server, settings) as servers, ExitStack() as stack:
        writer, *readers = nodes = [stack.enter_context(each.session()) for each in servers]
        connect_primaries(nodes)
        lags = []
        for _ in range(21):
            writer.execute(SHARDED.increment.format(key=HOT))
            lags.append(milliseconds_to_agree(writer, readers))
        sample = SHARDED.load().run(writer)[0]
        catch_up = milliseconds_to_agree(writer, readers)
    return sample | ({"lag": median(lags), "catch_up": catch_up} if readers else {})


def on_citus(load: Load, workers: int, server: Server) -> Sample:
    settings: Settings = {
        "shared_preload_libraries": "citus",
        "citus.local_hostname": "127.0.0.1",
        "citus.node_conninfo": "sslmode=disable",
        "citus.enable_statistics_collection": False,
        "citus.enable_unsafe_triggers": True,
    }
    with more_servers(server, [settings] * (1 + workers)) as servers:
        for each in servers:
            each.cluster.psql("CREATE EXTENSION citus")
        first, *others = (each.cluster.port for each in servers)
        with Session(servers[0], "postgres") as session:
            session.execute("CREATE EXTENSION sharded_counter")
            session.execute(f"SELECT citus_set_coordinator_host('127.0.0.1', {first})")
            for port in others:
                session.execute(f"SELECT citus_add_node('127.0.0.1', {port})")
            if others:
                session.execute("SELECT create_distributed_table('sc_buckets', 'key')")
            return load.run(session)[0]


CASES = [
    Case(
        "primaries",
        "Many primaries",
        """32 clients add to one key on one node, while two others, on the same cores, apply its
        changes. The lag is from a lone increment's commit until both show it; catching up is the
        same from the end of the load.""",
        {ALONE: partial(primaries, 1), MESH: partial(primaries, 3)},
        [Ratio(MESH, ALONE)],
        columns=["rate", "wal", "lag", "catch_up"],
        seconds=3,
    ),
    Case(
        "citus",
        "Citus",
        "32 clients on a Citus coordinator, whose workers run on the same cores.",
        {
            at(where, keys): partial(on_citus, load, workers)
            for keys, load in LOADS.items()
            for where, workers in ((LOCAL, 0), (DISTRIBUTED, 2))
        },
        [Ratio(at(DISTRIBUTED, keys), at(LOCAL, keys)) for keys in LOADS],
        columns=["rate", "p99"],
        seconds=4,
        needs="citus",
    ),
]
