/*
 * view_hooks.c
 *		What the planner's and the executor's hooks do for a write to a counter's view.
 *
 * Snapshot rules: a DELETE keeps the upkeep worker from committing (remove/compaction.c),
 * but its snapshot is older than that lock, and may show rows that the worker has merged
 * since.  So at READ COMMITTED the whole statement runs under one that is taken afterwards.
 */
#include "postgres.h"

#include "access/relation.h"
#include "access/xact.h"
#include "executor/executor.h"
#include "optimizer/planner.h"
#include "parser/parsetree.h"
#include "rewrite/prs2lock.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"
#include "utils/snapmgr.h"

#include "dml/dml.h"
#include "remove/remove.h"

static planner_hook_type next_planner_hook;
static ExecutorStart_hook_type next_executor_start_hook;
static ExecutorRun_hook_type next_executor_run_hook;
static ExecutorFinish_hook_type next_executor_finish_hook;
static ExecutorEnd_hook_type next_executor_end_hook;

/* For the target of an INSERT that has ON CONFLICT */
static void
refuse_on_conflict(const RangeTblEntry *target)
{
	if (target->relkind == RELKIND_VIEW && OidIsValid(bucket_table_of(target->relid)))
		ereport(
			ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
			errmsg("cannot use ON CONFLICT with counter \"%s\"",
				   get_rel_name(target->relid)),
			errhint(
				"Leave out ON CONFLICT: a plain INSERT merges into an existing key."));
}

static void
check_query(const Query *query)
{
	if (query->onConflict != NULL)
		refuse_on_conflict(rt_fetch(query->resultRelation, query->rtable));
}

/* Until the library is loaded, the planner refuses a conflict target in its own words. */
static PlannedStmt *
before_planning(Query *query, const char *text, int options, ParamListInfo params)
{
	ListCell *cell;

	check_query(query);
	foreach(cell, query->cteList)
		check_query(castNode(Query, lfirst_node(CommonTableExpr, cell)->ctequery));
	return next_planner_hook(query, text, options, params);
}

static inline const RangeTblEntry *
target_of(const PlannedStmt *statement, const ModifyTable *write)
{
	return rt_fetch(linitial_int(write->resultRelations), statement->rtable);
}

/* The statement's ModifyTable nodes whose target is a view */
static List *
view_writes_of(const PlannedStmt *statement)
{
	List *writes = NIL;

	for (int i = -1; i < list_length(statement->subplans); i++)
	{
		Plan *plan = i < 0 ? statement->planTree : list_nth(statement->subplans, i);

		if (plan != NULL && IsA(plan, ModifyTable) &&
			target_of(statement, (ModifyTable *) plan)->relkind == RELKIND_VIEW)
			writes = lappend(writes, plan);
	}
	return writes;
}

/* A MERGE counts, whatever its actions are. */
static bool
may_delete(const ModifyTable *write)
{
	return write->operation == CMD_DELETE || write->operation == CMD_MERGE;
}

/* The statements that a rule makes of one must all see the same rows. */
static bool
may_come_from_rule(const PlannedStmt *statement)
{
	bool found = !statement->canSetTag;
	ListCell *cell;

	foreach(cell, statement->rtable)
	{
		const RangeTblEntry *entry = lfirst(cell);
		Relation rel;

		if (!OidIsValid(entry->relid) || entry->rellockmode != RowExclusiveLock)
			continue;
		rel = relation_open(entry->relid, NoLock);
		for (int i = 0; rel->rd_rules != NULL && i < rel->rd_rules->numLocks; i++)
			found |= rel->rd_rules->rules[i]->event != CMD_SELECT;
		relation_close(rel, NoLock);
	}
	return found;
}

/* Returns whether the statement should now have a new snapshot. */
static bool
begin_deletes(const PlannedStmt *statement, List *writes)
{
	bool deletes_from_counter = false;
	ListCell *cell;

	foreach(cell, writes)
	{
		Oid view = target_of(statement, lfirst(cell))->relid;

		if (may_delete(lfirst(cell)) && OidIsValid(bucket_table_of(view)))
		{
			note_delete_began(view);
			deletes_from_counter = true;
		}
	}
	return deletes_from_counter && !IsolationUsesXactSnapshot() &&
		   !may_come_from_rule(statement);
}

/* Leaves it active. */
static void
take_new_snapshot(QueryDesc *query)
{
	PushCopiedSnapshot(GetTransactionSnapshot());
	GetActiveSnapshot()->curcid = query->snapshot->curcid;
	UnregisterSnapshot(query->snapshot);
	query->snapshot = RegisterSnapshot(GetActiveSnapshot());
}

/* Lists a statement that writes to a view, and gives a DELETE its later snapshot. */
static void
on_executor_start(QueryDesc *query, int flags)
{
	List *writes = view_writes_of(query->plannedstmt);
	bool has_new_snapshot;

	if (writes == NIL)
	{
		next_executor_start_hook(query, flags);
		return;
	}
	has_new_snapshot =
		begin_deletes(query->plannedstmt, writes) && !(flags & EXEC_FLAG_EXPLAIN_ONLY);
	list_free(writes);
	if (has_new_snapshot)
		take_new_snapshot(query);
	next_executor_start_hook(query, flags);
	if (has_new_snapshot)
		PopActiveSnapshot();
	note_view_statement(query, has_new_snapshot);
}

static void
on_executor_run(EXECUTOR_RUN_PARAMETERS)
{
	bool pushed = push_new_snapshot(query);

	next_executor_run_hook(EXECUTOR_RUN_ARGUMENTS);
	if (pushed)
		PopActiveSnapshot();
}

/* This runs the writes in a WITH that nothing has read. */
static void
on_executor_finish(QueryDesc *query)
{
	bool pushed = push_new_snapshot(query);

	next_executor_finish_hook(query);
	if (pushed)
		PopActiveSnapshot();
}

/* A bare ON CONFLICT DO NOTHING passes the planner, and would add what it was meant to skip. */
static void
on_executor_end(QueryDesc *query)
{
	List *writes = view_writes_of(query->plannedstmt);
	ListCell *cell;

	foreach(cell, writes)
	{
		const ModifyTable *write = lfirst(cell);
		const RangeTblEntry *view = target_of(query->plannedstmt, write);

		if (write->onConflictAction != ONCONFLICT_NONE)
			refuse_on_conflict(view);
		if (may_delete(write))
			note_delete_ended(view->relid);
	}
	list_free(writes);
	check_unseen_inserts(query);
	next_executor_end_hook(query);
}

void
view_hooks_init(void)
{
	next_planner_hook = planner_hook != NULL ? planner_hook : standard_planner;
	planner_hook = before_planning;
	next_executor_start_hook =
		ExecutorStart_hook != NULL ? ExecutorStart_hook : standard_ExecutorStart;
	ExecutorStart_hook = on_executor_start;
	next_executor_run_hook =
		ExecutorRun_hook != NULL ? ExecutorRun_hook : standard_ExecutorRun;
	ExecutorRun_hook = on_executor_run;
	next_executor_finish_hook =
		ExecutorFinish_hook != NULL ? ExecutorFinish_hook : standard_ExecutorFinish;
	ExecutorFinish_hook = on_executor_finish;
	next_executor_end_hook =
		ExecutorEnd_hook != NULL ? ExecutorEnd_hook : standard_ExecutorEnd;
	ExecutorEnd_hook = on_executor_end;
}
