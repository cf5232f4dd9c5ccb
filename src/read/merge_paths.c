/*
 * merge_paths.c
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
 */
#include "postgres.h"

#include "access/sysattr.h"
#include "miscadmin.h"
#include "optimizer/cost.h"
#include "optimizer/optimizer.h"
#include "optimizer/pathnode.h"
#include "optimizer/paths.h"
#include "optimizer/prep.h"
#include "optimizer/restrictinfo.h"
#include "parser/parsetree.h"
#include "utils/lsyscache.h"

#include "read/planning.h"
#include "table/bounds.h"
#include "table/kind.h"
#include "table/storage.h"

static set_rel_pathlist_hook_type next_pathlist_hook;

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
	{
		/* No query names the second column of a bound, which vouches for the first. */
		int read_with = is_removed_bound(table, i) ? i - 1 : i;

		if (!has_column(used, InvalidAttrNumber) &&
			!has_column(used, table->columns[read_with].attnum))
			unused = lappend_int(unused, i);
	}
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
new_merge_path(Path *main_input, List *inputs, List *unused, MergeInput how)
{
	CustomPath *merge = makeNode(CustomPath);

	merge->path = *main_input;
	merge->path.type = T_CustomPath;
	merge->path.pathtype = T_CustomScan;
	merge->path.parallel_safe = false;
	merge->flags = CUSTOMPATH_SUPPORT_PROJECTION;
	merge->custom_paths = inputs;
	/* Decided once: REINDEX CONCURRENTLY may swap the index before the plan is made. */
	merge->custom_private = list_make2(unused, makeInteger(how));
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
	Path *path = new_merge_path(input, list_make1(input), unused,
								sorts ? INPUT_TO_SORT : INPUT_IN_KEY_ORDER);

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

/* Does another index than the key's own give the rows an order that the query can use? */
static bool
is_in_useful_order(const CounterTable *table, const Path *path)
{
	const IndexPath *index_path = (const IndexPath *) path;

	return IsA(path, IndexPath) && path->pathkeys != NIL &&
		   index_path->indexorderbys == NIL &&
		   index_path->indexinfo->indexoid != table->index;
}

/* Keeps the order of an index on key columns, at the price of looking each key up. */
static Path *
ordered_path(PlannerInfo *root, CounterTable *table, Path *input, List *unused)
{
	Path *path = new_merge_path(input, list_make1(input), unused, INPUT_IN_INDEX_ORDER);
	Cost pending = cost_of_changed_keys(estimate_pending_keys(root, table), true);

	path->startup_cost += pending;
	path->total_cost +=
		pending + cost_of_changed_keys(rows_before_merging(root, table, input), false);
	return path;
}

/* The unsettled keys are read before the first settled one is returned. */
static Path *
totals_path(PlannerInfo *root, CounterTable *table, Path *settled,
			IndexOptInfo *unsettled_index, List *conditions)
{
	List *sorted_by = columns_sorted_by(root, settled);
	Path *unsettled = whole_index_path(root, unsettled_index);
	Path *path = new_merge_path(
		settled, list_make2(unsettled, settled),
		unused_positions(table, settled->parent, list_make2(conditions, sorted_by)),
		INPUT_IN_INDEX_ORDER);

	unsettled->rows = clamp_row_est(estimate_unsettled_rows(unsettled_index));
	unsettled->startup_cost = 0;
	unsettled->total_cost =
		unsettled_index->pages * seq_page_cost +
		cost_of_changed_keys(unsettled->rows + estimate_pending_keys(root, table),
							 sorted_by != NIL);
	path->startup_cost += unsettled->total_cost;
	path->total_cost += unsettled->total_cost + cpu_tuple_cost * settled->rows;
	return path;
}

List *
without_per_key_call(List *conditions)
{
	ListCell *cell;

	foreach(cell, conditions)
		if (is_per_key_call(lfirst(cell)))
			conditions = foreach_delete_current(conditions, cell);
	return conditions;
}

/* The clauses as bare expressions */
List *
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
	inputs = whole_key_paths(root, rel, table);
	rel->pathlist = NIL;
	rel->partial_pathlist = NIL;
	foreach(cell, inputs)
	{
		if (is_in_useful_order(table, lfirst(cell)))
			add_path(rel, ordered_path(root, table, lfirst(cell), unused));
		add_path(rel, merge_path(root, table, lfirst(cell), unused));
	}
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

void
merge_plan_init(void)
{
	RegisterCustomScanMethods(&merge_scan_methods);
	next_pathlist_hook = set_rel_pathlist_hook;
	set_rel_pathlist_hook = on_paths_made;
}
