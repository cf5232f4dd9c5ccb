/*
 * buckets.c
 *		Index scans over the stored rows of a bucket table.
 *
 * The caller has locked the table, which must be a leaf.  Rows come in the
 * order of key and bucket.
 */
#include "postgres.h"

#include "access/heapam.h"
#include "access/relscan.h"
#include "access/table.h"
#include "access/tableam.h"
#include "access/xlog.h"
#include "common/hashfn.h"
#include "common/pg_prng.h"
#include "miscadmin.h"
#include "storage/bufmgr.h"
#include "storage/lmgr.h"
#include "utils/fmgroids.h"
#include "utils/rel.h"
#include "utils/snapmgr.h"

#include "table/buckets.h"
#include "table/keys.h"
#include "table/storage.h"

#define VISITS_PER_PRUNE 16

/* Where this backend last found some rows.  Only a guess, which spares it the index. */
typedef struct CachedPlace
{
	uint32 row; /* a hash of table, key and bucket */
	RowPlace place;
} CachedPlace;

static CachedPlace cached_places[8192];

static int
count_scan_keys(const BucketScan *scan)
{
	if (scan->scope == SCAN_TABLE)
		return 0;
	return scan->table->nkeys + (scan->scope == SCAN_KEY ? 0 : 1);
}

void
bucket_scan_begin(BucketScan *scan, CounterTable *table, Snapshot snapshot,
				  ScanScope scope)
{
	refuse_distributed(table, "this operation");
	Assert(!table->partitioned);
	*scan = (BucketScan){.table = table,
						 .snapshot = snapshot,
						 .scope = scope,
						 .index_oid = table->index};
	scan->heap = open_bucket_table(table);
	Assert(CheckRelationLockedByMe(scan->heap, AccessShareLock, true));
	scan->slot = table_slot_create(scan->heap, NULL);
}

/* Starts over.  What lies beyond the scan's scope is ignored. */
void
bucket_scan_seek(BucketScan *scan, const NullableDatum *key, int32 bucket)
{
	const CounterTable *table = scan->table;
	ScanKeyData keys[INDEX_MAX_KEYS];

	if (scan->scan == NULL)
	{
		scan->index = index_open(scan->index_oid, AccessShareLock);
		scan->scan = begin_index_scan(scan->heap, scan->index, scan->snapshot,
									  count_scan_keys(scan));
	}
	for (int i = 0; scan->scope != SCAN_TABLE && i < table->nkeys; i++)
	{
		AttrNumber attnum = (AttrNumber) (i + 1);

		if (key[i].isnull)
			ScanKeyEntryInitialize(&keys[i], SK_ISNULL | SK_SEARCHNULL, attnum,
								   InvalidStrategy, InvalidOid, InvalidOid, InvalidOid,
								   (Datum) 0);
		else
			ScanKeyEntryInitializeWithInfo(&keys[i], 0, attnum, BTEqualStrategyNumber,
										   InvalidOid, table->keys[i].collation,
										   &table->keys[i].equal, key[i].value);
	}
	if (scan->scope == SCAN_BUCKET)
		ScanKeyInit(&keys[table->nkeys], (AttrNumber) (table->nkeys + 1),
					BTEqualStrategyNumber, F_INT4EQ, Int32GetDatum(bucket));
	else if (scan->scope == SCAN_FROM_BUCKET)
		ScanKeyInit(&keys[table->nkeys], (AttrNumber) (table->nkeys + 1),
					BTGreaterEqualStrategyNumber, F_INT4GE, Int32GetDatum(bucket));

	ExecClearTuple(scan->slot);
	index_rescan(scan->scan, keys, count_scan_keys(scan), NULL, 0);
	scan->passed_dead = false;
}

/* The newest version of one bucket is usually its last index entry. */
static ScanDirection
direction_of(const BucketScan *scan)
{
	return scan->scope == SCAN_BUCKET ? BackwardScanDirection : ForwardScanDirection;
}

/*
 * PostgreSQL prunes a page only when it is nearly full, and until then every
 * visit walks a hot row's dead versions.  The hint that it is full has the next
 * visit prune it.  That writes WAL, so only some visits leave the hint.
 */
