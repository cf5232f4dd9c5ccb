/*
 * calendar.c
 *		When a quota's periods start and end.
 *
 * It is all in UTC, so a day is 24 hours.  Months count from the origin itself,
 * so a quota from 31 January resets on 28 February, and then on 31 March.
 */
#include "postgres.h"

#include "common/int.h"
#include "utils/fmgrprotos.h"
#include "utils/timestamp.h"

#include "quota/quota.h"

/* This keeps every boundary near the present well inside the range of timestamptz. */
#define MAX_YEARS 1000
#define MAX_MONTHS (MAX_YEARS * MONTHS_PER_YEAR)
#define MAX_USECS (USECS_PER_DAY * 366 * MAX_YEARS)

#define MIN_PERIOD_USECS 1000

/* Raises an error unless an interval is a positive length of time. */
Span
span_of(const Interval *interval, const char *name)
{
	Span span = {.months = interval->month};
	bool overflows = pg_mul_s64_overflow(interval->day, USECS_PER_DAY, &span.usecs) ||
					 pg_add_s64_overflow(span.usecs, interval->time, &span.usecs);

	if (span.months < 0 ||
		(overflows ? interval->day < 0
				   : span.usecs < 0 || (span.usecs == 0 && span.months == 0)))
		ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
				errmsg("%s must be positive", name));
	if (overflows || span.months > MAX_MONTHS || span.usecs > MAX_USECS)
		ereport(ERROR, errcode(ERRCODE_NUMERIC_VALUE_OUT_OF_RANGE),
				errmsg("%s is out of range", name),
				errdetail("The limit is %d years.", MAX_YEARS));
	return span;
}

TimestampTz
time_after(TimestampTz time, Span span)
{
	Interval interval = {.month = span.months, .time = span.usecs};

	/* The function for timestamptz would use the session's time zone. */
	return DatumGetTimestamp(DirectFunctionCall2(
		timestamp_pl_interval, TimestampGetDatum(time), IntervalPGetDatum(&interval)));
}

/* Raises an error unless a key's period and origin make a calendar. */
Calendar
calendar_of(const NullableDatum *key)
{
	const Interval *period = DatumGetIntervalP(key[QUOTA_PERIOD].value);
	Calendar calendar = {.origin = DatumGetTimestampTz(key[QUOTA_ORIGIN].value)};

	if (period->month != 0 && (period->day != 0 || period->time != 0))
		ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
				errmsg("period cannot mix months with smaller units"),
				errhint("Give whole months or years, or else days and less."));
	calendar.length = span_of(period, "period");
	if (calendar.length.months == 0 && calendar.length.usecs < MIN_PERIOD_USECS)
		ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
				errmsg("period must be at least one millisecond"));
	if (TIMESTAMP_NOT_FINITE(calendar.origin))
		ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
				errmsg("origin must be finite"));
	return calendar;
}

/* From 0 up, whatever the sign of the value */
static int64
modulo(int64 value, int64 divisor)
{
	return value % divisor + (value % divisor < 0 ? divisor : 0);
}

static void
report_out_of_range(void)
{
	ereport(ERROR, errcode(ERRCODE_DATETIME_VALUE_OUT_OF_RANGE),
			errmsg("timestamp out of range"));
}

static int32
month_number(TimestampTz time)
{
	struct pg_tm tm;
	fsec_t fraction;

	if (timestamp2tm(time, NULL, &tm, &fraction, NULL, NULL) != 0)
		report_out_of_range();
	return tm.tm_year * MONTHS_PER_YEAR + tm.tm_mon;
}

static Period
monthly_period_at(const Calendar *calendar, TimestampTz time)
{
	int32 length = calendar->length.months;
	int32 elapsed = month_number(time) - month_number(calendar->origin);
	int32 months = elapsed - (int32) modulo(elapsed, length);
	TimestampTz boundary = time_after(calendar->origin, (Span){months});

	/* That one is in the same month as the time, but may be on a later day. */
	if (boundary > time)
		return (Period){time_after(calendar->origin, (Span){months - length}),
						boundary};
	return (Period){boundary, time_after(calendar->origin, (Span){months + length})};
}

Period
period_at(const Calendar *calendar, TimestampTz time)
{
	int64 length = calendar->length.usecs;
	Period period;

	if (!IS_VALID_TIMESTAMP(time))
		report_out_of_range();
	if (calendar->length.months != 0)
		return monthly_period_at(calendar, time);

	period.start = time - modulo(time % length - calendar->origin % length, length);
	if (pg_add_s64_overflow(period.start, length, &period.end))
		report_out_of_range();
	return period;
}

/* When the period that ends at resets_at stops being even the previous one */
TimestampTz
lapse_of(const Calendar *calendar, TimestampTz resets_at)
{
	return period_at(calendar, resets_at).end;
}
