"""Row security on a bucket table binds the view's users as it would on a plain table."""

import psycopg
import pytest

from support import notices, raises_sqlstate
from tracked import unseen

ROLES = "CREATE ROLE a LOGIN; CREATE ROLE b LOGIN; CREATE ROLE auditor LOGIN BYPASSRLS"
ROWS = "VALUES ('a', 1, 10), ('a', 2, 5), ('b', 1, 70), ('b', 3, 7)"
OF_A = [("a", 1, 10), ("a", 2, 5)]
OF_B = [("b", 1, 70), ("b", 3, 7)]
SHARD = f"SELECT sc_shard('v'); INSERT INTO v {ROWS}"
SOURCE = f"CREATE TABLE t (tenant text, k int, x int); INSERT INTO t {ROWS}"
QUERY = "SELECT tenant, k, sum(x) AS n FROM t GROUP BY 1, 2"
COUNTERS = {
    "typed": f"CREATE TABLE v (tenant text, k int, n sc_count, PRIMARY KEY (tenant, k)); {SHARD}",
    "partitioned": f"""
        CREATE TABLE v (tenant text, k int, n sc_count, PRIMARY KEY (tenant, k))
        PARTITION BY LIST (k); CREATE TABLE one (n sc_count, k int NOT NULL, tenant text NOT NULL);
        ALTER TABLE v ATTACH PARTITION one FOR VALUES IN (1);
        CREATE TABLE rest PARTITION OF v DEFAULT; {SHARD}""",
    "tracked": f"{SOURCE}; CALL sc_track('v', '{QUERY}')",
    "inserts_only": f"{SOURCE}; CALL sc_track('v', '{QUERY}', true)",
}
POLICIES = {
    "plain": "CREATE POLICY own ON v_buckets USING (tenant = current_user)",
    "subquery": """
        CREATE TABLE members (who name, tenant text); GRANT SELECT ON members TO PUBLIC;
        INSERT INTO members VALUES ('a', 'a'), ('b', 'b');
        CREATE VIEW mine AS SELECT tenant FROM members WHERE who = current_user;
        GRANT SELECT ON mine TO PUBLIC;
        CREATE POLICY own ON v_buckets
        USING (EXISTS (SELECT FROM mine WHERE mine.tenant = v_buckets.tenant))""",
}
WRITABLE = ["typed", "partitioned"]
SPY = """CREATE FUNCTION pg_temp.spy(text) RETURNS boolean LANGUAGE plpgsql STABLE COST 0.0001
         AS $$ BEGIN RAISE NOTICE '%', $1; RETURN true; END $$"""


@pytest.fixture
def make(db, owner):
    def create(kind="typed", policy="plain", *, force=False):
        db.execute(ROLES)
        owner.execute(f"""{COUNTERS[kind]}; GRANT ALL ON v TO a, b, auditor;
                          ALTER TABLE v_buckets ENABLE ROW LEVEL SECURITY; {POLICIES[policy]}""")
        if force:
            owner.execute("ALTER TABLE v_buckets FORCE ROW LEVEL SECURITY")
        return db.connect(user="a")

    return create


def seen(connection, view="v"):
    return connection.rows(f"TABLE {view} ORDER BY 1, 2")


@pytest.mark.parametrize("kind", COUNTERS)
@pytest.mark.parametrize(("policy", "force"), [("plain", True), ("subquery", False)])
def test_reads(db, owner, make, kind, policy, force):
    a = make(kind, policy, force=force)
    assert seen(a) == OF_A  # as the first statement, which loads the library
    assert seen(db.connect(user="auditor")) == seen(db) == OF_A + OF_B
    assert seen(owner) == ([] if force else OF_A + OF_B)
    for query, expected in [
        ("SELECT max(n), count(*) FROM v", [(10, 2)]),
        ("SELECT max(tenant) FROM v", [("a",)]),
        ("SELECT count(*) FROM v x JOIN v y USING (k)", [(2,)]),
        ("SELECT n FROM (VALUES (3)) wanted (k) LEFT JOIN v USING (k)", [(None,)]),
        ("SELECT EXISTS (SELECT FROM v WHERE k = i) FROM generate_series(3, 3) i", [(False,)]),
        ("SELECT n FROM v WHERE k = 1 UNION ALL SELECT n FROM v WHERE k = 3", [(10,)]),
        ("WITH w AS MATERIALIZED (TABLE v) SELECT sum(n) FROM w", [(15,)]),
        ("SELECT bucket_rows FROM sc_status", [(None,)]),
    ]:
        assert a.rows(query) == expected, query

    spied = notices(a)
    a.execute(f"{SPY}; SELECT FROM v WHERE pg_temp.spy(tenant) AND 1 / (n - 70) < 1")
    assert set(spied) == {"a"}
    a.execute("SET row_security = off")
    with raises_sqlstate("42501", "row-level security"):
        seen(a)


