/*
 * verify.c
 *		Comparing a tracked count with its query.
 *
 * PostgreSQL runs the user's own query, so this checks our counting rather
 * than repeating it.  Both sides are read in the caller's snapshot.
 */
#include "postgres.h"

#include "catalog/pg_type.h"
#include "executor/tstoreReceiver.h"
#include "funcapi.h"
#include "miscadmin.h"
#include "nodes/makefuncs.h"
#include "nodes/nodeFuncs.h"
#include "utils/builtins.h"
#include "utils/fmgroids.h"
#include "utils/guc_tables.h"
#include "utils/ruleutils.h"

#include "support/arguments.h"
#include "support/pinning.h"
#include "support/role.h"
#include "support/sql.h"
#include "support/subtransaction.h"
#include "table/policy.h"
#include "table/privileges.h"
#include "track/trust/trust.h"

PG_FUNCTION_INFO_V1(sc_verify);

/* The query's columns are c0, c1, ... here.  These list its keys or the others. */
static char *
list_columns(const TrackedQuery *query, bool keys, bool with_names)
{
	StringInfoData sql;
	ListCell *cell;

	initStringInfo(&sql);
	foreach(cell, query->targets)
	{
		const TargetEntry *target = lfirst(cell);

		if ((position_in(query->keys, target->expr) >= 0) != keys)
			continue;
		appendStringInfo(&sql, "%sc%d", sql.len > 0 ? ", " : "",
						 foreach_current_index(cell));
		if (with_names)
			appendStringInfo(&sql, " AS %s", quote_identifier(target->resname));
	}
	return sql.data;
}

static char *
as_json(const TrackedQuery *query, bool keys)
{
	return psprintf("(SELECT to_jsonb(j.*) FROM (SELECT %s) j)",
					list_columns(query, keys, true));
}

/* Groups are matched up by all their keys, so those that a query leaves out are added. */
static Query *
with_all_keys(Query *query)
{
	int added = 0;
	ListCell *cell;

	foreach(cell, query->targetList)
	{
		TargetEntry *target = lfirst(cell);

		if (target->resjunk)
			target->resname = psprintf("sc_key_%d", ++added);
		target->resjunk = false;
	}
	return query;
}

static Expr *
call_of(Oid function, List *arguments)
{
	return (Expr *) makeFuncExpr(function, NUMERICOID, arguments, InvalidOid,
								 InvalidOid, COERCE_EXPLICIT_CALL);
}

/*
 * A stored numeric sum keeps the decimal places of rows that have gone, as zeros at its
 * end.  A repair finds it equal, so what is worked out from it must not show those either.
 */
static Node *
without_trailing_zeros(Node *node, void *arg)
{
	Aggref *sum;
	Aggref *count;
	Expr *trimmed;

	if (node == NULL)
		return NULL;
	if (!IsA(node, Aggref) || (((Aggref *) node)->aggfnoid != F_SUM_NUMERIC &&
							   ((Aggref *) node)->aggfnoid != F_AVG_NUMERIC))
		return expression_tree_mutator(node, without_trailing_zeros, arg);

	sum = copyObject((Aggref *) node);
	sum->aggfnoid = F_SUM_NUMERIC;
	trimmed = call_of(F_TRIM_SCALE, list_make1(sum));
	if (((Aggref *) node)->aggfnoid == F_SUM_NUMERIC)
		return (Node *) trimmed;
	count = copyObject(sum);
	count->aggfnoid = F_COUNT_ANY;
	count->aggtype = INT8OID;
	return (Node *) call_of(
		F_NUMERIC_DIV, list_make2(trimmed, call_of(F_NUMERIC_INT8, list_make1(count))));
}

/* The count's query, as both sides of the comparison work it out */
static Query *
query_to_compare(const Tracker *tracker)
{
	Query *query = with_all_keys(query_of_view(tracker->parts.query));

	query->targetList =
		(List *) without_trailing_zeros((Node *) query->targetList, NULL);
	query->havingQual = without_trailing_zeros(query->havingQual, NULL);
	return query;
}

/* The key, in the order of the bucket table's columns */
static char *
list_stored_key(const TrackedQuery *query)
{
	char *sql = query->keys != NIL ? "" : ", true";
	ListCell *key;
	ListCell *cell;

	foreach(key, query->keys)
		foreach(cell, query->targets)
			if (equal(lfirst_node(TargetEntry, cell)->expr, lfirst(key)))
			{
				sql = psprintf("%s, c%d", sql, foreach_current_index(cell));
				break;
			}
	return sql;
}

/*
 * Selects the result's columns, and then the key.  GROUP BY matches the two sides
 * up, since it takes NULL keys as equal.
 */
