/*
 * upkeep.c
 *		The background worker that compacts counters, and mends them.
 *
 * Settling, tidying and sweeping are all compaction (remove/compaction.c), which changes
 * no total and commits each batch.  Mending a counter is one transaction.  So the worker
 * may be cancelled or killed at any moment.
 *
 * It must hold nobody up.  It hardly waits for a lock, and drops what it is doing
 * when a process waits for a table that it is reading, or for the database.
 */
#include "postgres.h"

#include "access/xact.h"
#include "miscadmin.h"
#include "pgstat.h"
#include "postmaster/interrupt.h"
#include "storage/ipc.h"
#include "storage/proc.h"
#include "tcop/tcopprot.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"

#include "remove/remove.h"
#include "support/clock.h"
#include "support/sql.h"
#include "table/kind.h"
#include "worker/background.h"
#include "worker/chores.h"
#include "worker/upkeep.h"

#define PAUSE_MS 1000

/* Every reader of a count through joins pays for what is not filed, so that is done more often. */
#define FILING_PAUSE_MS 10

/* A table that fails is left alone for this long, so as not to fill the log. */
#define QUARANTINE_USECS INT64CONST(60000000)

/* Each bucket table that holds rows, with its view */
#define LEAVES_SQL \
	"SELECT tgrelid, tgconstrrelid FROM pg_trigger JOIN pg_class c ON c.oid = tgrelid" \
	" WHERE tgname = '" LINK_TRIGGER "' AND relkind = 'r'"
#define INDEXED_LEAVES_SQL \
	LEAVES_SQL \
	" AND tgrelid IN (SELECT indrelid FROM pg_index WHERE indpred IS NOT NULL)"
#define LAPSING_LEAVES_SQL LEAVES_SQL " AND tgargs IN (E'quota\\\\000', E'slot\\\\000')"

#define FILED_COUNTS_SQL \
	LEAVES_SQL " AND tgconstrrelid IN (SELECT tgconstrrelid FROM pg_trigger" \
			   " WHERE tgname = '" PART_TRIGGER "')"

/* Other parts of a counter can have a link too, but no unique key. */
#define UNPARTITIONED_SQL \
	LEAVES_SQL \
	" AND tgparentid = 0 AND tgrelid IN (SELECT indrelid FROM pg_index WHERE indisunique)" \
	" AND tgrelid NOT IN (SELECT tgrelid FROM pg_trigger WHERE tgname = '" PART_TRIGGER \
	"')"

/* One pass over the database */
typedef struct Round
{
	CompactMode mode;
	Tidying tidying;
	const char *listing; /* one of the queries above */
	MemoryContext context;
	List *leaves;
	List *views;
	int position;
	Progress progress;
} Round;

static bool is_worker;
static List *quarantined;
static int64 quarantine_began;

/*
 * Is anybody queued for a relation that we have open?  This reads the PGPROCs
 * without a lock, and so is only a hint.  A LOCK is never unmapped.
 */
static bool
is_in_the_way(void)
{
	for (uint32 i = 0; i < ProcGlobal->allProcCount; i++)
	{
		const LOCK *awaited = ((volatile PGPROC *) &ProcGlobal->allProcs[i])->waitLock;
		LOCKTAG tag;

		if (awaited == NULL)
			continue;
		tag = awaited->tag;
		if ((tag.locktag_type == LOCKTAG_RELATION &&
			 holds_lock(&tag, AccessShareLock)) ||
			(tag.locktag_type == LOCKTAG_OBJECT && holds_lock(&tag, ShareLock)))
			return true;
	}
	return database_is_wanted();
}

/* For long work that a user or the worker may be doing.  The worker's ends if it is in the way. */
void
upkeep_give_way(void)
{
	if (is_worker && is_in_the_way())
		ereport(ERROR, errcode(ERRCODE_LOCK_NOT_AVAILABLE),
				errmsg("another process is waiting for the upkeep worker"));
}

static void
list_tables(void *argument)
{
	Round *round = argument;

	SetCurrentStatementStartTimestamp();
	StartTransactionCommand();
	PushActiveSnapshot(GetTransactionSnapshot());
	follow_database_owner();
	spi_connect();
	spi_read_latest(round->listing);

	MemoryContextSwitchTo(round->context);
	round->leaves = spi_oids();
	for (uint64 i = 0; i < SPI_processed; i++)
		round->views = lappend_oid(round->views, spi_oid(i, 2));
	spi_finish();
	PopActiveSnapshot();
	CommitTransactionCommand();
}

static void
compact_next_table(void *argument)
{
	Round *round = argument;
	Oid view = list_nth_oid(round->views, round->position);
	Oid leaf = list_nth_oid(round->leaves, round->position);

	SetCurrentStatementStartTimestamp();
	StartTransactionCommand();
	MemoryContextSwitchTo(round->context);
	if (round->mode == TIDY_IN_BACKGROUND)
		tidy_table(view, leaf, &round->tidying, &round->progress);
	else
		compact_table(view, leaf, round->mode, &round->progress);
	CommitTransactionCommand();
}

