/*
 * slices.h
 *		When what a quota has used leaves a sliding window.
 */
#ifndef SC_SLICES_H
#define SC_SLICES_H

#include "quota/calendar.h"

typedef struct Slice
{
	TimestampTz leaves_at;
	int64 amount;
} Slice;

/* Those of one row.  It has up to 13 for each of two periods. */
typedef struct RowSlices
{
	int count;
	Slice items[32];
} RowSlices;

/* Those of many rows, in no order */
typedef struct Schedule
{
	int count;
	int capacity;
	Slice *items;
} Schedule;

extern Slice slice_for_take(const Calendar *calendar, Period period, TimestampTz now,
							int64 amount);
extern Slice slice_for_giving_back(const Schedule *schedule, Period period, Age age,
								   int64 amount);
extern void read_slices(NullableDatum stored, RowSlices *slices);
extern int64 amount_cancelled(const RowSlices *slices, Period period);
extern NullableDatum add_slices(NullableDatum stored, Period period,
								const Slice *by_age);

extern void schedule_add(Schedule *schedule, const RowSlices *slices);
extern int64 amount_gone(const Schedule *schedule, Period period, TimestampTz now);
extern TimestampTz time_when_gone(Schedule *schedule, Period period, int64 amount);

static inline int64
wrapping_add(int64 a, int64 b)
{
	return (int64) ((uint64) a + (uint64) b);
}

static inline int64
wrapping_subtract(int64 a, int64 b)
{
	return (int64) ((uint64) a - (uint64) b);
}

#endif /* SC_SLICES_H */
