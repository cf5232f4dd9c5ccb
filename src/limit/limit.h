/*
 * limit.h
 *		What quotas, slots and throttles share.
 */
#ifndef SC_LIMIT_H
#define SC_LIMIT_H

#include "access/htup.h"
#include "datatype/timestamp.h"

#include "table/buckets.h"

/* This keeps every time that we work out well inside the range of timestamptz. */
#define MAX_SPAN_YEARS 1000
#define MAX_SPAN_USECS (USECS_PER_DAY * 366 * MAX_SPAN_YEARS)

/* A positive length of time.  That of a period has either months or microseconds. */
typedef struct Span
{
	int32 months;
	int64 usecs;
} Span;

/* What every limiter answers */
typedef struct Verdict
{
	bool allowed;
	int64 remaining;
	int64 wait_usecs; /* WAIT_FOREVER if the amount could never fit */
} Verdict;

#define WAIT_FOREVER (-1)

/* calls.c */
extern Span period_length(const Interval *period);
extern TimestampTz time_after(TimestampTz time, Span span);
extern int64 amount_argument(FunctionCallInfo fcinfo, int position, const char *name);
extern Span lifetime_argument(FunctionCallInfo fcinfo, int position);
extern Datum verdict_as_row(FunctionCallInfo fcinfo, TupleDesc *result_type,
							Verdict verdict, const NullableDatum *more);

/* lapse.c */
extern bool is_due_for_sweep(TimestampTz time);

/* versions.c */
extern Oid find_btree_on(Relation heap, int first_attnum, int count);
extern void seek_by_columns(BucketScan *scan, const NullableDatum *key, int first,
							int count);
extern HeapTupleHeader header_in(TupleTableSlot *version);
extern bool version_is_own(TupleTableSlot *version);
extern bool version_is_open(TupleTableSlot *version, Snapshot latest);
extern TransactionId open_remover(TupleTableSlot *version, Snapshot latest,
								  ItemPointer successor);

#endif /* SC_LIMIT_H */
