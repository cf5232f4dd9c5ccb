"""After every step of random DML, each connection finds each view equal to its query."""

from collections import Counter

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import precondition, rule, run_state_machine_as_test

from model import Transactions, choices, sessions
from spills import SPILL_AND_UNDO

QUERIES = [
    "SELECT count(*) AS n, sum(x) AS total, avg(x) AS mean FROM t",
    """SELECT g, count(x) AS n, sum(x) FILTER (WHERE flag) AS flagged, avg(x::bigint) AS mean
       FROM t GROUP BY g""",
    """SELECT part, g % 2 AS odd, count(*) FILTER (WHERE x > 0) AS n, sum(x / 4.0) AS quarters,
              sum(make_interval(days => x)) AS days FROM t WHERE NOT flag GROUP BY 1, 2""",
    "SELECT x FROM t WHERE g > 0 GROUP BY x",
    """SELECT g + 1 AS next, coalesce(sum(x), 0) / count(*) AS ratio, max(x) AS high,
              min(x) FILTER (WHERE flag) AS low FROM t GROUP BY g HAVING count(*) > 1""",
    "SELECT kind(t), count(*) AS n FROM t GROUP BY 1",
]
# The views' columns stay, so that prepared statements on them go on working.
RETRACKED = [
    None,
    "SELECT g, count(x) AS n, sum(x) FILTER (WHERE flag) AS flagged, avg(x::bigint) AS mean"
    " FROM t WHERE id > 0 GROUP BY g HAVING count(*) > 0",
    QUERIES[1],
]
EXTRAS = "CREATE INDEX ON t (g, x); CREATE FUNCTION kind(r t) RETURNS int RETURN r.g * r.x"
COLUMNS = "id serial, part int, g int, x int, flag boolean, PRIMARY KEY (id, part)"
TABLES = {
    "plain": f"CREATE TABLE t ({COLUMNS})",
    "partitioned": f"""
        CREATE TABLE t ({COLUMNS}) PARTITION BY LIST (part);
        CREATE TABLE t0 PARTITION OF t FOR VALUES IN (0);
        CREATE TABLE t1 (flag boolean, x int, g int, part int NOT NULL, id int NOT NULL);
        ALTER TABLE t ATTACH PARTITION t1 FOR VALUES IN (1)""",
}
DIFFERENCES = " UNION ALL ".join(
    f"""SELECT {i} FROM ((TABLE v{i} EXCEPT ALL ({query})) UNION ALL
                         (({query}) EXCEPT ALL TABLE v{i})) differing"""
    for i, query in enumerate(QUERIES)
)

INSERT = "INSERT INTO t (part, g, x, flag) VALUES ({part}, {g}, {x}, {flag})"
CHANGES = [
    "UPDATE t SET g = {g}, x = {x} WHERE {rows}",
    "UPDATE t SET flag = {flag} WHERE {rows}",
    "UPDATE t SET part = 1 - part, x = x + 1 WHERE {rows}",
    "DELETE FROM t WHERE {rows}",
    """INSERT INTO t SELECT id, part, {g}, {x}, {flag} FROM t WHERE {rows}
       ON CONFLICT (id, part) DO UPDATE SET g = excluded.g, x = t.x + excluded.x""",
    """WITH gone AS (DELETE FROM t WHERE {rows} RETURNING *)
       INSERT INTO t (part, g, x, flag) SELECT part, {g}, -x, NOT flag FROM gone""",
    """MERGE INTO t USING generate_series(1, 6) s ON id = s
       WHEN MATCHED AND {rows} THEN DELETE
       WHEN MATCHED THEN UPDATE SET g = {g}, part = {part}
       WHEN NOT MATCHED THEN INSERT (part, g, x, flag) VALUES ({part}, s % 3, {x}, {flag})""",
]
ROWS = ("tracked", "rows")