/* A table that was locked, or a cancel, is no news: a later round tries again. */
static bool
is_interruption(const ErrorData *error)
{
	return error->sqlerrcode == ERRCODE_LOCK_NOT_AVAILABLE ||
		   error->sqlerrcode == ERRCODE_QUERY_CANCELED;
}

/* Rounds pass over this table until the quarantine ends. */
static void
quarantine(Oid leaf)
{
	MemoryContext caller = MemoryContextSwitchTo(TopMemoryContext);

	if (quarantined == NIL)
		quarantine_began = monotonic_time();
	quarantined = lappend_oid(quarantined, leaf);
	MemoryContextSwitchTo(caller);
}

/* False if the table was locked, or we were cancelled */
static bool
try_next_table(Round *round)
{
	Oid leaf = list_nth_oid(round->leaves, round->position);
	const ErrorData *error;

	if (list_member_oid(quarantined, leaf) ||
		(error = worker_try_job(compact_next_table, round)) == NULL)
		return true;
	if (is_interruption(error))
		return false;
	ereport(WARNING, errcode(error->sqlerrcode),
			errmsg("could not compact the bucket table with OID %u: %s", leaf,
				   error->message));
	quarantine(leaf);
	return true;
}

/* Lists the round's tables.  Memory lasts until end_round. */
static void
begin_round(Round *round, const char *activity)
{
	const ErrorData *error;

	Assert(!IsTransactionState());
	if (monotonic_time() > quarantine_began + QUARANTINE_USECS)
	{
		list_free(quarantined);
		quarantined = NIL;
	}
	progress_start(&round->progress);
	round->progress.must_stop = is_in_the_way;
	pgstat_report_activity(STATE_RUNNING, activity);

	round->context = AllocSetContextCreate(TopMemoryContext, "sharded_counter upkeep",
										   ALLOCSET_DEFAULT_SIZES);
	MemoryContextSwitchTo(round->context);
	if ((error = worker_try_job(list_tables, round)) == NULL)
		return;
	round->progress.stopped = is_interruption(error);
	if (!round->progress.stopped)
		ereport(WARNING, errcode(error->sqlerrcode),
				errmsg("could not list the counters: %s", error->message));
}

static bool
has_next_table(Round *round)
{
	return round->position < list_length(round->views) &&
		   !progress_must_stop(&round->progress);
}

/* False if it gave way to somebody before the end */
static bool
end_round(Round *round)
{
	MemoryContextSwitchTo(TopMemoryContext);
	MemoryContextDelete(round->context);
	pgstat_report_activity(STATE_IDLE, NULL);
	pgstat_report_stat(true);
	return !round->progress.stopped;
}

/* Compacts the keys that an index on totals cannot serve. */
static void
settle(void)
{
	Round round = {.mode = SETTLE_IN_BACKGROUND, .listing = INDEXED_LEAVES_SQL};
	int64 began = monotonic_time();

	for (begin_round(&round, "settling keys"); has_next_table(&round); round.position++)
		(void) try_next_table(&round);
	if (end_round(&round))
		upkeep_note_settled(began);
}

/* Removes the lapsed rows of quotas and slots. */
static void
sweep(void)
{
	Round round = {.mode = COMPACT_IN_BACKGROUND, .listing = LAPSING_LEAVES_SQL};
	int64 began = monotonic_time();
	bool all_were_free = true;

	for (begin_round(&round, "removing what has lapsed"); has_next_table(&round);
		 round.position++)
		all_were_free &= try_next_table(&round);
	upkeep_note_sweep(began, end_round(&round) && all_were_free);
}

/* Compacts the idle keys of the tables in which writers have left spare rows. */
static void
tidy(const Chores *chores)
{
	Round round = {TIDY_IN_BACKGROUND, {chores->idle_before}, LEAVES_SQL};
	LeafSet unfinished = {0};
	bool all_were_free = true;
	int64 began;
	int64 usecs_looking;

	begin_round(&round, "compacting counters");
	if (round.progress.stopped)
		unfinished = chores->leaves;
	for (began = monotonic_time(); round.position < list_length(round.leaves);
		 round.position++)
	{
		Oid leaf = list_nth_oid(round.leaves, round.position);

		if (leaf_set_has(&chores->leaves, leaf) &&
			(progress_must_stop(&round.progress) || !try_next_table(&round) ||
			 round.progress.stopped))
		{
			leaf_set_add(&unfinished, leaf);
			all_were_free = false;
		}
	}
	usecs_looking = monotonic_time() - began - round.tidying.usecs_useful;
	upkeep_note_tidied(usecs_looking - round.tidying.usecs_useful,
					   end_round(&round) && all_were_free ? NULL : &unfinished);
}

