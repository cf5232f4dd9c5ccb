/*
 * shard.c
 *		sc_shard, sc_add_column and sc_unshard.
 *
 * The user's table itself becomes the bucket table, so its rows, partitions,
 * indexes and storage settings stay where they are.  Each function locks the
 * counter exclusively, and runs its DDL as the caller, who must own it.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/relation.h"
#include "access/xact.h"
#include "catalog/dependency.h"
#include "catalog/pg_constraint.h"
#include "catalog/pg_inherits.h"
#include "commands/comment.h"
#include "commands/defrem.h"
#include "commands/tablespace.h"
#include "commands/trigger.h"
#include "parser/parse_type.h"
#include "storage/lmgr.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"

#include "ddl/ddl.h"
#include "remove/remove.h"
#include "support/arguments.h"
#include "support/role.h"
#include "support/sql.h"
#include "table/kind.h"
#include "table/node.h"
#include "table/privileges.h"
#include "table/storage.h"
#include "typed/typed.h"
#include "write/write.h"

PG_FUNCTION_INFO_V1(sc_shard);
PG_FUNCTION_INFO_V1(sc_add_column);
PG_FUNCTION_INFO_V1(sc_unshard);

const CounterKind typed_kind = {
	.name = "typed",
	.runs_on_any_storage = true,
	.takes_policies = true,
	.is_sharded_table = true,
	.insert = collect,
	.write_hint = INSERT_THE_DIFFERENCE,
};

/* What to make the primary key again from */
typedef struct PrimaryKey
{
	char *name;
	char *comment;
	char *index_comment;
	char *columns; /* without the bucket */
	char *options_clause;
	char *tablespace_clause;
} PrimaryKey;

static PrimaryKey
drop_primary_key(Oid relid, Oid index_oid, bool has_bucket)
{
	Relation index = index_open(index_oid, AccessShareLock);
	Oid constraint = get_index_constraint(index_oid);
	Oid tablespace = index->rd_rel->reltablespace;
	StringInfoData columns;
	PrimaryKey key;

	initStringInfo(&columns);
	for (int i = 0; i < index->rd_index->indnkeyatts - (has_bucket ? 1 : 0); i++)
		appendStringInfo(&columns, "%s%s", i > 0 ? ", " : "",
						 quote_identifier(get_attname(
							 relid, index->rd_index->indkey.values[i], false)));
	index_close(index, NoLock);

	key.name = get_rel_name(index_oid);
	key.comment = GetComment(constraint, ConstraintRelationId, 0);
	key.index_comment = GetComment(index_oid, RelationRelationId, 0);
	key.columns = columns.data;
	key.options_clause = options_clause(index_oid, "WITH");
	key.tablespace_clause =
		OidIsValid(tablespace)
			? psprintf(" USING INDEX TABLESPACE %s",
					   quote_identifier(get_tablespace_name(tablespace)))
			: "";
	spi_run("ALTER TABLE %s DROP CONSTRAINT %s", qualified_name(relid),
			quote_identifier(key.name));
	return key;
}

static void
add_primary_key(Oid relid, const PrimaryKey *key, const char *bucket)
{
	ListCell *cell;

	spi_run("ALTER TABLE %s ADD CONSTRAINT %s PRIMARY KEY (%s%s%s)%s%s",
			qualified_name(relid), quote_identifier(key->name), key->columns,
			bucket != NULL ? ", " : "", bucket != NULL ? quote_identifier(bucket) : "",
			key->options_clause, key->tablespace_clause);
	CreateComments(get_relname_relid(key->name, get_rel_namespace(relid)),
				   RelationRelationId, 0, key->index_comment);
	CreateComments(get_relation_constraint_oid(relid, key->name, false),
				   ConstraintRelationId, 0, key->comment);

	/* A replica identity that named the old index went with it. */
	foreach(cell, find_all_inheritors(relid, NoLock, NULL))
	{
		Relation rel = relation_open(lfirst_oid(cell), NoLock);
		bool named_index = rel->rd_rel->relreplident == REPLICA_IDENTITY_INDEX;

		relation_close(rel, NoLock);
		if (named_index)
			spi_run("ALTER TABLE %s REPLICA IDENTITY DEFAULT",
					qualified_name(lfirst_oid(cell)));
	}
}

