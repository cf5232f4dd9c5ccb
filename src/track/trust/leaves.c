/*
 * leaves.c
 *		Rows that come or go with a whole table, and fire no row trigger.
 */
#include "postgres.h"

#include "catalog/partition.h"
#include "utils/guc_tables.h"
#include "utils/lsyscache.h"

#include "support/role.h"
#include "support/sql.h"
#include "track/trust/trust.h"
#include "write/pending.h"

/* By the time of sql_drop, nothing would tell whose partition it was. */
void
note_dropped_partition(Oid relid)
{
	List *views = NIL;
	ListCell *cell;

	if (get_rel_relkind(relid) != RELKIND_RELATION || !get_rel_relispartition(relid))
		return;
	/* A parent that is being dropped too may have lost its triggers already. */
	foreach(cell, get_partition_ancestors(relid))
		views = list_concat_unique_oid(views, recountable_counts_of(lfirst_oid(cell)));
	if (views != NIL && !holds_no_rows(relid))
		foreach(cell, views)
			mark_stale(lfirst_oid(cell));
}

/* Like the source, the counts then look empty even to older snapshots. */
static void
truncate_counts(Tracker *tracker)
{
	SavedRole saved;
	ListCell *cell;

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
 * BEFORE a partition is truncated, the counts become stale: even an empty one
 * may yet be written by another trigger.  AFTER the whole source is, they are
 * truncated too, state and all.
 */
void
follow_truncate(Tracker *tracker, Oid relid)
{
	if (relid != tracker->parts.source)
	{
		mark_stale(tracker->table->view);
		return;
	}

	/* Readers of a min or max lock the counts before the source, so we cannot lock them out. */
	if (looks_up_extremes(&tracker->query))
	{
		mark_stale(tracker->table->view);
		(void) recount(tracker);
	}
	else
		truncate_counts(tracker);

	/* That has emptied the state table, but a trigger may still be off. */
	if (trigger_fault(tracker) != NULL)
		mark_stale(tracker->table->view);
}

void
follow_attach(Oid view, Tracker *tracker, Oid top)
{
	if (tracker == NULL || !holds_no_rows(top))
		mark_stale(view);
}

void
follow_detach(Oid view, Oid leaf)
{
	if (!holds_no_rows(leaf))
		mark_stale(view);
	unwatch_truncation(view, leaf);
}
