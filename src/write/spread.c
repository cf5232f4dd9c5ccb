/*
 * spread.c
 *		Which bucket to try next.
 *
 * The bucket is the microsecond clock modulo the key's width.  Every bucket
 * costs each read, so a key starts at width 1 and earns more:
 *
 *	- The width doubles, up to sharded_counter.buckets, when this backend
 *	  keeps writing the key again soon or finds a bucket busy.
 *	- It goes past the setting only while every bucket is busy.
 *	- It falls back to 1 after a pause.
 *
 * Widths are this backend's own guesses, in a small cache that may forget
 * them.  Nothing but speed depends on them.
 */
#include "postgres.h"

#include "common/hashfn.h"
#include "utils/guc.h"
#include "utils/timestamp.h"

#include "compat.h"
#include "write/spread.h"

/* A key is hot from this many writes in a row, each soon after the last. */
#define QUICK_STREAK 4
#define SOON_USECS 5000
#define PAUSE_USECS 1000000

/* A bucket that was free is the likeliest to be free again, so a pick serves a few writes. */
#define WRITES_PER_PICK 8

/* This many easy writes in a row halve a width that is past the setting. */
#define EASY_STREAK (16 * WRITES_PER_PICK)

#define HEAT_SLOTS 1024

typedef struct Heat
{
	uint32 key;
	int width;
	int setting; /* clock_buckets when the width was earned */
	int slot;
	int writes_left; /* before the clock picks another */
	int quick_writes;
	int easy_writes;
	TimestampTz written_at;
	uint64 transaction;
} Heat;

int clock_buckets = 64;

static Heat heats[HEAT_SLOTS];

/* Counts the transactions that wrote, so that "soon" can leave out their commit. */
static uint64 transaction = 1;
static bool transaction_wrote;
static TimestampTz last_transaction_end;

void
spread_at_xact_end(void)
{
	if (!transaction_wrote)
		return;
	last_transaction_end = GetCurrentTimestamp();
	transaction++;
	transaction_wrote = false;
}

void
spread_init(void)
{
	DefineCustomIntVariable(
		"sharded_counter.buckets",
		"Sets the number of buckets that the clock spreads a hot key over.", NULL,
		&clock_buckets, 64, 1, 4096, PGC_USERSET, SETTING_FLAGS, NULL, NULL, NULL);
}

static Heat *
recall(uint32 key, TimestampTz now, Spreading spreading)
{
	Heat *heat = &heats[key % HEAT_SLOTS];
	int64 idle = now - (heat->transaction + 1 == transaction ? last_transaction_end
															 : heat->written_at);

	if (heat->key != key || heat->setting != clock_buckets || idle > PAUSE_USECS)
		*heat = (Heat){.key = key, .width = 1, .setting = clock_buckets};
	else if (spreading != SPREAD_WHEN_HOT || idle >= SOON_USECS)
		heat->quick_writes = 0;
	else if (heat->width < clock_buckets && ++heat->quick_writes >= QUICK_STREAK)
	{
		heat->width = Min(heat->width * 2, clock_buckets);
		heat->writes_left = 0;
	}

	heat->written_at = now;
	heat->transaction = transaction;
	transaction_wrote = true;
	return heat;
}

int32
spread_first(Spread *spread, Oid relid, uint32 key_hash, Spreading spreading)
{
	TimestampTz now;

	*spread = (Spread){.first = first_own_bucket(), .width = BUCKETS_PER_NODE};
	if (spreading == SPREAD_NEVER)
		return spread->first;

	now = GetCurrentTimestamp();
	spread->heat = recall(hash_combine(key_hash, murmurhash32(relid)), now, spreading);
	spread->width = spread->heat->width;
	if (spread->heat->writes_left-- == 0 || spread->heat->slot >= spread->width)
	{
		spread->heat->slot = (int) ((uint64) now % spread->width);
		spread->heat->writes_left = WRITES_PER_PICK - 1;
	}
	spread->slot = spread->heat->slot;
	return spread->first + spread->slot;
}

/* The last bucket offered was busy. */
int32
spread_next(Spread *spread)
{
	int old_width = spread->width;

	if (spread->heat != NULL)
		spread->heat->easy_writes = 0;
	if (++spread->busy < old_width && old_width >= clock_buckets)
	{
		spread->slot = (spread->slot + 1) % old_width;
		return spread->first + spread->slot;
	}

	if (old_width == BUCKETS_PER_NODE)
		ereport(ERROR, errcode(ERRCODE_PROGRAM_LIMIT_EXCEEDED),
				errmsg("all %d buckets of a key are in use", BUCKETS_PER_NODE));
	Assert(spread->heat != NULL); /* or it would have begun at full width */
	spread->width = Min(old_width * 2,
						old_width < clock_buckets ? clock_buckets : BUCKETS_PER_NODE);
	spread->heat->width = spread->width;
	spread->busy = 0;
	spread->slot = old_width +
				   (int) ((uint64) GetCurrentTimestamp() % (spread->width - old_width));
	return spread->first + spread->slot;
}

/* The last bucket offered was taken. */
void
spread_taken(const Spread *spread)
{
	Heat *heat = spread->heat;

	if (heat == NULL)
		return;
	Assert(spread->slot >= 0 && spread->slot < spread->width);
	heat->slot = spread->slot;
	if (heat->width > clock_buckets && ++heat->easy_writes >= EASY_STREAK)
	{
		heat->width = Max(heat->width / 2, clock_buckets);
		heat->easy_writes = 0;
	}
}
