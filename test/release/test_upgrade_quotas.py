"""The quotas that 1.1 stored carry over whole, and work before the update too."""

from datetime import timedelta

import pytest

from quotas import AGE, left, refund, reserve, settle, shown, take

pytestmark = pytest.mark.parametrize("release", ["1.1"], indirect=True)

LONGEST_KEY = "k" * 1975


def fill(db):
    take(db, 30, sliding=True)
    take(db, 7, key=LONGEST_KEY)
    take(db, 5, key="reset")
    db.execute("DELETE FROM sc_quotas WHERE key = 'reset'")
    take(db, 2, key="reset")
    return reserve(db, 20, expires_after="1 day")


def assert_carries_on(db, held):
    assert shown(db) == [(30, 20), (7, 0), (2, 0)]
    assert take(db, 51, sliding=True)[:2] == (False, 50)
    assert take(db, 1, key=LONGEST_KEY).remaining == 92
    assert settle(db, held, 10)
    assert settle(db, reserve(db, 50), 5)
    assert db.rows("DELETE FROM sc_quotas WHERE key = 'reset' RETURNING used") == [(2,)]
    db.execute("CALL sc_compact()")
    assert shown(db) == [(45, 0), (8, 0)]


def test_use_and_reservations_carry_over(old_db, upgrade):
    held = fill(old_db)
    db = upgrade(old_db)
    assert db.rows("SELECT DISTINCT time_zone FROM sc_quotas") == [("UTC",)]
    assert_carries_on(db, held)
    assert (refund(db, 40), left(db), left(db, time_zone="Asia/Tokyo")) == (40, 95, 100)
    assert db.rows("SELECT allowed FROM sc_slot_acquire('k', 1)") == [(True,)]
    assert db.rows("SELECT allowed FROM sc_throttle('k', 1, '1 s')") == [(True,)]


def test_a_session_takes_before_the_update_and_after(old_db, new_library):
    held = fill(old_db)
    db = new_library(old_db)
    assert_carries_on(db, held)
    held = reserve(db, 10)
    db.connect().execute("ALTER EXTENSION sharded_counter UPDATE")
    assert settle(db, held, 5)
    assert reserve(db, 10).remaining == 40


def test_what_was_used_in_the_last_period_counts_for_all_of_this_one(old_db, upgrade):
    """1.1 did not record when in a period it was used, so that may have been at the end."""
    origin = old_db.value("SELECT now()") - timedelta(hours=12)
    quota = {"period": "1 day", "origin": origin, "sliding": True}
    take(old_db, 80, **quota)
    old_db.execute("UPDATE sc_quota_buckets SET resets_at = origin")
    assert left(old_db, **quota) >= 60
    answer = take(upgrade(old_db), 21, **quota)
    assert answer[:2] == (False, 20)
    assert 11 * 3600 < answer.retry_after <= 12 * 3600


def test_functions_and_views_that_call_quotas_go_on_working(old_db, upgrade, new_server):
    old_db.execute(f"""
        CREATE FUNCTION hold(amount bigint) RETURNS bigint BEGIN ATOMIC
            SELECT remaining FROM sc_quota_reserve('k', 100, '{AGE}', amount, origin => '2020-1-1');
        END;
        CREATE VIEW peek AS SELECT remaining FROM sc_quota_take('j', 100, '{AGE}', 0)""")
    assert old_db.value("SELECT hold(10)") == 90
    take(old_db, 1, key="j")
    db = upgrade(old_db)
    copy = new_server(extension=False)
    copy.cluster.psql(db.run("pg_dump").stdout)
    for each in db, copy:
        assert each.rows("SELECT hold(10), remaining FROM peek") == [(80, 99)]


def test_a_view_keeps_its_quota_whatever_the_schema_and_the_style_of_dates(old_db, new_library):
    """China's CST would be read back as Chicago's."""
    old_db.execute(f"""
        DROP EXTENSION sharded_counter;
        CREATE SCHEMA "100%";
        CREATE EXTENSION sharded_counter SCHEMA "100%";
        CREATE VIEW use_one AS SELECT remaining FROM "100%".sc_quota_take('k', 100, '{AGE}');
        TABLE use_one""")
    db = new_library(old_db)
    db.cluster.psql("""SET DateStyle = SQL; SET TimeZone = 'Asia/Shanghai';
                       ALTER EXTENSION sharded_counter UPDATE""")
    assert db.value("TABLE use_one") == 98
