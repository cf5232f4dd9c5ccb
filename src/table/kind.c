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

	Assert(find_kind(kind->name) == NULL || find_kind(kind->name)->claims != NULL);
	counter_kinds = lappend(counter_kinds, unconstify(CounterKind *, kind));
	MemoryContextSwitchTo(caller);
}

/* The first of this name, or NULL */
const CounterKind *
find_kind(const char *name)
{
	ListCell *cell;

	foreach(cell, counter_kinds)
		if (strcmp(((const CounterKind *) lfirst(cell))->name, name) == 0)
			return lfirst(cell);
	return NULL;
}

/* The same, for the counter whose link has that name */
const CounterKind *
kind_of_counter(Oid view, const char *name)
{
	ListCell *cell;

	foreach(cell, counter_kinds)
	{
		const CounterKind *kind = lfirst(cell);

		if (strcmp(kind->name, name) == 0 &&
			(kind->claims == NULL || kind->claims(view)))
			return kind;
	}
	return NULL;
}
