/*
 * upsert.h
 *		The SPI statements that change a bucket table.
 */
#ifndef SC_UPSERT_H
#define SC_UPSERT_H

#include "write/claim.h"

/* A claimed bucket and what it is to hold */
typedef struct BucketWrite
{
	Claim claim;
	NullableDatum *row;
	bool missed; /* set if the row changed after it was probed, and was left alone */
} BucketWrite;

extern void upsert_buckets(CounterTable *table, BucketWrite *writes, int count);
extern bool try_upsert_buckets(CounterTable *table, BucketWrite *writes, int count);
extern void release_claims(const BucketWrite *writes, int count);
extern void delete_locked_rows(CounterTable *table, List *tids);

/* busy_row.c */
extern void upsert_busy_bucket(CounterTable *table, BucketWrite *write);

#endif /* SC_UPSERT_H */
