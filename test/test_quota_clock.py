"""Quotas on a server whose clock the test sets: calendars, sliding windows, refunds, expiry."""

from datetime import datetime, time, timedelta
from zoneinfo import ZoneInfo

import pytest

from quotas import NOON, left, refund, reserve, settle, shown, stored, take, utc
from support import concurrently

pytest_plugins = ["clocks"]

SECOND, MINUTE, TICK = timedelta(seconds=1), timedelta(minutes=1), timedelta(microseconds=1)
DAY = timedelta(days=1)
A_MINUTE = {"period": "1 minute"}
SLIDING = {**A_MINUTE, "sliding": True}


@pytest.fixture
def db(clocked_db):
    return clocked_db


@pytest.mark.parametrize("zone", ["UTC", "America/New_York", "Pacific/Kiritimati"])
@pytest.mark.parametrize(
    ("period", "origin", "ends"),
    [
        ("1 month", "2001-01-01", ["2024-02-01", "2024-03-01", "2024-04-01"]),
        (
            "1 month",
            "2023-01-31 06:00",
            ["2024-01-31 06:00", "2024-02-29 06:00", "2024-03-31 06:00"],
        ),
        ("1 month", "2030-05-30", ["2023-01-30", "2023-02-28", "2023-03-30"]),
        ("1 year", "2020-02-29", ["2023-02-28", "2024-02-29", "2025-02-28"]),
        ("3 months", "1999-11-30", ["2023-11-30", "2024-02-29", "2024-05-30"]),
        ("30 days", "2024-01-01", ["2024-01-31", "2024-03-01", "2024-03-31"]),
        ("1 day", "2001-01-01", ["2024-03-10", "2024-03-11", "2024-03-12"]),
        ("1 week", "2001-01-01", ["2024-10-28", "2024-11-04"]),
        ("7 hours", "2030-01-01", ["2029-12-31 10:00", "2029-12-31 17:00", "2030-01-01"]),
    ],
)
def test_periods_end_on_the_calendar_in_utc(db, clock, zone, period, origin, ends):
    local = db.connect(settings={"timezone": zone})
    quota = {"period": period, "origin": utc(origin), "limit": 2}
    start = utc(ends[0]) - SECOND
    for end in map(utc, ends):
        clock.set(start)
        assert take(local, **quota)[:4] == (True, 1, 0, end)
        clock.set(end - SECOND)
        assert take(db, **quota)[:4] == (True, 0, 0, end)
        assert take(local, **quota)[:4] == (False, 0, 1, end)
        assert local.rows("SELECT used, resets_at FROM sc_quotas") == [(2, end)]
        start = end
    assert stored(db) == (1, 0)


def midnight(day, zone):
    """The first instant of a local day, even if that has no 00:00, or two."""
    return datetime.combine(day, time(), ZoneInfo(zone)).astimezone(NOON.tzinfo)


@pytest.mark.parametrize(
    ("zone", "day", "hours"),
    [
        ("America/New_York", "2024-03-10", 23),
        ("America/New_York", "2024-11-03", 25),
        ("America/Santiago", "2024-09-08", 23),  # has no midnight
        ("America/Santiago", "2024-04-06", 25),  # its last hour comes twice
        ("America/Havana", "2024-11-03", 25),  # its midnight comes twice
        ("Australia/Lord_Howe", "2024-10-06", 23.5),
        ("Pacific/Apia", "2011-12-29", 24),  # the next day was left out
    ],
)
def test_a_local_day_is_one_period(db, clock, zone, day, hours):
    day = utc(day).date()
    start, end = midnight(day, zone), midnight(day + DAY, zone)
    assert end - start == timedelta(hours=hours)
    quota = {"period": "1 day", "time_zone": zone}
    clock.set(start - TICK)
    assert take(db, 100, **quota)[:4] == (True, 0, 0, start)
    times = [start + 30 * MINUTE * i for i in range(int(2 * hours))] + [end - TICK]
    for count, now in enumerate(times, 1):
        clock.set(now)
        assert take(db, **quota)[:4] == (True, 100 - count, 0, end)
    assert db.rows("SELECT used, resets_at, time_zone FROM sc_quotas") == [(len(times), end, zone)]
    clock.set(end)
    assert take(db, **quota)[:4] == (True, 99, 0, end + DAY)


