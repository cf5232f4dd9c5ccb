"""What works on a plain table works beside the extension, and on a counter, in any session."""

import pytest

import estate
from support import notices

PARALLEL = """SET parallel_tuple_cost = 0; SET parallel_setup_cost = 0;
              SET min_parallel_table_scan_size = 0"""
ODD_SETTINGS = {
    "parser": {
        "standard_conforming_strings": "off",
        "backslash_quote": "off",
        "transform_null_equals": "on",
        "array_nulls": "off",
        "xmloption": "document",
        "quote_all_identifiers": "on",
        "datestyle": "German",
        "intervalstyle": "sql_standard",
    },
    "planner": {
        **{f"enable_{node}": "off" for node in ("nestloop", "seqscan", "tidscan", "indexscan")},
        "plan_cache_mode": "force_custom_plan",
        "random_page_cost": "1e12",
        "constraint_exclusion": "on",
    },
    "parallel": {
        "parallel_tuple_cost": 0,
        "parallel_setup_cost": 0,
        "min_parallel_table_scan_size": 0,
    },
}


@pytest.mark.parametrize("kind", ODD_SETTINGS)
def test_every_kind_of_counter_under_odd_settings(db, new_database, kind):
    db.execute(estate.ROLES)
    target = new_database(extension=False, owner="keeper")
    for name, value in ODD_SETTINGS[kind].items():
        db.execute(f"ALTER DATABASE {target.name} SET {name} = '{value}'")
    db.execute(f"ALTER DATABASE {target.name} SET jit = off")  # for the test's own queries
    estate.create(target)
    estate.assert_carries_on(target, 2)
    session = target.connect(user="keeper")
    seen = notices(session)
    session.execute("""
        CREATE TABLE plain (a int); CREATE TEMP TABLE scratch (a int); CREATE INDEX ON plain (a);
        ALTER TABLE plain ADD b int; DROP TABLE plain; SELECT sc_untrack('scores')
    """)
    assert seen == []


def test_internal_statements_are_not_compiled(db):
    """auto_explain shows every statement's plan, and whether JIT was used for it."""
    session = db.connect()
    if not session.value("SELECT pg_jit_available()"):
        pytest.skip("this PostgreSQL has no JIT")
    session.execute("""
        LOAD 'auto_explain'; SET auto_explain.log_min_duration = 0;
        SET auto_explain.log_nested_statements = on; SET auto_explain.log_level = notice
    """)
    seen = notices(session)
    session.execute(
        "SET jit_above_cost = 0; SET enable_nestloop = off; SELECT 1 + count(*) FROM pg_am"
    )
    assert "JIT:" in seen.pop()
    session.execute(
        "CREATE TABLE t (k int PRIMARY KEY, n sc_count); CREATE TEMP TABLE u (); DROP TABLE u"
    )
    session.execute("SELECT sc_shard('t'); INSERT INTO t SELECT 1, 1")
    internal = [plan for plan in seen if "sc_shard('t')" not in plan]
    assert any("Insert on t_buckets" in plan for plan in internal)
    assert [plan for plan in internal if "JIT:" in plan] == []


@pytest.mark.parametrize("ending", ["COMMIT", "PREPARE TRANSACTION 'p'"])
@pytest.mark.parametrize(
    "definition",
    [
        "(k text PRIMARY KEY CHECK (is_allowed(k)), n sc_count)",
        "(k text PRIMARY KEY, n tally)",
    ],
    ids=["check", "merge"],
)
def test_a_function_leaves_a_cursor_open_at_commit(owner, definition, ending):
    seen = notices(owner)
    owner.execute(f"""
        CREATE TABLE allowed AS SELECT 'a' AS k;
        CREATE FUNCTION is_allowed(x text) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
        DECLARE c refcursor; r text;
        BEGIN OPEN c FOR SELECT k FROM public.allowed WHERE k = x; FETCH c INTO r; RETURN FOUND;
        END $$;
        CREATE DOMAIN tally AS int;
        CREATE FUNCTION add(a tally, b tally) RETURNS tally STRICT
            RETURN a + b * is_allowed('a')::int;
        CREATE AGGREGATE sc_merge(tally) (sfunc = add, stype = tally);
        CREATE TABLE hits {definition}; SELECT sc_shard('hits')
    """)
    for _ in range(3):
        owner.execute(f"BEGIN; INSERT INTO hits VALUES ('a', 1); {ending}")
        assert owner.rows("SELECT name FROM pg_cursors WHERE name <> ''") == []
        if ending != "COMMIT":
            owner.execute("COMMIT PREPARED 'p'")
    assert (owner.rows("TABLE hits"), seen) == ([("a", 3)], [])


def test_a_backfill_where_parallel_plans_are_free(db):
    db.execute(f"""
        CREATE FUNCTION try_int(t text) RETURNS int IMMUTABLE LANGUAGE plpgsql
            AS $$BEGIN RETURN t::int; EXCEPTION WHEN others THEN RETURN NULL; END$$;
        CREATE TABLE t AS SELECT (g % 2)::text AS s FROM generate_series(1, 2000) g; {PARALLEL}
    """)
    db.execute("CALL sc_track('v', 'SELECT try_int(s), count(*) FROM t GROUP BY 1')")
    assert db.rows("TABLE v ORDER BY 1") == [(0, 1000), (1, 1000)]
    assert db.rows("SELECT * FROM sc_verify('v')") == []


