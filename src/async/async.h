/*
 * async.h
 *		sc_increment_async: increments that a background worker writes.
 *
 * call.c checks an increment, and batch.c keeps it until its transaction
 * commits.  It then waits in shared memory (queue.c) for the database's worker
 * (worker.c), which gives it to the write path (drain.c).  An increment that
 * cannot go that way is given to the write path by its own transaction.  What
 * still waits at a shutdown is kept in a file (saved.c).
 */
#ifndef SC_ASYNC_H
#define SC_ASYNC_H

#include "async/queue.h"

#define RETRY_AFTER_ERROR_MS 1000

/* From the best to the worst */
typedef enum DrainResult
{
	DRAIN_DONE,
	DRAIN_PARTLY, /* all but some keys that fail, and are kept */
	DRAIN_LOCKED, /* the counter is locked against writers */
	DRAIN_FAILED  /* it takes no key; the error is in the log */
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
extern PGDLLEXPORT void sc_async_worker(Datum queue_number);

/* drain.c */
extern bool has_passed(TimestampTz since, int milliseconds);
extern void drain_init(void);
extern void drain_at_xact_end(bool committed);
extern DrainResult drain(Queue *queue);
extern void abandon_queue(Queue *queue, const char *reason);

/* saved.c */
extern void register_workers_for_saved_queues(void);
extern void load_saved_queues(void);

#endif /* SC_ASYNC_H */
