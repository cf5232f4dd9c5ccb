/*
 * stock.c
 *		The SQL functions of stock, and writes to its view.
 */
#include "postgres.h"

#include "catalog/pg_type.h"
#include "commands/trigger.h"
#include "utils/rel.h"

#include "admin/admin.h"
#include "named/named.h"
#include "read/read.h"
#include "remove/remove.h"
#include "stock/stock.h"
#include "table/owner.h"

PG_FUNCTION_INFO_V1(sc_stock_add);
PG_FUNCTION_INFO_V1(sc_stock_take);
PG_FUNCTION_INFO_V1(sc_stock_left);
PG_FUNCTION_INFO_V1(sc_stock_write);

static const BuiltinCounter stock_counter = {"sc_stock", 1, {INT8OID}};

void
stock_init(void)
{
	flush_delegate(KIND_STOCK, stock_deposit);
	fold_delegate(KIND_STOCK, stock_sweep);
}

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

/* PostgreSQL has checked the privileges, perhaps as those of an outer view's owner. */
static CounterTable *
open_triggering_view(const TriggerData *trigger)
{
	static BuiltinAccess access = {&stock_counter, ACL_NO_RIGHTS, RowExclusiveLock};
	CounterTable *table = builtin_open(&access);

	if (RelationGetRelid(trigger->tg_relation) != table->view ||
		!TRIGGER_FIRED_INSTEAD(trigger->tg_event))
		ereport(ERROR, errcode(ERRCODE_E_R_I_E_TRIGGER_PROTOCOL_VIOLATED),
				errmsg("function \"%s\" must be fired INSTEAD OF a write to \"%s\"",
					   "_sc_stock_write", stock_counter.view));
	return table;
}

/* INSTEAD OF each row, and BEFORE an UPDATE so that even an empty one is refused */
Datum
sc_stock_write(PG_FUNCTION_ARGS)
{
	TriggerData *trigger = (TriggerData *) fcinfo->context;
	CounterTable *table;
	NullableDatum *row;

	if (!CALLED_AS_TRIGGER(fcinfo))
		ereport(
			ERROR, errcode(ERRCODE_E_R_I_E_TRIGGER_PROTOCOL_VIOLATED),
			errmsg("function \"%s\" must be fired by a trigger", "_sc_stock_write"));
	if (TRIGGER_FIRED_BY_UPDATE(trigger->tg_event))
		ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
				errmsg("cannot update counter \"%s\"",
					   RelationGetRelationName(trigger->tg_relation)),
				errhint("Use sc_stock_take() or sc_stock_add(), or DELETE the key."));

	check_can_write(TRIGGER_FIRED_BY_INSERT(trigger->tg_event) ? "INSERT" : "DELETE");
	table = open_triggering_view(trigger);
	row = row_of_view(table, trigger->tg_trigslot);
	if (TRIGGER_FIRED_BY_INSERT(trigger->tg_event))
	{
		StockItem item = check_request(table, row);

		stock_add(&item, units_of(row));
	}
	else if (!delete_scanned_key(table, row, trigger->tg_trigslot->tts_mcxt))
		return PointerGetDatum(NULL);
	return PointerGetDatum(trigger->tg_trigtuple);
}
