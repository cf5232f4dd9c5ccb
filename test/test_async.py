"""sc_increment_async: what a call promises, with and without preloading."""

import itertools
import random
from collections import Counter

import pytest

from async_support import (
    PRELOADED,
    flushed,
    locked,
    on_worker_write,
    start_worker,
    status,
    stored,
    terminate,
    workers,
)
from conftest import SETTINGS, TROUBLE
from harness import Cluster
from support import Database, concurrently, raises_sqlstate

MAX = 2**63 - 1
numbers = itertools.count(1)


@pytest.fixture(scope="module")
def preloaded_cluster(installation):
    settings = {**SETTINGS, **PRELOADED, "sharded_counter.async_memory": "1MB"}
    with Cluster(installation, settings) as cluster:
        cluster.start()
        cluster.psql("CREATE EXTENSION sharded_counter", "template1")
        yield cluster


@pytest.fixture
def fast(preloaded_cluster):
    """A fresh database on a server that preloads the library, with its worker running."""
    start = preloaded_cluster.logfile.stat().st_size
    name = f"async_{next(numbers)}"
    with Database(preloaded_cluster, "postgres") as admin:
        admin.execute(f"CREATE DATABASE {name}")
        with Database(preloaded_cluster, name) as database:
            database.log = lambda: preloaded_cluster.log(start)
            start_worker(database)
            flushed(database)
            yield database
        admin.drop_everything_but("postgres", "template0", "template1")
    assert not TROUBLE.search(preloaded_cluster.log(start))


@pytest.fixture(params=["fast", "db"], ids=["preloaded", "not_preloaded"])
def either(request):
    return request.getfixturevalue(request.param)


def test_a_call_takes_no_transaction_id_and_writes_nothing(fast):
    session = fast.connect(settings={"lock_timeout": "30s"})
    fast.wait_until("SELECT last_flush IS NOT NULL FROM sc_async_status")  # set after the commit
    before = status(fast, "last_flush"), status(fast, "fallbacks")
    with locked(fast):
        for delta in (1, 2, -10):
            session.execute("SELECT sc_increment_async('a', %s)", [delta])
        fast.execute("SELECT sc_increment_async('a'), sc_increment_async('b', 0)")
        assert stored(fast) == {}
        assert fast.rows(
            "SELECT active, pending_keys, oldest_pending > '0', last_flush, fallbacks, errors"
            " FROM sc_async_status"
        ) == [(True, 2, True, *before, 0)]
    assert flushed(fast) == {"a": -6, "b": 0}
    assert status(fast, "oldest_pending") is None
    fast.wait_until("SELECT last_flush > %s FROM sc_async_status", [before[0]])

    calls = 200
    first = session.value("SELECT pg_current_xact_id()::text::bigint")
    with locked(fast):
        for _ in range(calls):
            session.execute("SELECT sc_increment_async('c')")
        # Autovacuum may take a few.
        assert session.value("SELECT pg_current_xact_id()::text::bigint") - first < calls / 2


def test_without_preloading_it_is_an_ordinary_increment(db):
    db.execute("SELECT sc_increment_async('a', 2)")
    assert stored(db) == {"a": 2}
    assert db.rows("TABLE sc_async_status") == [(False, 0, None, None, None, 0)]


def test_last_seen_is_the_callers_time(fast):
    with locked(fast):
        fast.execute("SELECT sc_increment_async('a')")
        ((began, _),) = fast.rows("SELECT now(), sc_increment_async('a')")
    flushed(fast)
    assert fast.value("SELECT last_seen FROM sc_counters WHERE key = 'a'") == began


def test_calls_are_checked_as_sc_increment_is(either):
    either.execute("CREATE ROLE app LOGIN; GRANT SELECT ON sc_counters TO app")
    app = either.connect(user="app")
    reader = either.connect(settings={"default_transaction_read_only": "on"})
    session = either.connect()

    def check(connection, sqlstate, arguments):
        messages = []
        for function in ("sc_increment", "sc_increment_async"):
            with connection.transaction(force_rollback=True), raises_sqlstate(sqlstate) as caught:
                connection.execute(f"SELECT {function}({arguments})")
            messages.append(str(caught.value).replace(function, "f"))
        assert messages[0] == messages[1]

    session.execute("SELECT sc_increment_async(repeat('k', 2000))")
    check(session, "22004", "NULL")
    check(session, "22004", "'a', NULL")
    check(session, "54000", "repeat('k', 2001)")
    check(reader, "25006", "'a'")
    check(app, "42501", "'a'")
    either.execute("GRANT INSERT ON sc_counters TO app")
    app.execute("SELECT sc_increment_async('granted')")
    either.execute("REVOKE INSERT ON sc_counters FROM app")
    check(app, "42501", "'a'")

    session.execute("SELECT sc_increment_async('granted')")
    either.execute("ALTER TABLE sc_buckets ADD CHECK (key <> 'bad')")
    session.execute("SELECT sc_increment_async('granted')")
    check(session, "23514", "'bad'")
    assert flushed(either) == {"k" * 2000: 1, "granted": 3}


