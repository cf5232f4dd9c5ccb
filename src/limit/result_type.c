/*
 * result_type.c
 *		Sparing each call of a limiter the work of describing its result.
 *
 * For a function in FROM, every execution reads the OUT arguments from pg_proc again,
 * unless the plan lists the columns, as it does after "AS (name type, ...)".
 */
#include "postgres.h"

#include "funcapi.h"
#include "nodes/pathnodes.h"
#include "nodes/supportnodes.h"

PG_FUNCTION_INFO_V1(sc_limit_support);

static void
list_columns(RangeTblFunction *function)
{
	TupleDesc result = get_expr_result_tupdesc(function->funcexpr, false);

	for (int i = 0; i < result->natts; i++)
	{
		Form_pg_attribute column = TupleDescAttr(result, i);

		function->funccolnames = lappend(function->funccolnames,
										 makeString(pstrdup(NameStr(column->attname))));
		function->funccoltypes = lappend_oid(function->funccoltypes, column->atttypid);
		function->funccoltypmods =
			lappend_int(function->funccoltypmods, column->atttypmod);
		function->funccolcollations =
			lappend_oid(function->funccolcollations, column->attcollation);
	}
}

/* Answers no request.  That for a count of rows comes just before the scan is planned. */
Datum
sc_limit_support(PG_FUNCTION_ARGS)
{
	SupportRequestRows *request = (SupportRequestRows *) PG_GETARG_POINTER(0);
	ListCell *entry;
	ListCell *cell;

	if (!IsA(request, SupportRequestRows) || request->root == NULL)
		PG_RETURN_POINTER(NULL);
	foreach(entry, request->root->parse->rtable)
		foreach(cell, lfirst_node(RangeTblEntry, entry)->functions)
		{
			RangeTblFunction *function = lfirst(cell);

			if (function->funcexpr == request->node && function->funccolnames == NIL)
				list_columns(function);
		}
	PG_RETURN_POINTER(NULL);
}