static void
note_found_row(BucketScan *scan, ItemPointerData root)
{
	Buffer buffer = ((BufferHeapTupleTableSlot *) scan->slot)->buffer;
	Page page = BufferGetPage(buffer);
	OffsetNumber first = ItemPointerGetOffsetNumber(&root);

	scan->place = (RowPlace){buffer, root};
	if (ItemIdIsRedirected(PageGetItemId(page, first)))
		first = ItemIdGetRedirect(PageGetItemId(page, first));
	if (first != ItemPointerGetOffsetNumber(&scan->slot->tts_tid) &&
		pg_prng_uint32(&pg_global_prng_state) % VISITS_PER_PRUNE == 0 &&
		!RecoveryInProgress() && ConditionalLockBuffer(buffer))
	{
		PageSetFull(page);
		LockBuffer(buffer, BUFFER_LOCK_UNLOCK);
	}
}

/*
 * PostgreSQL prunes a page that has less room than its fillfactor asks for, which a page
 * that was filled to that has after every update.  So each write of a cold key would
 * pay for a pass over the whole page.  We wait until the row's next version may not fit.
 *
 * The page is pinned but not locked, so what is read here is only a guess.
 */
static void
prune_if_short_of_room(Relation heap, Buffer buffer, ItemPointer root)
{
	Page page = BufferGetPage(buffer);
	ItemIdData item = *PageGetItemId(page, ItemPointerGetOffsetNumber(root));

	if (ItemIdIsRedirected(&item) && ItemIdGetRedirect(&item) <= MaxHeapTuplesPerPage)
		item = *PageGetItemId(page, ItemIdGetRedirect(&item));
	if (PageIsFull(page) || !ItemIdHasStorage(&item) ||
		PageGetHeapFreeSpace(page) < 2 * MAXALIGN(ItemIdGetLength(&item)))
		heap_page_prune_opt(heap, buffer);
}

/* Pins the present entry's page for index_fetch_heap, which then leaves pruning to us. */
static void
enter_page(BucketScan *scan, ItemPointer root)
{
	IndexFetchHeapData *fetch = (IndexFetchHeapData *) scan->scan->xs_heapfetch;
	Buffer previous = fetch->xs_cbuf;

	Assert(scan->heap->rd_tableam == GetHeapamTableAmRoutine());
	fetch->xs_cbuf =
		ReleaseAndReadBuffer(previous, scan->heap, ItemPointerGetBlockNumber(root));
	if (fetch->xs_cbuf != previous)
		prune_if_short_of_room(scan->heap, fetch->xs_cbuf, root);
}

/* False at the end.  This is where the index compares keys. */
bool
bucket_scan_next_entry(BucketScan *scan)
{
	KeyGuard guard = guard_keys(scan->table);
	bool found = index_getnext_tid(scan->scan, direction_of(scan)) != NULL;

	unguard_keys(guard);
	return found;
}

/* Puts the next row that the snapshot sees in the scan's slot.  False at the end. */
bool
bucket_scan_next(BucketScan *scan)
{
	for (;;)
	{
		ItemPointerData root = scan->place.root;

		CHECK_FOR_INTERRUPTS();
		/* A snapshot that is not MVCC may see several versions under one entry. */
		if (!scan->scan->xs_heap_continue)
		{
			if (!bucket_scan_next_entry(scan))
				return false;
			root = scan->scan->xs_heaptid;
			enter_page(scan, &root);
		}
		if (index_fetch_heap(scan->scan, scan->slot))
		{
			note_found_row(scan, root);
			return true;
		}
		scan->passed_dead = true;
	}
}

static bool
slot_holds(const BucketScan *scan, const NullableDatum *key, int32 bucket)
{
	NullableDatum *row = row_alloc(scan->table);

	return read_stored_row(scan->table, scan->slot, row) == bucket &&
		   key_compare(scan->table, row, key) == 0;
}

static inline CachedPlace *
cached_place(const BucketScan *scan, uint32 hash, int32 bucket, uint32 *row)
{
	*row = hash_combine(scan->table->relid, hash) + (uint32) bucket;
	return &cached_places[*row % lengthof(cached_places)];
}

