/*
 * lookup.c
 *		Reading one key, without a query.
 *
 * Snapshot rules: other transactions' increments count as the calling
 * statement's snapshot sees them, so that several reads in one statement agree.
 * This transaction's own count up to the moment of the call.
 *
 * Once the statement has itself changed the counter's rows, it gives up its
 * snapshot for the transaction's present one; see changes.c.  In a cursor that
 * other statements have overtaken, both are as at its start; see cursors.c.
 */
#include "postgres.h"

#include "access/parallel.h"
#include "access/xact.h"
#include "utils/snapmgr.h"

#include "read/read.h"
#include "table/buckets.h"
#include "table/merge.h"
#include "table/storage.h"
#include "write/changes.h"
#include "write/cursors.h"

/* Pending deltas are in the leader's memory only. */
void
check_can_read(void)
{
	if (IsParallelWorker())
		ereport(ERROR, errcode(ERRCODE_INVALID_TRANSACTION_STATE),
				errmsg("cannot read a counter in a parallel worker"),
				errhint("Mark functions that read counters PARALLEL RESTRICTED."));
}

/* A copy that lasts as long as the original, and sees all our finished commands. */
SnapshotData
with_own_changes(Snapshot snapshot)
{
	SnapshotData copy = *snapshot;

	copy.curcid = GetCurrentCommandId(false);
	return copy;
}

/* Must a read of this table give up the snapshot for GetTransactionSnapshot()? */
bool
must_catch_up(const CounterTable *table, Snapshot snapshot)
{
	return changed_since(table, snapshot->curcid);
}

/* The local storage's read_key */
void
read_local_key(CounterTable *table, const NullableDatum *key, Fold *fold)
{
	NullableDatum *row = row_alloc(table);
	SnapshotData snapshot = deltas_of_cursor(GetActiveSnapshot()) != NULL
								? *GetActiveSnapshot()
								: with_own_changes(GetActiveSnapshot());
	BucketScan scan;

	bucket_scan_begin(&scan, table, &snapshot, SCAN_KEY);
	bucket_scan_seek(&scan, key, 0);
	while (bucket_scan_next(&scan))
	{
		int32 bucket = read_stored_row(table, scan.slot, row);

		if (OidIsValid(table->unsettled_index))
			note_row_read(table, bucket);
		fold_add(fold, row);
	}
	bucket_scan_end(&scan);
	serializable_note_read(table, key, &snapshot);
}

/* The key's row, or NULL.  The caller has checked privileges and opened the counter. */
NullableDatum *
read_key(CounterTable *root, const NullableDatum *key)
{
	CounterTable *table = table_for_key(root, key, AccessShareLock);
	const PendingSnapshot *deltas = deltas_of_cursor(GetActiveSnapshot());
	bool catching_up = deltas == NULL && must_catch_up(root, GetActiveSnapshot());
	NullableDatum *row;
	Fold fold;

	check_can_read();
	if (table == NULL)
		return NULL;

	if (catching_up)
		PushActiveSnapshot(GetTransactionSnapshot());
	fold_init(&fold, table);
	table->storage->read_key(table, key, &fold);
	if (catching_up)
		PopActiveSnapshot();

	if ((row = pending_find_as_of(table, key, deltas, NULL)) != NULL)
		fold_add(&fold, row);
	return fold_result(&fold);
}

/* The same for a caller that is about to change the key, even from within a cursor */
NullableDatum *
read_key_now(CounterTable *root, const NullableDatum *key)
{
	NullableDatum *row;

	PushCopiedSnapshot(GetActiveSnapshot());
	row = read_key(root, key);
	PopActiveSnapshot();
	return row;
}
