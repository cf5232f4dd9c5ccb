/*
 * read.c
 *		Letting a query on a distributed counter see its transaction's deltas.
 *
 * Workers have no pending deltas to merge, so they are written first.
 *
 * Snapshot rules: a worker takes a snapshot of its own, but a shard on this
 * server is read under the query's, which is older than those writes.  If no
 * other change has come since that snapshot, we move it past them.  If one has,
 * the writes go over a connection, which Citus then uses for the read too.
 */
#include "postgres.h"

#include "access/xact.h"
#include "executor/executor.h"
#include "utils/guc.h"

#include "citus/citus.h"
#include "write/pending.h"
#include "write/write.h"

static ExecutorStart_hook_type next_executor_start_hook;

static bool
reads_table(const PlannedStmt *statement, Oid root)
{
	ListCell *cell;

	foreach(cell, statement->rtable)
	{
		RangeTblEntry *entry = lfirst(cell);

		if (entry->rtekind == RTE_RELATION && is_or_is_under(entry->relid, root))
			return true;
	}
	return false;
}

static void
flush_for_query(Oid relid, Snapshot snapshot)
{
	int guc_level = NewGUCNestLevel();
	bool can_advance;

	CommandCounterIncrement();
	can_advance = snapshot->curcid == GetCurrentCommandId(false);
	if (!can_advance)
		(void) set_config_option("citus.enable_local_execution", "off", PGC_USERSET,
								 PGC_S_SESSION, GUC_ACTION_SAVE, true, 0, false);
	flush_table(relid);
	if (can_advance)
		snapshot->curcid = GetCurrentCommandId(false);
	AtEOXact_GUC(false, guc_level);
}

static void
before_execution(QueryDesc *query, int flags)
{
	ListCell *cell;

	if (!(flags & EXEC_FLAG_EXPLAIN_ONLY) && !remote_statement_is_running())
		foreach(cell, pending_tables())
		{
			CounterTable *table = table_get(lfirst_oid(cell));

			if (table->storage == &citus_storage &&
				reads_table(query->plannedstmt, table->root->relid))
				flush_for_query(table->relid, query->snapshot);
		}
	next_executor_start_hook(query, flags);
}

/* Citus has to be loaded first, so without it queries need not pay for this. */
void
remote_read_init(void)
{
	if (GetConfigOption("citus.version", true, false) == NULL)
		return;
	next_executor_start_hook =
		ExecutorStart_hook != NULL ? ExecutorStart_hook : standard_ExecutorStart;
	ExecutorStart_hook = before_execution;
}
