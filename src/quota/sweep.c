/*
 * sweep.c
 *		Compacting quotas: removing what no longer counts.
 *
 * That is rows whose periods have lapsed, rows that cancel each other out, and
 * reservations that have expired.  Live rows are never merged: while that was
 * uncommitted, others would count them twice.  Like a writer we never wait.
 *
 * Listing the keys also tells the upkeep worker when there will next be work.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/xact.h"
#include "storage/procarray.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"
#include "utils/timestamp.h"

#include "quota/reservations.h"
#include "remove/remove.h"
#include "write/changes.h"

static bool
adds_up_to_nothing(const Quota *quota)
{
	QuotaSurvey survey;

	survey_begin(&survey, quota, 0);
	survey_end(&survey);
	return usage_is_zero(&survey.firm);
}

bool
quota_needs_sweep(const CounterTable *table, const NullableDatum *row, int32 bucket)
{
	Quota quota = quota_of(unconstify(CounterTable *, table), row);
	Usage usage = usage_of(table, row);

	if (is_due_for_sweep(lapse_of(&quota.calendar, usage.resets_at)))
		return true;
	if (band_of(bucket) == BAND_ADMISSIONS && !usage_is_zero(&usage) &&
		usage.used[AGE_CURRENT] >= 0)
		return false;
	return (band_of(bucket) == BAND_RESETS || adds_up_to_nothing(&quota)) &&
		   is_due_for_sweep(DT_NOBEGIN);
}

void
list_expired_keys(Compaction *compaction, CounterTable *table)
{
	MemoryContext caller = CurrentMemoryContext;
	NullableDatum last_listed[QUOTA_KEY_COLUMNS];
	bool has_listed = false;
	Reservations reservations;
	const Reservation *found = &reservations.found;

	reservations_open(&reservations, table, AccessShareLock);
	seek_all(&reservations, GetActiveSnapshot());
	while (next_reservation(&reservations))
	{
		MemoryContextSwitchTo(compaction->scratch);
		if (found->node == own_node() &&
			is_due_for_sweep(found->expires_at + (found->released ? GRACE_USECS : 0)) &&
			(!has_listed || key_compare(table, found->key, last_listed) != 0))
		{
			MemoryContextReset(compaction->scratch);
			row_copy(table, last_listed, found->key, table->nkeys);
			list_key(compaction, table, last_listed);
			has_listed = true;
		}
		MemoryContextSwitchTo(caller);
	}
	reservations_close(&reservations);
}

static int
release_expired(Reservations *reservations, const Quota *quota, TimestampTz now)
{
	Usage change = {period_at(&quota->calendar, now).end};
	Snapshot latest = RegisterSnapshot(GetLatestSnapshot());
	int count;

	seek_expiring(reservations, latest, quota->key, false, DT_NOBEGIN, now);
	count = release_reservations(reservations, quota, false, &change);
	UnregisterSnapshot(latest);
	if (!usage_is_zero(&change))
	{
		charge_quota(quota, BAND_CORRECTIONS, NO_BUCKET, &change, NULL);
		note_lapse(lapse_of(&quota->calendar, change.resets_at));
	}
	return count;
}

/* Deletes those that can no longer be settled. */
static int
forget_reservations(Reservations *reservations, const Quota *quota, TimestampTz now)
{
	Snapshot latest = RegisterSnapshot(GetLatestSnapshot());
	List *tids = NIL;

	seek_expiring(reservations, latest, quota->key, true, DT_NOBEGIN,
				  now - GRACE_USECS);
	while (next_reservation(reservations))
		if (reservations->found.node == own_node() &&
			lock_reservation(reservations, false))
			tids = add_found_tid(reservations, tids);
	UnregisterSnapshot(latest);
	delete_reservations(reservations, tids);
	return list_length(tids);
}

