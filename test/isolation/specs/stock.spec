# A take is all or nothing, and false is truthful.  There are 3 units, in two rows.

setup { INSERT INTO sc_stock_buckets VALUES ('x', 0, 2), ('x', 1, 1); }
teardown { TRUNCATE sc_stock_buckets; }

session a
setup		{ BEGIN; }
step a_look	{ SELECT sc_stock_left('x'); }
step a_take_2	{ SELECT sc_stock_take('x', 2); }
step a_take_3	{ SELECT sc_stock_take('x', 3); }
step a_take_4	{ SELECT sc_stock_take('x', 4); }
step a_delete	{ DELETE FROM sc_stock RETURNING available; }
step a_commit	{ COMMIT; }
step a_rollback	{ ROLLBACK; }

session b
step b_take_1	{ SELECT sc_stock_take('x', 1); }
step b_take_3	{ SELECT sc_stock_take('x', 3); }
step b_add	{ SELECT sc_stock_add('x', 5); }
step b_delete	{ DELETE FROM sc_stock RETURNING available; }

session observer
step compact	{ CALL sc_compact('sc_stock'); }
step remains	{ SELECT sc_stock_left('x'); }

# The last unit sells beside an open take, without waiting, and only once.
permutation a_take_2 b_take_1 a_commit b_take_1 remains

# A take waits for units that an open transaction holds; a rollback returns them.
permutation a_take_3 b_take_1 a_commit remains
permutation a_take_3 b_take_1 a_rollback remains

# A gather beside a take, with compaction beside both
permutation a_take_2 b_take_3 compact a_rollback remains
permutation a_take_2 b_take_3 compact a_commit remains

# An add never waits for a take.
permutation a_take_3 b_add a_commit remains

# DELETE and a take never both get the same units.
permutation a_take_2 b_delete a_commit remains
permutation a_take_2 b_delete a_rollback remains
permutation a_delete b_take_1 a_commit remains
permutation a_delete b_take_1 a_rollback remains

# An old snapshot neither oversells nor reports a false "sold out".
permutation a_look b_take_1 a_take_3 a_commit remains
permutation a_look b_add a_take_4 a_commit remains
permutation a_look compact a_take_3 a_commit remains