def test_random_savepoints(either):
    """Some transactions outgrow the batch, so both ways of counting meet in them."""
    chance = random.Random(1)
    expected = Counter()
    for _ in range(30):
        levels, script = [Counter()], ["BEGIN"]
        for _ in range(60):
            step = chance.random()
            if step < 0.5:
                keys = chance.choices([1, 4, 700], [30, 10, 1])[0]
                start, delta = chance.randrange(keys + 3), chance.randrange(-5, 50)
                script.append(
                    f"SELECT count(sc_increment_async(repeat('k', i % 7) || i, {delta}))"
                    f" FROM generate_series({start}, {start + keys - 1}) i"
                )
                levels[-1].update(
                    {f"{'k' * (i % 7)}{i}": delta for i in range(start, start + keys)}
                )
            elif step < 0.7:
                script.append(f"SAVEPOINT s{len(levels)}")
                levels.append(Counter())
            elif len(levels) > 1:
                depth = chance.randrange(1, len(levels))
                levels, inner = levels[:depth], levels[depth:]
                if step < 0.85:
                    script.append(f"RELEASE s{depth}")
                    for level in inner:
                        levels[-1].update(level)
                else:
                    script.append(f"ROLLBACK TO s{depth}")
                    levels.append(Counter())
        commits = chance.random() < 0.8
        either.execute(";".join([*script, "COMMIT" if commits else "ROLLBACK"]))
        for level in levels if commits else []:
            expected.update(level)
    assert flushed(either) == dict(expected)


def test_many_calls_and_subtransactions_stay_asynchronous(fast):
    fallbacks = status(fast, "fallbacks")
    fast.execute("SELECT count(sc_increment_async('n' || i % 2)) FROM generate_series(1, 50000) i")
    fast.execute("""
        DO $$ BEGIN FOR i IN 1..3000 LOOP
            BEGIN
                PERFORM sc_increment_async('block'), 1 / (i % 3);
            EXCEPTION WHEN division_by_zero THEN NULL;
            END;
        END LOOP; END $$
    """)
    assert flushed(fast) == {"n0": 25000, "n1": 25000, "block": 2000}
    assert status(fast, "fallbacks") == fallbacks


@pytest.mark.parametrize(("width", "keys", "kept"), [(4, 3000, 1024), (1020, 100, 64)])
def test_what_a_transaction_cannot_hold_is_durable(fast, width, keys, kept):
    fallbacks = status(fast, "fallbacks")
    fast.execute(
        "SELECT sc_increment_async(lpad(i::text, %s), i) FROM generate_series(1, %s) i",
        [width, keys],
    )
    assert flushed(fast) == {str(i).rjust(width): i for i in range(1, keys + 1)}
    assert status(fast, "fallbacks") - fallbacks == keys - kept


def test_prepared_transactions_are_durable(either):
    for name in ("kept", "undone"):
        either.execute(f"BEGIN; SELECT sc_increment_async('{name}'); PREPARE TRANSACTION '{name}'")
    assert flushed(either) == {}
    either.execute("COMMIT PREPARED 'kept'")
    either.execute("ROLLBACK PREPARED 'undone'")
    assert stored(either) == {"kept": 1}


def test_the_fallback_keeps_the_rights_and_state_of_the_call(fast):
    fast.execute("""
        CREATE ROLE app LOGIN;
        CREATE FUNCTION hit() RETURNS void SECURITY DEFINER RETURN sc_increment_async('a')
    """)
    app = fast.connect(user="app")
    app.execute("BEGIN; SELECT hit(); SET TRANSACTION READ ONLY; PREPARE TRANSACTION 'p'")
    app.execute("COMMIT PREPARED 'p'")
    assert stored(fast) == {"a": 1}


