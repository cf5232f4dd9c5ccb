/*
 * quota.c
 *		The SQL functions of quotas.
 */
#include "postgres.h"

#include "access/tableam.h"
#include "catalog/pg_type.h"
#include "nodes/nodeFuncs.h"
#include "utils/builtins.h"
#include "utils/fmgroids.h"
#include "utils/snapmgr.h"
#include "utils/timestamp.h"

#include "quota/quota.h"
#include "support/arguments.h"
#include "table/privileges.h"
#include "write/write.h"

PG_FUNCTION_INFO_V1(sc_quota_take);
PG_FUNCTION_INFO_V1(sc_quota_reserve);
PG_FUNCTION_INFO_V1(sc_quota_settle);
PG_FUNCTION_INFO_V1(sc_quota_refund);

/* The default of origin in quota.sql, 1 December 4714 BC.  Null is left to be an error. */
#define NO_ORIGIN_GIVEN (MIN_TIMESTAMP + 7 * USECS_PER_DAY)

/* The arguments of sc_quota_take and sc_quota_reserve */
enum
{
	ARG_KEY,
	ARG_QUOTA,
	ARG_PERIOD,
	ARG_AMOUNT,
	ARG_SLIDING,
	ARG_EXPIRES_AFTER = ARG_SLIDING,
	ARG_ORIGIN
};

/* Those of sc_quota_refund, after the key */
enum
{
	REFUND_PERIOD = ARG_KEY + 1,
	REFUND_AMOUNT,
	REFUND_RESETS_AT,
	REFUND_ORIGIN
};

/* Equal periods are stored alike, so that the view does not show now one, now the other. */
static Datum
standard_period(Span length)
{
	Interval *period = palloc(sizeof(Interval));

	*period = (Interval){.month = length.months,
						 .day = (int32) (length.usecs / USECS_PER_DAY),
						 .time = length.usecs % USECS_PER_DAY};
	return IntervalPGetDatum(period);
}

/* Opens the quota that a call names.  The time zone follows the origin, but not in 1.1. */
static Quota
quota_as_called(FunctionCallInfo fcinfo, int period_position, int origin_position,
				bool writing)
{
	NullableDatum row[QUOTA_COLUMNS] = {
		[QUOTA_KEY] = required_argument(fcinfo, ARG_KEY, "key"),
		[QUOTA_PERIOD] = required_argument(fcinfo, period_position, "period"),
		[QUOTA_ORIGIN] = required_argument(fcinfo, origin_position, "origin")};
	Span length = period_length(DatumGetIntervalP(row[QUOTA_PERIOD].value));
	pg_tz *zone = NULL;
	CounterTable *table;

	if (origin_position + 1 < PG_NARGS())
		zone = zone_named(
			required_argument(fcinfo, origin_position + 1, "time_zone").value);
	if (DatumGetTimestampTz(row[QUOTA_ORIGIN].value) == NO_ORIGIN_GIVEN)
		row[QUOTA_ORIGIN].value = TimestampTzGetDatum(default_origin(zone));
	row[QUOTA_PERIOD].value = standard_period(length);
	row[QUOTA_MONTHLY].value = BoolGetDatum(length.months != 0);
	row[QUOTA_TIME_ZONE].value = CStringGetTextDatum("");

	/* The zone's name is short, and is not held against the length of the key. */
	table = open_quotas(writing);
	check_key(table, row);
	row[QUOTA_KEY] = value_copy(&table->columns[QUOTA_KEY], row[QUOTA_KEY]);
	if (writing)
	{
		set_usage(table, row, &(Usage){0});
		row[table->nkeys + QUOTA_SLICES].isnull = true;
		table = check_row(table, row);
	}
	row[QUOTA_TIME_ZONE].value =
		CStringGetTextDatum(zone != NULL ? pg_get_timezone_name(zone) : UTC_NAME);
	return quota_of(table, row);
}

/* Is an expression now() or its like, perhaps with something added? */
static bool
is_present_time(const Node *node)
{
	while (IsA(node, OpExpr))
		node = linitial(((const OpExpr *) node)->args);
	if (IsA(node, FuncExpr))
	{
		Oid function = ((const FuncExpr *) node)->funcid;

		return function == F_NOW || function == F_TRANSACTION_TIMESTAMP ||
			   function == F_STATEMENT_TIMESTAMP || function == F_CLOCK_TIMESTAMP;
	}
	return IsA(node, SQLValueFunction) && exprType(node) == TIMESTAMPTZOID;
}

