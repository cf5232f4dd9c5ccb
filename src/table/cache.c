/*
 * cache.c
 *		This backend's descriptions of bucket tables.
 *
 * An invalidation only marks a description stale.  The next lookup builds a
 * new one, and the old one is freed when the transaction ends, so callers may
 * keep a pointer until then.
 *
 * Locks are taken in the order a query on the view takes them: the view, the
 * bucket table, then its partitions from the top down.
 */
#include "postgres.h"

#include "access/xact.h"
#include "utils/hsearch.h"
#include "utils/inval.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/syscache.h"

#include "table/merge.h"
#include "table/table.h"

/* A root table is entered twice: under its own OID and under its view's. */
typedef struct CacheEntry
{
	Oid relid;
	CounterTable *table;
} CacheEntry;

static HTAB *cache;
static HTAB *watched;	 /* the OIDs that current descriptions may be watching */
static List *all_tables; /* current or stale, each after its root */
static bool any_stale;
static uint64 invalidations;

static void
mark_all_stale(void)
{
	ListCell *cell;

	foreach(cell, all_tables)
	{
		((CounterTable *) lfirst(cell))->stale = true;
		any_stale = true;
	}
}

static void
mark_watchers_stale(Oid relid)
{
	ListCell *cell;

	foreach(cell, all_tables)
	{
		CounterTable *table = lfirst(cell);

		if (list_member_oid(table->watched, relid))
			table->stale = any_stale = true;
	}
}

static void
relation_changed(Datum arg, Oid relid)
{
	CacheEntry *entry;

	invalidations++;
	if (hash_search(watched, &relid, HASH_REMOVE, NULL) != NULL)
		mark_watchers_stale(relid);
	if (!OidIsValid(relid))
		mark_all_stale();
	else if ((entry = hash_search(cache, &relid, HASH_FIND, NULL)) != NULL)
	{
		entry->table->stale = true;
		any_stale = true;
	}
}

static void
catalog_changed(Datum arg, int cacheid, uint32 hashvalue)
{
	invalidations++;
	mark_all_stale();
}

static void
forget(Oid relid, const CounterTable *table)
{
	CacheEntry *entry = hash_search(cache, &relid, HASH_FIND, NULL);

	if (entry != NULL && entry->table == table)
		hash_search(cache, &relid, HASH_REMOVE, NULL);
}

static void
free_table(CounterTable *table)
{
	/* Callers may keep a pointer until the transaction ends. */
	Assert(!IsTransactionState());
	forget(table->relid, table);
	forget(table->view, table);
	for (int i = 0; i < NUM_TABLE_STATEMENTS; i++)
		if (table->plans[i] != NULL)
			SPI_freeplan(table->plans[i]);
	if (table->root == table)
		for (int i = 0; i < table->nvalues; i++)
			merge_rule_release(&table->merges[i]);
	MemoryContextDelete(table->context);
}

/* Is any counter's description at hand, as it is once the transaction has used one? */
bool
any_table_described(void)
{
	return all_tables != NIL;
}

/* When the transaction has ended */
void
free_stale_tables(void)
{
	if (!any_stale)
		return;

	/* Backwards, so that a partition goes before the root it points to. */
	for (int i = list_length(all_tables) - 1; i >= 0; i--)
	{
		CounterTable *table = list_nth(all_tables, i);

		if (!table_is_current(table))
		{
			all_tables = list_delete_nth_cell(all_tables, i);
			free_table(table);
		}
	}
	any_stale = false;
}

void
table_cache_init(void)
{
	HASHCTL control = {.keysize = sizeof(Oid), .entrysize = sizeof(CacheEntry)};

	cache = hash_create("sharded_counter tables", 16, &control, HASH_ELEM | HASH_BLOBS);
	control.entrysize = sizeof(Oid);
	watched = hash_create("sharded_counter watched relations", 16, &control,
						  HASH_ELEM | HASH_BLOBS);
	CacheRegisterRelcacheCallback(relation_changed, 0);
	/* Kept statements name schemas, and depend on the owner's right to use them. */
	CacheRegisterSyscacheCallback(NAMESPACEOID, catalog_changed, 0);
	CacheRegisterSyscacheCallback(AUTHMEMROLEMEM, catalog_changed, 0);
	CacheRegisterSyscacheCallback(AUTHOID, catalog_changed, 0);
	/* Checks and merges are compiled from functions. */
	CacheRegisterSyscacheCallback(PROCOID, catalog_changed, 0);
}

/* Makes a description the one that is found under this OID. */
static void
enter(Oid relid, CounterTable *table)
{
	bool found;
	CacheEntry *entry = hash_search(cache, &relid, HASH_ENTER, &found);

	/* Invalidations no longer reach the description that this one replaces. */
	if (found)
	{
		entry->table->stale = true;
		any_stale = true;
	}
	entry->table = table;
}

