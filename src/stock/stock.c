/*
 * stock.c
 *		The SQL functions of stock, and its kind.
 */
#include "postgres.h"

#include "catalog/pg_type.h"

#include "read/read.h"
#include "stock/stock.h"
#include "support/arguments.h"
#include "table/builtin.h"
#include "table/privileges.h"
#include "utils/lsyscache.h"

PG_FUNCTION_INFO_V1(sc_stock_add);
PG_FUNCTION_INFO_V1(sc_stock_take);
PG_FUNCTION_INFO_V1(sc_stock_left);

static const BuiltinCounter stock_counter = {&stock_kind, "sc_stock", 1, {INT8OID}};

/* Raises an error unless a row is fit to be added or taken. */
static StockItem
check_request(CounterTable *root, const NullableDatum *row)
{
	CounterTable *table = check_row(root, row);

	if (row[STOCK_AVAILABLE].isnull || units_of(row) <= 0)
		ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
				errmsg("amount must be greater than zero"),
				errhint("sc_stock_add() raises stock, and sc_stock_take() lowers it."));
	return item_of(table, row[STOCK_KEY]);
}

static StockItem
check_call(FunctionCallInfo fcinfo, BuiltinAccess *access, const char *function)
{
	NullableDatum row[STOCK_COLUMNS];

	row[STOCK_KEY] = required_argument(fcinfo, 0, "key");
	row[STOCK_AVAILABLE] = required_argument(fcinfo, 1, "amount");
	check_can_write(function);
	return check_request(builtin_open(access), row);
}

/* sc_stock_add(key text, amount bigint) returns void */
Datum
sc_stock_add(PG_FUNCTION_ARGS)
{
	static BuiltinAccess access = {&stock_counter, ACL_INSERT, RowExclusiveLock};
	StockItem item = check_call(fcinfo, &access, "sc_stock_add()");

	stock_add(&item, PG_GETARG_INT64(1));
	PG_RETURN_VOID();
}

/* sc_stock_take(key text, amount bigint) returns boolean */
Datum
sc_stock_take(PG_FUNCTION_ARGS)
{
	static BuiltinAccess access = {&stock_counter, ACL_UPDATE, RowExclusiveLock};
	StockItem item = check_call(fcinfo, &access, "sc_stock_take()");

	PG_RETURN_BOOL(stock_take(&item, PG_GETARG_INT64(1)));
}

/* sc_stock_left(key text) returns bigint */
Datum
sc_stock_left(PG_FUNCTION_ARGS)
{
	static BuiltinAccess access = {&stock_counter, ACL_SELECT, AccessShareLock};
	NullableDatum key = required_argument(fcinfo, 0, "key");
	CounterTable *table = builtin_open(&access);

	check_key(table, &key);
	PG_RETURN_INT64(units_of(read_key(table, &key)));
}

static bool
has_form(const CounterTable *table)
{
	return table->ncolumns == STOCK_COLUMNS &&
		   table->columns[STOCK_KEY].type == TEXTOID &&
		   table->merges[0].kind == MERGE_COUNT;
}

static void
insert_row(CounterTable *root, const NullableDatum *row)
{
	StockItem item = check_request(root, row);

	stock_add(&item, units_of(row));
}

/* A remainder goes into the purse, which is never negative. */
static void
check_remainder(const CounterTable *table, const NullableDatum *remainder)
{
	if (units_of(remainder) < 0)
		ereport(
			ERROR, errcode(ERRCODE_T_R_SERIALIZATION_FAILURE),
			errmsg("could not serialize access due to concurrent update"),
			errdetail(
				"Units were taken from counter \"%s\" where %s after DELETE read it.",
				get_rel_name(table->view), key_for_reader(table, remainder)),
			errhint("Retry, or hold off takes with LOCK TABLE first."));
}

const CounterKind stock_kind = {
	.name = "stock",
	.has_form = has_form,
	.write_delta = stock_deposit,
	.check_remainder = check_remainder,
	.compact_key = stock_sweep,
	.insert = insert_row,
	.write_hint = "Use sc_stock_take() or sc_stock_add(), or DELETE the key.",
};