@pytest.mark.parametrize(
    ("period", "zone", "origin", "ends"),
    [
        ("1 month", "Asia/Tokyo", None, ["2024-02-29 15:00", "2024-03-31 15:00"]),
        ("1 month", "Asia/Tokyo", "2025-02-28 15:00", ["2025-03-31 15:00", "2025-04-30 15:00"]),
        ("1 month", "Europe/Paris", "2024-01-31 08:00", ["2024-02-29 08:00", "2024-03-31 07:00"]),
        ("1 week", "America/New_York", None, ["2024-03-04 05:00", "2024-03-11 04:00"]),
        ("1 day", "America/New_York", "2024-01-01 07:30", ["2024-03-10 07:30", "2024-03-11 06:30"]),
        ("1 hour", "Asia/Kolkata", None, ["2024-01-01 00:30", "2024-01-01 01:30"]),
        ("1 hour", "America/New_York", None, ["2024-11-03 06:00", "2024-11-03 07:00"]),
    ],
)
def test_periods_end_on_the_local_calendar(db, clock, period, zone, origin, ends):
    quota = {"period": period, "time_zone": zone} | ({"origin": utc(origin)} if origin else {})
    first, second = map(utc, ends)
    clock.set(first - SECOND)
    assert reserve(db, 100, **quota).resets_at == first
    assert take(db, **quota)[:4] == (False, 0, 1, first)
    clock.set(first)
    assert take(db, **quota)[:4] == (True, 99, 0, second)


@pytest.mark.parametrize("moved", ["1 hour", "-1 hour"])
def test_use_still_counts_when_a_zones_rules_have_changed(db, clock, moved):
    quota = {"period": "1 month", "time_zone": "Asia/Tokyo"}
    end = take(db, 60, **quota).resets_at
    db.execute("UPDATE sc_quota_buckets SET resets_at = resets_at + %s::interval", [moved])
    assert db.rows("SELECT used, resets_at FROM sc_quotas") == [(60, end)]
    assert take(db, 10, **quota)[:4] == (True, 30, 0, end)
    clock.set(end)
    assert left(db, **quota) == 100


def test_a_take_leaves_the_window_one_period_later(db, clock):
    clock.set(NOON + 20 * SECOND)
    take(db, 50, **A_MINUTE)
    clock.set(NOON + 50 * SECOND)
    take(db, 30, **SLIDING)
    assert [take(db, n, **SLIDING).retry_after for n in (21, 70, 71)] == [30, 30, 60]
    clock.set(NOON + 80 * SECOND - TICK)
    assert (left(db, **A_MINUTE), left(db, **SLIDING), shown(db)) == (100, 20, [(0, 0)])
    clock.set(NOON + 80 * SECOND)
    assert take(db, 60, **SLIDING).remaining == 10
    assert take(db, 30, **SLIDING)[:3] == (False, 10, 30)
    db.execute("CALL sc_compact()")
    clock.set(NOON + 125 * SECOND)
    assert left(db, **SLIDING) == 40
    db.execute("DELETE FROM sc_quotas")
    assert take(db, 100, **SLIDING).allowed
    clock.set(NOON + 184 * SECOND)
    assert take(db, **SLIDING)[:3] == (False, 0, 1)


@pytest.mark.parametrize("limit", [1, 2, 7, 11, 19, 30])
@pytest.mark.parametrize("haste", [1, 1.5])
def test_a_steady_caller_gets_nine_tenths_and_never_more_than_all(db, clock, limit, haste):
    admitted, step = [], MINUTE / (limit * haste) + TICK
    while clock.now < NOON + 12 * MINUTE:
        if take(db, limit=limit, **SLIDING).allowed:
            admitted.append(clock.now)
        clock.set(clock.now + step)
    assert all(b - a >= MINUTE for a, b in zip(admitted, admitted[limit:], strict=False))
    # Calls that are too frequent for the limit can miss its rhythm by one step.
    assert len(admitted) >= 0.9 * 12 * limit * MINUTE / (MINUTE + step * (haste > 1))
    assert db.value("SELECT array_length(slices, 1) FROM sc_quota_buckets") <= 13


