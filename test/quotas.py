"""Calls on quotas."""

from collections import namedtuple
from datetime import UTC, datetime

NO_WORKER = {"max_worker_processes": 0}
AGE = "1000 years"  # a period that no test outlasts
IMPATIENT = {"lock_timeout": "1ms"}  # any wait at all is an error, however slow the machine

Answer = namedtuple(
    "Answer", "allowed remaining retry_after resets_at reservation", defaults=[None]
)


def row(connection, function, *arguments, **named):
    places = ["%s"] * len(arguments) + [f"{name} => %s" for name in named]
    query = f"SELECT * FROM {function}({', '.join(places)})"
    return connection.rows(query, [*arguments, *named.values()])[0]


def take(connection, amount=1, *, key="k", limit=100, period=AGE, **named):
    return Answer(*row(connection, "sc_quota_take", key, limit, period, amount, **named))


def reserve(connection, amount, *, key="k", limit=100, period=AGE, **named):
    return Answer(*row(connection, "sc_quota_reserve", key, limit, period, amount, **named))


def settle(connection, answer, amount):
    return connection.value("SELECT sc_quota_settle(%s, %s)", [answer.reservation, amount])


def refund(connection, amount, *, key="k", period=AGE, **named):
    return row(connection, "sc_quota_refund", key, period, amount, **named)[0]


def left(connection, **named):
    return take(connection, 0, **named).remaining


def shown(connection):
    return connection.rows("SELECT used, reserved FROM sc_quotas ORDER BY key")


def stored(connection):
    """The numbers of bucket rows and of reservations."""
    return connection.rows("""SELECT (SELECT count(*) FROM sc_quota_buckets),
                                     (SELECT count(*) FROM sc_quota_reservations)""")[0]


def utc(text):
    return datetime.fromisoformat(text).replace(tzinfo=UTC)


NOON = utc("2024-06-01 12:00")


def begin(db, **options):
    connection = db.connect(settings=IMPATIENT, **options)
    connection.execute("BEGIN")
    return connection


def buffers(connection, query):
    """How many times a statement reads a page."""
    ((plan,),) = connection.rows(f"EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON) {query}")[0]
    return plan["Plan"]["Shared Hit Blocks"] + plan["Plan"]["Shared Read Blocks"]


def expire(db):
    db.execute("UPDATE sc_quota_reservations SET expires_at = now() - interval '1 s'")


def open_or_close_level(connection, books, dice, keep_chance):
    """Opens, keeps or undoes a transaction or savepoint, and its level of a model's books."""
    depth = len(books)
    if depth == 1 or (depth < 4 and dice.random() < 0.4):
        connection.execute("BEGIN" if depth == 1 else "SAVEPOINT s")
        books.append(books[-1].copy())
    elif dice.random() < keep_chance:
        connection.execute("COMMIT" if depth == 2 else "RELEASE s")
        del books[-2]
    else:
        connection.execute("ROLLBACK" if depth == 2 else "ROLLBACK TO s; RELEASE s")
        books.pop()
