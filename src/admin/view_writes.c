/*
 * view_writes.c
 *		INSERT, COPY and DELETE on a counter's view.
 *
 * PostgreSQL has checked the caller's privileges on the view, and locked it.
 */
#include "postgres.h"

#include "commands/trigger.h"
#include "executor/executor.h"
#include "optimizer/planner.h"
#include "parser/parsetree.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"

#include "admin/admin.h"
#include "remove/remove.h"
#include "table/kind.h"
#include "table/policy.h"
#include "table/privileges.h"

PG_FUNCTION_INFO_V1(sc_view_write);

static planner_hook_type next_planner_hook;
static ExecutorStart_hook_type next_executor_start_hook;
static ExecutorEnd_hook_type next_executor_end_hook;

/* What one statement keeps from row to row */
typedef struct ViewWrite
{
	CounterTable *table;
	KeyFilter filter;
} ViewWrite;

static ViewWrite *
write_of(FunctionCallInfo fcinfo)
{
	FmgrInfo *call = fcinfo->flinfo;
	ViewWrite *write = call->fn_extra;

	if (write == NULL)
	{
		write = call->fn_extra =
			MemoryContextAllocZero(call->fn_mcxt, sizeof(ViewWrite));
		write->filter = filter_for_trigger(fcinfo);
	}
	return write;
}

static CounterTable *
open_for_statement(ViewWrite *write, Relation view)
{
	CounterTable *table = write->table;

	if (table != NULL && table_is_current(table))
		return table;

	table = counter_open(RelationGetRelid(view), RowExclusiveLock);
	if (table->kind->write_hint == NULL)
		ereport(ERROR, errcode(ERRCODE_WRONG_OBJECT_TYPE),
				errmsg("cannot write to %s counter \"%s\" directly", table->kind->name,
					   RelationGetRelationName(view)));
	for (int i = 0; table->kind->insert != NULL && i < table->ncolumns; i++)
		if (table->columns[i].view_attnum == InvalidAttrNumber)
			ereport(
				ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				errmsg("view \"%s\" does not show column \"%s\" of its bucket table",
					   RelationGetRelationName(view), table->columns[i].name));
	return write->table = table;
}

static NullableDatum *
row_of_view(const CounterTable *table, TupleTableSlot *slot)
{
	NullableDatum *row = row_alloc(table);

	for (int i = 0; i < table->ncolumns; i++)
		if (table->columns[i].view_attnum == InvalidAttrNumber)
			row[i] = (NullableDatum){.isnull = true};
		else
			row[i].value =
				slot_getattr(slot, table->columns[i].view_attnum, &row[i].isnull);
	return row;
}

static void
refuse_update(const CounterTable *table)
{
	ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
			errmsg("cannot update counter \"%s\"", get_rel_name(table->view)),
			errhint("%s", table->kind->write_hint));
}

static void
insert_row(CounterTable *table, const NullableDatum *row, KeyFilter *filter)
{
	if (table->kind->insert == NULL)
		ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
				errmsg("cannot insert into counter \"%s\"", get_rel_name(table->view)),
				errhint("%s", table->kind->write_hint));
	if (!policies_pass(filter, table, CMD_INSERT, row))
		ereport(ERROR, errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
				errmsg("new row violates row-level security policy for counter \"%s\"",
					   get_rel_name(table->view)));
	table->kind->insert(table, row);
}

static bool
delete_row(CounterTable *table, const NullableDatum *row, KeyFilter *filter,
		   MemoryContext query)
{
	if (!policies_pass(filter, table, CMD_DELETE, row))
		return false;
	return table->kind->delete_row != NULL ? table->kind->delete_row(table, row)
										   : delete_scanned_key(table, row, query);
}

/* INSTEAD OF each row, and BEFORE an UPDATE so that even an empty one is refused */
Datum
sc_view_write(PG_FUNCTION_ARGS)
{
	TriggerData *trigger = (TriggerData *) fcinfo->context;
	ViewWrite *write;
	CounterTable *table;
	NullableDatum *row;

	if (CALLED_AS_TRIGGER(fcinfo) && TRIGGER_FIRED_BY_UPDATE(trigger->tg_event))
		refuse_update(open_for_statement(write_of(fcinfo), trigger->tg_relation));
	if (!CALLED_AS_TRIGGER(fcinfo) || !TRIGGER_FIRED_INSTEAD(trigger->tg_event))
		ereport(ERROR, errcode(ERRCODE_E_R_I_E_TRIGGER_PROTOCOL_VIOLATED),
				errmsg("function \"%s\" must be fired INSTEAD OF a write",
					   "_sc_view_write"));

	check_can_write(TRIGGER_FIRED_BY_INSERT(trigger->tg_event) ? "INSERT" : "DELETE");
	write = write_of(fcinfo);
	table = open_for_statement(write, trigger->tg_relation);
	row = row_of_view(table, trigger->tg_trigslot);
	if (TRIGGER_FIRED_BY_INSERT(trigger->tg_event))
		insert_row(table, row, &write->filter);
	else if (!delete_row(table, row, &write->filter, trigger->tg_trigslot->tts_mcxt))
		return PointerGetDatum(NULL);
	return PointerGetDatum(trigger->tg_trigtuple);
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

/* Calls the function for each part of the statement that writes to a view. */
static void
for_each_view_write(const QueryDesc *query, void (*function)(const ModifyTable *plan,
															 const RangeTblEntry *view))
{
	const List *others = query->estate->es_auxmodifytables;

	for (int i = -1; i < list_length(others); i++)
	{
		const PlanState *node = i < 0 ? query->planstate : list_nth(others, i);
		const ModifyTable *plan = (ModifyTable *) node->plan;
		const RangeTblEntry *target;

		if (!IsA(plan, ModifyTable))
			continue;
		target = exec_rt_fetch(linitial_int(plan->resultRelations), query->estate);
		if (target->relkind == RELKIND_VIEW)
			function(plan, target);
	}
}

static bool
may_delete(const ModifyTable *plan)
{
	return plan->operation == CMD_DELETE || plan->operation == CMD_MERGE;
}

static void
begin_view_write(const ModifyTable *plan, const RangeTblEntry *view)
{
	if (may_delete(plan))
		note_delete_began(view->relid);
}

/*
 * A bare ON CONFLICT DO NOTHING passes the planner, and would add what it was
 * meant to skip.  By the statement's end our trigger has loaded the library.
 */
static void
end_view_write(const ModifyTable *plan, const RangeTblEntry *view)
{
	if (plan->onConflictAction != ONCONFLICT_NONE)
		refuse_on_conflict(view);
	if (may_delete(plan))
		note_delete_ended(view->relid);
}

static void
before_execution(QueryDesc *query, int flags)
{
	next_executor_start_hook(query, flags);
	for_each_view_write(query, begin_view_write);
}

static void
after_execution(QueryDesc *query)
{
	for_each_view_write(query, end_view_write);
	next_executor_end_hook(query);
}

void
view_writes_init(void)
{
	next_planner_hook = planner_hook != NULL ? planner_hook : standard_planner;
	planner_hook = before_planning;
	next_executor_start_hook =
		ExecutorStart_hook != NULL ? ExecutorStart_hook : standard_ExecutorStart;
	ExecutorStart_hook = before_execution;
	next_executor_end_hook =
		ExecutorEnd_hook != NULL ? ExecutorEnd_hook : standard_ExecutorEnd;
	ExecutorEnd_hook = after_execution;
}
