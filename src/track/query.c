/*
 * query.c
 *		Taking a query apart into keys and measures, or refusing it.
 */
#include "postgres.h"

#include "access/sysattr.h"
#include "catalog/pg_aggregate.h"
#include "catalog/pg_type.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/optimizer.h"
#include "parser/parsetree.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/ruleutils.h"

#include "track/track.h"

/* An UPDATE passes the counter, then tableoid and each column for OLD and for NEW. */
#define MAX_SOURCE_COLUMNS ((FUNC_MAX_ARGS - 1) / 2 - 1)

#define APPLY_ON_READ "Leave it out, and apply it when you read the counter."

void
refuse_query(const char *what, const char *remedy)
{
	ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
			errmsg("cannot track a query with %s", what), errhint("%s", remedy));
}

static void
refuse_clauses(const Query *query)
{
	const struct
	{
		bool present;
		const char *what;
		const char *remedy;
	} clauses[] = {
		{query->setOperations != NULL, "UNION, INTERSECT or EXCEPT",
		 "Track each part, and combine the counters when you read them."},
		{query->cteList != NIL, "WITH", "Select from the table itself."},
		{query->hasSubLinks, "a subquery",
		 "Use only the table's own columns, and join when you read the counter."},
		{query->distinctClause != NIL, "DISTINCT", "Use GROUP BY instead."},
		{query->havingQual != NULL, "HAVING",
		 "Leave it out, and use WHERE when you read the counter."},
		{query->hasWindowFuncs, "a window function", APPLY_ON_READ},
		{query->limitCount != NULL || query->limitOffset != NULL, "LIMIT or OFFSET",
		 APPLY_ON_READ},
		{query->sortClause != NIL, "ORDER BY", APPLY_ON_READ},
		{query->groupingSets != NIL, "GROUPING SETS, ROLLUP or CUBE", APPLY_ON_READ},
		{query->rowMarks != NIL, "FOR UPDATE or FOR SHARE", "Leave it out."},
		{query->hasTargetSRFs, "a set-returning function",
		 "Store the elements in a table of their own, and track that."},
		{!query->hasAggs && query->groupClause == NIL, "no aggregate and no GROUP BY",
		 "Add count(*), or another aggregate."},
	};

	for (size_t i = 0; i < lengthof(clauses); i++)
		if (clauses[i].present)
			refuse_query(clauses[i].what, clauses[i].remedy);
}

/* Returns the range table index of the only table. */
static int
find_source(const Query *query)
{
	List *from = query->jointree->fromlist;
	RangeTblEntry *rte;
	int rti;

	if (from == NIL)
		refuse_query("no table", "Add a FROM clause.");
	if (list_length(from) > 1 || !IsA(linitial(from), RangeTblRef))
		refuse_query("a join", "Track one table, and join when you read the counter.");
	rti = linitial_node(RangeTblRef, from)->rtindex;
	rte = rt_fetch(rti, query->rtable);
	if (rte->rtekind != RTE_RELATION)
		refuse_query(rte->rtekind == RTE_SUBQUERY ? "a subquery"
												  : "a FROM item that is no table",
					 "Select from the table itself.");
	if (rte->tablesample != NULL)
		refuse_query("TABLESAMPLE", "Leave it out.");
	if (!rte->inh && rte->relkind == RELKIND_PARTITIONED_TABLE)
		refuse_query("ONLY on a partitioned table", "Leave it out.");
	return rti;
}

/* Returns the measure's position.  Equal measures share a column. */
static int
add_measure(TrackedQuery *tracked, Measure measure)
{
	Measure *added = palloc(sizeof(Measure));
	ListCell *cell;

	foreach(cell, tracked->measures)
	{
		Measure *other = lfirst(cell);

		if (other->kind == measure.kind && other->aggregate == measure.aggregate &&
			equal(other->argument, measure.argument) &&
			equal(other->filter, measure.filter))
			return foreach_current_index(cell);
	}
	*added = measure;
	tracked->measures = lappend(tracked->measures, added);
	return list_length(tracked->measures) - 1;
}

