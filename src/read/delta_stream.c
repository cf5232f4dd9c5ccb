/*
 * delta_stream.c
 *		The pending deltas that one merge node reads, in key order.
 *
 * The rest of the query may change the store between two rows, and a rollback
 * may free it.  So deltas are copied out in chunks, and each chunk finds the
 * store again and resumes after the last key.  Chunks start small and double,
 * so a scan costs what it returns, however much else is pending.
 *
 * A search with a list of values, an OR, or a range in a key index does not find
 * its keys in order.  Its deltas are sorted first.
 */
#include "postgres.h"

#include "executor/executor.h"
#include "miscadmin.h"
#include "nodes/nodeFuncs.h"
#include "utils/array.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/tuplesort.h"

#include "read/read.h"
#include "table/keys.h"

#define FIRST_CHUNK_ROWS 4
#define MAX_CHUNK_ROWS 1024

/* The values of one bound, and how to compare each */
typedef struct BoundValues
{
	NullableDatum values[INDEX_MAX_KEYS];
	FmgrInfo *orders[INDEX_MAX_KEYS];
} BoundValues;

/* A planned search, ready to run */
typedef struct Search
{
	int order[INDEX_MAX_KEYS];
	List *steps;
	BoundValues lower;
	BoundValues upper;
	KeyRange range;	  /* points to those */
	int array_column; /* or -1 */
	bool finds_keys_in_order;
	bool finds_nothing;
	Datum array;
} Search;

/* Two ways to find the deltas that one arm of an OR, or the whole WHERE, may want */
typedef struct Arm
{
	Search *in_key_order;
	Search *by_index; /* or NULL */
} Arm;

/* The way that is open now */
typedef struct Route
{
	const Arm *arm;
	PendingStore *store;
	PendingStore *index; /* or NULL */
	Search *search;
} Route;

struct DeltaStream
{
	CounterTable *table;
	const PendingSnapshot *snapshot;
	ScanDirection direction;
	List *unused;
	List *values; /* ExprStates */
	ExprContext *econtext;
	List *arms;
	TupleTableSlot *unsorted;
	TupleTableSlot *sorted;

	/* These last until the stream is rewound. */
	MemoryContext pass_context;
	bool evaluated;
	Tuplesortstate *sort;
	NullableDatum *last_key; /* of the chunks so far, or NULL */
	bool used_index;		 /* for the last chunk */
	int chunk_rows;
	bool exhausted;

	MemoryContext chunk_context;
	List *chunk;
	int next;
};

/* Takes a delta, and returns whether it wants more. */
typedef bool (*DeltaSink)(DeltaStream *stream, const NullableDatum *delta);

static void
add_bound_column(KeyBound *bound, List *step)
{
	Oid order_proc = (Oid) list_nth_int(step, STEP_ORDER_PROC);

	if (OidIsValid(order_proc))
	{
		bound->orders[bound->ncolumns] = palloc(sizeof(FmgrInfo));
		fmgr_info(order_proc, bound->orders[bound->ncolumns]);
	}
	bound->exclusive = list_nth_int(step, STEP_EXCLUSIVE);
	bound->ncolumns++;
}

static Search *
prepare_search(List *planned, bool by_index)
{
	Search *search = palloc0(sizeof(Search));
	List *order = list_nth(planned, SEARCH_ORDER);
	KeyRange *range = &search->range;
	int exact_columns = 0;
	ListCell *cell;

	foreach(cell, order)
		search->order[foreach_current_index(cell)] = lfirst_int(cell);
	search->steps = list_nth(planned, SEARCH_STEPS);
	search->array_column = -1;
	search->finds_keys_in_order = true;
	range->lower = (KeyBound){0, search->lower.values, search->lower.orders};
	range->upper = (KeyBound){0, search->upper.values, search->upper.orders};

	foreach(cell, search->steps)
	{
		StepKind kind = list_nth_int(lfirst(cell), STEP_KIND);

		if (kind == STEP_EQUAL_ANY)
			search->array_column = range->lower.ncolumns;
		if (kind == STEP_EQUAL_ANY || (by_index && kind != STEP_EQUAL))
			search->finds_keys_in_order = false;
		if (kind != STEP_UPPER)
			add_bound_column(&range->lower, lfirst(cell));
		if (kind != STEP_LOWER)
			add_bound_column(&range->upper, lfirst(cell));
		if ((kind == STEP_EQUAL || kind == STEP_EQUAL_ANY) &&
			!OidIsValid(list_nth_int(lfirst(cell), STEP_ORDER_PROC)))
			exact_columns++;
	}
	range->is_one_key = exact_columns == list_length(order);
	return search;
}

