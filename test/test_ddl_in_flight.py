"""DDL that comes between a counter's rows being read or added, and their being used."""

import pytest

from support import concurrently, raises_sqlstate

REDEFINED = "was redefined while this transaction was using it"
LINK = """CREATE CONSTRAINT TRIGGER sc_counter AFTER DELETE ON m_buckets FROM m
          FOR EACH ROW WHEN (false) EXECUTE FUNCTION _sc_link('{}')"""
UNLINK = "DROP TRIGGER sc_counter ON m_buckets"


def view(columns, bucket="bucket", aggregates=""):
    return f"""CREATE OR REPLACE VIEW m AS SELECT {columns} FROM m_buckets
               WHERE _sc_per_key({bucket}, ARRAY[{aggregates}]::regprocedure[])"""


@pytest.fixture
def merged_by_function(owner):
    """Its merge function runs the statement in the setting test.ddl, if there is one."""
    owner.execute("""
        CREATE DOMAIN word AS text;
        CREATE FUNCTION longer(a word, b word) RETURNS word STRICT LANGUAGE plpgsql AS $$
        BEGIN
            EXECUTE coalesce(current_setting('test.ddl', true), '');
            RETURN greatest(a, b);
        END $$;
        CREATE AGGREGATE sc_merge(word) (sfunc = longer, stype = word);
        CREATE TABLE m (k int PRIMARY KEY, a word, b sc_sum);
        SELECT sc_shard('m')
    """)
    return owner


@pytest.mark.parametrize("use", ["COMMIT", "TABLE m"])
def test_a_column_goes_while_a_delta_is_pending(merged_by_function, use):
    owner = merged_by_function
    owner.execute(f"BEGIN; INSERT INTO m VALUES (1, 'x', 1); {UNLINK}; DROP DOMAIN word CASCADE")
    owner.execute(f"{view('k, b')}; {LINK.format('typed')}")
    with raises_sqlstate("55000", REDEFINED):
        owner.execute(use)


def test_the_kind_changes_while_a_delta_is_pending(owner):
    owner.execute("CREATE TABLE m (k text PRIMARY KEY, n sc_count); SELECT sc_shard('m')")
    owner.execute(f"BEGIN; INSERT INTO m VALUES ('a', -1); {UNLINK}; {LINK.format('stock')}")
    with raises_sqlstate("55000", REDEFINED):
        owner.execute("COMMIT")


@pytest.mark.parametrize(
    "ddl",
    [
        "TRUNCATE public.m_buckets",
        "DROP VIEW public.m",
        "ALTER TABLE public.m_buckets SET (fillfactor = 50)",
        "DROP DOMAIN public.word CASCADE",
        "DO $d$ BEGIN EXECUTE 'ALTER DOMAIN public.word SET NOT NULL'; END $d$",
    ],
)
def test_a_merge_function_runs_ddl(merged_by_function, ddl):
    owner = merged_by_function
    owner.execute("INSERT INTO m VALUES (1, 'x', 1)")
    owner.execute("BEGIN; INSERT INTO m SELECT g, 'y' FROM generate_series(1, 20000) g")
    owner.execute("SELECT set_config('test.ddl', %s, true)", [ddl])
    add = "INSERT INTO m SELECT 15000, 'z' FROM generate_series(1, 3)"
    for statement in (add, "TABLE m", "DELETE FROM m"):
        owner.execute("SAVEPOINT s")
        with raises_sqlstate("0A000", "in a function that a counter calls"):
            owner.execute(statement)
        owner.execute("ROLLBACK TO s")
    with raises_sqlstate("0A000", "in a function that a counter calls"):
        owner.execute("COMMIT")
    assert owner.rows("TABLE m") == [(1, "x", 1)]


def test_a_merge_function_searches_the_runs_that_are_being_written(merged_by_function):
    owner = merged_by_function
    owner.execute("BEGIN; SET LOCAL maintenance_work_mem = '1MB'")
    for letter in "abcdef":
        owner.execute(
            "INSERT INTO m SELECT g, repeat(%s, 2000), 1 FROM generate_series(1, 600) g", [letter]
        )
    owner.execute("SET LOCAL test.ddl = 'SELECT b FROM public.m WHERE k = 0'; COMMIT")
    assert owner.rows("SELECT left(a, 1), b, count(*) FROM m GROUP BY 1, 2") == [("f", 6, 600)]