/* Leaves a failure on record only if the counter still needs mending. */
static void
mend_next_counter(void *argument)
{
	const Round *round = argument;
	Oid view = list_nth_oid(round->views, round->position);
	const CounterKind *kind = NULL;
	char *link = NULL;
	bool is_sound;

	SetCurrentStatementStartTimestamp();
	StartTransactionCommand();
	PushActiveSnapshot(GetTransactionSnapshot());
	if (linked_view(list_nth_oid(round->leaves, round->position), &link) == view &&
		link != NULL)
		kind = kind_of_counter(view, link);
	is_sound = kind == NULL || kind->mend == NULL || !kind->needs_mending(view);
	if (!is_sound && mend_retry_time(view) <= monotonic_time())
	{
		kind->mend(view);
		is_sound = true;
	}
	PopActiveSnapshot();
	CommitTransactionCommand();
	if (is_sound)
		forget_mend_failure(view);
}

static void
file_next_counter(void *argument)
{
	const Round *round = argument;
	Oid view = list_nth_oid(round->views, round->position);
	const CounterTable *table;

	if (mend_retry_time(view) > monotonic_time())
		return;
	SetCurrentStatementStartTimestamp();
	StartTransactionCommand();
	if ((table = counter_try_open(view, AccessShareLock)) != NULL &&
		table->kind->file != NULL)
		table->kind->file(view);
	CommitTransactionCommand();
}

/* Runs one of those two, and keeps its failure for sc_health.  Returns when to try again, or 0. */
static int64
try_mending(Round *round, void (*job)(void *round))
{
	Oid view = list_nth_oid(round->views, round->position);
	int64 began = monotonic_time();
	const ErrorData *error = worker_try_job(job, round);

	if (error != NULL && (is_interruption(error) || (job == file_next_counter &&
													 lacks_a_part(error->sqlerrcode))))
		return monotonic_time() + RETRY_USECS;
	if (error != NULL && mend_retry_time(view) <= began)
	{
		ereport(WARNING, errcode(error->sqlerrcode),
				errmsg("could not %s the counter with OID %u: %s",
					   job == file_next_counter ? "file" : "repair", view,
					   error->message));
		note_mend_failure(view, error, began);
	}
	return mend_retry_time(view);
}

/* Has each kind repair those of its counters that need it. */
static void
mend(void)
{
	Round round = {.listing = UNPARTITIONED_SQL};
	int64 began = monotonic_time();
	int64 first_retry = 0;

	for (begin_round(&round, "repairing counts"); has_next_table(&round);
		 round.position++)
	{
		int64 retry = try_mending(&round, mend_next_counter);

		if (retry != 0 && (first_retry == 0 || retry < first_retry))
			first_retry = retry;
	}
	if (end_round(&round))
		upkeep_note_mended(began, first_retry);
}

/* It is spent filing, if there may be changes.  False if a command needs the database. */
static bool
pause_between_rounds(bool files)
{
	Round round = {.listing = FILED_COUNTS_SQL};
	int64 end = monotonic_time() + PAUSE_MS * INT64CONST(1000);
	bool is_wanted;

	if (files)
		begin_round(&round, "filing changes");
	while (!(is_wanted = database_is_wanted()) && monotonic_time() < end)
	{
		for (round.position = 0; round.position < list_length(round.views);
			 round.position++)
			(void) try_mending(&round, file_next_counter);
		worker_nap(round.views != NIL ? FILING_PAUSE_MS : WORKER_POLL_MS);
	}
	if (files)
		(void) end_round(&round);
	return !is_wanted;
}

void
sc_upkeep_worker(Datum database)
{
	Chores chores = {.settle = true};

	is_worker = true;
	pqsignal(SIGHUP, SignalHandlerForConfigReload);
	pqsignal(SIGTERM, die);
	HOLD_CANCEL_INTERRUPTS();
	BackgroundWorkerUnblockSignals();

	worker_connect(DatumGetObjectId(database));
	/* Far below any deadlock_timeout, so that DDL is never the one to fail. */
	SetConfigOption("lock_timeout", "10ms", PGC_SUSET, PGC_S_OVERRIDE);
	/* Our work can be done again, and until a commit shows, a DELETE could race it. */
	SetConfigOption("synchronous_commit", "off", PGC_SUSET, PGC_S_OVERRIDE);
	if (!upkeep_take_post(MyDatabaseId))
		proc_exit(0);

	while (pause_between_rounds(chores.settle) && upkeep_take_chores(&chores))
	{
		if (chores.settle)
			settle();
		if (chores.sweep)
			sweep();
		if (chores.tidy)
			tidy(&chores);
		if (chores.mend)
			mend();
	}
	proc_exit(0);
}
