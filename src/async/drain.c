/*
 * drain.c
 *		The worker's transactions, which give a queue to the write path.
 *
 * Taken deltas are cleared in the commit callback, where no interrupt can come
 * between the commit and our knowing of it.  After an error they are still
 * taken, and are tried again.
 *
 * No SQLSTATE says whether a key or the table is at fault, since a user's function
 * can raise any.  So a batch that fails is halved, down to one key.  That key's delta
 * is dropped only on proof: the table then takes another key, and this one fails
 * again in the same way, with an error of a kind that does not pass.  Short of proof
 * it is kept, and written apart from the others.
 *
 * The worker never queues for the counter's locks.  So it cannot deadlock with
 * DDL, and it stays free to answer a signal.
 */
#include "postgres.h"

#include "access/xact.h"
#include "miscadmin.h"
#include "storage/lmgr.h"
#include "utils/builtins.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"
#include "utils/timestamp.h"

#include "async/async.h"
#include "named/named.h"
#include "support/subtransaction.h"
#include "worker/background.h"
#include "write/write.h"

typedef struct Batch
{
	Queue *queue;
	QueuedKey **keys; /* NULL until they are taken */
	int count;
	int suspects;	 /* taken with them, and after them in keys */
	bool locked_out; /* was the counter locked against writers? */
	bool begun;		 /* can its keys be to blame for an error? */
} Batch;

/* Reset after each drain */
static MemoryContext drain_context;

/* What the current transaction writes */
static Batch *writing;

/* The last key that was stored, or at first the empty one */
static text *good_key;

static bool has_reported; /* in this drain */
static TimestampTz suspects_tried_at;

/* Has this long passed?  A clock that was set back must not stop the flushes. */
bool
has_passed(TimestampTz since, int milliseconds)
{
	TimestampTz now = GetCurrentTimestamp();

	return now < since || TimestampDifferenceExceeds(since, now, milliseconds);
}

void
drain_at_xact_end(bool committed)
{
	if (committed && writing != NULL && writing->count > 0)
	{
		memcpy(good_key, writing->keys[0]->key, VARSIZE(writing->keys[0]->key));
		queue_clear_taken(writing->keys, writing->count);
	}
	writing = NULL;
}

void
drain_init(void)
{
	drain_context = AllocSetContextCreate(TopMemoryContext, "sharded_counter drain",
										  ALLOCSET_DEFAULT_SIZES);
	good_key = MemoryContextAlloc(TopMemoryContext, VARHDRSZ + MAX_KEY_BYTES);
	SET_VARSIZE(good_key, VARHDRSZ);
}

/* False if DDL holds the view or its bucket table. */
static bool
try_lock_counter(Oid view)
{
	Oid table;

	if (!ConditionalLockRelationOid(view, RowExclusiveLock))
		return false;
	table = bucket_table_of(view);
	return !OidIsValid(table) || ConditionalLockRelationOid(table, RowExclusiveLock);
}

static void
collect_batch(CounterTable *table, const Batch *batch)
{
	PushActiveSnapshot(GetTransactionSnapshot());
	for (int i = 0; i < batch->count; i++)
	{
		const QueuedKey *key = batch->keys[i];
		NullableDatum row[NAMED_COLUMNS];

		CHECK_FOR_INTERRUPTS();
		named_row(row, PointerGetDatum(key->key), key->taken.amount,
				  key->taken.last_seen);
		collect(table, row);
	}
	PopActiveSnapshot();
}

/*
 * Starts a transaction, and returns the counter.  NULL if it is locked, or is gone:
 * it is also locked by a CREATE EXTENSION that has yet to commit, so a view that is
 * missing under our lock is gone for good.
 */
static CounterTable *
begin_batch(Batch *batch)
{
	SetCurrentStatementStartTimestamp();
	StartTransactionCommand();
	follow_database_owner();
	batch->locked_out = !try_lock_counter(batch->queue->view);
	return batch->locked_out
			   ? NULL
			   : builtin_reopen(&named_counters, batch->queue->view, RowExclusiveLock);
}

static int
compare_failures(const void *a, const void *b)
{
	return (*(QueuedKey *const *) a)->failures - (*(QueuedKey *const *) b)->failures;
}

/* Those that have failed least come first, so that every suspect gets its turn. */
static void
take_keys(Batch *batch)
{
	MemoryContext caller = MemoryContextSwitchTo(drain_context);

	batch->keys = queue_take(batch->queue, &batch->count);
	for (int i = 0; i < batch->count; i++)
		batch->suspects += batch->keys[i]->failures > 0;
	if (batch->suspects > 0)
		qsort(batch->keys, batch->count, sizeof(QueuedKey *), compare_failures);
	batch->count -= batch->suspects;
	MemoryContextSwitchTo(caller);
}

/* A job for worker_try_job.  A batch without keys takes all that wait in its queue. */
static void
write_in_transaction(void *argument)
{
	Batch *batch = argument;
	CounterTable *table = begin_batch(batch);

	if (batch->locked_out)
	{
		AbortCurrentTransaction();
		return;
	}
	if (batch->keys == NULL)
		take_keys(batch);
	if (table != NULL && batch->count > 0)
	{
		/* What would fail any key comes first. */
		table_prepare_for_writes(table);
		(void) GetTopTransactionId();
		batch->begun = true;
		collect_batch(table, batch);
	}
	writing = batch;
	CommitTransactionCommand();
	if (batch->begun)
		queue_note_flush(batch->queue);
}

