# Tracking starts beside open transactions, and misses or doubles no row.

setup
{
	CREATE TABLE t (id int) PARTITION BY RANGE (id);
	CREATE TABLE t_low PARTITION OF t FOR VALUES FROM (0) TO (10);
	CREATE TABLE t_high AS SELECT 10 AS id;
	INSERT INTO t VALUES (1);

	-- Stops a backfill at row 1, until the gate opens.
	CREATE FUNCTION gated(id int) RETURNS int IMMUTABLE LANGUAGE plpgsql AS $$
	BEGIN
		IF id = 1 THEN PERFORM pg_advisory_xact_lock(1); END IF;
		RETURN id;
	END $$;
}
teardown { SET client_min_messages = warning; DROP TABLE IF EXISTS v_buckets CASCADE; DROP TABLE t, t_high CASCADE; DROP FUNCTION gated; }

session writer
step w_begin	{ BEGIN; SELECT FROM pg_am LIMIT 0; }
step w_insert	{ INSERT INTO t VALUES (2); }
step w_read	{ TABLE v; }
step w_commit	{ COMMIT; }

session owner
step track	{ CALL sc_track('v', 'SELECT count(gated(id)) FROM t'); }
step track_inserts { CALL sc_track('v', 'SELECT count(gated(id)) FROM t', inserts_only => true); }
step attach	{ ALTER TABLE t ATTACH PARTITION t_high FOR VALUES FROM (10) TO (20); }
step repair	{ SELECT sc_repair('v'); }

session observer
step close_gate	{ DO 'BEGIN PERFORM pg_advisory_lock(1); END'; }
step open_gate	{ DO 'BEGIN PERFORM pg_advisory_unlock(1); END'; }
step cancel
{
	SELECT pg_cancel_backend(pid) FROM pg_locks WHERE locktype = 'advisory' AND NOT granted;
}
step state	{ SELECT state FROM sc_status WHERE kind = 'tracked'; }
step read	{ TABLE v; }

# An INSERT that is open at the start, and a snapshot from before it
permutation w_begin w_insert track w_commit read
permutation w_begin w_insert track_inserts w_commit read
permutation w_begin track w_insert w_commit read

# Writers go on during the backfill, and the half-filled view cannot be read.
permutation close_gate track w_insert state read open_gate read
permutation close_gate track_inserts w_insert state open_gate read

# A cancelled backfill is finished by a repair.
permutation close_gate track w_insert cancel(track) open_gate state repair read
permutation close_gate track_inserts w_insert cancel(track_inserts) open_gate repair read

# An old snapshot sees an attached partition's rows, and so must not see the old count.
permutation track w_begin attach w_read w_commit read
