/*
 * quota.c
 *		The SQL functions of quotas, and their kind.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "catalog/pg_collation.h"
#include "catalog/pg_type.h"
#include "funcapi.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "admin/admin.h"
#include "admin/builtin.h"
#include "quota/reservations.h"
#include "table/privileges.h"
#include "write/write.h"

PG_FUNCTION_INFO_V1(sc_quota_take);
PG_FUNCTION_INFO_V1(sc_quota_reserve);
PG_FUNCTION_INFO_V1(sc_quota_settle);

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

static const BuiltinCounter quota_counter = {&quota_kind, QUOTA_VIEW};
static BuiltinAccess taking = {&quota_counter, ACL_UPDATE, RowExclusiveLock};

static int64
amount_argument(FunctionCallInfo fcinfo, int position, const char *name)
{
	int64 amount = DatumGetInt64(required_argument(fcinfo, position, name).value);

	if (amount < 0)
		ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
				errmsg("%s must not be negative", name));
	return amount;
}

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

static Answer
take_as_called(FunctionCallInfo fcinfo, Request *request, const char *function)
{
	NullableDatum row[QUOTA_COLUMNS] = {
		[QUOTA_KEY] = required_argument(fcinfo, ARG_KEY, "key"),
		[QUOTA_PERIOD] = required_argument(fcinfo, ARG_PERIOD, "period"),
		[QUOTA_ORIGIN] = required_argument(fcinfo, ARG_ORIGIN, "origin")};
	Span length = calendar_of(row).length;
	CounterTable *table;
	Quota quota;

	request->limit = amount_argument(fcinfo, ARG_QUOTA, "quota");
	request->amount = amount_argument(fcinfo, ARG_AMOUNT, "amount");
	row[QUOTA_PERIOD].value = standard_period(length);
	row[QUOTA_MONTHLY].value = BoolGetDatum(length.months != 0);
	set_usage(row, &(Usage){0});

	check_can_write(function);
	table = check_row(builtin_open(&taking), row);
	row[QUOTA_KEY] = value_copy(&table->columns[QUOTA_KEY], row[QUOTA_KEY]);
	quota = quota_of(table, row);
	return quota_take(&quota, request);
}

/* A take's result type has no place for the reservation.  It is kept in *tupdesc. */
static Datum
answer_as_row(FunctionCallInfo fcinfo, TupleDesc *tupdesc, const Answer *answer)
{
	Datum values[] = {BoolGetDatum(answer->allowed), Int64GetDatum(answer->remaining),
					  Float8GetDatum((double) answer->wait_usecs / USECS_PER_SEC),
					  TimestampTzGetDatum(answer->resets_at),
					  answer->reservation.value};
	bool isnull[] = {false, false, answer->wait_usecs < 0, false,
					 answer->reservation.isnull};

	if (*tupdesc == NULL)
	{
		MemoryContext caller;
		TupleDesc declared;

		if (get_call_result_type(fcinfo, NULL, &declared) != TYPEFUNC_COMPOSITE)
			elog(ERROR, "return type must be a row type");
		caller = MemoryContextSwitchTo(TopMemoryContext);
		*tupdesc = BlessTupleDesc(CreateTupleDescCopy(declared));
		MemoryContextSwitchTo(caller);
	}
	return HeapTupleGetDatum(heap_form_tuple(*tupdesc, values, isnull));
}

/* sc_quota_take(key, quota, period, amount, sliding, origin) returns record */
Datum
sc_quota_take(PG_FUNCTION_ARGS)
{
	static TupleDesc result_type;
	Request request = {.sliding = DatumGetBool(
						   required_argument(fcinfo, ARG_SLIDING, "sliding").value)};
	Answer answer = take_as_called(fcinfo, &request, "sc_quota_take()");

	return answer_as_row(fcinfo, &result_type, &answer);
}

/* sc_quota_reserve(key, quota, period, amount, expires_after, origin) returns record */
Datum
sc_quota_reserve(PG_FUNCTION_ARGS)
{
	static TupleDesc result_type;
	Span lifetime = span_of(
		DatumGetIntervalP(
			required_argument(fcinfo, ARG_EXPIRES_AFTER, "expires_after").value),
		"expires_after");
	Request request = {.lifetime = &lifetime};
	Answer answer = take_as_called(fcinfo, &request, "sc_quota_reserve()");

	return answer_as_row(fcinfo, &result_type, &answer);
}

/* sc_quota_settle(reservation uuid, amount bigint) returns boolean */
Datum
sc_quota_settle(PG_FUNCTION_ARGS)
{
	Datum id = required_argument(fcinfo, 0, "reservation").value;
	int64 amount = amount_argument(fcinfo, 1, "amount");

	check_can_write("sc_quota_settle()");
	PG_RETURN_BOOL(quota_settle(builtin_open(&taking), id, amount));
}

/* There is one table of reservations, so only one counter can be of this kind. */
static bool
has_form(const CounterTable *table)
{
	static const Oid types[QUOTA_COLUMNS] = {TEXTOID,		 INTERVALOID,	 BOOLOID,
											 TIMESTAMPTZOID, TIMESTAMPTZOID, INT8OID,
											 INT8OID,		 INT8OID,		 INT8OID};

	if (table->view != get_relname_relid(QUOTA_VIEW, extension_schema()) ||
		table->partitioned || table->nkeys != QUOTA_KEY_COLUMNS ||
		table->ncolumns != QUOTA_COLUMNS ||
		table->keys[QUOTA_KEY].collation != C_COLLATION_OID)
		return false;
	for (int i = 0; i < QUOTA_COLUMNS; i++)
		if (!table->columns[i].notnull ||
			getBaseType(table->columns[i].type) != types[i])
			return false;
	return true;
}

static void
merge_rows(const CounterTable *table, NullableDatum *merged, const NullableDatum *row)
{
	Calendar calendar = calendar_of(merged);
	Usage sum = usage_of(merged);
	Usage addend = usage_of(row);

	usage_add(&calendar, &sum, &addend);
	set_usage(merged, &sum);
}

/* The view shows a quota as a take would find it now, but in the query's snapshot. */
static void
finish_row(CounterTable *table, NullableDatum *row, Snapshot snapshot)
{
	Calendar calendar = calendar_of(row);
	Usage usage = usage_of(row);
	TimestampTz now = GetCurrentTimestamp();
	Period period = period_at(&calendar, Max(now, usage.resets_at - 1));

	usage = usage_in(&usage, period);
	if (usage.reserved[AGE_CURRENT] != 0 || usage.reserved[AGE_PREVIOUS] != 0)
	{
		Reservations reservations;

		reservations_open(&reservations, AccessShareLock);
		seek_expiring(&reservations, snapshot, row, false, now, DT_NOEND);
		sum_reservations(&reservations, period, usage.reserved);
		reservations_close(&reservations);
	}
	set_usage(row, &usage);
}

static bool
counts_nothing(const CounterTable *table, const NullableDatum *row)
{
	Usage usage = usage_of(row);

	return usage_is_zero(&usage);
}

const CounterKind quota_kind = {
	.name = "quota",
	.has_form = has_form,
	.merge_rows = merge_rows,
	.finish_row = finish_row,
	.hides_row = counts_nothing,
	.needs_compacting = quota_needs_sweep,
	.list_more_keys = list_expired_keys,
	.compact_key = quota_sweep,
	.delete_row = quota_reset,
	.write_hint =
		"Use sc_quota_take() or sc_quota_reserve(), or DELETE the key to reset it.",
};
