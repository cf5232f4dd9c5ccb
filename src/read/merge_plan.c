/*
 * merge_plan.c
 *		Making the merge node's plan from the path that the planner chose.
 *
 * The scan below keeps only the conditions that take or leave a key's rows all
 * together.  The merge node tests all on merged rows, but those of an index only
 * on keys that the index did not return (index_conditions.c).
 */
#include "postgres.h"

#include "catalog/pg_operator.h"
#include "nodes/makefuncs.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/clauses.h"
#include "optimizer/optimizer.h"
#include "optimizer/paramassign.h"
#include "optimizer/paths.h"
#include "parser/parsetree.h"

#include "read/planning.h"

static MergeInput
input_of(const CustomPath *path)
{
	return intVal(list_nth(path->custom_private, MERGE_PATH_INPUT));
}

/* A row, then its bucket number */
static List *
input_targets(const CounterTable *table, Index rti, List *unused)
{
	List *targets = NIL;

	for (int i = 0; i <= table->ncolumns; i++)
	{
		const Column *column =
			i < table->ncolumns ? &table->columns[i] : &table->bucket;
		Expr *value = list_member_int(unused, i)
						  ? (Expr *) makeNullConst(column->type, column->typmod,
												   column->collation)
						  : (Expr *) makeVar((int) rti, column->attnum, column->type,
											 column->typmod, column->collation, 0);

		targets =
			lappend(targets, makeTargetEntry(value, (AttrNumber) (i + 1), NULL, false));
	}
	return targets;
}

static Plan *
sort_by_key_and_bucket(const CounterTable *table, Plan *input, const Path *costs)
{
	Sort *sort = makeNode(Sort);
	int count = table->nkeys + 1;

	sort->plan.targetlist = input->targetlist;
	sort->plan.lefttree = input;
	sort->plan.startup_cost = costs->startup_cost;
	sort->plan.total_cost = costs->total_cost;
	sort->plan.plan_rows = input->plan_rows;
	sort->plan.plan_width = input->plan_width;
	sort->numCols = count;
	sort->sortColIdx = palloc(count * sizeof(AttrNumber));
	sort->sortOperators = palloc(count * sizeof(Oid));
	sort->collations = palloc0(count * sizeof(Oid));
	sort->nullsFirst = palloc0(count * sizeof(bool));
	for (int i = 0; i < table->nkeys; i++)
	{
		sort->sortColIdx[i] = (AttrNumber) (i + 1);
		sort->sortOperators[i] = table->keys[i].less;
		sort->collations[i] = table->keys[i].collation;
	}
	sort->sortColIdx[table->nkeys] = (AttrNumber) (table->ncolumns + 1);
	sort->sortOperators[table->nkeys] = Int4LessOperator;
	return &sort->plan;
}

/* Would testing it on each row cost more than an index scan of a plain table does? */
static bool
is_slow_as_filter(Node *condition, void *unused)
{
	if (condition == NULL || IsA(condition, Const) || IsA(condition, Param))
		return false;
	if (IsA(condition, ScalarArrayOpExpr) ||
		(!IsA(condition, List) && !contain_var_clause(condition)))
		return true;
	return expression_tree_walker(condition, is_slow_as_filter, NULL);
}

/*
 * Makes the planner's scan return bucket rows, in the form that the merge node wants.
 * Beside an index on totals, the scan of unsettled keys has that index's conditions
 * as filters, so one that is not among those tested on every key is kept only if quick.
 */
static Plan *
adapt_input(const PlannerInfo *root, const CounterTable *table, Index rti,
			CustomPath *path, Plan *scan, List *tested_on_every_key)
{
	List *filter = NIL;
	ListCell *cell;

	foreach(cell, scan->qual)
		if (can_test_before_merging(root, table, rti, lfirst(cell)) &&
			(list_member(tested_on_every_key, lfirst(cell)) ||
			 !is_slow_as_filter(lfirst(cell), NULL)))
			filter = lappend(filter, lfirst(cell));
	scan->qual = filter;
	scan->targetlist =
		input_targets(table, rti, list_nth(path->custom_private, MERGE_PATH_UNUSED));

	if (input_of(path) != INPUT_TO_SORT)
		return scan;
	return sort_by_key_and_bucket(table, scan, &path->path);
}

/*
 * Under an OR, a bitmap scan rechecks each row by the conditions as they were written,
 * even one that the index had only a part of, and that could split a key.  The scan
 * gets the planner's other way to treat a lossy condition: as a filter.
 */
static void
filter_instead_of_rechecking(const CounterTable *table, BitmapHeapScan *scan)
{
	ListCell *cell;

	foreach(cell, scan->bitmapqualorig)
	{
		Node *condition = lfirst(cell);

		if (!is_orclause(condition) ||
			(keys_are_uniform(table) &&
			 reads_only_key(table, scan->scan.scanrelid, condition)))
			continue;
		scan->scan.plan.qual = list_append_unique(scan->scan.plan.qual, condition);
		scan->bitmapqualorig = foreach_delete_current(scan->bitmapqualorig, cell);
	}
}

