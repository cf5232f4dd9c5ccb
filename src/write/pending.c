/*
 * pending.c
 *		This transaction's increments that are not yet written.
 *
 * Each leaf table has a store: a tree of keys in index order, each with its
 * merged delta.  When the trees outgrow maintenance_work_mem they move to a
 * temporary file as sorted runs, and start again empty.
 *
 * Savepoints and open scans need the store as it was.  Each marks a boundary
 * by starting a new epoch.  A change to a key overwrites its newest version
 * unless a boundary lies after that version; then it adds one, and drops
 * older versions that no boundary needs.  So a key costs one version for each
 * open savepoint or scan that saw it differently, however often it changes.
 * A rollback removes the versions from its boundary on.
 *
 * A change that raises an error leaves the store as it was.
 */
#include "postgres.h"

#include "access/xact.h"
#include "miscadmin.h"
#include "utils/hsearch.h"
#include "utils/memutils.h"

#include "table/merge.h"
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
static Size tree_bytes;
static bool closed;

/* Is there a boundary that needs the version of one epoch, given one of a later? */
static bool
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
	if (subxact == (savepoints != NULL ? savepoints->subxact : TopSubTransactionId))
		return;

	savepoint = MemoryContextAlloc(TopTransactionContext, sizeof(Savepoint));
	savepoint->subxact = subxact;
	savepoint->epoch = ++epoch;
	savepoint->outer = savepoints;
	savepoints = savepoint;
}

static int
compare_entries(const RBTNode *a, const RBTNode *b, void *arg)
{
	const CounterTable *table = ((PendingStore *) arg)->table;
	Entry *entry = (Entry *) b;
	Seek *seek = (Seek *) a;

	if (likely(seek->probe.key != NULL))
		return key_compare(table, seek->probe.key, entry->key);

	/* A seek never matches, so the search runs on to the leftmost candidate. */
	if (compare_with_prefix(table, entry->key, seek->prefix) < 0)
		return 1;
	seek->found = entry;
	return -1;
}

static void
combine_entries(RBTNode *existing, const RBTNode *added, void *arg)
{
	elog(ERROR, "key is already pending");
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

	store->tree = rbt_create(sizeof(Entry), compare_entries, combine_entries,
							 allocate_entry, NULL, store);
	dlist_init(&store->versions);
	MemoryContextSwitchTo(caller);
}

static void
account_for_tree(PendingStore *store)
{
	Size bytes =
		MemoryContextMemAllocated(store->tree_context, false) - ALLOCSET_SMALL_INITSIZE;

	tree_bytes += bytes - store->tree_bytes;
	store->tree_bytes = bytes;
}

