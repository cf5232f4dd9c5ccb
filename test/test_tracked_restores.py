"""A tracked count is right after any restore, with nobody's help."""

import re

import pytest

from support import concurrently, raises_sqlstate
from tracked import AS_A_DUMP, QUERY, assert_exact, cure_by_hint, track, with_auto_repair

SETTLED = "SELECT NOT EXISTS (TABLE v_state)"
PRESENT = [(1, 1, 20), (2, 1, 5)]
EVER = [(1, 2, 30), (2, 1, 5)]
ROW = "INSERT INTO public.t VALUES (1, 20)"
COUNTS = "INSERT INTO public.ever_buckets VALUES (1, 0, 2, 30, 2)"


@pytest.fixture
def archive(db, tmp_path):
    """Has "v", and "ever" with inserts_only, which remembers one more row."""
    track(db, "partitioned")
    db.execute("CALL sc_track('ever', %s, true)", [QUERY])
    db.execute("DELETE FROM t WHERE x = 10")
    db.run("pg_dump", "--format=custom", "--file", tmp_path / "dump")
    return tmp_path / "dump"


def restore(db, archive, *options):
    result = db.run("pg_restore", "--exit-on-error", "--dbname", db.name, *options, archive)
    assert result.stderr == ""


@pytest.fixture
def schema(archive, new_database):
    copy = with_auto_repair(new_database(extension=False))
    restore(copy, archive, "--schema-only")
    return copy


def both(db):
    return db.rows("TABLE v ORDER BY 1"), db.rows("TABLE ever ORDER BY 1")


def test_a_full_restore_is_readable_at_once_and_verified_once(archive, new_database):
    copy = with_auto_repair(new_database(extension=False))
    restore(copy, archive)
    assert both(copy) == (PRESENT, EVER)
    copy.wait_until(SETTLED)
    assert both(copy) == (PRESENT, EVER)
    assert copy.rows("SELECT FROM sc_health WHERE problem IS NOT NULL") == []


@pytest.mark.parametrize(("left_out", "rows"), [("t[12]", []), ("v_buckets", PRESENT)])
def test_a_dump_without_one_tables_data(db, archive, new_database, left_out, rows):
    copy = with_auto_repair(new_database(extension=False))
    script = db.run("pg_dump", "--exclude-table-data", left_out).stdout
    copy.run("psql", "-Xq", "-vON_ERROR_STOP=1", input=script)
    copy.wait_until(SETTLED)
    assert both(copy) == (rows, EVER)


@pytest.mark.parametrize("first", ["buckets", "t1", "t[12]"])
@pytest.mark.parametrize(
    "options", ["", "--disable-triggers", "--single-transaction", "--jobs=4 --disable-triggers"]
)
def test_data_only(db, archive, schema, tmp_path, options, first):
    items = db.run("pg_restore", "--list", archive).stdout.splitlines()
    items.sort(key=lambda item: (not re.search(f"{first} ", item), "buckets " not in item))
    (tmp_path / "list").write_text("\n".join(items))
    restore(schema, archive, "--data-only", "--use-list", tmp_path / "list", *options.split())
    assert both(schema) == (PRESENT, EVER)
    schema.wait_until(SETTLED)
    schema.execute("INSERT INTO t VALUES (2, 1)")
    assert both(schema) == ([(1, 1, 20), (2, 2, 6)], [(1, 2, 30), (2, 2, 6)])


def test_data_only_as_inserts(db, schema):
    script = db.run("pg_dump", "--data-only", "--inserts").stdout
    schema.run("psql", "-Xq", "-vON_ERROR_STOP=1", input=script)
    assert both(schema) == (PRESENT, EVER)


def test_rows_without_their_counts_are_arrivals(archive, schema):
    restore(schema, archive, "--data-only", "--disable-triggers", "-tt1", "-tt2")
    assert both(schema) == (PRESENT, PRESENT)


