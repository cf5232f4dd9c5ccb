/*
 * repair.c
 *		Filling and repairing a count through joins, and what is wrong with one.
 *
 * It has no state of its own: it is readable when all its bases are.  Whatever may have
 * spoiled a stage makes a base stale, and so no base is recounted without filing afresh.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "utils/lsyscache.h"
#include "utils/snapmgr.h"

#include "join/life/life.h"
#include "monitor/monitor.h"
#include "support/role.h"
#include "support/sql.h"
#include "support/subtransaction.h"
#include "table/node.h"
#include "worker/upkeep.h"
#include "write/changes.h"

static void
lock_for_recount(Oid view)
{
	ListCell *cell;

	lock_relation_until_end(view, ShareUpdateExclusiveLock);
	foreach(cell, bases_of(view))
		(void) lock_for_refill(lfirst_oid(cell));
	(void) chain_of(counter_open(view, RowExclusiveLock));
	(void) lock_filing(view, true);
}

static bool
is_copy(Oid view)
{
	return is_within_subscription(bucket_table_of(view));
}

void
fill_joined_count(Oid view)
{
	ListCell *cell;

	lock_for_recount(view);
	foreach(cell, bases_of(view))
		(void) repair(lfirst_oid(cell), NULL);
	if (!is_copy(view))
		file_afresh(view);
}

static void
count_wrong_groups(void *arg)
{
	int64 *view_then_count = arg;

	push_fresh_snapshot();
	*view_then_count = count_differences((Oid) *view_then_count);
	PopActiveSnapshot();
}

/* Returns the number of groups corrected, which is 0 if the count was past being read. */
int64
repair_joined_count(Oid view)
{
	int64 corrected = view;
	ErrorData *failure;

	lock_for_recount(view);
	failure = try_in_subtransaction(count_wrong_groups, &corrected, false);
	if (failure != NULL && !error_is_lasting(failure))
		ReThrowError(failure);
	fill_joined_count(view);
	return failure == NULL ? corrected : 0;
}

/* The kind's needs_mending */
bool
has_base_to_recount(Oid view)
{
	ListCell *cell;

	foreach(cell, OidIsValid(view_replaced_by(view)) ? NIL : bases_of(view))
		if (needs_recount(lfirst_oid(cell)))
			return true;
	return false;
}

/* The kind's mend */
void
recount_bases(Oid view)
{
	SavedRole saved;
	ListCell *cell;

	become_owner_for_ddl(owner_of(view), &saved);
	lock_for_recount(view);
	foreach(cell, bases_of(view))
		if (needs_recount(lfirst_oid(cell)))
			recount_as_owner(lfirst_oid(cell));
	if (!is_copy(view))
		file_afresh(view);
	restore_role(&saved);
}

/* The worst that is wrong with a base.  The source is that base's, or else the first one's. */
void
diagnose_joined_count(const CounterTable *count, Diagnosis *diagnosis)
{
	MendFailure failure;
	ListCell *cell;

	if (OidIsValid(view_replaced_by(count->view)) &&
		!may_be_filling(view_replaced_by(count->view)))
		note_problem(diagnosis, STATE_READY, "an interrupted sc_retrack left it behind",
					 call_sql("SELECT", "sc_untrack", count->view));
	if (bases_of(count->view) == NIL)
	{
		note_problem(diagnosis, STATE_STALE, "it is suspended",
					 call_sql("CALL", "sc_retrack", count->view));
		return;
	}
	foreach(cell, chain_of(unconstify(CounterTable *, count))->parts)
	{
		const ChainPart *part = lfirst(cell);
		const CounterTable *table = open_part(count, part->view, AccessShareLock);
		Diagnosis of_base = {.state = STATE_READY};

		if (!part->is_base)
			continue;
		diagnose_count(table, &of_base);
		if (!OidIsValid(diagnosis->source) ||
			(diagnosis->problem == NULL && of_base.problem != NULL))
			diagnosis->source = of_base.source;
		if (strcmp(diagnosis->state, STATE_READY) == 0)
			diagnosis->state = of_base.state;
		if (of_base.problem != NULL)
			note_problem(diagnosis, of_base.state, of_base.problem, of_base.remedy);
	}
	if (find_mend_failure(count->view, &failure) && !lacks_a_part(failure.sqlerrcode))
	{
		note_unsettled_key();
		note_problem(
			diagnosis, STATE_READY,
			psprintf("filing its changes failed%s", cause_of(count->view, &failure)),
			NULL);
	}
}
