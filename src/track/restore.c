/*
 * restore.c
 *		Loading a dump's data into a count that has its triggers already.
 *
 * A data-only dump has the source's rows and their counts, and a restore loads them in
 * either order, or at once from several sessions.  It may also have the rows alone.  So
 * the rows are counted until the dump's counts come.  Those take the place of what has
 * been counted, and the rows that follow are passed over.
 *
 * Locking rules: the sessions of a restore tell each other how far they are by shared
 * locks, which they hold until they disconnect.  The counts are loaded under ShareLock on
 * the source, so a statement that loads rows is wholly before them or after.
 */
#include "postgres.h"

#include "catalog/namespace.h"
#include "catalog/pg_inherits.h"
#include "miscadmin.h"
#include "utils/guc.h"
#include "utils/lsyscache.h"

#include "track/track.h"
#include "write/claim.h"
#include "write/pending.h"
#include "write/write.h"

typedef enum Milestone
{
	FOUND_COUNT_EMPTY,
	LOADED_COUNTS
} Milestone;

/* Some schema tools turn off check_function_bodies too, but only a dump empties the path. */
bool
session_is_restoring(void)
{
	return !check_function_bodies && namespace_search_path[0] == '\0';
}

static LOCKTAG
lock_for(Oid view, Milestone milestone)
{
	LOCKTAG tag;

	SET_LOCKTAG_ADVISORY(tag, MyDatabaseId, view, milestone, KIND_LOCK_CLASS);
	return tag;
}

/* By any session that is still connected */
static bool
was_reached(Oid view, Milestone milestone)
{
	LOCKTAG tag = lock_for(view, milestone);

	return holds_lock(&tag, ShareLock) || is_locked_by_anybody(&tag, ShareLock);
}

static void
reach(Oid view, Milestone milestone)
{
	LOCKTAG tag = lock_for(view, milestone);

	if (!holds_lock(&tag, ShareLock))
		(void) LockAcquire(&tag, ShareLock, true, false);
}

/* If so, the count may be waiting for its rows. */
bool
counts_are_being_loaded(Oid view)
{
	return was_reached(view, LOADED_COUNTS);
}

static bool
has_counted_nothing(const Tracker *tracker)
{
	return !list_member_oid(pending_tables(), tracker->table->relid) &&
		   part_is_empty(tracker->table->relid);
}

/* A restore is about to insert into the source.  Are those rows in the counts already? */
bool
restored_rows_are_counted(const Tracker *tracker)
{
	Oid view = tracker->table->view;

	if (was_reached(view, LOADED_COUNTS))
	{
		reach(view, LOADED_COUNTS);
		ask_for_verification(view, &tracker->parts);
		return true;
	}
	if (was_reached(view, FOUND_COUNT_EMPTY) || has_counted_nothing(tracker))
		reach(view, FOUND_COUNT_EMPTY);
	else if (is_unverified(&tracker->parts))
		list_as_stale(view); /* an earlier session may have loaded their counts */
	return false;
}

/* A restore is about to insert into the bucket table. */
void
begin_loading_counts(Oid view)
{
	TrackedParts parts;
	const Tracker *tracker;
	bool began_empty;

	if (was_reached(view, LOADED_COUNTS))
		return;
	parts = lock_for_refill(view);
	lock_relation_until_end(parts.source, ShareLock);
	(void) find_all_inheritors(parts.source, ShareLock, NULL);
	tracker = tracker_open(view, RowExclusiveLock);

	began_empty = was_reached(view, FOUND_COUNT_EMPTY) || has_counted_nothing(tracker);
	if (!began_empty && parts.inserts_only)
		ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				errmsg("cannot restore the counts of \"%s\", which has counts already",
					   get_rel_name(view)),
				errdetail("Rows that are in both would be counted twice."),
				errhint("Empty %s and %s, and restore both.",
						qualified_name(parts.source), tracker->table->name));
	flush_table(tracker->table->relid);
	empty_part(tracker->table->relid);
	if (began_empty)
	{
		reach(view, LOADED_COUNTS);
		ask_for_verification(view, &parts);
	}
	else
		list_as_stale(view);
}
