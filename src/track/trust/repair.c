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
 *
 * An inserts_only count cannot subtract.  Its backfill instead shuts writers
 * out for a moment, to take its snapshot and to delete what they have counted
 * up to that snapshot.
 */
#include "postgres.h"

#include "catalog/pg_inherits.h"
#include "miscadmin.h"
#include "storage/lmgr.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"

#include "monitor/monitor.h"
#include "support/arguments.h"
#include "support/progress.h"
#include "support/role.h"
#include "support/sql.h"
#include "table/buckets.h"
#include "table/merge.h"
#include "table/node.h"
#include "table/privileges.h"
#include "track/inserts_only/inserts_only.h"
#include "worker/upkeep.h"
#include "write/pending.h"
#include "write/write.h"

PG_FUNCTION_INFO_V1(sc_repair);

#define ROWS_BETWEEN_CLOCK_READS 1024

/* Takes the result of a scan of the source */
typedef struct RowCounter
{
	DestReceiver receiver;
	Tracker *tracker;
	const History *history; /* if set, the measures that it has are left out */
	bool watches_moves;		/* if so, tableoid and ctid follow the columns */
	bool only_compares;
	MemoryContext row_context;
	Progress progress;
	int64 rows;
} RowCounter;

static void
report_progress(const Tracker *tracker, Progress *progress, int64 done,
				const char *what)
{
	if (done % ROWS_BETWEEN_CLOCK_READS != 0)
		return;
	upkeep_give_way();
	if (progress_is_due(progress))
		ereport(NOTICE,
				errmsg("filling %s: %lld %s", qualified_name(tracker->table->view),
					   (long long) done, what));
}

static void
count_in_new_measures(Tracker *tracker, NullableDatum *delta, const void *arg)
{
	const CounterTable *table = tracker->table;
	const History *history = arg;

	for (int i = table->nkeys; i < table->ncolumns; i++)
		if (history->columns[i] >= 0)
			delta[i] = (NullableDatum){Int64GetDatum(0), !table->columns[i].notnull};
	collect(tracker->table, delta);
}

/* collect would refuse a subscriber's copy, of which write_differences writes nothing. */
static void
count_for_comparison(Tracker *tracker, NullableDatum *delta, const void *arg)
{
	check_key(tracker->table, delta);
	pending_add(tracker->table, delta);
}

static bool
receive_row(TupleTableSlot *slot, DestReceiver *receiver)
{
	RowCounter *counter = (RowCounter *) receiver;
	MemoryContext caller = MemoryContextSwitchTo(counter->row_context);
	int natts = slot->tts_tupleDescriptor->natts;
	NullableDatum columns[FUNC_MAX_ARGS];

	row_from_slot(slot, columns, natts);
	if (counter->history != NULL)
		for_each_delta(counter->tracker, columns, count_in_new_measures,
					   counter->history);
	else if (counter->only_compares)
		for_each_delta(counter->tracker, columns, count_for_comparison, NULL);
	else if (!counter->watches_moves ||
			 !take_row_in_transit(
				 counter->tracker, DatumGetObjectId(columns[natts - 2].value),
				 (ItemPointer) DatumGetPointer(columns[natts - 1].value)))
		(void) count_row(counter->tracker, columns, false);
	report_progress(counter->tracker, &counter->progress, ++counter->rows, "rows read");
	MemoryContextSwitchTo(caller);
	MemoryContextReset(counter->row_context);
	return true;
}

static void
start_receiving(DestReceiver *receiver, int operation, TupleDesc tupdesc)
{
	const Tracker *tracker = ((RowCounter *) receiver)->tracker;

	for (int i = 0; i < list_length(tracker->query.columns); i++)
		if (TupleDescAttr(tupdesc, i)->atttypid != source_column_type(tracker, i))
			report_redefined(tracker->table);
}

static void
stop_receiving(DestReceiver *receiver)
{
}

static char *
source_scan_sql(const Tracker *tracker, Oid relid, bool with_places)
{
	StringInfoData columns;
	ListCell *cell;

	initStringInfo(&columns);
	foreach(cell, tracker->query.columns)
	{
		appendStringInfo(&columns, "%st.%s", columns.len > 0 ? ", " : "",
						 source_column_sql(tracker->parts.source, lfirst_int(cell)));
		if (lfirst_int(cell) == InvalidAttrNumber)
			appendStringInfo(&columns, "::%s", qualified_name(tracker->parts.source));
	}
	if (with_places)
		appendStringInfo(&columns, "%st.tableoid, t.ctid", columns.len > 0 ? ", " : "");
	return psprintf("SELECT %s FROM %s t", columns.data, qualified_name(relid));
}