/* This takes no predicate locks, since a settlement may be the caller. */
static List *
own_buckets(const Quota *quota)
{
	NullableDatum row[QUOTA_COLUMNS];
	Snapshot latest = RegisterSnapshot(GetLatestSnapshot());
	List *buckets = NIL;
	BucketScan scan;

	bucket_scan_begin(&scan, quota->table, SnapshotAny, SCAN_KEY);
	bucket_scan_seek(&scan, quota->key, 0);
	while (bucket_scan_next(&scan))
	{
		int32 bucket = read_stored_row(quota->table, scan.slot, row);

		if (is_own_bucket(bucket) &&
			table_tuple_satisfies_snapshot(scan.heap, scan.slot, latest))
			buckets = lappend_int(buckets, bucket);
	}
	bucket_scan_end(&scan);
	UnregisterSnapshot(latest);
	return buckets;
}

/* Could a DELETE that is still running have missed this reset?  See reset.c. */
static bool
is_recent_reset(const Probe *probe, int32 bucket)
{
	return band_of(bucket) == BAND_RESETS &&
		   !TransactionIdPrecedes(HeapTupleHeaderGetXmin(header_in(probe->scan.slot)),
								  GetOldestNonRemovableTransactionId(probe->scan.heap));
}

/*
 * Of the rows that are free, deletes the lapsed, and the rest if they add up to nothing.
 * Slices cancel out only among all of a quota's rows.
 */
static int
delete_idle_rows(const Quota *quota, TimestampTz now)
{
	Period period = period_at(&quota->calendar, now);
	List *buckets = own_buckets(quota);
	BucketWrite *claimed = palloc(list_length(buckets) * sizeof(BucketWrite));
	Usage sum = {period.end};
	List *lapsed = NIL;
	List *live = NIL;
	bool has_slices = false;
	int count = 0;
	ListCell *cell;
	Probe probe;

	probe_begin(&probe, quota->table, NULL);
	foreach(cell, buckets)
	{
		NullableDatum row[QUOTA_COLUMNS];
		Claim *claim = &claimed[count].claim;
		Usage usage;

		if (!claim_if_free(&probe, quota->key, quota->hash, lfirst_int(cell), claim))
			continue;
		count++;
		if (!claim->has_row)
			continue;
		(void) read_stored_row(quota->table, probe.scan.slot, row);
		usage = usage_of(quota->table, row);
		if (usage.resets_at < period.start - period.slack)
			lapsed = lappend(lapsed, &claim->tid);
		else if (!is_recent_reset(&probe, claim->bucket))
		{
			usage_add(&quota->calendar, &sum, &usage);
			live = lappend(live, &claim->tid);
			has_slices |= !slices_of(quota->table, row).isnull;
		}
	}
	probe_end(&probe);

	if (!usage_is_zero(&sum) ||
		(has_slices && list_length(lapsed) + list_length(live) < list_length(buckets)))
		live = NIL;
	delete_locked_rows(quota->table, list_concat(lapsed, live));
	release_claims(claimed, count);
	return list_length(buckets);
}

/* Compacts one key, and returns the number of rows that it dealt with. */
int
quota_sweep(CounterTable *table, const NullableDatum *key)
{
	Quota quota = quota_of(table, key);
	TimestampTz now = GetCurrentTimestamp();
	Reservations reservations;
	int rows;

	reservations_open(&reservations, table, RowExclusiveLock);
	CommandCounterIncrement();
	rows = release_expired(&reservations, &quota, now);
	rows += forget_reservations(&reservations, &quota, now);
	reservations_close(&reservations);
	return rows + delete_idle_rows(&quota, now);
}

/*
 * After a settlement that may leave the quota with nothing.  If others are using it, or each
 * row that we deleted would stay in the way of later surveys, the worker sees to it.  So it
 * does if a row has use: were we to write its bucket anew, others would take that for a refund.
 */
void
sweep_if_unused(const QuotaSurvey *survey, const Usage *change)
{
	Usage sum = survey->firm;

	usage_add(&survey->quota->calendar, &sum, change);
	if (usage_is_zero(&sum) && !survey->has_long_history && !survey->has_use)
		(void) delete_idle_rows(survey->quota, survey->now);
	if (survey->refundable[AGE_CURRENT] <= -change->used[AGE_CURRENT])
		note_lapse(survey->now);
}