/* Makes the description stale when this relation changes.  Call it before reading that. */
void
table_watch(CounterTable *table, Oid relid)
{
	MemoryContext caller = MemoryContextSwitchTo(table->context);

	table->watched = list_append_unique_oid(table->watched, relid);
	MemoryContextSwitchTo(caller);
	(void) hash_search(watched, &relid, HASH_ENTER, NULL);
}

/* By a table's OID or a view's.  Without a lock, it may be out of date. */
CounterTable *
table_if_cached(Oid relid)
{
	CacheEntry *entry = hash_search(cache, &relid, HASH_FIND, NULL);

	return entry != NULL && table_is_current(entry->table) ? entry->table : NULL;
}

/* Reads a new description from the catalogs, and caches it.  NULL if there is none. */
static CounterTable *
build(Oid relid, bool missing_index_ok)
{
	uint64 invalidations_before = invalidations;
	MemoryContext context = AllocSetContextCreate(
		CurrentMemoryContext, "sharded_counter table", ALLOCSET_SMALL_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(context);
	CounterTable *table = palloc0(sizeof(CounterTable));

	table->relid = relid;
	table->context = context;
	if (!describe_table(table, missing_index_ok))
	{
		MemoryContextSwitchTo(caller);
		MemoryContextDelete(context);
		return NULL;
	}

	MemoryContextSwitchTo(CacheMemoryContext);
	all_tables = lappend(all_tables, table);
	MemoryContextSetParent(context, CacheMemoryContext);
	MemoryContextSwitchTo(caller);

	enter(relid, table);
	if (table->root == table)
		enter(table->view, table);

	/*
	 * An invalidation that arrived while we read the catalogs found no entry to
	 * mark.  The caller's locks keep the columns as described, so it may use
	 * this description; the next lookup builds another.
	 */
	if (invalidations != invalidations_before)
		table->stale = any_stale = true;
	return table;
}

static CounterTable *
find_or_build(Oid relid, bool missing_index_ok)
{
	CounterTable *table = table_if_cached(relid);

	return table != NULL && table->relid == relid ? table
												  : build(relid, missing_index_ok);
}

/*
 * Describes a locked relation.  NULL if it is no bucket table, or one that a
 * restore has yet to give its index.
 */
CounterTable *
table_lookup(Oid relid)
{
	CounterTable *table = find_or_build(relid, true);

	return table != NULL && !table->is_shard ? table : NULL;
}

/* Describes a locked relation that has to be a bucket table, or a shard of one. */
CounterTable *
table_get(Oid relid)
{
	CounterTable *table = find_or_build(relid, false);

	if (table == NULL)
		ereport(
			ERROR, errcode(ERRCODE_WRONG_OBJECT_TYPE),
			errmsg("\"%s\" is not the bucket table of a counter", get_rel_name(relid)),
			errhint("If a restore is running, wait for it to finish."));
	return table;
}

/* Locks a counter's view and bucket table.  NULL if there is no such counter. */
CounterTable *
counter_try_open(Oid view, LOCKMODE lockmode)
{
	CounterTable *table;
	Oid relid;

	lock_relation_until_end(view, lockmode);
	table = table_if_cached(view);
	if (table != NULL && table->view != view)
		return NULL;
	relid = table != NULL ? table->relid : bucket_table_of(view);
	if (!OidIsValid(relid))
		return NULL;

	/* A view can name anybody's table, so the table must name the view before we lock it. */
	if (table == NULL && linked_view(relid, NULL) != view)
		return NULL;
	lock_relation_until_end(relid, lockmode);
	if (table == NULL || !table_is_current(table))
		table = find_or_build(relid, false);
	return table != NULL && table->view == view && !table->is_shard ? table : NULL;
}

CounterTable *
counter_open(Oid view, LOCKMODE lockmode)
{
	CounterTable *table = counter_try_open(view, lockmode);
	char *name;

	if (table != NULL)
		return table;

	name = get_rel_name(view);
	if (name == NULL)
		ereport(ERROR, errcode(ERRCODE_UNDEFINED_TABLE),
				errmsg("relation with OID %u does not exist", view));
	ereport(ERROR, errcode(ERRCODE_WRONG_OBJECT_TYPE),
			errmsg("\"%s\" is not a counter", name),
			errhint("The view sc_status lists the counters."));
}

/* For an expression that is kept compiled, with the descriptors of those types in it */
void
table_watch_row_types(CounterTable *table, Node *expression)
{
	ListCell *cell;

	foreach(cell, row_types_in(expression))
		table_watch(table, lfirst_oid(cell));
}
