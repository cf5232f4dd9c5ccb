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

#include "citus/citus.h"
#include "table/merge.h"
#include "write/upsert.h"
#include "write/write.h"

/* Half of what max_locks_per_transaction allows each backend by default */
#define BATCH_ROWS 32

struct Writer
{
	CounterTable *table;
	WriteMode mode;
	Oid caller;
	Spreading spreading;
	MemoryContext batch_context;
	int count;
	NullableDatum *deltas[BATCH_ROWS];
};

/*
 * The table is locked against DDL, and each key is to be added at most once.
 * A distributed table is written as the caller, whose right to add was checked.
 */
Writer *
writer_begin(CounterTable *table, WriteMode mode, Oid caller)
{
	Writer *writer = palloc(sizeof(Writer));

	writer->caller = caller;
	writer->table = table;
	writer->mode = mode;
	writer->spreading = mode == WRITE_FOLDED ? SPREAD_NEVER : SPREAD_WHEN_HOT;
	writer->batch_context = AllocSetContextCreate(
		CurrentMemoryContext, "sharded_counter batch", ALLOCSET_DEFAULT_SIZES);
	writer->count = 0;
	return writer;
}

static void
claim_and_merge(Writer *writer, Probe *probe, NullableDatum *delta, BucketWrite *write)
{
	CounterTable *table = writer->table;

	claim_any_bucket(probe, delta, writer->spreading, &write->claim);
	write->row = delta;
	if (write->claim.has_row)
	{
		write->row = row_alloc(table);
		(void) read_stored_row(table, probe->scan.slot, write->row);
		row_copy(table, write->row, write->row, table->ncolumns);
		row_merge(table, write->row, delta);
	}
}

/* Writes the batch, but for the rare rows that have to be tried again. */
static void
try_batch(Writer *writer)
{
	BucketWrite writes[BATCH_ROWS];
	int count = writer->count;
	Probe probe;

	/* Our own earlier writes must count as done. */
	CommandCounterIncrement();
	PushActiveSnapshot(GetTransactionSnapshot());
	probe_begin(&probe, writer->table,
				writer->mode == WRITE_AT_COMMIT ? NULL : GetActiveSnapshot());
	for (int i = 0; i < count; i++)
		claim_and_merge(writer, &probe, writer->deltas[i], &writes[i]);
	probe_end(&probe);

	upsert_buckets(writer->table, writes, count);
	PopActiveSnapshot();

	writer->count = 0;
	for (int i = 0; i < count; i++)
		if (writes[i].missed)
			writer->deltas[writer->count++] = writer->deltas[i];
}

static void
write_batch(Writer *writer)
{
	MemoryContext caller = MemoryContextSwitchTo(writer->batch_context);

	if (writer->table->distributed && writer->count > 0)
	{
		remote_write(writer->table, writer->caller, writer->deltas, writer->count,
					 writer->spreading);
		writer->count = 0;
	}
	while (writer->count > 0)
		try_batch(writer);
	MemoryContextSwitchTo(caller);
	MemoryContextReset(writer->batch_context);
}

void
writer_add(Writer *writer, const NullableDatum *row)
{
	MemoryContext caller;

	if (writer->count == BATCH_ROWS)
	{
		/* A bulk job that comes round again soon does not make its keys hot. */
		if (writer->spreading == SPREAD_WHEN_HOT)
			writer->spreading = SPREAD_WHEN_BUSY;
		write_batch(writer);
	}
	caller = MemoryContextSwitchTo(writer->batch_context);
	writer->deltas[writer->count] = row_alloc(writer->table);
	row_copy(writer->table, writer->deltas[writer->count++], row,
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
