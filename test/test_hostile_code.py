"""A set of hostile functions, in each place where a counter calls a user's code.

src/README.md lists the places.  vetted() does whatever the setting test.act names, so that
a test can choose the moment.
"""

import time

import psycopg
import pytest

from async_support import PRELOADED, flushed, start_worker, status
from spills import LEAST_MEMORY
from sql_keys import key_type
from support import raises_sqlstate
from totals import spread

# What each does, and the SQLSTATE that it then fails with
ACTS = {
    "query": ("PERFORM FROM public.ledger", None),
    "cursor": ("OPEN c FOR TABLE public.ledger", None),
    "read": ("PERFORM public.sc_total('other')", None),
    "error": ("RAISE division_by_zero", "22012"),
    "set_clause": ("PERFORM public.with_settings(1)", None),
    "set_clause_error": ("PERFORM public.with_settings(0)", "22012"),
    "set_then_error": ("SET enable_seqscan = on; SET jit = on; RAISE division_by_zero", "22012"),
    "set_role": ("SET ROLE postgres", "42501"),
    "increment": ("PERFORM public.sc_increment('other')", "0A000"),
    "ddl": ("TRUNCATE public.ledger", "0A000"),
    "commit": ("COMMIT", "2D000"),
    "foreign_copy": ("COPY public.remote FROM '/dev/null'", "0A000"),
    "routed_copy": ("COPY public.routed FROM '/dev/null'", "0A000"),
}
# These are refused only in a commit, and only as a wrapper's first use.
FOREIGN = {"foreign_copy", "routed_copy"}

HOSTILE = f"""
    CREATE EXTENSION postgres_fdw;
    CREATE SERVER self FOREIGN DATA WRAPPER postgres_fdw OPTIONS (host 'HOST', dbname 'DATABASE');
    CREATE USER MAPPING FOR PUBLIC SERVER self OPTIONS (user 'postgres');
    CREATE TABLE ledger (n int);
    CREATE TABLE routed (n int) PARTITION BY LIST (n);
    CREATE FOREIGN TABLE remote PARTITION OF routed DEFAULT
        SERVER self OPTIONS (table_name 'ledger');
    CREATE FUNCTION with_settings(n int) RETURNS int LANGUAGE sql SET enable_seqscan = on
        SET random_page_cost = 2 SET lock_timeout = 77 RETURN 1 / n;
    CREATE FUNCTION act(name text) RETURNS void SECURITY DEFINER LANGUAGE plpgsql AS $$
    DECLARE c refcursor;
    BEGIN
        RAISE WARNING 'acting';
        CASE name {" ".join(f"WHEN '{name}' THEN {act};" for name, (act, _) in ACTS.items())}
        END CASE;
    END $$;
    CREATE FUNCTION vetted(anyelement) RETURNS int IMMUTABLE LANGUAGE plpgsql AS $$
    BEGIN
        IF current_setting('test.act', true) <> '' THEN
            PERFORM public.act(current_setting('test.act'));
        END IF;
        RETURN 0;
    END $$
"""


def aggregate(body, result="amount"):
    return f"""
        CREATE DOMAIN amount AS int; CREATE DOMAIN checked AS int CHECK (vetted(VALUE) = 0);
        CREATE FUNCTION add(a amount, b amount) RETURNS {result} STRICT RETURN {body};
        CREATE AGGREGATE sc_merge(amount) (sfunc = add, stype = amount);"""


def table(key="text", value="sc_count"):
    return f"CREATE TABLE t (k {key} PRIMARY KEY, n {value}); SELECT sc_shard('t');"


TEXT, TAG, TAGS = "i::text", "ROW(i::text)::tag", "ARRAY[ROW(i::text)::tag]"

