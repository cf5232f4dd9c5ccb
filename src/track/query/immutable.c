/*
 * immutable.c
 *		Refusing a query that could come to mean something else.
 */
#include "postgres.h"

#include "catalog/pg_type.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/optimizer.h"
#include "utils/fmgroids.h"
#include "utils/lsyscache.h"

#include "track/query/query.h"

/* Those for a row, and those for a group */
static List *
all_expressions(const TrackedQuery *query)
{
	List *expressions = lappend(query_expressions(query), query->having);
	ListCell *cell;

	foreach(cell, query->targets)
		expressions = lappend(expressions, lfirst_node(TargetEntry, cell)->expr);
	return expressions;
}

static bool
reads_timestamptz(Node *expression)
{
	ListCell *cell;

	foreach(cell, pull_var_clause(expression, PVC_RECURSE_AGGREGATES))
		if (getBaseType(exprType(lfirst(cell))) == TIMESTAMPTZOID)
			return true;
	return false;
}

static const char *
cure_for_mutable(Node *node, const TrackedQuery *query)
{
	if (reads_clock(node))
		return "The result would change with no row written. GROUP BY the day or the hour, "
			   "as in (created_at AT TIME ZONE 'UTC')::date, and compare that with the "
			   "present when you read the counter.";

	/* PostgreSQL 15 does not call this immutable, though later versions do. */
	if (IsA(node, FuncExpr) &&
		((FuncExpr *) node)->funcid == F_DATE_TRUNC_TEXT_TIMESTAMPTZ_TEXT)
	{
		List *arguments = ((FuncExpr *) node)->args;
		char *zone = expression_text(query, lthird(arguments), false);

		return psprintf(
			"Write it as: date_trunc(%s, %s AT TIME ZONE %s) AT TIME ZONE %s",
			expression_text(query, linitial(arguments), false),
			expression_text(query, lsecond(arguments), false), zone, zone);
	}
	return reads_timestamptz(node)
			   ? "It depends on the time zone. Name one, as in (created_at AT TIME ZONE 'UTC')::date."
			   : "A row must always fall in the same group. Store the value in a column.";
}

/* Raises the error for the innermost part that is not immutable. */
static bool
blame_mutable(Node *node, void *query)
{
	if (node == NULL || !contain_mutable_functions(node))
		return false;
	(void) expression_tree_walker(node, blame_mutable, query);
	refuse_query(
		psprintf("%s, which is not immutable", expression_text(query, node, false)),
		cure_for_mutable(node, query));
	return true;
}

static bool
list_operators(Node *node, void *arg)
{
	List **operators = arg;

	if (node == NULL)
		return false;
	if (IsA(node, OpExpr) || IsA(node, DistinctExpr) || IsA(node, NullIfExpr))
		*operators = lappend_oid(*operators, ((OpExpr *) node)->opno);
	else if (IsA(node, RowCompareExpr))
		*operators = list_concat(*operators, ((RowCompareExpr *) node)->opnos);
	return expression_tree_walker(node, list_operators, arg);
}

/*
 * Some syntax has no place for an operator's schema.  Storing such a query, or
 * restoring a dump of it, would quietly pick another operator.
 */
void
refuse_changed_operators(const TrackedQuery *asked, const TrackedQuery *stored)
{
	List *before = NIL;
	List *after = NIL;

	(void) list_operators((Node *) all_expressions(asked), &before);
	(void) list_operators((Node *) all_expressions(stored), &after);
	if (!equal(before, after))
		refuse_query(
			"an extension's operator in IS DISTINCT FROM, NULLIF, a simple CASE "
			"or a row comparison",
			"Write the operator out, as in CASE WHEN a = b.");
}

/* For a query fresh from the parser.  Planning exposes default arguments. */
void
refuse_mutable(const TrackedQuery *query)
{
	ListCell *cell;

	foreach(cell, all_expressions(query))
		if (lfirst(cell) != NULL)
			(void) blame_mutable((Node *) expression_planner(lfirst(cell)),
								 unconstify(TrackedQuery *, query));
}