def test_a_serialization_failure_at_commit_publishes_nothing(fast):
    fast.execute("CREATE TABLE t (n int)")
    winner, loser = (fast.connect(level="serializable") for _ in range(2))
    for session, key in ((winner, "won"), (loser, "lost")):
        session.execute("BEGIN; SELECT count(*) FROM t")
        session.execute("SELECT sc_increment_async(%s)", [key])
    for session in (winner, loser):
        session.execute("INSERT INTO t VALUES (1)")
    winner.execute("COMMIT")
    with raises_sqlstate("40001"):
        loser.execute("COMMIT")
    assert flushed(fast) == {"won": 1}


def test_a_later_error_in_the_commit_publishes_nothing(fast):
    fast.execute("SELECT sc_increment('full', %s)", [MAX])
    session = fast.connect(settings={"sharded_counter.buckets": 1})
    session.execute("BEGIN; SELECT sc_increment_async('lost'), sc_increment('full')")
    with raises_sqlstate("22003"):
        session.execute("COMMIT")
    session.execute("SELECT sc_increment_async('next')")
    assert flushed(fast) == {"full": MAX, "next": 1}
    # The worker would not leave a reservation behind.
    assert fast.value("SELECT pg_terminate_backend(%s, 60000)", workers(fast))


def test_deferred_triggers_count(either):
    either.execute("""
        CREATE TABLE t (n int);
        CREATE FUNCTION hit() RETURNS trigger LANGUAGE plpgsql
            AS $$ BEGIN PERFORM sc_increment_async('a', NEW.n); RETURN NULL; END $$;
        CREATE CONSTRAINT TRIGGER hit AFTER INSERT ON t INITIALLY DEFERRED
            FOR EACH ROW EXECUTE FUNCTION hit();
        INSERT INTO t VALUES (2), (3)
    """)
    assert flushed(either) == {"a": 5}


def test_concurrent_callers_and_resets_lose_nothing(fast):
    def count(session):
        for i in range(60):
            session.execute("SELECT sc_increment_async('hot'), sc_increment_async(%s)", [f"{i}"])
        return 0

    def reset(session):
        return sum(session.value("SELECT sc_reset('hot')") for _ in range(40))

    jobs = [(job, fast.connect()) for job in [reset, *[count] * 18]]
    removed = sum(concurrently(*(lambda j=job, s=session: j(s) for job, session in jobs)))
    totals = flushed(fast)
    assert removed + totals.pop("hot", 0) == 18 * 60
    assert totals == {str(i): 18 for i in range(60)}


@pytest.mark.parametrize("relation", ["sc_buckets", "sc_counters"])
def test_calls_do_not_wait_for_a_locked_table(fast, relation):
    fast.execute("CREATE ROLE app LOGIN")
    with locked(fast, "ACCESS EXCLUSIVE", relation):
        newcomer = fast.connect(settings={"lock_timeout": "30s"})
        newcomer.execute("SELECT sc_increment_async('a', 2)")
        fast.execute("SELECT sc_increment_async('a', 3)")
        with raises_sqlstate("42501"):
            fast.connect(user="app").execute("SELECT sc_increment_async('a')")
        assert status(fast, "pending_keys") == 1
    assert flushed(fast) == {"a": 5}
    assert status(fast, "errors") == 0


@pytest.mark.parametrize(
    "removal", ["SELECT sc_reset('a')", "DELETE FROM sc_counters", "TRUNCATE sc_buckets"]
)
def test_removals_leave_what_is_not_yet_written(fast, removal):
    fast.execute("SELECT sc_increment('a', 100)")
    with locked(fast) as holder:
        fast.execute("SELECT sc_increment_async('a', 1)")
        holder.execute("SELECT sc_increment_async('a', 2)")
        holder.execute(removal)
    assert flushed(fast) == {"a": 3}


def test_full_memory_falls_back_and_comes_free_again(fast):
    with locked(fast) as holder:
        caller = fast.connect(settings={"lock_timeout": "1ms"})
        call = "SELECT sc_increment_async(rpad(i::text, 1000)) FROM generate_series(%s::int, %s) i"
        with raises_sqlstate("55P03"):
            for start in range(0, 2000, 50):
                caller.execute(call, [start, start + 49])
        assert 0 < start == status(fast, "pending_keys")
        fallbacks = status(fast, "fallbacks")
        holder.execute(call, [start, start + 49])
    assert status(fast, "fallbacks") > fallbacks
    assert flushed(fast) == {str(i).ljust(1000): 1 for i in range(start + 50)}

    fast.execute("SELECT sc_increment_async('')")
    flushed(fast)  # the worker frees keys after it has written them
    with locked(fast):
        caller.execute(call, [0, 49])


