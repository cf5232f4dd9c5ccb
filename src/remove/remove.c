/*
 * remove.c
 *		Removing a key, and exactly the amount that the caller is told.
 *
 * Locking rules: we take the key's lock, then lock its rows in bucket order,
 * waiting for their writers, then delete them and release the key's lock.
 * Writers step around the rows, and what they put elsewhere survives.  They
 * never wait, so they cannot deadlock with us; the key's lock keeps two
 * transactions that remove once each from doing so.
 *
 * Rows are always deleted, never reduced, so that a racing removal sees them
 * vanish and cannot return the same amount again.
 */
#include "postgres.h"

#include "access/xact.h"
#include "utils/lsyscache.h"
#include "utils/snapmgr.h"

#include "read/read.h"
#include "remove/remove.h"
#include "table/kind.h"
#include "table/storage.h"
#include "write/changes.h"
#include "write/pending.h"
#include "write/upsert.h"

void
lock_rows_of_key(CounterTable *table, const NullableDatum *key, Snapshot snapshot,
				 bool wait, LockedRows *rows)
{
	uint32 hash = key_hash(table, key);
	NullableDatum *row = row_alloc(table);
	TupleTableSlot *locked;
	BucketScan scan;

	*rows = (LockedRows){0};
	fold_init(&rows->fold, table);
	bucket_scan_begin(&scan, table, snapshot, SCAN_KEY);
	locked = table_slot_create(scan.heap, NULL);
	bucket_scan_seek(&scan, key, 0);
	while (bucket_scan_next(&scan))
	{
		int32 bucket = read_stored_row(table, scan.slot, row);
		TM_Result result;

		if (!is_own_bucket(bucket))
		{
			rows->foreign++;
			continue;
		}
		result = lock_scanned_row(&scan, hash, wait, locked);
		/* An UPDATE run by hand may have made it another row. */
		if (result == TM_Ok && (read_stored_row(table, locked, row) != bucket ||
								key_compare(table, row, key) != 0))
			result = TM_Deleted;
		if (result == TM_Ok)
		{
			ItemPointer tid;

			/* If this statement took stock from a newer version, it sees the row twice. */
			if (rows->tids != NIL &&
				ItemPointerEquals(llast(rows->tids), &locked->tts_tid))
				continue;
			tid = palloc(sizeof(ItemPointerData));
			*tid = locked->tts_tid;
			rows->tids = lappend(rows->tids, tid);
			rows->newer += !ItemPointerEquals(tid, &scan.slot->tts_tid);
			rows->last_bucket = bucket;
			fold_add(&rows->fold, row);
		}
		else if (result == TM_WouldBlock)
			rows->busy++;
		else
			rows->lost++;
	}
	ExecDropSingleTupleTableSlot(locked);
	bucket_scan_end(&scan);
}

void
report_concurrent_change(const CounterTable *table, const NullableDatum *key)
{
	ereport(ERROR, errcode(ERRCODE_T_R_SERIALIZATION_FAILURE),
			errmsg("could not serialize access due to concurrent update"),
			errdetail("Another transaction changed counter \"%s\" where %s.",
					  get_rel_name(table->view), key_for_reader(table, key)),
			errhint("The transaction might succeed if retried."));
}

static void
remove_locked_key(CounterTable *table, const NullableDatum *key, const LockedRows *rows,
				  Snapshot snapshot)
{
	note_change(table);
	serializable_note_read(table, key, snapshot);
	delete_locked_rows(table, rows->tids);
	serializable_note_write(table, key);
	CommandCounterIncrement();
}

/* The local storage's reset_key */
NullableDatum *
reset_local_key(CounterTable *table, const NullableDatum *key)
{
	NullableDatum *delta;
	NullableDatum *removed;
	LockedRows rows;
	Claim key_lock;

	lock_whole_key(table, key_hash(table, key), &key_lock);
	CommandCounterIncrement();
	for (;;)
	{
		PushActiveSnapshot(GetTransactionSnapshot());
		lock_rows_of_key(table, key, GetActiveSnapshot(), true, &rows);
		if (rows.foreign > 0)
			refuse_rows_of_other_nodes(table, key);
		if (rows.lost == 0)
			break;
		/* Compaction may have moved the amount to a row that this snapshot cannot see. */
		if (IsolationUsesXactSnapshot())
			report_concurrent_change(table, key);
		PopActiveSnapshot();
	}
	claim_release(&key_lock);

	if ((delta = pending_find(table, key, NULL)) != NULL)
		fold_add(&rows.fold, delta);
	removed = fold_result(&rows.fold);
	if (delta != NULL)
		pending_erase(table, key, GetCurrentCommandId(true));
	remove_locked_key(table, key, &rows, GetActiveSnapshot());
	PopActiveSnapshot();
	return removed;
}

