-- Increments of named counters that a background worker writes.

CREATE FUNCTION sc_increment_async(key text, delta bigint DEFAULT 1) RETURNS void
    AS 'MODULE_PATHNAME' LANGUAGE c;
COMMENT ON FUNCTION sc_increment_async(text, bigint) IS 'adds to a named counter a moment later; a crash may lose that moment';

CREATE FUNCTION _sc_async_status(
    OUT active boolean, OUT pending_keys bigint, OUT oldest_pending interval,
    OUT last_flush timestamptz, OUT fallbacks bigint, OUT errors bigint) RETURNS SETOF record
    AS 'MODULE_PATHNAME', 'sc_async_status' LANGUAGE c ROWS 1;
COMMENT ON FUNCTION _sc_async_status() IS 'internal: the row of sc_async_status';

CREATE VIEW sc_async_status AS SELECT * FROM @extschema@._sc_async_status();
COMMENT ON VIEW sc_async_status IS 'how sc_increment_async is faring in this database';
COMMENT ON COLUMN sc_async_status.active IS 'whether the library is preloaded, on a primary';
COMMENT ON COLUMN sc_async_status.pending_keys IS 'keys with committed increments that are not yet written';
COMMENT ON COLUMN sc_async_status.oldest_pending IS 'how long the oldest of those has waited';
COMMENT ON COLUMN sc_async_status.last_flush IS 'when the worker last wrote increments';
COMMENT ON COLUMN sc_async_status.fallbacks IS 'calls that made an ordinary increment; null unless preloaded';
COMMENT ON COLUMN sc_async_status.errors IS 'failed flushes and dropped amounts, each of them logged';
GRANT SELECT ON sc_async_status TO PUBLIC;

