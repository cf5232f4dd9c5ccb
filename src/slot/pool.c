/*
 * pool.c
 *		Reading a key's slots, with what open transactions have done to them.
 *
 * Locking rules: whoever changes a slot holds its key's brief lock, and reads the
 * clock under it.  So a slot that one call has taken for expired, no later one renews.
 * The holder only ever tries for claims and rows, and so waits for nothing but DDL.
 *
 * Snapshot rules: those of limit/versions.c.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/xact.h"
#include "miscadmin.h"
#include "utils/snapmgr.h"
#include "utils/timestamp.h"
#include "utils/uuid.h"

#include "slot/slot.h"

void
pool_begin(Pool *pool, CounterTable *table, NullableDatum key)
{
	NullableDatum any_slot[SLOT_KEY_COLUMNS] = {
		key, {.isnull = true}, {.isnull = true}};

	pool->table = table;
	CommandCounterIncrement();
	lock_key_briefly(table, key_hash(table, any_slot), &pool->lock);
	pool->snapshot = RegisterSnapshot(GetLatestSnapshot());
	pool->now = GetCurrentTimestamp();
}

void
pool_end(Pool *pool)
{
	claim_release(&pool->lock);
	UnregisterSnapshot(pool->snapshot);
}

/* The slot shares the text of the pool's key, and has its own copy of the rest. */
static Slot *
new_slot(const CounterTable *table, NullableDatum key, const NullableDatum *row)
{
	Slot *slot = palloc(sizeof(Slot));

	*slot = (Slot){.key = {key, row[SLOT_ACQUIRED_AT],
						   value_copy(&table->columns[SLOT_ID], row[SLOT_ID])},
				   .expires_at = DT_NOBEGIN,
				   .oldest_held = DT_NOBEGIN};
	return slot;
}

/* The text is not read: that of a dead row may have been vacuumed from the TOAST table. */
static bool
is_row_of(const Slot *slot, const NullableDatum *row)
{
	return memcmp(DatumGetPointer(row[SLOT_ID].value),
				  DatumGetPointer(slot->key[SLOT_ID].value), UUID_LEN) == 0;
}

static void
add_version(const Pool *pool, Slot *slot, BucketScan *scan)
{
	TupleTableSlot *version = scan->slot;
	NullableDatum row[SLOT_COLUMNS];
	int32 bucket = read_stored_row(pool->table, version, row);
	TimestampTz expires_at = DatumGetTimestampTz(row[SLOT_EXPIRES_AT].value);
	bool is_release = DatumGetInt64(row[SLOT_RELEASED].value) != 0;
	bool is_firm = table_tuple_satisfies_snapshot(scan->heap, version, pool->snapshot);
	ItemPointerData successor;
	TransactionId remover = open_remover(version, pool->snapshot, &successor);

	/* Another node's row was written without knowing of all our slots. */
	if (is_own_bucket(bucket))
		slot->oldest_held =
			Max(slot->oldest_held, DatumGetTimestampTz(row[SLOT_OLDEST_HELD].value));

	/* No rollback brings back what one subtransaction has both written and removed. */
	if (TransactionIdIsValid(remover) &&
		remover == HeapTupleHeaderGetXmin(header_in(version)))
	{
		slot->is_in_use |= !TransactionIdIsCurrentTransactionId(remover);
		return;
	}
	if (!is_firm && !version_is_open(version, pool->snapshot))
	{
		slot->could_be_held |= TransactionIdIsValid(remover) && expires_at > pool->now;
		return;
	}

	slot->expires_at = Max(slot->expires_at, expires_at);
	slot->could_be_held |= expires_at > pool->now;
	slot->will_have_row |= !TransactionIdIsValid(remover);
	slot->is_in_use |= !is_firm || TransactionIdIsValid(remover);
	slot->is_released |= is_release && is_firm;
	slot->is_being_released |= is_release && !is_firm;
	if (is_firm)
		slot->buckets = lappend_int(slot->buckets, bucket);
}

