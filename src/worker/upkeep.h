/*
 * upkeep.h
 *		Compacting and mending counters without being asked.
 *
 * Transactions say that there is work (requests.c), and one background worker for
 * each database does it (worker.c).  No result depends on it.
 */
#ifndef SC_UPKEEP_H
#define SC_UPKEEP_H

#include "fmgr.h"

/* Why the worker last failed to mend a counter */
typedef struct MendFailure
{
	int sqlerrcode;
	char message[200]; /* it can quote a row, so show it only to the counter's owner */
} MendFailure;

/* As in a restore.  sc_health finds that out for itself. */
static inline bool
lacks_a_part(int sqlerrcode)
{
	return sqlerrcode == ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE ||
		   sqlerrcode == ERRCODE_WRONG_OBJECT_TYPE;
}

/* requests.c */
extern void upkeep_init(void);
extern void upkeep_before_commit(void);
extern void request_mending(void);

/* failures.c */
extern bool find_mend_failure(Oid view, MendFailure *failure);
extern void forget_mend_failure(Oid view);

/* worker.c */
extern void upkeep_give_way(void);
extern PGDLLEXPORT void sc_upkeep_worker(Datum database);

#endif /* SC_UPKEEP_H */
