# Each of a and b reads a counter that the other changes.  At SERIALIZABLE one of them
# must fail in every permutation, whatever rewrote the rows in between; at the lower
# levels both commit.

setup
{
	INSERT INTO sc_buckets (key, bucket, total, last_seen)
	VALUES ('x', 0, 5, now()), ('x', 1, 4, now());
	CREATE TABLE flag (n int);
}
teardown { TRUNCATE sc_buckets; DROP TABLE flag; }

session a
setup		{ SET sharded_counter.buckets = 1; BEGIN; }
step a_read	{ SELECT sc_total('x'); }
step a_scan	{ SELECT sum(total) FROM sc_counters; }
step a_read_new	{ SELECT sc_total('new'); }
step a_add	{ INSERT INTO sc_counters (key, total) VALUES ('x', 1); }
step a_flag	{ INSERT INTO flag VALUES (1); }
step a_commit	{ COMMIT; }

session b
setup		{ SET sharded_counter.buckets = 1; BEGIN; }
step b_read	{ SELECT sc_total('x'); }
step b_flag	{ SELECT count(*) FROM flag; }
step b_add	{ INSERT INTO sc_counters (key, total) VALUES ('x', 1); }
step b_add_new	{ INSERT INTO sc_counters (key, total) VALUES ('new', 1); }
step b_reset	{ SELECT sc_reset('x'); }
step b_delete	{ DELETE FROM sc_counters WHERE key = 'x' RETURNING total; }
step b_commit	{ COMMIT; }

session other
setup
{
	SET default_transaction_isolation = 'read committed';
	SET sharded_counter.buckets = 1;
}
step compact	{ CALL sc_compact(); }
step rewrite	{ INSERT INTO sc_counters (key, total) VALUES ('x', 0); }

# A limit check: both read 9, and both add 1.
permutation a_read b_read a_add b_add a_commit b_commit
permutation a_read b_read compact a_add b_add a_commit b_commit
permutation a_read b_read rewrite a_add b_add a_commit b_commit

# b starts later, so it changes a version of the row that a never read.
permutation a_read compact b_flag b_add b_commit a_flag a_commit
permutation a_read rewrite b_flag b_add b_commit a_flag a_commit
permutation a_scan compact b_flag b_add b_commit a_flag a_commit
permutation a_read compact b_flag b_reset b_commit a_flag a_commit
permutation a_read compact rewrite b_flag b_delete b_commit a_flag a_commit

# a reads after b has committed, from an earlier snapshot.
permutation a_flag b_flag b_add b_commit a_read a_commit
permutation a_flag b_flag compact b_read b_add b_commit a_read a_commit
permutation a_flag rewrite b_flag b_add b_commit a_read a_commit
permutation a_flag rewrite b_flag b_add b_commit a_scan a_commit
permutation a_flag rewrite b_flag b_reset b_commit a_read a_commit

# The key that a read did not exist.
permutation a_read_new b_flag b_add_new b_commit a_flag a_commit
