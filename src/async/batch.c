/*
 * batch.c
 *		This transaction's asynchronous increments.
 *
 * The batch has a fixed size.  Calls that do not fit are ordinary increments,
 * whose cost so large a transaction hardly notices.
 *
 * It is a stack with a hash index.  A call merges into its key's newest
 * increment if that would be rolled back with it, and pushes another if not.
 * So the increments of a subtransaction are always the top of the stack.
 *
 * Before the commit each increment is either reserved in shared memory or
 * handed to the write path.  Nothing is published until the commit is a fact.
 */
#include "postgres.h"

#include "access/xact.h"
#include "common/int.h"
#include "miscadmin.h"
#include "storage/latch.h"
#include "utils/timestamp.h"
#include "utils/wait_event.h"

#include "async/async.h"
#include "named/named.h"
#include "write/write.h"

#define MAX_INCREMENTS 1024
#define KEY_SPACE (64 * 1024)
#define NUM_CHAINS 1024

/* How long after its launch a worker is worth waiting for */
#define WORKER_START_MS 1000

/* What only this backend knows about an increment */
typedef struct Origin
{
	int64 calls;
	SubTransactionId subxact;
	int older; /* the next in its chain */
} Origin;

/* Chains hold positions counted from 1, so that 0 ends one. */
static int chains[NUM_CHAINS];
static Increment increments[MAX_INCREMENTS];
static Origin origins[MAX_INCREMENTS];
static int count;
static int32 key_space[KEY_SPACE / sizeof(int32)];
static Size key_bytes;

static Oid batch_view;
static int64 fallbacks;
static bool committing;

static inline text *
next_key(void)
{
	return (text *) ((char *) key_space + key_bytes);
}

/* Merges or pushes an increment whose key is at next_key().  False if the stack is full. */
static bool
put(uint64 hash, int64 amount, int64 calls, SubTransactionId subxact)
{
	const text *key = next_key();
	int *chain = &chains[hash % NUM_CHAINS];

	/* Anything with a later number is of a subtransaction that has committed into ours. */
	for (int i = *chain - 1; i >= 0 && origins[i].subxact >= subxact;
		 i = origins[i].older - 1)
	{
		Increment *other = &increments[i];
		int64 sum;

		if (other->hash == hash && VARSIZE(other->key) == VARSIZE(key) &&
			memcmp(other->key, key, VARSIZE(key)) == 0 &&
			!pg_add_s64_overflow(other->amount, amount, &sum))
		{
			other->amount = sum;
			origins[i].calls += calls;
			return true;
		}
	}

	Assert(count == 0 || origins[count - 1].subxact <= subxact);
	if (count == MAX_INCREMENTS)
		return false;
	increments[count] = (Increment){.key = key, .hash = hash, .amount = amount};
	origins[count] = (Origin){.subxact = subxact, .calls = calls, .older = *chain};
	*chain = ++count;
	key_bytes += INTALIGN(VARSIZE(key));
	return true;
}

/* Pops the increments of a subtransaction and its children, leaving them readable. */
static void
pop(SubTransactionId subxact)
{
	while (count > 0 && origins[count - 1].subxact >= subxact)
	{
		count--;
		chains[increments[count].hash % NUM_CHAINS] = origins[count].older;
		key_bytes -= INTALIGN(VARSIZE(increments[count].key));
	}
}

/* If this is false, the caller makes an ordinary increment. */
bool
batch_add(Oid view, const text *key, int64 amount)
{
	int length = (int) VARSIZE_ANY_EXHDR(key);

	if (count == 0)
		batch_view = view;
	if (!committing && view == batch_view && key_bytes + VARHDRSZ + length <= KEY_SPACE)
	{
		text *copy = next_key();

		SET_VARSIZE(copy, VARHDRSZ + length);
		memcpy(VARDATA(copy), VARDATA_ANY(key), length);
		if (put(hash_of_key(copy), amount, 1, GetCurrentSubTransactionId()))
			return true;
	}
	fallbacks++;
	return false;
}

/* Drops the subtransaction's increments, or merges them into its parent's. */
void
batch_at_subxact_end(bool committed, SubTransactionId subxact, SubTransactionId parent)
{
	int end = count;

	pop(subxact);
	if (!committed)
		return;

	/* Each goes back no higher than it was, so there is room. */
	for (int i = count; i < end; i++)
	{
		memmove(next_key(), increments[i].key, VARSIZE(increments[i].key));
		(void) put(increments[i].hash, increments[i].amount, origins[i].calls, parent);
	}
}

/* Reserves what can be reserved, starting a worker if there is none. */
static void
reserve(void)
{
	static Queue *queue;
	TimestampTz first_launch = 0;

	Assert(committing && count > 0);
	while (!queue_reserve(queue, batch_view, increments, count))
	{
		TimestampTz launched_at = queue_request_worker(batch_view, &queue);
		TimestampTz now;

		if (launched_at == 0 || queue_reserve(queue, batch_view, increments, count))
			return;
		if (first_launch == 0)
			first_launch = launched_at;
		now = GetCurrentTimestamp();
		if (now < first_launch ||
			TimestampDifferenceExceeds(first_launch, now, WORKER_START_MS))
			return;
		(void) WaitLatch(MyLatch, WL_LATCH_SET | WL_TIMEOUT | WL_EXIT_ON_PM_DEATH, 1,
						 PG_WAIT_EXTENSION);
		ResetLatch(MyLatch);
		CHECK_FOR_INTERRUPTS();
	}
}

/* Privileges were checked at the call, perhaps for another role than the present one. */
static void
collect_unreserved(void)
{
	CounterTable *table = NULL;

	for (int i = 0; i < count; i++)
	{
		NullableDatum row[NAMED_COLUMNS];

		if (increments[i].reservation != NULL)
			continue;
		if (table == NULL && (table = builtin_reopen(&named_counters, batch_view,
													 RowExclusiveLock)) == NULL)
			return; /* they go with the dropped extension */

		named_row(row, PointerGetDatum(increments[i].key), increments[i].amount,
				  GetCurrentTransactionStartTimestamp());
		collect(table, row);
		fallbacks += origins[i].calls;
	}
}

/*
 * A fallback may run a user's function, in a CHECK constraint.  The write runs
 * that again, and so is the one to report that cursors may have been opened.
 */
void
batch_before_commit(bool preparing)
{
	committing = true;
	if (count > 0 && !preparing)
		reserve();
	collect_unreserved();
	if (fallbacks > 0)
		queue_note_fallbacks(batch_view, fallbacks);
}

void
batch_at_xact_end(bool committed)
{
	if (count > 0)
		queue_resolve(increments, count, committed);
	pop(InvalidSubTransactionId);
	fallbacks = 0;
	committing = false;
}