def errors_of_restore(db, archive, *options):
    result = db.run("pg_restore", "--dbname", db.name, *options, archive, check=False)
    return set(re.findall("ERROR: +(.*)", result.stderr))


def test_data_only_into_a_count_that_has_counted(archive, schema):
    schema.execute("INSERT INTO t VALUES (1, 1)")
    assert errors_of_restore(schema, archive, "--data-only") == {
        'cannot restore the counts of "ever", which has counts already',
        'cannot restore rows that "ever" may have counted already',
    }
    schema.wait_until(SETTLED)
    assert both(schema) == ([(1, 1, 1)],) * 2

    schema.execute("TRUNCATE t, ever_buckets")
    restore(schema, archive, "--data-only")
    assert both(schema) == (PRESENT, EVER)


def test_rows_in_a_later_run_than_their_counts(archive, schema):
    restore(schema, archive, "--data-only", "-tever_buckets")
    schema.wait_until("SELECT NOT EXISTS (SELECT FROM pg_locks WHERE locktype = 'advisory')")
    assert errors_of_restore(schema, archive, "--data-only", "-tt1", "-tt2") == {
        'cannot restore rows that "ever" may have counted already'
    }
    assert both(schema) == ([], EVER)

    script = schema.run("pg_restore", "--data-only", "-tt1", "--file=-", archive).stdout
    schema.run("psql", "-Xq", input=script.replace("SET check_function_bodies = false;", ""))
    assert both(schema) == ([(1, 1, 20)], [(1, 3, 50), (2, 1, 5)])


def test_counts_do_not_replace_what_a_writer_has_added(schema):
    restorer = schema.connect()
    restorer.execute(f"{AS_A_DUMP}; {ROW}")
    schema.execute("INSERT INTO t VALUES (2, 1)")
    with raises_sqlstate("55000", "has counts already"):
        restorer.execute(COUNTS)
    assert schema.rows("TABLE ever ORDER BY 1") == [(1, 1, 20), (2, 1, 1)]


def test_counts_replace_those_of_every_session_of_the_restore(schema):
    sessions = [schema.connect() for _ in range(3)]
    for session in sessions * 2:
        session.execute(f"{AS_A_DUMP}; {ROW}")
    session.execute(f"""BEGIN; SAVEPOINT r; {ROW}; RELEASE r; SAVEPOINT s; {ROW}; ROLLBACK TO s;
                        {COUNTS}; {ROW}; COMMIT""")
    assert schema.rows("TABLE ever") == [(1, 2, 30)]


@pytest.mark.parametrize("undone", ["BEGIN; {}; ROLLBACK", "BEGIN; SAVEPOINT s; {}; ROLLBACK TO s"])
def test_counts_that_were_rolled_back_excuse_no_row(schema, undone):
    restorer = schema.connect()
    restorer.execute(f"{AS_A_DUMP}; COMMIT; {undone.format(COUNTS)}; {ROW}; COMMIT")
    assert schema.rows("TABLE ever") == [(1, 1, 20)]


def test_counts_wait_for_a_compaction(schema):
    restorer, compactor = schema.connect(), schema.connect()
    restorer.execute(f"{AS_A_DUMP}; {ROW}")
    compactor.execute("""BEGIN; WITH gone AS (DELETE FROM ever_buckets RETURNING *)
                         INSERT INTO ever_buckets SELECT 1, 99, 1, 20, 1 FROM gone""")

    def commit_late():
        schema.wait_until_blocked(restorer.info.backend_pid)
        compactor.execute("COMMIT")

    concurrently(lambda: restorer.execute(COUNTS), commit_late)
    assert schema.rows("TABLE ever") == [(1, 2, 30)]


def test_a_mere_writer_cannot_pass_for_a_restore(db, owner):
    track(db)
    db.execute("TRUNCATE t; GRANT INSERT ON t TO owner")
    restorer = db.connect()
    restorer.execute(f"{AS_A_DUMP}; INSERT INTO public.v_buckets SELECT WHERE false")
    owner.execute(f"{AS_A_DUMP}; {ROW}")
    restorer.execute("RESET ALL")
    owner.execute(ROW)
    assert db.rows("TABLE v") == [(1, 2, 40)]


