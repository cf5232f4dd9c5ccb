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


@pytest.mark.parametrize("revoked", ["SELECT", "INSERT", "UPDATE"])
def test_an_owner_without_privileges_fails_at_the_call(owner, revoked):
    owner.execute("CREATE TABLE m (k int PRIMARY KEY, n sc_count); SELECT sc_shard('m')")
    owner.execute(f"REVOKE {revoked} ON m_buckets FROM owner")
    with raises_sqlstate("42501") as caught:
        owner.execute("BEGIN; INSERT INTO m VALUES (1, 1)")
    owner.execute(f"ROLLBACK; {caught.value.diag.message_hint.removeprefix('Run: ')}")
    owner.execute("INSERT INTO m VALUES (1, 1)")


@pytest.fixture
def linked(db, need_extension):
    """A foreign table whose server is this same one, and a counter that is full."""
    need_extension("postgres_fdw")
    db.execute(f"""
        CREATE EXTENSION postgres_fdw; CREATE TABLE ledger (a int);
        CREATE SERVER self FOREIGN DATA WRAPPER postgres_fdw
            OPTIONS (host '{db.cluster.directory}', dbname '{db.name}');
        CREATE USER MAPPING FOR CURRENT_USER SERVER self OPTIONS (user 'postgres');
        CREATE TABLE parent (a int) PARTITION BY LIST (a);
        CREATE FOREIGN TABLE remote PARTITION OF parent DEFAULT
            SERVER self OPTIONS (table_name 'ledger');
        CREATE TABLE deferred (a int);
        CREATE FUNCTION forward() RETURNS trigger LANGUAGE plpgsql
            AS 'BEGIN INSERT INTO remote VALUES (1); RETURN NULL; END';
        CREATE CONSTRAINT TRIGGER forward AFTER INSERT ON deferred INITIALLY DEFERRED
            FOR EACH ROW EXECUTE FUNCTION forward();
        SELECT sc_increment('full', {2**63 - 1})
    """)
    return db


@pytest.mark.parametrize(
    "write",
    [
        "INSERT INTO remote VALUES (1)",
        "INSERT INTO parent VALUES (1)",
        "COPY remote FROM PROGRAM 'echo 1'",
        "INSERT INTO deferred VALUES (1)",
    ],
)
def test_a_foreign_server_does_not_commit_first(linked, write):
    session = linked.connect(settings={"sharded_counter.buckets": 1})
    for first, second in ((write, "SELECT"), ("SELECT", write)):
        with raises_sqlstate("22003"):
            session.execute(f"SELECT sc_total('a'); {first}; SELECT sc_increment('full'); {second}")
    session.execute(f"SELECT sc_increment('a'); {write}")
    assert linked.rows("SELECT count(*), sc_total('a') FROM ledger") == [(1, 1)]


def test_the_library_is_first_loaded_by_a_copy(linked):
    linked.execute("""
        CREATE TABLE near PARTITION OF parent FOR VALUES IN (1);
        CREATE FUNCTION hit() RETURNS trigger LANGUAGE plpgsql
            AS $$BEGIN PERFORM sc_increment('full'); RETURN NEW; END$$;
        CREATE TRIGGER hit BEFORE INSERT ON near FOR EACH ROW EXECUTE FUNCTION hit()
    """)
    with raises_sqlstate("22003"):
        linked.connect().execute("COPY parent FROM PROGRAM 'seq 2'")
    assert linked.rows("TABLE ledger") == []


@pytest.mark.parametrize(
    "use", ["PERFORM FROM public.remote", "INSERT INTO public.parent VALUES (1)"]
)
@pytest.mark.parametrize("before", ["", "COPY (SELECT) TO '/dev/null'", "EXPLAIN TABLE remote"])
def test_a_merge_function_cannot_be_a_wrappers_first_user(linked, use, before):
    linked.execute(f"""
        CREATE DOMAIN tally AS int;
        CREATE FUNCTION add(a tally, b tally) RETURNS tally STRICT LANGUAGE plpgsql
            AS 'BEGIN {use}; RETURN a + b; END';
        CREATE AGGREGATE sc_merge(tally) (sfunc = add, stype = tally);
        CREATE TABLE m (k int PRIMARY KEY, n tally); SELECT sc_shard('m');
        INSERT INTO m VALUES (1, 1); SET sharded_counter.buckets = 1
    """)
    for estimate in ("ADD use_remote_estimate 'false'", "SET use_remote_estimate 'true'"):
        linked.execute(f"ALTER SERVER self OPTIONS ({estimate})")
        with raises_sqlstate("0A000", "cannot begin to use foreign table"):
            linked.execute(f"{before}; INSERT INTO m VALUES (1, 1)")
    linked.execute("SELECT count(*) FROM remote")
    linked.execute("INSERT INTO m VALUES (1, 1)")
    assert linked.value("SELECT n FROM m") == 2
