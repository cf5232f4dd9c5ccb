/*
 * writer.c
 *		Adding rows to a leaf table: claim a bucket, merge, upsert.
 *
 * Rows are written in batches, which bound the claims held at any time.
 *
 * Snapshot rules: at commit a writer merges into a bucket's newest version,
 * whatever the transaction's snapshot says.  If the transaction goes on, its
 * snapshot would then show both the version it knew and ours, and count the
 * bucket twice.  So an early write passes over rows that the snapshot cannot
 * see, and over empty buckets where it still sees one.
 */
#include "postgres.h"

#include "access/xact.h"
#include "miscadmin.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"

#include "table/merge.h"
#include "table/node.h"
#include "table/storage.h"
#include "table/totals_index.h"
#include "write/upsert.h"
#include "write/write.h"

struct Writer
{
	CounterTable *table;
	MemoryContext batch_context;
	WriteBatch batch;
};

static void
claim_bucket(Probe *probe, WriteMode mode, NullableDatum *delta, bool may_settle,
			 BucketWrite *write)
{
	const CounterTable *table = probe->scan.table;

	claim_any_bucket(probe, delta, spreading_for(mode), may_settle, &write->claim);
	write->row = delta;
	if (write->claim.has_row)
	{
		write->row = row_alloc(table);
		(void) read_stored_row(table, probe->scan.slot, write->row);
		row_copy(table, write->row, write->row, table->ncolumns);
	}
}

/* A merge that fails is left for the write to report. */
static bool
merge_can_settle(const CounterTable *table, const BucketWrite *write,
				 const NullableDatum *delta)
{
	NullableDatum *merged;

	if (!write->claim.has_row)
		return row_can_settle(table, delta);
	merged =
		memcpy(row_alloc(table), write->row, table->ncolumns * sizeof(NullableDatum));
	if (!merges_without_user_code(table))
		row_merge(table, merged, delta);
	else if (!row_try_merge(table, merged, delta))
		return true;
	return row_can_settle(table, merged);
}

/*
 * Claims a bucket for each delta.  A write's row is a copy of what its bucket holds,
 * or else the delta.  The caller has pushed the transaction's snapshot.
 */
BucketWrite *
claim_buckets(CounterTable *table, WriteMode mode, NullableDatum *const *deltas,
			  int count)
{
	BucketWrite *writes = palloc(count * sizeof(BucketWrite));
	Probe probe;

	table_prepare_for_writes(table);
	probe_begin(&probe, table, mode == WRITE_AT_COMMIT ? NULL : GetActiveSnapshot());
	for (int i = 0; i < count; i++)
	{
		BucketWrite *write = &writes[i];

		claim_bucket(&probe, mode, deltas[i], true, write);
		if (!every_row_can_settle(table) && write->claim.bucket == first_own_bucket() &&
			!merge_can_settle(table, write, deltas[i]))
		{
			claim_release(&write->claim);
			claim_bucket(&probe, mode, deltas[i], false, write);
		}
	}
	probe_end(&probe);
	return writes;
}

static void
write_rows(CounterTable *table, WriteMode mode, NullableDatum *const *deltas, int count)
{
	BucketWrite *writes;

	check_stack_depth();

	/* Our own earlier writes must count as done. */
	CommandCounterIncrement();
	PushActiveSnapshot(GetTransactionSnapshot());
	writes = claim_buckets(table, mode, deltas, count);
	for (int i = 0; i < count; i++)
		if (writes[i].claim.has_row)
			row_merge(table, writes[i].row, deltas[i]);
	upsert_buckets(table, writes, count);
	PopActiveSnapshot();

	/* A statement run by hand, which takes no claims, may have changed a row first. */
	for (int i = 0; i < count; i++)
		if (writes[i].missed)
			write_rows(table, mode, &deltas[i], 1);
}

/* The local storage's write */
void
write_local_batch(CounterTable *table, const WriteBatch *batch)
{
	write_rows(table, batch->mode, batch->deltas, batch->count);
}

/*
 * The table is locked against DDL, and each key is to be added at most once.
 * The caller is the role that the table's storage has checked, if it checks any.
 */
Writer *
writer_begin(CounterTable *table, WriteMode mode, Oid caller)
{
	Writer *writer = palloc(sizeof(Writer));

	writer->table = table;
	writer->batch_context = AllocSetContextCreate(
		CurrentMemoryContext, "sharded_counter batch", ALLOCSET_DEFAULT_SIZES);
	writer->batch.mode = mode;
	writer->batch.caller = caller;
	writer->batch.count = 0;
	return writer;
}

static void
write_batch(Writer *writer)
{
	MemoryContext caller = MemoryContextSwitchTo(writer->batch_context);

	if (writer->batch.count > 0)
		writer->table->storage->write(writer->table, &writer->batch);
	writer->batch.count = 0;
	MemoryContextSwitchTo(caller);
	MemoryContextReset(writer->batch_context);
}

void
writer_add(Writer *writer, const NullableDatum *row)
{
	WriteBatch *batch = &writer->batch;
	MemoryContext caller;

	if (batch->count == WRITE_BATCH_ROWS)
		write_batch(writer);

	caller = MemoryContextSwitchTo(writer->batch_context);
	batch->deltas[batch->count] = row_alloc(writer->table);
	row_copy(writer->table, batch->deltas[batch->count++], row,
			 writer->table->ncolumns);
	MemoryContextSwitchTo(caller);
}

void
writer_end(Writer *writer)
{
	write_batch(writer);
	MemoryContextDelete(writer->batch_context);
	pfree(writer);
}
