"""Random conditions and queries over a relation (a int, b text, c bigint, n, total).

The first three columns are its key.  Queries say {t} for the relation, so that each can be
run on a counter and on its oracle.
"""

from functools import partial

KEY = ["a", "b", "c"]
NUMBERS = 30  # a and c lie below this
WORDS = ["", "a", "A", "ab", "aB", "abc", "b", "B", "b_", "b%", "é", "z"]
COMPARISONS = ["=", "<", "<=", ">", ">="]
SHOWN = "t.a, left(t.b, 8), t.c, t.n, t.total"


class Constants:
    """The values that conditions compare columns with."""

    def __init__(self, random):
        self.random = random

    def type_for(self, column):
        if column == "b":
            return self.random.choice(["text", "text", "text", "varchar"])
        return self.random.choice(["int", "int", "bigint", "bigint", "int2", "numeric"])

    def literal(self, type_name):
        random = self.random
        if random.random() < 0.06:
            return "NULL"
        if type_name in ("text", "varchar"):
            return f"'{random.choice(WORDS)}'"
        if type_name == "bigint" and random.random() < 0.1:
            # Cut to 32 bits, these would be keys.
            return str(random.choice([-1, 1]) * 2**32 + random.randrange(4))
        number = random.randint(-1, random.choice([4, 4, NUMBERS]))
        return str(number + random.choice([0, 0.5]) if type_name == "numeric" else number)

    def array_literal(self, type_name):
        elements = [self.literal(type_name) for _ in range(self.random.choice([0, 1, 2, 3, 8]))]
        if self.random.random() < 0.05:
            return "NULL"
        return f"ARRAY[{', '.join(elements + elements[:1])}]::{type_name}[]"

    def scalar(self, column):
        type_name = self.type_for(column)
        return f"({self.literal(type_name)})::{type_name}"

    def array(self, column):
        type_name = self.type_for(column)
        return f"({self.array_literal(type_name)})::{type_name}[]"


class Parameters(Constants):
    """$1, $2 and so on, with new values for each execution."""

    def __init__(self, random):
        super().__init__(random)
        self.makers = []

    def scalar(self, column):
        type_name = self.type_for(column)
        self.makers.append(partial(self.literal, type_name))
        return f"${len(self.makers)}::{type_name}"

    def array(self, column):
        type_name = self.type_for(column)
        self.makers.append(partial(self.array_literal, type_name))
        return f"${len(self.makers)}::{type_name}[]"

    def arguments(self):
        return f"({', '.join(make() for make in self.makers)})" if self.makers else ""


class OuterColumns(Constants):
    """The columns of an outer row p, which change with every rescan."""

    def scalar(self, column):
        if column == "b":
            return self.random.choice(["p.b", "p.b", "p.b", "(p.b || 'b')"])
        offset = self.random.choice(["", "", " + 1", " - 2"])
        return f"(p.{'c' if column == 'c' else 'a'}{offset})::{self.type_for(column)}"

    def array(self, column):
        return f"ARRAY[{self.scalar(column)}, {self.scalar(column)}]"


