/*
 * usage.c
 *		What a quota's rows hold, and how it rolls from period to period.
 */
#include "postgres.h"

#include "utils/timestamp.h"

#include "quota/quota.h"

/* The quota points into the key. */
Quota
quota_of(CounterTable *table, const NullableDatum *key)
{
	Quota quota = {
		.table = table, .hash = key_hash(table, key), .calendar = calendar_of(key)};

	memcpy(quota.key, key, sizeof(quota.key));
	return quota;
}

Usage
usage_of(const NullableDatum *row)
{
	return (Usage){.resets_at = DatumGetTimestampTz(row[QUOTA_RESETS_AT].value),
				   .used = {DatumGetInt64(row[QUOTA_USED].value),
							DatumGetInt64(row[QUOTA_PREVIOUS_USED].value)},
				   .reserved = {DatumGetInt64(row[QUOTA_RESERVED].value),
								DatumGetInt64(row[QUOTA_PREVIOUS_RESERVED].value)}};
}

void
set_usage(NullableDatum *row, const Usage *usage)
{
	row[QUOTA_RESETS_AT] = (NullableDatum){TimestampTzGetDatum(usage->resets_at)};
	row[QUOTA_USED] = (NullableDatum){Int64GetDatum(usage->used[AGE_CURRENT])};
	row[QUOTA_RESERVED] = (NullableDatum){Int64GetDatum(usage->reserved[AGE_CURRENT])};
	row[QUOTA_PREVIOUS_USED] =
		(NullableDatum){Int64GetDatum(usage->used[AGE_PREVIOUS])};
	row[QUOTA_PREVIOUS_RESERVED] =
		(NullableDatum){Int64GetDatum(usage->reserved[AGE_PREVIOUS])};
}

/* Rolls a usage forward to a period. */
Usage
usage_in(const Usage *usage, Period period)
{
	Usage rolled = {.resets_at = period.end};
	Age age = age_in(period, usage->resets_at);

	if (age == AGE_CURRENT)
		return *usage;
	if (age == AGE_PREVIOUS)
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
		Period later = period_at(calendar, Max(sum->resets_at, other.resets_at) - 1);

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
