/*
 * set.c
 *		sc_set, for a named counter and for a row of a sharded table.
 *
 * It removes and adds, so it takes the privileges and obeys the policies of both.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/xact.h"
#include "catalog/pg_class.h"
#include "executor/executor.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"

#include "named/named.h"
#include "remove/remove.h"
#include "support/arguments.h"
#include "table/policy.h"
#include "table/privileges.h"

PG_FUNCTION_INFO_V1(sc_set);
PG_FUNCTION_INFO_V1(sc_set_row);

/* sc_set(key text, total bigint) returns bigint */
Datum
sc_set(PG_FUNCTION_ARGS)
{
	static BuiltinAccess access = {&named_counters, ACL_DELETE, RowExclusiveLock};
	Datum key = required_argument(fcinfo, 0, "key").value;
	int64 total = DatumGetInt64(required_argument(fcinfo, 1, "total").value);
	NullableDatum row[NAMED_COLUMNS];
	CounterTable *table;

	check_can_write("sc_set()");
	table = builtin_open(&access);
	counter_check_privilege(table->view, ACL_INSERT);
	named_row(row, key, total, GetCurrentTransactionStartTimestamp());
	return named_total(set_key(table, row));
}

/* Locks the counter whose view has this row type, and checks the caller's privileges. */
static CounterTable *
open_by_row_type(Oid type)
{
	Oid view = get_typ_typrelid(type);
	CounterTable *table;

	if (!OidIsValid(view))
		ereport(
			ERROR, errcode(ERRCODE_WRONG_OBJECT_TYPE),
			errmsg("type %s is not the row type of a counter", format_type_be(type)),
			errhint("Cast the row to the name of the sharded table."));
	if (get_rel_relkind(view) == RELKIND_VIEW)
	{
		counter_check_privilege(view, ACL_DELETE);
		counter_check_privilege(view, ACL_INSERT);
	}
	table = counter_open(view, RowExclusiveLock);
	if (!table->kind->is_sharded_table && table->kind != &named_kind)
		ereport(ERROR, errcode(ERRCODE_WRONG_OBJECT_TYPE),
				errmsg("\"%s\" is a %s counter, not a sharded table",
					   get_rel_name(view), table->kind->name));
	return table;
}

static NullableDatum *
row_of_record(const CounterTable *table, HeapTupleHeader record)
{
	NullableDatum *row = row_alloc(table);

	for (int i = 0; i < table->ncolumns; i++)
	{
		const Column *column = &table->columns[i];

		if (column->view_attnum == InvalidAttrNumber)
			ereport(
				ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				errmsg("view \"%s\" does not show column \"%s\" of its bucket table",
					   get_rel_name(table->view), column->name));
		row[i].value = GetAttributeByNum(record, column->view_attnum, &row[i].isnull);
	}
	return row;
}

/* sc_set(row anyelement) returns void */
Datum
sc_set_row(PG_FUNCTION_ARGS)
{
	Datum argument = required_argument(fcinfo, 0, "row").value;
	Oid type = get_fn_expr_argtype(fcinfo->flinfo, 0);
	HeapTupleHeader record =
		type_is_rowtype(type) ? DatumGetHeapTupleHeader(argument) : NULL;
	KeyFilter filter = {CurrentMemoryContext};
	CounterTable *table;
	NullableDatum *row;

	check_can_write("sc_set()");
	table = open_by_row_type(record != NULL ? HeapTupleHeaderGetTypeId(record) : type);
	row = row_of_record(table, record);
	if (!policies_pass(&filter, table, CMD_DELETE, row) ||
		!policies_pass(&filter, table, CMD_INSERT, row))
		ereport(ERROR, errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
				errmsg("new row violates row-level security policy for counter \"%s\"",
					   get_rel_name(table->view)));
	(void) set_key(table, row);
	PG_RETURN_VOID();
}
