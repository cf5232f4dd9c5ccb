/*
 * merge_runs.c
 *		Keeping a store's runs few, for a transaction that searches them.
 *
 * A search looks at every run.  Once searches have lost as much time to that as
 * a merge would take, the newest runs are merged, so that each run is at least
 * half the size of all later ones together.  That leaves O(log n) runs, and
 * rewrites a delta O(log n) times.  A transaction that seldom reads never merges.
 */
#include "postgres.h"

#include "utils/float.h"
#include "utils/memutils.h"

#include "table/merge.h"
#include "write/pending_store.h"

#define MIN_RUNS_TO_MERGE 4

/* Against that of rewriting one key */
#define COST_OF_READING_A_RUN 10.0
#define COST_OF_TESTING_A_FILTER 0.05

/* The oldest run that is too small for its place, or -1.  *nkeys is the size from there on. */
static int
first_run_to_merge(const PendingStore *store, int64 *nkeys)
{
	int64 later_keys = 0;
	int first = -1;

	for (int i = list_length(store->runs) - 1; i >= 0; i--)
	{
		const Run *run = list_nth(store->runs, i);

		if (run->nkeys * 2 < later_keys)
		{
			first = i;
			*nkeys = run->nkeys + later_keys;
		}
		later_keys += run->nkeys;
	}
	return first;
}

/* False if the sum is out of range, which a later delta may yet cure. */
static bool
add_delta(const CounterTable *table, Entry *earlier, const Entry *later)
{
	NullableDatum *row = row_alloc(table);
	Fold fold;

	fold_init(&fold, table);
	fold_add(&fold, row_of_version(table, earlier, earlier->newest, row));
	fold_add(&fold, row_of_version(table, later, later->newest, row));
	if (fold_overflows(&fold))
		return false;
	memcpy(earlier->newest->values, fold.row + table->nkeys,
		   table->nvalues * sizeof(NullableDatum));
	return true;
}

/* Makes one entry of two, unless a savepoint or a query has to tell them apart. */
static bool
absorb(const CounterTable *table, Entry *earlier, const Entry *later)
{
	Version *kept = earlier->newest;
	const Version *added = later->newest;
	bool erases = added->erased_by != InvalidCommandId;

	Assert(kept->epoch <= added->epoch);
	if (boundary_between(kept->epoch, added->epoch))
		return false;
	if (erases || !kept->has_delta)
	{
		kept->has_delta = added->has_delta;
		memcpy(kept->values, added->values, table->nvalues * sizeof(NullableDatum));
	}
	/* A user's aggregate could fail, in a search for some other key. */
	else if (!merges_without_user_code(table) || !add_delta(table, earlier, later))
		return false;
	if (erases)
		kept->erased_by = added->erased_by;
	kept->epoch = added->epoch;
	return true;
}

/* A key's entries, less those rolled back, and as few as can be.  NULL if none is left. */
static Entry *
condense(const CounterTable *table, Entry *entry)
{
	Entry *oldest = NULL;
	Entry *last = NULL;

	for (Entry *later; entry != NULL; entry = later)
	{
		later = entry->later;
		entry->later = NULL;
		if (entry->newest == NULL || (last != NULL && absorb(table, last, entry)))
			continue;
		if (last != NULL)
			last->later = entry;
		else
			oldest = entry;
		last = entry;
	}
	return oldest;
}

/* NULL if they hold nothing that still counts */
static Run *
write_merged_run(const PendingStore *store, int first, int64 most_keys)
{
	MemoryContext context = AllocSetContextCreate(
		CurrentMemoryContext, "sharded_counter run merge", ALLOCSET_DEFAULT_SIZES);
	MemoryContext key_context = AllocSetContextCreate(
		context, "sharded_counter run merge key", ALLOCSET_SMALL_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(context);
	EntryScan *scan = entry_scan_begin(store, first, false, NULL, ForwardScanDirection);
	RunWriter writer;
	Entry *entry;
	Run *run;

	run_begin_write(&writer, store, most_keys);
	MemoryContextSwitchTo(key_context);
	while ((entry = entry_scan_next(scan)) != NULL)
	{
		if ((entry = condense(store->table, entry)) != NULL)
			run_write(&writer, entry);
		MemoryContextReset(key_context);
	}
	run = run_end_write(&writer);
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(context);
	return run;
}

void
note_search_of_runs(PendingStore *store, int runs_read)
{
	store->search_cost += Max(runs_read - 1, 0) * COST_OF_READING_A_RUN +
						  (list_length(store->runs) - 1) * COST_OF_TESTING_A_FILTER;
}

/* No scan of the store may be open.  After an error the store is as it was. */
void
merge_runs_if_worthwhile(PendingStore *store)
{
	int64 nkeys = 0;
	ListCell *cell;
	Run *merged;
	int first;

	if (store->search_cost < store->merge_cost)
		return;
	first = first_run_to_merge(store, &nkeys);
	if (first < 0 || list_length(store->runs) < MIN_RUNS_TO_MERGE)
	{
		store->merge_cost = get_float8_infinity();
		return;
	}
	store->merge_cost = (double) nkeys;
	if (store->search_cost < store->merge_cost)
		return;

	merged = write_merged_run(store, first, nkeys);
	for_each_from(cell, store->runs, first)
		run_free(lfirst(cell), store->table);
	lfirst(list_nth_cell(store->runs, first)) = merged;
	store->runs = list_truncate(store->runs, merged != NULL ? first + 1 : first);
	store->search_cost = store->merge_cost = 0;
}
