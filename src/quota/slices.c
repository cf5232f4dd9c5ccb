/*
 * slices.c
 *		When what a quota has used leaves a sliding window.
 *
 * A sliding take counts all of this period's use and the previous one's, less what is
 * known to be more than a period old.  So a row lists slices beside its totals: an
 * amount, and the time in the next period at which it leaves the window.  Takes within
 * one tenth of a period share a slice, which leaves when the last of them does.
 *
 * Whatever is in no slice counts for the whole of the next period.  So to lack a slice,
 * as the rows of 1.1 do, can only refuse more.
 *
 * What is given back cancels the slices that would leave first, since nobody knows which
 * take it was.  It is a negative slice at the very start of the next period.
 */
#include "postgres.h"

#include "catalog/pg_type.h"
#include "utils/array.h"
#include "utils/timestamp.h"

#include "quota/slices.h"

#define SLICES_PER_PERIOD 10

/*
 * Days and months differ in length.  A take counts for one by the calendar, and for no
 * less than the one that it was made in, or 31 January would leave before the 30th.
 */
Slice
slice_for_take(const Calendar *calendar, Period period, TimestampTz now, int64 amount)
{
	TimestampTz time = Max(now, period.start);
	Slice slice = {time + (period.end - period.start), amount};

	if (calendar->zone == NULL && calendar->length.months == 0)
		return slice;
	slice.leaves_at = Max(slice.leaves_at, one_period_after(calendar, time));
	return slice.leaves_at < lapse_of(calendar, period.end) ? slice : (Slice){0};
}

static int64
sum_between(const Schedule *schedule, TimestampTz first, TimestampTz last)
{
	int64 sum = 0;

	for (int i = 0; i < schedule->count; i++)
		if (schedule->items[i].leaves_at >= first &&
			schedule->items[i].leaves_at <= last)
			sum = wrapping_add(sum, schedule->items[i].amount);
	return Max(sum, 0);
}

/* Cancels an amount of one period's use, as far as that is in the schedule. */
Slice
slice_for_giving_back(const Schedule *schedule, Period period, Age age, int64 amount)
{
	TimestampTz first = age == AGE_CURRENT ? period.end : period.start;
	int64 sliced =
		sum_between(schedule, first, age == AGE_CURRENT ? DT_NOEND : period.end - 1);

	return (Slice){first, -Min(amount, sliced)};
}

/* They are stored as a bigint[][2], or as null for none. */
void
read_slices(NullableDatum stored, RowSlices *slices)
{
	ArrayType *array;

	slices->count = 0;
	if (stored.isnull)
		return;
	array = DatumGetArrayTypeP(stored.value);
	if (ARR_NDIM(array) != 2 || ARR_HASNULL(array) || ARR_DIMS(array)[1] != 2 ||
		ARR_DIMS(array)[0] > (int) lengthof(slices->items))
		ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				errmsg("column \"slices\" of table \"sc_quota_buckets\" was altered"),
				errhint("Set it to null."));
	slices->count = ARR_DIMS(array)[0];
	memcpy(slices->items, ARR_DATA_PTR(array), slices->count * sizeof(Slice));
	if ((Pointer) array != DatumGetPointer(stored.value))
		pfree(array);
}

/* How much of the previous period's slices a row has given back */
int64
amount_cancelled(const RowSlices *slices, Period period)
{
	int64 sum = 0;

	for (int i = 0; i < slices->count; i++)
		if (slices->items[i].amount < 0 && slices->items[i].leaves_at >= period.start &&
			slices->items[i].leaves_at < period.end)
			sum = wrapping_subtract(sum, slices->items[i].amount);
	return sum;
}

static NullableDatum
stored_form(const RowSlices *slices)
{
	Datum elements[2 * lengthof(slices->items)];
	Datum *next = elements;

	if (slices->count == 0)
		return (NullableDatum){.isnull = true};
	for (int i = 0; i < slices->count; i++)
	{
		*next++ = Int64GetDatum(slices->items[i].leaves_at);
		*next++ = Int64GetDatum(slices->items[i].amount);
	}
	return (NullableDatum){PointerGetDatum(
		construct_md_array(elements, NULL, 2, (int[]){slices->count, 2}, (int[]){1, 1},
						   INT8OID, sizeof(int64), FLOAT8PASSBYVAL, TYPALIGN_DOUBLE))};
}

