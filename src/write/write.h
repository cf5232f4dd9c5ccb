/*
 * write.h
 *		The write path: collect, claim, upsert.
 */
#ifndef SC_WRITE_H
#define SC_WRITE_H

#include "table/table.h"

/* Of all of a key's columns together; well within what an index entry holds */
#define MAX_KEY_BYTES 2000

typedef struct Writer Writer;

typedef enum WriteMode
{
	WRITE_AT_COMMIT, /* nothing reads afterwards */
	WRITE_EARLY,	 /* the transaction goes on */
	WRITE_FOLDED	 /* the same, and into the lowest free bucket */
} WriteMode;

/* collect.c */
extern CounterTable *check_row(CounterTable *root, const NullableDatum *row);
extern void check_key(const CounterTable *table, const NullableDatum *key);
extern void collect(CounterTable *root, const NullableDatum *row);

/* writer.c */
extern Writer *writer_begin(CounterTable *table, WriteMode mode, Oid caller);
extern void writer_add(Writer *writer, const NullableDatum *row);
extern void writer_end(Writer *writer);

/* flush.c */
typedef void (*DeltaWriter)(CounterTable *table, const NullableDatum *delta,
							WriteMode mode);

extern void flush_init(void);
extern void flush_delegate(const char *kind, DeltaWriter write_delta);
extern bool write_pending(Oid relid, WriteMode mode);
extern void flush_table(Oid relid);

/* commit.c */
/* Returns whether it may have run a user's function. */
typedef bool (*CommitStep)(bool preparing);

extern void commit_init(void);
extern void commit_add_step(CommitStep step);
extern bool commit_has_begun(void);
extern void commit_before_other_callbacks(void);

/* foreign.c */
extern void foreign_init(void);

#endif /* SC_WRITE_H */
