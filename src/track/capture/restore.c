/*
 * restore.c
 *		Loading a dump's data into a count that has its triggers already.
 *
 * A data-only dump has the source's rows and their counts, and a restore loads them in
 * either order, or at once from several sessions.  It may also have the rows alone.  So
 * the rows are counted until the dump's counts come.  If nothing else has been counted,
 * those take its place, and the rows that follow are passed over.  Otherwise the count
 * becomes stale, or if it has inserts_only the step is refused.
 *
 * Locking rules: the sessions of a restore tell each other how far they are by shared
 * locks, which they take as they commit and hold until they disconnect or no
 * longer have a dump's settings.  The counts are
 * loaded under ShareLock on the source and the bucket table, so any other write is wholly
 * before them or after.
 */
#include "postgres.h"

#include "access/relation.h"
#include "access/tableam.h"
#include "access/xact.h"
#include "catalog/namespace.h"
#include "miscadmin.h"
#include "replication/logicalworker.h"
#include "utils/guc.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"

#include "monitor/monitor.h"
#include "support/version.h"
#include "track/capture/capture.h"
#include "write/claim.h"
#include "write/pending.h"
#include "write/write.h"

/* A lock's third field: the counts are loaded, or the session has counted so many rows. */
#define LOADED_COUNTS 0
#define TALLY_FLAG 0x80000000
#define tally_field(rows) ((uint32) (rows) | TALLY_FLAG)

/* pg_restore does not wait for its sessions to end, so a reader does for this long. */
#define GRACE_USECS 1000000
#define POLL_USECS 10000

/* How far some part of a restore has come with one count */
typedef struct Milestones
{
	bool found_empty;
	bool loaded_counts;
	uint32 rows; /* counted since it was found empty; this wraps around */
} Milestones;

typedef struct RestoreStep
{
	Oid view;
	SubTransactionId subxact;
	Milestones reached;
} RestoreStep;

/* This transaction's, in TopTransactionContext */
static List *steps;

/* The views for which this session holds locks, in TopMemoryContext */
static List *announced;

/* Some schema tools turn off check_function_bodies too, and a subscription empties the path. */
bool
session_is_restoring(void)
{
	return !check_function_bodies && namespace_search_path[0] == '\0' &&
		   !IsLogicalWorker();
}

/* What this subtransaction has done for the count; it is made if need be. */
static Milestones *
step_in(SubTransactionId subxact, Oid view)
{
	MemoryContext caller;
	RestoreStep *step;
	ListCell *cell;

	foreach(cell, steps)
		if ((step = lfirst(cell))->view == view && step->subxact == subxact)
			return &step->reached;
	caller = MemoryContextSwitchTo(TopTransactionContext);
	step = palloc(sizeof(RestoreStep));
	*step = (RestoreStep){.view = view, .subxact = subxact};
	steps = lappend(steps, step);
	MemoryContextSwitchTo(caller);
	return &step->reached;
}

static Milestones *
current_step(Oid view)
{
	return step_in(GetCurrentSubTransactionId(), view);
}

static void
add_milestones(Milestones *sum, const Milestones *more)
{
	sum->found_empty |= more->found_empty;
	sum->loaded_counts |= more->loaded_counts;
	sum->rows += more->rows;
}

/* The tag by which a session tells the others of a milestone */
static LOCKTAG
lock_for(Oid view, uint32 field)
{
	LOCKTAG tag;

	SET_LOCKTAG_ADVISORY(tag, MyDatabaseId, view, field, KIND_LOCK_CLASS);
	return tag;
}

