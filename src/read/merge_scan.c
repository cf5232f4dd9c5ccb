/*
 * merge_scan.c
 *		The executor node that turns bucket rows into one row a key.
 *
 * It joins two streams in key order: the stored rows from the plan below, and
 * this transaction's pending deltas.
 *
 * Snapshot rules: stored rows are those of the query's snapshot, and deltas
 * are those that were pending when the query started.  So a cursor is stable,
 * and a statement never reads what it adds itself.
 *
 * A query in a STABLE function starts later than its snapshot.  If the statement
 * has changed the counter in between, the rows are read afresh; see changes.c.
 */
#include "postgres.h"

#include "executor/executor.h"
#include "miscadmin.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/rel.h"
#include "utils/snapmgr.h"
#include "utils/tuplestore.h"
#include "utils/typcache.h"

#include "citus/citus.h"
#include "read/read.h"
#include "table/buckets.h"
#include "table/merge.h"
#include "write/pending.h"

/* Rows in key order, read one ahead */
typedef struct Stream
{
	NullableDatum *row;
	bool has_row;
	bool used; /* the row was merged, or there has been none yet */
} Stream;

typedef struct MergeScanState
{
	CustomScanState base;
	CounterTable *table;
	bool backward;
	List *unused;
	Fold fold;
	MemoryContext row_context;
	Stream stored;
	Stream pending;
	Snapshot rows_snapshot; /* what the plan below runs under */

	/* Set only if there are pending deltas */
	PendingSnapshot *snapshot;
	List *prefix; /* ExprStates */
	FmgrInfo *prefix_orders;
	Tuplestorestate *deltas;
	TupleTableSlot *delta_slot;
	bool deltas_loaded;
	bool deltas_rewound;

	TupleTableSlot *recheck_slot;
} MergeScanState;

static void *
plan_item(const CustomScanState *node, MergePlanItem item)
{
	return list_nth(((CustomScan *) node->ss.ps.plan)->custom_private, item);
}

static PlanState *
input_of(const MergeScanState *state)
{
	return linitial(state->base.custom_ps);
}

static void
begin_pending(MergeScanState *state, EState *estate)
{
	CustomScan *plan = (CustomScan *) state->base.ss.ps.plan;
	List *orders = plan_item(&state->base, MERGE_PLAN_PREFIX_ORDERS);
	ListCell *cell;

	state->prefix = ExecInitExprList(plan->custom_exprs, &state->base.ss.ps);
	state->prefix_orders = palloc(list_length(orders) * sizeof(FmgrInfo));
	foreach(cell, orders)
		fmgr_info(lfirst_oid(cell), &state->prefix_orders[foreach_current_index(cell)]);
	state->deltas = tuplestore_begin_heap(true, false, work_mem);
	state->delta_slot = ExecInitExtraTupleSlot(
		estate, ExecGetResultType(input_of(state)), &TTSOpsMinimalTuple);
}

static void
begin_merge(CustomScanState *node, EState *estate, int flags)
{
	MergeScanState *state = (MergeScanState *) node;
	Plan *input = linitial(((CustomScan *) node->ss.ps.plan)->custom_plans);
	Oid relid = RelationGetRelid(node->ss.ss_currentRelation);
	Snapshot query_snapshot = estate->es_snapshot;

	if (must_catch_up(table_get(relid), query_snapshot))
		estate->es_snapshot = RegisterSnapshot(GetTransactionSnapshot());
	state->rows_snapshot = estate->es_snapshot;
	node->custom_ps =
		list_make1(ExecInitNode(input, estate, flags & ~EXEC_FLAG_REWIND));
	estate->es_snapshot = query_snapshot;
	if (flags & EXEC_FLAG_EXPLAIN_ONLY)
		return;

	check_can_read();
	state->table = table_get(relid);
	refuse_distributed(state->table, "a local scan");
	state->backward = boolVal(plan_item(node, MERGE_PLAN_BACKWARD));
	state->unused = plan_item(node, MERGE_PLAN_UNUSED);
	state->row_context = AllocSetContextCreate(
		CurrentMemoryContext, "sharded_counter merge", ALLOCSET_SMALL_SIZES);
	fold_init(&state->fold, state->table);
	state->stored = (Stream){.row = row_alloc(state->table), .used = true};
	state->pending = (Stream){.row = row_alloc(state->table), .used = true};
	state->snapshot = pending_snapshot(relid, query_snapshot->curcid);
	if (state->snapshot != NULL)
		begin_pending(state, estate);
}

