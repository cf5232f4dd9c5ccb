/*
 * conditions.c
 *		Keeping our row triggers' WHEN conditions parsed between statements.
 *
 * PostgreSQL parses and plans a WHEN again for each statement, at its first row, unless the
 * executor has it already.  That is a third of the cost of inserting one row, so we hand it
 * over as the statement starts.  Tables that are opened later, by COPY or by the routing of
 * a row, are left to PostgreSQL.
 *
 * A kept condition depends on nothing but its text, so it needs no invalidation.
 */
#include "postgres.h"

#include "catalog/pg_trigger.h"
#include "commands/trigger.h"
#include "executor/executor.h"
#include "rewrite/rewriteManip.h"
#include "utils/memutils.h"
#include "utils/rel.h"

#include "support/catalog.h"
#include "track/capture/capture.h"

typedef struct KeptCondition
{
	MemoryContext context;
	char *text; /* NULL if the slot is empty */
	Node *call; /* NULL if it is not one that we can prepare */
} KeptCondition;

static KeptCondition kept_conditions[127];

static ExecutorStart_hook_type next_executor_start_hook;

/* The planner would leave such a call as it is. */
static bool
is_plain_call(const Node *condition)
{
	const FuncExpr *call = (const FuncExpr *) condition;
	ListCell *cell;

	if (!IsA(call, FuncExpr) || !is_extension_function(call->funcid, "_sc_track_row"))
		return false;
	foreach(cell, call->args)
		if (!IsA(lfirst(cell), Var) && !IsA(lfirst(cell), Const))
			return false;
	return true;
}

/* As TriggerEnabled would have it, or NULL.  It is valid until the next call. */
static const Node *
parsed_condition(const Trigger *trigger)
{
	KeptCondition *kept = &kept_conditions[trigger->tgoid % lengthof(kept_conditions)];
	MemoryContext caller;

	if (kept->text != NULL && strcmp(kept->text, trigger->tgqual) == 0)
		return kept->call;
	if (!is_extension_function(trigger->tgfoid, "_sc_link"))
		return NULL;

	kept->text = NULL;
	if (kept->context == NULL)
		kept->context = AllocSetContextCreate(
			TopMemoryContext, "sharded_counter condition", ALLOCSET_SMALL_SIZES);
	MemoryContextReset(kept->context);
	caller = MemoryContextSwitchTo(kept->context);
	kept->call = stringToNode(trigger->tgqual);
	ChangeVarNodes(kept->call, PRS2_OLD_VARNO, INNER_VAR, 0);
	ChangeVarNodes(kept->call, PRS2_NEW_VARNO, OUTER_VAR, 0);
	if (!is_plain_call(kept->call))
		kept->call = NULL;
	kept->text = pstrdup(trigger->tgqual);
	MemoryContextSwitchTo(caller);
	return kept->call;
}

static bool
fires_for_each_row(const Trigger *trigger, int event)
{
	return TRIGGER_TYPE_MATCHES(trigger->tgtype, TRIGGER_TYPE_ROW, TRIGGER_TYPE_AFTER,
								event) &&
		   trigger->tgenabled == TRIGGER_FIRES_ALWAYS && trigger->tgnattr == 0;
}

static void
prepare_conditions(ResultRelInfo *target, int event, MemoryContext query_context)
{
	for (int i = 0; i < target->ri_TrigDesc->numtriggers; i++)
	{
		const Trigger *trigger = &target->ri_TrigDesc->triggers[i];
		const Node *call;
		MemoryContext caller;

		if (trigger->tgqual == NULL || !fires_for_each_row(trigger, event) ||
			(call = parsed_condition(trigger)) == NULL)
			continue;
		caller = MemoryContextSwitchTo(query_context);
		target->ri_TrigWhenExprs[i] =
			ExecInitQual(list_make1(copyObjectImpl(call)), NULL);
		MemoryContextSwitchTo(caller);
	}
}

static void
on_executor_start(QueryDesc *query, int flags)
{
	int event = query->operation == CMD_INSERT	 ? TRIGGER_TYPE_INSERT
				: query->operation == CMD_UPDATE ? TRIGGER_TYPE_UPDATE
				: query->operation == CMD_DELETE ? TRIGGER_TYPE_DELETE
												 : 0;
	ResultRelInfo *target;

	next_executor_start_hook(query, flags);

	/* Of many partitions, few may have a row to change. */
	if (event == 0 || (flags & EXEC_FLAG_EXPLAIN_ONLY) ||
		list_length(query->estate->es_opened_result_relations) != 1)
		return;
	target = linitial(query->estate->es_opened_result_relations);

	/* PostgreSQL puts a virtual column's expression in its place. */
	if (target->ri_TrigDesc != NULL &&
		target->ri_RelationDesc->rd_rel->relkind == RELKIND_RELATION &&
		!has_virtual_columns(RelationGetDescr(target->ri_RelationDesc)))
		prepare_conditions(target, event, query->estate->es_query_cxt);
}

void
conditions_init(void)
{
	next_executor_start_hook =
		ExecutorStart_hook != NULL ? ExecutorStart_hook : standard_ExecutorStart;
	ExecutorStart_hook = on_executor_start;
}
