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
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/table.h"
#include "access/tableam.h"
#include "lib/ilist.h"
#include "utils/snapmgr.h"

#include "track/track.h"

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

static bool
was_moved(Oid relid, ItemPointer tid)
{
	Relation rel = table_open(relid, NoLock);
	TupleTableSlot *slot = table_slot_create(rel, NULL);
	bool moved = TTS_IS_BUFFERTUPLE(slot) &&
				 table_tuple_fetch_row_version(rel, tid, SnapshotAny, slot) &&
				 HeapTupleHeaderIndicatesMovedPartitions(
					 ExecFetchSlotHeapTuple(slot, false, NULL)->t_data);

	ExecDropSingleTupleTableSlot(slot);
	table_close(rel, NoLock);
	return moved;
}

/* The statement has just deleted this version of a row. */
void
note_departure(Oid view, Oid relid, ItemPointer tid)
{
	Move *move;

	if (!was_moved(relid, tid))
		return;
	move = palloc(sizeof(Move));
	*move = (Move){
		.view = view, .per_tuple = CurrentMemoryContext, .forget = {forget_move, move}};
	MemoryContextRegisterResetCallback(CurrentMemoryContext, &move->forget);
	dlist_push_head(&moves, &move->link);
}

/* Was the row that the statement has just inserted in another partition before? */
bool
arrival_is_move(Oid view)
{
	dlist_iter iter;

	dlist_foreach(iter, &moves)
	{
		Move *move = dlist_container(Move, link, iter.cur);

		/* An INSERT that reads this UPDATE's RETURNING shares the context. */
		if (move->view == view && move->per_tuple == CurrentMemoryContext)
		{
			move->per_tuple = NULL;
			return true;
		}
	}
	return false;
}
