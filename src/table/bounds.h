/*
 * bounds.h
 *		A min or a max that is stored, though its values can be taken away again.
 *
 * A "bound" is two merged columns with the same aggregate: the extreme of the values that
 * were added, and that of those that were removed.  Writers merge them like any others.
 * For a max, in every snapshot, a key's merged row has:
 *
 * 	- added >= each value that is present;
 * 	- added is itself present, unless removed >= added.
 *
 * So added is the key's max, except in that last case, when the row is "in doubt".  The
 * kind's finish_row then looks the max up where the values are, and clears removed.  Readers
 * do that for themselves.  Compaction stores the result, if it has all of the key's rows as
 * the lookup's snapshot sees them; any that it left out could still hold a removed value.
 *
 * No row in doubt is written to the settled bucket (settling.c), so an index on totals
 * holds only true values.
 */
#ifndef SC_BOUNDS_H
#define SC_BOUNDS_H

#include "table/table.h"

extern void describe_bounds(CounterTable *table);
extern bool row_is_in_doubt(const CounterTable *table, const NullableDatum *row);
extern bool bounds_are_null(const CounterTable *table, const NullableDatum *row);
extern bool bounds_are_level(const CounterTable *table, const NullableDatum *row);

/* The bounds are a row's last columns. */
static inline int
first_bound(const CounterTable *table)
{
	return table->ncolumns - 2 * table->nbounds;
}

static inline bool
is_removed_bound(const CounterTable *table, int position)
{
	return position >= first_bound(table) && (position - first_bound(table)) % 2 == 1;
}

#endif /* SC_BOUNDS_H */
