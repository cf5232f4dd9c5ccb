/*
 * evaluator.h
 *		Running an owner's expressions on one row at a time.
 */
#ifndef SC_EVALUATOR_H
#define SC_EVALUATOR_H

#include "executor/executor.h"

typedef struct Evaluator
{
	List *expressions; /* planned; their Vars refer to the input row */
	TupleDesc input;
	Oid owner;

	/* Made from those, in a context of their own */
	MemoryContext context;
	ExprState **states;
	ExprContext *econtext;
	bool running;
} Evaluator;

extern Evaluator *evaluator_create(List *expressions, TupleDesc input, Oid owner);
extern TupleTableSlot *evaluator_begin(Evaluator *evaluator);

/* May leave garbage in the current memory context. */
static inline NullableDatum
evaluate(const Evaluator *evaluator, int position)
{
	NullableDatum result;

	Assert(evaluator->running && position < list_length(evaluator->expressions));
	result.value =
		ExecEvalExpr(evaluator->states[position], evaluator->econtext, &result.isnull);
	return result;
}

static inline void
evaluator_end(Evaluator *evaluator)
{
	evaluator->running = false;
}

#endif /* SC_EVALUATOR_H */
