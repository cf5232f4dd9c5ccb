/*
 * compaction.c
 *		Bringing each key of one leaf table back to a single row of this node.
 *
 * One read-only pass lists the keys worth compacting.  Then, a batch at a time,
 * we lock those of a key's rows that are free, delete them, and give their
 * merge to the write path, all in one transaction.  No snapshot sees a total
 * change.  We never wait for a row, and writers step around ours.
 *
 * Between batches nothing is locked, so the table may be altered or dropped.
 *
 * Locking rules: a DELETE fails if a key that it has read is compacted before it gets
 * there.  So a DELETE on a view holds an object lock on the view, which nothing else
 * uses, from before its snapshot to its end (dml/view_hooks.c), and a worker
 * commits a batch only if it can have that lock at once.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/htup_details.h"
#include "access/xact.h"
#include "catalog/pg_class.h"
#include "executor/tuptable.h"
#include "miscadmin.h"
#include "storage/lmgr.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"

#include "remove/remove.h"
#include "support/clock.h"
#include "table/kind.h"
#include "table/policy.h"
#include "table/storage.h"
#include "table/totals_index.h"
#include "write/changes.h"
#include "write/upsert.h"
#include "write/write.h"

#define BATCH_ROWS 1000
#define ROWS_BETWEEN_CLOCK_READS 4096

/* What a B-tree entry is sure to hold, whatever the headers and padding of its columns */
#define MAX_INDEXED_BYTES (MAX_KEY_BYTES + 300)

static bool
runs_in_background(const Compaction *compaction)
{
	return compaction->mode == COMPACT_IN_BACKGROUND ||
		   compaction->mode == SETTLE_IN_BACKGROUND ||
		   compaction->mode == TIDY_IN_BACKGROUND;
}

/* NULL if it no longer belongs to the counter */
static CounterTable *
open_leaf(const Compaction *compaction, LOCKMODE lockmode)
{
	CounterTable *table;

	if (counter_try_open(compaction->view, lockmode) == NULL)
		return NULL;
	lock_relation_until_end(compaction->leaf, lockmode);
	table = table_lookup(compaction->leaf);
	return table != NULL && table->view == compaction->view ? table : NULL;
}

/* Would no reader, now or after later deltas, miss this row? */
static bool
is_dispensable(const CounterTable *table, const NullableDatum *row)
{
	return row_is_hidden(table, row) && row_is_zero(table, row);
}

/* Is there no point in rewriting this, if it is the only row of its key? */
static bool
is_compact(const CounterTable *table, const NullableDatum *row, int32 bucket)
{
	return bucket == first_own_bucket() && !is_dispensable(table, row);
}

static bool
needs_compacting(const Compaction *compaction, const CounterTable *table,
				 const NullableDatum *row, int32 bucket)
{
	if (!is_own_bucket(bucket) && compaction->mode != COMPACT_COMPLETELY)
		return false;
	return table->kind->needs_compacting != NULL
			   ? table->kind->needs_compacting(table, row, bucket)
			   : !is_compact(table, row, bucket);
}

/* A row that is still being written is of use, so tidying leaves it for another time. */
static bool
is_due(const Compaction *compaction, TupleTableSlot *stored)
{
	if (compaction->mode != TIDY_IN_BACKGROUND ||
		TransactionIdPrecedes(
			HeapTupleHeaderGetXmin(ExecFetchSlotHeapTuple(stored, false, NULL)->t_data),
			compaction->tidying->idle_before))
		return true;
	note_spare_rows(compaction->leaf);
	return false;
}

void
list_key(Compaction *compaction, const CounterTable *table, const NullableDatum *key)
{
	key_list_add(compaction->keys, table, key);
	compaction->keys_listed++;
}

/*
 * The local storage's first pass.  A key with several rows has one past our
 * first bucket, so each row is judged alone.
 */
void
list_local_keys(Compaction *compaction, CounterTable *table)
{
	NullableDatum *row = row_alloc(table);
	NullableDatum last_listed[INDEX_MAX_KEYS] = {0};
	MemoryContext caller;
	BucketScan scan;
	int64 rows_read = 0;

	PushActiveSnapshot(GetTransactionSnapshot());
	bucket_scan_begin(&scan, table, GetActiveSnapshot(), SCAN_TABLE);
	if (compaction->mode == SETTLE_IN_BACKGROUND)
		scan.index_oid = table->unsettled_index;
	bucket_scan_seek(&scan, NULL, 0);
	while (bucket_scan_next(&scan))
	{
		int32 bucket = read_stored_row(table, scan.slot, row);

		caller = MemoryContextSwitchTo(compaction->scratch);
		if (needs_compacting(compaction, table, row, bucket) &&
			is_due(compaction, scan.slot) &&
			(compaction->keys_listed == 0 || key_compare(table, row, last_listed) != 0))
		{
			MemoryContextReset(compaction->scratch);
			row_copy(table, last_listed, row, table->nkeys);
			list_key(compaction, table, last_listed);
		}
		MemoryContextSwitchTo(caller);
		if (++rows_read % ROWS_BETWEEN_CLOCK_READS != 0)
			continue;
		if (progress_must_stop(compaction->progress))
			break;
		if (progress_is_due(compaction->progress) && !policies_bind_caller(table))
			ereport(NOTICE, errmsg("compacting %s: %lld rows read", table->name,
								   (long long) rows_read));
	}
	bucket_scan_end(&scan);
	if (table->kind->list_more_keys != NULL)
		table->kind->list_more_keys(compaction, table);
	PopActiveSnapshot();
}