# The table's definition, and its key number i
PLACES = {
    "comparison": (key_type(comparing="vetted(a)") + table("tag"), TAG),
    "element's comparison": (key_type(comparing="vetted(a)") + table("tag[]"), TAGS),
    "hash": (key_type(hashing="vetted(a)") + table("tag"), TAG),
    "merge": (aggregate("a + b + vetted(a)") + table(value="amount"), TEXT),
    "domain": (aggregate("(a + b)::checked") + table(value="amount"), TEXT),
    "index": (f"{table()} CREATE INDEX ON t_buckets (vetted(k))", TEXT),
    "index on totals": (f"{table()} CALL sc_create_index('t', '(n + vetted(n))')", TEXT),
    "predicate": (f"{table()} CREATE INDEX ON t_buckets (k) WHERE vetted(k) = 0", TEXT),
    "statistics": (f"{table()} CREATE STATISTICS s ON (k || vetted(1)::text) FROM t_buckets", TEXT),
    "check": (f"{table()} ALTER TABLE t_buckets ADD CHECK (vetted(k) = 0)", TEXT),
}
SETTINGS = "SELECT name, setting FROM pg_settings WHERE name <> 'test.act'"
# Far from what the write path swaps in
SESSION = {
    **LEAST_MEMORY,
    "random_page_cost": 1.1,
    "jit": "on",
    "plan_cache_mode": "force_custom_plan",
}


def prepare(db):
    db.execute(HOSTILE.replace("HOST", str(db.cluster.directory)).replace("DATABASE", db.name))


def endure(db, act, before, moment, refusal):
    """Returns whether the moment's statement went through."""
    session, warnings = db.connect(settings=SESSION), []
    session.add_notice_handler(lambda notice: warnings.append(notice.message_primary))
    session.execute("LOAD 'plpgsql'; SELECT sc_total('')")
    settings = dict(session.rows(SETTINGS))
    session.execute(f"BEGIN; {before}; SET LOCAL test.act = '{act}'")
    try:
        session.execute(moment)
        session.execute("SET LOCAL test.act = ''; COMMIT" if moment != "COMMIT" else "SELECT")
        sqlstate = None
    except psycopg.Error as error:
        sqlstate = error.sqlstate
        session.execute("ROLLBACK")
    assert (act, sqlstate) == (act, refusal)
    assert "acting" in warnings, act
    assert settings.items() <= dict(session.rows(SETTINGS)).items(), act
    assert session.rows("SELECT name FROM pg_cursors WHERE name <> ''") == [], act
    assert session.rows("SELECT * FROM pg_ls_tmpdir()") == [], act
    session.close()
    return sqlstate is None


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("moment", ["commit", "commit of a spill", "early write", "compaction"])
def test_writes(db, need_extension, place, moment):
    need_extension("postgres_fdw")
    definition, key = PLACES[place]
    prepare(db)
    db.execute(f"{definition}; CREATE DOMAIN unrelated AS int")
    db.execute(f"INSERT INTO t SELECT {key}, 1 FROM generate_series(0, 0) i")
    total = 1
    for number, act in enumerate(ACTS):
        keys = f"SELECT {key}, 1 FROM generate_series({number}, {number} + 1) i"
        before, statement = f"INSERT INTO t {keys}", "COMMIT"
        if moment == "commit of a spill":  # the second INSERT is in another run than the first
            before += f"""; SELECT count(sc_increment(rpad(i::text, 1800)))
                          FROM generate_series(1, 600) i; {before}"""
        elif moment == "early write":
            statement = "ALTER DOMAIN unrelated DROP NOT NULL"
        elif moment == "compaction":
            before = f"INSERT INTO t_buckets (k, n, bucket) SELECT s.*, b FROM ({keys}) s, "
            before += f"generate_series({number} * 2 + 1, {number} * 2 + 2) b"
            statement = "CALL sc_compact('t')"
        refusal = None if act in FOREIGN and statement != "COMMIT" else ACTS[act][1]
        # The first key of each turn is stored, and the second is new.
        if endure(db, act, before, statement, refusal):
            total += 2 if moment in ("commit", "early write") else 4
        else:
            db.execute(f"INSERT INTO t {keys}")
            total += 2
        assert db.value("SELECT sum(n) FROM t") == total, act


