"""A cold key is one row, a hot key widens by itself, and sc_compact brings it back to one."""

import time

from support import concurrently, pgbench

ROWS = "SELECT count(*) FROM sc_buckets"


def test_a_key_written_now_and_then_stays_one_row(db, level):
    writers = [db.connect(level=level) for _ in range(3)]
    for turn in range(9):
        writers[turn % 3].execute("SELECT sc_increment('cold')")
        time.sleep(0.05)
    assert db.rows("SELECT total FROM sc_buckets") == [(9,)]


def test_one_client_in_a_tight_loop_needs_one_row(db):
    db.execute("""
        DO $$ BEGIN FOR i IN 1..3000 LOOP PERFORM sc_increment('hot'); COMMIT; END LOOP; END $$
    """)
    assert db.rows("SELECT count(*), sum(total) FROM sc_buckets") == [(1, 3000)]


def test_the_clock_spreads_a_busy_key_and_then_it_narrows(db):
    writer = db.connect(settings={"sharded_counter.buckets": 8})
    for n in range(8):
        writer.execute(f"BEGIN; SELECT sc_increment('hot'); PREPARE TRANSACTION '{n}'")
    for n in range(8):
        db.execute(f"COMMIT PREPARED '{n}'")
    assert db.value("SELECT array_agg(bucket ORDER BY bucket) FROM sc_buckets") == list(range(8))

    def buckets_written(times):
        before = set(db.rows("SELECT bucket, total FROM sc_buckets"))
        loop = f"FOR i IN 1..{times} LOOP PERFORM sc_increment('hot'); COMMIT; END LOOP"
        writer.execute(f"DO $$ BEGIN {loop}; END $$")
        return len(set(db.rows("SELECT bucket, total FROM sc_buckets")) - before)

    assert buckets_written(500) > 2
    assert buckets_written(500) == 1


def test_a_transaction_writes_each_key_once(db):
    with db.connect() as writer, writer.transaction():
        writer.execute("SELECT count(sc_increment('hot')) FROM generate_series(1, 100000)")
    assert db.rows("SELECT ctid::text, total FROM sc_buckets") == [("(0,1)", 100_000)]


def test_repeated_bulk_loads_keep_one_row_a_key(db, level):
    writer = db.connect(level=level)
    for _ in range(4):
        writer.execute("SELECT count(sc_increment(i::text)) FROM generate_series(1, 5000) AS i")
    assert db.rows("SELECT total, count(*) FROM sc_buckets GROUP BY total") == [(4, 5000)]


def test_compaction_narrows_a_hot_key(db):
    script = "SELECT sc_increment('hot');"
    committed = pgbench(db, script, clients=16, transactions=200, until=lambda: db.value(ROWS) > 1)
    db.execute("CALL sc_compact()")
    assert db.rows("SELECT total FROM sc_buckets") == [(committed,)]


def test_a_long_compaction_reports_progress(db):
    db.execute("INSERT INTO sc_buckets SELECT 'k', b, 1, now() FROM generate_series(0, 1) AS b")
    compactor, holder = db.connect(), db.connect()
    notices = []
    compactor.add_notice_handler(lambda notice: notices.append(notice.message_primary))
    holder.execute("BEGIN; LOCK sc_buckets IN SHARE MODE")
    pid = compactor.info.backend_pid

    def hold_it_up():
        db.wait_until_blocked(pid)
        time.sleep(2.1)  # past the interval between reports
        holder.execute("COMMIT")

    concurrently(hold_it_up, lambda: compactor.execute("CALL sc_compact()"))
    assert notices == ["compacting public.sc_buckets: 1 of 1 keys done"]
