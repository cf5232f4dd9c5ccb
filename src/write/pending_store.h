/*
 * pending_store.h
 *		The structures that pending.c, pending_scan.c and spill.c share.
 */
#ifndef SC_PENDING_STORE_H
#define SC_PENDING_STORE_H

#include "lib/rbtree.h"
#include "lib/stringinfo.h"

#include "write/pending.h"

#define EPOCH_NEVER PG_UINT64_MAX

/* All that happened to a key in one tree, up to the end of an epoch */
typedef struct Version
{
	struct Version *older;
	struct Entry *entry;
	dlist_node by_epoch;
	uint64 epoch;
	CommandId erased_by; /* if valid, what earlier runs hold for the key is void */
	bool has_delta;
	NullableDatum values[FLEXIBLE_ARRAY_MEMBER];
} Version;

typedef struct Entry
{
	RBTNode node;
	Version *newest; /* NULL if all were rolled back */
	NullableDatum *key;
} Entry;

typedef struct RunBlock
{
	NullableDatum *first_key;
	off_t offset;
	int size;
} RunBlock;

/* A tree that was moved to the temporary file */
typedef struct Run
{
	List *blocks;
	uint64 void_from; /* this epoch and later ones were rolled back */
} Run;

struct PendingStore
{
	CounterTable *table;
	PendingStore *replaces; /* a discarded store that a rollback may bring back */
	uint64 created;
	uint64 discarded;
	MemoryContext context;
	List *runs;				/* oldest first */
	NullableDatum *scratch; /* one row */

	MemoryContext tree_context;
	Size tree_bytes; /* growth of tree_context that is accounted for */
	RBTree *tree;
	dlist_head versions; /* of the tree, oldest epoch first */
};

/* A search of the tree for the first entry that is not before a prefix */
typedef struct Seek
{
	Entry probe; /* with a NULL key */
	const KeyPrefix *prefix;
	Entry *found;
} Seek;

typedef struct RunReader
{
	const PendingStore *store;
	const Run *run;
	int next_block;
	StringInfoData block;
} RunReader;

/* pending_scan.c */
extern int compare_with_prefix(const CounterTable *table, const NullableDatum *key,
							   const KeyPrefix *prefix);

/* spill.c */
extern Run *spill_write_run(PendingStore *store);
extern void spill_begin_read(RunReader *reader, const PendingStore *store,
							 const Run *run, const KeyPrefix *prefix);
extern Entry *spill_read_entry(RunReader *reader);
extern void spill_close_file(void);

static inline Size
version_size(const CounterTable *table)
{
	return offsetof(Version, values) + table->nvalues * sizeof(NullableDatum);
}

#endif /* SC_PENDING_STORE_H */
