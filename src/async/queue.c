/*
 * queue.c
 *		Committed increments that wait in shared memory.
 *
 * The memory is a hash table in stripes.  A backend always uses the same
 * stripe, whatever the key, so a hot key is spread over them as it is over
 * buckets.  The queues of all databases share the stripes and one fixed area.
 *
 * A transaction reserves its keys before it commits, when it can still fail
 * or fall back, and adds its amounts afterwards, when it can do neither.  Only
 * an open lane takes reservations, and a lane is open only while a connected
 * worker answers for it.  That worker does not leave a reservation behind.
 *
 * The worker moves a key's waiting delta to "taken", and clears that when its
 * own transaction has committed.  So an error or a successor finds exactly
 * what was not written.  A crash empties the memory, and repeats nothing.
 *
 * Locking rules:
 *
 * A stripe's lock covers its hash chains, its lane of each queue and their
 * keys.  Only a queue's worker changes a taken delta or frees a key, so it
 * reads those, and the key's text, without the lock.  So may the holder of a
 * reservation keep a pointer.
 *
 * The directory lock covers the other fields of the queues.  A queue changes
 * its database and view only while it has no worker, and so no open lane.
 *
 * Nobody holds two of these locks at once.
 */
#include "postgres.h"

#include "access/xact.h"
#include "lib/qunique.h"
#include "miscadmin.h"
#include "port/pg_bitutils.h"
#include "storage/ipc.h"
#include "storage/lwlock.h"
#include "storage/proc.h"
#include "storage/shmem.h"
#include "utils/guc.h"
#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "async/async.h"

#define SHARED_NAME "sharded_counter"

/* Queues beyond one for each possible worker, which keep idle databases' figures */
#define SPARE_QUEUES 64

/* About two short keys */
#define BYTES_PER_CHAIN 256

typedef struct Directory
{
	LWLockPadded *locks; /* of the stripes, then its own */
	Queue queues[FLEXIBLE_ARRAY_MEMBER];
} Directory;

/* This process's map of the shared memory */
typedef struct Shared
{
	LWLockPadded *locks;
	Queue *queues;
	slist_head *chains;
	void *area;
	int nqueues;
	uint32 chains_per_stripe; /* a power of two */
} Shared;

static int async_memory = 16 * 1024;

static shmem_request_hook_type next_request_hook;
static shmem_startup_hook_type next_startup_hook;

static Shared shared;
static dsa_area *area;
static Queue *last_queue; /* a guess, to be checked under a lock */

#define stripe_lock(stripe) (&shared.locks[stripe].lock)
#define directory_lock() (&shared.locks[NUM_STRIPES].lock)

/* Returns the size of the shared memory, and points into it if it is given. */
static Size
lay_out(char *base)
{
	Size memory = (Size) async_memory * 1024;
	Size chains_at;
	Size area_at;

	shared.nqueues = max_worker_processes + SPARE_QUEUES;
	shared.chains_per_stripe =
		pg_prevpower2_32((uint32) (memory / NUM_STRIPES / BYTES_PER_CHAIN));
	chains_at = MAXALIGN(sizeof(Directory) + shared.nqueues * sizeof(Queue));
	area_at = chains_at + sizeof(slist_head) * NUM_STRIPES * shared.chains_per_stripe;
	if (base != NULL)
	{
		shared.queues = ((Directory *) base)->queues;
		shared.chains = (slist_head *) (base + chains_at);
		shared.area = base + area_at;
	}
	return area_at + memory;
}

static void
request_memory(void)
{
	if (next_request_hook != NULL)
		next_request_hook();
	RequestAddinShmemSpace(lay_out(NULL));
	RequestNamedLWLockTranche(SHARED_NAME, NUM_STRIPES + 1);
}

