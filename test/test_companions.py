"""PgBouncer, pg_cron and pg_partman."""

import os
import shutil
import subprocess
import time

import psycopg
import pytest

import estate
from doc_examples import example
from editions import SCRIPT
from support import Connection, concurrently


@pytest.fixture
def pooled(db, new_database, installation):
    """A database of keeper's, and a way to reach it through a pool of two connections."""
    program = shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")
    if not program:
        pytest.skip("pgbouncer is not installed")
    db.execute(estate.ROLES)
    target = new_database(extension=False, owner="keeper")
    directory = installation.private_directory("pgbouncer.")
    (directory / "pgbouncer.ini").write_text(
        f"[databases]\npool = {target.conninfo('app')}\n"
        f"[pgbouncer]\nunix_socket_dir = {directory}\nlisten_port = 6432\nauth_type = any\n"
        "pool_mode = transaction\ndefault_pool_size = 2\nserver_round_robin = 1\n"
    )

    def connect():
        return Connection.connect(
            f"host={directory} port=6432 dbname=pool user=app",
            autocommit=True,
            prepare_threshold=None,
        )

    with subprocess.Popen(
        [program, "pgbouncer.ini"], cwd=directory, **installation.server_user
    ) as pooler:
        try:
            while pooler.poll() is None:
                try:
                    connect().close()
                    break
                except psycopg.OperationalError:
                    time.sleep(0.01)
            yield target, connect
        finally:
            pooler.kill()


def test_pgbouncer_in_transaction_mode(pooled):
    db, connect = pooled
    estate.create(db)

    def client(number):
        with connect() as connection:
            for ending in ("COMMIT", "ROLLBACK", "COMMIT"):
                connection.execute("BEGIN")
                connection.execute(f"SELECT sc_increment('own {number}', 5)")
                for statement in estate.WRITES:
                    if "sc_reset" not in statement and "sc_counters" not in statement:
                        connection.execute(statement)
                connection.execute("SELECT sc_increment('')")
                # Another client's pending delta would show here, had it stayed behind.
                assert connection.value(f"SELECT sc_reset('own {number}')") == 5
                connection.execute(ending)
            return connection.value("SELECT pg_backend_pid()")

    backends = concurrently(*(lambda number=number: client(number) for number in range(6)))
    assert len(set(backends)) <= 2
    estate.assert_counts(db, 2 + 6 * 2)


def test_the_edition_in_sql_behind_pgbouncer(pooled):
    db, connect = pooled
    db.connect(user="keeper").execute(f"{SCRIPT}; GRANT ALL ON sc_counters TO app")

    def client(number):
        with connect() as connection:
            for ending in ("COMMIT", "ROLLBACK", "COMMIT"):
                connection.execute(f"BEGIN; SELECT sc_set('own {number}', 5)")
                connection.execute("SELECT sc_increment('all') FROM generate_series(1, 20)")
                assert connection.value(f"SELECT sc_reset('own {number}')") == 5
                connection.execute(ending)
            connection.execute("CALL sc_compact()")
            return connection.value("SELECT pg_backend_pid()")

    backends = concurrently(*(lambda number=number: client(number) for number in range(6)))
    assert len(set(backends)) <= 2
    assert db.rows("SELECT key, total FROM sc_counters") == [("all", 6 * 2 * 20)]
    assert db.rows("SELECT FROM pg_locks WHERE locktype = 'advisory'") == []


def test_pg_cron_compacts(new_server, need_extension):
    need_extension("pg_cron")
    db = new_server({"shared_preload_libraries": "pg_cron", "cron.use_background_workers": True})
    schedule = example("docs/operations.md", "cron.schedule").replace("17 * * * *", "@reboot")
    db.execute(f"""
        CREATE EXTENSION pg_cron;
        INSERT INTO sc_buckets (key, bucket, total) SELECT 'a', b, b FROM generate_series(1, 4) b;
        {schedule}
    """)
    # Any other schedule would have the test wait for the next minute.
    db.disconnect()
    db.cluster.restart()
    db.wait_until("SELECT count(*) FROM cron.job_run_details WHERE end_time IS NOT NULL")
    assert db.rows("SELECT status, return_message FROM cron.job_run_details") == [
        ("succeeded", "CALL")
    ]
    assert db.rows("SELECT key, total FROM sc_buckets") == [("a", 10)]


def test_pg_partman_makes_and_drops_partitions(db, need_extension):
    need_extension("pg_partman")
    db.execute("""
        CREATE SCHEMA partman;
        CREATE EXTENSION pg_partman SCHEMA partman;
        CREATE TABLE views (day date, page text, hits sc_count, PRIMARY KEY (day, page))
            PARTITION BY RANGE (day);
        SELECT sc_shard('views')
    """)
    old_api = db.value("SELECT extversion < '5' FROM pg_extension WHERE extname = 'pg_partman'")
    db.execute(f"""
        SELECT partman.create_parent(
            p_parent_table => 'public.views_buckets', p_control => 'day', p_interval => '1 day',
            p_type => '{"native" if old_api else "range"}', p_premake => 2,
            p_start_partition => (current_date - 10)::text);
        UPDATE partman.part_config
        SET retention = '5 days', retention_keep_table = false, premake = 6
    """)
    today = db.value("SELECT current_date")
    insert = "INSERT INTO views SELECT %s + age, '/', 1 FROM unnest(%s::int[]) age"
    app = db.connect()
    app.execute(insert, [today, [-9, -8, -1, 0, 0]])

    db.execute("CALL partman.run_maintenance_proc()")

    app.execute(insert, [today, [0, 5]])
    assert app.rows("SELECT day - %s, hits FROM views ORDER BY 1", [today]) == [
        (-1, 1),
        (0, 3),
        (5, 1),
    ]
    assert db.value("SELECT count(*) FROM views_buckets_default") == 0
    assert db.value("""
        SELECT bool_and('vacuum_truncate=off' = ANY (coalesce(reloptions, '{}')))
        FROM pg_partition_tree('views_buckets') JOIN pg_class ON oid = relid WHERE isleaf
    """)
