/*
 * events.c
 *		Keeping counters sound through DDL that PostgreSQL would allow.
 */
#include "postgres.h"

#include "access/relation.h"
#include "access/table.h"
#include "access/xact.h"
#include "catalog/dependency.h"
#include "catalog/namespace.h"
#include "catalog/pg_inherits.h"
#include "catalog/pg_trigger.h"
#include "commands/event_trigger.h"
#include "commands/tablecmds.h"
#include "commands/trigger.h"
#include "storage/lmgr.h"
#include "utils/guc.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"

#include "admin/admin.h"
#include "citus/citus.h"
#include "table/owner.h"

PG_FUNCTION_INFO_V1(sc_link);
PG_FUNCTION_INFO_V1(sc_before_ddl);
PG_FUNCTION_INFO_V1(sc_after_ddl);
PG_FUNCTION_INFO_V1(sc_after_drop);

/* The bucket tables that a command changed, or made another table refer to */
#define AFFECTED_TABLES_SQL \
	"SELECT DISTINCT tgrelid FROM pg_event_trigger_ddl_commands() c, LATERAL (" \
	" SELECT objid WHERE classid = 'pg_class'::regclass" \
	" UNION ALL SELECT indrelid FROM pg_index WHERE indexrelid = objid" \
	" UNION ALL SELECT tgrelid FROM pg_trigger WHERE oid = objid" \
	" UNION ALL SELECT ev_class FROM pg_rewrite WHERE oid = objid" \
	" UNION ALL SELECT confrelid FROM pg_constraint WHERE conrelid = objid" \
	" UNION ALL SELECT d.objid FROM pg_depend d WHERE c.classid = 'pg_type'::regclass" \
	"  AND d.refclassid = c.classid AND d.refobjid = c.objid" \
	" UNION ALL SELECT inhparent FROM pg_inherits WHERE inhrelid = objid) affected (relid)," \
	" LATERAL (SELECT tgrelid FROM pg_trigger" \
	"  WHERE tgrelid = relid AND tgname = '" LINK_TRIGGER "' OFFSET 0) link"

/* The tables whose link went because their view did */
#define ORPHANED_TABLES_SQL \
	"SELECT c.oid FROM pg_event_trigger_dropped_objects() d, pg_namespace n, pg_class c" \
	" WHERE d.object_type = 'trigger' AND d.address_names[3] = '" LINK_TRIGGER "'" \
	" AND NOT d.original AND n.nspname = d.address_names[1]::name AND c.relnamespace = n.oid" \
	" AND c.relname = d.address_names[2]::name AND NOT c.relispartition" \
	" AND EXISTS (SELECT FROM pg_event_trigger_dropped_objects() WHERE object_type = 'view')"

/* Was a merge aggregate dropped, or a column of one of those tables? */
#define DROPPED_PART_SQL \
	"SELECT objid FROM pg_event_trigger_dropped_objects()" \
	" WHERE object_type = 'aggregate' AND address_names[2] = 'sc_merge'" \
	" OR object_type = 'table column' AND objid IN (" ORPHANED_TABLES_SQL ")"

/* The link trigger only marks a table. */
Datum
sc_link(PG_FUNCTION_ARGS)
{
	return PointerGetDatum(NULL);
}

/* A unique index that failed to build CONCURRENTLY would stay, and stop every write. */
static void
before_index(const IndexStmt *statement)
{
	Relation rel;
	Oid relid;

	if (!statement->unique || !statement->concurrent)
		return;
	relid = RangeVarGetRelidExtended(statement->relation, ShareUpdateExclusiveLock, 0,
									 RangeVarCallbackOwnsRelation, NULL);
	rel = relation_open(relid, NoLock);
	if (OidIsValid(linked_view(rel, NULL)) && table_lookup(relid) != NULL)
		ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
				errmsg("bucket table \"%s\" cannot have a second unique key",
					   RelationGetRelationName(rel)),
				errhint("To rebuild its key, use REINDEX CONCURRENTLY."));
	relation_close(rel, NoLock);
}

Datum
sc_before_ddl(PG_FUNCTION_ARGS)
{
	Node *statement = event_statement(fcinfo);

	if (IsA(statement, IndexStmt))
		before_index((IndexStmt *) statement);
	else if (IsA(statement, CreateTrigStmt))
		loosen_link_on_worker((CreateTrigStmt *) statement);
	PG_RETURN_VOID();
}

/* Writes come through the view, so it has to show every column. */
static void
refuse_hidden_columns(const CounterTable *table)
{
	if (strcmp(table->kind, KIND_TYPED) != 0 && strcmp(table->kind, KIND_NAMED) != 0)
		return;
	for (int i = 0; i < table->ncolumns; i++)
		if (table->columns[i].view_attnum == InvalidAttrNumber)
			ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
					errmsg("cannot add column \"%s\" to bucket table \"%s\" alone",
						   table->columns[i].name, get_rel_name(table->relid)),
					errhint("Add columns to a counter with sc_add_column()."));
}

/* If what is wrong outlasts the error, the hint says how to remove it. */
static void
check_bucket_table(Oid relid, bool outlasts_error)
{
	CounterTable *table;
	Relation rel;

	LockRelationOid(relid, AccessShareLock);
	if ((table = table_lookup(relid)) == NULL)
		return;
	rel = table_open(relid, NoLock);
	if (outlasts_error)
		refuse_unsupported(rel, table->index, true);
	else
		refuse_addition(rel, table->index);
	table_close(rel, NoLock);
	refuse_hidden_columns(table);
}

