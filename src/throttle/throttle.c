/*
 * throttle.c
 *		The SQL functions of throttles, which turn tokens into time and back.
 */
#include "postgres.h"

#include "access/detoast.h"
#include "access/htup_details.h"
#include "catalog/pg_class.h"
#include "common/int.h"
#include "funcapi.h"
#include "utils/fmgrprotos.h"
#include "utils/lsyscache.h"
#include "utils/numeric.h"
#include "utils/timestamp.h"

#include "limit/limit.h"
#include "support/arguments.h"
#include "table/privileges.h"
#include "throttle/throttle.h"
#include "write/write.h"

PG_FUNCTION_INFO_V1(sc_throttle);
PG_FUNCTION_INFO_V1(sc_throttle_status);

enum
{
	ARG_KEY,
	ARG_QUOTA,
	ARG_PERIOD,
	ARG_AMOUNT,
	ARG_BURST
};

static Datum
numeric_of(int64 value)
{
	return NumericGetDatum(int64_to_numeric(value));
}

/* (a * b + c) / divisor, of which none is negative.  The quotient must fit in 64 bits. */
static int64
divide_product(int64 a, int64 b, int64 c, int64 divisor, int64 *remainder)
{
	int64 narrow;
	Datum wide;

	if (likely(!pg_mul_s64_overflow(a, b, &narrow) &&
			   !pg_add_s64_overflow(narrow, c, &narrow)))
	{
		*remainder = narrow % divisor;
		return narrow / divisor;
	}
	wide = DirectFunctionCall2(
		numeric_add, DirectFunctionCall2(numeric_mul, numeric_of(a), numeric_of(b)),
		numeric_of(c));
	*remainder = DatumGetInt64(DirectFunctionCall1(
		numeric_int8, DirectFunctionCall2(numeric_mod, wide, numeric_of(divisor))));
	return DatumGetInt64(
		DirectFunctionCall1(numeric_int8, DirectFunctionCall2(numeric_div_trunc, wide,
															  numeric_of(divisor))));
}

static ExactTime
time_to_refill(int64 tokens, int64 quota, int64 period)
{
	ExactTime time;

	time.usecs = divide_product(tokens, period, 0, quota, &time.parts);
	return time;
}

static int64
tokens_left(const Draw *draw, ExactTime debt, int64 period)
{
	ExactTime spare = exact_subtract(draw->capacity, debt, draw->quota);
	int64 part_of_token;

	return spare.usecs < 0 ? 0
						   : divide_product(spare.usecs, draw->quota, spare.parts,
											period, &part_of_token);
}

static Verdict
throttle(const text *key, int64 quota, int64 period, int64 amount, int64 burst)
{
	Draw draw = {.quota = quota,
				 .cost = time_to_refill(amount > burst ? 0 : amount, quota, period),
				 .capacity = time_to_refill(burst, quota, period)};
	ExactTime debt;
	Verdict verdict = {.allowed =
						   draw_from_bucket(VARDATA_ANY(key), VARSIZE_ANY_EXHDR(key),
											period, &draw, &debt)};

	verdict.remaining = tokens_left(&draw, debt, period);
	if (amount > burst)
		return (Verdict){false, verdict.remaining, WAIT_FOREVER};
	if (!verdict.allowed)
		verdict.wait_usecs = rounded_up(
			exact_subtract(exact_add(debt, draw.cost, quota), draw.capacity, quota));
	return verdict;
}

/* The view lends us its privileges.  It is not locked, so no DDL holds a throttle up. */
static void
check_privilege(void)
{
	static Oid view;

	if (get_rel_relkind(view) != RELKIND_VIEW &&
		!OidIsValid(view = get_relname_relid("sc_quotas", extension_schema())))
		ereport(
			ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
			errmsg(
				"view \"%s\" of extension \"sharded_counter\" is missing or was altered",
				"sc_quotas"));
	counter_check_privilege(view, ACL_UPDATE);
}

/* sc_throttle(key, quota, period, amount, burst) returns record */
Datum
sc_throttle(PG_FUNCTION_ARGS)
{
	static TupleDesc result_type;
	Datum key = required_argument(fcinfo, ARG_KEY, "key").value;
	Datum interval = required_argument(fcinfo, ARG_PERIOD, "period").value;
	Span length = period_length(DatumGetIntervalP(interval));
	int64 period = length.usecs + length.months * (DAYS_PER_MONTH * USECS_PER_DAY);
	int64 quota = amount_argument(fcinfo, ARG_QUOTA, "quota");
	int64 amount = amount_argument(fcinfo, ARG_AMOUNT, "amount");
	int64 burst =
		PG_ARGISNULL(ARG_BURST) ? quota : amount_argument(fcinfo, ARG_BURST, "burst");
	Size key_bytes = toast_raw_datum_size(key) - VARHDRSZ;
	Verdict verdict = {amount == 0, 0, amount == 0 ? 0 : WAIT_FOREVER};

	if (key_bytes > MAX_KEY_BYTES)
		ereport(ERROR, errcode(ERRCODE_PROGRAM_LIMIT_EXCEEDED),
				errmsg("key is too long for sc_throttle()"),
				errdetail("The key has %zu bytes, and the limit is %d.", key_bytes,
						  MAX_KEY_BYTES),
				errhint("Throttle a hash of the key, such as md5()."));
	if (burst > quota &&
		(double) burst * (double) period > (double) quota * MAX_SPAN_USECS)
		ereport(ERROR, errcode(ERRCODE_NUMERIC_VALUE_OUT_OF_RANGE),
				errmsg("burst is out of range"),
				errdetail("The bucket must refill within %d years.", MAX_SPAN_YEARS));

	check_privilege();
	if (quota > 0)
		verdict = throttle(DatumGetTextPP(key), quota, period, amount, burst);
	return verdict_as_row(fcinfo, &result_type, verdict, NULL);
}

/* _sc_throttle_status() returns record */
Datum
sc_throttle_status(PG_FUNCTION_ARGS)
{
	ThrottleStatus status = throttle_status();
	Datum values[] = {Int64GetDatum(status.keys), Int64GetDatum(status.capacity),
					  Int64GetDatum(status.evictions),
					  Int64GetDatum(status.early_refusals)};
	bool isnull[lengthof(values)] = {0};
	TupleDesc result_type;

	if (get_call_result_type(fcinfo, NULL, &result_type) != TYPEFUNC_COMPOSITE)
		elog(ERROR, "return type must be a row type");
	return HeapTupleGetDatum(
		heap_form_tuple(BlessTupleDesc(result_type), values, isnull));
}
