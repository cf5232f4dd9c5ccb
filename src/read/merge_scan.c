/*
 * merge_scan.c
 *		The executor node that turns bucket rows into one row a key.
 *
 * It joins two streams in key order: the stored rows from the plan below, and
 * this transaction's pending deltas.  Under an index on totals those are only the
 * keys that have changed lately, and totals_scan.c adds the rest.
 *
 * Snapshot rules: stored rows are those of the query's snapshot, and deltas
 * are those that were pending when the query started.  So a cursor is stable,
 * and a statement never reads what it adds itself.
 *
 * A query in a STABLE function starts later than its snapshot.  If the statement
 * has changed the counter in between, the rows are read afresh; see changes.c.
 * That holds for the plan below alone, not for subqueries in its conditions.  If
 * a cursor calls the function, see write/cursors.c.
 * An EvalPlanQual recheck starts later too, but is part of its query, and takes
 * over both snapshots of the scan that it repeats.
 *
 * A function's query can also outlive the subtransaction that it started in.
 * Rolling that back may move amounts between rows and deltas that the scan has
 * read ahead, so it reads both again, from the key that it had reached.
 */
#include "postgres.h"

#include "access/xact.h"
#include "executor/executor.h"
#include "miscadmin.h"
#include "nodes/nodeFuncs.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/rel.h"
#include "utils/snapmgr.h"
#include "utils/typcache.h"

#include "read/merge_scan.h"
#include "table/buckets.h"
#include "table/kind.h"
#include "table/merge.h"
#include "table/storage.h"
#include "write/changes.h"
#include "write/cursors.h"

/* A kept plan may be older than the description, if only the counter's view has changed. */
static void
check_input_columns(const CounterTable *table, const Plan *input)
{
	if (IsA(input, Sort))
		input = input->lefttree;
	if (list_length(input->targetlist) != table->ncolumns + 1)
		report_redefined(table);
	for (int i = 0; i < table->ncolumns; i++)
	{
		Node *value = (Node *) list_nth_node(TargetEntry, input->targetlist, i)->expr;

		/* A merged column that nothing reads is a null constant. */
		if (exprType(value) != table->columns[i].type ||
			(IsA(value, Var) ? ((Var *) value)->varattno != table->columns[i].attnum
							 : i < table->nkeys))
			report_redefined(table);
	}
}

static void
take_snapshots(MergeScanState *state, EState *estate)
{
	/* A recheck starts with copies of its query's parameters. */
	ParamExecData *first = &estate->es_param_exec_vals[intVal(
		merge_plan_item(&state->base, MERGE_PLAN_PARAM))];
	Snapshot rows = estate->es_snapshot;
	const PendingSnapshot *of_cursor = deltas_of_cursor(rows);
	bool has_parts = state->table->kind->unfiled_deltas != NULL;
	bool catching_up = estate->es_epq_active == NULL && of_cursor == NULL &&
					   (has_parts ? any_counter_changed_since(rows->curcid)
								  : must_catch_up(state->table, rows));

	/* The transaction's own snapshot would go on to see its later commands. */
	if (catching_up)
	{
		PushCopiedSnapshot(GetTransactionSnapshot());
		rows = GetActiveSnapshot();
	}
	if (estate->es_epq_active == NULL)
	{
		state->deltas_snapshot = of_cursor != NULL || has_parts
									 ? of_cursor
									 : pending_snapshot(state->table->relid);
		first->value = PointerGetDatum(state);
	}
	else if (DatumGetPointer(first->value) != NULL)
	{
		const MergeScanState *repeated =
			(MergeScanState *) DatumGetPointer(first->value);

		rows = repeated->rows_snapshot;
		state->deltas_snapshot = repeated->deltas_snapshot;
	}
	state->rows_snapshot = rows != estate->es_snapshot ? RegisterSnapshot(rows) : rows;
	if (catching_up)
		PopActiveSnapshot();
	state->sees_changes_of = changed_since(state->table, FirstCommandId)
								 ? GetCurrentSubTransactionId()
								 : TopSubTransactionId;
}

