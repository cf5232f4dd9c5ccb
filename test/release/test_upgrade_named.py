"""Counters that a release made can be set, and moved to the edition in SQL."""

import pytest

from editions import run_file


def test_old_counters_can_be_set_and_moved(old_db, upgrade):
    old_db.execute("""
        CREATE TABLE t (k int PRIMARY KEY, n sc_count); SELECT sc_shard('t');
        INSERT INTO t VALUES (1, 1), (2, 2); SELECT sc_increment('a', 5)""")
    db = upgrade(old_db)
    assert db.value("SELECT sc_set('a', 7)") == 5
    db.execute("SELECT sc_set((1, 10)::t)")
    run_file(db, "from_extension.sql")
    db.execute("INSERT INTO t VALUES (2, 1)")
    assert db.rows("SELECT n, sc_total('a') FROM t ORDER BY k") == [(10, 7), (3, 7)]


@pytest.mark.parametrize("upgrade", ["update"], indirect=True)  # a dump has no such option
@pytest.mark.parametrize(("chosen", "expected"), [(None, 85), (60, 60)])
def test_buckets_get_a_fillfactor_unless_they_have_one(old_db, upgrade, chosen, expected):
    if chosen:
        old_db.execute(f"ALTER TABLE sc_buckets SET (fillfactor = {chosen})")
    options = upgrade(old_db).value("SELECT reloptions FROM pg_class WHERE relname = 'sc_buckets'")
    assert f"fillfactor={expected}" in options