static PendingStore *
create_store(CounterTable *table)
{
	MemoryContext context = AllocSetContextCreate(
		TopTransactionContext, "sharded_counter pending", ALLOCSET_SMALL_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(context);
	PendingStore *store = palloc0(sizeof(PendingStore));
	StoreEntry *entry;
	bool found;

	store->table = table;
	store->created = epoch;
	store->discarded = EPOCH_NEVER;
	store->context = context;
	store->scratch = row_alloc(table);
	store->tree_context =
		AllocSetContextCreate(context, "sharded_counter deltas", ALLOCSET_SMALL_MINSIZE,
							  ALLOCSET_SMALL_INITSIZE, (Size) 256 * 1024);
	start_tree(store);

	MemoryContextSwitchTo(TopTransactionContext);
	stores = lappend(stores, store);
	MemoryContextSwitchTo(caller);

	entry = hash_search(stores_by_table, &table->relid, HASH_ENTER, &found);
	store->replaces = found ? entry->store : NULL;
	entry->store = store;
	return store;
}

/* NULL if nothing is pending for the table */
PendingStore *
pending_store(Oid relid)
{
	StoreEntry *entry;

	if (last_used != NULL && last_used->table->relid == relid)
		return last_used;
	if (stores == NIL)
		return NULL;
	entry = hash_search(stores_by_table, &relid, HASH_FIND, NULL);
	if (entry == NULL || entry->store->discarded != EPOCH_NEVER)
		return NULL;
	return last_used = entry->store;
}

static void
empty_tree(PendingStore *store)
{
	MemoryContextReset(store->tree_context);
	start_tree(store);
	account_for_tree(store);
}

static void
spill_trees(void)
{
	ListCell *cell;

	foreach(cell, stores)
	{
		PendingStore *store = lfirst(cell);
		MemoryContext caller = MemoryContextSwitchTo(store->context);

		if (!dlist_is_empty(&store->versions))
			store->runs = lappend(store->runs, spill_write_run(store));
		MemoryContextSwitchTo(caller);
		empty_tree(store);
	}
}

static inline PendingStore *
store_for_change(CounterTable *table)
{
	PendingStore *store;

	begin_change();
	if (unlikely(tree_bytes > (Size) maintenance_work_mem * 1024))
		spill_trees();
	store = pending_store(table->relid);
	if (store == NULL)
		return create_store(table);

	/* ALTER TABLE writes the deltas first, so this takes a change behind our back. */
	if (unlikely(store->table->ncolumns != table->ncolumns))
		elog(ERROR, "columns of %s changed while it had pending increments",
			 table->name);
	return store;
}

static inline Entry *
find_entry(PendingStore *store, const NullableDatum *key)
{
	Entry probe = {.key = unconstify(NullableDatum *, key)};
	Entry *entry = (Entry *) rbt_find(store->tree, &probe.node);
	MemoryContext caller;
	bool is_new;

	if (entry != NULL)
		return entry;

	caller = MemoryContextSwitchTo(store->tree_context);
	probe.key = palloc(store->table->nkeys * sizeof(NullableDatum));
	row_copy(store->table, probe.key, key, store->table->nkeys);
	MemoryContextSwitchTo(caller);
	return (Entry *) rbt_insert(store->tree, &probe.node, &is_new);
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
	account_for_tree(store);
	return version;
}

/* Merges a row into the deltas of a leaf table.  May leave garbage in the caller's context. */
void
pending_add(CounterTable *table, const NullableDatum *row)
{
	PendingStore *store = store_for_change(table);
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
		account_for_tree(store);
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
	PendingStore *store = pending_store(relid);

	if (store == NULL)
		return;
	if (!closed)
		begin_change();
	store->discarded = epoch;
	last_used = NULL;
	if (savepoints == NULL && dlist_is_empty(&snapshots))
		empty_tree(store);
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

/* Lasts as long as the current memory context.  NULL if nothing is pending. */
PendingSnapshot *
pending_snapshot(Oid relid, CommandId command)
{
	PendingStore *store = pending_store(relid);
	PendingSnapshot *snapshot;

	if (store == NULL)
		return NULL;
	snapshot = palloc(sizeof(PendingSnapshot));
	snapshot->store = store;
	snapshot->epoch = ++epoch;
	snapshot->command = command;
	snapshot->release.func = release_snapshot;
	snapshot->release.arg = snapshot;
	MemoryContextRegisterResetCallback(CurrentMemoryContext, &snapshot->release);
	dlist_push_head(&snapshots, &snapshot->link);
	return snapshot;
}

/* The one that a running query took.  NULL if all that is pending came later. */
const PendingSnapshot *
pending_snapshot_of(Oid relid, CommandId command)
{
	PendingStore *store = pending_store(relid);
	dlist_iter iter;

	dlist_foreach(iter, &snapshots)
	{
		PendingSnapshot *snapshot = dlist_container(PendingSnapshot, link, iter.cur);

		if (snapshot->store == store && snapshot->command == command)
			return snapshot;
	}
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
	tree_bytes -= store->tree_bytes;
	last_used = NULL;
	MemoryContextDelete(store->context);
}

static void
roll_back_store(PendingStore *store, uint64 boundary)
{
	ListCell *cell;

	if (store->discarded >= boundary)
		store->discarded = EPOCH_NEVER;
	foreach(cell, store->runs)
		((Run *) lfirst(cell))->void_from =
			Min(((Run *) lfirst(cell))->void_from, boundary);
	while (!dlist_is_empty(&store->versions))
	{
		Version *version = dlist_tail_element(Version, by_epoch, &store->versions);

		if (version->epoch < boundary)
			break;
		remove_version(store->table, &version->entry->newest);
	}
}

static void
at_subxact_end(SubXactEvent event, SubTransactionId subxact, SubTransactionId parent,
			   void *arg)
{
	Savepoint *savepoint = savepoints;
	ListCell *cell;

	if (savepoint == NULL || savepoint->subxact != subxact)
		return;

	if (event == SUBXACT_EVENT_ABORT_SUB)
	{
		while (stores != NIL &&
			   ((PendingStore *) llast(stores))->created >= savepoint->epoch)
			drop_newest_store();
		foreach(cell, stores)
			roll_back_store(lfirst(cell), savepoint->epoch);
	}
	else if (event != SUBXACT_EVENT_COMMIT_SUB)
		return;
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

static void
at_xact_end(XactEvent event, void *arg)
{
	if (event != XACT_EVENT_COMMIT && event != XACT_EVENT_ABORT &&
		event != XACT_EVENT_PREPARE)
		return;
	while (stores != NIL)
		drop_newest_store();
	spill_close_file();
	savepoints = NULL;
	closed = false;
}

/* Callbacks run newest first: call this after table_cache_init, as stores point to tables. */
void
pending_init(void)
{
	HASHCTL control = {.keysize = sizeof(Oid), .entrysize = sizeof(StoreEntry)};

	stores_by_table =
		hash_create("sharded_counter stores", 16, &control, HASH_ELEM | HASH_BLOBS);
	RegisterXactCallback(at_xact_end, NULL);
	RegisterSubXactCallback(at_subxact_end, NULL);
}
