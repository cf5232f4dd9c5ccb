/*
 * stats.c
 *		The arithmetic of sc_stats.
 *
 * Results match PostgreSQL's aggregates over numeric to the last digit.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "common/hashfn.h"
#include "funcapi.h"
#include "utils/builtins.h"
#include "utils/numeric.h"

#include "typed/stats.h"

PG_FUNCTION_INFO_V1(sc_stats_merge);
PG_FUNCTION_INFO_V1(sc_stats_eq);
PG_FUNCTION_INFO_V1(sc_stats_hash);
PG_FUNCTION_INFO_V1(sc_avg);
PG_FUNCTION_INFO_V1(sc_stddev);
PG_FUNCTION_INFO_V1(sc_summary);

static Datum
as_numeric(int64 value)
{
	return NumericGetDatum(int64_to_numeric(value));
}

static Datum
multiply(Datum a, Datum b)
{
	return DirectFunctionCall2(numeric_mul, a, b);
}

Datum
sc_stats_merge(PG_FUNCTION_ARGS)
{
	static const PGFunction merges[STATS_FIELDS] = {[STATS_SUM] = numeric_add,
													[STATS_SQUARES] = numeric_add,
													[STATS_MIN] = numeric_smaller,
													[STATS_MAX] = numeric_larger};
	Stats merged = stats_unpack(PG_GETARG_DATUM(0));
	Stats other = stats_unpack(PG_GETARG_DATUM(1));

	merged.count = DatumGetInt64(DirectFunctionCall2(
		int8pl, Int64GetDatum(merged.count), Int64GetDatum(other.count)));
	for (int i = 0; i < STATS_FIELDS; i++)
		merged.fields[i] =
			DirectFunctionCall2(merges[i], merged.fields[i], other.fields[i]);
	return stats_pack(&merged);
}

Datum
sc_stats_eq(PG_FUNCTION_ARGS)
{
	Stats a = stats_unpack(PG_GETARG_DATUM(0));
	Stats b = stats_unpack(PG_GETARG_DATUM(1));

	for (int i = 0; i < STATS_FIELDS; i++)
		if (!DatumGetBool(DirectFunctionCall2(numeric_eq, a.fields[i], b.fields[i])))
			PG_RETURN_BOOL(false);
	PG_RETURN_BOOL(a.count == b.count);
}

Datum
sc_stats_hash(PG_FUNCTION_ARGS)
{
	Stats stats = stats_unpack(PG_GETARG_DATUM(0));
	uint32 hash = murmurhash32((uint32) stats.count);

	for (int i = 0; i < STATS_FIELDS; i++)
		hash = hash_combine(
			hash, DatumGetUInt32(DirectFunctionCall1(hash_numeric, stats.fields[i])));
	PG_RETURN_UINT32(hash);
}

Datum
sc_avg(PG_FUNCTION_ARGS)
{
	Stats stats = stats_unpack(PG_GETARG_DATUM(0));

	return DirectFunctionCall2(numeric_div, stats.fields[STATS_SUM],
							   as_numeric(stats.count));
}

/*
 * stddev() rounds the root to the scale of the variance, and sqrt() to a scale
 * of its own.  Enough extra digits keep the second rounding from mattering.
 */
static Datum
root_at_same_scale(Datum variance)
{
	int scale = DatumGetInt32(DirectFunctionCall1(numeric_scale, variance));
	int digits =
		(int) strlen(DatumGetCString(DirectFunctionCall1(numeric_out, variance)));
	Datum padded = DirectFunctionCall2(
		numeric_round, variance,
		Int32GetDatum(Min(scale + digits + 2, NUMERIC_MAX_DISPLAY_SCALE)));

	return DirectFunctionCall2(numeric_round, DirectFunctionCall1(numeric_sqrt, padded),
							   Int32GetDatum(scale));
}

Datum
sc_stddev(PG_FUNCTION_ARGS)
{
	Stats stats = stats_unpack(PG_GETARG_DATUM(0));
	Datum count = as_numeric(stats.count);
	Datum sum = stats.fields[STATS_SUM];
	Datum spread;

	if (stats.count == 1)
		PG_RETURN_NULL();

	/* An infinity gives infinity less infinity here, which is NaN, as it is for stddev(). */
	spread = DirectFunctionCall2(
		numeric_sub, multiply(count, stats.fields[STATS_SQUARES]), multiply(sum, sum));
	if (!is_finite_numeric(spread))
		return spread;
	if (DatumGetBool(DirectFunctionCall2(numeric_le, spread, as_numeric(0))))
		return as_numeric(0);
	return root_at_same_scale(DirectFunctionCall2(
		numeric_div, spread, multiply(count, as_numeric(stats.count - 1))));
}

/* NULL stands for no numbers, whose count is 0. */
Datum
sc_summary(PG_FUNCTION_ARGS)
{
	bool empty = PG_ARGISNULL(0);
	Stats stats = empty ? (Stats){0} : stats_unpack(PG_GETARG_DATUM(0));
	Datum values[] = {Int64GetDatum(stats.count), stats.fields[STATS_SUM],
					  stats.fields[STATS_MIN], stats.fields[STATS_MAX]};
	bool isnull[] = {false, empty, empty, empty};
	TupleDesc tupdesc;

	if (get_call_result_type(fcinfo, NULL, &tupdesc) != TYPEFUNC_COMPOSITE)
		elog(ERROR, "return type must be a row type");
	return HeapTupleGetDatum(heap_form_tuple(BlessTupleDesc(tupdesc), values, isnull));
}
