/*
 * advice.c
 *		What to do instead of DDL that a bucket table refuses.
 *
 * A hint may name only a function that takes this kind of counter.
 */
#include "postgres.h"

#include "table/kind.h"

/* NULL if the table's link names none */
static const CounterKind *
linked_kind(Oid relid)
{
	char *name = NULL;

	return OidIsValid(linked_view(relid, &name)) ? find_kind(name) : NULL;
}

const char *
advice_on_addition(Oid relid)
{
	const CounterKind *kind = linked_kind(relid);

	if (kind != NULL && kind->is_sharded_table)
		return "If you need that, make the counter a plain table first, with sc_unshard().";
	return "If you need that, keep these counts in a plain table of your own.";
}

const char *
advice_on_index(Oid relid)
{
	const CounterKind *kind = linked_kind(relid);

	if (kind != NULL && kind_can_be_indexed(kind))
		return "To sort or search by a merged column, use sc_create_index().";
	return advice_on_addition(relid);
}

/* For ereport */
int
errhint_add_column(Oid relid)
{
	const CounterKind *kind = linked_kind(relid);

	return kind != NULL && kind->is_sharded_table
			   ? errhint("Add columns to a counter with sc_add_column().")
			   : 0;
}
