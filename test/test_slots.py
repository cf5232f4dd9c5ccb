"""Slots: races, open transactions, copies, and a model under a clock that the test sets."""

import random
import threading
from collections import namedtuple
from datetime import timedelta
from functools import partial

import pytest

from quotas import IMPATIENT, NOON, begin, buffers, open_or_close_level, row
from support import LEVELS, concurrently, meanwhile, pgbench, raises_sqlstate

pytest_plugins = ["clocks"]

SECOND = timedelta(seconds=1)
NO_WORKER = {"max_worker_processes": 0}

Answer = namedtuple("Answer", "allowed remaining retry_after slot")


def acquire(connection, slots=1, expires_after="1 hour", *, key="k"):
    return Answer(*row(connection, "sc_slot_acquire", key, slots, expires_after))


def renew(connection, slot, expires_after="1 hour"):
    return row(connection, "sc_slot_renew", slot, expires_after)[0]


def release(connection, slot):
    return row(connection, "sc_slot_release", slot)[0]


def stored(connection):
    return connection.value("SELECT count(*) FROM sc_slot_buckets")


def test_a_crowd_gets_exactly_the_limit(db, level):
    connections = [db.connect(level=level) for _ in range(50)]
    doors = threading.Barrier(len(connections))

    def rush(connection, keys):
        admitted = []
        for key in keys:
            doors.wait()
            connection.execute("BEGIN")
            admitted += [key] * acquire(connection, 5, key=key).allowed
            connection.execute("COMMIT")
        return admitted

    keys = [str(i) for i in range(10)]
    admitted = concurrently(*[partial(rush, each, keys) for each in connections])
    assert sorted(key for each in admitted for key in each) == sorted(keys * 5)


def test_no_more_than_the_limit_are_ever_in_flight(db, level):
    db.execute("CREATE TABLE work (began timestamptz, ended timestamptz, was_held boolean)")
    script = """
        SELECT allowed::int, coalesce(slot, gen_random_uuid()) AS slot
        FROM sc_slot_acquire('k', 5, '1 hour') \\gset
        \\if :allowed
        SELECT clock_timestamp() AS began, sc_slot_renew(:slot, '1 hour') AS renewed \\gset
        INSERT INTO work SELECT :began, clock_timestamp(), sc_slot_release(:slot) AND :renewed;
        \\endif
    """
    most_at_once = partial(
        db.connect().value,
        """SELECT max(count) FROM work a, LATERAL (
               SELECT count(*) FROM work b WHERE a.began >= b.began AND a.began < b.ended) x""",
    )
    load = partial(pgbench, db, script, clients=50, transactions=100, level=level)
    meanwhile(
        lambda: load(until=lambda: most_at_once() >= 5), lambda: db.execute("CALL sc_compact()")
    )
    assert (most_at_once(), db.value("SELECT bool_and(was_held) FROM work")) == (5, True)
    assert stored(db) == 0


def test_an_open_acquisition_counts_and_an_open_release_does_not_free(db, level):
    first, second = begin(db, level=level), begin(db, level=level)
    first.execute("SAVEPOINT s")
    assert acquire(first).allowed
    assert acquire(second)[:2] == (False, 0)
    assert second.value("SELECT pg_current_xact_id_if_assigned()") is None
    first.execute("ROLLBACK TO s")
    slot = acquire(second).slot
    second.execute("COMMIT")

    assert release(first, slot)
    assert (release(second, slot), renew(second, slot)) == (False, False)
    assert not acquire(second).allowed
    assert acquire(first).allowed
    first.execute("ROLLBACK TO s; PREPARE TRANSACTION 'undone'")
    assert not acquire(second).allowed
    assert release(second, slot)
    db.execute("COMMIT PREPARED 'undone'")
    assert stored(db) == 0


