/*
 * pending.c
 *		This transaction's increments that are not yet written.
 *
 * Each leaf table has a store: its keys in index order, each with its merged
 * delta.  The newest are in a tree (tree.c), and the rest in a file (spill.c).
 *
 * Savepoints and open scans need the store as it was.  Each marks a boundary
 * by starting a new epoch.  A change to a key overwrites its newest version
 * unless a boundary lies after that version; then it adds one, and drops
 * older versions that no boundary needs.  So a key costs one version for each
 * open savepoint or scan that saw it differently, however often it changes.
 * A rollback removes the versions from its boundary on.
 *
 * A change that raises an error leaves the store as it was.  A rollback can
 * free a store, so no query keeps a pointer to one from row to row.
 */
#include "postgres.h"

#include "access/xact.h"
#include "miscadmin.h"
#include "utils/hsearch.h"
#include "utils/memutils.h"

#include "support/role.h"
#include "table/merge.h"
#include "table/storage.h"
#include "write/cursors.h"
#include "write/pending_store.h"

/* A subtransaction that has changed a store */
typedef struct Savepoint
{
	SubTransactionId subxact;
	uint64 epoch;
	struct Savepoint *outer;
} Savepoint;

typedef struct StoreEntry
{
	Oid relid;
	PendingStore *store; /* the newest, discarded or not */
} StoreEntry;

static uint64 epoch = 1;
static dlist_head snapshots = DLIST_STATIC_INIT(snapshots); /* newest first */
static HTAB *stores_by_table;

/* These last for one transaction. */
static List *stores; /* oldest first */
static PendingStore *last_used;
static Savepoint *savepoints; /* innermost first */
static bool closed;

/* It is under a scan while others grow, and so must not spill. */
static const PendingStore *pinned;

uint64
current_epoch(void)
{
	return epoch;
}

/* Is there a boundary that needs the version of one epoch, given one of a later? */
bool
boundary_between(uint64 earlier, uint64 later)
{
	dlist_iter iter;

	for (Savepoint *savepoint = savepoints;
		 savepoint != NULL && savepoint->epoch > earlier; savepoint = savepoint->outer)
		if (savepoint->epoch <= later)
			return true;
	dlist_foreach(iter, &snapshots)
	{
		uint64 boundary = dlist_container(PendingSnapshot, link, iter.cur)->epoch;

		if (boundary > earlier && boundary <= later)
			return true;
	}
	return false;
}

/* Boundaries are made on first use: the library may load inside a subtransaction. */
static inline void
begin_change(void)
{
	SubTransactionId subxact = GetCurrentSubTransactionId();
	Savepoint *savepoint;

	if (unlikely(closed))
		ereport(ERROR, errcode(ERRCODE_INVALID_TRANSACTION_STATE),
				errmsg("cannot change a counter while the transaction is committing"));
	overtake_cursors();
	if (subxact == (savepoints != NULL ? savepoints->subxact : TopSubTransactionId))
		return;

	savepoint = MemoryContextAlloc(TopTransactionContext, sizeof(Savepoint));
	savepoint->subxact = subxact;
	savepoint->epoch = ++epoch;
	savepoint->outer = savepoints;
	savepoints = savepoint;
}

static PendingStore *
create_store(CounterTable *table)
{
	PendingStore *store = store_create(table, TopTransactionContext);
	MemoryContext caller = MemoryContextSwitchTo(TopTransactionContext);
	StoreEntry *entry;
	bool found;

	store->created = epoch;
	stores = lappend(stores, store);
	MemoryContextSwitchTo(caller);

	entry = hash_search(stores_by_table, &table->relid, HASH_ENTER, &found);
	store->replaces = found ? entry->store : NULL;
	entry->store = store;
	return last_used = store;
}

/* The table's last store, discarded or not, or NULL */
static inline PendingStore *
newest_store(Oid relid)
{
	StoreEntry *entry;

	if (last_used != NULL && last_used->table->relid == relid)
		return last_used;
	if (stores == NIL)
		return NULL;
	entry = hash_search(stores_by_table, &relid, HASH_FIND, NULL);
	return last_used = entry != NULL ? entry->store : NULL;
}

/* The table's store as a snapshot sees it, or without one as it is now.  NULL if it has none. */
PendingStore *
pending_store(CounterTable *table, const PendingSnapshot *snapshot)
{
	uint64 before = snapshot != NULL ? snapshot->epoch : EPOCH_NEVER;
	PendingStore *store = newest_store(table->relid);

	if (snapshot != NULL && before == EPOCH_NEVER)
		return snapshot->own;
	while (store != NULL && store->created >= before)
		store = store->replaces;
	if (store == NULL || store->discarded < before)
		return NULL;
	check_same_layout(store->table, table);
	store->table = table;
	return store;
}

/* The role that the table's storage last checked, if it checks any */
Oid
pending_added_by(const PendingStore *store)
{
	return store->added_by;
}

void
spill_all_trees(void)
{
	ListCell *cell;
	ListCell *index;

	foreach(cell, stores)
	{
		PendingStore *store = lfirst(cell);

		if (store != pinned)
			tree_spill(store);
		foreach(index, store->key_indexes)
			if (((KeyIndex *) lfirst(index))->keys != NULL)
				tree_spill(((KeyIndex *) lfirst(index))->keys);
	}
}

