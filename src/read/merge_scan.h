/*
 * merge_scan.h
 *		The merge node's state, for the files that implement it.
 */
#ifndef SC_MERGE_SCAN_H
#define SC_MERGE_SCAN_H

#include "read/read.h"
#include "table/buckets.h"

/* Rows, read one ahead */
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
	Fold fold;
	MemoryContext row_context;
	PlanState *stored_input; /* NULL if totals_scan.c finds all stored rows */
	Stream stored;
	Stream pending;
	Snapshot rows_snapshot; /* what the plan below runs under */
	const PendingSnapshot *deltas_snapshot;
	DeltaStream *deltas;			   /* NULL if nothing was pending */
	IndexConditions *index_conditions; /* NULL if every key comes from the index */
	bool key_is_from_index;

	/* The innermost subtransaction whose rollback could undo a change that we see */
	SubTransactionId sees_changes_of;
	NullableDatum *resume_after; /* a key, while the scan is being read again */

	ExprState *guards; /* NULL until they are needed */
	ExprState *screen; /* the same */
	bool merges_by_user_code;
	bool is_unwanted; /* the key in the fold has failed them */

	const NullableDatum *last_row; /* the one in the scan slot */
	bool has_warned;

	TupleTableSlot *recheck_slot;
	struct TotalsScan *totals; /* NULL if the keys come in their own order */
} MergeScanState;

/* merge_scan.c */
extern bool walk_input_nodes(PlanState *node, bool (*visit)(PlanState *, void *),
							 void *arg);
extern void rewind_inputs(MergeScanState *state);
extern NullableDatum *next_merged_key(MergeScanState *state);
extern void begin_key(MergeScanState *state);
extern void merge_row(MergeScanState *state, const NullableDatum *row);
extern NullableDatum *finish_key(MergeScanState *state);
extern TupleTableSlot *store_row(MergeScanState *state, const NullableDatum *row);

/* returned_keys.c */
typedef struct ReturnedKeys ReturnedKeys;

extern ReturnedKeys *returned_keys_begin(const CounterTable *table, EState *estate);
extern void returned_keys_add(ReturnedKeys *keys, const NullableDatum *key);
extern void returned_keys_index(ReturnedKeys *keys);
extern bool returned_keys_hold(const ReturnedKeys *keys, const NullableDatum *key);
extern void returned_keys_clear(ReturnedKeys *keys);
extern void returned_keys_end(ReturnedKeys *keys);

/* guards.c */
extern bool key_passes_guards(MergeScanState *state, const NullableDatum *row);
extern bool row_passes_screen(MergeScanState *state, const NullableDatum *row);

/* doubled.c */
extern bool may_have_doubled_rows(Relation leaf);
extern bool next_own_row(BucketScan *scan, int32 bucket, NullableDatum *row);

/* totals_scan.c */
extern struct TotalsScan *totals_scan_begin(MergeScanState *merge);
extern void totals_scan_add_rows(struct TotalsScan *scan, const NullableDatum *key);
extern NullableDatum *totals_scan_next(struct TotalsScan *scan);
extern void totals_scan_rewind(struct TotalsScan *scan);
extern void totals_scan_end(struct TotalsScan *scan);

#endif /* SC_MERGE_SCAN_H */