/* Copies the deltas out, since the rest of the query may change the store. */
static void
load_deltas(MergeScanState *state)
{
	NullableDatum values[INDEX_MAX_KEYS];
	KeyPrefix prefix = {list_length(state->prefix), values, state->prefix_orders};
	TupleDesc tupdesc = state->delta_slot->tts_tupleDescriptor;
	Datum *datums = palloc0(tupdesc->natts * sizeof(Datum));
	bool *isnull = palloc0(tupdesc->natts * sizeof(bool));
	NullableDatum *delta;
	PendingScan *scan;
	ListCell *cell;

	for (int i = 0; i < prefix.ncolumns; i++)
		values[i].value = ExecEvalExprSwitchContext(list_nth(state->prefix, i),
													state->base.ss.ps.ps_ExprContext,
													&values[i].isnull);

	tuplestore_clear(state->deltas);
	scan = pending_scan_begin(state->snapshot->store, state->snapshot, &prefix);
	while ((delta = pending_scan_next(scan)) != NULL)
	{
		for (int i = 0; i < state->table->ncolumns; i++)
		{
			datums[i] = delta[i].value;
			isnull[i] = delta[i].isnull;
		}
		foreach(cell, state->unused)
			isnull[lfirst_int(cell)] = true;
		tuplestore_putvalues(state->deltas, tupdesc, datums, isnull);
	}
	pending_scan_end(scan);
	pfree(datums);
	pfree(isnull);
	state->deltas_loaded = true;
}

static TupleTableSlot *
next_delta(MergeScanState *state)
{
	if (state->snapshot == NULL)
		return NULL;
	if (!state->deltas_loaded)
		load_deltas(state);
	if (!state->deltas_rewound)
	{
		tuplestore_rescan(state->deltas);
		while (state->backward && tuplestore_advance(state->deltas, true))
			;
		state->deltas_rewound = true;
	}
	(void) tuplestore_gettupleslot(state->deltas, !state->backward, false,
								   state->delta_slot);
	return state->delta_slot;
}

static void
set_row(const CounterTable *table, Stream *stream, TupleTableSlot *slot)
{
	stream->used = false;
	stream->has_row = !TupIsNull(slot);
	if (!stream->has_row)
		return;
	slot_getsomeattrs(slot, table->ncolumns);
	for (int i = 0; i < table->ncolumns; i++)
	{
		stream->row[i].value = slot->tts_values[i];
		stream->row[i].isnull = slot->tts_isnull[i];
	}
}

/* A scan picks up the query's snapshot when it is first run. */
static TupleTableSlot *
next_stored_row(MergeScanState *state)
{
	EState *estate = state->base.ss.ps.state;
	Snapshot query_snapshot = estate->es_snapshot;
	TupleTableSlot *slot;

	estate->es_snapshot = state->rows_snapshot;
	slot = ExecProcNode(input_of(state));
	estate->es_snapshot = query_snapshot;
	return slot;
}

static void
read_ahead(MergeScanState *state)
{
	MemoryContext caller = MemoryContextSwitchTo(state->base.ss.ps.state->es_query_cxt);

	if (state->stored.used)
		set_row(state->table, &state->stored, next_stored_row(state));
	if (state->pending.used)
		set_row(state->table, &state->pending, next_delta(state));
	MemoryContextSwitchTo(caller);
}

/* Negative if the stored row's key comes first, positive if the delta's does */
static int
order_of_streams(const MergeScanState *state)
{
	if (!state->pending.has_row)
		return -1;
	if (!state->stored.has_row)
		return 1;
	return state->backward
			   ? key_compare(state->table, state->pending.row, state->stored.row)
			   : key_compare(state->table, state->stored.row, state->pending.row);
}

static void
fold_next_key(MergeScanState *state)
{
	int order = order_of_streams(state);

	if (order <= 0)
	{
		do
		{
			fold_add(&state->fold, state->stored.row);
			state->stored.used = true;
			read_ahead(state);
		} while (state->stored.has_row &&
				 key_compare(state->table, state->stored.row, state->fold.row) == 0);
		serializable_note_read(state->table, state->fold.row,
							   state->base.ss.ps.state->es_snapshot);
	}
	if (order >= 0)
	{
		fold_add(&state->fold, state->pending.row);
		state->pending.used = true;
	}
}

