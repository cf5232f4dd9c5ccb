/*
 * extremes.c
 *		min and max, of a count whose rows can be deleted.
 *
 * No bucket could give a deleted row's value back, so at first none is stored.  The view
 * looks it up in the source, by a subquery that an index makes quick.  Writers do
 * nothing for it, and without the index it is only slower.
 *
 * No index could hold a subquery.  So once one is asked for, the count is made again with
 * a bound for each min and max (table/bounds.h), which its view shows.  The same subquery
 * then runs only for a group whose bound is in doubt (trust/lookup.c).
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/table.h"
#include "catalog/pg_am.h"
#include "catalog/pg_type.h"
#include "nodes/makefuncs.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/optimizer.h"
#include "rewrite/rewriteHandler.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"
#include "utils/rls.h"
#include "utils/ruleutils.h"
#include "utils/typcache.h"

#include "track/query/query.h"

#define SOURCE_ALIAS "sc_source"

/* No index serves IS NOT DISTINCT FROM, so each pattern of nulls gets a subquery. */
#define MAX_KEYS_WITH_OWN_PATTERNS 3

typedef struct Lookup
{
	const TrackedQuery *query;
	const Aggref *call;
	List *keys; /* the group's, as SQL */
} Lookup;

bool
looks_up_extremes(const TrackedQuery *query)
{
	ListCell *cell;

	foreach(cell, query->values)
		if (((AggregateValue *) lfirst(cell))->kind == VALUE_EXTREME)
			return true;
	return false;
}

/* A lookup needs qualified names, and the implicit casts that decide an argument's order. */
static char *
source_sql(const TrackedQuery *query, const void *expression, bool for_lookup)
{
	return psprintf("(%s)",
					deparse_expression((Node *) expression,
									   deparse_context_for(SOURCE_ALIAS, query->source),
									   for_lookup, for_lookup));
}

static Node *
argument_of(const Aggref *call)
{
	return (Node *) linitial_node(TargetEntry, call->args)->expr;
}

static List *
conditions_of(const TrackedQuery *query, const Aggref *call)
{
	return list_concat_copy(make_ands_implicit(query->where),
							make_ands_implicit(call->aggfilter));
}

/* A constant orders nothing, and ORDER BY would take a number for a position. */
static List *
varying_keys(const TrackedQuery *query)
{
	List *keys = NIL;
	ListCell *cell;

	foreach(cell, query->keys)
		if (contain_var_clause(lfirst(cell)))
			keys = lappend(keys, lfirst(cell));
	return keys;
}

/* IS NULL would also be true of a row of nulls, which is another group. */
static char *
is_null_sql(const char *value)
{
	return psprintf("%s IS NOT DISTINCT FROM NULL", value);
}

static char *
equals_sql(const Lookup *lookup, int position)
{
	const TrackedQuery *query = lookup->query;
	Node *key = list_nth(query->keys, position);
	StringInfoData sql;

	initStringInfo(&sql);
	generate_operator_clause(&sql, source_sql(query, key, true), exprType(key),
							 lookup_type_cache(exprType(key), TYPECACHE_EQ_OPR)->eq_opr,
							 list_nth(lookup->keys, position), exprType(key));
	return sql.data;
}

/* The subquery for the rows that pass these conditions */
static char *
subquery(const Lookup *lookup, const char *conditions, bool has_null_key)
{
	const TrackedQuery *query = lookup->query;
	const char *direction = is_standard_aggregate(lookup->call, "max") ? " DESC" : "";
	char *argument = source_sql(query, argument_of(lookup->call), true);
	char *rows = psprintf("FROM %s " SOURCE_ALIAS " WHERE %s",
						  qualified_name(query->source), conditions);
	const char *order = "";
	ListCell *cell;

	if (!has_null_key)
		return psprintf("(SELECT %s(%s) %s)",
						qualified_function_name(lookup->call->aggfnoid), argument,
						rows);

	/* The planner does not see that a key which IS NULL has one value, so we sort by it. */
	foreach(cell, varying_keys(query))
		order = psprintf("%s%s%s, ", order, source_sql(query, lfirst(cell), true),
						 direction);
	return psprintf(
		"(SELECT %s %s AND %s IS DISTINCT FROM NULL ORDER BY %s1%s LIMIT 1)", argument,
		rows, argument, order, direction);
}

/* Adds the conditions on the keys from this one on. */
static char *
by_null_pattern(const Lookup *lookup, int position, const char *conditions,
				bool has_null_key)
{
	char *is_null;

	if (position == list_length(lookup->query->keys))
		return subquery(lookup, conditions, has_null_key);
	is_null = is_null_sql(
		source_sql(lookup->query, list_nth(lookup->query->keys, position), true));
	return psprintf(
		"CASE WHEN %s THEN %s ELSE %s END",
		is_null_sql(list_nth(lookup->keys, position)),
		by_null_pattern(lookup, position + 1,
						psprintf("%s AND %s", conditions, is_null), true),
		by_null_pattern(lookup, position + 1,
						psprintf("%s AND %s", conditions, equals_sql(lookup, position)),
						has_null_key));
}