def test_an_aggregate_is_dropped_under_a_cursor(merged_by_function):
    owner = merged_by_function
    owner.execute(f"""
        INSERT INTO m_buckets (k, a, bucket) VALUES (1, 'x', 0), (1, 'y', 1);
        BEGIN; DECLARE c CURSOR FOR TABLE m;
        {view("k, a, b", aggregates="'max(text)'::regprocedure")}; DROP AGGREGATE sc_merge(word)
    """)
    with raises_sqlstate("42883", "does not exist"):
        owner.execute("FETCH c")


def test_a_kept_plan_outlives_the_choice_of_key(owner):
    owner.execute(f"""
        CREATE TABLE m_buckets (k int, bucket int, other int, n sc_count);
        CREATE UNIQUE INDEX ON m_buckets (k, bucket, other);
        CREATE UNIQUE INDEX ON m_buckets (k, bucket);
        CREATE AGGREGATE sc_merge(int) (sfunc = int4pl, stype = int);
        {view("k, other, n", aggregates="'sc_merge(int)'::regprocedure")};
        {LINK.format("typed").replace("sc_counter", "renamed")};
        ALTER TRIGGER renamed ON m_buckets RENAME TO sc_counter;
        INSERT INTO m_buckets VALUES (1, 0, 7, 1);
        PREPARE direct AS SELECT k, n FROM m_buckets WHERE _sc_per_key(bucket, '{{}}')
    """)
    assert owner.rows("EXECUTE direct") == [(1, 1)]
    owner.execute(view("k, other, n", bucket="other"))
    with raises_sqlstate("55000", REDEFINED):
        owner.execute("EXECUTE direct")


def test_a_trigger_retypes_the_counts_table_in_the_middle_of_a_write(owner):
    """The count's WHEN leaves out the first row, so the table is first opened after the change."""
    owner.execute("CREATE TABLE t (k int)")
    owner.execute("CALL sc_track('m', 'SELECT k, count(*) FROM t WHERE k > 1 GROUP BY k')")
    owner.execute("""
        ALTER TABLE m_buckets ADD CHECK (k::text <> '');
        CREATE FUNCTION retype() RETURNS trigger LANGUAGE plpgsql AS $$
        BEGIN
            CREATE OR REPLACE VIEW m AS SELECT 1 AS k, 1::bigint AS count;
            ALTER TABLE m_buckets ALTER k TYPE text;
            RETURN NEW;
        END $$;
        CREATE TRIGGER retype BEFORE INSERT ON t FOR EACH ROW WHEN (NEW.k = 2)
            EXECUTE FUNCTION retype()
    """)
    with raises_sqlstate("55000", REDEFINED):
        owner.execute("INSERT INTO t VALUES (1), (2)")


@pytest.mark.parametrize(
    "key", ["(k text_pattern_ops, j, bucket)", '(k COLLATE "POSIX", j, bucket)', "(j, k, bucket)"]
)
def test_the_key_changes_while_a_delta_is_pending(owner, key):
    owner.execute(f"""
        CREATE TABLE m_buckets (k text, j text, bucket int, n sc_count);
        CREATE UNIQUE INDEX old_key ON m_buckets (k, j, bucket);
        {view("k, j, n")}; {LINK.format("typed")};
        CREATE TRIGGER w INSTEAD OF INSERT ON m FOR EACH ROW EXECUTE FUNCTION _sc_view_write()
    """)
    owner.execute("BEGIN; INSERT INTO m VALUES ('a', 'b', 1)")
    owner.execute(f"DROP INDEX old_key; CREATE UNIQUE INDEX ON m_buckets {key}")
    with raises_sqlstate("55000", REDEFINED):
        owner.execute("COMMIT")


