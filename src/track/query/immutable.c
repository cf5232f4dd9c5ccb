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
#include "utils/ruleutils.h"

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
cure_for_mutable(Node *node, List *context)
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
		char *zone = deparse_expression(lthird(arguments), context, false, false);

		return psprintf(
			"Write it as: date_trunc(%s, %s AT TIME ZONE %s) AT TIME ZONE %s",
			deparse_expression(linitial(arguments), context, false, false),
			deparse_expression(lsecond(arguments), context, false, false), zone, zone);
	}
	return reads_timestamptz(node)
			   ? "It depends on the time zone. Name one, as in (created_at AT TIME ZONE 'UTC')::date."
			   : "A row must always fall in the same group. Store the value in a column.";
}

/* Raises the error for the innermost part that is not immutable. */
static bool
blame_mutable(Node *node, void *context)
{
	if (node == NULL || !contain_mutable_functions(node))
		return false;
	(void) expression_tree_walker(node, blame_mutable, context);
	refuse_query(psprintf("%s, which is not immutable",
						  deparse_expression(node, context, false, false)),
				 cure_for_mutable(node, context));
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
	else if (IsA(node, Query))
		return query_tree_walker((Query *) node, list_operators, arg, 0);
	return expression_tree_walker(node, list_operators, arg);
}

/*
 * Some syntax has no place for an operator's schema.  Storing such a query, or
 * restoring a dump of it, would quietly pick another operator.
 */
void
refuse_other_operators(Node *asked, Node *stored)
{
	List *before = NIL;
	List *after = NIL;

	(void) list_operators(asked, &before);
	(void) list_operators(stored, &after);
	if (!equal(before, after))
		refuse_query(
			"an extension's operator in USING, IS DISTINCT FROM, NULLIF, a simple CASE "
			"or a row comparison",
			"Write the operator out, as in CASE WHEN a = b.");
}

void
refuse_changed_operators(const TrackedQuery *asked, const TrackedQuery *stored)
{
	refuse_other_operators((Node *) all_expressions(asked),
						   (Node *) all_expressions(stored));
}

/* For one that is fresh from the parser.  Planning exposes default arguments. */
void
refuse_mutable_expression(Node *expression, List *deparse_context)
{
	(void) blame_mutable((Node *) expression_planner((Expr *) expression),
						 deparse_context);
}

void
refuse_mutable(const TrackedQuery *query)
{
	refuse_mutable_expression((Node *) all_expressions(query),
							  deparse_context_of_query(query));
}
