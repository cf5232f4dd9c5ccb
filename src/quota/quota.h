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

#include "datatype/timestamp.h"

#include "table/kind.h"
#include "write/upsert.h"

/* The positions in a row of sc_quota_buckets */
enum
{
	QUOTA_KEY,
	QUOTA_PERIOD,
	QUOTA_MONTHLY, /* because '1 month' equals '30 days' */
	QUOTA_ORIGIN,
	QUOTA_KEY_COLUMNS,
	QUOTA_RESETS_AT = QUOTA_KEY_COLUMNS,
	QUOTA_USED,
	QUOTA_RESERVED,
	QUOTA_PREVIOUS_USED,
	QUOTA_PREVIOUS_RESERVED,
	QUOTA_COLUMNS
};

#define QUOTA_VIEW "sc_quotas"

/* A length of time: either months or microseconds, unless it is a reservation's lifetime */
typedef struct Span
{
	int32 months;
	int64 usecs;
} Span;

typedef struct Calendar
{
	Span length;
	TimestampTz origin;
} Calendar;

typedef struct Period
{
	TimestampTz start;
	TimestampTz end; /* the start of the next */
} Period;

typedef struct Quota
{
	CounterTable *table;
	NullableDatum key[QUOTA_KEY_COLUMNS];
	uint32 hash;
	Calendar calendar;
} Quota;

/* The periods that still count */
typedef enum Age
{
	AGE_CURRENT,
	AGE_PREVIOUS,
	AGE_LAPSED
} Age;

#define LIVE_AGES AGE_LAPSED

/* The merged columns of a row, of several, or of a change to one */
typedef struct Usage
{
	TimestampTz resets_at;
	int64 used[LIVE_AGES];
	int64 reserved[LIVE_AGES];
} Usage;

/*
 * Each node's buckets are divided into bands.  Other transactions count an open
 * one by the most that it has made each row grow.  If it could give back in the
 * row where it takes, they would miss the take.
 */
typedef enum Band
{
	BAND_ADMISSIONS,  /* takes, reservations, and settlements that add */
	BAND_CORRECTIONS, /* settlements that give back, and releases */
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

/* A quota at one moment */
typedef struct QuotaSurvey
{
	const Quota *quota;
	Claim lock;
	Snapshot snapshot;
	TimestampTz now;
	Period period;		   /* later than now, if the clock has stepped back */
	Usage firm;			   /* what is committed, or is this transaction's */
	int64 open[LIVE_AGES]; /* the most that other transactions could add */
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
	bool allowed;
	int64 remaining;
	int64 wait_usecs; /* negative if the amount could never fit */
	TimestampTz resets_at;
	NullableDatum reservation;
} Answer;

/* calendar.c */
extern Span span_of(const Interval *interval, const char *name);
extern TimestampTz time_after(TimestampTz time, Span span);
extern Calendar calendar_of(const NullableDatum *key);
extern Period period_at(const Calendar *calendar, TimestampTz time);
extern TimestampTz lapse_of(const Calendar *calendar, TimestampTz resets_at);

/* usage.c */
extern Quota quota_of(CounterTable *table, const NullableDatum *key);
extern Usage usage_of(const NullableDatum *row);
extern void set_usage(NullableDatum *row, const Usage *usage);
extern Usage usage_in(const Usage *usage, Period period);
extern void usage_add(const Calendar *calendar, Usage *sum, const Usage *addend);
extern bool usage_is_zero(const Usage *usage);

/* survey.c */
extern void survey_begin(QuotaSurvey *survey, const Quota *quota, bool lock);
extern void survey_end(QuotaSurvey *survey);
extern int32 vacant_bucket(const QuotaSurvey *survey, Band band);
extern void check_room_in_bigint(const QuotaSurvey *survey, Age age, int64 amount);

/* charge.c */
extern void charge_quota(const Quota *quota, Band band, int32 likely_bucket,
						 const Usage *change);
extern bool charge_claimed(const Quota *quota, Probe *probe, BucketWrite *write,
						   const Usage *change);

/* take.c */
extern Answer quota_take(const Quota *quota, const Request *request);

/* settle.c */
extern bool quota_settle(CounterTable *table, Datum id, int64 amount);

/* reset.c */
extern bool quota_reset(CounterTable *table, const NullableDatum *scanned);

/* sweep.c */
extern bool quota_needs_sweep(const CounterTable *table, const NullableDatum *row,
							  int32 bucket);
extern void list_expired_keys(struct Compaction *compaction, CounterTable *table);
extern int quota_sweep(CounterTable *table, const NullableDatum *key);

/* quota.c */
extern const CounterKind quota_kind;

static inline int64
wrapping_add(int64 a, int64 b)
{
	return (int64) ((uint64) a + (uint64) b);
}

static inline int64
wrapping_subtract(int64 a, int64 b)
{
	return (int64) ((uint64) a - (uint64) b);
}

/* For amounts that are not negative.  No limit exceeds the top of the range. */
static inline int64
saturating_add(int64 a, int64 b)
{
	return a > PG_INT64_MAX - b ? PG_INT64_MAX : a + b;
}

/* Of the period that ends at resets_at, seen from another */
static inline Age
age_in(Period period, TimestampTz resets_at)
{
	if (resets_at == period.end)
		return AGE_CURRENT;
	return resets_at == period.start ? AGE_PREVIOUS : AGE_LAPSED;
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