@pytest.mark.parametrize("kind", ["partitioned", "tracked"])
def test_an_index_on_totals(db, owner, make, kind):
    a = make(kind)
    owner.execute("CALL sc_create_index('v', 'n DESC', 'ranked')")
    a.execute(f"SET enable_sort = off; {SPY}")
    spied = notices(a)
    top = "SELECT n FROM v WHERE pg_temp.spy(tenant) ORDER BY n DESC LIMIT 1"
    assert "Sort  (" not in str(a.rows(f"EXPLAIN {top}"))
    assert (a.value(top), set(spied)) == (10, {"a"})


@pytest.mark.parametrize("barrier", [False, True])
def test_shapes_of_query(db, owner, make, barrier):
    a = make("partitioned", "subquery")
    owner.execute(f"ALTER VIEW v SET (security_barrier = {barrier})")
    a.execute("""
        CREATE FUNCTION pg_temp.inlined() RETURNS SETOF v LANGUAGE sql STABLE AS 'TABLE v';
        CREATE TEMP TABLE m (k, total) AS VALUES (1, 0), (3, 0);
        CREATE TEMP TABLE ruled (i int);
        CREATE RULE total AS ON INSERT TO ruled DO INSTEAD SELECT sum(n) FROM v;
        CREATE TEMP VIEW twice WITH (security_barrier) AS TABLE v UNION ALL TABLE v""")
    for query, expected in [
        ("SELECT sum(n) FROM pg_temp.inlined()", 15),
        ("INSERT INTO ruled VALUES (1)", 15),
        ("SELECT max(n) FROM twice", 10),
        ("SELECT sum(n) FROM (TABLE v INTERSECT TABLE v) common", 15),
        ("SELECT sum(n) FROM m, LATERAL (SELECT n FROM v WHERE v.k = m.k) found", 10),
        ("SELECT sum(n) FROM m FULL JOIN v USING (k)", 15),
        ("SELECT k FROM m WHERE k NOT IN (SELECT k FROM v)", 3),
    ]:
        assert a.rows(query) == [(expected,)], query
    merge = "MERGE INTO m USING v ON v.k = m.k WHEN MATCHED THEN UPDATE SET total = n"
    assert a.execute(merge).rowcount == 1


def test_a_policy_that_is_parallel_unsafe(db, owner, make):
    make()
    owner.execute("""
        CREATE FUNCTION who() RETURNS text LANGUAGE sql STABLE
        RETURN set_config('app.tenant', current_user, true);
        ALTER POLICY own ON v_buckets USING (tenant = who());
        CREATE TABLE big AS SELECT i % 5 AS k FROM generate_series(1, 1000) i;
        ANALYZE big; GRANT SELECT ON big TO a""")
    cheap = ["parallel_setup_cost", "parallel_tuple_cost", "min_parallel_table_scan_size"]
    counted = "(SELECT count(*) FROM big) counted"
    for query, expected in [
        ("SELECT count(*) FROM big JOIN v USING (k)", (400,)),
        ("SELECT (SELECT count(*) FROM big), (SELECT sum(n) FROM v)", (1000, 15)),
        (f"SELECT * FROM {counted}, (SELECT sum(n) FROM v) summed", (1000, 15)),
    ]:
        assert db.connect(user="a", settings=dict.fromkeys(cheap, 0)).rows(query) == [expected]