/* The key is in the current memory context. */
bool
next_listed_key(Compaction *compaction, NullableDatum *key)
{
	if (!key_list_next(compaction->keys, key))
		return false;
	compaction->keys_done++;
	return true;
}

/* Whether a longer value would be compressed enough, only the attempt could tell. */
static bool
fits_in_index(const CounterTable *table, Oid index_oid, const NullableDatum *row)
{
	Relation index = index_open(index_oid, AccessShareLock);
	NullableDatum *held = row_alloc(table);
	bool is_on_totals = is_totals_index(index, table->bucket.attnum);

	for (int i = 0; i < table->ncolumns; i++)
	{
		held[i] = row[i];
		held[i].isnull |=
			!is_on_totals || !totals_index_holds(index, table->columns[i].attnum);
	}
	index_close(index, AccessShareLock);
	return row_bytes(table, held, table->ncolumns) <= MAX_INDEXED_BYTES;
}

/* Outside the settled bucket a value is in no index on totals, and can have any length. */
static bool
fits_in_indexes(const CounterTable *table, const NullableDatum *row)
{
	ListCell *cell;

	if (!table->indexes_values ||
		row_bytes(table, row, table->ncolumns) <= MAX_INDEXED_BYTES)
		return true;
	foreach(cell, table->indexes)
		if (!fits_in_index(table, lfirst_oid(cell), row))
			return false;
	return true;
}

/* Rows that are older than a NOT VALID constraint can stay, but not be written again. */
static bool
could_be_inserted(CounterTable *table, const NullableDatum *row)
{
	for (int i = 0; i < table->ncolumns; i++)
		if (row[i].isnull && table->columns[i].notnull)
			return false;
	table_prepare_for_writes(table);
	return violated_check(table, row) == NULL && fits_in_indexes(table, row);
}

static bool
should_rewrite(const Compaction *compaction, CounterTable *table,
			   const LockedRows *rows, const NullableDatum *key)
{
	if (compaction->mode == COMPACT_COMPLETELY)
	{
		if (rows->foreign > 0)
			refuse_rows_of_other_nodes(table, key);
		if (rows->lost + rows->busy > 0)
			report_concurrent_change(table, key);
	}
	else if (fold_overflows(&rows->fold))
	{
		/* A worker would say so every few seconds, and a policy may hide the key. */
		ereport(
			runs_in_background(compaction) || policies_bind_caller(table) ? DEBUG1
																		  : WARNING,
			errcode(ERRCODE_NUMERIC_VALUE_OUT_OF_RANGE),
			errmsg("skipping a key of %s whose total is out of range for type bigint",
				   table->name),
			errhint("Reading the counter's view names the key."));
		return false;
	}
	else if (rows->fold.nrows > 0 && !could_be_inserted(table, rows->fold.row))
		return false;
	if (rows->fold.nrows == 1)
		return rows->busy == 0 && !is_compact(table, rows->fold.row, rows->last_bucket);
	return rows->fold.nrows > 1;
}

/* The local storage's second pass */
void
compact_local_batch(Compaction *compaction, CounterTable *table)
{
	NullableDatum key[INDEX_MAX_KEYS];
	List *tids = NIL;
	List *merged = NIL;
	Writer *writer;
	ListCell *cell;

	CommandCounterIncrement();
	PushActiveSnapshot(GetTransactionSnapshot());
	for (int work = 0; work < BATCH_ROWS && next_listed_key(compaction, key); work++)
	{
		LockedRows rows;

		if (table->kind->compact_key != NULL)
		{
			work += table->kind->compact_key(table, key);
			continue;
		}
		lock_rows_of_key(table, key, GetActiveSnapshot(), false, &rows);
		work += rows.fold.nrows;
		if (rows.busy > 0 && compaction->mode == TIDY_IN_BACKGROUND)
			note_spare_rows(compaction->leaf);
		if (!should_rewrite(compaction, table, &rows, key))
			continue;
		tids = list_concat(tids, rows.tids);
		if (!is_dispensable(table, fold_result(&rows.fold)))
			merged = lappend(merged, rows.fold.row);
	}
	delete_locked_rows(table, tids);

	writer = writer_begin(table, WRITE_COMPACTED, GetUserId());
	foreach(cell, merged)
		writer_add(writer, lfirst(cell));
	writer_end(writer);
	PopActiveSnapshot();
	CommandCounterIncrement();
}

