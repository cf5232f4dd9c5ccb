/*
 * stage.c
 *		Running a stage's query for its deltas, and the functions that such a query calls.
 *
 * It runs as the count's owner, under the count's settings and the active snapshot.
 */
#include "postgres.h"

#include "catalog/pg_type.h"
#include "common/int.h"
#include "funcapi.h"
#include "miscadmin.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/numeric.h"
#include "utils/timestamp.h"

#include "join/keep/keep.h"
#include "support/pinning.h"
#include "support/role.h"
#include "support/sql.h"
#include "table/policy.h"
#include "worker/upkeep.h"

PG_FUNCTION_INFO_V1(sc_join_stage);
PG_FUNCTION_INFO_V1(sc_join_changes);
PG_FUNCTION_INFO_V1(sc_join_kept);
PG_FUNCTION_INFO_V1(sc_join_single);
PG_FUNCTION_INFO_V1(sc_times);

#define ROWS_BETWEEN_LOOKS 4096

typedef struct DeltaReceiver
{
	DestReceiver receiver;
	const CounterTable *count;
	Changes *changes;
	Oid *types; /* of the columns, without domains */
	MemoryContext scratch;
	int64 rows;
} DeltaReceiver;

/* The innermost one whose stage is running */
static const Evaluation *running;

/* May leave garbage in the caller's memory context. */
void
add_change(Changes *changes, const NullableDatum *delta)
{
	CHECK_FOR_INTERRUPTS();
	if (!has_wanted_value(changes, delta))
		return;
	if (changes->deltas == NULL)
		changes->deltas = private_deltas_begin(changes->table, changes->context);
	private_deltas_add(changes->deltas, delta);
}

static void
start_receiving(DestReceiver *receiver, int operation, TupleDesc tupdesc)
{
	const DeltaReceiver *deltas = (DeltaReceiver *) receiver;
	const CounterTable *table = deltas->changes->table;

	if (tupdesc->natts != table->ncolumns)
		report_redefined(table);
	for (int i = 0; i < tupdesc->natts; i++)
		if (getBaseType(TupleDescAttr(tupdesc, i)->atttypid) != deltas->types[i])
			report_redefined(table);
}

static void
stop_receiving(DestReceiver *receiver)
{
}

static void
refuse_infinite_sum(const DeltaReceiver *deltas, Oid type, NullableDatum value)
{
	if (value.isnull)
		return;
	if (type == NUMERICOID
			? numeric_is_nan(DatumGetNumeric(value.value)) ||
				  numeric_is_inf(DatumGetNumeric(value.value))
			: type == INTERVALOID &&
				  !DatumGetBool(DirectFunctionCall1(interval_finite, value.value)))
		refuse_infinite_summand(deltas->count->view);
}

static bool
receive_delta(TupleTableSlot *slot, DestReceiver *receiver)
{
	DeltaReceiver *deltas = (DeltaReceiver *) receiver;
	Changes *changes = deltas->changes;
	const CounterTable *table = changes->table;
	MemoryContext caller = MemoryContextSwitchTo(deltas->scratch);
	NullableDatum *row = row_alloc(table);

	row_from_slot(slot, row, table->ncolumns);
	if (row[table->nkeys].isnull)
		report_redefined(table);
	for (int i = table->nkeys; i < table->ncolumns; i++)
		refuse_infinite_sum(deltas, deltas->types[i], row[i]);
	add_change(changes, row);
	MemoryContextSwitchTo(caller);
	MemoryContextReset(deltas->scratch);
	if (++deltas->rows % ROWS_BETWEEN_LOOKS == 0)
		upkeep_give_way();
	return true;
}

static void
execute_stage(ChainPart *stage, DeltaReceiver *deltas)
{
	SPIExecuteOptions options = {.read_only = true, .dest = &deltas->receiver};

	spi_connect();
	if (!kept_plan_is_usable(stage->plan))
		keep_plan(&stage->plan,
				  psprintf("TABLE %s", qualified_name(stage->stage.changes)), 0, NULL);
	if (SPI_execute_plan_extended(stage->plan, &options) < 0)
		elog(ERROR, "could not run the view with OID %u", stage->stage.changes);
	spi_finish();
}

