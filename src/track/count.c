/*
 * count.c
 *		Turning a row of the source into a delta for its group.
 *
 * Functions that a user could have written run as the counter's owner, in a
 * restricted operation and with settings that are the same for every writer.
 * A query without any is spared the switch; see needs.c.
 */
#include "postgres.h"

#include "catalog/pg_type.h"
#include "executor/executor.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/optimizer.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/numeric.h"
#include "utils/timestamp.h"

#include "table/owner.h"
#include "track/track.h"
#include "write/write.h"

typedef struct MeasureState
{
	MeasureKind kind;
	Oid argument_type;
	ExprState *argument;
	ExprState *filter;
} MeasureState;

typedef struct Evaluator
{
	MemoryContext context;
	/* Stays set after an error, which may have left a function half done */
	bool running;
	List *columns;
	TupleDesc tupdesc;	   /* of just those */
	ExprContext *econtext; /* its scan tuple holds them */
	Needs needs;
	ExprState *where;
	ExprState **keys; /* NULL without GROUP BY */
	MeasureState *measures;
	NullableDatum *row;
} Evaluator;

/* Points each Var at its place among the columns that the query reads. */
static bool
renumber_columns(Node *node, void *arg)
{
	Evaluator *evaluator = arg;
	Var *column = (Var *) node;
	AttrNumber position = 1;

	if (node == NULL)
		return false;
	if (!IsA(node, Var))
		return expression_tree_walker(node, renumber_columns, arg);

	while (list_nth_int(evaluator->columns, position - 1) != column->varattno)
		position++;
	column->varattno = position;
	TupleDescInitEntry(evaluator->tupdesc, position, NULL, column->vartype,
					   column->vartypmod, 0);
	return false;
}

static ExprState *
compile(Evaluator *evaluator, Expr *expression)
{
	Expr *planned;
	Needs needs;

	if (expression == NULL)
		return NULL;
	planned = copyObject(expression);
	(void) renumber_columns((Node *) planned, evaluator);
	planned = expression_planner(planned);
	needs = needs_of((Node *) planned);
	evaluator->needs = Max(evaluator->needs, needs);
	return ExecInitExpr(planned, NULL);
}

