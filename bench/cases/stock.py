"""Stock, against a guarded UPDATE of one row."""

from dataclasses import replace

from bench.model import Case, Limit, Ratio, Sample, at
from bench.server import Server
from bench.trials import Load

PLENTY = 1_000_000_000

TAKES = {
    "guarded UPDATE": Load(
        [
            'CREATE TABLE stock (key text COLLATE "C" PRIMARY KEY, available bigint)',
            f"INSERT INTO stock VALUES ('item', {PLENTY})",
        ],
        "UPDATE stock SET available = available - 1 WHERE key = 'item' AND available >= 1;",
        "SELECT available FROM stock",
        adds=-1,
    ),
    "sc_stock_take": Load(
        [f"SELECT sc_stock_add('item', {PLENTY})"],
        "SELECT sc_stock_take('item');",
        "SELECT sc_stock_left('item')",
        adds=-1,
    ),
}
SETTINGS = ("32 clients", "5 ms of work", "one client")


def variants(take: Load) -> list[Load]:
    slow = replace(take, script=f"BEGIN;\n{take.script}\n\\sleep 5 ms\nCOMMIT;")
    return [take, slow, replace(take, clients=1)]


def sold_out(server: Server) -> Sample:
    setup = ["SELECT sc_stock_add('item', 1000)", "SELECT sc_stock_take('item', 1000)"]
    with server.session(setup) as session, session.connection.transaction():
        session.expect(
            "SELECT count(*) FILTER (WHERE sc_stock_take('item')), 0 FROM generate_series(1, 1000)"
        )
        written = "SELECT sum(n_tup_ins + n_tup_upd + n_tup_del) FROM pg_stat_xact_user_tables"
        # Locking any row takes a transaction id, which shows here as a lock.
        locks = """SELECT count(*) FROM pg_locks
                   WHERE pid = pg_backend_pid() AND locktype NOT IN ('relation', 'virtualxid')"""
        return {"written": int(session.value(written)), "locks": session.value(locks)}


CASES = [
    Case(
        "stock",
        "Stock",
        """Takes of one unit from one plentiful item: by 32 clients, by 32 clients that do 5 ms of
        other work before they commit, and by one client.""",
        {
            at(name, setting): variants(take)[index]
            for index, setting in enumerate(SETTINGS)
            for name, take in TAKES.items()
        },
        [
            Ratio(at("sc_stock_take", setting), at("guarded UPDATE", setting))
            for setting in SETTINGS
        ],
        columns=["rate", "p99"],
    ),
    Case(
        "sold-out",
        "Stock: a sold-out item",
        "What an open transaction holds after 1,000 refused takes, apart from its table locks.",
        {"sc_stock_take": sold_out},
        [Limit("sc_stock_take", metric, at_most=[0]) for metric in ("written", "locks")],
        columns=[],
        rounds=1,
    ),
]
