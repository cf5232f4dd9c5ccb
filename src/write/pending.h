/*
 * pending.h
 *		This transaction's increments that are not yet written.
 */
#ifndef SC_PENDING_H
#define SC_PENDING_H

#include "lib/ilist.h"

#include "table/table.h"

typedef struct PendingStore PendingStore; /* the deltas of one leaf table */
typedef struct PendingScan PendingScan;

/* A store as it was at one moment, which later changes leave alone */
typedef struct PendingSnapshot
{
	PendingStore *store;
	uint64 epoch;
	CommandId command; /* of the query that took it */
	dlist_node link;
	MemoryContextCallback release;
} PendingSnapshot;

/* Selects the keys whose leading columns equal these values. */
typedef struct KeyPrefix
{
	int ncolumns;
	const NullableDatum *values;
	FmgrInfo *orders; /* key against value; NULL if they have the key's types */
} KeyPrefix;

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
extern void pending_close(void);
extern PendingStore *pending_store(Oid relid);
extern PendingSnapshot *pending_snapshot(Oid relid, CommandId command);
extern const PendingSnapshot *pending_snapshot_of(Oid relid, CommandId command);

/* pending_scan.c */
extern PendingScan *pending_scan_begin(PendingStore *store,
									   const PendingSnapshot *snapshot,
									   const KeyPrefix *prefix);
extern NullableDatum *pending_scan_next(PendingScan *scan);
extern void pending_scan_end(PendingScan *scan);
extern NullableDatum *pending_find(CounterTable *table, const NullableDatum *key,
								   CommandId *erased_by);
extern DeltaAge pending_age(CounterTable *table, const NullableDatum *key,
							CommandId command);

#endif /* SC_PENDING_H */
