-- Indexes on totals: the plans that use them, and the arguments that are refused.
CREATE TABLE scores (community int, post int, score sc_count, seen sc_latest, stats sc_stats,
                     PRIMARY KEY (post, community));
INSERT INTO scores SELECT i % 10, i, i * 7 % 10007 FROM generate_series(1, 10000) i;
SELECT sc_shard('scores');
CALL sc_create_index('scores', 'community, score DESC');
CALL sc_create_index('scores', ' "score" /* ascending */, POST ', 'By_Score');
CREATE TABLE posts AS SELECT i AS id, 'post ' || i AS title FROM generate_series(1, 10000) i;
ALTER TABLE posts ADD PRIMARY KEY (id);
ANALYZE scores_buckets, posts;
SELECT indexdef FROM pg_indexes WHERE tablename = 'scores_buckets' ORDER BY indexname COLLATE "C";

-- The indexes that a query's plan scans, and whether it sorts
CREATE FUNCTION plan_of(query text) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    plan jsonb;
BEGIN
    EXECUTE 'EXPLAIN (FORMAT JSON) ' || query INTO plan;
    RETURN jsonb_path_query_array(plan, 'strict $.**."Index Name"')::text ||
           CASE WHEN plan::text ~ '"Node Type": "Sort"' THEN ', sorted' ELSE '' END;
END $$;

EXPLAIN (COSTS OFF) SELECT post, score FROM scores WHERE community = 3 ORDER BY score DESC LIMIT 3;
SELECT plan_of(query), query FROM unnest(ARRAY[
    'SELECT * FROM scores ORDER BY score LIMIT 3',
    'SELECT * FROM scores ORDER BY score DESC, post DESC LIMIT 3',
    'SELECT * FROM scores WHERE (score, post) < (9000, 5) ORDER BY score DESC, post DESC LIMIT 3',
    'SELECT * FROM scores WHERE score > 10000',
    'SELECT min(score), max(score) FROM scores',
    'SELECT title FROM posts JOIN scores ON id = post ORDER BY score DESC LIMIT 3',
    'SELECT * FROM generate_series(1, 3) c, LATERAL (SELECT * FROM scores WHERE community = c ORDER BY score DESC LIMIT 1) s',
    'SELECT * FROM scores WHERE post = 5',
    'SELECT * FROM scores ORDER BY seen LIMIT 3']) query;

-- Keys with a second bucket, with only that, and with pending deltas that raise and lower them
BEGIN;
INSERT INTO scores_buckets VALUES (7, 7147, 5, NULL, NULL, 1), (0, 20000, 10004, NULL, NULL, 9);
INSERT INTO scores VALUES (9, 1429, -10003), (1, 1, 20000), (5, 30000, 10005);
SELECT post, score FROM scores ORDER BY score DESC, post DESC LIMIT 8;
SET LOCAL enable_indexscan = off;
SET LOCAL enable_bitmapscan = off;
SELECT post, score FROM scores ORDER BY score DESC, post DESC LIMIT 8;
ROLLBACK;

-- A tracked sum is null without values, and an emptied group is not in the index.
CREATE TABLE votes (post int, vote int);
INSERT INTO votes SELECT i % 3000, nullif(i % 3000, 5) FROM generate_series(1, 6000) i;
CALL sc_track('tally', 'SELECT post, sum(vote) AS score, count(*), avg(vote) FROM votes GROUP BY post');
CALL sc_create_index('tally', 'score DESC');
CALL sc_create_index('tally', 'count');
ANALYZE tally_buckets;
DELETE FROM votes WHERE post = 2999;
INSERT INTO votes VALUES (7, 1);
SELECT plan_of('SELECT * FROM tally ORDER BY score DESC LIMIT 3'),
       plan_of('SELECT max(count) FROM tally');
SELECT post, score FROM tally ORDER BY score DESC LIMIT 3;
SELECT min(count), max(count) FROM tally;

-- Bad input
\set VERBOSITY sqlstate
CALL sc_create_index(NULL, 'score');
CALL sc_create_index('scores', NULL);
CALL sc_create_index('scores', '');
CALL sc_create_index('scores', 'score,');
CALL sc_create_index('scores', 'score) --');
CALL sc_create_index('scores', 'score', '');
\set VERBOSITY terse
CALL sc_create_index('scores', 'points');
CALL sc_create_index('scores', 'bucket');
CALL sc_create_index('scores', 'stats');
CALL sc_create_index('scores', 'score, score DESC');
CALL sc_create_index('scores', '(score * random())');
CALL sc_create_index('scores', '(score + bucket)');
CALL sc_create_index('scores', 'sum(score)');
CALL sc_create_index('scores', '((SELECT 1))');
CALL sc_create_index('scores', 'generate_series(1, score)');
CALL sc_create_index('scores', '(scores IS NULL)');
CALL sc_create_index('scores', '(score + $1)');
CALL sc_create_index('scores', 'point(score, post)');
CALL sc_create_index('scores', '(score::text COLLATE "C")');
CALL sc_create_index('scores', 'score - 1');
CALL sc_create_index('scores', 'score int8_ops');
CALL sc_create_index('scores', 'score) WHERE (true');
CALL sc_create_index('scores', 'score) INCLUDE (post');
CALL sc_create_index('scores', 'score); DROP TABLE posts; SELECT (1');
CALL sc_create_index('scores', 'score', 'posts');
CALL sc_create_index('scores', 'score', '_sc_unfinished_mine');
CALL sc_create_index('scores', 'score', 'pg_catalog.elsewhere');
CALL sc_create_index('sc_stock', 'available');
CALL sc_create_index('posts', 'id');
CALL sc_create_index('scores_buckets', 'score');
CALL sc_track('all_votes', 'SELECT count(*) FROM votes');
CALL sc_create_index('all_votes', 'count');
SELECT sc_drop_index('scores_pkey');
SELECT sc_drop_index('scores_buckets_unsettled_idx');
SELECT sc_drop_index('posts_pkey');
SELECT sc_drop_index('scores');
\set VERBOSITY default
SELECT count(*) FROM pg_indexes WHERE tablename = 'scores_buckets';

-- Indexes follow their counter, and the last takes that of unsettled keys with it.
ALTER VIEW scores RENAME TO ranks;
ALTER VIEW ranks RENAME score TO points;
SELECT sc_add_column('ranks', 'best', 'sc_max');
SELECT plan_of('SELECT * FROM ranks ORDER BY points LIMIT 3');
SELECT sc_drop_index('by_score');
SELECT count(*) FROM pg_indexes WHERE tablename = 'scores_buckets';
SELECT sc_drop_index('scores_community_score_idx');
SELECT indexname FROM pg_indexes WHERE tablename = 'scores_buckets';
CALL sc_create_index('ranks', 'best DESC NULLS LAST');
SELECT sc_unshard('ranks');
SELECT indexname FROM pg_indexes WHERE tablename = 'ranks' ORDER BY 1;

DROP TABLE ranks, posts;
SELECT sc_untrack('tally'), sc_untrack('all_votes');
DROP TABLE votes;
DROP FUNCTION plan_of;
