/*
 * calendar.h
 *		When a quota's periods start and end.
 */
#ifndef SC_CALENDAR_H
#define SC_CALENDAR_H

#include "pgtime.h"

#include "limit/limit.h"

#define UTC_NAME "UTC"

typedef struct Calendar
{
	Span length;
	TimestampTz origin;
	pg_tz *zone; /* NULL unless the periods follow a local clock */
} Calendar;

typedef struct Period
{
	TimestampTz start;
	TimestampTz end; /* the start of the next */
	int64 slack; /* how far off a stored boundary may be, after a change of the law */
} Period;

/* The periods that still count */
typedef enum Age
{
	AGE_CURRENT,
	AGE_PREVIOUS,
	AGE_LAPSED
} Age;

#define LIVE_AGES AGE_LAPSED

extern pg_tz *zone_named(Datum name);
extern TimestampTz default_origin(pg_tz *zone);
extern Calendar make_calendar(Span length, TimestampTz origin, pg_tz *zone);
extern Period period_at(const Calendar *calendar, TimestampTz time);
extern Period period_ending_at(const Calendar *calendar, TimestampTz resets_at);
extern Period period_since(const Calendar *calendar, TimestampTz now,
						   TimestampTz resets_at);
extern TimestampTz lapse_of(const Calendar *calendar, TimestampTz resets_at);
extern TimestampTz one_period_after(const Calendar *calendar, TimestampTz time);

/* Does another period, which ends at resets_at, come after this one? */
static inline bool
is_ahead_of(Period period, TimestampTz resets_at)
{
	return resets_at > period.end + period.slack;
}

/* Of the period that ends at resets_at, seen from another */
static inline Age
age_in(Period period, TimestampTz resets_at)
{
	if (resets_at < period.start - period.slack || is_ahead_of(period, resets_at))
		return AGE_LAPSED;
	return resets_at > period.start + period.slack ? AGE_CURRENT : AGE_PREVIOUS;
}

#endif /* SC_CALENDAR_H */