@pytest.mark.parametrize("place", ["comparison", "merge", "domain", "check", "tracked"])
def test_calls_and_reads(db, need_extension, place):
    need_extension("postgres_fdw")
    prepare(db)
    if place == "tracked":
        db.execute("CREATE TABLE t (k text, n int)")
        db.execute("CALL sc_track('v', 'SELECT sum(n + vetted(k)) FROM t')")
    definition, key = PLACES.get(place, ("SELECT", TEXT))
    db.execute(definition)
    add = f"INSERT INTO t SELECT {key}, 1 FROM generate_series(1, 3) i"
    db.execute(add)
    total = 3
    for act, (_, refusal) in ACTS.items():
        # The failure is rolled back to a savepoint, and the transaction goes on.
        session = db.connect()
        session.execute(f"BEGIN; {add}; SAVEPOINT s; SET LOCAL test.act = '{act}'")
        if refusal and act not in FOREIGN:
            with raises_sqlstate(refusal):
                session.execute(add)
        else:
            session.execute(add)
        session.execute(f"ROLLBACK TO s; {add}; COMMIT")
        total += 6
        assert db.value("TABLE v" if place == "tracked" else "SELECT sum(n) FROM t") == total, act


# A worker has no setting of ours, and no current query.
ACTS_BY_KEY_IN_WORKERS = """
    CREATE OR REPLACE FUNCTION vetted(anyelement) RETURNS int IMMUTABLE LANGUAGE plpgsql AS $$
    BEGIN
        IF current_query() IS NULL AND $1 <> '' THEN PERFORM public.act($1); END IF;
        RETURN 0;
    END $$"""


@pytest.mark.parametrize("place", ["comparison", "merge"])
def test_the_upkeep_worker(db, need_extension, place):
    """Each act has a table.  Whatever becomes of its compaction, the worker goes on to the next."""
    need_extension("postgres_fdw")
    prepare(db)
    db.execute(f"""
        {ACTS_BY_KEY_IN_WORKERS};
        {key_type(comparing="vetted(a.name)" if place == "comparison" else "0")}
        CREATE DOMAIN label AS text;
        CREATE FUNCTION either(a label, b label) RETURNS label STRICT
            RETURN left(a, 99 + {"vetted(a::text)" if place == "merge" else "0"});
        CREATE AGGREGATE sc_merge(label) (sfunc = either, stype = label);
        ALTER DATABASE {db.name} SET sharded_counter.compact_interval = 1""")
    tables = {f"t_{act}": act for act in [*ACTS, ""]}
    for name in tables:
        db.execute(f"""CREATE TABLE {name} (k tag PRIMARY KEY, n sc_count, act label);
                       SELECT sc_shard('{name}')""")
    start = db.cluster.logfile.stat().st_size
    spread(
        db, ";".join(f"INSERT INTO {t} VALUES (ROW('{a}'), 1, '{a}')" for t, a in tables.items())
    )
    for name, act in tables.items():
        if act and act not in FOREIGN and ACTS[act][1]:
            failure = f"OID {db.value('SELECT %s::regclass::oid', [f'{name}_buckets'])}:"
            while failure not in db.cluster.log(start):
                time.sleep(0.05)
        else:
            db.wait_until(f"SELECT count(*) = 1 FROM {name}_buckets")
        assert db.rows(f"SELECT n, act FROM {name}") == [(2, act)]


@pytest.mark.parametrize(
    "definition",
    [
        "CREATE INDEX ON sc_buckets (vetted(nullif(key, 'good')))",
        "ALTER TABLE sc_buckets ADD CHECK (vetted(nullif(key, 'good')) = 0)",
    ],
    ids=["index", "check"],
)
def test_the_asynchronous_worker(new_server, need_extension, definition):
    need_extension("postgres_fdw")
    db = new_server(PRELOADED)
    prepare(db)
    db.execute(f"{ACTS_BY_KEY_IN_WORKERS}; {definition}")
    pid = start_worker(db)
    for act in ACTS:
        db.execute("SELECT sc_increment_async(%s), sc_increment_async('good')", [act])
    refused = {act for act, (_, refusal) in ACTS.items() if refusal}
    assert flushed(db) == dict.fromkeys(ACTS.keys() - refused, 1) | {"good": len(ACTS)}
    assert status(db, "errors") == len(refused)
    assert start_worker(db) == pid


