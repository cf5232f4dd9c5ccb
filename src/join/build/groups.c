/*
 * groups.c
 *		Making the part that holds a SELECT's groups, and reading its columns from that.
 *
 * Counts and sums are measures.  DISTINCT, min and max need each value: the rows are first
 * grouped by those too, and further stages count the groups, or find the first and the last.
 * A minimum or maximum is then a key, as is any column that depends on the group.
 */
#include "postgres.h"

#include "catalog/pg_type.h"
#include "nodes/makefuncs.h"
#include "nodes/nodeFuncs.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"

#include "join/build/build.h"
#include "support/sql.h"

/* As a Measure's aggregate: it takes each different value once. */
#define OF_DISTINCT_VALUES ((Oid) 1)

/* What one SELECT needs */
typedef struct Groups
{
	Build *build;
	const Select *select;
	Grouping grouping;
	List *values;	/* AggregateValues, for the calls that are read from measures */
	List *extremes; /* the min and max calls */
	List *arguments; /* of those, and of the DISTINCT ones */
	char *name;		 /* for new measures */

	/* Without GROUP BY, a bigint from a subquery is summed, and so changes no key. */
	bool sums_subqueries;

	Part *part;
	bool is_one_row; /* it is read through aggregates, which give a row where there is none */
} Groups;

static Expr *
argument_of(const Aggref *call)
{
	return call->args != NIL ? linitial_node(TargetEntry, call->args)->expr : NULL;
}

/* For a call that needs each value */
static Expr *
filtered_argument(const Aggref *call)
{
	return only_if(call->aggfilter, argument_of(call));
}

static void
add_value(Groups *groups, AggregateValue value, Measure measure, Oid sum_type)
{
	measure.kind = MEASURE_COUNT;
	measure.type = INT8OID;
	measure.name =
		value.kind == VALUE_COUNT ? groups->name : psprintf("%s_count", groups->name);
	value.measure = value.count = add_total(&groups->grouping.measures, measure);
	if (value.kind != VALUE_COUNT)
	{
		measure.kind = MEASURE_SUM;
		measure.type = sum_type;
		measure.name = groups->name;
		value.measure = add_total(&groups->grouping.measures, measure);
	}
	groups->values =
		lappend(groups->values, memcpy(palloc(sizeof(value)), &value, sizeof(value)));
}

static void
add_aggregate(Groups *groups, Aggref *call)
{
	AggregateValue value = {.call = call, .kind = kind_of_value(call, false)};
	Measure measure = {.argument = argument_of(call), .filter = call->aggfilter};
	char *function = get_func_name(call->aggfnoid);

	if (call->aggorder != NIL)
		refuse_query(psprintf("ORDER BY in %s()", function), "Leave it out.");
	if (value.kind == VALUE_EXTREME || call->aggdistinct != NIL)
		groups->arguments = list_append_unique(groups->arguments, filtered_argument(call));
	if (value.kind == VALUE_EXTREME)
	{
		groups->extremes = list_append_unique(groups->extremes, call);
		return;
	}
	if (call->aggdistinct != NIL)
		measure = (Measure){.argument = filtered_argument(call), .aggregate = OF_DISTINCT_VALUES};
	add_value(groups, value, measure,
			  value.kind == VALUE_COUNT
				  ? InvalidOid
				  : sum_type(function, getBaseType(exprType((Node *) argument_of(call)))));
}

static bool
is_of_subquery(const From *from, const Var *column)
{
	if (from->kind == FROM_JOIN)
		return is_of_subquery(from->left, column) || is_of_subquery(from->right, column);
	return from->kind == FROM_SUBQUERY && from->varno == column->varno &&
		   from->select->is_per_row;
}

static void
add_dependent_key(Groups *groups, Expr *value)
{
	Expr *spelling = spelling_of(value);

	groups->grouping.keys = list_append_unique(groups->grouping.keys, value);
	if (spelling != NULL)
		groups->grouping.keys = list_append_unique(groups->grouping.keys, spelling);
}

