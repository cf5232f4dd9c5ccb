/*
 * gaps.c
 *		Times in which a count's triggers do not fire.
 *
 * Rows that are written then go uncounted, and nothing shows it afterwards.  So a
 * command that turns a trigger off or on leaves a row in the state table, which stops
 * no read.  A repair deletes it.
 *
 * Locking rules: a repair that is under way will delete the rows that its snapshot saw,
 * so an earlier row can stand for a new gap only if we hold repairs off.
 */
#include "postgres.h"

#include "access/table.h"
#include "access/xact.h"
#include "catalog/namespace.h"
#include "catalog/pg_inherits.h"
#include "miscadmin.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"

#include "admin/admin.h"
#include "table/node.h"
#include "track/track.h"

/* Those on the source and its partitions that do not fire for an ordinary write */
static List *
idle_triggers(Oid view, Oid source)
{
	List *idle = NIL;
	ListCell *table;
	ListCell *cell;

	foreach(table, find_all_inheritors(source, NoLock, NULL))
		foreach(cell, source_triggers_of(view, lfirst_oid(table)))
		{
			CountTrigger *trigger = lfirst(cell);

			if (trigger->firing == TRIGGER_DISABLED ||
				trigger->firing == TRIGGER_FIRES_ON_REPLICA)
				idle = lappend(idle, trigger);
		}
	return idle;
}

/* Why the source's rows are not being counted, or NULL if they are */
const char *
trigger_fault(const Tracker *tracker)
{
	if (missing_events(tracker) != 0)
		return "a trigger on its table is missing";
	if (idle_triggers(tracker->table->view, tracker->parts.source) != NIL)
		return "a trigger on its table is disabled";
	return NULL;
}

/*
 * The statements that make the triggers fire for a subscription's rows, or NULL if
 * none is needed: they do, or there is none, or it brings the counts along.
 */
char *
enable_for_subscription_sql(const Tracker *tracker)
{
	StringInfoData sql;
	ListCell *table;
	ListCell *cell;

	if (is_within_subscription(tracker->table->relid))
		return NULL;
	initStringInfo(&sql);
	foreach(table, find_all_inheritors(tracker->parts.source, NoLock, NULL))
	{
		if (!is_within_subscription(lfirst_oid(table)))
			continue;
		foreach(cell, source_triggers_of(tracker->table->view, lfirst_oid(table)))
		{
			const CountTrigger *trigger = lfirst(cell);

			if (!fires_on_replica(trigger->firing))
				appendStringInfo(&sql, "ALTER TABLE %s ENABLE ALWAYS TRIGGER %s; ",
								 qualified_name(trigger->relid),
								 quote_identifier(trigger->name));
		}
	}
	return sql.len > 0 ? sql.data : NULL;
}

static void
enable_trigger(const CountTrigger *trigger, List *former)
{
	bool always =
		fires_on_replica(trigger->firing) || should_fire_always(former, trigger);
	Relation rel = table_open(trigger->relid, NoLock);

	set_trigger_firing(rel, trigger->name,
					   always ? TRIGGER_FIRES_ALWAYS : TRIGGER_FIRES_ON_ORIGIN);
	table_close(rel, NoLock);
	CommandCounterIncrement();
}

/* If any trigger is missing or off, this holds the source's writers until commit. */
void
restore_triggers(const Tracker *tracker)
{
	Oid view = tracker->table->view;
	Oid source = tracker->parts.source;
	List *former;
	int guc_level;
	ListCell *cell;

	if (trigger_fault(tracker) == NULL)
		return;
	check_source_privileges(&tracker->query, tracker->table->owner);
	refuse_running_write(source);
	lock_relation_until_end(source, ShareRowExclusiveLock);
	(void) find_all_inheritors(source, ShareRowExclusiveLock, NULL);
	guc_level = begin_ddl("sc_repair()");
	former = source_triggers_of(view, source);
	foreach(cell, idle_triggers(view, source))
		enable_trigger(lfirst(cell), former);
	if (missing_events(tracker) != 0)
		create_source_triggers(tracker, former);
	end_ddl(guc_level);
}

static void
note_gap(Oid view)
{
	TrackedParts parts;
	LOCKTAG tag;

	SET_LOCKTAG_RELATION(tag, MyDatabaseId, view);
	if (!read_parts(view, &parts) || !is_state_of(view, parts.state))
		return;
	if (!lock_until_end(&tag, ShareUpdateExclusiveLock, false) || !has_gap(&parts))
		insert_state(owner_of(parts.state), parts.state, STATE_GAP);
}

/* For before and after a command that can enable or disable a table's triggers */
void
note_idle_triggers(Oid relid)
{
	List *views = NIL;
	ListCell *cell;

	if (!OidIsValid(relid) || !owns_relation(relid, GetUserId()))
		return;
	foreach(cell, find_all_inheritors(relid, NoLock, NULL))
		views = list_concat_unique_oid(views, counters_tracking(lfirst_oid(cell)));
	foreach(cell, views)
	{
		TrackedParts parts;

		if (read_parts(lfirst_oid(cell), &parts) &&
			idle_triggers(lfirst_oid(cell), parts.source) != NIL)
			note_gap(lfirst_oid(cell));
	}
}

static void
note_lost_trigger(const RangeVar *table, const char *name)
{
	Oid relid = RangeVarGetRelid(table, NoLock, true);
	ListCell *cell;

	if (!OidIsValid(relid) ||
		(!owns_relation(relid, GetUserId()) &&
		 pg_class_aclcheck(relid, GetUserId(), ACL_TRIGGER) != ACLCHECK_OK))
		return;
	foreach(cell, count_triggers_on(relid))
	{
		const CountTrigger *trigger = lfirst(cell);
		TrackedParts parts;

		if (strcmp(trigger->name, name) == 0 && read_parts(trigger->view, &parts) &&
			is_within_source(relid, parts.source))
			note_gap(trigger->view);
	}
}

/* Before a trigger is dropped or replaced, since a migration may go on to put it back */
void
note_dropped_trigger(Node *statement)
{
	if (IsA(statement, CreateTrigStmt) && ((CreateTrigStmt *) statement)->replace)
		note_lost_trigger(((CreateTrigStmt *) statement)->relation,
						  ((CreateTrigStmt *) statement)->trigname);
	if (IsA(statement, DropStmt) &&
		((DropStmt *) statement)->removeType == OBJECT_TRIGGER)
	{
		List *name = linitial(((DropStmt *) statement)->objects);

		note_lost_trigger(makeRangeVarFromNameList(
							  list_truncate(list_copy(name), list_length(name) - 1)),
						  strVal(llast(name)));
	}
}
