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
#include "nodes/nodeFuncs.h"
#include "optimizer/optimizer.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/numeric.h"

#include "support/evaluator.h"
#include "support/pinning.h"
#include "support/role.h"
#include "track/capture/capture.h"
#include "write/write.h"

/* In place of an expression's position in the evaluator */
#define NO_EXPRESSION (-1)

typedef struct MeasureProgram
{
	MeasureKind kind;
	Oid argument_type;
	int argument;
	int filter;
} MeasureProgram;

/* A tracked query's expressions, each by its position in the evaluator */
struct RowProgram
{
	List *columns;	 /* the source's that the query reads */
	TupleDesc input; /* of just those */
	List *expressions;
	Evaluator *evaluator;
	Needs needs;
	int where;
	int *keys; /* NULL without GROUP BY */
	MeasureProgram *measures;
	NullableDatum *row;
};

/* Points each Var at its place among the columns that the query reads. */
static bool
renumber_columns(Node *node, void *arg)
{
	RowProgram *program = arg;
	Var *column = (Var *) node;
	AttrNumber position = 1;

	if (node == NULL)
		return false;
	if (!IsA(node, Var))
		return expression_tree_walker(node, renumber_columns, arg);

	while (list_nth_int(program->columns, position - 1) != column->varattno)
		position++;
	column->varattno = position;
	TupleDescInitEntry(program->input, position, NULL, column->vartype,
					   column->vartypmod, 0);
	return false;
}

/* Returns its position. */
static int
add_expression(RowProgram *program, Expr *expression)
{
	Expr *planned;
	Needs needs;

	if (expression == NULL)
		return NO_EXPRESSION;
	planned = copyObject(expression);
	(void) renumber_columns((Node *) planned, program);
	planned = expression_planner(planned);
	needs = needs_of((Node *) planned);
	program->needs = Max(program->needs, needs);
	program->expressions = lappend(program->expressions, planned);
	return list_length(program->expressions) - 1;
}

/* In the current memory context */
RowProgram *
build_row_program(const Tracker *tracker)
{
	const TrackedQuery *query = &tracker->query;
	RowProgram *program = palloc0(sizeof(RowProgram));
	SavedRole saved;
	ListCell *cell;

	program->columns = query->columns;
	program->input = CreateTemplateTupleDesc(list_length(query->columns));
	program->row = row_alloc(tracker->table);
	program->measures = palloc(list_length(query->measures) * sizeof(MeasureProgram));
	if (query->keys != NIL)
		program->keys = palloc(list_length(query->keys) * sizeof(int));

	/* Planning runs functions on constants. */
	become_owner(tracker->table->owner, true, &saved);
	pin_count_settings(tracker->settings);
	program->where = add_expression(program, query->where);
	foreach(cell, query->keys)
		program->keys[foreach_current_index(cell)] =
			add_expression(program, lfirst(cell));
	foreach(cell, query->measures)
	{
		const Measure *measure = lfirst(cell);
		MeasureProgram *step = &program->measures[foreach_current_index(cell)];

		step->kind = measure->kind;
		step->argument_type = measure->argument != NULL
								  ? getBaseType(exprType((Node *) measure->argument))
								  : InvalidOid;
		step->argument = add_expression(program, measure->argument);
		step->filter = add_expression(program, measure->filter);
	}
	restore_role(&saved);

	program->evaluator =
		evaluator_create(program->expressions, program->input, tracker->table->owner);
	return program;
}

Oid
source_column_type(const Tracker *tracker, int position)
{
	return TupleDescAttr(tracker->program->input, position)->atttypid;
}

static inline bool
passes(const RowProgram *program, int condition)
{
	NullableDatum result;

	if (condition == NO_EXPRESSION)
		return true;
	result = evaluate(program->evaluator, condition);
	return !result.isnull && DatumGetBool(result.value);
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
evaluate_measure(const Tracker *tracker, const MeasureProgram *measure)
{
	NullableDatum value = {.isnull = !passes(tracker->program, measure->filter)};

	if (!value.isnull && measure->argument != NO_EXPRESSION)
		value = evaluate(tracker->program->evaluator, measure->argument);

	if (measure->kind == MEASURE_COUNT)
		return (NullableDatum){Int64GetDatum(value.isnull ? 0 : 1), false};
	if (measure->kind == MEASURE_SUM && !value.isnull)
		value.value = summand(tracker, measure->argument_type, value.value);
	return value;
}

/* Fills in the program's row.  False if WHERE leaves the source's row out. */
static inline bool
evaluate_row(const Tracker *tracker)
{
	const CounterTable *table = tracker->table;
	const RowProgram *program = tracker->program;
	NullableDatum *row = program->row;

	if (!passes(program, program->where))
		return false;

	if (program->keys == NULL)
		row[0] = (NullableDatum){BoolGetDatum(true), false};
	else
		for (int i = 0; i < table->nkeys; i++)
			row[i] = evaluate(program->evaluator, program->keys[i]);
	for (int i = 0; i < table->nvalues; i++)
		row[table->nkeys + i] = evaluate_measure(tracker, &program->measures[i]);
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
 * What a row, given as the query's columns, adds to its group, or NULL.  It is valid
 * until the next call.  The memory context is short-lived.
 */
NullableDatum *
delta_of_row(Tracker *tracker, const NullableDatum *columns)
{
	const RowProgram *program = tracker->program;
	TupleTableSlot *slot = evaluator_begin(program->evaluator);
	bool as_owner =
		program->needs == NEEDS_OWNER || output_settings_are_unusual() ||
		(program->needs == NEEDS_SETTINGS && !session_has_settings(tracker->settings));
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
	else if (program->needs == NEEDS_TIME_ZONE)
		guc_level = pin_count_time_zone(tracker->settings);
	counts = evaluate_row(tracker);
	evaluator_end(program->evaluator);
	if (as_owner)
		restore_role(&saved);
	else if (guc_level > 0)
		AtEOXact_GUC(false, guc_level);
	return counts ? program->row : NULL;
}

/*
 * Counts a row, or takes it back out.  False if WHERE leaves it out.  The counter is open
 * with RowExclusiveLock.
 */
bool
count_row(Tracker *tracker, const NullableDatum *columns, bool removed)
{
	NullableDatum *delta = delta_of_row(tracker, columns);

	if (delta == NULL)
		return false;
	if (removed)
		negate_row(tracker, delta);
	collect(tracker->table, delta);
	return true;
}
