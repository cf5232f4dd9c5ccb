/*
 * read.h
 *		Reading a counter: stored buckets merged with this transaction's deltas.
 */
#ifndef SC_READ_H
#define SC_READ_H

#include "nodes/extensible.h"

#include "table/table.h"

/* The items of the plan node's custom_private */
typedef enum MergePlanItem
{
	MERGE_PLAN_BACKWARD,	 /* Boolean: does the input come in descending order? */
	MERGE_PLAN_UNUSED,		 /* integer list: positions in a row that nothing reads */
	MERGE_PLAN_PREFIX_ORDERS /* OID list: compares each key column with its custom_exprs */
} MergePlanItem;

/* lookup.c */
extern void check_can_read(void);
extern SnapshotData with_own_changes(Snapshot snapshot);
extern bool must_catch_up(const CounterTable *table, Snapshot snapshot);
extern NullableDatum *read_key(CounterTable *root, const NullableDatum *key);

/* merge_plan.c */
extern void merge_plan_init(void);

/* merge_scan.c */
extern const CustomScanMethods merge_scan_methods;

#endif /* SC_READ_H */
