/*
 * backfill.c
 *		The first filling of an inserts_only count.
 *
 * Locking rules: it cannot subtract what its triggers have counted so far.  So it shuts writers
 * out for a moment, to take its snapshot and to delete what they have counted up to that.
 */
#include "postgres.h"

#include "catalog/pg_inherits.h"
#include "storage/lmgr.h"
#include "utils/lsyscache.h"
#include "utils/snapmgr.h"

#include "track/inserts_only/inserts_only.h"
#include "write/write.h"

/* Leaves an active snapshot in which an inserts_only count has counted nothing. */
static void
start_afresh(Tracker *tracker)
{
	Oid buckets = tracker->table->relid;
	const char *state;
	ListCell *cell;

	push_fresh_snapshot();
	state = current_state(&tracker->parts);
	PopActiveSnapshot();
	if (state == NULL || strcmp(state, STATE_BACKFILLING) != 0)
		refuse_for_history(tracker->table->view, "repair");

	/* ATTACH PARTITION counts its own rows, which we must not see as well. */
	foreach(cell, find_all_inheritors(tracker->parts.source, NoLock, NULL))
		if (get_rel_relkind(lfirst_oid(cell)) == RELKIND_PARTITIONED_TABLE)
			lock_relation_until_end(lfirst_oid(cell), ShareUpdateExclusiveLock);

	LockRelationOid(buckets, ShareLock);
	push_fresh_snapshot();
	delete_visible_rows(buckets);
	UnlockRelationOid(buckets, ShareLock);
}

/* From the source's rows, or from the history of the count that this one replaces */
int64
fill_once(Tracker *tracker, const History *history)
{
	int64 groups;

	Assert(is_locked_in(tracker->table->view, ShareUpdateExclusiveLock));
	flush_table(tracker->table->relid);
	start_afresh(tracker);
	if (history != NULL)
		copy_history(history, tracker);
	else
		scan_source(tracker, tracker->parts.source, tracker->table->owner, NULL,
					add_delta, NULL);

	/* A group that has expired from a history must not come back in new measures. */
	groups = write_differences(tracker, row_is_hidden);
	delete_visible_rows(tracker->parts.state);
	PopActiveSnapshot();
	return groups;
}