static char *
comparison_sql(const Tracker *tracker)
{
	Query *definition = query_to_compare(tracker);
	TrackedQuery analyzed = analyze_query(definition, false);
	const TrackedQuery *query = &analyzed;
	char *grouping = query->keys != NIL ? list_columns(query, true, false) : "()";
	StringInfoData aliases;

	if (tracker->table->nbounds > 0)
		store_extremes(&analyzed);
	initStringInfo(&aliases);
	for (int i = 0; i < list_length(query->targets); i++)
		appendStringInfo(&aliases, ", c%d", i);
	return psprintf(
		"SELECT * FROM (SELECT %s AS key,"
		" (array_agg(%s) FILTER (WHERE is_query))[1] AS expected,"
		" (array_agg(%s) FILTER (WHERE NOT is_query))[1] AS actual%s"
		" FROM (SELECT true, * FROM (%s) query UNION ALL SELECT false, * FROM (%s) counts) sides (is_query%s)"
		" GROUP BY %s) compared WHERE expected IS DISTINCT FROM actual ORDER BY key",
		as_json(query, true), as_json(query, false), as_json(query, false),
		list_stored_key(query), pg_get_querydef(definition, false),
		counts_sql(query, tracker->table->relid, stored_column_names(tracker->table),
				   "true"),
		aliases.data, grouping);
}

static TupleDesc
describe_comparison(TupleDesc result, const CounterTable *table)
{
	TupleDesc tupdesc = CreateTemplateTupleDesc(result->natts + table->nkeys);

	for (int i = 0; i < tupdesc->natts; i++)
		TupleDescInitEntry(tupdesc, (AttrNumber) (i + 1), NULL,
						   i < result->natts ? TupleDescAttr(result, i)->atttypid
											 : table->columns[i - result->natts].type,
						   -1, 0);
	return tupdesc;
}

/* The query reads every group, and its errors and notices can quote what it reads. */
static void
read_discreetly(const char *sql, DestReceiver *dest)
{
	MemoryContext caller = CurrentMemoryContext;

	pin_setting("client_min_messages", "error");
	PG_TRY();
	{
		spi_read_into(sql, CURSOR_OPT_PARALLEL_OK, dest);
	}
	PG_CATCH();
	{
		MemoryContextSwitchTo(caller);
		if (!error_is_lasting(CopyErrorData()))
			PG_RE_THROW();
		FlushErrorState();
		ereport(ERROR, errcode(ERRCODE_DATA_EXCEPTION),
				errmsg("could not run the query of a tracked count"),
				errdetail("The cause may lie in a row that row security hides."),
				errhint("Call sc_verify as a role that bypasses row security."));
	}
	PG_END_TRY();
}

static Tuplestorestate *
compare(const Tracker *tracker, TupleDesc tupdesc)
{
	Tuplestorestate *differences = tuplestore_begin_heap(false, false, work_mem);
	DestReceiver *dest = CreateDestReceiver(DestTuplestore);
	bool hides_groups = policies_bind_caller(tracker->table);
	SavedRole saved;

	SetTuplestoreDestReceiverParams(dest, differences, CurrentMemoryContext, false,
									tupdesc, "unexpected result of comparison");
	become_owner_of_rows(tracker->table->owner, &saved);
	pin_count_settings(tracker->settings);
	if (hides_groups)
		read_discreetly(comparison_sql(tracker), dest);
	else
		spi_read_into(comparison_sql(tracker), CURSOR_OPT_PARALLEL_OK, dest);
	restore_role(&saved);
	return differences;
}

/* Only for the groups that the caller could see in the view */
static void
return_differences(const Tracker *tracker, ReturnSetInfo *result)
{
	TupleDesc tupdesc = describe_comparison(result->setDesc, tracker->table);
	TupleTableSlot *slot = MakeSingleTupleTableSlot(tupdesc, &TTSOpsMinimalTuple);
	NullableDatum *row = palloc(tupdesc->natts * sizeof(NullableDatum));
	Tuplestorestate *differences = compare(tracker, tupdesc);
	KeyFilter filter = {CurrentMemoryContext};

	while (tuplestore_gettupleslot(differences, true, false, slot))
	{
		CHECK_FOR_INTERRUPTS();
		row_from_slot(slot, row, tupdesc->natts);
		if (policies_pass(&filter, tracker->table, CMD_SELECT,
						  row + result->setDesc->natts))
			tuplestore_putvalues(result->setResult, result->setDesc, slot->tts_values,
								 slot->tts_isnull);
	}
	ExecDropSingleTupleTableSlot(slot);
	tuplestore_end(differences);
}

Datum
sc_verify(PG_FUNCTION_ARGS)
{
	Oid view = DatumGetObjectId(required_argument(fcinfo, 0, "counters").value);
	TrackedParts parts;
	Tracker *tracker;

	counter_check_privilege(view, ACL_SELECT);
	parts = lock_source_first(view, AccessShareLock);
	if (!can_recount(&parts))
		refuse_for_history(view, "verify");
	tracker = tracker_open(view, AccessShareLock);
	check_row_security(tracker->parts.source, tracker->table->owner);

	InitMaterializedSRF(fcinfo, 0);
	return_differences(tracker, (ReturnSetInfo *) fcinfo->resultinfo);
	return (Datum) 0;
}
