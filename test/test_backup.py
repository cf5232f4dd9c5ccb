"""pg_dump and pg_restore bring back totals, grants and tracking."""

import re

import pytest

import estate
from support import Database


@pytest.fixture
def empty(new_database, db):
    """Makes empty databases that keeper owns."""
    db.execute(estate.ROLES)
    return lambda: new_database(extension=False, owner="keeper")


@pytest.fixture
def original(empty):
    db = empty()
    estate.create(db)
    return db


@pytest.fixture
def archive(original, tmp_path):
    original.run("pg_dump", "--format=custom", "--file", tmp_path / "dump")
    return tmp_path / "dump"


def restore(db, archive, *options):
    result = db.run("pg_restore", "--exit-on-error", "--dbname", db.name, *options, archive)
    assert result.stderr == ""


def assert_same(copy, original):
    assert estate.definitions(copy) == estate.definitions(original)
    estate.assert_carries_on(copy, 2)


@pytest.mark.parametrize("user", ["postgres", "keeper"])
def test_plain(original, empty, user):
    copy = empty()
    script = original.run("pg_dump", "--username", user).stdout
    result = copy.run("psql", "-Xq", "-vON_ERROR_STOP=1", "--username", user, input=script)
    assert result.stderr == ""
    assert_same(copy, original)


@pytest.mark.parametrize("options", ["--jobs=4", "--single-transaction"])
def test_archive(original, archive, empty, options):
    copy = empty()
    restore(copy, archive, options)
    assert_same(copy, original)


@pytest.mark.parametrize("user", ["postgres", "keeper"])
def test_indexes_on_totals(original, empty, tmp_path, user):
    estate.create_indexes(original)
    original.run("pg_dump", "-U", user, "--format=custom", "--file", tmp_path / "dump")
    copy = empty()
    restore(copy, tmp_path / "dump", "-U", user, "--jobs=4")
    estate.assert_indexes_serve(copy)
    estate.assert_counts(copy, 2)


def test_parallel_dump_and_restore_by_the_owner(original, empty, tmp_path):
    original.run("pg_dump", "-Ukeeper", "--format=directory", "--jobs=4", "--file", tmp_path / "d")
    copy = empty()
    restore(copy, tmp_path / "d", "-Ukeeper", "--jobs=4")
    assert_same(copy, original)


@pytest.mark.parametrize("count", ["vote_count", "ever_voted"])
def test_partition_loaded_after_its_parents_triggers(original, empty, tmp_path, count):
    """An order that a parallel restore is free to choose."""
    original.execute(f"CALL sc_track('ever_voted', $${estate.VOTES}$$, inserts_only => true)")
    original.run("pg_dump", "--format=custom", "--file", tmp_path / "dump")
    items = original.run("pg_restore", "--list", tmp_path / "dump").stdout.splitlines()
    items.sort(key=lambda item: bool(re.search("(DATA|TRIGGER) public even_votes ", item)))
    (tmp_path / "list").write_text("\n".join(items))
    copy = empty()
    restore(copy, tmp_path / "dump", "--use-list", tmp_path / "list")
    assert copy.value(f"TABLE {count}") == 10
    copy.execute("SET check_function_bodies = off")
    estate.write(copy)
    copy.execute("INSERT INTO votes SELECT FROM generate_series(1, 5)")
    assert copy.value(f"TABLE {count}") == 20


@pytest.mark.parametrize("options", ["-Upostgres --jobs=4", "-Ukeeper"])
def test_clean(original, archive, options):
    before = estate.definitions(original)
    estate.write(original)
    result = original.run(
        "pg_restore", "--dbname", original.name, "--clean", *options.split(), archive, check=False
    )
    # pg_restore trips over the indexes of any partition, and drops them with the table.
    for error in re.findall("error: .*", result.stderr):
        assert re.search("cannot drop (inherited constraint|index .* because index)", error)
    assert estate.definitions(original) == before
    estate.assert_carries_on(original, 2)


def test_schema_only(original, archive, empty):
    copy = empty()
    restore(copy, archive, "--schema-only")
    assert estate.definitions(copy) == estate.definitions(original)
    assert copy.value("SELECT sum(bucket_rows) FROM sc_status") == 0
    estate.write(copy)
    estate.assert_carries_on(copy, 1)


def test_data_only_with_triggers_disabled(original, archive, empty):
    copy = empty()
    restore(copy, archive, "--schema-only")
    restore(copy, archive, "--data-only", "--disable-triggers")
    assert_same(copy, original)


def test_data_only_by_the_owner(original, archive, empty):
    copy = empty()
    restore(copy, archive, "-Ukeeper", "--schema-only")
    restore(copy, archive, "-Ukeeper", "--data-only")
    keeper = copy.connect(user="keeper")
    for count in ("scores", "vote_count"):
        assert keeper.rows("SELECT * FROM sc_verify(%s)", [count]) == []
    assert_same(copy, original)


def test_database_as_a_template(original, db):
    original.disconnect()
    db.execute(f"CREATE DATABASE copied OWNER keeper TEMPLATE {original.name}")
    with Database(db.cluster, "copied") as copy:
        assert_same(copy, original)