Evaluator *
build_evaluator(Tracker *tracker)
{
	const TrackedQuery *query = &tracker->query;
	MemoryContext context = AllocSetContextCreate(
		CurrentMemoryContext, "sharded_counter evaluator", ALLOCSET_SMALL_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(context);
	Evaluator *evaluator = palloc0(sizeof(Evaluator));
	SavedRole saved;
	ListCell *cell;

	evaluator->context = context;
	evaluator->columns = query->columns;
	evaluator->tupdesc = CreateTemplateTupleDesc(list_length(query->columns));
	evaluator->row = row_alloc(tracker->table);
	evaluator->measures = palloc0(list_length(query->measures) * sizeof(MeasureState));
	if (query->keys != NIL)
		evaluator->keys = palloc(list_length(query->keys) * sizeof(ExprState *));

	/* Planning runs functions on constants, and checks the right to call them. */
	become_owner(tracker->table->owner, true, &saved);
	pin_count_settings(tracker->settings);
	evaluator->where = compile(evaluator, query->where);
	foreach(cell, query->keys)
		evaluator->keys[foreach_current_index(cell)] = compile(evaluator, lfirst(cell));
	foreach(cell, query->measures)
	{
		Measure *measure = lfirst(cell);

		evaluator->measures[foreach_current_index(cell)] = (MeasureState){
			measure->kind,
			measure->argument != NULL
				? getBaseType(exprType((Node *) measure->argument))
				: InvalidOid,
			compile(evaluator, measure->argument), compile(evaluator, measure->filter)};
	}
	restore_role(&saved);

	evaluator->econtext = CreateStandaloneExprContext();
	evaluator->econtext->ecxt_scantuple =
		MakeSingleTupleTableSlot(evaluator->tupdesc, &TTSOpsVirtual);
	ExecStoreAllNullTuple(evaluator->econtext->ecxt_scantuple);
	MemoryContextSwitchTo(caller);
	return evaluator;
}

static Evaluator *
sound_evaluator(Tracker *tracker)
{
	Evaluator *old = tracker->evaluator;

	if (unlikely(old->running))
	{
		tracker->evaluator = build_evaluator(tracker);
		MemoryContextSetParent(tracker->evaluator->context, old->context->parent);
		MemoryContextDelete(old->context);
	}
	return tracker->evaluator;
}

Oid
source_column_type(const Tracker *tracker, int position)
{
	return TupleDescAttr(tracker->evaluator->tupdesc, position)->atttypid;
}

static inline bool
passes(ExprState *condition, ExprContext *econtext)
{
	bool isnull;

	return condition == NULL ||
		   (DatumGetBool(ExecEvalExpr(condition, econtext, &isnull)) && !isnull);
}

/* Converts a value to the type of its sum. */
static inline Datum
summand(const Tracker *tracker, Oid type, Datum value)
{
	bool finite = true;

	if (type == INT4OID)
		return Int64GetDatum(DatumGetInt32(value));
	if (type == INT2OID)
		return Int64GetDatum(DatumGetInt16(value));
	if (type == INT8OID)
		return NumericGetDatum(int64_to_numeric(DatumGetInt64(value)));

	if (type == NUMERICOID)
	{
		Numeric number = DatumGetNumeric(value);

		value = NumericGetDatum(number);
		finite = !numeric_is_nan(number) && !numeric_is_inf(number);
	}
	else if (type == INTERVALOID)
		finite = DatumGetBool(DirectFunctionCall1(interval_finite, value));
	if (!finite && !tracker->parts.inserts_only)
		ereport(
			ERROR, errcode(ERRCODE_NUMERIC_VALUE_OUT_OF_RANGE),
			errmsg("tracked count \"%s\" cannot sum NaN or infinity",
				   get_rel_name(tracker->table->view)),
			errdetail(
				"Such a value could not be taken back out when its row is deleted."),
			errhint("Leave such values out of the sum with FILTER."));
	return value;
}

static inline NullableDatum
evaluate_measure(const Tracker *tracker, const MeasureState *measure,
				 ExprContext *econtext)
{
	NullableDatum value = {.isnull = !passes(measure->filter, econtext)};

	if (!value.isnull && measure->argument != NULL)
		value.value = ExecEvalExpr(measure->argument, econtext, &value.isnull);
	if (measure->kind == MEASURE_COUNT)
		return (NullableDatum){Int64GetDatum(value.isnull ? 0 : 1), false};
	if (measure->kind == MEASURE_SUM && !value.isnull)
		value.value = summand(tracker, measure->argument_type, value.value);
	return value;
}

/* False if WHERE leaves the row out */
static inline bool
evaluate_row(const Tracker *tracker, Evaluator *evaluator)
{
	const CounterTable *table = tracker->table;
	ExprContext *econtext = evaluator->econtext;
	NullableDatum *row = evaluator->row;

	if (!passes(evaluator->where, econtext))
		return false;
	if (evaluator->keys == NULL)
		row[0] = (NullableDatum){BoolGetDatum(true), false};
	else
		for (int i = 0; i < table->nkeys; i++)
			row[i].value = ExecEvalExpr(evaluator->keys[i], econtext, &row[i].isnull);
	for (int i = 0; i < table->nvalues; i++)
		row[table->nkeys + i] =
			evaluate_measure(tracker, &evaluator->measures[i], econtext);
	return true;
}

/* Only for counts and sums */
void
negate_row(const Tracker *tracker, NullableDatum *row)
{
	for (int i = 0; i < tracker->table->nvalues; i++)
	{
		Oid type = ((Measure *) list_nth(tracker->query.measures, i))->type;
		NullableDatum *value = &row[tracker->table->nkeys + i];

		/* Money is a bigint underneath. */
		if (!value->isnull)
			value->value = DirectFunctionCall1(type == NUMERICOID	 ? numeric_uminus
											   : type == INTERVALOID ? interval_um
																	 : int8um,
											   value->value);
	}
}

/*
 * Counts a row, given as the query's columns, or takes it back out.  The
 * counter is open with RowExclusiveLock; the memory context is short-lived.
 */
void
count_row(Tracker *tracker, const NullableDatum *columns, bool removed)
{
	Evaluator *evaluator = sound_evaluator(tracker);
	TupleTableSlot *slot = evaluator->econtext->ecxt_scantuple;
	bool as_owner = evaluator->needs == NEEDS_OWNER || output_settings_are_unusual() ||
					(evaluator->needs == NEEDS_SETTINGS &&
					 !session_has_settings(tracker->settings));
	int guc_level = 0;
	SavedRole saved;
	bool counts;

	for (int i = 0; i < slot->tts_nvalid; i++)
	{
		slot->tts_values[i] = columns[i].value;
		slot->tts_isnull[i] = columns[i].isnull;
	}
	if (as_owner)
	{
		become_owner(tracker->table->owner, true, &saved);
		pin_count_settings(tracker->settings);
	}
	else if (evaluator->needs == NEEDS_TIME_ZONE)
		guc_level = pin_count_time_zone(tracker->settings);
	evaluator->running = true;
	counts = evaluate_row(tracker, evaluator);
	evaluator->running = false;
	if (as_owner)
		restore_role(&saved);
	else if (guc_level > 0)
		AtEOXact_GUC(false, guc_level);

	if (counts && removed)
		negate_row(tracker, evaluator->row);
	if (counts)
		collect(tracker->table, evaluator->row);
}
