/*
 * changes.c
 *		Working out how a count differs from what is filed.
 *
 * A base's rows in FILED_BUCKET are its table as some snapshot once saw it.  Every stage,
 * and the count itself, stores its query over those rows.  The base's other rows and its
 * pending deltas are all that has changed since, and are passed up from stage to stage.
 *
 * Snapshot rules: a filing commits all its parts at once, and a writer's deltas commit with
 * its rows.  So any one snapshot gives the query's result, and every part is read in one.
 */
#include "postgres.h"

#include "access/xact.h"
#include "miscadmin.h"
#include "storage/predicate.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/rel.h"
#include "utils/snapmgr.h"

#include "join/keep/keep.h"
#include "table/merge.h"
#include "table/node.h"
#include "write/changes.h"

static bool reading_stale;

void
begin_unfiled_scan(BucketScan *scan, CounterTable *base, Snapshot snapshot)
{
	bucket_scan_begin(scan, base, snapshot, SCAN_TABLE);
	if (OidIsValid(base->unsettled_index) && base->settled_bucket == FILED_BUCKET)
		scan->index_oid = base->unsettled_index;
	bucket_scan_seek(scan, NULL, 0);
}

bool
next_unfiled_row(BucketScan *scan, NullableDatum *row)
{
	while (bucket_scan_next(scan))
		if (read_stored_row(scan->table, scan->slot, row) != FILED_BUCKET)
			return true;
	return false;
}

/* The slot of the key's filed row, or NULL.  Call it in the scan's own memory context. */
TupleTableSlot *
find_filed_row(BucketScan *filed, const NullableDatum *key)
{
	bucket_scan_seek(filed, key, FILED_BUCKET);
	return bucket_scan_next(filed) ? filed->slot : NULL;
}

/* A group as it is with a delta.  It keeps the filed row's spelling of the key. */
NullableDatum *
with_filed_row(const CounterTable *table, TupleTableSlot *filed,
			   const NullableDatum *delta)
{
	NullableDatum *row = row_alloc(table);

	if (filed != NULL)
		(void) read_stored_row(table, filed, row);
	row_copy(table, row, filed != NULL ? row : delta, table->ncolumns);
	if (filed != NULL)
		row_merge(table, row, delta);
	return row;
}

static NullableDatum
column_of_row(const CounterTable *table, const NullableDatum *row, AttrNumber attnum)
{
	for (int i = 0; i < table->ncolumns; i++)
		if (table->columns[i].attnum == attnum)
			return row[i];
	report_redefined(table);
	pg_unreachable();
}

/* The caller's memory context is short-lived. */
static void
add_delta_of_base(Tracker *tracker, NullableDatum *delta, const void *arg)
{
	add_change(unconstify(void *, arg), delta);
}

/* A sharded table's pending delta is as good as one more of its buckets. */
static void
gather_source(Changes *changes, CounterTable *source, const PendingSnapshot *pending,
			  MemoryContext scratch)
{
	PendingStore *store = pending_store(source, pending);
	NullableDatum columns[FUNC_MAX_ARGS];
	NullableDatum *row;
	Tracker *tracker;
	PendingScan *scan;
	ListCell *cell;

	if (store == NULL)
		return;
	tracker = tracker_open(changes->table->view, AccessShareLock);
	scan = pending_scan_begin(store, pending, NULL, ForwardScanDirection);
	while ((row = pending_scan_next(scan)) != NULL)
	{
		MemoryContext caller = MemoryContextSwitchTo(scratch);

		foreach(cell, tracker->query.columns)
			columns[foreach_current_index(cell)] =
				column_of_row(source->root, row, lfirst_int(cell));
		for_each_delta(tracker, columns, add_delta_of_base, changes);
		MemoryContextSwitchTo(caller);
		MemoryContextReset(scratch);
	}
	pending_scan_end(scan);
}

static void
gather_row(Changes *changes, NullableDatum *delta, MemoryContext scratch)
{
	MemoryContext caller = MemoryContextSwitchTo(scratch);

	add_change(changes, delta);
	MemoryContextSwitchTo(caller);
	MemoryContextReset(scratch);
}