/* What this session has committed, or any that is still connected */
static Milestones
committed_milestones(Oid view, bool only_ours)
{
	LockData *all = GetLockStatusData();
	Milestones reached = {0};

	for (int i = 0; i < all->nelements; i++)
	{
		const LockInstanceData *lock = &all->locks[i];
		LOCKTAG tag = lock_for(view, lock->locktag.locktag_field3);

		if (memcmp(&lock->locktag, &tag, sizeof(LOCKTAG)) != 0 ||
			(only_ours && lock->pid != MyProcPid))
			continue;
		reached.loaded_counts |= tag.locktag_field3 == LOADED_COUNTS;
		reached.found_empty |= tag.locktag_field3 != LOADED_COUNTS;
		reached.rows += tag.locktag_field3 & ~TALLY_FLAG;
	}
	pfree(all->locks);
	pfree(all);
	return reached;
}

/* The same for the whole restore, with this transaction's */
static Milestones
milestones_of(Oid view)
{
	Milestones reached = committed_milestones(view, false);
	ListCell *cell;

	foreach(cell, steps)
	{
		const RestoreStep *step = lfirst(cell);

		if (step->view == view)
			add_milestones(&reached, &step->reached);
	}
	return reached;
}

/* By another session.  If so, the count may be waiting for its rows. */
bool
counts_are_being_loaded(Oid view)
{
	LOCKTAG tag = lock_for(view, LOADED_COUNTS);

	/* This mode does not conflict with itself. */
	if (LockAcquire(&tag, RowExclusiveLock, false, true) == LOCKACQUIRE_NOT_AVAIL)
		return true;
	(void) LockRelease(&tag, RowExclusiveLock, false);
	return false;
}

/* For a reader of a count that has not been verified */
void
refuse_unfinished_restore(Oid view)
{
	for (int waited = 0; counts_are_being_loaded(view); waited += POLL_USECS)
	{
		if (waited >= GRACE_USECS)
			ereport(
				ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				errmsg("tracked count \"%s\" is being restored", get_rel_name(view)),
				errhint("Wait for the restore's session to end, or run: %s;",
						call_sql("SELECT", "sc_repair", view)));
		pg_usleep(POLL_USECS);
		CHECK_FOR_INTERRUPTS();
	}
}

/* How many rows the count has counted, wrapping around as a tally does */
static uint32
rows_counted(const CounterTable *table)
{
	Relation rel = relation_open(table->relid, NoLock);
	TupleTableSlot *slot = table_slot_create(rel, NULL);
	TableScanDesc scan = table_beginscan(rel, SnapshotSelf, 0, NULL);
	uint32 rows = 0;

	while (table_scan_getnextslot(scan, ForwardScanDirection, slot))
	{
		bool isnull;
		Datum count = slot_getattr(slot, table->columns[table->nkeys].attnum, &isnull);

		rows += isnull ? 0 : (uint32) DatumGetInt64(count);
	}
	table_endscan(scan);
	ExecDropSingleTupleTableSlot(slot);
	relation_close(rel, NoLock);
	return rows;
}

/* After a recount, the counts that a restore has loaded are no longer the dump's. */
static bool
keeps_loaded_counts(const TrackedParts *parts)
{
	return !can_recount(parts) || is_unverified(parts);
}

/*
 * A restore is about to insert into the source.  Are those rows in the counts already?  If
 * not, it may set *tally, to which the caller then adds one for each row that it counts.
 *
 * Any session can look like a restore, so only one that could load counts is believed.
 */
bool
restored_rows_are_counted(const Tracker *tracker, uint32 **tally)
{
	const CounterTable *table = tracker->table;
	bool is_believed =
		pg_class_aclcheck(table->relid, GetUserId(), ACL_INSERT) == ACLCHECK_OK;

	/* In this order, since another session takes its locks before its counts show. */
	bool is_empty =
		!list_member_oid(pending_tables(), table->relid) && part_is_empty(table->relid);
	Milestones reached = milestones_of(table->view);

	require_current_catalog(); /* in which a guard tells when the counts come */

	if (reached.loaded_counts && is_believed && keeps_loaded_counts(&tracker->parts))
	{
		current_step(table->view)->loaded_counts = true;
		ask_for_verification(table->view, &tracker->parts);
		return true;
	}
	if (is_empty || (reached.found_empty && !reached.loaded_counts))
	{
		current_step(table->view)->found_empty = true;
		if (is_believed)
			*tally = &current_step(table->view)->rows;
	}
	else if (!can_recount(&tracker->parts))
		ereport(
			ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
			errmsg("cannot restore rows that \"%s\" may have counted already",
				   get_rel_name(table->view)),
			errdetail("A dump's rows and counts go into an empty count, in one run."),
			errhint("If the rows are new to it, remove the line that sets "
					"check_function_bodies from the dump."));
	else if (is_believed && is_unverified(&tracker->parts))
		mark_stale(table->view); /* an earlier run may have loaded their counts */
	return false;
}

