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
#include "optimizer/optimizer.h"
#include "rewrite/rewriteHandler.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"
#include "utils/syscache.h"
#include "utils/typcache.h"

#include "ddl/ddl.h"
#include "support/role.h"
#include "support/sql.h"
#include "table/merge.h"
#include "table/node.h"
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

static bool
is_mergeable(Relation rel, Oid type)
{
	return type_merges_itself(type) ||
		   OidIsValid(find_merge_aggregate(type, RelationGetNamespace(rel)));
}

static bool
can_be_key(Oid type)
{
	return OidIsValid(lookup_type_cache(type, TYPECACHE_LT_OPR)->lt_opr);
}

/* The quoted names of an index's key columns, in its order */
static char *
key_column_list(Oid index_oid)
{
	Relation index = index_open(index_oid, AccessShareLock);
	StringInfoData columns;

	initStringInfo(&columns);
	for (int i = 0; i < index->rd_index->indnkeyatts; i++)
		appendStringInfo(
			&columns, "%s%s", i > 0 ? ", " : "",
			quote_identifier(get_attname(index->rd_index->indrelid,
										 index->rd_index->indkey.values[i], false)));
	index_close(index, NoLock);
	return columns.data;
}

/*
 * What the user has to decide before these columns can be in a primary key, or NULL
 * if no row has a null in them.
 */
static const char *
advice_on_nulls(Relation rel, const Bitmapset *columns)
{
	Oid relid = RelationGetRelid(rel);
	int attnum = -1;

	while ((attnum = bms_next_member(columns, attnum)) >= 0)
	{
		const char *column =
			quote_identifier(get_attname(relid, (AttrNumber) attnum, false));
		SavedRole saved;

		if (TupleDescAttr(RelationGetDescr(rel), attnum - 1)->attnotnull)
			continue;
		become_owner_of_rows(rel->rd_rel->relowner, &saved);
		spi_read_latest(psprintf("SELECT FROM %s WHERE num_nulls(%s) > 0 LIMIT 1",
								 qualified_name(relid), column));
		restore_role(&saved);
		if (SPI_processed > 0)
			return psprintf(
				"A key cannot be null, so choose a value that stands for NULL in "
				"column %s, and first run: UPDATE %s SET %s = <value> WHERE %s "
				"IS NOT DISTINCT FROM NULL;",
				column, qualified_name(relid), column, column);
	}
	return NULL;
}

/* Only the user knows whether an integer is an amount, or names a tenant. */
static void
check_mergeable(Relation rel, Oid key_index, Form_pg_attribute attribute)
{
	const char *table = qualified_name(RelationGetRelid(rel));
	const char *column = quote_identifier(NameStr(attribute->attname));
	const char *nearest = nearest_counter_type(attribute->atttypid);
	const char *on_nulls;
	StringInfoData hint;

	if (is_mergeable(rel, attribute->atttypid))
		return;
	initStringInfo(&hint);
	if (can_be_key(attribute->atttypid) &&
		(on_nulls = advice_on_nulls(rel, bms_make_singleton(attribute->attnum))) !=
			NULL)
		appendStringInfo(&hint, "It could be part of the key. %s ", on_nulls);
	else if (can_be_key(attribute->atttypid))
		appendStringInfo(
			&hint,
			"To make it part of the key, run: "
			"ALTER TABLE %s DROP CONSTRAINT %s, ADD PRIMARY KEY (%s, %s); ",
			table, quote_identifier(get_rel_name(key_index)),
			key_column_list(key_index), column);
	if (nearest != NULL)
		appendStringInfo(&hint,
						 "To %s, run: ALTER TABLE %s ALTER COLUMN %s TYPE %s.%s;",
						 strcmp(nearest, "sc_latest") == 0 ? "keep its latest value"
														   : "add up its values",
						 table, column, extension_prefix(), nearest);
	else
		appendStringInfo(&hint, "To do without it, run: ALTER TABLE %s DROP COLUMN %s;",
						 table, column);
	report_unmergeable(NameStr(attribute->attname), attribute->atttypid, hint.data);
}

/* For a column that a hint adds */
static const char *
unused_column_name(Relation rel, const char *wanted)
{
	const char *name = wanted;

	for (int i = 1; get_attnum(RelationGetRelid(rel), name) != InvalidAttrNumber; i++)
		name = psprintf("%s%d", wanted, i);
	return name;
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
			check_mergeable(rel, key_index, TupleDescAttr(tupdesc, i));
			nmerged++;
		}
	if (nmerged == 0)
		ereport(ERROR, errcode(ERRCODE_INVALID_TABLE_DEFINITION),
				errmsg("table \"%s\" has no column besides its key",
					   RelationGetRelationName(rel)),
				errhint("To count, run: ALTER TABLE %s ADD COLUMN %s %s.sc_count;",
						qualified_name(RelationGetRelid(rel)),
						unused_column_name(rel, "n"), extension_prefix()));
}

