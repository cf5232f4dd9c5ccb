/*
 * view_writes.c
 *		INSERT, COPY and DELETE on a counter's view.
 *
 * PostgreSQL has checked the caller's privileges on the view, and locked it.
 *
 * Policies go by the statement, and we cannot see the INSERT that has loaded the library
 * until it ends.  So its rows are checked then, and an error still takes them all back.
 */
#include "postgres.h"

#include "commands/trigger.h"
#include "executor/executor.h"
#include "miscadmin.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/rel.h"
#include "utils/snapmgr.h"
#include "utils/tuplestore.h"

#include "dml/dml.h"
#include "remove/remove.h"
#include "table/kind.h"
#include "table/privileges.h"

PG_FUNCTION_INFO_V1(sc_view_write);

/* What one statement keeps from row to row */
typedef struct ViewWrite
{
	CounterTable *table;
	KeyFilter filter;

	/* For a statement that we cannot see yet */
	Tuplestorestate *unchecked;
	const Trigger *trigger;
	Relation view;
	dlist_node link;
	MemoryContextCallback end;
} ViewWrite;

/* Those that have unchecked rows */
static dlist_head unseen = DLIST_STATIC_INIT(unseen);

/* The firing statement's state, which is made for its first row */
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

/* The counter behind the view, if its kind takes writes through that */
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

/* A column that the view does not show is NULL. */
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
check_new_row(ViewWrite *write, const NullableDatum *row)
{
	if (!policies_pass(&write->filter, write->table, CMD_INSERT, row))
		ereport(ERROR, errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
				errmsg("new row violates row-level security policy for counter \"%s\"",
					   get_rel_name(write->table->view)));
}

static void
forget_unseen(void *write)
{
	dlist_delete(&((ViewWrite *) write)->link);
}

/* Keeps a new row until the statement's end, when its policies will be known. */
static void
check_later(ViewWrite *write, const TriggerData *trigger)
{
	if (write->unchecked == NULL)
	{
		MemoryContext caller = MemoryContextSwitchTo(write->filter.context);

		write->unchecked = tuplestore_begin_heap(false, false, work_mem);
		write->trigger = trigger->tg_trigger;
		write->view = trigger->tg_relation;
		write->end = (MemoryContextCallback){forget_unseen, write};
		MemoryContextRegisterResetCallback(write->filter.context, &write->end);
		dlist_push_head(&unseen, &write->link);
		MemoryContextSwitchTo(caller);
	}
	tuplestore_puttupleslot(write->unchecked, trigger->tg_trigslot);
}

static void
check_stored_rows(ViewWrite *write)
{
	TupleTableSlot *slot =
		MakeSingleTupleTableSlot(RelationGetDescr(write->view), &TTSOpsMinimalTuple);
	MemoryContext row_context = AllocSetContextCreate(
		write->filter.context, "sharded_counter unchecked row", ALLOCSET_SMALL_SIZES);

	while (tuplestore_gettupleslot(write->unchecked, true, false, slot))
	{
		MemoryContext caller = MemoryContextSwitchTo(row_context);

		CHECK_FOR_INTERRUPTS();
		check_new_row(write, row_of_view(write->table, slot));
		MemoryContextSwitchTo(caller);
		MemoryContextReset(row_context);
	}
	ExecDropSingleTupleTableSlot(slot);
	tuplestore_end(write->unchecked);
}

/* At the end of every statement, while its executor is still there */
void
check_unseen_inserts(const QueryDesc *query)
{
	dlist_iter iter;

	dlist_foreach(iter, &unseen)
	{
		ViewWrite *write = dlist_container(ViewWrite, link, iter.cur);

		if (!bind_filter(&write->filter, query->estate, write->trigger))
			continue;
		PushActiveSnapshot(query->snapshot);
		check_stored_rows(write);
		PopActiveSnapshot();
	}
}

static void
insert_row(ViewWrite *write, const TriggerData *trigger, const NullableDatum *row)
{
	CounterTable *table = write->table;

	if (table->kind->insert == NULL)
		ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
				errmsg("cannot insert into counter \"%s\"", get_rel_name(table->view)),
				errhint("%s", table->kind->write_hint));
	if (table->has_row_security && write->filter.use == FOR_UNKNOWN_STATEMENT)
		check_later(write, trigger);
	else
		check_new_row(write, row);
	table->kind->insert(table, row);
}

/* False if a policy hides the key, or it has gone. */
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
	{
		table = open_for_statement(write_of(fcinfo), trigger->tg_relation);
		ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
				errmsg("cannot update counter \"%s\"", get_rel_name(table->view)),
				errhint("%s", table->kind->write_hint));
	}
	if (!CALLED_AS_TRIGGER(fcinfo) || !TRIGGER_FIRED_INSTEAD(trigger->tg_event))
		ereport(ERROR, errcode(ERRCODE_E_R_I_E_TRIGGER_PROTOCOL_VIOLATED),
				errmsg("function \"%s\" must be fired INSTEAD OF a write",
					   "_sc_view_write"));

	check_can_write(TRIGGER_FIRED_BY_INSERT(trigger->tg_event) ? "INSERT" : "DELETE");
	write = write_of(fcinfo);
	table = open_for_statement(write, trigger->tg_relation);
	row = row_of_view(table, trigger->tg_trigslot);
	if (TRIGGER_FIRED_BY_INSERT(trigger->tg_event))
		insert_row(write, trigger, row);
	else if (!delete_row(table, row, &write->filter, trigger->tg_trigslot->tts_mcxt))
		return PointerGetDatum(NULL);
	return PointerGetDatum(trigger->tg_trigtuple);
}
