/*
 * compaction.c
 *		Bringing each key of one leaf table back to a single row of this node.
 *
 * One read-only pass lists the keys worth compacting (listing.c).  Then, a batch at a time,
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

#include "access/xact.h"
#include "catalog/pg_class.h"
#include "miscadmin.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"

#include "remove/remove.h"
#include "support/clock.h"
#include "table/bounds.h"
#include "table/kind.h"
#include "table/policy.h"
#include "table/storage.h"
#include "table/totals_index.h"
#include "write/changes.h"
#include "write/upsert.h"
#include "write/write.h"

#define BATCH_ROWS 1000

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
	return row_is_hidden(table, row) && row_is_zero(table, row) &&
		   bounds_are_null(table, row);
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

/* Rows that are older than a NOT VALID constraint can stay, but not be written again. */
static bool
could_be_inserted(CounterTable *table, const NullableDatum *row)
{
	for (int i = 0; i < table->ncolumns; i++)
		if (row[i].isnull && table->columns[i].notnull)
			return false;
	return violated_check(table, row) == NULL;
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
		return rows->busy == 0 && (is_dispensable(table, rows->fold.row) ||
								   (rows->last_bucket != first_own_bucket() &&
									row_can_settle(table, rows->fold.row)));
	return rows->fold.nrows > 1;
}

/* Are they all of the key's rows, just as the snapshot sees them? */
static bool
is_whole_key(const LockedRows *rows)
{
	return rows->fold.nrows > 0 &&
		   rows->lost + rows->busy + rows->newer + rows->foreign == 0;
}

/* The local storage's second pass */
void
compact_local_batch(Compaction *compaction, CounterTable *table)
{
	NullableDatum key[INDEX_MAX_KEYS];
	List *tids = NIL;
	List *merged = NIL;
	bool renews_bounds = table->nbounds > 0 && table->kind->may_renew_bounds(table);
	Writer *writer;
	ListCell *cell;

	table_prepare_for_writes(table);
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
		if (renews_bounds && is_whole_key(&rows))
			table->kind->finish_row(table, rows.fold.row, NULL);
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

	/* Filing leaves one row a key. */
	if (OidIsValid(table->whole))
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

	if (table != NULL && table->kind->file != NULL && !runs_in_background(compaction))
		table->kind->file(compaction->view);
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
