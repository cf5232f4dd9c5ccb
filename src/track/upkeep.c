/*
 * upkeep.c
 *		What the upkeep worker does for a tracked count: it recounts one that is stale.
 *
 * The worker asks needs_recount of every count whenever request_mending has been called,
 * and again after a failure.  Each call has a transaction of its own, with a snapshot.
 *
 * It leaves alone a count whose triggers are off or missing.  Somebody has done that on
 * purpose, or a restore is half way, and to put them back would hold up writers.
 */
#include "postgres.h"

#include "miscadmin.h"

#include "admin/admin.h"
#include "table/node.h"
#include "table/role.h"
#include "track/track.h"
#include "track/upkeep.h"
#include "upkeep/upkeep.h"

bool
needs_recount(Oid view)
{
	TrackedParts parts;
	const Tracker *tracker;
	const char *state;

	if (!read_parts(view, &parts) || parts.inserts_only ||
		OidIsValid(view_replaced_by(view)) || !is_state_of(view, parts.state))
		return false;
	if ((state = current_state(&parts)) == NULL || strcmp(state, STATE_STALE) != 0)
		return false;

	/* A subscribed count is recounted by its publisher. */
	tracker = tracker_try_open(view, AccessShareLock);
	return tracker != NULL && !has_stray_trigger(tracker) &&
		   trigger_fault(tracker) == NULL &&
		   !is_within_subscription(tracker->table->relid);
}

void
recount_as_owner(Oid view)
{
	SavedRole saved;

	become_owner_for_ddl(owner_of(view), &saved);
	(void) repair(view, NULL);
	restore_role(&saved);
}

/* A problem for sc_health, with why the worker has not cured it.  This also asks it to. */
const char *
with_recount_failure(Oid view, const char *problem)
{
	MendFailure failure;

	request_mending();
	if (!find_mend_failure(view, &failure))
		return problem;
	if (owns_relation(view, GetUserId()))
		return psprintf("%s, and recounting it failed: %s", problem, failure.message);
	return psprintf("%s, and recounting it failed with SQLSTATE %s", problem,
					unpack_sql_state(failure.sqlerrcode));
}
