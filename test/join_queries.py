"""Random queries through the joins of the forum in joins.py."""

from dataclasses import dataclass, field

PARENTS = {
    "votes": {"post_id": "posts", "comment_id": "comments", "voter": "users"},
    "comments": {"post_id": "posts", "author_id": "users", "parent_id": "comments"},
    "posts": {"community_id": "communities", "author_id": "users"},
    "communities": {},
    "users": {},
}
NUMBERS = {
    "votes": ["{}.score", "{}.voter"],
    "comments": ["{}.score", "{}.author_id", "{}.post_id"],
    "posts": ["{}.weight", "{}.community_id", "{}.author_id"],
    "communities": ["{}.id", "length({}.name)"],
    "users": ["{}.id", "length({}.country)"],
}
CONDITIONS = {
    "votes": ["{}.score > 0", "{}.voter IS NOT NULL"],
    "comments": ["{}.score <> 1", "{}.parent_id IS NULL"],
    "posts": ["NOT {}.deleted", "{}.deleted IS NOT TRUE", "{}.weight < 3"],
    "communities": ["NOT {}.hidden", "{}.name IS DISTINCT FROM 'tea'"],
    "users": ["NOT {}.bot", "{}.country IS NULL"],
}
OWN_COLUMNS = {"communities": "name", "users": "country", "posts": "weight", "comments": "score"}


def children_of(table):
    return [
        (child, column)
        for child, parents in PARENTS.items()
        for column, parent in parents.items()
        if parent == table
    ]


@dataclass
class From:
    sql: str = ""
    tables: dict = field(default_factory=dict)  # by alias
    groups: list = field(default_factory=list)  # more that can be grouped by