def nullable(values, type_name):
    return st.sampled_from([*map(str, values), "NULL"]).map(lambda text: f"({text})::{type_name}")


fields = st.fixed_dictionaries(
    {
        "part": st.integers(0, 1),
        "g": nullable(range(3), "int"),
        "x": nullable([1, -1, 0, 7], "int"),
        "flag": nullable([False, True], "boolean"),
        "rows": st.sampled_from(["true", "id % 2 = 0", "id % 3 = 1", "g = 1", "x IS NULL"]),
    }
)


class TrackedCounts(Transactions):
    """The table is its own ledger.  The model's only says who may wait or fail."""

    def __init__(self, db):
        super().__init__(db)
        db.execute("TRUNCATE t RESTART IDENTITY")

    def totals(self, connection):
        assert connection.execute(DIFFERENCES, prepare=True).fetchall() == []
        return super().totals(connection)

    @rule(session=sessions, rows=st.lists(fields, min_size=1, max_size=3))
    def insert(self, session, rows):
        with self.statement(session) as connection:
            connection.execute(";".join(INSERT.format(**row) for row in rows))
            self.record(session, ROWS, 0)

    @rule(session=sessions, change=st.sampled_from(CHANGES), values=fields)
    def change(self, session, change, values):
        with self.statement(session, reads=True, contends_for=[ROWS]) as connection:
            connection.execute(change.format(**values))
            self.record(session, ROWS, 0, locks=True)

    @precondition(lambda self: self.open)
    @rule(choice=choices, view=st.integers(0, len(QUERIES) - 1), row=fields, undo=st.booleans())
    def read_through_cursor(self, choice, view, row, undo):
        """A cursor keeps the groups that it was declared on, through a write and a spill."""
        session = self._pick(choice)
        with self.statement(session, reads=True) as connection:
            expected = connection.rows(QUERIES[view])
            connection.execute(f"DECLARE c CURSOR FOR TABLE v{view}")
            depth = self._savepoint(session)
            connection.execute(f"{INSERT.format(**row)}; {SPILL_AND_UNDO}")
            self.record(session, ROWS, 0)
            rows = connection.rows("FETCH c")
            (self._rollback_to if undo else self._release)(session, depth)
            assert Counter(rows + connection.rows("FETCH ALL c")) == Counter(expected)
            connection.execute("CLOSE c")

    @precondition(lambda self: not self.open and not self.prepared)
    @rule(row=fields, undo=st.booleans(), ending=st.sampled_from(["COMMIT", "ROLLBACK"]))
    def truncate(self, row, undo, ending):
        insert = INSERT.format(**row)
        steps = ["BEGIN", insert, "SAVEPOINT s", "TRUNCATE t", insert]
        for step in [*steps, *["ROLLBACK TO s"] * undo, ending]:
            self.outsider.execute(step)
            self.totals(self.outsider)

    @precondition(lambda self: not self.open and not self.prepared)
    @rule(
        view=st.integers(0, len(QUERIES) - 1),
        query=st.sampled_from(RETRACKED),
        row=fields,
        ending=st.sampled_from([None, "COMMIT", "ROLLBACK"]),
    )
    def retrack(self, view, query, row, ending):
        call = "CALL sc_retrack(%s, %s)", ["v1" if query else f"v{view}", query]
        if ending is None:
            self.outsider.execute(*call)
            return
        insert = (INSERT.format(**row),)
        for step in ("BEGIN",), insert, call, insert, (ending,):
            self.outsider.execute(*step)
            self.totals(self.outsider)


@pytest.mark.parametrize("table", TABLES)
def test_tracked_counts(db, table):
    db.execute(f"{TABLES[table]}; {EXTRAS}")
    for i, query in enumerate(QUERIES):
        db.execute("CALL sc_track(%s, %s)", [f"v{i}", query])
    fewer = settings(max_examples=settings().max_examples // 3)
    run_state_machine_as_test(lambda: TrackedCounts(db), settings=fewer)
