"""sc_increment_async, between a statement that does nothing and Redis."""

import csv
import subprocess
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from tempfile import TemporaryDirectory

from bench.cases.contenders import HOT, OURS, SHARDED, ZIPF
from bench.model import Case, Ratio, Sample
from bench.server import TUNED, Server, WrongResultError
from bench.trials import Load
from harness import HarnessError

ASYNC = replace(SHARDED, name="sc_increment_async", increment="SELECT sc_increment_async({key});")
EMPTY = "empty statement"

# By appendfsync
REDIS = {
    "always": "Redis, each commit flushed",
    "everysec": "Redis, flushed each second",
    None: "Redis, nothing kept",
}
REDIS_TOTAL = """local total = 0
    for _, key in ipairs(redis.call('KEYS', '*')) do total = total + redis.call('GET', key) end
    return total"""


def redis(
    appendfsync: str | None, command: Sequence[str], server: Server, total_script: str = REDIS_TOTAL
) -> Sample:
    """32 clients, each with one request in flight, as pgbench's are.

    redis-benchmark runs for a count, not a time, so the count is about a second's worth.
    """
    run, directory = server.cluster.run, server.cluster.directory
    socket = directory / "redis.socket"
    requests = server.size(100_000) * server.seconds
    run("redis-server", "--version")  # says so if it is missing
    log = ["--appendonly", "yes", "--appendfsync", appendfsync] if appendfsync else []
    with (
        TemporaryDirectory(dir=directory) as data,
        subprocess.Popen(
            [
                "redis-server",
                "--port",
                "0",
                "--unixsocket",
                socket,
                "--save",
                "",
                "--dir",
                data,
                *log,
            ],
            stdout=subprocess.DEVNULL,
        ) as process,
    ):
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
            EMPTY: Load([], f"{draw}SELECT {key};", total=None),
            ASYNC.name: ASYNC.load(key, draw, patience=20),
            **{label: partial(redis, fsync, command) for fsync, label in REDIS.items()},
        },
        [
            Ratio(ASYNC.name, EMPTY),
            Ratio(ASYNC.name, OURS),
            Ratio(OURS, REDIS["always"]),
            Ratio(ASYNC.name, REDIS["everysec"]),
            Ratio(ASYNC.name, REDIS[None]),
        ],
        columns=["rate", "p99"],
        settings={**TUNED, "shared_preload_libraries": "sharded_counter"},
    )


CASES = [
    beside_redis(
        "async",
        "sc_increment_async on one hot key",
        """32 clients, with the library preloaded. Redis runs `INCR`, driven by redis-benchmark.
        Both servers are reached by Unix socket, and neither side pipelines. `sc_increment` is as
        durable as Redis with `appendfsync always`. `sc_increment_async` is flushed five times a
        second, which is nearest to `appendfsync everysec`.""",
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