static void
set_up_memory(void)
{
	Size memory = (Size) async_memory * 1024;
	Directory *directory;
	bool found;

	if (next_startup_hook != NULL)
		next_startup_hook();

	LWLockAcquire(AddinShmemInitLock, LW_EXCLUSIVE);
	directory = ShmemInitStruct(SHARED_NAME, lay_out(NULL), &found);
	lay_out((char *) directory);
	if (!found)
	{
		memset(directory, 0, (char *) shared.area - (char *) directory);
		directory->locks = GetNamedLWLockTranche(SHARED_NAME);
		area = dsa_create_in_place(shared.area, memory, directory->locks->lock.tranche,
								   NULL);
		dsa_pin(area);
		/* It never grows, so its addresses are the same in every process. */
		dsa_set_size_limit(area, memory);
	}
	shared.locks = directory->locks;
	LWLockRelease(AddinShmemInitLock);

	if (!found)
	{
		load_saved_queues();
		dsa_detach(area);
		area = NULL;
	}
}

/* Only while the library is being preloaded */
void
queue_init(void)
{
	DefineCustomIntVariable(
		"sharded_counter.async_memory",
		"Sets the shared memory for asynchronous increments that are not yet written.",
		NULL, &async_memory, 16 * 1024, 1024, 1024 * 1024, PGC_POSTMASTER, GUC_UNIT_KB,
		NULL, NULL, NULL);
	next_request_hook = shmem_request_hook;
	shmem_request_hook = request_memory;
	next_startup_hook = shmem_startup_hook;
	shmem_startup_hook = set_up_memory;
}

bool
queues_exist(void)
{
	return shared.queues != NULL;
}

static void
attach_area(void)
{
	MemoryContext caller;

	if (likely(area != NULL))
		return;
	caller = MemoryContextSwitchTo(TopMemoryContext);
	area = dsa_attach_in_place(shared.area, NULL);
	dsa_pin_mapping(area);
	on_shmem_exit(dsa_on_shmem_exit_release_in_place, PointerGetDatum(shared.area));
	MemoryContextSwitchTo(caller);
}

static inline bool
queue_serves(const Queue *queue, Oid view)
{
	return queue->database == MyDatabaseId && queue->view == view;
}

/* The caller holds the directory lock. */
static Queue *
find_queue(Oid view)
{
	Assert(LWLockHeldByMe(directory_lock()));
	for (int i = 0; i < shared.nqueues; i++)
		if (queue_serves(&shared.queues[i], view))
			return &shared.queues[i];
	return NULL;
}

