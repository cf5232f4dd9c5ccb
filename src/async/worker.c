/*
 * worker.c
 *		The life of a queue's background worker.
 *
 * It opens its queue once it is connected.  It leaves when it is idle, when it
 * is sent SIGTERM, or when a command needs the database to itself.  To leave,
 * it closes the queue, so that later commits write for themselves, and drains
 * until no delta and no reservation is left.  That is all a shutdown needs, in
 * whatever order the processes hear of it.
 *
 * While the deltas cannot be written it stays, unless that would hold up a
 * shutdown or a command such as DROP DATABASE for good.  After any exit but
 * the orderly one the postmaster starts it again, and it carries on, if need be
 * after the next start of the server.  It gives up only when its database has gone.
 */
#include "postgres.h"

#include "access/heapam.h"
#include "access/xact.h"
#include "catalog/pg_database.h"
#include "miscadmin.h"
#include "pgstat.h"
#include "postmaster/interrupt.h"
#include "storage/fd.h"
#include "storage/ipc.h"
#include "storage/lwlock.h"
#include "storage/procarray.h"
#include "utils/fmgroids.h"
#include "utils/guc.h"
#include "utils/pidfile.h"
#include "utils/snapmgr.h"
#include "utils/timeout.h"
#include "utils/timestamp.h"

#include "async/async.h"
#include "worker/background.h"

#define LEAVING_POLL_MS 10

/* How long failing writes may delay DROP DATABASE and its like, or a shutdown */
#define PATIENCE_ALONE_MS 1500
#define PATIENCE_MS 30000
#define SLOWEST_KEYS_PER_SECOND 1000

static int flush_interval = 200;

static TimeoutId watchdog;
static volatile sig_atomic_t seconds_of_grace;

void
worker_init(void)
{
	DefineCustomIntVariable("sharded_counter.flush_interval",
							"Sets the time between writes of asynchronous increments.",
							NULL, &flush_interval, 200, 1, 3600 * 1000, PGC_SIGHUP,
							GUC_UNIT_MS | SETTING_FLAGS, NULL, NULL, NULL);
}

/* SIGTERM does not say who sent it, so ask the postmaster as pg_ctl does. */
static bool
server_is_stopping(void)
{
	FILE *file;
	char line[MAXPGPATH + 2];
	int number = 0;

	if (!ShutdownRequestPending)
		return false;
	if ((file = AllocateFile("postmaster.pid", "r")) == NULL)
		return true;
	while (number < LOCK_FILE_LINE_PM_STATUS && fgets(line, sizeof(line), file) != NULL)
		number++;
	FreeFile(file);
	return number == LOCK_FILE_LINE_PM_STATUS &&
		   strncmp(line, PM_STATUS_STOPPING, strlen(PM_STATUS_STOPPING)) == 0;
}

/*
 * SIGTERM lets a flush run on, but a function that the table's owner has
 * attached may never return.  Runs in a signal handler, once a second.
 */
static void
watch_flush(void)
{
	if (ShutdownRequestPending && --seconds_of_grace <= 0)
		ProcDiePending = InterruptPending = true;
}

/* Drains the queue once, under the watchdog. */
static DrainResult
flush(Queue *queue)
{
	DrainResult result;

	seconds_of_grace = PATIENCE_MS / 1000 + queue_size(queue) / SLOWEST_KEYS_PER_SECOND;
	enable_timeout_every(
		watchdog, TimestampTzPlusMilliseconds(GetCurrentTimestamp(), 1000), 1000);
	pgstat_report_activity(STATE_RUNNING, "writing asynchronous increments");
	result = drain(queue);
	disable_timeout(watchdog, false);
	pgstat_report_activity(STATE_IDLE, NULL);
	pgstat_report_stat(false);
	return result;
}

/* Returns when it is time to leave. */
static void
serve(Queue *queue)
{
	TimestampTz flushed_at = GetCurrentTimestamp();
	TimestampTz busy_at = flushed_at;
	DrainResult result = DRAIN_DONE;

	while (!ShutdownRequestPending && !database_is_wanted())
	{
		int pause =
			Max(flush_interval, result == DRAIN_FAILED ? RETRY_AFTER_ERROR_MS : 0);
		bool empty = queue_size(queue) == 0;
		long remaining;

		if (!empty)
			busy_at = GetCurrentTimestamp();
		else if (has_passed(busy_at, WORKER_IDLE_MS))
			return;

		if (has_passed(flushed_at, pause))
		{
			flushed_at = GetCurrentTimestamp();
			result = empty ? DRAIN_DONE : flush(queue);
		}
		remaining = TimestampDifferenceMilliseconds(
			GetCurrentTimestamp(), TimestampTzPlusMilliseconds(flushed_at, pause));
		worker_nap(Min(remaining, WORKER_POLL_MS));
	}
}

