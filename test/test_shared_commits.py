"""A group's outcome: an error never comes with a count, nor a success without one."""

import time

import psycopg
import pytest

from groups import AHEAD, LEADER, Lane, stopped
from support import notices, pgbench, raises_sqlstate

BIGINT_MAX = 2**63 - 1


@pytest.fixture
def lane(db):
    with Lane(db) as lane:
        yield lane


def add(key, amount=1):
    return f"SELECT sc_increment('{key}', {amount})"


def totals(db):
    return dict(db.rows("SELECT key, total FROM sc_counters WHERE key <> 'crowd'"))


def writers(db, table="sc_buckets", where="key <> 'crowd'"):
    return db.value(f"SELECT count(DISTINCT xmin::text) FROM {table} WHERE {where}")


def finish(*commits):
    for commit in commits:
        commit.result()


def test_a_group_writes_each_key_once_in_one_transaction(db, lane):
    lane.fill()
    leader = lane.lead(add("a", 1))
    members = [
        lane.join(add("a", 10)),
        lane.join(f"BEGIN; {add('b', 100)}; {add('a', -3)}; COMMIT"),
        lane.join("INSERT INTO sc_counters VALUES ('b', 1), ('c', 5) RETURNING key"),
        lane.join(add("d"), lane.connect(level="repeatable read")),
        lane.join(add("d"), lane.connect(settings={"synchronous_commit": "local"})),
    ]
    lane.let_write(leader)
    assert totals(db) == {}
    assert [lane.waits_for(member) for member in members] == ["Extension"] * 5

    lane.open_gate(LEADER)
    finish(leader, *members)
    assert members[0].connection.value("SELECT sc_total('a')") == 8
    assert totals(db) == {"a": 8, "b": 101, "c": 5, "d": 2}
    assert db.value("SELECT count(*) FROM sc_buckets WHERE key <> 'crowd'") == 4
    assert writers(db) == 1


def test_a_large_group_on_a_partition(db, lane):
    db.execute("""
        CREATE TABLE t (k int, tag text, n sc_count, low sc_min, stats sc_stats,
                        PRIMARY KEY (k, tag)) PARTITION BY RANGE (k);
        CREATE TABLE t1 (LIKE t); ALTER TABLE t1 DROP n, ADD n sc_count;
        ALTER TABLE t ATTACH PARTITION t1 DEFAULT;
        CREATE INDEX ON t (tag);
        SELECT sc_shard('t');
        INSERT INTO t SELECT i, 'x', 1, 100, 100 FROM generate_series(0, 99) i
    """)
    lane.fill("INSERT INTO t VALUES (-1, 'crowd', 1)")
    group = [
        lane.join(f"INSERT INTO t SELECT {n} * 3 + i, 'x', 1, i, i FROM generate_series(0, 5) i")
        for n in range(60)
    ]
    lane.drain()
    finish(*group)
    assert writers(db, "t1", "k >= 0") == 1
    assert db.rows("SELECT k, n, low, sc_avg(stats) FROM t WHERE k >= 0 ORDER BY k") == db.rows("""
        SELECT k, count(*), min(v), avg(v) FROM (
            SELECT n * 3 + i, i FROM generate_series(0, 59) n, generate_series(0, 5) i
            UNION ALL SELECT i, 100 FROM generate_series(0, 99) i) added (k, v)
        GROUP BY k ORDER BY k""")


@pytest.mark.parametrize("verb", ["cancel", "terminate"])
@pytest.mark.parametrize("has_written", [False, True])
def test_a_leader_that_fails_fails_nobody_else(db, lane, verb, has_written):
    lane.fill()
    leader = lane.lead(add("a", 1))
    members = [lane.join(add("a", 10)), lane.join(add("b", 100))]
    if has_written:
        lane.let_write(leader)
    db.execute(f"SELECT pg_{verb}_backend(%s)", [leader.pid])
    with raises_sqlstate("57014" if verb == "cancel" else "57P01"):
        leader.result()
    finish(*members)
    assert totals(db) == {"a": 10, "b": 100}


@pytest.mark.parametrize("has_written", [False, True])
def test_a_cancel_is_too_late_for_a_member(db, lane, has_written):
    lane.fill()
    leader = lane.lead(add("a"))
    member = lane.join(f"BEGIN; {add('b')}; COMMIT; SELECT pg_sleep(0.001)")
    if has_written:
        lane.let_write(leader)
    db.execute("SELECT pg_cancel_backend(%s)", [member.pid])
    if not has_written:
        lane.let_write(leader)
    lane.open_gate(LEADER)
    finish(leader, member)
    assert totals(db) == {"a": 1, "b": 1}
    with raises_sqlstate("57014"):  # it can be cancelled again
        member.connection.execute("SET statement_timeout = 10; SELECT pg_sleep(30)")