static int
add_count(TrackedQuery *tracked, Expr *argument, Expr *filter, char *name)
{
	return add_measure(
		tracked, (Measure){MEASURE_COUNT, argument, filter, INT8OID, .name = name});
}

/* The type that sum() returns, if it is exact */
static Oid
sum_type(const char *function, Oid argument)
{
	switch (argument)
	{
		case INT2OID:
		case INT4OID:
			return INT8OID;
		case INT8OID:
			return NUMERICOID;
		case NUMERICOID:
		case INTERVALOID:
		case MONEYOID:
			return argument;
		default:
			refuse_query(
				psprintf("%s() of type %s", function, format_type_be(argument)),
				"Such sums depend on their order. Cast the argument to numeric.");
			return InvalidOid;
	}
}

static void
analyze_aggregate(TrackedQuery *tracked, Aggref *call, Output *output,
				  bool inserts_only)
{
	char *function = get_func_name(call->aggfnoid);
	bool standard = call->aggfnoid < FirstGenbkiObjectId;
	Expr *argument =
		call->args != NIL ? linitial_node(TargetEntry, call->args)->expr : NULL;
	Measure measure = {
		.argument = argument, .filter = call->aggfilter, .name = output->name};

	if (call->aggdistinct != NIL)
		refuse_query(
			psprintf("DISTINCT in %s()", function),
			"Add the argument to GROUP BY, and count the groups when you read the counter.");
	if (call->aggorder != NIL && !AGGKIND_IS_ORDERED_SET(call->aggkind))
		refuse_query(psprintf("ORDER BY in %s()", function), "Leave it out.");

	if (standard && strcmp(function, "count") == 0)
	{
		output->kind = OUTPUT_COUNT;
		output->position = add_count(tracked, argument, call->aggfilter, output->name);
	}
	else if (standard && (strcmp(function, "sum") == 0 || strcmp(function, "avg") == 0))
	{
		output->kind = strcmp(function, "sum") == 0 ? OUTPUT_SUM : OUTPUT_AVG;
		measure.kind = MEASURE_SUM;
		measure.type = sum_type(function, getBaseType(exprType((Node *) argument)));
		if (output->kind == OUTPUT_AVG)
			measure.name = psprintf("%s_sum", output->name);
		output->position = add_measure(tracked, measure);
		output->count = add_count(tracked, argument, call->aggfilter,
								  psprintf("%s_count", output->name));
	}
	else if (standard
				 ? strcmp(function, "min") == 0 || strcmp(function, "max") == 0
				 : strcmp(function, "sc_merge") == 0 && list_length(call->args) == 1)
	{
		if (!inserts_only)
			refuse_query(
				psprintf("%s() unless it counts inserts only", function),
				"A deleted row cannot be taken back out of it. Pass inserts_only => true.");
		output->kind = OUTPUT_MERGE;
		measure.kind = MEASURE_MERGE;
		measure.type = standard ? call->aggtype : exprType((Node *) argument);
		measure.aggregate = call->aggfnoid;
		output->position = add_measure(tracked, measure);
	}
	else
		refuse_query(
			psprintf("aggregate %s()", function),
			"Use PostgreSQL's own count, sum or avg, or with inserts_only also its min or "
			"max, or sc_merge.");
}

static int
position_in(List *expressions, Expr *expression)
{
	ListCell *cell;

	foreach(cell, expressions)
		if (equal(lfirst(cell), expression))
			return foreach_current_index(cell);
	return -1;
}

static void
analyze_target(TrackedQuery *tracked, TargetEntry *target, bool inserts_only)
{
	Output *output = palloc0(sizeof(Output));

	output->name = target->resname;
	output->type = exprType((Node *) target->expr);
	if (IsA(target->expr, Aggref))
		analyze_aggregate(tracked, (Aggref *) target->expr, output, inserts_only);
	else if ((output->position = position_in(tracked->keys, target->expr)) >= 0)
		output->kind = OUTPUT_KEY;
	else
		refuse_query(
			psprintf("column \"%s\", which is neither grouped by nor a bare aggregate",
					 target->resname),
			"Add it to GROUP BY, or compute it when you read the counter.");
	tracked->outputs = lappend(tracked->outputs, output);
}