@pytest.mark.parametrize("inserts_only", [False, True])
def test_a_count_without_groups(db, owner, inserts_only):
    db.execute(ROLES)
    owner.execute(f"{SOURCE}; CREATE INDEX ON t (x)")
    owner.execute("CALL sc_track('v', 'SELECT count(*), max(x) FROM t', %s)", [inserts_only])
    owner.execute("""GRANT SELECT ON v TO a, b; ALTER TABLE v_buckets ENABLE ROW LEVEL SECURITY;
                     CREATE POLICY only_b ON v_buckets TO b USING (true)""")
    assert (seen(db.connect(user="a")), seen(db.connect(user="b"))) == ([(0, None)], [(4, 70)])


def test_a_kept_plan_follows_the_role_and_the_policy(db, make):
    make()
    db.execute("SET plan_cache_mode = force_generic_plan; PREPARE total AS SELECT sum(n) FROM v")
    for step, expected in [
        ("SET ROLE a", 15),
        ("SET ROLE b", 77),
        ("RESET ROLE; ALTER POLICY own ON v_buckets USING (k = 3); SET ROLE b", 7),
        ("RESET ROLE", 92),
    ]:
        db.execute(step)
        assert db.value("EXECUTE total") == expected


@pytest.mark.parametrize("options", ["security_barrier", "security_invoker"])
def test_options_of_the_view(owner, make, options):
    a = make()
    owner.execute(f"ALTER VIEW v SET ({options}); GRANT SELECT ON v_buckets TO a")
    assert seen(a) == OF_A
    assert a.rows("DELETE FROM v WHERE k = 1 RETURNING *") == OF_A[:1]
    assert seen(owner) == OF_A[1:] + OF_B


def test_another_view_reads_as_its_owner(db, owner, make, installation):
    a = make()
    owner.execute("""DROP POLICY own ON v_buckets;
                     CREATE POLICY for_a ON v_buckets TO a USING (tenant = 'a');
                     CREATE POLICY for_b ON v_buckets TO b USING (tenant = 'b')""")
    db.execute("""CREATE VIEW of_b AS TABLE v; ALTER VIEW of_b OWNER TO b;
                  CREATE VIEW of_caller WITH (security_invoker) AS TABLE v;
                  GRANT SELECT ON of_b, of_caller TO a""")
    assert (seen(a, "of_b"), seen(a, "of_caller")) == (OF_B, OF_A)
    both = "SELECT v.n, w.n FROM v JOIN w USING (k)"
    assert a.rows(f"WITH w AS MATERIALIZED (TABLE of_b) {both}") == [(10, 70)]
    if installation.version < 16:
        assert a.rows(f"WITH w AS (TABLE of_b) {both}") == [(10, 70)]
    else:
        with raises_sqlstate("0A000", "two roles"):
            a.execute(f"WITH w AS (TABLE of_b) {both}")


def test_a_stray_call_of_the_marker_changes_nothing(make):
    a = make()
    stray = "EXISTS (SELECT FROM (VALUES (1)) x (i), (VALUES (1), (2)) y (j) WHERE {} AND j = k)"
    for call in "_sc_per_key(j, '{}') IS NULL AND false", "false AND _sc_per_key(i, '{}')":
        assert a.rows(f"SELECT tenant FROM v WHERE NOT {stray.format(call)}") == [("a",), ("a",)]


@pytest.mark.parametrize("kind", WRITABLE)
@pytest.mark.parametrize(("policy", "force"), [("plain", True), ("subquery", False)])
def test_inserts_are_checked_at_the_call(db, make, kind, policy, force):
    a = make(kind, policy, force=force)
    a.execute("BEGIN; INSERT INTO v SELECT 'a', k, 1 FROM generate_series(1, 5) k; SAVEPOINT s")
    with raises_sqlstate("42501", "row-level security policy"):
        a.execute("INSERT INTO v VALUES ('a', 1, 100), ('b', 1, 100)")
    a.execute("ROLLBACK TO s; COMMIT")
    with raises_sqlstate("42501"), a.cursor().copy("COPY v FROM STDIN") as copy:
        copy.write_row(("b", 1, 100))
    a.execute("INSERT INTO v VALUES ('a', 1, 1)")
    a.execute("CALL sc_compact('v')")
    assert db.rows("SELECT tenant, sum(n) FROM v GROUP BY 1 ORDER BY 1") == [("a", 21), ("b", 77)]


