"""What the torture run does to each kind of counter, and how it knows the right answer.

Each write also goes into an ordinary table, in the same statement, so in any snapshot
that table says what the counter must be.
"""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Operation:
    """A statement with the fields {client}, {key} and {amount}.  A row from it is a fault."""

    weight: int
    sql: str
    only_adds: bool = False  # then it may neither wait for a row nor lose a race


@dataclass(frozen=True)
class Kind:
    name: str
    setup: str
    operations: Sequence[Operation]
    differences: str  # a query, whose every row is a fault
    repairable: Sequence[str] = ()  # tracked counts, in which sc_repair must find nothing


def _unequal(counters: str, truth: str) -> str:
    return f"""
        WITH counters AS ({counters}), truth AS ({truth})
        (SELECT 'counter has', * FROM counters EXCEPT ALL SELECT 'counter has', * FROM truth)
        UNION ALL
        (SELECT 'should be', * FROM truth EXCEPT ALL SELECT 'should be', * FROM counters)"""


def _ledger(name: str) -> str:
    return f"CREATE TABLE {name} (key text, amount bigint); CREATE INDEX ON {name} (key);"


def _balances(ledger: str) -> str:
    return f"SELECT key, sum(amount) FROM {ledger} GROUP BY key HAVING sum(amount) <> 0"


NAMED = Kind(
    "named",
    _ledger("named_ledger"),
    [
        Operation(
            20,
            "INSERT INTO named_ledger SELECT 'n{key}', {amount} - 3"
            " FROM sc_increment('n{key}', {amount} - 3)",
            only_adds=True,
        ),
        Operation(
            3,
            """WITH added AS (INSERT INTO sc_counters (key, total)
                              SELECT 'n' || i, {amount} FROM generate_series(0, {key}) i
                              RETURNING key, total)
               INSERT INTO named_ledger TABLE added""",
            only_adds=True,
        ),
        Operation(2, "INSERT INTO named_ledger VALUES ('n{key}', -sc_reset('n{key}'))"),
        Operation(
            2,
            """WITH gone AS (DELETE FROM sc_counters WHERE key = 'n{key}' RETURNING key, -total)
               INSERT INTO named_ledger TABLE gone""",
        ),
        Operation(
            2,
            """SELECT * FROM (
                   SELECT (SELECT coalesce(sum(amount), 0) FROM named_ledger WHERE key = 'n{key}'),
                          (SELECT coalesce(sum(total), 0) FROM sc_counters WHERE key = 'n{key}'),
                          sc_total('n{key}')) own (ledger, by_view, by_function)
               WHERE ledger <> by_view OR ledger <> by_function""",
        ),
    ],
    _unequal(
        "SELECT key, total::numeric FROM sc_counters WHERE key LIKE 'n%' AND total <> 0",
        _balances("named_ledger"),
    ),
)

TYPED = Kind(
    "typed",
    """
    CREATE TABLE typed_ledger (key integer, amount numeric);
    CREATE TABLE typed (key integer PRIMARY KEY, n sc_count, total sc_sum, low sc_min,
                        high sc_max, stats sc_stats) PARTITION BY RANGE (key);
    CREATE TABLE typed_hot PARTITION OF typed FOR VALUES FROM (0) TO (2);
    CREATE TABLE typed_cold PARTITION OF typed DEFAULT;
    SELECT sc_shard('typed')
    """,
    [
        Operation(
            12,
            """WITH new AS (INSERT INTO typed_ledger
                            VALUES ({key}, {amount} * 0.25 - {client}), ({key} + 1, {amount})
                            RETURNING key, amount AS a)
               INSERT INTO typed SELECT key, 1, a, a, a, a FROM new""",
            only_adds=True,
        )
    ],
    _unequal(
        "SELECT key, n, total, low, high, (sc_summary(stats)).* FROM typed",
        """SELECT key, count(*), sum(amount), min(amount), max(amount),
                  count(*), sum(amount), min(amount), max(amount)
           FROM typed_ledger GROUP BY key""",
    ),
)

_SCORES = """SELECT post, count(*) AS comments, sum(score) AS score
             FROM comments WHERE NOT hidden GROUP BY post"""
# Clients keep to their own rows, so that only the counter could make them meet.
_OLDEST_OWN = "(client, id) = (SELECT {client}, min(id) FROM comments WHERE client = {client})"

TRACKED = Kind(
    "tracked",
    f"""
    CREATE TABLE comments (client integer, id bigserial, post integer, score integer,
                           hidden boolean DEFAULT false, PRIMARY KEY (client, id));
    CALL sc_track('scores', $${_SCORES}$$)
    """,
    [
        Operation(
            8,
            "INSERT INTO comments (client, post, score)"
            " VALUES ({client}, nullif({key}, 3), nullif({amount}, 1))",
            only_adds=True,
        ),
        Operation(
            4,
            "UPDATE comments SET post = {key}, score = {amount}, hidden = {amount} > 7"
            f" WHERE {_OLDEST_OWN}",
        ),
        Operation(4, f"DELETE FROM comments WHERE {_OLDEST_OWN}"),
    ],
    _unequal("TABLE scores", _SCORES),
    ["scores"],
)

