/*
 * count.c
 *		Turning a row of the source into a delta for each group that it counts in.
 *
 * Functions that a user could have written run as the counter's owner, in a
 * restricted operation and with settings that are the same for every writer.
 * A query without any is spared the switch; see environment.c.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/sysattr.h"
#include "catalog/pg_type.h"
#include "miscadmin.h"
#include "nodes/makefuncs.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/optimizer.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/numeric.h"

#include "support/evaluator.h"
#include "support/pinning.h"
#include "support/role.h"
#include "table/bounds.h"
#include "track/capture/capture.h"
#include "track/capture/expand.h"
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

typedef struct ExpansionProgram
{
	Expander *expander;
	int first_column; /* of the input, from 0 */
	bool is_outer;
	int condition;
	int where; /* the part that needs this function's results, and no later one's */
} ExpansionProgram;

/* A tracked query's expressions, each by its position in the evaluator */
struct RowProgram
{
	List *columns;	 /* the source's that the query reads */
	TupleDesc input; /* of just those, and then the results of the functions in FROM */
	List *expressions;
	Evaluator *evaluator;
	Environment environment;
	int where; /* the part that reads only the source */
	int nexpansions;
	ExpansionProgram *expansions;
	int *keys; /* NULL without GROUP BY */
	MeasureProgram *measures;
	NullableDatum *row;
};

/* What becomes of one row's deltas */
typedef struct RowRun
{
	Tracker *tracker;
	TupleTableSlot *input;
	DeltaConsumer consume;
	const void *arg;
	uint64 deltas;
} RowRun;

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

	if (column->varno != SOURCE_VARNO)
	{
		column->varattno +=
			program->expansions[column->varno - FIRST_EXPANSION_VARNO].first_column;
		column->varno = SOURCE_VARNO;
		return false;
	}
	while (list_nth_int(program->columns, position - 1) != column->varattno)
		position++;
	column->varattno = position;
	TupleDescInitEntry(program->input, position, NULL, column->vartype,
					   column->vartypmod, 0);
	return false;
}

static Expr *
plan_expression(RowProgram *program, const void *expression)
{
	Expr *planned = copyObjectImpl(expression);
	Environment environment;

	(void) renumber_columns((Node *) planned, program);
	planned = expression_planner(planned);
	environment = environment_for((Node *) planned);
	program->environment = Max(program->environment, environment);
	return planned;
}

/* Returns its position. */
static int
add_planned(RowProgram *program, Expr *planned)
{
	program->expressions = lappend(program->expressions, planned);
	return list_length(program->expressions) - 1;
}

static int
add_expression(RowProgram *program, Expr *expression)
{
	return expression == NULL
			   ? NO_EXPRESSION
			   : add_planned(program, plan_expression(program, expression));
}

/* Takes from the list those that read a column of the input from this one on. */
static int
take_conditions(RowProgram *program, List **conditions, int first_column)
{
	List *taken = NIL;
	ListCell *cell;

	foreach(cell, *conditions)
	{
		Bitmapset *columns = NULL;

		pull_varattnos(lfirst(cell), SOURCE_VARNO, &columns);
		if (bms_next_member(columns,
							first_column - FirstLowInvalidHeapAttributeNumber) < 0)
			continue;
		taken = lappend(taken, lfirst(cell));
		*conditions = foreach_delete_current(*conditions, cell);
	}
	return taken == NIL ? NO_EXPRESSION
						: add_planned(program, make_ands_explicit(taken));
}

/* As in a plan, each condition is tested early, and spares later functions its rows. */
static void
add_where(RowProgram *program, Expr *where)
{
	List *conditions = NIL;

	if (where != NULL)
		conditions = make_ands_implicit(
			canonicalize_qual(plan_expression(program, where), false));
	for (int i = program->nexpansions - 1; i >= 0; i--)
		program->expansions[i].where =
			take_conditions(program, &conditions, program->expansions[i].first_column);
	program->where = conditions == NIL
						 ? NO_EXPRESSION
						 : add_planned(program, make_ands_explicit(conditions));
}

