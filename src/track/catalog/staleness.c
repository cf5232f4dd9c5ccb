/*
 * staleness.c
 *		Making a count stale.
 *
 * That can be the side effect of almost any command, which the object access hook sees in
 * the middle of a catalog change, where no statement can run.  Or the command may be about
 * to empty the state table.  So the count is only listed.  Its state row is written at the
 * next event trigger, recount or commit, and until then reads look here too.
 */
#include "postgres.h"

#include "access/xact.h"
#include "storage/lmgr.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"

#include "track/catalog/catalog.h"

typedef struct StaleCount
{
	Oid view;
	SubTransactionId since;
	SubTransactionId written_in; /* invalid until it has its state row */
} StaleCount;

static List *stale_counts; /* in TopTransactionContext */
static bool too_late;	   /* has the commit written the last state rows? */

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

/* Would a new snapshot find a reason not to read the count, its triggers apart? */
bool
state_lasts(const TrackedParts *parts)
{
	State state = read_state(parts->state);

	return state.lasts || is_about_to_be_stale(state.view);
}

/* Gives the listed counts their state rows.  Statements must be able to run. */
void
write_stale_states(void)
{
	/* A trigger on a state table could add to the list meanwhile. */
	for (int i = 0; i < list_length(stale_counts); i++)
	{
		StaleCount *count = list_nth(stale_counts, i);
		TrackedParts parts;

		if (count->written_in != InvalidSubTransactionId)
			continue;
		count->written_in = GetCurrentSubTransactionId();
		LockRelationOid(count->view,
						RowExclusiveLock); /* against a change of its parts */
		if (read_parts(count->view, &parts))
			ensure_state(count->view, &parts, STATE_STALE);
	}
}

/* Its reads fail from now on.  This runs no statement and takes no lock. */
void
mark_stale(Oid view)
{
	MemoryContext caller;
	StaleCount *count;

	if (is_about_to_be_stale(view))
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
unmark_stale(Oid view)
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
	write_stale_states();
	return stale_counts != NIL;
}

void
staleness_at_xact_end(void)
{
	stale_counts = NIL;
	too_late = false;
}

/* Subtransactions are numbered as they start, so those from this one on are inside it. */
void
staleness_at_subxact_abort(SubTransactionId subxact)
{
	ListCell *cell;

	foreach(cell, stale_counts)
	{
		StaleCount *count = lfirst(cell);

		if (count->since >= subxact)
			stale_counts = foreach_delete_current(stale_counts, cell);
		else if (count->written_in >= subxact)
			count->written_in = InvalidSubTransactionId;
	}
}