@pytest.mark.parametrize("end", ["COMMIT", "ROLLBACK"])
def test_a_release_does_not_wait_for_a_renewal_and_outlasts_it(new_server, end):
    db = new_server(NO_WORKER)
    slot = acquire(db).slot
    heartbeat, another, worker = begin(db), begin(db), db.connect(settings=IMPATIENT)
    assert renew(heartbeat, slot, "2 hours")
    assert renew(another, slot, "3 hours")
    assert acquire(db, 3).remaining == 1
    assert release(worker, slot)
    db.execute("CALL sc_compact()")
    assert not renew(heartbeat, slot)
    for connection in heartbeat, another:
        connection.execute(end)
        assert db.value("SELECT count(*) FROM sc_slots") == 1
    db.execute("CALL sc_compact()")
    assert stored(db) == 1


def test_an_open_renewal_keeps_a_slot_past_its_old_expiry(clocked_db, clock):
    slot = acquire(clocked_db, 1, "10 s").slot
    other = begin(clocked_db)
    assert renew(other, slot, "30 s")
    clock.set(NOON + 20 * SECOND)
    clocked_db.execute("CALL sc_compact()")
    assert acquire(clocked_db)[:3] == (False, 0, 10)
    other.execute("ROLLBACK")
    assert not renew(clocked_db, slot)
    assert acquire(clocked_db).allowed
    assert stored(clocked_db) == 1


def test_a_clock_that_steps_back_hides_no_slot(clocked_db, clock):
    clock.set(NOON + 60 * SECOND)
    assert release(clocked_db, acquire(clocked_db).slot)
    clock.set(NOON)
    assert [acquire(clocked_db, 2).allowed for _ in range(3)] == [True, True, False]


def test_a_clock_that_steps_back_revives_no_slot_that_acquisitions_pass_over(clocked_db, clock):
    slot = acquire(clocked_db, 1, "10 s").slot
    clock.set(NOON + 11 * SECOND)
    other = begin(clocked_db)
    assert acquire(other).allowed
    other.execute("ROLLBACK")
    clock.set(NOON + 9 * SECOND)
    assert (renew(clocked_db, slot), acquire(clocked_db).allowed) == (False, True)


@pytest.mark.parametrize("holder", ["an old snapshot", "its own transaction"])
def test_an_acquisition_does_not_read_released_slots(db, holder):
    cycle = "sc_slot_release(slot) FROM sc_slot_acquire('k', sign(i)::int)"
    begin(db, level="repeatable read").execute("SELECT count(*) FROM sc_slot_buckets")
    user = db.connect() if holder == "an old snapshot" else begin(db)
    end = "COMMIT;" if holder == "an old snapshot" else ""
    costs = []
    for count in 500, 3500:
        user.execute(
            f"DO $$ BEGIN FOR i IN 1..{count} LOOP PERFORM {cycle}; {end} END LOOP; END $$"
        )
        costs.append(buffers(user, f"SELECT (SELECT {cycle}) FROM generate_series(1, 100) i"))
    assert costs[1] < 1.5 * costs[0]


def test_the_worker_removes_the_slots_of_those_who_died(db):
    kept = acquire(db, key="kept").slot
    db.execute("SELECT sc_slot_acquire(i::text, 1, '100 ms') FROM generate_series(1, 1500) i")
    db.execute("SELECT sc_quota_take('brief', 1, '1 ms')")
    db.wait_until("SELECT count(*) = 1 FROM sc_slot_buckets")
    db.wait_until("SELECT count(*) = 0 FROM sc_quota_buckets")
    assert release(db, kept)


def test_slots_survive_a_crash_and_a_dump(new_server, new_database):
    db = new_server()
    key = random.Random(0).randbytes(988).hex()
    slot = acquire(db, key=key).slot
    other = begin(db)
    assert release(other, slot)
    assert acquire(other, key=key).allowed
    db.execute("CHECKPOINT")
    db.cluster.crash()
    db.cluster.start()
    db.disconnect()
    copy = new_database(extension=False)
    copy.run("psql", "-Xq", "-vON_ERROR_STOP=1", input=db.run("pg_dump").stdout)
    for each in db, copy:
        assert acquire(each, 3, key=key).remaining == 1
        assert release(each, slot)


