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
 *
 * A row can also be moved by hand, out of a default partition; see in_transit.c.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/table.h"
#include "catalog/partition.h"
#include "executor/tuptable.h"
#include "lib/ilist.h"

#include "track/inserts_only.h"

typedef struct Move
{
	dlist_node link;
	Oid view;
	MemoryContext per_tuple; /* NULL once the row has arrived */
	MemoryContextCallback forget;
} Move;

static dlist_head moves = DLIST_STATIC_INIT(moves);

static void
forget_move(void *arg)
{
	dlist_delete(&((Move *) arg)->link);
}

/* Is the table a default partition within the source, or a partition of one? */
bool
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

static void
expect_arrival(Oid view)
{
	Move *move = palloc(sizeof(Move));

	*move = (Move){
		.view = view, .per_tuple = CurrentMemoryContext, .forget = {forget_move, move}};
	MemoryContextRegisterResetCallback(CurrentMemoryContext, &move->forget);
	dlist_push_head(&moves, &move->link);
}

/* The statement has just deleted this version of a row. */
void
note_departure(const Tracker *tracker, Oid relid, ItemPointer tid, bool may_return)
{
	Relation rel = table_open(relid, NoLock);
	TupleTableSlot *row = fetch_row_version(rel, tid);

	if (TTS_IS_BUFFERTUPLE(row) &&
		HeapTupleHeaderIndicatesMovedPartitions(
			ExecFetchSlotHeapTuple(row, false, NULL)->t_data))
		expect_arrival(tracker->table->view);
	else if (may_return)
		note_row_in_transit(tracker, rel, row);
	ExecDropSingleTupleTableSlot(row);
	table_close(rel, NoLock);
}

/* Was the row that has just been inserted in another partition before?  The TID may be NULL. */
bool
arrival_is_move(const Tracker *tracker, Oid relid, ItemPointer tid)
{
	dlist_iter iter;

	dlist_foreach(iter, &moves)
	{
		Move *move = dlist_container(Move, link, iter.cur);

		/* An INSERT that reads this UPDATE's RETURNING shares the context. */
		if (move->view == tracker->table->view &&
			move->per_tuple == CurrentMemoryContext)
		{
			move->per_tuple = NULL;
			return true;
		}
	}
	return tid != NULL && has_rows_in_transit() &&
		   take_row_in_transit(tracker, relid, tid);
}
