/*
 * upkeep.c
 *		What the upkeep worker does for a tracked count: it recounts one that is stale,
 *		or that has not been verified since it was restored.
 *
 * The worker asks needs_recount of every count whenever request_mending has been called,
 * and again after a failure.  Each call has a transaction of its own, with a snapshot.
 *
 * It leaves alone a count whose triggers are off or missing.  Somebody has done that on
 * purpose, or a restore is half way, and to put them back would hold up writers.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "utils/lsyscache.h"

#include "support/role.h"
#include "table/node.h"
#include "track/trust/trust.h"
#include "worker/upkeep.h"

/* A subscriber cannot correct a copy, but can find that it is right again. */
static bool
may_check_copy(const Tracker *tracker)
{
	bool receives_rows = false;
	ListCell *cell;

	foreach(cell, leaf_tables(tracker->parts.source, NoLock))
		receives_rows |= is_within_subscription(lfirst_oid(cell));
	return receives_rows && !is_being_copied(tracker->table->relid) &&
		   !read_state(tracker->parts.state).is_retracked;
}

/* Is it stale or unverified, in a way that the worker can cure? */
bool
needs_recount(Oid view)
{
	TrackedParts parts;
	const Tracker *tracker;
	const char *state;

	if (!read_parts(view, &parts) || OidIsValid(view_replaced_by(view)) ||
		!is_state_of(view, parts.state))
		return false;
	state = current_state(&parts);
	if (state != NULL ? strcmp(state, STATE_STALE) != 0 : !is_unverified(&parts))
		return false;

	tracker = tracker_try_open(view, AccessShareLock);
	return tracker != NULL && stray_trigger(tracker) == NULL &&
		   triggers_cover_source(view, &parts) &&
		   (state == NULL || !is_within_subscription(tracker->table->relid) ||
			may_check_copy(tracker));
}

/* For a count of which needs_recount has just been true */
void
recount_as_owner(Oid view)
{
	const Tracker *tracker;
	SavedRole saved;
	bool is_stale;

	become_owner_for_ddl(owner_of(view), &saved);
	(void) lock_for_refill(view);
	tracker = tracker_open(view, RowExclusiveLock);
	is_stale = current_state(&tracker->parts) != NULL;

	/* As for a lock, the worker soon comes back. */
	if (!is_stale && counts_are_being_loaded(view))
		ereport(ERROR, errcode(ERRCODE_LOCK_NOT_AVAILABLE),
				errmsg("tracked count \"%s\" is being restored", get_rel_name(view)));
	if (!is_stale && is_within_subscription(tracker->table->relid))
		delete_visible_rows(tracker->parts.state); /* its publisher verifies it */
	else
		(void) repair(view, NULL);
	restore_role(&saved);
}

/* For sc_health, to follow "failed" */
const char *
cause_of(Oid view, const MendFailure *failure)
{
	return owns_relation(view, GetUserId())
			   ? psprintf(": %s", failure->message)
			   : psprintf(" with SQLSTATE %s", unpack_sql_state(failure->sqlerrcode));
}

/* A problem for sc_health, with why the worker has not cured it.  This also asks it to. */
const char *
with_recount_failure(Oid view, const char *problem)
{
	MendFailure failure;

	request_mending();
	if (!find_mend_failure(count_shown_for(view), &failure))
		return problem;
	return psprintf("%s, and recounting it failed%s", problem,
					cause_of(view, &failure));
}
