/*
 * protect.c
 *		Counts that cannot be recomputed go only when somebody names them.
 *
 * A drop that names a bucket table, or what contains it, is PostgreSQL's business.  One
 * that reaches only the view leaves the table to us (events.c), and is refused here if
 * the counts could not be had again.
 *
 * By then the view has gone.  But a table's link goes before the view's rule does, so
 * that is when we note what the view said.
 */
#include "postgres.h"

#include "catalog/pg_trigger.h"
#include "commands/trigger.h"
#include "storage/lmgr.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"

#include "ddl/ddl.h"
#include "table/buckets.h"
#include "table/kind.h"
#include "table/storage.h"
#include "write/pending.h"

/* A table that has lost its link, and whose counts cannot be recomputed */
typedef struct Unlinked
{
	Oid table;
	bool is_sharded_table;
	char view[FLEXIBLE_ARRAY_MEMBER]; /* quoted and qualified */
} Unlinked;

/* In TopMemoryContext.  An entry lasts until its table goes, or loses its link again. */
static List *irreplaceable;

static Unlinked *
find_unlinked(Oid table)
{
	ListCell *cell;

	foreach(cell, irreplaceable)
		if (((Unlinked *) lfirst(cell))->table == table)
			return lfirst(cell);
	return NULL;
}

void
forget_unlinked(Oid table)
{
	Unlinked *unlinked = find_unlinked(table);

	if (unlinked == NULL)
		return;
	irreplaceable = list_delete_ptr(irreplaceable, unlinked);
	pfree(unlinked);
}

/* For a table that is about to lose its link, while its view can still be read */
static void
note_unlinked(Oid table)
{
	char *link = NULL;
	Oid view = linked_view(table, &link);
	const CounterKind *kind = OidIsValid(view) ? kind_of_counter(view, link) : NULL;
	Unlinked *unlinked;
	MemoryContext caller;
	char *name;

	forget_unlinked(table);
	if (kind == NULL || get_rel_relispartition(table) ||
		(kind->can_recompute != NULL && kind->can_recompute(view)))
		return;
	name = qualified_name(view);
	caller = MemoryContextSwitchTo(TopMemoryContext);
	unlinked = palloc(offsetof(Unlinked, view) + strlen(name) + 1);
	unlinked->table = table;
	unlinked->is_sharded_table = kind->is_sharded_table;
	memcpy(unlinked->view, name, strlen(name) + 1);
	irreplaceable = lappend(irreplaceable, unlinked);
	MemoryContextSwitchTo(caller);
}

/* Not for a trigger that we drop ourselves. */
void
before_trigger_drop(Oid trigger)
{
	ListCell *cell;

	foreach(cell,
			catalog_oids(TriggerRelationId, TriggerOidIndexId, Anum_pg_trigger_oid,
						 trigger, Anum_pg_trigger_tgrelid, NULL))
		if (get_trigger_oid(lfirst_oid(cell), LINK_TRIGGER, true) == trigger)
			note_unlinked(lfirst_oid(cell));
}

/* The drop is about to take these locks anyway. */
static bool
holds_counts(Oid root)
{
	ListCell *cell;

	if (is_distributed(root))
		return true;
	LockRelationOid(root, AccessExclusiveLock);
	foreach(cell, leaf_tables(root, AccessExclusiveLock))
		if (list_member_oid(pending_tables(), lfirst_oid(cell)) ||
			count_rows_up_to(lfirst_oid(cell), GetLatestSnapshot(), 1) > 0)
			return true;
	return false;
}

/* For a table that would be dropped only because its view has been */
void
refuse_losing_counts(Oid table)
{
	const Unlinked *unlinked = find_unlinked(table);

	if (unlinked == NULL || !holds_counts(table))
		return;
	ereport(
		ERROR, errcode(ERRCODE_DEPENDENT_OBJECTS_STILL_EXIST),
		errmsg("cannot drop view %s because its counts would be lost", unlinked->view),
		errdetail("Table %s holds counts that cannot be recomputed.",
				  qualified_name(table)),
		unlinked->is_sharded_table
			? errhint("To drop the counts too, run: DROP TABLE %s CASCADE;",
					  qualified_name(table))
			: errhint("To drop the counts too, run: SELECT %s.sc_untrack(%s);",
					  extension_prefix(), quote_literal_cstr(unlinked->view)));
}
