/*
 * shardable.c
 *		Whether a table can be sharded, and what to change if not.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/htup_details.h"
#include "access/table.h"
#include "catalog/dependency.h"
#include "catalog/partition.h"
#include "catalog/pg_inherits.h"
#include "catalog/pg_proc.h"
#include "catalog/pg_type.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"
#include "utils/syscache.h"

#include "admin/admin.h"
#include "table/merge.h"
#include "table/node.h"
#include "table/role.h"
#include "table/sql.h"
#include "table/storage.h"
#include "typed/typed.h"

/*
 * The user's aggregate sc_merge for exactly this type, or InvalidOid.  It is
 * looked for in fixed places, and only now: the view then remembers it.
 */
Oid
find_merge_aggregate(Oid type, Oid table_schema)
{
	Oid schemas[] = {
		table_schema,
		GetSysCacheOid1(TYPEOID, Anum_pg_type_typnamespace, ObjectIdGetDatum(type)),
		extension_schema()};

	if (type_merges_itself(type))
		return InvalidOid;
	for (size_t i = 0; i < lengthof(schemas); i++)
	{
		Oid aggregate = GetSysCacheOid3(
			PROCNAMEARGSNSP, Anum_pg_proc_oid, CStringGetDatum("sc_merge"),
			PointerGetDatum(buildoidvector(&type, 1)), ObjectIdGetDatum(schemas[i]));

		if (OidIsValid(aggregate))
			return aggregate;
	}
	return InvalidOid;
}

void
report_unmergeable(const char *column, Oid type, const char *remedy)
{
	ereport(ERROR, errcode(ERRCODE_DATATYPE_MISMATCH),
			errmsg("column \"%s\" is neither key nor mergeable", column),
			errdetail(
				"Type %s is no counter type, and has no aggregate sc_merge in its own "
				"schema, the table's or the extension's.",
				format_type_be(type)),
			errhint("%s", remedy));
}

static const char *
nearest_counter_type(Oid type)
{
	switch (getBaseType(type))
	{
		case INT2OID:
		case INT4OID:
		case INT8OID:
			return "sc_count";
		case NUMERICOID:
		case FLOAT4OID:
		case FLOAT8OID:
			return "sc_sum";
		case DATEOID:
		case TIMESTAMPOID:
		case TIMESTAMPTZOID:
			return "sc_latest";
		default:
			return NULL;
	}
}

static void
check_mergeable(Relation rel, Form_pg_attribute attribute)
{
	const char *column = NameStr(attribute->attname);
	const char *nearest = nearest_counter_type(attribute->atttypid);
	char *change = nearest != NULL
					   ? psprintf("ALTER COLUMN %s TYPE %s.%s",
								  quote_identifier(column), extension_prefix(), nearest)
					   : psprintf("DROP COLUMN %s", quote_identifier(column));

	if (!type_merges_itself(attribute->atttypid) &&
		!OidIsValid(
			find_merge_aggregate(attribute->atttypid, RelationGetNamespace(rel))))
		report_unmergeable(column, attribute->atttypid,
						   psprintf("If that suits it, run: ALTER TABLE %s %s;",
									qualified_name(RelationGetRelid(rel)), change));
}

/* By attribute number */
Bitmapset *
index_key_columns(Oid index_oid)
{
	Relation index = index_open(index_oid, AccessShareLock);
	Bitmapset *columns = NULL;

	for (int i = 0; i < index->rd_index->indnkeyatts; i++)
		columns = bms_add_member(columns, index->rd_index->indkey.values[i]);
	index_close(index, NoLock);
	return columns;
}

static void
check_columns(Relation rel, Oid key_index)
{
	TupleDesc tupdesc = RelationGetDescr(rel);
	Bitmapset *keys = index_key_columns(key_index);
	int nmerged = 0;

	for (int i = 0; i < tupdesc->natts; i++)
		if (!TupleDescAttr(tupdesc, i)->attisdropped && !bms_is_member(i + 1, keys))
		{
			check_mergeable(rel, TupleDescAttr(tupdesc, i));
			nmerged++;
		}
	if (nmerged == 0)
		ereport(ERROR, errcode(ERRCODE_INVALID_TABLE_DEFINITION),
				errmsg("table \"%s\" has no column besides its key",
					   RelationGetRelationName(rel)),
				errhint("To count, run: ALTER TABLE %s ADD COLUMN n %s.sc_count;",
						qualified_name(RelationGetRelid(rel)), extension_prefix()));
}

