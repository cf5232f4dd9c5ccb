# When READ COMMITTED rechecks a row that another transaction updated, the counter that
# was joined to it stays the same one, pending increments included.

setup
{
	INSERT INTO sc_counters (key, total) VALUES ('a', 1), ('b', 20), ('c', 300);
	CREATE TABLE pages (key text PRIMARY KEY, views bigint);
	INSERT INTO pages VALUES ('a', 0), ('b', 0), ('c', 0);
}
teardown { TRUNCATE sc_buckets; DROP TABLE pages; }

session a
setup		{ BEGIN; }
step a_update	{ UPDATE pages SET views = views + 4000 WHERE key IN ('b', 'c'); }
step a_commit	{ COMMIT; }

session b
setup		{ RESET ALL; BEGIN; }
step b_loop	{ SET enable_hashjoin = off; SET enable_mergejoin = off; }
step b_hash	{ SET enable_nestloop = off; SET enable_mergejoin = off; }
step b_add	{ INSERT INTO sc_counters (key, total) VALUES ('b', 5); }
step b_update
{
	UPDATE pages AS p SET views = views + c.total FROM sc_counters AS c WHERE c.key = p.key;
}
step b_lock
{
	SELECT p.key, views, total FROM pages AS p JOIN sc_counters AS c ON c.key = p.key
	ORDER BY p.key FOR UPDATE OF p;
}
step b_commit	{ COMMIT; }

session observer
step pages	{ SELECT * FROM pages ORDER BY key; }

permutation b_loop b_add a_update b_update a_commit b_commit pages
permutation b_hash b_add a_update b_update a_commit b_commit pages
permutation b_loop b_add a_update b_lock a_commit b_commit
