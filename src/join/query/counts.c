/*
 * counts.c
 *		Reading what a count's view names.
 */
#include "postgres.h"

#include "catalog/pg_type.h"
#include "miscadmin.h"
#include "nodes/makefuncs.h"
#include "utils/array.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"

#include "join/query/query.h"
#include "table/merge.h"
#include "table/policy.h"
#include "table/privileges.h"
#include "track/catalog/catalog.h"

/* Invalid unless it is a constant */
static Oid
relation_in(const Node *argument)
{
	const Const *value = (const Const *) argument;

	return IsA(value, Const) && !value->constisnull && value->constbyval
			   ? DatumGetObjectId(value->constvalue)
			   : InvalidOid;
}

/* NIL unless it is a constant */
static List *
integers_in(const Node *argument)
{
	const Const *array = (const Const *) argument;
	List *integers = NIL;
	Datum *elements;
	int count = 0;

	if (IsA(array, Const) && !array->constisnull)
		deconstruct_array(DatumGetArrayTypeP(array->constvalue), INT4OID, sizeof(int32),
						  true, TYPALIGN_INT, &elements, NULL, &count);
	for (int i = 0; i < count; i++)
		integers = lappend_int(integers, DatumGetInt32(elements[i]));
	return integers;
}

/* False if this is not the view of a stage.  Keeps no lock. */
bool
read_stage_call(Oid view, StageCall *call)
{
	Query *query = query_of_view(view);
	ListCell *cell;
	ListCell *input;

	foreach(cell,
			query != NULL ? make_ands_implicit((Expr *) query->jointree->quals) : NIL)
	{
		const FuncExpr *function = lfirst(cell);

		if (!is_call_of(lfirst(cell), "_sc_join_stage") ||
			!IsA(llast(function->args), ArrayExpr))
			continue;
		*call = (StageCall){relation_in(linitial(function->args)),
							relation_in(lsecond(function->args))};
		foreach(input, llast_node(ArrayExpr, function->args)->elements)
			call->inputs = lappend_oid(call->inputs, relation_in(lfirst(input)));
		call->shared_keys = integers_in(lthird(function->args));
		return true;
	}
	return false;
}

/* Those that are not refused merge as the rule does. */
static const char *
merging_aggregate(const MergeRule *rule)
{
	if (OidIsValid(rule->aggregate))
		return qualified_function_name(rule->aggregate);
	if (rule->kind == MERGE_COUNT || rule->kind == MERGE_SUM)
		return "sum";
	if (rule->kind == MERGE_EXTREME || rule->kind == MERGE_LATEST)
		return strstr(get_func_name(rule->function.fn_oid), "smaller") != NULL ? "min"
																			   : "max";
	return psprintf("%s.sc_merge", extension_prefix());
}

static char *
merged_column_sql(const CounterTable *table, AttrNumber attnum)
{
	for (int i = 0; i < table->ncolumns; i++)
	{
		const Column *column = &table->columns[i];

		if (column->view_attnum == attnum && i < table->nkeys)
			return pstrdup(quote_identifier(column->name));
		if (column->view_attnum == attnum)
			return psprintf("%s(%s)::%s",
							merging_aggregate(&table->merges[i - table->nkeys]),
							quote_identifier(column->name),
							format_type_with_typemod(getBaseType(column->type), -1));
	}
	report_redefined(table);
	return NULL;
}

/* A sharded table is its buckets, grouped by key.  Readers take pending deltas for more of them. */
static Query *
query_of_buckets(const CounterTable *table)
{
	StringInfoData columns;
	StringInfoData keys;
	Query *query;

	initStringInfo(&columns);
	initStringInfo(&keys);
	for (AttrNumber attnum = 1; get_attname(table->view, attnum, true) != NULL;
		 attnum++)
		appendStringInfo(&columns, ", %s", merged_column_sql(table, attnum));
	for (int i = 0; i < table->nkeys; i++)
		appendStringInfo(&keys, ", %s", quote_identifier(table->columns[i].name));
	query = parse_query(psprintf("SELECT %s FROM %s GROUP BY %s", columns.data + 1,
								 qualified_name(table->relid), keys.data + 1));
	query->querySource = QSRC_PARSER;
	return query;
}

/* For a view in FROM.  A tracked count equals its query, which can therefore take its place. */
Query *
query_of_count(Oid view)
{
	const char *name = get_rel_name(view);
	TrackedParts parts = {0};
	StageCall call = {0};
	const CounterTable *table;
	Query *query = NULL;

	counter_check_privilege(view, ACL_SELECT);
	refuse_hidden_part(view);
	if (counter_try_open(view, AccessShareLock) == NULL)
		refuse_query(psprintf("view \"%s\", which is no tracked count", name),
					 "Put its query in its place, as a subquery.");
	table = counter_open(view, AccessShareLock);
	if (policies_bind_caller(table))
		refuse_query(psprintf("\"%s\", whose policies hide groups from you", name),
					 "Track it as a role that they do not bind.");
	if (table->kind->is_sharded_table)
		query = query_of_buckets(table);
	else if (read_parts(view, &parts) && !parts.inserts_only)
	{
		refuse_if_suspended(view, record_of(view, parts.query));
		query = query_of_view(parts.query);
	}
	else if (read_stage_call(view, &call) && call.inputs != NIL)
		query = query_of_view(call.query);
	if (query == NULL)
		refuse_query(
			psprintf(
				"counter \"%s\", which is no sharded table and cannot be recounted",
				name),
			"Join it when you read the count.");
	return query;
}
