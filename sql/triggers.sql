CREATE TABLE votes (id int PRIMARY KEY, choice text);
CREATE FUNCTION count_vote() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF TG_OP <> 'INSERT' THEN PERFORM sc_increment(OLD.choice, -1); END IF;
    IF TG_OP <> 'DELETE' THEN PERFORM sc_increment(NEW.choice); END IF;
    RETURN NULL;
END $$;

-- A row trigger, under each way of writing.
CREATE TRIGGER count_vote AFTER INSERT OR UPDATE OR DELETE ON votes
FOR EACH ROW EXECUTE FUNCTION count_vote();
INSERT INTO votes SELECT i, 'yes' FROM generate_series(1, 1000) AS i;
COPY votes FROM stdin;
1001	no
1002	no
\.
UPDATE votes SET choice = 'no' WHERE id <= 100;
DELETE FROM votes WHERE id BETWEEN 91 AND 200;
SELECT key, total, (SELECT count(*) FROM votes WHERE choice = key) FROM sc_counters ORDER BY key;

-- A statement that fails part way through its triggers counts nothing.
\set VERBOSITY sqlstate
INSERT INTO votes VALUES (2001, 'yes'), (2002, NULL);
SELECT sc_total('yes');
DROP TRIGGER count_vote ON votes;
TRUNCATE votes, sc_buckets;

-- A deferred trigger runs at COMMIT, and is counted.
CREATE CONSTRAINT TRIGGER count_vote AFTER INSERT ON votes
INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION count_vote();
BEGIN;
INSERT INTO votes VALUES (1, 'yes'), (2, 'yes');
SELECT sc_increment('yes', 10);
SELECT sc_total('yes');
COMMIT;
SELECT sc_total('yes');

-- If one fails there, the transaction's other increments go with it.
BEGIN;
SELECT sc_increment('yes', 100);
INSERT INTO votes VALUES (3, 'yes'), (4, NULL);
COMMIT;
SELECT sc_total('yes');
DROP TRIGGER count_vote ON votes;

-- A statement trigger adds a whole batch through the view.
CREATE FUNCTION count_votes() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO sc_counters (key, total) SELECT choice, count(*) FROM added GROUP BY choice;
    RETURN NULL;
END $$;
CREATE TRIGGER count_votes AFTER INSERT ON votes REFERENCING NEW TABLE AS added
FOR EACH STATEMENT EXECUTE FUNCTION count_votes();
INSERT INTO votes VALUES (5, 'yes'), (6, 'no'), (7, 'no');
SELECT key, total FROM sc_counters ORDER BY key;
DROP TRIGGER count_votes ON votes;

-- A trigger reads what it added for the rows before.
CREATE FUNCTION number_vote() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    PERFORM sc_increment('numbered');
    NEW.id := 100 + sc_total('numbered');
    RETURN NEW;
END $$;
CREATE TRIGGER number_vote BEFORE INSERT ON votes FOR EACH ROW EXECUTE FUNCTION number_vote();
INSERT INTO votes (choice) VALUES ('yes'), ('yes'), ('no') RETURNING id;

DROP TABLE votes;
DROP FUNCTION count_vote, count_votes, number_vote;
TRUNCATE sc_buckets;
