/*
 * source.c
 *		Which tables can be tracked, and what is asked of one that is.
 */
#include "postgres.h"

#include "access/relation.h"
#include "access/sysattr.h"
#include "access/tableam.h"
#include "catalog/catalog.h"
#include "catalog/partition.h"
#include "catalog/pg_inherits.h"
#include "miscadmin.h"
#include "optimizer/optimizer.h"
#include "storage/bufmgr.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"
#include "utils/rls.h"
#include "utils/snapmgr.h"

#include "table/storage.h"
#include "table/table.h"
#include "track/query/query.h"

static void
refuse_source(Oid relid, const char *problem, const char *remedy)
{
	ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
			errmsg("\"%s\" cannot be tracked: %s", get_rel_name(relid), problem),
			errhint("%s", remedy));
}

/* The source, or one of its partitions */
void
check_source_table(Oid relid)
{
	char kind = get_rel_relkind(relid);

	if ((kind != RELKIND_RELATION && kind != RELKIND_PARTITIONED_TABLE) ||
		IsCatalogRelationOid(relid))
		refuse_source(relid, "it is not an ordinary table",
					  "Track the table that holds the rows.");
	if (is_distributed(relid))
		refuse_source(relid, "Citus keeps its rows in shards",
					  "Write to a sharded table beside it, in the same transaction.");
	if (get_rel_persistence(relid) != RELPERSISTENCE_PERMANENT)
		refuse_source(
			relid, "it is temporary or unlogged",
			"Its rows can vanish without a trigger firing. Use a logged table.");
	if (kind == RELKIND_RELATION && find_inheritance_children(relid, NoLock) != NIL)
		refuse_source(relid, "other tables inherit from it",
					  "Use declarative partitioning.");
}

/* Triggers see every row, so the query must too. */
void
check_row_security(Oid source, Oid owner)
{
	if (check_enable_rls(source, owner, true) == RLS_ENABLED)
		refuse_source(
			source, "row security hides rows from the counter's owner",
			"Track it as a role that bypasses row security, such as the table's owner.");
}

/* Raises an error unless the table and all its partitions can be tracked. */
void
check_source(Oid source, Oid owner)
{
	ListCell *cell;

	foreach(cell, find_all_inheritors(source, AccessShareLock, NULL))
		check_source_table(lfirst_oid(cell));
	check_row_security(source, owner);
}

/* Does this session hold this very lock? */
bool
is_locked_in(Oid relid, LOCKMODE lockmode)
{
	LOCKTAG tag;

	SET_LOCKTAG_RELATION(tag, MyDatabaseId, relid);
	return holds_lock(&tag, lockmode);
}

/* Is a statement or a cursor of this session using the table, under this lock? */
bool
is_in_use_under(Oid relid, LOCKMODE lockmode)
{
	Relation rel;
	bool is_open;

	if (!is_locked_in(relid, lockmode) ||
		(rel = try_relation_open(relid, NoLock)) == NULL)
		return false;
	is_open = rel->rd_refcnt > 1;
	relation_close(rel, NoLock);
	return is_open;
}

/* With its partitions, until the transaction ends */
void
lock_whole_source(Oid source, LOCKMODE lockmode)
{
	lock_relation_until_end(source, lockmode);
	(void) find_all_inheritors(source, lockmode, NULL);
}

/*
 * A statement keeps the triggers that it began with.  CheckTableNotInUse would also
 * refuse a transaction that only has a cursor open, or a deferred check to make.
 */
void
refuse_running_write(Oid source)
{
	ListCell *cell;

	foreach(cell, find_all_inheritors(source, NoLock, NULL))
		if (is_in_use_under(lfirst_oid(cell), RowExclusiveLock))
			ereport(ERROR, errcode(ERRCODE_OBJECT_IN_USE),
					errmsg("cannot change the triggers of \"%s\" while a statement in "
						   "this session is writing to it",
						   get_rel_name(lfirst_oid(cell))));
}

/* True only if the table, or each partition of it, has never been written since it was empty. */
bool
holds_no_rows(Oid relid)
{
	bool empty = true;
	ListCell *cell;

	foreach(cell, leaf_tables(relid, AccessShareLock))
	{
		Relation rel = relation_open(lfirst_oid(cell), AccessShareLock);

		empty = empty && RelationGetNumberOfBlocks(rel) == 0;
		relation_close(rel, NoLock);
	}
	return empty;
}

/* The version of a row that a trigger or a scan has just been given.  The caller drops the slot. */
TupleTableSlot *
fetch_row_version(Relation rel, ItemPointer tid)
{
	TupleTableSlot *slot = table_slot_create(rel, NULL);

	if (!ItemPointerIsValid(tid) ||
		!table_tuple_fetch_row_version(rel, tid, SnapshotAny, slot))
		elog(ERROR, "could not fetch a row of \"%s\" again",
			 RelationGetRelationName(rel));
	return slot;
}

/* Are the table's rows among the source's? */
bool
is_within_source(Oid relid, Oid source)
{
	return relid == source || (get_rel_relispartition(relid) &&
							   list_member_oid(get_partition_ancestors(relid), source));
}

static bool
may_select_columns(const TrackedQuery *query, Oid role)
{
	Bitmapset *columns = NULL;
	int member = -1;

	pull_varattnos(query_clauses(query), 1, &columns);
	while ((member = bms_next_member(columns, member)) >= 0)
	{
		AttrNumber attnum = (AttrNumber) (member + FirstLowInvalidHeapAttributeNumber);

		if (attnum <= 0 || pg_attribute_aclcheck(query->source, attnum, role,
												 ACL_SELECT) != ACLCHECK_OK)
			return false;
	}
	return columns != NULL;
}

/* The whole table, or each column that the query names */
bool
may_read_source(const TrackedQuery *query, Oid role)
{
	return pg_class_aclcheck(query->source, role, ACL_SELECT) == ACLCHECK_OK ||
		   may_select_columns(query, role);
}

/* The triggers will show the owner every value that the query reads. */
void
check_source_privileges(const TrackedQuery *query, Oid owner)
{
	if (!may_read_source(query, owner) ||
		pg_class_aclcheck(query->source, owner, ACL_TRIGGER) != ACLCHECK_OK)
		ereport(ERROR, errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
				errmsg("permission denied for table %s", get_rel_name(query->source)),
				errdetail(
					"Tracking a table takes the SELECT and TRIGGER privileges on it."));
}

/* What follows the table's name and a dot */
const char *
source_column_sql(Oid source, int attnum)
{
	return attnum == InvalidAttrNumber
			   ? "*"
			   : quote_identifier(get_attname(source, (AttrNumber) attnum, false));
}

/* For a table that a user names.  Its rows are not all of its counter, until the commit. */
void
refuse_bucket_table(Oid relid)
{
	char *link = NULL;

	if (OidIsValid(linked_view(relid, &link)))
		refuse_source(relid, "it belongs to a counter",
					  "Track a query on the counter's view.");
}