/*
 * A key's slots, newest first, back to the oldest that may be held.  Each row says which
 * that was when it was written, which spares us the released ones that await a vacuum.
 */
List *
recent_slots(const Pool *pool, NullableDatum key)
{
	TimestampTz oldest_held = DT_NOBEGIN;
	NullableDatum row[SLOT_COLUMNS];
	List *slots = NIL;
	Slot *slot = NULL;
	BucketScan scan;

	bucket_scan_begin(&scan, pool->table, SnapshotAny, SCAN_KEY);
	seek_by_columns(&scan, &key, SLOT_KEY, 1);
	while (index_getnext_slot(scan.scan, BackwardScanDirection, scan.slot))
	{
		CHECK_FOR_INTERRUPTS();
		(void) read_stored_row(pool->table, scan.slot, row);
		if (DatumGetTimestampTz(row[SLOT_ACQUIRED_AT].value) < oldest_held)
			break;
		if (slot == NULL || !is_row_of(slot, row))
			slots = lappend(slots, slot = new_slot(pool->table, key, row));
		add_version(pool, slot, &scan);
		oldest_held = Max(oldest_held, slot->oldest_held);
	}
	bucket_scan_end(&scan);
	return slots;
}

/* Does recent_slots stop short of it?  Then it has expired, even if the clock has stepped back. */
bool
is_passed_over(const Pool *pool, const Slot *slot)
{
	NullableDatum row[SLOT_COLUMNS];
	BucketScan scan;
	bool found = false;

	bucket_scan_begin(&scan, pool->table, SnapshotAny, SCAN_KEY);
	seek_by_columns(&scan, slot->key, SLOT_KEY, 1);
	while (!found && index_getnext_slot(scan.scan, BackwardScanDirection, scan.slot))
		found = is_own_bucket(read_stored_row(pool->table, scan.slot, row));
	bucket_scan_end(&scan);
	return found && DatumGetTimestampTz(slot->key[SLOT_ACQUIRED_AT].value) <
						DatumGetTimestampTz(row[SLOT_OLDEST_HELD].value);
}

Slot *
read_slot(const Pool *pool, const NullableDatum *key)
{
	Slot *slot = new_slot(pool->table, key[SLOT_KEY], key);
	BucketScan scan;

	bucket_scan_begin(&scan, pool->table, SnapshotAny, SCAN_KEY);
	bucket_scan_seek(&scan, key, 0);
	while (bucket_scan_next(&scan))
		add_version(pool, slot, &scan);
	bucket_scan_end(&scan);
	return slot;
}

/* Copies the whole key of a slot.  False unless a row of it is committed, or is our own. */
bool
find_slot_key(CounterTable *table, Datum id, NullableDatum *key)
{
	NullableDatum row[SLOT_COLUMNS] = {[SLOT_ID] = {id}};
	Snapshot latest;
	BucketScan scan;
	bool found = false;

	bucket_scan_begin(&scan, table, SnapshotAny, SCAN_KEY);
	scan.index_oid = find_btree_on(scan.heap, table->columns[SLOT_ID].attnum, 1);
	if (!OidIsValid(scan.index_oid))
		ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				errmsg("table %s has no index on column \"slot\"", table->name),
				errhint("Run: CREATE INDEX ON %s (slot);", table->name));

	CommandCounterIncrement();
	latest = RegisterSnapshot(GetLatestSnapshot());
	seek_by_columns(&scan, row, SLOT_ID, 1);
	while (!found && index_getnext_slot(scan.scan, BackwardScanDirection, scan.slot))
		found = table_tuple_satisfies_snapshot(scan.heap, scan.slot, latest);
	if (found)
	{
		(void) read_stored_row(table, scan.slot, row);
		row_copy(table, key, row, SLOT_KEY_COLUMNS);
	}
	bucket_scan_end(&scan);
	UnregisterSnapshot(latest);
	return found;
}
