/*
 * checks.c
 *		Running a bucket table's CHECK constraints on a key, ahead of the upsert.
 *
 * They read only key columns (see rules.c), and run as the table's owner.
 */
#include "postgres.h"

#include "access/table.h"
#include "executor/executor.h"
#include "optimizer/optimizer.h"
#include "utils/memutils.h"
#include "utils/rel.h"

#include "table/owner.h"
#include "table/table.h"

typedef struct KeyChecks
{
	MemoryContext context;
	/* Stays set after an error, which may have left a function half done */
	bool running;
	List *names;
	List *states;
	ExprContext *econtext;
} KeyChecks;

/* NULL if the table has no CHECK constraints */
KeyChecks *
prepare_checks(CounterTable *table, Relation rel)
{
	MemoryContext context;
	MemoryContext caller;
	TupleDesc tupdesc;
	KeyChecks *checks;
	SavedRole saved;

	if (RelationGetDescr(rel)->constr == NULL ||
		RelationGetDescr(rel)->constr->num_check == 0)
		return NULL;

	context = AllocSetContextCreate(CurrentMemoryContext, "sharded_counter checks",
									ALLOCSET_SMALL_SIZES);
	caller = MemoryContextSwitchTo(context);
	/* Any catalog lookup may rebuild the relcache entry, and free its descriptor. */
	tupdesc = CreateTupleDescCopyConstr(RelationGetDescr(rel));
	become_owner(table->owner, true, &saved);
	checks = palloc0(sizeof(KeyChecks));
	checks->context = context;
	checks->econtext = CreateStandaloneExprContext();
	checks->econtext->ecxt_scantuple =
		MakeSingleTupleTableSlot(tupdesc, &TTSOpsVirtual);
	for (int i = 0; i < tupdesc->constr->num_check; i++)
	{
		ConstrCheck *check = &tupdesc->constr->check[i];
		Expr *condition;

		if (!check_is_enforced(check))
			continue;
		condition = stringToNode(check->ccbin);
		table_watch_row_types(table, (Node *) condition);
		checks->names = lappend(checks->names, check->ccname);
		checks->states =
			lappend(checks->states,
					ExecInitCheck(list_make1(expression_planner(condition)), NULL));
	}
	restore_role(&saved);
	MemoryContextSwitchTo(caller);
	MemoryContextSetParent(context, table->context);
	return checks;
}

/* NULL if the table has none, or has lost them meanwhile */
static KeyChecks *
sound_checks(CounterTable *table)
{
	KeyChecks *old = table->checks;

	if (old != NULL && unlikely(old->running))
	{
		Relation rel = open_bucket_table(table);

		table->checks = prepare_checks(table, rel);
		table_close(rel, NoLock);
		MemoryContextDelete(old->context);
	}
	return table->checks;
}

/* The name of a constraint that the row's key fails, or NULL */
const char *
violated_check(CounterTable *table, const NullableDatum *row)
{
	KeyChecks *checks = sound_checks(table);
	const char *violated = NULL;
	TupleTableSlot *slot;
	SavedRole saved;

	Assert(table->writable);
	if (checks == NULL)
		return NULL;
	slot = checks->econtext->ecxt_scantuple;
	ResetExprContext(checks->econtext);
	ExecStoreAllNullTuple(slot);
	for (int i = 0; i < table->nkeys; i++)
	{
		slot->tts_values[table->columns[i].attnum - 1] = row[i].value;
		slot->tts_isnull[table->columns[i].attnum - 1] = row[i].isnull;
	}

	become_owner(table->owner, true, &saved);
	checks->running = true;
	for (int i = 0; violated == NULL && i < list_length(checks->states); i++)
		if (!ExecCheck(list_nth(checks->states, i), checks->econtext))
			violated = list_nth(checks->names, i);
	checks->running = false;
	restore_role(&saved);
	return violated;
}
