"""An error in the write at commit aborts the whole transaction, and nothing else."""

import pytest

from support import concurrently, raises_sqlstate

ENDINGS = ["COMMIT", "PREPARE TRANSACTION 'p'"]

# The index makes the write of key 2, and no other, wait for an advisory lock.
SETUP = """
CREATE FUNCTION gate(k integer) RETURNS integer IMMUTABLE LANGUAGE plpgsql AS $$
BEGIN
    IF k = 2 THEN PERFORM pg_advisory_xact_lock_shared(1); END IF;
    RETURN k;
END $$;
CREATE TABLE orders (id integer);
CREATE TABLE t (k integer PRIMARY KEY, n sc_count);
CREATE INDEX ON t (gate(k));
SELECT sc_shard('t')
"""
# Named counters are written first, so the error comes when half is done.
WORK = """BEGIN; INSERT INTO orders VALUES (1); SELECT sc_increment('a');
          INSERT INTO t VALUES (1, 1), (2, 1)"""


@pytest.fixture
def app(db):
    db.execute(SETUP)
    db.execute("CREATE ROLE app LOGIN SUPERUSER")  # only to set temp_file_limit
    return db.connect(user="app")


def assert_aborted_and_usable(db, app):
    state = """SELECT (SELECT count(*) FROM orders), sc_total('a'), (SELECT sum(n) FROM t),
                      (SELECT count(*) FROM pg_prepared_xacts WHERE database = current_database()),
                      (SELECT count(*) FROM pg_locks
                       WHERE pid = pg_backend_pid() AND locktype = 'advisory'),
                      current_user::text, current_setting('search_path'),
                      current_setting('enable_seqscan')"""
    session = ("app", '"$user", public', "on")
    assert app.rows(state) == [(0, 0, None, 0, 0, *session)]
    db.execute("SELECT pg_advisory_unlock_all()")
    app.execute(f"{WORK}; COMMIT")
    assert app.rows(state) == [(1, 1, 2, 0, 0, *session)]


@pytest.mark.parametrize("ending", ENDINGS)
def test_lock_timeout(db, app, ending):
    db.execute("SELECT pg_advisory_lock(1)")
    app.execute(f"{WORK}; SET LOCAL lock_timeout = 1")
    with raises_sqlstate("55P03"):
        app.execute(ending)
    assert_aborted_and_usable(db, app)


@pytest.mark.parametrize("ending", ENDINGS)
def test_cancel(db, app, ending):
    db.execute("SELECT pg_advisory_lock(1)")
    app.execute(WORK)

    def commit():
        with raises_sqlstate("57014"):
            app.execute(ending)

    def cancel(pid=app.info.backend_pid):
        db.wait_until_blocked(pid)
        db.execute("SELECT pg_cancel_backend(%s)", [pid])

    concurrently(commit, cancel)
    assert_aborted_and_usable(db, app)


@pytest.mark.parametrize("ending", ENDINGS)
def test_temp_file_limit(db, app, ending):
    """A batch of wide rows outgrows work_mem on its way to the table."""
    app.execute(WORK)
    app.execute("SELECT count(sc_increment(rpad('b' || i, 2000))) FROM generate_series(1, 40) i")
    app.execute("SET LOCAL work_mem = 64; SET LOCAL temp_file_limit = 0")
    with raises_sqlstate("53400"):
        app.execute(ending)
    assert_aborted_and_usable(db, app)


def test_statement_timeout_does_not_cover_the_commit(db, app):
    db.execute("SELECT pg_advisory_lock(1)")
    app.execute(f"{WORK}; SET LOCAL statement_timeout = '1s'")

    def release(pid=app.info.backend_pid):
        db.wait_until(
            "SELECT clock_timestamp() > query_start + '1.2s' AND query = 'COMMIT'"
            " FROM pg_stat_activity WHERE pid = %s",
            [pid],
        )
        db.execute("SELECT pg_advisory_unlock_all()")

    concurrently(lambda: app.execute("COMMIT"), release)
    assert db.value("SELECT sum(n) FROM t") == 2
