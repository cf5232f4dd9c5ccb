/*
 * firing.c
 *		Keeping a count's triggers firing.
 *
 * They fire ALWAYS, so session_replication_role does not matter.  DISABLE TRIGGER ALL
 * or USER is meant for foreign keys and the user's own triggers, so ours are turned on
 * again within that command.  One that is disabled by name, dropped or replaced stays
 * so, and makes the count stale.  An inserts_only count refuses that.
 */
#include "postgres.h"

#include "catalog/namespace.h"
#include "catalog/pg_inherits.h"
#include "miscadmin.h"

#include "ddl/ddl.h"
#include "track/trust/trust.h"

/* If any trigger is missing or off, this holds the source's writers until commit. */
void
restore_triggers(const Tracker *tracker)
{
	Oid source = tracker->parts.source;
	int guc_level = begin_ddl("sc_repair()");

	if (trigger_fault(tracker) != NULL)
	{
		check_source_privileges(&tracker->query, tracker->table->owner);
		refuse_running_write(source);
		lock_whole_source(source, ShareRowExclusiveLock);
		create_source_triggers(tracker);
		guard_part(tracker->table->relid);
		guard_part(tracker->parts.state);
	}
	end_ddl(guc_level);
}

/* The user means one of the table's triggers to stop firing. */
static void
note_lost_trigger(const RangeVar *table, const char *name, const char *verb)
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

		if (strcmp(trigger->name, name) != 0 || !read_parts(trigger->view, &parts) ||
			!(is_within_source(relid, parts.source) || relid == parts.query))
			continue;
		if (kind_of_count(&parts)->refuse_losing_trigger != NULL &&
			!session_is_restoring())
			kind_of_count(&parts)->refuse_losing_trigger(trigger, verb);
		mark_stale(trigger->view);
	}
}

/*
 * A trigger that is off may be about to come back, after which nothing would tell that
 * rows were missed.  It may have gone off where no event trigger saw.
 */
static void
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
			has_idle_trigger(lfirst_oid(cell), parts.source))
			mark_stale(lfirst_oid(cell));
	}
}

/* Before any DDL, while the trigger that it names is still as it was */
void
before_trigger_ddl(Node *statement)
{
	ListCell *cell;

	if (switches_triggers(statement))
	{
		const AlterTableStmt *alter = (AlterTableStmt *) statement;

		note_idle_triggers(altered_relation(statement));
		foreach(cell, alter->cmds)
		{
			const AlterTableCmd *command = lfirst(cell);

			if (command->subtype == AT_DisableTrig ||
				command->subtype == AT_EnableReplicaTrig)
				note_lost_trigger(alter->relation, command->name, "disable");
		}
	}
	else if (IsA(statement, CreateTrigStmt))
	{
		CreateTrigStmt *create = (CreateTrigStmt *) statement;

		/* A new record replaces the link on the query's view. */
		if (create->replace && !is_renewing_triggers() &&
			strcmp(create->trigname, LINK_TRIGGER) != 0)
			note_lost_trigger(create->relation, create->trigname, "replace");
		before_guard_created(create);
	}
	else if (IsA(statement, DropStmt) &&
			 ((DropStmt *) statement)->removeType == OBJECT_TRIGGER)
	{
		List *name = linitial(((DropStmt *) statement)->objects);
		RangeVar *table = makeRangeVarFromNameList(
			list_truncate(list_copy(name), list_length(name) - 1));

		note_lost_trigger(table, strVal(llast(name)), "drop");
		before_guard_dropped(table, strVal(llast(name)));
	}
}

static bool
switches_all_triggers(const AlterTableStmt *statement)
{
	ListCell *cell;

	foreach(cell, statement->cmds)
	{
		AlterTableType type = lfirst_node(AlterTableCmd, cell)->subtype;

		if (type == AT_DisableTrigAll || type == AT_DisableTrigUser)
			return true;
	}
	return false;
}

/* Has our triggers fire ALWAYS again, but for those that were turned off by name. */
void
after_trigger_ddl(const DdlCommand *command)
{
	ListCell *cell;

	if (switches_triggers(command->statement) && OidIsValid(command->altered))
	{
		arm_triggers(InvalidOid, command->altered,
					 switches_all_triggers((AlterTableStmt *) command->statement));
		arm_guard(command->altered);
	}
	if (IsA(command->statement, CreateTrigStmt))
		foreach(cell, command->effects.touched_tables)
		{
			arm_triggers(InvalidOid, lfirst_oid(cell), false);
			arm_guard(lfirst_oid(cell));
		}
}
