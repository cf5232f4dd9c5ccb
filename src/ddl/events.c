/*
 * events.c
 *		Keeping counters sound through DDL that PostgreSQL would allow.
 *
 * These are the extension's event triggers.  Each does what every counter needs,
 * and then gives each kind its turn.
 */
#include "postgres.h"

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

#include "ddl/ddl.h"
#include "support/pinning.h"
#include "support/sql.h"
#include "table/kind.h"
#include "table/privileges.h"
#include "table/storage.h"

PG_FUNCTION_INFO_V1(sc_link);
PG_FUNCTION_INFO_V1(sc_before_ddl);
PG_FUNCTION_INFO_V1(sc_after_ddl);
PG_FUNCTION_INFO_V1(sc_after_drop);

/* The tables whose link went along with something else, by schema and name */
#define UNLINKED_TABLES_SQL \
	"SELECT address_names[1], address_names[2] FROM pg_event_trigger_dropped_objects()" \
	" WHERE object_type = 'trigger' AND address_names[3] = '" LINK_TRIGGER "'" \
	" AND NOT original"

#define DROPPED_VIEWS_SQL \
	"SELECT objid FROM pg_event_trigger_dropped_objects() WHERE object_type = 'view'"

/* The tables that lost a column, and InvalidOid for a merge aggregate */
#define DROPPED_PARTS_SQL \
	"SELECT CASE WHEN object_type = 'table column' THEN objid END" \
	" FROM pg_event_trigger_dropped_objects() WHERE object_type = 'table column'" \
	" OR object_type = 'aggregate' AND address_names[2] = 'sc_merge'"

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
	Oid relid;

	if (!statement->unique || !statement->concurrent)
		return;
	relid = RangeVarGetRelidExtended(statement->relation, ShareUpdateExclusiveLock, 0,
									 RangeVarCallbackOwnsRelation, NULL);
	if (OidIsValid(linked_view(relid, NULL)) && table_lookup(relid) != NULL)
		ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
				errmsg("bucket table \"%s\" cannot have a second unique key",
					   get_rel_name(relid)),
				errhint("To rebuild its key, use REINDEX CONCURRENTLY."));
}

/* This also loads the library, in time for hooks.c to see the command's side effects. */
Datum
sc_before_ddl(PG_FUNCTION_ARGS)
{
	Node *statement = event_statement(fcinfo);
	ListCell *cell;

	if (IsA(statement, IndexStmt))
		before_index((IndexStmt *) statement);

	foreach(cell, storages)
	{
		const Storage *storage = lfirst(cell);

		if (storage->before_ddl != NULL)
			storage->before_ddl(statement);
	}
	foreach(cell, counter_kinds)
	{
		const CounterKind *kind = lfirst(cell);

		if (kind->before_ddl != NULL)
			kind->before_ddl(statement);
	}
	PG_RETURN_VOID();
}

/* Writes come through the view, so it has to show every column. */
static void
refuse_hidden_columns(const CounterTable *table)
{
	if (table->kind->insert == NULL)
		return;
	for (int i = 0; i < table->ncolumns; i++)
		if (table->columns[i].view_attnum == InvalidAttrNumber)
			ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
					errmsg("cannot add column \"%s\" to bucket table \"%s\" alone",
						   table->columns[i].name, get_rel_name(table->relid)),
					errhint_add_column(table->relid));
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

/* If a new partition is a counter's, checks it and gives it a leaf's options. */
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
	Oid view = linked_view(table, NULL);
	Oid other = relid == view ? table : view;

	if (!OidIsValid(view) || bucket_table_of(view) != table ||
		(relid != view && relid != table) || owner_of(other) == owner)
		return;
	set_owner(other, owner);
	if (other == view)
		set_owner(table, owner); /* its partitions */
}