/* "bucket", unless the user has a column of that name or is about to add one */
static char *
choose_bucket_name(Oid relid, const char *new_column)
{
	char *name = "bucket";

	while (get_attnum(relid, name) != InvalidAttrNumber ||
		   strcmp(name, new_column) == 0)
		name = psprintf("sc_%s", name);
	return name;
}

/* The query of a table's first view.  The table is as the user made it. */
static char *
first_view_query(Relation rel, Oid key_index, const char *table_name,
				 const char *bucket)
{
	TupleDesc tupdesc = RelationGetDescr(rel);
	Bitmapset *keys = index_key_columns(key_index);
	List *aggregates = NIL;
	StringInfoData columns;

	initStringInfo(&columns);
	for (int i = 0; i < tupdesc->natts; i++)
	{
		Form_pg_attribute attribute = TupleDescAttr(tupdesc, i);

		if (attribute->attisdropped)
			continue;
		appendStringInfo(&columns, "%s%s", columns.len > 0 ? ", " : "",
						 quote_identifier(NameStr(attribute->attname)));
		if (!bms_is_member(attribute->attnum, keys))
			aggregates = lappend_oid(
				aggregates,
				find_merge_aggregate(attribute->atttypid, RelationGetNamespace(rel)));
	}
	return psprintf("SELECT %s FROM %s WHERE %s", columns.data, table_name,
					per_key_condition(bucket, aggregates));
}

/* Returns the view. */
static Oid
shard(Oid relid)
{
	Relation rel = relation_open(relid, AccessExclusiveLock);
	Oid key_index = check_shardable(rel);
	Oid schema = RelationGetNamespace(rel);
	Oid owner = rel->rd_rel->relowner;
	char *name = get_rel_name(relid);
	char *view_name = qualified_name(relid);
	char *new_name = ChooseRelationName(name, NULL, "buckets", schema, false);
	char *table_name = quote_qualified_identifier(get_namespace_name(schema), new_name);
	char *bucket = choose_bucket_name(relid, "");
	char *query = first_view_query(rel, key_index, table_name, bucket);
	PrimaryKey key;
	Oid view;

	relation_close(rel, NoLock);
	spi_run("ALTER TABLE %s RENAME TO %s", view_name, quote_identifier(new_name));
	key = drop_primary_key(relid, key_index, false);
	spi_run("ALTER TABLE %s ADD COLUMN %s integer NOT NULL DEFAULT %d", table_name,
			quote_identifier(bucket), first_own_bucket());
	/* A dump of the schema would carry this node's number to others. */
	if (first_own_bucket() != 0)
		spi_run("ALTER TABLE %s ALTER COLUMN %s DROP DEFAULT", table_name,
				quote_identifier(bucket));
	add_primary_key(relid, &key, bucket);
	set_leaf_options(relid);

	spi_run("CREATE VIEW %s AS %s", view_name, query);
	view = get_relname_relid(name, schema);
	set_owner(view, owner);
	transfer_properties(relid, view);
	spi_run("%s", write_trigger_sql(view));
	spi_run("CREATE TRIGGER sc_refuse_update BEFORE UPDATE ON %s "
			"FOR EACH STATEMENT EXECUTE FUNCTION %s._sc_view_write()",
			view_name, extension_prefix());
	create_link(relid, view, typed_kind.name);

	/* Describing it checks the aggregates. */
	return counter_open(view, AccessExclusiveLock)->view;
}

/* Locks a sharded table exclusively, and writes what is pending for it. */
static CounterTable *
open_sharded(Oid view, const char *function)
{
	CounterTable *table;

	check_owner(view);
	table = counter_open(view, AccessExclusiveLock);
	if (table->kind != &typed_kind)
		ereport(ERROR, errcode(ERRCODE_WRONG_OBJECT_TYPE),
				errmsg("\"%s\" is a %s counter, not a sharded table",
					   get_rel_name(view), table->kind->name));
	refuse_distributed(table, function);
	(void) find_all_inheritors(table->relid, AccessExclusiveLock, NULL);
	flush_table(table->relid);
	return table;
}

static void
drop_link(const CounterTable *table)
{
	drop_trigger(get_trigger_oid(table->relid, LINK_TRIGGER, false));
}

static char *
view_column_name(const CounterTable *table, const Column *column)
{
	return get_attname(table->view, column->view_attnum, false);
}

static void
rename_column(const CounterTable *table, const char *from, const char *to)
{
	if (strcmp(from, to) != 0)
		spi_run("ALTER TABLE %s RENAME COLUMN %s TO %s", table->name,
				quote_identifier(from), quote_identifier(to));
}

