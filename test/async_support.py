"""What the tests of sc_increment_async share."""

from contextlib import contextmanager

PRELOADED = {
    "shared_preload_libraries": "sharded_counter",
    "sharded_counter.flush_interval": "10ms",
}
# With this, nothing is written until the worker leaves.
UNHURRIED = {**PRELOADED, "sharded_counter.flush_interval": "1h"}

WORKERS = "SELECT pid FROM pg_stat_activity WHERE backend_type = 'sharded_counter worker'"


def workers(db):
    return [pid for (pid,) in db.rows(f"{WORKERS} AND datname = current_database()")]


def status(db, column):
    return db.value(f"SELECT {column} FROM sc_async_status")


def start_worker(db):
    """Return its pid once it takes increments, which on a busy machine may not be at once."""
    fallbacks = None
    while fallbacks != (fallbacks := status(db, "fallbacks")):
        db.execute("SELECT sc_increment_async('', 0)")
    return workers(db)[-1]


def terminate(db, pid):
    db.execute("SELECT pg_terminate_backend(%s)", [pid])
    wait_until_gone(db, pid)


def wait_until_gone(db, pid):
    db.wait_until("SELECT NOT EXISTS (SELECT FROM pg_stat_activity WHERE pid = %s)", [pid])


def stored(db):
    return dict(db.rows("SELECT key, total FROM sc_counters WHERE key <> ''"))


def flushed(db):
    """The totals, once nothing is pending."""
    db.wait_until("SELECT pending_keys = 0 FROM sc_async_status")
    return stored(db)


@contextmanager
def locked(db, mode="EXCLUSIVE", relation="sc_buckets"):
    """Keeps the worker from writing; yields the connection that holds the lock."""
    holder = db.connect()
    with holder.transaction():
        holder.execute(f"LOCK {relation} IN {mode} MODE")
        yield holder


def on_worker_write(db, statement):
    """Run a PL/pgSQL statement whenever the worker checks a key, which it calls "key"."""
    db.execute(f"""
        CREATE FUNCTION hook(key text) RETURNS boolean LANGUAGE plpgsql IMMUTABLE
        SET lock_timeout = 0 AS $$
        BEGIN
            IF current_query() IS NULL THEN {statement}; END IF;
            RETURN true;
        END $$;
        ALTER TABLE sc_buckets ADD CONSTRAINT hook CHECK (hook(key))
    """)
