/*
 * suspend.c
 *		Letting go of a source's columns, so that their types can change.
 *
 * PostgreSQL refuses that while a view or a trigger reads the column.  A suspended
 * count is stale, has no trigger that reads a column, and keeps its query as text for
 * sc_retrack.  One with inserts_only stays so only within a transaction (unbroken.c).
 */
#include "postgres.h"

#include "miscadmin.h"
#include "nodes/makefuncs.h"
#include "nodes/nodeFuncs.h"
#include "rewrite/rewriteManip.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/ruleutils.h"

#include "ddl/ddl.h"
#include "support/arguments.h"
#include "support/role.h"
#include "support/version.h"
#include "table/privileges.h"
#include "track/life/life.h"

PG_FUNCTION_INFO_V1(sc_track_suspend);

/* An inserts_only count would miss the rows that arrive after the COMMIT. */
static char *
steps_to_change_type(List *trackers)
{
	const char *prefix = extension_prefix();
	char *suspends = "";
	char *before_commit = "";
	char *after_commit = "";
	List *listed = NIL;
	ListCell *cell;

	foreach(cell, trackers)
	{
		const Tracker *tracker = lfirst(cell);
		Oid view = count_shown_for(tracker->table->view);
		char *name = quote_literal_cstr(qualified_name(view));
		char **calls = kind_of_count(&tracker->parts)->note_interruption != NULL
						   ? &before_commit
						   : &after_commit;

		if (list_member_oid(listed, view))
			continue;
		listed = lappend_oid(listed, view);
		suspends = psprintf("%s SELECT %s.sc_suspend(%s);", suspends, prefix, name);
		*calls = psprintf("%s CALL %s.sc_retrack(%s);", *calls, prefix, name);
	}
	return psprintf("BEGIN;%s this statement;%s COMMIT;%s", suspends, before_commit,
					after_commit);
}

/* The first column whose type the statement changes and the count reads, or NULL */
static const char *
retyped_column(const AlterTableStmt *statement, const Tracker *tracker)
{
	ListCell *cell;

	foreach(cell, statement->cmds)
	{
		const AlterTableCmd *command = lfirst(cell);

		if (command->subtype == AT_AlterColumnType &&
			list_member_int(named_columns(&tracker->query),
							get_attnum(tracker->parts.source, command->name)))
			return command->name;
	}
	return NULL;
}

/* Says what PostgreSQL is about to, but with the way round it. */
void
refuse_type_change(Node *statement)
{
	Oid relid = reshapes_rows(statement) ? altered_relation(statement) : InvalidOid;
	List *readers = NIL;
	const Tracker *first;
	ListCell *cell;

	if (!OidIsValid(relid) || !owns_relation(relid, GetUserId()))
		return;
	foreach(cell, counters_tracking(relid))
	{
		Tracker *tracker = tracker_try_open(lfirst_oid(cell), AccessShareLock);

		if (tracker != NULL &&
			retyped_column((AlterTableStmt *) statement, tracker) != NULL)
			readers = lappend(readers, tracker);
	}
	if (readers == NIL)
		return;
	require_current_catalog(); /* which the hint needs */
	first = linitial(readers);
	ereport(
		ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
		errmsg(
			"cannot alter type of column \"%s\" because tracked count \"%s\" reads it",
			retyped_column((AlterTableStmt *) statement, first),
			get_rel_name(count_shown_for(first->table->view))),
		errdetail(
			"If a column of a count changes its type too, views on that count must be dropped first."),
		errhint("Run: %s", steps_to_change_type(readers)));
}

/* A SELECT with a view's columns, which reads nothing */
char *
nulls_like(Oid view)
{
	StringInfoData sql;
	ListCell *cell;

	initStringInfo(&sql);
	appendStringInfoString(&sql, "SELECT");
	foreach(cell, query_of_view(view)->targetList)
	{
		const TargetEntry *target = lfirst(cell);
		const Node *value = (Node *) target->expr;

		if (!target->resjunk)
			appendStringInfo(
				&sql, "%s NULL::%s AS %s", target->resno > 1 ? "," : "",
				type_sql(exprType(value), exprTypmod(value), exprCollation(value)),
				quote_identifier(get_attname(view, target->resno, false)));
	}
	return sql.data;
}

/* Its min and max would read the source.  The rest keeps the view a counter's. */
static void
detach_view(const Tracker *tracker)
{
	Oid view = tracker->table->view;
	char *ready = view_sql(&tracker->query, &tracker->parts, tracker->table->relid,
						   stored_column_names(tracker->table));
	Query *select = parse_query(ready);
	List *conditions = make_ands_implicit((Expr *) select->jointree->quals);
	ListCell *cell;

	foreach(cell, conditions)
		if (checkExprHasSubLink(lfirst(cell)))
			conditions = foreach_delete_current(conditions, cell);
	select->jointree->quals = (Node *) make_ands_explicit(conditions);
	select->havingQual = tracker->query.keys == NIL ? makeBoolConst(true, false) : NULL;
	foreach(cell, select->targetList)
	{
		TargetEntry *target = lfirst(cell);

		if (checkExprHasSubLink((Node *) target->expr))
			target->expr =
				list_nth_node(TargetEntry, parse_query(nulls_like(view))->targetList,
							  target->resno - 1)
					->expr;
		target->resname = get_attname(view, target->resno, false);
	}
	replace_view(view, pg_get_querydef(select, false));
}

/* Those for TRUNCATE read no column, and tell which tables were counted. */
static void
let_go_of_columns(Oid view)
{
	ListCell *cell;

	foreach(cell, triggers_of_count(view, NULL))
	{
		const CountTrigger *trigger = lfirst(cell);

		if (trigger->job != WATCHES_TRUNCATION && !trigger->is_clone)
			drop_trigger(trigger->oid);
	}
}

/* sc_suspend(counters regclass) returns void */
Datum
sc_track_suspend(PG_FUNCTION_ARGS)
{
	Oid view = DatumGetObjectId(required_argument(fcinfo, 0, "counters").value);
	int guc_level = begin_ddl("sc_suspend()");
	const Tracker *tracker;
	List *record;

	require_current_catalog();
	check_owner(view);
	refuse_hidden_part(view);
	compound_counts->refuse_if_built_on(view, "suspend");
	if (compound_counts->is_one(view))
	{
		lock_for_switch(view, true);
		compound_counts->suspend(view);
		end_ddl(guc_level);
		PG_RETURN_VOID();
	}
	(void) lock_for_refill(view);
	lock_for_switch(view, true);
	tracker = tracker_open(view, AccessExclusiveLock);
	record = suspended_record(view, &tracker->parts);

	mark_stale(view);
	let_go_of_columns(view);
	if (kind_of_count(&tracker->parts)->note_interruption != NULL)
	{
		kind_of_count(&tracker->parts)->note_interruption(view);
		watch_inserts(view, &tracker->parts);
	}
	if (looks_up_extremes(&tracker->query))
	{
		SavedRole saved;

		/* Parsing a constant runs the checks of its domains. */
		become_owner_for_ddl(owner_of(view), &saved);
		detach_view(tracker);
		restore_role(&saved);
	}
	replace_view(tracker->parts.query, nulls_like(tracker->parts.query));
	link_query(view, tracker->parts.query, record);
	end_ddl(guc_level);
	PG_RETURN_VOID();
}
