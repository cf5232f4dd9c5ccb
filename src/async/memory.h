/*
 * memory.h
 *		The queues' shared memory, for the files that take its locks.
 */
#ifndef SC_ASYNC_MEMORY_H
#define SC_ASYNC_MEMORY_H

#include "miscadmin.h"
#include "storage/lwlock.h"

#include "async/async.h"

/* This process's map of it */
typedef struct QueueMemory
{
	LWLockPadded *locks; /* of the stripes, then of the directory */
	Queue *queues;
	slist_head *chains;
	void *area;
	dsa_area *keys; /* in that area; NULL until attach_keys */
	int nqueues;
	uint32 chains_per_stripe; /* a power of two */
} QueueMemory;

extern QueueMemory queue_memory;

#define stripe_lock(stripe) (&queue_memory.locks[stripe].lock)
#define directory_lock() (&queue_memory.locks[NUM_STRIPES].lock)

extern void attach_keys(void);

static inline bool
queue_serves(const Queue *queue, Oid view)
{
	return queue->database == MyDatabaseId && queue->view == view;
}

#endif /* SC_ASYNC_MEMORY_H */