static void
report_no_key(Relation rel)
{
	TupleDesc tupdesc = RelationGetDescr(rel);
	StringInfoData columns;

	initStringInfo(&columns);
	for (int i = 0; i < tupdesc->natts; i++)
	{
		Form_pg_attribute attribute = TupleDescAttr(tupdesc, i);

		if (!attribute->attisdropped && !type_merges_itself(attribute->atttypid) &&
			!OidIsValid(
				find_merge_aggregate(attribute->atttypid, RelationGetNamespace(rel))))
			appendStringInfo(&columns, "%s%s", columns.len > 0 ? ", " : "",
							 quote_identifier(NameStr(attribute->attname)));
	}
	ereport(ERROR, errcode(ERRCODE_INVALID_TABLE_DEFINITION),
			errmsg("table \"%s\" has no primary key", RelationGetRelationName(rel)),
			errhint("To say what is counted, run: ALTER TABLE %s ADD %s;",
					qualified_name(RelationGetRelid(rel)),
					columns.len > 0 ? psprintf("PRIMARY KEY (%s)", columns.data)
									: "COLUMN id integer DEFAULT 1 PRIMARY KEY"));
}

/* Found by query, since the relation cache hides one that is deferrable. */
static Oid
primary_key_index(Relation rel)
{
	spi_read_latest(psprintf(
		"SELECT indexrelid FROM pg_index WHERE indrelid = '%u' AND indisprimary",
		RelationGetRelid(rel)));
	if (SPI_processed == 0)
		report_no_key(rel);
	return spi_oid(0, 1);
}

/* What depends on a relation or its row type, each with the statement that drops it */
#define DEPENDENTS_SQL \
	"SELECT o.identity, CASE WHEN o.type = 'table column'" \
	" THEN format('ALTER TABLE %%s DROP COLUMN %%I', objid::regclass, attname)" \
	" WHEN o.type = 'composite type column'" \
	" THEN format('ALTER TYPE %%s DROP ATTRIBUTE %%I', objid::regclass, attname)" \
	" ELSE format('DROP %%s %%s', upper(o.type), o.identity) END" \
	" FROM pg_class c JOIN pg_type t ON t.oid = reltype" \
	" JOIN pg_depend d ON deptype = 'n' AND (refclassid, refobjid) IN" \
	"  ((c.tableoid, c.oid), (t.tableoid, t.oid), (t.tableoid, typarray))" \
	" LEFT JOIN pg_rewrite r ON (classid, objid) = (r.tableoid, r.oid)" \
	"  AND rulename = '_RETURN'" \
	" LEFT JOIN pg_attribute ON classid = c.tableoid" \
	"  AND (attrelid, attnum) = (objid, objsubid)," \
	" pg_identify_object(CASE WHEN r.oid IS NULL THEN classid ELSE c.tableoid END," \
	"  coalesce(ev_class, objid), objsubid) o" \
	" WHERE c.oid = '%u' AND ev_class IS DISTINCT FROM c.oid" \
	" AND o.type IN ('view', 'materialized view', 'rule', 'function', 'procedure'," \
	"  'aggregate', 'policy', 'type', 'table column', 'composite type column')" \
	" ORDER BY 2"

/*
 * These would follow a table that is sharded, and read its buckets as if they
 * were whole rows.  And they would keep a view from being dropped.
 */
void
refuse_dependents(Relation rel, const char *verb)
{
	spi_read_latest(psprintf(DEPENDENTS_SQL, RelationGetRelid(rel)));
	if (SPI_processed > 0)
		ereport(
			ERROR, errcode(ERRCODE_DEPENDENT_OBJECTS_STILL_EXIST),
			errmsg("cannot %s \"%s\" because %s depends on it", verb,
				   RelationGetRelationName(rel), spi_text(0, 1)),
			errhint("Create it again afterwards, and first run: %s;", spi_text(0, 2)));
}