_JOINS = {
    "board_totals": """SELECT board, count(*) AS replies, sum(points) AS points, max(points) AS best
                       FROM replies JOIN threads USING (thread) WHERE NOT locked GROUP BY board""",
    "thread_totals": """SELECT t.thread, t.board, count(DISTINCT r.client) AS authors
                        FROM threads t LEFT JOIN replies r USING (thread) GROUP BY t.thread""",
}
_OLDEST_REPLY = "(client, id) = (SELECT {client}, min(id) FROM replies WHERE client = {client})"

# Clients that change one thread wait for its row, but nobody who replies to it may.
JOINED = Kind(
    "joined",
    """
    CREATE TABLE threads (thread integer PRIMARY KEY, board integer, locked boolean DEFAULT false);
    CREATE TABLE replies (client integer, id bigserial, thread integer, points integer,
                          PRIMARY KEY (client, id));
    INSERT INTO threads SELECT i, i % 3 FROM generate_series(0, 20) i;
    """
    + "".join(f"CALL sc_track('{view}', $${query}$$);\n" for view, query in _JOINS.items()),
    [
        Operation(
            8,
            "INSERT INTO replies (client, thread, points)"
            " VALUES ({client}, {key}, nullif({amount}, 1))",
            only_adds=True,
        ),
        Operation(2, f"UPDATE replies SET thread = {{key}} WHERE {_OLDEST_REPLY}"),
        Operation(3, f"DELETE FROM replies WHERE {_OLDEST_REPLY}"),
        Operation(
            3,
            """INSERT INTO threads VALUES ({key}, {amount} % 4, {amount} > 7) ON CONFLICT (thread)
               DO UPDATE SET board = excluded.board, locked = excluded.locked""",
        ),
        Operation(1, "DELETE FROM threads WHERE thread = {key}"),
    ],
    " UNION ALL ".join(
        f"SELECT '{view}', d::text FROM ({_unequal(f'TABLE {view}', query)}) d"
        for view, query in _JOINS.items()
    ),
    list(_JOINS),
)

STOCK = Kind(
    "stock",
    _ledger("stock_ledger"),
    [
        Operation(
            3,
            "INSERT INTO stock_ledger SELECT 's{key}', {amount} * 3"
            " FROM sc_stock_add('s{key}', {amount} * 3)",
        ),
        Operation(
            9,
            "INSERT INTO stock_ledger SELECT 's{key}', -{amount}"
            " FROM sc_stock_take('s{key}', {amount}) taken WHERE taken",
        ),
        Operation(
            1,
            """WITH gone AS (DELETE FROM sc_stock WHERE key = 's{key}' RETURNING key, -available)
               INSERT INTO stock_ledger TABLE gone""",
        ),
    ],
    _unequal(
        "SELECT key, available::numeric FROM sc_stock WHERE available <> 0",
        _balances("stock_ledger"),
    )
    + " UNION ALL SELECT 'oversold', key, available FROM sc_stock WHERE available < 0",
)

# A crash may lose these, so each life of the server has keys of its own.  None may ever
# be ahead of the ledger, and those of a life that ends in a clean shutdown must equal it.
LIFE = "'a' || extract(epoch FROM pg_postmaster_start_time()) || ':'"
ASYNC_TOTALS = """
    SELECT key, coalesce(total, 0) AS total, coalesce(owed, 0) AS owed
    FROM (SELECT key, total FROM sc_counters WHERE key LIKE 'a%') counters
    FULL JOIN (SELECT key, sum(amount) AS owed FROM async_ledger GROUP BY key) truth USING (key)"""

ASYNC = Kind(
    "async",
    _ledger("async_ledger"),
    [
        Operation(
            10,
            f"INSERT INTO async_ledger SELECT {LIFE} || {{key}}, {{amount}}"
            f" FROM sc_increment_async({LIFE} || {{key}}, {{amount}})",
            only_adds=True,
        )
    ],
    f"SELECT 'ahead of the ledger', * FROM ({ASYNC_TOTALS}) totals WHERE total > owed",
)

# A ledger row would keep a transaction from sharing its commit, so these clients keep the
# ledger themselves.  Each adds the same to its own key and to the common one.
SHARED = Kind(
    "shared",
    "",
    [],
    """SELECT 'the common key and the clients have', common, own
       FROM sc_total('l') common,
            coalesce((SELECT sum(total) FROM sc_counters WHERE key LIKE 'l_%'), 0) own
       WHERE common <> own""",
)
SHARED_SCRIPTS = (
    "SELECT sc_increment('l', {amount}), sc_increment('{key}', {amount})",
    "INSERT INTO sc_counters VALUES ('{key}', {amount}), ('l', {amount})",
    "BEGIN; SELECT sc_increment('{key}', {amount}); SELECT sc_increment('l', {amount}); COMMIT",
)

