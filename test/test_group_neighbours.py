"""Nobody in a group fails, stalls or learns of another, whatever it adds, sets or leaves unread."""

import pytest

from groups import LEADER, Lane, stopped
from support import LEVELS, notices, raises_sqlstate

BIGINT_MAX = 2**63 - 1
IMPATIENT = {"deadlock_timeout": "1s"}


@pytest.fixture
def lane(db):
    with Lane(db) as lane:
        yield lane


def add(key, amount=1):
    return f"SELECT sc_increment('{key}', {amount})"


def totals(db):
    return dict(db.rows("SELECT key, total FROM sc_counters WHERE key <> 'crowd'"))


def lead_as_far_as_the_write(lane, statement):
    """A leader that will stop between probing its group's rows and writing them."""
    connection = lane.connect(settings={"commit_hook.write_gate": LEADER})
    lane.close_gate(LEADER)
    return lane.join(statement, connection)


def test_a_row_too_big_for_a_page_fails_nobody_else(db, lane):
    db.execute("""CREATE TABLE t (k int PRIMARY KEY, s sc_sum);
                  ALTER TABLE t ALTER s SET STORAGE PLAIN;
                  SELECT sc_shard('t'); INSERT INTO t VALUES (1, 1)""")
    lane.fill("INSERT INTO t VALUES (0, 1)")
    leader = lane.join("INSERT INTO t VALUES (2, 1)")
    culprit = lane.join("INSERT INTO t VALUES (1, 1e20000)")
    lane.drain()
    leader.result()
    with raises_sqlstate("54000"):
        culprit.result()
    assert db.rows("SELECT * FROM t WHERE k > 0 ORDER BY k") == [(1, 1), (2, 1)]


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("others", [1, 5], ids=["singly", "in a batch"])
@pytest.mark.parametrize(
    ("key", "by_hand"),
    [
        ("secret", f"UPDATE sc_buckets SET total = {BIGINT_MAX} WHERE key = 'secret'"),
        ("unborn", f"INSERT INTO sc_buckets VALUES ('unborn', 0, {BIGINT_MAX})"),
    ],
    ids=["update", "insert"],
)
def test_a_members_row_that_is_changed_by_hand_fails_nobody_else(
    db, lane, level, others, key, by_hand
):
    many = f"FROM generate_series(1, {others}) i"
    db.execute(f"{add('secret', 5)}; SELECT sc_increment('old' || i, 5) {many}")
    lane.level = level
    lane.fill()
    leader = lead_as_far_as_the_write(lane, add("old1", 100))
    innocent = lane.join(f"SELECT sc_increment('old' || i), sc_increment('new' || i) {many}")
    culprit = lane.join(add(key))
    lane.let_write(leader)

    holder = db.connect()
    holder.execute(f"BEGIN; {by_hand}")
    lane.open_gate(LEADER)
    lane.wait_until(leader, "transactionid")
    # Alone, the culprit could otherwise find its bucket busy, and use another.
    with stopped(culprit):
        holder.execute("COMMIT")
        leader.result()
    innocent.result()
    with raises_sqlstate("22003"):
        culprit.result()
    expected = {f"{age}{i + 1}": n for i in range(others) for age, n in [("old", 6), ("new", 1)]}
    assert totals(db) == expected | {"old1": 106, "secret": 5} | {key: BIGINT_MAX}


def test_a_slow_write_lets_the_members_go_and_fails_nobody(db, lane):
    db.execute(add("old", 5))
    lane.fill()
    leader = lead_as_far_as_the_write(lane, add("old", 100))
    patient = lane.join(add("old", 10))
    impatient = lane.start(lane.connect(settings=IMPATIENT), add("new"))
    impatient.result()
    patient.result()
    assert lane.waits_for(leader) == "advisory"
    assert totals(db) == {"old": 15, "new": 1}
    lane.open_gate(LEADER)
    leader.result()
    assert totals(db) == {"old": 115, "new": 1}


@pytest.mark.parametrize("group_is_open", [False, True])
def test_the_patience_of_others_holds_nobody_up(db, lane, group_is_open):
    lane.fill()
    if group_is_open:
        lane.join(add("a"))
    lane.start(lane.connect(settings=IMPATIENT), add("b")).result()
    assert lane.waits_for(lane.crowd[-1]) == "advisory"
    assert totals(db)["b"] == 1


def test_a_leaders_client_hears_nothing_of_the_groups_write(db, lane):
    connection = lane.connect(settings={"client_min_messages": "log", "debug_print_plan": "on"})
    lane.fill()
    connection.execute(f"BEGIN; {add('a')}")
    heard = notices(connection)
    leader, member = lane.join("COMMIT", connection), lane.join(add("secret"))
    lane.drain()
    leader.result()
    member.result()
    assert heard == []
    connection.execute(add("a"))
    assert heard


@pytest.mark.parametrize("verb", [None, "cancel", "terminate"])
def test_a_leaders_client_that_stops_reading_holds_nobody_up(db, lane, verb):
    """Its commit sends more than a socket holds, and the error too has to wait behind that."""
    connection = lane.connect(gate=LEADER, settings={"commit_hook.notice_bytes": 4_000_000})
    pid = connection.info.backend_pid
    lane.callback(connection.close)  # nothing else would free a leader that is blocked
    lane.fill()
    lane.close_gate(LEADER)
    connection.execute(f"BEGIN; {add('a')}")
    connection.pgconn.send_query(b"COMMIT")
    waiting = "SELECT wait_event = %s FROM pg_stat_activity WHERE pid = %s"
    db.wait_until(waiting, ["Extension", pid])
    member = lane.join(add("b"))
    lane.drain()
    db.wait_until(waiting, ["advisory", pid])
    if verb:
        db.execute(f"SELECT pg_{verb}_backend(%s)", [pid])
    else:
        lane.open_gate(LEADER)
    member.result()
    assert totals(db) == ({"b": 1} if verb else {"a": 1, "b": 1})
