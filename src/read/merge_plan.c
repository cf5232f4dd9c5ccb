/*
 * merge_plan.c
 *		Planning a query on a counter's view.
 *
 * The view is a plain scan of the bucket table with the condition
 * _sc_per_key(...).  The planner flattens it like any simple view, so indexes,
 * statistics, join orders and partition pruning all work as on a table.  Here
 * every path for such a scan is put under a node that merges each key's rows,
 * and the condition is removed.  Were that ever missed, the function would run,
 * and raise an error.
 *
 * A GROUP BY in the view could not take a join's key down to the index.  And
 * pending deltas come with the scan of the table, so they need no function of
 * their own and PostgreSQL's privilege checks cover them.
 *
 * The scan below keeps only the conditions that take or leave a key's rows all
 * together.  The merge node tests all on merged rows, but those of an index only
 * on keys that the index did not return (index_conditions.c).
 */
#include "postgres.h"

#include "access/sysattr.h"
#include "catalog/pg_operator.h"
#include "miscadmin.h"
#include "nodes/makefuncs.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/clauses.h"
#include "optimizer/cost.h"
#include "optimizer/optimizer.h"
#include "optimizer/paramassign.h"
#include "optimizer/pathnode.h"
#include "optimizer/paths.h"
#include "optimizer/prep.h"
#include "optimizer/restrictinfo.h"
#include "parser/parsetree.h"
#include "utils/fmgroids.h"
#include "utils/lsyscache.h"

#include "read/read.h"
#include "table/kind.h"
#include "table/storage.h"
#include "table/totals_index.h"

static set_rel_pathlist_hook_type next_pathlist_hook;

static Plan *plan_merge(PlannerInfo *root, RelOptInfo *rel, CustomPath *path,
						List *tlist, List *clauses, List *custom_plans);

static const CustomPathMethods merge_path_methods = {.CustomName = "MergeBuckets",
													 .PlanCustomPath = plan_merge};

static bool
is_per_key_call(const void *condition)
{
	return is_call_of(condition, "_sc_per_key");
}

static bool
has_column(const Bitmapset *columns, AttrNumber attnum)
{
	return bms_is_member(attnum - FirstLowInvalidHeapAttributeNumber, columns);
}

static bool
is_key_column(const CounterTable *table, int attnum)
{
	for (int i = 0; i < table->nkeys; i++)
		if (table->columns[i].attnum == attnum)
			return true;
	return false;
}

/* Can no expression tell one row of a key from another, as 1.0 from 1.00? */
static bool
keys_are_uniform(const CounterTable *table)
{
	for (int i = 0; i < table->nkeys; i++)
		if (!table->keys[i].equal_is_image)
			return false;
	return true;
}

bool
reads_only_key(const CounterTable *table, Index rti, Node *expression)
{
	Bitmapset *columns = NULL;
	int member = -1;

	pull_varattnos(expression, rti, &columns);
	while ((member = bms_next_member(columns, member)) >= 0)
		if (!is_key_column(table, member + FirstLowInvalidHeapAttributeNumber))
			return false;
	return true;
}

/*
 * May the scan below test a condition too?  There it sees keys that the kind
 * hides, and those that a barrier hides on merged columns, which the query must
 * not learn of by an error or a side effect.
 */
static bool
can_test_before_merging(const PlannerInfo *root, const CounterTable *table, Index rti,
						Node *condition)
{
	return keys_are_uniform(table) && reads_only_key(table, rti, condition) &&
		   can_evaluate_twice(condition) &&
		   !((table->kind->hides_row != NULL || root->qual_security_level > 0) &&
			 contain_leaked_vars(condition));
}

static bool
index_finds_whole_keys(const CounterTable *table, const IndexOptInfo *index)
{
	if (index->indexoid == table->index)
		return true;
	for (int i = 0; i < index->nkeycolumns; i++)
		if (index->indexkeys[i] != 0 && !is_key_column(table, index->indexkeys[i]))
			return false;
	return keys_are_uniform(table) &&
		   reads_only_key(table, index->rel->relid, (Node *) index->indexprs) &&
		   reads_only_key(table, index->rel->relid, (Node *) index->indpred);
}

