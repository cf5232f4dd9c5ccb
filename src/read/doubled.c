/*
 * doubled.c
 *		Keys that have two rows in one bucket.
 *
 * Above READ COMMITTED, a transaction sees a row that another has since deleted.  If it
 * inserts the same key and bucket by hand, it sees both; our own writes avoid that
 * (write/writer.c).  The merge node folds the two like any rows of a key, but to an index
 * on totals each looks like the key's value.  So totals_scan.c asks here for such keys.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/xact.h"
#include "miscadmin.h"
#include "pgstat.h"
#include "utils/rel.h"

#include "read/merge_scan.h"

/* No code of ours sees a statement on the bucket table, but PostgreSQL's statistics do. */
bool
may_have_doubled_rows(Relation leaf)
{
	if (!IsolationUsesXactSnapshot() ||
		!TransactionIdIsValid(GetTopTransactionIdIfAny()))
		return false;
	if (!pgstat_should_count_relation(leaf))
		return true;
	for (const PgStat_TableXactStatus *level = leaf->pgstat_info->trans; level != NULL;
		 level = level->upper)
		if (level->tuples_inserted > 0 || level->tuples_updated > 0)
			return true;
	return false;
}

/* Moves a scan of the whole table on to the next row of ours in this bucket. */
bool
next_own_row(BucketScan *scan, int32 bucket, NullableDatum *row)
{
	while (bucket_scan_next(scan))
	{
		CHECK_FOR_INTERRUPTS();
		if (TransactionIdIsCurrentTransactionId(HeapTupleHeaderGetXmin(
				ExecFetchSlotHeapTuple(scan->slot, false, NULL)->t_data)) &&
			read_stored_row(scan->table, scan->slot, row) == bucket)
			return true;
	}
	return false;
}
