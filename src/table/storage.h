/*
 * storage.h
 *		Where a bucket table's rows are: on this server, or on others.
 *
 * Code that probes or scans a bucket table itself needs the rows to be local.
 * All other code reaches them through these functions.
 */
#ifndef SC_STORAGE_H
#define SC_STORAGE_H

#include "table/merge.h"

struct Compaction;
struct WriteBatch;

typedef struct Storage
{
	/* The system that keeps the rows on other servers; NULL for the local storage */
	const char *remote_system;

	/* Does it keep the rows of this table?  The first registered storage to say so does. */
	bool (*holds)(Oid relid);

	/* Raises an error if the table cannot be written.  Called once for each description. */
	void (*check_writable)(const CounterTable *table);

	/* Adds a batch of deltas, each of another key; see write/writer.c. */
	void (*write)(CounterTable *table, const struct WriteBatch *batch);

	/* Adds a key's stored rows, as the active snapshot sees them, to the fold. */
	void (*read_key)(CounterTable *table, const NullableDatum *key, Fold *fold);

	/* Removes a key with its pending delta, and returns what it held, or NULL. */
	NullableDatum *(*reset_key)(CounterTable *table, const NullableDatum *key);

	/* The two passes of remove/compaction.c */
	void (*list_keys_to_compact)(struct Compaction *compaction, CounterTable *table);
	void (*compact_batch)(struct Compaction *compaction, CounterTable *table);

	/* Of a table and its partitions; negative if the caller cannot count them from here */
	int64 (*count_rows)(const CounterTable *root);

	/* The rest are optional. */

	/*
	 * Raises an error unless the current role will be able to write at commit.
	 * A storage with this function writes as that role, not as the table's owner.
	 */
	void (*check_caller)(const CounterTable *table);

	/* The bucket table that a relation on this server holds a part of, or InvalidOid */
	Oid (*table_of_shard)(Relation rel);

	/* Raises an error if one key's rows could be in different shards of the table. */
	void (*check_sharding)(Oid relid, AttrNumber bucket);

	/* From the event trigger; it may adjust the statement. */
	void (*before_ddl)(Node *statement);
} Storage;

extern List *storages; /* in the order of registration */

extern void register_storage(const Storage *storage);
extern const Storage *storage_of(Oid relid);
extern void refuse_distributed(const CounterTable *table, const char *what);

/* Are the rows on other servers? */
static inline bool
table_is_distributed(const CounterTable *table)
{
	return table->storage->remote_system != NULL;
}

/* The same for any relation */
static inline bool
is_distributed(Oid relid)
{
	return storage_of(relid)->remote_system != NULL;
}

#endif /* SC_STORAGE_H */
