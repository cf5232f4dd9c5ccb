\echo Use "CREATE EXTENSION sharded_counter" to load this file. \quit

-- This script runs as the superuser, perhaps in a schema where others can create objects.
-- So it calls its own functions with exactly their argument types, which nothing can outbid.
-- It qualifies what it calls from pg_catalog, or sets search_path around the statement.
-- Objects named _sc_* are plumbing.  Those in contributing/format.md are stored in users' schemas.