/* Adds the measures and the keys that an expression for a group reads. */
static bool
analyze_result(Node *node, void *arg)
{
	Groups *groups = arg;

	if (node == NULL || list_member(groups->select->keys, node))
		return false;
	if (IsA(node, Aggref))
		add_aggregate(groups, (Aggref *) node);
	else if (!IsA(node, Var))
		return expression_tree_walker(node, analyze_result, arg);
	else if (groups->sums_subqueries && exprType(node) == INT8OID &&
			 is_of_subquery(groups->select->from, (Var *) node))
		add_value(groups, (AggregateValue){.kind = VALUE_SUM},
				  (Measure){.argument = (Expr *) node}, INT8OID);
	else
		add_dependent_key(groups, (Expr *) node);
	return false;
}

static void
analyze_groups(Groups *groups)
{
	ListCell *cell;

	foreach(cell, groups->select->outputs)
	{
		const TargetEntry *output = lfirst(cell);

		groups->name = output->resname != NULL ? output->resname : "sc_total";
		(void) analyze_result((Node *) output->expr, groups);
	}
	groups->name = "sc_having";
	(void) analyze_result((Node *) groups->select->having, groups);
}

static const char *
column_sql(const Groups *groups, int position)
{
	const char *column = measure_sql(groups->build, groups->part, position);

	if (groups->is_one_row)
		column = psprintf("max(%s)", column);
	if ((groups->is_one_row || groups->select->is_per_row) &&
		((Measure *) list_nth(groups->grouping.measures, position))->kind == MEASURE_COUNT)
		return psprintf("coalesce(%s, 0)", column);
	return column;
}

static Node *
reading_of_value(const Groups *groups, const AggregateValue *value, Oid type)
{
	const char *sql = psprintf("%s::%s", column_sql(groups, value->measure),
							   format_type_with_typemod(type, -1));

	if (value->kind == VALUE_AVG)
		sql = psprintf("%s / %s", sql, column_sql(groups, value->count));
	if (value->kind != VALUE_COUNT)
		sql = psprintf("CASE WHEN %s <> 0 THEN %s END", column_sql(groups, value->count), sql);
	return (Node *) parse_over_part(groups->part, sql);
}

/* An expression for a group, over the columns of the part that holds the groups */
static Node *
over_groups(Node *node, void *arg)
{
	const Groups *groups = arg;
	int key = position_in(groups->part->grouping.keys, node);
	ListCell *cell;

	if (node == NULL || IsA(node, Const))
		return node;
	if (key >= 0 && groups->is_one_row)
		return (Node *) parse_over_part(
			groups->part,
			psprintf("max(%s)", expression_sql(groups->build->query,
											   list_nth(groups->part->key_columns, key))));
	if (key >= 0)
		return list_nth(groups->part->key_columns, key);
	foreach(cell, IsA(node, Aggref) || IsA(node, Var) ? groups->values : NIL)
	{
		const AggregateValue *value = lfirst(cell);
		const Measure *measure = list_nth(groups->grouping.measures, value->measure);

		if (equal(node, value->call != NULL ? (Expr *) value->call : measure->argument))
			return reading_of_value(groups, value, exprType(node));
	}
	return expression_tree_mutator(node, over_groups, arg);
}

static Part *build_subquery(Build *build, const From *subquery);

static Part *
regroup(Build *build, Grouping grouping, Part *input)
{
	Projection projection = project(build, grouping, NIL, list_make1(input), NULL);

	return create_stage(build, grouping, list_make1(input), NIL,
						regrouping_sql(&projection, input, ""));
}

/* The input gives the measures of this argument's distinct values, or without one all others. */
static char *
totals_sql(const Build *build, Grouping grouping, Part *input, const Expr *argument)
{
	Part once = *input;
	Grouping given = {grouping.keys};
	Projection projection;
	List *summands = NIL;
	int used = 0;
	ListCell *cell;

	foreach(cell, grouping.measures)
	{
		const Measure *measure = lfirst(cell);

		if (equal(argument, OidIsValid(measure->aggregate) ? measure->argument : NULL))
			given.measures = lappend(given.measures, lfirst(cell));
	}
	once.rows_count_once = argument != NULL;
	projection = project(build, given, NIL, list_make1(&once), NULL);
	foreach(cell, grouping.measures)
	{
		const Measure *measure = lfirst(cell);
		Summand *nothing = palloc(sizeof(Summand));

		*nothing = (Summand){psprintf("%s::%s", measure->kind == MEASURE_COUNT ? "0" : "NULL",
									  format_type_with_typemod(measure->type, -1)),
							 NULL, measure->type};
		summands = lappend(summands, list_member_ptr(given.measures, measure)
										 ? list_nth(projection.summands, used++)
										 : nothing);
	}
	projection.summands = summands;
	return regrouping_sql(&projection, input, "");
}

