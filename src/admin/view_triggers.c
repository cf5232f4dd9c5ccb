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
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"

#include "admin/admin.h"
#include "table/kind.h"
#include "table/sql.h"

PG_FUNCTION_INFO_V1(sc_fire_view_triggers_always);

static bool
is_view_trigger(const Trigger *trigger)
{
	return is_extension_function(trigger->tgfoid, "_sc_view_write") ||
		   is_extension_function(trigger->tgfoid, "_sc_track_refuse");
}

/* Copies of those that a locked view has */
static List *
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

/* Those that are left go first, or an event could be counted twice. */
static char *
renew_write_trigger_sql(Oid view)
{
	char *sql = write_trigger_sql(view);
	ListCell *cell;

	foreach(cell, view_triggers(view))
	{
		const Trigger *trigger = lfirst(cell);

		if (TRIGGER_FOR_INSTEAD(trigger->tgtype))
			sql =
				psprintf("DROP TRIGGER %s ON %s; %s", quote_identifier(trigger->tgname),
						 qualified_name(view), sql);
	}
	return sql;
}

/* Without its trigger, PostgreSQL would write the view's rows straight into the table. */
void
diagnose_view_triggers(const CounterTable *root, Diagnosis *diagnosis)
{
	int events = 0;
	ListCell *cell;

	if (root->kind->write_hint == NULL)
		return;
	foreach(cell, view_triggers(root->view))
		if (TRIGGER_FOR_INSTEAD(((Trigger *) lfirst(cell))->tgtype))
			events |= ((Trigger *) lfirst(cell))->tgtype;
	if (!TRIGGER_FOR_INSERT(events) || !TRIGGER_FOR_DELETE(events))
		note_problem(diagnosis, STATE_BROKEN, "the trigger of its view is missing",
					 renew_write_trigger_sql(root->view));
}

static bool
is_security_invoker(Oid view)
{
	Relation rel = relation_open(view, AccessShareLock);
	bool is_invoker = RelationHasSecurityInvoker(rel);

	relation_close(rel, NoLock);
	return is_invoker;
}

/* The name of a rule that takes the place of an INSERT or a DELETE, or NULL */
static char *
diverting_rule(Oid view)
{
	MemoryContext caller = CurrentMemoryContext;
	char *name;

	spi_connect();
	spi_read_latest(psprintf("SELECT rulename FROM pg_rewrite WHERE ev_class = '%u'"
							 " AND is_instead AND ev_type IN ('3', '4') ORDER BY 1",
							 view));
	MemoryContextSwitchTo(caller);
	name = SPI_processed > 0 ? spi_text(0, 1) : NULL;
	spi_finish();
	return name;
}

/* What its owner has done to the view, apart from the triggers */
void
diagnose_view(const CounterTable *root, Diagnosis *diagnosis)
{
	char *rule = diverting_rule(root->view);

	if (rule != NULL)
		note_problem(diagnosis, STATE_BROKEN,
					 psprintf("rule \"%s\" keeps writes to its view from it", rule),
					 psprintf("DROP RULE %s ON %s", quote_identifier(rule),
							  qualified_name(root->view)));
	if (is_security_invoker(root->view))
		note_problem(
			diagnosis, STATE_READY,
			"its view is security_invoker, so readers need privileges on its bucket table",
			psprintf("ALTER VIEW %s RESET (security_invoker)",
					 qualified_name(root->view)));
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