/* Of the row that a scan has just found, for bucket_scan_revisit.  The hash is its key's. */
void
remember_place(const BucketScan *scan, uint32 hash, int32 bucket)
{
	uint32 row;
	CachedPlace *seen = cached_place(scan, hash, bucket, &row);

	*seen = (CachedPlace){row, scan->place};
}

/*
 * Looks for a bucket's row where it once was, without the index and its predicate locks.
 * The place may hold anything by now, or be gone with its table's file; then so is the
 * buffer.  After false, the row may well be elsewhere.
 */
bool
bucket_scan_revisit(BucketScan *scan, const NullableDatum *key, uint32 hash,
					int32 bucket)
{
	BufferHeapTupleTableSlot *slot = (BufferHeapTupleTableSlot *) scan->slot;
	uint32 row;
	const CachedPlace *seen = cached_place(scan, hash, bucket, &row);
	RowPlace place = seen->place;
	ItemPointerData tid = place.root;
	bool found;

	if (seen->row != row || !BufferIsValid(place.buffer))
		return false;
	ExecClearTuple(scan->slot);
	if (!ReadRecentBuffer(file_of(scan->heap), MAIN_FORKNUM,
						  ItemPointerGetBlockNumber(&tid), place.buffer))
		return false;
	prune_if_short_of_room(scan->heap, place.buffer, &tid);
	LockBuffer(place.buffer, BUFFER_LOCK_SHARE);
	found = heap_hot_search_buffer(&tid, scan->heap, place.buffer, scan->snapshot,
								   &slot->base.tupdata, NULL, true);
	LockBuffer(place.buffer, BUFFER_LOCK_UNLOCK);
	/* An inserter that is still running may abort, and take a TOASTed key with it. */
	if (!found || (scan->snapshot->snapshot_type == SNAPSHOT_DIRTY &&
				   TransactionIdIsValid(scan->snapshot->xmin)))
	{
		ReleaseBuffer(place.buffer);
		return false;
	}
	slot->base.tupdata.t_self = tid;
	ExecStorePinnedBufferHeapTuple(&slot->base.tupdata, scan->slot, place.buffer);
	note_found_row(scan, place.root);
	return slot_holds(scan, key, bucket);
}

void
bucket_scan_end(BucketScan *scan)
{
	if (scan->scan != NULL)
	{
		index_endscan(scan->scan);
		index_close(scan->index, NoLock);
	}
	ExecDropSingleTupleTableSlot(scan->slot);
	table_close(scan->heap, NoLock);
}

/* Points row into the slot, and returns the bucket number. */
int32
read_stored_row(const CounterTable *table, TupleTableSlot *slot, NullableDatum *row)
{
	slot_getallattrs(slot);
	for (int i = 0; i < table->ncolumns; i++)
	{
		row[i].value = slot->tts_values[table->columns[i].attnum - 1];
		row[i].isnull = slot->tts_isnull[table->columns[i].attnum - 1];
	}
	return DatumGetInt32(slot->tts_values[table->bucket.attnum - 1]);
}

bool
key_is_stored(CounterTable *table, const NullableDatum *key, Snapshot snapshot)
{
	BucketScan scan;
	bool found;

	bucket_scan_begin(&scan, table, snapshot, SCAN_KEY);
	bucket_scan_seek(&scan, key, 0);
	found = bucket_scan_next(&scan);
	bucket_scan_end(&scan);
	return found;
}

/* Of a locked leaf, which need not be linked to its view any more */
int64
count_rows_up_to(Oid leaf, Snapshot snapshot, int64 limit)
{
	Relation heap = table_open(leaf, NoLock);
	Snapshot registered = RegisterSnapshot(snapshot);
	TupleTableSlot *slot = table_slot_create(heap, NULL);
	TableScanDesc scan = table_beginscan(heap, registered, 0, NULL);
	int64 rows = 0;

	for (; rows < limit && table_scan_getnextslot(scan, ForwardScanDirection, slot);
		 rows++)
		CHECK_FOR_INTERRUPTS();
	table_endscan(scan);
	ExecDropSingleTupleTableSlot(slot);
	UnregisterSnapshot(registered);
	table_close(heap, NoLock);
	return rows;
}
