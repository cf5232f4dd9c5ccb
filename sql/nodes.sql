-- One server stands in for several nodes, by changing its id.
SET client_min_messages = warning; -- a slow compaction reports its progress
LOAD 'sharded_counter';
SET sharded_counter.node_id = 32768;
SET sharded_counter.buckets = 1;

SET sharded_counter.node_id = 1;
CREATE TABLE votes (choice text PRIMARY KEY, n sc_count);
INSERT INTO votes VALUES ('yes', 10);
SELECT sc_shard('votes');
SELECT sc_increment('shared', 1), sc_stock_add('seats', 5);

SET sharded_counter.node_id = 2;
INSERT INTO votes VALUES ('yes', 1), ('no', 2);
SELECT sc_increment('shared', 20), sc_increment('own', 3), sc_stock_add('seats', 2);

-- Each writes its own range, and reads all.
SELECT choice, bucket, n FROM votes_buckets ORDER BY 1, 2;
SELECT sc_total('shared'), sc_stock_left('seats');

-- Compaction folds this node's rows only.
INSERT INTO sc_buckets (key, bucket, total) VALUES ('shared', 65537, 300), ('shared', 131073, 4000);
CALL sc_compact();
SELECT bucket, total FROM sc_buckets WHERE key = 'shared' ORDER BY 1;

-- A key is removed whole or not at all.
SELECT sc_reset('own');
DELETE FROM votes WHERE choice = 'no' RETURNING *;
SELECT sc_reset('shared');
DELETE FROM votes;
DELETE FROM sc_stock;
SELECT sc_unshard('votes');
SELECT sc_total('shared'), n FROM votes;

-- Stock is taken where it was added, and false still means sold out.
SELECT sc_stock_take('seats', 8);
SELECT sc_stock_take('seats', 3);
SELECT sc_stock_take('seats', 2);
CALL sc_compact('sc_stock');
SELECT bucket, available FROM sc_stock_buckets ORDER BY 1;
SELECT sc_stock_add('seats', 9223372036854775803);

DROP TABLE votes_buckets CASCADE;
TRUNCATE sc_buckets, sc_stock_buckets;
