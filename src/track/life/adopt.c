/*
 * adopt.c
 *		Taking in a count that was made elsewhere: from a dump, or by an earlier release.
 *
 * It may lack some of today's format, and nothing tells whether it is right: a dump can
 * leave out a table's rows, and triggers were once easy to bypass.  So it is readable at
 * once, and the upkeep worker verifies it.
 *
 * A restore makes a table's triggers after it has loaded that table, but the tables in any
 * order.  So each part is taken in by itself, as it gets its trigger.
 */
#include "postgres.h"

#include "utils/guc.h"
#include "utils/lsyscache.h"

#include "ddl/ddl.h"
#include "support/sql.h"
#include "support/subtransaction.h"
#include "table/node.h"
#include "track/life/life.h"
#include "worker/upkeep.h"

PG_FUNCTION_INFO_V1(sc_track_record_names);
PG_FUNCTION_INFO_V1(sc_track_upgrade);

/* Gives a bucket table or a state table what earlier releases did not. */
static void
adopt_table(Oid view, Oid relid)
{
	if (get_rel_persistence(relid) == RELPERSISTENCE_UNLOGGED &&
		!OidIsValid(view_replaced_by(view)))
		spi_run("ALTER TABLE %s SET LOGGED", qualified_name(relid));
	guard_part(relid);
}

/* After CREATE TRIGGER.  Every dump turns check_function_bodies off. */
void
adopt_new_triggers(const DdlCommand *command)
{
	TrackedParts parts;
	ListCell *table;
	ListCell *cell;

	foreach(table, command->effects.linked_tables)
	{
		Oid relid = lfirst_oid(table);
		Oid view = count_stored_in(relid, &parts);

		if (get_rel_relkind(relid) == RELKIND_VIEW)
			complete_record(count_claimed_by(relid));
		else if (OidIsValid(view))
		{
			adopt_table(view, relid);
			if (relid == parts.state && !check_function_bodies)
				ask_for_verification(view, &parts);
		}
		view = count_claimed_by(relid);
		if (!check_function_bodies && is_linked_up(view, &parts) &&
			kind_of_count(&parts)->adopt != NULL)
			kind_of_count(&parts)->adopt(view);
	}
	foreach(table, command->effects.touched_tables)
	{
		foreach(cell, counters_tracking(lfirst_oid(table)))
			if (read_parts(lfirst_oid(cell), &parts) &&
				parts.source == lfirst_oid(table))
				renew_triggers(lfirst_oid(cell), &parts);

		/* This may be the last trigger that the worker has been waiting for. */
		if (!check_function_bodies &&
			(count_triggers_on(lfirst_oid(table)) != NIL ||
			 OidIsValid(count_stored_in(lfirst_oid(table), &parts))))
			request_mending();
	}
}

/* Has a subscription been bringing rows past its triggers? */
static bool
misses_replicated_rows(const Tracker *tracker)
{
	ListCell *cell;

	if (is_within_subscription(tracker->table->relid))
		return false;
	foreach(cell, triggers_under(tracker->table->view, tracker->parts.source))
	{
		const CountTrigger *trigger = lfirst(cell);

		if (trigger->job == COUNTS_ROWS && trigger->firing != TRIGGER_FIRES_ALWAYS &&
			is_within_subscription(trigger->relid))
			return true;
	}
	return false;
}

/* It writes the row at once, so that a failure to do so can be caught. */
static void
give_up_on_count(Oid view)
{
	mark_stale(view);
	write_stale_states();
}

/* Brings a count to today's format, and makes it stale if it plainly has missed rows. */
static void
upgrade_count(Oid view)
{
	TrackedParts parts;
	const Tracker *tracker;

	if (!read_parts(view, &parts) || !is_state_of(view, parts.state))
		return;
	(void) lock_source_first(view, ShareRowExclusiveLock);
	complete_record(view);
	if ((tracker = tracker_try_open(view, RowExclusiveLock)) == NULL)
	{
		give_up_on_count(view);
		return;
	}
	if (trigger_fault(tracker) != NULL || misses_replicated_rows(tracker))
		mark_stale(view);
	if (kind_of_count(&parts)->adopt != NULL)
		kind_of_count(&parts)->adopt(view);
	ask_for_verification(view, &parts);
	adopt_table(view, tracker->table->relid);
	adopt_table(view, parts.state);
	renew_triggers(view, &parts);
	arm_triggers(view, parts.source, true);
	write_stale_states();
}

/* False if it can never succeed */
static bool
succeeds(void (*action)(Oid view), Oid view)
{
	ErrorData *failure = try_on_relation(action, view);

	if (failure != NULL && !error_is_lasting(failure))
		ReThrowError(failure);
	return failure == NULL;
}

/* For the upgrade from 1.0.  A broken count must not stop that. */
Datum
sc_track_record_names(PG_FUNCTION_ARGS)
{
	ListCell *cell;

	foreach(cell, tracked_views())
		(void) succeeds(complete_record, lfirst_oid(cell));
	PG_RETURN_VOID();
}

/* For the upgrade scripts.  A broken count must not stop them. */
Datum
sc_track_upgrade(PG_FUNCTION_ARGS)
{
	int guc_level = begin_ddl("ALTER EXTENSION");
	ListCell *cell;

	foreach(cell, tracked_views())
		if (!succeeds(upgrade_count, lfirst_oid(cell)))
			(void) succeeds(give_up_on_count, lfirst_oid(cell));
	end_ddl(guc_level);
	PG_RETURN_VOID();
}
