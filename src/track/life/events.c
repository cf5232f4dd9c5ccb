/*
 * events.c
 *		DDL that changes which rows a tracked table has.
 *
 * Attaching, detaching or dropping a partition fires no row trigger.  Unless
 * the partition is empty, the counts become stale in the same transaction.  An
 * inserts_only count instead keeps what it has, and counts rows that are
 * attached as arriving.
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
#include "track/inserts_only/inserts_only.h"
#include "worker/upkeep.h"

/* What the view that a command is replacing had for its query, if it is a count's */
static char *replaced_query; /* in TopMemoryContext */

static void
mark_all_stale(List *views)
{
	ListCell *cell;

	foreach(cell, views)
		mark_stale(lfirst_oid(cell));
}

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

/*
 * DETACH CONCURRENTLY hides the partition's rows from the source in its first
 * transaction.  ddl_command_end fires only in its second, which a cancel can
 * prevent, so the counts become stale in the first.
 */
void
track_before_ddl(Node *statement)
{
	bool concurrent;

	refuse_type_change(statement);
	before_trigger_ddl(statement);
	note_changed_names(statement);
	if (IsA(statement, ViewStmt) && ((ViewStmt *) statement)->replace)
		remember_replaced_query((ViewStmt *) statement);
	if (OidIsValid(detached_partition(statement, &concurrent)) && concurrent)
		mark_all_stale(counters_tracking(altered_relation(statement)));
}

/* A bucket table has lost its link by now, but only one of this name can have a successor. */
void
track_before_table_drop(Oid relid)
{
	note_dropped_partition(relid);
	if (strstr(get_rel_name(relid), "_buckets") != NULL)
		restart_subscriptions_to(relid);
}

static void
partition_added(Oid parent, Oid partition)
{
	ListCell *cell;

	/* ALTER TABLE IF EXISTS may have done nothing. */
	if (!OidIsValid(parent))
		return;
	foreach(cell, counters_tracking(parent))
	{
		Tracker *tracker = tracker_try_open(lfirst_oid(cell), RowExclusiveLock);
		ListCell *table;

		unwatch_deletes(lfirst_oid(cell), partition);
		if (tracker == NULL)
		{
			if (has_uncounted_rows(lfirst_oid(cell), partition))
				refuse_rows_if_interrupted(lfirst_oid(cell));
			watch_truncation(lfirst_oid(cell), partition);
			require_stale(lfirst_oid(cell));
			continue;
		}
		foreach(table, find_all_inheritors(partition, NoLock, NULL))
			check_source_table(lfirst_oid(table));
		check_virtual_columns(tracker, partition);
		if (tracker->parts.inserts_only)
			refuse_counted_partition(lfirst_oid(cell), partition);
		watch_truncation(lfirst_oid(cell), partition);
		if (holds_no_rows(partition))
			continue;
		if (tracker->parts.inserts_only)
			count_latest_rows(tracker, partition, GetUserId());
		else
			add_state(tracker, STATE_STALE);
	}
}

static void
partition_detached(Oid parent, Oid partition, bool concurrent)
{
	ListCell *cell;

	foreach(cell, counters_tracking(parent))
	{
		Oid view = lfirst_oid(cell);
		TrackedParts parts;
		bool keeps_mark = read_parts(view, &parts) && parts.inserts_only;
		ListCell *leaf;

		if (concurrent || !holds_no_rows(partition))
			mark_stale(view);
		foreach(leaf, leaf_tables(partition, AccessShareLock))
			if (!keeps_mark || holds_no_rows(lfirst_oid(leaf)))
				unwatch_truncation(view, lfirst_oid(leaf));
			else
				watch_deletes(view, lfirst_oid(leaf));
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
	if (!has_new_query && !is_out_of_joint(view))
		return;
	ensure_state(view, &parts, STATE_STALE);
	if (parts.inserts_only)
		note_interruption(view);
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
		if (!is_out_of_joint(view))
		{
			/* It may have been put back. */
			if ((state = current_state(&parts)) != NULL &&
				strcmp(state, STATE_STALE) == 0)
				request_mending();
			continue;
		}
		tracker = tracker_try_open(view, AccessShareLock);
		if (parts.inserts_only && tracker != NULL && !state_lasts(&parts))
			refuse_losing_trigger(stray_trigger(tracker), "duplicate");
		(void) ensure_stale(view, &parts);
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

void
track_after_ddl(const DdlCommand *command)
{
	ListCell *cell;

	write_stale_states();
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
	if (regenerates_column(command->statement))
		foreach(cell, find_all_inheritors(command->altered, NoLock, NULL))
			mark_all_stale(counters_tracking(lfirst_oid(cell)));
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
}
