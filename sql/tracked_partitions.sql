-- A partitioned source is counted exactly, or its count is loudly stale.
\pset tuples_only on
\pset format unaligned
CREATE TABLE events (day int PRIMARY KEY, kind text) PARTITION BY RANGE (day);
CREATE TABLE events_0 PARTITION OF events FOR VALUES FROM (0) TO (10);
CREATE TABLE events_1 PARTITION OF events FOR VALUES FROM (10) TO (20) PARTITION BY HASH (day);
CREATE TABLE events_1_all PARTITION OF events_1 FOR VALUES WITH (MODULUS 1, REMAINDER 0);
INSERT INTO events VALUES (1, 'a'), (11, 'a');
CALL sc_track('kinds', 'SELECT kind, count(*) FROM events GROUP BY kind');
CALL sc_track('ever', 'SELECT count(*) FROM events', inserts_only => true);
CREATE VIEW counts AS SELECT string_agg(kind || count, ' ' ORDER BY kind), (TABLE ever) FROM kinds;
CREATE VIEW state AS SELECT state FROM sc_status WHERE counters = 'kinds'::regclass;

-- Through the parent, to a leaf, and into a new partition
INSERT INTO events VALUES (2, 'b');
INSERT INTO events_1_all VALUES (12, 'b');
CREATE TABLE events_2 PARTITION OF events FOR VALUES FROM (20) TO (30);
COPY events FROM stdin;
21	c
3	c
\.
TABLE counts;

-- A row that moves is counted once, with a foreign key too.
CREATE TABLE notes (day int REFERENCES events ON UPDATE CASCADE);
INSERT INTO notes VALUES (1);
UPDATE events SET day = 22, kind = 'c' WHERE day = 1;
DROP TABLE notes;
TABLE counts;

-- Nor is it mistaken for a new row beside it: two rows move, one goes and one comes.
BEGIN;
MERGE INTO events USING (VALUES (2), (3), (4), (11)) s (d) ON day = d
WHEN MATCHED AND d = 3 THEN DELETE
WHEN MATCHED THEN UPDATE SET day = 25 + d % 2
WHEN NOT MATCHED THEN INSERT VALUES (d, 'z');
TABLE counts;
ROLLBACK;

-- ATTACH
CREATE TABLE events_3 (kind text, day int PRIMARY KEY);
INSERT INTO events_3 VALUES ('d', 31);
ALTER TABLE events ATTACH PARTITION events_3 FOR VALUES FROM (30) TO (40);
INSERT INTO events_3 VALUES ('d', 32);
TABLE counts;

-- TRUNCATE of a partition, rolled back and not
BEGIN;
TRUNCATE events_3;
TABLE counts;
ROLLBACK;
TRUNCATE events_1;
TABLE counts;

-- DETACH.  The table is then on its own, but for the mark of the inserts_only count.
ALTER TABLE events DETACH PARTITION events_3;
INSERT INTO events_3 VALUES ('d', 33);
TRUNCATE events_3;
TABLE counts;
SELECT count(*) FROM pg_trigger WHERE tgrelid = 'events_3'::regclass;
ALTER TABLE events DETACH PARTITION events_2 CONCURRENTLY;
TABLE state;
SELECT sc_repair('kinds');
TABLE counts;

-- DROP: of a leaf, of a level above it, and with a schema
DROP TABLE events_0;
TABLE counts;
INSERT INTO events VALUES (13, 'e');
DROP TABLE events_1;
TABLE counts;
CREATE SCHEMA elsewhere;
CREATE TABLE elsewhere.events_4 PARTITION OF events FOR VALUES FROM (40) TO (50);
INSERT INTO events VALUES (41, 'f');
DROP SCHEMA elsewhere CASCADE;
TABLE state;

-- Truncating the whole table makes it exact again, and an empty partition changes nothing.
DROP TRIGGER ever_truncate ON events_2; -- the mark that its rows have been counted
ALTER TABLE events ATTACH PARTITION events_2 FOR VALUES FROM (20) TO (30);
TRUNCATE events;
ALTER TABLE events ATTACH PARTITION events_3 FOR VALUES FROM (30) TO (40);
DROP TABLE events_2;
INSERT INTO events VALUES (34, 'g');
TABLE counts;

-- Rows that could come or go unseen
CREATE UNLOGGED TABLE events_5 PARTITION OF events FOR VALUES FROM (50) TO (60);
ALTER TABLE events_3 SET UNLOGGED;
CREATE TABLE plain (k int);
CALL sc_track('plain_count', 'SELECT count(*) FROM plain');
CREATE TABLE heir () INHERITS (plain);

SET client_min_messages = warning;
DROP VIEW counts;
SELECT sc_untrack('ever');
DROP TABLE events, plain CASCADE;
SELECT count(*) FROM pg_class WHERE relname ~ '^(kinds|ever|plain_count)';
