/*
 * tentative.c
 *		Writes that must not fail for the sake of what they write.
 *
 * The leader of a shared commit writes other transactions' deltas, inside COMMIT,
 * where there is no subtransaction to roll back.  On a table with plain writes
 * (table/writable.c) a delta can be at fault in two ways.  Its merge may be out of
 * range or too long, which is tested before anything is written.  Or a statement
 * run by hand, which takes no claims, may get to its bucket first.  Then the rows
 * that were written are put back as they were; nobody else can have touched them.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/xact.h"
#include "miscadmin.h"
#include "utils/snapmgr.h"

#include "table/merge.h"
#include "table/node.h"
#include "table/totals_index.h"
#include "write/upsert.h"
#include "write/write.h"

struct TentativeWrite
{
	CounterTable *table;
	int count;
	BucketWrite *writes;
	NullableDatum **stored; /* what each bucket held, or NULL */
};

/* A row as short as a key is sure to fit on a page. */
static bool
try_merge(TentativeWrite *tentative, int position, const NullableDatum *delta)
{
	const CounterTable *table = tentative->table;
	BucketWrite *write = &tentative->writes[position];

	if (write->claim.has_row)
	{
		tentative->stored[position] = memcpy(row_alloc(table), write->row,
											 table->ncolumns * sizeof(NullableDatum));
		if (!row_try_merge(table, write->row, delta))
			return false;
	}
	return row_bytes(table, write->row, table->ncolumns) <= MAX_KEY_BYTES;
}

/*
 * Writes all the deltas, or else none and returns NULL.  The transaction is
 * committing, and has written nothing before.
 */
TentativeWrite *
write_tentatively(CounterTable *table, NullableDatum **deltas, int count)
{
	TentativeWrite *tentative = palloc(sizeof(TentativeWrite));
	bool fits = true;
	bool written = false;

	Assert(table->has_plain_writes &&
		   !TransactionIdIsValid(GetTopTransactionIdIfAny()));
	PushActiveSnapshot(GetTransactionSnapshot());
	*tentative = (TentativeWrite){table, count,
								  claim_buckets(table, WRITE_AT_COMMIT, deltas, count),
								  palloc0(count * sizeof(NullableDatum *))};
	for (int i = 0; fits && i < count; i++)
		fits = try_merge(tentative, i, deltas[i]);
	if (!fits)
		release_claims(tentative->writes, count);
	else if (!(written = try_upsert_buckets(table, tentative->writes, count)))
		undo_tentative_write(tentative);
	PopActiveSnapshot();
	return written ? tentative : NULL;
}

void
undo_tentative_write(const TentativeWrite *tentative)
{
	BucketWrite *restored = palloc(tentative->count * sizeof(BucketWrite));
	int nrestored = 0;
	List *inserted = NIL;
	BucketScan scan;

	CommandCounterIncrement();
	PushActiveSnapshot(GetLatestSnapshot());

	/* An MVCC snapshot would take predicate locks. */
	bucket_scan_begin(&scan, tentative->table, SnapshotSelf, SCAN_BUCKET);
	for (int i = 0; i < tentative->count; i++)
	{
		BucketWrite *write = &tentative->writes[i];
		TransactionId xmin;

		bucket_scan_seek(&scan, write->row, write->claim.bucket);
		if (!bucket_scan_next(&scan))
			continue;
		xmin = HeapTupleHeaderGetRawXmin(
			ExecFetchSlotHeapTuple(scan.slot, false, NULL)->t_data);
		if (!TransactionIdIsCurrentTransactionId(xmin))
			continue;
		claim_own_row(&write->claim, write->claim.bucket, scan.slot->tts_tid, xmin);
		if (tentative->stored[i] != NULL)
			restored[nrestored++] = (BucketWrite){write->claim, tentative->stored[i]};
		else
			inserted = lappend(inserted, &write->claim.tid);
	}
	bucket_scan_end(&scan);

	upsert_buckets(tentative->table, restored, nrestored);
	delete_locked_rows(tentative->table, inserted);
	PopActiveSnapshot();
}

/* False if the bucket is busy, or does not have a row as expected */
static bool
rehearse_write(CounterTable *table, NullableDatum *row, int32 bucket, bool has_row)
{
	BucketWrite write = {.row = row};
	bool claimed;
	Probe probe;

	CommandCounterIncrement();
	probe_begin(&probe, table, NULL);
	claimed = claim_if_free(&probe, row, key_hash(table, row), bucket, &write.claim);
	probe_end(&probe);
	if (!claimed)
		return false;
	if (write.claim.has_row == has_row)
		upsert_buckets(table, &write, 1);
	else
		claim_release(&write.claim);
	return write.claim.has_row == has_row;
}

/*
 * Inserts a row in an empty bucket, which puts every index and constraint to the test,
 * and updates it.  The caller only wants to know that both work, and rolls them back.
 */
void
rehearse_upsert(CounterTable *root, NullableDatum *row)
{
	CounterTable *table = check_row(root, row);
	int32 bucket = first_own_bucket() + (row_can_settle(table, row) ? 0 : 1);

	while (!rehearse_write(table, row, bucket, false))
		bucket++;
	/* Another writer may hold the claim for a moment, as it finds the row busy. */
	while (!rehearse_write(table, row, bucket, true))
		CHECK_FOR_INTERRUPTS();
}
