/*
 * shares.c
 *		Where an item's units are: in its rows, and in this transaction's purse.
 *
 * Snapshot rules: a survey uses the latest snapshot at every isolation level.
 * Unlike a dirty read it cannot miss units that are moving between rows.  It
 * takes no predicate locks, so whoever reports its result must read again.
 */
#include "postgres.h"

#include "access/xact.h"
#include "common/int.h"
#include "utils/snapmgr.h"

#include "stock/stock.h"
#include "write/pending.h"

StockItem
item_of(CounterTable *table, NullableDatum key)
{
	return (StockItem){table, key, key_hash(table, &key)};
}

/* Stops at the top of the range, which no amount exceeds. */
int64
add_units(int64 a, int64 b)
{
	int64 sum;

	return pg_add_s64_overflow(a, b, &sum) ? PG_INT64_MAX : sum;
}

/*
 * The snapshot that must see a row for us to change it, if the transaction is
 * to go on; see writer.c.  At READ COMMITTED reads catch up instead; see lookup.c.
 */
Snapshot
stock_reader(void)
{
	return IsolationUsesXactSnapshot() ? GetTransactionSnapshot() : NULL;
}

static Share
share_in_slot(BucketScan *scan, Snapshot reader)
{
	HeapTuple tuple = ExecFetchSlotHeapTuple(scan->slot, false, NULL);
	NullableDatum row[STOCK_COLUMNS];
	Share share;

	share.bucket = read_stored_row(scan->table, scan->slot, row);
	share.units = units_of(row);
	share.tid = scan->slot->tts_tid;
	share.xmin = HeapTupleHeaderGetRawXmin(tuple->t_data);
	share.ours =
		TransactionIdIsCurrentTransactionId(HeapTupleHeaderGetXmin(tuple->t_data));
	share.stale = reader != NULL &&
				  !table_tuple_satisfies_snapshot(scan->heap, scan->slot, reader);
	return share;
}

void
survey_item(const StockItem *item, Snapshot reader, Survey *survey)
{
	Snapshot latest = RegisterSnapshot(GetLatestSnapshot());
	/* A scan under an MVCC snapshot would take predicate locks. */
	bool filter_here = IsolationIsSerializable();
	int capacity = 16;
	BucketScan scan;

	*survey = (Survey){.shares = palloc(capacity * sizeof(Share))};
	bucket_scan_begin(&scan, item->table, filter_here ? SnapshotAny : latest, SCAN_KEY);
	bucket_scan_seek(&scan, &item->key, 0);
	while (bucket_scan_next(&scan))
	{
		Share share;

		if (filter_here &&
			!table_tuple_satisfies_snapshot(scan.heap, scan.slot, latest))
			continue;
		share = share_in_slot(&scan, reader);
		if (!is_own_bucket(share.bucket))
		{
			survey->elsewhere = add_units(survey->elsewhere, share.units);
			continue;
		}
		if (survey->count == capacity)
		{
			capacity *= 2;
			survey->shares = repalloc(survey->shares, capacity * sizeof(Share));
		}
		survey->shares[survey->count++] = share;
		survey->units = add_units(survey->units, share.units);
	}
	bucket_scan_end(&scan);
	UnregisterSnapshot(latest);
}

static NullableDatum *
make_row(const StockItem *item, int64 units)
{
	NullableDatum *row = row_alloc(item->table);

	row[STOCK_KEY] = item->key;
	set_units(row, units);
	return row;
}

/* Claims a bucket if it is free, and sets write->row to what it holds now. */
bool
claim_bucket(const StockItem *item, Probe *probe, int32 bucket, BucketWrite *write)
{
	NullableDatum stored[STOCK_COLUMNS];

	if (!claim_if_free(probe, &item->key, item->hash, bucket, &write->claim))
		return false;
	if (write->claim.has_row)
		(void) read_stored_row(item->table, probe->scan.slot, stored);
	write->row = make_row(item, write->claim.has_row ? units_of(stored) : 0);
	return true;
}

/* The same for a surveyed row, which may have changed or gone since. */
bool
claim_share(const StockItem *item, Probe *probe, const Share *share, BucketWrite *write)
{
	if (!share->ours)
		return claim_bucket(item, probe, share->bucket, write);

	/* Whoever has this bucket's lock is waiting for us. */
	claim_own_row(&write->claim, share->bucket, share->tid, share->xmin);
	write->row = make_row(item, share->units);
	return true;
}

int64
purse_units(const StockItem *item)
{
	return units_of(pending_find(item->table, &item->key, NULL));
}

/* A negative amount must be no more than the purse holds. */
void
purse_add(const StockItem *item, int64 units)
{
	Assert(units >= 0 || purse_units(item) >= -units);
	if (units != 0)
		pending_add(item->table, make_row(item, units));
}
