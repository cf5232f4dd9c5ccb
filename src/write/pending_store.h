/*
 * pending_store.h
 *		The structures of the pending deltas, for the files that implement them.
 */
#ifndef SC_PENDING_STORE_H
#define SC_PENDING_STORE_H

#include "lib/ilist.h"
#include "lib/rbtree.h"
#include "lib/stringinfo.h"

#include "write/pending.h"

#define EPOCH_NEVER PG_UINT64_MAX

struct PendingSnapshot
{
	uint64 epoch;
	MemoryContext query; /* the es_query_cxt of the query that took it */
	dlist_node link;
	MemoryContextCallback release;
	PendingStore *own; /* all that it sees, if it is of private deltas */
};

/* All that happened to a key in one tree, up to the end of an epoch */
typedef struct Version
{
	struct Version *older;
	struct Entry *entry;
	dlist_node by_epoch;
	uint64 epoch;
	CommandId erased_by; /* if valid, what earlier trees held for the key is void */
	bool has_delta;
	NullableDatum values[FLEXIBLE_ARRAY_MEMBER];
} Version;

/* A key in one tree.  Its delta is the merge of one version from each of its entries. */
typedef struct Entry
{
	RBTNode node;
	Version *newest; /* NULL if all were rolled back */
	NullableDatum *key;
	struct Entry *later; /* of the same key; only in what is read from runs */
} Entry;

/* One tree, or several in a row, in the temporary file */
typedef struct Run
{
	List *blocks;
	int64 nkeys;
	uint64 *filter; /* a Bloom filter of the keys */
	uint32 filter_words;
	uint64 written;	  /* it has nothing of a later epoch */
	uint64 void_from; /* this epoch and later ones were rolled back */
} Run;

struct PendingStore
{
	CounterTable *table;	/* the last description that it was used with */
	PendingStore *replaces; /* a discarded store that a rollback may bring back */
	uint64 created;
	uint64 discarded;
	Oid added_by; /* the role of the last pending_add, if the storage checked it */
	MemoryContext context;
	List *runs;			/* oldest first */
	double search_cost; /* what having several runs has cost, in keys rewritten */
	double merge_cost;	/* what merging would; 0 if that has to be worked out */
	List *key_indexes;
	NullableDatum *scratch; /* one row */

	MemoryContext tree_context;
	Size tree_bytes;  /* its size when it was last accounted for */
	Size empty_bytes; /* and its size without a tree */
	bool is_private;  /* see private.c; it is left out of that account */
	RBTree *tree;
	int64 tree_keys;
	dlist_head versions; /* of the tree, oldest epoch first */
};

/* A store's keys again, with their columns in another order */
typedef struct KeyIndex
{
	int order[INDEX_MAX_KEYS]; /* the positions in the store's keys */
	int64 keys_read;		   /* by the searches that had to do without it */
	PendingStore *keys;		   /* NULL until it is begun */
	bool complete;
} KeyIndex;

/* Where a scan starts: at the first key, in its direction, that is within the bound */
typedef struct Start
{
	const CounterTable *table;
	const KeyBound *bound;
	ScanDirection direction;
} Start;

typedef struct RunWriter
{
	const PendingStore *store;
	Run *run;
	StringInfoData block;
	StringInfoData offsets; /* of the block's records */
} RunWriter;

typedef struct RunReader
{
	const CounterTable *table;
	const Run *run;
	ScanDirection direction;
	int block_number;
	StringInfoData block;
	int nentries; /* in the block */
	int next;
} RunReader;

typedef struct EntryScan EntryScan;

/* pending.c */
extern uint64 current_epoch(void);
extern bool boundary_between(uint64 earlier, uint64 later);
extern void spill_all_trees(void);
extern void store_add(PendingStore *store, const NullableDatum *row);

/* private.c */
extern void private_deltas_at_xact_end(void);

/* tree.c */
extern PendingStore *store_create(CounterTable *table, MemoryContext parent);
extern void store_destroy(PendingStore *store);
extern Entry *tree_find(const PendingStore *store, const NullableDatum *key);
extern Entry *tree_insert(PendingStore *store, const NullableDatum *key);
extern Entry *tree_seek(const PendingStore *store, const Start *start,
						RBTreeIterator *iterator);
extern void tree_account(PendingStore *store);
extern bool trees_exceed(int percent_of_limit);
extern void tree_empty(PendingStore *store);
extern void tree_spill(PendingStore *store);

/* spill.c */
extern void run_begin_write(RunWriter *writer, const PendingStore *store,
							int64 most_keys);
extern void run_write(RunWriter *writer, const Entry *entry);
extern Run *run_end_write(RunWriter *writer);
extern void run_free(Run *run, const CounterTable *table);
extern bool run_may_hold(const Run *run, uint32 key_hash);
extern void run_begin_read(RunReader *reader, const Run *run, const Start *start);
extern Entry *run_read(RunReader *reader);
extern void spill_close_file(void);

/* entry_scan.c */
extern bool is_before_start(const Start *start, const NullableDatum *key);
extern EntryScan *entry_scan_begin(const PendingStore *store, int first_run,
								   bool with_tree, const KeyRange *range,
								   ScanDirection direction);
extern int entry_scan_runs_read(const EntryScan *scan);
extern Entry *entry_scan_next(EntryScan *scan);

/* merge_runs.c */
extern void note_search_of_runs(PendingStore *store, int runs_read);
extern void merge_runs_if_worthwhile(PendingStore *store);

/* key_index.c */
extern void key_indexes_add(PendingStore *store, const NullableDatum *key);

static inline Size
version_size(const CounterTable *table)
{
	return offsetof(Version, values) + table->nvalues * sizeof(NullableDatum);
}

/* Puts an entry's key and one of its versions together. */
static inline NullableDatum *
row_of_version(const CounterTable *table, const Entry *entry, const Version *version,
			   NullableDatum *row)
{
	Assert(version->has_delta);
	memcpy(row, entry->key, table->nkeys * sizeof(NullableDatum));
	memcpy(row + table->nkeys, version->values, table->nvalues * sizeof(NullableDatum));
	return row;
}

#endif /* SC_PENDING_STORE_H */
