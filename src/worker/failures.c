/*
 * failures.c
 *		The counters that the upkeep worker could not mend: why, and when to try again.
 *
 * The list is in shared memory, since the worker comes and goes and sc_health reads it.
 * One spinlock covers it.  A failure that is forgotten, at a restart or for want of room,
 * only has its counter tried again sooner.
 */
#include "postgres.h"

#include "mb/pg_wchar.h"
#include "miscadmin.h"
#include "storage/spin.h"

#include "support/clock.h"
#include "support/shared_memory.h"
#include "table/table.h"
#include "worker/chores.h"
#include "worker/upkeep.h"

#define MAX_FAILURES 256

/* After an attempt that took long, the pause is at least this many times as long. */
#define PAUSE_FACTOR 10

typedef struct Entry
{
	Oid database;
	Oid view;
	int64 failed_at; /* 0 if the entry is free */
	int64 pause;
	MendFailure failure;
} Entry;

typedef struct Failures
{
	slock_t mutex;
	Entry entries[MAX_FAILURES];
} Failures;

static Failures *shared;

static void
set_up_failures(void *memory)
{
	memset(memory, 0, sizeof(Failures));
	SpinLockInit(&((Failures *) memory)->mutex);
}

/* If this is true, the caller holds the lock. */
static bool
lock_failures(void)
{
	static SharedMemory memory = {"sharded_counter upkeep failures", set_up_failures};

	if ((shared = attach_shared_memory(&memory, sizeof(Failures))) == NULL)
		return false;
	SpinLockAcquire(&shared->mutex);
	return true;
}

static inline bool
is_entry_of(const Entry *entry, Oid view)
{
	return entry->view == view && entry->database == MyDatabaseId;
}

/* The view's own entry, or else the oldest */
static Entry *
entry_for(Oid view)
{
	Entry *oldest = shared->entries;

	for (Entry *entry = shared->entries; entry < shared->entries + MAX_FAILURES;
		 entry++)
		if (is_entry_of(entry, view))
			return entry;
		else if (entry->failed_at < oldest->failed_at)
			oldest = entry;
	return oldest;
}

/* All zeroes if there is none */
static Entry
copy_of_entry(Oid view)
{
	Entry copy = {0};
	const Entry *entry;

	if (!lock_failures())
		return copy;
	if (is_entry_of(entry = entry_for(view), view))
		copy = *entry;
	SpinLockRelease(&shared->mutex);
	return copy;
}

bool
find_mend_failure(Oid view, MendFailure *failure)
{
	Entry entry = copy_of_entry(view);

	*failure = entry.failure;
	return entry.failed_at != 0;
}

/* 0 unless the last attempt failed */
int64
mend_retry_time(Oid view)
{
	Entry entry = copy_of_entry(view);

	return entry.failed_at + entry.pause;
}

/* Each failure in a row doubles the pause. */
void
note_mend_failure(Oid view, const ErrorData *error, int64 began)
{
	Entry entry = {MyDatabaseId, view, monotonic_time()};
	int length = pg_mbcliplen(error->message, (int) strlen(error->message),
							  sizeof(entry.failure.message) - 1);

	entry.pause = Min(2 * copy_of_entry(view).pause, MAX_WAIT_USECS);
	entry.pause =
		Max(entry.pause, RETRY_USECS + PAUSE_FACTOR * (entry.failed_at - began));
	entry.failure.sqlerrcode = error->sqlerrcode;
	memcpy(entry.failure.message, error->message, length);
	if (!lock_failures())
		return;
	*entry_for(view) = entry;
	SpinLockRelease(&shared->mutex);
}

void
forget_mend_failure(Oid view)
{
	Entry *entry;

	if (!lock_failures())
		return;
	if (is_entry_of(entry = entry_for(view), view))
		*entry = (Entry){0};
	SpinLockRelease(&shared->mutex);
}
