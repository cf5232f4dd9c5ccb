/*
 * route.c
 *		Finding the partition that holds a key.
 *
 * The executor's tuple routing keeps relations open until its statement ends,
 * which a row trigger cannot arrange, so this descends the bounds itself.  It
 * locks only the partitions on the way down.
 */
#include "postgres.h"

#include "access/table.h"
#include "partitioning/partbounds.h"
#include "partitioning/partdesc.h"
#include "storage/sinval.h"
#include "utils/partcache.h"
#include "utils/rel.h"

#include "table/table.h"

/* The position among the partitions, or -1 if only a default would take it */
static int
search_bounds(PartitionKey by, PartitionBoundInfo bounds, Datum *values, bool *isnull)
{
	bool equal = false;
	int offset;

	if (by->strategy == PARTITION_STRATEGY_HASH)
		return bounds
			->indexes[compute_partition_hash_value(by->partnatts, by->partsupfunc,
												   by->partcollation, values, isnull) %
					  bounds->nindexes];
	if (by->strategy == PARTITION_STRATEGY_LIST)
	{
		offset = partition_list_bsearch(by->partsupfunc, by->partcollation, bounds,
										values[0], &equal);
		return offset >= 0 && equal ? bounds->indexes[offset] : -1;
	}
	offset = partition_range_datum_bsearch(by->partsupfunc, by->partcollation, bounds,
										   by->partnatts, values, &equal);
	return bounds->indexes[offset + 1];
}

static Datum
key_column(const CounterTable *table, const NullableDatum *key, AttrNumber attnum)
{
	for (int i = 0; i < table->nkeys; i++)
		if (table->columns[i].attnum == attnum && !key[i].isnull)
			return key[i].value;
	ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
			errmsg("bucket table %s must be partitioned by its key columns only",
				   table->name));
}

static Oid
child_for_key(const CounterTable *parent, const NullableDatum *key)
{
	Relation rel = open_bucket_table(parent);
	PartitionKey by = RelationGetPartitionKey(rel);
	PartitionDesc partitions = RelationGetPartitionDesc(rel, true);
	Datum values[PARTITION_MAX_KEYS];
	bool isnull[PARTITION_MAX_KEYS] = {false};
	Oid child = InvalidOid;

	Assert(by->partnatts > 0);
	for (int i = 0; i < by->partnatts; i++)
		values[i] = key_column(parent, key, by->partattrs[i]);
	if (partitions->nparts > 0)
	{
		int position = search_bounds(by, partitions->boundinfo, values, isnull);

		if (position < 0)
			position = partitions->boundinfo->default_index;
		if (position >= 0)
			child = partitions->oids[position];
	}
	table_close(rel, NoLock);
	return child;
}

/*
 * The locked leaf table for a key, or NULL if it has no partition.  The caller
 * has locked the root.
 */
CounterTable *
table_for_key(CounterTable *root, const NullableDatum *key, LOCKMODE lockmode)
{
	CounterTable *table = root;

	while (table->partitioned)
	{
		uint64 messages_before = SharedInvalidMessageCounter;
		Oid child = child_for_key(table, key);

		if (!OidIsValid(child))
			return NULL;
		lock_relation_until_end(child, lockmode);

		/* While we waited, ATTACH may have taken the key from a default partition. */
		if (SharedInvalidMessageCounter == messages_before ||
			child_for_key(table, key) == child)
		{
			table = table_get(child);
			check_same_layout(root, table->root);
		}
	}
	return table;
}
