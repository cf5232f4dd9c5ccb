/*
 * chores.h
 *		What the upkeep worker takes from shared memory, and reports back.
 *
 * Times are monotonic_time's, and 0 for never.
 */
#ifndef SC_CHORES_H
#define SC_CHORES_H

#include "write/changes.h"

/* The least time after which a chore that gave way, or failed, is tried again */
#define RETRY_USECS INT64CONST(2000000)

/* The worker does not stay for a chore that is further off. */
#define MAX_WAIT_USECS INT64CONST(600000000)

/* What is due */
typedef struct Chores
{
	bool settle; /* the keys that slow an index on totals down */

	bool sweep; /* the tables whose rows lapse */

	bool tidy; /* the tables that writers have left spare rows in */
	LeafSet leaves;
	TransactionId idle_before;

	bool mend; /* the counters whose kinds say that they need it */
} Chores;

/* requests.c */
extern bool upkeep_take_post(Oid database);
extern bool upkeep_take_chores(Chores *chores);
extern void upkeep_note_settled(int64 began);
extern void upkeep_note_sweep(int64 began, bool finished);
extern void upkeep_note_tidied(int64 usecs_wasted, const LeafSet *unfinished);
extern void upkeep_note_mended(int64 began, int64 retry_at);

/* failures.c */
extern int64 mend_retry_time(Oid view);
extern void note_mend_failure(Oid view, const ErrorData *error, int64 began);

#endif /* SC_CHORES_H */
