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
 * the orderly one the postmaster starts it again, and it carries on.
 *
 * It connects as the bootstrap superuser.  The write path runs whatever a
 * user can attach to the table as the table's owner.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/xact.h"
#include "catalog/pg_database.h"
#include "miscadmin.h"
#include "pgstat.h"
#include "postmaster/bgworker.h"
#include "postmaster/interrupt.h"
#include "storage/fd.h"
#include "storage/ipc.h"
#include "storage/latch.h"
#include "storage/proc.h"
#include "storage/procarray.h"
#include "utils/guc.h"
#include "utils/pidfile.h"
#include "utils/syscache.h"
#include "utils/timeout.h"
#include "utils/timestamp.h"

#include "async/async.h"

#define WORKER_NAME "sharded_counter worker"

#define IDLE_MS 5000
#define RETRY_AFTER_ERROR_MS 1000

/* Commands that need a database to themselves wait five seconds for it. */
#define POLL_MS 100
#define LEAVING_POLL_MS 10

/* How long failing writes may delay those, or a shutdown */
#define PATIENCE_ALONE_MS 1500
#define PATIENCE_MS 30000
#define SLOWEST_KEYS_PER_SECOND 1000

/* After this many, the database is taken to be gone. */
#define MAX_FAILED_CONNECTIONS 3

static int flush_interval = 200;

static TimeoutId watchdog;
static volatile sig_atomic_t seconds_of_grace;

/* Whatever the server or the database's owner has set */
static const char *const fixed_settings[][2] = {
	{"role", "none"},
	{"search_path", "pg_catalog, pg_temp"},
	{"default_transaction_isolation", "read committed"},
	{"default_transaction_read_only", "off"},
	{"exit_on_error", "off"},
	{"lock_timeout", "1s"},
#if HAS_TRANSACTION_TIMEOUT
	{"transaction_timeout", "0"},
#endif
	/* Waiting for an absent standby would stop the flushes, and then the shutdown. */
	{"synchronous_commit", "local"},
};

void
worker_init(void)
{
	DefineCustomIntVariable("sharded_counter.flush_interval",
							"Sets the time between writes of asynchronous increments.",
							NULL, &flush_interval, 200, 1, 3600 * 1000, PGC_SIGHUP,
							GUC_UNIT_MS | SETTING_FLAGS, NULL, NULL, NULL);
}

/* False if max_worker_processes leaves no room. */
bool
worker_register(int queue_number, TimestampTz launched_at)
{
	BackgroundWorker worker = {.bgw_name = WORKER_NAME,
							   .bgw_type = WORKER_NAME,
							   .bgw_flags = BGWORKER_SHMEM_ACCESS |
											BGWORKER_BACKEND_DATABASE_CONNECTION,
							   .bgw_start_time = BgWorkerStart_RecoveryFinished,
							   .bgw_restart_time = 1,
							   .bgw_library_name = "sharded_counter",
							   .bgw_function_name = "sc_async_worker",
							   .bgw_main_arg = Int32GetDatum(queue_number)};

	memcpy(worker.bgw_extra, &launched_at, sizeof(launched_at));
	return RegisterDynamicBackgroundWorker(&worker, NULL);
}

/*
 * DROP DATABASE WITH (FORCE) refuses to start unless it may signal every
 * process there.  This field decides that, and gives the worker no rights.
 */
void
follow_database_owner(void)
{
	HeapTuple tuple = SearchSysCache1(DATABASEOID, ObjectIdGetDatum(MyDatabaseId));

	if (!HeapTupleIsValid(tuple))
		elog(ERROR, "cache lookup failed for database %u", MyDatabaseId);
	MyProc->roleId = ((Form_pg_database) GETSTRUCT(tuple))->datdba;
	ReleaseSysCache(tuple);
}

/* Dropping, renaming, moving and copying a database all lock out new connections. */
static bool
database_is_wanted(void)
{
	LOCKTAG tag;

	SET_LOCKTAG_OBJECT(tag, InvalidOid, DatabaseRelationId, MyDatabaseId, 0);
	if (LockAcquire(&tag, RowExclusiveLock, true, true) == LOCKACQUIRE_NOT_AVAIL)
		return true;
	LockRelease(&tag, RowExclusiveLock, true);
	return false;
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

/* Has this long passed?  A clock that was set back must not stop the flushes. */
static bool
has_passed(TimestampTz since, int milliseconds)
{
	TimestampTz now = GetCurrentTimestamp();

	return now < since || TimestampDifferenceExceeds(since, now, milliseconds);
}

static void
nap(long milliseconds)
{
	(void) WaitLatch(MyLatch, WL_LATCH_SET | WL_TIMEOUT | WL_EXIT_ON_PM_DEATH,
					 milliseconds, PG_WAIT_EXTENSION);
	ResetLatch(MyLatch);
	CHECK_FOR_INTERRUPTS();
	if (ConfigReloadPending)
	{
		ConfigReloadPending = false;
		ProcessConfigFile(PGC_SIGHUP);
	}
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
		else if (has_passed(busy_at, IDLE_MS))
			return;

		if (has_passed(flushed_at, pause))
		{
			flushed_at = GetCurrentTimestamp();
			result = empty ? DRAIN_DONE : flush(queue);
		}
		remaining = TimestampDifferenceMilliseconds(
			GetCurrentTimestamp(), TimestampTzPlusMilliseconds(flushed_at, pause));
		nap(Min(remaining, POLL_MS));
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
			nap(LEAVING_POLL_MS);
	}
	return true;
}

/* What is left goes to a successor, or to the log if there will be none. */
static void
at_early_exit(int code, Datum argument)
{
	Queue *queue = (Queue *) DatumGetPointer(argument);

	if (code == 0) /* the queue may be another worker's by now */
		return;
	LWLockReleaseAll(); /* an interrupted transaction has yet to be aborted */
	queue_set_open(queue, false);
	if (server_is_stopping())
		abandon(
			queue,
			"The server is shutting down, and the counter is locked or cannot be written.");
}

static void
connect_to(Oid database)
{
	BackgroundWorkerInitializeConnectionByOid(database, InvalidOid,
											  BGWORKER_BYPASS_ALLOWCONN);
	StartTransactionCommand();
	for (size_t i = 0; i < lengthof(fixed_settings); i++)
		SetConfigOption(fixed_settings[i][0], fixed_settings[i][1], PGC_SUSET,
						PGC_S_OVERRIDE);
	follow_database_owner();
	CommitTransactionCommand();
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

	if (queue->starts_without_connection++ >= MAX_FAILED_CONNECTIONS)
	{
		abandon(queue, "The database is gone, or cannot be connected to.");
		if (queue_size(queue) > 0)
			proc_exit(1);
	}
	else
	{
		connect_to(queue->database);
		queue->starts_without_connection = 0;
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