/* What every counter needs after a command, whatever its kind */
static void
follow_command(const DdlCommand *command)
{
	const Node *statement = command->statement;
	bool attaches = OidIsValid(command->attached);
	ListCell *cell;

	/* Otherwise the TRIGGER privilege would be enough to have a table dropped. */
	foreach(cell, command->effects.linked_tables)
	{
		check_owner(lfirst_oid(cell));
		if (get_rel_relkind(lfirst_oid(cell)) == RELKIND_VIEW)
			read_as_invoker(lfirst_oid(cell));
	}

	foreach(cell,
			IsA(statement, CreateTrigStmt) ? command->effects.touched_tables : NIL)
		if (get_rel_relkind(lfirst_oid(cell)) == RELKIND_VIEW)
			(void) fire_always(lfirst_oid(cell), NULL);
	if (OidIsValid(command->detached))
		release_partition(command->detached);
	if (OidIsValid(command->reowned))
		follow_owner(command->reowned, command->new_owner);

	foreach(cell, command->effects.touched_tables)
		if (OidIsValid(linked_view(lfirst_oid(cell), NULL)))
			check_bucket_table(lfirst_oid(cell),
							   IsA(statement, IndexStmt) &&
								   ((const IndexStmt *) statement)->concurrent);
	foreach(cell, attaches ? list_make1_oid(command->attached)
						   : command->effects.new_partitions)
		adopt_partition(lfirst_oid(cell), attaches);
}

Datum
sc_after_ddl(PG_FUNCTION_ARGS)
{
	DdlCommand command = describe_command(event_statement(fcinfo));
	int guc_level = pin_session_settings();
	ListCell *cell;

	spi_connect();
	command.effects = command_effects();
	follow_command(&command);
	foreach(cell, counter_kinds)
	{
		const CounterKind *kind = lfirst(cell);

		if (kind->after_ddl != NULL)
			kind->after_ddl(&command);
	}
	spi_finish();
	AtEOXact_GUC(false, guc_level);
	PG_RETURN_VOID();
}

static List *
dropped_oids(SPIPlanPtr *plan, const char *sql)
{
	spi_read_kept(plan, sql);
	return spi_oids();
}

/* The tables whose link went because their view did */
static List *
orphaned_tables(void)
{
	static SPIPlanPtr unlinked_tables;
	static SPIPlanPtr dropped_views;
	List *orphans = NIL;

	spi_read_kept(&unlinked_tables, UNLINKED_TABLES_SQL);
	for (uint64 i = 0; i < SPI_processed; i++)
	{
		Oid relid =
			get_relname_relid(spi_text(i, 2), get_namespace_oid(spi_text(i, 1), true));

		if (OidIsValid(relid) && !get_rel_relispartition(relid))
			orphans = lappend_oid(orphans, relid);
	}
	if (orphans == NIL || dropped_oids(&dropped_views, DROPPED_VIEWS_SQL) == NIL)
		return NIL;
	return orphans;
}

/* Whoever drops one column with CASCADE does not mean to lose all the others. */
static void
refuse_dropping_a_part(List *orphans)
{
	static SPIPlanPtr dropped_parts;
	ListCell *cell;

	foreach(cell, dropped_oids(&dropped_parts, DROPPED_PARTS_SQL))
		if (!OidIsValid(lfirst_oid(cell)) || list_member_oid(orphans, lfirst_oid(cell)))
			ereport(
				ERROR, errcode(ERRCODE_DEPENDENT_OBJECTS_STILL_EXIST),
				errmsg("cannot drop a column or merge aggregate of bucket table \"%s\"",
					   get_rel_name(linitial_oid(orphans))),
				errdetail("The whole counter would go with it."),
				errhint("First drop the counter%s.",
						drops_sharded_table()
							? ", or make it a plain table with sc_unshard()"
							: ""));
}

/* A bucket table cannot depend on the view that depends on it, so it is dropped here. */
Datum
sc_after_drop(PG_FUNCTION_ARGS)
{
	Node *statement = event_statement(fcinfo);
	DropBehavior behavior =
		IsA(statement, DropStmt) ? ((DropStmt *) statement)->behavior : DROP_CASCADE;
	int guc_level = pin_session_settings();
	List *orphans;
	ListCell *cell;

	spi_connect();
	if ((orphans = orphaned_tables()) != NIL)
		refuse_dropping_a_part(orphans);
	foreach(cell, orphans)
		refuse_losing_counts(lfirst_oid(cell));
	foreach(cell, orphans)
		drop_relation(lfirst_oid(cell), behavior);
	foreach(cell, counter_kinds)
	{
		const CounterKind *kind = lfirst(cell);

		if (kind->after_drop != NULL)
			kind->after_drop();
	}
	spi_finish();
	AtEOXact_GUC(false, guc_level);
	PG_RETURN_VOID();
}
