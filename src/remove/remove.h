/*
 * remove.h
 *		Taking rows out of a counter: reset, DELETE, set and compaction.
 */
#ifndef SC_REMOVE_H
#define SC_REMOVE_H

#include "remove/key_list.h"
#include "support/progress.h"
#include "table/merge.h"

/* The stored rows of a key that a snapshot sees */
typedef struct LockedRows
{
	List *tids;	 /* of those that are now locked */
	Fold fold;	 /* their merge */
	int lost;	 /* deleted since, or changed if we may not see that */
	int busy;	 /* in use, if we were not to wait */
	int newer;	 /* locked, but in a later version than the snapshot's */
	int foreign; /* of other nodes, and so left alone */
	int32 last_bucket;
} LockedRows;

/* remove.c */
extern void lock_rows_of_key(CounterTable *table, const NullableDatum *key,
							 Snapshot snapshot, bool wait, LockedRows *rows);
extern void report_concurrent_change(const CounterTable *table,
									 const NullableDatum *key);
extern NullableDatum *reset_local_key(CounterTable *table, const NullableDatum *key);
extern NullableDatum *reset_key(CounterTable *root, const NullableDatum *key);
extern bool key_is_gone(CounterTable *table, const NullableDatum *key);
extern bool delete_scanned_key(CounterTable *root, const NullableDatum *scanned,
							   MemoryContext query);

/* set.c */
extern NullableDatum *set_key(CounterTable *root, NullableDatum *row);

typedef enum CompactMode
{
	COMPACT_COMMITTING,		/* commit after each batch; pass over what is in use */
	COMPACT_IN_TRANSACTION, /* the same, without the commits */
	COMPACT_COMPLETELY,		/* leave one row a key, or fail */

	/* For a worker: like the first, but only where the rows are this server's */
	COMPACT_IN_BACKGROUND,
	SETTLE_IN_BACKGROUND, /* just the keys that slow an index on totals down */
	TIDY_IN_BACKGROUND	  /* just the keys with a spare row that has been idle */
} CompactMode;

/* What tidying goes by, and what it has cost */
typedef struct Tidying
{
	TransactionId idle_before; /* a row is idle if an older transaction wrote it */
	int64 usecs_useful;		   /* in the batches that changed something */
} Tidying;

/* The compaction of one leaf table.  It outlasts transactions. */
typedef struct Compaction
{
	Oid view;
	Oid leaf;
	CompactMode mode;
	Tidying *tidying; /* for TIDY_IN_BACKGROUND */
	Progress *progress;
	MemoryContext scratch;
	KeyList *keys; /* those worth compacting */
	int64 keys_listed;
	int64 keys_done;
} Compaction;

/* compaction.c */
extern void compact_table(Oid view, Oid leaf, CompactMode mode, Progress *progress);
extern void tidy_table(Oid view, Oid leaf, Tidying *tidying, Progress *progress);
extern void note_delete_began(Oid view);
extern void note_delete_ended(Oid view);
extern bool next_listed_key(Compaction *compaction, NullableDatum *key);
extern void compact_local_batch(Compaction *compaction, CounterTable *table);

/* listing.c */
extern void list_key(Compaction *compaction, const CounterTable *table,
					 const NullableDatum *key);
extern void list_local_keys(Compaction *compaction, CounterTable *table);

#endif /* SC_REMOVE_H */
