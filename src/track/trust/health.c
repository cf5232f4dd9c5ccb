/*
 * health.c
 *		The ways in which a tracked count is, or may be, wrong.
 */
#include "postgres.h"

#include "access/xlog.h"
#include "miscadmin.h"
#include "storage/lmgr.h"
#include "utils/builtins.h"
#include "utils/rls.h"

#include "monitor/monitor.h"
#include "support/role.h"
#include "support/subtransaction.h"
#include "track/trust/trust.h"
#include "worker/upkeep.h"

#define STATE_RIGHTS (ACL_INSERT | ACL_DELETE | ACL_TRUNCATE)

/* GetLockConflicts would miss a holder that is between two transactions. */
static bool
is_locked_by_anybody(const LOCKTAG *tag, LOCKMODE lockmode)
{
	LockData *all = GetLockStatusData();
	bool locked = false;

	for (int i = 0; i < all->nelements; i++)
		locked |= memcmp(&all->locks[i].locktag, tag, sizeof(LOCKTAG)) == 0 &&
				  (all->locks[i].holdMask & LOCKBIT_ON(lockmode)) != 0;
	pfree(all->locks);
	pfree(all);
	return locked;
}

/* sc_track, sc_repair and sc_retrack hold this lock while they work, which a standby cannot see. */
bool
may_be_filling(Oid view)
{
	LOCKTAG tag;

	SET_LOCKTAG_RELATION(tag, MyDatabaseId, view);
	return is_locked_by_anybody(&tag, ShareUpdateExclusiveLock) || RecoveryInProgress();
}

/* The source's owner sees every row, unless row security is forced. */
static char *
unhide_sql(Oid view, Oid source)
{
	if (has_privs_of_role(owner_of(view), owner_of(source)))
		return psprintf("ALTER TABLE %s NO FORCE ROW LEVEL SECURITY",
						qualified_name(source));
	return psprintf("ALTER VIEW %s OWNER TO %s", qualified_name(view),
					quote_identifier(GetUserNameFromId(owner_of(source), false)));
}

static void
read_query_again(Oid view)
{
	TrackedParts parts;
	SavedRole saved;

	/* Parsing a constant runs the checks of its domains. */
	become_owner(owner_of(view), true, &saved);
	if (read_parts(view, &parts))
		(void) reread_query(view, &parts);
	restore_role(&saved);
}

/* A remedy has to work, and only the user can write a new query. */
static void
diagnose_suspension(Oid view, Diagnosis *diagnosis)
{
	ErrorData *failure = try_on_relation(read_query_again, view);

	if (failure == NULL)
		note_problem(diagnosis, STATE_STALE, "it is suspended",
					 call_sql("CALL", "sc_retrack", view));
	else if (error_is_lasting(failure))
		note_problem(diagnosis, STATE_STALE,
					 "it is suspended, and sc_retrack needs a query for the new types",
					 NULL);
	else
		ReThrowError(failure);
}

/* For a count whose parts agree with each other */
static void
diagnose_tracker(const Tracker *tracker, const char *state, Diagnosis *diagnosis)
{
	Oid view = tracker->table->view;
	Oid owner = tracker->table->owner;
	const TrackedParts *parts = &tracker->parts;
	const char *fault = trigger_fault(tracker);
	const char *name = name_with_new_meaning(tracker);

	if (check_enable_rls(parts->source, owner, true) == RLS_ENABLED)
		note_problem(diagnosis, STATE_BROKEN,
					 "row security hides rows of its table from its owner",
					 unhide_sql(view, parts->source));
	if (looks_up_extremes(&tracker->query) && !may_read_source(&tracker->query, owner))
		note_problem(diagnosis, STATE_BROKEN,
					 "its owner may not read its table, where it looks up min and max",
					 psprintf("GRANT SELECT ON %s TO %s", qualified_name(parts->source),
							  quote_identifier(GetUserNameFromId(owner, false))));
	if (pg_class_aclmask(parts->state, owner, STATE_RIGHTS, ACLMASK_ALL) !=
		STATE_RIGHTS)
		note_problem(diagnosis, STATE_BROKEN,
					 "its owner may not change its state table",
					 psprintf("GRANT ALL ON %s TO %s", qualified_name(parts->state),
							  quote_identifier(GetUserNameFromId(owner, false))));
	/* In this order, since the backfill can end at any moment */
	if (state != NULL && strcmp(state, STATE_BACKFILLING) == 0 &&
		!may_be_filling(view) && state_lasts(parts))
		note_problem(diagnosis, state, "its backfill was interrupted",
					 call_sql("SELECT", "sc_repair", view));
	if (fault != NULL)
		note_problem(diagnosis, STATE_BROKEN, fault, recount_sql(view, parts));
	if (state != NULL && strcmp(state, STATE_STALE) == 0)
		note_problem(
			diagnosis, state,
			with_recount_failure(view, "it is stale: it could not follow a change"),
			recount_sql(view, parts));
	if (is_unverified(parts))
		request_mending();
	if (name != NULL)
		note_problem(diagnosis, STATE_READY,
					 psprintf("%s is no longer the one that it counts", name),
					 call_sql("CALL", "sc_retrack", view));
}

/* The most basic problem comes first, since it hides the others. */
void
diagnose_count(const CounterTable *table, Diagnosis *diagnosis)
{
	Oid view = table->view;
	Oid replaced = view_replaced_by(view);
	TrackedParts parts;
	const char *state;

	if (!read_parts(view, &parts))
	{
		note_problem(diagnosis, STATE_BROKEN, "its view was replaced", NULL);
		return;
	}
	diagnosis->source = parts.source;

	/* A cascading drop can lock the query before the view, so to wait could deadlock. */
	if (!ConditionalLockRelationOid(parts.query, AccessShareLock))
	{
		diagnosis->state = STATE_LOCKED;
		return;
	}
	if (!is_state_of(view, parts.state) ||
		find_count_trigger(view, parts.query, LINKS_QUERY) == NULL)
	{
		note_problem(diagnosis, STATE_BROKEN,
					 "it has lost the link to one of its parts",
					 call_sql("SELECT", "sc_untrack", view));
		return;
	}
	if ((state = current_state(&parts)) != NULL)
		diagnosis->state = state;

	if (OidIsValid(replaced))
	{
		if (!may_be_filling(replaced))
			note_problem(diagnosis, STATE_READY,
						 "an interrupted sc_retrack left it behind",
						 call_sql("SELECT", "sc_untrack", view));
	}
	else if (is_suspended(record_of(view, parts.query)))
		diagnose_suspension(view, diagnosis);
	else if (needs_retracking(view))
		note_problem(diagnosis, STATE_BROKEN, "its query or its triggers were replaced",
					 call_sql("CALL", "sc_retrack", view));
	else
		diagnose_tracker(tracker_open(view, AccessShareLock), state, diagnosis);
}
