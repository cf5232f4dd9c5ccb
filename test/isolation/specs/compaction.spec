# Compaction changes no total, holds up no increment, and moves nothing out from under
# a reset.

setup
{
	INSERT INTO sc_buckets (key, bucket, total, last_seen)
	VALUES ('x', 0, 60, now()), ('x', 1, 30, now()), ('x', 2, 10, now());
}
teardown { TRUNCATE sc_buckets; }

session a
setup		{ SET sharded_counter.buckets = 1; }
step a_begin	{ BEGIN; SELECT FROM pg_am LIMIT 0; }
step a_add	{ INSERT INTO sc_counters (key, total) VALUES ('x', 5); }
step a_reset	{ SELECT sc_reset('x'); }
step a_commit	{ COMMIT; }
step a_rollback	{ ROLLBACK; }
step a_prepare	{ PREPARE TRANSACTION 'a'; }
step a_finish	{ COMMIT PREPARED 'a'; }

# Stops between reading the key and removing it, until the gate opens.
step a_slow_delete
{
	DELETE FROM sc_counters
	WHERE key = 'x' AND pg_advisory_xact_lock(sign(total)::int) IS NOT NULL
	RETURNING total;
}

session compactor
setup		{ SET lock_timeout = '5s'; }
step compact	{ CALL sc_compact(); }
step c_begin	{ BEGIN; }
step c_commit	{ COMMIT; }

session observer
step close_gate	{ DO 'BEGIN PERFORM pg_advisory_lock(1); END'; }
step open_gate	{ DO 'BEGIN PERFORM pg_advisory_unlock(1); END'; }
step remains	{ SELECT sc_total('x'); }
step stored	{ SELECT count(*), sum(total) FROM sc_buckets; }

# An increment whose snapshot predates the compaction.
permutation a_begin a_add compact stored a_commit remains

# A prepared increment holds one of the rows.
permutation a_begin a_add a_prepare compact remains a_finish compact stored

# A reset before, after and around it.
permutation a_begin a_reset compact a_commit remains
permutation a_begin a_reset compact a_rollback remains
permutation a_begin compact a_reset a_commit remains
permutation close_gate a_slow_delete compact open_gate remains

# While it holds the rows, an increment goes elsewhere and a reset waits for all of it.
permutation c_begin compact a_add c_commit remains
permutation c_begin compact a_reset c_commit remains