static bool
is_stored_with_another_origin(const Quota *quota)
{
	NullableDatum row[QUOTA_COLUMNS];
	BucketScan scan;
	bool found = false;

	bucket_scan_begin(&scan, quota->table, SnapshotSelf, SCAN_KEY);
	seek_by_columns(&scan, quota->key, QUOTA_KEY, QUOTA_ORIGIN);
	while (!found && index_getnext_slot(scan.scan, ForwardScanDirection, scan.slot))
	{
		(void) read_stored_row(quota->table, scan.slot, row);
		found = DatumGetTimestampTz(row[QUOTA_ORIGIN].value) != quota->calendar.origin;
	}
	bucket_scan_end(&scan);
	return found;
}

/* With "origin => now()" every call would have a quota of its own, and be allowed. */
static void
refuse_moving_origin(FunctionCallInfo fcinfo, const Quota *quota)
{
	const FuncExpr *call = (FuncExpr *) fcinfo->flinfo->fn_expr;

	if (call != NULL && IsA(call, FuncExpr) && list_length(call->args) > ARG_ORIGIN &&
		is_present_time(list_nth(call->args, ARG_ORIGIN)) &&
		is_stored_with_another_origin(quota))
		ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
				errmsg("origin must not move with the clock"),
				errdetail(
					"Each origin is a quota of its own, so nothing would be limited."),
				errhint("Pass a stored time, or leave origin out."));
}

/* A take's result type has no place for the reservation. */
static Datum
take_as_called(FunctionCallInfo fcinfo, Request *request, const char *function,
			   TupleDesc *result_type)
{
	Quota quota;
	Answer answer;

	request->limit = amount_argument(fcinfo, ARG_QUOTA, "quota");
	request->amount = amount_argument(fcinfo, ARG_AMOUNT, "amount");
	if (request->amount > 0)
		check_can_write(function);
	quota = quota_as_called(fcinfo, ARG_PERIOD, ARG_ORIGIN, request->amount > 0);
	refuse_moving_origin(fcinfo, &quota);
	answer = quota_take(&quota, request);
	return verdict_as_row(
		fcinfo, result_type, answer.verdict,
		(NullableDatum[]){{TimestampTzGetDatum(answer.resets_at)}, answer.reservation});
}

/* sc_quota_take(key, quota, period, amount, sliding, origin, time_zone) returns record */
Datum
sc_quota_take(PG_FUNCTION_ARGS)
{
	static TupleDesc result_type;
	Request request = {.sliding = DatumGetBool(
						   required_argument(fcinfo, ARG_SLIDING, "sliding").value)};

	return take_as_called(fcinfo, &request, "sc_quota_take()", &result_type);
}

/* sc_quota_reserve(key, quota, period, amount, expires_after, origin, time_zone) returns record */
Datum
sc_quota_reserve(PG_FUNCTION_ARGS)
{
	static TupleDesc result_type;
	Span lifetime = lifetime_argument(fcinfo, ARG_EXPIRES_AFTER);
	Request request = {.lifetime = &lifetime};

	return take_as_called(fcinfo, &request, "sc_quota_reserve()", &result_type);
}

/* sc_quota_settle(reservation uuid, amount bigint) returns boolean */
Datum
sc_quota_settle(PG_FUNCTION_ARGS)
{
	Datum id = required_argument(fcinfo, 0, "reservation").value;
	int64 amount = amount_argument(fcinfo, 1, "amount");

	check_can_write("sc_quota_settle()");
	PG_RETURN_BOOL(quota_settle(open_quotas(true), id, amount));
}

/* sc_quota_refund(key, period, amount, resets_at, origin, time_zone) returns bigint */
Datum
sc_quota_refund(PG_FUNCTION_ARGS)
{
	int64 amount = amount_argument(fcinfo, REFUND_AMOUNT, "amount");
	TimestampTz resets_at = DT_NOEND;
	Quota quota;

	if (!PG_ARGISNULL(REFUND_RESETS_AT))
	{
		resets_at = PG_GETARG_TIMESTAMPTZ(REFUND_RESETS_AT);
		if (TIMESTAMP_NOT_FINITE(resets_at))
			ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
					errmsg("resets_at must be finite"));
	}
	check_can_write("sc_quota_refund()");
	quota = quota_as_called(fcinfo, REFUND_PERIOD, REFUND_ORIGIN, true);
	PG_RETURN_INT64(quota_refund(&quota, amount, resets_at));
}