def test_an_overflowing_key_holds_up_no_other(fast):
    fast.execute(
        "INSERT INTO sc_buckets SELECT 'it''s full', b, %s FROM generate_series(0, 63) b", [MAX]
    )
    fast.execute(
        "SELECT sc_increment_async(CASE i WHEN 40 THEN 'it''s full' ELSE i::text END, i)"
        " FROM generate_series(1, 100) i"
    )
    fast.wait_until("SELECT pending_keys = 0 FROM sc_async_status")
    removed = fast.rows("DELETE FROM sc_buckets WHERE key = 'it''s full' RETURNING total")
    assert removed == [(MAX,)] * 64
    assert stored(fast) == {str(i): i for i in range(1, 101) if i != 40}
    assert status(fast, "errors") == 1
    assert "dropped asynchronous increments of 40 for key 'it''s full'" in fast.log()


def refuse(db, condition, sqlstate):
    """Gives sc_buckets an index whose expression fails."""
    db.execute(f"""
        CREATE OR REPLACE FUNCTION vet(key text) RETURNS text IMMUTABLE LANGUAGE plpgsql AS $$
        BEGIN
            IF {condition} THEN RAISE 'refused' USING ERRCODE = '{sqlstate}'; END IF;
            RETURN key;
        END $$""")
    db.execute("CREATE INDEX IF NOT EXISTS vetted ON sc_buckets (vet(key))")


HUNDRED_KEYS = "SELECT sc_increment_async(i::text, i) FROM generate_series(1, 100) i"
ALL_BUT_SEVENS = {str(i): i for i in range(1, 101) if "7" not in str(i)}


@pytest.mark.parametrize("sqlstate", ["42601", "22P02", "XX000", "42501", "ZZ999"])
@pytest.mark.parametrize("empty_key_too", [False, True])
def test_a_key_that_is_refused_costs_that_key_alone(fast, sqlstate, empty_key_too):
    flushed(fast)
    fast.execute("TRUNCATE sc_buckets")
    refuse(fast, f"key ~ '7' OR key = '' AND {empty_key_too}", sqlstate)
    fast.execute("SELECT sc_increment_async('7 first')")
    fast.wait_until("SELECT errors > 0 FROM sc_async_status")
    fast.execute(HUNDRED_KEYS)
    assert flushed(fast) == ALL_BUT_SEVENS
    assert fast.log().count("dropped asynchronous increments") == 20


@pytest.mark.parametrize("sqlstate", ["53100", "55P03", "40001", "57014", "58030", "XX001"])
def test_a_key_whose_failure_may_pass_waits_alone(fast, sqlstate):
    refuse(fast, "key ~ '7'", sqlstate)
    fast.execute(HUNDRED_KEYS)
    fast.wait_until("SELECT pending_keys = 19 FROM sc_async_status")
    assert stored(fast) == ALL_BUT_SEVENS
    fast.execute("SELECT sc_increment_async('1', 1000)")
    fast.wait_until("SELECT sc_total('1') = 1001")
    refuse(fast, "false", sqlstate)
    assert flushed(fast) == {str(i): i for i in range(2, 101)} | {"1": 1001}


@pytest.mark.parametrize("sqlstate", ["P0001", "22012", "23514"])
def test_an_error_for_every_new_key_is_blamed_on_none(fast, sqlstate):
    """The update of a stored key evaluates no index, and so proves nothing."""
    fast.execute("SELECT sc_increment_async('stored')")
    flushed(fast)
    refuse(fast, "false", sqlstate)
    refuse(fast, "true", sqlstate)
    fast.execute(f"SELECT sc_increment_async('stored'); {HUNDRED_KEYS}")
    fast.wait_until("SELECT errors >= 2 FROM sc_async_status")
    refuse(fast, "false", sqlstate)
    assert flushed(fast) == {str(i): i for i in range(1, 101)} | {"stored": 2}


def test_an_error_for_every_stored_key_is_blamed_on_none(fast):
    fast.execute(HUNDRED_KEYS)
    flushed(fast)
    fast.execute("CREATE PUBLICATION refuses_updates FOR TABLE sc_buckets (key, total)")
    fast.execute(HUNDRED_KEYS)
    fast.wait_until("SELECT errors >= 2 FROM sc_async_status")
    fast.execute("DROP PUBLICATION refuses_updates")
    assert flushed(fast) == {str(i): 2 * i for i in range(1, 101)}