/*
 * Removes a key, and returns its row or NULL.  The caller has checked
 * privileges and opened the counter with RowExclusiveLock.
 */
NullableDatum *
reset_key(CounterTable *root, const NullableDatum *key)
{
	CounterTable *table = table_for_key(root, key, RowExclusiveLock);

	return table != NULL ? table->storage->reset_key(table, key) : NULL;
}

/* Has the key no rows, whatever the transaction's snapshot says? */
bool
key_is_gone(CounterTable *table, const NullableDatum *key)
{
	bool stored;

	PushActiveSnapshot(GetLatestSnapshot());
	stored = key_is_stored(table, key, GetActiveSnapshot());
	PopActiveSnapshot();
	return !stored;
}

/* What has arrived in a key since it was scanned, or NULL if nothing has. */
static NullableDatum *
arrivals(const CounterTable *table, NullableDatum *current,
		 const NullableDatum *scanned)
{
	const Column *inseparable;

	if (rows_have_same_values(table, current, scanned))
		return NULL;
	if ((inseparable = row_subtract(table, current, scanned)) != NULL)
		ereport(ERROR, errcode(ERRCODE_T_R_SERIALIZATION_FAILURE),
				errmsg("could not serialize access due to concurrent update"),
				errdetail(
					"New values arrived in counter \"%s\" where %s, and column \"%s\" "
					"cannot separate them from those being deleted.",
					get_rel_name(table->view), key_for_reader(table, scanned),
					inseparable->name),
				errhint("The transaction might succeed if retried."));
	if (table->kind->check_remainder != NULL)
		table->kind->check_remainder(table, current);
	return current;
}

/* Did the DELETE's own statement add all of this delta, so that its scan saw none? */
static bool
is_unscanned(CounterTable *table, const NullableDatum *delta, MemoryContext query)
{
	DeltaAge age = pending_age(table, delta, query);

	if (age == DELTA_BOTH && !rows_always_subtract(table))
		ereport(
			ERROR, errcode(ERRCODE_TRIGGERED_DATA_CHANGE_VIOLATION),
			errmsg("key to be deleted from counter \"%s\" was already changed by the "
				   "current command",
				   get_rel_name(table->view)),
			errhint("Delete the key in one statement, and insert it in the next."));
	return age == DELTA_LATER;
}

/*
 * Removes a row that DELETE has read from the view, under the active snapshot.
 * RETURNING will show that row whatever we do, so anything newer is put back.
 * False if the key is already gone.  The DELETE is known by its es_query_cxt.
 */
bool
delete_scanned_key(CounterTable *root, const NullableDatum *scanned,
				   MemoryContext query)
{
	CounterTable *table = table_for_key(root, scanned, RowExclusiveLock);
	SnapshotData snapshot = with_own_changes(GetActiveSnapshot());
	NullableDatum *delta;
	NullableDatum *remainder;
	CommandId command = GetActiveSnapshot()->curcid;
	CommandId erased_by;
	bool keeps_delta;
	LockedRows rows;
	Claim key_lock;

	/* DETACH PARTITION CONCURRENTLY has taken it since the scan began. */
	if (table == NULL)
		report_concurrent_change(root, scanned);

	/* A join can name a key twice. */
	delta = pending_find(table, scanned, &erased_by);
	if (erased_by != InvalidCommandId && erased_by >= command)
		return false;
	keeps_delta = delta != NULL && is_unscanned(table, delta, query);

	lock_whole_key(table, key_hash(table, scanned), &key_lock);
	lock_rows_of_key(table, scanned, &snapshot, true, &rows);
	claim_release(&key_lock);
	if (rows.foreign > 0)
		refuse_rows_of_other_nodes(table, scanned);

	if (delta != NULL && !keeps_delta)
		fold_add(&rows.fold, delta);
	if (rows.lost > 0 && (rows.fold.nrows > 0 || IsolationUsesXactSnapshot() ||
						  !key_is_gone(table, scanned)))
		report_concurrent_change(table, scanned);
	if (rows.fold.nrows == 0)
		return false;

	remainder = arrivals(table, fold_result(&rows.fold), scanned);
	if (delta != NULL || remainder != NULL)
		pending_erase(table, scanned, GetCurrentCommandId(true));
	if (keeps_delta)
		pending_add(table, delta);
	if (remainder != NULL)
		pending_add(table, remainder);
	remove_locked_key(table, scanned, &rows, &snapshot);
	return true;
}