def test_a_migration_with_an_empty_path_is_no_restore(db):
    track(db, inserts_only=True)
    db.connect().execute(f"SET check_function_bodies = off; SET search_path = ''; {ROW}")
    assert db.rows("SELECT n FROM v WHERE k = 1") == [(3,)]


def test_counts_wait_for_rows_that_are_being_loaded(schema):
    rows, counts = schema.connect(), schema.connect()
    rows.execute(f"{AS_A_DUMP}; BEGIN; INSERT INTO public.t1 VALUES (1, 20)")
    counts.execute(AS_A_DUMP)

    def commit_late():
        schema.wait_until(
            "SELECT pg_blocking_pids(%s) <> '{}' OR EXISTS (TABLE ever_buckets)",
            [counts.info.backend_pid],
        )
        rows.execute("COMMIT")

    concurrently(
        lambda: counts.execute(COUNTS),
        commit_late,
    )
    assert schema.rows("TABLE ever") == [(1, 2, 30)]


def test_verification_waits_for_a_restore_to_end(schema):
    schema.execute("CREATE TABLE u (k int, x int)")
    schema.execute("CALL sc_track('w', 'SELECT count(*) FROM u')")
    schema.wait_until(SETTLED)
    with schema.connect() as restorer:
        restorer.execute(f"{AS_A_DUMP}; INSERT INTO public.v_buckets VALUES (1, 0, 1, 20, 1)")
        for _ in range(2):  # each round of the worker visits every count, so one is now complete
            schema.execute("DELETE FROM w_buckets")
            schema.wait_until("SELECT NOT EXISTS (TABLE w_state)")
        assert schema.rows("TABLE v_buckets") == [(1, 0, 1, 20, 1)]
        assert schema.rows("TABLE v_state") == [("unverified",)]
        restorer.execute(ROW)
        assert restorer.rows("TABLE public.v") == [(1, 1, 20)]
    schema.wait_until(SETTLED)
    assert schema.rows("TABLE v") == [(1, 1, 20)]


def test_a_count_is_not_read_between_its_counts_and_its_rows(db):
    track(db)
    db.execute("TRUNCATE t")
    restorer = db.connect()
    restorer.execute(f"{AS_A_DUMP}; INSERT INTO public.v_buckets VALUES (1, 0, 1, 20, 1)")
    with raises_sqlstate("55000", "is being restored"):
        db.execute("TABLE v")
    cure_by_hint(db)
    assert db.rows("TABLE v") == []
    restorer.execute(ROW)
    assert db.rows("TABLE v") == [(1, 1, 20)]


def test_a_restore_ends_when_its_session_resets_its_settings(schema):
    restorer = schema.connect()
    restorer.execute(f"{AS_A_DUMP}; {ROW}; INSERT INTO public.v_buckets VALUES (1, 0, 7, 7, 7)")
    restorer.execute("RESET ALL")
    assert schema.rows("SELECT FROM pg_locks WHERE pid = %s", [restorer.info.backend_pid]) == []
    schema.wait_until(SETTLED)
    assert schema.rows("TABLE v") == [(1, 1, 20)]


def test_a_restore_that_stops_before_the_triggers(db, archive, new_database, tmp_path):
    items = db.run("pg_restore", "--list", archive).stdout.splitlines()
    (tmp_path / "list").write_text("\n".join(i for i in items if "v_insert" not in i))
    copy = with_auto_repair(new_database(extension=False))
    restore(copy, archive, "--use-list", tmp_path / "list")
    copy.execute("INSERT INTO t VALUES (1, 1)")
    with raises_sqlstate("55000", "is stale"):
        copy.execute("TABLE v")
    copy.execute("SELECT sc_repair('v')")
    assert_exact(copy)
