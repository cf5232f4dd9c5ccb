/*
 * charge.c
 *		Adding a change to one of a quota's rows, at once and without waiting.
 *
 * Snapshot rules: above READ COMMITTED we change only rows that the transaction's
 * snapshot sees, or it would see two versions of one; see write/writer.c.
 */
#include "postgres.h"

#include "access/xact.h"
#include "common/hashfn.h"
#include "utils/snapmgr.h"

#include "quota/quota.h"

/*
 * Writes the bucket that a probe has just claimed, and ends the probe.  False if a
 * statement run by hand got to the row first.  The slices are by age, or are NULL.
 */
bool
charge_claimed(const Quota *quota, Probe *probe, BucketWrite *write,
			   const Usage *change, const Slice *slices)
{
	const CounterTable *table = quota->table;
	NullableDatum row[QUOTA_COLUMNS];
	NullableDatum sliced = {.isnull = true};
	Usage usage = *change;

	if (write->claim.has_row)
	{
		Usage stored;

		(void) read_stored_row(table, probe->scan.slot, row);
		stored = usage_of(table, row);
		usage_add(&quota->calendar, &usage, &stored);
		sliced = slices_of(table, row);
	}
	if (slices != NULL || !sliced.isnull)
		sliced = add_slices(sliced, period_ending_at(&quota->calendar, usage.resets_at),
							slices);
	probe_end(probe);

	memcpy(row, quota->key, sizeof(quota->key));
	set_usage(table, row, &usage);
	row[table->nkeys + QUOTA_SLICES] = sliced;
	write->row = row;
	upsert_busy_bucket(quota->table, write);
	write->row = NULL;
	CommandCounterIncrement();
	return !write->missed;
}

/* Claims the first free bucket that the clock offers in a band. */
static void
claim_in_band(const Quota *quota, Probe *probe, Band band, Claim *claim)
{
	Spread spread;

	(void) spread_first(&spread, quota->table->relid, hash_combine(quota->hash, band),
						SPREAD_BY_CLOCK);
	while (!claim_if_free(probe, quota->key, quota->hash,
						  first_bucket_in(band) + spread.slot, claim))
	{
		(void) spread_next(&spread);
		if (spread.width > BUCKETS_PER_BAND)
			ereport(ERROR, errcode(ERRCODE_PROGRAM_LIMIT_EXCEEDED),
					errmsg("too many buckets of a quota are in use"));
	}
	spread_taken(&spread);
}

/* The likely bucket, unless it is NO_BUCKET, is tried first. */
void
charge_quota(const Quota *quota, Band band, int32 likely_bucket, const Usage *change,
			 const Slice *slices)
{
	BucketWrite write;
	Probe probe;

	do
	{
		probe_begin(&probe, quota->table,
					IsolationUsesXactSnapshot() ? GetTransactionSnapshot() : NULL);
		if (likely_bucket == NO_BUCKET ||
			!claim_if_free(&probe, quota->key, quota->hash, likely_bucket,
						   &write.claim))
			claim_in_band(quota, &probe, band, &write.claim);
	} while (!charge_claimed(quota, &probe, &write, change, slices));
}

/* Charges a change to one period's totals, if it is any, with the slice that it needs. */
void
charge_surveyed(const QuotaSurvey *survey, Band band, const Usage *change)
{
	int64 used = change->used[AGE_CURRENT];
	Slice slices[LIVE_AGES] = {0};
	bool is_sliced =
		used != 0 && age_in(survey->period, change->resets_at) == AGE_CURRENT;

	if (usage_is_zero(change))
		return;
	if (is_sliced)
		slices[AGE_CURRENT] =
			used > 0 ? slice_for_take(&survey->quota->calendar, survey->period,
									  survey->now, used)
					 : slice_for_giving_back(&survey->schedule, survey->period,
											 AGE_CURRENT, -used);
	charge_quota(survey->quota, band, vacant_bucket(survey, band), change,
				 is_sliced ? slices : NULL);
}
