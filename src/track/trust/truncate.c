/*
 * truncate.c
 *		Following TRUNCATE.
 */
#include "postgres.h"

#include "utils/lsyscache.h"

#include "support/role.h"
#include "support/sql.h"
#include "track/trust/trust.h"
#include "write/pending.h"

/* Like the source, the counts then look empty even to older snapshots. */
static void
truncate_counts(Tracker *tracker)
{
	SavedRole saved;
	ListCell *cell;

	Assert(is_locked_in(tracker->parts.source, AccessExclusiveLock));
	pending_discard(tracker->table->relid);
	become_owner_for_ddl(tracker->table->owner, &saved);
	spi_connect();
	/* A statement that truncates every table has them open, and has emptied them. */
	foreach(cell, list_make2_oid(tracker->table->relid, tracker->parts.state))
		if (!holds_no_rows(lfirst_oid(cell)))
			spi_run("TRUNCATE %s", qualified_name(lfirst_oid(cell)));
	spi_finish();
	restore_role(&saved);
	unmark_stale(tracker->table->view);

	/* A trigger that fired before ours may have written new rows. */
	if (!holds_no_rows(tracker->parts.source))
		count_latest_rows(tracker, tracker->parts.source, tracker->table->owner);
}

/*
 * BEFORE a partition is truncated, its rows are taken out.  AFTER the whole source is, the
 * counts are truncated too, state and all, so then no partition need be read.
 */
void
follow_truncate(Tracker *tracker, Oid relid)
{
	if (relid != tracker->parts.source)
	{
		/* A TRUNCATE has all its tables locked and open before it fires a trigger. */
		if (is_in_use_under(tracker->parts.source, AccessExclusiveLock) ||
			get_rel_relkind(relid) != RELKIND_RELATION)
			mark_stale(tracker->table->view);
		else /* this context lasts until the statement's last trigger has fired */
			take_leaf_out(tracker->table->view, relid, CurrentMemoryContext);
		return;
	}

	if (OidIsValid(tracker->table->whole))
	{
		bool had_state;

		/* The filed rows of a part must stay until the stages above have let go of them. */
		note_repartitioning(&tracker->parts);
		(void) recount(tracker, &had_state);

		/* A stage may have been the reason. */
		if (had_state)
			compound_counts->refile(tracker->table->whole);
	}
	else if (looks_up_extremes(&tracker->query))
	{
		/* Its readers lock the counts before the source, so we cannot lock them out. */
		mark_stale(tracker->table->view);
		(void) recount(tracker, NULL);
	}
	else
		truncate_counts(tracker);

	/* That has emptied the state table, but a trigger may still be off. */
	if (trigger_fault(tracker) != NULL)
		mark_stale(tracker->table->view);
}
