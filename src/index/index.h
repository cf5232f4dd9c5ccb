/*
 * index.h
 *		Creating and dropping indexes on totals.
 *
 * table/totals_index.h says what they are, and read/totals_scan.c how they are used.
 */
#ifndef SC_INDEX_H
#define SC_INDEX_H

#include "nodes/parsenodes.h"

#include "support/progress.h"
#include "table/table.h"

/* An index that is to be made.  It holds no pointer into a table's description. */
typedef struct IndexRequest
{
	Oid view;
	char *name;
	char *label;   /* its columns' names, for naming the indexes of partitions */
	List *columns; /* IndexElems, whose expressions are over the root bucket table */
	bool needs_bounds; /* the view looks up a min or a max that they read */
	List *shown;	   /* the view's conditions for showing a row */
} IndexRequest;

/* request.c */
extern CounterTable *open_to_index(Oid view, LOCKMODE lockmode);
extern IndexRequest *make_index_request(const CounterTable *root, const char *columns,
										text *name);
extern Node *over_bucket_table(const Query *view, Node *expression);

/* column_list.c */
extern char *index_column_list(const CounterTable *root, Oid index_oid);

/* build.c */
extern void announce_index(Oid view);
extern void build_index_now(Oid view, const char *columns, text *name);
extern void build_index_beside_writers(Oid view, const char *columns, text *name,
									   Progress *progress);

/* index.c */
extern List *totals_indexes_of(const CounterTable *root);

#endif /* SC_INDEX_H */