/* The same with two subqueries, of which that for groups with a null is slow */
static char *
by_any_null(const Lookup *lookup, const char *conditions)
{
	const char *any_null = "false";
	const char *with_nulls = conditions;
	ListCell *cell;

	foreach(cell, lookup->query->keys)
	{
		int position = foreach_current_index(cell);
		char *key_is_null = is_null_sql(list_nth(lookup->keys, position));
		char *equals = equals_sql(lookup, position);

		any_null = psprintf("%s OR %s", any_null, key_is_null);
		with_nulls =
			psprintf("%s AND (%s OR %s AND %s)", with_nulls, equals, key_is_null,
					 is_null_sql(source_sql(lookup->query, lfirst(cell), true)));
		conditions = psprintf("%s AND %s", conditions, equals);
	}
	return psprintf("CASE WHEN %s THEN %s ELSE %s END", any_null,
					subquery(lookup, with_nulls, false),
					subquery(lookup, conditions, false));
}

/* The aggregate's value for the group whose keys these SQL expressions give */
char *
extreme_sql(const TrackedQuery *query, const Aggref *call, List *keys)
{
	Lookup lookup = {query, call, keys};
	char *conditions =
		source_sql(query, make_ands_explicit(conditions_of(query, call)), true);

	return list_length(query->keys) <= MAX_KEYS_WITH_OWN_PATTERNS
			   ? by_null_pattern(&lookup, 0, conditions, false)
			   : by_any_null(&lookup, conditions);
}

/* The position of the bound that an earlier, equal call has, or 0 */
static int
bound_of(const TrackedQuery *query, const Aggref *call)
{
	ListCell *cell;

	foreach(cell, query->values)
		if (equal(((AggregateValue *) lfirst(cell))->call, call))
			return ((AggregateValue *) lfirst(cell))->measure;
	return 0;
}

/*
 * A count of nothing, which is there to be NOT NULL.  A subscriber would otherwise take the
 * rows of a publisher that has no bounds, and show a null for each min and max.
 */
static void
append_marker(TrackedQuery *query)
{
	Measure *marker = palloc(sizeof(Measure));

	*marker = (Measure){.kind = MEASURE_COUNT,
						.filter = (Expr *) makeBoolConst(false, false),
						.type = INT8OID,
						.name = "sc_stores_extremes"};
	query->measures = lappend(query->measures, marker);
}

static void
append_measure(TrackedQuery *query, const Aggref *call, void *argument,
			   const char *suffix)
{
	Measure *measure = palloc(sizeof(Measure));

	*measure =
		(Measure){.kind = MEASURE_MERGE,
				  .argument = argument,
				  .filter = call->aggfilter,
				  .type = call->aggtype,
				  .aggregate = call->aggfnoid,
				  .name = psprintf("sc_%s_%s", get_func_name(call->aggfnoid), suffix)};
	query->measures = lappend(query->measures, measure);
}

/* Adds the bounds.  A row gives its value to the first measure, and negating moves it over. */
void
store_extremes(TrackedQuery *query)
{
	ListCell *cell;

	foreach(cell, query->keys != NIL ? query->values : NIL)
	{
		AggregateValue *value = lfirst(cell);
		const Aggref *call = value->call;

		if (value->kind != VALUE_EXTREME ||
			(value->measure = bound_of(query, call)) > 0)
			continue;
		if (((Measure *) llast(query->measures))->kind != MEASURE_MERGE)
			append_marker(query);
		value->measure = list_length(query->measures);
		append_measure(query, call, argument_of(call), "added");
		append_measure(
			query, call,
			makeNullConst(call->aggtype, -1, exprCollation(argument_of(call))),
			"removed");
	}
	query->columns = NIL;
	find_columns(query);
}

/*
 * A condition that is always true, for a view that shows bounds.  Its readers then lock the
 * source before they take their snapshots, as they do if each min and max is a subquery.
 */
char *
source_lock_sql(const TrackedQuery *query)
{
	return psprintf("(true OR EXISTS (SELECT FROM %s))", qualified_name(query->source));
}

/* Selects the true value of each bound, for the group that these SQL expressions give. */
char *
bounds_sql(const TrackedQuery *query, List *keys)
{
	StringInfoData sql;
	int last = 0;
	ListCell *cell;

	initStringInfo(&sql);
	foreach(cell, query->values)
	{
		const AggregateValue *value = lfirst(cell);

		if (value->kind != VALUE_EXTREME || value->measure <= last)
			continue;
		appendStringInfo(&sql, "%s %s", last > 0 ? "," : "SELECT",
						 extreme_sql(query, value->call, keys));
		last = value->measure;
	}
	return sql.data;
}