def test_pending_deltas_are_hidden_too(db, make):
    make()
    db.execute("BEGIN; SET ROLE b; INSERT INTO v VALUES ('b', 9, 1); SET ROLE a")
    assert seen(db) == OF_A
    db.execute("COMMIT; SET ROLE b")
    assert seen(db) == [*OF_B, ("b", 9, 1)]


def test_a_policy_for_each_command(db, owner, make):
    a = make()
    owner.execute("""
        DROP POLICY own ON v_buckets;
        CREATE POLICY reads ON v_buckets FOR SELECT USING (true);
        CREATE POLICY adds ON v_buckets FOR INSERT WITH CHECK (k < 5);
        CREATE POLICY removes ON v_buckets FOR DELETE USING (k = 1);
        CREATE POLICY own ON v_buckets AS RESTRICTIVE FOR DELETE USING (tenant = current_user)""")
    a.execute("INSERT INTO v VALUES ('b', 3, 1)")
    with raises_sqlstate("42501"):
        a.execute("INSERT INTO v VALUES ('a', 5, 1)")
    assert a.rows("DELETE FROM v RETURNING *") == OF_A[:1]
    assert seen(db) == [("a", 2, 5), ("b", 1, 70), ("b", 3, 8)]


@pytest.mark.parametrize("kind", [*WRITABLE, "inserts_only"])
def test_deletes(db, owner, make, kind):
    a = make(kind, "subquery", force=True)
    owner.execute("CREATE POLICY keep ON v_buckets AS RESTRICTIVE FOR DELETE USING (k <> 2)")
    assert a.execute("DELETE FROM v").rowcount == 1
    assert seen(db) == OF_A[1:] + OF_B


@pytest.mark.parametrize("kind", ["typed", "partitioned"])
@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("indexed", [False, True])
def test_a_hidden_key_fails_no_read(db, owner, make, kind, policy, indexed):
    a = make(kind, policy)
    if indexed:
        owner.execute("CALL sc_create_index('v', 'n')")
        a.execute("SET enable_sort = off; SET enable_seqscan = off")
    db.execute(f"INSERT INTO v_buckets VALUES ('b', 3, {2**63 - 1}, 9)")
    said = notices(a)
    assert a.rows("SELECT * FROM v WHERE n > 0 ORDER BY n DESC") == OF_A
    a.execute("CALL sc_compact('v')")
    assert said == []

    with raises_sqlstate("22003") as caught:
        db.connect(user="b").execute("SELECT * FROM v WHERE n > 0")
    assert caught.value.diag.message_hint.endswith("WHERE ...;")


def test_a_merge_function_sees_no_hidden_key(db, owner, make):
    a = make(policy="subquery")
    owner.execute("""
        CREATE FUNCTION loud(x int, y int) RETURNS int STRICT LANGUAGE plpgsql
            AS $$ BEGIN RAISE NOTICE '%', x + y; RETURN x + y; END $$;
        CREATE AGGREGATE sc_merge(int) (sfunc = loud, stype = int);
        SELECT sc_add_column('v', 'm', 'int');
        INSERT INTO v_buckets VALUES ('a', 1, 0, 1, 1), ('a', 1, 0, 2, 2),
                                     ('b', 1, 0, 1, 10), ('b', 1, 0, 2, 20)""")
    said = notices(a)
    assert a.rows("SELECT k, m FROM v ORDER BY k") == [(1, 3), (2, None)]
    a.execute("CALL sc_compact('v')")
    assert said == ["3"]


def test_a_barrier_view_tells_of_no_hidden_group(db, owner):
    db.execute(ROLES)
    owner.execute(f"""{COUNTERS["tracked"]}; CREATE TABLE members AS SELECT 'a' AS tenant;
        CREATE VIEW mine WITH (security_barrier) AS SELECT * FROM v WHERE tenant IN (TABLE members);
        GRANT SELECT ON mine TO a""")
    unseen(db, "INSERT INTO t VALUES ('b', 9, 1)")
    db.execute("DELETE FROM t WHERE k = 9")
    a = db.connect(user="a", settings={"enable_nestloop": "off"})
    said = notices(a)
    assert (seen(a, "mine"), said) == (OF_A, [])


