/*
 * compact.c
 *		The procedure sc_compact: which tables to compact, and packing a partition.
 */
#include "postgres.h"

#include "storage/lmgr.h"
#include "utils/builtins.h"
#include "utils/guc.h"
#include "utils/lsyscache.h"
#include "utils/snapmgr.h"

#include "remove/remove.h"
#include "support/pinning.h"
#include "support/procedure.h"
#include "support/role.h"
#include "support/sql.h"
#include "table/privileges.h"
#include "table/storage.h"

PG_FUNCTION_INFO_V1(sc_compact);

/* The views of all counters that the caller may compact */
static List *
permitted_counters(void)
{
	static SPIPlanPtr plan;
	int guc_level = pin_session_settings();
	List *views;

	PushActiveSnapshot(GetTransactionSnapshot());
	spi_read_kept(&plan,
				  "SELECT DISTINCT tgconstrrelid FROM pg_trigger"
				  " WHERE tgname = '" LINK_TRIGGER "' AND tgparentid = 0"
				  " AND has_table_privilege(tgconstrrelid, 'DELETE') ORDER BY 1");
	views = spi_oids();
	PopActiveSnapshot();
	AtEOXact_GUC(false, guc_level);
	return views;
}

/* Locks the counter that a view, a bucket table or a partition of one stands for. */
static Oid
permitted_counter(Oid relid)
{
	Oid view = linked_view(relid, NULL);

	if (!OidIsValid(view))
		view = relid;
	if (get_rel_relkind(view) == RELKIND_VIEW)
		counter_check_privilege(view, ACL_DELETE);
	return counter_open(view, AccessShareLock)->view;
}

static void
compact_leaves(Oid view, Oid top, CompactMode mode, Progress *progress)
{
	ListCell *cell;

	foreach(cell, leaf_tables(top, NoLock))
		compact_table(view, lfirst_oid(cell), mode, progress);
}

/* Rewrites a partition in key order, under the exclusive lock that CLUSTER takes. */
static void
pack(Oid view, Oid leaf)
{
	CounterTable *table;
	SavedRole saved;

	(void) counter_open(view, AccessShareLock);
	LockRelationOid(leaf, AccessExclusiveLock);
	table = table_get(leaf);
	refuse_distributed(table, "packing");
	if (table->view != view)
		report_redefined(table);
	become_owner_for_ddl(table->owner, &saved);
	spi_run("CLUSTER %s USING %s", qualified_name(leaf),
			quote_identifier(get_rel_name(table->index)));
	restore_role(&saved);
}

/* A counter or a partition.  A leaf partition that is named is packed too. */
static void
compact_one(Oid relid, CompactMode mode, Progress *progress)
{
	Oid view = permitted_counter(relid);
	bool is_partition = get_rel_relispartition(relid);
	bool is_leaf = get_rel_relkind(relid) == RELKIND_RELATION;

	compact_leaves(view, is_partition ? relid : bucket_table_of(view), mode, progress);
	if (is_partition && is_leaf)
		pack(view, relid);
}

/* A broken counter gets a warning, and does not stop the others. */
static void
compact_all(CompactMode mode, Progress *progress)
{
	ListCell *cell;

	foreach(cell, permitted_counters())
	{
		Oid view = lfirst_oid(cell);
		const char *fault = counter_fault(view);
		CounterTable *root;

		if (fault != NULL)
			ereport(WARNING, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
					errmsg("skipping broken counter \"%s\": %s", get_rel_name(view),
						   fault));
		else if ((root = counter_try_open(view, AccessShareLock)) != NULL)
			compact_leaves(root->view, root->relid, mode, progress);
	}
}

Datum
sc_compact(PG_FUNCTION_ARGS)
{
	Progress progress;
	CompactMode mode;

	check_can_write("sc_compact()");
	progress_start(&progress);
	mode = connect_procedure(fcinfo) ? COMPACT_COMMITTING : COMPACT_IN_TRANSACTION;
	if (PG_ARGISNULL(0))
		compact_all(mode, &progress);
	else
		compact_one(PG_GETARG_OID(0), mode, &progress);
	finish_procedure(mode == COMPACT_COMMITTING);
	PG_RETURN_VOID();
}