/* Could the planner have made a path that reads only some of a key's rows? */
static bool
may_have_split_keys(const CounterTable *table, const IndexOptInfo *index)
{
	int32 bucket;

	/* No condition on the view implies a test of the bucket, as in an index on totals. */
	if (index->indpred != NIL && !index->predOK &&
		(tests_bucket(linitial(index->indpred), table->bucket.attnum, F_INT4EQ,
					  &bucket) ||
		 index->indexoid == table->unsettled_index))
		return false;
	return !index_finds_whole_keys(table, index);
}

static Path *
whole_index_path(PlannerInfo *root, IndexOptInfo *index)
{
	return (Path *) create_index_path(root, index, NIL, NIL, NIL, NIL,
									  ForwardScanDirection, false,
									  index->rel->lateral_relids, 1.0, false);
}

/* The ways to read the table that return all or none of each key's rows */
static List *
input_paths(PlannerInfo *root, RelOptInfo *rel, const CounterTable *table)
{
	List *indexes = NIL;
	List *paths;
	ListCell *cell;

	foreach(cell, rel->indexlist)
		if (!may_have_split_keys(table, lfirst(cell)))
			indexes = lappend(indexes, lfirst(cell));
	if (list_length(indexes) < list_length(rel->indexlist))
	{
		rel->indexlist = indexes;
		rel->pathlist = NIL;
		add_path(rel, create_seqscan_path(root, rel, rel->lateral_relids, 0));
		create_index_paths(root, rel);
	}

	/* The planner had no reason to think of this one, which saves us a sort. */
	paths = rel->pathlist;
	foreach(cell, indexes)
		if (((IndexOptInfo *) lfirst(cell))->indexoid == table->index)
			paths = lappend(paths, whole_index_path(root, lfirst(cell)));
	return paths;
}

static bool
is_in_key_order(const CounterTable *table, const Path *path)
{
	const IndexPath *index_path = (const IndexPath *) path;
	ListCell *cell;

	if (!IsA(path, IndexPath) || index_path->indexinfo->indexoid != table->index)
		return false;
	foreach(cell, index_path->indexclauses)
	{
		IndexClause *clause = lfirst(cell);

		if (!BTREE_ORDERS_ALL_ARRAYS && clause->indexcol > 0 &&
			IsA(clause->rinfo->clause, ScalarArrayOpExpr))
			return false;
	}
	return true;
}

static List *
unused_positions(const CounterTable *table, RelOptInfo *rel, List *expressions)
{
	Bitmapset *used = NULL;
	List *unused = NIL;

	if (table->kind->merge_rows != NULL)
		return NIL;
	pull_varattnos((Node *) rel->reltarget->exprs, rel->relid, &used);
	pull_varattnos((Node *) expressions, rel->relid, &used);
	for (int i = table->nkeys; i < table->ncolumns; i++)
		if (!has_column(used, InvalidAttrNumber) &&
			!has_column(used, table->columns[i].attnum))
			unused = lappend_int(unused, i);
	return unused;
}

/* The planner's estimate is of the rows that pass every condition, on merged columns too. */
static double
rows_before_merging(PlannerInfo *root, const CounterTable *table, Path *input)
{
	RelOptInfo *rel = input->parent;
	Selectivity indexed = 1.0;
	Selectivity filtered;
	List *filter = NIL;
	ListCell *cell;
	Cost cost;

	foreach(cell, list_concat_copy(
					  rel->baserestrictinfo,
					  input->param_info != NULL ? input->param_info->ppi_clauses : NIL))
		if (can_test_before_merging(root, table, rel->relid,
									(Node *) lfirst_node(RestrictInfo, cell)->clause))
			filter = lappend(filter, lfirst(cell));
	filtered = clauselist_selectivity(root, filter, (int) rel->relid, JOIN_INNER, NULL);
	if (IsA(input, IndexPath))
		indexed = ((IndexPath *) input)->indexselectivity;
	else if (IsA(input, BitmapHeapPath))
		cost_bitmap_tree_node(((BitmapHeapPath *) input)->bitmapqual, &cost, &indexed);
	return Max(clamp_row_est(rel->tuples * Min(filtered, indexed)), input->rows);
}

