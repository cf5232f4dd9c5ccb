# Writers of a tracked table never wait for or fail each other, and in every snapshot the
# view equals its query.  "sides" shows the two side by side.

setup
{
	CREATE TABLE t (id int PRIMARY KEY, g text, x int);
	INSERT INTO t VALUES (1, 'a', 1), (2, 'b', 2);
}
setup { CALL sc_track('v', 'SELECT g, count(*), sum(x) FROM t GROUP BY g'); }
setup
{
	CREATE VIEW sides AS SELECT * FROM v
	FULL JOIN (SELECT g, count(*) AS rows, sum(x) AS xs FROM t GROUP BY g) query USING (g) ORDER BY g;
}
teardown { SET client_min_messages = warning; DROP TABLE t CASCADE; }

session a
setup		{ SET sharded_counter.buckets = 1; BEGIN; }
step a_insert	{ INSERT INTO t VALUES (3, 'a', 10), (4, 'b', 20); }
step a_repair	{ SELECT sc_repair('v'); }
step a_sides	{ TABLE sides; }
step a_commit	{ COMMIT; }

session b
setup		{ SET sharded_counter.buckets = 1; }
step b_begin	{ BEGIN; }
step b_insert	{ INSERT INTO t VALUES (5, 'b', 100), (6, 'a', 200); }
step b_move	{ UPDATE t SET g = 'a' WHERE id = 2; }
step b_repair	{ SELECT sc_repair('v'); }
step b_prepare	{ PREPARE TRANSACTION 'tracked'; }
step b_finish	{ COMMIT PREPARED 'tracked'; }

session observer
step damage	{ UPDATE v_buckets SET sum = sum + 1000 WHERE g = 'b'; }
step compact	{ CALL sc_compact('v'); }
step verify	{ SELECT * FROM sc_verify('v'); }
step sides	{ TABLE sides; }

# Opposite orders, with one writer's rows held by a prepared transaction
permutation a_insert b_begin b_insert b_prepare a_commit sides b_finish sides

# A snapshot from before another's commit and a compaction
permutation a_sides b_move compact a_insert a_sides a_commit sides

# Two repairs under writes correct one group once.
permutation damage verify a_repair b_insert b_repair a_commit verify sides
permutation damage a_insert b_repair a_commit verify sides