/* Like planstate_tree_walker, but for a merge node and its inputs, and not their subqueries */
bool
walk_input_nodes(PlanState *node, bool (*visit)(PlanState *, void *), void *arg)
{
	PlanState **members = NULL;
	int nmembers = 0;
	ListCell *cell;

	if (IsA(node, BitmapAndState))
	{
		members = ((BitmapAndState *) node)->bitmapplans;
		nmembers = ((BitmapAndState *) node)->nplans;
	}
	else if (IsA(node, BitmapOrState))
	{
		members = ((BitmapOrState *) node)->bitmapplans;
		nmembers = ((BitmapOrState *) node)->nplans;
	}
	for (int i = 0; i < nmembers; i++)
		(void) visit(members[i], arg);
	foreach(cell,
			IsA(node, CustomScanState) ? ((CustomScanState *) node)->custom_ps : NIL)
		(void) visit(lfirst(cell), arg);
	return outerPlanState(node) != NULL && visit(outerPlanState(node), arg);
}

static bool
give_estate(PlanState *node, void *estate)
{
	node->state = estate;
	return walk_input_nodes(node, give_estate, estate);
}

/*
 * A scan takes es_snapshot as it is initialized, or else when it is first run.  For
 * that it gets a copy of the EState, since running it may run a subquery too.
 */
static void
begin_inputs(MergeScanState *state, List *inputs, int flags)
{
	CustomScanState *node = &state->base;
	EState *estate = node->ss.ps.state;
	Snapshot query_snapshot = estate->es_snapshot;
	ListCell *cell;

	estate->es_snapshot = state->rows_snapshot;
	foreach(cell, inputs)
		node->custom_ps =
			lappend(node->custom_ps,
					ExecInitNode(lfirst(cell), estate, flags & ~EXEC_FLAG_REWIND));
	if (state->rows_snapshot != query_snapshot)
		(void) walk_input_nodes(&node->ss.ps, give_estate,
								memcpy(palloc(sizeof(EState)), estate, sizeof(EState)));
	estate->es_snapshot = query_snapshot;
}

static void
begin_merge(CustomScanState *node, EState *estate, int flags)
{
	MergeScanState *state = (MergeScanState *) node;
	List *inputs = ((CustomScan *) node->ss.ps.plan)->custom_plans;
	bool in_index_order = merge_plan_item(node, MERGE_PLAN_TOTALS) != NIL;

	state->table = table_get(RelationGetRelid(node->ss.ss_currentRelation));
	/* A merged row has no TID, so WHERE CURRENT OF must not take this for a scan of the table. */
	node->ss.ss_currentRelation = NULL;
	check_input_columns(state->table, linitial(inputs));
	take_snapshots(state, estate);
	begin_inputs(state, inputs, flags);
	if (flags & EXEC_FLAG_EXPLAIN_ONLY)
		return;

	check_can_read();
	refuse_distributed(state->table, "a local scan");
	if (state->table->kind->unfiled_deltas != NULL && estate->es_epq_active == NULL)
		state->deltas_snapshot = state->table->kind->unfiled_deltas(
			state->table, state->rows_snapshot, state->deltas_snapshot,
			wanted_key_of(node, state->table));
	/* The planner sees no merges, and policies late.  Any Gather then runs without workers. */
	if (estate->es_plannedstmt->parallelModeNeeded &&
		!(boolVal(merge_plan_item(node, MERGE_PLAN_PARALLEL_OK)) &&
		  merges_allow_parallel_mode(state->table)))
		estate->es_plannedstmt->parallelModeNeeded = false;
	state->backward = boolVal(merge_plan_item(node, MERGE_PLAN_BACKWARD));
	state->row_context = AllocSetContextCreate(
		CurrentMemoryContext, "sharded_counter merge", ALLOCSET_SMALL_SIZES);
	fold_init(&state->fold, state->table);
	state->merges_by_user_code = !merges_without_user_code(state->table);
	state->stored = (Stream){.row = row_alloc(state->table), .used = true};
	state->pending = (Stream){.used = true};
	if (state->deltas_snapshot != NULL || in_index_order ||
		estate->es_epq_active != NULL)
		state->index_conditions = index_conditions_begin(node);
	if (state->deltas_snapshot != NULL)
		state->deltas = delta_stream_begin(
			node, state->table, state->deltas_snapshot, state->index_conditions,
			ExecGetResultType(linitial(node->custom_ps)));
	if (!in_index_order || list_length(inputs) > 1)
		state->stored_input = linitial(node->custom_ps);
	if (in_index_order)
		state->totals = totals_scan_begin(state);
}