/* It starts out with the costs, the order and the parameters of its main input. */
static Path *
new_merge_path(Path *main_input, List *inputs, List *unused, bool sorts)
{
	CustomPath *merge = makeNode(CustomPath);

	merge->path = *main_input;
	merge->path.type = T_CustomPath;
	merge->path.pathtype = T_CustomScan;
	merge->path.parallel_safe = false;
	merge->flags = CUSTOMPATH_SUPPORT_PROJECTION;
	merge->custom_paths = inputs;
	/* Decided once: REINDEX CONCURRENTLY may swap the index before the plan is made. */
	merge->custom_private = list_make2(unused, makeBoolean(sorts));
	merge->methods = &merge_path_methods;

	/* The planner chose this without knowing all the columns that we will ask for. */
	if (main_input->pathtype == T_IndexOnlyScan)
		main_input->pathtype = T_IndexScan;
	return &merge->path;
}

static Path *
merge_path(PlannerInfo *root, const CounterTable *table, Path *input, List *unused)
{
	bool sorts = !is_in_key_order(table, input);
	Path *path = new_merge_path(input, list_make1(input), unused, sorts);

	input->rows = rows_before_merging(root, table, input);
	if (sorts)
	{
		Path sort = {0};

		cost_sort_of(&sort, root, input);
		path->startup_cost = sort.startup_cost;
		path->total_cost = sort.total_cost;
		path->pathkeys = NIL;
		copy_disabled_nodes(path, &sort);
	}
	path->total_cost += cpu_tuple_cost * input->rows;
	return path;
}

/* The unsettled keys are read before the first settled one is returned. */
static Path *
totals_path(PlannerInfo *root, CounterTable *table, Path *settled,
			IndexOptInfo *unsettled_index, List *conditions)
{
	List *sorted_by = columns_sorted_by(settled);
	Path *unsettled = whole_index_path(root, unsettled_index);
	Path *path = new_merge_path(
		settled, list_make2(unsettled, settled),
		unused_positions(table, settled->parent, list_make2(conditions, sorted_by)),
		false);

	unsettled->rows = clamp_row_est(estimate_unsettled_rows(unsettled_index));
	unsettled->startup_cost = 0;
	unsettled->total_cost = cost_of_unsettled_keys(
		unsettled_index, unsettled->rows + estimate_pending_keys(root, table),
		sorted_by != NIL);
	path->startup_cost += unsettled->total_cost;
	path->total_cost += unsettled->total_cost + cpu_tuple_cost * settled->rows;
	return path;
}

static List *
without_per_key_call(List *conditions)
{
	ListCell *cell;

	foreach(cell, conditions)
		if (is_per_key_call(lfirst(cell)))
			conditions = foreach_delete_current(conditions, cell);
	return conditions;
}

/* The clauses as bare expressions */
static List *
real_conditions(List *clauses)
{
	return without_per_key_call(extract_actual_clauses(clauses, false));
}

static bool
is_to_be_merged(RelOptInfo *rel, const RangeTblEntry *rte)
{
	ListCell *cell;

	/* A partitioned table's paths are made from those of its leaves. */
	if (rte->rtekind != RTE_RELATION || rte->inh || rte->relkind != RELKIND_RELATION ||
		IS_DUMMY_REL(rel))
		return false;
	foreach(cell, rel->baserestrictinfo)
		if (is_per_key_call((Node *) lfirst_node(RestrictInfo, cell)->clause))
			return true;
	return false;
}

/* The storage would fail later, in words that do not help. */
static void
refuse_distributed_delete(const Query *query, const CounterTable *table)
{
	if (table_is_distributed(table) && query->commandType == CMD_DELETE &&
		rt_fetch(query->resultRelation, query->rtable)->relid == table->view)
		ereport(
			ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
			errmsg("cannot delete from distributed counter \"%s\"",
				   get_rel_name(table->view)),
			errhint("Delete the key's rows from %s; RETURNING gives what each held.",
					table->root->name));
}

