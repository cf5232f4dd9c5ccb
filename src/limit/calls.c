/*
 * calls.c
 *		The arguments and the results of the limiters' functions.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "common/int.h"
#include "funcapi.h"
#include "utils/fmgrprotos.h"
#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "limit/limit.h"
#include "support/arguments.h"
#include "table/table.h"

#define MIN_PERIOD_USECS 1000

#define VERDICT_COLUMNS 3
#define MAX_RESULT_COLUMNS 5

/* Raises an error unless an interval is a positive length of time. */
static Span
span_of(const Interval *interval, const char *name)
{
	Span span = {.months = interval->month};
	bool overflows = pg_mul_s64_overflow(interval->day, USECS_PER_DAY, &span.usecs) ||
					 pg_add_s64_overflow(span.usecs, interval->time, &span.usecs);

	if (span.months < 0 ||
		(overflows ? interval->day < 0
				   : span.usecs < 0 || (span.usecs == 0 && span.months == 0)))
		ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
				errmsg("%s must be positive", name));
	if (overflows || span.months > MAX_SPAN_YEARS * MONTHS_PER_YEAR ||
		span.usecs > MAX_SPAN_USECS)
		ereport(ERROR, errcode(ERRCODE_NUMERIC_VALUE_OUT_OF_RANGE),
				errmsg("%s is out of range", name),
				errdetail("The limit is %d years.", MAX_SPAN_YEARS));
	return span;
}

/* Raises an error unless an interval can be a period. */
Span
period_length(const Interval *period)
{
	Span length = span_of(period, "period");

	if (period->month != 0 && (period->day != 0 || period->time != 0))
		ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
				errmsg("period cannot mix months with smaller units"),
				errhint("Give whole months or years, or else days and less."));
	if (length.months == 0 && length.usecs < MIN_PERIOD_USECS)
		ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
				errmsg("period must be at least one millisecond"));
	return length;
}

/* On a clock that is never changed, whatever the session's time zone */
TimestampTz
time_after(TimestampTz time, Span span)
{
	Interval interval = {.month = span.months, .time = span.usecs};

	return DatumGetTimestamp(DirectFunctionCall2(
		timestamp_pl_interval, TimestampGetDatum(time), IntervalPGetDatum(&interval)));
}

int64
amount_argument(FunctionCallInfo fcinfo, int position, const char *name)
{
	Datum given = required_argument(fcinfo, position, name).value;
	int64 amount = DatumGetInt64(given);

	if (amount < 0)
		ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
				errmsg("%s must not be negative", name));
	return amount;
}

Span
lifetime_argument(FunctionCallInfo fcinfo, int position)
{
	Datum given = required_argument(fcinfo, position, "expires_after").value;

	return span_of(DatumGetIntervalP(given), "expires_after");
}

/*
 * A function's result: (allowed, remaining, retry_after), and as many more columns
 * as it declares.  Its type is kept in *result_type, a static variable.
 *
 * Such functions are declared SETOF, though they give one row.  PostgreSQL would
 * otherwise make a call for each column of "(f()).*", and each would take.
 */
Datum
verdict_as_row(FunctionCallInfo fcinfo, TupleDesc *result_type, Verdict verdict,
			   const NullableDatum *more)
{
	Datum values[MAX_RESULT_COLUMNS] = {
		BoolGetDatum(verdict.allowed), Int64GetDatum(verdict.remaining),
		Float8GetDatum((double) verdict.wait_usecs / USECS_PER_SEC)};
	bool isnull[MAX_RESULT_COLUMNS] = {false, false,
									   verdict.wait_usecs == WAIT_FOREVER};

	if (*result_type == NULL)
	{
		MemoryContext caller;
		TupleDesc declared;

		if (get_call_result_type(fcinfo, NULL, &declared) != TYPEFUNC_COMPOSITE)
			elog(ERROR, "return type must be a row type");
		caller = MemoryContextSwitchTo(TopMemoryContext);
		*result_type = BlessTupleDesc(CreateTupleDescCopy(declared));
		MemoryContextSwitchTo(caller);
	}
	Assert((*result_type)->natts <= MAX_RESULT_COLUMNS);
	for (int i = VERDICT_COLUMNS; i < (*result_type)->natts; i++)
	{
		values[i] = more[i - VERDICT_COLUMNS].value;
		isnull[i] = more[i - VERDICT_COLUMNS].isnull;
	}
	return HeapTupleGetDatum(heap_form_tuple(*result_type, values, isnull));
}
