"""The model's rules for DDL, run while deltas are pending, in and out of savepoints."""

from contextlib import contextmanager

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import rule
from psycopg import errors

from model import sessions
from model_counters import KEYS, KeyedCounters, TypedCounters, keys
from support import LEVELS

# "open" leaves the savepoint for later rules to end.
endings = st.sampled_from(["no savepoint", "open", "release", "roll back"])
alterations = st.sampled_from(
    [
        "ALTER TABLE {buckets} ALTER key SET STATISTICS 10",
        "ALTER TABLE {buckets} ADD CONSTRAINT c CHECK (key <> 'x'); "
        "ALTER TABLE {buckets} DROP CONSTRAINT c",
        # This one is not refused while a cursor has the table open.
        "CREATE DOMAIN d AS int; ALTER DOMAIN d SET NOT NULL; DROP DOMAIN d",
    ]
)


class BucketTableDDL(KeyedCounters):
    def __init__(self, db):
        super().__init__(db)
        db.execute("DROP INDEX IF EXISTS by_key")

    def _be_alone(self, session):
        """DDL waits for everyone, and is not bound to honour an old snapshot."""
        for name in list(self.prepared):
            self._finish_prepared(name, commit=True)
        for other in set(self.open) - {session}:
            self._commit(other)
        transaction = self.in_transaction(session)
        is_stale = any(when > transaction.started for when in self.rewritten.values())
        if is_stale and transaction.level != LEVELS[0]:
            self._commit(session)
            self._begin(session, transaction.level)

    @contextmanager
    def ddl(self, session, ending, *, reshapes=True):
        """Yields the connection.  `reshapes` says that relations may come, go or change layout."""
        self._be_alone(session)
        transaction = self.open[session]
        with self.statement(session, reads=True) as connection:
            # A refusal must not cost the transaction.
            has_savepoint = ending != "no savepoint" or transaction.has_had_cursor
            depth = self._savepoint(session) if has_savepoint else None
            transaction.has_moved_rows = True
            try:
                yield connection
            except errors.ObjectInUse:
                if not transaction.has_had_cursor:
                    raise
                ending = "roll back"
            else:
                work = transaction.stack[-1]
                work.has_ddl = True
                work.has_reshaped |= reshapes
                self.after_ddl(session, reshapes)
            if ending == "roll back":
                self._rollback_to(session, depth)
            if has_savepoint and ending != "open":
                self._release(session, depth)

    def forget(self, session, is_gone):
        for entry, amount in self.visible(session).items():
            if is_gone(*entry):
                self.record(session, entry, -amount, locks=True)

    @rule(session=sessions, ending=endings, statement=alterations)
    def alter(self, session, ending, statement):
        with self.ddl(session, ending, reshapes=False) as connection:
            connection.execute(statement.format(buckets=self.buckets))

    @rule(session=sessions, ending=endings)
    def create_or_drop_index(self, session, ending):
        with self.ddl(session, ending) as connection:
            if connection.value("SELECT to_regclass('by_key') IS NULL"):
                connection.execute(f"CREATE INDEX by_key ON {self.buckets} (key DESC)")
            else:
                connection.execute("DROP INDEX by_key")

    @rule(session=sessions, ending=endings)
    def truncate(self, session, ending):
        with self.ddl(session, ending) as connection:
            connection.execute(f"TRUNCATE {self.buckets}")
            self.forget(session, lambda column, key: True)


class ShardedTableDDL(BucketTableDDL, TypedCounters):
    @rule(session=sessions, ending=endings)
    def add_or_drop_column(self, session, ending):
        with self.ddl(session, ending) as connection:
            if self.has_extra(connection):
                connection.execute("""
                    SELECT sc_unshard('tally'); ALTER TABLE tally DROP extra;
                    SELECT sc_shard('tally')
                """)
                self.forget(session, lambda column, key: column == "extra")
            else:
                connection.execute("SELECT sc_add_column('tally', 'extra', 'sc_sum')")

    @rule(session=sessions, ending=endings)
    def unshard_and_shard(self, session, ending):
        with self.ddl(session, ending) as connection:
            connection.execute("SELECT sc_unshard('tally')")
            self.assert_reads_right(session)
            connection.execute("SELECT sc_shard('tally')")

    @rule(session=sessions, ending=endings)
    def insert_under_other_names(self, session, ending):
        renames = [
            ("ALTER VIEW {} RENAME TO {}", "tally", "renamed"),
            ("ALTER TABLE {} RENAME TO {}", "tally_buckets", "renamed_buckets"),
            ("ALTER VIEW renamed RENAME {} TO {}", "half", "moiety"),
        ]
        with self.ddl(session, ending, reshapes=False) as connection:
            for rename, old, new in renames:
                connection.execute(rename.format(old, new))
            connection.execute("INSERT INTO renamed (key, moiety, total) VALUES ('a', 1, 2)")
            self.record(session, ("total", "a"), 2)
            for rename, old, new in reversed(renames):
                connection.execute(rename.format(new, old))


class PartitionDDL(ShardedTableDDL):
    def _partition(self, connection, key):
        name = f"tally_{KEYS.index(key)}"
        return name, connection.value("SELECT to_regclass(%s) IS NOT NULL", [name])

    @rule(session=sessions, ending=endings, key=keys)
    def create_or_reattach_partition(self, session, ending, key):
        bounds = f"FOR VALUES IN ('{key}')"
        with self.ddl(session, ending) as connection:
            name, exists = self._partition(connection, key)
            if exists:
                connection.execute(f"""
                    ALTER TABLE tally_buckets DETACH PARTITION {name};
                    ALTER TABLE tally_buckets ATTACH PARTITION {name} {bounds}
                """)
                return
            creation = f"CREATE TABLE {name} PARTITION OF tally_buckets {bounds}"
            if connection.rows("SELECT FROM tally WHERE key = %s", [key]):
                # The default partition has the key, even if only as a pending delta.
                depth = self._savepoint(session)
                with pytest.raises((errors.CheckViolation, errors.ObjectInUse)):
                    connection.execute(creation)
                self._rollback_to(session, depth)
                self._release(session, depth)
                self.delete(session, [key])
            connection.execute(creation)

    @rule(session=sessions, ending=endings, key=keys, verb=st.sampled_from(["DROP", "TRUNCATE"]))
    def empty_partition(self, session, ending, key, verb):
        with self.ddl(session, ending) as connection:
            name, exists = self._partition(connection, key)
            if exists:
                connection.execute(f"{verb} TABLE {name}")
                self.forget(session, lambda column, other: other == key)