/*
 * Gives the table's columns the view's names, by way of others in case two were
 * swapped.  The bucket column gives way to them, and its name is returned.
 */
static char *
follow_column_names(const CounterTable *table, const char *new_column)
{
	char *bucket = choose_bucket_name(table->view, new_column);
	List *renamed = NIL;
	ListCell *cell;

	if (strcmp(bucket, table->bucket.name) != 0)
		rename_column(table, table->bucket.name, "sc_renaming");
	for (int i = 0; i < table->ncolumns; i++)
		if (strcmp(table->columns[i].name,
				   view_column_name(table, &table->columns[i])) != 0)
		{
			rename_column(table, table->columns[i].name, psprintf("sc_renaming_%d", i));
			renamed = lappend_int(renamed, i);
		}
	foreach(cell, renamed)
		rename_column(table, psprintf("sc_renaming_%d", lfirst_int(cell)),
					  view_column_name(table, &table->columns[lfirst_int(cell)]));
	rename_column(table, get_attname(table->relid, table->bucket.attnum, false),
				  bucket);
	return bucket;
}

static char *
view_column_list(const CounterTable *table)
{
	StringInfoData columns;

	initStringInfo(&columns);
	for (int attnum = 1; attnum <= table->ncolumns; attnum++)
		appendStringInfo(
			&columns, "%s%s", attnum > 1 ? ", " : "",
			quote_identifier(get_attname(table->view, (AttrNumber) attnum, false)));
	return columns.data;
}

static void
add_column(Oid view, const char *name, Oid type, int32 typmod)
{
	CounterTable *table = open_sharded(view, "sc_add_column()");
	Oid aggregate = find_merge_aggregate(type, get_rel_namespace(table->relid));
	List *aggregates = NIL;
	char *bucket;

	if (get_attnum(view, name) != InvalidAttrNumber)
		ereport(ERROR, errcode(ERRCODE_DUPLICATE_COLUMN),
				errmsg("column \"%s\" of counter \"%s\" already exists", name,
					   get_rel_name(view)));
	if (!type_merges_itself(type) && !OidIsValid(aggregate))
		report_unmergeable(name, type,
						   "Use a counter type such as sc_count or sc_sum.");
	for (int i = 0; i < table->nvalues; i++)
		aggregates = lappend_oid(aggregates, table->merges[i].aggregate);
	aggregates = lappend_oid(aggregates, aggregate);

	/* Without its link the table may disagree with the view for a moment. */
	drop_link(table);
	bucket = follow_column_names(table, name);
	/* A domain's default would go into every bucket. */
	spi_run("ALTER TABLE %s ADD COLUMN %s %s DEFAULT NULL", table->name,
			quote_identifier(name), format_type_with_typemod(type, typmod));
	spi_run("ALTER TABLE %s ALTER COLUMN %s DROP DEFAULT", table->name,
			quote_identifier(name));
	/* Replacing a view replaces its options too. */
	spi_run("CREATE OR REPLACE VIEW %s%s AS SELECT %s, %s FROM %s WHERE %s",
			qualified_name(view), options_clause(view, "WITH"), view_column_list(table),
			quote_identifier(name), table->name, per_key_condition(bucket, aggregates));
	create_link(table->relid, view, typed_kind.name);
	(void) counter_open(view, AccessExclusiveLock);
}

/* What the user attached to the view would go with it, unnoticed. */
static void
refuse_attachments(Oid view)
{
	refuse_dependents(list_make1_oid(view), "unshard");
	spi_read_latest(
		psprintf("SELECT 'TRIGGER', tgname FROM pg_trigger WHERE tgrelid = '%u'"
				 " AND tgname NOT IN ('sc_write', 'sc_refuse_update') UNION ALL"
				 " SELECT 'RULE', rulename FROM pg_rewrite WHERE ev_class = '%u'"
				 " AND rulename <> '_RETURN' ORDER BY 1, 2",
				 view, view));
	if (SPI_processed > 0)
		ereport(ERROR, errcode(ERRCODE_DEPENDENT_OBJECTS_STILL_EXIST),
				errmsg("cannot unshard \"%s\" because %s depends on it",
					   get_rel_name(view), spi_text(0, 2)),
				errhint("Create it again afterwards, and first run: DROP %s %s ON %s;",
						spi_text(0, 1), quote_identifier(spi_text(0, 2)),
						qualified_name(view)));
}

