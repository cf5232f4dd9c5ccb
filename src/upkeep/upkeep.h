/*
 * upkeep.h
 *		Compacting without being asked.
 *
 * Transactions say that there is work (requests.c), and one background worker for
 * each database does it (worker.c).  No result depends on it.
 */
#ifndef SC_UPKEEP_H
#define SC_UPKEEP_H

#include "fmgr.h"

#include "write/changes.h"

/* What the worker is to do next */
typedef enum Chore
{
	CHORE_SETTLE,
	CHORE_COMPACT,
	CHORE_SWEEP, /* compact the tables whose rows lapse */
	CHORE_WAIT,
	CHORE_LEAVE
} Chore;

/* requests.c */
extern void upkeep_init(void);
extern void upkeep_before_commit(void);
extern bool upkeep_take_post(Oid database);
extern Chore upkeep_next_chore(void);
extern void upkeep_note_done(Chore chore, int64 began);
extern void upkeep_note_sweep(int64 began, bool finished);

/* worker.c */
extern PGDLLEXPORT void sc_upkeep_worker(Datum database);

#endif /* SC_UPKEEP_H */
