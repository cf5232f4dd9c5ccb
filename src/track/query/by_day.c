/*
 * by_day.c
 *		Refusing a condition on the present time, with the statements that do the job.
 *
 * Such a query's result changes with no row written.  The hint has the same count by
 * day and without the condition, and a view that sums the days which meet it.
 */
#include "postgres.h"

#include "catalog/pg_type.h"
#include "commands/defrem.h"
#include "nodes/makefuncs.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/optimizer.h"
#include "parser/parse_clause.h"
#include "utils/builtins.h"
#include "utils/fmgroids.h"
#include "utils/lsyscache.h"
#include "utils/ruleutils.h"

#include "support/sql.h"
#include "track/query/query.h"

#define DAY_COLUMN "day"

/* Is this very node now(), or one of its kind? */
bool
reads_clock(const Node *node)
{
	Oid function = IsA(node, FuncExpr) ? ((FuncExpr *) node)->funcid : InvalidOid;

	if (IsA(node, SQLValueFunction))
		return ((SQLValueFunction *) node)->op <= SVFOP_LOCALTIMESTAMP_N;
	return function == F_NOW || function == F_TRANSACTION_TIMESTAMP ||
		   function == F_STATEMENT_TIMESTAMP || function == F_CLOCK_TIMESTAMP;
}

static bool
find_clock(Node *node, void *found)
{
	if (node == NULL)
		return false;
	if (!reads_clock(node))
		return expression_tree_walker(node, find_clock, found);
	*(Node **) found = node;
	return true;
}

static Expr *
time_call(Oid function, Oid type, const char *word, Expr *time)
{
	Const *first =
		makeConst(TEXTOID, -1, InvalidOid, -1, CStringGetTextDatum(word), false, false);

	return (Expr *) makeFuncExpr(
		function, type, list_make2(first, time), InvalidOid, InvalidOid,
		function == F_DATE_TRUNC_TEXT_TIMESTAMP ? COERCE_EXPLICIT_CALL
												: COERCE_SQL_SYNTAX);
}

/* It has the column's own type, so that any condition fits it.  NULL for another type. */
static Expr *
start_of_day(Expr *time)
{
	switch (exprType((Node *) time))
	{
		case DATEOID:
			return time;
		case TIMESTAMPOID:
			return time_call(F_DATE_TRUNC_TEXT_TIMESTAMP, TIMESTAMPOID, "day", time);
		case TIMESTAMPTZOID:
			return time_call(F_TIMEZONE_TEXT_TIMESTAMP, TIMESTAMPTZOID, "UTC",
							 start_of_day(time_call(F_TIMEZONE_TEXT_TIMESTAMPTZ,
													TIMESTAMPOID, "UTC", time)));
		default:
			return NULL;
	}
}

/* A column of the view, from that of the count by day.  NULL if days do not add up. */
static char *
over_days(const TargetEntry *target)
{
	const Aggref *call = (Aggref *) target->expr;
	const char *name = quote_identifier(target->resname);

	if (!IsA(call, Aggref) || call->aggdistinct != NIL)
		return NULL;
	if (is_standard_aggregate(call, "count"))
		return psprintf("coalesce(sum(%s), 0) AS %s", name, name);
	if (is_standard_aggregate(call, "sum"))
		return psprintf("sum(%s) AS %s", name, name);
	if (is_standard_aggregate(call, "min"))
		return psprintf("min(%s) AS %s", name, name);
	if (is_standard_aggregate(call, "max"))
		return psprintf("max(%s) AS %s", name, name);
	return NULL;
}

/* The condition reads one column, for which it now reads the day. */
static char *
condition_on_day(Node *condition)
{
	PlannedStmt *statement = makeNode(PlannedStmt);
	RangeTblEntry *rte = makeNode(RangeTblEntry);
	ListCell *cell;

	condition = copyObject(condition);
	foreach(cell, pull_var_clause(condition, 0))
		*(Var *) lfirst(cell) =
			*makeVar(1, 1, exprType(lfirst(cell)), -1, InvalidOid, 0);
	rte->rtekind = RTE_SUBQUERY;
	rte->eref = makeAlias("days", list_make1(makeString(DAY_COLUMN)));
	statement->rtable = list_make1(rte);
	return deparse_expression(
		condition, deparse_context_for_plan_tree(statement, list_make1("days")), false,
		false);
}

/* NULL if the query's result is no sum of days */
static char *
view_over_days(const Query *query, const char *days, Node *condition)
{
	char *columns = "";
	char *groups = "";
	ListCell *cell;

	foreach(cell, query->targetList)
	{
		const TargetEntry *target = lfirst(cell);
		const char *column;

		if (target->resjunk || strcmp(target->resname, DAY_COLUMN) == 0)
			return NULL;
		column = target->ressortgroupref != 0 ? quote_identifier(target->resname)
											  : over_days(target);
		if (column == NULL)
			return NULL;
		columns = psprintf("%s%s%s", columns, *columns ? ", " : "", column);
		if (target->ressortgroupref != 0)
			groups = psprintf("%s%s%s", groups, *groups ? ", " : " GROUP BY ", column);
	}
	return psprintf("SELECT %s FROM %s WHERE %s%s", columns, days,
					condition_on_day(condition), groups);
}

static char *
count_by_day(Query *query, List *conditions, Expr *day)
{
	SortGroupClause *group = makeNode(SortGroupClause);
	TargetEntry *target = makeTargetEntry(
		day, (AttrNumber) (list_length(query->targetList) + 1), DAY_COLUMN, false);

	query = copyObject(query);
	query->targetList = lappend(query->targetList, target);
	group->tleSortGroupRef = assignSortGroupRef(target, query->targetList);
	query->groupClause = lappend(query->groupClause, group);
	query->jointree->quals =
		conditions != NIL ? (Node *) make_ands_explicit(conditions) : NULL;
	return pg_get_querydef(query, true);
}

/*
 * For a query fresh from the parser, that was to be a view of this name.  It returns if
 * there is no such condition, or none that a count by day could answer.
 */
void
refuse_condition_on_present(Query *query, Oid schema, const char *name)
{
	char *days = quote_qualified_identifier(get_namespace_name(schema),
											makeObjectName(name, NULL, "by_day"));
	List *on_present = NIL;
	List *others = NIL;
	List *columns;
	Node *clock = NULL;
	Expr *day;
	char *select;
	ListCell *cell;

	foreach(cell, make_ands_implicit((Expr *) query->jointree->quals))
		if (find_clock(lfirst(cell), &clock))
			on_present = lappend(on_present, lfirst(cell));
		else
			others = lappend(others, lfirst(cell));
	if (clock == NULL || query->havingQual != NULL || query->hasSubLinks)
		return;
	columns = list_concat_unique(NIL, pull_var_clause((Node *) on_present, 0));
	if (list_length(columns) != 1 || (day = start_of_day(linitial(columns))) == NULL ||
		(select = view_over_days(query, days,
								 (Node *) make_ands_explicit(on_present))) == NULL)
		return;
	ereport(
		ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
		errmsg("cannot track a query with a condition on %s",
			   deparse_expression(clock, NIL, false, false)),
		errdetail("The result would change with no row written. A count by day can be "
				  "compared with the present when it is read."),
		errhint("Run: CALL %s.sc_track(%s, %s); CREATE VIEW %s AS %s;",
				extension_prefix(), quote_literal_cstr(days),
				quote_literal_cstr(count_by_day(query, others, day)),
				quote_qualified_identifier(get_namespace_name(schema), name), select));
}
