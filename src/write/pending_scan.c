/*
 * pending_scan.c
 *		Reading pending deltas: each key's entries, merged as a snapshot sees them.
 */
#include "postgres.h"

#include "utils/memutils.h"

#include "support/role.h"
#include "table/merge.h"
#include "write/pending_store.h"

struct PendingScan
{
	const CounterTable *table;
	EntryScan *entries;
	uint64 before_epoch;
	bool passed_later; /* was a version left out as too new? */
	int64 keys_read;
	MemoryContext context;
	MemoryContext row_context;
	NullableDatum *delta;
	Fold fold;
	CommandId erased_by; /* of the last key read */
};

/*
 * Without a snapshot it reads the store as it is now; without a range, all of
 * it.  The store and the range must not change while the scan is open.
 */
PendingScan *
pending_scan_begin(PendingStore *store, const PendingSnapshot *snapshot,
				   const KeyRange *range, ScanDirection direction)
{
	MemoryContext context;
	MemoryContext caller;
	PendingScan *scan;

	/* The caller of a merge function may have a scan of these runs open. */
	if (unlikely(store->runs != NIL) && range != NULL && !inside_counter())
		merge_runs_if_worthwhile(store);

	context = AllocSetContextCreate(
		CurrentMemoryContext, "sharded_counter pending scan", ALLOCSET_DEFAULT_SIZES);
	caller = MemoryContextSwitchTo(context);
	scan = palloc0(sizeof(PendingScan));
	scan->table = store->table;
	scan->entries = entry_scan_begin(store, 0, true, range, direction);
	if (unlikely(store->runs != NIL))
		note_search_of_runs(store, entry_scan_runs_read(scan->entries));
	scan->before_epoch = snapshot != NULL ? snapshot->epoch : EPOCH_NEVER;
	scan->context = context;
	scan->row_context = AllocSetContextCreate(context, "sharded_counter pending row",
											  ALLOCSET_SMALL_SIZES);
	scan->delta = row_alloc(scan->table);
	scan->erased_by = InvalidCommandId;
	fold_init(&scan->fold, scan->table);
	MemoryContextSwitchTo(caller);
	return scan;
}

static void
fold_entry(PendingScan *scan, const Entry *entry)
{
	const Version *version = entry->newest;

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
		fold_add(&scan->fold, row_of_version(scan->table, entry, version, scan->delta));
}

/* The next key's delta, valid until the next call, or NULL. */
NullableDatum *
pending_scan_next(PendingScan *scan)
{
	MemoryContext caller = MemoryContextSwitchTo(scan->row_context);

	fold_reset(&scan->fold);
	while (scan->fold.nrows == 0)
	{
		const Entry *entry;

		MemoryContextReset(scan->row_context);
		if ((entry = entry_scan_next(scan->entries)) == NULL)
			break;
		scan->keys_read++;
		scan->erased_by = InvalidCommandId;
		for (; entry != NULL; entry = entry->later)
			fold_entry(scan, entry);
	}
	MemoryContextSwitchTo(caller);
	return fold_result(&scan->fold);
}

/* What the scan has cost.  That includes keys which had no delta for its snapshot. */
int64
pending_scan_keys_read(const PendingScan *scan)
{
	return scan->keys_read;
}

void
pending_scan_end(PendingScan *scan)
{
	MemoryContextDelete(scan->context);
}

/*
 * The deltas of a small store in key order, without the cost of a scan.  They
 * point into the store.  Returns how many, or -1 if it may have more than most.
 */
int
pending_list(const PendingStore *store, NullableDatum **deltas, int most)
{
	RBTreeIterator iterator;
	const Entry *entry;
	int count = 0;

	if (store->runs != NIL || store->tree_keys > most)
		return -1;
	rbt_begin_iterate(store->tree, LeftRightWalk, &iterator);
	while ((entry = (Entry *) rbt_iterate(&iterator)) != NULL)
		if (entry->newest != NULL && entry->newest->has_delta)
			deltas[count++] = row_of_version(store->table, entry, entry->newest,
											 row_alloc(store->table));
	return count;
}

/*
 * A copy of one key's delta, or NULL.  If wanted, *erased_by is the last
 * command that erased the key, or InvalidCommandId.
 */
NullableDatum *
pending_find_as_of(CounterTable *table, const NullableDatum *key,
				   const PendingSnapshot *snapshot, CommandId *erased_by)
{
	PendingStore *store = pending_store(table, snapshot);
	KeyRange range = range_of_key(table, key);
	NullableDatum *found = NULL;
	NullableDatum *delta;
	PendingScan *scan;

	if (erased_by != NULL)
		*erased_by = InvalidCommandId;
	if (store == NULL)
		return NULL;

	scan = pending_scan_begin(store, snapshot, &range, ForwardScanDirection);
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

/* For a key that has a delta now, and the running query with this es_query_cxt */
DeltaAge
pending_age(CounterTable *table, const NullableDatum *key, MemoryContext query)
{
	const PendingSnapshot *snapshot = pending_snapshot_of(query);
	KeyRange range = range_of_key(table, key);
	DeltaAge age = DELTA_LATER;
	PendingScan *scan;

	if (snapshot == NULL)
		return age;
	scan = pending_scan_begin(pending_store(table, NULL), snapshot, &range,
							  ForwardScanDirection);
	if (pending_scan_next(scan) != NULL)
		age = scan->passed_later ? DELTA_BOTH : DELTA_EARLIER;
	pending_scan_end(scan);
	return age;
}
