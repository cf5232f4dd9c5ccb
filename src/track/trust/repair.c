/*
 * repair.c
 *		Backfill and repair, which are one operation.
 *
 * A writer's rows and its increments commit together, so the difference
 * between the source and the counts is the same in every snapshot.  We work it
 * out in one, and add it like any increment.  Writers carry on meanwhile.
 *
 * Locking rules: ShareUpdateExclusiveLock on the view, held until commit, keeps
 * two repairs from adding the same difference, so the snapshot is taken after
 * it, at every isolation level.  The lock on the source holds off TRUNCATE.
 */
#include "postgres.h"

#include "catalog/pg_inherits.h"
#include "miscadmin.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"

#include "monitor/monitor.h"
#include "support/arguments.h"
#include "support/progress.h"
#include "table/bounds.h"
#include "table/buckets.h"
#include "table/merge.h"
#include "table/node.h"
#include "table/privileges.h"
#include "track/trust/trust.h"
#include "write/pending.h"
#include "write/write.h"

PG_FUNCTION_INFO_V1(sc_repair);

const CompoundCounts *compound_counts;

/* collect would refuse a subscriber's copy, of which write_differences writes nothing. */
static void
count_for_comparison(Tracker *tracker, NullableDatum *delta, const void *arg)
{
	check_key(tracker->table, delta);
	pending_add(tracker->table, delta);
}

/* From the pending deltas, as the active snapshot sees them */
static void
subtract_stored_counts(Tracker *tracker)
{
	MemoryContext row_context = AllocSetContextCreate(
		CurrentMemoryContext, "sharded_counter repair", ALLOCSET_SMALL_SIZES);
	CounterTable *table = tracker->table;
	NullableDatum *row = row_alloc(table);
	BucketScan scan;
	Progress progress;
	int64 rows = 0;

	progress_start(&progress);
	bucket_scan_begin(&scan, table, GetActiveSnapshot(), SCAN_TABLE);
	bucket_scan_seek(&scan, NULL, 0);
	while (bucket_scan_next(&scan))
	{
		MemoryContext caller = MemoryContextSwitchTo(row_context);

		(void) read_stored_row(table, scan.slot, row);
		negate_row(tracker, row);
		pending_add(table, row);
		report_progress(tracker, &progress, ++rows, "counts read");
		MemoryContextSwitchTo(caller);
		MemoryContextReset(row_context);
	}
	bucket_scan_end(&scan);
	MemoryContextDelete(row_context);
}

static void
refuse_correcting_copy(Oid view)
{
	ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
			errmsg("cannot correct \"%s\", which is a copy of its publisher's count",
				   get_rel_name(view)),
			errhint("Repair it on the publisher, or to keep it here instead, run: %s;",
					call_sql("CALL", "sc_retrack", view)));
}

/* Writes the pending deltas but for those that the test picks, and returns how many. */
int64
write_differences(Tracker *tracker,
				  bool (*is_needless)(const CounterTable *, const NullableDatum *))
{
	MemoryContext row_context;
	CounterTable *table = tracker->table;
	PendingStore *store = pending_store(table, NULL);
	NullableDatum *delta;
	PendingScan *scan;
	Writer *writer;
	Progress progress;
	int64 compared = 0;
	int64 written = 0;

	if (store == NULL)
		return 0;
	row_context = AllocSetContextCreate(CurrentMemoryContext, "sharded_counter repair",
										ALLOCSET_SMALL_SIZES);
	progress_start(&progress);
	writer = writer_begin(table, WRITE_EARLY, GetUserId());
	scan = pending_scan_begin(store, NULL, NULL, ForwardScanDirection);
	while ((delta = pending_scan_next(scan)) != NULL)
	{
		MemoryContext caller = MemoryContextSwitchTo(row_context);

		if (!is_needless(table, delta))
		{
			if (written == 0 && is_copy_of_publisher(table->relid))
				refuse_correcting_copy(table->view);
			writer_add(writer, delta);
			written++;
		}
		report_progress(tracker, &progress, ++compared, "groups done");
		MemoryContextSwitchTo(caller);
		MemoryContextReset(row_context);
	}
	pending_scan_end(scan);
	writer_end(writer);
	pending_discard(table->relid);
	MemoryContextDelete(row_context);
	return written;
}

