/*
 * slot.c
 *		The SQL functions of slots, and their kind.
 */
#include "postgres.h"

#include "catalog/pg_collation.h"
#include "catalog/pg_type.h"
#include "utils/lsyscache.h"
#include "utils/timestamp.h"
#include "utils/uuid.h"

#include "slot/slot.h"
#include "support/arguments.h"
#include "table/builtin.h"
#include "table/privileges.h"
#include "write/write.h"

PG_FUNCTION_INFO_V1(sc_slot_acquire);
PG_FUNCTION_INFO_V1(sc_slot_renew);
PG_FUNCTION_INFO_V1(sc_slot_release);

static CounterTable *
open_slots(const char *function)
{
	static const BuiltinCounter slots = {&slot_kind, "sc_slots"};
	static BuiltinAccess changing = {&slots, ACL_UPDATE, RowExclusiveLock};

	check_can_write(function);
	return builtin_open(&changing);
}

/* sc_slot_acquire(key text, slots integer, expires_after interval) returns record */
Datum
sc_slot_acquire(PG_FUNCTION_ARGS)
{
	static TupleDesc result_type;
	static const pg_uuid_t any_id;
	NullableDatum row[SLOT_COLUMNS] = {[SLOT_KEY] = required_argument(fcinfo, 0, "key"),
									   [SLOT_ID] = {PointerGetDatum(&any_id)}};
	int32 limit = DatumGetInt32(required_argument(fcinfo, 1, "slots").value);
	Span lifetime = lifetime_argument(fcinfo, 2);
	CounterTable *table;
	NullableDatum id;
	Verdict verdict;

	if (limit < 0)
		ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
				errmsg("%s must not be negative", "slots"));
	table = check_row(open_slots("sc_slot_acquire()"), row);
	verdict = slot_acquire(table, value_copy(&table->columns[SLOT_KEY], row[SLOT_KEY]),
						   limit, lifetime, &id);
	return verdict_as_row(fcinfo, &result_type, verdict, &id);
}

/* sc_slot_renew(slot uuid, expires_after interval) returns boolean */
Datum
sc_slot_renew(PG_FUNCTION_ARGS)
{
	Datum id = required_argument(fcinfo, 0, "slot").value;
	Span lifetime = lifetime_argument(fcinfo, 1);

	PG_RETURN_BOOL(slot_renew(open_slots("sc_slot_renew()"), id, lifetime));
}

/* sc_slot_release(slot uuid) returns boolean */
Datum
sc_slot_release(PG_FUNCTION_ARGS)
{
	Datum id = required_argument(fcinfo, 0, "slot").value;

	PG_RETURN_BOOL(slot_release(open_slots("sc_slot_release()"), id));
}

static bool
has_form(const CounterTable *table)
{
	static const Oid types[SLOT_COLUMNS] = {
		TEXTOID, TIMESTAMPTZOID, UUIDOID, TIMESTAMPTZOID, INT8OID, TIMESTAMPTZOID};

	if (table->partitioned || table->nkeys != SLOT_KEY_COLUMNS ||
		table->ncolumns != SLOT_COLUMNS ||
		table->keys[SLOT_KEY].collation != C_COLLATION_OID)
		return false;
	for (int i = 0; i < SLOT_COLUMNS; i++)
		if (!table->columns[i].notnull ||
			getBaseType(table->columns[i].type) != types[i])
			return false;
	return true;
}

/* Both decide whether the view shows a slot, whichever columns a query reads. */
static void
merge_rows(const CounterTable *table, NullableDatum *merged, const NullableDatum *row)
{
	if (DatumGetTimestampTz(row[SLOT_EXPIRES_AT].value) >
		DatumGetTimestampTz(merged[SLOT_EXPIRES_AT].value))
		merged[SLOT_EXPIRES_AT] = row[SLOT_EXPIRES_AT];
	if (DatumGetInt64(row[SLOT_RELEASED].value) != 0)
		merged[SLOT_RELEASED] = row[SLOT_RELEASED];
}

static TimestampTz
end_of(const NullableDatum *row)
{
	return DatumGetInt64(row[SLOT_RELEASED].value) != 0
			   ? DT_NOBEGIN
			   : DatumGetTimestampTz(row[SLOT_EXPIRES_AT].value);
}

static bool
has_ended(const CounterTable *table, const NullableDatum *row)
{
	return end_of(row) <= GetCurrentTimestamp();
}

static bool
needs_sweep(const CounterTable *table, const NullableDatum *row, int32 bucket)
{
	return is_due_for_sweep(end_of(row));
}

static bool
release_scanned(CounterTable *table, const NullableDatum *scanned)
{
	if (scanned[SLOT_ID].isnull)
		ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				errmsg("view \"%s\" does not show column \"%s\" of its bucket table",
					   get_rel_name(table->view), table->columns[SLOT_ID].name));
	return slot_release(table, scanned[SLOT_ID].value);
}

const CounterKind slot_kind = {
	.name = "slot",
	.has_form = has_form,
	.merge_rows = merge_rows,
	.hides_row = has_ended,
	.needs_compacting = needs_sweep,
	.compact_key = slot_sweep,
	.delete_row = release_scanned,
	.write_hint =
		"Use sc_slot_acquire() or sc_slot_renew(), or DELETE a slot to release it.",
};
