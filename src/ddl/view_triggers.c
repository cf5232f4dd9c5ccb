/*
 * view_triggers.c
 *		Keeping the triggers of a counter's view in force.
 *
 * With session_replication_role = replica, PostgreSQL skips an ordinary trigger, and an
 * INSERT on the view would store nothing without an error.  So ours fire ALWAYS.  The
 * executor honours that for a view, and pg_dump writes the ALTER TABLE that says so, but
 * ALTER TABLE refuses views.  We run that statement ourselves.  In a restore the library
 * is loaded by then, since the trigger has just been created.
 */
#include "postgres.h"

#include "access/relation.h"
#include "access/xact.h"
#include "catalog/namespace.h"
#include "catalog/pg_trigger.h"
#include "commands/tablecmds.h"
#include "commands/trigger.h"
#include "miscadmin.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"

#include "ddl/ddl.h"
#include "support/sql.h"
#include "table/kind.h"

PG_FUNCTION_INFO_V1(sc_fire_view_triggers_always);

static bool
is_view_trigger(const Trigger *trigger)
{
	return is_extension_function(trigger->tgfoid, "_sc_view_write") ||
		   is_extension_function(trigger->tgfoid, "_sc_track_refuse");
}

/* Copies of those that a locked view has */
List *
view_triggers(Oid view)
{
	Relation rel = relation_open(view, NoLock);
	TriggerDesc *all = CopyTriggerDesc(rel->trigdesc);
	List *ours = NIL;

	relation_close(rel, NoLock);
	for (int i = 0; all != NULL && i < all->numtriggers; i++)
		if (is_view_trigger(&all->triggers[i]))
			ours = lappend(ours, &all->triggers[i]);
	return ours;
}

/* Those of our triggers that have this name, or all.  False if there are none. */
bool
fire_always(Oid view, const char *name)
{
	Relation rel = relation_open(view, ShareRowExclusiveLock);
	bool found = false;
	ListCell *cell;

	foreach(cell, view_triggers(view))
	{
		const Trigger *trigger = lfirst(cell);

		if (name != NULL && strcmp(trigger->tgname, name) != 0)
			continue;
		set_trigger_firing(rel, trigger->tgname, TRIGGER_FIRES_ALWAYS);
		found = true;
	}
	relation_close(rel, NoLock);
	CommandCounterIncrement();
	return found;
}

/* Runs the statement if it is ALTER TABLE ... ENABLE ALWAYS TRIGGER for one of them. */
bool
run_enable_always(Node *statement)
{
	const AlterTableStmt *alter = (AlterTableStmt *) statement;
	const AlterTableCmd *command;

	if (!IsA(statement, AlterTableStmt) || list_length(alter->cmds) != 1)
		return false;
	command = linitial(alter->cmds);
	if (command->subtype != AT_EnableAlwaysTrig ||
		get_rel_relkind(altered_relation(statement)) != RELKIND_VIEW)
		return false;
	PreventCommandIfReadOnly("ALTER TABLE");
	PreventCommandIfParallelMode("ALTER TABLE");
	return fire_always(RangeVarGetRelidExtended(alter->relation, ShareRowExclusiveLock,
												0, RangeVarCallbackOwnsRelation, NULL),
					   command->name);
}

bool
is_security_invoker(Oid view)
{
	Relation rel = relation_open(view, AccessShareLock);
	bool is_invoker = RelationHasSecurityInvoker(rel);

	relation_close(rel, NoLock);
	return is_invoker;
}

/*
 * For a view that is a part of a counter.  Default privileges can open it to anybody, and
 * as its owner it would read past the policies of both the counter and the tables in it.
 */
void
read_as_invoker(Oid view)
{
	if (!is_security_invoker(view))
		spi_run("ALTER VIEW %s SET (security_invoker)", qualified_name(view));
}

char *
write_trigger_sql(Oid view)
{
	return psprintf(
		"CREATE TRIGGER sc_write INSTEAD OF INSERT OR UPDATE OR DELETE ON %s "
		"FOR EACH ROW EXECUTE FUNCTION %s._sc_view_write()",
		qualified_name(view), extension_prefix());
}

/* For the upgrade from 1.0 */
Datum
sc_fire_view_triggers_always(PG_FUNCTION_ARGS)
{
	int guc_level = begin_ddl("ALTER EXTENSION");
	ListCell *cell;

	spi_read_latest("SELECT DISTINCT c.oid FROM pg_trigger JOIN pg_class c"
					" ON c.oid = tgconstrrelid WHERE tgname = '" LINK_TRIGGER "'"
					" AND relkind = 'v'");
	foreach(cell, spi_oids())
		(void) fire_always(lfirst_oid(cell), NULL);
	end_ddl(guc_level);
	PG_RETURN_VOID();
}