@pytest.mark.parametrize(
    ("period", "taken", "leaves"),
    [
        ("1 month", "2024-01-15 12:00", "2024-02-15 12:00"),
        ("1 month", "2024-02-15 12:00", "2024-03-15 11:00"),  # the clocks have changed
        ("1 month", "2024-01-31 12:00", "2024-03-01 05:00"),
        ("1 day", "2024-11-02 16:00", "2024-11-03 17:00"),
        ("1 day", "2024-03-10 16:00", "2024-03-11 16:00"),
    ],
)
def test_a_window_is_no_shorter_than_a_local_day_or_month(db, clock, period, taken, leaves):
    quota = {"period": period, "time_zone": "America/New_York", "sliding": True}
    clock.set(utc(taken))
    take(db, 100, **quota)
    retry = clock.now + take(db, **quota).retry_after * SECOND
    assert utc(leaves) <= retry <= utc(leaves) + 60 * MINUTE
    clock.set(retry - TICK)
    assert left(db, **quota) == 0
    clock.set(retry)
    assert left(db, **quota) == 100


def test_a_refund_goes_to_the_period_of_its_take_or_nowhere(db, clock):
    first = take(db, 10, **A_MINUTE).resets_at
    assert refund(db, 3, resets_at=first, **A_MINUTE) == 3
    clock.set(first)
    take(db, 20, **A_MINUTE)
    assert refund(db, 3, resets_at=first, **A_MINUTE) == 0
    assert (left(db, **A_MINUTE), left(db, **SLIDING)) == (80, 80)
    assert refund(db, 50, **A_MINUTE) == 20


def test_a_refund_opens_no_gap_whichever_take_it_was_for(db, clock):
    take(db, 50, **SLIDING)
    clock.set(NOON + 40 * SECOND)
    take(db, 50, **SLIDING)
    assert refund(db, 30, **A_MINUTE) == 30
    clock.set(NOON + 70 * SECOND)
    assert take(db, 51, **SLIDING)[:3] == (False, 50, 30)


def test_an_open_refund_hides_no_later_take_from_the_window(db, clock):
    take(db, 50, **SLIDING)
    clock.set(NOON + 40 * SECOND)
    other = db.connect()
    other.execute("BEGIN")
    take(other, 10, **SLIDING)
    assert refund(other, 50, **A_MINUTE) == 50
    take(other, 50, **SLIDING)
    clock.set(NOON + 70 * SECOND)
    assert left(db, **SLIDING) == 40
    other.execute("COMMIT")
    assert left(db, **SLIDING) == 40


def test_an_open_settlement_takes_nothing_else_out_of_the_window(db, clock):
    held = reserve(db, 50, expires_after="30 s", **A_MINUTE)
    other = db.connect()
    other.execute("BEGIN")
    assert settle(other, held, 60)
    clock.set(NOON + 50 * SECOND)
    take(db, 40, **A_MINUTE)
    clock.set(NOON + 70 * SECOND)
    assert left(db, **SLIDING) <= 60
    other.execute("COMMIT")
    assert left(db, **SLIDING) == 60


def test_a_take_that_is_open_across_the_edge_counts_in_its_own_period(db, clock):
    other = db.connect()
    other.execute("BEGIN")
    clock.set(NOON + 30 * SECOND)
    take(other, 60, **A_MINUTE)
    clock.set(NOON + MINUTE)
    assert (left(db, **A_MINUTE), left(db, **SLIDING)) == (100, 40)
    take(other, 10, **A_MINUTE)
    assert (left(db, **A_MINUTE), left(db, **SLIDING)) == (90, 30)
    clock.set(NOON + 90 * SECOND)
    assert left(db, **SLIDING) == 90


def test_an_open_take_still_counts_when_what_its_transaction_settled_expires(db, clock):
    held = reserve(db, 100, expires_after="1 minute")
    other = db.connect()
    other.execute("BEGIN")
    assert settle(other, held, 0)
    assert take(other, 100).allowed
    clock.set(NOON + MINUTE)
    assert left(db) == 0