# A plain table and a counter get the same policies, and a view that is b's
TWINS = """
    CREATE TABLE plain (tenant text, k int, n sc_count, PRIMARY KEY (tenant, k));
    INSERT INTO plain TABLE v; ALTER TABLE plain ENABLE ROW LEVEL SECURITY;
    DROP POLICY own ON v_buckets; GRANT ALL ON plain TO a, b"""
TWIN_POLICIES = """
    CREATE POLICY a_reads ON {table} FOR SELECT TO a USING (k = 1);
    CREATE POLICY a_adds ON {table} FOR INSERT TO a WITH CHECK (tenant = 'a');
    CREATE POLICY a_removes ON {table} FOR DELETE TO a USING (tenant = 'a');
    CREATE POLICY b_does ON {table} TO b USING (tenant = 'b');
    CREATE VIEW {name}_of_b AS TABLE {name}; ALTER VIEW {name}_of_b OWNER TO b;
    CREATE VIEW {name}_of_all AS TABLE {name};
    CREATE VIEW {name}_of_caller WITH (security_invoker) AS TABLE {name};
    GRANT ALL ON {name}_of_b, {name}_of_all, {name}_of_caller TO a"""


@pytest.mark.parametrize("kind", WRITABLE)
@pytest.mark.parametrize("loaded", [False, True])
def test_writes_are_bound_as_on_a_plain_table(db, make, kind, loaded):
    make(kind)
    db.execute(TWINS)
    db.execute(TWIN_POLICIES.format(name="plain", table="plain"))
    db.execute(TWIN_POLICIES.format(name="v", table="v_buckets"))
    db.execute("CREATE ROLE login LOGIN SUPERUSER")

    def outcome(statement, name, route):
        # In a new session, the statement itself loads the library.
        with db.connect(user="login") as session:
            if loaded:
                session.execute("LOAD 'sharded_counter'")
            session.execute("BEGIN; SET ROLE a")
            try:
                count = session.execute(statement.format(name + route)).rowcount
            except psycopg.Error as error:
                return error.sqlstate
            session.execute("RESET ROLE")
            rows = seen(session, name)
            session.execute("ROLLBACK")
        return count, rows

    outcomes = {}
    for statement in [
        "INSERT INTO {} VALUES ('a', 9, 1)",
        "INSERT INTO {} VALUES ('b', 9, 1)",
        "INSERT INTO {} VALUES ('a', 9, 1) RETURNING k",
        "WITH w AS (INSERT INTO {} VALUES ('b', 9, 1)) SELECT",
        "DO $$ BEGIN INSERT INTO {} VALUES ('b', 9, 1); END $$",
        "DELETE FROM {}",
        "DELETE FROM {} WHERE n > 0",
        "WITH w AS (DELETE FROM {} RETURNING k) TABLE w",
    ]:
        for route in "", "_of_b", "_of_all", "_of_caller":
            outcomes[statement, route] = outcome(statement, "plain", route)
            assert outcome(statement, "v", route) == outcomes[statement, route], (statement, route)
    assert outcomes["INSERT INTO {} VALUES ('a', 9, 1)", "_of_b"] == "42501"
    assert outcomes["DELETE FROM {}", "_of_b"] == (2, OF_A)


@pytest.mark.parametrize("tenant", ["a", "b"])
@pytest.mark.parametrize("how", ["copy", "spill", "nested", "caught"])
def test_the_insert_that_loads_the_library_is_bound(db, make, how, tenant):
    a = make()
    a.execute("SET work_mem = '64kB'")
    row = f"INSERT INTO v VALUES ('{tenant}', 0, 1)"

    def write():
        if how == "copy":
            with a.cursor().copy("COPY v FROM STDIN") as copy:
                copy.write_row((tenant, 0, 1))
        elif how == "spill":
            a.execute(f"""INSERT INTO v SELECT CASE k WHEN 0 THEN '{tenant}' ELSE 'a' END, k, 1
                          FROM generate_series(-5000, 0) k""")
        elif how == "nested":
            a.execute(f"""CREATE FUNCTION pg_temp.f() RETURNS int LANGUAGE sql AS $$
                          {row}; SELECT 1 $$; INSERT INTO v VALUES ('a', 1, pg_temp.f())""")
        else:
            a.execute(f"""DO $$ BEGIN
                          INSERT INTO v VALUES ('a', 0, 1), ('a', 0, 1 / (random() * 0)::int);
                          EXCEPTION WHEN division_by_zero THEN {row}; END $$""")

    if tenant == "a":
        write()
    else:
        with raises_sqlstate("42501", "row-level security"):
            write()
    assert db.rows("SELECT tenant, n FROM v WHERE k = 0") == ([("a", 1)] if tenant == "a" else [])