static void
merge_all_paths(PlannerInfo *root, RelOptInfo *rel, CounterTable *table)
{
	PlanRowMark *mark = get_plan_rowmark(root->rowMarks, rel->relid);
	List *conditions = real_conditions(rel->baserestrictinfo);
	List *unused = unused_positions(table, rel, conditions);
	IndexOptInfo *unsettled = NULL;
	List *settled;
	List *inputs;
	ListCell *cell;

	if (bms_is_member((int) rel->relid, root->all_result_relids) ||
		(mark != NULL && mark->strength != LCS_NONE))
		ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
				errmsg("cannot lock rows of counter \"%s\"", get_rel_name(table->view)),
				errdetail("Increments never wait, so a lock would not hold them off."),
				errhint("To enforce a limit, use stock, a quota or SERIALIZABLE."));
	refuse_distributed_delete(root->parse, table);
	/* Partitions do not inherit what sc_per_key_support did to their parent's mark. */
	if (mark != NULL)
		mark->markType = ROW_MARK_COPY;

	settled = settled_paths(root, rel, table, &unsettled);
	inputs = input_paths(root, rel, table);
	rel->pathlist = NIL;
	rel->partial_pathlist = NIL;
	foreach(cell, inputs)
		add_path(rel, merge_path(root, table, lfirst(cell), unused));
	foreach(cell, settled)
		add_path(rel, totals_path(root, table, lfirst(cell), unsettled, conditions));
}

static void
on_paths_made(PlannerInfo *root, RelOptInfo *rel, Index rti, RangeTblEntry *rte)
{
	if (next_pathlist_hook != NULL)
		next_pathlist_hook(root, rel, rti, rte);
	if (is_to_be_merged(rel, rte))
		merge_all_paths(root, rel, table_get(rte->relid));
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
	scan->targetlist = input_targets(table, rti, linitial(path->custom_private));

	if (!boolVal(lsecond(path->custom_private)))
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

static Plan *
plan_merge(PlannerInfo *root, RelOptInfo *rel, CustomPath *path, List *tlist,
		   List *clauses, List *custom_plans)
{
	CounterTable *table = table_get(planner_rt_fetch(rel->relid, root)->relid);
	CustomScan *merge = makeNode(CustomScan);
	bool by_totals = list_length(custom_plans) > 1;
	Plan *scan = without_gates(linitial(custom_plans));
	/* Most keys come from this one. */
	Plan *main_scan = without_gates(llast(custom_plans));
	Path *main_path = llast(path->custom_paths);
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
	backward = IsA(input, IndexScan) &&
			   ScanDirectionIsBackward(((IndexScan *) input)->indexorderdir);
	merge->custom_plans = list_make1(input);
	if (by_totals)
		merge->custom_plans =
			lappend(merge->custom_plans,
					adapt_input(root, table, rel->relid, path, main_scan, filtered));

	searches = plan_delta_searches(
		root, table, rel->relid,
		list_concat(real_conditions(clauses), derived_conditions(scan)),
		!by_totals && path->path.pathkeys != NIL && root->tuple_fraction > 0,
		&search_values);
	merge->custom_exprs =
		list_make4(indexed, search_values,
				   by_totals ? copyObject(columns_sorted_by(main_path)) : NIL,
				   plan_guards(root, table, rel->relid, clauses));
	merge->custom_private = list_make5(
		makeBoolean(backward), linitial(path->custom_private), makeInteger(first_param),
		searches, by_totals ? plan_totals_scan(table, main_path) : NIL);
	merge->custom_private =
		lappend(merge->custom_private, makeBoolean(root->glob->parallelModeOK));
	merge->methods = &merge_scan_methods;
	return &merge->scan.plan;
}

void
merge_plan_init(void)
{
	RegisterCustomScanMethods(&merge_scan_methods);
	next_pathlist_hook = set_rel_pathlist_hook;
	set_rel_pathlist_hook = on_paths_made;
}
