/*
 * survey.c
 *		Adding up a quota, with what open transactions have taken.
 *
 * Locking rules: whoever changes a quota's use holds its brief lock from the survey
 * to the write.  So a survey finds every such write in the table, committed or not.
 * The holder only ever tries for claims and rows, and so waits for nothing but DDL.
 *
 * Snapshot rules: those of limit/versions.c.  A bucket that another transaction is
 * changing could end as any of its versions, by a rollback to a savepoint.  So the
 * greatest one counts against a take, and the least one limits what is given back.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/xact.h"
#include "miscadmin.h"
#include "utils/snapmgr.h"
#include "utils/timestamp.h"

#include "quota/quota.h"

/* More superseded versions of one row than pruning would leave, if it could work */
#define LONG_HISTORY 32

/* The versions of one bucket */
typedef struct Tally
{
	int32 bucket;
	bool is_ours;
	bool is_open;
	bool
		is_new; /* the open ones start from nothing, though the bucket may have a row */
	bool is_scanned; /* its history could not be passed over */
	Usage firm;
	int64 peak[LIVE_AGES];		/* of the open ones, by weight_of */
	int64 trough[LIVE_AGES];	/* of the open ones, as used */
	int64 peak_used[LIVE_AGES]; /* of the version whose slices are kept */
	TimestampTz resets_at;		/* the latest of all */
	RowSlices firm_slices;
	RowSlices peak_slices;
} Tally;

static int64
total_of(const Usage *usage, Age age)
{
	return wrapping_add(usage->used[age], usage->reserved[age]);
}

/*
 * What a version is compared by.  A refund cancels the takes that leave a window first,
 * so it makes up for no later take in the same row.
 */
static int64
weight_of(const Usage *usage, const RowSlices *slices, Period period, Age age)
{
	return wrapping_add(total_of(usage, age),
						age == AGE_PREVIOUS ? amount_cancelled(slices, period) : 0);
}

static void
begin_tally(Tally *tally, int32 bucket)
{
	memset(tally, 0, offsetof(Tally, firm_slices));
	tally->bucket = bucket;
	tally->resets_at = DT_NOBEGIN;
	tally->firm_slices.count = tally->peak_slices.count = 0;
}

static void
count_open(Tally *tally, const Usage *usage, const RowSlices *slices, Period period)
{
	for (Age age = 0; age < LIVE_AGES; age++)
	{
		int64 weight = weight_of(usage, slices, period, age);

		if (!tally->is_open || wrapping_subtract(weight, tally->peak[age]) > 0)
		{
			tally->peak[age] = weight;
			tally->peak_slices = *slices;
			memcpy(tally->peak_used, usage->used, sizeof(usage->used));
		}
		if (!tally->is_open ||
			wrapping_subtract(usage->used[age], tally->trough[age]) < 0)
			tally->trough[age] = usage->used[age];
	}
	tally->is_open = true;
}

static void
count_version(const QuotaSurvey *survey, Tally *tally, TupleTableSlot *version,
			  bool firm)
{
	const CounterTable *table = survey->quota->table;
	NullableDatum row[QUOTA_COLUMNS];
	RowSlices open_slices;
	Usage usage;

	(void) read_stored_row(table, version, row);
	usage = usage_of(table, row);
	tally->resets_at = Max(tally->resets_at, usage.resets_at);
	usage = usage_in(&usage, survey->period);
	read_slices(survey->options & SURVEY_SLICES ? slices_of(table, row)
												: (NullableDatum){.isnull = true},
				firm ? &tally->firm_slices : &open_slices);
	if (firm)
	{
		tally->firm = usage;
		tally->is_ours = version_is_own(version);
	}
	else
	{
		count_open(tally, &usage, &open_slices, survey->period);
		tally->is_new |= !(header_in(version)->t_infomask & HEAP_UPDATED);
	}
}

static void
note_vacancy(QuotaSurvey *survey, const Tally *tally)
{
	Vacancies *vacancies = &survey->vacancies[band_of(tally->bucket)];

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
	Usage *sum = &survey->firm;
	bool is_own = is_own_bucket(tally->bucket);
	bool counts_peak_use = tally->is_open;

	if (tally->resets_at == DT_NOBEGIN)
		return;
	sum->resets_at = Max(sum->resets_at, tally->resets_at);
	survey->has_use |= tally->firm.used[AGE_CURRENT] != 0;
	for (Age age = 0; age < LIVE_AGES; age++)
	{
		int64 used = tally->firm.used[age];

		sum->used[age] = wrapping_add(sum->used[age], used);
		sum->reserved[age] =
			wrapping_add(sum->reserved[age], tally->firm.reserved[age]);
		if (tally->is_open)
		{
			int64 base_used = tally->is_new ? 0 : used;
			int64 base = tally->is_new ? 0
									   : weight_of(&tally->firm, &tally->firm_slices,
												   survey->period, age);
			int64 growth = wrapping_subtract(tally->peak[age], base);
			int64 loss = wrapping_subtract(Max(base_used, used), tally->trough[age]);

			survey->open[age] = saturating_add(survey->open[age], Max(growth, 0));
			used = wrapping_subtract(used, Max(loss, 0));

			/* A slice must take no more out of the window than was counted for it. */
			counts_peak_use &=
				wrapping_subtract(tally->peak_used[age], base_used) <= Max(growth, 0) &&
				loss <= 0;
		}
		if (is_own)
			survey->refundable[age] = wrapping_add(survey->refundable[age], used);
	}
	schedule_add(&survey->schedule,
				 counts_peak_use ? &tally->peak_slices : &tally->firm_slices);
	if (is_own)
		note_vacancy(survey, tally);
}