/* The descriptor is that of the node's input: a row, then a bucket number. */
DeltaStream *
delta_stream_begin(CustomScanState *node, CounterTable *table,
				   const PendingSnapshot *snapshot, IndexConditions *operands,
				   TupleDesc row_descriptor)
{
	DeltaStream *stream = palloc0(sizeof(DeltaStream));
	EState *estate = node->ss.ps.state;
	ListCell *cell;

	stream->table = table;
	stream->snapshot = snapshot;
	stream->direction = boolVal(merge_plan_item(node, MERGE_PLAN_BACKWARD))
							? BackwardScanDirection
							: ForwardScanDirection;
	stream->unused = merge_plan_item(node, MERGE_PLAN_UNUSED);
	foreach(cell, merge_plan_expressions(node, MERGE_SEARCH_VALUES))
		stream->values =
			lappend(stream->values, shared_operand(operands, lfirst(cell)));
	stream->econtext = node->ss.ps.ps_ExprContext;
	foreach(cell, (List *) merge_plan_item(node, MERGE_PLAN_ARMS))
	{
		List *searches = lfirst(cell);
		Arm *arm = palloc0(sizeof(Arm));

		arm->in_key_order = prepare_search(linitial(searches), false);
		if (list_length(searches) > 1)
			arm->by_index = prepare_search(lsecond(searches), true);
		stream->arms = lappend(stream->arms, arm);
	}
	stream->unsorted = ExecInitExtraTupleSlot(estate, row_descriptor, &TTSOpsVirtual);
	stream->sorted =
		ExecInitExtraTupleSlot(estate, row_descriptor, &TTSOpsMinimalTuple);
	stream->pass_context = AllocSetContextCreate(
		CurrentMemoryContext, "sharded_counter delta pass", ALLOCSET_SMALL_SIZES);
	stream->chunk_context = AllocSetContextCreate(
		CurrentMemoryContext, "sharded_counter delta chunk", ALLOCSET_DEFAULT_SIZES);
	delta_stream_rewind(stream);
	return stream;
}

/* Also releases what the stream holds besides memory. */
void
delta_stream_rewind(DeltaStream *stream)
{
	ExecClearTuple(stream->sorted);
	if (stream->sort != NULL)
		tuplesort_end(stream->sort);
	MemoryContextReset(stream->pass_context);
	stream->evaluated = false;
	stream->sort = NULL;
	stream->last_key = NULL;
	stream->chunk_rows = FIRST_CHUNK_ROWS;
	stream->exhausted = false;
	stream->chunk = NIL;
	stream->next = 0;
}

static void
evaluate_steps(DeltaStream *stream, Search *search)
{
	int equalities = 0;
	int nlower = 0;
	int nupper = 0;
	ListCell *cell;

	search->finds_nothing = false;
	foreach(cell, search->steps)
	{
		StepKind kind = list_nth_int(lfirst(cell), STEP_KIND);
		NullableDatum value;

		value.value = ExecEvalExpr(
			list_nth(stream->values, list_nth_int(lfirst(cell), STEP_VALUE)),
			stream->econtext, &value.isnull);
		if (kind == STEP_EQUAL_ANY)
			search->array = value.value;
		/* Nothing is below NULL, though every key sorts there. */
		if (value.isnull &&
			(kind == STEP_EQUAL_ANY || (kind == STEP_UPPER && nupper == equalities)))
			search->finds_nothing = true;
		if (kind != STEP_UPPER)
			search->lower.values[nlower++] = value;
		if (kind != STEP_LOWER)
			search->upper.values[nupper++] = value;
		if (kind == STEP_EQUAL || kind == STEP_EQUAL_ANY)
			equalities++;
	}
}

static void
evaluate_arms(DeltaStream *stream)
{
	ListCell *cell;

	foreach(cell, stream->arms)
	{
		Arm *arm = lfirst(cell);

		evaluate_steps(stream, arm->in_key_order);
		if (arm->by_index != NULL)
			evaluate_steps(stream, arm->by_index);
	}
	stream->evaluated = true;
}

static Route
choose_route(const Arm *arm, PendingStore *store, bool may_use_index)
{
	PendingStore *index = arm->by_index != NULL && may_use_index
							  ? key_index_if_worthwhile(store, arm->by_index->order)
							  : NULL;

	return (Route){arm, store, index,
				   index != NULL ? arm->by_index : arm->in_key_order};
}

/* Gives the sink the store's deltas in a range.  False if it stopped before their end. */
static bool
read_store(DeltaStream *stream, const Route *route, const KeyRange *range,
		   DeltaSink sink)
{
	PendingScan *scan =
		pending_scan_begin(route->store, stream->snapshot, range, stream->direction);
	NullableDatum *delta;
	bool wanted = true;

	while (wanted && (delta = pending_scan_next(scan)) != NULL)
		wanted = sink(stream, delta);
	if (route->index == NULL && route->arm->by_index != NULL)
		key_index_was_missed(route->store, route->arm->by_index->order,
							 pending_scan_keys_read(scan));
	pending_scan_end(scan);
	return wanted;
}