def test_a_node_changes_only_its_own_slots(db):
    other = db.connect(settings={"sharded_counter.node_id": 2})
    slot = acquire(other).slot
    assert not acquire(db).allowed
    with raises_sqlstate("55000", match="on node 2"):
        release(db, slot)
    assert release(other, slot)


def test_the_hint_for_a_lost_index_works(db):
    slot = acquire(db).slot
    db.execute("ALTER TABLE sc_slot_buckets RENAME TO moved; DROP INDEX sc_slot_buckets_slot_idx")
    with raises_sqlstate("55000") as caught:
        release(db, slot)
    db.execute(caught.value.diag.message_hint.removeprefix("Run: "))
    assert release(db, slot)


class Model:
    """One session does anything, in savepoints.  Others hold acquisitions open."""

    def __init__(self, db, clock, seed):
        self.db, self.clock, self.dice = db, clock, random.Random(seed)
        self.main = db.connect()
        self.books = [{}]  # expiry by slot: as committed, then at BEGIN and at each savepoint
        self.others = {db.connect(level=level): {} for level in LEVELS}
        self.slots = []

    def live(self, *books):
        return {slot: end for each in books for slot, end in each.items() if end > self.clock.now}

    def lifetime(self):
        return self.dice.choice([5, 20, 200]) * SECOND

    def acquire(self):
        limit, lifetime = self.dice.choice([2, 6, 6]), self.lifetime()
        ends = sorted(self.live(self.books[-1], *self.others.values()).values())
        answer = acquire(self.main, limit, lifetime)
        if len(ends) < limit:
            assert answer[:3] == (True, limit - len(ends) - 1, 0)
            self.books[-1][answer.slot] = self.clock.now + lifetime
            self.slots.append(answer.slot)
        else:
            assert answer == (False, 0, (ends[-limit] - self.clock.now) / SECOND, None)

    def change(self):
        live = self.live(self.books[-1])
        if slots := [*live, *self.slots[-3:]]:
            slot, lifetime = self.dice.choice(slots), self.lifetime()
            if self.dice.random() < 0.5:
                assert release(self.main, slot) == (slot in live)
                self.books[-1].pop(slot, None)
            else:
                assert renew(self.main, slot, lifetime) == (slot in live)
                if slot in live:
                    self.books[-1][slot] = self.clock.now + lifetime

    def compact(self):
        self.dice.choice([self.main, self.db]).execute("CALL sc_compact()")

    def open_or_close(self):
        open_or_close_level(self.main, self.books, self.dice, keep_chance=0.5)

    def act_elsewhere(self):
        other, held = self.dice.choice(list(self.others.items()))
        if not held:
            other.execute("BEGIN")
            lifetime = self.lifetime()
            held[acquire(other, 1000, lifetime).slot] = self.clock.now + lifetime
            return
        keep = self.dice.random() < 0.6
        other.execute("COMMIT" if keep else "ROLLBACK")
        for books in self.books if keep else []:
            books.update(held)
        held.clear()

    def wait(self):
        self.clock.set(self.clock.now + self.dice.choice([1, 5, 15]) * SECOND)

    def check(self):
        for connection, books in (self.main, self.books[-1]), (self.db, self.books[0]):
            assert dict(connection.rows("SELECT slot, expires_at FROM sc_slots")) == self.live(
                books
            )

        # Others must allow for every way that the open transactions could end.
        if possible := self.live(*self.books, *self.others.values()):
            assert not acquire(self.db, len(possible)).allowed


@pytest.mark.parametrize("seed", range(4))
def test_random_calls_agree_with_a_model(clocked_db, clock, seed):
    model = Model(clocked_db, clock, seed)
    steps = {
        model.acquire: 8,
        model.change: 8,
        model.compact: 1,
        model.open_or_close: 4,
        model.act_elsewhere: 3,
        model.wait: 3,
    }
    for step in model.dice.choices(list(steps), list(steps.values()), k=600):
        step()
        model.check()
