"""Random queries give the same rows on a counter as on a plain table, whatever is pending.

Hypothesis picks only the seed of each session.  A failure prints the session's SQL, which
psql can replay in a fresh database with the extension.
"""

import itertools
from collections import Counter
from random import Random

import pytest
from hypothesis import Phase, given, note, settings
from hypothesis import strategies as st

from model import reconnect
from random_sql import NUMBERS, SHOWN, WORDS, Constants, Parameters, Queries
from random_subjects import SUBJECTS, Indexed
from spills import FILLER_KEYS, FILLER_LENGTH, LEAST_MEMORY, SPILL_AND_UNDO

STEPS = 60
RELATIONS = ("counter", "oracle")
PLANNER_SWITCHES = [
    *("seqscan", "indexscan", "indexonlyscan", "bitmapscan", "sort", "incremental_sort"),
    *("hashjoin", "mergejoin", "nestloop", "material", "memoize", "hashagg", "partition_pruning"),
]
WORD = f"(ARRAY{WORDS})[i % {len(WORDS)} + 1]"
PROBES = f"""
    CREATE TABLE probes AS
    SELECT i AS id, nullif(i * 7 % {NUMBERS + 1}, {NUMBERS}) AS a, nullif({WORD}, 'z') AS b,
           nullif(i * 5 % {NUMBERS + 7}, {NUMBERS})::bigint AS c
    FROM generate_series(1, 2000) i;
    ANALYZE probes"""
FILLER = f"""(
    SELECT i % {NUMBERS}, rpad({WORD} || i, {FILLER_LENGTH}), i / 7 % {NUMBERS}, i % 3
    FROM generate_series(1, {FILLER_KEYS}) i) r (a, b, c, x)"""


