/*
 * claim.h
 *		Taking a bucket for oneself without waiting for it.
 */
#ifndef SC_CLAIM_H
#define SC_CLAIM_H

#include "access/tableam.h"
#include "storage/lock.h"

#include "table/buckets.h"
#include "write/spread.h"

/* The advisory lock functions of SQL use classes 1 and 2, and can reach no other. */
#define BUCKET_LOCK_CLASS 0x5343
#define KEY_LOCK_CLASS 0x5344
#define BRIEF_KEY_LOCK_CLASS 0x5345
#define GATE_LOCK_CLASS 0x5346
#define KIND_LOCK_CLASS 0x5348 /* for a lock on a table that its kind needs */

/* Looks at buckets as they are now, whatever any snapshot says. */
typedef struct Probe
{
	BucketScan scan;
	SnapshotData dirty;
	Snapshot reader; /* if set, rows that it cannot see count as busy */
} Probe;

typedef struct Claim
{
	LOCKTAG lock;
	bool locked;
	int32 bucket;
	bool has_row; /* if so, it is in the probe's slot */
	ItemPointerData tid;
	TransactionId xmin;
	TransactionId holder; /* who is using the row, if that is why it was not free */
} Claim;

extern void probe_begin(Probe *probe, CounterTable *table, Snapshot reader);
extern void probe_end(Probe *probe);

extern bool claim_if_free(Probe *probe, const NullableDatum *key, uint32 hash,
						  int32 bucket, Claim *claim);
extern void claim_any_bucket(Probe *probe, const NullableDatum *key,
							 Spreading spreading, bool may_settle, Claim *claim);
extern void claim_and_wait(CounterTable *table, const NullableDatum *key, uint32 hash,
						   int32 bucket, Claim *claim);
extern void wait_for_bucket(const CounterTable *table, uint32 hash,
							const Claim *refused);
extern void claim_own_row(Claim *claim, int32 bucket, ItemPointerData tid,
						  TransactionId xmin);
extern bool claim_until_commit(const CounterTable *table, uint32 hash, int32 bucket);
extern void claim_release(const Claim *claim);

extern TM_Result lock_scanned_row(BucketScan *scan, uint32 hash, bool wait,
								  TupleTableSlot *locked);
extern void lock_key_briefly(const CounterTable *table, uint32 hash, Claim *claim);
extern void lock_whole_key(const CounterTable *table, uint32 hash, Claim *claim);

#endif /* SC_CLAIM_H */