/* Takes over the longest idle queue if need be.  The caller holds the directory lock. */
static Queue *
find_or_assign_queue(Oid view)
{
	Queue *queue = find_queue(view);

	if (queue == NULL)
	{
		for (Queue *other = shared.queues; other < shared.queues + shared.nqueues;
			 other++)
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

/* Returns when the queue's worker was launched, or 0 if none can be had. */
TimestampTz
queue_request_worker(Oid view)
{
	TimestampTz now = GetCurrentTimestamp();
	TimestampTz launched_at;

	LWLockAcquire(directory_lock(), LW_EXCLUSIVE);
	last_queue = find_or_assign_queue(view);
	if (last_queue->launched_at == 0 &&
		worker_register((int) (last_queue - shared.queues), now))
	{
		last_queue->launched_at = now;
		last_queue->failed_to_connect = false;
	}
	launched_at = last_queue->launched_at;
	LWLockRelease(directory_lock());
	return launched_at;
}

void
queue_note_fallbacks(Oid view, int64 calls)
{
	LWLockAcquire(directory_lock(), LW_EXCLUSIVE);
	find_or_assign_queue(view)->fallbacks += calls;
	LWLockRelease(directory_lock());
}

static inline int
my_stripe(void)
{
	return (int) ((MyProc - ProcGlobal->allProcs) % NUM_STRIPES);
}

static inline slist_head *
chain_of(int stripe, uint64 hash)
{
	return &shared.chains[(Size) stripe * shared.chains_per_stripe +
						  (hash & (shared.chains_per_stripe - 1))];
}

/* NULL if the memory is full */
static QueuedKey *
find_or_add_key(Queue *queue, int stripe, const Increment *increment)
{
	slist_head *chain = chain_of(stripe, increment->hash);
	int queue_number = (int) (queue - shared.queues);
	Size size = VARSIZE(increment->key);
	dsa_pointer allocated;
	QueuedKey *key;
	slist_iter iter;

	Assert(LWLockHeldByMeInMode(stripe_lock(stripe), LW_EXCLUSIVE));
	Assert(!LWLockHeldByMe(directory_lock()));
	slist_foreach(iter, chain)
	{
		key = slist_container(QueuedKey, in_chain, iter.cur);
		if (key->hash == increment->hash && key->queue_number == queue_number &&
			VARSIZE(key->key) == size && memcmp(key->key, increment->key, size) == 0)
			return key;
	}

	allocated = dsa_allocate_extended(area, sizeof(QueuedKey) + size, DSA_ALLOC_NO_OOM);
	if (!DsaPointerIsValid(allocated))
		return NULL;
	key = dsa_get_address(area, allocated);
	*key = (QueuedKey){.self = allocated,
					   .hash = increment->hash,
					   .queue_number = queue_number,
					   .stripe = (int16) stripe};
	memcpy(key->key, increment->key, size);
	slist_push_head(chain, &key->in_chain);
	slist_push_head(&queue->lanes[stripe].keys, &key->in_lane);
	queue->lanes[stripe].nkeys++;
	return key;
}

Queue *
queue_by_number(int number)
{
	Assert(number >= 0 && number < shared.nqueues);
	return &shared.queues[number];
}

List *
queues_with_keys(void)
{
	List *queues = NIL;

	for (int i = 0; i < shared.nqueues; i++)
		if (queue_size(&shared.queues[i]) > 0)
			queues = lappend(queues, &shared.queues[i]);
	return queues;
}

/* NULL if the memory is full */
QueuedKey *
queue_restore_key(Queue *queue, int stripe, const text *key)
{
	QueuedKey *restored;

	LWLockAcquire(stripe_lock(stripe), LW_EXCLUSIVE);
	restored = find_or_add_key(queue, stripe, &(Increment){key, hash_of_key(key)});
	LWLockRelease(stripe_lock(stripe));
	return restored;
}

static inline uint64
magnitude(int64 amount)
{
	return amount < 0 ? -(uint64) amount : (uint64) amount;
}

/*
 * Gives a reservation to each increment that has room, in memory and in the
 * range of bigint.  False if the queue is not open.  The caller must resolve
 * the reservations, even after an error here.
 */
bool
queue_reserve(Oid view, Increment *increments, int count)
{
	int stripe = my_stripe();
	bool open;

	if (last_queue == NULL)
		return false;
	attach_area();

	LWLockAcquire(stripe_lock(stripe), LW_EXCLUSIVE);
	open = last_queue->lanes[stripe].open && queue_serves(last_queue, view);
	for (int i = 0; open && i < count; i++)
	{
		QueuedKey *key = find_or_add_key(last_queue, stripe, &increments[i]);
		uint64 needed = magnitude(increments[i].amount);

		if (key == NULL ||
			magnitude(key->waiting.amount) + key->reserved + needed > PG_INT64_MAX)
			continue;
		key->reserved += needed;
		key->reservations++;
		increments[i].reservation = key;
	}
	LWLockRelease(stripe_lock(stripe));
	return open;
}

/* Gives up the reservations, adding their amounts or not.  Cannot fail. */
void
queue_resolve(Increment *increments, int count, bool committed)
{
	TimestampTz began = GetCurrentTransactionStartTimestamp();
	int stripe = my_stripe();

	LWLockAcquire(stripe_lock(stripe), LW_EXCLUSIVE);
	for (int i = 0; i < count; i++)
	{
		QueuedKey *key = increments[i].reservation;

		if (key == NULL)
			continue;
		Assert(key->reservations > 0 &&
			   key->reserved >= magnitude(increments[i].amount));
		increments[i].reservation = NULL;
		key->reserved -= magnitude(increments[i].amount);
		key->reservations--;
		if (!committed)
			continue;
		if (key->waiting.since == 0)
			key->waiting.since = GetCurrentTimestamp();
		key->waiting.amount += increments[i].amount;
		key->waiting.last_seen = Max(key->waiting.last_seen, began);
	}
	LWLockRelease(stripe_lock(stripe));
}

/* NULL if the worker was launched before a crash, and its queue is gone. */
Queue *
queue_attach(int number, TimestampTz launched_at)
{
	Queue *queue = &shared.queues[number];

	attach_area();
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
	queue->launched_at = 0;
	queue->used_at = GetCurrentTimestamp();
	LWLockRelease(directory_lock());
}

void
queue_set_open(Queue *queue, bool open)
{
	for (int stripe = 0; stripe < NUM_STRIPES; stripe++)
	{
		LWLockAcquire(stripe_lock(stripe), LW_EXCLUSIVE);
		queue->lanes[stripe].open = open;
		LWLockRelease(stripe_lock(stripe));
	}
}

/* A key that is only reserved counts too. */
int
queue_size(Queue *queue)
{
	int size = 0;

	for (int stripe = 0; stripe < NUM_STRIPES; stripe++)
	{
		LWLockAcquire(stripe_lock(stripe), LW_SHARED);
		size += queue->lanes[stripe].nkeys;
		LWLockRelease(stripe_lock(stripe));
	}
	return size;
}

/* Returns the keys that now have a taken delta.  One left from before stays as it is. */
QueuedKey **
queue_take(Queue *queue, int *count)
{
	QueuedKey **keys = palloc(0);

	*count = 0;
	for (int stripe = 0; stripe < NUM_STRIPES; stripe++)
	{
		Lane *lane = &queue->lanes[stripe];
		slist_iter iter;

		LWLockAcquire(stripe_lock(stripe), LW_EXCLUSIVE);
		keys = repalloc(keys, sizeof(QueuedKey *) * (*count + lane->nkeys));
		slist_foreach(iter, &lane->keys)
		{
			QueuedKey *key = slist_container(QueuedKey, in_lane, iter.cur);

			if (key->taken.since == 0)
			{
				key->taken = key->waiting;
				key->waiting = (Delta){0};
			}
			if (key->taken.since != 0)
				keys[(*count)++] = key;
		}
		LWLockRelease(stripe_lock(stripe));
	}
	return keys;
}

/* Forgets the keys' taken deltas.  Cannot fail. */
void
queue_clear_taken(QueuedKey **keys, int count)
{
	for (int i = 0; i < count;)
	{
		int stripe = keys[i]->stripe;

		LWLockAcquire(stripe_lock(stripe), LW_EXCLUSIVE);
		for (; i < count && keys[i]->stripe == stripe; i++)
		{
			keys[i]->taken = (Delta){0};
			keys[i]->failures = 0;
		}
		LWLockRelease(stripe_lock(stripe));
	}
}

/* Frees the keys that hold nothing. */
void
queue_sweep(Queue *queue)
{
	for (int stripe = 0; stripe < NUM_STRIPES; stripe++)
	{
		Lane *lane = &queue->lanes[stripe];
		slist_head unused = SLIST_STATIC_INIT(unused);
		slist_mutable_iter iter;

		LWLockAcquire(stripe_lock(stripe), LW_EXCLUSIVE);
		slist_foreach_modify(iter, &lane->keys)
		{
			QueuedKey *key = slist_container(QueuedKey, in_lane, iter.cur);

			if (key->reservations > 0 || key->waiting.since != 0 ||
				key->taken.since != 0)
				continue;
			slist_delete(chain_of(stripe, key->hash), &key->in_chain);
			slist_delete_current(&iter);
			slist_push_head(&unused, &key->in_chain);
			lane->nkeys--;
		}
		LWLockRelease(stripe_lock(stripe));

		slist_foreach_modify(iter, &unused)
			dsa_free(area, slist_container(QueuedKey, in_chain, iter.cur)->self);
	}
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
