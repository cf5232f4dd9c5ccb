/*
 * survey.c
 *		Adding up a quota, with what open transactions have taken.
 *
 * Locking rules: whoever raises a quota's sum holds its brief lock from the survey
 * to the write.  So a survey finds every such write in the table, committed or not.
 * The holder only ever tries for claims and rows, and so waits for nothing but DDL.
 *
 * Snapshot rules: a survey reads every row version, which takes no predicate locks,
 * and sorts them by the latest snapshot at every isolation level.  Those that it
 * sees are firm.  A bucket that another transaction is changing could end as any
 * of its versions, by a rollback to a savepoint, so the greatest one counts.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/transam.h"
#include "access/xact.h"
#include "utils/snapmgr.h"
#include "utils/timestamp.h"

#include "quota/quota.h"

/* The versions of one bucket, as used plus reserved */
typedef struct Tally
{
	int32 bucket;
	int64 firm[LIVE_AGES];
	int64 peak[LIVE_AGES]; /* of the open ones */
	bool is_ours;
	bool is_open;
	bool
		is_new; /* the open ones start from nothing, though the bucket may have a row */
} Tally;

static int64
total_of(const Usage *usage, Age age)
{
	return wrapping_add(usage->used[age], usage->reserved[age]);
}

static void
count_firm(QuotaSurvey *survey, Tally *tally, const Usage *usage)
{
	usage_add(&survey->quota->calendar, &survey->firm, usage);
	for (Age age = 0; age < LIVE_AGES; age++)
		tally->firm[age] = total_of(usage, age);
}

static void
count_open(Tally *tally, const Usage *usage, HeapTupleHeader header)
{
	for (Age age = 0; age < LIVE_AGES; age++)
		if (!tally->is_open ||
			wrapping_subtract(total_of(usage, age), tally->peak[age]) > 0)
			tally->peak[age] = total_of(usage, age);
	tally->is_open = true;
	tally->is_new |= !(header->t_infomask & HEAP_UPDATED);
}

static void
note_vacancy(QuotaSurvey *survey, const Tally *tally)
{
	Vacancies *vacancies;

	if (!is_own_bucket(tally->bucket))
		return;
	vacancies = &survey->vacancies[band_of(tally->bucket)];
	if (vacancies->unused == tally->bucket)
		vacancies->unused++;
	if (tally->is_ours)
		vacancies->own = tally->bucket;
	else if (!tally->is_open && vacancies->nidle < (int) lengthof(vacancies->idle))
		vacancies->idle[vacancies->nidle++] = tally->bucket;
}

static void
close_tally(QuotaSurvey *survey, const Tally *tally)
{
	note_vacancy(survey, tally);
	for (Age age = 0; tally->is_open && age < LIVE_AGES; age++)
	{
		int64 growth =
			wrapping_subtract(tally->peak[age], tally->is_new ? 0 : tally->firm[age]);

		survey->open[age] = saturating_add(survey->open[age], Max(growth, 0));
	}
}

/* Was a version written by another transaction, which may yet commit it? */
static bool
is_open(HeapTupleHeader header, Snapshot snapshot)
{
	TransactionId xmin = HeapTupleHeaderGetXmin(header);

	return !HeapTupleHeaderXminInvalid(header) && XidInMVCCSnapshot(xmin, snapshot) &&
		   !TransactionIdDidAbort(xmin);
}

/*
 * Reads the last version of a bucket that this transaction has written, if it has
 * one.  The earlier ones cannot be pruned, and reading them all at each call would
 * take quadratic time.
 */
static bool
read_own_row(QuotaSurvey *survey, int32 bucket, Usage *usage)
{
	NullableDatum row[QUOTA_COLUMNS];
	BucketScan scan;
	bool found;

	bucket_scan_begin(&scan, survey->quota->table, SnapshotSelf, SCAN_BUCKET);
	bucket_scan_seek(&scan, survey->quota->key, bucket);
	if ((found = bucket_scan_next(&scan)))
	{
		(void) read_stored_row(scan.table, scan.slot, row);
		*usage = usage_of(row);
	}
	bucket_scan_end(&scan);
	return found;
}

