/*
 * join_order.c
 *		Putting the items of a FROM list into a tree of joins.
 *
 * They are joined as they were written, but each waits for those that it is joined to.
 */
#include "postgres.h"

#include "join/query/query.h"

From *
make_join(From *left, From *right, bool keeps_left, List *on)
{
	From *join = palloc(sizeof(From));

	*join = (From){.kind = FROM_JOIN,
				   .relids = bms_union(left->relids, right->relids),
				   .left = left,
				   .right = right,
				   .keeps_left = keeps_left,
				   .on = on};
	return join;
}

/* Is it worked out for each row of the other items? */
bool
follows_rows(const From *item)
{
	return item->kind == FROM_FUNCTION ||
		   (item->kind == FROM_SUBQUERY && item->select->is_per_row);
}

static bool
can_join(const From *joined, const From *item, List *conditions)
{
	Expr *of_joined;
	Expr *of_item;
	ListCell *cell;

	if (follows_rows(item))
		return bms_is_subset(relids_of(list_make2(item->functions, item->on)),
							 bms_union(joined->relids, item->relids));
	foreach(cell, conditions)
		if (equates(lfirst(cell), joined->relids, item->relids, &of_joined, &of_item))
			return true;
	return false;
}

/* With no equality to go by it takes any table, for require_unique_key to judge. */
static From *
choose_item(const JoinQuery *query, const From *joined, List *items, List *conditions)
{
	ListCell *cell;

	foreach(cell, joined != NULL ? items : NIL)
		if (can_join(joined, lfirst(cell), conditions))
			return lfirst(cell);
	foreach(cell, items)
		if (!follows_rows(lfirst(cell)))
			return lfirst(cell);
	if (joined == NULL)
		refuse_query(
			"no table to start from, only a function or a subquery without GROUP BY",
			"Begin FROM with a table, or with a subquery that has GROUP BY.");
	refuse_query(psprintf("\"%s\", which refers to a table outside its own join",
						  (char *) list_nth(query->aliases,
											((From *) linitial(items))->varno - 1)),
				 "Join it to that table directly.");
	return NULL;
}

/* The inner join of the items, under all the conditions */
From *
join_items(const JoinQuery *query, List *items, List *conditions)
{
	From *joined = NULL;

	do
	{
		From *item = choose_item(query, joined, items, conditions);
		bool is_per_row = item->kind == FROM_SUBQUERY && item->select->is_per_row;

		items = list_delete_ptr(items, item);
		joined = joined == NULL
					 ? item
					 : make_join(joined, item, is_per_row, is_per_row ? item->on : NIL);
	} while (items != NIL);
	joined->conditions = list_concat(joined->conditions, conditions);
	return joined;
}