/* Sets begun if the table would store and change a new row. */
static void
rehearse_in_transaction(void *argument)
{
	Batch *batch = argument;
	CounterTable *table = begin_batch(batch);
	NullableDatum row[NAMED_COLUMNS];

	if (table != NULL)
	{
		named_row(row, PointerGetDatum(good_key), 0,
				  GetCurrentTransactionStartTimestamp());
		PushActiveSnapshot(GetTransactionSnapshot());
		rehearse_upsert(table, row);
		PopActiveSnapshot();
		batch->begun = true;
	}
	AbortCurrentTransaction();
}

/* Would a key that is known to be good be stored now? */
static bool
table_takes_keys(Queue *queue)
{
	Batch batch = {.queue = queue};
	ErrorData *error = worker_try_job(rehearse_in_transaction, &batch);

	if (error != NULL)
		FreeErrorData(error);
	return batch.begun;
}

/* A full disk, a lock or a damaged page can stand in the way of one key and not another. */
static bool
may_pass(const ErrorData *error)
{
	return !error_is_lasting(error) ||
		   ERRCODE_TO_CATEGORY(error->sqlerrcode) == ERRCODE_SYSTEM_ERROR ||
		   ERRCODE_TO_CATEGORY(error->sqlerrcode) == ERRCODE_CONNECTION_EXCEPTION ||
		   error->sqlerrcode == ERRCODE_DATA_CORRUPTED ||
		   error->sqlerrcode == ERRCODE_INDEX_CORRUPTED;
}

/* Only the first of each drain is logged and counted. */
static void
report_failure(Queue *queue, const ErrorData *error)
{
	if (has_reported)
		return;
	has_reported = true;
	ereport(WARNING, errcode(error->sqlerrcode),
			errmsg("could not write asynchronous increments: %s", error->message),
			errdetail("They are kept, and will be tried again."));
	queue_note_error(queue);
}

/* The log has enough to make the increment again by hand. */
static void
drop_delta(Queue *queue, QueuedKey *key, int sqlstate, const char *reason)
{
	char *name = text_to_cstring((text *) key->key);
	char *literal = quote_literal_cstr(name);

	ereport(WARNING, errcode(sqlstate),
			errmsg("dropped asynchronous increments of %lld for key %s",
				   (long long) key->taken.amount, literal),
			errdetail_internal("%s", reason));
	pfree(literal);
	pfree(name);
	queue_note_error(queue);
	queue_clear_taken(&key, 1);
}

/* For a key that has just failed alone */
static DrainResult
judge_key(Queue *queue, QueuedKey *key, const ErrorData *first)
{
	Batch batch = {.queue = queue, .keys = &key, .count = 1};
	DrainResult result = DRAIN_PARTLY;
	ErrorData *second;

	key->failures += key->failures < PG_UINT16_MAX;
	if (!table_takes_keys(queue))
	{
		report_failure(queue, first);
		return DRAIN_FAILED;
	}
	if ((second = worker_try_job(write_in_transaction, &batch)) == NULL)
		return batch.locked_out ? DRAIN_LOCKED : DRAIN_DONE;

	if (batch.begun && second->sqlerrcode == first->sqlerrcode && !may_pass(second))
	{
		drop_delta(queue, key, second->sqlerrcode, second->message);
		result = DRAIN_DONE;
	}
	else
		report_failure(queue, second);
	FreeErrorData(second);
	return result;
}

static DrainResult write_batch(Batch *batch);

/* Adds some more keys to a drain that has had this result so far, unless it has to stop. */
static DrainResult
write_more(DrainResult so_far, Queue *queue, QueuedKey **keys, int count)
{
	DrainResult result = so_far;

	if (so_far <= DRAIN_PARTLY)
		result = write_batch(&(Batch){.queue = queue, .keys = keys, .count = count});
	return Max(so_far, result);
}

/* If that fails, writes each half apart, down to the key that is at fault. */
static DrainResult
write_batch(Batch *batch)
{
	Queue *queue = batch->queue;
	ErrorData *error = worker_try_job(write_in_transaction, batch);
	DrainResult result = DRAIN_FAILED;
	int half = batch->count / 2;

	if (error == NULL)
		return batch->locked_out ? DRAIN_LOCKED : DRAIN_DONE;

	if (!batch->begun || may_pass(error))
		report_failure(queue, error);
	if (batch->begun && batch->count == 1)
		result = judge_key(queue, batch->keys[0], error);
	else if (batch->begun)
		result = write_more(write_more(DRAIN_DONE, queue, batch->keys, half), queue,
							batch->keys + half, batch->count - half);
	FreeErrorData(error);
	return result;
}

/* Writes what is in the queue, as one transaction unless a key is at fault. */
DrainResult
drain(Queue *queue)
{
	Batch batch = {.queue = queue};
	DrainResult result;

	MemoryContextSwitchTo(drain_context);
	has_reported = false;
	result = write_batch(&batch);
	if (batch.suspects > 0 && has_passed(suspects_tried_at, RETRY_AFTER_ERROR_MS))
	{
		for (int i = 0; i < batch.suspects; i++)
			result = write_more(result, queue, batch.keys + batch.count + i, 1);
		suspects_tried_at = GetCurrentTimestamp();
	}
	else if (batch.suspects > 0)
		result = Max(result, DRAIN_PARTLY);
	queue_sweep(queue);
	MemoryContextSwitchTo(TopMemoryContext);
	MemoryContextReset(drain_context);
	return result;
}

/* Drops the deltas of a closed queue, with a line in the log for each. */
void
abandon_queue(Queue *queue, const char *reason)
{
	int count;

	do
	{
		QueuedKey **keys = queue_take(queue, &count);

		for (int i = 0; i < count; i++)
			drop_delta(queue, keys[i], ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
					   reason);
		pfree(keys);
	} while (count > 0);
}
