/*
 * moves.c
 *		Telling a row that changes partition from one that is inserted.
 *
 * PostgreSQL fires a DELETE and then an INSERT for it.  Other counts come out
 * right, but an inserts_only count would have the row twice.  So it watches
 * for a deleted version that is marked as moved, and passes over the insert
 * that follows.
 *
 * That insert may never come: a BEFORE trigger can drop the row, or it can move
 * out of the source.  So the note lives in the executor's per-tuple memory, in
 * which a trigger's WHEN runs, and goes when the statement turns to its next
 * row.  Statements that a trigger runs in between have contexts of their own.
 * An INSERT that reads the UPDATE's RETURNING has not, so the note names its writer.
 *
 * A row can also be moved by hand, out of a default partition; see in_transit.c.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/table.h"
#include "catalog/partition.h"
#include "executor/execExpr.h"
#include "executor/executor.h"
#include "lib/ilist.h"
#include "miscadmin.h"
#include "replication/logicalworker.h"
#include "utils/fmgroids.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"

#include "track/inserts_only/inserts_only.h"

typedef struct Move
{
	dlist_node link;
	Oid view;
	const void *writer;
	MemoryContext per_tuple; /* NULL once the row has arrived */
	MemoryContextCallback forget;
} Move;

/* For the rows that one statement inserts into a table, or deletes from it */
typedef struct MoveScreen
{
	RowScreen screen;
	const Tracker *tracker;
	const void *writer;
	bool rows_may_return; /* of deleted ones */
	Oid copied_from;	  /* of inserted ones; see reattach.c */
} MoveScreen;

static dlist_head moves = DLIST_STATIC_INIT(moves);

static void
forget_move(void *arg)
{
	dlist_delete(&((Move *) arg)->link);
}

/* Is the table a default partition within the source, or a partition of one? */
static bool
is_under_default_partition(Oid relid, Oid source)
{
	while (relid != source)
	{
		Oid parent = get_partition_parent(relid, true);

		if (get_default_partition_oid(parent) == relid)
			return true;
		relid = parent;
	}
	return false;
}

/* Is this call a step of the WHEN of one of the table's triggers? */
static bool
has_trigger_that_calls(const ResultRelInfo *table, FunctionCallInfo fcinfo)
{
	for (int i = 0; table->ri_TrigDesc != NULL && i < table->ri_TrigDesc->numtriggers;
		 i++)
	{
		ExprState *condition = table->ri_TrigWhenExprs[i];

		for (int step = 0; condition != NULL && step < condition->steps_len; step++)
		{
			ExprEvalOp op = ExecEvalStepOp(condition, &condition->steps[step]);

			if ((op == EEOP_FUNCEXPR || op == EEOP_FUNCEXPR_FUSAGE) &&
				condition->steps[step].d.func.fcinfo_data == fcinfo)
				return true;
		}
	}
	return false;
}

/*
 * The executor whose memory this is, or NULL.  No hook can tell, since the trigger may be
 * what loads the library.  But an EState is always the first thing made in its context.
 */
static const EState *
executor_in(MemoryContext context)
{
	EState *model = CreateExecutorState();
	ptrdiff_t offset = (char *) model - (char *) model->es_query_cxt;
	bool is_alike = strcmp(context->name, model->es_query_cxt->name) == 0;
	const EState *estate;

	FreeExecutorState(model);
	if (!is_alike || offset < 0 || offset + sizeof(EState) > ALLOCSET_DEFAULT_INITSIZE)
		return NULL;
	estate = (EState *) ((char *) context + offset);
	return IsA(estate, EState) && estate->es_query_cxt == context ? estate : NULL;
}

/*
 * Tells apart the writes within one statement, for a call from a trigger's WHEN.  It is
 * needed only where a row can move out of the source, and is otherwise NULL.
 */
static const void *
writer_of_rows(const Tracker *tracker, FunctionCallInfo fcinfo)
{
	Oid source = tracker->parts.source;
	const EState *estate;
	ListCell *cell;

	if (!get_rel_relispartition(source) ||
		get_rel_relkind(source) != RELKIND_PARTITIONED_TABLE ||
		(estate = executor_in(fcinfo->flinfo->fn_mcxt)) == NULL ||
		estate->es_plannedstmt == NULL || !estate->es_plannedstmt->hasModifyingCTE)
		return NULL;
	foreach(cell, list_concat_copy(estate->es_opened_result_relations,
								   estate->es_tuple_routing_result_relations))
		if (has_trigger_that_calls(lfirst(cell), fcinfo))
			return ((ResultRelInfo *) lfirst(cell))->ri_RootResultRelInfo;
	return NULL;
}

