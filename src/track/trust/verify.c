/*
 * verify.c
 *		Comparing a tracked count with its query.
 *
 * PostgreSQL runs the user's own query, so this checks our counting rather
 * than repeating it.  Both sides are read in the caller's snapshot, and in key order.  Groups
 * that are the same bytes on both are dropped at once, and the rest are compared as JSON.
 */
#include "postgres.h"

#include "access/xact.h"
#include "catalog/pg_type.h"
#include "executor/tstoreReceiver.h"
#include "funcapi.h"
#include "miscadmin.h"
#include "nodes/makefuncs.h"
#include "nodes/nodeFuncs.h"
#include "utils/builtins.h"
#include "utils/datum.h"
#include "utils/fmgroids.h"
#include "utils/ruleutils.h"
#include "utils/snapmgr.h"

#include "support/arguments.h"
#include "support/pinning.h"
#include "support/role.h"
#include "support/sql.h"
#include "support/subtransaction.h"
#include "table/policy.h"
#include "table/privileges.h"
#include "track/trust/trust.h"

PG_FUNCTION_INFO_V1(sc_verify);

/* Takes the rows of both sides, and keeps those that have no twin beside them */
typedef struct Sieve
{
	DestReceiver receiver;
	EphemeralNamedRelationData unmatched;
	MemoryContext context;
	TupleTableSlot *previous; /* empty if that has been matched */
} Sieve;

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

/* Selects whether a row is the query's, and then its columns. */
static char *
both_sides_sql(const Tracker *tracker, Query *definition, const TrackedQuery *query)
{
	char *order = query->keys != NIL
					  ? psprintf("ORDER BY %s", list_columns(query, true, false))
					  : "";
	char *aliases = "";

	for (int i = 0; i < list_length(query->targets); i++)
		aliases = psprintf("%s, c%d", aliases, i);
	return psprintf(
		"(SELECT * FROM (SELECT true, * FROM (%1$s) q) query (is_query%3$s) %4$s) UNION ALL"
		" (SELECT * FROM (SELECT false, * FROM (%2$s) c) counts (is_query%3$s) %4$s) %4$s",
		pg_get_querydef(definition, false),
		counts_sql(query, tracker->table->relid, stored_column_names(tracker->table),
				   "true"),
		aliases, order);
}

/*
 * Selects the result's columns, and then the key.  GROUP BY matches the two sides
 * up, since it takes NULL keys as equal.
 */
static char *
differences_sql(const TrackedQuery *query)
{
	return psprintf(
		"SELECT * FROM (SELECT %s AS key,"
		" (array_agg(%s) FILTER (WHERE is_query))[1] AS expected,"
		" (array_agg(%s) FILTER (WHERE NOT is_query))[1] AS actual%s FROM unmatched"
		" GROUP BY %s) compared WHERE expected IS DISTINCT FROM actual ORDER BY key",
		as_json(query, true), as_json(query, false), as_json(query, false),
		list_stored_key(query),
		query->keys != NIL ? list_columns(query, true, false) : "()");
}

/* Are they from the two sides, and otherwise the same bytes? */
static bool
are_twins(TupleTableSlot *one, TupleTableSlot *other)
{
	slot_getallattrs(one);
	slot_getallattrs(other);
	for (int i = 1; i < one->tts_nvalid; i++)
	{
		Form_pg_attribute column = TupleDescAttr(one->tts_tupleDescriptor, i);

		if (one->tts_isnull[i] != other->tts_isnull[i] ||
			(!one->tts_isnull[i] &&
			 !datum_image_eq(one->tts_values[i], other->tts_values[i], column->attbyval,
							 column->attlen)))
			return false;
	}
	return DatumGetBool(one->tts_values[0]) != DatumGetBool(other->tts_values[0]);
}

static void
start_sieve(DestReceiver *receiver, int operation, TupleDesc tupdesc)
{
	Sieve *sieve = (Sieve *) receiver;
	MemoryContext caller = MemoryContextSwitchTo(sieve->context);

	sieve->unmatched.md.tupdesc = CreateTupleDescCopy(tupdesc);
	sieve->previous =
		MakeSingleTupleTableSlot(sieve->unmatched.md.tupdesc, &TTSOpsVirtual);
	MemoryContextSwitchTo(caller);
}

static void
keep_previous(DestReceiver *receiver)
{
	Sieve *sieve = (Sieve *) receiver;

	if (TTS_EMPTY(sieve->previous))
		return;
	tuplestore_puttupleslot(sieve->unmatched.reldata, sieve->previous);
	sieve->unmatched.md.enrtuples++;
}

static bool
sift_row(TupleTableSlot *row, DestReceiver *receiver)
{
	Sieve *sieve = (Sieve *) receiver;

	if (!TTS_EMPTY(sieve->previous) && are_twins(sieve->previous, row))
		ExecClearTuple(sieve->previous);
	else
	{
		keep_previous(receiver);
		ExecCopySlot(sieve->previous, row);
	}
	return true;
}

