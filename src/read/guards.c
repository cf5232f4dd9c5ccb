/*
 * guards.c
 *		Keeping a key that the query does not return from failing it.
 *
 * The merge node tests its conditions on merged rows, but merging can fail: a count can
 * overflow, and a user's aggregate can raise an error that quotes its values.  That must
 * not tell of a key that a policy hides.  So where merging might fail, the node first tests
 * its guards, which are those of its conditions that read only the key.
 */
#include "postgres.h"

#include "executor/executor.h"
#include "optimizer/clauses.h"

#include "read/merge_scan.h"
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

/* Most scans never need them. */
static ExprState *
prepare_guards(MergeScanState *state)
{
	PlanState *node = &state->base.ss.ps;
	MemoryContext caller = MemoryContextSwitchTo(node->state->es_query_cxt);
	ExprState *guards =
		ExecInitQual(merge_plan_expressions(&state->base, MERGE_GUARDS), node);

	MemoryContextSwitchTo(caller);
	return guards;
}

/* False if the query will not return this key, whatever its values */
bool
key_passes_guards(MergeScanState *state, const NullableDatum *row)
{
	ExprContext *econtext = state->base.ss.ps.ps_ExprContext;

	if (state->guards == NULL && (state->guards = prepare_guards(state)) == NULL)
		return true;
	econtext->ecxt_scantuple = store_row(state, row);
	return ExecQualAndReset(state->guards, econtext);
}