def test_waiting_amounts_never_wrap(fast):
    session = fast.connect(settings={"lock_timeout": "1ms"})
    with locked(fast):
        session.execute("SELECT sc_increment_async('a', %s)", [MAX])
        with raises_sqlstate("55P03"):  # it took the durable path
            session.execute("SELECT sc_increment_async('a')")
        with raises_sqlstate("55P03"):
            session.execute("SELECT sc_increment_async('b', %s), sc_increment_async('b')", [MAX])
    assert flushed(fast) == {"a": MAX}


def test_a_failed_flush_is_repeated_once(fast):
    fast.execute("CREATE SEQUENCE checks; GRANT ALL ON checks TO PUBLIC")
    # 100 keys are checked when collected, and again when written.
    on_worker_write(fast, "IF nextval('public.checks') = 180 THEN RAISE disk_full; END IF")
    fast.execute("SELECT sc_increment_async(i::text, i) FROM generate_series(1, 100) i")
    fast.wait_until("SELECT errors = 1 FROM sc_async_status")
    fast.execute("SELECT sc_increment_async('1', 1000)")
    assert flushed(fast) == {str(i): i for i in range(2, 101)} | {"1": 1001}
    assert "could not write asynchronous increments: disk_full" in fast.log()


def test_attached_code_runs_as_the_tables_owner(fast):
    on_worker_write(fast, "RAISE LOG 'checked by %', current_user")
    fast.execute("SELECT sc_increment_async('a')")
    assert flushed(fast) == {"a": 1}
    lines = [line for line in fast.log().splitlines() if "LOG:  checked by" in line]
    assert {line.split()[-1] for line in lines} == {"pg_database_owner"}


def test_counts_for_a_dropped_extension_never_reach_a_new_one(fast):
    (old_worker,) = workers(fast)
    late, prepared = fast.connect(), fast.connect()
    for session in (late, prepared):
        while True:  # a call locks the table only after an invalidation
            session.execute("BEGIN; SELECT sc_increment_async('open')")
            if not session.value(
                "SELECT count(*) FROM pg_locks"
                " WHERE pid = pg_backend_pid() AND relation = 'sc_buckets'::regclass"
            ):
                break
            session.execute("ROLLBACK")
    with locked(fast) as holder:
        fast.execute("SELECT sc_increment_async('queued')")
        holder.execute("""
            SELECT sc_increment_async('own');
            DROP EXTENSION sharded_counter;
            CREATE EXTENSION sharded_counter;
            SELECT sc_increment_async('new')
        """)
    late.execute("COMMIT")
    prepared.execute("PREPARE TRANSACTION 'p'")
    prepared.execute("COMMIT PREPARED 'p'")
    late.execute("SELECT sc_increment_async('new')")
    terminate(fast, old_worker)
    assert flushed(fast) == {"new": 2}


def test_a_drop_that_is_rolled_back_loses_nothing(fast):
    with locked(fast) as holder:
        fast.execute("SELECT sc_increment_async('a')")
        holder.execute("""
            SELECT sc_increment_async('a', 2);
            SAVEPOINT s;
            DROP EXTENSION sharded_counter;
            CREATE EXTENSION sharded_counter;
            SELECT sc_increment_async('a', 100);
            ROLLBACK TO s;
            SELECT sc_increment_async('a', 4)
        """)
    assert flushed(fast) == {"a": 7}


def test_counting_in_the_transaction_that_creates_the_extension(fast):
    fast.execute("DROP EXTENSION sharded_counter; CREATE SCHEMA s")
    for end, delta in (("ROLLBACK", 100), ("COMMIT", 1)):
        fast.execute(
            "BEGIN; CREATE EXTENSION sharded_counter SCHEMA s;"
            f"SELECT s.sc_increment_async('a', {delta}); {end}"
        )
    fast.execute("SET search_path = s")
    assert flushed(fast) == {"a": 1}


def test_who_sees_the_status(fast):
    fast.execute("""
        CREATE ROLE writer LOGIN; GRANT INSERT ON sc_counters TO writer;
        CREATE ROLE reader LOGIN; GRANT SELECT ON sc_counters TO reader;
        CREATE ROLE monitor LOGIN IN ROLE pg_monitor
    """)
    for source in ("sc_async_status", "_sc_async_status()"):
        assert [
            fast.connect(user=user).value(f"SELECT count(*) FROM {source}")
            for user in ("writer", "reader", "monitor")
        ] == [0, 1, 1]