class Session:
    """One connection's random steps.  It is always in a transaction between them."""

    def __init__(self, db, subject, collations, seed):
        self.subject = subject
        self.random = Random(seed)
        self.queries = Queries(self.random, collations)
        self.connection = db.connect()
        self.connection.prepare_threshold = None
        self.script = []
        self.numbers = itertools.count()
        self.cursors = [[]]  # for the transaction, then for each savepoint
        self.statements = []  # prepared, as (name, in_order, parameters)
        self.probes = []
        self.hot_keys = [self.new_key() for _ in range(3)]

    def execute(self, statement):
        self.script.append(" ".join(statement.split()))
        return self.connection.execute(statement)

    def compare(self, statement, *, in_order=None):
        """Only the counter's side gets the odd plans."""
        switches = self.random.sample(PLANNER_SWITCHES, self.random.choice([0, 0, 1, 3, 6]))
        if switches:
            self.execute("; ".join(f"SET enable_{name} = off" for name in switches))
        actual = self.execute(statement.format(t="counter")).fetchall()
        if switches:
            self.execute("; ".join(f"RESET enable_{name}" for name in switches))
        expected = self.execute(statement.format(t="oracle")).fetchall()
        if in_order is None:
            in_order = is_ordered(statement)
        assert Counter(actual) == Counter(expected)
        assert actual == expected or not in_order

    def compare_everything(self):
        self.compare(f"SELECT {SHOWN} FROM {{t}} t")

    def new_key(self):
        random = self.random
        a, c = (random.randrange(random.choice([4, 4, NUMBERS])) for _ in range(2))
        key = [str(a), f"'{random.choice(WORDS)}'", str(c)]
        nulls = 0.1 if self.subject.has_null_keys else 0
        return ["NULL" if random.random() < nulls else value for value in key]

    def new_rows(self, count):
        rows = [
            f"({a}::int, {b}, {c}::int, {self.random.choice(['NULL', -1, 0.5, 2, 7])}::numeric)"
            for a, b, c in [*self.hot_keys, *(self.new_key() for _ in range(count))]
        ]
        return f"(VALUES {', '.join(rows)}) r (a, b, c, x)"

    def add(self, rows):
        self.execute(f"{self.subject.add_to_counter(rows)}; {self.subject.add_to_oracle(rows)}")

    def store_in_several_buckets(self):
        """A prepared transaction keeps its buckets busy, so that the next takes others."""
        batches = [self.new_rows(40) for _ in range(self.random.randrange(4))]
        for i, rows in enumerate(batches):
            self.execute(f"BEGIN; {self.subject.add_to_counter(rows)}; PREPARE TRANSACTION '{i}'")
        for i, rows in enumerate(batches):
            self.execute(f"COMMIT PREPARED '{i}'")
            self.execute(self.subject.add_to_oracle(rows))

    def run(self):
        memory = "; ".join(f"SET {name} = '{value}'" for name, value in LEAST_MEMORY.items())
        self.execute(f"{memory}; SET jit = off; SET plan_cache_mode = force_generic_plan")
        self.execute(f"TRUNCATE {self.subject.tables}")
        if isinstance(self.subject, Indexed):
            # Enough settled keys that the planner likes their indexes.
            self.add(self.new_rows(1500))
        self.store_in_several_buckets()
        if self.random.random() < 0.5:
            self.execute("ANALYZE counter_buckets")
        weights = {
            self.insert: 8,
            self.spill: 3,
            self.spill_many_runs: 1.5,
            self.remove: 2,
            self.remove_hot_key: 2,
            self.divide_by_removed_key: 1,
            self.delete_returning: 3 * self.subject.can_delete,
            self.delete_through_views: 3 * self.subject.can_delete,
            self.savepoint: 5,
            self.leave_savepoint: 4,
            self.commit: 0.5,
            self.query: 14,
            self.probe: 3,
            self.prepare: 2,
            self.execute_prepared: 4,
            self.declare: 3,
            self.fetch: 5,
        }
        self.execute("BEGIN")
        self.insert()
        for step in self.random.choices(list(weights), list(weights.values()), k=STEPS):
            step()
        self.commit()

    def insert(self):
        self.add(self.new_rows(self.random.choice([1, 10, 60])))

    def spill(self):
        """A long run of the counter's own keys, or a short one of what it has pending."""
        if self.random.random() < 0.25:
            self.add(FILLER)
        else:
            self.execute(SPILL_AND_UNDO)

    def spill_many_runs(self):
        """Enough of like size, and enough keyed reads afterwards, that they are merged."""
        for _ in range(self.random.randint(4, 7)):
            self.add(self.new_rows(5))
            if self.random.random() < 0.5:
                others = [self.remove_hot_key, self.savepoint, self.leave_savepoint, self.declare]
                self.random.choice(others)()
            self.execute(SPILL_AND_UNDO)
        for _ in range(6):
            self.compare(f"SELECT {SHOWN} FROM {{t}} t WHERE {self.is_hot_key()}")
        self.compare_everything()

    def is_hot_key(self):
        return " AND ".join(
            f"t.{column} {'IS' if value == 'NULL' else '='} {value}"
            for column, value in zip("abc", self.random.choice(self.hot_keys), strict=True)
        )

    def remove(self):
        self.execute(self.subject.remove(self.narrow_condition()))

    def remove_hot_key(self):
        self.execute(self.subject.remove(self.is_hot_key()))

    def narrow_condition(self):
        """Leaves most rows for the steps to come."""
        return f"{self.queries.condition()} AND t.c % 3 = {self.random.randrange(3)}"

    def divide_by_removed_key(self):
        """A key that is gone must not reach a condition, where it could raise an error."""
        gone = self.random.randrange(4)
        self.execute(self.subject.remove(f"t.c = {gone}"))
        self.compare(f"SELECT {SHOWN} FROM {{t}} t WHERE 6 / (t.c - {gone}) > 1")

    def delete_returning(self):
        self.savepoint()
        self.compare(f"DELETE FROM {{t}} t WHERE {self.queries.condition()} RETURNING {SHOWN}")
        self.compare_everything()
        self.end_savepoint(len(self.cursors) - 1, keep=self.random.random() < 0.3)

    def delete_through_views(self):
        self.savepoint()
        barriers = [self.random.random() < 0.3 for _ in range(self.random.randint(1, 3))]
        top = "{t}"
        for barrier in barriers:
            view = f"{{t}}_{next(self.numbers)}"
            condition = self.queries.comparison(Constants(self.random))
            creation = f"""CREATE VIEW {view} WITH (security_barrier = {barrier})
                           AS SELECT * FROM {top} t WHERE {condition}"""
            self.execute("; ".join(creation.format(t=name) for name in RELATIONS))
            top = view
        self.compare(f"SELECT {SHOWN} FROM {top} t WHERE {self.queries.condition()}")
        where = self.random.choice(["", f"WHERE {self.queries.condition()}"])
        self.compare(f"DELETE FROM {top} t {where} RETURNING {SHOWN}")
        self.compare_everything()
        self.end_savepoint(len(self.cursors) - 1, keep=False)

    def savepoint(self):
        self.execute(f"SAVEPOINT s{len(self.cursors)}")
        self.cursors.append([])

    def leave_savepoint(self):
        if len(self.cursors) > 1:
            depth = max(1, len(self.cursors) - self.random.choice([1, 1, 2, 3]))
            self.end_savepoint(depth, keep=self.random.random() < 0.4)

    def end_savepoint(self, depth, *, keep):
        self.execute(f"RELEASE s{depth}" if keep else f"ROLLBACK TO s{depth}; RELEASE s{depth}")
        if keep:
            self.cursors[depth - 1] += itertools.chain(*self.cursors[depth:])
        del self.cursors[depth:]

    def commit(self):
        for cursor in itertools.chain(*self.cursors):
            self.compare(f"FETCH ALL {cursor}", in_order=True)
        self.compare_everything()
        self.execute("COMMIT; BEGIN")
        self.cursors = [[]]
        self.compare_everything()

    def query(self):
        for _ in range(4):
            self.compare(self.queries.query())

    def probe(self):
        """Often an earlier one, so that an index built for it must have followed the writes."""
        if not self.probes or self.random.random() < 0.5:
            self.probes.append(self.queries.probes(self.random.choice([20, 20, 100, 300, 2000])))
        self.compare(self.random.choice(self.probes[-2:]))

    def prepare(self):
        parameters = Parameters(self.random)
        query, name = self.queries.query(parameters), f"{{t}}_{next(self.numbers)}"
        self.execute("; ".join(f"PREPARE {name} AS {query}".format(t=each) for each in RELATIONS))
        self.statements.append((name, is_ordered(query), parameters))
        self.execute_prepared()

    def execute_prepared(self):
        for name, in_order, parameters in self.statements[-3:]:
            self.compare(f"EXECUTE {name}{parameters.arguments()}", in_order=in_order)

    def declare(self):
        name = f"{{t}}_{next(self.numbers)}"
        if self.random.random() < 0.6:
            query = self.queries.ordered()
        else:
            query = self.queries.probes_in_order(60)
        declaration = f"DECLARE {name} NO SCROLL CURSOR FOR {query}"
        self.execute("; ".join(declaration.format(t=each) for each in RELATIONS))
        self.cursors[-1].append(name)

    def fetch(self):
        for cursor in list(itertools.chain(*self.cursors))[-3:]:
            self.compare(f"FETCH {self.random.choice([1, 2, 15])} {cursor}", in_order=True)


def is_ordered(query):
    return query.startswith(f"SELECT {SHOWN}") and "ORDER BY" in query


@pytest.mark.parametrize("name", SUBJECTS)
def test_random_queries(db, new_server, name):
    subject = SUBJECTS[name]
    if isinstance(subject, Indexed):
        # A key that the upkeep worker settled under a DELETE would fail it.
        db = new_server({"max_worker_processes": 0})
    linguistic = db.rows("SELECT collname FROM pg_collation WHERE collname = 'en-x-icu'")
    collations = ["C", "POSIX", "default", *(name for (name,) in linguistic)]
    setup = f"{PROBES}; {subject.setup('default' if 'partitioned' in name else collations[-1])}"
    db.execute(setup)

    # A smaller seed is no simpler.
    @settings(max_examples=max(1, settings().max_examples // 6), phases=[Phase.generate])
    @given(seed=st.integers(0, 2**32))
    def run_session(seed):
        session = Session(db, subject, collations, f"{name} {seed}")
        try:
            session.run()
        finally:
            note(";\n".join([" ".join(setup.split()), *session.script, ""]))
            reconnect(db)

    run_session()
