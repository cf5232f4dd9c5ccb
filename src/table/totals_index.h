/*
 * totals_index.h
 *		Indexes on totals: what they look like on a bucket table.
 *
 * A key is "settled" when its only row is in the settled bucket, the first of
 * this node.  That row is then the key's whole value.  A key that one transaction
 * at a time writes is always so, and compaction makes any other so again.
 *
 * So an index on totals is an ordinary partial index over those rows:
 *
 * 	CREATE INDEX ON buckets (community, score DESC) WHERE bucket = 0;
 *
 * and one more, which all of a table's share, lists the keys that are not settled:
 *
 * 	CREATE INDEX ON buckets (key columns) WHERE bucket <> 0;
 *
 * PostgreSQL keeps both, so they are right whatever changes the table: a restore,
 * a subscription, TRUNCATE, or a statement run by hand.
 *
 * The first one's columns are the view's own expressions, or any made from those.
 */
#ifndef SC_TOTALS_INDEX_H
#define SC_TOTALS_INDEX_H

#include "table/table.h"

/* The start of the name of an index that is being built, or was left half built */
#define UNFINISHED "_sc_unfinished"

/* totals_index.c */
extern bool tests_bucket(const Node *condition, AttrNumber bucket, Oid function,
						 int32 *number);
extern Expr *make_bucket_test(AttrNumber bucket, bool equal, int32 number);
extern bool is_stored_value(Node *expression);
extern bool is_totals_index(Relation index, AttrNumber bucket);
extern bool is_finished_totals_index(Relation index, AttrNumber bucket,
									 int32 *settled_bucket);
extern List *totals_index_columns(Relation index);
extern Expr *totals_index_condition(Relation index);
extern bool is_unsettled_index(Relation index, const CounterTable *table,
							   int32 *settled_bucket);
extern void find_unsettled_index(CounterTable *table, Relation rel);

/* settling.c */
extern bool calls_users_code(Node *expression, void *unused);
extern void watch_totals_index(CounterTable *table, Relation rel, Relation index);
extern bool row_can_settle(const CounterTable *table, const NullableDatum *row);

/* For a table that has been prepared for writes */
static inline bool
every_row_can_settle(const CounterTable *table)
{
	return table->nbounds == 0 && table->index_entries == NIL;
}

#endif /* SC_TOTALS_INDEX_H */
