/*
 * per_key.c
 *		The function _sc_per_key, and what the planner asks about it.
 *
 * It marks a scan whose rows are to be merged, and never runs (merge_paths.c).
 * Its support function is the first code of ours that the planner calls in a
 * session, before any hook is set.  So what must be put right in every query,
 * before paths are made, is put right here.
 */
#include "postgres.h"

#include "nodes/nodeFuncs.h"
#include "nodes/supportnodes.h"
#include "optimizer/optimizer.h"
#include "optimizer/prep.h"
#include "parser/parsetree.h"
#include "rewrite/rewriteManip.h"

#include "read/read.h"

PG_FUNCTION_INFO_V1(sc_per_key);
PG_FUNCTION_INFO_V1(sc_per_key_support);

Datum
sc_per_key(PG_FUNCTION_ARGS)
{
	ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
			errmsg("buckets can only be merged by reading a counter's view"));
}

/*
 * An UPDATE that joins the view and meets a concurrent change looks at our row
 * again.  It must keep a copy: a TID would fetch one bucket.
 */
static void
mark_rows_by_copy(PlannerInfo *root, Index rti)
{
	PlanRowMark *mark = get_plan_rowmark(root->rowMarks, rti);

	if (mark != NULL && mark->markType == ROW_MARK_REFERENCE)
	{
		mark->markType = ROW_MARK_COPY;
		mark->allMarkTypes = 1 << ROW_MARK_COPY;
	}
}

/* The old row that the INSTEAD OF trigger will get, if it is made of this scan's columns */
static RowExpr *
old_row_from(PlannerInfo *root, Index rti)
{
	ListCell *cell;

	foreach(cell, root->parse->targetList)
	{
		TargetEntry *target = lfirst(cell);
		Node *row = (Node *) target->expr;

		while (IsA(row, PlaceHolderVar))
			row = (Node *) ((PlaceHolderVar *) row)->phexpr;
		if (target->resjunk && target->resname != NULL &&
			strcmp(target->resname, "wholerow") == 0 && IsA(row, RowExpr) &&
			bms_is_member((int) rti, pull_varnos(root, row)))
			return (RowExpr *) row;
	}
	return NULL;
}

static Node *
column_of_old_row(Var *column, replace_rte_variables_context *context)
{
	RowExpr *old_row = context->callback_arg;
	Node *value =
		copyObject(column->varattno == InvalidAttrNumber
					   ? (Node *) old_row
					   : (Node *) list_nth(old_row->args, column->varattno - 1));

	IncrementVarSublevelsUp(value, (int) column->varlevelsup, 0);
	return value;
}

/*
 * In a DELETE through a security_barrier view, the rewriter attaches that view's
 * WHERE to the range table entry of the counter's view.  The planner flattens
 * the entry and forgets the condition, so that every key would be deleted.
 * Moves the condition to the scan of the bucket table, still as a barrier.
 */
static void
keep_barrier_conditions(PlannerInfo *root, Index rti)
{
	Query *query = root->parse;
	RangeTblEntry *result;
	RowExpr *old_row;
	ListCell *cell;

	if (query->resultRelation == 0)
		return;
	result = rt_fetch(query->resultRelation, query->rtable);
	if (result->relkind != RELKIND_VIEW || result->securityQuals == NIL ||
		(old_row = old_row_from(root, rti)) == NULL)
		return;

	foreach(cell, query->rtable)
	{
		RangeTblEntry *flattened = lfirst(cell);
		RangeTblEntry *buckets = rt_fetch(rti, query->rtable);

		if (flattened->rtekind != RTE_SUBQUERY || flattened->subquery != NULL ||
			flattened->securityQuals == NIL)
			continue;
		buckets->securityQuals = list_concat(
			buckets->securityQuals,
			(List *) replace_rte_variables(
				(Node *) flattened->securityQuals, foreach_current_index(cell) + 1, 0,
				column_of_old_row, old_row, &query->hasSubLinks));
		root->qual_security_level =
			Max(root->qual_security_level, list_length(buckets->securityQuals));
		flattened->securityQuals = NIL;
		result->securityQuals = NIL;
	}
}

Datum
sc_per_key_support(PG_FUNCTION_ARGS)
{
	Node *request = (Node *) PG_GETARG_POINTER(0);

	if (IsA(request, SupportRequestSelectivity))
	{
		/* Most keys are one row. */
		((SupportRequestSelectivity *) request)->selectivity = 1.0;
		PG_RETURN_POINTER(request);
	}
	if (IsA(request, SupportRequestSimplify))
	{
		PlannerInfo *root = ((SupportRequestSimplify *) request)->root;
		Var *bucket = linitial(((SupportRequestSimplify *) request)->fcall->args);

		if (root != NULL && root->parse != NULL && IsA(bucket, Var) &&
			bucket->varlevelsup == 0)
		{
			mark_rows_by_copy(root, bucket->varno);
			apply_policies_for_reader(root, bucket->varno,
									  old_row_from(root, bucket->varno) != NULL);
			keep_barrier_conditions(root, bucket->varno);
		}
	}
	PG_RETURN_POINTER(NULL);
}
