/*
 * pending.h
 *		This transaction's increments that are not yet written.
 */
#ifndef SC_PENDING_H
#define SC_PENDING_H

#include "access/sdir.h"

#include "table/table.h"

typedef struct PendingStore PendingStore; /* the deltas of one leaf table */
typedef struct PendingScan PendingScan;

/* The moment at which a query started.  Through it, later changes are not seen. */
typedef struct PendingSnapshot PendingSnapshot;

/* A place in the order of keys, given by values for their leading columns */
typedef struct KeyBound
{
	int ncolumns; /* 0 for no bound */
	const NullableDatum *values;
	/* Each compares a key column with its value.  NULL, or one NULL, for the key's type. */
	FmgrInfo **orders;
	bool exclusive;
} KeyBound;

typedef struct KeyRange
{
	KeyBound lower;
	KeyBound upper;
	bool is_one_key; /* both bounds are this whole key, in its own types */
} KeyRange;

/* When a key's delta was added, against the start of a query that reads the table */
typedef enum DeltaAge
{
	DELTA_EARLIER,
	DELTA_LATER,
	DELTA_BOTH
} DeltaAge;

extern void pending_init(void);
extern void pending_add(CounterTable *table, const NullableDatum *row);
extern void pending_erase(CounterTable *table, const NullableDatum *key,
						  CommandId command);
extern void pending_discard(Oid relid);
extern List *pending_tables(void);
extern List *ever_pending_tables(void);
extern void pending_make_room(void);
extern void pending_pin(const PendingStore *store);
extern bool pending_keys_hold(Oid row_type);
extern void pending_close(void);
extern void pending_at_subxact_end(bool committed, SubTransactionId subxact,
								   SubTransactionId parent);
extern void pending_at_xact_end(void);
extern PendingStore *pending_store(CounterTable *table,
								   const PendingSnapshot *snapshot);
extern Oid pending_added_by(const PendingStore *store);
extern const PendingSnapshot *pending_snapshot(Oid relid);
extern const PendingSnapshot *pending_snapshot_for(MemoryContext query);
extern const PendingSnapshot *pending_snapshot_of_nothing(void);
extern SubTransactionId pending_changed_in(void);
extern const PendingSnapshot *pending_snapshot_of(MemoryContext query);

/* private.c */
extern PendingSnapshot *private_deltas_begin(CounterTable *table,
											 MemoryContext context);
extern void private_deltas_add(PendingSnapshot *deltas, const NullableDatum *row);

/* key_index.c */
extern int64 pending_count(const PendingStore *store);

/* pending_scan.c */
extern PendingScan *pending_scan_begin(PendingStore *store,
									   const PendingSnapshot *snapshot,
									   const KeyRange *range, ScanDirection direction);
extern NullableDatum *pending_scan_next(PendingScan *scan);
extern int64 pending_scan_keys_read(const PendingScan *scan);
extern void pending_scan_end(PendingScan *scan);
extern int pending_list(const PendingStore *store, NullableDatum **deltas, int most);
extern NullableDatum *pending_find_as_of(CounterTable *table, const NullableDatum *key,
										 const PendingSnapshot *snapshot,
										 CommandId *erased_by);
extern DeltaAge pending_age(CounterTable *table, const NullableDatum *key,
							MemoryContext query);

/* key_index.c */
extern PendingStore *key_index_if_worthwhile(PendingStore *store, const int *order);
extern void key_index_was_missed(PendingStore *store, const int *order,
								 int64 keys_read);

static inline KeyRange
range_of_key(const CounterTable *table, const NullableDatum *key)
{
	KeyBound bound = {.ncolumns = table->nkeys, .values = key};

	return (KeyRange){bound, bound, true};
}

/* The key's delta as it is now */
static inline NullableDatum *
pending_find(CounterTable *table, const NullableDatum *key, CommandId *erased_by)
{
	return pending_find_as_of(table, key, NULL, erased_by);
}

#endif /* SC_PENDING_H */
