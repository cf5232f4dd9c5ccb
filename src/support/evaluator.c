/*
 * evaluator.c
 *		Running an owner's expressions on one row at a time.
 *
 * An evaluator is kept with a table's description, from one transaction to the
 * next.  PostgreSQL expects compiled expressions to be thrown away after an
 * error, which can leave a SQL function in the middle of its statement.  So a
 * row that was begun and never ended makes the next one compile them again.
 *
 * The caller decides which role evaluates them.
 */
#include "postgres.h"

#include "utils/memutils.h"

#include "support/evaluator.h"
#include "support/role.h"

/* After an error here the evaluator is as it was. */
static void
compile(Evaluator *evaluator)
{
	MemoryContext context = AllocSetContextCreate(
		CurrentMemoryContext, "sharded_counter evaluator", ALLOCSET_SMALL_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(context);
	ExprState **states =
		palloc(list_length(evaluator->expressions) * sizeof(ExprState *));
	ExprContext *econtext = CreateStandaloneExprContext();
	SavedRole saved;
	ListCell *cell;

	/* Compiling checks the right to call each function. */
	become_owner(evaluator->owner, true, &saved);
	foreach(cell, evaluator->expressions)
		states[foreach_current_index(cell)] = ExecInitExpr(lfirst(cell), NULL);
	restore_role(&saved);

	econtext->ecxt_scantuple =
		MakeSingleTupleTableSlot(evaluator->input, &TTSOpsVirtual);
	ExecStoreAllNullTuple(econtext->ecxt_scantuple);
	MemoryContextSwitchTo(caller);

	MemoryContextSetParent(context, GetMemoryChunkContext(evaluator));
	if (evaluator->context != NULL)
		MemoryContextDelete(evaluator->context);
	evaluator->context = context;
	evaluator->states = states;
	evaluator->econtext = econtext;
}

/* It lasts as long as the current memory context, and so must its arguments. */
Evaluator *
evaluator_create(List *expressions, TupleDesc input, Oid owner)
{
	Evaluator *evaluator = palloc(sizeof(Evaluator));

	*evaluator =
		(Evaluator){.expressions = expressions, .input = input, .owner = owner};
	compile(evaluator);
	return evaluator;
}

/* Returns the input row, for the caller to fill in.  A column never filled in is null. */
TupleTableSlot *
evaluator_begin(Evaluator *evaluator)
{
	if (unlikely(evaluator->running))
		compile(evaluator);
	evaluator->running = true;
	return evaluator->econtext->ecxt_scantuple;
}
