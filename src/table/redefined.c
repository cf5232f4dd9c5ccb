/*
 * redefined.c
 *		Noticing that a counter's columns changed while its rows were in memory.
 *
 * Locks keep other transactions' DDL out, but not this one's, which can come
 * between two statements or from a function in the middle of one.  A row is an
 * array of raw datums, and reading it in another layout would crash.  So
 * wherever rows pass from one description of a table to another, or between an
 * old description and the table itself, the two are compared here.
 */
#include "postgres.h"

#include "access/table.h"
#include "access/tableam.h"
#include "utils/rel.h"

#include "table/table.h"

void
report_redefined(const CounterTable *table)
{
	ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
			errmsg("bucket table %s was redefined while this transaction was using it",
				   table->name),
			errhint("Change its definition in a transaction of its own."));
}

/* A column that was dropped and added again has another number. */
static bool
is_same_column(const Column *a, const Column *b)
{
	return a->attnum == b->attnum && a->type == b->type && a->collation == b->collation;
}

/* Raises an error unless two descriptions of one table give its rows one meaning. */
void
check_same_layout(const CounterTable *older, const CounterTable *newer)
{
	if (likely(older == newer))
		return;
	if (older->relid != newer->relid || older->view != newer->view ||
		older->nkeys != newer->nkeys || older->ncolumns != newer->ncolumns ||
		older->nbounds != newer->nbounds || older->kind != newer->kind)
		report_redefined(older);
	for (int i = 0; i < older->ncolumns; i++)
		if (!is_same_column(&older->columns[i], &newer->columns[i]))
			report_redefined(older);
	for (int i = 0; i < older->nkeys; i++)
		if (older->keys[i].opfamily != newer->keys[i].opfamily ||
			older->keys[i].collation != newer->keys[i].collation)
			report_redefined(older);
}

/* A dropped column has no type. */
static bool
has_column(Relation rel, const Column *column)
{
	return column->attnum <= RelationGetNumberOfAttributes(rel) &&
		   TupleDescAttr(RelationGetDescr(rel), column->attnum - 1)->atttypid ==
			   column->type;
}

/* Opens a table that the caller has locked, if it still has the described columns. */
Relation
open_bucket_table(const CounterTable *table)
{
	Relation rel = table_open(table->relid, NoLock);

	if (likely(table_is_current(table)))
		return rel;
	if (!table->partitioned && rel->rd_tableam != GetHeapamTableAmRoutine())
		report_redefined(table);
	for (int i = 0; i <= table->ncolumns; i++)
		if (!has_column(rel, i < table->ncolumns ? &table->columns[i] : &table->bucket))
			report_redefined(table);
	return rel;
}
