/*
 * readings.c
 *		Writing the query's expressions and totals over the columns of parts.
 */
#include "postgres.h"

#include "catalog/pg_type.h"
#include "nodes/nodeFuncs.h"
#include "rewrite/rewriteManip.h"
#include "utils/builtins.h"

#include "join/build/build.h"

/* Or -1 */
int
position_of_total(List *measures, const Measure *measure)
{
	ListCell *cell;

	foreach(cell, measures)
	{
		const Measure *other = lfirst(cell);

		if (other->kind == measure->kind && other->type == measure->type &&
			other->aggregate == measure->aggregate &&
			equal(other->argument, measure->argument) &&
			equal(other->filter, measure->filter))
			return foreach_current_index(cell);
	}
	return -1;
}

/* Returns its position.  Equal measures share a column. */
int
add_total(List **measures, Measure measure)
{
	if (position_of_total(*measures, &measure) < 0)
		*measures =
			lappend(*measures, memcpy(palloc(sizeof(Measure)), &measure, sizeof(Measure)));
	return position_of_total(*measures, &measure);
}

Grouping
counting_rows_by(List *keys)
{
	Grouping grouping = {list_copy(keys)};

	(void) add_total(&grouping.measures,
					 (Measure){.kind = MEASURE_COUNT, .type = INT8OID, .name = "sc_rows"});
	return grouping;
}

/* A constant stays even if it equals a key: the deparser takes some arguments for constants. */
static Node *
replace_by_columns(Node *node, void *parts)
{
	ListCell *cell;

	if (node == NULL || IsA(node, Const))
		return node;
	foreach(cell, (List *) parts)
	{
		const Part *part = lfirst(cell);
		int position = position_in(part->grouping.keys, node);

		if (part->subquery == 0 && position >= 0)
			return list_nth(part->key_columns, position);
		if (IsA(node, Var) && ((Var *) node)->varno == part->subquery)
			return list_nth(part->outputs, ((Var *) node)->varattno - 1);
	}
	return expression_tree_mutator(node, replace_by_columns, parts);
}

Expr *
over_parts(const void *expression, List *parts)
{
	return (Expr *) replace_by_columns((Node *) expression, parts);
}

char *
sql_over_parts(const Build *build, const void *expression, List *parts)
{
	return expression_sql(build->query, over_parts(expression, parts));
}

char *
conjunction_sql(const Build *build, List *conditions, List *parts)
{
	char *sql = "true";
	ListCell *cell;

	foreach(cell, conditions)
		sql = psprintf("%s%s(%s)", foreach_current_index(cell) > 0 ? sql : "",
					   foreach_current_index(cell) > 0 ? " AND " : "",
					   sql_over_parts(build, lfirst(cell), parts));
	return sql;
}

char *
measure_sql(const Build *build, const Part *part, int position)
{
	return expression_sql(build->query, list_nth(part->measure_columns, position));
}

Expr *
parse_over_part(const Part *part, const char *sql)
{
	Query *query =
		parse_query(psprintf("SELECT %s FROM %s", sql, qualified_name(part->table)));
	Expr *expression = linitial_node(TargetEntry, query->targetList)->expr;

	ChangeVarNodes((Node *) expression, 1, part->varno, 0);
	return expression;
}

/* How many of the query's rows one row of the joined parts stands for, leaving one out */
static const char *
weight_sql(const Build *build, List *parts, const Part *nullable, const Part *except)
{
	const char *weight = NULL;
	ListCell *cell;

	foreach(cell, parts)
	{
		const Part *part = lfirst(cell);
		const char *rows = measure_sql(build, part, 0);

		if (part == except || part->rows_count_once)
			continue;
		if (part == nullable)
			rows = psprintf("coalesce(%s, 1)", rows);
		weight = weight != NULL ? psprintf("%s * %s", weight, rows) : rows;
	}
	return weight;
}

/* For a measure that no part below has totalled */
static const char *
value_of_row(const Build *build, const Measure *measure, List *parts)
{
	const char *value =
		measure->argument != NULL ? sql_over_parts(build, measure->argument, parts) : NULL;

	if (measure->kind == MEASURE_SUM)
		value = psprintf("(%s)::%s", value, format_type_with_typemod(measure->type, -1));
	else if (value != NULL)
		value = psprintf("num_nonnulls(%s)", value);
	if (measure->filter == NULL)
		return value;
	return psprintf("CASE WHEN %s THEN %s ELSE %s END",
					sql_over_parts(build, measure->filter, parts),
					value != NULL ? value : "1",
					measure->kind == MEASURE_COUNT ? "0" : "NULL");
}

static Summand
summand_of(const Build *build, const Measure *measure, List *parts, const Part *nullable)
{
	ListCell *cell;

	foreach(cell, parts)
	{
		const Part *part = lfirst(cell);
		int position = position_of_total(part->grouping.measures, measure);
		const char *total;

		if (part->subquery != 0 || position <= 0)
			continue;
		total = measure_sql(build, part, position);
		if (part == nullable && measure->kind == MEASURE_COUNT)
			total = psprintf("coalesce(%s, 0)", total);
		return (Summand){total, weight_sql(build, parts, nullable, part), measure->type};
	}
	return (Summand){value_of_row(build, measure, parts),
					 weight_sql(build, parts, nullable, NULL), measure->type};
}

/* The nullable part, if any, is the right side of a LEFT JOIN. */
Projection
project(const Build *build, Grouping grouping, List *conditions, List *parts,
		const Part *nullable)
{
	Projection projection = {.where = conjunction_sql(build, conditions, parts)};
	ListCell *cell;

	foreach(cell, grouping.keys)
		projection.keys =
			lappend(projection.keys, sql_over_parts(build, lfirst(cell), parts));
	foreach(cell, grouping.measures)
	{
		Summand *summand = palloc(sizeof(Summand));

		*summand = summand_of(build, lfirst(cell), parts, nullable);
		projection.summands = lappend(projection.summands, summand);
	}
	return projection;
}