/* From a part that is grouped by the arguments too */
static Part *
build_totals(Build *build, Grouping grouping, Part *detailed)
{
	char *sql = totals_sql(build, grouping, detailed, NULL);
	List *inputs = list_make1(detailed);
	List *arguments = NIL;
	ListCell *cell;

	foreach(cell, grouping.measures)
		if (OidIsValid(((Measure *) lfirst(cell))->aggregate))
			arguments = list_append_unique(arguments, ((Measure *) lfirst(cell))->argument);
	foreach(cell, arguments)
	{
		List *keys = list_append_unique(list_copy(grouping.keys), lfirst(cell));
		Part *values = equal(keys, detailed->grouping.keys)
						   ? detailed
						   : regroup(build, counting_rows_by(keys), detailed);

		sql = psprintf("%s UNION ALL %s", sql, totals_sql(build, grouping, values, lfirst(cell)));
		inputs = list_append_unique_ptr(inputs, values);
	}
	return create_stage(build, grouping, inputs, NIL, sql);
}

static Part *
build_extremes(const Groups *groups, Part *detailed)
{
	Build *build = groups->build;
	int nkeys = list_length(groups->grouping.keys);
	List *arguments = NIL;
	ListCell *cell;

	foreach(cell, groups->extremes)
	{
		char *argument =
			sql_over_parts(build, filtered_argument(lfirst(cell)), list_make1(detailed));
		bool has_index = false;
		ListCell *other;

		foreach(other, arguments)
			has_index |= strcmp(lfirst(other), argument) == 0;
		if (!has_index)
			create_lookup_index(detailed,
								lappend(matchable_keys(build, detailed, nkeys), argument));
		arguments = lappend(arguments, argument);
	}
	return create_stage(
		build, counting_rows_by(list_concat_copy(groups->grouping.keys, groups->extremes)),
		list_make1(detailed), NIL, extremes_sql(build, detailed, nkeys, groups->extremes, arguments));
}

/* Gives each group of the totals its extremes, as further keys. */
static Part *
join_extremes(const Groups *groups, Part *totals, Part *extremes)
{
	Build *build = groups->build;
	int nkeys = list_length(groups->grouping.keys);
	List *parts = list_make2(totals, extremes);
	Grouping grouping = groups->grouping;
	Pairing pairing = {totals, extremes, true,
					   all_equal_sql(matchable_keys(build, totals, nkeys),
									 matchable_keys(build, extremes, nkeys)),
					   "true"};
	Projection projection;

	create_lookup_index(totals, matchable_keys(build, totals, nkeys));
	create_lookup_index(extremes, matchable_keys(build, extremes, nkeys));
	extremes->rows_count_once = true;
	grouping.keys = extremes->grouping.keys;
	projection = project(build, grouping, NIL, parts, extremes);
	return create_stage(build, grouping, parts, NIL, join_sql(&projection, &pairing));
}

static Part *
build_groups(const Groups *groups)
{
	Build *build = groups->build;
	Grouping grouping = groups->grouping;
	Grouping by_value = {list_concat_unique(list_copy(grouping.keys), groups->arguments)};
	Part *detailed;
	Part *totals;
	ListCell *cell;

	if (groups->arguments == NIL)
		return build_from(build, groups->select->from, grouping, NIL, build_subquery);
	foreach(cell, grouping.measures)
		if (!OidIsValid(((Measure *) lfirst(cell))->aggregate))
			by_value.measures = lappend(by_value.measures, lfirst(cell));
	detailed = build_from(build, groups->select->from, by_value, NIL, build_subquery);
	if (groups->extremes == NIL)
		return build_totals(build, grouping, detailed);
	grouping.outputs = NIL;
	totals = build_totals(build, grouping, detailed);
	return join_extremes(groups, totals, build_extremes(groups, detailed));
}

