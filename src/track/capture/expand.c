/*
 * expand.c
 *		Running a function in a tracked query's FROM, for one row at a time.
 *
 * This is a FunctionScan without a plan.  The function's arguments read a row of the
 * caller's, and its results go into further columns of that row.  They wait in a
 * tuplestore, so that any number of them fits in work_mem.
 *
 * As for an evaluator, a row that was begun and never ended makes the next one compile
 * the calls again.  The caller decides which role runs them.
 */
#include "postgres.h"

#include "catalog/pg_type.h"
#include "executor/executor.h"
#include "funcapi.h"
#include "miscadmin.h"
#include "nodes/nodeFuncs.h"
#include "utils/memutils.h"

#include "support/role.h"
#include "track/capture/expand.h"

/* A function may leave garbage in what it takes for the memory of one query. */
#define ROWS_PER_COMPILATION 256

/* ROWS FROM, and unnest of several arrays, run more than one side by side. */
typedef struct Call
{
	Expr *expression; /* planned */
	TupleDesc result;
	int ncolumns; /* a composite type may have gained more since the query was stored */
	SetExprState *state;
	TupleTableSlot *slot;
	Tuplestorestate *results;
} Call;

struct Expander
{
	Call *calls;
	int ncalls;
	int first_column; /* in the caller's row, from 0 */
	int ncolumns;
	bool has_ordinality;
	Oid owner;

	MemoryContext context; /* for all that is compiled */
	MemoryContext argument_context;
	MemoryContext result_context;
	ExprContext *econtext;
	int rows_left; /* before the next compilation */
	bool running;
	int64 ordinal;
};

static TupleDesc
describe_result(const RangeTblFunction *function)
{
	TupleDesc tupdesc;
	Oid type;

	if (function->funccolnames != NIL)
		return BlessTupleDesc(
			BuildDescFromLists(function->funccolnames, function->funccoltypes,
							   function->funccoltypmods, function->funccolcollations));
	if (get_expr_result_type(function->funcexpr, &type, &tupdesc) != TYPEFUNC_SCALAR)
		return CreateTupleDescCopy(get_expr_result_tupdesc(function->funcexpr, false));
	tupdesc = CreateTemplateTupleDesc(1);
	TupleDescInitEntry(tupdesc, 1, NULL, type, -1, 0);
	TupleDescInitEntryCollation(tupdesc, 1, exprCollation(function->funcexpr));
	return tupdesc;
}

/*
 * The calls are the expansion's, planned to read the input row.  This describes that
 * row's columns for the results.  It lasts as long as the current memory context.
 */
Expander *
expander_create(const Expansion *expansion, List *calls, TupleDesc input,
				int first_column, Oid owner)
{
	Expander *expander = palloc(sizeof(Expander));
	AttrNumber attnum = (AttrNumber) first_column;

	*expander = (Expander){.calls = palloc(list_length(calls) * sizeof(Call)),
						   .ncalls = list_length(calls),
						   .first_column = first_column,
						   .ncolumns = list_length(expansion->names),
						   .has_ordinality = expansion->has_ordinality,
						   .owner = owner};
	for (int i = 0; i < expander->ncalls; i++)
	{
		const RangeTblFunction *function = list_nth(expansion->functions, i);
		Call *call = &expander->calls[i];

		*call = (Call){list_nth(calls, i), describe_result(function),
					   function->funccolcount};
		if (call->ncolumns > call->result->natts)
			elog(ERROR, "function in FROM has fewer columns than it had");
		for (int column = 1; column <= call->ncolumns; column++)
			TupleDescCopyEntry(input, ++attnum, call->result, (AttrNumber) column);
	}
	if (expander->has_ordinality)
		TupleDescInitEntry(input, ++attnum, NULL, INT8OID, -1, 0);
	Assert(attnum == first_column + expander->ncolumns);
	return expander;
}

/* After an error here, the next row tries again. */
static void
compile(Expander *expander)
{
	MemoryContext caller;
	SavedRole saved;

	expander->rows_left = 0;
	if (expander->context == NULL)
		expander->context =
			AllocSetContextCreate(GetMemoryChunkContext(expander),
								  "sharded_counter expander", ALLOCSET_DEFAULT_SIZES);
	MemoryContextReset(expander->context);
	caller = MemoryContextSwitchTo(expander->context);
	expander->argument_context = AllocSetContextCreate(
		expander->context, "sharded_counter arguments", ALLOCSET_DEFAULT_SIZES);
	expander->result_context = AllocSetContextCreate(
		expander->context, "sharded_counter result", ALLOCSET_DEFAULT_SIZES);
	expander->econtext = CreateStandaloneExprContext();

	/* Compiling checks the right to call each function. */
	become_owner(expander->owner, true, &saved);
	for (Call *call = expander->calls; call < expander->calls + expander->ncalls;
		 call++)
	{
		call->state =
			ExecInitTableFunctionResult(call->expression, expander->econtext, NULL);
		call->slot = MakeSingleTupleTableSlot(call->result, &TTSOpsMinimalTuple);
	}
	restore_role(&saved);
	MemoryContextSwitchTo(caller);
	expander->rows_left = ROWS_PER_COMPILATION;
}

/* Runs the functions.  Returns a memory context that is emptied for each result. */
MemoryContext
expander_begin(Expander *expander, TupleTableSlot *row)
{
	if (unlikely(expander->running || expander->rows_left == 0))
		compile(expander);
	expander->running = true;
	expander->rows_left--;
	expander->ordinal = 0;
	expander->econtext->ecxt_scantuple = row;
	for (Call *call = expander->calls; call < expander->calls + expander->ncalls;
		 call++)
	{
		call->results = ExecMakeTableFunctionResult(call->state, expander->econtext,
													expander->argument_context,
													call->result, false);
		tuplestore_rescan(call->results);
	}
	return expander->result_context;
}

/* Puts the next result into the row.  False if there is none. */
bool
expander_next(Expander *expander)
{
	TupleTableSlot *row = expander->econtext->ecxt_scantuple;
	MemoryContext caller = MemoryContextSwitchTo(expander->context);
	int column = expander->first_column;
	bool found = false;

	CHECK_FOR_INTERRUPTS();
	MemoryContextReset(expander->result_context);
	for (Call *call = expander->calls; call < expander->calls + expander->ncalls;
		 call++)
	{
		bool has_more = tuplestore_gettupleslot(call->results, true, false, call->slot);

		for (int i = 1; i <= call->ncolumns; i++, column++)
		{
			row->tts_isnull[column] = true;
			if (has_more)
				row->tts_values[column] =
					slot_getattr(call->slot, i, &row->tts_isnull[column]);
		}
		found |= has_more;
	}
	if (expander->has_ordinality)
	{
		row->tts_values[column] = Int64GetDatum(++expander->ordinal);
		row->tts_isnull[column] = false;
	}
	MemoryContextSwitchTo(caller);
	return found;
}

/* For a row that an outer join keeps without a result */
void
expander_give_nulls(Expander *expander)
{
	memset(expander->econtext->ecxt_scantuple->tts_isnull + expander->first_column,
		   true, expander->ncolumns * sizeof(bool));
}

void
expander_end(Expander *expander)
{
	for (Call *call = expander->calls; call < expander->calls + expander->ncalls;
		 call++)
	{
		ExecClearTuple(call->slot);
		tuplestore_end(call->results);
	}
	ResetExprContext(expander->econtext);
	MemoryContextReset(expander->argument_context);
	expander->running = false;
}