/* Before work that fills some stores while others cannot spill.  No scan may be open. */
void
pending_make_room(void)
{
	if (trees_exceed(50))
		spill_all_trees();
}

/* Call it with NULL afterwards, after an error too. */
void
pending_pin(const PendingStore *store)
{
	if (store != NULL)
		pending_make_room();
	pinned = store;
}

static inline PendingStore *
store_for_change(CounterTable *table)
{
	PendingStore *store;

	Assert(!table->partitioned);
	begin_change();
	if (unlikely(trees_exceed(100)))
		spill_all_trees();
	store = pending_store(table, NULL);
	return store != NULL ? store : create_store(table);
}

static inline Entry *
find_entry(PendingStore *store, const NullableDatum *key)
{
	Entry *entry = tree_find(store, key);

	if (entry != NULL)
		return entry;
	key_indexes_add(store, key);
	return tree_insert(store, key);
}

static inline void
free_values(const CounterTable *table, Version *version)
{
	for (int i = 0; version->has_delta && i < table->nvalues; i++)
		if (!table->columns[table->nkeys + i].byval && !version->values[i].isnull)
			pfree(DatumGetPointer(version->values[i].value));
	version->has_delta = false;
}

/* Removes the version that *link points to from its entry. */
static void
remove_version(const CounterTable *table, Version **link)
{
	Version *version = *link;

	*link = version->older;
	dlist_delete(&version->by_epoch);
	free_values(table, version);
	pfree(version);
}

/* The entry's version to overwrite, without a delta. */
static inline Version *
blank_version(PendingStore *store, Entry *entry)
{
	Version *previous = entry->newest;
	Version *version;

	if (previous != NULL && !boundary_between(previous->epoch, epoch))
	{
		free_values(store->table, previous);
		return previous;
	}

	version = MemoryContextAlloc(store->tree_context, version_size(store->table));
	version->older = previous;
	version->entry = entry;
	version->epoch = epoch;
	version->erased_by = previous != NULL ? previous->erased_by : InvalidCommandId;
	version->has_delta = false;
	dlist_push_tail(&store->versions, &version->by_epoch);
	entry->newest = version;

	while (previous != NULL && previous->older != NULL &&
		   !boundary_between(previous->older->epoch, previous->epoch))
		remove_version(store->table, &previous->older);
	tree_account(store);
	return version;
}

/* May leave garbage in the caller's context. */
void
store_add(PendingStore *store, const NullableDatum *row)
{
	const CounterTable *table = store->table;
	Entry *entry = find_entry(store, row);
	NullableDatum *values = store->scratch + table->nkeys;
	bool copied = false;
	Version *version;

	if (entry->newest != NULL && entry->newest->has_delta)
	{
		for (int i = 0; i < table->nvalues; i++)
			values[i] = entry->newest->values[i];
		row_merge(table, store->scratch, row);
	}
	else
		memcpy(values, row + table->nkeys, table->nvalues * sizeof(NullableDatum));

	for (int i = 0; i < table->nvalues; i++)
		if (!table->columns[table->nkeys + i].byval)
		{
			MemoryContext caller = MemoryContextSwitchTo(store->tree_context);

			values[i] = value_copy(&table->columns[table->nkeys + i], values[i]);
			MemoryContextSwitchTo(caller);
			copied = true;
		}

	version = blank_version(store, entry);
	for (int i = 0; i < table->nvalues; i++)
		version->values[i] = values[i];
	version->has_delta = true;
	if (copied)
		tree_account(store);
}

/* Merges a row into the deltas of a leaf table, like store_add. */
void
pending_add(CounterTable *table, const NullableDatum *row)
{
	PendingStore *store = store_for_change(table);

	store_add(store, row);
	if (unlikely(table->storage->check_caller != NULL))
		store->added_by = GetUserId();
}

/* Forgets a key's delta, and remembers which command did it. */
void
pending_erase(CounterTable *table, const NullableDatum *key, CommandId command)
{
	PendingStore *store = store_for_change(table);

	blank_version(store, find_entry(store, key))->erased_by = command;
}

/* Forgets a table's deltas, until the current subtransaction is rolled back. */
void
pending_discard(Oid relid)
{
	PendingStore *store = newest_store(relid);

	if (store == NULL || store->discarded != EPOCH_NEVER)
		return;
	Assert(!inside_counter());
	if (!closed)
		begin_change();
	store->discarded = epoch;
	if (savepoints == NULL && dlist_is_empty(&snapshots))
		tree_empty(store);
}

/* The OIDs of the tables with pending deltas */
List *
pending_tables(void)
{
	List *relids = NIL;
	ListCell *cell;

	foreach(cell, stores)
	{
		PendingStore *store = lfirst(cell);

		if (store->discarded == EPOCH_NEVER)
			relids = lappend_oid(relids, store->table->relid);
	}
	return relids;
}

