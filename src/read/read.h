/*
 * read.h
 *		Reading a counter: stored buckets merged with this transaction's deltas.
 */
#ifndef SC_READ_H
#define SC_READ_H

#include "nodes/extensible.h"
#include "utils/snapshot.h"

#include "table/kind.h"
#include "table/merge.h"
#include "write/pending.h"

/* The items of the plan node's custom_private */
typedef enum MergePlanItem
{
	MERGE_PLAN_BACKWARD, /* Boolean: does the input come in descending order? */
	MERGE_PLAN_UNUSED,	 /* integer list: positions in a row that nothing reads */
	/* Integer: the parameter that leads a recheck to the first scan.  Operands' follow it. */
	MERGE_PLAN_PARAM,
	MERGE_PLAN_ARMS, /* for each arm of an OR, or for the whole WHERE, a list of searches */
	MERGE_PLAN_TOTALS,	   /* a list of the items below, if totals_scan.c is used */
	MERGE_PLAN_PARALLEL_OK /* Boolean: does all that the planner saw allow parallel mode? */
} MergePlanItem;

/* The lists that make up its custom_exprs */
typedef enum MergeExpressions
{
	MERGE_INDEX_CONDITIONS, /* what the index scan below tests, and the node's qual lacks */
	MERGE_SEARCH_VALUES, /* what the searches' steps compare with */
	MERGE_SORT_VALUES,	 /* what totals_scan.c sorts by, if the order matters */
	MERGE_GUARDS,		 /* see guards.c */
	MERGE_SCREEN		 /* the same */
} MergeExpressions;

/* The lists have an element for each column of the index, or none if order does not matter. */
typedef enum TotalsPlanItem
{
	TOTALS_SETTLED_BUCKET, /* Integer */
	TOTALS_OPERATORS,	   /* OID list: what the rows are sorted by */
	TOTALS_COLLATIONS,	   /* OID list */
	TOTALS_NULLS_FIRST	   /* integer list */
} TotalsPlanItem;

/* An arm has a search of the deltas in key order, and perhaps one by key index.  Each lists: */
typedef enum SearchItem
{
	SEARCH_ORDER, /* integer list: the key columns' positions, in the order searched */
	SEARCH_STEPS  /* each bounds the next column; the equalities come first */
} SearchItem;

/* A step is an integer list of these. */
typedef enum StepItem
{
	STEP_KIND,
	STEP_EXCLUSIVE,
	STEP_ORDER_PROC, /* compares the column with the value; invalid for the same type */
	STEP_VALUE		 /* its position in MERGE_SEARCH_VALUES */
} StepItem;

typedef enum StepKind
{
	STEP_EQUAL,
	STEP_EQUAL_ANY, /* the value is an array; a search has at most one */
	STEP_LOWER,
	STEP_UPPER
} StepKind;

typedef struct DeltaStream DeltaStream;
typedef struct IndexConditions IndexConditions;

/* lookup.c */
extern void check_can_read(void);
extern SnapshotData with_own_changes(Snapshot snapshot);
extern bool must_catch_up(const CounterTable *table, Snapshot snapshot);
extern void read_local_key(CounterTable *table, const NullableDatum *key, Fold *fold);
extern NullableDatum *read_key(CounterTable *root, const NullableDatum *key);
extern NullableDatum *read_key_now(CounterTable *root, const NullableDatum *key);

/* merge_paths.c */
extern void merge_plan_init(void);

/* row_security.c */
extern void apply_policies_for_reader(PlannerInfo *root, int rti, bool feeds_trigger);

/* index_conditions.c */
extern int count_operands(List *conditions);
extern IndexConditions *index_conditions_begin(CustomScanState *node);
extern ExprState *shared_operand(IndexConditions *conditions, Expr *expression);
extern bool index_conditions_hold(IndexConditions *conditions, TupleTableSlot *row);
extern void index_conditions_rewind(IndexConditions *conditions);

/* merge_scan.c */
extern const CustomScanMethods merge_scan_methods;

/* delta_stream.c */
extern WantedKey wanted_key_of(CustomScanState *node, const CounterTable *table);
extern DeltaStream *delta_stream_begin(CustomScanState *node, CounterTable *table,
									   const PendingSnapshot *snapshot,
									   IndexConditions *operands,
									   TupleDesc row_descriptor);
extern NullableDatum *delta_stream_next(DeltaStream *stream);
extern void delta_stream_rewind(DeltaStream *stream);

static inline void *
merge_plan_item(const CustomScanState *node, MergePlanItem item)
{
	return list_nth(((CustomScan *) node->ss.ps.plan)->custom_private, item);
}

static inline List *
merge_plan_expressions(const CustomScanState *node, MergeExpressions which)
{
	return list_nth(((CustomScan *) node->ss.ps.plan)->custom_exprs, which);
}

#endif /* SC_READ_H */