static void
adopt_partition(Oid relid, bool existed)
{
	ListCell *cell;

	if (table_lookup(relid) == NULL)
		return;
	foreach(cell, find_all_inheritors(relid, NoLock, NULL))
		check_bucket_table(lfirst_oid(cell), existed);
	set_leaf_options(relid);
}

/*
 * DETACH leaves a partition its copy of the link, mistaking it for part of a
 * foreign key.  The table could not be attached again, and would be dropped
 * with the view.
 */
static void
release_partition(Oid relid)
{
	Oid link = get_trigger_oid(relid, LINK_TRIGGER, true);
	ObjectAddress trigger;

	if (!OidIsValid(link) ||
		deleteDependencyRecordsForClass(TriggerRelationId, link, TriggerRelationId,
										DEPENDENCY_PARTITION_PRI) == 0)
		return;
	deleteDependencyRecordsForClass(TriggerRelationId, link, RelationRelationId,
									DEPENDENCY_PARTITION_SEC);
	CommandCounterIncrement();
	ObjectAddressSet(trigger, TriggerRelationId, link);
	performDeletion(&trigger, DROP_RESTRICT, PERFORM_DELETION_INTERNAL);
	CommandCounterIncrement();
}

/*
 * The view reads its bucket table with its owner's rights, so each follows the
 * other.  Describing the counter could fail here, if its merge aggregate has
 * already been given to the new owner.
 */
static void
follow_owner(Oid relid, Oid owner)
{
	Oid table = get_rel_relkind(relid) == RELKIND_VIEW ? bucket_table_of(relid) : relid;
	Relation rel = OidIsValid(table) ? try_relation_open(table, AccessShareLock) : NULL;
	Oid view;
	Oid other;
	bool differs;

	if (rel == NULL)
		return;
	view = linked_view(rel, NULL);
	relation_close(rel, NoLock);
	if (!OidIsValid(view) || bucket_table_of(view) != table ||
		(relid != view && relid != table))
		return;

	other = relid == view ? table : view;
	rel = relation_open(other, NoLock);
	differs = rel->rd_rel->relowner != owner;
	relation_close(rel, NoLock);
	if (differs)
		set_owner(other, owner);
	if (differs && other == view)
		set_owner(table, owner); /* its partitions */
}

Datum
sc_after_ddl(PG_FUNCTION_ARGS)
{
	static SPIPlanPtr affected_tables;
	Node *statement = event_statement(fcinfo);
	Oid attached = attached_partition(statement);
	bool concurrent;
	Oid detached = detached_partition(statement, &concurrent);
	Oid owner = InvalidOid;
	Oid reowned = reowned_relation(statement, &owner);
	int guc_level;
	ListCell *cell;

	/* Otherwise the TRIGGER privilege would be enough to have a table dropped. */
	if (IsA(statement, CreateTrigStmt) &&
		strcmp(((CreateTrigStmt *) statement)->trigname, LINK_TRIGGER) == 0)
		check_owner(
			RangeVarGetRelid(((CreateTrigStmt *) statement)->relation, NoLock, false));

	guc_level = pin_session_settings();
	spi_connect();
	if (OidIsValid(detached))
		release_partition(detached);
	if (OidIsValid(reowned))
		follow_owner(reowned, owner);
	foreach(cell, spi_query_oids(&affected_tables, AFFECTED_TABLES_SQL))
		check_bucket_table(lfirst_oid(cell), IsA(statement, IndexStmt) &&
												 ((IndexStmt *) statement)->concurrent);
	foreach(cell,
			OidIsValid(attached) ? list_make1_oid(attached) : created_partitions())
		adopt_partition(lfirst_oid(cell), OidIsValid(attached));
	spi_finish();
	AtEOXact_GUC(false, guc_level);
	PG_RETURN_VOID();
}

/* A bucket table cannot depend on the view that depends on it, so it is dropped here. */
Datum
sc_after_drop(PG_FUNCTION_ARGS)
{
	static SPIPlanPtr orphaned_tables;
	static SPIPlanPtr dropped_parts;
	Node *statement = event_statement(fcinfo);
	DropBehavior behavior =
		IsA(statement, DropStmt) ? ((DropStmt *) statement)->behavior : DROP_CASCADE;
	int guc_level = pin_session_settings();
	List *orphans;
	ListCell *cell;

	spi_connect();
	orphans = spi_query_oids(&orphaned_tables, ORPHANED_TABLES_SQL);

	/* Whoever drops one column with CASCADE does not mean to lose all the others. */
	if (orphans != NIL && spi_query_oids(&dropped_parts, DROPPED_PART_SQL) != NIL)
		ereport(ERROR, errcode(ERRCODE_DEPENDENT_OBJECTS_STILL_EXIST),
				errmsg("cannot drop a column or merge aggregate of bucket table \"%s\"",
					   get_rel_name(linitial_oid(orphans))),
				errdetail("The whole counter would go with it."),
				errhint("First drop the counter, or make it a plain table with "
						"sc_unshard()."));
	foreach(cell, orphans)
		drop_relation(lfirst_oid(cell), behavior);
	spi_finish();
	AtEOXact_GUC(false, guc_level);
	PG_RETURN_VOID();
}