/* With those whose deltas an older snapshot may still see */
List *
ever_pending_tables(void)
{
	List *relids = NIL;
	ListCell *cell;

	foreach(cell, stores)
		if (((PendingStore *) lfirst(cell))->replaces == NULL)
			relids = lappend_oid(relids, ((PendingStore *) lfirst(cell))->table->relid);
	return relids;
}

/* Can any pending key hold a value of the composite type with this pg_class entry? */
bool
pending_keys_hold(Oid row_type)
{
	ListCell *cell;

	foreach(cell, stores)
	{
		const PendingStore *store = lfirst(cell);

		for (int i = 0; store->discarded == EPOCH_NEVER && i < store->table->nkeys; i++)
			if (list_member_oid(add_row_types(NIL, store->table->columns[i].type),
								row_type))
				return true;
	}
	return false;
}

/* Refuses further changes, which nothing would write any more. */
void
pending_close(void)
{
	closed = true;
}

static void
release_snapshot(void *arg)
{
	dlist_delete(&((PendingSnapshot *) arg)->link);
}

/* The snapshot of the query that is starting, which is known by its es_query_cxt */
const PendingSnapshot *
pending_snapshot_for(MemoryContext query)
{
	const PendingSnapshot *taken = pending_snapshot_of(query);
	PendingSnapshot *snapshot;

	if (taken != NULL)
		return taken;
	snapshot = MemoryContextAlloc(query, sizeof(PendingSnapshot));
	snapshot->epoch = ++epoch;
	snapshot->query = query;
	snapshot->release.func = release_snapshot;
	snapshot->release.arg = snapshot;
	MemoryContextRegisterResetCallback(query, &snapshot->release);
	dlist_push_head(&snapshots, &snapshot->link);
	return snapshot;
}

/* The same for the current memory context, but NULL if nothing was ever pending for the table */
const PendingSnapshot *
pending_snapshot(Oid relid)
{
	return newest_store(relid) != NULL ? pending_snapshot_for(CurrentMemoryContext)
									   : NULL;
}

/* One from before every store */
const PendingSnapshot *
pending_snapshot_of_nothing(void)
{
	static const PendingSnapshot first = {.epoch = 0};

	return &first;
}

/* The innermost subtransaction whose rollback would change any table's deltas */
SubTransactionId
pending_changed_in(void)
{
	return savepoints != NULL ? savepoints->subxact : TopSubTransactionId;
}

/* The one that a running query took.  NULL if it saw no pending delta. */
const PendingSnapshot *
pending_snapshot_of(MemoryContext query)
{
	dlist_iter iter;

	dlist_foreach(iter, &snapshots)
		if (dlist_container(PendingSnapshot, link, iter.cur)->query == query)
			return dlist_container(PendingSnapshot, link, iter.cur);
	return NULL;
}

static void
drop_newest_store(void)
{
	PendingStore *store = llast(stores);
	StoreEntry *entry =
		hash_search(stores_by_table, &store->table->relid,
					store->replaces != NULL ? HASH_FIND : HASH_REMOVE, NULL);

	if (store->replaces != NULL)
		entry->store = store->replaces;
	stores = list_delete_last(stores);
	last_used = NULL;
	store_destroy(store);
}

static void
roll_back_store(PendingStore *store, uint64 boundary)
{
	if (store->discarded >= boundary)
		store->discarded = EPOCH_NEVER;
	for (int i = list_length(store->runs) - 1; i >= 0; i--)
	{
		Run *run = list_nth(store->runs, i);

		if (run->written < boundary)
			break;
		run->void_from = Min(run->void_from, boundary);
	}
	while (!dlist_is_empty(&store->versions))
	{
		Version *version = dlist_tail_element(Version, by_epoch, &store->versions);

		if (version->epoch < boundary)
			break;
		Assert(version == version->entry->newest);
		remove_version(store->table, &version->entry->newest);
	}
}

void
pending_at_subxact_end(bool committed, SubTransactionId subxact,
					   SubTransactionId parent)
{
	Savepoint *savepoint = savepoints;
	ListCell *cell;

	if (savepoint == NULL || savepoint->subxact != subxact)
		return;

	if (!committed)
	{
		while (stores != NIL &&
			   ((PendingStore *) llast(stores))->created >= savepoint->epoch)
			drop_newest_store();
		foreach(cell, stores)
			roll_back_store(lfirst(cell), savepoint->epoch);
	}
	else if (parent != (savepoint->outer != NULL ? savepoint->outer->subxact
												 : TopSubTransactionId))
	{
		/* The parent had changed nothing before, so this boundary is its own. */
		savepoint->subxact = parent;
		return;
	}
	savepoints = savepoint->outer;
	pfree(savepoint);
}

void
pending_at_xact_end(void)
{
	while (stores != NIL)
		drop_newest_store();
	private_deltas_at_xact_end();
	Assert(!trees_exceed(0));
	spill_close_file();
	savepoints = NULL;
	closed = false;
}

void
pending_init(void)
{
	HASHCTL control = {.keysize = sizeof(Oid), .entrysize = sizeof(StoreEntry)};

	stores_by_table =
		hash_create("sharded_counter stores", 16, &control, HASH_ELEM | HASH_BLOBS);
}
