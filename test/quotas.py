"""Calls on quotas, and a server whose clock the test sets."""

from collections import namedtuple
from datetime import UTC, datetime

AGE = "1000 years"  # a period that no test outlasts
IMPATIENT = {"lock_timeout": "1ms"}  # any wait at all is an error, however slow the machine

Answer = namedtuple(
    "Answer", "allowed remaining retry_after resets_at reservation", defaults=[None]
)


def call(connection, function, *arguments, **named):
    places = ["%s"] * len(arguments) + [f"{name} => %s" for name in named]
    query = f"SELECT * FROM {function}({', '.join(places)})"
    return Answer(*connection.rows(query, [*arguments, *named.values()])[0])


def take(connection, amount=1, *, key="k", limit=100, period=AGE, **named):
    return call(connection, "sc_quota_take", key, limit, period, amount, **named)


def reserve(connection, amount, *, key="k", limit=100, period=AGE, **named):
    return call(connection, "sc_quota_reserve", key, limit, period, amount, **named)


def settle(connection, answer, amount):
    return connection.value("SELECT sc_quota_settle(%s, %s)", [answer.reservation, amount])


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


class Clock:
    """Stands still between calls of set(), so no timeout and no sleep ever ends."""

    def __init__(self, cluster, library):
        self.file = cluster.directory / "clock"
        self.set(utc("2024-01-01"))
        cluster.server_environment = {
            "LD_PRELOAD": str(library),
            "FAKETIME_TIMESTAMP_FILE": str(self.file),
            "FAKETIME_NO_CACHE": "1",
            "FAKETIME_DONT_FAKE_MONOTONIC": "1",
            "TZ": "UTC",
        }

    def set(self, time):
        self.now = time
        new = self.file.with_suffix(".new")
        new.write_text(f"{time:%Y-%m-%d %H:%M:%S.%f}\n")
        new.chmod(0o644)
        new.replace(self.file)