/* A restore is about to insert into the bucket table. */
void
begin_loading_counts(Oid view)
{
	TrackedParts parts;
	const CounterTable *table;
	bool began_empty;

	if (milestones_of(view).loaded_counts && read_parts(view, &parts) &&
		keeps_loaded_counts(&parts))
		return;
	parts = lock_for_refill(view);
	lock_whole_source(parts.source, ShareLock);
	table = tracker_open(view, RowExclusiveLock)->table;
	lock_relation_until_end(table->relid, ShareLock);
	flush_table(table->relid);

	began_empty =
		tally_field(rows_counted(table)) == tally_field(milestones_of(view).rows);
	if (!began_empty && !can_recount(&parts))
		ereport(
			ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
			errmsg("cannot restore the counts of \"%s\", which has counts already",
				   get_rel_name(view)),
			errdetail("Rows that are in both would be counted twice."),
			errhint(
				"Empty %s and %s, and restore both in a new session while nothing else writes.",
				qualified_name(parts.source), table->name));
	empty_part(table->relid);
	if (began_empty)
	{
		current_step(view)->loaded_counts = true;
		ask_for_verification(view, &parts);
	}
	else
		mark_stale(view);
}

/* Takes or releases it, unless that is so already. */
static void
set_session_lock(Oid view, uint32 field, bool wanted)
{
	LOCKTAG tag = lock_for(view, field);

	if (wanted && !holds_lock(&tag, ShareLock))
		(void) LockAcquire(&tag, ShareLock, true, false);
	else if (!wanted && holds_lock(&tag, ShareLock))
		(void) LockRelease(&tag, ShareLock, true);
}

/* Adds a step of this transaction to what the session's locks say. */
static void
announce(const RestoreStep *step)
{
	MemoryContext caller = MemoryContextSwitchTo(TopMemoryContext);
	uint32 before;
	uint32 after;

	announced = list_append_unique_oid(announced, step->view);
	MemoryContextSwitchTo(caller);
	if (step->reached.loaded_counts)
		set_session_lock(step->view, LOADED_COUNTS, true);
	if (!step->reached.found_empty)
		return;
	before = tally_field(committed_milestones(step->view, true).rows);
	after = tally_field(before + step->reached.rows);
	set_session_lock(step->view, after, true);
	set_session_lock(step->view, before, before == after);
}

/* A session that no longer looks like a restore takes back what it has announced. */
void
restore_before_commit(void)
{
	ListCell *cell;

	foreach(cell, steps)
		announce(lfirst(cell));
	while (unlikely(announced != NIL) && !session_is_restoring())
	{
		Oid view = llast_oid(announced);

		set_session_lock(view, LOADED_COUNTS, false);
		set_session_lock(view, tally_field(committed_milestones(view, true).rows),
						 false);
		announced = list_delete_last(announced);
	}
}

void
restore_at_xact_end(void)
{
	steps = NIL;
}

void
restore_at_subxact_end(bool committed, SubTransactionId subxact,
					   SubTransactionId parent)
{
	/* Backwards, since the parent's steps may be added at the end */
	for (int i = list_length(steps) - 1; i >= 0; i--)
	{
		RestoreStep *step = list_nth(steps, i);

		if (step->subxact != subxact)
			continue;
		if (committed)
			add_milestones(step_in(parent, step->view), &step->reached);
		steps = list_delete_nth_cell(steps, i);
		pfree(step);
	}
}
