/*
 * events.c
 *		Following users' DDL, for counts of either kind.
 */
#include "postgres.h"

#include "catalog/namespace.h"
#include "catalog/partition.h"
#include "catalog/pg_inherits.h"
#include "miscadmin.h"
#include "utils/guc.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"

#include "ddl/ddl.h"
#include "track/life/life.h"
#include "worker/upkeep.h"

/* What the view that a command is replacing had for its query, if it is a count's */
static char *replaced_query; /* in TopMemoryContext */

/* The table's rows change, and no trigger fires. */
static void
note_unseen_rows(Oid relid)
{
	ListCell *cell;

	foreach(cell, recountable_counts_of(relid))
		mark_stale(lfirst_oid(cell));
}

/* Before CREATE OR REPLACE VIEW, so that view_replaced can tell a change from none */
static void
remember_replaced_query(const ViewStmt *statement)
{
	Oid relid = RangeVarGetRelid(statement->view, NoLock, true);
	const Query *query = OidIsValid(relid) && count_claimed_by(relid) != relid &&
								 owns_relation(relid, GetUserId())
							 ? query_of_view(relid)
							 : NULL;

	if (replaced_query != NULL)
		pfree(replaced_query);
	replaced_query = NULL;
	if (query != NULL)
		replaced_query = MemoryContextStrdup(TopMemoryContext, nodeToString(query));
}

void
track_before_ddl(Node *statement)
{
	refuse_type_change(statement);
	before_trigger_ddl(statement);
	if (IsA(statement, ViewStmt) && ((ViewStmt *) statement)->replace)
		remember_replaced_query((ViewStmt *) statement);
	before_partition_ddl(statement);
}

/* A bucket table has lost its link by now, but only one of this name can have a successor. */
void
track_before_table_drop(Oid relid)
{
	note_dropped_partition(relid);
	if (strstr(get_rel_name(relid), "_buckets") != NULL)
		restart_subscriptions_to(relid);
}

/* By ATTACH or by CREATE TABLE */
static void
partition_added(Oid parent, Oid partition)
{
	ListCell *cell;

	/* ALTER TABLE IF EXISTS may have done nothing. */
	if (!OidIsValid(parent))
		return;
	foreach(cell, counters_tracking(parent))
	{
		Oid view = lfirst_oid(cell);
		Tracker *tracker = tracker_open_for_table(view, parent);
		TrackedParts parts = required_parts(view);
		ListCell *table;

		if (tracker != NULL)
		{
			foreach(table, find_all_inheritors(partition, NoLock, NULL))
				check_source_table(lfirst_oid(table));
			check_virtual_columns(tracker, partition);
		}
		kind_of_count(&parts)->after_attach(view, tracker, partition);
		watch_truncation(view, partition);
	}
}

static void
partition_detached(Oid parent, Oid partition, bool concurrent)
{
	ListCell *cell;
	ListCell *leaf;

	if (concurrent)
		note_unseen_rows(parent);
	foreach(cell, counters_tracking(parent))
	{
		TrackedParts parts = required_parts(lfirst_oid(cell));

		foreach(leaf, leaf_tables(partition, AccessShareLock))
			kind_of_count(&parts)->after_detach(lfirst_oid(cell), lfirst_oid(leaf));
	}
}

/*
 * The view, its query and its state have one owner.  The command may be a
 * superuser's, so only relations that name each other follow.
 */
static void
follow_owner(Oid relid, Oid owner)
{
	Oid view = count_claimed_by(relid);
	List *relids = list_make1_oid(view);
	TrackedParts parts;
	ListCell *cell;

	if (!read_parts(view, &parts))
		return;
	if (find_count_trigger(view, parts.query, LINKS_QUERY) != NULL)
		relids = lappend_oid(relids, parts.query);
	if (is_state_of(view, parts.state))
		relids = lappend_oid(relids, parts.state);
	if (!list_member_oid(relids, relid))
		return;
	foreach(cell, relids)
		if (owner_of(lfirst_oid(cell)) != owner)
			set_owner(lfirst_oid(cell), owner);
}

