/*
 * quota.h
 *		Quotas: counters that admit only so much in each period.
 *
 * A row holds its share of two periods: the one that ends at its resets_at, and
 * the one before.  A write in a later period rolls it forward, so a key needs no
 * new rows as time passes.  Every write is a change that is added to a free row
 * at the call.  Nothing moves between rows, and no write waits for one.
 *
 * The rows' reserved amounts add up to the reservations that are not released.
 * One that has expired is subtracted by readers, until a sweep releases it.
 *
 * A single row may pass the range of bigint, as reservations are added to one and
 * taken off another.  So rows add up modulo 2^64, and writers see to it that the
 * true sum is in range.
 */
#ifndef SC_QUOTA_H
#define SC_QUOTA_H

#include "quota/slices.h"
#include "table/kind.h"
#include "write/upsert.h"

/* The positions in a row of sc_quota_buckets.  Under 1.1's catalog each part lacks its last. */
enum
{
	QUOTA_KEY,
	QUOTA_PERIOD,
	QUOTA_MONTHLY, /* because '1 month' equals '30 days' */
	QUOTA_ORIGIN,
	QUOTA_TIME_ZONE,
	QUOTA_KEY_COLUMNS
};

/* These count from the end of the key. */
enum
{
	QUOTA_RESETS_AT,
	QUOTA_USED,
	QUOTA_RESERVED,
	QUOTA_PREVIOUS_USED,
	QUOTA_PREVIOUS_RESERVED,
	QUOTA_SLICES,
	QUOTA_MERGED_COLUMNS
};

#define QUOTA_COLUMNS (QUOTA_KEY_COLUMNS + QUOTA_MERGED_COLUMNS)
#define QUOTA_VIEW "sc_quotas"

typedef struct Quota
{
	CounterTable *table;
	NullableDatum key[QUOTA_KEY_COLUMNS];
	uint32 hash;
	Calendar calendar;
} Quota;

/* The totals of a row, of several, or of a change to one */
typedef struct Usage
{
	TimestampTz resets_at;
	int64 used[LIVE_AGES];
	int64 reserved[LIVE_AGES];
} Usage;

/*
 * Each node's buckets are divided into bands.  Other transactions count an open
 * one by the most that it has made each row grow.  If it could give back in the
 * row where it takes, they would miss the take.  Only a refund goes there, so that
 * they can tell it from a refund of what is committed; see quota_refund.
 */
typedef enum Band
{
	BAND_ADMISSIONS,  /* takes, reservations, and settlements that add */
	BAND_CORRECTIONS, /* refunds, settlements that give back, and releases */
	BAND_RESETS,	  /* one bucket, so that resets queue for it */
	NUM_BANDS
} Band;

#define BUCKETS_PER_BAND (BUCKETS_PER_NODE / 2 - 1)
#define NO_BUCKET (-1)

/* The buckets of one band that a survey found free to write */
typedef struct Vacancies
{
	int32 own;	  /* one that this transaction has written, or NO_BUCKET */
	int32 unused; /* the first that has no row */
	int32 idle[16];
	int nidle;
} Vacancies;

/* What a survey does beyond adding up */
#define SURVEY_LOCKED \
	0x1 /* without the quota's brief lock, open changes can be missed */
#define SURVEY_SLICES 0x2

/* A quota at one moment */
typedef struct QuotaSurvey
{
	const Quota *quota;
	int options;
	Claim lock;
	Snapshot snapshot;
	TimestampTz now;
	Period period;				 /* later than now, if the clock has stepped back */
	Usage firm;					 /* what is committed, or is this transaction's */
	int64 open[LIVE_AGES];		 /* the most that other transactions could add */
	int64 refundable[LIVE_AGES]; /* the least that this node's use could come to */
	Schedule schedule;			 /* of the firm and the open amounts */
	bool has_long_history;		 /* of versions that cannot be pruned */
	bool has_use;				 /* in some firm row, though others may cancel it */
	Vacancies vacancies[NUM_BANDS];
} QuotaSurvey;

typedef struct Request
{
	int64 limit;
	int64 amount;
	bool sliding;
	const Span *lifetime; /* of the reservation, or NULL for a take */
} Request;

typedef struct Answer
{
	Verdict verdict;
	TimestampTz resets_at;
	NullableDatum reservation;
} Answer;

/* usage.c */
extern Calendar calendar_of(const CounterTable *table, const NullableDatum *key);
extern Quota quota_of(CounterTable *table, const NullableDatum *key);
extern Usage usage_of(const CounterTable *table, const NullableDatum *row);
extern void set_usage(const CounterTable *table, NullableDatum *row,
					  const Usage *usage);
extern NullableDatum slices_of(const CounterTable *table, const NullableDatum *row);
extern Usage usage_in(const Usage *usage, Period period);
extern void usage_add(const Calendar *calendar, Usage *sum, const Usage *addend);
extern bool usage_is_zero(const Usage *usage);

/* survey.c */
extern void survey_begin(QuotaSurvey *survey, const Quota *quota, int options);
extern void survey_end(QuotaSurvey *survey);
extern int32 vacant_bucket(const QuotaSurvey *survey, Band band);
extern void check_room_in_bigint(const QuotaSurvey *survey, Age age, int64 amount);

/* charge.c */
extern void charge_quota(const Quota *quota, Band band, int32 likely_bucket,
						 const Usage *change, const Slice *slices);
extern void charge_surveyed(const QuotaSurvey *survey, Band band, const Usage *change);
extern bool charge_claimed(const Quota *quota, Probe *probe, BucketWrite *write,
						   const Usage *change, const Slice *slices);

/* take.c */
extern Answer quota_take(const Quota *quota, const Request *request);

/* settle.c */
extern bool quota_settle(CounterTable *table, Datum id, int64 amount);
extern int64 quota_refund(const Quota *quota, int64 amount, TimestampTz resets_at);

/* reset.c */
extern bool quota_reset(CounterTable *table, const NullableDatum *scanned);

/* sweep.c */
extern bool quota_needs_sweep(const CounterTable *table, const NullableDatum *row,
							  int32 bucket);
extern void list_expired_keys(struct Compaction *compaction, CounterTable *table);
extern int quota_sweep(CounterTable *table, const NullableDatum *key);
extern void sweep_if_unused(const QuotaSurvey *survey, const Usage *change);

/* kind.c */
extern const CounterKind quota_kind;
extern CounterTable *open_quotas(bool writing);

/* Is the table as 1.2 has it, with time zones and slices? */
static inline bool
has_all_columns(const CounterTable *table)
{
	return table->nkeys == QUOTA_KEY_COLUMNS;
}

/* For amounts that are not negative.  No limit exceeds the top of the range. */
static inline int64
saturating_add(int64 a, int64 b)
{
	return a > PG_INT64_MAX - b ? PG_INT64_MAX : a + b;
}

static inline int32
first_bucket_in(Band band)
{
	return first_own_bucket() + (int32) band * BUCKETS_PER_BAND;
}

/* Of one of this node's buckets */
static inline Band
band_of(int32 bucket)
{
	return (Band) ((bucket - first_own_bucket()) / BUCKETS_PER_BAND);
}

#endif /* SC_QUOTA_H */