/* Counts what the active snapshot sees in the source, or a partition, reading as this role. */
static void
count_existing_rows(Tracker *tracker, Oid relid, Oid role, const History *history)
{
	RowCounter counter = {
		.receiver = {receive_row, start_receiving, stop_receiving, stop_receiving,
					 DestTuplestore},
		.tracker = tracker,
		.history = history,
		.only_compares =
			!tracker->parts.inserts_only && is_copy_of_publisher(tracker->table->relid),
		.watches_moves = relid != tracker->parts.source && has_rows_in_transit(),
		.row_context = AllocSetContextCreate(
			CurrentMemoryContext, "sharded_counter source row", ALLOCSET_SMALL_SIZES)};
	SavedRole saved;

	check_row_security(relid, role);
	progress_start(&counter.progress);
	become_owner(role, true, &saved);
	pin_count_settings(tracker->settings);
	/* Not in parallel: the planner cannot see the functions that the receiver runs. */
	spi_read_into(source_scan_sql(tracker, relid, counter.watches_moves), 0,
				  &counter.receiver);
	restore_role(&saved);
	MemoryContextDelete(counter.row_context);
}

static void
subtract_stored_counts(Tracker *tracker, MemoryContext row_context)
{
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

/* Writes the pending deltas that are not zero, drops the rest, and returns how many. */
static int64
write_differences(Tracker *tracker, MemoryContext row_context)
{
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
	progress_start(&progress);
	writer = writer_begin(table, WRITE_EARLY, GetUserId());
	scan = pending_scan_begin(store, NULL, NULL, ForwardScanDirection);
	while ((delta = pending_scan_next(scan)) != NULL)
	{
		MemoryContext caller = MemoryContextSwitchTo(row_context);

		/* A group that has expired from a history must not come back in new measures. */
		if (tracker->parts.inserts_only ? !row_is_hidden(table, delta)
										: !row_is_zero(table, delta))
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
	return written;
}

void
refuse_for_inserts_only(Oid view, const char *verb)
{
	ereport(
		ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
		errmsg("cannot %s \"%s\", which counts inserts only", verb, get_rel_name(view)),
		errdetail("It remembers rows that its table may no longer have."),
		errhint(
			"To count the present rows only, remove it with sc_untrack() and track again."));
}

/* For rows that nobody else can be writing, and that are not yet counted */
void
count_latest_rows(Tracker *tracker, Oid relid, Oid role)
{
	push_fresh_snapshot();
	count_existing_rows(tracker, relid, role, NULL);
	PopActiveSnapshot();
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

/* Leaves an active snapshot in which an inserts_only count has counted nothing. */
static void
start_afresh(Tracker *tracker)
{
	Oid buckets = tracker->table->relid;
	const char *state;
	ListCell *cell;

	push_fresh_snapshot();
	state = current_state(&tracker->parts);
	PopActiveSnapshot();
	if (state == NULL || strcmp(state, STATE_BACKFILLING) != 0)
		refuse_for_inserts_only(tracker->table->view, "repair");

	/* ATTACH PARTITION counts its own rows, which we must not see as well. */
	foreach(cell, find_all_inheritors(tracker->parts.source, NoLock, NULL))
		if (get_rel_relkind(lfirst_oid(cell)) == RELKIND_PARTITIONED_TABLE)
			lock_relation_until_end(lfirst_oid(cell), ShareUpdateExclusiveLock);

	LockRelationOid(buckets, ShareLock);
	push_fresh_snapshot();
	run_as_owner(tracker, psprintf("DELETE FROM %s", qualified_name(buckets)));
	UnlockRelationOid(buckets, ShareLock);
}

/*
 * Returns the number of groups corrected.  The caller keeps out other repairs.  A
 * history is for the first filling of an inserts_only count.
 */
int64
recount(Tracker *tracker, const History *history)
{
	MemoryContext row_context = AllocSetContextCreate(
		CurrentMemoryContext, "sharded_counter repair", ALLOCSET_SMALL_SIZES);
	int64 corrected;

	/* The pending store is about to hold the difference, and nothing else. */
	flush_table(tracker->table->relid);
	Assert(pending_store(tracker->table, NULL) == NULL);
	if (tracker->parts.inserts_only)
		start_afresh(tracker);
	else
	{
		push_fresh_snapshot();
		refuse_pending_detach(tracker);
		subtract_stored_counts(tracker, row_context);
	}
	if (history != NULL)
		carry_history(history, tracker);
	if (history == NULL || !history->is_whole)
		count_existing_rows(tracker, tracker->parts.source, tracker->table->owner,
							history);
	corrected = write_differences(tracker, row_context);
	run_as_owner(tracker,
				 psprintf("DELETE FROM %s", qualified_name(tracker->parts.state)));
	PopActiveSnapshot();
	MemoryContextDelete(row_context);
	return corrected;
}

/* The same, with the locks and the checks */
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
	if (!parts.inserts_only)
	{
		follow_unseen_partitions(tracker);
		restore_triggers(tracker);
	}
	return recount(tracker, history);
}

Datum
sc_repair(PG_FUNCTION_ARGS)
{
	Oid view = DatumGetObjectId(required_argument(fcinfo, 0, "counters").value);

	check_can_write("sc_repair()");
	check_owner(view);
	PG_RETURN_INT64(repair(view, NULL));
}
