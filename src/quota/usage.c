/*
 * usage.c
 *		What a quota's rows hold, and how it rolls from period to period.
 */
#include "postgres.h"

#include "utils/builtins.h"
#include "utils/timestamp.h"

#include "quota/quota.h"

/* Raises an error unless a key's period, origin and zone make a calendar. */
Calendar
calendar_of(const CounterTable *table, const NullableDatum *key)
{
	return make_calendar(period_length(DatumGetIntervalP(key[QUOTA_PERIOD].value)),
						 DatumGetTimestampTz(key[QUOTA_ORIGIN].value),
						 has_all_columns(table) ? zone_named(key[QUOTA_TIME_ZONE].value)
												: NULL);
}

/* The quota points into the key. */
Quota
quota_of(CounterTable *table, const NullableDatum *key)
{
	Quota quota = {.table = table,
				   .hash = key_hash(table, key),
				   .calendar = calendar_of(table, key)};

	memcpy(quota.key, key, table->nkeys * sizeof(NullableDatum));
	if (!has_all_columns(table))
		quota.key[QUOTA_TIME_ZONE].value = CStringGetTextDatum(UTC_NAME);
	return quota;
}

Usage
usage_of(const CounterTable *table, const NullableDatum *row)
{
	const NullableDatum *merged = row + table->nkeys;

	return (Usage){.resets_at = DatumGetTimestampTz(merged[QUOTA_RESETS_AT].value),
				   .used = {DatumGetInt64(merged[QUOTA_USED].value),
							DatumGetInt64(merged[QUOTA_PREVIOUS_USED].value)},
				   .reserved = {DatumGetInt64(merged[QUOTA_RESERVED].value),
								DatumGetInt64(merged[QUOTA_PREVIOUS_RESERVED].value)}};
}

void
set_usage(const CounterTable *table, NullableDatum *row, const Usage *usage)
{
	NullableDatum *merged = row + table->nkeys;

	merged[QUOTA_RESETS_AT] = (NullableDatum){TimestampTzGetDatum(usage->resets_at)};
	merged[QUOTA_USED] = (NullableDatum){Int64GetDatum(usage->used[AGE_CURRENT])};
	merged[QUOTA_RESERVED] =
		(NullableDatum){Int64GetDatum(usage->reserved[AGE_CURRENT])};
	merged[QUOTA_PREVIOUS_USED] =
		(NullableDatum){Int64GetDatum(usage->used[AGE_PREVIOUS])};
	merged[QUOTA_PREVIOUS_RESERVED] =
		(NullableDatum){Int64GetDatum(usage->reserved[AGE_PREVIOUS])};
}

NullableDatum
slices_of(const CounterTable *table, const NullableDatum *row)
{
	return has_all_columns(table) ? row[table->nkeys + QUOTA_SLICES]
								  : (NullableDatum){.isnull = true};
}

/* Rolls a usage forward to a period. */
Usage
usage_in(const Usage *usage, Period period)
{
	Usage rolled = {.resets_at = period.end};
	Age age = age_in(period, usage->resets_at);

	if (age == AGE_CURRENT)
	{
		rolled = *usage;
		rolled.resets_at = period.end;
	}
	else if (age == AGE_PREVIOUS)
	{
		rolled.used[AGE_PREVIOUS] = usage->used[AGE_CURRENT];
		rolled.reserved[AGE_PREVIOUS] = usage->reserved[AGE_CURRENT];
	}
	return rolled;
}

/* The sum belongs to the later of the two periods. */
void
usage_add(const Calendar *calendar, Usage *sum, const Usage *addend)
{
	Usage other = *addend;

	if (sum->resets_at != other.resets_at)
	{
		Period later = period_ending_at(calendar, Max(sum->resets_at, other.resets_at));

		*sum = usage_in(sum, later);
		other = usage_in(&other, later);
	}
	for (Age age = 0; age < LIVE_AGES; age++)
	{
		sum->used[age] = wrapping_add(sum->used[age], other.used[age]);
		sum->reserved[age] = wrapping_add(sum->reserved[age], other.reserved[age]);
	}
}

bool
usage_is_zero(const Usage *usage)
{
	for (Age age = 0; age < LIVE_AGES; age++)
		if (usage->used[age] != 0 || usage->reserved[age] != 0)
			return false;
	return true;
}
