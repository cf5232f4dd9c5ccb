/*
 * monitor.h
 *		What sc_status and sc_health say of a counter.
 */
#ifndef SC_MONITOR_H
#define SC_MONITOR_H

#include "table/table.h"

/* A counter's row in sc_health */
typedef struct Diagnosis
{
	const char *state;
	Oid source;
	const char *problem; /* NULL if it is sound */
	const char *remedy;	 /* NULL if no one statement would do */
} Diagnosis;

/* The states that sc_status shows for every kind */
#define STATE_READY "ready"
#define STATE_BROKEN "broken"
#define STATE_LOCKED "locked"

/* alterations.c */
extern void diagnose_alterations(const CounterTable *root, Diagnosis *diagnosis);

/* diagnosis.c */
extern void note_problem(Diagnosis *diagnosis, const char *state, const char *problem,
						 const char *remedy);
extern char *call_sql(const char *verb, const char *function, Oid view);

/* health.c */
extern bool may_see_health(Oid view);
extern Diagnosis diagnose(Oid view, bool for_health);

/* slowdowns.c */
extern void diagnose_upkeep(const CounterTable *root, List *leaves,
							Diagnosis *diagnosis);

#endif /* SC_MONITOR_H */
