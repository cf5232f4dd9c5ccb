"""What the tests of indexes on totals share."""

UPKEEP = """SELECT pid FROM pg_stat_activity
            WHERE backend_type = 'sharded_counter upkeep' AND datname = current_database()"""

WITHOUT_INDEX = "SET enable_indexscan = off; SET enable_bitmapscan = off"
# A sort or a whole scan may be the cheapest way to read a small table.
WITH_INDEX = "SET enable_sort = off; SET enable_seqscan = off"


def upkeep_workers(db):
    return [pid for (pid,) in db.rows(UPKEEP)]


def uses_index(connection, query):
    def has_two_inputs(node):
        inputs = [n for n in node.get("Plans", []) if n["Parent Relationship"] == "children"]
        return len(inputs) == 2 or any(map(has_two_inputs, node.get("Plans", [])))

    return has_two_inputs(connection.value(f"EXPLAIN (FORMAT JSON) {query}")[0]["Plan"])


def indexed_rows(db, query, **options):
    """The query's rows, which it must find by an index on totals, and also without."""
    with db.connect(**options) as connection:
        connection.execute(WITH_INDEX)
        assert uses_index(connection, query)
        rows = connection.rows(query)
        connection.execute(f"RESET ALL; {WITHOUT_INDEX}")
        assert not uses_index(connection, query)
        assert connection.rows(query) == rows
    return rows


def spread(db, statement, times=2):
    """Run a write in as many buckets: a prepared transaction keeps its own busy.

    The last is not prepared, since the worker could come and go before it was committed.
    """
    with db.connect() as writer:
        for n in range(times - 1):
            writer.execute(f"BEGIN; {statement}; PREPARE TRANSACTION 'spread {n}'")
        writer.execute(f"BEGIN; {statement}; COMMIT")
        for n in range(times - 1):
            writer.execute(f"COMMIT PREPARED 'spread {n}'")