class Queries:
    """Each query's columns are c0, c1, ..., and c0 is a number."""

    def __init__(self, random):
        self.random = random
        self.aliases = 0

    def any(self):
        shapes = [
            self.chain,
            self.every_parent,
            self.subqueries,
            self.over_a_count,
            self.over_views,
        ]
        return self.random.choices(shapes, [5, 2, 2, 2, 1])[0]()

    def chain(self):
        source = self._joined(self.random.choice(["votes", "comments", "comments", "posts"]), 1)
        groups = [self._number(source) for _ in range(self.random.choice([0, 1, 1, 1, 2]))]
        groups += source.groups if groups else []
        having = " HAVING count(*) > 1" if self._maybe(0.15) else ""
        group_by = f" GROUP BY {', '.join(groups)}" if groups else ""
        return self._select([*groups, *self._aggregates(source)], source) + group_by + having

    def every_parent(self):
        parent = self._table(self.random.choice(list(OWN_COLUMNS)))
        ((alias, table),) = parent.tables.items()
        child_table, column = self.random.choice(children_of(table))
        child = self._table(child_table)
        on = f"{next(iter(child.tables))}.{column} = {alias}.id"
        on += f" AND {self._condition(child)}" if self._maybe(0.4) else ""
        parent.sql += f" LEFT JOIN {child.sql} ON {on}"
        own = [f"{alias}.id", f"{alias}.{OWN_COLUMNS[table]}"]
        return f"{self._select([*own, *self._aggregates(child)], parent)} GROUP BY {alias}.id"

    def subqueries(self):
        parent = self._table(self.random.choice(list(OWN_COLUMNS)))
        ((alias, table),) = parent.tables.items()
        columns = [f"{alias}.id"]
        for _ in range(self.random.randint(1, 3)):
            child_table, column = self.random.choice(children_of(table))
            child = self._joined(child_table, 1) if self._maybe(0.2) else self._table(child_table)
            where = f"{next(iter(child.tables))}.{column} = {alias}.id"
            where += f" AND {self._condition(child)}" if self._maybe(0.4) else ""
            columns.append(f"(SELECT {self._aggregate(child)} FROM {child.sql} WHERE {where})")
        return self._select(columns, parent)

    def over_a_count(self):
        source = self._joined(self.random.choice(["votes", "comments", "posts"]), 0)
        key = self._number(source)
        total = self.random.choice(["count(*)", f"sum({self._number(source)})"])
        having = self.random.choice(["", " HAVING count(*) >= 2"])
        below = f"({self._select([key, total], source)} GROUP BY 1{having}) x"
        return self.random.choice(
            [
                f"SELECT c1 AS c0, count(*) AS c1 FROM {below} GROUP BY 1",
                f"SELECT count(*) AS c0, sum(c1) AS c1, max(c1) AS c2 FROM {below}",
                f"""SELECT p.community_id AS c0, sum(c1) AS c1, count(*) AS c2
                    FROM {below} JOIN posts p ON p.id = x.c0 GROUP BY 1""",
            ]
        )

    def over_views(self):
        """That is a sharded table, by post and day."""
        source = self._joined("posts", 0)
        source.sql += f" JOIN views w ON w.post_id = {next(iter(source.tables))}.id"
        totals = ["sum(hits)", "count(*) FILTER (WHERE hits > 2)", "max(hits)"]
        columns = [self._number(source), *self.random.sample(totals, 2)]
        return f"{self._select(columns, source)} GROUP BY 1"

    def _maybe(self, chance):
        return self.random.random() < chance

    def _table(self, table):
        self.aliases += 1
        alias = f"{table[0]}{self.aliases}"
        return From(f"{table} {alias}", {alias: table})

    def _joined(self, table, fewest_joins):
        source = self._table(table)
        for _ in range(self.random.choice([fewest_joins, 1, 2, 2, 3])):
            alias, column, parent_table = self.random.choice(
                [
                    (alias, column, parent)
                    for alias, child in source.tables.items()
                    for column, parent in PARENTS[child].items()
                ]
            )
            parent = self._table(parent_table)
            on = f"{next(iter(parent.tables))}.id = {alias}.{column}"
            on += f" AND {self._condition(parent)}" if self._maybe(0.25) else ""
            source.sql += f" {self.random.choice(['JOIN', 'LEFT JOIN'])} {parent.sql} ON {on}"
            source.tables |= parent.tables
        posts = [alias for alias, table in source.tables.items() if table == "posts"]
        if posts and self._maybe(0.2):
            source.sql += f" CROSS JOIN unnest({posts[0]}.tags) tag"
            source.groups.append("tag")
        return source

    def _pick(self, source, expressions):
        alias, table = self.random.choice(list(source.tables.items()))
        return self.random.choice(expressions[table]).format(alias)

    def _number(self, source):
        number = self._pick(source, NUMBERS)
        if self._maybe(0.1):
            return f"({number} + {self._pick(source, NUMBERS)})"
        return f"coalesce({number}, 0)" if self._maybe(0.1) else number

    def _condition(self, source):
        condition = self._pick(source, CONDITIONS)
        return (
            f"({condition} OR {self._pick(source, CONDITIONS)})" if self._maybe(0.15) else condition
        )

    def _aggregate(self, source):
        calls = [
            "count(*)",
            "count({})",
            "sum({})",
            "avg({})",
            "min({})",
            "max({})",
            "count(DISTINCT {})",
        ]
        call = self.random.choices(calls, [4, 2, 4, 1, 1, 1, 2])[0].format(self._number(source))
        call += f" FILTER (WHERE {self._condition(source)})" if self._maybe(0.2) else ""
        return f"coalesce({call}, 0)" if self._maybe(0.15) else call

    def _aggregates(self, source):
        return [self._aggregate(source) for _ in range(self.random.randint(1, 3))]

    def _select(self, columns, source):
        named = ", ".join(f"{column} AS c{number}" for number, column in enumerate(columns))
        where = f" WHERE {self._condition(source)}" if self._maybe(0.4) else ""
        return f"SELECT {named} FROM {source.sql}{where}"
