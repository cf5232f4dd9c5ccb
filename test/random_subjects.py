"""The counters that random queries run on.  Each is named `counter`, and has an `oracle`."""


def indexes(table):
    columns = ["b", "c", "c DESC, b", "b text_pattern_ops"]
    return "; ".join(f"CREATE INDEX ON {table} ({each})" for each in columns)


INDEXES_ON_TOTALS = "; ".join(
    f"CALL sc_create_index('counter', '{columns}')"
    for columns in ["n, a, b, c", "total DESC", "a, n DESC NULLS LAST", "b, c, a"]
)


class ShardedTable:
    """The oracle is a plain table.

    It is written by MERGE: ON CONFLICT locks its rows, which between savepoints fails an
    assertion in PostgreSQL's heap_update.
    """

    has_null_keys = False
    can_delete = True
    tables = "counter_buckets, oracle"

    def __init__(self, partitioning=""):
        self.partitioning = partitioning

    def setup(self, collation):
        columns = f"""a int, n sc_count, b text COLLATE "{collation}", c bigint, total sc_sum,
                      PRIMARY KEY (a, b, c)"""
        return f"""
            CREATE TABLE counter ({columns}) {self.partitioning};
            SELECT sc_shard('counter');
            CREATE TABLE oracle ({columns});
            {indexes("counter_buckets")}; {indexes("oracle")}"""

    def add_to_counter(self, rows):
        return f"INSERT INTO counter (a, b, c, n, total) SELECT a, b, c, 1, x FROM {rows}"

    def add_to_oracle(self, rows):
        return f"""
            MERGE INTO oracle o
            USING (SELECT a, b, c, count(*), sum(x) FROM {rows} GROUP BY a, b, c) r
            ON (o.a, o.b, o.c) = (r.a, r.b, r.c)
            WHEN MATCHED THEN
                UPDATE SET n = n + count, total = coalesce(total + sum, total, sum)
            WHEN NOT MATCHED THEN INSERT (a, b, c, n, total) VALUES (r.a, r.b, r.c, count, sum)"""

    def remove(self, condition):
        return "; ".join(
            f"DELETE FROM {name} t WHERE {condition}" for name in ("counter", "oracle")
        )


class TrackedCount:
    """The oracle is the tracked query itself."""

    has_null_keys = True
    can_delete = False
    tables = "source"
    query = "SELECT a, b, c, count(*) AS n, sum(x) AS total FROM source GROUP BY a, b, c"

    def setup(self, collation):
        return f"""
            CREATE TABLE source (a int, b text COLLATE "{collation}", c bigint, x numeric);
            CREATE INDEX ON source (a, b, c); {indexes("source")};
            CREATE VIEW oracle AS {self.query};
            CALL sc_track('counter', '{self.query}');
            {indexes("counter_buckets")}"""

    def add_to_counter(self, rows):
        return f"INSERT INTO source SELECT a, b, c, x FROM {rows}"

    def add_to_oracle(self, rows):
        return ""

    def remove(self, condition):
        rows = "SELECT ctid AS place, *, 1 AS n, x AS total FROM source"
        return f"""
            DELETE FROM source
            WHERE ctid = ANY (ARRAY(SELECT place FROM ({rows}) t WHERE {condition}))"""


class Indexed:
    """The same counter with indexes on totals, and none on its bucket table to rival them."""

    def __init__(self, subject):
        self.subject = subject

    def __getattr__(self, name):
        return getattr(self.subject, name)

    def setup(self, collation):
        return self.subject.setup(collation).replace(indexes("counter_buckets"), INDEXES_ON_TOTALS)


SUBJECTS = {
    "plain": ShardedTable(),
    "partitioned": ShardedTable("""
        PARTITION BY RANGE (a);
        CREATE TABLE low PARTITION OF counter FOR VALUES FROM (MINVALUE) TO (2);
        CREATE TABLE high PARTITION OF counter FOR VALUES FROM (2) TO (MAXVALUE)
            PARTITION BY HASH (c);
        CREATE TABLE high_0 PARTITION OF high FOR VALUES WITH (MODULUS 2, REMAINDER 0);
        CREATE TABLE high_1 PARTITION OF high FOR VALUES WITH (MODULUS 2, REMAINDER 1)"""),
    "tracked": TrackedCount(),
}
SUBJECTS |= {f"{name}_indexed": Indexed(subject) for name, subject in SUBJECTS.items()}
