/*
 * events.c
 *		Keeping counters sound through DDL that PostgreSQL would allow.
 */
#include "postgres.h"

#include "access/table.h"
#include "catalog/dependency.h"
#include "catalog/namespace.h"
#include "catalog/pg_inherits.h"
#include "commands/event_trigger.h"
#include "commands/trigger.h"
#include "storage/lmgr.h"
#include "utils/guc.h"
#include "utils/lsyscache.h"

#include "admin/admin.h"
#include "table/owner.h"

PG_FUNCTION_INFO_V1(sc_link);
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

/* The link trigger only marks a table. */
Datum
sc_link(PG_FUNCTION_ARGS)
{
	return PointerGetDatum(NULL);
}

static void
check_bucket_table(Oid relid)
{
	CounterTable *table;
	Relation rel;

	LockRelationOid(relid, AccessShareLock);
	if ((table = table_lookup(relid)) == NULL)
		return;
	rel = table_open(relid, NoLock);
	refuse_unsupported(rel, table->index, true);
	table_close(rel, NoLock);
}

static void
adopt_partition(Oid relid)
{
	ListCell *cell;

	if (table_lookup(relid) == NULL)
		return;
	foreach(cell, find_all_inheritors(relid, NoLock, NULL))
		check_bucket_table(lfirst_oid(cell));
	set_leaf_options(relid);
}

/* The view reads its bucket table with its owner's rights, so the table follows it. */
static void
follow_owner(Oid view, Oid owner)
{
	CounterTable *table;

	if (get_rel_relkind(view) != RELKIND_VIEW || !OidIsValid(bucket_table_of(view)))
		return;
	table = table_lookup(bucket_table_of(view));
	if (table != NULL && table->view == view && table->owner != owner)
		set_owner(table->relid, owner);
}

Datum
sc_after_ddl(PG_FUNCTION_ARGS)
{
	static SPIPlanPtr affected_tables;
	Node *statement = event_statement(fcinfo);
	Oid attached = attached_partition(statement);
	Oid owner = InvalidOid;
	Oid reowned = reowned_relation(statement, &owner);
	int guc_level;
	ListCell *cell;

	/* Otherwise the TRIGGER privilege would be enough to have a table dropped. */
	if (IsA(statement, CreateTrigStmt) &&
		strcmp(((CreateTrigStmt *) statement)->trigname, LINK_TRIGGER) == 0)
		check_owner(
			RangeVarGetRelid(((CreateTrigStmt *) statement)->relation, NoLock, false));

	guc_level = pin_search_path();
	spi_connect();
	foreach(cell, spi_query_oids(&affected_tables, AFFECTED_TABLES_SQL))
		check_bucket_table(lfirst_oid(cell));
	foreach(cell,
			OidIsValid(attached) ? list_make1_oid(attached) : created_partitions())
		adopt_partition(lfirst_oid(cell));
	if (OidIsValid(reowned))
		follow_owner(reowned, owner);
	spi_finish();
	AtEOXact_GUC(false, guc_level);
	PG_RETURN_VOID();
}

/* A bucket table cannot depend on the view that depends on it, so it is dropped here. */
Datum
sc_after_drop(PG_FUNCTION_ARGS)
{
	static SPIPlanPtr orphaned_tables;
	Node *statement = event_statement(fcinfo);
	DropBehavior behavior =
		IsA(statement, DropStmt) ? ((DropStmt *) statement)->behavior : DROP_CASCADE;
	int guc_level = pin_search_path();
	ListCell *cell;

	spi_connect();
	foreach(cell, spi_query_oids(&orphaned_tables, ORPHANED_TABLES_SQL))
		drop_relation(lfirst_oid(cell), behavior);
	spi_finish();
	AtEOXact_GUC(false, guc_level);
	PG_RETURN_VOID();
}
