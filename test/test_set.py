"""sc_set where only the extension can go.  test_editions.py has the rest."""

import pytest

from support import concurrently, raises_sqlstate

TABLE = "CREATE TABLE v (tenant text PRIMARY KEY, n sc_count); SELECT sc_shard('v')"


@pytest.mark.parametrize(("limited", "open_to_all"), [("INSERT", "DELETE"), ("DELETE", "INSERT")])
def test_it_obeys_the_policies_of_both_commands(db, owner, limited, open_to_all):
    clause = {"INSERT": "WITH CHECK", "DELETE": "USING"}
    db.execute("CREATE ROLE a LOGIN")
    owner.execute(f"""{TABLE}; INSERT INTO v VALUES ('a', 1), ('b', 2); GRANT ALL ON v TO a;
        ALTER TABLE v_buckets ENABLE ROW LEVEL SECURITY;
        CREATE POLICY reading ON v_buckets FOR SELECT USING (true);
        CREATE POLICY own ON v_buckets FOR {limited} {clause[limited]} (tenant = current_user);
        CREATE POLICY any_key ON v_buckets FOR {open_to_all} {clause[open_to_all]} (true)""")
    a = db.connect(user="a")
    a.execute("SELECT sc_set(('a', 10)::v)")
    for key in ("b", "unknown"):
        with raises_sqlstate("42501", "row-level security"):
            a.execute(f"SELECT sc_set(('{key}', 20)::v)")
    assert db.rows("TABLE v ORDER BY 1") == [("a", 10), ("b", 2)]


def test_other_kinds_are_refused(db):
    db.execute("CREATE TABLE t (k int)")
    db.execute("CALL sc_track('counts', 'SELECT k, count(*) FROM t GROUP BY k')")
    for row in ("(1, 1)::counts", "('seat', 1)::sc_stock"):
        with raises_sqlstate("42809", "not a sharded table"):
            db.execute(f"SELECT sc_set({row})")
    with raises_sqlstate("42809", "not a counter"):
        db.execute("SELECT sc_set(('a', 0, 1, NULL)::sc_buckets)")


def test_any_column_and_a_record_variable(db):
    db.execute("""
        CREATE TABLE s (took sc_stats, k text PRIMARY KEY); SELECT sc_shard('s');
        INSERT INTO s VALUES (1, 'a'), (3, 'a');
        DO $$ DECLARE r record := (7, 'a')::s; BEGIN PERFORM sc_set(r); END $$;
        INSERT INTO s VALUES (9, 'a')""")
    assert db.value("SELECT took::text FROM s") == "(2,16,130,7,9)"


def test_an_index_on_totals_follows(db):
    db.execute("CALL sc_create_index('sc_counters', 'total DESC')")
    db.execute("SELECT sc_increment(i::text, i) FROM generate_series(1, 50) i")
    db.execute("SET enable_seqscan = off; BEGIN; SELECT sc_set('50', 0), sc_set('1', 99)")
    top = "SELECT total FROM sc_counters ORDER BY total DESC LIMIT 2"
    assert db.rows(top) == [(99,), (49,)]
    db.execute("COMMIT")
    assert db.rows(top) == [(99,), (49,)]


def test_an_import_that_spills(db):
    db.execute("SET maintenance_work_mem = '1MB'")
    each = "FROM generate_series(1, 12000) i"
    db.execute(f"BEGIN; SELECT count(sc_increment(i::text, 5)) {each}")
    assert db.value(f"SELECT sum(sc_set(i::text, i)) {each}") == 5 * 12000
    db.execute("COMMIT")
    assert db.value("SELECT count(*) FROM sc_buckets WHERE total = key::int") == 12000
    assert db.value("SELECT count(*) FROM sc_buckets") == 12000


def test_the_turn_is_taken_once_and_outlasts_prepare(db):
    db.execute("BEGIN; SAVEPOINT s; SELECT sc_set('a', 1); ROLLBACK TO s")
    db.execute("SELECT sc_set('a', i) FROM generate_series(1, 100) i")
    assert db.value("SELECT pg_stat_get_xact_tuples_inserted('sc_buckets'::regclass)") == 2
    db.execute("PREPARE TRANSACTION 'first'")
    second = db.connect()

    def commit():
        db.wait_until_blocked(second.info.backend_pid)
        db.execute("COMMIT PREPARED 'first'")

    assert concurrently(lambda: second.value("SELECT sc_set('a', 200)"), commit)[0] == 100
    assert db.value("SELECT sc_total('a')") == 200


def test_rows_in_the_last_bucket_and_of_other_nodes(db):
    db.execute("INSERT INTO sc_buckets VALUES ('a', 65535, 4), ('a', 0, 1), ('b', 65536, 2)")
    assert db.value("SELECT sc_set('a', 9)") == 5
    with raises_sqlstate("55000"):
        db.execute("SELECT sc_set('b', 9)")
    assert db.rows("SELECT key, total FROM sc_counters ORDER BY 1") == [("a", 9), ("b", 2)]
