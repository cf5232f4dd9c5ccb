"""Connections, and a few helpers that tests of every kind of counter need."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import partial

import psycopg
import pytest
from psycopg import sql

LEVELS = ("read committed", "repeatable read", "serializable")


class Connection(psycopg.Connection):
    """In autocommit, so that tests spell out BEGIN and COMMIT."""

    def rows(self, query, params=None):
        return self.execute(query, params).fetchall()

    def value(self, query, params=None):
        ((value,),) = self.rows(query, params)
        return value


class Database:
    """One database of a cluster.  Closes, on exit, the connections made through it.

    execute(), rows() and value() use a superuser connection of its own.
    """

    def __init__(self, cluster, name):
        self.cluster = cluster
        self.name = name
        self._connections = []
        self._own = None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.disconnect()

    def disconnect(self):
        """Close every connection, as is needed after the server restarts."""
        while self._connections:
            self._connections.pop().close()

    def conninfo(self, user="postgres"):
        return self.cluster.conninfo(self.name, user)

    def connect(self, *, user="postgres", level=None, settings=None):
        settings = dict(settings or {})
        if level:
            settings["default_transaction_isolation"] = level
        connection = Connection.connect(
            self.conninfo(user), autocommit=True, options=server_options(settings)
        )
        self._connections.append(connection)
        return connection

    def execute(self, query, params=None):
        return self._connection().execute(query, params)

    def rows(self, query, params=None):
        return self._connection().rows(query, params)

    def value(self, query, params=None):
        return self._connection().value(query, params)

    def run(self, *command, **options):
        """Run a client program, such as pg_dump, on this database."""
        return self.cluster.run(*command, dbname=self.name, **options)

    def wait_until(self, query, params=None):
        deadline = time.monotonic() + 180  # the worker rests 50 times as long as a slow round took
        while not self.value(query, params):
            assert time.monotonic() < deadline, f"never became true: {query}"
            time.sleep(0.005)

    def wait_until_blocked(self, pid):
        self.wait_until("SELECT pg_blocking_pids(%s) <> '{}'", [pid])

    def drop_everything_but(self, *databases):
        """Remove the cluster's other databases, prepared transactions and roles."""
        for gid, name in self.rows("SELECT gid, database FROM pg_prepared_xacts"):
            with Database(self.cluster, name) as other:
                other.execute(sql.SQL("ROLLBACK PREPARED {}").format(gid))
        for (statement,) in self.rows(
            """
            SELECT format('DROP DATABASE %%I (FORCE)', datname)
            FROM pg_database WHERE datname <> ALL (%s)
            UNION ALL
            SELECT format('DROP ROLE %%I', rolname)
            FROM pg_roles WHERE rolname !~ '^(pg_|postgres$)'
            """,
            [list(databases)],
        ):
            self.execute(statement)

    def _connection(self):
        if self._own is None or self._own.closed:
            self._own = self.connect()
        return self._own


def server_options(settings):
    """Settings in the form that PGOPTIONS takes."""
    return " ".join(
        "-c " + f"{name}={value}".replace(" ", r"\ ") for name, value in settings.items()
    )


@contextmanager
def raises_sqlstate(sqlstate, match=None):
    with pytest.raises(psycopg.Error, match=match) as caught:
        yield caught
    assert caught.value.sqlstate == sqlstate, caught.value


def notices(connection):
    """A list that the connection's notices and warnings are added to."""
    seen = []
    connection.add_notice_handler(lambda notice: seen.append(notice.message_primary))
    return seen


def concurrently(*jobs):
    """Call each function in a thread of its own, and return their results."""
    pool = ThreadPoolExecutor(len(jobs))
    futures = [pool.submit(job) for job in jobs]
    try:
        return [future.result() for future in futures]
    finally:
        # Closing a connection that a thread is using crashes libpq.  But after a failure
        # the rest may be stuck behind it, so this wait has an end.
        wait(futures, timeout=10)
        pool.shutdown(wait=False)


def pgbench(db, script, *, clients, transactions, level=LEVELS[0], settings=None, until=None):
    """Run a script from many clients, all of whose transactions must commit; count them.

    A busy machine can put off a race for a whole run, so the run is repeated until until().
    """
    options = server_options({"default_transaction_isolation": level, **(settings or {})})
    expected = clients * transactions
    committed = 0
    while committed == 0 or (until and not until()):
        # Preparing a statement blocks a whole thread, whose other client could hold the lock.
        report = db.run(
            *("pgbench", "--no-vacuum", "--protocol=prepared", "--file=-", f"--jobs={clients}"),
            *(f"--client={clients}", f"--transactions={transactions}", "--random-seed=1"),
            input=script,
            env={"PGOPTIONS": options},
        ).stdout
        assert f"actually processed: {expected}/{expected}" in report, report
        committed += expected
    return committed


def meanwhile(work, *chores):
    """Call work() while each chore is called over and over in a thread of its own.

    Returns work's result, and for each chore the list of its results, which is never empty.
    """
    started = threading.Barrier(1 + len(chores))
    finished = threading.Event()

    def repeat(chore):
        started.wait()
        results = [chore()]
        while not finished.is_set():
            results.append(chore())
        return results

    def lead():
        started.wait()
        try:
            return work()
        finally:
            finished.set()

    return concurrently(lead, *(partial(repeat, chore) for chore in chores))