/* For what only a count that can be recounted can do */
void
refuse_for_history(Oid view, const char *verb)
{
	ereport(
		ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
		errmsg("cannot %s \"%s\", which counts inserts only", verb, get_rel_name(view)),
		errdetail("It remembers rows that its table may no longer have."),
		errhint(
			"To count the present rows only, remove it with sc_untrack() and track again."));
}

/*
 * Older transactions can still write to such a partition, and be counted.  One
 * that begins to leave after our snapshot leaves a state that we do not delete.
 */
static void
refuse_pending_detach(const Tracker *tracker)
{
	ListCell *cell;

	foreach(cell, find_all_inheritors(tracker->parts.source, NoLock, NULL))
	{
		bool pending = false;

		(void) find_inheritance_children_extended(lfirst_oid(cell), true, NoLock,
												  &pending, NULL);
		if (pending)
			ereport(
				ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				errmsg("cannot count table \"%s\" while a partition is being detached",
					   get_rel_name(lfirst_oid(cell))),
				errhint("Wait, or use ALTER TABLE ... DETACH PARTITION ... FINALIZE."));
	}
}

static bool
is_no_difference(const CounterTable *table, const NullableDatum *difference)
{
	return row_is_zero(table, difference) && bounds_are_level(table, difference);
}

/*
 * Returns the number of groups corrected.  The caller keeps out other repairs.  If wanted,
 * *had_state says whether the count was stale or unverified until now.
 */
int64
recount(Tracker *tracker, bool *had_state)
{
	CounterTable *table = tracker->table;
	int64 corrected = 0;

	Assert(can_recount(&tracker->parts));
	write_stale_states();

	/* The pending store is about to hold the difference, and nothing else. */
	flush_table(table->relid);
	Assert(pending_store(table, NULL) == NULL);
	lock_partitioning(table->view, ShareLock);
	push_fresh_snapshot();
	if (had_state != NULL)
		*had_state = state_lasts(&tracker->parts) || is_unverified(&tracker->parts);
	refuse_pending_detach(tracker);
	subtract_stored_counts(tracker);
	scan_source(tracker, tracker->parts.source, table->owner, NULL,
				is_copy_of_publisher(table->relid) ? count_for_comparison : add_delta,
				NULL);

	/* A base's differences are about to be filed, and need not be stored twice. */
	if (!OidIsValid(table->whole) || is_within_subscription(table->relid))
		corrected = write_differences(tracker, is_no_difference);
	delete_visible_rows(tracker->parts.state);
	PopActiveSnapshot();
	return corrected;
}

/* The ordinary kind's way to fill a count */
int64
restore_and_recount(Tracker *tracker, const History *history)
{
	Assert(is_locked_in(tracker->table->view, ShareUpdateExclusiveLock));
	Assert(history == NULL);
	follow_unseen_partitions(tracker);
	restore_triggers(tracker);
	return recount(tracker, NULL);
}

/* Locks and checks a count, and has its kind fill it.  Returns the number of groups written. */
int64
repair(Oid view, const History *history)
{
	TrackedParts parts = lock_for_refill(view);
	Tracker *tracker = tracker_open(view, RowExclusiveLock);

	check_source(parts.source, tracker->table->owner);
	check_virtual_columns(tracker, parts.source);
	if (stray_trigger(tracker) != NULL)
		report_altered_parts(view);
	write_stale_states();
	return kind_of_count(&parts)->fill(tracker, history);
}

/* sc_repair(counters regclass) returns bigint */
Datum
sc_repair(PG_FUNCTION_ARGS)
{
	Oid view = DatumGetObjectId(required_argument(fcinfo, 0, "counters").value);

	check_can_write("sc_repair()");
	check_owner(view);
	refuse_hidden_part(view);
	PG_RETURN_INT64(compound_counts->is_one(view) ? compound_counts->repair(view)
												  : repair(view, NULL));
}
