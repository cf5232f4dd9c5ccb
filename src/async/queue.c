/*
 * queue.c
 *		Committed increments that wait in shared memory.
 *
 * The memory is a hash table in stripes.  A backend always uses the same
 * stripe, whatever the key, so a hot key is spread over them as it is over
 * buckets.  The queues of all databases share the stripes.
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
 * The chains are our own.  dshash raises an error when the memory is full, where a
 * commit must fall back.  dynahash has entries of one size, so the memory would have to be
 * divided between entries and keys before anyone knows how long the keys are.
 *
 * Locking rules: a stripe's lock covers its hash chains, its lane of each queue and
 * their keys.  Only a queue's worker changes a taken delta or frees a key, so it
 * reads those, and the key's text, without the lock.  So may the holder of a
 * reservation keep a pointer.  Nobody holds two stripes' locks at once.
 */
#include "postgres.h"

#include "access/xact.h"
#include "storage/proc.h"
#include "utils/timestamp.h"

#include "async/memory.h"

static inline int
my_stripe(void)
{
	return (int) ((MyProc - ProcGlobal->allProcs) % NUM_STRIPES);
}

static inline slist_head *
chain_of(int stripe, uint64 hash)
{
	return &queue_memory.chains[(Size) stripe * queue_memory.chains_per_stripe +
								(hash & (queue_memory.chains_per_stripe - 1))];
}

/* NULL if the memory is full */
static QueuedKey *
find_or_add_key(Queue *queue, int stripe, const Increment *increment)
{
	slist_head *chain = chain_of(stripe, increment->hash);
	int queue_number = (int) (queue - queue_memory.queues);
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

	allocated = dsa_allocate_extended(queue_memory.keys, sizeof(QueuedKey) + size,
									  DSA_ALLOC_NO_OOM);
	if (!DsaPointerIsValid(allocated))
		return NULL;
	key = dsa_get_address(queue_memory.keys, allocated);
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

List *
queues_with_keys(void)
{
	List *queues = NIL;

	for (int i = 0; i < queue_memory.nqueues; i++)
		if (queue_size(&queue_memory.queues[i]) > 0)
			queues = lappend(queues, &queue_memory.queues[i]);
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
 * range of bigint.  False if the queue, which is only a guess, is not open for this
 * view.  The caller must resolve the reservations, even after an error here.
 */
bool
queue_reserve(Queue *queue, Oid view, Increment *increments, int count)
{
	int stripe = my_stripe();
	bool open;

	if (queue == NULL)
		return false;
	attach_keys();

	LWLockAcquire(stripe_lock(stripe), LW_EXCLUSIVE);
	open = queue->lanes[stripe].open && queue_serves(queue, view);
	for (int i = 0; open && i < count; i++)
	{
		QueuedKey *key = find_or_add_key(queue, stripe, &increments[i]);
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
		Assert(key->stripe == stripe && key->reservations > 0 &&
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

/* Starts or stops taking reservations.  Those that have been made stay. */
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
			dsa_free(queue_memory.keys,
					 slist_container(QueuedKey, in_chain, iter.cur)->self);
	}
}
