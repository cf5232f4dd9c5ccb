/*
 * foreign.c
 *		Writing the deltas before any foreign server commits.
 *
 * postgres_fdw registers a callback at its first use in a session, and commits
 * its remote transactions there.  Were that to run before ours, an error in our
 * write would leave the remote half committed.  So after any statement that may
 * have used a foreign table, we move ahead of it (callbacks.c).
 *
 * A user's function can use a foreign table during our write.  If that is its
 * wrapper's first use, the new callback misses the pre-commit event, and
 * postgres_fdw then fails after the commit record, which is a PANIC.  So at
 * commit only wrappers that we have seen at work are let through, and the rest
 * are stopped before they are planned or started.
 */
#include "postgres.h"

#include "catalog/namespace.h"
#include "catalog/pg_class.h"
#include "catalog/pg_inherits.h"
#include "executor/executor.h"
#include "foreign/fdwapi.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/plancat.h"
#include "tcop/utility.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"

#include "transaction/transaction.h"

static get_relation_info_hook_type next_relation_info_hook;
static ExecutorStart_hook_type next_executor_start_hook;
static ExecutorEnd_hook_type next_executor_end_hook;
static ProcessUtility_hook_type next_utility_hook;

/* Each is known by its BeginForeignScan. */
static List *wrappers_seen;

static void
check_use_at_commit(Oid relid)
{
	if (get_rel_relkind(relid) == RELKIND_FOREIGN_TABLE &&
		!list_member_ptr(wrappers_seen,
						 (void *) GetFdwRoutineByRelId(relid)->BeginForeignScan))
		ereport(
			ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
			errmsg("cannot begin to use foreign table \"%s\" while counters are being "
				   "written",
				   get_rel_name(relid)),
			errdetail("The transaction is already committing."));
}

static void
before_planning(PlannerInfo *root, Oid relid, bool is_parent, RelOptInfo *rel)
{
	if (commit_has_begun())
		check_use_at_commit(relid);
	if (next_relation_info_hook != NULL)
		next_relation_info_hook(root, relid, is_parent, rel);
}

/* A row can be routed to a partition that the plan does not name. */
static void
check_partitions_at_commit(Oid relid)
{
	ListCell *cell;

	foreach(cell, find_all_inheritors(relid, NoLock, NULL))
		check_use_at_commit(lfirst_oid(cell));
}

static void
check_tables_at_commit(const PlannedStmt *statement)
{
	ListCell *cell;

	foreach(cell, statement->rtable)
	{
		const RangeTblEntry *entry = lfirst(cell);

		if (entry->relkind == RELKIND_FOREIGN_TABLE ||
			entry->relkind == RELKIND_PARTITIONED_TABLE)
			check_partitions_at_commit(entry->relid);
	}
}

static void
before_execution(QueryDesc *query, int flags)
{
	if (commit_has_begun())
		check_tables_at_commit(query->plannedstmt);
	next_executor_start_hook(query, flags);
}

static bool
may_have_used_foreign_table(const QueryDesc *query)
{
	ListCell *cell;

	foreach(cell, query->plannedstmt->rtable)
		if (lfirst_node(RangeTblEntry, cell)->relkind == RELKIND_FOREIGN_TABLE)
			return true;
	foreach(cell, query->estate->es_tuple_routing_result_relations)
		if (lfirst_node(ResultRelInfo, cell)->ri_FdwRoutine != NULL)
			return true;
	return false;
}

static bool
note_wrappers(PlanState *node, void *arg)
{
	if (IsA(node, ForeignScanState))
	{
		MemoryContext caller = MemoryContextSwitchTo(TopMemoryContext);

		wrappers_seen = list_append_unique_ptr(
			wrappers_seen,
			(void *) ((ForeignScanState *) node)->fdwroutine->BeginForeignScan);
		MemoryContextSwitchTo(caller);
	}
	return planstate_tree_walker(node, note_wrappers, NULL);
}

static void
after_execution(QueryDesc *query)
{
	if (may_have_used_foreign_table(query))
	{
		commit_before_other_callbacks();
		if (!(query->estate->es_top_eflags & EXEC_FLAG_EXPLAIN_ONLY))
			(void) note_wrappers(query->planstate, NULL);
	}
	next_executor_end_hook(query);
}

static void
on_utility(PlannedStmt *planned, const char *text, bool read_only_tree,
		   ProcessUtilityContext context, ParamListInfo params,
		   QueryEnvironment *environment, DestReceiver *dest,
		   QueryCompletion *completion)
{
	const CopyStmt *copy = (CopyStmt *) planned->utilityStmt;

	/* Only these write to a foreign table without the executor. */
	bool may_write_remotely =
		IsA(planned->utilityStmt, CopyStmt) || IsA(planned->utilityStmt, TruncateStmt);

	/* No function that a counter calls may run TRUNCATE. */
	if (commit_has_begun() && IsA(copy, CopyStmt) && copy->is_from)
		check_partitions_at_commit(
			RangeVarGetRelid(copy->relation, RowExclusiveLock, false));
	next_utility_hook(planned, text, read_only_tree, context, params, environment, dest,
					  completion);
	if (may_write_remotely)
		commit_before_other_callbacks();
}

static void
after_loading_statement(void *arg)
{
	commit_before_other_callbacks();
}

void
foreign_init(void)
{
	static MemoryContextCallback end_of_portal = {after_loading_statement};

	/* If a COPY is loading the library, it has already passed our hook. */
	if (PortalContext != NULL)
		MemoryContextRegisterResetCallback(PortalContext, &end_of_portal);
	next_relation_info_hook = get_relation_info_hook;
	get_relation_info_hook = before_planning;
	next_executor_start_hook =
		ExecutorStart_hook != NULL ? ExecutorStart_hook : standard_ExecutorStart;
	ExecutorStart_hook = before_execution;
	next_executor_end_hook =
		ExecutorEnd_hook != NULL ? ExecutorEnd_hook : standard_ExecutorEnd;
	ExecutorEnd_hook = after_execution;
	next_utility_hook =
		ProcessUtility_hook != NULL ? ProcessUtility_hook : standard_ProcessUtility;
	ProcessUtility_hook = on_utility;
}