/* Returns the end of the survey's period, or stops at a later one that it finds in use. */
static TimestampTz
add_up_rows(QuotaSurvey *survey, BucketScan *scan)
{
	Tally tally = {.bucket = NO_BUCKET};

	bucket_scan_seek(scan, survey->quota->key, PG_INT32_MIN);
	while (bucket_scan_next(scan))
	{
		HeapTupleHeader header =
			ExecFetchSlotHeapTuple(scan->slot, false, NULL)->t_data;
		bool firm =
			table_tuple_satisfies_snapshot(scan->heap, scan->slot, survey->snapshot);
		bool ours = TransactionIdIsCurrentTransactionId(HeapTupleHeaderGetXmin(header));
		NullableDatum row[QUOTA_COLUMNS];
		int32 bucket;
		Usage usage;

		if (!firm && !ours && !is_open(header, survey->snapshot))
			continue;
		bucket = read_stored_row(scan->table, scan->slot, row);
		usage = usage_of(row);
		if (ours)
		{
			if (bucket < PG_INT32_MAX)
				bucket_scan_seek(scan, survey->quota->key, bucket + 1);
			else if (!firm)
				continue;
			if (!read_own_row(survey, bucket, &usage))
				continue;
		}
		if (usage.resets_at > survey->period.end)
			return usage.resets_at;

		if (bucket != tally.bucket)
		{
			close_tally(survey, &tally);
			tally = (Tally){.bucket = bucket, .is_ours = ours};
		}
		usage = usage_in(&usage, survey->period);
		if (firm || ours)
			count_firm(survey, &tally, &usage);
		else
			count_open(&tally, &usage, header);
	}
	close_tally(survey, &tally);
	return survey->period.end;
}

/* Reads the clock, and adds up a quota's rows.  Without its lock, open takes can be missed. */
void
survey_begin(QuotaSurvey *survey, const Quota *quota, bool lock)
{
	TimestampTz time;
	BucketScan scan;

	*survey = (QuotaSurvey){.quota = quota};
	bucket_scan_begin(&scan, quota->table, SnapshotAny, SCAN_FROM_BUCKET);
	CommandCounterIncrement();

	if (lock)
		lock_key_briefly(quota->table, quota->hash, &survey->lock);
	survey->snapshot = RegisterSnapshot(GetLatestSnapshot());
	time = survey->now = GetCurrentTimestamp();

	/* Once a period is in use, no clock can go back to an earlier one. */
	do
	{
		survey->period = period_at(&quota->calendar, time);
		survey->firm = (Usage){.resets_at = survey->period.end};
		memset(survey->open, 0, sizeof(survey->open));
		for (Band band = 0; band < NUM_BANDS; band++)
			survey->vacancies[band] = (Vacancies){NO_BUCKET, first_bucket_in(band)};
		time = add_up_rows(survey, &scan) - 1;
	} while (time >= survey->period.end);
	bucket_scan_end(&scan);
}

void
survey_end(QuotaSurvey *survey)
{
	claim_release(&survey->lock);
	UnregisterSnapshot(survey->snapshot);
}

/*
 * A transaction goes back to its own bucket, so as to hold only one in a band.  Every
 * row costs each survey, so the clock picks among those that exist, if any is idle.
 */
int32
vacant_bucket(const QuotaSurvey *survey, Band band)
{
	const Vacancies *vacancies = &survey->vacancies[band];

	if (vacancies->own != NO_BUCKET)
		return vacancies->own;
	if (vacancies->nidle > 0)
		return vacancies->idle[(uint64) survey->now % vacancies->nidle];
	return band_of(vacancies->unused) == band ? vacancies->unused : NO_BUCKET;
}

/* Raises an error unless a period's sum stays in range, whichever transactions commit. */
void
check_room_in_bigint(const QuotaSurvey *survey, Age age, int64 amount)
{
	int64 sum = saturating_add(Max(total_of(&survey->firm, age), 0), survey->open[age]);

	if (amount > PG_INT64_MAX - sum)
		ereport(ERROR, errcode(ERRCODE_NUMERIC_VALUE_OUT_OF_RANGE),
				errmsg("use of a quota is out of range for type bigint"));
}
