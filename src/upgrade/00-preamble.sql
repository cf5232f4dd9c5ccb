\echo Use "ALTER EXTENSION sharded_counter UPDATE" to load this file. \quit

-- Leaves the catalog as a fresh install has it.  Like the install script it runs as the
-- superuser, so the rules in src/preamble.sql hold here too.

