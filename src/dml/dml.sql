CREATE FUNCTION _sc_link() RETURNS trigger
    AS 'MODULE_PATHNAME', 'sc_link' LANGUAGE c;
COMMENT ON FUNCTION _sc_link() IS 'internal: ties a table to its counter''s view';

CREATE FUNCTION _sc_view_write() RETURNS trigger
    AS 'MODULE_PATHNAME', 'sc_view_write' LANGUAGE c;
COMMENT ON FUNCTION _sc_view_write() IS 'internal: INSERT and DELETE on a counter''s view';

CREATE PROCEDURE sc_compact(counters regclass DEFAULT NULL)
    AS 'MODULE_PATHNAME' LANGUAGE c;
COMMENT ON PROCEDURE sc_compact(regclass) IS
    'brings each key back to one row, in one counter or in all that the caller may DELETE from';

