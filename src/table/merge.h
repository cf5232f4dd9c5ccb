/*
 * merge.h
 *		How the values of a merged column combine, and come apart again.
 */
#ifndef SC_MERGE_H
#define SC_MERGE_H

#include "table/table.h"

typedef enum MergeKind
{
	MERGE_COUNT,	/* bigint addition */
	MERGE_SUM,		/* numeric addition */
	MERGE_EXTREME,	/* least or greatest */
	MERGE_LATEST,	/* the same, but an upper bound will do as a remainder */
	MERGE_FUNCTION, /* any other function of PostgreSQL's or ours */
	MERGE_AGGREGATE /* a user's aggregate */
} MergeKind;

typedef struct MergeRule
{
	MergeKind kind;
	const Column *column;
	FmgrInfo function; /* unless MERGE_COUNT or MERGE_AGGREGATE */
	FmgrInfo beats;	   /* for the first column of a bound */
	Oid aggregate;	   /* invalid if the type alone gave the rule */
	Oid owner;
	SPIPlanPtr plan;
} MergeRule;

/*
 * The merge of any number of rows with one key.  Counts may pass the range of
 * bigint on the way, so that the order of the rows never decides the outcome.
 */
typedef struct Fold
{
	const CounterTable *table;
	NullableDatum *row;
	int *wraps; /* by merged column: times past the top, less times past the bottom */
	int nrows;
} Fold;

extern bool type_merges_itself(Oid type);
extern void merge_rule_init(MergeRule *rule, const CounterTable *table,
							const Column *column, Oid aggregate);
extern void merge_rule_release(MergeRule *rule);
extern bool merges_without_user_code(const CounterTable *table);
extern bool merges_allow_parallel_mode(const CounterTable *table);

extern void row_merge(const CounterTable *table, NullableDatum *merged,
					  const NullableDatum *delta);
extern bool row_try_merge(const CounterTable *table, NullableDatum *merged,
						  const NullableDatum *delta);
extern bool rows_have_same_values(const CounterTable *table, const NullableDatum *a,
								  const NullableDatum *b);
extern bool row_is_zero(const CounterTable *table, const NullableDatum *row);
extern bool rows_always_subtract(const CounterTable *table);
extern const Column *row_subtract(const CounterTable *table, NullableDatum *whole,
								  const NullableDatum *part);

extern void fold_init(Fold *fold, const CounterTable *table);
extern void fold_add(Fold *fold, const NullableDatum *row);
extern bool fold_overflows(const Fold *fold);
extern NullableDatum *fold_result(const Fold *fold);

static inline void
fold_reset(Fold *fold)
{
	fold->nrows = 0;
}

#endif /* SC_MERGE_H */
