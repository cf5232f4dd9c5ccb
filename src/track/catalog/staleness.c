/*
 * staleness.c
 *		Counts that DDL makes stale where no event trigger can tell.
 *
 * Dropping a partition, or adding or dropping an attribute of a composite type
 * that a query reads, can be the side effect of almost any command.  The object
 * access hook sees them all, but runs in the middle of a catalog change, where
 * no statement can.  So it only lists the count.  The state row is written at
 * the next event trigger, repair or commit, and until then reads look here too.
 * A statement on the count's own tables (guard.c) is listed too, since it may be
 * about to empty the state table.
 */
#include "postgres.h"

#include "access/xact.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"

#include "track/inserts_only/inserts_only.h"

typedef struct StaleCount
{
	Oid view;
	SubTransactionId since;
	SubTransactionId written_in; /* invalid until it has its state row */
} StaleCount;

static List *stale_counts; /* in TopTransactionContext */
static bool too_late;	   /* has the commit written the last state rows? */

void
mark_stale(Oid view)
{
	Tracker *tracker = tracker_try_open(view, RowExclusiveLock);

	if (tracker == NULL)
		require_stale(view);
	else if (!tracker->parts.inserts_only)
		add_state(tracker, STATE_STALE);
}

/* Is the count listed here, and still without its state row? */
bool
is_about_to_be_stale(Oid view)
{
	ListCell *cell;

	foreach(cell, stale_counts)
	{
		const StaleCount *count = lfirst(cell);

		if (count->view == view && count->written_in == InvalidSubTransactionId)
			return true;
	}
	return false;
}

void
write_stale_states(void)
{
	/* A trigger on a state table could add to the list meanwhile. */
	for (int i = 0; i < list_length(stale_counts); i++)
	{
		StaleCount *count = list_nth(stale_counts, i);

		if (count->written_in != InvalidSubTransactionId)
			continue;
		count->written_in = GetCurrentSubTransactionId();
		if (get_rel_name(count->view) != NULL)
			mark_stale(count->view);
	}
}

/* Unless it has inserts_only */
void
list_as_stale(Oid view)
{
	MemoryContext caller;
	StaleCount *count;
	TrackedParts parts;

	if (is_about_to_be_stale(view) || !read_parts(view, &parts) || parts.inserts_only)
		return;
	/* ON COMMIT DROP, which comes after the last chance to write a state row */
	if (too_late)
		ereport(
			ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
			errmsg("cannot change a type that tracked count \"%s\" reads during commit",
				   get_rel_name(view)));
	caller = MemoryContextSwitchTo(TopTransactionContext);
	count = palloc(sizeof(StaleCount));
	*count = (StaleCount){.view = view, .since = GetCurrentSubTransactionId()};
	stale_counts = lappend(stale_counts, count);
	MemoryContextSwitchTo(caller);
}

/* The count has just been emptied along with its source. */
void
unlist_as_stale(Oid view)
{
	ListCell *cell;

	foreach(cell, stale_counts)
	{
		StaleCount *count = lfirst(cell);

		if (count->view == view && count->written_in == InvalidSubTransactionId)
			count->written_in = GetCurrentSubTransactionId();
	}
}

/* Returns whether a user's function may have run. */
bool
staleness_before_commit(void)
{
	too_late = true;
	unbroken_before_commit();
	write_stale_states();
	restore_before_commit();
	return stale_counts != NIL;
}

void
staleness_at_xact_end(void)
{
	stale_counts = NIL;
	too_late = false;
	unbroken_at_xact_end();
	restore_at_xact_end();
}

/* Subtransactions are numbered as they start, so those from this one on are inside it. */
void
staleness_at_subxact_end(bool committed, SubTransactionId subxact,
						 SubTransactionId parent)
{
	ListCell *cell;

	restore_at_subxact_end(committed, subxact, parent);
	if (committed)
		return;
	foreach(cell, stale_counts)
	{
		StaleCount *count = lfirst(cell);

		if (count->since >= subxact)
			stale_counts = foreach_delete_current(stale_counts, cell);
		else if (count->written_in >= subxact)
			count->written_in = InvalidSubTransactionId;
	}
}
