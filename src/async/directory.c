/*
 * directory.c
 *		Which queue and which worker serve a database, and how they have fared.
 *
 * Locking rules: the directory lock covers all of a queue but its lanes.  A queue changes
 * its database and view only while it has no worker, and so no open lane.  Nobody holds
 * this lock and a stripe's at once.
 */
#include "postgres.h"

#include "access/xact.h"
#include "lib/qunique.h"
#include "utils/timestamp.h"

#include "async/memory.h"
#include "worker/background.h"

/* The caller holds the directory lock. */
static Queue *
find_queue(Oid view)
{
	Assert(LWLockHeldByMe(directory_lock()));
	for (int i = 0; i < queue_memory.nqueues; i++)
		if (queue_serves(&queue_memory.queues[i], view))
			return &queue_memory.queues[i];
	return NULL;
}

/* Takes over the longest idle queue if need be.  The caller holds the directory lock. */
static Queue *
find_or_assign_queue(Oid view)
{
	Queue *queue = find_queue(view);

	if (queue == NULL)
	{
		for (Queue *other = queue_memory.queues;
			 other < queue_memory.queues + queue_memory.nqueues; other++)
			if (other->launched_at == 0 &&
				(queue == NULL || other->used_at < queue->used_at))
				queue = other;
		Assert(queue != NULL); /* there are more queues than workers */
		for (int stripe = 0; stripe < NUM_STRIPES; stripe++)
			Assert(!queue->lanes[stripe].open && queue->lanes[stripe].nkeys == 0);
		queue->database = MyDatabaseId;
		queue->view = view;
		queue->flushed_at = 0;
		queue->fallbacks = queue->errors = 0;
	}
	queue->used_at = GetCurrentTransactionStartTimestamp();
	return queue;
}

static BackgroundWorker
worker_for_queue(int queue_number, TimestampTz launched_at)
{
	BackgroundWorker worker = describe_worker(
		"sharded_counter worker", "sc_async_worker", Int32GetDatum(queue_number));

	worker.bgw_restart_time = 1;
	memcpy(worker.bgw_extra, &launched_at, sizeof(launched_at));
	return worker;
}

/* While the library is being preloaded */
void
worker_register_at_start(int queue_number, TimestampTz launched_at)
{
	BackgroundWorker worker = worker_for_queue(queue_number, launched_at);

	Assert(process_shared_preload_libraries_in_progress);
	RegisterBackgroundWorker(&worker);
}

/* Finds the view's queue.  Returns when its worker was launched, or 0 if none can be had. */
TimestampTz
queue_request_worker(Oid view, Queue **found)
{
	TimestampTz now = GetCurrentTimestamp();
	TimestampTz launched_at;
	Queue *queue;

	LWLockAcquire(directory_lock(), LW_EXCLUSIVE);
	queue = *found = find_or_assign_queue(view);
	if (queue->launched_at == 0)
	{
		BackgroundWorker worker =
			worker_for_queue((int) (queue - queue_memory.queues), now);

		if (RegisterDynamicBackgroundWorker(&worker, NULL))
		{
			queue->launched_at = now;
			queue->failed_to_connect = false;
		}
	}
	launched_at = queue->launched_at;
	LWLockRelease(directory_lock());
	return launched_at;
}

/* NULL if the worker was launched before a crash, and its queue is gone. */
Queue *
queue_attach(int number, TimestampTz launched_at)
{
	Queue *queue = &queue_memory.queues[number];

	attach_keys();
	LWLockAcquire(directory_lock(), LW_SHARED);
	if (queue->launched_at != launched_at)
		queue = NULL;
	LWLockRelease(directory_lock());
	return queue;
}

/* The queue is closed and empty.  The caller must not touch it again. */
void
queue_detach(Queue *queue)
{
	LWLockAcquire(directory_lock(), LW_EXCLUSIVE);
	Assert(queue->launched_at != 0);
	queue->launched_at = 0;
	queue->used_at = GetCurrentTimestamp();
	LWLockRelease(directory_lock());
}

void
queue_note_fallbacks(Oid view, int64 calls)
{
	LWLockAcquire(directory_lock(), LW_EXCLUSIVE);
	find_or_assign_queue(view)->fallbacks += calls;
	LWLockRelease(directory_lock());
}

void
queue_note_flush(Queue *queue)
{
	LWLockAcquire(directory_lock(), LW_EXCLUSIVE);
	queue->flushed_at = GetCurrentTimestamp();
	LWLockRelease(directory_lock());
}

void
queue_note_error(Queue *queue)
{
	LWLockAcquire(directory_lock(), LW_EXCLUSIVE);
	queue->errors++;
	LWLockRelease(directory_lock());
}

static int
compare_hashes(const void *a, const void *b)
{
	uint64 left = *(const uint64 *) a;
	uint64 right = *(const uint64 *) b;

	return (left > right) - (left < right);
}

/* A key may be in several stripes, so keys are counted by their 64-bit hashes. */
static void
survey_keys(Queue *queue, Oid view, QueueStatus *status)
{
	uint64 *hashes = palloc(0);
	Size count = 0;

	Assert(!LWLockHeldByMe(directory_lock()));
	for (int stripe = 0; stripe < NUM_STRIPES; stripe++)
	{
		Lane *lane = &queue->lanes[stripe];
		slist_iter iter;

		LWLockAcquire(stripe_lock(stripe), LW_SHARED);
		hashes = repalloc(hashes, sizeof(uint64) * (count + lane->nkeys));
		slist_foreach(iter, &lane->keys)
		{
			QueuedKey *key = slist_container(QueuedKey, in_lane, iter.cur);
			TimestampTz since =
				key->taken.since != 0 ? key->taken.since : key->waiting.since;

			/* The queue may have passed to another database since it was found. */
			if (since == 0 || !queue_serves(queue, view))
				continue;
			hashes[count++] = key->hash;
			if (status->oldest == 0 || since < status->oldest)
				status->oldest = since;
		}
		LWLockRelease(stripe_lock(stripe));
	}
	qsort(hashes, count, sizeof(uint64), compare_hashes);
	status->pending_keys =
		(int64) qunique(hashes, count, sizeof(uint64), compare_hashes);
	pfree(hashes);
}

/* What sc_async_status shows */
QueueStatus
queue_status(Oid view)
{
	QueueStatus status = {0};
	Queue *queue;

	LWLockAcquire(directory_lock(), LW_SHARED);
	queue = find_queue(view);
	LWLockRelease(directory_lock());
	if (queue == NULL)
		return status;

	/* Keys first: whoever sees one gone must also see the error that removed it. */
	survey_keys(queue, view, &status);
	LWLockAcquire(directory_lock(), LW_SHARED);
	if (queue_serves(queue, view))
	{
		status.flushed_at = queue->flushed_at;
		status.fallbacks = queue->fallbacks;
		status.errors = queue->errors;
	}
	LWLockRelease(directory_lock());
	return status;
}
