# Setters of one key take turns, so the key ends on one of their values, plus the
# increments that came after.  No increment waits for them.  Key x starts at 10, and y has no rows.

setup
{
	INSERT INTO sc_buckets (key, bucket, total) VALUES ('x', 0, 6), ('x', 1, 4);
}
teardown { TRUNCATE sc_buckets; }

session a
step a_begin	{ BEGIN; SELECT FROM pg_am LIMIT 0; }
step a_set_x	{ SELECT sc_set('x', 100); }
step a_set_y	{ SELECT sc_set('y', 100); }
step a_commit	{ COMMIT; }
step a_rollback	{ ROLLBACK; }

session b
step b_set_x	{ SELECT sc_set('x', 200); }
step b_set_y	{ SELECT sc_set('y', 200); }
step b_add	{ INSERT INTO sc_counters (key, total) VALUES ('x', 5), ('y', 5); }
step b_reset	{ SELECT sc_reset('x'); }
step b_compact	{ CALL sc_compact('sc_counters'); }

session observer
step remains	{ SELECT sc_total('x') AS x, sc_total('y') AS y; }

# The second waits, and replaces the first's value or fails.
permutation a_begin a_set_x b_set_x a_commit remains
permutation a_begin a_set_y b_set_y a_commit remains
permutation a_begin a_set_y b_set_y a_rollback remains

# The first can set the key again meanwhile, and other keys are free.
permutation a_begin a_set_y b_set_y a_set_y a_commit remains
permutation a_begin a_set_y b_set_x a_commit remains

# A value that was set after the snapshot is never added to.
permutation a_begin b_set_y b_compact a_set_y a_commit remains

# Increments go by, and stay.
permutation a_begin a_set_x a_set_y b_add a_commit remains

# What a reset returns and what remains add up.
permutation a_begin a_set_x b_reset a_commit remains
