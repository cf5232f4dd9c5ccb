"""Views and triggers that imitate a counter's give an error, and no rights or locks."""

import pytest

from support import notices, raises_sqlstate


def forge(owner, columns, key, *, shown="*", kind="typed", tail="", temporary=""):
    """Links by renaming a trigger, which no event trigger sees."""
    owner.execute(f"""
        CREATE {temporary} TABLE b {columns};
        CREATE UNIQUE INDEX ON b ({key});
        CREATE {temporary} VIEW m AS SELECT {shown} FROM b WHERE _sc_per_key(bucket, '{{}}') {tail};
        CREATE TRIGGER sc_write INSTEAD OF INSERT OR DELETE ON m
            FOR EACH ROW EXECUTE FUNCTION _sc_view_write();
        CREATE CONSTRAINT TRIGGER renamed AFTER DELETE ON b FROM m
            FOR EACH ROW WHEN (false) EXECUTE FUNCTION _sc_link('{kind}');
        ALTER TRIGGER renamed ON b RENAME TO sc_counter
    """)


@pytest.mark.parametrize(
    ("columns", "kind"),
    [
        ("(k int, bucket int, a sc_sum, b sc_sum, c sc_sum)", "stock"),
        ("(k int, bucket int, n sc_count)", "stock"),
        ("(k text, bucket int, n sc_sum)", "stock"),
        ("(k int, bucket int, n sc_sum)", "tracked"),
        ("(k int, bucket int, n sc_count) PARTITION BY LIST (k)", "tracked"),
        ("(k int, bucket int)", "typed"),
        ("(k int, bucket int, n sc_count)", "other"),
    ],
)
def test_a_kind_that_the_table_does_not_suit(owner, columns, kind):
    forge(owner, columns, "k, bucket", kind=kind)
    for statement in ("INSERT INTO m VALUES ('1')", "CALL sc_compact('m')"):
        with raises_sqlstate("42P16", f'does not have the form of a "{kind}" counter'):
            owner.execute(statement)


def test_a_key_that_repeats_a_column(owner):
    forge(owner, "(k int, bucket int, n sc_count)", "k, " * 30 + "bucket")
    with raises_sqlstate("55000", "no valid unique index"):
        owner.execute("INSERT INTO m VALUES (1, 0, 1)")


def test_a_view_that_groups(owner, installation):
    forge(
        owner,
        "(k text, n sc_count, bucket int)",
        "k, bucket",
        shown="n, k",
        tail="GROUP BY n, k",
    )
    if installation.version >= 18:  # where its columns are no longer the table's
        with raises_sqlstate("55000", "does not show column"):
            owner.execute("INSERT INTO m VALUES (5, 'a')")
    else:
        owner.execute("INSERT INTO m VALUES (5, 'a')")
        assert owner.rows("TABLE m") == [(5, "a")]


def test_a_trigger_that_calls_a_foreign_keys_function(owner):
    owner.execute("CREATE TABLE t (k int PRIMARY KEY, n sc_count)")
    owner.execute('CREATE TRIGGER fake AFTER INSERT ON t EXECUTE FUNCTION "RI_FKey_check_ins"()')
    with raises_sqlstate("0A000", 'it has trigger "fake"'):
        owner.execute("SELECT sc_shard('t')")


def test_a_temporary_counter_does_not_stop_compaction(db, owner):
    forge(owner, "(k int, bucket int, n sc_count)", "k, bucket", temporary="TEMP")
    owner.execute("INSERT INTO b VALUES (1, 5, 1)")
    db.execute("INSERT INTO sc_buckets VALUES ('a', 0, 1), ('a', 1, 1)")
    compactor = db.connect()
    seen = notices(compactor)
    compactor.execute("CALL sc_compact()")
    assert seen == ['skipping broken counter "m": table "b" cannot hold counters: it is temporary']
    assert db.rows("SELECT total FROM sc_buckets") == [(2,)]