# Its many quiet keys make the planner choose the index.
INDEXED = Kind(
    "indexed",
    _ledger("ranked_ledger")
    + """
    CREATE TABLE ranked (key text PRIMARY KEY, total sc_count);
    SELECT sc_shard('ranked');
    CALL sc_create_index('ranked', 'total');
    WITH quiet AS (INSERT INTO ranked_ledger SELECT 'q' || i, -i FROM generate_series(1, 3000) i
                   RETURNING *)
    INSERT INTO ranked TABLE quiet;
    ANALYZE ranked_buckets
    """,
    [
        Operation(
            10,
            """WITH new AS (INSERT INTO ranked_ledger VALUES ('r{key}', {amount} - 4) RETURNING *)
               INSERT INTO ranked TABLE new""",
            only_adds=True,
        ),
        Operation(
            1,
            """WITH gone AS (DELETE FROM ranked WHERE total > 20 + {key} RETURNING key, -total)
               INSERT INTO ranked_ledger TABLE gone""",
        ),
        Operation(
            2,
            """SELECT * FROM (
                   SELECT ARRAY(SELECT total FROM ranked ORDER BY total DESC LIMIT 10),
                          ARRAY(SELECT total FROM ranked ORDER BY total + 0 DESC LIMIT 10)
               ) top (by_index, by_sort) WHERE by_index <> by_sort""",
        ),
    ],
    _unequal(
        "SELECT key, total::numeric FROM ranked WHERE total > 0",
        "SELECT key, sum(amount) FROM ranked_ledger GROUP BY key HAVING sum(amount) > 0",
    ),
)

# Keys "q" have a limit that they reach, and are reset.  Keys "b" reserve and settle.
# Reservations expire at once, so that compaction races with their settlements.
# Keys "r" are refunded, and keys "s" have three slots.
QUOTA = Kind(
    "quota",
    _ledger("quota_ledger") + "CREATE TABLE held (client integer, key text, reservation uuid)",
    [
        Operation(
            8,
            "INSERT INTO quota_ledger SELECT 'q{key}', {amount}"
            " FROM sc_quota_take('q{key}', 60, '1000 years', {amount}) WHERE allowed",
        ),
        Operation(
            3,
            """INSERT INTO held SELECT {client}, 'b{key}', reservation
               FROM sc_quota_reserve('b{key}', 1000000, '1000 years', {amount}, '20 ms')""",
        ),
        Operation(
            3,
            """WITH done AS (DELETE FROM held WHERE client = {client} RETURNING *)
               INSERT INTO quota_ledger SELECT key, {amount} FROM done
               WHERE sc_quota_settle(reservation, {amount})""",
        ),
        Operation(
            1,
            """WITH gone AS (DELETE FROM sc_quotas WHERE key IN ('q{key}', 'b{key}')
                             RETURNING key, -used)
               INSERT INTO quota_ledger TABLE gone""",
        ),
        Operation(
            2,
            "INSERT INTO quota_ledger SELECT 'r{key}', {amount}"
            " FROM sc_quota_take('r{key}', 60, '1000 years', {amount}, true) WHERE allowed",
        ),
        Operation(
            2,
            "INSERT INTO quota_ledger"
            " SELECT 'r{key}', -sc_quota_refund('r{key}', '1000 years', {amount})",
        ),
        Operation(2, "SELECT FROM sc_slot_acquire('s{key}', 3, '1 s') WHERE remaining > 2"),
        Operation(
            1,
            """DELETE FROM sc_slots WHERE key = 's{key}'
               AND ({amount} > 3 OR NOT sc_slot_renew(slot, '1 s'))""",
        ),
    ],
    _unequal("SELECT key, used::numeric FROM sc_quotas WHERE used <> 0", _balances("quota_ledger"))
    + """ UNION ALL SELECT 'overrun', key, used FROM sc_quotas WHERE key LIKE 'q%' AND used > 60
          UNION ALL SELECT 'below nothing', key, used FROM sc_quotas WHERE used < 0
          UNION ALL SELECT 'slots', key, count(*) FROM sc_slots GROUP BY key HAVING count(*) > 3
          UNION ALL SELECT 'stray reserved amount', key, sum(reserved) FROM (
              SELECT key, reserved FROM sc_quota_buckets UNION ALL
              SELECT key, -amount FROM sc_quota_reservations WHERE NOT released) both_sides
          GROUP BY key HAVING sum(reserved) <> 0""",
)

KINDS = {
    kind.name: kind
    for kind in (NAMED, TYPED, TRACKED, JOINED, STOCK, ASYNC, SHARED, INDEXED, QUOTA)
}
