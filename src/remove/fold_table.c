/*
 * fold_table.c
 *		Folding each key of one leaf table back into a single row of this node.
 *
 * One read-only pass lists the keys worth folding.  Then, a batch at a time,
 * we lock those of a key's rows that are free, delete them, and give their
 * merge to the write path, all in one transaction.  No snapshot sees a total
 * change.  We never wait for a row, and writers step around ours.
 *
 * Between batches nothing is locked, so the table may be altered or dropped.
 */
#include "postgres.h"

#include "access/xact.h"
#include "miscadmin.h"
#include "storage/lmgr.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"
#include "utils/tuplestore.h"

#include "citus/citus.h"
#include "remove/remove.h"
#include "write/upsert.h"
#include "write/write.h"

#define BATCH_ROWS 1000
#define ROWS_BETWEEN_CLOCK_READS 4096

typedef struct Folding
{
	Oid view;
	Oid leaf;
	FoldMode mode;
	Progress *progress;
	MemoryContext scratch;
	Tuplestorestate *keys;
	TupleTableSlot *key_slot;
	int64 keys_listed;
	int64 keys_done;
} Folding;

static const char *delegated_kind;
static KeyFolder delegate;

/* Lets one kind of counter, which is better off with several rows a key, fold its own. */
void
fold_delegate(const char *kind, KeyFolder fold_key)
{
	Assert(delegate == NULL);
	delegated_kind = kind;
	delegate = fold_key;
}

/* NULL if it no longer belongs to the counter */
static CounterTable *
open_leaf(const Folding *folding, LOCKMODE lockmode)
{
	CounterTable *table;

	if (counter_try_open(folding->view, lockmode) == NULL)
		return NULL;
	lock_relation_until_end(folding->leaf, lockmode);
	table = table_lookup(folding->leaf);
	return table != NULL && table->view == folding->view ? table : NULL;
}

/* Does the table still have the key that the listed keys are values of? */
static bool
has_listed_key(const Folding *folding, const CounterTable *table)
{
	TupleDesc listed = folding->key_slot->tts_tupleDescriptor;

	if (table->nkeys != listed->natts)
		return false;
	for (int i = 0; i < table->nkeys; i++)
		if (table->columns[i].type != TupleDescAttr(listed, i)->atttypid)
			return false;
	return true;
}

static bool
is_emptied_group(const CounterTable *table, const NullableDatum *row)
{
	return table_is_tracked(table) && group_has_no_rows(table, row) &&
		   row_is_zero(table, row);
}

/* Is there no point in rewriting this, if it is the only row of its key? */
static bool
is_settled(const CounterTable *table, const NullableDatum *row, int32 bucket)
{
	return bucket == first_own_bucket() && !is_emptied_group(table, row);
}

static void
list_key(Folding *folding, const CounterTable *table, const NullableDatum *key)
{
	Datum values[INDEX_MAX_KEYS];
	bool isnull[INDEX_MAX_KEYS];

	for (int i = 0; i < table->nkeys; i++)
	{
		values[i] = key[i].value;
		isnull[i] = key[i].isnull;
	}
	tuplestore_putvalues(folding->keys, folding->key_slot->tts_tupleDescriptor, values,
						 isnull);
	folding->keys_listed++;
}

/* A key with several rows has one past our first bucket, so each row is judged alone. */
static void
list_keys(Folding *folding, CounterTable *table)
{
	NullableDatum *row = row_alloc(table);
	NullableDatum last_listed[INDEX_MAX_KEYS];
	TupleDesc tupdesc = CreateTemplateTupleDesc(table->nkeys);
	MemoryContext caller;
	BucketScan scan;
	int64 rows_read = 0;

	for (int i = 0; i < table->nkeys; i++)
		TupleDescInitEntry(tupdesc, (AttrNumber) (i + 1), NULL, table->columns[i].type,
						   -1, 0);
	folding->key_slot = MakeSingleTupleTableSlot(tupdesc, &TTSOpsMinimalTuple);
	if (table->distributed)
	{
		if (folding->mode != FOLD_COMMITTING)
			refuse_distributed(table, "compaction inside a transaction block");
		PushActiveSnapshot(GetTransactionSnapshot());
		folding->keys_listed = remote_list_wide_keys(table, folding->keys);
		PopActiveSnapshot();
		return;
	}

	PushActiveSnapshot(GetTransactionSnapshot());
	bucket_scan_begin(&scan, table, GetActiveSnapshot(), SCAN_TABLE);
	bucket_scan_seek(&scan, NULL, 0);
	while (bucket_scan_next(&scan))
	{
		int32 bucket = read_stored_row(table, scan.slot, row);

		caller = MemoryContextSwitchTo(folding->scratch);
		if ((is_own_bucket(bucket) || folding->mode == FOLD_COMPLETELY) &&
			!is_settled(table, row, bucket) &&
			(folding->keys_listed == 0 || key_compare(table, row, last_listed) != 0))
		{
			MemoryContextReset(folding->scratch);
			row_copy(table, last_listed, row, table->nkeys);
			list_key(folding, table, row);
		}
		MemoryContextSwitchTo(caller);
		if (++rows_read % ROWS_BETWEEN_CLOCK_READS == 0 &&
			progress_is_due(folding->progress))
			ereport(NOTICE, errmsg("compacting %s: %lld rows read", table->name,
								   (long long) rows_read));
	}
	bucket_scan_end(&scan);
	PopActiveSnapshot();
}

