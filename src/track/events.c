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

#include "catalog/partition.h"
#include "catalog/pg_inherits.h"
#include "miscadmin.h"
#include "utils/guc.h"
#include "utils/lsyscache.h"

#include "admin/admin.h"
#include "track/track.h"

static void
mark_all_stale(List *views)
{
	ListCell *cell;

	foreach(cell, views)
		mark_stale(lfirst_oid(cell));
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
	if (switches_triggers(statement))
		note_idle_triggers(altered_relation(statement));
	note_dropped_trigger(statement);
	if (OidIsValid(detached_partition(statement, &concurrent)) && concurrent)
		mark_all_stale(counters_tracking(altered_relation(statement)));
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

		if (tracker == NULL)
		{
			watch_truncation(lfirst_oid(cell), partition);
			require_stale(lfirst_oid(cell));
			continue;
		}
		foreach(table, find_all_inheritors(partition, NoLock, NULL))
			check_source_table(lfirst_oid(table));
		check_virtual_columns(tracker, partition);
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
		if (concurrent || !holds_no_rows(partition))
			mark_stale(lfirst_oid(cell));
		unwatch_truncation(lfirst_oid(cell), partition);
	}
}

/* The count that a view or a table claims to be part of, or else the relation itself */
static Oid
count_claimed_by(Oid relid)
{
	Oid view;
	ListCell *cell;

	foreach(cell, count_triggers_on(relid))
		if (((CountTrigger *) lfirst(cell))->job == LINKS_QUERY)
			return ((CountTrigger *) lfirst(cell))->view;
	view = linked_view(relid, NULL);
	return OidIsValid(view) ? view : relid;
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
			mark_stale(lfirst_oid(cell));
	}
}

/* A count whose links are not all there is being made or changed by us. */
static void
check_still_whole(Oid view)
{
	TrackedParts parts;

	if (read_parts(view, &parts) && is_state_of(view, parts.state) &&
		find_count_trigger(view, parts.query, LINKS_QUERY) != NULL &&
		table_lookup(bucket_table_of(view)) != NULL && is_out_of_joint(view))
		(void) ensure_stale(view, &parts);
}

/*
 * A migration may replace a count's views, or replay its triggers.  A restore, which
 * turns check_function_bodies off, makes each trigger once.
 */
static void
check_replaced_parts(const DdlCommand *command)
{
	ListCell *cell;

	if (IsA(command->statement, ViewStmt) && ((ViewStmt *) command->statement)->replace)
		foreach(cell, command->effects.tables)
		{
			Oid view = count_claimed_by(lfirst_oid(cell));
			TrackedParts parts;

			if (read_parts(view, &parts) && parts.query == lfirst_oid(cell))
				record_names_of_new_query(view);
			check_still_whole(view);
		}
	if (IsA(command->statement, CreateTrigStmt) && check_function_bodies)
		foreach(cell, command->effects.touched_tables)
		{
			ListCell *view;

			foreach(view, counters_tracking(lfirst_oid(cell)))
				check_still_whole(lfirst_oid(view));
		}
}

/* As when a dump of 1.0 is restored */
static void
complete_new_record(const DdlCommand *command)
{
	ListCell *cell;

	foreach(cell, command->effects.linked_tables)
		if (get_rel_relkind(lfirst_oid(cell)) == RELKIND_VIEW)
			record_names(count_claimed_by(lfirst_oid(cell)));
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
	complete_new_record(command);
	check_replaced_parts(command);
	if (switches_triggers(command->statement))
		note_idle_triggers(command->altered);
	if (OidIsValid(command->reowned))
		follow_owner(command->reowned, command->new_owner);
}
