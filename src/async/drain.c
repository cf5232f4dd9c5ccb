/*
 * drain.c
 *		The worker's transactions, which give a queue to the write path.
 *
 * Taken deltas are cleared in the commit callback, where no interrupt can come
 * between the commit and our knowing of it.  After an error they are still
 * taken, and are tried again.  An error that one key can cause is pursued by
 * halving the batch; that key's delta is then logged and dropped.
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

#include "admin/background.h"
#include "async/async.h"
#include "named/named.h"
#include "write/write.h"

typedef struct Batch
{
	Queue *queue;
	QueuedKey **keys; /* NULL until they are taken */
	int count;
	bool locked_out; /* was the counter locked against writers? */
	bool begun;		 /* can its keys be to blame for an error? */
} Batch;

/* Reset after each drain */
static MemoryContext drain_context;

/* What the current transaction writes */
static Batch *writing;

void
drain_at_xact_end(bool committed)
{
	if (committed && writing != NULL)
		queue_clear_taken(writing->keys, writing->count);
	writing = NULL;
}

void
drain_init(void)
{
	drain_context = AllocSetContextCreate(TopMemoryContext, "sharded_counter drain",
										  ALLOCSET_DEFAULT_SIZES);
}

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
 * The counter is also locked by a CREATE EXTENSION that has yet to commit,
 * so a view that is missing under our lock is gone for good.
 */
static void
write_in_transaction(void *argument)
{
	Batch *batch = argument;
	Queue *queue = batch->queue;
	CounterTable *table;

	SetCurrentStatementStartTimestamp();
	StartTransactionCommand();
	follow_database_owner();
	if (!try_lock_counter(queue->view))
	{
		AbortCurrentTransaction();
		batch->locked_out = true;
		return;
	}
	table = builtin_reopen(&named_counters, queue->view, RowExclusiveLock);

	if (batch->keys == NULL)
	{
		MemoryContext caller = MemoryContextSwitchTo(drain_context);

		batch->keys = queue_take(queue, &batch->count);
		MemoryContextSwitchTo(caller);
	}
	if (table != NULL && batch->count > 0)
	{
		/* The wraparound stop has a SQLSTATE that a key could cause too. */
		(void) GetTopTransactionId();
		batch->begun = true;
		collect_batch(table, batch);
	}
	writing = batch;
	CommitTransactionCommand();
	if (table != NULL && batch->count > 0)
		queue_note_flush(queue);
}

/* An overflow, an index that cannot hold it, or a CHECK that was added after the call */
static bool
is_fault_of_key(const ErrorData *error)
{
	return ERRCODE_TO_CATEGORY(error->sqlerrcode) == ERRCODE_DATA_EXCEPTION ||
		   ERRCODE_TO_CATEGORY(error->sqlerrcode) == ERRCODE_PLPGSQL_ERROR ||
		   error->sqlerrcode == ERRCODE_CHECK_VIOLATION ||
		   error->sqlerrcode == ERRCODE_PROGRAM_LIMIT_EXCEEDED;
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

static DrainResult
write_batch(Batch *batch)
{
	Queue *queue = batch->queue;
	ErrorData *error = worker_attempt(write_in_transaction, batch);
	DrainResult result = DRAIN_DONE;

	if (error == NULL)
		return batch->locked_out ? DRAIN_LOCKED : DRAIN_DONE;

	if (!batch->begun || !is_fault_of_key(error))
	{
		ereport(WARNING, errcode(error->sqlerrcode),
				errmsg("could not write asynchronous increments: %s", error->message),
				errdetail("They are kept, and will be tried again."));
		queue_note_error(queue);
		result = DRAIN_FAILED;
	}
	else if (batch->count == 1)
		drop_delta(queue, batch->keys[0], error->sqlerrcode, error->message);
	else
	{
		Batch first = {.queue = queue, .keys = batch->keys, .count = batch->count / 2};
		Batch second = {.queue = queue,
						.keys = batch->keys + first.count,
						.count = batch->count - first.count};

		if ((result = write_batch(&first)) == DRAIN_DONE)
			result = write_batch(&second);
	}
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
	result = write_batch(&batch);
	queue_sweep(queue);
	MemoryContextSwitchTo(TopMemoryContext);
	MemoryContextReset(drain_context);
	return result;
}

/* Drops the deltas of a closed queue, with a line in the log for each. */
void
abandon(Queue *queue, const char *reason)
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
	queue_sweep(queue);
}
