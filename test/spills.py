"""Cheap ways to push a transaction's pending deltas out to disk."""

# The least that every supported version accepts.
LEAST_MEMORY = {"maintenance_work_mem": "1MB", "work_mem": "64kB"}

# This many keys of this length outgrow it, since each is rounded up to 2 kB in memory.
FILLER_KEYS = 600
FILLER_LENGTH = 1030

SPILL_AND_UNDO = f"""
    SAVEPOINT filler;
    SELECT count(sc_increment(rpad(i::text, {FILLER_LENGTH})))
    FROM generate_series(1, {FILLER_KEYS}) i;
    ROLLBACK TO filler;
    RELEASE filler"""