static void
gather_base(Changes *changes, Oid source, Snapshot snapshot,
			const PendingSnapshot *pending, MemoryContext scratch)
{
	CounterTable *base = changes->table;
	PendingStore *store = pending_store(base, pending);
	NullableDatum *row = row_alloc(base);
	BucketScan scan;
	ListCell *cell;

	begin_unfiled_scan(&scan, base, snapshot);

	/* A change to any key could reach any group. */
	PredicateLockRelation(scan.heap, snapshot);
	while (next_unfiled_row(&scan, row))
	{
		note_unsettled_key();
		serializable_note_read(base, row, snapshot);
		gather_row(changes, row, scratch);
	}
	bucket_scan_end(&scan);

	if (store != NULL)
	{
		PendingScan *own = scan_wanted(changes, store, pending);

		while ((row = pending_scan_next(own)) != NULL)
			gather_row(changes, row, scratch);
		pending_scan_end(own);
	}
	foreach(cell, ever_pending_tables())
		if (is_or_is_under(lfirst_oid(cell), source))
			gather_source(changes, table_get(lfirst_oid(cell)), pending, scratch);
}

/* As a row of the part's table, with the sign for its bucket */
static void
put_image(Tuplestorestate *images, const CounterTable *table, TupleDesc tupdesc,
		  const NullableDatum *row, int32 sign)
{
	Datum *values = palloc(tupdesc->natts * sizeof(Datum));
	bool *isnull = memset(palloc(tupdesc->natts), true, tupdesc->natts);

	for (int i = 0; i < table->ncolumns; i++)
	{
		values[table->columns[i].attnum - 1] = row[i].value;
		isnull[table->columns[i].attnum - 1] = row[i].isnull;
	}
	values[table->bucket.attnum - 1] = Int32GetDatum(sign);
	isnull[table->bucket.attnum - 1] = false;
	tuplestore_putvalues(images, tupdesc, values, isnull);
}

static void
make_images(Changes *changes, Snapshot snapshot, MemoryContext scratch)
{
	CounterTable *table = changes->table;
	PendingStore *store = pending_store(table, changes->deltas);
	PendingScan *deltas = pending_scan_begin(store, NULL, NULL, ForwardScanDirection);
	NullableDatum *stored = row_alloc(table);
	NullableDatum *delta;
	BucketScan filed;

	changes->replaced = tuplestore_begin_heap(false, false, work_mem);
	changes->present = tuplestore_begin_heap(false, false, work_mem);
	changes->places = MemoryContextAllocHuge(
		CurrentMemoryContext, pending_count(store) * sizeof(ItemPointerData));
	bucket_scan_begin(&filed, table, snapshot, SCAN_BUCKET);
	while ((delta = pending_scan_next(deltas)) != NULL)
	{
		TupleDesc tupdesc = RelationGetDescr(filed.heap);
		TupleTableSlot *slot = find_filed_row(&filed, delta);
		MemoryContext caller = MemoryContextSwitchTo(scratch);

		CHECK_FOR_INTERRUPTS();
		MemoryContextReset(scratch);
		if (!row_is_zero(table, delta))
		{
			NullableDatum *row = with_filed_row(table, slot, delta);

			if (slot != NULL)
			{
				(void) read_stored_row(table, slot, stored);
				put_image(changes->replaced, table, tupdesc, stored, -1);
				changes->places[changes->nplaces++] = slot->tts_tid;
			}
			if (!row_is_hidden(table, row))
				put_image(changes->present, table, tupdesc, row, 1);
		}
		MemoryContextSwitchTo(caller);
	}
	bucket_scan_end(&filed);
	pending_scan_end(deltas);
	qsort(changes->places, changes->nplaces, sizeof(ItemPointerData), compare_places);
}

static bool
has_changed_input(const Evaluation *evaluation, const ChainPart *stage)
{
	ListCell *cell;

	foreach(cell, stage->inputs)
	{
		const Changes *input = &evaluation->changes[lfirst_int(cell)];

		if (input->deltas != NULL &&
			(input->nplaces > 0 || tuplestore_tuple_count(input->present) > 0))
			return true;
	}
	return false;
}

