# DDL, TRUNCATE and LOCK TABLE lock as usual, and an increment takes its table lock at
# the call, not at COMMIT.

setup
{
	INSERT INTO sc_buckets (key, bucket, total, last_seen) VALUES ('x', 0, 100, now());
}
teardown { TRUNCATE sc_buckets; }

session a
step a_begin	{ BEGIN; }
step a_save	{ SAVEPOINT s; }
step a_add	{ SELECT sc_increment('x'); }
step a_undo	{ ROLLBACK TO s; }
step a_commit	{ COMMIT; }

session b
step b_begin	{ BEGIN; }
step b_lock	{ LOCK sc_buckets IN SHARE MODE; }
step b_truncate	{ TRUNCATE sc_buckets; }
step b_rewrite	{ VACUUM FULL sc_buckets; }
step b_commit	{ COMMIT; }

session observer
step total	{ SELECT sc_total('x'); }

permutation a_begin a_add b_truncate a_commit total
permutation a_begin a_add b_rewrite a_commit a_add total
permutation b_begin b_lock a_begin a_add b_commit a_commit total
permutation b_begin b_truncate a_begin a_add b_commit a_commit total

# Rolling back to a savepoint gives the lock up, so the next call takes it again.
permutation a_begin a_save a_add a_undo b_begin b_lock a_add b_commit a_commit total