static void
add_expansions(RowProgram *program, List *expansions, Oid owner)
{
	int ncolumns = list_length(program->columns);
	ListCell *cell;
	ListCell *function;

	program->nexpansions = list_length(expansions);
	program->expansions = palloc(program->nexpansions * sizeof(ExpansionProgram));
	foreach(cell, expansions)
	{
		program->expansions[foreach_current_index(cell)].first_column = ncolumns;
		ncolumns += list_length(((Expansion *) lfirst(cell))->names);
	}
	if (ncolumns > MaxTupleAttributeNumber)
		refuse_query(psprintf("more than %d columns in FROM", MaxTupleAttributeNumber),
					 "Split it into several tracked counts.");
	program->input = CreateTemplateTupleDesc(ncolumns);
	foreach(cell, expansions)
	{
		const Expansion *expansion = lfirst(cell);
		ExpansionProgram *step = &program->expansions[foreach_current_index(cell)];
		List *calls = NIL;

		foreach(function, expansion->functions)
			calls = lappend(
				calls, plan_expression(
						   program, lfirst_node(RangeTblFunction, function)->funcexpr));
		step->expander = expander_create(expansion, calls, program->input,
										 step->first_column, owner);
		step->is_outer = expansion->is_outer;
		step->condition = add_expression(program, expansion->condition);
	}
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
	program->row = row_alloc(tracker->table);
	program->measures = palloc(list_length(query->measures) * sizeof(MeasureProgram));
	if (query->keys != NIL)
		program->keys = palloc(list_length(query->keys) * sizeof(int));

	/* Planning runs functions on constants. */
	become_owner(tracker->table->owner, true, &saved);
	pin_count_settings(tracker->settings);
	add_expansions(program, query->expansions, tracker->table->owner);
	add_where(program, query->where);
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

/* Of the query's columns, counting from 0 */
Oid
source_column_type(const Tracker *tracker, int position)
{
	Assert(position < list_length(tracker->query.columns));
	return TupleDescAttr(tracker->program->input, position)->atttypid;
}

/* Of the row that the evaluator has.  No condition passes every row. */
static inline bool
passes(const RowProgram *program, int condition)
{
	NullableDatum result;

	if (condition == NO_EXPRESSION)
		return true;
	result = evaluate(program->evaluator, condition);
	return !result.isnull && DatumGetBool(result.value);
}

void
refuse_infinite_summand(Oid view)
{
	ereport(
		ERROR, errcode(ERRCODE_NUMERIC_VALUE_OUT_OF_RANGE),
		errmsg("tracked count \"%s\" cannot sum NaN or infinity",
			   get_rel_name(count_shown_for(view))),
		errdetail("Such a value could not be taken back out when its row is deleted."),
		errhint("Leave such values out of the sum with FILTER."));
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
		refuse_infinite_summand(tracker->table->view);
	return value;
}

/* What the evaluator's row adds to one merged column */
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

/* Fills in the program's row. */
static inline void
evaluate_row(const Tracker *tracker)
{
	const CounterTable *table = tracker->table;
	const RowProgram *program = tracker->program;
	NullableDatum *row = program->row;

	if (program->keys == NULL)
		row[0] = (NullableDatum){BoolGetDatum(true), false};
	else
		for (int i = 0; i < table->nkeys; i++)
			row[i] = evaluate(program->evaluator, program->keys[i]);
	for (int i = 0; i < table->nvalues; i++)
		row[table->nkeys + i] = evaluate_measure(tracker, &program->measures[i]);
}

/* Makes a delta of each row that the functions from this one on make of the input. */
static void
expand_row(RowRun *run, int position)
{
	const RowProgram *program = run->tracker->program;
	const ExpansionProgram *step = &program->expansions[position];
	MemoryContext caller;
	bool joined = false;

	if (position == program->nexpansions)
	{
		evaluate_row(run->tracker);
		run->consume(run->tracker, program->row, run->arg);
		run->deltas++;
		return;
	}

	check_stack_depth();
	caller = MemoryContextSwitchTo(expander_begin(step->expander, run->input));
	while (expander_next(step->expander))
	{
		if (!passes(program, step->condition))
			continue;
		joined = true;
		if (passes(program, step->where))
			expand_row(run, position + 1);
	}
	if (step->is_outer && !joined)
	{
		expander_give_nulls(step->expander);
		if (passes(program, step->where))
			expand_row(run, position + 1);
	}
	MemoryContextSwitchTo(caller);
	expander_end(step->expander);
}

/* Of a count or a sum.  Money is a bigint underneath. */
NullableDatum
negated_total(Oid type, NullableDatum total)
{
	if (!total.isnull)
		total.value = DirectFunctionCall1(type == NUMERICOID	? numeric_uminus
										  : type == INTERVALOID ? interval_um
																: int8um,
										  total.value);
	return total;
}

/* Only for counts, sums and bounds */
void
negate_row(const Tracker *tracker, NullableDatum *row)
{
	const CounterTable *table = tracker->table;

	for (int i = first_bound(table); i < table->ncolumns; i += 2)
	{
		NullableDatum added = row[i];

		row[i] = row[i + 1];
		row[i + 1] = added;
	}
	for (int i = table->nkeys; i < first_bound(table); i++)
		row[i] = negated_total(
			((Measure *) list_nth(tracker->query.measures, i - table->nkeys))->type,
			row[i]);
}

/* Returns the number of deltas. */
static pg_attribute_always_inline uint64
run_program(Tracker *tracker, const NullableDatum *columns, DeltaConsumer consume,
			const void *arg)
{
	const RowProgram *program = tracker->program;
	TupleTableSlot *slot = evaluator_begin(program->evaluator);
	bool as_owner = program->environment == AS_OWNER || output_settings_are_unusual() ||
					(program->environment == UNDER_RECORDED_SETTINGS &&
					 !session_has_settings(tracker->settings));
	int guc_level = 0;
	SavedRole saved;
	RowRun run = {tracker, slot, consume, arg};
	bool counts;

	for (int i = 0; i < list_length(program->columns); i++)
	{
		slot->tts_values[i] = columns[i].value;
		slot->tts_isnull[i] = columns[i].isnull;
	}
	if (as_owner)
	{
		become_owner(tracker->table->owner, true, &saved);
		pin_count_settings(tracker->settings);
	}
	else if (program->environment == IN_RECORDED_ZONE)
		guc_level = pin_count_time_zone(tracker->settings);
	counts = passes(program, program->where);
	if (counts && likely(program->nexpansions == 0))
		evaluate_row(tracker);
	else if (counts)
		expand_row(&run, 0);
	evaluator_end(program->evaluator);
	if (as_owner)
		restore_role(&saved);
	else if (guc_level > 0)
		AtEOXact_GUC(false, guc_level);
	if (!counts || unlikely(program->nexpansions > 0))
		return run.deltas;
	consume(tracker, program->row, arg);
	return 1;
}

/*
 * Hands over what a row, given as the query's columns, adds to each group.  The consumer
 * may change the delta, and may be run as the owner.  The memory context is short-lived.
 */
void
for_each_delta(Tracker *tracker, const NullableDatum *columns, DeltaConsumer consume,
			   const void *arg)
{
	(void) run_program(tracker, columns, consume, arg);
}

/* A DeltaConsumer for a row that arrives */
void
add_delta(Tracker *tracker, NullableDatum *delta, const void *arg)
{
	collect(tracker->table, delta);
}

/* The same for one that leaves */
void
subtract_delta(Tracker *tracker, NullableDatum *delta, const void *arg)
{
	Assert(can_recount(&tracker->parts));
	negate_row(tracker, delta);
	collect(tracker->table, delta);
}

/*
 * Counts a row, or takes it back out, and returns how many times it counts.  The counter
 * is open with RowExclusiveLock.
 */
uint64
count_row(Tracker *tracker, const NullableDatum *columns, bool removed)
{
	return run_program(tracker, columns, removed ? subtract_delta : add_delta, NULL);
}
