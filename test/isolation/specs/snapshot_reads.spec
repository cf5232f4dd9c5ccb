# A read gives its snapshot's total plus its own transaction's earlier increments.

setup
{
	INSERT INTO sc_buckets (key, bucket, total, last_seen)
	VALUES ('x', 0, 60, now()), ('x', 1, 40, now());
}
teardown { TRUNCATE sc_buckets; }

session a
step a_begin	{ BEGIN; }
step a_add	{ INSERT INTO sc_counters (key, total) VALUES ('x', 1); }
step a_read	{ SELECT sc_total('x'), total FROM sc_counters WHERE key = 'x'; }
step a_declare	{ DECLARE c CURSOR FOR SELECT sc_total('x'), total FROM sc_counters; }
step a_fetch	{ FETCH ALL c; }
step a_alter	{ ALTER TABLE sc_buckets ALTER total SET STATISTICS -1; }
step a_commit	{ COMMIT; }
step a_rollback	{ ROLLBACK; }

session b
step b_add	{ INSERT INTO sc_counters (key, total) VALUES ('x', 10); }
step b_read	{ SELECT sc_total('x'), total FROM sc_counters WHERE key = 'x'; }
step b_reset	{ SELECT sc_reset('x'); }
step b_compact	{ CALL sc_compact(); }

# Nobody else sees an increment before it commits, or if it never does.
permutation a_begin a_add b_read a_commit b_read
permutation a_begin a_add a_read a_rollback a_read

# Another's increment, reset or compaction, after the snapshot.
permutation a_begin a_add a_read b_add a_read a_commit a_read
permutation a_begin a_add a_read b_reset a_read a_commit a_read
permutation a_begin a_add a_read b_compact a_read a_commit a_read

# A cursor keeps its snapshot at every level.
permutation a_begin a_add a_declare b_add a_fetch a_commit

# ALTER TABLE makes a write its increments early, over rows newer than its snapshot.
permutation a_begin a_add b_compact a_alter a_read a_add a_commit a_read
