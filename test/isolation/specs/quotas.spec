# A quota of 10 admits no more, and only settlements and resets ever wait.

setup
{
	CREATE FUNCTION take(key text, amount bigint, OUT allowed boolean, OUT remaining bigint)
	BEGIN ATOMIC SELECT allowed, remaining FROM sc_quota_take(key, 10, '1000 years', amount); END;
	CREATE TABLE held AS SELECT reservation FROM sc_quota_reserve('held', 10, '1000 years', 6);
	SELECT FROM take('used', 9);
}
teardown
{
	DROP FUNCTION take;
	DROP TABLE held;
	TRUNCATE sc_quota_buckets, sc_quota_reservations;
}

session a
setup		{ BEGIN; }
step a_look	{ SELECT count(*) FROM held; }
step a_last	{ SELECT * FROM take('used', 1); }
step a_first	{ SELECT * FROM take('new', 7); }
step a_undo	{ ROLLBACK TO s; }
step a_save	{ SAVEPOINT s; }
step a_settle_2	{ SELECT sc_quota_settle(reservation, 2) FROM held; }
step a_settle_9	{ SELECT sc_quota_settle(reservation, 9) FROM held; }
step a_reset	{ DELETE FROM sc_quotas WHERE key = 'used' RETURNING used; }
step a_commit	{ COMMIT; }
step a_rollback	{ ROLLBACK; }

session b
step b_begin	{ BEGIN; }
step b_last	{ SELECT * FROM take('used', 1); }
step b_first	{ SELECT * FROM take('new', 7); }
step b_rest	{ SELECT * FROM take('new', 3); }
step b_beside	{ SELECT * FROM take('held', 4); }
step b_settle	{ SELECT sc_quota_settle(reservation, 5) FROM held; }
step b_reset	{ DELETE FROM sc_quotas WHERE key = 'used' RETURNING used; }
step b_release	{ DELETE FROM sc_quotas WHERE key = 'held' RETURNING reserved; }
step b_commit	{ COMMIT; }

session observer
step compact	{ CALL sc_compact('sc_quotas'); }
step show	{ SELECT key, used, reserved FROM sc_quotas ORDER BY key; }

# The last unit goes once, and a rollback returns it.
permutation a_last b_last a_commit b_last show
permutation a_last b_last a_rollback b_last show
permutation a_save a_last b_last a_undo b_last a_last a_commit show

# First use
permutation a_first b_first compact b_rest a_commit show

# Two keys in opposite orders
permutation b_begin a_first b_last a_last b_rest a_commit b_commit show

# An old snapshot does not hide a take.
permutation a_look b_rest b_last a_last a_first a_commit show

# An open settlement counts as the greater of the two amounts, and a second one waits.
permutation a_settle_2 b_beside b_beside a_commit b_beside show
permutation a_settle_9 b_beside a_rollback b_beside show
permutation a_settle_2 b_settle a_commit show
permutation a_settle_2 b_settle a_rollback show

# A take and a reset never wait for each other.  The reset counts from its commit.
permutation a_reset b_last b_last a_commit b_last show
permutation a_last b_reset compact a_commit show

# Two resets give the use back once.
permutation a_reset b_reset a_commit show
permutation a_reset b_reset a_rollback show

# A reset waits for a settlement, whose charge survives it.
permutation a_settle_2 b_release a_commit show
