"""The short forms of scripts/torture and scripts/soak."""

import pytest

from stress import soak
from stress.actors import Record, differences
from stress.kinds import KINDS
from stress.torture import audit, torture
from tracked import unseen

EVERY_KIND = list(KINDS.values())


def test_torture(installation):
    # The checker only samples the sessions, so it can miss every group of a run.
    saw_a_group = False
    while not saw_a_group:
        record = torture(installation, EVERY_KIND, seed=1, clients=12, crashes=3, commits=150)
        assert not record.faults, "\n".join(record.faults)
        assert record.tally["crashes"] == 3
        saw_a_group = record.tally["sharers seen in a group"] > 0


@pytest.fixture
def untouched(db):
    for kind in EVERY_KIND:
        db.cluster.psql(kind.setup, db.name)
    db.execute("CREATE TABLE transactions (number bigint)")
    return db


def test_checker_sees_a_stray_count_of_every_kind(untouched):
    connection = untouched.connect()
    assert not differences(connection, EVERY_KIND)
    connection.execute("""
        SELECT sc_increment('n1'), sc_increment('a1'), sc_increment('l'), sc_stock_add('s1', 1);
        SELECT sc_quota_take('q1', 1, '1000 years');
        INSERT INTO typed_ledger VALUES (1, 1);
        INSERT INTO ranked VALUES ('r1', 1)
    """)
    unseen(untouched, "INSERT INTO comments (client, post) VALUES (1, 1)", "comments")
    unseen(untouched, "INSERT INTO replies (client, thread) VALUES (1, 1)", "replies")
    assert {fault.split(":")[0] for fault in differences(connection, EVERY_KIND)} == set(KINDS)


def test_audit_sees_what_was_lost_or_came_back(untouched):
    untouched.execute("""INSERT INTO transactions VALUES (1), (3);
                         INSERT INTO async_ledger VALUES ('a1:0', 5), ('a2:0', 5)""")
    record = Record(untouched.conninfo(), EVERY_KIND, 1, committed={1, 2}, rolled_back={3, 4})
    untouched.execute("SELECT sc_increment('l', 12), sc_increment('l1', 4), sc_increment('l2', 8)")
    record.acknowledged.update(l1=5, l2=5)
    record.in_doubt.update(l2=2)
    audit(record, last_life="a2:")
    assert record.faults == [
        "shared: l1 is 4, not 5 and at most 0 more",
        "shared: l2 is 8, not 5 and at most 2 more",
        "acknowledged commits are missing: [2]",
        "transactions that rolled back are there: [3]",
        "async: a clean shutdown left a2:0 at 0 of 5",
    ]


def test_memory_stays_level(new_server):
    """Alone on its server, a backend uses the same memory on every run."""
    cluster = new_server().cluster
    cluster.psql(soak.SETUP)
    for growth in (
        soak.in_a_session(cluster, 3000),
        soak.in_a_procedure(cluster, 3000),
        soak.over_counters(cluster, 40),
    ):
        assert growth.is_level, growth
