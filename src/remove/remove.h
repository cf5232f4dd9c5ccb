/*
 * remove.h
 *		Taking rows out of a counter: reset, DELETE and compaction.
 */
#ifndef SC_REMOVE_H
#define SC_REMOVE_H

#include "progress.h"
#include "table/merge.h"

/* The stored rows of a key that a snapshot sees */
typedef struct LockedRows
{
	List *tids;	 /* of those that are now locked */
	Fold fold;	 /* their merge */
	int lost;	 /* deleted since, or changed if we may not see that */
	int busy;	 /* in use, if we were not to wait */
	int foreign; /* of other nodes, and so left alone */
	int32 last_bucket;
} LockedRows;

/* remove.c */
extern void lock_rows_of_key(CounterTable *table, const NullableDatum *key,
							 Snapshot snapshot, bool wait, LockedRows *rows);
extern void report_concurrent_change(const CounterTable *table,
									 const NullableDatum *key);
extern NullableDatum *reset_key(CounterTable *root, const NullableDatum *key);
extern bool delete_scanned_key(CounterTable *root, const NullableDatum *scanned,
							   MemoryContext query);

/* fold_table.c */
typedef enum FoldMode
{
	FOLD_COMMITTING,	 /* commit after each batch; pass over what is in use */
	FOLD_IN_TRANSACTION, /* the same, without the commits */
	FOLD_COMPLETELY		 /* leave one row a key, or fail */
} FoldMode;

/* Compacts one key without waiting, and returns the number of rows it had. */
typedef int (*KeyFolder)(CounterTable *table, const NullableDatum *key);

extern void fold_delegate(const char *kind, KeyFolder fold_key);
extern void fold_table(Oid view, Oid leaf, FoldMode mode, Progress *progress);

#endif /* SC_REMOVE_H */
