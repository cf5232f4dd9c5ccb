/*
 * buckets.h
 *		Index scans over the stored rows of a bucket table.
 */
#ifndef SC_BUCKETS_H
#define SC_BUCKETS_H

#include "access/genam.h"
#include "executor/tuptable.h"

#include "table/table.h"

typedef enum ScanScope
{
	SCAN_TABLE,
	SCAN_KEY,
	SCAN_FROM_BUCKET, /* the key's buckets from this one on */
	SCAN_BUCKET
} ScanScope;

/* Where a row was found: the start of its HOT chain, which its updates leave in place */
typedef struct RowPlace
{
	Buffer buffer; /* not pinned; invalid for no place */
	ItemPointerData root;
} RowPlace;

typedef struct BucketScan
{
	CounterTable *table;
	Snapshot snapshot;
	ScanScope scope;
	Oid index_oid; /* the key's, or before the first seek any that starts with the key */
	Relation heap;
	Relation index; /* this and scan are NULL until the first seek */
	IndexScanDesc scan;
	TupleTableSlot *slot; /* the row found */
	RowPlace place;
	bool passed_dead; /* since the last seek, an index entry led to no row */
} BucketScan;

extern void bucket_scan_begin(BucketScan *scan, CounterTable *table, Snapshot snapshot,
							  ScanScope scope);
extern void bucket_scan_seek(BucketScan *scan, const NullableDatum *key, int32 bucket);
extern bool bucket_scan_next_entry(BucketScan *scan);
extern bool bucket_scan_next(BucketScan *scan);
extern void remember_place(const BucketScan *scan, uint32 hash, int32 bucket);
extern bool bucket_scan_revisit(BucketScan *scan, const NullableDatum *key, uint32 hash,
								int32 bucket);
extern void bucket_scan_end(BucketScan *scan);
extern int32 read_stored_row(const CounterTable *table, TupleTableSlot *slot,
							 NullableDatum *row);
extern bool key_is_stored(CounterTable *table, const NullableDatum *key,
						  Snapshot snapshot);
extern int64 count_rows_up_to(Oid leaf, Snapshot snapshot, int64 limit);

/* serializable.c */
extern void serializable_note_read(CounterTable *table, const NullableDatum *key,
								   Snapshot snapshot);
extern void serializable_note_write(CounterTable *table, const NullableDatum *key);

#endif /* SC_BUCKETS_H */