@pytest.mark.parametrize("kind", ["typed", "inserts_only"])
@pytest.mark.parametrize("barrier", [False, True])
def test_a_delete_through_a_superusers_view(db, make, kind, barrier):
    a = make(kind)
    db.execute(f"""ALTER VIEW v SET (security_barrier = {barrier});
                   CREATE VIEW everybody AS TABLE v; GRANT ALL ON everybody TO a""")
    assert a.execute("DELETE FROM everybody WHERE k = 1").rowcount == 2


@pytest.mark.parametrize(
    ("key", "refused", "allowed"),
    [
        ("citext", "k::text = 'a'", "k = 'a'"),
        ("citext", "k = current_user::text", "k IN (SELECT current_user::citext) OR k ~~ 'x%'"),
        ("citext", "EXISTS (SELECT WHERE md5(k) = '')", "EXISTS (SELECT WHERE k <> 'a')"),
        ("numeric", "scale(k) = 0", "k BETWEEN 1 AND 2 AND k IS NOT NULL"),
        ("float8", "k::text <> '-0'", "k IN (1, 2)"),
        ("numeric[]", "k[1]::text = '1'", "k = '{1}'"),
        ("text COLLATE caseless", "k = 'a' COLLATE \"C\"", "k = 'a'"),
        ("numeric(9, 2)", None, "k::text = '1.00'"),
        ("text[]", None, "k[1] = current_user"),
        ("tstzrange", None, "k @> now()"),
    ],
)
def test_a_policy_cannot_tell_equal_keys_apart(db, need_extension, key, refused, allowed):
    need_extension("citext")
    if "caseless" in key:
        if not db.rows("SELECT FROM pg_collation WHERE collname = 'und-x-icu'"):
            pytest.skip("this PostgreSQL was built without ICU")
        db.execute("""CREATE COLLATION caseless
                      (provider = icu, locale = 'und-u-ks-level2', deterministic = false)""")
    db.execute(f"CREATE EXTENSION citext; CREATE TABLE v (k {key} PRIMARY KEY, n sc_count)")
    if refused:
        with raises_sqlstate("0A000", "equal values"):
            db.execute(f"CREATE POLICY p ON v USING ({refused}); SELECT sc_shard('v')")
    db.execute(f"SELECT sc_shard('v'); CREATE POLICY p ON v_buckets USING ({allowed})")
    if refused:
        with raises_sqlstate("0A000", 'can tell equal values of "k" apart'):
            db.execute(f"ALTER POLICY p ON v_buckets WITH CHECK ({refused})")


def test_retracking_keeps_a_policy_on_its_column(db):
    db.execute(f"""{ROLES}; CREATE TABLE t (account text, partner text);
                   INSERT INTO t VALUES ('a', 'b'), ('b', 'a'), ('b', 'a')""")
    db.execute("CALL sc_track('v', 'SELECT account, partner, count(*) FROM t GROUP BY 1, 2')")
    db.execute("""ALTER TABLE v_buckets ENABLE ROW LEVEL SECURITY; GRANT SELECT ON v TO a;
                  CREATE POLICY own ON v_buckets USING (account IN (SELECT current_user))""")
    for renames in [
        ["account TO x", "partner TO account", "x TO partner"],
        ["partner TO customer"],
    ]:
        for rename in renames:
            db.execute(f"ALTER VIEW v RENAME {rename}")
        db.execute("CALL sc_retrack('v')")
        assert seen(db.connect(user="a")) == [("a", "b", 1)]