def test_a_dismissed_member_obeys_its_cancel(db, lane):
    lane.fill()
    leader, member = lane.join(add("a")), lane.join(add("b"))
    for commit in (member, leader):
        db.execute("SELECT pg_cancel_backend(%s)", [commit.pid])
    for commit in (member, leader):
        with raises_sqlstate("57014"):
            commit.result()
    assert totals(db) == {}


def test_a_terminated_member_commits_and_then_goes(db, lane):
    lane.fill()
    leader, member = lane.join(add("a")), lane.join(add("b"))
    db.execute("SELECT pg_terminate_backend(%s)", [member.pid])
    lane.drain()
    leader.result()
    db.wait_until("SELECT NOT EXISTS (SELECT FROM pg_stat_activity WHERE pid = %s)", [member.pid])
    assert totals(db) == {"a": 1, "b": 1}
    assert "had already been committed" not in db.cluster.log()[-2000:]


def test_a_member_that_fails_all_the_same_loses_its_connection(db, lane):
    lane.fill()
    leader = lane.join(add("a"))
    doomed = lane.connect(settings={"commit_hook.always_fails": "on"})
    member = lane.join(f"BEGIN; {add('b')}; COMMIT", doomed)
    lane.drain()
    leader.result()
    with pytest.raises(psycopg.OperationalError) as caught:
        member.result()
    assert caught.value.sqlstate is None
    assert totals(db) == {"a": 1, "b": 1}


def test_a_transaction_timeout_is_too_late_for_a_member(db, lane, need_version):
    need_version(17)
    lane.fill()
    leader = lane.join(add("a"))
    hurried = lane.connect()
    hurried.execute("SELECT sc_total('b')")  # which loads the caches before the time runs
    hurried.execute("SET transaction_timeout = '1s'")
    member = lane.join(add("b"), hurried)
    time.sleep(1.1)
    lane.drain()
    finish(leader, member)
    assert member.connection.value("SELECT sc_total('b')") == 1


def test_a_value_too_long_fails_nobody_else(db, lane):
    db.execute("""
        CREATE AGGREGATE sc_merge(tsvector) (sfunc = tsvector_concat, stype = tsvector);
        CREATE TABLE t (k text PRIMARY KEY, words tsvector);
        SELECT sc_shard('t');
        INSERT INTO t SELECT 'full', array_to_tsvector(array_agg(lpad(i::text, 500)))
        FROM generate_series(1, 2097) i
    """)
    lane.fill("INSERT INTO t VALUES ('crowd', 'a')")
    leader = lane.join("INSERT INTO t VALUES ('a', 'a')")
    culprit = lane.join("INSERT INTO t VALUES ('full', repeat('x', 500)::tsvector)")
    lane.drain()
    leader.result()
    with raises_sqlstate("54000"):
        culprit.result()


@pytest.mark.parametrize(
    ("column", "nearly_full", "too_much"),
    [
        ("n", BIGINT_MAX - 5, 10),
        ("total", "9e131071", "9e131071"),
        ("stats", f"'({BIGINT_MAX},0,0,0,0)'", 1),
    ],
)
@pytest.mark.parametrize("against", ["stored row", "leader"])
def test_an_overflow_fails_nobody_else(db, lane, column, nearly_full, too_much, against):
    db.execute("""CREATE TABLE t (k text PRIMARY KEY, n sc_count, total sc_sum, stats sc_stats);
                  SELECT sc_shard('t')""")
    fill = f"INSERT INTO t (k, {column}) VALUES ('full', {nearly_full})"
    if against == "stored row":
        db.execute(fill)
    lane.fill("INSERT INTO t VALUES ('crowd', 1)")
    leader = lane.lead(fill if against == "leader" else "INSERT INTO t VALUES ('a', 1)")
    innocent = lane.join("INSERT INTO t VALUES ('b', 1)")
    culprit = lane.join(f"INSERT INTO t (k, {column}) VALUES ('c', 1), ('full', {too_much})")
    if against == "leader":
        # Alone, the culprit would otherwise find the leader's bucket busy, and use another.
        with stopped(culprit):
            lane.let_write(leader)
            lane.open_gate(LEADER)
            leader.result()
    else:
        lane.let_write(leader)
        lane.open_gate(LEADER)
    finish(leader, innocent)
    with raises_sqlstate("22003"):
        culprit.result()
    others = {"b", "crowd", "full"} | ({"a"} if against == "stored row" else set())
    assert {k for (k,) in db.rows("SELECT k FROM t")} == others
    assert db.value("SELECT n FROM t WHERE k = 'b'") == 1


