/*
 * filing.c
 *		Storing the parts' changes, so that readers need not work them out.
 *
 * A filing takes all that one snapshot sees, and changes no result in any snapshot.
 *
 * Locking rules: a count has one filer at a time, who holds the filing lock until its
 * transaction ends and takes its snapshot after that.  Nobody else writes a filed row.  It
 * deletes a base's unfiled row only if it can lock that at once, and otherwise cancels it
 * with an increment.  So it waits for no writer, and writers step around its rows.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/xact.h"
#include "catalog/pg_type.h"
#include "miscadmin.h"
#include "postmaster/bgworker.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"

#include "join/keep/keep.h"
#include "table/merge.h"
#include "table/node.h"
#include "worker/upkeep.h"
#include "write/upsert.h"
#include "write/write.h"

#define BATCH_ROWS 500

typedef enum FilingLock
{
	FILER_LOCK,
	SESSION_LOCK /* any filer but a worker takes this one first */
} FilingLock;

/* Changes to one table that are yet to be made */
typedef struct Batch
{
	CounterTable *table;
	MemoryContext context;
	BucketWrite writes[BATCH_ROWS];
	int nwrites;
	List *deletions; /* TIDs */
	int rows_seen;
} Batch;

static LOCKTAG
lock_on(Oid view, FilingLock which)
{
	LOCKTAG tag;

	SET_LOCKTAG_ADVISORY(tag, MyDatabaseId, view, which, KIND_LOCK_CLASS);
	return tag;
}

/* Even without waiting, a user's session waits for the worker, which itself waits for nobody. */
bool
lock_filing(Oid view, bool wait)
{
	LOCKTAG filer = lock_on(view, FILER_LOCK);
	LOCKTAG session = lock_on(view, SESSION_LOCK);

	if (MyBgworkerEntry != NULL)
		return lock_until_end(&filer, ExclusiveLock, wait);
	return lock_until_end(&session, ExclusiveLock, wait) &&
		   lock_until_end(&filer, ExclusiveLock, true);
}

static Batch *
begin_batches(CounterTable *table)
{
	Batch *batch = palloc0(sizeof(Batch));

	batch->table = table;
	batch->context = AllocSetContextCreate(
		CurrentMemoryContext, "sharded_counter filing", ALLOCSET_DEFAULT_SIZES);
	return batch;
}

static void
write_batch(Batch *batch)
{
	MemoryContext caller = MemoryContextSwitchTo(batch->context);

	delete_locked_rows(batch->table, batch->deletions);
	if (batch->nwrites > 0)
		upsert_buckets(batch->table, batch->writes, batch->nwrites);
	for (int i = 0; i < batch->nwrites; i++)
		if (batch->writes[i].missed)
			report_redefined(batch->table);
	MemoryContextSwitchTo(caller);
	MemoryContextReset(batch->context);
	batch->deletions = NIL;
	batch->nwrites = batch->rows_seen = 0;
	upkeep_give_way();
}

/* Call before each row.  Returns the memory context to go back to. */
static MemoryContext
enter_batch(Batch *batch)
{
	CHECK_FOR_INTERRUPTS();
	if (batch->rows_seen++ == BATCH_ROWS - 1)
		write_batch(batch);
	return MemoryContextSwitchTo(batch->context);
}

static void
end_batches(Batch *batch)
{
	write_batch(batch);
	MemoryContextDelete(batch->context);
	pfree(batch);
}

static void
delete_later(Batch *batch, const TupleTableSlot *row)
{
	ItemPointer tid = palloc(sizeof(ItemPointerData));

	*tid = row->tts_tid;
	batch->deletions = lappend(batch->deletions, tid);
}

static NullableDatum *
negated(const CounterTable *table, const NullableDatum *row)
{
	NullableDatum *result = row_alloc(table);

	row_copy(table, result, row, table->ncolumns);
	for (int i = table->nkeys; i < table->ncolumns; i++)
		result[i] = negated_total(getBaseType(table->columns[i].type), row[i]);
	return result;
}

/* What writers have added to a row since the snapshot stays unfiled. */
static void
remove_unfiled_rows(CounterTable *base, Snapshot snapshot)
{
	Batch *batch = begin_batches(base);
	NullableDatum *row = row_alloc(base);
	TupleTableSlot *locked;
	BucketScan scan;

	pending_discard(base->relid);
	begin_unfiled_scan(&scan, base, snapshot);
	locked = table_slot_create(scan.heap, NULL);
	while (next_unfiled_row(&scan, row))
	{
		MemoryContext caller = enter_batch(batch);
		NullableDatum *remainder = negated(base, row);

		if (lock_scanned_row(&scan, key_hash(base, remainder), false, locked) == TM_Ok)
		{
			delete_later(batch, locked);
			(void) read_stored_row(base, locked, row);
			row_merge(base, remainder, row);
		}
		if (!row_is_zero(base, remainder))
			collect(base, remainder);
		MemoryContextSwitchTo(caller);
	}
	ExecDropSingleTupleTableSlot(locked);
	bucket_scan_end(&scan);
	end_batches(batch);
}

static void
file_delta(Batch *batch, TupleTableSlot *filed, const NullableDatum *delta)
{
	const CounterTable *table = batch->table;
	BucketWrite write = {.claim.bucket = FILED_BUCKET,
						 .row = with_filed_row(table, filed, delta)};

	if (row_is_hidden(table, write.row))
	{
		if (filed != NULL)
			delete_later(batch, filed);
		return;
	}
	if (filed != NULL)
		claim_own_row(&write.claim, FILED_BUCKET, filed->tts_tid,
					  HeapTupleHeaderGetRawXmin(
						  ExecFetchSlotHeapTuple(filed, false, NULL)->t_data));
	else
		check_key(table, write.row);
	batch->writes[batch->nwrites++] = write;
}

