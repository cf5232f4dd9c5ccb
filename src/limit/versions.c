/*
 * versions.c
 *		Finding a limit's row versions, and telling what may become of each.
 *
 * Snapshot rules: a limit must count what other transactions may yet commit.  So
 * it scans with SnapshotAny, which takes no predicate locks, and sorts what it finds
 * by the latest snapshot, at every isolation level.  A version that this sees is
 * firm.  A change that it takes for running is open, even if it has committed since.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/transam.h"
#include "access/xact.h"
#include "catalog/pg_am.h"
#include "catalog/pg_collation.h"
#include "storage/bufmgr.h"
#include "utils/rel.h"
#include "utils/snapmgr.h"

#include "limit/limit.h"

static bool
is_btree_on(Relation index, int first_attnum, int count)
{
	Form_pg_index form = index->rd_index;

	if (index->rd_rel->relam != BTREE_AM_OID || !form->indisvalid ||
		form->indnkeyatts != count ||
		!heap_attisnull(index->rd_indextuple, Anum_pg_index_indpred, NULL))
		return false;
	for (int i = 0; i < count; i++)
		if (form->indkey.values[i] != first_attnum + i || index->rd_indoption[i] != 0 ||
			(OidIsValid(index->rd_indcollation[i]) &&
			 index->rd_indcollation[i] != C_COLLATION_OID))
			return false;
	return true;
}

/*
 * Locks the index on some consecutive columns, if there is one.  It cannot be found
 * by name, since REINDEX CONCURRENTLY and pg_repack move that about.
 */
Oid
find_btree_on(Relation heap, int first_attnum, int count)
{
	ListCell *cell;

	foreach(cell, RelationGetIndexList(heap))
	{
		Relation index = index_open(lfirst_oid(cell), AccessShareLock);
		bool fits = is_btree_on(index, first_attnum, count);

		index_close(index, NoLock);
		if (fits)
			return lfirst_oid(cell);
	}
	return InvalidOid;
}

/*
 * In place of a new scan's first bucket_scan_seek: searches by only some columns of
 * the key, with which the scan's index starts.  Read it with index_getnext_slot.
 */
void
seek_by_columns(BucketScan *scan, const NullableDatum *key, int first, int count)
{
	KeyOps *ops = scan->table->keys;
	ScanKeyData keys[INDEX_MAX_KEYS];

	Assert(scan->scan == NULL && first + count <= scan->table->nkeys);
	for (int i = first; i < first + count; i++)
		ScanKeyEntryInitializeWithInfo(
			&keys[i - first], 0, (AttrNumber) (i - first + 1), BTEqualStrategyNumber,
			InvalidOid, ops[i].collation, &ops[i].equal, key[i].value);
	scan->index = index_open(scan->index_oid, AccessShareLock);
	scan->scan = begin_index_scan(scan->heap, scan->index, scan->snapshot, count);
	index_rescan(scan->scan, keys, count, NULL, 0);
}

HeapTupleHeader
header_in(TupleTableSlot *version)
{
	return ExecFetchSlotHeapTuple(version, false, NULL)->t_data;
}

bool
version_is_own(TupleTableSlot *version)
{
	return TransactionIdIsCurrentTransactionId(
		HeapTupleHeaderGetXmin(header_in(version)));
}

static bool
may_yet_commit(TransactionId xid, Snapshot latest)
{
	return XidInMVCCSnapshot(xid, latest) &&
		   !TransactionIdIsCurrentTransactionId(xid) && !TransactionIdDidAbort(xid);
}

/* Was it written by another transaction, which may yet commit it? */
bool
version_is_open(TupleTableSlot *version, Snapshot latest)
{
	HeapTupleHeader header = header_in(version);

	return !HeapTupleHeaderXminInvalid(header) &&
		   may_yet_commit(HeapTupleHeaderGetXmin(header), latest);
}

/*
 * The transaction that has updated or deleted a version and has not ended, if any.
 * It may be this one.  After an update, *successor is not the version's own place.
 */
TransactionId
open_remover(TupleTableSlot *version, Snapshot latest, ItemPointer successor)
{
	Buffer buffer = ((BufferHeapTupleTableSlot *) version)->buffer;
	HeapTupleHeader header = header_in(version);
	TransactionId xid = InvalidTransactionId;

	LockBuffer(buffer, BUFFER_LOCK_SHARE);
	if (!(header->t_infomask & HEAP_XMAX_INVALID) &&
		!HEAP_XMAX_IS_LOCKED_ONLY(header->t_infomask))
		xid = HeapTupleHeaderGetUpdateXid(header);
	*successor = header->t_ctid;
	LockBuffer(buffer, BUFFER_LOCK_UNLOCK);

	return TransactionIdIsValid(xid) && (TransactionIdIsCurrentTransactionId(xid) ||
										 may_yet_commit(xid, latest))
			   ? xid
			   : InvalidTransactionId;
}
