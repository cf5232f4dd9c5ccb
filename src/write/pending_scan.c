/*
 * pending_scan.c
 *		Reading pending deltas in key order, merged across runs and tree.
 *
 * The store must not change while a scan is open.  A reader that cannot
 * promise that takes a PendingSnapshot, and copies out what it needs at once.
 */
#include "postgres.h"

#include "lib/binaryheap.h"
#include "miscadmin.h"
#include "utils/memutils.h"

#include "table/merge.h"
#include "write/pending_store.h"

/* A run, or the tree */
typedef struct Source
{
	Entry *entry; /* NULL at the end */
	uint64 void_from;
	MemoryContext entry_context; /* NULL for the tree */
	RunReader reader;
	RBTreeIterator iterator;
} Source;

struct PendingScan
{
	const CounterTable *table;
	KeyPrefix prefix;
	uint64 before_epoch;
	bool passed_later; /* was a version left out as too new? */
	Source *sources;   /* oldest first */
	binaryheap *by_key;
	MemoryContext context;
	MemoryContext row_context;
	NullableDatum *delta;
	Fold fold;
	CommandId erased_by; /* of the last key read */
};

int
compare_with_prefix(const CounterTable *table, const NullableDatum *key,
					const KeyPrefix *prefix)
{
	for (int i = 0; i < prefix->ncolumns; i++)
	{
		const NullableDatum *value = &prefix->values[i];
		KeyOps *ops = &table->keys[i];
		int order;

		if (key[i].isnull || value->isnull)
			order = (int) key[i].isnull - (int) value->isnull;
		else
			order = DatumGetInt32(FunctionCall2Coll(
				prefix->orders != NULL ? &prefix->orders[i] : &ops->order,
				ops->collation, key[i].value, value->value));
		if (order != 0)
			return order;
	}
	return 0;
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
	entry = spill_read_entry(&source->reader);
	MemoryContextSwitchTo(caller);
	return entry;
}

/* Goes to the first entry with the prefix, from this one on. */
static bool
move_source(const PendingScan *scan, Source *source, Entry *entry)
{
	int order = 0;

	while (entry != NULL &&
		   (order = compare_with_prefix(scan->table, entry->key, &scan->prefix)) < 0)
		entry = next_in_source(source);
	source->entry = order == 0 ? entry : NULL;
	return source->entry != NULL;
}

static Entry *
seek_in_tree(Source *source, PendingStore *store, const KeyPrefix *prefix)
{
	Seek seek = {.prefix = prefix};

	(void) rbt_find(store->tree, &seek.probe.node);
	rbt_begin_iterate(store->tree, LeftRightWalk, &source->iterator);
	source->iterator.last_visited = (RBTNode *) seek.found;
	return seek.found;
}

/* The heap keeps its greatest on top: here the least key, from the oldest source. */
static int
compare_sources(Datum a, Datum b, void *arg)
{
	const Source *first = (Source *) DatumGetPointer(a);
	const Source *second = (Source *) DatumGetPointer(b);
	int order = key_compare(((PendingScan *) arg)->table, second->entry->key,
							first->entry->key);

	return order != 0 ? order : (first < second ? 1 : -1);
}

