\echo Use managed/to_extension.sql to load this file. \quit

-- This version has nothing of its own.  managed/to_extension.sql adds the objects that the
-- edition in SQL shares with the extension, and then updates it.
