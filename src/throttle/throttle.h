/*
 * throttle.h
 *		Token buckets in shared memory, outside any transaction.
 *
 * A bucket's whole state is the time at which it will be full again, which each call
 * that is allowed moves on by its cost.  That is the generic cell rate algorithm.
 */
#ifndef SC_THROTTLE_H
#define SC_THROTTLE_H

#include "datatype/timestamp.h"

/* A time, or a length of it.  A token's worth need not be whole microseconds. */
typedef struct ExactTime
{
	int64 usecs;
	int64 parts; /* of one more, which has as many as the quota has tokens */
} ExactTime;

/* What a call asks of its bucket, with amounts given as the time that they take to refill */
typedef struct Draw
{
	int64 quota;
	ExactTime cost;
	ExactTime capacity;
} Draw;

/* Counted since the server started */
typedef struct ThrottleStatus
{
	int64 keys;
	int64 capacity;
	int64 evictions;
	int64 early_refusals;
} ThrottleStatus;

/* memory.c */
extern void throttle_init(void);
extern bool draw_from_bucket(const char *key, int length, int64 period,
							 const Draw *draw, ExactTime *debt);
extern ThrottleStatus throttle_status(void);

static inline bool
is_later(ExactTime a, ExactTime b)
{
	return a.usecs != b.usecs ? a.usecs > b.usecs : a.parts > b.parts;
}

static inline ExactTime
exact_add(ExactTime a, ExactTime b, int64 quota)
{
	return a.parts >= quota - b.parts
			   ? (ExactTime){a.usecs + b.usecs + 1, a.parts - (quota - b.parts)}
			   : (ExactTime){a.usecs + b.usecs, a.parts + b.parts};
}

static inline ExactTime
exact_subtract(ExactTime a, ExactTime b, int64 quota)
{
	return a.parts < b.parts
			   ? (ExactTime){a.usecs - b.usecs - 1, quota - (b.parts - a.parts)}
			   : (ExactTime){a.usecs - b.usecs, a.parts - b.parts};
}

static inline int64
rounded_up(ExactTime time)
{
	return time.usecs + (time.parts > 0);
}

#endif /* SC_THROTTLE_H */
