/*
 * suspend.c
 *		Letting go of a source's columns, so that their types can change.
 *
 * PostgreSQL refuses that while a view or a trigger reads the column.  A suspended
 * count is stale, has no triggers, and keeps its query as text for sc_retrack.
 */
#include "postgres.h"

#include "catalog/pg_proc.h"
#include "catalog/pg_type.h"
#include "commands/trigger.h"
#include "miscadmin.h"
#include "nodes/makefuncs.h"
#include "nodes/nodeFuncs.h"
#include "rewrite/rewriteManip.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/ruleutils.h"
#include "utils/syscache.h"

#include "admin/admin.h"
#include "table/privileges.h"
#include "table/role.h"
#include "table/sql.h"
#include "track/track.h"

PG_FUNCTION_INFO_V1(sc_track_suspend);

/* A catalog that is still 1.0 lacks the function. */
static bool
can_suspend(void)
{
	Oid argument = REGCLASSOID;

	return SearchSysCacheExists3(PROCNAMEARGSNSP, CStringGetDatum("_sc_track_suspend"),
								 PointerGetDatum(buildoidvector(&argument, 1)),
								 ObjectIdGetDatum(extension_schema()));
}

static void
refuse_column(const Tracker *tracker, const char *column)
{
	char *name = quote_literal_cstr(qualified_name(tracker->table->view));

	ereport(
		ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
		errmsg(
			"cannot alter type of column \"%s\" because tracked count \"%s\" reads it",
			column, get_rel_name(tracker->table->view)),
		tracker->parts.inserts_only
			? errhint("Run: BEGIN; SELECT %s._sc_track_suspend(%s); this statement; "
					  "CALL %s.sc_retrack(%s); COMMIT;",
					  extension_prefix(), name, extension_prefix(), name)
			: errhint("Run: BEGIN; SELECT %s._sc_track_suspend(%s); this statement; "
					  "COMMIT; CALL %s.sc_retrack(%s);",
					  extension_prefix(), name, extension_prefix(), name));
}

/* Says what PostgreSQL is about to, but with the way round it. */
void
refuse_type_change(Node *statement)
{
	Oid relid = reshapes_rows(statement) ? altered_relation(statement) : InvalidOid;
	ListCell *view;
	ListCell *cell;

	if (!OidIsValid(relid) || !owns_relation(relid, GetUserId()) || !can_suspend())
		return;
	foreach(cell, ((AlterTableStmt *) statement)->cmds)
	{
		const AlterTableCmd *command = lfirst(cell);

		foreach(view,
				command->subtype == AT_AlterColumnType ? counters_tracking(relid) : NIL)
		{
			const Tracker *tracker =
				tracker_try_open(lfirst_oid(view), AccessShareLock);

			if (tracker != NULL &&
				list_member_int(named_columns(&tracker->query),
								get_attnum(tracker->parts.source, command->name)))
				refuse_column(tracker, command->name);
		}
	}
}

void
refuse_if_suspended(Oid view, List *record)
{
	if (recorded_value(record, RECORDED_QUERY) != NULL)
		ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				errmsg("tracked count \"%s\" is suspended", get_rel_name(view)),
				errhint("Run: CALL sc_retrack(%s);",
						quote_literal_cstr(qualified_name(view))));
}

/* A SELECT with a view's columns, which reads nothing */
static char *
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

/* _sc_track_suspend(counters regclass) returns void */
Datum
sc_track_suspend(PG_FUNCTION_ARGS)
{
	Oid view = DatumGetObjectId(required_argument(fcinfo, 0, "counters").value);
	int guc_level = begin_ddl("_sc_track_suspend()");
	const Tracker *tracker;
	List *record;

	check_owner(view);
	(void) lock_for_refill(view);
	lock_for_switch(view, true);
	tracker = tracker_open(view, AccessExclusiveLock);
	record = lappend(
		list_copy(record_of(view, tracker->parts.query)),
		psprintf(RECORDED_QUERY "=%s", query_by_recorded_names(view, &tracker->parts)));
	if (firing_of(view, tracker->parts.source) != TRIGGER_FIRES_ON_ORIGIN)
		ereport(WARNING,
				errmsg("the triggers of \"%s\" will not fire on a replica",
					   get_rel_name(view)),
				errhint("Enable them again after sc_retrack."));

	add_state(tracker, STATE_STALE);
	drop_triggers_of(view);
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