def test_a_value_too_long_for_its_index_fails_nobody(db, lane):
    digits = "SELECT string_agg(abs(hashint4(i))::text, '') FROM generate_series({}, {}) i"
    db.execute("CREATE TABLE t (k text PRIMARY KEY, total sc_sum); SELECT sc_shard('t')")
    db.execute("CALL sc_create_index('t', 'total')")
    db.execute(f"INSERT INTO t VALUES ('full', ({digits.format(1, 500)})::numeric)")
    fraction = "0." + db.value(digits.format(501, 650))
    lane.fill("INSERT INTO t VALUES ('crowd', 1)")
    leader = lane.join("INSERT INTO t VALUES ('a', 1)")
    culprit = lane.join(f"INSERT INTO t VALUES ('full', {fraction})")
    lane.drain()
    leader.result()
    culprit.result()
    assert db.value("SELECT scale(total) FROM t ORDER BY total DESC LIMIT 1") == len(fraction) - 2


def test_an_index_expression_that_fails_on_the_sum_fails_nobody(db, lane):
    db.execute("CREATE TABLE t (k text PRIMARY KEY, n sc_count); SELECT sc_shard('t')")
    db.execute("CALL sc_create_index('t', '(1 / (n - 2))')")
    lane.fill("INSERT INTO t VALUES ('crowd', 3)")
    group = [lane.join("INSERT INTO t VALUES ('a', 1)") for _ in range(2)]
    lane.drain()
    for each in group:
        each.result()
    assert db.rows("SELECT bucket > 0, n FROM t_buckets WHERE k = 'a'") == [(True, 2)]


def test_a_leader_waits_for_no_index_while_it_has_members(db, lane):
    """The index's holder then waits for the member, which the deadlock detector cannot see."""
    lane.fill()
    leader, member = lane.join(add("a")), lane.join(add("b"))
    holder = db.connect()
    with stopped(leader):
        lane.drain()
        holder.execute("BEGIN; ALTER INDEX sc_buckets_pkey SET TABLESPACE pg_default")
    lane.wait_until(leader, "relation")
    lane.wait_until(member, "relation")
    db.execute("SELECT pg_cancel_backend(%s)", [member.pid])
    with raises_sqlstate("57014"):
        member.result()
    holder.execute("COMMIT")
    leader.result()
    assert totals(db) == {"a": 1}


def test_another_librarys_lock_holds_a_group_up_for_a_limited_time(db, lane):
    while True:
        lane.fill()
        leader = lane.lead(add("a"))
        lane.start(lane.connect(settings={"deadlock_timeout": "500ms"}), add("b")).result()
        if not lane.waits_for(leader):
            break
        # Its write was so slow that the member went on alone.
        lane.open_gate(LEADER)
        lane.drain()
        leader.result()
        db.execute("DELETE FROM sc_counters")
    with raises_sqlstate("55P03"):
        leader.result()
    assert totals(db) == {"b": 1}

    lane.open_gate(LEADER)
    assert leader.connection.value("SHOW lock_timeout") == "0"


def test_a_stuck_commit_holds_up_its_own_group_alone(db, lane):
    lane.fill()
    leader, member = lane.lead(add("a")), lane.join(add("a"))
    lane.let_write(leader)
    committed = pgbench(db, add("a") + ";", clients=20, transactions=50)
    assert totals(db) == {"a": committed}
    assert lane.waits_for(member) == "Extension"
    lane.open_gate(LEADER)
    finish(leader, member)
    assert totals(db) == {"a": committed + 2}


def test_nobody_joins_a_leader_that_has_stopped(db, lane):
    lane.fill()
    leader, member = lane.join(add("a")), lane.join(add("a"))
    with stopped(leader):
        lane.drain()
        time.sleep(0.02)  # past the default patience
        committed = pgbench(db, add("b") + ";", clients=20, transactions=50)
    finish(leader, member)
    assert totals(db) == {"a": 2, "b": committed}


