/*
 * totals_scan.c
 *		Reading a counter through an index on totals, or in another index's order.
 *
 * Every key comes from exactly one of two streams:
 *
 * 	- A key that has a row outside the settled bucket, a pending delta, or two rows in it
 * 	  (doubled.c), is "changed".  The merge node folds those as usual, with their settled rows
 * 	  from here.  All are read first, and sorted if the order matters.
 * 	- Any other key's settled row is its value, and comes from the index.  A row
 * 	  from there is dropped if its key is changed.
 *
 * So a query costs the rows that it reads from the index, plus the changed keys.
 *
 * An ordinary index on key columns is read in the same way, to keep its order.  It has
 * every row of a key, so only a pending delta makes a key changed.  Any other key is
 * folded where the index has its first row.
 *
 * Snapshot rules: both streams, and the test that tells them apart, use the merge
 * node's one snapshot of the rows and one of the deltas.  The stream of changed
 * keys leaves out some whose key fails the query's conditions.  Their settled rows
 * may then pass for values here, but fail the same conditions afterwards.
 *
 * A function's query can outlive the subtransaction that it started in, and
 * rolling that back may move a key from one stream to the other.  Such a scan
 * lists the keys that it returns.  After the rollback it starts again, and passes
 * over those, and over any key that now sorts before the place that it had reached.
 *
 * At SERIALIZABLE the scan of the unsettled keys' index locks all of it, and so
 * conflicts with any write outside the settled bucket.  A write inside it meets
 * the locks on the index on totals, or on a key that we have read.
 */
#include "postgres.h"

#include "access/xact.h"
#include "executor/executor.h"
#include "miscadmin.h"
#include "nodes/nodeFuncs.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/tuplesort.h"

#include "read/merge_scan.h"
#include "table/buckets.h"
#include "table/keys.h"
#include "table/kind.h"
#include "write/changes.h"

/* A row here is followed by the values that it sorts by. */
typedef struct TotalsScan
{
	MergeScanState *merge;
	CounterTable *table;
	PlanState *index_scan;
	bool has_all_rows; /* the index is an ordinary one */
	int32 settled_bucket;
	BucketScan indexed_rows;   /* those of one key that the index covers */
	BucketScan unsettled_rows; /* unless it has all rows */
	NullableDatum *stored_row;

	/* For a scan that a rollback could undo something for; changes is NULL otherwise. */
	const ChangeWatch *changes;
	ReturnedKeys *returned;
	MemoryContext place_context;
	NullableDatum *place; /* the last row returned, if the order matters */
	bool has_restarted;

	bool may_be_doubled;
	BucketScan own_rows; /* only then */

	int nsorted; /* 0 if the order does not matter */
	List *sort_values;
	SortSupport order;
	TupleTableSlot *unsorted;
	TupleTableSlot *sorted;

	/* These last until the scan is rewound. */
	bool started;
	bool any_changed;
	bool doubled_left;
	Tuplesortstate *sort;
	Stream changed;
	Stream settled;
} TotalsScan;

static List *
plan_item(const TotalsScan *scan, TotalsPlanItem item)
{
	return list_nth(merge_plan_item(&scan->merge->base, MERGE_PLAN_TOTALS), item);
}

static void
prepare_order(TotalsScan *scan)
{
	PlanState *node = &scan->merge->base.ss.ps;

	scan->sort_values = ExecInitExprList(
		merge_plan_expressions(&scan->merge->base, MERGE_SORT_VALUES), node);
	scan->order = palloc0(scan->nsorted * sizeof(SortSupportData));
	for (int i = 0; i < scan->nsorted; i++)
	{
		scan->order[i].ssup_cxt = CurrentMemoryContext;
		scan->order[i].ssup_collation =
			list_nth_oid(plan_item(scan, TOTALS_COLLATIONS), i);
		scan->order[i].ssup_nulls_first =
			list_nth_int(plan_item(scan, TOTALS_NULLS_FIRST), i);
		PrepareSortSupportFromOrderingOp(
			list_nth_oid(plan_item(scan, TOTALS_OPERATORS), i), &scan->order[i]);
	}
}