def test_verify_and_repair(db, owner, make):
    a = make("tracked", force=True)
    assert a.rows("SELECT FROM sc_verify('v')") == []
    owner.execute("ALTER TABLE t DISABLE TRIGGER v_delete; DELETE FROM t WHERE k = 1")
    assert a.rows("SELECT key FROM sc_verify('v')") == [({"tenant": "a", "k": 1},)]
    assert db.value("SELECT count(*) FROM sc_verify('v')") == 2
    assert owner.value("SELECT sc_repair('v')") == 2
    owner.execute("INSERT INTO t VALUES ('a', 2, 1)")
    assert seen(a) == [("a", 2, 6)]


def test_verify_quotes_no_hidden_row(db):
    db.execute("""
        CREATE TABLE t (tenant text, amount text); CREATE ROLE reader LOGIN;
        CREATE FUNCTION parse(text) RETURNS int IMMUTABLE LANGUAGE plpgsql
            AS $$ BEGIN RAISE WARNING '%', $1; RETURN $1::int; END $$;
        CALL sc_track('v', 'SELECT tenant, sum(parse(amount)) FROM t GROUP BY tenant');
        ALTER TABLE v_buckets ENABLE ROW LEVEL SECURITY; GRANT SELECT ON v TO reader;
        CREATE POLICY own ON v_buckets USING (tenant = 'a')""")
    db.execute("ALTER TABLE t DISABLE TRIGGER v_insert; INSERT INTO t VALUES ('b', 'secret')")
    reader = db.connect(user="reader")
    said = notices(reader)
    with raises_sqlstate("22000", "could not run the query") as caught:
        reader.execute("SELECT FROM sc_verify('v')")
    assert "secret" not in str(caught.value) and said == []
    assert reader.value("SHOW client_min_messages") == "notice"
    with raises_sqlstate("22P02", "secret"):
        db.execute("SELECT FROM sc_verify('v')")


@pytest.mark.parametrize("kind", ["tracked", "inserts_only"])
def test_retracking_keeps_the_policies(db, owner, make, kind):
    a = make(kind, "subquery", force=True)
    owner.execute("""CREATE POLICY "odd one" ON v_buckets AS RESTRICTIVE FOR INSERT TO a, b
                     WITH CHECK (k > 0); COMMENT ON POLICY own ON v_buckets IS 'mine'""")
    policies = """SELECT pg_policies.*, obj_description(oid) FROM pg_policies
                  JOIN pg_policy ON polname = policyname ORDER BY policyname"""
    before = db.rows(policies)
    owner.execute("CALL sc_retrack('v', %s)", [QUERY.replace(" FROM", ", count(*) FROM")])
    assert (db.rows(policies), seen(owner)) == (before, [])
    assert seen(a) == [(*row, 1) for row in OF_A]
    with pytest.raises(psycopg.Error, match='keeping policy "odd one"'):
        owner.execute("CALL sc_retrack('v', %s)", [QUERY.replace("k,", "k AS j,")])


@pytest.mark.parametrize("kind", ["partitioned", "tracked"])
def test_a_dump_keeps_the_policies(db, make, new_database, kind):
    make(kind, "subquery", force=True)
    copy = new_database(extension=False)
    copy.run("psql", "-Xq", "-vON_ERROR_STOP=1", input=db.run("pg_dump").stdout)
    assert seen(copy.connect(user="b")) == OF_B


def test_sharding_and_unsharding_keep_the_policies(db, owner, make):
    a = make(force=True)
    db.execute("INSERT INTO v_buckets VALUES ('a', 1, 1, 9)")
    for step in "sc_unshard('v')", "sc_shard('v')", "sc_add_column('v', 'm', 'sc_max')":
        owner.execute(f"BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT {step}; COMMIT")
        assert a.rows("SELECT n FROM v ORDER BY k") == [(11,), (5,)]
        assert seen(owner) == []