def test_groups_keep_to_one_table_node_and_database(db, lane, new_database):
    db.execute("CREATE TABLE t (key text PRIMARY KEY, total sc_count); SELECT sc_shard('t')")
    elsewhere = new_database()  # its sc_buckets has the same OID
    lane.fill()
    leader = lane.join(add("a"))

    lane.start(lane.connect(), "INSERT INTO t VALUES ('b', 1)").result()
    lane.start(lane.connect(settings={"sharded_counter.node_id": 3}), add("c")).result()
    with Lane(elsewhere) as other:
        other.start(other.connect(), add("d")).result()

    lane.drain()
    leader.result()
    assert db.rows("SELECT key, bucket / 65536 FROM sc_buckets WHERE key < 'cr' ORDER BY 1") == [
        ("a", 0),
        ("c", 3),
    ]
    assert (db.rows("TABLE t"), totals(elsewhere)) == ([("b", 1)], {"d": 1})


def test_a_few_clients_never_wait_for_each_other(db, lane):
    connections = [lane.connect(gate=AHEAD) for _ in range(8)]
    lane.close_gate(AHEAD)
    commits = [lane.start(connection, add("a")) for connection in connections]
    assert [lane.waits_for(commit) for commit in commits] == ["advisory"] * 8


def test_without_shared_memory_every_transaction_writes_alone(new_server):
    db = new_server({"dynamic_shared_memory_type": "mmap"})
    (db.cluster.datadir / "pg_dynshmem").chmod(0o500)
    with Lane(db) as lane:
        lane.fill()
        connection = lane.connect()
        told = notices(connection)
        for _ in range(3):
            lane.start(connection, f"BEGIN; {add('a')}; COMMIT").result()
        lane.drain()
    assert (totals(db), told) == ({"a": 3}, [])
    assert db.cluster.log().count(f"[{connection.info.backend_pid}] postgres LOG:  doing with") == 1


def test_a_crash_keeps_what_members_were_told(new_server):
    db = new_server({"wal_writer_delay": "10s"})
    with Lane(db) as lane:
        lane.fill()
        group = [lane.join(add("a")), lane.join(add("b")), lane.join(add("b"))]
        # Had it shared, its unflushed commit could have been the group's.
        lane.start(lane.connect(settings={"synchronous_commit": "off"}), add("crowd")).result()
        lane.drain()
        finish(*group)
    db.cluster.crash()
    db.disconnect()
    db.cluster.start()
    assert totals(db) == {"a": 1, "b": 2}


def name_standby(db, name):
    db.execute(f"ALTER SYSTEM SET synchronous_standby_names = '{name}'")
    db.cluster.reload()


def test_a_promoted_synchronous_standby_has_every_increment(new_server):
    db = new_server()
    standby = new_server(standby_of=db.cluster)
    name_standby(db, "*")
    db.wait_until("SELECT count(*) = 1 FROM pg_stat_replication WHERE sync_state = 'sync'")
    committed = pgbench(db, add("a") + ";", clients=32, transactions=50)
    db.cluster.crash()
    standby.cluster.promote()
    assert totals(standby) == {"a": committed}


def test_those_who_wait_for_a_standby_write_alone(new_server):
    db = new_server({"synchronous_standby_names": "absent", "synchronous_commit": "local"})
    with Lane(db) as lane:
        lane.fill()
        leader = lane.join(add("a"))
        waiter = lane.start(lane.connect(settings={"synchronous_commit": "on"}), add("b"))
        assert lane.waits_for(waiter) == "SyncRep"
        lane.drain()
        leader.result()


def test_each_of_a_group_waits_for_a_new_standby_by_its_own_setting(new_server):
    db = new_server()
    with Lane(db) as lane:
        lane.fill(settings={"synchronous_commit": "local"})
        leader, member = lane.join(add("a")), lane.join(add("b"))
        local = lane.join(add("c"), lane.connect(settings={"synchronous_commit": "local"}))
        name_standby(db, "absent")
        # The checkpointer is the one to tell running transactions of it.
        db.execute("CHECKPOINT")
        db.execute("CHECKPOINT")
        lane.drain()
        lane.wait_until(leader, "SyncRep")
        local.result()
        db.execute("SELECT pg_cancel_backend(%s)", [leader.pid])
        leader.result()
        lane.wait_until(member, "SyncRep")
        name_standby(db, "")
        member.result()
    assert totals(db) == {"a": 1, "b": 1, "c": 1}
