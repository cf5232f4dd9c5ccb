"""A database that an earlier commit wrote, once upgraded, equals one made afresh.

SC_UPGRADE_FROM names that commit; the upgrade is to the working tree.
"""

import os
import re

from harness import ROOT, Cluster
from harness.installation import run

CREATE = """
    CREATE SCHEMA counters;
    CREATE EXTENSION sharded_counter SCHEMA counters;
    ALTER DATABASE postgres SET search_path = public, counters;
    SET search_path = public, counters;
    GRANT SELECT, INSERT ON sc_counters TO pg_monitor;

    CREATE AGGREGATE sc_merge(boolean) (sfunc = boolor_statefunc, stype = boolean);
    CREATE TABLE typed (
        key text PRIMARY KEY, n sc_count, total sc_sum, low sc_min, high sc_max,
        first sc_earliest, last sc_latest, stats sc_stats, flag boolean);
    SELECT sc_shard('typed');
    GRANT SELECT ON typed TO pg_monitor;

    CREATE TABLE events (id serial PRIMARY KEY, kind integer, amount numeric);
    CALL sc_track('tracked', 'SELECT kind, count(*) AS n, sum(amount) AS amount
                              FROM events WHERE amount > 0 GROUP BY kind');
"""

# Commits in quick succession, so that keys spread over several buckets.
WRITE = """
    DO $$
    BEGIN
        FOR i IN 1..100 LOOP
            PERFORM sc_increment('named', i);
            PERFORM sc_increment_async('async', 2);
            INSERT INTO typed VALUES ('k', 1, i / 4.0, i, i, to_timestamp(i), to_timestamp(i),
                                      i, i = 50);
            INSERT INTO events (kind, amount) VALUES (nullif(i % 2, 0), i);
            PERFORM sc_stock_add('item', 5);
            PERFORM sc_stock_take('item', 2);
            COMMIT;
        END LOOP;
    END $$;
"""

READ = """
    SELECT key, total FROM sc_counters ORDER BY key;
    SELECT key, n, total::float8, low, high, date_part('epoch', first), date_part('epoch', last),
           sc_summary(stats), flag FROM typed;
    SELECT kind, n, amount FROM tracked ORDER BY kind;
    SELECT key, available FROM sc_stock;
"""


def counts_after(writes):
    return [
        f"async|{200 * writes}",
        f"named|{5050 * writes}",
        f"k|{100 * writes}|{1262.5 * writes:g}|1|100|1|100|"
        f"({100 * writes},{5050 * writes},1,100)|t",
        f"1|{50 * writes}|{2500 * writes}",
        f"|{50 * writes}|{2550 * writes}",
        f"item|{300 * writes}",
    ]


def catalog(server):
    """The schema as pg_upgrade sees it, which spells out an extension's own objects."""
    dump = server.run("pg_dump", "--schema-only", "--binary-upgrade").stdout
    # Leave out object and transaction ids, and the dump's random key.
    varying = r"binary_upgrade_(set_next|create_empty_extension)|relfrozenxid =|^\\(un)?restrict"
    extension = """
        SELECT extversion, extnamespace::regnamespace, extconfig::regclass[], extcondition
        FROM pg_extension WHERE extname = 'sharded_counter'
    """
    lines = [line for line in dump.splitlines() if line and not re.search(varying, line)]
    return [*lines, server.psql(extension)]


def install_commit(commit, postgres, directory):
    run("git", "archive", f"--output={directory}/source.tar", commit, cwd=ROOT)
    run("tar", "-xf", "source.tar", cwd=directory)
    make = ("make", f"-j{os.cpu_count() or 1}", "install", *postgres.make_options)
    run(*make, cwd=directory, env=postgres.environment)


def test_upgrade(bare_postgres, new_server, tmp_path):
    fresh = new_server(extension=False).cluster
    fresh.psql(CREATE + WRITE)

    install_commit(os.environ.get("SC_UPGRADE_FROM", "HEAD"), bare_postgres, tmp_path)
    with Cluster(bare_postgres, {"fsync": False}) as server:
        server.start()
        server.psql(CREATE + WRITE)
        assert server.psql(READ).splitlines() == counts_after(1)
        server.stop()

        bare_postgres.install_extension()
        server.start()
        # A package upgrade replaces the library before anyone can update the SQL.
        assert server.psql(READ).splitlines() == counts_after(1)
        server.psql("ALTER EXTENSION sharded_counter UPDATE")
        assert server.psql(READ).splitlines() == counts_after(1)
        assert server.psql(READ) == fresh.psql(READ)
        assert catalog(server) == catalog(fresh)

        server.psql(WRITE + "CALL sc_compact()")
        assert server.psql(READ).splitlines() == counts_after(2)
        assert server.psql("SELECT * FROM sc_verify('tracked')") == ""
