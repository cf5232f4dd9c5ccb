/*
 * cursors.c
 *		The moment that a function sees when a cursor calls it.
 *
 * A STABLE function reads tables under its caller's snapshot, so in a cursor it
 * misses whatever the transaction has done since the cursor was opened.  Pending
 * deltas are in no snapshot.  So each cursor marks where they stood at its start.
 *
 * While all later changes to counters are the cursor's own, its functions see
 * those, as they do in any statement.  The first change from elsewhere overtakes
 * the cursor, and from then on they read the deltas at its mark, and the rows by
 * its snapshot alone.  Those two always agree.
 *
 * A cursor is any portal with a name.  Reads are matched to it by their snapshot,
 * which a VOLATILE function replaces with its own.
 */
#include "postgres.h"

#include "executor/executor.h"
#include "tcop/pquery.h"

#include "write/changes.h"
#include "write/cursors.h"

/* It lasts as long as the cursor's query. */
typedef struct Cursor
{
	Portal portal;
	Snapshot snapshot;
	const PendingSnapshot *deltas; /* NULL if they and the snapshot do not agree */
	bool overtaken;
	dlist_node link;
	MemoryContextCallback closed;
} Cursor;

static dlist_head cursors = DLIST_STATIC_INIT(cursors); /* oldest first */
static bool any_change; /* since the library was loaded */
static ExecutorStart_hook_type next_executor_start_hook;

static void
forget_cursor(void *cursor)
{
	dlist_delete(&((Cursor *) cursor)->link);
}

static Cursor *
add_active_cursor(const QueryDesc *query)
{
	MemoryContext context = query->estate->es_query_cxt;
	Cursor *cursor = MemoryContextAlloc(context, sizeof(Cursor));

	*cursor = (Cursor){.portal = ActivePortal,
					   .snapshot = query->snapshot,
					   .closed = {forget_cursor, cursor}};
	MemoryContextRegisterResetCallback(context, &cursor->closed);
	dlist_push_tail(&cursors, &cursor->link);
	return cursor;
}

static inline bool
a_cursor_is_active(void)
{
	return ActivePortal != NULL && ActivePortal->name[0] != '\0' &&
		   ActivePortal->strategy == PORTAL_ONE_SELECT;
}

static void
on_executor_start(QueryDesc *query, int flags)
{
	next_executor_start_hook(query, flags);
	if (a_cursor_is_active() && ActivePortal->status == PORTAL_DEFINED &&
		query->plannedstmt == linitial(ActivePortal->stmts))
	{
		Cursor *cursor = add_active_cursor(query);

		/* One that a STABLE function opens has an older snapshot; see changes.c. */
		if (!any_counter_changed_since(query->snapshot->curcid))
			cursor->deltas = pending_snapshot_for(query->estate->es_query_cxt);
	}
}

/* A cursor that we have not seen start is older than the library, and so than any delta. */
static void
notice_active_cursor(void)
{
	const QueryDesc *query = a_cursor_is_active() ? ActivePortal->queryDesc : NULL;
	dlist_iter iter;
	Cursor *cursor;

	if (query == NULL || query->estate == NULL)
		return;
	dlist_reverse_foreach(iter, &cursors)
		if (dlist_container(Cursor, link, iter.cur)->portal == ActivePortal)
			return;
	cursor = add_active_cursor(query);
	cursor->deltas = pending_snapshot_of_nothing();
	cursor->overtaken = any_change;
}

/* Call for every change to a counter's rows or deltas. */
void
overtake_cursors(void)
{
	dlist_iter iter;

	notice_active_cursor();
	any_change = true;
	dlist_foreach(iter, &cursors)
	{
		Cursor *cursor = dlist_container(Cursor, link, iter.cur);

		cursor->overtaken |= cursor->portal->status != PORTAL_ACTIVE;
	}
}

/* The deltas to read under this snapshot, or NULL unless it is an overtaken cursor's */
const PendingSnapshot *
deltas_of_cursor(Snapshot snapshot)
{
	dlist_iter iter;

	notice_active_cursor();
	dlist_foreach(iter, &cursors)
	{
		const Cursor *cursor = dlist_container(Cursor, link, iter.cur);

		/* Others can have its snapshot, or after a failure that address, while it is idle. */
		if (cursor->portal->status == PORTAL_ACTIVE && cursor->snapshot == snapshot &&
			cursor->overtaken)
			return cursor->deltas;
	}
	return NULL;
}

void
cursors_init(void)
{
	next_executor_start_hook =
		ExecutorStart_hook != NULL ? ExecutorStart_hook : standard_ExecutorStart;
	ExecutorStart_hook = on_executor_start;
}
