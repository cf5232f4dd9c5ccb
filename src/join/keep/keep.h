/*
 * keep.h
 *		Reading a count through joins, and filing the changes of its parts.
 */
#ifndef SC_JOIN_KEEP_H
#define SC_JOIN_KEEP_H

#include "utils/tuplestore.h"

#include "join/query/query.h"
#include "table/buckets.h"
#include "track/trust/trust.h"
#include "write/pending.h"

/* A base or a stage */
typedef struct ChainPart
{
	Oid view;
	bool is_base;
	TrackedParts base;
	StageCall stage;
	List *inputs;	 /* their positions in the chain */
	SPIPlanPtr plan; /* of the stage's changes; NULL until it is first run */
} ChainPart;

/* A count's parts, each after those that it reads, and last the count itself */
typedef struct Chain
{
	List *parts;
	CountSettings *settings;
	MemoryContextCallback release;
} Chain;

#define NO_COLUMN (-1)

/* How one part differs from what is filed */
typedef struct Changes
{
	CounterTable *table;	 /* NULL if it has not been needed */
	PendingSnapshot *deltas; /* NULL if there are none */
	MemoryContext context;	 /* that they are to last as long as */

	/* If the column is valid, only the groups that have this value there are worked out. */
	int wanted_column;
	NullableDatum wanted;
	FmgrInfo order; /* of that column and the value */

	/* For the stages that read it: the changed groups as filed, and as they are now */
	Tuplestorestate *replaced;
	Tuplestorestate *present;
	ItemPointerData *places; /* of the replaced rows, ascending */
	int64 nplaces;
} Changes;

/* The changes of all parts, in one snapshot */
typedef struct Evaluation
{
	CounterTable *count;
	Chain *chain;
	Snapshot snapshot;
	Changes *changes; /* by position in the chain */
} Evaluation;

/* chain.c */
extern bool has_additive_form(const CounterTable *table);
extern Oid whole_named_on(Oid relid);
extern List *part_trigger_arguments(Oid relid);
extern List *parts_of(Oid view);
extern List *bases_of(Oid view);
extern Chain *chain_of(CounterTable *count);
extern CounterTable *open_part(const CounterTable *count, Oid view, LOCKMODE lockmode);

/* changes.c */
extern void begin_unfiled_scan(BucketScan *scan, CounterTable *base, Snapshot snapshot);
extern bool next_unfiled_row(BucketScan *scan, NullableDatum *row);
extern TupleTableSlot *find_filed_row(BucketScan *filed, const NullableDatum *key);
extern NullableDatum *with_filed_row(const CounterTable *table, TupleTableSlot *filed,
									 const NullableDatum *delta);
extern Evaluation *evaluate_changes(CounterTable *count, Snapshot snapshot,
									const PendingSnapshot *pending, WantedKey wanted,
									LOCKMODE lockmode);
extern void end_evaluation(Evaluation *evaluation);
extern const PendingSnapshot *unfiled_deltas(CounterTable *count, Snapshot snapshot,
											 const PendingSnapshot *pending,
											 WantedKey wanted);
extern void read_even_if_stale(void (*read)(void *arg), void *arg);

/* wanted.c */
extern void choose_wanted_columns(Evaluation *evaluation, WantedKey wanted);
extern void prepare_wanted(Changes *changes, const CounterTable *count,
						   WantedKey wanted);
extern bool has_wanted_value(Changes *changes, const NullableDatum *key);
extern PendingScan *scan_wanted(Changes *changes, PendingStore *store,
								const PendingSnapshot *snapshot);

/* stage.c */
extern void add_change(Changes *changes, const NullableDatum *delta);
extern int compare_places(const void *a, const void *b);
extern void run_stage(Evaluation *evaluation, ChainPart *stage, Changes *changes);

/* filing.c */
extern bool lock_filing(Oid view, bool wait);
extern void file_changes(Oid view);
extern void file_afresh(Oid view);

#endif /* SC_JOIN_KEEP_H */
