/*
 * named.c
 *		The kind of the counter sc_counters.
 *
 * Its functions are in sharded_counter.c and set.c.
 */
#include "postgres.h"

#include "catalog/pg_type.h"

#include "named/named.h"
#include "write/write.h"

const CounterKind named_kind = {
	.name = "named",
	.runs_on_any_storage = true,
	.insert = collect,
	.write_hint = INSERT_THE_DIFFERENCE,
	.after_new_index = save_named_indexes,
	.after_ddl = named_after_ddl,
	.after_drop = follow_named_indexes,
};

const BuiltinCounter named_counters = {
	&named_kind, "sc_counters", 2, {INT8OID, TIMESTAMPTZOID}};