/* Presents a row as one of the bucket table, with a null bucket. */
static TupleTableSlot *
store_row(MergeScanState *state, const NullableDatum *row)
{
	TupleTableSlot *slot = state->base.ss.ss_ScanTupleSlot;

	ExecStoreAllNullTuple(slot);
	for (int i = 0; i < state->table->ncolumns; i++)
	{
		slot->tts_values[state->table->columns[i].attnum - 1] = row[i].value;
		slot->tts_isnull[state->table->columns[i].attnum - 1] = row[i].isnull;
	}
	slot->tts_tableOid = state->table->relid;
	return slot;
}

static TupleTableSlot *
next_merged_row(ScanState *node)
{
	MergeScanState *state = (MergeScanState *) node;
	MemoryContext caller;

	MemoryContextReset(state->row_context);
	read_ahead(state);
	if (!state->stored.has_row && !state->pending.has_row)
		return ExecClearTuple(node->ss_ScanTupleSlot);

	caller = MemoryContextSwitchTo(state->row_context);
	fold_reset(&state->fold);
	fold_next_key(state);
	MemoryContextSwitchTo(caller);
	return store_row(state, fold_result(&state->fold));
}

static bool
needs_no_recheck(ScanState *node, TupleTableSlot *slot)
{
	return true;
}

/*
 * Returns the row that this scan contributed to a join which EvalPlanQual is
 * repeating.  ExecScan could, but would misread a partition's row, which was
 * saved with its root's column order.
 */
static TupleTableSlot *
repeat_marked_row(MergeScanState *state, EPQState *recheck, Index rti)
{
	PlanState *node = &state->base.ss.ps;
	CounterTable *root = state->table->root;
	TupleTableSlot *slot;

	if (recheck->relsubs_done[rti - 1])
		return NULL;
	recheck->relsubs_done[rti - 1] = true;
	if (state->recheck_slot == NULL)
		state->recheck_slot = ExecInitExtraTupleSlot(
			node->state, lookup_rowtype_tupdesc_copy(get_rel_type_id(root->relid), -1),
			&TTSOpsVirtual);
	if (!EvalPlanQualFetchRowMark(recheck, rti, state->recheck_slot))
		return NULL;

	(void) read_stored_row(root, state->recheck_slot, state->stored.row);
	slot = store_row(state, state->stored.row);
	ResetExprContext(node->ps_ExprContext);
	node->ps_ExprContext->ecxt_scantuple = slot;
	if (!ExecQual(node->qual, node->ps_ExprContext))
		return NULL;
	return node->ps_ProjInfo != NULL ? ExecProject(node->ps_ProjInfo) : slot;
}

static TupleTableSlot *
exec_merge(CustomScanState *node)
{
	EPQState *recheck = node->ss.ps.state->es_epq_active;
	Index rti = ((Scan *) node->ss.ps.plan)->scanrelid;

	if (recheck != NULL && recheck->relsubs_rowmark[rti - 1] != NULL)
		return repeat_marked_row((MergeScanState *) node, recheck, rti);
	return ExecScan(&node->ss, next_merged_row, needs_no_recheck);
}

static void
rescan_merge(CustomScanState *node)
{
	MergeScanState *state = (MergeScanState *) node;
	PlanState *input = input_of(state);

	if (node->ss.ps.chgParam != NULL)
		UpdateChangedParamSet(input, node->ss.ps.chgParam);
	if (input->chgParam == NULL)
		ExecReScan(input);
	ExecScanReScan(&node->ss);

	state->stored.used = state->pending.used = true;
	state->deltas_rewound = false;
	if (state->prefix != NIL)
		state->deltas_loaded = false;
}

static void
end_merge(CustomScanState *node)
{
	MergeScanState *state = (MergeScanState *) node;

	ExecEndNode(input_of(state));
	if (state->rows_snapshot != node->ss.ps.state->es_snapshot)
		UnregisterSnapshot(state->rows_snapshot);
	if (state->deltas != NULL)
		tuplestore_end(state->deltas);
}

static const CustomExecMethods merge_exec_methods = {.CustomName = "MergeBuckets",
													 .BeginCustomScan = begin_merge,
													 .ExecCustomScan = exec_merge,
													 .EndCustomScan = end_merge,
													 .ReScanCustomScan = rescan_merge};

static Node *
create_merge_state(CustomScan *plan)
{
	MergeScanState *state =
		(MergeScanState *) newNode(sizeof(MergeScanState), T_CustomScanState);

	state->base.methods = &merge_exec_methods;
	return (Node *) state;
}

const CustomScanMethods merge_scan_methods = {
	.CustomName = "MergeBuckets", .CreateCustomScanState = create_merge_state};
