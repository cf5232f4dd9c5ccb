/*
 * planning.h
 *		What the files that plan the merge node share.
 */
#ifndef SC_PLANNING_H
#define SC_PLANNING_H

#include "read/read.h"

/* The items of a merge path's custom_private */
typedef enum MergePathItem
{
	MERGE_PATH_UNUSED, /* as MERGE_PLAN_UNUSED */
	MERGE_PATH_INPUT   /* Integer: a MergeInput */
} MergePathItem;

/* How the rows of the path's last input reach the merge node */
typedef enum MergeInput
{
	INPUT_IN_KEY_ORDER,
	INPUT_TO_SORT,
	INPUT_IN_INDEX_ORDER /* see totals_scan.c */
} MergeInput;

/* whole_keys.c */
extern bool keys_are_uniform(const CounterTable *table);
extern bool reads_only_key(const CounterTable *table, Index rti, Node *expression);
extern bool can_test_before_merging(const PlannerInfo *root, const CounterTable *table,
									Index rti, Node *condition);
extern Path *whole_index_path(PlannerInfo *root, IndexOptInfo *index);
extern List *whole_key_paths(PlannerInfo *root, RelOptInfo *rel,
							 const CounterTable *table);

/* merge_paths.c */
extern List *without_per_key_call(List *conditions);
extern List *real_conditions(List *clauses);

/* merge_plan.c */
extern Plan *plan_merge(PlannerInfo *root, RelOptInfo *rel, CustomPath *path,
						List *tlist, List *clauses, List *custom_plans);

/* guards.c */
extern List *plan_guards(const PlannerInfo *root, const CounterTable *table, Index rti,
						 List *clauses);
extern List *plan_screen(const PlannerInfo *root, const CounterTable *table, Index rti,
						 List *clauses, List *filter);

/* totals_plan.c */
extern List *settled_paths(PlannerInfo *root, RelOptInfo *rel,
						   const CounterTable *table, IndexOptInfo **unsettled);
extern double estimate_unsettled_rows(const IndexOptInfo *unsettled);
extern double estimate_pending_keys(PlannerInfo *root, CounterTable *table);
extern Cost cost_of_changed_keys(double rows, bool sorted);
extern List *columns_sorted_by(PlannerInfo *root, const Path *settled);
extern List *plan_totals_scan(const CounterTable *table, const Path *settled,
							  List *columns);

/* delta_search.c */
extern bool can_evaluate_twice(Node *expression);
extern List *plan_delta_searches(PlannerInfo *root, const CounterTable *table,
								 Index rti, List *conditions, bool stops_early,
								 List **values);

#endif /* SC_PLANNING_H */
