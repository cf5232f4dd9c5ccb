# When READ COMMITTED rechecks a row that another transaction updated, the counter's row
# that was joined to it stays the merged one, also from a partition with other column order.

setup
{
	CREATE TABLE t (k int PRIMARY KEY, n sc_count, high sc_max) PARTITION BY LIST (k);
	CREATE TABLE t_1 PARTITION OF t FOR VALUES IN (1);
	CREATE TABLE t_rest (high sc_max, n sc_count, k int NOT NULL);
	ALTER TABLE t ATTACH PARTITION t_rest DEFAULT;
	SELECT sc_shard('t');
	INSERT INTO t_buckets VALUES (1, 1, 0.1, 0), (1, 2, 0.2, 1), (2, 10, 0.3, 0), (2, 20, 0.4, 1);
	CREATE TABLE report AS SELECT k, 0::numeric AS total FROM generate_series(1, 3) k;
}
teardown { SET client_min_messages = warning; DROP TABLE t_buckets CASCADE; DROP TABLE report; }

session a
setup		{ BEGIN ISOLATION LEVEL READ COMMITTED; }
step a_update	{ UPDATE report SET total = total + 4000; }
step a_commit	{ COMMIT; }

session b
setup		{ RESET ALL; BEGIN ISOLATION LEVEL READ COMMITTED; }
step b_loop	{ SET enable_hashjoin = off; SET enable_mergejoin = off; }
step b_hash	{ SET enable_nestloop = off; SET enable_mergejoin = off; }
# PostgreSQL 18.6 prunes by the wrong row when it rechecks a lock, on plain tables too.
step b_no_prune	{ SET enable_partition_pruning = off; }
step b_add	{ INSERT INTO t VALUES (2, 40, 0), (3, 300, 0.5); }
step b_update	{ UPDATE report r SET total = total + n + high FROM t WHERE t.k = r.k; }
step b_update_one	{ UPDATE report r SET total = total + n + high FROM t WHERE t.k = 2; }
step b_lock	{ SELECT k, total, n, high FROM report r JOIN t USING (k) ORDER BY k FOR UPDATE OF r; }
step b_commit	{ COMMIT; }
step report	{ SELECT * FROM report ORDER BY k; }

permutation b_loop b_add a_update b_update a_commit b_commit report
permutation b_hash b_add a_update b_update a_commit b_commit report
permutation b_add a_update b_update_one a_commit b_commit report
permutation b_loop b_no_prune b_add a_update b_lock a_commit b_commit
