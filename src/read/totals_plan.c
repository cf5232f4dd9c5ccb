/*
 * totals_plan.c
 *		Planning a scan of an index on totals.
 *
 * The planner would not use such an index, since no query implies its predicate.
 * We show it a copy without one, as if every key were settled, and so get paths
 * and costs as for a plain table.  The merge node then makes up for the keys that
 * are not (totals_scan.c), and that is added to the cost.
 */
#include "postgres.h"

#include <math.h>

#include "access/genam.h"
#include "access/stratnum.h"
#include "catalog/pg_am.h"
#include "optimizer/cost.h"
#include "optimizer/optimizer.h"
#include "optimizer/paths.h"
#include "optimizer/restrictinfo.h"
#include "optimizer/tlist.h"
#include "utils/fmgroids.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"

#include "read/planning.h"
#include "table/totals_index.h"
#include "write/pending.h"

/* To find a key's settled row, in units of cpu_operator_cost: much as btcostestimate has it */
#define COST_OF_DESCENT 200

#define LIVE_FRACTION 0.05

/* Fewer are not worth making a kept plan over again. */
#define MIN_PENDING_KEYS 1000

static bool
has_every_settled_key(const IndexOptInfo *index, const CounterTable *table)
{
	int32 bucket;

	return index->relam == BTREE_AM_OID && index->indpred != NIL &&
		   tests_bucket(linitial(index->indpred), table->bucket.attnum, F_INT4EQ,
						&bucket) &&
		   bucket == table->settled_bucket &&
		   predicate_implied_by(list_copy_tail(index->indpred, 1),
								index->rel->baserestrictinfo, false);
}

static IndexOptInfo *
without_predicate(const IndexOptInfo *index)
{
	IndexOptInfo *copy = makeNode(IndexOptInfo);

	*copy = *index;
	copy->indpred = NIL;
	copy->indrestrictinfo = index->rel->baserestrictinfo;
	copy->tuples = index->rel->tuples;
	return copy;
}

/* The useful ways to read settled rows.  If there are any, sets *unsettled too. */
List *
settled_paths(PlannerInfo *root, RelOptInfo *rel, const CounterTable *table,
			  IndexOptInfo **unsettled)
{
	List *all_indexes = rel->indexlist;
	List *other_paths = rel->pathlist;
	List *indexes = NIL;
	List *paths;
	ListCell *cell;

	if (!OidIsValid(table->unsettled_index))
		return NIL;

	*unsettled = NULL;
	foreach(cell, all_indexes)
	{
		IndexOptInfo *index = lfirst(cell);

		if (index->indexoid == table->unsettled_index)
			*unsettled = index;
		else if (has_every_settled_key(index, table))
			indexes = lappend(indexes, without_predicate(index));
	}
	if (*unsettled == NULL)
		return NIL;

	rel->indexlist = indexes;
	rel->pathlist = NIL;
	create_index_paths(root, rel);
	paths = rel->pathlist;
	rel->indexlist = all_indexes;
	rel->pathlist = other_paths;
	return paths;
}

/*
 * The planner scales the index's last known density to its present size.  If it
 * was empty then, the planner takes its pages for full, whereas most of their
 * entries are of rows that have been settled since.
 */
double
estimate_unsettled_rows(const IndexOptInfo *unsettled)
{
	Relation index = index_open(unsettled->indexoid, NoLock);
	bool density_is_known = index->rd_rel->relpages > 1;

	index_close(index, NoLock);
	return density_is_known ? unsettled->tuples : unsettled->tuples * LIVE_FRACTION;
}

/* Each scan adds these up too.  A plan that allows for them must not be kept for long. */
double
estimate_pending_keys(PlannerInfo *root, CounterTable *table)
{
	const PendingStore *store = pending_store(table, NULL);

	if (store == NULL || pending_count(store) < MIN_PENDING_KEYS)
		return 0;
	root->glob->transientPlan = true;
	return (double) pending_count(store);
}

/* To look up and fold the keys of this many rows */
Cost
cost_of_changed_keys(double rows, bool sorted)
{
	double operators = COST_OF_DESCENT + (sorted ? 2 * log2(rows + 1) : 0);

	return rows *
		   (cpu_index_tuple_cost + 2 * cpu_tuple_cost + operators * cpu_operator_cost);
}

/*
 * The index's first columns, as far as the path's order needs them.  A later one may
 * be an expression that the query does not have, and that fails on a changed key.
 */
List *
columns_sorted_by(PlannerInfo *root, const Path *settled)
{
	const IndexPath *path = (const IndexPath *) settled;
	IndexOptInfo prefix;

	if (settled->pathkeys == NIL)
		return NIL;
	Assert(IsA(settled, IndexPath));
	prefix = *path->indexinfo;
	for (prefix.nkeycolumns = 1; prefix.nkeycolumns < path->indexinfo->nkeycolumns;
		 prefix.nkeycolumns++)
		if (pathkeys_contained_in(
				settled->pathkeys,
				build_index_pathkeys(root, &prefix, path->indexscandir)))
			break;
	return list_truncate(get_tlist_exprs(prefix.indextlist, true), prefix.nkeycolumns);
}

/* Returns MERGE_PLAN_TOTALS. */
List *
plan_totals_scan(const CounterTable *table, const Path *settled, List *columns)
{
	List *operators = NIL;
	List *collations = NIL;
	List *nulls_first = NIL;

	for (int i = 0; i < list_length(columns); i++)
	{
		const IndexPath *path = (const IndexPath *) settled;
		const IndexOptInfo *index = path->indexinfo;
		bool backward = ScanDirectionIsBackward(path->indexscandir);

		operators = lappend_oid(
			operators, get_opfamily_member(index->sortopfamily[i], index->opcintype[i],
										   index->opcintype[i],
										   index->reverse_sort[i] != backward
											   ? BTGreaterStrategyNumber
											   : BTLessStrategyNumber));
		collations = lappend_oid(collations, index->indexcollations[i]);
		nulls_first = lappend_int(nulls_first, index->nulls_first[i] != backward);
	}
	return list_make4(makeInteger(table->settled_bucket), operators, collations,
					  nulls_first);
}
