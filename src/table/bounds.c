/*
 * bounds.c
 *		Finding a table's bounds, and comparing their two columns.
 */
#include "postgres.h"

#include "catalog/pg_aggregate.h"
#include "utils/lsyscache.h"
#include "utils/syscache.h"

#include "table/bounds.h"
#include "table/kind.h"
#include "table/merge.h"

/* ">" for PostgreSQL's max, "<" for its min, and otherwise InvalidOid */
static Oid
order_of(const MergeRule *rule)
{
	if (rule->kind != MERGE_FUNCTION || !OidIsValid(rule->aggregate) ||
		rule->aggregate >= FirstGenbkiObjectId)
		return InvalidOid;
	return GetSysCacheOid1(AGGFNOID, Anum_pg_aggregate_aggsortop,
						   ObjectIdGetDatum(rule->aggregate));
}

/* For a root whose kind is known.  Its first merged column is never part of a bound. */
void
describe_bounds(CounterTable *table)
{
	if (!table->kind->has_bounds)
		return;
	for (int i = table->nvalues - 2; i > 0; i -= 2)
	{
		MergeRule *added = &table->merges[i];
		const MergeRule *removed = added + 1;

		if (!OidIsValid(order_of(added)) || removed->aggregate != added->aggregate ||
			removed->column->type != added->column->type)
			return;
		fmgr_info(get_opcode(order_of(added)), &added->beats);
		table->nbounds++;
	}
}

/* Is a further out than b?  Any value is further out than none. */
static bool
beats(const CounterTable *table, int bound, NullableDatum a, NullableDatum b)
{
	MergeRule *rule = &table->merges[bound - table->nkeys];

	if (a.isnull || b.isnull)
		return !a.isnull;
	return DatumGetBool(
		FunctionCall2Coll(&rule->beats, rule->column->collation, a.value, b.value));
}

bool
row_is_in_doubt(const CounterTable *table, const NullableDatum *row)
{
	for (int i = first_bound(table); i < table->ncolumns; i += 2)
		if (!row[i + 1].isnull && !beats(table, i, row[i], row[i + 1]))
			return true;
	return false;
}

bool
bounds_are_null(const CounterTable *table, const NullableDatum *row)
{
	for (int i = first_bound(table); i < table->ncolumns; i++)
		if (!row[i].isnull)
			return false;
	return true;
}

/*
 * Are each bound's columns equal?  To negate a bound is to swap them.  So this is what a
 * sound key's values, less its stored rows, come to.
 */
bool
bounds_are_level(const CounterTable *table, const NullableDatum *row)
{
	for (int i = first_bound(table); i < table->ncolumns; i += 2)
		if (beats(table, i, row[i], row[i + 1]) || beats(table, i, row[i + 1], row[i]))
			return false;
	return true;
}