static void
report_no_key(Relation rel)
{
	TupleDesc tupdesc = RelationGetDescr(rel);
	Bitmapset *attnums = NULL;
	const char *on_nulls;
	StringInfoData columns;

	initStringInfo(&columns);
	for (int i = 0; i < tupdesc->natts; i++)
	{
		Form_pg_attribute attribute = TupleDescAttr(tupdesc, i);

		if (attribute->attisdropped || is_mergeable(rel, attribute->atttypid) ||
			!can_be_key(attribute->atttypid))
			continue;
		attnums = bms_add_member(attnums, attribute->attnum);
		appendStringInfo(&columns, "%s%s", columns.len > 0 ? ", " : "",
						 quote_identifier(NameStr(attribute->attname)));
	}
	on_nulls = advice_on_nulls(rel, attnums);
	ereport(ERROR, errcode(ERRCODE_INVALID_TABLE_DEFINITION),
			errmsg("table \"%s\" has no primary key", RelationGetRelationName(rel)),
			on_nulls != NULL
				? errhint("%s", on_nulls)
				: errhint("To say what is counted, run: ALTER TABLE %s ADD %s;",
						  qualified_name(RelationGetRelid(rel)),
						  columns.len > 0
							  ? psprintf("PRIMARY KEY (%s)", columns.data)
							  : psprintf("COLUMN %s integer DEFAULT 1 PRIMARY KEY",
										 unused_column_name(rel, "id"))));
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

/* A column of the key whose default differs for each row, or InvalidAttrNumber */
static AttrNumber
surrogate_column(Relation rel, Oid key_index)
{
	Bitmapset *keys = index_key_columns(key_index);
	int attnum = -1;

	while ((attnum = bms_next_member(keys, attnum)) >= 0)
		if (contain_volatile_functions(build_column_default(rel, attnum)))
			return (AttrNumber) attnum;
	return InvalidAttrNumber;
}

static bool
is_natural_key(Relation rel, Oid index, AttrNumber surrogate)
{
	Bitmapset *columns = index_key_columns(index);
	int attnum = -1;

	while ((attnum = bms_next_member(columns, attnum)) >= 0)
		if (attnum == surrogate ||
			type_merges_itself(
				TupleDescAttr(RelationGetDescr(rel), attnum - 1)->atttypid))
			return false;
	return true;
}

/* Triggers and foreign keys could keep the column from being dropped, and are refused first. */
#define OTHER_KEYS_SQL \
	"SELECT indexrelid FROM pg_index WHERE indrelid = '%u' AND indisunique AND indisvalid" \
	" AND NOT indisprimary AND indexprs IS NULL AND indpred IS NULL" \
	" AND NOT EXISTS (SELECT FROM pg_trigger WHERE tgrelid = indrelid" \
	"  AND (NOT tgisinternal OR tgconstrrelid <> 0)) ORDER BY 1"

/* Without its natural key, such a table would take each INSERT for a new counter. */
static void
refuse_surrogate_key(Relation rel, Oid key_index)
{
	Oid relid = RelationGetRelid(rel);
	AttrNumber surrogate = surrogate_column(rel, key_index);
	ListCell *cell;

	if (surrogate == InvalidAttrNumber)
		return;
	spi_read_latest(psprintf(OTHER_KEYS_SQL, relid));
	foreach(cell, spi_oids())
	{
		Oid index = lfirst_oid(cell);
		char *column = get_attname(relid, surrogate, false);
		char *table = qualified_name(relid);
		const char *on_nulls;

		if (!is_natural_key(rel, index, surrogate))
			continue;
		on_nulls = advice_on_nulls(rel, index_key_columns(index));
		/* The old key goes last, so that a step that fails leaves it in place. */
		ereport(
			ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
			errmsg("table \"%s\" cannot hold counters: \"%s\" is a second unique key",
				   RelationGetRelationName(rel), get_rel_name(index)),
			errdetail(
				"Rows are merged by the primary key, whose column \"%s\" gets a new value in each.",
				column),
			on_nulls != NULL
				? errhint("%s", on_nulls)
				: errhint("To make it the primary key, run: "
						  "ALTER TABLE %s DROP COLUMN %s, ADD PRIMARY KEY (%s); %s;",
						  table, quote_identifier(column), key_column_list(index),
						  OidIsValid(get_index_constraint(index))
							  ? psprintf("ALTER TABLE %s DROP CONSTRAINT %s", table,
										 quote_identifier(get_rel_name(index)))
							  : psprintf("DROP INDEX %s", qualified_name(index))));
	}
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

		/* These two would keep the others' hints from changing a column. */
		refuse_dependents(list_make1_oid(lfirst_oid(cell)), "shard");
		refuse_partial_publication(part);
		if (part == rel)
			refuse_surrogate_key(rel, key_index);
		refuse_unsupported(part, primary_key_index(part), true);
		refuse_replicated_rows(part);
		table_close(part, NoLock);
	}
	check_columns(rel, key_index);
	return key_index;
}