/* The same for a range in the route's key index, if it has one */
static bool
read_range(DeltaStream *stream, const Route *route, const KeyRange *range,
		   DeltaSink sink)
{
	NullableDatum key[INDEX_MAX_KEYS] = {{0}};
	KeyRange one_key = range_of_key(stream->table, key);
	NullableDatum *found;
	PendingScan *scan;
	bool wanted = true;

	if (route->search->finds_nothing)
		return true;
	if (route->index == NULL)
		return read_store(stream, route, range, sink);

	scan = pending_scan_begin(route->index, NULL, range, stream->direction);
	while (wanted && (found = pending_scan_next(scan)) != NULL)
	{
		for (int i = 0; i < stream->table->nkeys; i++)
			key[route->search->order[i]] = found[i];
		wanted = read_store(stream, route, &one_key, sink);
	}
	pending_scan_end(scan);
	return wanted;
}

static bool
add_to_chunk(DeltaStream *stream, const NullableDatum *delta)
{
	MemoryContext caller = MemoryContextSwitchTo(stream->chunk_context);
	NullableDatum *copy = row_alloc(stream->table);
	ListCell *cell;

	memcpy(copy, delta, stream->table->ncolumns * sizeof(NullableDatum));
	foreach(cell, stream->unused)
		copy[lfirst_int(cell)].isnull = true;
	row_copy(stream->table, copy, copy, stream->table->ncolumns);
	stream->chunk = lappend(stream->chunk, copy);
	MemoryContextSwitchTo(caller);
	return list_length(stream->chunk) < stream->chunk_rows &&
		   MemoryContextMemAllocated(stream->chunk_context, false) <
			   (Size) work_mem * 1024;
}

/* Fills a chunk from a search that finds its keys in order.  True if there are no more. */
static bool
resume_search(DeltaStream *stream, const Route *route)
{
	const Search *search = route->search;
	NullableDatum last_key[INDEX_MAX_KEYS];
	KeyRange rest = search->range;

	if (stream->last_key != NULL)
	{
		for (int i = 0; i < stream->table->nkeys; i++)
			last_key[i] = stream->last_key[search->order[i]];
		*(ScanDirectionIsForward(stream->direction) ? &rest.lower : &rest.upper) =
			(KeyBound){stream->table->nkeys, last_key, NULL, true};
		rest.is_one_key = false;
	}
	return read_range(stream, route, &rest, add_to_chunk);
}

static bool
add_to_sort(DeltaStream *stream, const NullableDatum *delta)
{
	TupleTableSlot *slot = ExecStoreAllNullTuple(stream->unsorted);
	KeyGuard guard;

	for (int i = 0; i < stream->table->ncolumns; i++)
	{
		slot->tts_values[i] = delta[i].value;
		slot->tts_isnull[i] = delta[i].isnull;
	}
	guard = guard_keys(stream->table);
	tuplesort_puttupleslot(stream->sort, slot);
	unguard_keys(guard);
	return true;
}

static void
begin_sort(DeltaStream *stream)
{
	const CounterTable *table = stream->table;
	bool backward = ScanDirectionIsBackward(stream->direction);
	AttrNumber columns[INDEX_MAX_KEYS];
	Oid operators[INDEX_MAX_KEYS];
	Oid collations[INDEX_MAX_KEYS];
	bool nulls_first[INDEX_MAX_KEYS];

	for (int i = 0; i < table->nkeys; i++)
	{
		const KeyOps *ops = &table->keys[i];

		columns[i] = (AttrNumber) (i + 1);
		operators[i] =
			backward ? get_opfamily_member(ops->opfamily, ops->opcintype,
										   ops->opcintype, BTGreaterStrategyNumber)
					 : ops->less;
		collations[i] = ops->collation;
		nulls_first[i] = backward;
	}
	stream->sort = tuplesort_begin_heap(stream->unsorted->tts_tupleDescriptor,
										table->nkeys, columns, operators, collations,
										nulls_first, work_mem, NULL, TUPLESORT_NONE);
}

static void
sort_deltas_of_arm(DeltaStream *stream, Route route)
{
	Search *search = route.search;
	ArrayIterator elements;
	NullableDatum element;

	if (search->array_column < 0 || search->finds_nothing)
	{
		(void) read_range(stream, &route, &search->range, add_to_sort);
		return;
	}
	elements = array_create_iterator(DatumGetArrayTypeP(search->array), 0, NULL);
	while (array_iterate(elements, &element.value, &element.isnull))
	{
		search->lower.values[search->array_column] = element;
		search->upper.values[search->array_column] = element;
		if (!element.isnull)
			(void) read_range(stream, &route, &search->range, add_to_sort);
	}
}

