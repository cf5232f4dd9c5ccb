/*
 * kind.c
 *		The kinds of counter that this library has.
 */
#include "postgres.h"

#include "utils/memutils.h"

#include "table/kind.h"

List *counter_kinds;

void
register_kind(const CounterKind *kind)
{
	MemoryContext caller = MemoryContextSwitchTo(TopMemoryContext);

	Assert(find_kind(kind->name) == NULL);
	counter_kinds = lappend(counter_kinds, unconstify(CounterKind *, kind));
	MemoryContextSwitchTo(caller);
}

/* NULL if there is none of this name */
const CounterKind *
find_kind(const char *name)
{
	ListCell *cell;

	foreach(cell, counter_kinds)
		if (strcmp(((const CounterKind *) lfirst(cell))->name, name) == 0)
			return lfirst(cell);
	return NULL;
}