/* What every row of the scan is known to meet */
static List *
index_conditions(const Plan *scan)
{
	if (IsA(scan, IndexScan))
		return ((const IndexScan *) scan)->indexqualorig;
	return IsA(scan, BitmapHeapScan) ? ((const BitmapHeapScan *) scan)->bitmapqualorig
									 : NIL;
}

/* They include what the planner has derived, such as a range from a LIKE. */
static List *
derived_conditions(const Plan *scan)
{
	if (IsA(scan, BitmapHeapScan) && IsA(scan->lefttree, BitmapIndexScan))
		return ((const BitmapIndexScan *) scan->lefttree)->indexqualorig;
	return index_conditions(scan);
}

/*
 * The conditions that index_conditions() leaves open.  Those that a partial index
 * implies are in neither list of an IndexScan, but a pending key is in no index.
 */
static List *
other_conditions(const Path *path, const Plan *scan, List *clauses)
{
	List *others = NIL;
	ListCell *cell;

	if (!IsA(path, IndexPath) || ((const IndexPath *) path)->indexinfo->indpred == NIL)
		return without_per_key_call(copyObject(scan->qual));
	foreach(cell, clauses)
		if (!is_redundant_with_indexclauses(lfirst(cell),
											((const IndexPath *) path)->indexclauses))
			others = lappend(others, lfirst(cell));
	return real_conditions(others);
}

/* A one-time filter is planned above the merge node too. */
static Plan *
without_gates(Plan *scan)
{
	while (IsA(scan, Result))
		scan = scan->lefttree;
	return scan;
}

/* Of an index's columns or its conditions */
static bool
may_fail(List *expressions)
{
	return contain_leaked_vars((Node *) expressions);
}

Plan *
plan_merge(PlannerInfo *root, RelOptInfo *rel, CustomPath *path, List *tlist,
		   List *clauses, List *custom_plans)
{
	CounterTable *table = table_get(planner_rt_fetch(rel->relid, root)->relid);
	CustomScan *merge = makeNode(CustomScan);
	bool by_totals = list_length(custom_plans) > 1;
	bool in_index_order = input_of(path) == INPUT_IN_INDEX_ORDER;
	Plan *scan = without_gates(linitial(custom_plans));
	/* Most keys come from this one. */
	Plan *main_scan = without_gates(llast(custom_plans));
	Path *main_path = llast(path->custom_paths);
	List *sorted_by = in_index_order ? columns_sorted_by(root, main_path) : NIL;
	List *indexed;
	List *filtered;
	int first_param = assign_special_exec_param(root);
	List *search_values = NIL;
	List *searches;
	Plan *input;
	bool backward;

	if (IsA(scan, BitmapHeapScan))
		filter_instead_of_rechecking(table, (BitmapHeapScan *) scan);
	indexed = copyObject(index_conditions(main_scan));
	filtered = copyObject(main_scan->qual);
	for (int operands = count_operands(indexed); operands > 0; operands--)
		(void) assign_special_exec_param(root);

	merge->scan.scanrelid = rel->relid;
	merge->scan.plan.targetlist = tlist;
	merge->scan.plan.qual = other_conditions(main_path, main_scan, clauses);
	merge->flags = path->flags;

	input = adapt_input(root, table, rel->relid, path, scan, filtered);
	backward = !in_index_order && IsA(input, IndexScan) &&
			   ScanDirectionIsBackward(((IndexScan *) input)->indexorderdir);
	merge->custom_plans = list_make1(input);
	if (by_totals)
		merge->custom_plans =
			lappend(merge->custom_plans,
					adapt_input(root, table, rel->relid, path, main_scan, filtered));

	searches = plan_delta_searches(
		root, table, rel->relid,
		list_concat(real_conditions(clauses), derived_conditions(scan)),
		!in_index_order && path->path.pathkeys != NIL && root->tuple_fraction > 0,
		&search_values);
	merge->custom_exprs = list_make5(
		indexed, search_values, copyObject(sorted_by),
		plan_guards(root, table, rel->relid, clauses),
		by_totals && (may_fail(indexed) || may_fail(sorted_by))
			? plan_screen(root, table, rel->relid, clauses, merge->scan.plan.qual)
			: NIL);
	merge->custom_private = list_make5(
		makeBoolean(backward), list_nth(path->custom_private, MERGE_PATH_UNUSED),
		makeInteger(first_param), searches,
		in_index_order ? plan_totals_scan(table, main_path, sorted_by) : NIL);
	merge->custom_private =
		lappend(merge->custom_private, makeBoolean(root->glob->parallelModeOK));
	merge->methods = &merge_scan_methods;
	return &merge->scan.plan;
}
