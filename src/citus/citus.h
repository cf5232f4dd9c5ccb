/*
 * citus.h
 *		Bucket tables that Citus has distributed.
 *
 * The coordinator's table holds no rows, so where we would probe or scan it we
 * send a statement instead.  A query on the view goes to the shards as it is;
 * all rows of a key are in one, so each worker merges its own.
 */
#ifndef SC_CITUS_H
#define SC_CITUS_H

#include "nodes/parsenodes.h"
#include "utils/tuplestore.h"

#include "remove/remove.h"
#include "table/storage.h"
#include "write/write.h"

/* storage.c */
extern const Storage citus_storage;

/* metadata.c */
extern bool citus_has_distributed(Oid relid);
extern void refuse_distribution_by(Oid relid, AttrNumber bucket);
extern Oid table_of_shard(Relation rel);
extern void loosen_link_on_worker(CreateTrigStmt *statement);

/* statements.c */
extern bool remote_statement_is_running(void);
extern void remote_read(CounterTable *table, const NullableDatum *key, Fold *fold);
extern void remote_delete(const CounterTable *table, const NullableDatum *key,
						  const int32 *bucket, Fold *fold);
extern void remote_upsert(const CounterTable *table, NullableDatum **rows,
						  const int32 *buckets, int count);
extern int64 remote_count(const CounterTable *table);
extern void remote_find_wide_keys(const CounterTable *table, Tuplestorestate *keys);

/* write.c */
extern void citus_at_xact_end(void);
extern void remote_admit_writer(const CounterTable *table);
extern void remote_write(CounterTable *table, const WriteBatch *batch);

/* remove.c */
extern NullableDatum *remote_reset_key(CounterTable *table, const NullableDatum *key);
extern void remote_list_keys(Compaction *compaction, CounterTable *table);
extern void remote_compact_key(Compaction *compaction, CounterTable *table);

/* read.c */
extern void remote_read_init(void);

#endif /* SC_CITUS_H */