TotalsScan *
totals_scan_begin(MergeScanState *merge)
{
	TotalsScan *scan = palloc0(sizeof(TotalsScan));
	CounterTable *table = merge->table;
	Size row_size;

	scan->merge = merge;
	scan->table = table;
	scan->index_scan = llast(merge->base.custom_ps);
	scan->has_all_rows = merge->stored_input == NULL;
	scan->settled_bucket = intVal(plan_item(scan, TOTALS_SETTLED_BUCKET));
	scan->stored_row = row_alloc(table);
	/* A recheck sees nothing that has changed since its query began. */
	if (merge->base.ss.ps.state->es_epq_active == NULL)
		scan->changes = watch_changes(table, merge->deltas_snapshot != NULL);
	if (scan->changes != NULL)
	{
		scan->returned = returned_keys_begin(table, merge->base.ss.ps.state);
		scan->place_context = AllocSetContextCreate(
			CurrentMemoryContext, "sharded_counter totals place", ALLOCSET_SMALL_SIZES);
	}

	bucket_scan_begin(&scan->indexed_rows, table, merge->rows_snapshot,
					  scan->has_all_rows ? SCAN_KEY : SCAN_BUCKET);
	if (!scan->has_all_rows)
	{
		bucket_scan_begin(&scan->unsettled_rows, table, merge->rows_snapshot, SCAN_KEY);
		scan->unsettled_rows.index_oid =
			castNode(IndexScan, merge->stored_input->plan)->indexid;
		scan->may_be_doubled = may_have_doubled_rows(scan->indexed_rows.heap);
	}
	if (scan->may_be_doubled)
		bucket_scan_begin(&scan->own_rows, table, merge->rows_snapshot, SCAN_TABLE);

	scan->nsorted = list_length(plan_item(scan, TOTALS_OPERATORS));
	if (scan->nsorted > 0)
		prepare_order(scan);
	row_size = (table->ncolumns + scan->nsorted) * sizeof(NullableDatum);
	scan->changed.row = palloc(row_size);
	scan->settled.row = palloc(row_size);
	totals_scan_rewind(scan);
	return scan;
}

static void
rewind_streams(TotalsScan *scan)
{
	if (scan->sort != NULL)
	{
		ExecClearTuple(scan->sorted);
		tuplesort_end(scan->sort);
	}
	scan->sort = NULL;
	scan->started = scan->any_changed = false;
	scan->changed.used = scan->settled.used = true;
	if ((scan->doubled_left = scan->may_be_doubled))
		bucket_scan_seek(&scan->own_rows, NULL, 0);
}

void
totals_scan_rewind(TotalsScan *scan)
{
	rewind_streams(scan);
	if (scan->returned != NULL)
		returned_keys_clear(scan->returned);
	scan->place = NULL;
	scan->has_restarted = false;
}

void
totals_scan_end(TotalsScan *scan)
{
	rewind_streams(scan);
	if (scan->returned != NULL)
		returned_keys_end(scan->returned);
	bucket_scan_end(&scan->indexed_rows);
	if (!scan->has_all_rows)
		bucket_scan_end(&scan->unsettled_rows);
	if (scan->may_be_doubled)
		bucket_scan_end(&scan->own_rows);
}

static bool
finds_row(const TotalsScan *scan, BucketScan *rows, const NullableDatum *key)
{
	MemoryContext caller =
		MemoryContextSwitchTo(scan->merge->base.ss.ps.state->es_query_cxt);
	bool found;

	bucket_scan_seek(rows, key, scan->settled_bucket);
	found = bucket_scan_next(rows);
	MemoryContextSwitchTo(caller);
	return found;
}

/* Call when a row of the key has been found. */
static bool
finds_another_row(TotalsScan *scan)
{
	MemoryContext caller;
	bool found;

	if (!scan->may_be_doubled && !scan->has_all_rows)
		return false;
	caller = MemoryContextSwitchTo(scan->merge->base.ss.ps.state->es_query_cxt);
	found = bucket_scan_next(&scan->indexed_rows);
	MemoryContextSwitchTo(caller);
	return found;
}

