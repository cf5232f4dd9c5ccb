CREATE FUNCTION sc_suspend(counters regclass) RETURNS void
    AS 'MODULE_PATHNAME', 'sc_track_suspend' LANGUAGE c;
COMMENT ON FUNCTION sc_suspend(regclass) IS
    'stops a tracked count until sc_retrack, so that its columns'' types can change';

CREATE FUNCTION _sc_track_guard() RETURNS trigger
    AS 'MODULE_PATHNAME', 'sc_track_guard' LANGUAGE c;
COMMENT ON FUNCTION _sc_track_guard() IS
    'internal: notices a write to a tracked count''s own tables';

-- Existing counts get today's triggers, and are verified in the background.
CREATE FUNCTION _sc_track_upgrade() RETURNS void
    AS 'MODULE_PATHNAME', 'sc_track_upgrade' LANGUAGE c;
SELECT @extschema@._sc_track_upgrade();
DROP FUNCTION @extschema@._sc_track_upgrade();