/* Fills in the stage's deltas.  Its inputs' changes are complete. */
void
run_stage(Evaluation *evaluation, ChainPart *stage, Changes *changes)
{
	const CounterTable *table = changes->table;
	const Evaluation *outer = running;
	bool hides_groups = policies_bind_caller(evaluation->count);
	DeltaReceiver deltas = {.receiver = {receive_delta, start_receiving, stop_receiving,
										 stop_receiving, DestTuplestore},
							.count = evaluation->count,
							.changes = changes,
							.types = palloc(table->ncolumns * sizeof(Oid)),
							.scratch = AllocSetContextCreate(CurrentMemoryContext,
															 "sharded_counter stage",
															 ALLOCSET_SMALL_SIZES)};
	SavedRole saved;

	for (int i = 0; i < table->ncolumns; i++)
		deltas.types[i] = getBaseType(table->columns[i].type);
	become_owner_of_rows(table->owner, &saved);
	pin_count_settings(evaluation->chain->settings);

	/* The plan is kept, however small the parts were when it was made. */
	pin_setting("enable_seqscan", "off");
	pin_setting("enable_bitmapscan", "off");
	pin_setting("enable_indexscan", "on");
	pin_setting("enable_hashjoin", "on");
	pin_setting("enable_nestloop", "off"); /* but for LATERAL */

	/* It reads every group, and its errors and notices can quote what it reads. */
	if (hides_groups)
		pin_setting("client_min_messages", "error");
	running = evaluation;
	PG_TRY();
	{
		execute_stage(stage, &deltas);
	}
	PG_CATCH();
	{
		running = outer;
		if (hides_groups)
			raise_discreetly(changes->context);
		PG_RE_THROW();
	}
	PG_END_TRY();
	running = outer;
	restore_role(&saved);
	MemoryContextDelete(deltas.scratch);
}

/* NULL if the part has not changed */
static const Changes *
changes_of(Oid table)
{
	if (running == NULL)
		ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
				errmsg("only a tracked count can read the changes of its parts"));
	for (int i = 0; i < list_length(running->chain->parts); i++)
		if (running->changes[i].present != NULL &&
			running->changes[i].table->relid == table)
			return &running->changes[i];
	return NULL;
}

static void
copy_images(Tuplestorestate *images, const ReturnSetInfo *result)
{
	TupleTableSlot *slot =
		MakeSingleTupleTableSlot(result->setDesc, &TTSOpsMinimalTuple);

	tuplestore_rescan(images);
	while (tuplestore_gettupleslot(images, true, false, slot))
		tuplestore_puttupleslot(result->setResult, slot);
	ExecDropSingleTupleTableSlot(slot);
}

/* _sc_join_changes(part anyelement, only_present boolean) returns setof anyelement */
Datum
sc_join_changes(PG_FUNCTION_ARGS)
{
	const Changes *changes =
		changes_of(get_typ_typrelid(get_fn_expr_argtype(fcinfo->flinfo, 0)));

	InitMaterializedSRF(fcinfo, 0);
	if (changes != NULL && !PG_GETARG_BOOL(1))
		copy_images(changes->replaced, (ReturnSetInfo *) fcinfo->resultinfo);
	if (changes != NULL)
		copy_images(changes->present, (ReturnSetInfo *) fcinfo->resultinfo);
	return (Datum) 0;
}

int
compare_places(const void *a, const void *b)
{
	return ItemPointerCompare((ItemPointer) a, (ItemPointer) b);
}

/* _sc_join_kept(part regclass, place tid): is this filed row still as it was? */
Datum
sc_join_kept(PG_FUNCTION_ARGS)
{
	const Changes *changes = changes_of(PG_GETARG_OID(0));

	PG_RETURN_BOOL(changes == NULL ||
				   bsearch(PG_GETARG_POINTER(1), changes->places, changes->nplaces,
						   sizeof(ItemPointerData), compare_places) == NULL);
}

/* It only names a stage's parts. */
Datum
sc_join_stage(PG_FUNCTION_ARGS)
{
	PG_RETURN_BOOL(true);
}

/* _sc_join_single(rows bigint): without GROUP BY, the view shows each stored group once. */
Datum
sc_join_single(PG_FUNCTION_ARGS)
{
	if (PG_GETARG_INT64(0) > 1)
		ereport(ERROR, errcode(ERRCODE_CARDINALITY_VIOLATION),
				errmsg("a tracked count without GROUP BY has one row twice"),
				errhint("Remove the duplicate, and restore the table's primary key."));
	PG_RETURN_BOOL(true);
}

/* _sc_times(interval, bigint) */
Datum
sc_times(PG_FUNCTION_ARGS)
{
	const Interval *span = PG_GETARG_INTERVAL_P(0);
	int64 times = PG_GETARG_INT64(1);
	Interval *result = palloc(sizeof(Interval));
	int64 months;
	int64 days;

	/* Left for refuse_infinite_sum */
	if (!DatumGetBool(DirectFunctionCall1(interval_finite, PG_GETARG_DATUM(0))))
		PG_RETURN_DATUM(PG_GETARG_DATUM(0));
	if (pg_mul_s64_overflow(span->time, times, &result->time) ||
		pg_mul_s64_overflow(span->day, times, &days) || days != (int32) days ||
		pg_mul_s64_overflow(span->month, times, &months) || months != (int32) months)
		ereport(ERROR, errcode(ERRCODE_DATETIME_VALUE_OUT_OF_RANGE),
				errmsg("interval out of range"));
	result->day = (int32) days;
	result->month = (int32) months;
	PG_RETURN_INTERVAL_P(result);
}