/* A subscription moves a row without the mark, but has an executor for each change. */
static bool
is_applying_one_change(void)
{
	return IsLogicalWorker() &&
		   DatumGetInt32(OidFunctionCall0(F_PG_TRIGGER_DEPTH)) == 0;
}

/* The next row that this writer inserts is the one that it has just deleted. */
static void
expect_arrival(Oid view, const void *writer)
{
	Move *move = palloc(sizeof(Move));

	*move = (Move){.view = view,
				   .writer = writer,
				   .per_tuple = CurrentMemoryContext,
				   .forget = {forget_move, move}};
	MemoryContextRegisterResetCallback(CurrentMemoryContext, &move->forget);
	dlist_push_head(&moves, &move->link);
}

/* The statement has just deleted this version of a row. */
static bool
note_departure(RowScreen *screen, Oid relid, ItemPointer tid)
{
	const MoveScreen *deletes = (MoveScreen *) screen;
	Relation rel = table_open(relid, NoLock);
	TupleTableSlot *row = fetch_row_version(rel, tid);
	bool is_marked = TTS_IS_BUFFERTUPLE(row) &&
					 HeapTupleHeaderIndicatesMovedPartitions(
						 ExecFetchSlotHeapTuple(row, false, NULL)->t_data);

	if (is_marked || is_applying_one_change())
		expect_arrival(deletes->tracker->table->view, deletes->writer);
	if (!is_marked && deletes->rows_may_return)
		note_row_in_transit(deletes->tracker, rel, row);
	ExecDropSingleTupleTableSlot(row);
	table_close(rel, NoLock);
	return false;
}

/* False if the row that has just been inserted was in another partition before */
static bool
is_new_arrival(RowScreen *screen, Oid relid, ItemPointer tid)
{
	const MoveScreen *inserts = (MoveScreen *) screen;
	const Tracker *tracker = inserts->tracker;
	dlist_iter iter;

	dlist_foreach(iter, &moves)
	{
		Move *move = dlist_container(Move, link, iter.cur);

		if (move->view == tracker->table->view && move->writer == inserts->writer &&
			move->per_tuple == CurrentMemoryContext)
		{
			move->per_tuple = NULL;
			return false;
		}
	}
	if (tid != NULL && has_rows_in_transit() &&
		take_row_in_transit(tracker, relid, tid))
		return false;
	if (unlikely(OidIsValid(inserts->copied_from)))
		refuse_copied_row(tracker, inserts->copied_from);
	return true;
}

/* For the rows that one statement inserts into a table, or deletes from it */
RowScreen *
screen_moves(Oid view, Tracker *tracker, FunctionCallInfo fcinfo, bool deleting)
{
	MoveScreen *screen =
		MemoryContextAlloc(fcinfo->flinfo->fn_mcxt, sizeof(MoveScreen));
	Oid relid = PG_GETARG_OID(1);

	*screen = (MoveScreen){{deleting ? note_departure : is_new_arrival}, tracker};
	if (tracker != NULL)
	{
		screen->writer = writer_of_rows(tracker, fcinfo);
		if (deleting)
			screen->rows_may_return =
				is_under_default_partition(relid, tracker->parts.source);
		else
			screen->copied_from = former_table_being_read(tracker);
	}
	else if (deleting)
	{
		screen->tracker = tracker_of_former_table(view, relid);
		screen->rows_may_return = true;
	}
	else if (is_within_source(relid, required_parts(view).source))
		refuse_rows_if_interrupted(view);
	return screen->tracker != NULL ? &screen->screen : NULL;
}

/* Rows that are attached arrive, unless they are only coming back. */
void
count_attached_rows(Oid view, Tracker *tracker, Oid top)
{
	MoveScreen screen = {{is_new_arrival}, tracker};

	unwatch_deletes(view, top);
	if (tracker == NULL)
	{
		if (has_uncounted_rows(view, top))
			refuse_rows_if_interrupted(view);
		return;
	}
	refuse_counted_partition(view, top);
	if (holds_no_rows(top))
		return;
	push_fresh_snapshot();
	scan_source(tracker, top, GetUserId(),
				has_rows_in_transit() ? &screen.screen : NULL, add_delta, NULL);
	PopActiveSnapshot();
}