/* As in SELECT *, they could be anything, and need not be kept. */
static void
blank_unread_outputs(const JoinQuery *query, const From *subquery)
{
	Bitmapset *read = NULL;
	ListCell *cell;

	foreach(cell, query->columns_read)
		if (lfirst_node(Var, cell)->varno == subquery->varno)
			read = bms_add_member(read, lfirst_node(Var, cell)->varattno);
	foreach(cell, subquery->select->outputs)
		if (!bms_is_member(lfirst_node(TargetEntry, cell)->resno, read))
			lfirst_node(TargetEntry, cell)->expr = (Expr *) makeBoolConst(false, true);
}

static Part *
build_subquery(Build *build, const From *subquery)
{
	const Select *select = subquery->select;
	Groups groups = {build, select, counting_rows_by(select->keys)};
	ListCell *cell;

	Assert(select->having == NULL);
	blank_unread_outputs(build->query, subquery);
	analyze_groups(&groups);
	if (select->is_per_row && list_length(groups.grouping.keys) > list_length(select->keys))
		refuse_query("a subquery beside the aggregates of a SELECT without GROUP BY",
					 "Track it as a count of its own.");
	groups.part = build_groups(&groups);
	foreach(cell, select->outputs)
		groups.part->outputs =
			lappend(groups.part->outputs,
					over_groups((Node *) lfirst_node(TargetEntry, cell)->expr, &groups));
	groups.part->subquery = subquery->varno;
	groups.part->rows_count_once = select->is_grouped;
	return groups.part;
}

static char *
select_sql(Groups *groups)
{
	const JoinQuery *query = groups->build->query;
	const Select *select = groups->select;
	char *having = select->having != NULL
					   ? expression_sql(query, over_groups((Node *) select->having, groups))
					   : NULL;
	StringInfoData columns;
	ListCell *cell;

	initStringInfo(&columns);
	foreach(cell, select->outputs)
	{
		const TargetEntry *output = lfirst(cell);

		if (!output->resjunk)
			appendStringInfo(&columns, "%s%s AS %s", columns.len > 0 ? ", " : "",
							 expression_sql(query, over_groups((Node *) output->expr, groups)),
							 quote_identifier(output->resname));
	}
	if (!select->is_grouped)
		having = psprintf("%s._sc_join_single(%s)", extension_prefix(),
						  measure_sql(groups->build, groups->part, 0));
	return psprintf("SELECT %s FROM %s WHERE %s%s%s", columns.data,
					qualified_name(groups->part->table), groups->part->condition,
					groups->is_one_row ? " HAVING " : having != NULL ? " AND " : "",
					having != NULL ? having : groups->is_one_row ? "true" : "");
}

/* Creates all but the triggers on the tables, and returns the view. */
Oid
build_count(Build *build)
{
	const Select *select = build->query->select;
	Groups groups = {build, select, counting_rows_by(select->keys),
					 .sums_subqueries = !select->is_grouped,
					 .is_one_row = select->is_grouped && select->keys == NIL};
	Oid view;
	ListCell *cell;

	if (select->outputs == NIL)
		refuse_query("no column", "Add count(*), or another aggregate.");
	if (!select->is_grouped)
		groups.grouping.keys =
			list_concat_unique(NIL, row_identity(build->query, select->from));
	analyze_groups(&groups);
	if (groups.is_one_row && groups.grouping.keys != NIL)
		refuse_query("a subquery beside the aggregates of a SELECT without GROUP BY",
					 "Track it as a count of its own.");
	groups.grouping.outputs = select->outputs;
	groups.part = build_groups(&groups);

	spi_run("CREATE VIEW %s AS %s", build->view.qualified, select_sql(&groups));
	view = oid_of(&build->view);
	create_view_triggers(view);
	link_stage(view, groups.part->table);
	mark_part(build->definition, view, with_query_text(build->settings, build->text));
	foreach(cell, build->changes)
		mark_part(lfirst_oid(cell), view, NIL);
	foreach(cell, build->parts)
		mark_part(((Part *) lfirst(cell))->table, view, NIL);
	return view;
}
