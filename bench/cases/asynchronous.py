"""sc_increment_async, between a statement that does nothing and Redis."""

import csv
import subprocess
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from bench.cases.contenders import HOT, OURS, SHARDED, ZIPF
from bench.model import Case, Ratio, Sample
from bench.server import TUNED, Server, WrongResultError
from bench.trials import Load
from harness import HarnessError

ASYNC = replace(SHARDED, name="sc_increment_async", increment="SELECT sc_increment_async({key});")
REDIS_TOTAL = """local total = 0
    for _, key in ipairs(redis.call('KEYS', '*')) do total = total + redis.call('GET', key) end
    return total"""


def redis(command: Sequence[str], server: Server, total_script: str = REDIS_TOTAL) -> Sample:
    """redis-benchmark runs for a count, not a time, so the count is about a second's worth."""
    run, directory = server.cluster.run, server.cluster.directory
    socket = directory / "redis.socket"
    requests = server.size(100_000) * server.seconds
    run("redis-server", "--version")  # says so if it is missing
    with subprocess.Popen(
        ["redis-server", "--port", "0", "--unixsocket", socket, "--save", "", "--dir", directory],
        stdout=subprocess.DEVNULL,
    ) as process:
        try:
            while run("redis-cli", "-s", socket, "PING", check=False).stdout.strip() != "PONG":
                if process.poll() is not None:
                    raise HarnessError("redis-server did not start")
                time.sleep(0.01)
            options = ("-s", str(socket), "-c", "32", "-P", "1", "-n", str(requests), "--csv")
            (row,) = csv.DictReader(run("redis-benchmark", *options, *command).stdout.splitlines())
            total = int(run("redis-cli", "-s", socket, "EVAL", total_script, "0").stdout)
        finally:
            process.terminate()
    if total != requests:
        raise WrongResultError(f"Redis counted {total} of {requests} requests")
    return {"rate": float(row["rps"]), "p99": float(row["p99_latency_ms"])}


def beside_redis(
    name: str, title: str, about: str, key: str, draw: str, command: Sequence[str]
) -> Case:
    return Case(
        name,
        title,
        about,
        {
            OURS: SHARDED.load(key, draw),
            "empty statement": Load([], f"{draw}SELECT {key};", total=None),
            ASYNC.name: ASYNC.load(key, draw, patience=20),
            "Redis INCR": partial(redis, command),
        },
        [
            Ratio(ASYNC.name, "empty statement", at_least=[0.8]),
            Ratio(ASYNC.name, OURS, at_least=[4]),
            Ratio(ASYNC.name, "Redis INCR", at_least=[1]),
        ],
        columns=["rate", "p99"],
        settings={**TUNED, "shared_preload_libraries": "sharded_counter"},
    )


CASES = [
    beside_redis(
        "async",
        "sc_increment_async on one hot key",
        """32 clients, with the library preloaded. Redis keeps nothing on disk, and is driven by
        redis-benchmark. Both servers are reached by Unix socket, with no pipelining.""",
        HOT,
        "",
        ["INCR", "hot"],
    ),
    beside_redis(
        "async-zipf",
        "sc_increment_async on many keys",
        """The same on 100,000 keys drawn by Zipf's law. redis-benchmark can only draw them
        evenly.""",
        ":key",
        ZIPF,
        ["-r", "100000", "INCR", "__rand_int__"],
    ),
]
