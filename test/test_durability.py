"""Named counters are ordinary data: they survive a crash, a dump and replication."""

import pytest

from support import pgbench, raises_sqlstate

COUNTERS = "SELECT * FROM sc_counters ORDER BY key"
SOME_KEYS = "\\set k random(1, 5)\nSELECT sc_increment(:k::text);"


def test_a_crash_keeps_committed_and_prepared_increments_only(new_server):
    db = new_server()
    committed = pgbench(db, "SELECT sc_increment('k');", clients=4, transactions=100)
    db.execute("BEGIN; SELECT sc_increment('k', 1000); PREPARE TRANSACTION 'p'")
    db.connect().execute("BEGIN; SELECT sc_increment('k', 1000000)")
    db.cluster.crash()
    db.disconnect()
    db.cluster.start()

    db.execute("SET lock_timeout = '5s'")
    for _ in range(50):  # the recovered transaction still holds its row
        db.execute("SELECT sc_increment('k')")
    assert db.value("SELECT sc_total('k')") == committed + 50
    db.execute("COMMIT PREPARED 'p'")
    assert db.value("SELECT sc_total('k')") == committed + 50 + 1000


@pytest.mark.parametrize("user", ["postgres", "keeper"])
def test_a_dump_carries_counts_and_grants(db, new_database, user):
    db.execute("CREATE ROLE keeper LOGIN; CREATE ROLE app LOGIN")
    source, target = (new_database(extension=False, owner="keeper") for _ in range(2))
    source.connect(user="keeper").execute("""
        CREATE EXTENSION sharded_counter;
        GRANT SELECT, INSERT ON sc_counters TO app;
    """)
    committed = pgbench(source, SOME_KEYS, clients=4, transactions=100)

    dump = source.run("pg_dump", "--username", user).stdout
    target.run("psql", "-X", "-vON_ERROR_STOP=1", "--username", user, input=dump)
    assert target.rows(COUNTERS) == source.rows(COUNTERS)
    app = target.connect(user="app")
    app.execute("SELECT sc_increment('1')")
    assert app.value("SELECT sum(total) FROM sc_counters") == committed + 1


def test_a_standby_reads_and_after_promotion_writes(new_server):
    primary = new_server()
    standby = new_server(standby_of=primary.cluster)
    pgbench(primary, SOME_KEYS, clients=4, transactions=100)
    standby.cluster.wait_for_replay(primary.cluster)
    assert standby.rows(COUNTERS) == primary.rows(COUNTERS)

    total = primary.value("SELECT sc_total('1')")
    assert standby.value("SELECT sc_total('1')") == total > 0
    for statement in (
        "SELECT sc_increment('1')",
        "SELECT sc_reset('1')",
        "INSERT INTO sc_counters (key, total) VALUES ('1', 1)",
        "CALL sc_compact()",
    ):
        with raises_sqlstate("25006"):
            standby.execute(statement)

    standby.cluster.promote()
    standby.execute("SELECT sc_increment('1')")
    assert standby.value("SELECT sc_total('1')") == total + 1


def test_logical_replication_carries_every_change(new_server):
    publisher, subscriber = new_server({"wal_level": "logical"}), new_server()
    publisher.execute("CREATE PUBLICATION everything FOR ALL TABLES")
    subscriber.execute(
        f"CREATE SUBSCRIPTION s CONNECTION '{publisher.conninfo()}' PUBLICATION everything"
        " WITH (copy_data = false)"
    )
    pgbench(publisher, SOME_KEYS, clients=4, transactions=100)
    publisher.execute("SELECT sc_reset('1')")
    publisher.execute("DELETE FROM sc_counters WHERE key = '2'")
    publisher.execute("CALL sc_compact()")
    publisher.execute("SELECT sc_increment('last')")
    subscriber.wait_until("SELECT sc_total('last') = 1")
    assert subscriber.rows(COUNTERS) == publisher.rows(COUNTERS)
