/*
 * busy_row.c
 *		Upserting a row that may have any number of versions.
 *
 * An UPDATE that leaves its page adds an index entry, and tests that for uniqueness by
 * reading every version of the row that cannot be pruned, which is quadratic in all.
 * But a live row's key is unique already, as a HOT update takes for granted.  The
 * executor has no way to leave the test out, so for the length of the statement this
 * backend's copy of the index's routines does.
 */
#include "postgres.h"

#include "access/amapi.h"
#include "access/genam.h"
#include "access/nbtree.h"
#include "utils/rel.h"

#include "write/upsert.h"

static bool
insert_known_key(Relation index, Datum *values, bool *isnull, ItemPointer tid,
				 Relation heap, IndexUniqueCheck check, bool unchanged,
				 struct IndexInfo *info)
{
	return btinsert(index, values, isnull, tid, heap, UNIQUE_CHECK_NO, unchanged, info);
}

/* As upsert_buckets, for one row */
void
upsert_busy_bucket(CounterTable *table, BucketWrite *write)
{
	Relation index;

	/* Nothing but our own UPDATE may add an entry meanwhile. */
	table_prepare_for_writes(table);
	if (!write->claim.has_row || !table->has_plain_writes)
	{
		upsert_buckets(table, write, 1);
		return;
	}

	/* While an index is open, no invalidation replaces its routines. */
	index = index_open(table->index, RowExclusiveLock);
	Assert(index->rd_indam->aminsert == btinsert);
	index->rd_indam->aminsert = insert_known_key;
	PG_TRY();
	{
		upsert_buckets(table, write, 1);
	}
	PG_FINALLY();
	{
		index->rd_indam->aminsert = btinsert;
	}
	PG_END_TRY();
	index_close(index, RowExclusiveLock);
}
