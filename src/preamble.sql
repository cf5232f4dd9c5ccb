\echo Use "CREATE EXTENSION sharded_counter" to load this file. \quit