/* A column list would leave out the bucket, and a filter would judge parts of values. */
static void
refuse_partial_publication(Relation rel)
{
	spi_read_latest(psprintf(
		"SELECT pubname FROM pg_publication_rel JOIN pg_publication p ON p.oid = prpubid"
		" WHERE prrelid = '%u' AND (prattrs IS NOT NULL OR prqual IS NOT NULL) ORDER BY 1",
		RelationGetRelid(rel)));
	if (SPI_processed > 0)
		ereport(
			ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
			errmsg("cannot shard \"%s\" because publication \"%s\" has only part of it",
				   RelationGetRelationName(rel), spi_text(0, 1)),
			errhint("Publish the bucket table afterwards, and first run: "
					"ALTER PUBLICATION %s DROP TABLE %s;",
					quote_identifier(spi_text(0, 1)),
					qualified_name(RelationGetRelid(rel))));
}

/* Each node would take the same rows for its own. */
static void
refuse_replicated_rows(Relation rel)
{
	Oid relid = RelationGetRelid(rel);
	SavedRole saved;

	if (!is_fed_by_other_nodes(relid))
		return;
	become_owner_of_rows(rel->rd_rel->relowner, &saved);
	spi_read_latest(psprintf("SELECT FROM %s LIMIT 1", qualified_name(relid)));
	restore_role(&saved);
	if (SPI_processed > 0)
		ereport(
			ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
			errmsg("cannot shard \"%s\" because its rows may be another node's",
				   RelationGetRelationName(rel)),
			errdetail("A subscription writes to it."),
			errhint("Shard it with its rows on one node, and empty on the others."));
}

static void
refuse_kind(Relation rel)
{
	const char *name = RelationGetRelationName(rel);
	Oid relid = RelationGetRelid(rel);

	if (OidIsValid(linked_view(relid, NULL)) || OidIsValid(bucket_table_of(relid)))
		ereport(ERROR, errcode(ERRCODE_WRONG_OBJECT_TYPE),
				errmsg("\"%s\" is already part of a counter", name));
	if (rel->rd_rel->relkind != RELKIND_RELATION &&
		rel->rd_rel->relkind != RELKIND_PARTITIONED_TABLE)
		ereport(ERROR, errcode(ERRCODE_WRONG_OBJECT_TYPE),
				errmsg("\"%s\" is not a table", name));
	if (rel->rd_rel->relispartition)
		ereport(ERROR, errcode(ERRCODE_WRONG_OBJECT_TYPE),
				errmsg("cannot shard partition \"%s\" alone", name),
				errhint("To shard the whole table, run: SELECT %s.sc_shard(%s);",
						extension_prefix(),
						quote_literal_cstr(qualified_name(
							llast_oid(get_partition_ancestors(relid))))));
	if (is_distributed(relid))
		ereport(
			ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
			errmsg("cannot shard distributed table \"%s\"", name),
			errhint("Call sc_shard() first, and then distribute the bucket table."));
	if (rel->rd_rel->relpersistence == RELPERSISTENCE_TEMP)
		ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
				errmsg("cannot shard temporary table \"%s\"", name),
				errdetail(
					"Only one session can write to it, so there is nothing to gain."));
}

/* Raises an error if the locked table cannot be sharded, or returns its key's index. */
Oid
check_shardable(Relation rel)
{
	Oid key_index;
	ListCell *cell;

	refuse_kind(rel);
	key_index = primary_key_index(rel);
	foreach(cell, find_all_inheritors(RelationGetRelid(rel), AccessExclusiveLock, NULL))
	{
		Relation part = table_open(lfirst_oid(cell), NoLock);

		refuse_unsupported(part, primary_key_index(part), true);
		refuse_dependents(part, "shard");
		refuse_partial_publication(part);
		refuse_replicated_rows(part);
		table_close(part, NoLock);
	}
	check_columns(rel, key_index);
	return key_index;
}
