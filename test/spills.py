"""Cheap ways to push a transaction's pending deltas out to disk."""

# The least that every supported version accepts.
LEAST_MEMORY = {"maintenance_work_mem": "1MB", "work_mem": "64kB"}

# This many keys of this length outgrow it by their text alone, however the server allocates.
FILLER_KEYS = 600
FILLER_LENGTH = 1800

SPILL_AND_UNDO = f"""
    SAVEPOINT filler;
    SELECT count(sc_increment(rpad(i::text, {FILLER_LENGTH})))
    FROM generate_series(1, {FILLER_KEYS}) i;
    ROLLBACK TO filler;
    RELEASE filler"""
