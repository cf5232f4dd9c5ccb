/*
 * scan.c
 *		Reading the rows that a table has already.
 */
#include "postgres.h"

#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"

#include "support/role.h"
#include "support/sql.h"
#include "table/table.h"
#include "track/capture/capture.h"
#include "worker/upkeep.h"

#define ROWS_BETWEEN_CLOCK_READS 1024

typedef struct RowReceiver
{
	DestReceiver receiver;
	const CounterTable *table;
	List *types;
	RowVisitor visit;
	void *arg;
	MemoryContext row_context;
} RowReceiver;

typedef struct SourceScan
{
	Tracker *tracker;
	RowScreen *screen; /* if set, tableoid and ctid follow the columns */
	DeltaConsumer consume;
	const void *arg;
	Progress progress;
	int64 rows;
} SourceScan;

/* For each step of a long job.  The upkeep worker may give the job up here. */
void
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

static bool
receive_row(TupleTableSlot *slot, DestReceiver *dest)
{
	const RowReceiver *receiver = (RowReceiver *) dest;
	MemoryContext caller = MemoryContextSwitchTo(receiver->row_context);
	int natts = slot->tts_tupleDescriptor->natts;
	NullableDatum *row = palloc(natts * sizeof(NullableDatum));

	row_from_slot(slot, row, natts);
	receiver->visit(row, receiver->arg);
	MemoryContextSwitchTo(caller);
	MemoryContextReset(receiver->row_context);
	return true;
}

/* The rows are passed on as raw datums. */
static void
check_types(DestReceiver *dest, int operation, TupleDesc tupdesc)
{
	const RowReceiver *receiver = (RowReceiver *) dest;

	for (int i = 0; i < list_length(receiver->types); i++)
		if (TupleDescAttr(tupdesc, i)->atttypid != list_nth_oid(receiver->types, i))
			report_redefined(receiver->table);
}

static void
stop_receiving(DestReceiver *receiver)
{
}

/*
 * Runs a query for this count, in the active snapshot, whose first columns must have these
 * types.  Not in parallel: the planner cannot see the functions that the visitor runs.
 */
void
for_each_row(const CounterTable *table, const char *sql, List *types, RowVisitor visit,
			 void *arg)
{
	RowReceiver receiver = {
		{receive_row, check_types, stop_receiving, stop_receiving, DestTuplestore},
		table,
		types,
		visit,
		arg,
		AllocSetContextCreate(CurrentMemoryContext, "sharded_counter row",
							  ALLOCSET_SMALL_SIZES)};

	spi_read_into(sql, 0, &receiver.receiver);
	MemoryContextDelete(receiver.row_context);
}

static void
visit_source_row(NullableDatum *columns, void *arg)
{
	SourceScan *scan = arg;
	const NullableDatum *place = columns + list_length(scan->tracker->query.columns);

	if (scan->screen == NULL ||
		scan->screen->admits(scan->screen, DatumGetObjectId(place[0].value),
							 (ItemPointer) DatumGetPointer(place[1].value)))
		for_each_delta(scan->tracker, columns, scan->consume, scan->arg);
	report_progress(scan->tracker, &scan->progress, ++scan->rows, "rows read");
}

/* Selects the query's columns, and if asked tableoid and ctid. */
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

/* The caller has switched to the role that reads. */
static void
scan_rows(SourceScan scan, Oid relid)
{
	const Tracker *tracker = scan.tracker;
	List *types = NIL;

	Assert(is_within_source(relid, tracker->parts.source));
	for (int i = 0; i < list_length(tracker->query.columns); i++)
		types = lappend_oid(types, source_column_type(tracker, i));
	progress_start(&scan.progress);
	pin_count_settings(tracker->settings);
	for_each_row(tracker->table, source_scan_sql(tracker, relid, scan.screen != NULL),
				 types, visit_source_row, &scan);
}

/*
 * Hands over the deltas of the rows that the active snapshot sees in the source, or a
 * partition, reading as this role.  The screen may be NULL.
 */
void
scan_source(Tracker *tracker, Oid relid, Oid role, RowScreen *screen,
			DeltaConsumer consume, const void *arg)
{
	SavedRole saved;

	check_row_security(relid, role);
	become_owner(role, true, &saved);
	scan_rows((SourceScan){tracker, screen, consume, arg}, relid);
	restore_role(&saved);
}

/*
 * The same for all the present rows of a leaf that we have to ourselves.  Only its own owner
 * is likely to have rights to it.  False if even that one has not.
 */
bool
scan_leaf(Tracker *tracker, Oid leaf, DeltaConsumer consume)
{
	Oid owner = owner_of(leaf);
	SavedRole saved;

	Assert(is_locked_in(leaf, AccessExclusiveLock));
	if (pg_class_aclcheck(leaf, owner, ACL_SELECT) != ACLCHECK_OK ||
		schema_aclcheck(get_rel_namespace(leaf), owner, ACL_USAGE) != ACLCHECK_OK ||
		(list_member_int(tracker->query.columns, InvalidAttrNumber) &&
		 schema_aclcheck(get_rel_namespace(tracker->parts.source), owner, ACL_USAGE) !=
			 ACLCHECK_OK))
		return false;
	push_fresh_snapshot();
	become_owner_of_rows(owner, &saved);
	scan_rows((SourceScan){tracker, NULL, consume}, leaf);
	restore_role(&saved);
	PopActiveSnapshot();
	return true;
}

/* For rows that nobody else can be writing, and that are not yet counted */
void
count_latest_rows(Tracker *tracker, Oid relid, Oid role)
{
	push_fresh_snapshot();
	scan_source(tracker, relid, role, NULL, add_delta, NULL);
	PopActiveSnapshot();
}
