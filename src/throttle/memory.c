/*
 * memory.c
 *		The table of token buckets that all of a server's backends share.
 *
 * A key is known only by a seeded hash, which also picks the one set that may hold
 * it.  An entry whose bucket is full again is as good as none, so nothing is swept.
 *
 * When a set has no room, a bucket is evicted.  The set keeps the latest time at which
 * any of those is full, and so does their scope: their database and period.  A key that
 * is not known may have been evicted, so it is taken to be full at the earlier of the
 * two.  So a lack of memory, like two keys with one hash, only ever refuses more, and
 * a flood of keys in one scope does not refuse those of another.
 *
 * Locking rules: each set has a lightweight lock, under which the clock is read.  A time
 * from before the wait for it would count others' later calls as a debt.
 */
#include "postgres.h"

#include "common/hashfn.h"
#include "miscadmin.h"
#include "port/atomics.h"
#include "storage/dsm.h"
#include "storage/lwlock.h"
#include "utils/guc.h"
#include "utils/timestamp.h"

#include "support/shared_memory.h"
#include "table/table.h"
#include "throttle/throttle.h"

#define SHARED_NAME "sharded_counter throttle"

/* With this many, a set is 1 kB, and hardly any fills up before the table is half full. */
#define KEYS_PER_SET 41

/* An entry's hash starts with the number of its scope. */
#define SCOPE_BITS 10
#define HASH_BITS (64 - SCOPE_BITS)

typedef struct Set
{
	LWLock lock;
	TimestampTz evicted_until;
	int64 evictions;
	int64 early_refusals;
	uint64 hashes[KEYS_PER_SET];
	ExactTime full_at[KEYS_PER_SET];
} Set;

/* The sets are in a segment of their own, since its size follows a setting. */
typedef struct Directory
{
	LWLock lock;
	int tranche;
	dsm_handle segment;
	uint64 nsets;
	uint64 seed;
	pg_atomic_uint64 evicted_until[1 << SCOPE_BITS]; /* a TimestampTz for each scope */
} Directory;

static int throttle_memory = 16 * 1024;

static Directory *directory;
static Set *sets;

void
throttle_init(void)
{
	DefineCustomIntVariable(
		"sharded_counter.throttle_memory", "Sets the shared memory for sc_throttle().",
		"It is taken at the first call, and keeps its size until the server restarts.",
		&throttle_memory, 16 * 1024, 16, MAX_KILOBYTES, PGC_SIGHUP,
		GUC_UNIT_KB | SETTING_FLAGS, NULL, NULL, NULL);
}

static void
set_up_directory(void *address)
{
	Directory *created = address;

	*created =
		(Directory){.tranche = LWLockNewTrancheId(), .segment = DSM_HANDLE_INVALID};
	LWLockInitialize(&created->lock, created->tranche);
	for (size_t i = 0; i < lengthof(created->evicted_until); i++)
		pg_atomic_init_u64(&created->evicted_until[i], (uint64) DT_NOBEGIN);
}

/* The caller holds the directory's lock. */
static dsm_segment *
create_sets(void)
{
	uint64 nsets = (uint64) throttle_memory * 1024 / sizeof(Set);
	dsm_segment *segment;
	Set *created;

	if (!pg_strong_random(&directory->seed, sizeof(directory->seed)))
		elog(ERROR, "could not generate a random seed");
	segment = dsm_create(nsets * sizeof(Set), 0);
	created = dsm_segment_address(segment);
	for (Set *set = created; set < created + nsets; set++)
	{
		*set = (Set){.evicted_until = DT_NOBEGIN};
		LWLockInitialize(&set->lock, directory->tranche);
		for (int i = 0; i < KEYS_PER_SET; i++)
			set->full_at[i].usecs = DT_NOBEGIN;
	}
	dsm_pin_segment(segment);
	directory->nsets = nsets;
	directory->segment = dsm_segment_handle(segment);
	return segment;
}

/* False if they do not exist yet, and are not to be created */
static bool
attach_sets(bool create)
{
	static SharedMemory memory = {SHARED_NAME, set_up_directory};
	dsm_segment *segment = NULL;

	if (likely(sets != NULL))
		return true;
	if ((directory = attach_shared_memory(&memory, sizeof(Directory))) == NULL)
		ereport(ERROR, errcode(ERRCODE_OUT_OF_MEMORY),
				errmsg("could not get shared memory for sc_throttle()"),
				errdetail("The server's log has the cause."));
	LWLockRegisterTranche(directory->tranche, SHARED_NAME);

	LWLockAcquire(&directory->lock, LW_EXCLUSIVE);
	if (directory->segment != DSM_HANDLE_INVALID)
	{
		if ((segment = dsm_attach(directory->segment)) == NULL)
			elog(ERROR, "could not map dynamic shared memory segment");
	}
	else if (create)
		segment = create_sets();
	LWLockRelease(&directory->lock);

	if (segment == NULL)
		return false;
	dsm_pin_mapping(segment);
	sets = dsm_segment_address(segment);
	return true;
}

