/*
 * alterations.c
 *		Noticing what an owner has done to a counter's view and policies.
 */
#include "postgres.h"

#include "catalog/pg_trigger.h"
#include "utils/builtins.h"
#include "utils/reltrigger.h"

#include "ddl/ddl.h"
#include "monitor/monitor.h"
#include "support/sql.h"
#include "table/kind.h"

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
static void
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

/* No one statement would do: dropping a restrictive policy could show more. */
static void
diagnose_policies(const CounterTable *root, Diagnosis *diagnosis)
{
	ListCell *cell;

	foreach(cell, root->has_row_security ? policies_of(root->relid) : NIL)
	{
		const char *fault = spelling_fault(lfirst(cell), root->relid);

		if (fault != NULL)
			note_problem(diagnosis, STATE_BROKEN, fault, NULL);
	}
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
static void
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

void
diagnose_alterations(const CounterTable *root, Diagnosis *diagnosis)
{
	diagnose_view_triggers(root, diagnosis);
	diagnose_policies(root, diagnosis);
	diagnose_view(root, diagnosis);
}
