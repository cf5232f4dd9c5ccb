/*
 * guards.c
 *		Keeping a key that the query does not return from failing it.
 *
 * The merge node tests its conditions on merged rows, but merging can fail: a count can
 * overflow, and a user's aggregate can raise an error that quotes its values.  That must
 * not tell of a key that a policy hides.  So where merging might fail, the node first tests
 * its guards, which are those of its conditions that read only the key.
 *
 * An index's expression can fail too, as "up / down" does, on a key that the index
 * therefore lacks.  Such a key first has to pass the screen: the guards, and whichever
 * other conditions can be tested early.
 */
#include "postgres.h"

#include "executor/executor.h"
#include "optimizer/clauses.h"

#include "read/merge_scan.h"
#include "read/planning.h"
#include "table/kind.h"

/* The query's own conditions must not fail on a key that the kind hides. */
static bool
is_harmless(const CounterTable *table, Node *condition)
{
	return can_evaluate_twice(condition) &&
		   (table->kind->hides_row == NULL || !contain_leaked_vars(condition));
}

/* Copies of the clauses that are guards.  None may run ahead of a barrier on a merged column. */
List *
plan_guards(const PlannerInfo *root, const CounterTable *table, Index rti,
			List *clauses)
{
	Index barrier_level = root->qual_security_level;
	List *guards = NIL;
	ListCell *cell;

	foreach(cell, clauses)
	{
		RestrictInfo *clause = lfirst(cell);

		if (clause->security_level < barrier_level &&
			!reads_only_key(table, rti, (Node *) clause->clause))
			barrier_level = clause->security_level;
	}
	foreach(cell, clauses)
	{
		RestrictInfo *clause = lfirst(cell);
		Node *condition = (Node *) clause->clause;

		/* A policy's subquery takes no parameter from outside, so two copies agree. */
		if (!clause->pseudoconstant && clause->security_level <= barrier_level &&
			reads_only_key(table, rti, condition) &&
			(clause->security_level < root->qual_security_level ||
			 is_harmless(table, condition)))
			guards = lappend(guards, copyObject(condition));
	}
	return guards;
}

/* Copies of the guards, and of those of the node's conditions that may run ahead of a barrier */
List *
plan_screen(const PlannerInfo *root, const CounterTable *table, Index rti,
			List *clauses, List *filter)
{
	List *screen = plan_guards(root, table, rti, clauses);
	ListCell *cell;

	foreach(cell, filter)
		if (can_evaluate_twice(lfirst(cell)) &&
			(root->qual_security_level == 0 || !contain_leaked_vars(lfirst(cell))))
			screen = list_append_unique(screen, copyObject((Node *) lfirst(cell)));
	return screen;
}

/* Most scans never need these conditions, so they are prepared here. */
static bool
passes(MergeScanState *state, MergeExpressions which, ExprState **prepared,
	   const NullableDatum *row)
{
	PlanState *node = &state->base.ss.ps;
	List *conditions = merge_plan_expressions(&state->base, which);

	if (conditions == NIL)
		return true;
	if (*prepared == NULL)
	{
		MemoryContext caller = MemoryContextSwitchTo(node->state->es_query_cxt);

		*prepared = ExecInitQual(conditions, node);
		MemoryContextSwitchTo(caller);
	}
	node->ps_ExprContext->ecxt_scantuple = store_row(state, row);
	return ExecQualAndReset(*prepared, node->ps_ExprContext);
}

/* False if the query will not return this key, whatever its values */
bool
key_passes_guards(MergeScanState *state, const NullableDatum *row)
{
	return passes(state, MERGE_GUARDS, &state->guards, row);
}

/* False if the query will not return this merged row */
bool
row_passes_screen(MergeScanState *state, const NullableDatum *row)
{
	return passes(state, MERGE_SCREEN, &state->screen, row);
}
