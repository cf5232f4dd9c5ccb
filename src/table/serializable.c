/*
 * serializable.c
 *		Making a change to a key conflict with its readers as an INSERT would.
 *
 * PostgreSQL finds the conflict between a reader and an UPDATE through the
 * one row version that the reader saw.  Our writers change the newest version
 * instead, and compaction or a writer at a lower isolation level may have
 * come in between.  So both sides speak of the key, not of a version:
 *
 *	- A reader holds predicate locks on the key's index pages, and a writer
 *	  tests them after it has written.
 *	- A reader, after taking those locks, tests every version of the key's
 *	  rows for writers that its snapshot does not see.
 *
 * Whichever comes second finds the other.  Writers take no predicate locks,
 * so transactions that only increment have no conflicts among themselves.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/nbtree.h"
#include "access/subtrans.h"
#include "access/xact.h"
#include "storage/bufmgr.h"
#include "storage/predicate.h"
#include "utils/snapmgr.h"

#include "table/buckets.h"

static void
note_writer(Relation heap, TransactionId xid, Snapshot snapshot)
{
	if (TransactionIdIsNormal(xid) && !TransactionIdIsCurrentTransactionId(xid) &&
		XidInMVCCSnapshot(xid, snapshot) && !TransactionIdDidAbort(xid))
		CheckForSerializableConflictOut(heap, SubTransGetTopmostTransaction(xid),
										snapshot);
}

static void
note_writers_of_version(BucketScan *scan, Snapshot snapshot)
{
	BufferHeapTupleTableSlot *slot = (BufferHeapTupleTableSlot *) scan->slot;
	HeapTupleHeader header = slot->base.tuple->t_data;
	TransactionId creator;
	TransactionId remover = InvalidTransactionId;

	LockBuffer(slot->buffer, BUFFER_LOCK_SHARE);
	creator = HeapTupleHeaderGetXmin(header);
	if (!(header->t_infomask & HEAP_XMAX_INVALID) &&
		!HEAP_XMAX_IS_LOCKED_ONLY(header->t_infomask))
		remover = HeapTupleHeaderGetUpdateXid(header);
	LockBuffer(slot->buffer, BUFFER_LOCK_UNLOCK);

	note_writer(scan->heap, creator, snapshot);
	note_writer(scan->heap, remover, snapshot);
}

/* Call after reading a key. */
void
serializable_note_read(CounterTable *table, const NullableDatum *key, Snapshot snapshot)
{
	BucketScan scan;

	if (!IsolationIsSerializable())
		return;

	/* The read may have used another index.  This scan locks the key's own. */
	bucket_scan_begin(&scan, table, snapshot, SCAN_KEY);
	bucket_scan_seek(&scan, key, 0);
	while (bucket_scan_next_entry(&scan))
		;
	bucket_scan_end(&scan);

	bucket_scan_begin(&scan, table, SnapshotAny, SCAN_KEY);
	bucket_scan_seek(&scan, key, 0);
	while (CheckForSerializableConflictOutNeeded(scan.heap, snapshot) &&
		   bucket_scan_next(&scan))
		note_writers_of_version(&scan, snapshot);
	bucket_scan_end(&scan);
}

/* Call after updating or deleting rows of a key. */
void
serializable_note_write(CounterTable *table, const NullableDatum *key)
{
	BucketScan scan;

	if (!IsolationIsSerializable())
		return;

	/* A reader locked every page that the key is on, so any one will do. */
	bucket_scan_begin(&scan, table, SnapshotAny, SCAN_KEY);
	bucket_scan_seek(&scan, key, 0);
	if (bucket_scan_next_entry(&scan))
		CheckForSerializableConflictIn(
			scan.index, NULL, ((BTScanOpaque) scan.scan->opaque)->currPos.currPage);
	bucket_scan_end(&scan);
}
