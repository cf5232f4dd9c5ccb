/*
 * background.h
 *		What the extension's background workers have in common.
 */
#ifndef SC_BACKGROUND_H
#define SC_BACKGROUND_H

#include "postmaster/bgworker.h"

/* Commands that need a database to themselves wait five seconds for it. */
#define WORKER_POLL_MS 100
#define WORKER_IDLE_MS 5000

extern BackgroundWorker describe_worker(const char *name, const char *function,
										Datum argument);
extern void worker_connect(Oid database);
extern void follow_database_owner(void);
extern bool database_is_wanted(void);
extern void worker_nap(long milliseconds);
extern ErrorData *worker_try_job(void (*job)(void *), void *argument);

#endif /* SC_BACKGROUND_H */
