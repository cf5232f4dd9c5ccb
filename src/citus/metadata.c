/*
 * metadata.c
 *		What Citus's catalogs say about a table.  We do not link against Citus.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/htup_details.h"
#include "access/stratnum.h"
#include "access/table.h"
#include "catalog/namespace.h"
#include "catalog/pg_namespace.h"
#include "utils/builtins.h"
#include "utils/fmgroids.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"

#include "citus/citus.h"

/* A search of a catalog by an indexed column, for the value of another */
typedef struct Search
{
	const char *catalog;
	const char *index;
	const char *by;
	RegProcedure equal;
	const char *wanted;
} Search;

static const Search distribution = {"pg_dist_partition",
									"pg_dist_partition_logical_relid_index",
									"logicalrelid", F_OIDEQ, "partkey"};
static const Search shard_parent = {"pg_dist_shard", "pg_dist_shard_shardid_index",
									"shardid", F_INT8EQ, "logicalrelid"};

/* InvalidOid where Citus is not installed */
static Oid
catalog_oid(const char *name)
{
	return get_relname_relid(name, PG_CATALOG_NAMESPACE);
}

static bool
look_up(const Search *search, Datum value, NullableDatum *result)
{
	Oid relid = catalog_oid(search->catalog);
	Relation rel;
	ScanKeyData key;
	SysScanDesc scan;
	HeapTuple tuple;

	if (!OidIsValid(relid))
		return false;
	rel = table_open(relid, AccessShareLock);
	ScanKeyInit(&key, get_attnum(relid, search->by), BTEqualStrategyNumber,
				search->equal, value);
	scan = systable_beginscan(rel, catalog_oid(search->index), true, NULL, 1, &key);
	tuple = systable_getnext(scan);
	if (tuple != NULL)
		result->value =
			heap_getattr(heap_copytuple(tuple), get_attnum(relid, search->wanted),
						 RelationGetDescr(rel), &result->isnull);
	systable_endscan(scan);
	table_close(rel, AccessShareLock);
	return tuple != NULL;
}

/* Are its rows in shards?  A reference table's are too. */
bool
citus_has_distributed(Oid relid)
{
	NullableDatum column;

	return look_up(&distribution, ObjectIdGetDatum(relid), &column);
}

/* No shard would then have all the rows of a key. */
void
refuse_distribution_by(Oid relid, AttrNumber bucket)
{
	NullableDatum column;

	if (look_up(&distribution, ObjectIdGetDatum(relid), &column) && !column.isnull &&
		((Var *) stringToNode(TextDatumGetCString(column.value)))->varattno == bucket)
		ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
				errmsg("bucket table \"%s\" is distributed by its bucket number",
					   get_rel_name(relid)),
				errhint("Distribute it by a column of its key."));
}

/* Citus appends a shard's number to the names of its triggers.  0 for any other name. */
static int64
shard_of_link(const char *trigger)
{
	size_t length = strlen(LINK_TRIGGER "_");

	if (strncmp(trigger, LINK_TRIGGER "_", length) != 0)
		return 0;
	return strtoi64(trigger + length, NULL, 10);
}

/* The distributed bucket table that this is a shard of, or InvalidOid */
Oid
table_of_shard(Relation rel)
{
	for (int i = 0; rel->trigdesc != NULL && i < rel->trigdesc->numtriggers; i++)
	{
		int64 shard = shard_of_link(rel->trigdesc->triggers[i].tgname);
		NullableDatum table;

		if (shard > 0 && look_up(&shard_parent, Int64GetDatum(shard), &table))
			return DatumGetObjectId(table.value);
	}
	return InvalidOid;
}

/*
 * Citus copies a table's triggers to a worker before the views on that table,
 * so there a link may have no view to name.
 */
void
loosen_link_on_worker(CreateTrigStmt *statement)
{
	if (statement->constrrel == NULL || !OidIsValid(catalog_oid(distribution.catalog)))
		return;
	if (shard_of_link(statement->trigname) > 0 ||
		(strcmp(statement->trigname, LINK_TRIGGER) == 0 &&
		 !OidIsValid(RangeVarGetRelid(statement->constrrel, NoLock, true))))
		statement->constrrel = NULL;
}
