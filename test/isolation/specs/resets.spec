# A reset or DELETE removes exactly what it returns, and never holds up an increment.
# In each permutation, what was removed plus what remains is 100 plus the increments.

setup
{
	INSERT INTO sc_buckets (key, bucket, total, last_seen)
	VALUES ('x', 0, 60, now()), ('x', 1, 40, now());
}
teardown { TRUNCATE sc_buckets; }

session a
step a_begin	{ BEGIN; SELECT FROM pg_am LIMIT 0; }
step a_reset	{ SELECT sc_reset('x'); }
step a_delete	{ DELETE FROM sc_counters WHERE key = 'x' RETURNING total; }
step a_commit	{ COMMIT; }
step a_rollback	{ ROLLBACK; }

# Stops between reading the key and removing it, until the gate opens.
step a_slow_delete
{
	DELETE FROM sc_counters
	WHERE key = 'x' AND pg_advisory_xact_lock(sign(total)::int) IS NOT NULL
	RETURNING total;
}

session b
setup		{ SET sharded_counter.buckets = 1; }
step b_begin	{ BEGIN; }
step b_add	{ INSERT INTO sc_counters (key, total) VALUES ('x', 5); }
step b_reset	{ SELECT sc_reset('x'); }
step b_delete	{ DELETE FROM sc_counters WHERE key = 'x' RETURNING total; }
step b_commit	{ COMMIT; }

session observer
step close_gate	{ DO 'BEGIN PERFORM pg_advisory_lock(1); END'; }
step open_gate	{ DO 'BEGIN PERFORM pg_advisory_unlock(1); END'; }
step remains	{ SELECT sc_total('x'); }

# An increment that commits after the snapshot, or after DELETE has read the key.
# These come first: once b has found a bucket busy, the clock picks its row.
permutation a_begin b_add a_reset a_commit remains
permutation close_gate a_slow_delete b_add open_gate remains

# An increment beside an open reset survives it.
permutation a_begin a_reset b_add a_commit remains
permutation a_begin a_delete b_add a_commit remains
permutation a_begin a_reset b_add a_rollback remains

# So does one that was made before the reset and commits after it.
permutation b_begin b_add a_reset b_commit remains

# Two removals never both return the same counts.
permutation a_begin a_reset b_reset a_commit remains
permutation a_begin a_reset b_reset a_rollback remains
permutation a_begin a_reset b_delete a_commit remains
permutation a_begin a_delete b_reset a_commit remains
permutation close_gate a_slow_delete b_reset b_add open_gate remains