/* Drains a closed queue.  False if that is taking too long for those who wait. */
static bool
finish(Queue *queue)
{
	TimestampTz unhurried_at = GetCurrentTimestamp();
	TimestampTz failed_at = 0;

	while (queue_size(queue) > 0)
	{
		/* Another process may be about to release a lock, as it exits. */
		int patience =
			CountDBBackends(MyDatabaseId) > 1 ? PATIENCE_MS : PATIENCE_ALONE_MS;
		bool last_try;

		if (!server_is_stopping() && !database_is_wanted())
			unhurried_at = GetCurrentTimestamp();
		last_try =
			TimestampDifferenceExceeds(unhurried_at, GetCurrentTimestamp(), patience);

		if (last_try || has_passed(failed_at, RETRY_AFTER_ERROR_MS))
		{
			DrainResult result = flush(queue);

			if (result != DRAIN_DONE && last_try)
				return false;
			if (result == DRAIN_FAILED)
				failed_at = GetCurrentTimestamp();
		}
		if (queue_size(queue) > 0)
			worker_nap(LEAVING_POLL_MS);
	}
	return true;
}

/* Until a successor has connected, calls write for themselves. */
static void
at_early_exit(int code, Datum argument)
{
	if (code == 0) /* the queue may be another worker's by now */
		return;
	LWLockReleaseAll(); /* an interrupted transaction has yet to be aborted */
	queue_set_open((Queue *) DatumGetPointer(argument), false);
}

/* This connects to no database, and a process can connect only once. */
static bool
database_is_gone(Oid database)
{
	Relation catalog;
	TableScanDesc scan;
	ScanKeyData key;
	bool is_gone;

	BackgroundWorkerInitializeConnectionByOid(InvalidOid, InvalidOid, 0);
	StartTransactionCommand();
	(void) GetTransactionSnapshot();
	catalog = table_open(DatabaseRelationId, AccessShareLock);
	ScanKeyInit(&key, Anum_pg_database_oid, BTEqualStrategyNumber, F_OIDEQ,
				ObjectIdGetDatum(database));
	scan = table_beginscan_catalog(catalog, 1, &key);
	is_gone = heap_getnext(scan, ForwardScanDirection) == NULL;
	table_endscan(scan);
	table_close(catalog, AccessShareLock);
	CommitTransactionCommand();
	return is_gone;
}

/* Exit code 0 ends the worker for good, and 1 has it restarted. */
void
sc_async_worker(Datum queue_number)
{
	TimestampTz launched_at;
	Queue *queue;

	pqsignal(SIGHUP, SignalHandlerForConfigReload);
	pqsignal(SIGTERM, SignalHandlerForShutdownRequest);
	HOLD_CANCEL_INTERRUPTS();
	BackgroundWorkerUnblockSignals();

	memcpy(&launched_at, MyBgworkerEntry->bgw_extra, sizeof(launched_at));
	queue = queue_attach(DatumGetInt32(queue_number), launched_at);
	if (queue == NULL)
		proc_exit(0);

	/* A failure to connect is fatal, so it takes another start to find out why. */
	if (queue->failed_to_connect)
	{
		queue->failed_to_connect = false;
		if (!database_is_gone(queue->database))
			proc_exit(1);
		abandon_queue(queue, "The database has been dropped.");
		queue_sweep(queue);
		if (queue_size(queue) > 0)
			proc_exit(1);
	}
	else
	{
		queue->failed_to_connect = true;
		worker_connect(queue->database);
		queue->failed_to_connect = false;
		drain_init();
		watchdog = RegisterTimeout(USER_TIMEOUT, watch_flush);

		before_shmem_exit(at_early_exit, PointerGetDatum(queue));
		queue_set_open(queue, true);
		serve(queue);
		queue_set_open(queue, false);
		if (!finish(queue))
			proc_exit(1);
	}
	HOLD_INTERRUPTS();
	queue_detach(queue);
	proc_exit(0);
}