class Queries:
    def __init__(self, random, collations):
        self.random = random
        self.collations = collations

    def comparison(self, values):
        """One test of one column, or of a row of them."""
        random = self.random
        name = random.choice([*KEY, *KEY, *KEY, "n", "total"])
        column, operator = f"t.{name}", random.choice(["=", *COMPARISONS])
        value, array = partial(values.scalar, name), partial(values.array, name)
        if name == "b" and random.random() < 0.25:
            column += f' COLLATE "{random.choice(self.collations)}"'
        forms = [
            (6, lambda: f"{column} {operator} {value()}"),
            (2, lambda: f"{value()} {operator} {column}"),
            (2, lambda: f"{column} BETWEEN {value()} AND {value()}"),
            (1, lambda: f"{column} > {value()} AND {column} {operator} {value()}"),
            (2, lambda: f"{column} IN ({value()}, {value()}, {value()})"),
            (2, lambda: f"{column} = ANY ({array()})"),
            (1, lambda: f"{column} {operator} {random.choice(['ANY', 'ALL'])} ({array()})"),
            (1, lambda: f"{column} IS {random.choice(['', 'NOT '])}NULL"),
            (1, lambda: f"{column} {random.choice(['<>', 'IS NOT DISTINCT FROM'])} {value()}"),
            (3, lambda: self.row_comparison(values)),
            (1, lambda: f"t.b LIKE '{random.choice(WORDS)}%'"),
            (0.5, lambda: f"t.b {random.choice(['~>=~', '~<~', '^@'])} {values.scalar('b')}"),
        ]
        weights, makers = zip(*forms, strict=True)
        return random.choices(makers, weights)[0]()

    def row_comparison(self, values):
        columns = self.random.choice(["ab", "ab", "abc", "bc", "ac", "cb", "ba", "an"])
        left = ", ".join(f"t.{column}" for column in columns)
        right = ", ".join(values.scalar(column) for column in columns)
        return f"({left}) {self.random.choice(COMPARISONS)} ({right})"

    def condition(self, values=None):
        random = self.random
        values = values or Constants(random)
        # Equal leading columns are what lets a search use the next one.
        equal = KEY[: random.choice([0, 0, 0, 0, 1, 1, 2])]
        parts = [f"t.{column} = {values.scalar(column)}" for column in equal]
        for _ in range(random.choice([1, 1, 1, 2])):
            part = self.comparison(values)
            if random.random() < 0.15:
                part = f"({part} OR {self.comparison(values)})"
            parts.append(f"NOT ({part})" if random.random() < 0.05 else part)
        random.shuffle(parts)
        return " AND ".join(parts)

    def order(self):
        """A total order, so that LIMIT has one right answer."""
        random = self.random
        columns = random.choice(
            ["abc", "abc", "abc", "bca", "cba", "nabc", "nabc", ["total", *KEY], "anbc"]
        )
        directions = random.choice([[""], [" DESC"], ["", " DESC", " NULLS FIRST"]])
        return ", ".join(f"t.{column}{random.choice(directions)}" for column in columns)

    def ordered(self, values=None):
        return f"SELECT {SHOWN} FROM {{t}} t WHERE {self.condition(values)} ORDER BY {self.order()}"

    def query(self, values=None):
        """Its rows come in a set order only if it starts as ordered() does."""
        random = self.random
        shape = random.choice(["rows", "rows", "page", "page", "extremes", "groups", "join"])
        if shape == "page":
            return f"{self.ordered(values)} LIMIT {random.choice([1, 3, 40])}"
        where = f"WHERE {self.condition(values)}"
        column = random.choice(KEY)
        if shape == "extremes":
            column = random.choice([column, "n", "total"])
            return f"SELECT min(t.{column}), max(t.{column}) FROM {{t}} t {where}"
        if shape == "groups":
            return f"SELECT count(*), sum(t.n), min(t.a) FROM {{t}} t {where} GROUP BY t.{column}"
        if shape == "join":
            join = random.choice(["JOIN", "LEFT JOIN", "FULL JOIN"])
            return f"""
                SELECT count(*), sum(t.n), sum(u.total) FROM (SELECT * FROM {{t}} t {where}) t
                {join} (SELECT * FROM {{t}} u WHERE u.a = {random.randrange(4)}) u
                ON u.{column} = t.{column}"""
        return f"SELECT {SHOWN} FROM {{t}} t {where}"

    def probes_in_order(self, count):
        """Each rescan waits for the FETCH that needs it."""
        condition = self.condition(OuterColumns(self.random))
        return f"""
            SELECT id, (SELECT ARRAY[count(*), sum(t.n)] FROM {{t}} t WHERE {condition})::text
            FROM (SELECT * FROM probes ORDER BY id LIMIT {count}) p"""

    def probes(self, count):
        """Rescans the relation for each of so many rows of the table `probes`."""
        random = self.random
        values = OuterColumns(random)
        outer = f"(SELECT * FROM probes WHERE id <= {count}) p"
        column = random.choice(KEY)
        if count <= 100:
            condition = self.condition(values)
        else:
            # Narrow, or the answer alone would take long.
            condition = random.choice(
                [
                    f"t.{column} = p.{column}",
                    f"t.{column} = p.{column} AND {self.comparison(values)}",
                    f"t.{column} IN (p.{column}, {values.scalar(column)})",
                    "t.c >= p.c AND t.c < p.c + 1",
                    "t.b = p.b AND t.c > p.c",
                ]
            )
        inner = f"FROM {{t}} t WHERE {condition}"
        return random.choice(
            [
                f"SELECT id, (SELECT ARRAY[count(*), sum(t.n)] {inner})::text FROM {outer}",
                f"SELECT id FROM {outer} WHERE EXISTS (SELECT {inner})",
                f"SELECT id, count(*), sum(t.total) FROM {outer} JOIN {{t}} t ON {condition} "
                "GROUP BY id",
                f"SELECT id, x.* FROM {outer}, "
                f"LATERAL (SELECT {SHOWN} {inner} ORDER BY {self.order()} LIMIT 2) x",
            ]
        )
