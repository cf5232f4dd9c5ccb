/*
 * expand.h
 *		Running a function in a tracked query's FROM, for one row at a time.
 */
#ifndef SC_TRACK_EXPAND_H
#define SC_TRACK_EXPAND_H

#include "executor/tuptable.h"

#include "track/query/query.h"

typedef struct Expander Expander;

extern Expander *expander_create(const Expansion *expansion, List *calls,
								 TupleDesc input, int first_column, Oid owner);
extern MemoryContext expander_begin(Expander *expander, TupleTableSlot *row);
extern bool expander_next(Expander *expander);
extern void expander_give_nulls(Expander *expander);
extern void expander_end(Expander *expander);

#endif /* SC_TRACK_EXPAND_H */