/* Sends the groups that differ, in the layout of describe_comparison. */
static void
read_differences(const Tracker *tracker, DestReceiver *dest)
{
	Query *definition = query_to_compare(tracker);
	TrackedQuery query = analyze_query(definition, false);
	SPIExecuteOptions options = {.read_only = true, .dest = dest};
	Sieve sieve = {{sift_row, start_sieve, keep_previous, NULL, DestTuplestore},
				   {.md = {.name = "unmatched", .enrtype = ENR_NAMED_TUPLESTORE},
					.reldata = tuplestore_begin_heap(false, false, work_mem)},
				   CurrentMemoryContext};

	if (tracker->table->nbounds > 0)
		store_extremes(&query);
	spi_read_into(both_sides_sql(tracker, definition, &query), CURSOR_OPT_PARALLEL_OK,
				  &sieve.receiver);
	spi_connect();
	if (sieve.unmatched.md.enrtuples > 0 &&
		(SPI_register_relation(&sieve.unmatched) != SPI_OK_REL_REGISTER ||
		 SPI_execute_extended(differences_sql(&query), &options) < 0))
		elog(ERROR, "could not compare a tracked count with its query");
	spi_finish();
	tuplestore_end(sieve.unmatched.reldata);
}

/* The result's columns, and then the bucket table's key */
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

/* In PG_CATCH, for a role that policies bind: raises the error again, without what it quotes. */
void
raise_discreetly(MemoryContext context)
{
	MemoryContextSwitchTo(context);
	if (!error_is_lasting(CopyErrorData()))
		PG_RE_THROW();
	FlushErrorState();
	ereport(ERROR, errcode(ERRCODE_DATA_EXCEPTION),
			errmsg("could not run the query of a tracked count"),
			errdetail("The cause may lie in a row that row security hides."),
			errhint("Call sc_verify as a role that bypasses row security."));
}

/* The query reads every group, and its errors and notices can quote what it reads. */
static void
read_discreetly(const Tracker *tracker, DestReceiver *dest)
{
	MemoryContext caller = CurrentMemoryContext;

	pin_setting("client_min_messages", "error");
	PG_TRY();
	{
		read_differences(tracker, dest);
	}
	PG_CATCH();
	{
		raise_discreetly(caller);
	}
	PG_END_TRY();
}

/* As the count's owner, and of every group */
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
		read_discreetly(tracker, dest);
	else
		read_differences(tracker, dest);
	restore_role(&saved);
	return differences;
}

/* Partitions that have changed since the snapshot show in the query, and not in the counts. */
static Tuplestorestate *
compare_like_with_like(const Tracker *tracker, TupleDesc tupdesc)
{
	Tuplestorestate *differences;

	/* From here on, partitions can only be attached. */
	(void) leaf_tables(tracker->parts.source, AccessShareLock);
	if (!read_state(tracker->parts.state).is_repartitioned)
	{
		differences = compare(tracker, tupdesc);
		if (tuplestore_tuple_count(differences) == 0 ||
			!read_state(tracker->parts.state).is_repartitioned)
			return differences;
		tuplestore_end(differences);
	}
	if (IsolationUsesXactSnapshot())
		refuse_old_snapshot(tracker->table->view);
	check_stack_depth();
	push_fresh_snapshot();
	differences = compare_like_with_like(tracker, tupdesc);
	PopActiveSnapshot();
	return differences;
}

/* Only for the groups that the caller could see in the view */
static void
return_differences(const Tracker *tracker, ReturnSetInfo *result)
{
	TupleDesc tupdesc = describe_comparison(result->setDesc, tracker->table);
	TupleTableSlot *slot = MakeSingleTupleTableSlot(tupdesc, &TTSOpsMinimalTuple);
	NullableDatum *row = palloc(tupdesc->natts * sizeof(NullableDatum));
	Tuplestorestate *differences = compare_like_with_like(tracker, tupdesc);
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

/* sc_verify(counters regclass) returns table (key, expected, actual) */
Datum
sc_verify(PG_FUNCTION_ARGS)
{
	Oid view = DatumGetObjectId(required_argument(fcinfo, 0, "counters").value);
	TrackedParts parts;
	Tracker *tracker;

	counter_check_privilege(view, ACL_SELECT);
	refuse_hidden_part(view);
	InitMaterializedSRF(fcinfo, 0);
	if (compound_counts->is_one(view))
	{
		compound_counts->verify(view, (ReturnSetInfo *) fcinfo->resultinfo);
		return (Datum) 0;
	}
	parts = lock_source_first(view, AccessShareLock);
	if (!can_recount(&parts))
		refuse_for_history(view, "verify");
	tracker = tracker_open(view, AccessShareLock);
	check_row_security(tracker->parts.source, tracker->table->owner);
	return_differences(tracker, (ReturnSetInfo *) fcinfo->resultinfo);
	return (Datum) 0;
}
