/*
 * key_index.c
 *		Finding pending keys by columns other than their leading ones.
 *
 * A key index is to a store what a secondary index is to a table.  It is itself
 * a store, of keys with their columns in another order and with no values, so
 * it spills like any other.  It has every key that its store has an entry for,
 * and a rollback removes none: a search looks each one up in the store.
 *
 * Most transactions search once or not at all.  So an index is built only when
 * the searches that lacked it have cost more than building it will.
 */
#include "postgres.h"

#include "utils/memutils.h"

#include "support/role.h"
#include "table/kind.h"
#include "write/pending_store.h"

#define SCANS_BEFORE_BUILDING 3
#define MIN_KEYS_BEFORE_BUILDING 1000

/* The one version of every entry, which is older than any savepoint */
static Version is_present = {.erased_by = InvalidCommandId, .has_delta = true};

/* The counter's own kind would expect its merged columns. */
static const CounterKind keys_only = {.name = "key index"};

static KeyIndex *
find_index(PendingStore *store, const int *order)
{
	Size size = store->table->nkeys * sizeof(int);
	MemoryContext caller;
	KeyIndex *index;
	ListCell *cell;

	foreach(cell, store->key_indexes)
		if (memcmp(((KeyIndex *) lfirst(cell))->order, order, size) == 0)
			return lfirst(cell);

	caller = MemoryContextSwitchTo(store->context);
	index = palloc0(sizeof(KeyIndex));
	memcpy(index->order, order, size);
	store->key_indexes = lappend(store->key_indexes, index);
	MemoryContextSwitchTo(caller);
	return index;
}

/* As much of a description as a store needs */
static CounterTable *
describe_index(const PendingStore *store, const int *order)
{
	int nkeys = store->table->nkeys;
	CounterTable *table = MemoryContextAllocZero(store->context, sizeof(CounterTable));

	table->kind = &keys_only;
	table->keys_run_user_code = store->table->keys_run_user_code;
	table->nkeys = table->ncolumns = nkeys;
	table->columns = MemoryContextAlloc(store->context, nkeys * sizeof(Column));
	table->keys = MemoryContextAlloc(store->context, nkeys * sizeof(KeyOps));
	for (int i = 0; i < nkeys; i++)
	{
		table->columns[i] = store->table->columns[order[i]];
		table->keys[i] = store->table->keys[order[i]];
		table->keys[i].sort.ssup_cxt = store->context;
	}
	/* A user's function keeps state that two copies must not share; see table/keys.c. */
	table->keys->are_running = true;
	return table;
}

static void
add_key(KeyIndex *index, const NullableDatum *key)
{
	NullableDatum *reordered = index->keys->scratch;

	for (int i = 0; i < index->keys->table->nkeys; i++)
		reordered[i] = key[index->order[i]];
	if (tree_find(index->keys, reordered) == NULL)
		tree_insert(index->keys, reordered)->newest = &is_present;
	tree_account(index->keys);
}

/* Call before the store's tree gets an entry for the key. */
void
key_indexes_add(PendingStore *store, const NullableDatum *key)
{
	ListCell *cell;

	foreach(cell, store->key_indexes)
		if (((KeyIndex *) lfirst(cell))->complete)
			add_key(lfirst(cell), key);
}

/* After an error it can be run again: a key that is there twice is found once. */
static void
build(PendingStore *store, KeyIndex *index)
{
	MemoryContext context = AllocSetContextCreate(
		CurrentMemoryContext, "sharded_counter key index", ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(context);
	EntryScan *scan;
	Entry *entry;

	if (index->keys == NULL)
		index->keys = store_create(describe_index(store, index->order), store->context);

	/* The store's own tree cannot spill under the scan, so make room beforehand. */
	pending_make_room();
	scan = entry_scan_begin(store, 0, true, NULL, ForwardScanDirection);
	while ((entry = entry_scan_next(scan)) != NULL)
	{
		add_key(index, entry->key);
		if (trees_exceed(100))
			tree_spill(index->keys);
	}
	index->complete = true;
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(context);
}

int64
pending_count(const PendingStore *store)
{
	int64 count = store->tree_keys;
	ListCell *cell;

	foreach(cell, store->runs)
		count += ((Run *) lfirst(cell))->nkeys;
	return count;
}

/* The store's keys with their columns in this order, or NULL if a search is to do without. */
PendingStore *
key_index_if_worthwhile(PendingStore *store, const int *order)
{
	KeyIndex *index = find_index(store, order);

	/* The caller of a merge function may have a scan open, which a spill would break. */
	if (!index->complete && !inside_counter() &&
		index->keys_read >
			Max(SCANS_BEFORE_BUILDING * pending_count(store), MIN_KEYS_BEFORE_BUILDING))
		build(store, index);
	return index->complete ? index->keys : NULL;
}

void
key_index_was_missed(PendingStore *store, const int *order, int64 keys_read)
{
	find_index(store, order)->keys_read += keys_read;
}