/*
 * A publisher's rows are not ours to change.  And unasked, we must not touch a
 * distributed table's, which its writers would wait for.
 */
static bool
has_work(const Compaction *compaction, const CounterTable *table)
{
	if (compaction->mode == SETTLE_IN_BACKGROUND && !OidIsValid(table->unsettled_index))
		return false;

	/* What a merge function says could tell the caller of a hidden key. */
	if (policies_bind_caller(table) && !merges_without_user_code(table) &&
		!owns_relation(table->view, GetUserId()))
		return false;
	return (compaction->mode == COMPACT_COMPLETELY ||
			!is_copy_of_publisher(table->relid)) &&
		   !(runs_in_background(compaction) && table_is_distributed(table));
}

static LOCKTAG
deleting_lock(Oid view)
{
	LOCKTAG tag;

	SET_LOCKTAG_OBJECT(tag, MyDatabaseId, RelationRelationId, view, 0);
	return tag;
}

void
note_delete_began(Oid view)
{
	LOCKTAG tag = deleting_lock(view);

	(void) lock_until_end(&tag, RowExclusiveLock, true);
}

/* Harmless for any other view */
void
note_delete_ended(Oid view)
{
	LOCKTAG tag = deleting_lock(view);

	if (holds_lock(&tag, RowExclusiveLock))
		unlock_before_end(&tag, RowExclusiveLock);
}

static void
give_way_to_delete(Oid view)
{
	LOCKTAG tag = deleting_lock(view);

	if (LockAcquire(&tag, ShareLock, false, true) == LOCKACQUIRE_NOT_AVAIL)
		ereport(ERROR, errcode(ERRCODE_LOCK_NOT_AVAILABLE),
				errmsg("a DELETE on counter \"%s\" is under way", get_rel_name(view)));
}

static void
end_batch(const Compaction *compaction)
{
	MemoryContext context = CurrentMemoryContext;

	if (compaction->mode == COMPACT_COMMITTING)
		SPI_commit_and_chain();
	else if (runs_in_background(compaction))
	{
		if (TransactionIdIsValid(GetTopTransactionIdIfAny()))
			give_way_to_delete(compaction->view);
		CommitTransactionCommand();
		StartTransactionCommand();
		MemoryContextSwitchTo(context);
	}
}

static void
run_compaction(Compaction *compaction)
{
	CounterTable *table = open_leaf(compaction, AccessShareLock);

	if (table != NULL && has_work(compaction, table))
		table->storage->list_keys_to_compact(compaction, table);

	for (;;)
	{
		MemoryContext caller;
		int64 began;

		end_batch(compaction);
		if (compaction->keys_done == compaction->keys_listed ||
			progress_must_stop(compaction->progress) ||
			(table = open_leaf(compaction, RowExclusiveLock)) == NULL ||
			!key_list_fits(compaction->keys, table))
			return;
		MemoryContextReset(compaction->scratch);
		caller = MemoryContextSwitchTo(compaction->scratch);
		began = monotonic_time();
		table->storage->compact_batch(compaction, table);
		if (compaction->mode == TIDY_IN_BACKGROUND &&
			TransactionIdIsValid(GetTopTransactionIdIfAny()))
			compaction->tidying->usecs_useful += monotonic_time() - began;
		MemoryContextSwitchTo(caller);
		if (progress_is_due(compaction->progress) && !policies_bind_caller(table))
			ereport(NOTICE, errmsg("compacting %s: %lld of %lld keys done", table->name,
								   (long long) compaction->keys_done,
								   (long long) compaction->keys_listed));
	}
}

static void
compact_leaf(Compaction compaction)
{
	MemoryContext context = AllocSetContextCreate(
		CurrentMemoryContext, "sharded_counter compaction", ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(context);

	compaction.scratch = AllocSetContextCreate(
		context, "sharded_counter compaction batch", ALLOCSET_DEFAULT_SIZES);
	compaction.keys = key_list_begin();
	PG_TRY();
	{
		run_compaction(&compaction);
	}
	PG_FINALLY();
	{
		key_list_end(compaction.keys);
	}
	PG_END_TRY();
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(context);
}

/* COMPACT_COMMITTING is for a procedure with a nonatomic SPI connection. */
void
compact_table(Oid view, Oid leaf, CompactMode mode, Progress *progress)
{
	Assert(mode != TIDY_IN_BACKGROUND);
	compact_leaf((Compaction){view, leaf, mode, NULL, progress});
}

void
tidy_table(Oid view, Oid leaf, Tidying *tidying, Progress *progress)
{
	compact_leaf((Compaction){view, leaf, TIDY_IN_BACKGROUND, tidying, progress});
}