@pytest.mark.parametrize(
    "change",
    [
        "DROP TABLE m_buckets CASCADE",
        *(
            f"""CREATE OR REPLACE VIEW m AS SELECT 1 AS k, 1::sc_count AS n;
                ALTER TABLE m_buckets {alteration}; {view("1 AS k, n")}"""
            for alteration in (
                "ALTER k TYPE text",
                "ADD j int DEFAULT 0, DROP CONSTRAINT m_pkey, ADD PRIMARY KEY (k, j, bucket)",
            )
        ),
    ],
    ids=["dropped", "retyped", "widened"],
)
def test_ddl_between_the_batches_of_a_compaction(db, change):
    db.execute("""
        CREATE TABLE m (k int PRIMARY KEY, n sc_count); SELECT sc_shard('m');
        INSERT INTO m_buckets SELECT 1, 1, generate_series(0, 1);
        ALTER EVENT TRIGGER sc_after_ddl DISABLE
    """)
    compactor, changer = db.connect(), db.connect()
    changer.execute("BEGIN; LOCK m IN SHARE MODE")  # which lets it list the keys, and no more

    def redefine():
        db.wait_until_blocked(compactor.info.backend_pid)
        changer.execute(f"{change}; COMMIT")

    concurrently(lambda: compactor.execute("CALL sc_compact('m')"), redefine)
    if change != "DROP TABLE m_buckets CASCADE":
        assert db.rows("SELECT count(*), sum(n) FROM m_buckets") == [(2, 2)]


def test_the_query_view_is_replaced_and_the_source_retyped(owner):
    owner.execute("CREATE TABLE t (k text, other text); INSERT INTO t VALUES ('1', 'a')")
    owner.execute("CALL sc_track('m', 'SELECT k, count(*) FROM t GROUP BY k')")
    owner.execute("""
        SELECT sc_repair('m');
        CREATE OR REPLACE VIEW m_query AS SELECT other AS k, count(*) FROM t GROUP BY 1;
        DROP TRIGGER m_insert ON t; DROP TRIGGER m_update ON t; DROP TRIGGER m_delete ON t;
        ALTER TABLE t ALTER k TYPE int USING k::int;
        SELECT sc_repair('m')
    """)
    assert owner.rows("TABLE m") == [("a", 1)]


def test_a_composite_type_changes_under_a_compiled_expression(owner):
    owner.execute("""
        CREATE TYPE pair AS (a int); CREATE TABLE t (k int);
        CREATE FUNCTION fields(p pair) RETURNS text IMMUTABLE LANGUAGE plpgsql
            AS 'BEGIN RETURN p::text; END'
    """)
    owner.execute("CALL sc_track('m', 'SELECT fields(ROW(k)::pair) FROM t GROUP BY 1', true)")
    owner.execute("INSERT INTO t VALUES (1)")
    owner.execute("ALTER TYPE pair DROP ATTRIBUTE a, ADD ATTRIBUTE b text")
    owner.execute("INSERT INTO t VALUES (1)")
    assert owner.rows("TABLE m ORDER BY 1") == [("()",), ("(1)",)]


@pytest.fixture
def keyed_by_row(db):
    """A transaction with spilled deltas, whose keys are rows of another table."""
    db.execute("""
        CREATE DOMAIN digit AS int; CREATE TABLE shape (x int, y digit);
        CREATE TABLE m (k shape PRIMARY KEY, n sc_count); SELECT sc_shard('m');
        SET maintenance_work_mem = '1MB'; BEGIN;
        INSERT INTO m SELECT (i, 1)::shape, 1 FROM generate_series(1, 20000) i
    """)
    return db


def test_the_type_of_pending_keys_gets_a_column(keyed_by_row):
    keyed_by_row.execute("ALTER TABLE shape ADD z int")
    probe = "SELECT n FROM m WHERE k = (i, 1, NULL)::shape"
    assert keyed_by_row.value(f"SELECT sum(({probe})) FROM generate_series(1, 100) i") == 100


def test_the_type_of_pending_keys_loses_one_by_cascade(keyed_by_row):
    with raises_sqlstate("55006", "pending increments have keys of that type"):
        keyed_by_row.execute("DROP DOMAIN digit CASCADE")
