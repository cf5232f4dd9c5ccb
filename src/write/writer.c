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
 * see.
 */
#include "postgres.h"

#include "access/xact.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"

#include "table/merge.h"
#include "table/storage.h"
#include "write/upsert.h"
#include "write/write.h"

struct Writer
{
	CounterTable *table;
	MemoryContext batch_context;
	WriteBatch batch;
};

static void
claim_and_merge(Probe *probe, Spreading spreading, NullableDatum *delta,
				BucketWrite *write)
{
	CounterTable *table = probe->scan.table;

	claim_any_bucket(probe, delta, spreading, &write->claim);
	write->row = delta;
	if (write->claim.has_row)
	{
		write->row = row_alloc(table);
		(void) read_stored_row(table, probe->scan.slot, write->row);
		row_copy(table, write->row, write->row, table->ncolumns);
		row_merge(table, write->row, delta);
	}
}

/* The local storage's write */
void
write_local_batch(CounterTable *table, const WriteBatch *batch)
{
	NullableDatum *deltas[WRITE_BATCH_ROWS];
	BucketWrite writes[WRITE_BATCH_ROWS];
	int unwritten = batch->count;

	memcpy(deltas, batch->deltas, unwritten * sizeof(NullableDatum *));
	while (unwritten > 0)
	{
		int count = unwritten;
		Probe probe;

		/* Our own earlier writes must count as done. */
		CommandCounterIncrement();
		PushActiveSnapshot(GetTransactionSnapshot());
		probe_begin(&probe, table,
					batch->mode == WRITE_AT_COMMIT ? NULL : GetActiveSnapshot());
		for (int i = 0; i < count; i++)
			claim_and_merge(&probe, batch->spreading, deltas[i], &writes[i]);
		probe_end(&probe);
		upsert_buckets(table, writes, count);
		PopActiveSnapshot();

		/* A statement run by hand, which takes no claims, may have changed a row first. */
		unwritten = 0;
		for (int i = 0; i < count; i++)
			if (writes[i].missed)
				deltas[unwritten++] = deltas[i];
	}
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
	writer->batch.spreading = mode == WRITE_COMPACTED ? SPREAD_NEVER : SPREAD_WHEN_HOT;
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
	{
		/* A bulk job that comes round again soon does not make its keys hot. */
		if (batch->spreading == SPREAD_WHEN_HOT)
			batch->spreading = SPREAD_WHEN_BUSY;
		write_batch(writer);
	}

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
