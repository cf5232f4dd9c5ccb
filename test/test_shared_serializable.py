"""SERIALIZABLE transactions that have read nothing share commits, and keep their conflicts."""

import pytest

from groups import LEADER, Lane
from support import raises_sqlstate

SERIALIZABLE = "serializable"
COMMIT = 3  # a gate


@pytest.fixture
def lane(db):
    """Keys with different first letters are on different pages of the index."""
    db.execute("""
        SELECT sc_increment(letter || i)
        FROM unnest('{c,l,m,z}'::text[]) letter, generate_series(1000, 2000) i;
        CREATE TABLE notes (n int)
    """)
    with Lane(db, level=SERIALIZABLE) as lane:
        lane.fill()
        yield lane


def add(key):
    return f"SELECT sc_increment('{key}')"


def total(key):
    return f"SELECT sc_total('{key}')"


def test_they_form_a_group(db, lane):
    group = [lane.join(add(key)) for key in ("l1500", "m1500", "m1500", "new")]
    lane.drain()
    for commit in group:
        commit.result()
    assert db.rows("""SELECT array_agg(total::int ORDER BY key), count(DISTINCT xmin::text)
                      FROM sc_buckets WHERE key IN ('l1500', 'm1500', 'new')""") == [([2, 3, 1], 1)]


@pytest.mark.parametrize(
    ("level", "read"),
    [
        ("repeatable read", "SELECT"),
        (SERIALIZABLE, total("z1500")),
        (SERIALIZABLE, total("absent")),
        (SERIALIZABLE, "SELECT sc_stock_left('absent')"),
    ],
)
def test_other_levels_and_readers_write_alone(db, lane, level, read):
    lane.join(add("l1500"))
    commit = lane.start(lane.connect(level=level), f"{read}; {add('m1500')}")
    assert commit.future.done()
    commit.result()
    assert db.value(total("m1500")) == 2


@pytest.mark.parametrize("reads_first", [True, False], ids=["read first", "write first"])
@pytest.mark.parametrize(
    ("key", "meanwhile"),
    [("m1500", "SELECT"), ("m1500", add("m1500")), ("m1500 new", "SELECT")],
    ids=["stored key", "replaced row", "new key"],
)
@pytest.mark.parametrize("conflicts", [True, False], ids=["a member's key", "another"])
def test_a_reader_conflicts_with_a_members_increment(
    db, lane, reads_first, key, meanwhile, conflicts
):
    """The pivot misses an increment that the observer sees, and the observer misses its note."""
    pivot, observer = db.connect(level=SERIALIZABLE), db.connect(level=SERIALIZABLE)
    read = total(key if conflicts else "z1500")
    pivot.execute(f"BEGIN; {read if reads_first else 'SELECT'}")
    db.execute(meanwhile)
    group = [lane.join(add("l1500")), lane.join(add(key))]
    lane.drain()
    for commit in group:
        commit.result()
    observer.execute(f"BEGIN; {total(key)}; TABLE notes")

    rest = f"{'SELECT' if reads_first else read}; INSERT INTO notes VALUES (1); COMMIT"
    if conflicts:
        with raises_sqlstate("40001"):
            pivot.execute(rest)
    else:
        pivot.execute(rest)
    assert db.value("SELECT count(*) FROM notes") == (0 if conflicts else 1)


@pytest.mark.parametrize(("verb", "sqlstate"), [("cancel", "57014"), ("terminate", "57P01")])
def test_a_leader_that_fails_in_its_write_fails_nobody_else(db, lane, verb, sqlstate):
    connection = lane.connect(settings={"commit_hook.write_gate": LEADER})
    lane.close_gate(LEADER)
    leader, member = lane.join(add("l1500"), connection), lane.join(add("m1500"))
    lane.let_write(leader)
    db.execute(f"SELECT pg_{verb}_backend(%s)", [leader.pid])
    with raises_sqlstate(sqlstate):
        leader.result()
    member.result()
    assert [db.value(total(key)) for key in ("l1500", "m1500")] == [1, 2]


def test_taking_a_groups_write_back_is_no_read(db, lane):
    connection = lane.connect(gate=COMMIT, settings={"commit_hook.write_gate": LEADER})
    lane.close_gate(LEADER)
    lane.close_gate(COMMIT)
    leader = lane.join(add("l1500"), connection)
    patient = lane.join(f"{add('m1500')}; {add('new')}")
    lane.start(lane.connect(settings={"deadlock_timeout": "1s"}), add("z1500")).result()
    patient.result()
    lane.open_gate(LEADER)
    locks = "FROM pg_locks WHERE pid = %s"
    db.wait_until(f"SELECT count(*) = 1 {locks} AND objid = {COMMIT} AND NOT granted", [leader.pid])
    assert db.value(f"SELECT count(*) {locks} AND mode = 'SIReadLock'", [leader.pid]) == 0
    lane.open_gate(COMMIT)
    leader.result()
    assert [db.value(total(key)) for key in ("l1500", "m1500", "new", "z1500")] == [2, 2, 1, 2]
