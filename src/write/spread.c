/*
 * spread.c
 *		Which bucket to try next.
 *
 * The bucket is the microsecond clock modulo the key's width.  Every bucket
 * costs each read, so a key is only as wide as its concurrent writers need:
 *
 * 	- The width starts at 1, and grows by half when a few buckets in a row, or
 * 	  all of them, are busy.
 * 	- It goes past sharded_counter.buckets only while every bucket is busy.
 * 	- It shrinks while none is, and falls back to 1 after a pause.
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

#define BUSY_BEFORE_WIDENING 4
#define PAUSE_USECS 1000000

/* A bucket that was free is the likeliest to be free again, so a pick serves a few writes. */
#define WRITES_PER_PICK 8

/* This many writes in a row that find their first bucket free halve the width. */
#define EASY_STREAK (16 * WRITES_PER_PICK)

#define HEAT_SLOTS 1024

typedef struct Heat
{
	uint32 key;
	int width;
	int setting; /* clock_buckets when the width was earned */
	int slot;
	int writes_left; /* before the clock picks another */
	int easy_writes;
	TimestampTz written_at;
} Heat;

int clock_buckets = 64;

static Heat heats[HEAT_SLOTS];

void
spread_init(void)
{
	DefineCustomIntVariable(
		"sharded_counter.buckets",
		"Sets the most buckets that the clock spreads a key over, unless all are busy.",
		NULL, &clock_buckets, 64, 1, 4096, PGC_USERSET, SETTING_FLAGS, NULL, NULL,
		NULL);
}

static Heat *
recall(uint32 key, TimestampTz now)
{
	Heat *heat = &heats[key % HEAT_SLOTS];

	if (heat->key != key || heat->setting != clock_buckets ||
		now - heat->written_at > PAUSE_USECS)
		*heat = (Heat){.key = key, .width = 1, .setting = clock_buckets};
	heat->written_at = now;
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
	spread->heat = recall(hash_combine(key_hash, murmurhash32(relid)), now);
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
	bool below_setting = spread->heat != NULL && old_width < clock_buckets;

	if (spread->heat != NULL)
		spread->heat->easy_writes = 0;

	if (++spread->busy <
		(below_setting ? Min(old_width, BUSY_BEFORE_WIDENING) : old_width))
	{
		spread->slot = (spread->slot + 1) % old_width;
		return spread->first + spread->slot;
	}
	if (old_width == BUCKETS_PER_NODE)
		ereport(ERROR, errcode(ERRCODE_PROGRAM_LIMIT_EXCEEDED),
				errmsg("all %d buckets of a key are in use", BUCKETS_PER_NODE));

	Assert(spread->heat != NULL); /* or it would have begun at full width */
	spread->width = Min(old_width + (old_width + 1) / 2,
						below_setting ? clock_buckets : BUCKETS_PER_NODE);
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
	if (++heat->easy_writes >= EASY_STREAK)
	{
		heat->width = (heat->width + 1) / 2;
		heat->easy_writes = 0;
	}
}