def test_an_overload_cannot_take_the_place_of_an_aggregate(db, owner):
    owner.execute("""
        CREATE DOMAIN amount AS int;
        CREATE FUNCTION add(a int, b int) RETURNS int STRICT RETURN a + b;
        CREATE AGGREGATE total(int) (sfunc = add, stype = int);
        CREATE AGGREGATE sc_merge(amount) (sfunc = int4pl, stype = int);
        CREATE TABLE m (k int PRIMARY KEY, n amount); SELECT sc_shard('m');
        CREATE OR REPLACE VIEW m AS SELECT k, n FROM m_buckets
        WHERE _sc_per_key(bucket, ARRAY['total(int)'::regprocedure])
    """)
    db.execute("CREATE FUNCTION total(amount) RETURNS amount RETURN 666")
    with raises_sqlstate("42725", "another function hides aggregate"):
        owner.execute("INSERT INTO m VALUES (1, 1), (1, 1)")


@pytest.fixture
def victim(db):
    """A superuser's table and its count, both locked: whoever asks for a lock times out."""
    db.execute("CREATE TABLE secret (a int) PARTITION BY LIST (a); CREATE TABLE kept (state text)")
    db.execute("CREATE TABLE secret_1 PARTITION OF secret DEFAULT; INSERT INTO secret VALUES (1)")
    db.execute("CALL sc_track('secret_count', 'SELECT count(*) FROM secret')")
    db.execute("INSERT INTO kept VALUES ('precious')")
    return db


def lock_everything(db, mode):
    db.connect().execute(
        f"BEGIN; LOCK secret, kept, secret_count, secret_count_state IN {mode} MODE"
    )


def claim(state="kept", query="secret_count_query", source="secret", only="false"):
    return f"_sc_track_ready('{state}', '{query}', '{source}', {only})"


@pytest.mark.parametrize(
    ("view", "call", "sqlstate"),
    [
        *(
            (f"SELECT 1 WHERE {claim()}", f"SELECT {function}('v')", "42501")
            for function in ("sc_untrack", "sc_repair", "sc_verify")
        ),
        *(
            ("SELECT 1 FROM secret_count_buckets WHERE _sc_per_key(bucket, '{}')", call, "42809")
            for call in (
                "SELECT sc_unshard('v')",
                "SELECT sc_add_column('v', 'n', 'sc_count')",
                "CALL sc_compact('v')",
            )
        ),
        ("SELECT 1", "CALL sc_compact('secret_count_buckets')", "42501"),
        ("SELECT 1", "SELECT _sc_bucket_rows('secret_count')", "42501"),
        ("SELECT 1", "SELECT _sc_track_state('secret_count')", "42501"),
        ("SELECT 1", f"SELECT {claim()}", "42809"),
    ],
)
def test_naming_a_relation_takes_no_lock_on_it(victim, owner, view, call, sqlstate):
    owner.execute(f"CREATE VIEW v AS {view}; SET lock_timeout = '1s'")
    lock_everything(victim, "ACCESS EXCLUSIVE")
    with raises_sqlstate(sqlstate):
        owner.execute(call)


@pytest.mark.parametrize(
    "trigger",
    [
        """AFTER INSERT ON mine_1 FOR EACH ROW WHEN (_sc_track_row('secret_count', NEW.tableoid))
           EXECUTE FUNCTION _sc_link('source')""",
        """BEFORE TRUNCATE ON mine_1 WHEN ('secret_count'::regclass IS NOT NULL)
           EXECUTE FUNCTION _sc_track_truncate()""",
    ],
    ids=["row", "truncate"],
)
def test_a_trigger_on_ones_own_table_leaves_anothers_count_alone(victim, owner, trigger):
    owner.execute(f"""
        CREATE TABLE mine (a int) PARTITION BY LIST (a);
        CREATE TABLE mine_1 PARTITION OF mine DEFAULT;
        CREATE TRIGGER forged {trigger}; SET lock_timeout = '1s'
    """)
    lock_everything(victim, "SHARE")
    owner.execute("INSERT INTO mine VALUES (1); TRUNCATE mine")
    assert victim.value("TABLE secret_count") == 1


