/*
 * set.c
 *		Giving a key a value: a reset, and then an ordinary delta.
 *
 * Locking rules: two setters of a key that has no rows would find nothing to wait
 * for, and their values would add up.  So a setter first takes the key's turn.  It
 * inserts a row into this node's last bucket, and deletes it at once.  No snapshot
 * ever shows that row, but a probe finds the bucket busy until the transaction ends,
 * prepared or not, and it takes no room in the lock table.  A setter waits for the
 * turn before it takes any lock of the key's, so whoever has it can set the key again.
 */
#include "postgres.h"

#include "access/xact.h"
#include "utils/snapmgr.h"

#include "remove/remove.h"
#include "table/node.h"
#include "table/storage.h"
#include "write/pending.h"
#include "write/upsert.h"
#include "write/write.h"

/* Finds a row that this transaction has put into the bucket, deleted since or not. */
static bool
find_own_row(CounterTable *table, const NullableDatum *key, int32 bucket,
			 ItemPointer tid)
{
	BucketScan scan;
	bool found = false;

	bucket_scan_begin(&scan, table, SnapshotAny, SCAN_BUCKET);
	bucket_scan_seek(&scan, key, bucket);
	while (!found && bucket_scan_next(&scan))
	{
		HeapTuple tuple = ExecFetchSlotHeapTuple(scan.slot, false, NULL);

		found =
			TransactionIdIsCurrentTransactionId(HeapTupleHeaderGetXmin(tuple->t_data));
		*tid = scan.slot->tts_tid;
	}
	bucket_scan_end(&scan);
	return found;
}

/* Waits until no other transaction has the key's turn, and keeps it until this one ends. */
static void
take_turn(CounterTable *table, NullableDatum *row)
{
	int32 bucket = first_own_bucket() + BUCKETS_PER_NODE - 1;
	uint32 hash = key_hash(table, row);
	BucketWrite write = {.row = row};
	ItemPointerData tid;
	Probe probe;

	/* Another row each time would make a run of calls quadratic. */
	if (find_own_row(table, row, bucket, &tid))
		return;

	CommandCounterIncrement();
	PushActiveSnapshot(GetTransactionSnapshot());
	probe_begin(&probe, table, NULL);
	while (!claim_if_free(&probe, row, hash, bucket, &write.claim))
		wait_for_bucket(table, hash, &write.claim);
	probe_end(&probe);

	/* If the bucket holds counts, the reset deletes them, which keeps it busy as well. */
	if (write.claim.has_row)
		claim_release(&write.claim);
	else
	{
		upsert_buckets(table, &write, 1);
		CommandCounterIncrement();
		UpdateActiveSnapshotCommandId();
		if (!find_own_row(table, row, bucket, &tid))
			elog(ERROR, "row inserted into %s was not stored", table->name);
		delete_locked_rows(table, list_make1(&tid));
	}
	PopActiveSnapshot();
}

/*
 * Replaces a key's value by the row's, and returns the row that it had, or NULL.
 * The caller has checked privileges and opened the counter with RowExclusiveLock.
 */
NullableDatum *
set_key(CounterTable *root, NullableDatum *row)
{
	CounterTable *table = check_row(root, row);
	NullableDatum *replaced;

	refuse_distributed(table, "sc_set()");
	take_turn(table, row);
	replaced = reset_local_key(table, row);

	/* Rows that our snapshot cannot see may hold an earlier setter's value. */
	if (IsolationUsesXactSnapshot() && !key_is_gone(table, row))
		report_concurrent_change(table, row);
	pending_add(table, row);
	return replaced;
}