/* Counts a firm version and those that replace it.  False unless they end in a row. */
static bool
count_successors(const QuotaSurvey *survey, Tally *tally, BucketScan *scan)
{
	ItemPointerData next;
	TransactionId remover;

	count_version(survey, tally, scan->slot, true);
	while (TransactionIdIsValid(remover =
									open_remover(scan->slot, survey->snapshot, &next)))
	{
		CHECK_FOR_INTERRUPTS();
		if (ItemPointerEquals(&next, &scan->slot->tts_tid) ||
			!table_tuple_fetch_row_version(scan->heap, &next, SnapshotAny,
										   scan->slot) ||
			HeapTupleHeaderGetRawXmin(header_in(scan->slot)) != remover)
			return false;
		count_version(survey, tally, scan->slot, false);
	}
	return true;
}

/*
 * Tallies a bucket anew, from the newest end of its history.  No version can be pruned
 * while its transaction is open or an older snapshot is held, and reading them all at
 * each call would take quadratic time.  False if the row is deleted, or about to be.
 */
static bool
tally_from_newest(const QuotaSurvey *survey, Tally *tally)
{
	BucketScan scan;
	Tally anew;
	bool found = false;

	begin_tally(&anew, tally->bucket);
	bucket_scan_begin(&scan, survey->quota->table, SnapshotAny, SCAN_BUCKET);
	bucket_scan_seek(&scan, survey->quota->key, tally->bucket);
	while (!found && bucket_scan_next(&scan))
		found = table_tuple_satisfies_snapshot(scan.heap, scan.slot, survey->snapshot);
	found = found && count_successors(survey, &anew, &scan);
	bucket_scan_end(&scan);

	if (found)
		*tally = anew;
	else
		tally->is_scanned = true;
	return found;
}

static void
add_up_rows(QuotaSurvey *survey, BucketScan *scan)
{
	int superseded = 0;
	Tally tally;

	survey->firm = (Usage){.resets_at = survey->period.end};
	memset(survey->open, 0, sizeof(survey->open));
	memset(survey->refundable, 0, sizeof(survey->refundable));
	survey->schedule.count = 0;
	for (Band band = 0; band < NUM_BANDS; band++)
		survey->vacancies[band] = (Vacancies){NO_BUCKET, first_bucket_in(band)};

	begin_tally(&tally, NO_BUCKET);
	bucket_scan_seek(scan, survey->quota->key, PG_INT32_MIN);
	while (bucket_scan_next(scan))
	{
		bool firm =
			table_tuple_satisfies_snapshot(scan->heap, scan->slot, survey->snapshot);
		bool live = firm || version_is_open(scan->slot, survey->snapshot);
		bool isnull;
		int32 bucket;

		if (!live && ++superseded < LONG_HISTORY)
			continue;
		superseded = 0;
		survey->has_long_history |= !live;
		bucket = DatumGetInt32(
			slot_getattr(scan->slot, scan->table->bucket.attnum, &isnull));
		if (bucket != tally.bucket)
		{
			close_tally(survey, &tally);
			begin_tally(&tally, bucket);
		}

		if (firm && (survey->options & SURVEY_LOCKED))
			remember_place(scan, survey->quota->hash, bucket);
		if (live)
			count_version(survey, &tally, scan->slot, firm);
		else if (!tally.is_scanned && tally_from_newest(survey, &tally))
		{
			if (bucket == PG_INT32_MAX)
				break;
			bucket_scan_seek(scan, survey->quota->key, bucket + 1);
		}
	}
	close_tally(survey, &tally);
}

/* Reads the clock, and adds up a quota's rows. */
void
survey_begin(QuotaSurvey *survey, const Quota *quota, int options)
{
	BucketScan scan;

	*survey = (QuotaSurvey){.quota = quota, .options = options};
	bucket_scan_begin(&scan, quota->table, SnapshotAny, SCAN_FROM_BUCKET);
	CommandCounterIncrement();

	if (options & SURVEY_LOCKED)
		lock_key_briefly(quota->table, quota->hash, &survey->lock);
	survey->snapshot = RegisterSnapshot(GetLatestSnapshot());
	survey->now = GetCurrentTimestamp();

	/* Once a period is in use, no clock can go back to an earlier one. */
	survey->period = period_at(&quota->calendar, survey->now);
	add_up_rows(survey, &scan);
	while (is_ahead_of(survey->period, survey->firm.resets_at))
	{
		survey->period = period_ending_at(&quota->calendar, survey->firm.resets_at);
		add_up_rows(survey, &scan);
	}
	survey->firm.resets_at = survey->period.end;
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