/* Without a snapshot it reads the store as it is now; without a prefix, all of it. */
PendingScan *
pending_scan_begin(PendingStore *store, const PendingSnapshot *snapshot,
				   const KeyPrefix *prefix)
{
	MemoryContext context = AllocSetContextCreate(
		CurrentMemoryContext, "sharded_counter pending scan", ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(context);
	PendingScan *scan = palloc0(sizeof(PendingScan));
	int nruns = list_length(store->runs);

	scan->table = store->table;
	if (prefix != NULL)
		scan->prefix = *prefix;
	scan->before_epoch = snapshot != NULL ? snapshot->epoch : EPOCH_NEVER;
	scan->context = context;
	scan->row_context = AllocSetContextCreate(context, "sharded_counter pending row",
											  ALLOCSET_SMALL_SIZES);
	scan->sources = palloc0((nruns + 1) * sizeof(Source));
	scan->by_key = binaryheap_allocate(nruns + 1, compare_sources, scan);
	scan->delta = row_alloc(scan->table);
	scan->erased_by = InvalidCommandId;
	fold_init(&scan->fold, scan->table);

	for (int i = 0; i <= nruns; i++)
	{
		Source *source = &scan->sources[i];
		Entry *first;

		source->void_from = EPOCH_NEVER;
		if (i < nruns)
		{
			const Run *run = list_nth(store->runs, i);

			source->void_from = run->void_from;
			source->entry_context = AllocSetContextCreate(
				context, "sharded_counter run", ALLOCSET_SMALL_SIZES);
			spill_begin_read(&source->reader, store, run, &scan->prefix);
			first = next_in_source(source);
		}
		else
			first = seek_in_tree(source, store, &scan->prefix);
		if (move_source(scan, source, first))
			binaryheap_add(scan->by_key, PointerGetDatum(source));
	}
	MemoryContextSwitchTo(caller);
	return scan;
}

static void
fold_source(PendingScan *scan, const Source *source)
{
	const CounterTable *table = scan->table;
	const Version *version = source->entry->newest;

	while (version != NULL && version->epoch >= source->void_from)
		version = version->older;
	for (; version != NULL && version->epoch >= scan->before_epoch;
		 version = version->older)
		scan->passed_later = true;
	if (version == NULL)
		return;
	if (version->erased_by != InvalidCommandId)
	{
		scan->erased_by = version->erased_by;
		fold_reset(&scan->fold);
	}
	if (version->has_delta)
	{
		memcpy(scan->delta, source->entry->key, table->nkeys * sizeof(NullableDatum));
		memcpy(scan->delta + table->nkeys, version->values,
			   table->nvalues * sizeof(NullableDatum));
		fold_add(&scan->fold, scan->delta);
	}
}

/* Folds the least key's entry from every source that has one. */
static void
fold_next_key(PendingScan *scan)
{
	Source *source = (Source *) DatumGetPointer(binaryheap_first(scan->by_key));
	NullableDatum key[INDEX_MAX_KEYS];
	bool only_source = scan->by_key->bh_size == 1;

	if (!only_source)
		row_copy(scan->table, key, source->entry->key, scan->table->nkeys);
	scan->erased_by = InvalidCommandId;
	do
	{
		fold_source(scan, source);
		if (move_source(scan, source, next_in_source(source)))
			binaryheap_replace_first(scan->by_key, PointerGetDatum(source));
		else
			(void) binaryheap_remove_first(scan->by_key);
		if (only_source || binaryheap_empty(scan->by_key))
			return;
		source = (Source *) DatumGetPointer(binaryheap_first(scan->by_key));
	} while (key_compare(scan->table, source->entry->key, key) == 0);
}

/* The next key's delta, valid until the next call, or NULL. */
NullableDatum *
pending_scan_next(PendingScan *scan)
{
	MemoryContext caller = MemoryContextSwitchTo(scan->row_context);

	fold_reset(&scan->fold);
	while (scan->fold.nrows == 0 && !binaryheap_empty(scan->by_key))
	{
		CHECK_FOR_INTERRUPTS();
		MemoryContextReset(scan->row_context);
		fold_next_key(scan);
	}
	MemoryContextSwitchTo(caller);
	return fold_result(&scan->fold);
}

void
pending_scan_end(PendingScan *scan)
{
	MemoryContextDelete(scan->context);
}

/*
 * A copy of one key's delta, or NULL.  If wanted, *erased_by is the last
 * command that erased the key, or InvalidCommandId.
 */
NullableDatum *
pending_find(CounterTable *table, const NullableDatum *key, CommandId *erased_by)
{
	PendingStore *store = pending_store(table->relid);
	KeyPrefix prefix = {.ncolumns = table->nkeys, .values = key};
	NullableDatum *found = NULL;
	NullableDatum *delta;
	PendingScan *scan;

	if (erased_by != NULL)
		*erased_by = InvalidCommandId;
	if (store == NULL)
		return NULL;

	scan = pending_scan_begin(store, NULL, &prefix);
	if ((delta = pending_scan_next(scan)) != NULL)
	{
		found = row_alloc(table);
		row_copy(table, found, delta, table->ncolumns);
	}
	if (erased_by != NULL)
		*erased_by = scan->erased_by;
	pending_scan_end(scan);
	return found;
}

/* For a key that has a delta now */
DeltaAge
pending_age(CounterTable *table, const NullableDatum *key, CommandId command)
{
	const PendingSnapshot *snapshot = pending_snapshot_of(table->relid, command);
	KeyPrefix prefix = {.ncolumns = table->nkeys, .values = key};
	DeltaAge age = DELTA_LATER;
	PendingScan *scan;

	if (snapshot == NULL)
		return age;
	scan = pending_scan_begin(snapshot->store, snapshot, &prefix);
	if (pending_scan_next(scan) != NULL)
		age = scan->passed_later ? DELTA_BOTH : DELTA_EARLIER;
	pending_scan_end(scan);
	return age;
}