/* The count itself is written like any counter, since its readers merge its buckets. */
static void
file_part(const Changes *changes, Snapshot snapshot, bool is_count)
{
	CounterTable *table = changes->table;
	PendingScan *deltas = pending_scan_begin(pending_store(table, changes->deltas),
											 NULL, NULL, ForwardScanDirection);
	Batch *batch = begin_batches(table);
	NullableDatum *delta;
	BucketScan filed;

	bucket_scan_begin(&filed, table, snapshot, SCAN_BUCKET);
	while ((delta = pending_scan_next(deltas)) != NULL)
	{
		TupleTableSlot *slot = is_count ? NULL : find_filed_row(&filed, delta);
		MemoryContext caller = enter_batch(batch);

		if (!row_is_zero(table, delta))
		{
			if (is_count)
				collect(table, delta);
			else
				file_delta(batch, slot, delta);
		}
		MemoryContextSwitchTo(caller);
	}
	bucket_scan_end(&filed);
	pending_scan_end(deltas);
	end_batches(batch);
}

/* The caller holds the filing lock. */
static void
file_all(CounterTable *count)
{
	MemoryContext context = AllocSetContextCreate(
		CurrentMemoryContext, "sharded_counter filing", ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(context);
	Evaluation *evaluation;
	Snapshot snapshot;
	ListCell *cell;

	/* A sharded table's pending deltas would reach its base a second time when they are written. */
	foreach(cell, chain_of(count)->parts)
		if (((ChainPart *) lfirst(cell))->is_base)
			flush_table(((ChainPart *) lfirst(cell))->base.source);
	pending_make_room();
	push_fresh_snapshot();
	snapshot = RegisterSnapshot(GetActiveSnapshot());
	evaluation =
		evaluate_changes(count, snapshot, NULL, (WantedKey){0}, RowExclusiveLock);
	end_evaluation(evaluation);
	foreach(cell, evaluation->chain->parts)
	{
		const ChainPart *part = lfirst(cell);
		const Changes *changes = &evaluation->changes[foreach_current_index(cell)];

		if (changes->deltas == NULL)
			continue;
		if (part->is_base)
			remove_unfiled_rows(changes->table, snapshot);
		file_part(changes, snapshot, part->view == count->view);
	}
	UnregisterSnapshot(snapshot);
	PopActiveSnapshot();

	/* Its readers have the unfiled deltas in place of its own. */
	flush_table(count->relid);
	CommandCounterIncrement();
	forget_mend_failure(count->view);
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(context);
}

/* A stale base may hold rows that never stood together, and a restore may be half way. */
static bool
may_file(CounterTable *count)
{
	bool is_sound = !OidIsValid(count->whole) &&
					(count->kind_cache != NULL || bases_of(count->view) != NIL);
	ListCell *cell;

	push_fresh_snapshot();
	foreach(cell, is_sound ? chain_of(count)->parts : NIL)
	{
		const ChainPart *part = lfirst(cell);

		if (part->is_base)
			is_sound &=
				current_state(&part->base) == NULL && !is_unverified(&part->base);
		if (database_has_subscriptions())
			is_sound &= !is_within_subscription(bucket_table_of(part->view));
	}
	PopActiveSnapshot();
	return is_sound;
}

/* The kind's file.  An older snapshot would go on to see our rows beside those that we replace. */
void
file_changes(Oid view)
{
	CounterTable *count = counter_open(view, AccessShareLock);

	if (!IsolationUsesXactSnapshot() && lock_filing(view, false) && may_file(count))
		file_all(count);
}

/* Turns a base's filed rows into pending deltas, or the count's rows into their opposite. */
static void
unfile(CounterTable *table, bool is_count)
{
	Batch *batch = begin_batches(table);
	NullableDatum *row = row_alloc(table);
	Snapshot snapshot = RegisterSnapshot(GetActiveSnapshot());
	BucketScan scan;

	bucket_scan_begin(&scan, table, snapshot, SCAN_TABLE);
	bucket_scan_seek(&scan, NULL, 0);
	while (bucket_scan_next(&scan))
	{
		int32 bucket = read_stored_row(table, scan.slot, row);
		MemoryContext caller = enter_batch(batch);

		if (is_count)
			collect(table, negated(table, row));
		else if (bucket == FILED_BUCKET)
		{
			collect(table, row);
			delete_later(batch, scan.slot);
		}
		MemoryContextSwitchTo(caller);
	}
	bucket_scan_end(&scan);
	UnregisterSnapshot(snapshot);
	end_batches(batch);
}

/* Works every stage out anew from the bases, whatever it holds. */
void
file_afresh(Oid view)
{
	CounterTable *count = counter_open(view, RowExclusiveLock);
	const Chain *chain = chain_of(count);
	ListCell *cell;

	(void) lock_filing(view, true);
	push_fresh_snapshot();
	foreach(cell, chain->parts)
	{
		const ChainPart *part = lfirst(cell);
		CounterTable *table = open_part(count, part->view, RowExclusiveLock);

		if (part->is_base || part->view == view)
			unfile(table, !part->is_base);
		else
			delete_visible_rows(table->relid);
	}
	PopActiveSnapshot();
	file_all(count);

	/* A state row, even a deleted one, gives the rest of this transaction its 40001. */
	if (IsolationUsesXactSnapshot())
	{
		Oid state = ((ChainPart *) linitial(chain->parts))->base.state;

		insert_state(state, STATE_STALE);
		push_fresh_snapshot();
		delete_visible_rows(state);
		PopActiveSnapshot();
	}
}