static void
read_ahead(MergeScanState *state)
{
	MemoryContext caller = MemoryContextSwitchTo(state->base.ss.ps.state->es_query_cxt);

	if (state->stored.used && state->stored_input != NULL)
	{
		const CounterTable *table = state->table;
		TupleTableSlot *slot = ExecProcNode(state->stored_input);
		bool isnull;

		state->stored.has_row = !TupIsNull(slot);
		if (state->stored.has_row)
			row_from_slot(slot, state->stored.row, table->ncolumns);
		if (state->stored.has_row && OidIsValid(table->unsettled_index))
			note_row_read(
				table, DatumGetInt32(slot_getattr(slot, table->ncolumns + 1, &isnull)));
	}
	if (state->pending.used && state->deltas != NULL)
	{
		state->pending.row = delta_stream_next(state->deltas);
		state->pending.has_row = state->pending.row != NULL;
	}
	state->stored.used = state->pending.used = false;
	MemoryContextSwitchTo(caller);
}

static int
compare_in_scan_order(const MergeScanState *state, const NullableDatum *a,
					  const NullableDatum *b)
{
	return state->backward ? key_compare(state->table, b, a)
						   : key_compare(state->table, a, b);
}

/* Negative if the stored row's key comes first, positive if the delta's does */
static int
order_of_streams(const MergeScanState *state)
{
	if (!state->pending.has_row)
		return -1;
	if (!state->stored.has_row)
		return 1;
	return compare_in_scan_order(state, state->stored.row, state->pending.row);
}

/* A key's rows are merged in the row context, between this and finish_key. */
void
begin_key(MergeScanState *state)
{
	fold_reset(&state->fold);
	MemoryContextReset(state->row_context);
	state->is_unwanted = state->key_is_from_index = false;
}

void
merge_row(MergeScanState *state, const NullableDatum *row)
{
	if (unlikely(state->merges_by_user_code) && state->fold.nrows == 1 &&
		!state->is_unwanted)
		state->is_unwanted = !key_passes_guards(state, state->fold.row);
	if (!state->is_unwanted)
		fold_add(&state->fold, row);
}

static void
fold_next_key(MergeScanState *state)
{
	int order = order_of_streams(state);

	state->key_is_from_index = order <= 0 && state->totals == NULL;
	if (state->totals != NULL)
		totals_scan_add_rows(state->totals,
							 order <= 0 ? state->stored.row : state->pending.row);
	if (order <= 0)
	{
		do
		{
			merge_row(state, state->stored.row);
			state->stored.used = true;
			read_ahead(state);
		} while (state->stored.has_row &&
				 key_compare(state->table, state->stored.row, state->fold.row) == 0);
	}
	if (state->fold.nrows > 0)
		serializable_note_read(state->table, state->fold.row,
							   state->base.ss.ps.state->es_snapshot);
	if (order >= 0)
	{
		merge_row(state, state->pending.row);
		state->pending.used = true;
	}
}

/* Presents a row as one of the bucket table, with a null bucket. */
TupleTableSlot *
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

/* Starts both streams of the merge again, and any scan of an index on totals. */
void
rewind_inputs(MergeScanState *state)
{
	ListCell *cell;

	if (state->index_conditions != NULL)
		index_conditions_rewind(state->index_conditions);
	foreach(cell, state->base.custom_ps)
		if (((PlanState *) lfirst(cell))->chgParam == NULL)
			ExecReScan(lfirst(cell));
	if (state->deltas != NULL)
		delta_stream_rewind(state->deltas);
	state->stored.used = state->pending.used = true;
}

static void
read_again(MergeScanState *state)
{
	MemoryContext caller = MemoryContextSwitchTo(state->base.ss.ps.state->es_query_cxt);

	/* Subtransactions are numbered as they start, so this finds the innermost survivor. */
	while (!SubTransactionIsActive(state->sees_changes_of))
		state->sees_changes_of--;
	/* Otherwise the scan has yet to begin, or has ended, and has read nothing ahead. */
	if (state->fold.nrows > 0)
	{
		state->resume_after = row_alloc(state->table);
		row_copy(state->table, state->resume_after, state->fold.row,
				 state->table->nkeys);
		rewind_inputs(state);
	}
	MemoryContextSwitchTo(caller);
}