/* They can if they are in one tenth of a period, or have both left the window. */
static bool
can_share_slice(Period period, TimestampTz now, Slice a, Slice b)
{
	int64 width = (period.end - period.start) / SLICES_PER_PERIOD;

	if ((a.amount < 0) != (b.amount < 0) ||
		(a.leaves_at < period.end) != (b.leaves_at < period.end))
		return false;
	return Max(a.leaves_at, b.leaves_at) <= Min(now, period.end - 1) ||
		   wrapping_subtract(a.leaves_at, period.end) / width ==
			   wrapping_subtract(b.leaves_at, period.end) / width;
}

static void
add_slice(RowSlices *slices, Period period, TimestampTz now, Slice addend)
{
	for (Slice *slice = slices->items; slice < slices->items + slices->count; slice++)
		if (can_share_slice(period, now, *slice, addend))
		{
			slice->leaves_at = Max(slice->leaves_at, addend.leaves_at);
			slice->amount = wrapping_add(slice->amount, addend.amount);
			return;
		}
	if (slices->count < (int) lengthof(slices->items))
		slices->items[slices->count++] = addend;
}

/* Adds a slice of each age to a row that is in this period, and forgets those that have lapsed. */
NullableDatum
add_slices(NullableDatum stored, Period period, const Slice *by_age)
{
	TimestampTz now = GetCurrentTimestamp();
	RowSlices before;
	RowSlices slices;

	read_slices(stored, &before);
	slices.count = 0;
	for (int i = 0; i < before.count; i++)
		if (before.items[i].leaves_at >= period.start)
			add_slice(&slices, period, now, before.items[i]);
	for (Age age = 0; by_age != NULL && age < LIVE_AGES; age++)
		if (by_age[age].amount != 0)
			add_slice(&slices, period, now, by_age[age]);
	return stored_form(&slices);
}

void
schedule_add(Schedule *schedule, const RowSlices *slices)
{
	if (slices->count == 0)
		return;
	if (schedule->count + slices->count > schedule->capacity)
	{
		Size size;

		schedule->capacity = 2 * schedule->capacity + (int) lengthof(slices->items);
		size = schedule->capacity * sizeof(Slice);
		schedule->items =
			schedule->items == NULL ? palloc(size) : repalloc(schedule->items, size);
	}
	memcpy(schedule->items + schedule->count, slices->items,
		   slices->count * sizeof(Slice));
	schedule->count += slices->count;
}

/* How much of the previous period's use has left the window by a time in this one */
int64
amount_gone(const Schedule *schedule, Period period, TimestampTz now)
{
	return sum_between(schedule, period.start, now);
}

/* Negative ones come first among equals. */
static int
compare_slices(const void *left, const void *right)
{
	const Slice *a = left;
	const Slice *b = right;

	if (a->leaves_at != b->leaves_at)
		return a->leaves_at < b->leaves_at ? -1 : 1;
	return (a->amount > b->amount) - (a->amount < b->amount);
}

/* The first time at which amount_gone reaches an amount, or else the period's end */
TimestampTz
time_when_gone(Schedule *schedule, Period period, int64 amount)
{
	int64 gone = 0;

	if (amount <= 0)
		return period.start;
	if (schedule->count > 1)
		qsort(schedule->items, schedule->count, sizeof(Slice), compare_slices);
	for (int i = 0; i < schedule->count && schedule->items[i].leaves_at < period.end;
		 i++)
	{
		if (schedule->items[i].leaves_at >= period.start)
			gone = wrapping_add(gone, schedule->items[i].amount);
		if (gone >= amount)
			return schedule->items[i].leaves_at;
	}
	return period.end;
}
