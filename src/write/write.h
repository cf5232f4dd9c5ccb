/*
 * write.h
 *		The write path: collect, claim, upsert.
 */
#ifndef SC_WRITE_H
#define SC_WRITE_H

#include "write/spread.h"

/* Of all of a key's columns together; well within what an index entry holds */
#define MAX_KEY_BYTES 2000

typedef struct Writer Writer;
typedef struct TentativeWrite TentativeWrite;

typedef enum WriteMode
{
	WRITE_AT_COMMIT, /* nothing reads afterwards */
	WRITE_EARLY,	 /* the transaction goes on */
	WRITE_COMPACTED	 /* the same, and into the lowest free bucket */
} WriteMode;

/* Half of the locks that max_locks_per_transaction allows each backend by default */
#define WRITE_BATCH_ROWS 32

/* What a Storage is given to write */
typedef struct WriteBatch
{
	WriteMode mode;
	Oid caller; /* the role that the storage has checked, if it checks any */
	int count;
	NullableDatum *deltas[WRITE_BATCH_ROWS];
} WriteBatch;

/* collect.c */
extern CounterTable *check_row(CounterTable *root, const NullableDatum *row);
extern Size row_bytes(const CounterTable *table, const NullableDatum *row,
					  int ncolumns);
extern void check_key(const CounterTable *table, const NullableDatum *key);
extern void collect(CounterTable *root, const NullableDatum *row);

/* writer.c */
extern Writer *writer_begin(CounterTable *table, WriteMode mode, Oid caller);
extern void writer_add(Writer *writer, const NullableDatum *row);
extern void writer_end(Writer *writer);
extern void write_local_batch(CounterTable *table, const WriteBatch *batch);
extern struct BucketWrite *claim_buckets(CounterTable *table, WriteMode mode,
										 NullableDatum *const *deltas, int count);

/* tentative.c */
extern TentativeWrite *write_tentatively(CounterTable *table, NullableDatum **deltas,
										 int count);
extern void undo_tentative_write(const TentativeWrite *tentative);
extern void rehearse_upsert(CounterTable *root, NullableDatum *row);

/* flush.c */
extern bool write_tables_with_triggers(void);
extern bool write_all_pending(void);
extern void flush_table(Oid relid);
extern void flush_all_tables(void);

static inline Spreading
spreading_for(WriteMode mode)
{
	return mode == WRITE_COMPACTED ? SPREAD_NEVER : SPREAD_BY_CLOCK;
}

#endif /* SC_WRITE_H */