@pytest.fixture
def pausable(db):
    """A write, made under the brief lock, waits for whoever holds advisory lock 1."""
    db.execute("""
        CREATE FUNCTION pause(text) RETURNS boolean IMMUTABLE LANGUAGE plpgsql AS $$ BEGIN
            PERFORM pg_advisory_xact_lock_shared(1) FROM pg_locks
            WHERE pid = pg_backend_pid() AND locktype = 'advisory' AND objsubid > 2;
            RETURN true;
        END $$;
        ALTER TABLE sc_quota_buckets ADD CHECK (pause(key))""")
    yield
    db.disconnect()
    db.execute("DROP FUNCTION pause CASCADE")


@pytest.mark.parametrize("later", [30 * SECOND, MINUTE], ids=["current", "previous"])
@pytest.mark.usefixtures("pausable")
def test_a_refusal_that_rests_on_open_takes_waits_its_turn(db, clock, later):
    """Without the lock it could count both a take that is rolled back, and the one after it."""
    other, slow, refused = (db.connect() for _ in range(3))
    other.execute("BEGIN")
    other.execute("SELECT pg_advisory_xact_lock(1)")
    clock.set(NOON + 30 * SECOND)
    take(other, 100, **A_MINUTE)
    clock.set(NOON + later)
    assert not take(refused, **SLIDING).allowed

    def ask_again():
        db.wait_until_blocked(slow.info.backend_pid)
        return take(refused, **SLIDING)

    def roll_back():
        try:
            db.wait_until_blocked(refused.info.backend_pid)
        finally:
            other.execute("ROLLBACK")

    _, answer, _ = concurrently(lambda: take(slow, 7, limit=200, **A_MINUTE), ask_again, roll_back)
    assert answer[:2] == (True, 92)


def test_a_clock_that_steps_back_reopens_no_period(db, clock):
    take(db, 100, **A_MINUTE)
    clock.set(NOON + 5 * MINUTE)
    other = db.connect()
    other.execute("BEGIN")
    take(other, 100, **A_MINUTE)
    clock.set(NOON + MINUTE)
    for end in "SELECT", "COMMIT", "CALL sc_compact()":
        other.execute(end)
        assert take(db, **A_MINUTE)[:4] == (False, 0, 300, NOON + 6 * MINUTE)
    assert shown(db) == [(100, 0)]

    # After a reset the quota goes by the clock again.
    db.execute("DELETE FROM sc_quotas")
    db.execute("CALL sc_compact()")
    assert take(db, **A_MINUTE).resets_at == NOON + 2 * MINUTE


@pytest.mark.parametrize("chore", ["SELECT", "CALL sc_compact()"])
def test_a_reservation_expires_and_can_be_settled_for_a_day(db, clock, chore):
    first, second = (reserve(db, 40, expires_after=f"{n} minutes") for n in (1, 2))
    assert [take(db, amount).retry_after for amount in (21, 60, 61)] == [60, 60, 120]
    clock.set(NOON + MINUTE - SECOND)
    db.execute(chore)
    assert (left(db), shown(db)) == (20, [(0, 80)])
    clock.set(NOON + MINUTE)
    db.execute(chore)
    assert (left(db), shown(db)) == (60, [(0, 40)])
    clock.set(NOON + timedelta(days=1) + MINUTE)
    db.execute(chore)
    assert (left(db), shown(db)) == (100, [])
    assert (settle(db, first, 1), settle(db, second, 2)) == (False, True)
    db.execute("CALL sc_compact()")
    assert (shown(db), stored(db)[1]) == ([(2, 0)], 0)


def test_a_settlement_goes_to_the_period_of_its_reservation(db, clock):
    first, second = (reserve(db, 10, **A_MINUTE) for _ in range(2))
    clock.set(NOON + MINUTE)
    take(db, 1, **A_MINUTE)
    assert settle(db, first, 50)
    assert (left(db, **A_MINUTE), left(db, **SLIDING)) == (99, 39)
    clock.set(NOON + 2 * MINUTE - TICK)
    take(db, 1, **A_MINUTE)
    clock.set(NOON + 2 * MINUTE)
    assert settle(db, second, 50)
    assert left(db, **SLIDING) == 99
    clock.set(NOON + 3 * MINUTE)
    db.execute("CALL sc_compact()")
    assert stored(db) == (0, 0)
