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
#include "utils/builtins.h"
#include "utils/lsyscache.h"

#include "track/query/query.h"

/* An UPDATE passes the counter, then tableoid and each column for OLD and for NEW. */
#define MAX_SOURCE_COLUMNS ((FUNC_MAX_ARGS - 1) / 2 - 1)

#define SPREAD \
	"(count(x) * sum(x::numeric * x::numeric) - sum(x::numeric) * sum(x::numeric))"
#define SAMPLE_VARIANCE SPREAD " / nullif(count(x)::numeric * (count(x) - 1), 0)"
#define POPULATION_VARIANCE SPREAD " / nullif(count(x)::numeric * count(x), 0)"

#define APPLY_ON_READ "Leave it out, and apply it when you read the counter."

void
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
		{query->cteList != NIL, "WITH", "Write it as a subquery in FROM."},
		{query->hasSubLinks, "a subquery", ONE_TABLE_ONLY},
		{query->distinctClause != NIL, "DISTINCT", "Use GROUP BY instead."},
		{query->hasWindowFuncs, "a window function", APPLY_ON_READ},
		{query->limitCount != NULL || query->limitOffset != NULL, "LIMIT or OFFSET",
		 APPLY_ON_READ},
		{query->sortClause != NIL, "ORDER BY", APPLY_ON_READ},
		{query->groupingSets != NIL, "GROUPING SETS, ROLLUP or CUBE", APPLY_ON_READ},
		{query->rowMarks != NIL, "FOR UPDATE or FOR SHARE", "Leave it out."},
		{query->hasTargetSRFs, "a set-returning function outside FROM",
		 "Move it there, as in: FROM posts, unnest(tags) tag"},
	};

	for (size_t i = 0; i < lengthof(clauses); i++)
		if (clauses[i].present)
			refuse_query(clauses[i].what, clauses[i].remedy);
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
Oid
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

/* Is it PostgreSQL's own aggregate of this name? */
bool
is_standard_aggregate(const Aggref *call, const char *name)
{
	return call->aggfnoid < FirstGenbkiObjectId &&
		   strcmp(get_func_name(call->aggfnoid), name) == 0;
}

static const char *
cure_for_aggregate(const Aggref *call)
{
	static const struct
	{
		const char *aggregate;
		const char *cure;
	} cures[] = {
		{"bool_or", "Write it as: count(*) FILTER (WHERE x) > 0"},
		{"bool_and", "Write it as: count(*) FILTER (WHERE NOT x) = 0"},
		{"every", "Write it as: count(*) FILTER (WHERE NOT x) = 0"},
		{"variance", "Write it as: " SAMPLE_VARIANCE},
		{"var_samp", "Write it as: " SAMPLE_VARIANCE},
		{"var_pop", "Write it as: " POPULATION_VARIANCE},
		{"stddev", "Write it as: sqrt(" SAMPLE_VARIANCE ")"},
		{"stddev_samp", "Write it as: sqrt(" SAMPLE_VARIANCE ")"},
		{"stddev_pop", "Write it as: sqrt(" POPULATION_VARIANCE ")"},
	};

	for (size_t i = 0; i < lengthof(cures); i++)
		if (is_standard_aggregate(call, cures[i].aggregate))
			return cures[i].cure;
	if (AGGKIND_IS_ORDERED_SET(call->aggkind))
		return "It needs every value, so no total can keep it. Add the value to GROUP BY, "
			   "rounded if need be, and work it out from those counts when you read them.";
	return "Only count, sum, avg, min and max can be kept, and expressions over them.";
}