/* A hidden row must reach none of the query's conditions, which could fail on its key. */
static bool
is_passed_over(MergeScanState *state, const NullableDatum *row)
{
	if (state->resume_after != NULL)
	{
		if (compare_in_scan_order(state, row, state->resume_after) <= 0)
			return true;
		state->resume_after = NULL;
	}
	if (state->is_unwanted)
		return true;
	if (state->fold.nrows > 1 && fold_overflows(&state->fold))
		return !key_passes_guards(state, row);
	return row_is_hidden(state->table, row) ||
		   (!state->key_is_from_index &&
			!(row_passes_screen(state, row) &&
			  index_conditions_hold(state->index_conditions, store_row(state, row))));
}

/* The merged row, or NULL if the query has no use for it */
NullableDatum *
finish_key(MergeScanState *state)
{
	if (state->table->kind->finish_row != NULL)
	{
		MemoryContext caller = MemoryContextSwitchTo(state->row_context);

		state->table->kind->finish_row(state->table, state->fold.row,
									   state->rows_snapshot);
		MemoryContextSwitchTo(caller);
	}
	return is_passed_over(state, state->fold.row) ? NULL : fold_result(&state->fold);
}

/* The next key of the two streams, valid until the next call, or NULL */
NullableDatum *
next_merged_key(MergeScanState *state)
{
	NullableDatum *row;

	do
	{
		MemoryContext caller;

		CHECK_FOR_INTERRUPTS();
		begin_key(state);
		read_ahead(state);
		if (!state->stored.has_row && !state->pending.has_row)
			return NULL;

		caller = MemoryContextSwitchTo(state->row_context);
		fold_next_key(state);
		MemoryContextSwitchTo(caller);
	} while ((row = finish_key(state)) == NULL);

	return row;
}

static TupleTableSlot *
next_row(ScanState *node)
{
	MergeScanState *state = (MergeScanState *) node;
	const NullableDatum *row;

	if (state->totals != NULL)
		row = totals_scan_next(state->totals);
	else
	{
		if (unlikely(state->sees_changes_of != TopSubTransactionId) &&
			!SubTransactionIsActive(state->sees_changes_of))
			read_again(state);
		row = next_merged_key(state);
	}
	state->last_row = row;
	return row != NULL ? store_row(state, row) : ExecClearTuple(node->ss_ScanTupleSlot);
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
	if (!index_conditions_hold(state->index_conditions, slot) ||
		!ExecQual(node->qual, node->ps_ExprContext))
		return NULL;
	return node->ps_ProjInfo != NULL ? ExecProject(node->ps_ProjInfo) : slot;
}

static TupleTableSlot *
exec_merge(CustomScanState *node)
{
	MergeScanState *state = (MergeScanState *) node;
	EPQState *recheck = node->ss.ps.state->es_epq_active;
	Index rti = ((Scan *) node->ss.ps.plan)->scanrelid;
	TupleTableSlot *slot;

	if (recheck != NULL && recheck->relsubs_rowmark[rti - 1] != NULL)
		return repeat_marked_row(state, recheck, rti);
	slot = ExecScan(&node->ss, next_row, needs_no_recheck);

	/* Only now, since a policy may hide the row, and once for each query */
	if (state->table->kind->warn_of_row != NULL && !state->has_warned &&
		state->last_row != NULL && !TupIsNull(slot))
		state->has_warned =
			state->table->kind->warn_of_row(state->table, state->last_row);
	return slot;
}

static void
rescan_merge(CustomScanState *node)
{
	MergeScanState *state = (MergeScanState *) node;
	ListCell *cell;

	foreach(cell, node->custom_ps)
		if (node->ss.ps.chgParam != NULL)
			UpdateChangedParamSet(lfirst(cell), node->ss.ps.chgParam);
	ExecScanReScan(&node->ss);
	rewind_inputs(state);
	if (state->totals != NULL)
		totals_scan_rewind(state->totals);
	fold_reset(&state->fold);
	state->resume_after = NULL;
}

static void
end_merge(CustomScanState *node)
{
	MergeScanState *state = (MergeScanState *) node;
	ListCell *cell;

	foreach(cell, node->custom_ps)
		ExecEndNode(lfirst(cell));
	if (state->totals != NULL)
		totals_scan_end(state->totals);
	if (state->rows_snapshot != node->ss.ps.state->es_snapshot)
		UnregisterSnapshot(state->rows_snapshot);
	if (state->deltas != NULL)
		delta_stream_rewind(state->deltas);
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