/*
 * Of all parts but the count itself, whose deltas are left to the caller.  It lasts as long
 * as the current memory context.  The snapshot is the active one.
 */
Evaluation *
evaluate_changes(CounterTable *count, Snapshot snapshot, const PendingSnapshot *pending,
				 WantedKey wanted, LOCKMODE lockmode)
{
	Chain *chain = chain_of(count);
	Evaluation *evaluation = palloc(sizeof(Evaluation));
	MemoryContext scratch = AllocSetContextCreate(
		CurrentMemoryContext, "sharded_counter change", ALLOCSET_SMALL_SIZES);
	ListCell *cell;

	*evaluation = (Evaluation){count, chain, snapshot,
							   palloc0(list_length(chain->parts) * sizeof(Changes))};
	choose_wanted_columns(evaluation, wanted);
	foreach(cell, chain->parts)
	{
		ChainPart *part = lfirst(cell);
		Changes *changes = &evaluation->changes[foreach_current_index(cell)];

		if (!part->is_base && !has_changed_input(evaluation, part))
			continue;
		changes->table = open_part(count, part->view, lockmode);
		changes->context = CurrentMemoryContext;
		prepare_wanted(changes, count, wanted);
		if (part->is_base)
			gather_base(changes, part->base.source, snapshot, pending, scratch);
		else
			run_stage(evaluation, part, changes);
		if (changes->deltas != NULL && part->view != count->view)
			make_images(changes, snapshot, scratch);
	}
	MemoryContextDelete(scratch);
	return evaluation;
}

/* The deltas stay. */
void
end_evaluation(Evaluation *evaluation)
{
	for (int i = 0; i < list_length(evaluation->chain->parts); i++)
		if (evaluation->changes[i].present != NULL)
		{
			tuplestore_end(evaluation->changes[i].replaced);
			tuplestore_end(evaluation->changes[i].present);
			pfree(evaluation->changes[i].places);
		}
}

/* The stages would otherwise be filed from other rows than the bases have. */
static void
refuse_partial_copy(const CounterTable *count, const Chain *chain)
{
	bool is_copy = is_within_subscription(count->relid);
	ListCell *cell;

	foreach(cell, chain->parts)
	{
		Oid table =
			open_part(count, ((ChainPart *) lfirst(cell))->view, AccessShareLock)
				->relid;

		if (is_within_subscription(table) != is_copy || is_being_copied(table))
			ereport(
				ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				errmsg("tracked count \"%s\" is only partly copied from its publisher",
					   get_rel_name(count->view)),
				errhint("Subscribe to all its tables or to none, and wait until "
						"pg_subscription_rel shows them as ready."));
	}
}

static void
require_whole(CounterTable *count)
{
	const Chain *chain = chain_of(count);
	ListCell *cell;

	foreach(cell, chain->parts)
		if (((ChainPart *) lfirst(cell))->is_base)
			require_ready(&((ChainPart *) lfirst(cell))->base);
	if (database_has_subscriptions())
		refuse_partial_copy(count, chain);
}

/* The kind's unfiled_deltas */
const PendingSnapshot *
unfiled_deltas(CounterTable *count, Snapshot snapshot, const PendingSnapshot *pending,
			   WantedKey wanted)
{
	Evaluation *evaluation;

	PushActiveSnapshot(snapshot);
	if (!reading_stale)
		require_whole(count);
	evaluation = evaluate_changes(count, snapshot, pending, wanted, AccessShareLock);
	end_evaluation(evaluation);
	PopActiveSnapshot();
	return evaluation->changes[list_length(evaluation->chain->parts) - 1].deltas;
}

/* For sc_verify */
void
read_even_if_stale(void (*read)(void *arg), void *arg)
{
	bool was_reading_stale = reading_stale;

	reading_stale = true;
	PG_TRY();
	{
		read(arg);
	}
	PG_FINALLY();
	{
		reading_stale = was_reading_stale;
	}
	PG_END_TRY();
}