ValueKind
kind_of_value(const Aggref *call, bool inserts_only)
{
	char *function = get_func_name(call->aggfnoid);

	if (is_standard_aggregate(call, "count"))
		return VALUE_COUNT;
	if (is_standard_aggregate(call, "sum"))
		return VALUE_SUM;
	if (is_standard_aggregate(call, "avg"))
		return VALUE_AVG;
	if (is_standard_aggregate(call, "min") || is_standard_aggregate(call, "max"))
		return inserts_only ? VALUE_MERGE : VALUE_EXTREME;
	if (strcmp(function, "sc_merge") != 0 || list_length(call->args) != 1)
		refuse_query(psprintf("aggregate %s()", function), cure_for_aggregate(call));
	if (!inserts_only)
		refuse_query(
			"sc_merge() unless it counts inserts only",
			"A deleted row cannot be taken back out of it. Pass inserts_only => true.");
	return VALUE_MERGE;
}

/* The analysis of one column of the select list, or of HAVING */
typedef struct Analysis
{
	TrackedQuery *tracked;
	bool inserts_only;
	char *name; /* for the measures that it adds */
} Analysis;

static void
analyze_aggregate(const Analysis *analysis, Aggref *call)
{
	TrackedQuery *tracked = analysis->tracked;
	char *function = get_func_name(call->aggfnoid);
	Expr *argument =
		call->args != NIL ? linitial_node(TargetEntry, call->args)->expr : NULL;
	Measure measure = {
		.argument = argument, .filter = call->aggfilter, .name = analysis->name};
	AggregateValue *value = palloc(sizeof(AggregateValue));

	*value = (AggregateValue){call, kind_of_value(call, analysis->inserts_only)};
	if (call->aggdistinct != NIL)
		refuse_query(
			psprintf("DISTINCT in %s()", function),
			"An inserts_only count cannot keep it. Add the argument to GROUP BY, and count "
			"the groups when you read the counter.");
	/* No index of the table can find it.  sc_track gives such a query to stages. */
	if (value->kind == VALUE_EXTREME && tracked->expansions != NIL)
		refuse_query(psprintf("%s() and a function in FROM", function),
					 "Give the query to sc_retrack.");
	if (call->aggorder != NIL)
		refuse_query(psprintf("ORDER BY in %s()", function), "Leave it out.");

	if (value->kind == VALUE_COUNT)
		value->measure = add_count(tracked, argument, call->aggfilter, analysis->name);
	else if (value->kind == VALUE_SUM || value->kind == VALUE_AVG)
	{
		measure.kind = MEASURE_SUM;
		measure.type = sum_type(function, getBaseType(exprType((Node *) argument)));
		if (value->kind == VALUE_AVG)
			measure.name = psprintf("%s_sum", analysis->name);
		value->measure = add_measure(tracked, measure);
		value->count = add_count(tracked, argument, call->aggfilter,
								 psprintf("%s_count", analysis->name));
	}
	else if (value->kind == VALUE_MERGE)
	{
		measure.kind = MEASURE_MERGE;
		measure.type = call->aggfnoid < FirstGenbkiObjectId
						   ? call->aggtype
						   : exprType((Node *) argument);
		measure.aggregate = call->aggfnoid;
		value->measure = add_measure(tracked, measure);
	}
	tracked->values = lappend(tracked->values, value);
}

/* Of an equal expression, or -1 */
int
position_in(List *expressions, const void *expression)
{
	ListCell *cell;

	foreach(cell, expressions)
		if (equal(lfirst(cell), expression))
			return foreach_current_index(cell);
	return -1;
}

/* An expression for a group may read only its keys and its aggregates. */
static bool
analyze_result(Node *node, void *arg)
{
	const Analysis *analysis = arg;

	if (node == NULL || position_in(analysis->tracked->keys, node) >= 0)
		return false;
	if (IsA(node, GroupingFunc))
		refuse_query("GROUPING()", "Leave it out.");
	if (IsA(node, Var))
		refuse_query(
			((Var *) node)->varattno == InvalidAttrNumber
				? "a whole row outside an aggregate"
				: psprintf("column \"%s\", which is not grouped by",
						   expression_text(analysis->tracked, node, false)),
			"Add it to GROUP BY, or join the table when you read the counter.");
	if (!IsA(node, Aggref))
		return expression_tree_walker(node, analyze_result, arg);
	analyze_aggregate(analysis, (Aggref *) node);
	return false;
}

