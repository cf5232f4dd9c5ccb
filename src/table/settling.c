/*
 * settling.c
 *		Which rows may be written to the settled bucket.
 *
 * A row there goes into the indexes on totals, though it may be only a part of its key's
 * value.  So an index's expression can fail on it, or be too long, through no fault of
 * its writer's.  Such a row is written to another bucket, and so is one that is in doubt
 * (bounds.h).  Readers then add its key up like any that is not settled.
 *
 * To find out, we evaluate the index's columns.  Those of PostgreSQL's functions and ours
 * hold nothing that an abort would have to release, so their errors can be caught without
 * a subtransaction, as they must be in COMMIT.  A user's function is not tried.
 */
#include "postgres.h"

#include "access/detoast.h"
#include "catalog/dependency.h"
#include "catalog/pg_proc.h"
#include "commands/extension.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/optimizer.h"
#include "utils/datum.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/rel.h"

#include "support/evaluator.h"
#include "support/role.h"
#include "table/bounds.h"
#include "table/kind.h"
#include "table/totals_index.h"

/* What a B-tree entry is sure to hold, whatever the headers and padding of its columns */
#define MAX_INDEXED_BYTES 2300

/* One index's entry for a row */
typedef struct IndexEntry
{
	Evaluator *evaluator; /* the predicate, then the columns */
	int16 lens[INDEX_MAX_KEYS + 1];
} IndexEntry;

static bool
is_users_function(Oid function, void *unused)
{
	return !is_written_in_c(function) ||
		   (function >= FirstGenbkiObjectId &&
			getExtensionOfObject(ProcedureRelationId, function) !=
				get_extension_oid("sharded_counter", false));
}

/* A built-in function in SQL counts too, until the planner has inlined it. */
bool
calls_users_code(Node *expression, void *unused)
{
	if (expression == NULL)
		return false;
	return IsA(expression, CoerceToDomain) ||
		   check_functions_in_node(expression, is_users_function, NULL) ||
		   expression_tree_walker(expression, calls_users_code, NULL);
}

static bool
has_values_of_any_length(const CounterTable *table)
{
	for (int i = table->nkeys; i < table->ncolumns; i++)
		if (table->columns[i].len < 0)
			return true;
	return false;
}

/* Has row_can_settle try this index on totals, unless every row is sure to fit in it. */
void
watch_totals_index(CounterTable *table, Relation rel, Relation index)
{
	MemoryContext context;
	MemoryContext caller;
	List *expressions;
	IndexEntry *entry;
	SavedRole saved;
	ListCell *cell;

	if (is_stored_value((Node *) totals_index_columns(index)) &&
		!has_values_of_any_length(table))
		return;
	context = AllocSetContextCreate(CurrentMemoryContext, "sharded_counter index entry",
									ALLOCSET_SMALL_SIZES);
	caller = MemoryContextSwitchTo(context);
	entry = palloc(sizeof(IndexEntry));
	expressions = list_make1(expression_planner(totals_index_condition(index)));

	/* Planning runs functions on constants. */
	become_owner(table->owner, true, &saved);
	foreach(cell, totals_index_columns(index))
	{
		Expr *column = expression_planner(lfirst(cell));

		if (calls_users_code((Node *) column, NULL))
			continue;
		table_watch_row_types(table, (Node *) column);
		entry->lens[list_length(expressions)] = get_typlen(exprType((Node *) column));
		expressions = lappend(expressions, column);
	}
	restore_role(&saved);
	entry->evaluator = evaluator_create(
		expressions, CreateTupleDescCopy(RelationGetDescr(rel)), table->owner);

	MemoryContextSwitchTo(table->context);
	table->index_entries = lappend(table->index_entries, entry);
	MemoryContextSetParent(context, table->context);
	MemoryContextSwitchTo(caller);
}

/* Whether a longer entry would be compressed enough, only the attempt could tell. */
static bool
entry_is_short(const IndexEntry *entry)
{
	NullableDatum is_indexed = evaluate(entry->evaluator, 0);
	Size bytes = 0;

	if (is_indexed.isnull || !DatumGetBool(is_indexed.value))
		return true;
	for (int i = 1; i < list_length(entry->evaluator->expressions); i++)
	{
		NullableDatum value = evaluate(entry->evaluator, i);

		if (!value.isnull)
			bytes += entry->lens[i] == -1
						 ? toast_raw_datum_size(value.value)
						 : datumGetSize(value.value, false, entry->lens[i]);
	}
	return bytes <= MAX_INDEXED_BYTES;
}

static bool
entry_can_be_made(const CounterTable *table, const IndexEntry *entry,
				  const NullableDatum *row)
{
	TupleTableSlot *input = evaluator_begin(entry->evaluator);
	MemoryContext caller = CurrentMemoryContext;
	volatile bool fits = false;

	for (int i = 0; i < table->ncolumns; i++)
	{
		input->tts_values[table->columns[i].attnum - 1] = row[i].value;
		input->tts_isnull[table->columns[i].attnum - 1] = row[i].isnull;
	}
	ResetExprContext(entry->evaluator->econtext);
	MemoryContextSwitchTo(entry->evaluator->econtext->ecxt_per_tuple_memory);
	PG_TRY();
	{
		fits = entry_is_short(entry);
	}
	PG_CATCH();
	{
		if (ERRCODE_TO_CATEGORY(geterrcode()) != ERRCODE_DATA_EXCEPTION &&
			geterrcode() != ERRCODE_PROGRAM_LIMIT_EXCEEDED &&
			geterrcode() != ERRCODE_FEATURE_NOT_SUPPORTED)
			PG_RE_THROW();
		MemoryContextSwitchTo(caller);
		FlushErrorState();
	}
	PG_END_TRY();
	MemoryContextSwitchTo(caller);
	evaluator_end(entry->evaluator);
	return fits;
}

/* The table has been prepared for writes, and the row is in plain memory. */
bool
row_can_settle(const CounterTable *table, const NullableDatum *row)
{
	ListCell *cell;

	Assert(table->writable);
	if (row_is_in_doubt(table, row) && !row_is_hidden(table, row))
		return false;
	foreach(cell, table->index_entries)
		if (!entry_can_be_made(table, lfirst(cell), row))
			return false;
	return true;
}
