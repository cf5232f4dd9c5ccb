/*
 * calendar.c
 *		When a quota's periods start and end.
 *
 * Months and whole days are counted on the zone's wall clock, so a day may have 23
 * hours.  Other lengths are elapsed time.  Months count from the origin itself, so
 * a quota from 31 January resets on 28 February, and then on 31 March.
 *
 * A Timestamp here is a reading of the wall clock, and a TimestampTz an instant.
 */
#include "postgres.h"

#include "common/int.h"
#include "mb/pg_wchar.h"
#include "utils/builtins.h"
#include "utils/datetime.h"
#include "utils/timestamp.h"

#include "quota/calendar.h"

/* 1 January 2001, a Monday */
#define DEFAULT_ORIGIN (366 * USECS_PER_DAY)

/* New rules for a zone move the end of a period that is in use, which must still count. */
#define ZONE_SLACK (3 * USECS_PER_HOUR)

/* The server would take "UTC+9" for a POSIX rule, and so for nine hours west. */
static bool
is_offset(const char *name)
{
	static const char *const zones[] = {"Etc/GMT", "EST5EDT", "CST6CDT", "MST7MDT",
										"PST8PDT"};

	for (size_t i = 0; i < lengthof(zones); i++)
		if (pg_strncasecmp(name, zones[i], strlen(zones[i])) == 0)
			return false;
	return strpbrk(name, "0123456789") != NULL;
}

/* Takes a text, in any case.  NULL stands for UTC. */
pg_tz *
zone_named(Datum name)
{
	char *given = TextDatumGetCString(name);
	pg_tz *zone = NULL;

	if (pg_strcasecmp(given, UTC_NAME) != 0 &&
		(is_offset(given) || (zone = pg_tzset(given)) == NULL ||
		 !pg_tz_acceptable(zone)))
		ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
				errmsg("time zone \"%.*s\" not recognized",
					   pg_mbcliplen(given, (int) strlen(given), NAMEDATALEN), given),
				errhint("Give \"UTC\" or a place's name, such as \"Asia/Tokyo\", "
						"and not an offset or an abbreviation."));
	pfree(given);
	return zone;
}

static void
report_out_of_range(void)
{
	ereport(ERROR, errcode(ERRCODE_DATETIME_VALUE_OUT_OF_RANGE),
			errmsg("timestamp out of range"));
}

/* In microseconds east of UTC */
static int64
offset_at(pg_tz *zone, TimestampTz time)
{
	struct pg_tm tm;
	fsec_t fraction;
	int seconds_west = 0;

	if (zone != NULL &&
		timestamp2tm(time, &seconds_west, &tm, &fraction, NULL, zone) != 0)
		report_out_of_range();
	return -seconds_west * USECS_PER_SEC;
}

static Timestamp
reading_at(pg_tz *zone, TimestampTz time)
{
	return time + offset_at(zone, time);
}

static struct pg_tm
fields_of(Timestamp reading)
{
	struct pg_tm tm;
	fsec_t fraction;

	if (timestamp2tm(reading, NULL, &tm, &fraction, NULL, NULL) != 0)
		report_out_of_range();
	return tm;
}

/* Where the clocks go back over midnight, the server picks the second; a day has begun by then. */
static TimestampTz
first_instant_of(pg_tz *zone, Timestamp reading)
{
	struct pg_tm tm;
	TimestampTz instant;
	TimestampTz earlier;

	if (zone == NULL)
		return reading;
	tm = fields_of(reading);
	instant = reading + DetermineTimeZoneOffset(&tm, zone) * USECS_PER_SEC;
	earlier = reading - offset_at(zone, instant - USECS_PER_DAY);
	return earlier < instant && reading_at(zone, earlier) == reading ? earlier
																	 : instant;
}

TimestampTz
default_origin(pg_tz *zone)
{
	return first_instant_of(zone, DEFAULT_ORIGIN);
}

Calendar
make_calendar(Span length, TimestampTz origin, pg_tz *zone)
{
	if (TIMESTAMP_NOT_FINITE(origin))
		ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
				errmsg("origin must be finite"));
	return (Calendar){length, origin, length.usecs % USECS_PER_DAY == 0 ? zone : NULL};
}

/* From 0 up, whatever the sign of the value */
static int64
modulo(int64 value, int64 divisor)
{
	return value % divisor + (value % divisor < 0 ? divisor : 0);
}

static int32
month_number(Timestamp reading)
{
	struct pg_tm tm = fields_of(reading);

	return tm.tm_year * MONTHS_PER_YEAR + tm.tm_mon;
}

static Period
months_around(Timestamp reading, Timestamp origin, int32 length)
{
	int32 elapsed = month_number(reading) - month_number(origin);
	int32 months = elapsed - (int32) modulo(elapsed, length);
	Timestamp boundary = time_after(origin, (Span){months});

	/* That one is in the same month as the reading, but may be on a later day. */
	if (boundary > reading)
		return (Period){time_after(origin, (Span){months - length}), boundary};
	return (Period){boundary, time_after(origin, (Span){months + length})};
}

/* The readings of the wall clock at which a period starts and ends */
static Period
readings_around(Timestamp reading, Timestamp origin, Span length)
{
	Period period = {0};

	if (length.months != 0)
		return months_around(reading, origin, length.months);
	period.start =
		reading - modulo(reading % length.usecs - origin % length.usecs, length.usecs);
	if (pg_add_s64_overflow(period.start, length.usecs, &period.end))
		report_out_of_range();
	return period;
}

static int64
slack_of(const Calendar *calendar)
{
	return calendar->zone != NULL ? ZONE_SLACK : 0;
}

Period
period_at(const Calendar *calendar, TimestampTz time)
{
	pg_tz *zone = calendar->zone;
	Timestamp origin = reading_at(zone, calendar->origin);
	Timestamp reading;

	if (!IS_VALID_TIMESTAMP(time))
		report_out_of_range();

	/* Around a change of the clocks, the reading may lie in the period before or after. */
	for (reading = reading_at(zone, time);;)
	{
		Period readings = readings_around(reading, origin, calendar->length);
		Period period = {first_instant_of(zone, readings.start),
						 first_instant_of(zone, readings.end), slack_of(calendar)};

		if (period.start <= time && time < period.end)
			return period;
		reading = time < period.start ? readings.start - 1 : readings.end;
	}
}

Period
period_ending_at(const Calendar *calendar, TimestampTz resets_at)
{
	if (!IS_VALID_TIMESTAMP(resets_at))
		report_out_of_range();
	return period_at(calendar, resets_at - slack_of(calendar) - 1);
}

/* The present period.  Once a later one is in use, no clock can go back before that. */
Period
period_since(const Calendar *calendar, TimestampTz now, TimestampTz resets_at)
{
	Period period = period_at(calendar, now);

	return is_ahead_of(period, resets_at) ? period_ending_at(calendar, resets_at)
										  : period;
}

/* When the period that ends at resets_at stops being even the previous one */
TimestampTz
lapse_of(const Calendar *calendar, TimestampTz resets_at)
{
	if (!IS_VALID_TIMESTAMP(resets_at))
		report_out_of_range();
	return period_at(calendar, resets_at + slack_of(calendar)).end;
}

TimestampTz
one_period_after(const Calendar *calendar, TimestampTz time)
{
	return first_instant_of(
		calendar->zone, time_after(reading_at(calendar->zone, time), calendar->length));
}
