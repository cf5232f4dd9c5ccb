/*
 * counts.c
 *		Reading what a count's view names.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "nodes/makefuncs.h"
#include "utils/lsyscache.h"

#include "join/query/query.h"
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
			!IsA(lthird(function->args), ArrayExpr))
			continue;
		*call = (StageCall){relation_in(linitial(function->args)),
							relation_in(lsecond(function->args))};
		foreach(input, lthird_node(ArrayExpr, function->args)->elements)
			call->inputs = lappend_oid(call->inputs, relation_in(lfirst(input)));
		return true;
	}
	return false;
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
	if ((table = counter_try_open(view, AccessShareLock)) == NULL)
		refuse_query(psprintf("view \"%s\", which is no tracked count", name),
					 "Put its query in its place, as a subquery.");
	if (policies_bind_caller(table))
		refuse_query(psprintf("\"%s\", whose policies hide groups from you", name),
					 "Track it as a role that they do not bind.");
	if (read_parts(view, &parts) && !parts.inserts_only)
	{
		refuse_if_suspended(view, record_of(view, parts.query));
		query = query_of_view(parts.query);
	}
	else if (read_stage_call(view, &call) && call.inputs != NIL &&
			 !OidIsValid(table->whole))
		query = query_of_view(call.query);
	if (query == NULL)
		refuse_query(psprintf("counter \"%s\", which no query defines", name),
					 "Join it when you read the count.");
	return query;
}
