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
 * the quota again.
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

	for (int i = 0; i <= QUOTA_USED; i++)
		if (scanned[i].isnull && i != QUOTA_MONTHLY)
			ereport(
				ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				errmsg("view \"%s\" does not show column \"%s\" of its bucket table",
					   get_rel_name(table->view), table->columns[i].name));
	memcpy(key, scanned, sizeof(key));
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
		Usage usage = usage_of(row);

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

/* False if another reset has come since the snapshot */
static bool
subtract_use(const Quota *quota, const Usage *change, Snapshot snapshot)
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
	if (!charge_claimed(quota, &probe, &write, change))
		report_concurrent_change(quota->table, quota->key);
	return true;
}

/* Resets the quota of a row that DELETE has read, under the active snapshot. */
bool
quota_reset(CounterTable *table, const NullableDatum *scanned)
{
	Quota quota = quota_of_view_row(table, scanned);
	Period period = period_at(&quota.calendar,
							  DatumGetTimestampTz(scanned[QUOTA_RESETS_AT].value) - 1);
	Snapshot snapshot = GetActiveSnapshot();
	Usage use = {
		period.end,
		.used = {wrapping_subtract(0, DatumGetInt64(scanned[QUOTA_USED].value)),
				 wrapping_subtract(0, previous_use(&quota, period, snapshot))}};
	Usage release = {period.end};
	Reservations reservations;
	bool is_first;

	reservations_open(&reservations, RowExclusiveLock);
	CommandCounterIncrement();
	if ((is_first = subtract_use(&quota, &use, snapshot)))
	{
		seek_expiring(&reservations, snapshot, quota.key, false, DT_NOBEGIN, DT_NOEND);
		(void) release_reservations(&reservations, &quota, true, &release);
		if (!usage_is_zero(&release))
			charge_quota(&quota, BAND_CORRECTIONS, NO_BUCKET, &release);
		note_lapse(GetCurrentTimestamp());
	}
	reservations_close(&reservations);
	return is_first;
}
