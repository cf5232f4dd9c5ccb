/*
 * whole_keys.c
 *		Which conditions and indexes take or leave a key's rows all together.
 *
 * Only those may be used below the merge node.  Any other would give it some of a
 * key's rows, and their merge would pass for the key's value.
 */
#include "postgres.h"

#include "access/sysattr.h"
#include "optimizer/clauses.h"
#include "optimizer/optimizer.h"
#include "optimizer/pathnode.h"
#include "optimizer/paths.h"
#include "utils/fmgroids.h"

#include "read/planning.h"
#include "table/kind.h"
#include "table/totals_index.h"

static bool
is_key_column(const CounterTable *table, int attnum)
{
	for (int i = 0; i < table->nkeys; i++)
		if (table->columns[i].attnum == attnum)
			return true;
	return false;
}

/* Can no expression tell one row of a key from another, as 1.0 from 1.00? */
bool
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
bool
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

Path *
whole_index_path(PlannerInfo *root, IndexOptInfo *index)
{
	return (Path *) create_index_path(root, index, NIL, NIL, NIL, NIL,
									  ForwardScanDirection, false,
									  index->rel->lateral_relids, 1.0, false);
}

/* The ways to read the table that return all or none of each key's rows */
List *
whole_key_paths(PlannerInfo *root, RelOptInfo *rel, const CounterTable *table)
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
