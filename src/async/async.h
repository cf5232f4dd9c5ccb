/*
 * async.h
 *		sc_increment_async: increments that a background worker writes.
 *
 * call.c checks an increment, and batch.c keeps it until its transaction
 * commits.  It then waits in shared memory (queue.c) for the database's worker
 * (worker.c), which gives it to the write path (drain.c).  An increment that
 * cannot go that way is given to the write path by its own transaction.
 */
#ifndef SC_ASYNC_H
#define SC_ASYNC_H

#include "async/queue.h"

typedef enum DrainResult
{
	DRAIN_DONE,
	DRAIN_LOCKED, /* the counter is locked against writers */
	DRAIN_FAILED  /* the error is in the log */
} DrainResult;

/* call.c */
extern void async_init(void);

/* batch.c */
extern bool batch_add(Oid view, const text *key, int64 amount);
extern void batch_before_commit(bool preparing);
extern void batch_at_xact_end(bool committed);
extern void batch_at_subxact_end(bool committed, SubTransactionId subxact,
								 SubTransactionId parent);

/* worker.c */
extern void worker_init(void);
extern bool worker_register(int queue_number, TimestampTz launched_at);
extern PGDLLEXPORT void sc_async_worker(Datum queue_number);

/* drain.c */
extern void drain_init(void);
extern void drain_at_xact_end(bool committed);
extern DrainResult drain(Queue *queue);
extern void abandon(Queue *queue, const char *reason);

#endif /* SC_ASYNC_H */
