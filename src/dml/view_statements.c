/*
 * view_statements.c
 *		The statements that write to a counter's view, as the hooks see them.
 *
 * The view's trigger is told nothing of its statement, so those that are running are
 * listed here.  One can be missing: an INSERT whose trigger is what loads the library.
 * We meet that only at its end.  A DELETE has loaded it by being planned.
 *
 * Snapshot rules: a DELETE keeps the upkeep worker from committing (remove/compaction.c),
 * but its snapshot is older than that lock, and may show rows that the worker has merged
 * since.  So at READ COMMITTED the whole statement runs under one that is taken afterwards.
 */
#include "postgres.h"

#include "access/relation.h"
#include "access/xact.h"
#include "commands/copy.h"
#include "executor/executor.h"
#include "optimizer/planner.h"
#include "parser/parse_relation.h"
#include "parser/parsetree.h"
#include "rewrite/prs2lock.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"
#include "utils/snapmgr.h"

#include "dml/dml.h"
#include "remove/remove.h"

/* It lasts as long as the statement's executor. */
typedef struct ViewStatement
{
	EState *estate;
	bool has_new_snapshot;
	dlist_node link;
	MemoryContextCallback end;
} ViewStatement;

static dlist_head statements = DLIST_STATIC_INIT(statements); /* innermost first */

static planner_hook_type next_planner_hook;
static ExecutorStart_hook_type next_executor_start_hook;
static ExecutorRun_hook_type next_executor_run_hook;
static ExecutorFinish_hook_type next_executor_finish_hook;
static ExecutorEnd_hook_type next_executor_end_hook;

/* Makes the filter go by the statement, if that is the one which fires the trigger. */
bool
bind_filter(KeyFilter *filter, EState *estate, const Trigger *trigger)
{
	ListCell *cell;

	foreach(cell, estate->es_opened_result_relations)
	{
		const ResultRelInfo *target = lfirst(cell);
		const TriggerDesc *triggers =
			target->ri_TrigDesc; /* the statement's own copy */

		for (int i = 0; triggers != NULL && i < triggers->numtriggers; i++)
			if (&triggers->triggers[i] == trigger)
			{
				RangeTblEntry *entry =
					exec_rt_fetch(target->ri_RangeTableIndex, estate);

				filter->use = FOR_STATEMENT;
				filter->role = permissions_in(estate, entry)->checkAsUser;
				filter->reads =
					(permissions_in(estate, entry)->requiredPerms & ACL_SELECT) != 0;
				return true;
			}
	}
	return false;
}

/* For an INSTEAD OF trigger on a counter's view */
KeyFilter
filter_for_trigger(FunctionCallInfo fcinfo)
{
	const Trigger *trigger = ((TriggerData *) fcinfo->context)->tg_trigger;
	KeyFilter filter = {fcinfo->flinfo->fn_mcxt, FOR_UNKNOWN_STATEMENT};
	dlist_iter iter;

	dlist_foreach(iter, &statements)
		if (bind_filter(&filter, dlist_container(ViewStatement, link, iter.cur)->estate,
						trigger))
			return filter;

	/* COPY passes no hook.  It reads nothing, and never goes through another view. */
	if (error_context_stack != NULL &&
		error_context_stack->callback == CopyFromErrorCallback)
		filter.use = FOR_STATEMENT;
	return filter;
}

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

static void
forget_statement(void *statement)
{
	dlist_delete(&((ViewStatement *) statement)->link);
}

static void
add_statement(const QueryDesc *query, bool has_new_snapshot)
{
	MemoryContext context = query->estate->es_query_cxt;
	ViewStatement *statement = MemoryContextAlloc(context, sizeof(ViewStatement));

	*statement = (ViewStatement){.estate = query->estate,
								 .has_new_snapshot = has_new_snapshot,
								 .end = {forget_statement, statement}};
	MemoryContextRegisterResetCallback(context, &statement->end);
	dlist_push_head(&statements, &statement->link);
}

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
	add_statement(query, has_new_snapshot);
}

/* The executor's caller has made the old one active.  If this is true, pop it afterwards. */
static bool
push_new_snapshot(const QueryDesc *query)
{
	dlist_iter iter;

	dlist_foreach(iter, &statements)
	{
		const ViewStatement *statement = dlist_container(ViewStatement, link, iter.cur);

		if (statement->has_new_snapshot && statement->estate == query->estate)
		{
			PushActiveSnapshot(query->snapshot);
			return true;
		}
	}
	return false;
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
view_writes_init(void)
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
