/*
 * view.c
 *		The SELECT that reads a tracked count's bucket table.
 *
 * Each key and each aggregate has an expression over the table.  Those are put in
 * place of the keys and aggregates in the user's own select list and HAVING.
 */
#include "postgres.h"

#include "nodes/makefuncs.h"
#include "nodes/nodeFuncs.h"
#include "utils/builtins.h"
#include "utils/ruleutils.h"

#include "ddl/ddl.h"
#include "track/query/query.h"

typedef struct Reading
{
	const TrackedQuery *query;
	List *columns;	 /* the table's, qualified */
	List *originals; /* the query's keys, then its aggregates */
	List *readings;	 /* a TargetEntry over the table for each of those */
} Reading;

/* Without GROUP BY there is always one row, so an aggregate picks the one value or none. */
static const char *
measure_sql(const Reading *reading, int position)
{
	const TrackedQuery *query = reading->query;
	const Measure *measure = list_nth(query->measures, position);
	const char *column =
		list_nth(reading->columns, count_key_columns(query) + position);

	if (query->keys != NIL)
		return column;
	if (measure->kind == MEASURE_MERGE)
		return psprintf("%s(%s)", qualified_function_name(measure->aggregate), column);
	return psprintf(measure->kind == MEASURE_COUNT ? "coalesce(max(%s), 0)" : "max(%s)",
					column);
}

/* One of the query's aggregates, over the bucket table */
static const char *
value_sql(const Reading *reading, const AggregateValue *value)
{
	const char *sql;

	if (value->kind == VALUE_EXTREME && value->measure == 0)
	{
		sql = extreme_sql(reading->query, value->call, reading->columns);

		/* Without GROUP BY, the view has its row even if a policy hides the stored one. */
		return reading->query->keys != NIL ? sql
										   : psprintf("CASE WHEN %s <> 0 THEN %s END",
													  measure_sql(reading, 0), sql);
	}

	sql = psprintf("%s::%s", measure_sql(reading, value->measure),
				   format_type_with_typemod(value->call->aggtype, -1));
	if (value->kind == VALUE_AVG)
		sql = psprintf("%s / %s", sql, measure_sql(reading, value->count));
	if (value->kind == VALUE_SUM || value->kind == VALUE_AVG)
		sql = psprintf("CASE WHEN %s <> 0 THEN %s END",
					   measure_sql(reading, value->count), sql);
	return sql;
}

/* Selects the keys and the aggregates, from the groups that have rows. */
static Query *
select_values(Reading *reading, Oid table, List *names, const char *condition)
{
	const TrackedQuery *query = reading->query;
	List *aggregates = NIL;
	StringInfoData sql;
	ListCell *cell;

	Assert(list_length(reading->columns) > 0);
	initStringInfo(&sql);
	appendStringInfoString(&sql, "SELECT ");
	foreach(cell, query->keys)
		appendStringInfo(
			&sql, "%s, ",
			(char *) list_nth(reading->columns, foreach_current_index(cell)));
	foreach(cell, query->values)
		appendStringInfo(&sql, "%s, ", value_sql(reading, lfirst(cell)));
	foreach(cell, query->measures)
		aggregates = lappend_oid(aggregates, merge_aggregate_of(lfirst(cell)));
	appendStringInfo(
		&sql, "NULL FROM %s WHERE %s AND %s <> 0 AND %s", qualified_name(table),
		per_key_condition(strVal(llast(names)), aggregates),
		(char *) list_nth(reading->columns, count_key_columns(query)), condition);
	return parse_query(sql.data);
}

/* NULL if the expression is neither a key nor an aggregate */
static Expr *
reading_of(const Reading *reading, const void *expression)
{
	int position = position_in(reading->originals, expression);

	return position < 0
			   ? NULL
			   : copyObject(
					 list_nth_node(TargetEntry, reading->readings, position)->expr);
}

/*
 * A constant within an expression stays, even if it equals a key.  The deparser
 * takes some arguments, such as EXTRACT's field, for constants without looking.
 */
static Node *
over_counts(Node *node, void *arg)
{
	Expr *value;

	if (node == NULL)
		return NULL;
	if (IsA(node, TargetEntry) &&
		(value = reading_of(arg, ((TargetEntry *) node)->expr)) != NULL)
	{
		TargetEntry *target = flatCopyTargetEntry((TargetEntry *) node);

		target->expr = value;
		return (Node *) target;
	}
	if (!IsA(node, Const) && (value = reading_of(arg, node)) != NULL)
		return (Node *) value;
	return expression_tree_mutator(node, over_counts, arg);
}

/* The query's result, from the counts, under one more condition.  Junk is left out. */
char *
counts_sql(const TrackedQuery *query, Oid table, List *names, const char *condition)
{
	Reading reading = {query, .originals = list_copy(query->keys)};
	Query *select;
	Node *having;
	ListCell *cell;

	foreach(cell, names)
		reading.columns =
			lappend(reading.columns, psprintf("%s.%s", qualified_name(table),
											  quote_identifier(strVal(lfirst(cell)))));
	foreach(cell, query->values)
		reading.originals =
			lappend(reading.originals, ((AggregateValue *) lfirst(cell))->call);
	select = select_values(&reading, table, names, condition);
	reading.readings = select->targetList;

	select->targetList = (List *) over_counts((Node *) query->targets, &reading);
	having = over_counts((Node *) query->having, &reading);
	if (query->keys != NIL && having != NULL)
		select->jointree->quals = (Node *) make_andclause(
			lappend(make_ands_implicit((Expr *) select->jointree->quals), having));
	else if (having != NULL)
		select->havingQual = having;
	else if (query->keys == NIL && !select->hasAggs)
		select->havingQual = makeBoolConst(true, false); /* which makes it one row */
	return pg_get_querydef(select, false);
}