static void
merge_found_rows(TotalsScan *scan)
{
	do
	{
		(void) read_stored_row(scan->table, scan->indexed_rows.slot, scan->stored_row);
		merge_row(scan->merge, scan->stored_row);
	} while (finds_another_row(scan));
}

/* The same keys are changed from one query to the next, so their places are worth keeping. */
static bool
finds_indexed_row(TotalsScan *scan, const NullableDatum *key)
{
	BucketScan *rows = &scan->indexed_rows;
	uint32 hash;

	if (scan->has_all_rows || scan->may_be_doubled || IsolationIsSerializable())
		return finds_row(scan, rows, key);
	hash = key_hash(scan->table, key);
	if (bucket_scan_revisit(rows, key, hash, scan->settled_bucket))
		return true;
	if (!finds_row(scan, rows, key))
		return false;
	remember_place(rows, hash, scan->settled_bucket);
	return true;
}

/* The merge node is about to fold a changed key, and lacks the rows that the index covers. */
void
totals_scan_add_rows(TotalsScan *scan, const NullableDatum *key)
{
	scan->any_changed = true;
	if (finds_indexed_row(scan, key))
		merge_found_rows(scan);
}

/* Has the merge node's stream of changed keys got it? */
static bool
is_changed(TotalsScan *scan, const NullableDatum *key)
{
	const PendingSnapshot *deltas = scan->merge->deltas_snapshot;

	return scan->any_changed &&
		   ((!scan->has_all_rows && finds_row(scan, &scan->unsettled_rows, key)) ||
			(deltas != NULL &&
			 pending_find_as_of(scan->table, key, deltas, NULL) != NULL));
}

static bool
is_doubled(TotalsScan *scan, const NullableDatum *key)
{
	return scan->may_be_doubled && finds_row(scan, &scan->indexed_rows, key) &&
		   finds_another_row(scan);
}

/* The merge node's keys, and then the doubled ones that it did not have */
static NullableDatum *
next_changed_key(TotalsScan *scan)
{
	MergeScanState *merge = scan->merge;
	NullableDatum *key = scan->settled.row;
	NullableDatum *row = next_merged_key(merge);

	while (
		row == NULL && scan->doubled_left &&
		(scan->doubled_left = next_own_row(&scan->own_rows, scan->settled_bucket, key)))
	{
		MemoryContext caller = MemoryContextSwitchTo(merge->row_context);

		begin_key(merge);
		if (is_doubled(scan, key) && !is_changed(scan, key))
		{
			totals_scan_add_rows(scan, key);
			row = finish_key(merge);
		}
		MemoryContextSwitchTo(caller);
	}
	return row;
}

/* Puts them after the row's columns. */
static void
evaluate_sort_values(const TotalsScan *scan, NullableDatum *row)
{
	NullableDatum *values = row + scan->table->ncolumns;
	ExprContext *econtext = scan->merge->base.ss.ps.ps_ExprContext;
	ListCell *cell;

	econtext->ecxt_scantuple = store_row(scan->merge, row);
	foreach(cell, scan->sort_values)
	{
		NullableDatum *value = &values[foreach_current_index(cell)];

		value->value =
			ExecEvalExprSwitchContext(lfirst(cell), econtext, &value->isnull);
	}
}

static void
make_sort_slots(TotalsScan *scan)
{
	EState *estate = scan->merge->base.ss.ps.state;
	int ncolumns = scan->table->ncolumns;
	TupleDesc tupdesc = CreateTemplateTupleDesc(ncolumns + scan->nsorted);

	for (int i = 0; i < tupdesc->natts; i++)
		TupleDescInitEntry(
			tupdesc, (AttrNumber) (i + 1), NULL,
			i < ncolumns ? scan->table->columns[i].type
						 : exprType((Node *) list_nth_node(ExprState, scan->sort_values,
														   i - ncolumns)
										->expr),
			-1, 0);
	scan->unsorted = ExecInitExtraTupleSlot(estate, tupdesc, &TTSOpsVirtual);
	scan->sorted = ExecInitExtraTupleSlot(estate, tupdesc, &TTSOpsMinimalTuple);
}

