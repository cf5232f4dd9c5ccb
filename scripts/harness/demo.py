"""`scripts/demo`: many clients on one counter, as a row, as a log and with sc_increment."""

import argparse
import re

from harness import Cluster
from harness.command import run_on_server

CLIENTS = 32
SECONDS = 5


def contend(cluster: Cluster, increment: str, read: str) -> tuple[float, bool]:
    """Run one statement from every client; return its rate and whether the total is exact."""
    print(f"\n  {increment}", flush=True)
    report = cluster.run(
        "pgbench",
        *("--no-vacuum", "--protocol=prepared", "--file=-", "--jobs=2"),
        *(f"--client={CLIENTS}", f"--time={SECONDS}"),
        input=increment,
    ).stdout
    rate = float(re.findall(r"tps = ([\d.]+)", report)[0])
    committed = int(re.findall(r"actually processed: (\d+)", report)[0])
    total = int(cluster.psql(read))
    verdict = "exact" if total == committed else "WRONG"
    print(f"    {rate:,.0f} a second; {committed:,} committed, total {total:,}: {verdict}")
    return rate, total == committed


def demonstrate(cluster: Cluster, *, open_psql: bool) -> int:
    cluster.psql("""
        CREATE TABLE plain (key text PRIMARY KEY, total bigint);
        INSERT INTO plain VALUES ('hits', 0);
        CREATE TABLE log (key text, total bigint);
        CREATE INDEX ON log (key);
    """)
    print(f"\n{CLIENTS} clients add to one counter for {SECONDS} seconds, with durable commits.")
    plain_rate, plain_exact = contend(
        cluster,
        "UPDATE plain SET total = total + 1 WHERE key = 'hits';",
        "SELECT total FROM plain",
    )
    log_rate, log_exact = contend(
        cluster, "INSERT INTO log VALUES ('hits', 1);", "SELECT sum(total) FROM log"
    )
    rate, exact = contend(cluster, "SELECT sc_increment('hits');", "SELECT sc_total('hits')")
    print(
        f"\nsc_increment ran at {rate / plain_rate:.1f} times the rate of the plain row,"
        f" and {rate / log_rate:.1f} times that of the insert-only table."
    )

    if open_psql:
        print("\nTry: SELECT * FROM sc_counters;  The server goes when you quit.\n", flush=True)
        cluster.run_in_foreground("psql")
    return 0 if plain_exact and log_exact and exact else 1


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="scripts/demo")
    parser.add_argument("--psql", action="store_true", help="open psql on the server afterwards")
    arguments = parser.parse_args()
    run_on_server(lambda cluster: demonstrate(cluster, open_psql=arguments.psql))
