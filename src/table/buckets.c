/*
 * buckets.c
 *		Index scans over the stored rows of a bucket table.
 *
 * The caller has locked the table, which must be a leaf.  Rows come in the
 * order of key and bucket.
 */
#include "postgres.h"

#include "access/relscan.h"
#include "access/table.h"
#include "access/tableam.h"
#include "miscadmin.h"
#include "utils/fmgroids.h"
#include "utils/rel.h"

#include "citus/citus.h"
#include "table/buckets.h"

static int
count_scan_keys(const BucketScan *scan)
{
	if (scan->scope == SCAN_TABLE)
		return 0;
	return scan->table->nkeys + (scan->scope == SCAN_BUCKET ? 1 : 0);
}

void
bucket_scan_begin(BucketScan *scan, CounterTable *table, Snapshot snapshot,
				  ScanScope scope)
{
	if (unlikely(table->distributed))
		refuse_distributed(table, "this operation");
	scan->table = table;
	scan->scope = scope;
	scan->heap = table_open(table->relid, NoLock);
	scan->index = index_open(table->index, AccessShareLock);
	scan->slot = table_slot_create(scan->heap, NULL);
	scan->scan =
		begin_index_scan(scan->heap, scan->index, snapshot, count_scan_keys(scan));
}

/* Starts over.  What lies beyond the scan's scope is ignored. */
void
bucket_scan_seek(BucketScan *scan, const NullableDatum *key, int32 bucket)
{
	const CounterTable *table = scan->table;
	ScanKeyData keys[INDEX_MAX_KEYS];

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

	ExecClearTuple(scan->slot);
	index_rescan(scan->scan, keys, count_scan_keys(scan), NULL, 0);
	scan->entries_read = 0;
}

bool
bucket_scan_next(BucketScan *scan)
{
	for (;;)
	{
		CHECK_FOR_INTERRUPTS();
		/* A snapshot that is not MVCC may see several versions under one entry. */
		if (!scan->scan->xs_heap_continue)
		{
			if (index_getnext_tid(scan->scan, ForwardScanDirection) == NULL)
				return false;
			scan->entries_read++;
		}
		if (index_fetch_heap(scan->scan, scan->slot))
			return true;
	}
}

void
bucket_scan_end(BucketScan *scan)
{
	index_endscan(scan->scan);
	ExecDropSingleTupleTableSlot(scan->slot);
	index_close(scan->index, NoLock);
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