static void
begin_sort(TotalsScan *scan)
{
	AttrNumber columns[INDEX_MAX_KEYS];
	Oid operators[INDEX_MAX_KEYS];
	Oid collations[INDEX_MAX_KEYS];
	bool nulls_first[INDEX_MAX_KEYS];

	if (scan->unsorted == NULL)
		make_sort_slots(scan);
	for (int i = 0; i < scan->nsorted; i++)
	{
		columns[i] = (AttrNumber) (scan->table->ncolumns + i + 1);
		operators[i] = list_nth_oid(plan_item(scan, TOTALS_OPERATORS), i);
		collations[i] = scan->order[i].ssup_collation;
		nulls_first[i] = scan->order[i].ssup_nulls_first;
	}
	scan->sort = tuplesort_begin_heap(scan->unsorted->tts_tupleDescriptor,
									  scan->nsorted, columns, operators, collations,
									  nulls_first, work_mem, NULL, TUPLESORT_NONE);
}

static void
sort_changed_keys(TotalsScan *scan)
{
	int ncolumns = scan->table->ncolumns;
	NullableDatum *sortable = scan->changed.row;
	const NullableDatum *row;

	while ((row = next_changed_key(scan)) != NULL)
	{
		TupleTableSlot *slot;

		if (scan->sort == NULL)
			begin_sort(scan);
		memcpy(sortable, row, ncolumns * sizeof(NullableDatum));
		evaluate_sort_values(scan, sortable);

		slot = ExecClearTuple(scan->unsorted);
		for (int i = 0; i < ncolumns + scan->nsorted; i++)
		{
			slot->tts_values[i] = sortable[i].value;
			slot->tts_isnull[i] = sortable[i].isnull;
		}
		tuplesort_puttupleslot(scan->sort, ExecStoreVirtualTuple(slot));
		ResetExprContext(scan->merge->base.ss.ps.ps_ExprContext);
	}
	if (scan->sort != NULL)
		tuplesort_performsort(scan->sort);
}

/* For a row from an index on totals.  False unless it is its key's value. */
static bool
is_value_of_key(TotalsScan *scan, TupleTableSlot *slot, const NullableDatum *row)
{
	bool isnull;

	/* A bitmap scan returns whole pages, if it runs short of memory. */
	if (DatumGetInt32(slot_getattr(slot, scan->table->ncolumns + 1, &isnull)) !=
			scan->settled_bucket ||
		is_changed(scan, row) || is_doubled(scan, row))
		return false;
	serializable_note_read(scan->table, row,
						   scan->merge->base.ss.ps.state->es_snapshot);
	return !row_is_hidden(scan->table, row);
}

/* For a row from an ordinary index.  If it is its key's first, replaces it by their merge. */
static bool
becomes_value_of_key(TotalsScan *scan, NullableDatum *row)
{
	TupleTableSlot *indexed =
		castNode(IndexScanState, scan->index_scan)->ss.ss_ScanTupleSlot;
	const NullableDatum *merged;

	if (is_changed(scan, row) || !finds_row(scan, &scan->indexed_rows, row) ||
		!ItemPointerEquals(&scan->indexed_rows.slot->tts_tid, &indexed->tts_tid))
		return false;
	merge_found_rows(scan);
	serializable_note_read(scan->table, row,
						   scan->merge->base.ss.ps.state->es_snapshot);
	scan->merge->key_is_from_index = true;
	if ((merged = finish_key(scan->merge)) != NULL)
		memcpy(row, merged, scan->table->ncolumns * sizeof(NullableDatum));
	return merged != NULL;
}

/* Call when all changed keys have been read.  False if there are no more. */
static bool
read_settled_key(TotalsScan *scan, NullableDatum *row)
{
	TupleTableSlot *slot;
	bool found = false;

	while (!found && (slot = ExecProcNode(scan->index_scan), !TupIsNull(slot)))
	{
		MemoryContext caller = MemoryContextSwitchTo(scan->merge->row_context);

		begin_key(scan->merge);
		row_from_slot(slot, row, scan->table->ncolumns);
		found = scan->has_all_rows ? becomes_value_of_key(scan, row)
								   : is_value_of_key(scan, slot, row);
		MemoryContextSwitchTo(caller);
	}
	return found;
}