static void
sort_deltas(DeltaStream *stream, PendingStore *store)
{
	MemoryContext caller = MemoryContextSwitchTo(stream->pass_context);
	ListCell *cell;

	begin_sort(stream);
	foreach(cell, stream->arms)
		sort_deltas_of_arm(stream, choose_route(lfirst(cell), store, true));
	tuplesort_performsort(stream->sort);
	MemoryContextSwitchTo(caller);
}

/* A list can name a key twice, and two arms can both find it. */
static bool
is_new_key(const DeltaStream *stream, const NullableDatum *key)
{
	const NullableDatum *last =
		stream->chunk != NIL ? llast(stream->chunk) : stream->last_key;
	int order =
		last != NULL ? key_compare(stream->table, key, last) : stream->direction;

	return ScanDirectionIsForward(stream->direction) ? order > 0 : order < 0;
}

/* Fills a chunk from the sort.  True if there are no more. */
static bool
resume_sort(DeltaStream *stream)
{
	NullableDatum *delta = row_alloc(stream->table);

	while (tuplesort_gettupleslot(stream->sort, true, false, stream->sorted, NULL))
	{
		CHECK_FOR_INTERRUPTS();
		row_from_slot(stream->sorted, delta, stream->table->ncolumns);
		if (is_new_key(stream, delta) && !add_to_chunk(stream, delta))
			return false;
	}
	return true;
}

/* True if there are no more deltas. */
static bool
fill_chunk(DeltaStream *stream)
{
	PendingStore *store;
	Route route;

	if (stream->sort != NULL)
		return resume_sort(stream);
	/* This may run a function, so it comes before the store is found. */
	if (!stream->evaluated)
		evaluate_arms(stream);
	if ((store = pending_store(stream->table, stream->snapshot)) == NULL)
		return true;

	/* A key found without the index may lie outside its range, and is no place to resume at. */
	route = choose_route(linitial(stream->arms), store,
						 stream->last_key == NULL || stream->used_index);
	stream->used_index = route.index != NULL;
	if (list_length(stream->arms) == 1 && route.search->finds_keys_in_order)
		return resume_search(stream, &route);
	sort_deltas(stream, store);
	return resume_sort(stream);
}

static void
next_chunk(DeltaStream *stream)
{
	MemoryContext caller = MemoryContextSwitchTo(stream->pass_context);

	if (stream->chunk != NIL)
	{
		stream->last_key = row_alloc(stream->table);
		row_copy(stream->table, stream->last_key, llast(stream->chunk),
				 stream->table->nkeys);
		stream->chunk_rows = Min(stream->chunk_rows * 2, MAX_CHUNK_ROWS);
	}
	MemoryContextReset(stream->chunk_context);
	stream->chunk = NIL;
	stream->next = 0;
	MemoryContextSwitchTo(stream->chunk_context);
	stream->exhausted = fill_chunk(stream);
	MemoryContextSwitchTo(caller);
}

/* The next delta, valid until the next call, or NULL. */
NullableDatum *
delta_stream_next(DeltaStream *stream)
{
	if (stream->next == list_length(stream->chunk) && !stream->exhausted)
		next_chunk(stream);
	return stream->next < list_length(stream->chunk)
			   ? list_nth(stream->chunk, stream->next++)
			   : NULL;
}

/* The value that every search asks of the first key column, if it is known before the query runs */
WantedKey
wanted_key_of(CustomScanState *node, const CounterTable *table)
{
	List *arms = merge_plan_item(node, MERGE_PLAN_ARMS);
	List *steps = list_nth(linitial(linitial(arms)), SEARCH_STEPS);
	WantedKey wanted = {0};
	Oid order_proc;
	Node *operand;
	Expr *value;
	bool isnull;

	if (list_length(arms) > 1 || steps == NIL ||
		list_nth_int(linitial(steps), STEP_KIND) != STEP_EQUAL)
		return wanted;
	value = list_nth(merge_plan_expressions(node, MERGE_SEARCH_VALUES),
					 list_nth_int(linitial(steps), STEP_VALUE));
	operand = IsA(value, RelabelType) ? (Node *) ((RelabelType *) value)->arg
									  : (Node *) value;
	if (!IsA(operand, Const) &&
		!(IsA(operand, Param) && ((Param *) operand)->paramkind == PARAM_EXTERN))
		return wanted;
	wanted.value = ExecEvalExpr(ExecInitExpr(value, &node->ss.ps),
								node->ss.ps.ps_ExprContext, &isnull);
	order_proc = (Oid) list_nth_int(linitial(steps), STEP_ORDER_PROC);
	if (!isnull)
		wanted.type = OidIsValid(order_proc) ? getBaseType(exprType((Node *) value))
											 : table->keys->opcintype;
	return wanted;
}
