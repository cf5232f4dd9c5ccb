"""Large transactions take bounded memory and locks, and stay exact once they spill."""

import pytest

from support import raises_sqlstate

KEYS = 40_000  # several times what fits in SMALL_MEMORY
SMALL_MEMORY = {"maintenance_work_mem": "1MB"}
HISTOGRAM = "SELECT total, count(*) FROM sc_counters GROUP BY total ORDER BY total"


def add_to_all(connection, delta, keys=KEYS):
    connection.execute(
        "SELECT count(sc_increment(i::text, %s)) FROM generate_series(1, %s) AS i", [delta, keys]
    )


def temporary_files(db):
    return db.value("SELECT count(*) FROM pg_ls_tmpdir()")


@pytest.fixture
def spilled(db):
    """A connection whose open transaction has added 1 to every key, and spilled."""
    connection = db.connect(settings=SMALL_MEMORY)
    connection.execute("BEGIN")
    add_to_all(connection, 1)
    assert temporary_files(db) > 0
    return connection


def test_a_million_keys_with_default_settings(db):
    writer = db.connect()
    writer.execute("BEGIN")
    # In the select list, generate_series() keeps no rows of its own.
    writer.execute(
        "SELECT count(sc_increment(i::text)) FROM (SELECT generate_series(1, 1000000)) AS s (i)"
    )
    writer.execute("PREPARE TRANSACTION 'million'")  # keeps the locks for counting
    assert db.value("SELECT count(*) FROM pg_locks WHERE pid IS NULL") < 20
    db.execute("COMMIT PREPARED 'million'")
    assert db.rows("SELECT count(*), min(total), max(total) FROM sc_buckets") == [(10**6, 1, 1)]


def test_memory_does_not_grow_with_the_keys(db):
    writer = db.connect(settings=SMALL_MEMORY)
    used = "SELECT sum(total_bytes) FROM pg_backend_memory_contexts"
    writer.execute("BEGIN")
    add_to_all(writer, 1, 1000)
    before = writer.value(used)
    add_to_all(writer, 1, 400_000)
    assert writer.value(used) - before < 4 * 2**20


@pytest.mark.parametrize("way", ["copy", "inserts", "exception_blocks"])
def test_many_rows_through_a_trigger(db, way):
    rows = 20_000
    db.execute("""
        CREATE TABLE events (n int);
        CREATE FUNCTION count_event() RETURNS trigger LANGUAGE plpgsql
            AS $$ BEGIN PERFORM sc_increment('events', NEW.n); RETURN NULL; END $$;
        CREATE TRIGGER count AFTER INSERT ON events FOR EACH ROW EXECUTE FUNCTION count_event();
    """)
    body = "INSERT INTO events VALUES (i);"
    db.execute(
        {
            "copy": f"COPY events FROM PROGRAM 'seq {rows}'",
            "inserts": f"DO $$ BEGIN FOR i IN 1..{rows} LOOP {body} END LOOP; END $$",
            "exception_blocks": f"""
                DO $$ BEGIN FOR i IN 1..{rows} LOOP
                    BEGIN {body} EXCEPTION WHEN division_by_zero THEN END;
                END LOOP; END $$""",
        }[way]
    )
    # One version of one row: the work did not pile up behind the calls.
    assert db.rows("SELECT ctid::text, total FROM sc_buckets") == [("(0,1)", sum(range(rows + 1)))]