/* For two rows that are followed by their sort values */
static int
compare_sort_values(const TotalsScan *scan, const NullableDatum *a,
					const NullableDatum *b)
{
	a += scan->table->ncolumns;
	b += scan->table->ncolumns;
	for (int i = 0; i < scan->nsorted; i++)
	{
		int order = ApplySortComparator(a[i].value, a[i].isnull, b[i].value,
										b[i].isnull, &scan->order[i]);

		if (order != 0)
			return order;
	}
	return 0;
}

static bool
settled_key_is_first(const TotalsScan *scan)
{
	if (!scan->settled.has_row || !scan->changed.has_row)
		return scan->settled.has_row;
	evaluate_sort_values(scan, scan->settled.row);
	return compare_sort_values(scan, scan->settled.row, scan->changed.row) <= 0;
}

static NullableDatum *
next_in_order(TotalsScan *scan)
{
	Stream *first;

	if (!scan->started)
		sort_changed_keys(scan);
	scan->started = true;

	if (scan->changed.used)
	{
		scan->changed.has_row =
			scan->sort != NULL &&
			tuplesort_gettupleslot(scan->sort, true, false, scan->sorted, NULL);
		if (scan->changed.has_row)
			row_from_slot(scan->sorted, scan->changed.row,
						  scan->table->ncolumns + scan->nsorted);
	}
	if (scan->settled.used)
		scan->settled.has_row = read_settled_key(scan, scan->settled.row);
	scan->changed.used = scan->settled.used = false;

	first = settled_key_is_first(scan) ? &scan->settled : &scan->changed;
	first->used = first->has_row;
	return first->has_row ? first->row : NULL;
}

static NullableDatum *
next_of_both_streams(TotalsScan *scan)
{
	NullableDatum *row;

	if (scan->nsorted > 0)
		return next_in_order(scan);
	if ((row = next_changed_key(scan)) != NULL)
		return row;
	return read_settled_key(scan, scan->settled.row) ? scan->settled.row : NULL;
}

static void
start_again(TotalsScan *scan)
{
	MergeScanState *merge = scan->merge;
	MemoryContext caller = MemoryContextSwitchTo(merge->base.ss.ps.state->es_query_cxt);

	returned_keys_index(scan->returned);
	rewind_inputs(merge);
	rewind_streams(scan);
	scan->has_restarted = true;
	scan->changes = watch_changes(scan->table, merge->deltas_snapshot != NULL);
	MemoryContextSwitchTo(caller);
}

/* For a scan that has started again */
static bool
is_behind_us(const TotalsScan *scan, NullableDatum *row)
{
	if (returned_keys_hold(scan->returned, row))
		return true;
	if (scan->place == NULL)
		return false;
	evaluate_sort_values(scan, scan->place);
	evaluate_sort_values(scan, row);
	return compare_sort_values(scan, row, scan->place) < 0;
}

static void
note_returned(TotalsScan *scan, const NullableDatum *row)
{
	int ncolumns = scan->table->ncolumns;
	MemoryContext caller = MemoryContextSwitchTo(scan->place_context);

	MemoryContextReset(scan->place_context);
	returned_keys_add(scan->returned, row);
	if (scan->nsorted > 0)
	{
		scan->place = palloc((ncolumns + scan->nsorted) * sizeof(NullableDatum));
		row_copy(scan->table, scan->place, row, ncolumns);
	}
	MemoryContextSwitchTo(caller);
}

/* The next key's row, valid until the next call, or NULL */
NullableDatum *
totals_scan_next(TotalsScan *scan)
{
	NullableDatum *row;

	if (unlikely(scan->changes != NULL) && scan->changes->undone)
		start_again(scan);
	do
		row = next_of_both_streams(scan);
	while (unlikely(scan->has_restarted) && row != NULL && is_behind_us(scan, row));
	if (unlikely(scan->changes != NULL) && row != NULL)
		note_returned(scan, row);
	return row;
}