@pytest.fixture
def own_count(victim, owner):
    """Makes the owner's real count name other relations as its state or query."""
    owner.execute("CREATE TABLE t (a int)")
    owner.execute("CALL sc_track('v', 'SELECT a, count(*) FROM t GROUP BY a')")

    def rename_parts(state="v_state", query="v_query"):
        owner.execute(f"""
            CREATE OR REPLACE VIEW v AS SELECT a, sc_rows::bigint AS count FROM v_buckets
            WHERE _sc_per_key(bucket, '{{}}') AND {claim(state, query, "t")}""")

    return rename_parts


def test_a_superuser_gives_away_and_drops_only_real_parts(victim, own_count):
    own_count(state="kept", query="secret_count_query")
    victim.execute("ALTER VIEW v OWNER TO owner")  # as every restore does
    assert victim.value("SELECT state FROM sc_status WHERE counters = 'v'::regclass") == "broken"
    victim.execute("SELECT sc_untrack('v')")
    assert (
        victim.rows("""SELECT relowner::regrole::text FROM pg_class
                          WHERE relname IN ('kept', 'secret_count_query')""")
        == [("postgres",)] * 2
    )


@pytest.mark.parametrize("part", [{"state": "kept"}, {"state": "999999"}, {"query": "999999"}])
def test_only_the_real_state_table_is_emptied(victim, owner, own_count, part):
    victim.execute("GRANT ALL ON kept TO owner")
    own_count(**part)
    # With its real state table the count becomes stale, and the write goes through.
    for statement in ("SELECT sc_repair('v')", "CALL sc_retrack('v')", "TRUNCATE t; TABLE v"):
        with raises_sqlstate("55000", "were altered|lost the link|is stale"):
            owner.execute(statement)
    assert victim.value("TABLE kept") == "precious"


def test_the_query_view_cannot_belong_to_a_stranger(victim, owner, own_count):
    victim.execute("CREATE ROLE heir; ALTER VIEW v_query OWNER TO heir")
    owners = "SELECT DISTINCT relowner::regrole::text FROM pg_class WHERE relname ~ '^v(_|$)'"
    assert victim.rows(owners) == [("heir",)]

    victim.execute("ALTER EVENT TRIGGER sc_after_ddl DISABLE")
    victim.execute("ALTER VIEW v_query OWNER TO owner")
    with raises_sqlstate("42501", "without the rights of the owner") as caught:
        owner.execute("INSERT INTO t VALUES (1)")
    victim.execute(caught.value.diag.message_hint.removeprefix("Run: "))
    owner.execute("INSERT INTO t VALUES (1)")
    assert victim.rows("TABLE v") == [(1, 1)]


def test_the_trigger_privilege_cannot_link_a_table(victim, owner):
    """Parsing the array runs the domain's check, which makes the name mean another table."""
    victim.execute("GRANT TRIGGER ON kept TO owner")
    owner.execute("""
        CREATE VIEW v AS SELECT 1;
        CREATE FUNCTION decoy() RETURNS boolean LANGUAGE plpgsql
            AS 'BEGIN CREATE TEMP TABLE IF NOT EXISTS kept (); RETURN true; END';
        CREATE DOMAIN bait AS int CHECK (decoy())
    """)
    with raises_sqlstate("42501", "must be owner of table kept"):
        owner.execute("""CREATE CONSTRAINT TRIGGER sc_counter AFTER DELETE ON kept FROM v
                         FOR EACH ROW WHEN ('{1}'::bait[] IS NULL)
                         EXECUTE FUNCTION _sc_link('x')""")
