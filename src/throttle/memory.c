/*
 * memory.c
 *		The table of token buckets that all of a server's backends share.
 *
 * A key is known only by a seeded hash, which also picks the one set that may hold
 * it.  An entry whose bucket is full again is as good as none, so nothing is swept.
 *
 * When a set has no room, the bucket that is nearest to full is evicted.  The set keeps
 * the latest time of those, and takes any key that it does not know to be that far from
 * full.  So a lack of memory, like two keys with one hash, only ever refuses more.
 *
 * Locking rules: each set has a lightweight lock, under which the clock is read.  A time
 * from before the wait for it would count others' later calls as a debt.
 */
#include "postgres.h"

#include "common/hashfn.h"
#include "miscadmin.h"
#include "storage/dsm.h"
#include "storage/lwlock.h"
#include "utils/guc.h"
#include "utils/timestamp.h"

#include "admin/admin.h"
#include "throttle/throttle.h"

#define SHARED_NAME "sharded_counter throttle"

/* With this many, a set is 1 kB, and hardly any fills up before the table is half full. */
#define KEYS_PER_SET 41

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

	return hash_bytes_extended((const unsigned char *) key, length,
							   hash_bytes_extended((const unsigned char *) scope,
												   sizeof(scope), directory->seed));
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

static int
make_entry(Set *set, uint64 hash, TimestampTz now)
{
	int fullest = 0;

	for (int i = 1; i < KEYS_PER_SET && rounded_up(set->full_at[fullest]) > now; i++)
		if (set->full_at[i].usecs < set->full_at[fullest].usecs)
			fullest = i;
	set->evictions += rounded_up(set->full_at[fullest]) > now;
	set->evicted_until = Max(set->evicted_until, rounded_up(set->full_at[fullest]));
	set->hashes[fullest] = hash;
	return fullest;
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
	full_at = entry >= 0 ? set->full_at[entry] : (ExactTime){set->evicted_until};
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
