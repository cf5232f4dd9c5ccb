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

#include "access/xact.h"
#include "catalog/namespace.h"
#include "catalog/objectaccess.h"
#include "catalog/partition.h"
#include "catalog/pg_authid.h"
#include "catalog/pg_inherits.h"
#include "commands/event_trigger.h"
#include "miscadmin.h"
#include "utils/guc.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"

#include "admin/admin.h"
#include "table/owner.h"
#include "track/track.h"

PG_FUNCTION_INFO_V1(sc_track_event);

/* The tracked tables that a command changed, or made the parent of another */
#define AFFECTED_SOURCES_SQL \
	"SELECT DISTINCT relid FROM pg_event_trigger_ddl_commands() c, LATERAL (SELECT objid" \
	" UNION ALL SELECT inhparent FROM pg_inherits WHERE inhrelid = objid) affected (relid)," \
	" LATERAL (SELECT FROM pg_trigger WHERE tgrelid = relid" \
	"  AND tgargs = '" LINK_SOURCE "\\000' LIMIT 1) tracked" \
	" WHERE classid = 'pg_class'::regclass"

static object_access_hook_type next_object_access_hook;

/* Counts that lost a partition in the DROP that is running */
static List *bereft;

static void
mark_stale(Oid view)
{
	Tracker *tracker = tracker_open(view, RowExclusiveLock);

	if (!tracker->parts.inserts_only)
		add_state(tracker, STATE_STALE);
}

static void
mark_all_stale(List *views)
{
	ListCell *cell;

	foreach(cell, views)
		if (get_rel_name(lfirst_oid(cell)) != NULL)
			mark_stale(lfirst_oid(cell));
}

/* By the time of sql_drop, nothing would tell whose partition it was. */
static void
on_object_access(ObjectAccessType access, Oid class, Oid object, int subobject,
				 void *arg)
{
	List *ancestors;
	List *views;
	MemoryContext caller;

	if (next_object_access_hook != NULL)
		next_object_access_hook(access, class, object, subobject, arg);
	if (access != OAT_DROP || class != RelationRelationId || subobject != 0 ||
		get_rel_relkind(object) != RELKIND_RELATION || !get_rel_relispartition(object))
		return;

	/* A parent that is being dropped too may have lost its triggers already. */
	views = NIL;
	ancestors = get_partition_ancestors(object);
	for (int i = 0; i < list_length(ancestors); i++)
		views = list_concat_unique_oid(views,
									   counters_tracking(list_nth_oid(ancestors, i)));
	if (views == NIL || holds_no_rows(object))
		return;
	caller = MemoryContextSwitchTo(TopMemoryContext);
	bereft = list_concat_unique_oid(bereft, views);
	MemoryContextSwitchTo(caller);
}

static void
forget_bereft(void)
{
	list_free(bereft);
	bereft = NIL;
}

static void
after_drop(void)
{
	List *views = list_copy(bereft);

	forget_bereft();
	mark_all_stale(views);
}

static void
at_xact_end(XactEvent event, void *arg)
{
	if (event == XACT_EVENT_ABORT || event == XACT_EVENT_COMMIT ||
		event == XACT_EVENT_PREPARE)
		forget_bereft();
}

void
track_events_init(void)
{
	RegisterXactCallback(at_xact_end, NULL);
	next_object_access_hook = object_access_hook;
	object_access_hook = on_object_access;
}

/* Its first transaction hides the partition, and its second may never come. */
static void
before_ddl(Node *statement)
{
	bool concurrent;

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
		Tracker *tracker = tracker_open(lfirst_oid(cell), RowExclusiveLock);
		ListCell *table;

		foreach(table, find_all_inheritors(partition, NoLock, NULL))
			check_source_table(lfirst_oid(table));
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

static void
follow_owner(Oid view, Oid owner)
{
	TrackedParts parts;

	if (get_rel_relkind(view) == RELKIND_VIEW && read_parts(view, &parts))
	{
		set_owner(parts.query, owner);
		set_owner(parts.state, owner);
	}
}

static void
after_ddl(Node *statement)
{
	static SPIPlanPtr affected_sources;
	bool concurrent = false;
	Oid altered = altered_relation(statement);
	Oid attached = attached_partition(statement);
	Oid detached = detached_partition(statement, &concurrent);
	Oid owner = InvalidOid;
	Oid reowned = reowned_relation(statement, &owner);
	int guc_level = pin_session_settings();
	ListCell *cell;

	spi_connect();
	foreach(cell, spi_query_oids(&affected_sources, AFFECTED_SOURCES_SQL))
		check_source_table(lfirst_oid(cell));
	if (OidIsValid(attached))
		partition_added(altered, attached);
	foreach(cell, created_partitions())
		partition_added(get_partition_parent(lfirst_oid(cell), true), lfirst_oid(cell));
	if (OidIsValid(detached))
		partition_detached(altered, detached, concurrent);
	if (regenerates_column(statement))
		foreach(cell, find_all_inheritors(altered, NoLock, NULL))
			mark_all_stale(counters_tracking(lfirst_oid(cell)));
	if (OidIsValid(reowned))
		follow_owner(reowned, owner);
	spi_finish();
	AtEOXact_GUC(false, guc_level);
}

/* At ddl_command_start this also loads the library, in time for on_object_access. */
Datum
sc_track_event(PG_FUNCTION_ARGS)
{
	Node *statement = event_statement(fcinfo);
	const char *event = ((EventTriggerData *) fcinfo->context)->event;

	if (strcmp(event, "ddl_command_start") == 0)
		before_ddl(statement);
	else if (strcmp(event, "sql_drop") == 0)
		after_drop();
	else
		after_ddl(statement);
	PG_RETURN_VOID();
}