/* Each step seeds the next, so that nobody can work out which keys collide. */
static uint64
hash_of(const char *key, int length, int64 period)
{
	int64 scope[] = {MyDatabaseId, period};
	uint64 number = hash_bytes((const unsigned char *) scope, sizeof(scope));
	uint64 hash =
		hash_bytes_extended((const unsigned char *) key, length,
							hash_bytes_extended((const unsigned char *) scope,
												sizeof(scope), directory->seed));

	return number << HASH_BITS | hash >> SCOPE_BITS;
}

static inline TimestampTz
scope_evicted_until(uint64 hash)
{
	return (TimestampTz) pg_atomic_read_u64(
		&directory->evicted_until[hash >> HASH_BITS]);
}

/* Other sets' locks are not held, so others may be doing the same. */
static void
note_eviction_in_scope(uint64 hash, TimestampTz full_at)
{
	uint64 until = (uint64) scope_evicted_until(hash);

	while ((TimestampTz) until < full_at &&
		   !pg_atomic_compare_exchange_u64(&directory->evicted_until[hash >> HASH_BITS],
										   &until, (uint64) full_at))
		;
}

/* -1 if the set does not know the key */
static int
find_entry(const Set *set, uint64 hash)
{
	for (int i = 0; i < KEYS_PER_SET; i++)
		if (set->hashes[i] == hash)
			return i;
	return -1;
}

/* An entry that is as good as none, or else the one whose eviction sets its scope back least */
static int
cheapest_entry(const Set *set, TimestampTz now)
{
	int64 least_harm = PG_INT64_MAX;
	int cheapest = 0;

	for (int i = 0; i < KEYS_PER_SET; i++)
	{
		TimestampTz full_at = rounded_up(set->full_at[i]);
		TimestampTz until;

		if (full_at <= now)
			return i;
		until = scope_evicted_until(set->hashes[i]);
		if (full_at - Max(until, now) < least_harm)
		{
			least_harm = full_at - Max(until, now);
			cheapest = i;
		}
	}
	return cheapest;
}

static int
make_entry(Set *set, uint64 hash, TimestampTz now)
{
	int entry = cheapest_entry(set, now);
	TimestampTz full_at = rounded_up(set->full_at[entry]);

	/* Even a full bucket is noted, since the clock may yet step back. */
	set->evictions += full_at > now;
	set->evicted_until = Max(set->evicted_until, full_at);
	note_eviction_in_scope(set->hashes[entry], full_at);
	set->hashes[entry] = hash;
	return entry;
}

/* Takes the cost if the bucket holds that much.  *debt is how far from full it is left. */
bool
draw_from_bucket(const char *key, int length, int64 period, const Draw *draw,
				 ExactTime *debt)
{
	ExactTime full_at;
	ExactTime after;
	TimestampTz now;
	uint64 hash;
	bool allowed;
	int entry;
	Set *set;

	(void) attach_sets(true);
	hash = hash_of(key, length, period);
	set = &sets[hash % directory->nsets];

	LWLockAcquire(&set->lock, LW_EXCLUSIVE);
	now = GetCurrentTimestamp();
	entry = find_entry(set, hash);
	full_at = entry >= 0
				  ? set->full_at[entry]
				  : (ExactTime){Min(set->evicted_until, scope_evicted_until(hash))};
	/* The last call may have given a larger quota. */
	if (full_at.parts >= draw->quota)
		full_at = (ExactTime){rounded_up(full_at)};
	*debt = full_at.usecs < now ? (ExactTime){0}
								: (ExactTime){full_at.usecs - now, full_at.parts};

	after = exact_add(*debt, draw->cost, draw->quota);
	allowed = !is_later(after, draw->capacity);
	if (allowed && is_later(after, *debt))
	{
		if (entry < 0)
			entry = make_entry(set, hash, now);
		set->full_at[entry] = (ExactTime){now + after.usecs, after.parts};
		*debt = after;
	}
	else if (!allowed && entry < 0 && !is_later(draw->cost, draw->capacity))
		set->early_refusals++;
	LWLockRelease(&set->lock);
	return allowed;
}

ThrottleStatus
throttle_status(void)
{
	TimestampTz now = GetCurrentTimestamp();
	ThrottleStatus status = {0};

	if (!attach_sets(false))
		return status;
	for (Set *set = sets; set < sets + directory->nsets; set++)
	{
		CHECK_FOR_INTERRUPTS();
		LWLockAcquire(&set->lock, LW_SHARED);
		for (int i = 0; i < KEYS_PER_SET; i++)
			status.keys += rounded_up(set->full_at[i]) > now;
		status.evictions += set->evictions;
		status.early_refusals += set->early_refusals;
		LWLockRelease(&set->lock);
		status.capacity += KEYS_PER_SET;
	}
	return status;
}