static Node *
as_indexed(Node *expression)
{
	expression = eval_const_expressions(NULL, copyObject(expression));
	while (IsA(expression, RelabelType))
		expression = (Node *) ((RelabelType *) expression)->arg;
	return expression;
}

/* Does this column of an index hold the expression, in its type's usual order? */
static bool
index_holds(Relation index, int position, Node *expression)
{
	AttrNumber attnum = index->rd_index->indkey.values[position];
	Node *wanted = as_indexed(expression);
	int expressions_before = 0;

	if (index->rd_indcollation[position] != exprCollation(expression) ||
		index->rd_opfamily[position] !=
			lookup_type_cache(exprType(expression), TYPECACHE_BTREE_OPFAMILY)
				->btree_opf)
		return false;
	if (attnum != 0)
		return IsA(wanted, Var) && ((Var *) wanted)->varattno == attnum;
	for (int i = 0; i < position; i++)
		expressions_before += index->rd_index->indkey.values[i] == 0;
	return equal(wanted, as_indexed(list_nth(RelationGetIndexExpressions(index),
											 expressions_before)));
}

/* It must start with the keys, in any order, and go on with the other columns. */
static bool
index_serves(Relation index, List *columns, int nkeys, List *conditions)
{
	ListCell *cell;

	if (index->rd_rel->relam != BTREE_AM_OID || !index->rd_index->indisvalid ||
		index->rd_index->indnkeyatts < list_length(columns) ||
		!predicate_implied_by(RelationGetIndexPredicate(index), conditions, false))
		return false;
	foreach(cell, columns)
	{
		bool held = false;

		if (foreach_current_index(cell) >= nkeys)
			held = index_holds(index, foreach_current_index(cell), lfirst(cell));
		else
			for (int i = 0; !held && i < nkeys; i++)
				held = index_holds(index, i, lfirst(cell));
		if (!held)
			return false;
	}
	return true;
}

static void
refuse_without_index(const TrackedQuery *query, const Aggref *call, List *columns)
{
	StringInfoData list;
	ListCell *cell;

	initStringInfo(&list);
	foreach(cell, columns)
	{
		const Var *column = lfirst(cell);

		appendStringInfo(&list, "%s%s", list.len > 0 ? ", " : "",
						 IsA(column, Var) ? quote_identifier(get_attname(
												query->source, column->varattno, false))
										  : source_sql(query, column, false));
	}
	ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
			errmsg("cannot track a query with %s() unless an index can find it",
				   get_func_name(call->aggfnoid)),
			errdetail("It is read from the table, unless the count has inserts_only."),
			errhint("Run: CREATE INDEX ON %s (%s);", qualified_name(query->source),
					list.data));
}

static void
require_index(const TrackedQuery *query, Relation source, const Aggref *call)
{
	List *keys = varying_keys(query);
	List *columns = list_append_unique(list_copy(keys), argument_of(call));
	List *conditions = (List *) eval_const_expressions(
		NULL, (Node *) lappend(conditions_of(query, call),
							   &(NullTest){.xpr.type = T_NullTest,
										   .arg = (Expr *) argument_of(call),
										   .nulltesttype = IS_NOT_NULL}));
	ListCell *cell;

	if (IsA(argument_of(call), Var) && ((Var *) argument_of(call))->varattno <= 0)
		refuse_query("a system column, or a whole row, in min() or max()",
					 "Name the table's own columns.");
	foreach(cell, RelationGetIndexList(source))
	{
		Relation index = index_open(lfirst_oid(cell), AccessShareLock);
		bool serves = index_serves(index, columns, list_length(keys), conditions);

		index_close(index, AccessShareLock);
		if (serves)
			return;
	}
	refuse_without_index(query, call, columns);
}

void
require_indexes_for_extremes(const TrackedQuery *query)
{
	Relation source = table_open(query->source, AccessShareLock);
	ListCell *cell;

	foreach(cell, query->values)
		if (((AggregateValue *) lfirst(cell))->kind == VALUE_EXTREME)
			require_index(query, source, ((AggregateValue *) lfirst(cell))->call);
	table_close(source, NoLock);
}

/* Under security_invoker, policies would hide rows from a lookup and not from the counts. */
void
check_reader_of_extremes(Oid view, Oid source)
{
	Relation rel;

	if (check_enable_rls(source, InvalidOid, true) != RLS_ENABLED)
		return;
	rel = table_open(view, AccessShareLock);
	if (rel->rd_rel->relkind == RELKIND_VIEW && RelationHasSecurityInvoker(rel) &&
		get_view_query(rel)->hasSubLinks)
		ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
				errmsg("cannot look up the min or max of \"%s\" under row security",
					   get_rel_name(view)),
				errdetail("With security_invoker, they would leave out rows of \"%s\" "
						  "that the other aggregates count.",
						  get_rel_name(source)),
				errhint("Reset that option of the view."));
	table_close(rel, NoLock);
}
