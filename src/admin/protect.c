/*
 * protect.c
 *		sharded_counter.protect_drops.
 *
 * However a counter is dropped, the link on each of its tables goes before the table
 * does.  That is the last moment at which we can tell what the table was.
 */
#include "postgres.h"

#include "access/table.h"
#include "access/tableam.h"
#include "catalog/namespace.h"
#include "catalog/pg_trigger.h"
#include "commands/trigger.h"
#include "utils/guc.h"
#include "utils/lsyscache.h"
#include "utils/snapmgr.h"

#include "admin/admin.h"
#include "table/kind.h"
#include "table/storage.h"
#include "write/pending.h"

static bool protect_drops;

/* The drop is about to take this lock anyway. */
static bool
holds_counts(Oid relid)
{
	Relation rel = table_open(relid, AccessExclusiveLock);
	bool found = is_distributed(relid) || list_member_oid(pending_tables(), relid);

	if (!found && rel->rd_rel->relkind == RELKIND_RELATION)
	{
		Snapshot snapshot = RegisterSnapshot(GetLatestSnapshot());
		TupleTableSlot *slot = table_slot_create(rel, NULL);
		TableScanDesc scan = table_beginscan(rel, snapshot, 0, NULL);

		found = table_scan_getnextslot(scan, ForwardScanDirection, slot);
		table_endscan(scan);
		ExecDropSingleTupleTableSlot(slot);
		UnregisterSnapshot(snapshot);
	}
	table_close(rel, NoLock);
	return found;
}

static void
refuse_unlinking(Oid relid)
{
	char *link = NULL;
	Oid view = linked_view(relid, &link);
	const CounterKind *kind = OidIsValid(view) ? find_kind(link) : NULL;

	if (kind != NULL && !(kind->can_recompute != NULL && kind->can_recompute(view)) &&
		holds_counts(relid))
		ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				errmsg("cannot drop the counts of \"%s\" while %s is on",
					   get_rel_name(view), "sharded_counter.protect_drops"),
				errdetail("Table \"%s\" holds counts that cannot be recomputed.",
						  get_rel_name(relid)),
				errhint("If you mean to lose them, first run: "
						"SET sharded_counter.protect_drops = off;"));
}

/*
 * A restore with --clean goes on after an error, and would add the dump's counts to
 * those that it could not drop.  Some schema tools turn off check_function_bodies too,
 * but only a dump also empties the search path.
 */
static bool
is_restoring(void)
{
	return !check_function_bodies && namespace_search_path[0] == '\0';
}

/* Not for a trigger that we drop ourselves, to keep its table. */
void
before_trigger_drop(Oid trigger)
{
	ListCell *cell;

	if (!protect_drops || is_restoring())
		return;
	foreach(cell,
			catalog_oids(TriggerRelationId, TriggerOidIndexId, Anum_pg_trigger_oid,
						 trigger, Anum_pg_trigger_tgrelid, NULL))
		if (get_trigger_oid(lfirst_oid(cell), LINK_TRIGGER, true) == trigger)
			refuse_unlinking(lfirst_oid(cell));
}

void
protect_init(void)
{
	DefineCustomBoolVariable(
		"sharded_counter.protect_drops",
		"Refuses a drop that would destroy counts which cannot be recomputed.", NULL,
		&protect_drops, false, PGC_USERSET, SETTING_FLAGS, NULL, NULL, NULL);
}
