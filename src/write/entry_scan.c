/*
 * entry_scan.c
 *		Reading a store's entries in key order, across its runs and its tree.
 *
 * The store must not change while a scan is open.  A reader that cannot
 * promise that takes a PendingSnapshot, and copies out a few deltas at a time.
 * A scan lasts as long as the memory context that it was begun in.
 */
#include "postgres.h"

#include "lib/binaryheap.h"
#include "miscadmin.h"
#include "utils/memutils.h"

#include "table/keys.h"
#include "write/pending_store.h"

/* A run, or the tree */
typedef struct Source
{
	Entry *entry;
	MemoryContext entry_context; /* NULL for the tree */
	RunReader reader;
	RBTreeIterator iterator;
	struct Source *next_used;
} Source;

struct EntryScan
{
	const CounterTable *table;
	ScanDirection direction;
	Start end; /* the start of a scan the other way */
	bool is_one_key;
	int runs_read;
	binaryheap *by_key; /* of Sources, which lie in memory oldest first */
	Source *used;		/* those that gave the last key, and have yet to move on */
};

/* NULL sorts last, as in the table's index. */
static int
compare_with_bound(const CounterTable *table, const NullableDatum *key,
				   const KeyBound *bound)
{
	for (int i = 0; i < bound->ncolumns; i++)
	{
		const NullableDatum *value = &bound->values[i];
		KeyOps *ops = &table->keys[i];
		int order;

		if (bound->orders == NULL || bound->orders[i] == NULL || key[i].isnull ||
			value->isnull)
			order = ApplySortComparator(key[i].value, key[i].isnull, value->value,
										value->isnull, &ops->sort);
		else
			order = DatumGetInt32(FunctionCall2Coll(bound->orders[i], ops->collation,
													key[i].value, value->value));
		if (order != 0)
			return order;
	}
	return 0;
}

bool
is_before_start(const Start *start, const NullableDatum *key)
{
	KeyGuard guard = guard_keys(start->table);
	int order = compare_with_bound(start->table, key, start->bound);

	unguard_keys(guard);
	if (order == 0)
		return start->bound->exclusive;
	return (order < 0) == ScanDirectionIsForward(start->direction);
}

static Entry *
next_in_source(Source *source)
{
	MemoryContext caller;
	Entry *entry;

	if (source->entry_context == NULL)
		return (Entry *) rbt_iterate(&source->iterator);

	MemoryContextReset(source->entry_context);
	caller = MemoryContextSwitchTo(source->entry_context);
	entry = run_read(&source->reader);
	MemoryContextSwitchTo(caller);
	return entry;
}

static void
offer(EntryScan *scan, Source *source, Entry *entry)
{
	source->entry = entry;
	if (entry != NULL && !is_before_start(&scan->end, entry->key))
		binaryheap_add(scan->by_key, PointerGetDatum(source));
}

/* The heap keeps its greatest on top: here the next key, from the oldest source. */
static int
compare_sources(Datum a, Datum b, void *arg)
{
	const EntryScan *scan = arg;
	const Source *first = (Source *) DatumGetPointer(a);
	const Source *second = (Source *) DatumGetPointer(b);
	int order = key_compare(scan->table, first->entry->key, second->entry->key);

	if (order == 0)
		return first < second ? 1 : -1;
	return (order < 0) == ScanDirectionIsForward(scan->direction) ? 1 : -1;
}

/* Reads the runs from this one on.  Without a range, it reads all keys. */
EntryScan *
entry_scan_begin(const PendingStore *store, int first_run, bool with_tree,
				 const KeyRange *range, ScanDirection direction)
{
	static const KeyRange everything = {{0}};
	bool forward = ScanDirectionIsForward(direction);
	int most = list_length(store->runs) - first_run + 1;
	EntryScan *scan = palloc(sizeof(EntryScan));
	Source *source = palloc(most * sizeof(Source));
	uint32 hash = 0;
	ListCell *cell;
	Start start;

	if (range == NULL)
		range = &everything;
	start = (Start){store->table, forward ? &range->lower : &range->upper, direction};
	*scan = (EntryScan){
		.table = store->table,
		.direction = direction,
		.end = {store->table, forward ? &range->upper : &range->lower, -direction},
		.is_one_key = range->is_one_key,
		.by_key = binaryheap_allocate(most, compare_sources, scan)};
	if (range->is_one_key && store->runs != NIL)
		hash = key_hash(store->table, range->lower.values);

	for_each_from(cell, store->runs, first_run)
	{
		if (range->is_one_key && !run_may_hold(lfirst(cell), hash))
			continue;
		source->entry_context = AllocSetContextCreate(
			CurrentMemoryContext, "sharded_counter run", ALLOCSET_SMALL_SIZES);
		run_begin_read(&source->reader, lfirst(cell), &start);
		offer(scan, source, next_in_source(source));
		source++;
		scan->runs_read++;
	}
	if (with_tree)
	{
		source->entry_context = NULL;
		offer(scan, source, tree_seek(store, &start, &source->iterator));
	}
	return scan;
}

/* Those that their filters did not rule out */
int
entry_scan_runs_read(const EntryScan *scan)
{
	return scan->runs_read;
}

static Source *
first_source(const EntryScan *scan)
{
	return binaryheap_empty(scan->by_key)
			   ? NULL
			   : (Source *) DatumGetPointer(binaryheap_first(scan->by_key));
}

/* The next key's oldest entry, which leads to the others, or NULL.  Valid until the next call. */
Entry *
entry_scan_next(EntryScan *scan)
{
	Entry *oldest = NULL;
	Entry **link = &oldest;
	Source *source;

	CHECK_FOR_INTERRUPTS();
	for (; scan->used != NULL; scan->used = scan->used->next_used)
		if (!scan->is_one_key)
			offer(scan, scan->used, next_in_source(scan->used));

	/* The tree comes last, so its entries are never linked to another. */
	while ((source = first_source(scan)) != NULL &&
		   (oldest == NULL ||
			key_compare(scan->table, source->entry->key, oldest->key) == 0))
	{
		(void) binaryheap_remove_first(scan->by_key);
		source->next_used = scan->used;
		scan->used = source;
		for (*link = source->entry; *link != NULL; link = &(*link)->later)
			;
	}
	return oldest;
}