static bool
next_key(Folding *folding, NullableDatum *key)
{
	TupleTableSlot *slot = folding->key_slot;
	/* The slot frees this key when it gets the next, which may be in another batch. */
	MemoryContext batch = MemoryContextSwitchTo(slot->tts_mcxt);
	bool found = tuplestore_gettupleslot(folding->keys, true, false, slot);

	MemoryContextSwitchTo(batch);
	if (!found)
		return false;
	row_from_slot(slot, key, slot->tts_tupleDescriptor->natts);
	folding->keys_done++;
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
	return violated_check(table, row) == NULL;
}

static bool
should_rewrite(const Folding *folding, CounterTable *table, const LockedRows *rows,
			   const NullableDatum *key)
{
	if (folding->mode == FOLD_COMPLETELY)
	{
		if (rows->foreign > 0)
			refuse_rows_of_other_nodes(table, key);
		if (rows->lost + rows->busy > 0)
			report_concurrent_change(table, key);
	}
	else if (fold_overflows(&rows->fold))
	{
		ereport(
			WARNING, errcode(ERRCODE_NUMERIC_VALUE_OUT_OF_RANGE),
			errmsg("skipping a key of %s whose total is out of range for type bigint",
				   table->name),
			errhint("Reading the counter's view names the key."));
		return false;
	}
	else if (rows->fold.nrows > 0 && !could_be_inserted(table, rows->fold.row))
		return false;
	if (rows->fold.nrows == 1)
		return rows->busy == 0 && !is_settled(table, rows->fold.row, rows->last_bucket);
	return rows->fold.nrows > 1;
}

static void
fold_batch(Folding *folding, CounterTable *table)
{
	NullableDatum key[INDEX_MAX_KEYS];
	List *tids = NIL;
	List *merged = NIL;
	Writer *writer;
	ListCell *cell;

	CommandCounterIncrement();
	PushActiveSnapshot(GetTransactionSnapshot());
	for (int work = 0; work < BATCH_ROWS && next_key(folding, key); work++)
	{
		LockedRows rows;

		if (delegate != NULL && strcmp(table->kind, delegated_kind) == 0)
		{
			work += delegate(table, key);
			continue;
		}
		lock_rows_of_key(table, key, GetActiveSnapshot(), false, &rows);
		work += rows.fold.nrows;
		if (!should_rewrite(folding, table, &rows, key))
			continue;
		tids = list_concat(tids, rows.tids);
		if (!is_emptied_group(table, fold_result(&rows.fold)))
			merged = lappend(merged, rows.fold.row);
	}
	delete_locked_rows(table, tids);

	writer = writer_begin(table, WRITE_FOLDED, GetUserId());
	foreach(cell, merged)
		writer_add(writer, lfirst(cell));
	writer_end(writer);
	PopActiveSnapshot();
	CommandCounterIncrement();
}

/* Writers may wait for these rows.  With one key a transaction, none deadlocks with us. */
static void
fold_distributed_key(Folding *folding, CounterTable *table)
{
	NullableDatum key[INDEX_MAX_KEYS];
	Claim key_lock; /* held until commit */
	Writer *writer;
	Fold fold;

	if (!next_key(folding, key))
		return;
	remote_admit_writer(table);
	lock_whole_key(table, key_hash(table, key), &key_lock);
	fold_init(&fold, table);
	PushActiveSnapshot(GetTransactionSnapshot());
	remote_delete(table, key, NULL, &fold);
	PopActiveSnapshot();
	if (fold.nrows == 0)
		return;
	writer = writer_begin(table, WRITE_FOLDED, GetUserId());
	writer_add(writer, fold_result(&fold));
	writer_end(writer);
}

static void
run_folding(Folding *folding)
{
	CounterTable *table = open_leaf(folding, AccessShareLock);

	if (table != NULL)
		list_keys(folding, table);
	for (;;)
	{
		MemoryContext caller;

		if (folding->mode == FOLD_COMMITTING)
			SPI_commit_and_chain();
		if (folding->keys_done == folding->keys_listed ||
			(table = open_leaf(folding, RowExclusiveLock)) == NULL ||
			!has_listed_key(folding, table))
			return;
		MemoryContextReset(folding->scratch);
		caller = MemoryContextSwitchTo(folding->scratch);
		if (table->distributed)
			fold_distributed_key(folding, table);
		else
			fold_batch(folding, table);
		MemoryContextSwitchTo(caller);
		if (progress_is_due(folding->progress))
			ereport(NOTICE, errmsg("compacting %s: %lld of %lld keys folded",
								   table->name, (long long) folding->keys_done,
								   (long long) folding->keys_listed));
	}
}

/* To commit, the caller must be a procedure with a nonatomic SPI connection. */
void
fold_table(Oid view, Oid leaf, FoldMode mode, Progress *progress)
{
	MemoryContext context = AllocSetContextCreate(
		CurrentMemoryContext, "sharded_counter fold", ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(context);
	Folding folding = {.view = view, .leaf = leaf, .mode = mode, .progress = progress};

	folding.scratch = AllocSetContextCreate(context, "sharded_counter fold batch",
											ALLOCSET_DEFAULT_SIZES);
	/* Its file outlasts transactions, so nothing else would close it on error. */
	folding.keys = tuplestore_begin_heap(false, true, work_mem);
	PG_TRY();
	{
		run_folding(&folding);
	}
	PG_FINALLY();
	{
		tuplestore_end(folding.keys);
	}
	PG_END_TRY();
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(context);
}
