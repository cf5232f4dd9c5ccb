/*
 * storage.c
 *		Finding the storage that keeps a table's rows.
 */
#include "postgres.h"

#include "utils/lsyscache.h"
#include "utils/memutils.h"

#include "table/storage.h"

List *storages;

/* The last one must hold every table that the others do not. */
void
register_storage(const Storage *storage)
{
	MemoryContext caller = MemoryContextSwitchTo(TopMemoryContext);

	storages = lappend(storages, unconstify(Storage *, storage));
	MemoryContextSwitchTo(caller);
}

const Storage *
storage_of(Oid relid)
{
	ListCell *cell;

	foreach(cell, storages)
		if (((const Storage *) lfirst(cell))->holds(relid))
			return lfirst(cell);
	elog(ERROR, "no storage holds relation %u", relid);
}

/* For an operation that needs the rows to be on this server */
void
refuse_distributed(const CounterTable *table, const char *what)
{
	if (unlikely(table_is_distributed(table)))
		ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
				errmsg("%s is not supported for distributed counter \"%s\"", what,
					   get_rel_name(table->view)),
				errdetail("%s keeps the rows of %s in shards.",
						  table->storage->remote_system, table->name));
}