/* A function of the whole row may give something else for a row that has changed shape. */
static void
table_reshaped(Oid relid)
{
	ListCell *cell;

	foreach(cell, counters_tracking(relid))
	{
		const Tracker *tracker = tracker_try_open(lfirst_oid(cell), AccessShareLock);

		if (tracker != NULL &&
			list_member_int(tracker->query.columns, InvalidAttrNumber))
		{
			if (can_recount(&tracker->parts))
				mark_stale(lfirst_oid(cell));
			renew_triggers(lfirst_oid(cell), &tracker->parts);
		}
	}
}

/* A migration may replace either view of a count, if only by itself. */
static void
view_replaced(Oid relid)
{
	Oid view = count_claimed_by(relid);
	TrackedParts parts;
	bool has_new_query;

	if (!is_linked_up(view, &parts))
		return;
	has_new_query =
		relid == parts.query &&
		(replaced_query == NULL ||
		 !is_same_query(stringToNode(replaced_query), query_of_view(relid)));
	if (relid == parts.query)
		record_names_of_new_query(view);
	if (!has_new_query && !needs_retracking(view))
		return;
	mark_stale(view);
	if (kind_of_count(&parts)->note_interruption != NULL)
		kind_of_count(&parts)->note_interruption(view);
}

/* A migration may replay a table's triggers. */
static void
trigger_added(Oid relid)
{
	ListCell *cell;

	foreach(cell, counters_tracking(relid))
	{
		Oid view = lfirst_oid(cell);
		TrackedParts parts;
		const Tracker *tracker;
		const char *state;

		if (!is_linked_up(view, &parts))
			continue;
		if (!needs_retracking(view))
		{
			/* It may have been put back. */
			if ((state = current_state(&parts)) != NULL &&
				strcmp(state, STATE_STALE) == 0)
				request_mending();
			continue;
		}
		if (state_lasts(&parts))
			continue;
		tracker = tracker_try_open(view, AccessShareLock);
		if (tracker != NULL && kind_of_count(&parts)->refuse_losing_trigger != NULL)
			kind_of_count(&parts)->refuse_losing_trigger(stray_trigger(tracker),
														 "duplicate");
		mark_stale(view);
	}
}

/* A restore, which turns check_function_bodies off, makes each trigger once. */
static void
check_replaced_parts(const DdlCommand *command)
{
	ListCell *cell;

	if (IsA(command->statement, ViewStmt) && ((ViewStmt *) command->statement)->replace)
		foreach(cell, command->effects.tables)
			view_replaced(lfirst_oid(cell));
	if (IsA(command->statement, CreateTrigStmt) && check_function_bodies)
		foreach(cell, command->effects.touched_tables)
			trigger_added(lfirst_oid(cell));
}

/* The caller is connected to SPI, and has pinned the session's settings. */
void
track_after_ddl(const DdlCommand *command)
{
	ListCell *cell;

	foreach(cell, command->effects.tables)
		if (counters_tracking(lfirst_oid(cell)) != NIL)
			check_source_table(lfirst_oid(cell));

	if (OidIsValid(command->attached))
		partition_added(command->altered, command->attached);
	foreach(cell, command->effects.new_partitions)
		partition_added(get_partition_parent(lfirst_oid(cell), true), lfirst_oid(cell));
	if (OidIsValid(command->detached))
		partition_detached(command->altered, command->detached,
						   command->detached_concurrently);
	if (IsA(command->statement, DropStmt) || IsA(command->statement, AlterTableStmt))
		abandon_quiet_tables();
	if (regenerates_column(command->statement))
		foreach(cell, find_all_inheritors(command->altered, NoLock, NULL))
			note_unseen_rows(lfirst_oid(cell));
	if (reshapes_rows(command->statement) && OidIsValid(command->altered))
		foreach(cell, find_all_inheritors(command->altered, NoLock, NULL))
			table_reshaped(lfirst_oid(cell));
	if (OidIsValid(command->altered))
		refuse_unlogged_part(command->altered);
	if (IsA(command->statement, CreateTrigStmt))
		adopt_new_triggers(command);
	after_trigger_ddl(command);
	check_replaced_parts(command);
	if (OidIsValid(command->reowned))
		follow_owner(command->reowned, command->new_owner);
	write_stale_states();
}