static void
analyze_keys(TrackedQuery *tracked, List *grouping, List *targets)
{
	ListCell *cell;

	foreach(cell, grouping)
	{
		SortGroupClause *clause = lfirst(cell);
		TargetEntry *target = get_sortgroupclause_tle(clause, targets);

		if (target->resjunk)
			refuse_query("a GROUP BY expression that it does not select",
						 "Add the expression to the select list.");
		if (!OidIsValid(clause->sortop))
			refuse_query(psprintf("GROUP BY on type %s, which has no order",
								  format_type_be(exprType((Node *) target->expr))),
						 "Cast it to a type that has one.");
		if (position_in(tracked->keys, target->expr) < 0)
			tracked->keys = lappend(tracked->keys, target->expr);
	}
}

/* Everything that is evaluated for a row */
List *
query_expressions(const TrackedQuery *query)
{
	List *expressions = lappend(list_copy(query->keys), query->where);
	ListCell *cell;

	foreach(cell, query->measures)
	{
		expressions = lappend(expressions, ((Measure *) lfirst(cell))->argument);
		expressions = lappend(expressions, ((Measure *) lfirst(cell))->filter);
	}
	return expressions;
}

static void
find_columns(TrackedQuery *tracked, int rti)
{
	Bitmapset *columns = NULL;
	int member = -1;

	pull_varattnos((Node *) query_expressions(tracked), rti, &columns);
	while ((member = bms_next_member(columns, member)) >= 0)
	{
		if (member + FirstLowInvalidHeapAttributeNumber <= 0)
			refuse_query("a system column or a whole row",
						 "Name the table's own columns.");
		tracked->columns =
			lappend_int(tracked->columns, member + FirstLowInvalidHeapAttributeNumber);
	}
	if (list_length(tracked->columns) > MAX_SOURCE_COLUMNS)
		refuse_query(psprintf("more than %d columns", MAX_SOURCE_COLUMNS),
					 "Split it into several tracked counts.");
}

/* Takes a SELECT that the parser has analysed. */
TrackedQuery
analyze_query(Query *query, bool inserts_only)
{
	TrackedQuery tracked = {0};
	List *targets;
	ListCell *cell;
	int rti;

	refuse_clauses(query);
	rti = find_source(query);
	tracked.source = rt_fetch(rti, query->rtable)->relid;
	tracked.where = (Expr *) query->jointree->quals;

	targets = targets_over_input(query);
	analyze_keys(&tracked, query->groupClause, targets);
	(void) add_count(&tracked, NULL, NULL, "sc_rows");
	foreach(cell, targets)
		analyze_target(&tracked, lfirst(cell), inserts_only);
	find_columns(&tracked, rti);
	return tracked;
}

static bool
reads_timestamptz(Node *expression)
{
	ListCell *cell;

	foreach(cell, pull_var_clause(expression, 0))
		if (getBaseType(exprType(lfirst(cell))) == TIMESTAMPTZOID)
			return true;
	return false;
}

/* Raises the error for the innermost part that is not immutable. */
static bool
blame_mutable(Node *node, void *source)
{
	if (node == NULL || !contain_mutable_functions(node))
		return false;
	(void) expression_tree_walker(node, blame_mutable, source);
	refuse_query(
		psprintf("%s, which is not immutable",
				 deparse_expression(node, deparse_context_for("t", *(Oid *) source),
									false, false)),
		reads_timestamptz(node)
			? "It depends on the time zone. Name one, as in (created_at AT TIME ZONE 'UTC')::date."
			: "A row must always fall in the same group. Store the value in a column.");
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

	(void) list_operators((Node *) query_expressions(asked), &before);
	(void) list_operators((Node *) query_expressions(stored), &after);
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
	Oid source = query->source;
	ListCell *cell;

	foreach(cell, query_expressions(query))
		if (lfirst(cell) != NULL)
			(void) blame_mutable((Node *) expression_planner(lfirst(cell)), &source);
}
