/*
 * worker.c
 *		The background worker that settles keys, compacts counters, and sweeps limits.
 *
 * All that is compaction (remove/compaction.c), which changes no total and commits
 * each batch.  So the worker may be cancelled or killed at any moment.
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
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"

#include "admin/background.h"
#include "clock.h"
#include "remove/remove.h"
#include "table/sql.h"
#include "upkeep/upkeep.h"

#define PAUSE_MS 1000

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

/* One pass over the database */
typedef struct Round
{
	Chore chore;
	CompactMode mode;
	MemoryContext context;
	List *leaves;
	List *views;
	int position;
	Progress progress;
} Round;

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
		if (tag.locktag_type == LOCKTAG_RELATION && holds_lock(&tag, AccessShareLock))
			return true;
	}
	return database_is_wanted();
}

static void
list_tables(void *argument)
{
	static SPIPlanPtr all_leaves;
	static SPIPlanPtr indexed_leaves;
	static SPIPlanPtr lapsing_leaves;
	Round *round = argument;

	SetCurrentStatementStartTimestamp();
	StartTransactionCommand();
	PushActiveSnapshot(GetTransactionSnapshot());
	follow_database_owner();
	spi_connect();
	if (round->chore == CHORE_SETTLE)
		spi_read_kept(&indexed_leaves, INDEXED_LEAVES_SQL);
	else if (round->chore == CHORE_SWEEP)
		spi_read_kept(&lapsing_leaves, LAPSING_LEAVES_SQL);
	else
		spi_read_kept(&all_leaves, LEAVES_SQL);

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

	SetCurrentStatementStartTimestamp();
	StartTransactionCommand();
	MemoryContextSwitchTo(round->context);
	compact_table(list_nth_oid(round->views, round->position),
				  list_nth_oid(round->leaves, round->position), round->mode,
				  &round->progress);
	CommitTransactionCommand();
}

/* A table that was locked, or a cancel, is no news: the next round tries again. */
static bool
report_failure(const ErrorData *error, Oid leaf)
{
	if (error == NULL || error->sqlerrcode == ERRCODE_LOCK_NOT_AVAILABLE ||
		error->sqlerrcode == ERRCODE_QUERY_CANCELED)
		return false;
	ereport(WARNING, errcode(error->sqlerrcode),
			OidIsValid(leaf)
				? errmsg("could not compact the bucket table with OID %u: %s", leaf,
						 error->message)
				: errmsg("could not list the counters to compact: %s", error->message));
	return true;
}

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
		(error = worker_attempt(compact_next_table, round)) == NULL)
		return true;
	if (!report_failure(error, leaf))
		return false;
	quarantine(leaf);
	return true;
}

/* False if it gave way to somebody before the end */
static bool
run_round(Chore chore)
{
	static const char *const activities[] = {[CHORE_SETTLE] = "settling keys",
											 [CHORE_COMPACT] = "compacting counters",
											 [CHORE_SWEEP] =
												 "removing what has lapsed"};
	Round round = {
		.chore = chore,
		.mode = chore == CHORE_SETTLE ? SETTLE_IN_BACKGROUND : COMPACT_IN_BACKGROUND,
		.context = AllocSetContextCreate(TopMemoryContext, "sharded_counter upkeep",
										 ALLOCSET_DEFAULT_SIZES)};
	const ErrorData *error;

	if (monotonic_time() > quarantine_began + QUARANTINE_USECS)
	{
		list_free(quarantined);
		quarantined = NIL;
	}
	progress_start(&round.progress);
	round.progress.must_stop = is_in_the_way;
	pgstat_report_activity(STATE_RUNNING, activities[chore]);

	MemoryContextSwitchTo(round.context);
	error = worker_attempt(list_tables, &round);
	if (error != NULL && !report_failure(error, InvalidOid) && chore == CHORE_SWEEP)
		round.progress.stopped = true;
	for (; round.position < list_length(round.views) &&
		   !progress_must_stop(&round.progress);
		 round.position++)
		if (!try_next_table(&round) && chore == CHORE_SWEEP)
			round.progress.stopped = true;
	MemoryContextSwitchTo(TopMemoryContext);
	MemoryContextDelete(round.context);

	pgstat_report_activity(STATE_IDLE, NULL);
	pgstat_report_stat(true);
	return !round.progress.stopped;
}

/* False if a command needs the database meanwhile */
static bool
pause_between_rounds(void)
{
	int64 end = monotonic_time() + PAUSE_MS * INT64CONST(1000);

	while (!database_is_wanted())
	{
		if (monotonic_time() >= end)
			return true;
		worker_nap(WORKER_POLL_MS);
	}
	return false;
}

void
sc_upkeep_worker(Datum database)
{
	Chore chore;

	pqsignal(SIGHUP, SignalHandlerForConfigReload);
	pqsignal(SIGTERM, die);
	HOLD_CANCEL_INTERRUPTS();
	BackgroundWorkerUnblockSignals();

	worker_connect(DatumGetObjectId(database));
	/* Far below any deadlock_timeout, so that DDL is never the one to fail. */
	SetConfigOption("lock_timeout", "10ms", PGC_SUSET, PGC_S_OVERRIDE);
	if (!upkeep_take_post(MyDatabaseId))
		proc_exit(0);

	while (pause_between_rounds() && (chore = upkeep_next_chore()) != CHORE_LEAVE)
	{
		int64 began = monotonic_time();

		if (chore == CHORE_SWEEP)
			upkeep_note_sweep(began, run_round(chore));
		else if (chore != CHORE_WAIT && run_round(chore))
			upkeep_note_done(chore, began);
	}
	proc_exit(0);
}