def test_spilled_increments_are_read_and_stored(db, spilled):
    add_to_all(db, 100, keys=10)
    add_to_all(spilled, 10, keys=KEYS // 2)
    expected = [(1, KEYS // 2), (11, KEYS // 2 - 10), (111, 10)]
    assert spilled.rows(HISTOGRAM) == expected
    assert spilled.rows("SELECT sc_total('1'), sc_total('11'), sc_total('0')") == [(111, 11, 0)]
    assert spilled.rows(
        "SELECT key, total FROM sc_counters WHERE key <= '20001' ORDER BY key DESC LIMIT 2"
    ) == [("20001", 1), ("20000", 11)]
    spilled.execute("COMMIT")
    assert db.rows(HISTOGRAM) == expected
    assert temporary_files(db) == 0


def test_rollback_discards_the_spill(db, spilled):
    spilled.execute("ROLLBACK")
    assert temporary_files(db) == 0
    spilled.execute("SELECT sc_increment('1', 5)")
    assert db.rows(HISTOGRAM) == [(5, 1)]


def test_savepoints_over_a_spill(db, spilled):
    spilled.execute("SAVEPOINT outer_one")
    add_to_all(spilled, 10)
    spilled.execute("SAVEPOINT inner_one")
    add_to_all(spilled, 100, keys=2 * KEYS)
    spilled.execute("RELEASE inner_one")
    assert spilled.rows(HISTOGRAM) == [(100, KEYS), (111, KEYS)]
    spilled.execute("ROLLBACK TO outer_one")
    assert spilled.rows(HISTOGRAM) == [(1, KEYS)]
    add_to_all(spilled, 1000)
    spilled.execute("COMMIT")
    assert db.rows(HISTOGRAM) == [(1001, KEYS)]


def test_the_first_spill_is_inside_a_savepoint_that_fails(db):
    writer = db.connect(settings=SMALL_MEMORY)
    writer.execute("BEGIN")
    add_to_all(writer, 1, keys=100)
    writer.execute("SAVEPOINT s")
    with raises_sqlstate("22004"):
        writer.execute(
            f"SELECT sc_increment(nullif(i, {KEYS})::text) FROM generate_series(1, {KEYS}) i"
        )
    writer.execute("ROLLBACK TO s")
    writer.execute("COMMIT")
    assert db.rows(HISTOGRAM) == [(1, 100)]


def test_a_spill_across_many_exception_blocks(db):
    db.connect(settings=SMALL_MEMORY).execute(f"""
        DO $$ BEGIN FOR i IN 1..{KEYS} LOOP
            BEGIN
                PERFORM sc_increment(i::text), sc_increment('all');
                PERFORM 1 / (i % 4);
            EXCEPTION WHEN division_by_zero THEN END;
        END LOOP; END $$
    """)
    kept = KEYS * 3 // 4
    assert db.rows(HISTOGRAM) == [(1, kept), (kept, 1)]


def test_resets_over_a_spill(db, spilled):
    add_to_all(db, 100, keys=2)
    assert spilled.value("SELECT sc_reset('1')") == 101
    spilled.execute("SAVEPOINT s")
    assert spilled.value("SELECT sc_reset('2')") == 101
    add_to_all(spilled, 10)  # so that the resets spill in their turn
    assert spilled.rows(HISTOGRAM) == [(10, 2), (11, KEYS - 2)]
    spilled.execute("ROLLBACK TO s")
    assert spilled.rows("""
        WITH removed AS (DELETE FROM sc_counters WHERE key LIKE '%00' RETURNING total)
        SELECT count(*), sum(total) FROM removed
    """) == [(KEYS // 100, KEYS // 100)]
    spilled.execute("COMMIT")
    assert db.rows(HISTOGRAM) == [(1, KEYS - KEYS // 100 - 2), (101, 1)]


def test_truncate_over_a_spill(db, spilled):
    spilled.execute("SAVEPOINT s; TRUNCATE sc_buckets")
    assert spilled.rows(HISTOGRAM) == []
    spilled.execute("ROLLBACK TO s")
    assert spilled.rows(HISTOGRAM) == [(1, KEYS)]
    spilled.execute("TRUNCATE sc_buckets; SELECT sc_increment('1', 7); COMMIT")
    assert db.rows(HISTOGRAM) == [(7, 1)]


def test_a_statement_does_not_rescan_what_it_spills(db, spilled):
    spilled.execute("INSERT INTO sc_counters (key, total) SELECT key || '+', 2 FROM sc_counters")
    spilled.execute("INSERT INTO sc_counters (key, total) SELECT key, total FROM sc_counters")
    spilled.execute("COMMIT")
    assert db.rows(HISTOGRAM) == [(2, KEYS), (4, KEYS)]


def test_a_cursor_is_unmoved_by_later_spills(spilled):
    spilled.execute("DECLARE c CURSOR FOR SELECT key, total FROM sc_counters ORDER BY key")
    rows = spilled.rows("FETCH 100 FROM c")
    add_to_all(spilled, 10, keys=2 * KEYS)
    rows += spilled.rows("FETCH ALL FROM c")
    assert rows == sorted((str(key), 1) for key in range(1, KEYS + 1))


def test_overflow_between_spilled_increments_does_not_wrap(db, spilled):
    with raises_sqlstate("22003"):
        spilled.execute(f"SELECT sc_increment('1', {2**63 - 1})")
        spilled.execute("COMMIT")
    assert db.rows(HISTOGRAM) == []
