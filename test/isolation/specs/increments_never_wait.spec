# Increments neither wait for nor fail each other, even with one bucket to share.
# The tester cannot see a wait for a prepared transaction; lock_timeout shows it.

setup
{
	INSERT INTO sc_buckets (key, bucket, total, last_seen) VALUES ('x', 0, 100, now());
}
teardown { TRUNCATE sc_buckets; }

session a
setup		{ SET sharded_counter.buckets = 1; SET lock_timeout = '5s'; }
step a_begin	{ BEGIN; SELECT FROM pg_am LIMIT 0; }
step a_x	{ SELECT sc_increment('x', 1); }
step a_y	{ SELECT sc_increment('y', 1); }
step a_commit	{ COMMIT; }
step a_prepare	{ PREPARE TRANSACTION 'a'; }
step a_finish	{ COMMIT PREPARED 'a'; }
step a_undo	{ ROLLBACK PREPARED 'a'; }

session b
setup		{ SET sharded_counter.buckets = 1; SET lock_timeout = '5s'; }
step b_begin	{ BEGIN; SELECT FROM pg_am LIMIT 0; }
step b_x	{ INSERT INTO sc_counters (key, total) VALUES ('x', 10); }
step b_y	{ INSERT INTO sc_counters (key, total) VALUES ('y', 10); }
step b_commit	{ COMMIT; }
step b_prepare	{ PREPARE TRANSACTION 'b'; }
step b_finish	{ COMMIT PREPARED 'b'; }

session observer
step totals	{ SELECT key, total FROM sc_counters ORDER BY key; }

# Opposite orders, over a stored key and a new one.
permutation a_begin b_begin a_x b_y a_y b_x a_commit b_commit totals

# The same, with both holding their rows.
permutation a_begin b_begin a_x b_y a_y b_x a_prepare b_prepare totals b_finish a_finish totals

# The rows changed, or appeared, after a's snapshot.
permutation a_begin b_x b_y a_x a_y a_commit totals

# A connection steps around its own prepared transaction.
permutation a_begin a_x a_y a_prepare a_x a_y totals a_undo totals
