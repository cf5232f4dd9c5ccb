# DELETE on a sharded table removes what it returns, and nothing that arrived since its scan.
#
# The DELETE takes its snapshot and then waits at a gate.  The writer commits meanwhile, into
# the bucket that the DELETE is about to read.

setup
{
	CREATE TABLE t (k int PRIMARY KEY, n sc_count, total sc_sum, last sc_latest, high sc_max,
					stats sc_stats);
	INSERT INTO t VALUES (1, 10, 1.5, '2030-01-01', NULL, NULL), (2, 10, NULL, NULL, 5, NULL),
						 (3, 10, NULL, NULL, NULL, 5);
	SELECT sc_shard('t');
}
teardown { SET client_min_messages = warning; DROP TABLE t_buckets CASCADE; }

session writer
setup			{ SET sharded_counter.buckets = 1; }
step gate		{ SELECT pg_advisory_lock(1); }
step add_sums	{ INSERT INTO t (k, n, total, last) VALUES (1, 3, 0.25, '2030-01-02'); }
step add_higher	{ INSERT INTO t (k, n, high) VALUES (2, 3, 9); }
step add_lower	{ INSERT INTO t (k, n, high) VALUES (2, 3, 4); }
step add_stats	{ INSERT INTO t (k, n, stats) VALUES (3, 3, 7); }
step release	{ SELECT pg_advisory_unlock(1); }
step remaining	{ SELECT k, n, total, last::date, high, stats FROM t ORDER BY k; }

session drainer
step drain
{
	DELETE FROM t WHERE pg_advisory_xact_lock_shared(1) IS NOT NULL
	RETURNING k, n, total, high, stats;
}

# Counts, sums and the latest time come apart, and so does a new extreme.
permutation gate drain add_sums add_higher release remaining
# An old extreme hides the new values' own, and statistics include extremes.
permutation gate drain add_lower release remaining
permutation gate drain add_stats release remaining