/* Compaction cannot see a bucket that was added after the transaction's snapshot. */
static void
check_compacted(const CounterTable *table)
{
	StringInfoData keys;
	SavedRole saved;

	if (!IsolationUsesXactSnapshot())
		return;
	initStringInfo(&keys);
	for (int i = 0; i < table->nkeys; i++)
		appendStringInfo(&keys, "%s%s", i > 0 ? ", " : "",
						 quote_identifier(table->columns[i].name));
	become_owner_of_rows(table->owner, &saved);
	spi_read_latest(psprintf("SELECT FROM %s GROUP BY %s HAVING count(*) > 1 LIMIT 1",
							 table->name, keys.data));
	restore_role(&saved);
	if (SPI_processed > 0)
		ereport(ERROR, errcode(ERRCODE_T_R_SERIALIZATION_FAILURE),
				errmsg("could not serialize access due to concurrent update"),
				errdetail("Another transaction changed counter \"%s\".",
						  get_rel_name(table->view)),
				errhint("The transaction might succeed if retried."));
}

static void
unshard(Oid view)
{
	CounterTable *table = open_sharded(view, "sc_unshard()");
	List *leaves = leaf_tables(table->relid, NoLock);
	char *name = get_rel_name(view);
	Oid schema = get_rel_namespace(view);
	Progress progress;
	PrimaryKey key;
	char *bucket;
	List *indexes;
	ListCell *cell;

	refuse_attachments(view);
	progress_start(&progress);
	foreach(cell, leaves)
		compact_table(view, lfirst_oid(cell), COMPACT_COMPLETELY, &progress);
	check_compacted(table);

	indexes = take_totals_indexes(table);
	drop_link(table);
	bucket = follow_column_names(table, "");
	transfer_properties(view, table->relid);
	spi_run("DROP VIEW %s", qualified_name(view));

	key = drop_primary_key(table->relid, table->index, true);
	spi_run("ALTER TABLE %s DROP COLUMN %s", table->name, quote_identifier(bucket));
	foreach(cell, leaves)
		rewrite_frozen(lfirst_oid(cell));
	add_primary_key(table->relid, &key, NULL);
	give_plain_indexes(indexes, table->relid);
	foreach(cell, leaves)
		spi_run("ALTER TABLE %s RESET (vacuum_truncate, toast.vacuum_truncate)",
				qualified_name(lfirst_oid(cell)));

	if (schema != get_rel_namespace(table->relid))
		spi_run("ALTER TABLE %s SET SCHEMA %s", table->name,
				quote_identifier(get_namespace_name(schema)));
	if (strcmp(name, get_rel_name(table->relid)) != 0)
		spi_run("ALTER TABLE %s RENAME TO %s", qualified_name(table->relid),
				quote_identifier(name));
}

Datum
sc_shard(PG_FUNCTION_ARGS)
{
	Oid relid = DatumGetObjectId(required_argument(fcinfo, 0, "counters").value);
	int guc_level = begin_ddl("sc_shard()");
	List *indexes;

	check_owner(relid);
	LockRelationOid(relid, AccessExclusiveLock);
	indexes = take_plain_indexes(relid);
	give_totals_indexes(indexes, shard(relid));
	end_ddl(guc_level);
	PG_RETURN_VOID();
}

Datum
sc_add_column(PG_FUNCTION_ARGS)
{
	Oid view = DatumGetObjectId(required_argument(fcinfo, 0, "counters").value);
	char *name = TextDatumGetCString(required_argument(fcinfo, 1, "column_name").value);
	char *type_name =
		TextDatumGetCString(required_argument(fcinfo, 2, "column_type").value);
	int guc_level;
	Oid type;
	int32 typmod;

	/* The type's name is the caller's, so it resolves through the caller's search_path. */
	parse_type_name(type_name, &type, &typmod);
	guc_level = begin_ddl("sc_add_column()");
	add_column(view, name, type, typmod);
	end_ddl(guc_level);
	PG_RETURN_VOID();
}

Datum
sc_unshard(PG_FUNCTION_ARGS)
{
	Oid view = DatumGetObjectId(required_argument(fcinfo, 0, "counters").value);
	int guc_level = begin_ddl("sc_unshard()");

	unshard(view);
	end_ddl(guc_level);
	PG_RETURN_VOID();
}
