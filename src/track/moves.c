/*
 * moves.c
 *		Telling a row that changes partition from one that is inserted.
 *
 * PostgreSQL fires a DELETE and then an INSERT for it.  Other counts come out
 * right, but an inserts_only count would have the row twice.  So it watches
 * for a deleted version that is marked as moved, and passes over the same
 * statement's next insert.  A statement is known by its memory context, since
 * a trigger may run others in between.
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
	MemoryContext statement;
	MemoryContextCallback forget;
	bool under_way;
} Move;

static dlist_head moves = DLIST_STATIC_INIT(moves);

static void
forget_move(void *arg)
{
	dlist_delete(&((Move *) arg)->link);
}

static Move *
find_move(Oid view, MemoryContext statement)
{
	dlist_iter iter;

	dlist_foreach(iter, &moves)
	{
		Move *move = dlist_container(Move, link, iter.cur);

		if (move->view == view && move->statement == statement)
			return move;
	}
	return NULL;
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
note_departure(Oid view, MemoryContext statement, Oid relid, ItemPointer tid)
{
	Move *move = find_move(view, statement);
	bool moved = was_moved(relid, tid);

	if (move == NULL && moved)
	{
		move = MemoryContextAlloc(statement, sizeof(Move));
		*move =
			(Move){.view = view, .statement = statement, .forget = {forget_move, move}};
		MemoryContextRegisterResetCallback(statement, &move->forget);
		dlist_push_head(&moves, &move->link);
	}
	if (move != NULL)
		move->under_way = moved;
}

/* Was the row that the statement has just inserted in another partition before? */
bool
arrival_is_move(Oid view, MemoryContext statement)
{
	Move *move = find_move(view, statement);

	if (move == NULL || !move->under_way)
		return false;
	move->under_way = false;
	return true;
}
