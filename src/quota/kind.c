/*
 * kind.c
 *		Quotas as a kind of counter, and what their view shows.
 */
#include "postgres.h"

#include "catalog/pg_collation.h"
#include "catalog/pg_type.h"
#include "utils/lsyscache.h"
#include "utils/timestamp.h"

#include "quota/reservations.h"
#include "table/builtin.h"

/* Locks the quotas, and checks that the caller may take. */
CounterTable *
open_quotas(bool writing)
{
	static const BuiltinCounter quotas = {&quota_kind, QUOTA_VIEW};
	static BuiltinAccess taking = {&quotas, ACL_UPDATE, RowExclusiveLock};
	static BuiltinAccess looking = {&quotas, ACL_UPDATE, AccessShareLock};

	return builtin_open(writing ? &taking : &looking);
}

/* There is one table of reservations, so only one counter can be of this kind. */
static bool
has_form(const CounterTable *table)
{
	static const Oid key_types[QUOTA_KEY_COLUMNS] = {TEXTOID, INTERVALOID, BOOLOID,
													 TIMESTAMPTZOID, TEXTOID};
	static const Oid merged_types[QUOTA_MERGED_COLUMNS] = {
		TIMESTAMPTZOID, INT8OID, INT8OID, INT8OID, INT8OID, INT8ARRAYOID};
	int lacking = has_all_columns(table) ? 0 : 1;

	if (table->view != get_relname_relid(QUOTA_VIEW, extension_schema()) ||
		table->partitioned || table->nkeys != QUOTA_KEY_COLUMNS - lacking ||
		table->nvalues != QUOTA_MERGED_COLUMNS - lacking ||
		table->keys[QUOTA_KEY].collation != C_COLLATION_OID)
		return false;
	for (int i = 0; i < table->ncolumns; i++)
		if ((!table->columns[i].notnull && i != table->nkeys + QUOTA_SLICES) ||
			getBaseType(table->columns[i].type) !=
				(i < table->nkeys ? key_types[i] : merged_types[i - table->nkeys]))
			return false;
	return true;
}

/* No reader needs the slices. */
static void
merge_rows(const CounterTable *table, NullableDatum *merged, const NullableDatum *row)
{
	Calendar calendar = calendar_of(table, merged);
	Usage sum = usage_of(table, merged);
	Usage addend = usage_of(table, row);

	usage_add(&calendar, &sum, &addend);
	set_usage(table, merged, &sum);
}

/* The view shows a quota as a take would find it now, but in the query's snapshot. */
static void
finish_row(CounterTable *table, NullableDatum *row, Snapshot snapshot)
{
	Calendar calendar = calendar_of(table, row);
	Usage usage = usage_of(table, row);
	TimestampTz now = GetCurrentTimestamp();
	Period period = period_since(&calendar, now, usage.resets_at);

	usage = usage_in(&usage, period);
	if (usage.reserved[AGE_CURRENT] != 0 || usage.reserved[AGE_PREVIOUS] != 0)
	{
		Reservations reservations;

		reservations_open(&reservations, table, AccessShareLock);
		seek_expiring(&reservations, snapshot, row, false, now, DT_NOEND);
		sum_reservations(&reservations, period, usage.reserved);
		reservations_close(&reservations);
	}
	set_usage(table, row, &usage);
}

static bool
counts_nothing(const CounterTable *table, const NullableDatum *row)
{
	Usage usage = usage_of(table, row);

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
