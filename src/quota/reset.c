/*
 * reset.c
 *		DELETE on the view: giving back what a quota has used and reserved.
 *
 * No row is deleted.  What the DELETE saw is subtracted in the bucket for resets, so
 * takes that it did not see survive, and it need not wait for them.  Reservations
 * are released, and can still be settled.
 *
 * Locking rules: we wait for the reset bucket, and then for each reservation that is
 * being settled.  The first wait holds no lock, so that the bucket's holder can reset
 * the quota again.  Between the two we take the brief lock, to see what refunds have
 * given back since the DELETE's snapshot, or may yet.
 *
 * Snapshot rules: if the DELETE's snapshot cannot see the reset bucket's row, another
 * reset has come first.  So a sweep keeps that row until every snapshot sees it.
 */
#include "postgres.h"

#include "access/xact.h"
#include "utils/lsyscache.h"
#include "utils/snapmgr.h"
#include "utils/timestamp.h"

#include "quota/reservations.h"
#include "remove/remove.h"
#include "write/changes.h"

static Quota
quota_of_view_row(CounterTable *table, const NullableDatum *scanned)
{
	NullableDatum key[QUOTA_KEY_COLUMNS];

	Assert(table->nkeys > QUOTA_ORIGIN);
	for (int i = 0; i <= table->nkeys + QUOTA_USED; i++)
		if (scanned[i].isnull && i != QUOTA_MONTHLY)
			ereport(
				ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				errmsg("view \"%s\" does not show column \"%s\" of its bucket table",
					   get_rel_name(table->view), table->columns[i].name));
	memcpy(key, scanned, table->nkeys * sizeof(NullableDatum));
	key[QUOTA_MONTHLY] = (NullableDatum){
		BoolGetDatum(DatumGetIntervalP(key[QUOTA_PERIOD].value)->month != 0)};
	return quota_of(table, key);
}

/* The view shows only the current period's use, and a sliding window reads two. */
static int64
previous_use(const Quota *quota, Period period, Snapshot snapshot)
{
	NullableDatum row[QUOTA_COLUMNS];
	int64 used = 0;
	BucketScan scan;

	bucket_scan_begin(&scan, quota->table, snapshot, SCAN_KEY);
	bucket_scan_seek(&scan, quota->key, 0);
	while (bucket_scan_next(&scan))
	{
		int32 bucket = read_stored_row(quota->table, scan.slot, row);
		Usage usage = usage_of(quota->table, row);

		/* Two nodes could both give the same use back. */
		usage = usage_in(&usage, period);
		if (!is_own_bucket(bucket) && !usage_is_zero(&usage))
			ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
					errmsg("cannot reset a quota that another node has used"),
					errhint("Raise its limit, or take under a new key."));
		used = wrapping_add(used, usage.used[AGE_PREVIOUS]);
	}
	bucket_scan_end(&scan);
	return used;
}

/* Begins a probe, and claims the reset bucket with it. */
static void
wait_for_reset_bucket(const Quota *quota, Probe *probe, Claim *claim)
{
	int32 bucket = first_bucket_in(BAND_RESETS);

	for (;;)
	{
		probe_begin(probe, quota->table, NULL);
		if (claim_if_free(probe, quota->key, quota->hash, bucket, claim))
			return;
		probe_end(probe);
		wait_for_bucket(quota->table, quota->hash, claim);
	}
}

/* Subtracts a use in the claimed bucket, but not past nothing.  False as for charge_claimed. */
static bool
give_back(const Quota *quota, Probe *probe, BucketWrite *write, const Usage *seen)
{
	Slice slices[LIVE_AGES];
	QuotaSurvey survey;
	Usage change;
	bool written;

	survey_begin(&survey, quota, SURVEY_LOCKED | SURVEY_SLICES);
	change = usage_in(seen, survey.period);
	for (Age age = 0; age < LIVE_AGES; age++)
	{
		int64 amount = Min(Max(change.used[age], 0), Max(survey.refundable[age], 0));

		change.used[age] = -amount;
		slices[age] =
			slice_for_giving_back(&survey.schedule, survey.period, age, amount);
	}
	written = charge_claimed(quota, probe, write, &change, slices);
	survey_end(&survey);
	return written;
}

/* False if another reset has come since the snapshot */
static bool
subtract_use(const Quota *quota, const Usage *seen, Snapshot snapshot)
{
	BucketWrite write;
	Probe probe;

	wait_for_reset_bucket(quota, &probe, &write.claim);
	if (write.claim.has_row &&
		!table_tuple_satisfies_snapshot(probe.scan.heap, probe.scan.slot, snapshot))
	{
		/* It is our own if a join has named the quota twice. */
		if (IsolationUsesXactSnapshot() &&
			!TransactionIdIsCurrentTransactionId(write.claim.xmin))
			report_concurrent_change(quota->table, quota->key);
		probe_end(&probe);
		claim_release(&write.claim);
		return false;
	}
	if (!give_back(quota, &probe, &write, seen))
		report_concurrent_change(quota->table, quota->key);
	return true;
}

/* Resets the quota of a row that DELETE has read, under the active snapshot. */
bool
quota_reset(CounterTable *table, const NullableDatum *scanned)
{
	Quota quota = quota_of_view_row(table, scanned);
	const NullableDatum *merged = scanned + table->nkeys;
	Period period = period_ending_at(
		&quota.calendar, DatumGetTimestampTz(merged[QUOTA_RESETS_AT].value));
	Snapshot snapshot = GetActiveSnapshot();
	Usage use = {period.end, .used = {DatumGetInt64(merged[QUOTA_USED].value),
									  previous_use(&quota, period, snapshot)}};
	Usage release = {period.end};
	Reservations reservations;
	bool is_first;

	reservations_open(&reservations, table, RowExclusiveLock);
	CommandCounterIncrement();
	if ((is_first = subtract_use(&quota, &use, snapshot)))
	{
		seek_expiring(&reservations, snapshot, quota.key, false, DT_NOBEGIN, DT_NOEND);
		(void) release_reservations(&reservations, &quota, true, &release);
		if (!usage_is_zero(&release))
			charge_quota(&quota, BAND_CORRECTIONS, NO_BUCKET, &release, NULL);
		note_lapse(GetCurrentTimestamp());
	}
	reservations_close(&reservations);
	return is_first;
}
