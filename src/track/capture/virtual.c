/*
 * virtual.c
 *		Counting by virtual generated columns.
 *
 * PostgreSQL puts such a column's expression in its place among a trigger's arguments, and
 * so works it out under the writer's settings.  Where those are not the count's, we fetch
 * the row and work the arguments out again.  We do not become the owner for that, since
 * whoever made the trigger chose its expressions.
 */
#include "postgres.h"

#include "access/relation.h"
#include "catalog/pg_inherits.h"
#include "executor/executor.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/optimizer.h"
#include "rewrite/rewriteHandler.h"
#include "utils/datum.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"
#include "utils/ruleutils.h"

#include "support/pinning.h"
#include "track/capture/capture.h"

struct VirtualArguments
{
	List *
		expressions; /* an ExprState for each argument, or NULL if it is a plain column */
	ExprContext *econtext;
	Environment environment;
};

static bool
is_virtual(Oid relid, AttrNumber attnum)
{
	char generated = get_attgenerated(relid, attnum);

	return generated != '\0' && generated != ATTRIBUTE_GENERATED_STORED;
}

/* Takes no lock on the table. */
bool
reads_virtual_column(Oid source, List *columns)
{
	for (AttrNumber attnum = 1; get_attname(source, attnum, true) != NULL; attnum++)
		if ((list_member_int(columns, attnum) ||
			 list_member_int(columns, InvalidAttrNumber)) &&
			is_virtual(source, attnum))
			return true;
	return false;
}

/* For one statement's calls of _sc_track_row.  NULL if no argument is an expression. */
VirtualArguments *
prepare_virtual_arguments(List *arguments, bool has_old, bool has_new,
						  MemoryContext context)
{
	MemoryContext caller;
	VirtualArguments *prepared;
	List *computed = NIL;
	ListCell *cell;

	for_each_from(cell, arguments, 1)
		if (!IsA(lfirst(cell), Var))
			computed = lappend(computed, lfirst(cell));
	if (computed == NIL)
		return NULL;

	/* We can fetch only the versions whose ctids are passed. */
	foreach(cell, pull_var_clause((Node *) computed, 0))
		if (!(lfirst_node(Var, cell)->varno == INNER_VAR ? has_old : has_new))
			refuse_trigger_call("_sc_track_row");

	caller = MemoryContextSwitchTo(context);
	prepared = palloc0(sizeof(VirtualArguments));
	prepared->environment = environment_for((Node *) computed);
	prepared->econtext = CreateStandaloneExprContext();
	foreach(cell, arguments)
		prepared->expressions =
			lappend(prepared->expressions, list_member_ptr(computed, lfirst(cell))
											   ? ExecInitExpr(lfirst(cell), NULL)
											   : NULL);
	MemoryContextSwitchTo(caller);
	return prepared;
}

static NullableDatum
evaluate_argument(ExprState *expression, ExprContext *econtext)
{
	NullableDatum result;
	int16 len;
	bool byval;

	result.value = ExecEvalExpr(expression, econtext, &result.isnull);
	get_typlenbyval(exprType((Node *) expression->expr), &len, &byval);
	if (!result.isnull)
		result.value = datumCopy(result.value, byval, len);
	return result;
}

/*
 * The call's arguments as they are under the count's settings.  The TID of a version that
 * the event lacks is NULL.  The memory context is short-lived.
 */
const NullableDatum *
arguments_for_count(VirtualArguments *prepared, const Tracker *tracker,
					FunctionCallInfo fcinfo, ItemPointer old, ItemPointer new)
{
	ExprContext *econtext = prepared->econtext;
	NullableDatum *arguments;
	Relation rel;
	int guc_level;
	ListCell *cell;

	if (!output_settings_are_unusual() && (prepared->environment == IN_ANY_SESSION ||
										   session_has_settings(tracker->settings)))
		return fcinfo->args;

	arguments = palloc(list_length(prepared->expressions) * sizeof(NullableDatum));
	rel = relation_open(PG_GETARG_OID(1), NoLock);
	econtext->ecxt_innertuple = old != NULL ? fetch_row_version(rel, old) : NULL;
	econtext->ecxt_outertuple = new != NULL ? fetch_row_version(rel, new) : NULL;
	guc_level = pin_session_settings();
	pin_count_settings(tracker->settings);
	foreach(cell, prepared->expressions)
		arguments[foreach_current_index(cell)] =
			lfirst(cell) != NULL ? evaluate_argument(lfirst(cell), econtext)
								 : fcinfo->args[foreach_current_index(cell)];
	AtEOXact_GUC(false, guc_level);
	if (old != NULL)
		ExecDropSingleTupleTableSlot(econtext->ecxt_innertuple);
	if (new != NULL)
		ExecDropSingleTupleTableSlot(econtext->ecxt_outertuple);
	relation_close(rel, NoLock);
	return arguments;
}

/* NULL unless the column is a virtual generated one */
static char *
virtual_expression(Oid relid, const char *column)
{
	AttrNumber attnum = get_attnum(relid, column);
	Relation rel;
	Node *expression;

	if (!is_virtual(relid, attnum))
		return NULL;
	rel = relation_open(relid, AccessShareLock);
	expression = build_column_default(rel, attnum);
	relation_close(rel, NoLock);
	return deparse_expression(expression, deparse_context_for("t", relid), false,
							  false);
}

/* The names of the source's columns that the query reads */
static List *
columns_read(const Tracker *tracker)
{
	Relation source = relation_open(tracker->parts.source, AccessShareLock);
	List *columns = tracker->query.columns;
	List *names = NIL;

	for (int i = 0; i < RelationGetNumberOfAttributes(source); i++)
	{
		Form_pg_attribute column = TupleDescAttr(RelationGetDescr(source), i);

		if (!column->attisdropped && (list_member_int(columns, column->attnum) ||
									  list_member_int(columns, InvalidAttrNumber)))
			names = lappend(names, pstrdup(NameStr(column->attname)));
	}
	relation_close(source, NoLock);
	return names;
}

/*
 * The query works a virtual column out by the source's expression, and a row
 * trigger by its partition's.  Raises an error if they differ, at or under top.
 */
void
check_virtual_columns(const Tracker *tracker, Oid top)
{
	ListCell *column;
	ListCell *table;

	foreach(column, columns_read(tracker))
	{
		char *name = lfirst(column);
		char *expected = virtual_expression(tracker->parts.source, name);

		foreach(table, expected != NULL
						   ? find_all_inheritors(top, AccessShareLock, NULL)
						   : NIL)
		{
			char *actual = virtual_expression(lfirst_oid(table), name);

			if (actual == NULL || strcmp(actual, expected) != 0)
				ereport(
					ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
					errmsg(
						"\"%s\" cannot be tracked: its virtual column \"%s\" differs "
						"from that of \"%s\"",
						get_rel_name(lfirst_oid(table)), name,
						get_rel_name(tracker->parts.source)),
					errhint("Give the column the expression %s.", expected));
		}
	}
}