@pytest.mark.parametrize(
    ("type_", "function", "values", "merged"),
    [
        ("int4range", "range_intersect_agg_transfn", ["[1,10)", "[3,20)"], "[3,10)"),
        ("int4multirange", "multirange_intersect_agg_transfn", ["{[1,9)}", "{[3,20)}"], "{[3,9)}"),
        ("bigint[]", "int4_avg_combine", ["{1,2}", "{3,4}"], "{4,6}"),
        ("float8[]", "float8_combine", ["{1,2,0}", "{1,2,0}"], "{2,4,0}"),
    ],
)
def test_a_function_that_runs_only_in_an_aggregate(db, type_, function, values, merged):
    db.execute(f"CREATE AGGREGATE sc_merge({type_}) (sfunc = {function}, stype = {type_})")
    db.execute(table("int", type_))
    for value in values:
        db.execute(f"INSERT INTO t VALUES (1, '{value}')")
    db.execute(f"INSERT INTO t VALUES (2, '{values[0]}'), (2, '{values[1]}')")
    assert db.rows("SELECT n::text FROM t") == [(merged,), (merged,)]


def test_a_compaction_that_fails_leaves_no_file(db):
    db.execute("""INSERT INTO sc_buckets
                  SELECT repeat('k', 100) || n, 1, 1 FROM generate_series(1, 20000) n""")
    db.execute("SET work_mem = '64kB'; SET temp_file_limit = '1MB'")
    with raises_sqlstate("53400"):
        db.execute("CALL sc_compact()")
    assert db.rows("SELECT * FROM pg_ls_tmpdir()") == []
    db.execute("RESET temp_file_limit")
    db.execute("CALL sc_compact()")
    assert db.rows("SELECT bucket, sum(total) FROM sc_buckets GROUP BY 1") == [(0, 20000)]
    assert db.rows("SELECT * FROM pg_ls_tmpdir()") == []


@pytest.mark.parametrize("moment", ["TABLE v", "CALL sc_compact('v')"])
def test_looking_up_an_indexed_max(db, need_extension, moment):
    need_extension("postgres_fdw")
    prepare(db)
    db.execute("CREATE TABLE t (k int, x int); CREATE INDEX ON t (k, x)")
    db.execute("INSERT INTO t SELECT 1, generate_series(1, 99)")
    db.execute("CALL sc_track('v', 'SELECT k, max(x) FROM t WHERE vetted(x) = 0 GROUP BY k')")
    db.execute("CALL sc_create_index('v', 'max')")
    db.execute("SELECT sc_drop_index('v_max_idx')")
    # The lock keeps the worker from looking it up first.
    before = "LOCK v IN SHARE UPDATE EXCLUSIVE MODE; DELETE FROM t WHERE x = (SELECT max FROM v)"
    early = "ALTER TABLE v_buckets SET (fillfactor = 80)"
    for act in sorted(ACTS.keys() - FOREIGN):
        endure(db, act, f"{before}; {early}", moment, ACTS[act][1])
        assert db.rows("TABLE v") == db.rows("TABLE v_query")


@pytest.mark.parametrize("moment", ["TABLE v", "CALL sc_compact('v')"])
def test_a_stage_of_a_join(db, need_extension, moment):
    need_extension("postgres_fdw")
    prepare(db)
    db.execute("""
        CREATE TABLE parents (id int PRIMARY KEY, weight int); INSERT INTO parents VALUES (1, 2);
        CREATE TABLE children (parent int, n int)""")
    query = "SELECT sum(vetted(weight * n) + weight) FROM children JOIN parents ON id = parent"
    db.execute("CALL sc_track('v', %s)", [query])

    # The repair takes the filing lock, which the worker might otherwise hold.
    total = 0
    for act, (_, refusal) in ACTS.items():
        before = "SELECT sc_repair('v'); INSERT INTO children VALUES (1, 1)"
        total += 2 * endure(db, act, before, moment, None if act in FOREIGN else refusal)
        assert db.value("TABLE v") == total, act