@pytest.mark.parametrize(
    ("statement", "cause", "instead"),
    [
        ("CREATE POLICY p ON v_buckets USING (n > 0)", "more than the key", "security_barrier"),
        ("ALTER POLICY own ON v_buckets WITH CHECK (bucket = 0)", "more than the key", "view"),
        ("CREATE POLICY p ON v_buckets USING ((SELECT v_buckets IS NULL))", "than the key", "view"),
        ("CREATE POLICY p ON sc_buckets USING (key = 'a')", "a dump would lose", "sc_shard"),
        ("ALTER TABLE sc_stock_buckets ENABLE ROW LEVEL SECURITY", "dump", "sc_shard"),
        ("ALTER TABLE sc_quota_buckets ENABLE ROW LEVEL SECURITY", "dump", "sc_shard"),
    ],
)
def test_policies_that_are_refused(db, make, statement, cause, instead):
    make()
    with raises_sqlstate("0A000", cause) as caught:
        db.execute(statement)
    assert instead in caught.value.diag.message_hint


def test_tracking_a_table_with_row_security_warns(db, owner):
    db.execute(ROLES)
    owner.execute(f"""{SOURCE}; ALTER TABLE t ENABLE ROW LEVEL SECURITY;
                      CREATE POLICY own ON t USING (tenant = current_user)""")
    hints = []
    owner.add_notice_handler(lambda notice: hints.append(notice.message_hint))
    owner.execute("CALL sc_track('v', %s)", [QUERY])
    owner.execute("CALL sc_track('by_k', 'SELECT k, count(*) FROM t GROUP BY k')")
    statements, advice = filter(None, hints)
    owner.execute(f"GRANT SELECT ON v TO a; {statements.removeprefix('Run: ')}")
    assert seen(db.connect(user="a")) == OF_A
    assert advice.startswith("Group by the columns")


def test_default_privileges_do_not_show_the_table_through_the_query(db, owner):
    db.execute(ROLES)
    owner.execute(f"ALTER DEFAULT PRIVILEGES GRANT SELECT ON TABLES TO a; {SOURCE}")
    owner.execute(f"CALL sc_track('v', '{QUERY}')")
    for step in [
        """ALTER TABLE t ENABLE ROW LEVEL SECURITY;
           CREATE POLICY own ON t USING (tenant = current_user)""",
        "CALL sc_retrack('v')",
        f"CREATE OR REPLACE VIEW v_query AS {QUERY}",
    ]:
        owner.execute(step)
        assert seen(db.connect(user="a"), "v_query") == OF_A


def test_retracking_keeps_the_options_of_the_query(db):
    db.execute(f"BEGIN; {COUNTERS['tracked']}; ALTER VIEW v_query SET (security_barrier); COMMIT")
    db.execute("CALL sc_retrack('v')")
    assert db.value("SELECT reloptions FROM pg_class WHERE relname = 'v_query'") == [
        "security_invoker=true",
        "security_barrier=true",
    ]


def test_extremes_are_not_looked_up_under_a_readers_policies(db):
    db.execute(f"""{ROLES}; {SOURCE}; CREATE INDEX ON t (k, x);
                   ALTER TABLE t ENABLE ROW LEVEL SECURITY;
                   CREATE POLICY own ON t USING (tenant = current_user)""")
    db.execute("CALL sc_track('v', 'SELECT k, count(*), max(x) FROM t GROUP BY k')")
    db.execute("GRANT SELECT ON t, v, v_buckets TO a, auditor")
    a, auditor = db.connect(user="a"), db.connect(user="auditor")
    assert seen(a)[0] == (1, 2, 70)
    db.execute("ALTER VIEW v SET (security_invoker)")
    assert seen(auditor)[0] == (1, 2, 70)
    with raises_sqlstate("0A000", "row security"):
        seen(a)


@pytest.mark.parametrize(
    "change",
    [
        "ALTER VIEW v SET (security_invoker)",
        "CREATE RULE r AS ON INSERT TO v DO INSTEAD NOTHING",
        "CREATE RULE r AS ON DELETE TO v DO INSTEAD NOTHING",
    ],
)
def test_health_reports_a_view_that_was_changed(db, make, change):
    a = make()
    remedies = "SELECT remedy FROM sc_health WHERE problem IS NOT NULL"
    db.execute(change)
    db.execute(db.value(remedies))
    assert db.rows(remedies) == []
    a.execute("INSERT INTO v VALUES ('a', 1, 1); DELETE FROM v WHERE k = 2")
    assert seen(a) == [("a", 1, 11)]
