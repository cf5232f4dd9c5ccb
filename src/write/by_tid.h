/*
 * by_tid.h
 *		Running a kept statement that inserts rows, or changes them by TID.
 */
#ifndef SC_BY_TID_H
#define SC_BY_TID_H

#include "executor/spi.h"

#define EQUALS "OPERATOR(pg_catalog.=)"

extern void prepare_by_tid(SPIPlanPtr *plan, Oid relid, const char *sql, int nargs,
						   Oid *types);
extern uint64 execute_by_tid(SPIPlanPtr plan, Oid relid, Datum *values,
							 const char *nulls, bool fire_triggers, bool is_plain);
extern Datum tid_array(List *tids);

#endif /* SC_BY_TID_H */
