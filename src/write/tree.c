/*
 * tree.c
 *		The part of a store that is in memory: a tree of its keys, in index order.
 *
 * All trees together may take maintenance_work_mem.  Past that, each moves to
 * the temporary file as a sorted run, and starts again empty.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "utils/memutils.h"

#include "write/pending_store.h"

/* A search of the tree for a scan's start */
typedef struct Seek
{
	Entry probe; /* with a NULL key */
	const Start *start;
	Entry *found;
} Seek;

static Size all_tree_bytes;

static int
compare_entries(const RBTNode *a, const RBTNode *b, void *arg)
{
	Entry *entry = (Entry *) b;
	Seek *seek = (Seek *) a;

	if (likely(seek->probe.key != NULL))
		return key_compare(((PendingStore *) arg)->table, seek->probe.key, entry->key);

	/* A seek never matches, so the search runs on to the first entry within the bound. */
	if (is_before_start(seek->start, entry->key))
		return seek->start->direction;
	seek->found = entry;
	return -seek->start->direction;
}

static RBTNode *
allocate_entry(void *arg)
{
	return MemoryContextAlloc(((PendingStore *) arg)->tree_context, sizeof(Entry));
}

static void
start_tree(PendingStore *store)
{
	MemoryContext caller = MemoryContextSwitchTo(store->tree_context);

	/* tree_insert is never given a key that is there, so nothing is ever combined. */
	store->tree =
		rbt_create(sizeof(Entry), compare_entries, NULL, allocate_entry, NULL, store);
	store->tree_keys = 0;
	dlist_init(&store->versions);
	MemoryContextSwitchTo(caller);
}

PendingStore *
store_create(CounterTable *table, MemoryContext parent)
{
	MemoryContext context =
		AllocSetContextCreate(parent, "sharded_counter pending", ALLOCSET_SMALL_SIZES);
	PendingStore *store = MemoryContextAllocZero(context, sizeof(PendingStore));

	store->table = table;
	store->discarded = EPOCH_NEVER;
	store->context = context;
	store->scratch =
		MemoryContextAlloc(context, table->ncolumns * sizeof(NullableDatum));
	store->tree_context =
		AllocSetContextCreate(context, "sharded_counter deltas", ALLOCSET_SMALL_MINSIZE,
							  ALLOCSET_SMALL_INITSIZE, (Size) 256 * 1024);
	start_tree(store);
	/* Left out of the account, or many partitions would be over the limit for good. */
	store->tree_bytes = MemoryContextMemAllocated(store->tree_context, false);
	store->empty_bytes = store->tree_bytes;
	return store;
}

void
store_destroy(PendingStore *store)
{
	ListCell *cell;

	foreach(cell, store->key_indexes)
		if (((KeyIndex *) lfirst(cell))->keys != NULL)
			store_destroy(((KeyIndex *) lfirst(cell))->keys);
	if (!store->is_private)
	{
		Assert(all_tree_bytes >= store->tree_bytes - store->empty_bytes);
		all_tree_bytes -= store->tree_bytes - store->empty_bytes;
	}
	MemoryContextDelete(store->context);
}

Entry *
tree_find(const PendingStore *store, const NullableDatum *key)
{
	Entry probe = {.key = unconstify(NullableDatum *, key)};

	return (Entry *) rbt_find(store->tree, &probe.node);
}

/* For a key that is not in the tree.  Its entry has no version yet. */
Entry *
tree_insert(PendingStore *store, const NullableDatum *key)
{
	MemoryContext caller = MemoryContextSwitchTo(store->tree_context);
	Entry added = {.key = palloc(store->table->nkeys * sizeof(NullableDatum))};
	Entry *entry;
	bool is_new;

	row_copy(store->table, added.key, key, store->table->nkeys);
	MemoryContextSwitchTo(caller);
	entry = (Entry *) rbt_insert(store->tree, &added.node, &is_new);
	Assert(is_new);
	store->tree_keys++;
	return entry;
}

/* The scan's first entry, or NULL.  The iterator gives those that follow it. */
Entry *
tree_seek(const PendingStore *store, const Start *start, RBTreeIterator *iterator)
{
	Seek seek = {.start = start};

	(void) rbt_find(store->tree, &seek.probe.node);
	rbt_begin_iterate(store->tree,
					  ScanDirectionIsForward(start->direction) ? LeftRightWalk
															   : RightLeftWalk,
					  iterator);
	iterator->last_visited = (RBTNode *) seek.found;
	return seek.found;
}

/* Call after allocating in the tree's context. */
void
tree_account(PendingStore *store)
{
	Size bytes = MemoryContextMemAllocated(store->tree_context, false);

	if (!store->is_private)
		all_tree_bytes += bytes - store->tree_bytes;
	store->tree_bytes = bytes;
}

bool
trees_exceed(int percent_of_limit)
{
	return (uint64) all_tree_bytes * 100 >
		   (uint64) maintenance_work_mem * 1024 * percent_of_limit;
}

void
tree_empty(PendingStore *store)
{
	MemoryContextReset(store->tree_context);
	start_tree(store);
	tree_account(store);
}

/* Moves the tree to the temporary file.  After an error the store is as it was. */
void
tree_spill(PendingStore *store)
{
	MemoryContext caller;
	RBTreeIterator iterator;
	RunWriter writer;
	Entry *entry;
	Run *run;

	if (store->tree_keys == 0)
		return;
	caller = MemoryContextSwitchTo(store->tree_context);
	run_begin_write(&writer, store, store->tree_keys);
	rbt_begin_iterate(store->tree, LeftRightWalk, &iterator);
	while ((entry = (Entry *) rbt_iterate(&iterator)) != NULL)
		run_write(&writer, entry);
	run = run_end_write(&writer);

	MemoryContextSwitchTo(store->context);
	if (run != NULL)
		store->runs = lappend(store->runs, run);
	MemoryContextSwitchTo(caller);
	store->merge_cost = 0;
	tree_empty(store);
}