def test_an_unsafe_merge_function_beside_a_parallel_scan(db):
    db.execute(f"""
        CREATE DOMAIN tally AS int;
        CREATE FUNCTION add(a tally, b tally) RETURNS tally STRICT LANGUAGE plpgsql
            AS $$BEGIN PERFORM txid_current(); RETURN a + b; END$$;
        CREATE AGGREGATE sc_merge(tally) (sfunc = add, stype = tally);
        CREATE TABLE m (k int PRIMARY KEY, n tally); SELECT sc_shard('m');
        INSERT INTO m_buckets VALUES (1, 1, 0), (1, 2, 1);
        CREATE TABLE big AS SELECT g FROM generate_series(1, 2000) g; {PARALLEL}
    """)
    count = "(SELECT count(*) FROM big WHERE g > 0)"
    assert "Gather" in str(db.rows(f"EXPLAIN SELECT {count}"))
    for query in (f"SELECT n, {count} FROM m", f"SELECT (SELECT n FROM m), {count}"):
        assert db.rows(query) == [(3, 2000)]


def test_the_library_is_first_loaded_in_a_parallel_query(db):
    db.execute(f"""
        CREATE TABLE big AS SELECT g FROM generate_series(1, 2000) g;
        CREATE FUNCTION total() RETURNS bigint LANGUAGE plpgsql STABLE PARALLEL RESTRICTED
            AS $$BEGIN RETURN sc_total('a'); END$$;
        ALTER DATABASE {db.name} SET sharded_counter.node_id = 1
    """)
    session = db.connect(settings={"sharded_counter.buckets": 3})
    seen = notices(session)
    session.execute(f"{PARALLEL}; SELECT total(), count(*) FROM big")
    session.execute("SELECT sc_increment('a')")
    assert session.value("SELECT bucket FROM sc_buckets") == 65536
    assert (session.value("SHOW sharded_counter.buckets"), seen) == ("3", [])


def test_constraints_that_are_not_enforced(db, need_version):
    need_version(18)
    db.execute("""
        CREATE TABLE h (k int PRIMARY KEY CHECK (k > 0) NOT ENFORCED,
                        n sc_count CHECK (n > 5) NOT ENFORCED);
        INSERT INTO h VALUES (-1, 1); SELECT sc_shard('h'); INSERT INTO h VALUES (-1, 1)
    """)
    assert db.rows("TABLE h") == [(-1, 2)]


@pytest.mark.parametrize(("constraint", "version"), [("CHECK (k > 0)", 15), ("NOT NULL n", 18)])
def test_compaction_leaves_rows_older_than_a_constraint(db, need_version, constraint, version):
    need_version(version)
    db.execute(f"""
        CREATE TABLE h (k int PRIMARY KEY, n sc_count); SELECT sc_shard('h');
        INSERT INTO h_buckets VALUES (-1, NULL, 0), (-1, NULL, 1), (1, 1, 0), (1, 1, 1);
        ALTER TABLE h_buckets ADD {constraint} NOT VALID
    """)
    db.execute("CALL sc_compact()")
    assert db.rows("SELECT k, n FROM h_buckets ORDER BY k") == [(-1, None), (-1, None), (1, 2)]


def test_an_event_trigger_may_count_and_run_ddl_beside_ours(db):
    db.execute("CREATE TABLE p (id int) PARTITION BY LIST (id)")
    db.execute("CALL sc_track('v', 'SELECT count(*) FROM p')")
    db.execute("""
        CREATE FUNCTION audit() RETURNS event_trigger LANGUAGE plpgsql
            AS $$BEGIN PERFORM public.sc_increment(tg_tag);
                       GRANT SELECT ON public.p TO PUBLIC; END$$;
        CREATE EVENT TRIGGER audit ON ddl_command_end WHEN TAG IN ('CREATE TRIGGER')
            EXECUTE FUNCTION audit();
        CREATE TABLE p1 PARTITION OF p DEFAULT
    """)
    assert db.value("SELECT sc_total('CREATE TRIGGER')") == 1


def test_a_default_keeps_its_null(db):
    db.execute("CREATE TABLE m (k text[] PRIMARY KEY DEFAULT '{NULL}', n sc_count)")
    db.execute("SET array_nulls = off; SELECT sc_shard('m'); INSERT INTO m (n) VALUES (1)")
    assert db.value("SELECT k[1] IS NULL FROM m")


def test_the_scan_below_the_merge_is_estimated_at_all_its_rows(db):
    db.execute("""
        CREATE TABLE c (k int PRIMARY KEY, n sc_count);
        INSERT INTO c SELECT g, 1 + 500 * (g % 300 = 0)::int FROM generate_series(1, 30000) g;
        SELECT sc_shard('c'); ANALYZE c_buckets
    """)
    for settings in ("", "SET enable_indexscan = off", "SET enable_seqscan = off"):
        for keys, stored in (("true", 30000), ("k <= 3000", 3000)):
            db.execute(f"RESET ALL; {settings}")
            (plan,) = db.value(f"EXPLAIN (FORMAT JSON) SELECT * FROM c WHERE n > 100 AND {keys}")
            assert plan["Plan"]["Plan Rows"] == pytest.approx(stored / 300, rel=0.1)
            assert plan["Plan"]["Plans"][0]["Plan Rows"] == pytest.approx(stored, rel=0.1)