static void
analyze_keys(TrackedQuery *tracked, List *grouping, List *targets)
{
	ListCell *cell;

	foreach(cell, grouping)
	{
		SortGroupClause *clause = lfirst(cell);
		TargetEntry *target = get_sortgroupclause_tle(clause, targets);

		/* The bucket table would keep the source's columns from being changed. */
		if (exprType((Node *) target->expr) == get_rel_type_id(tracked->source))
			refuse_query("GROUP BY on a whole row", "Name the table's own columns.");
		if (!OidIsValid(clause->sortop))
			refuse_query(psprintf("GROUP BY on type %s, which has no order",
								  format_type_be(exprType((Node *) target->expr))),
						 "Cast it to a type that has one.");
		if (position_in(tracked->keys, target->expr) < 0)
			tracked->keys = lappend(tracked->keys, target->expr);
	}
}

/* The select list, FROM, WHERE and HAVING, to walk through */
Node *
query_clauses(const TrackedQuery *query)
{
	return (Node *) list_make4(query->targets, expansion_expressions(query->expansions),
							   query->where, query->having);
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
	return list_concat(expressions, expansion_expressions(query->expansions));
}

/* Fills in its columns. */
void
find_columns(TrackedQuery *tracked)
{
	Bitmapset *columns = NULL;
	int member = -1;

	pull_varattnos((Node *) query_expressions(tracked), SOURCE_VARNO, &columns);
	while ((member = bms_next_member(columns, member)) >= 0)
	{
		if (member + FirstLowInvalidHeapAttributeNumber < 0)
			refuse_query("a system column", "Name the table's own columns.");
		tracked->columns =
			lappend_int(tracked->columns, member + FirstLowInvalidHeapAttributeNumber);
	}
	if (list_length(tracked->columns) > MAX_SOURCE_COLUMNS)
		refuse_query(psprintf("more than %d columns", MAX_SOURCE_COLUMNS),
					 "Split it into several tracked counts.");
}

/* As query_clauses, for a query that need not be one that can be tracked */
Node *
parsed_clauses(Query *query)
{
	List *clauses = list_make3(over_input(query, query->targetList), query->jointree,
							   over_input(query, query->havingQual));
	ListCell *cell;

	foreach(cell, query->rtable)
		if (lfirst_node(RangeTblEntry, cell)->rtekind == RTE_FUNCTION)
			clauses = lappend(clauses, lfirst_node(RangeTblEntry, cell)->functions);
	return (Node *) clauses;
}

/* For the queries of two views on one table, however they were spelled */
bool
is_same_query(Query *one, Query *other)
{
	return equal(parsed_clauses(one), parsed_clauses(other)) &&
		   equal(one->groupClause, other->groupClause);
}

/* Takes a SELECT that the parser has analysed.  The order of the measures is stored. */
TrackedQuery
analyze_query(Query *query, bool inserts_only)
{
	TrackedQuery tracked;
	Analysis analysis = {&tracked, inserts_only};
	ListCell *cell;

	refuse_clauses(query);
	tracked = read_clauses(query);
	if (!query->hasAggs && query->groupClause == NIL)
		refuse_query("no aggregate and no GROUP BY",
					 "Add count(*), or another aggregate.");

	analyze_keys(&tracked, query->groupClause, tracked.targets);
	(void) add_count(&tracked, NULL, NULL, "sc_rows");
	foreach(cell, tracked.targets)
	{
		analysis.name = lfirst_node(TargetEntry, cell)->resname;
		(void) analyze_result((Node *) lfirst_node(TargetEntry, cell)->expr, &analysis);
	}
	analysis.name = "sc_having";
	(void) analyze_result((Node *) tracked.having, &analysis);
	find_columns(&tracked);
	return tracked;
}

/* Without GROUP BY the table's key is one constant. */
int
count_key_columns(const TrackedQuery *query)
{
	return Max(list_length(query->keys), 1);
}
