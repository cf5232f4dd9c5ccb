/*
 * statements.c
 *		What a DDL statement has just done, for event triggers.
 *
 * Names must resolve as they did for the statement, so call the functions that
 * take one before pinning search_path.
 */
#include "postgres.h"

#include "catalog/namespace.h"
#include "commands/event_trigger.h"
#include "tcop/pquery.h"

#include "admin/admin.h"
#include "table/owner.h"

/* Every event trigger starts here. */
Node *
event_statement(FunctionCallInfo fcinfo)
{
	if (!CALLED_AS_EVENT_TRIGGER(fcinfo))
		ereport(ERROR, errcode(ERRCODE_E_R_I_E_EVENT_TRIGGER_PROTOCOL_VIOLATED),
				errmsg("function must be fired by an event trigger"));

	/* CONCURRENTLY ends in a new transaction, and changing a catalog takes a snapshot. */
	EnsurePortalSnapshotExists();
	return ((EventTriggerData *) fcinfo->context)->parsetree;
}

static Oid
find_relation(const RangeVar *name)
{
	return RangeVarGetRelid(name, NoLock, true);
}

static AlterTableCmd *
find_subcommand(Node *statement, AlterTableType type)
{
	AlterTableCmd *found = NULL;
	ListCell *cell;

	if (!IsA(statement, AlterTableStmt))
		return NULL;
	foreach(cell, ((AlterTableStmt *) statement)->cmds)
		if (lfirst_node(AlterTableCmd, cell)->subtype == type)
			found = lfirst(cell);
	return found;
}

/* The relation that ALTER TABLE or its like names, or InvalidOid */
Oid
altered_relation(Node *statement)
{
	if (!IsA(statement, AlterTableStmt))
		return InvalidOid;
	return find_relation(((AlterTableStmt *) statement)->relation);
}

/* The partition that ATTACH PARTITION names, or InvalidOid */
Oid
attached_partition(Node *statement)
{
	AlterTableCmd *command = find_subcommand(statement, AT_AttachPartition);

	if (command == NULL || ((AlterTableStmt *) statement)->objtype == OBJECT_INDEX)
		return InvalidOid;
	return find_relation(((PartitionCmd *) command->def)->name);
}

/* The partition that DETACH PARTITION names, or InvalidOid */
Oid
detached_partition(Node *statement, bool *concurrent)
{
	AlterTableCmd *finalize = find_subcommand(statement, AT_DetachPartitionFinalize);
	AlterTableCmd *command =
		finalize != NULL ? finalize : find_subcommand(statement, AT_DetachPartition);

	if (command == NULL)
		return InvalidOid;
	*concurrent = finalize != NULL || ((PartitionCmd *) command->def)->concurrent;
	return find_relation(((PartitionCmd *) command->def)->name);
}

/* Does it give a generated column new values? */
bool
regenerates_column(Node *statement)
{
	return HAVE_SET_EXPRESSION && find_subcommand(statement, AT_SetExpression) != NULL;
}

/* The relation whose owner was set, or InvalidOid */
Oid
reowned_relation(Node *statement, Oid *owner)
{
	AlterTableCmd *command = find_subcommand(statement, AT_ChangeOwner);

	if (command == NULL)
		return InvalidOid;
	*owner = get_rolespec_oid(command->newowner, true);
	return altered_relation(statement);
}

/* The partitions made by the statement, which may be a CREATE SCHEMA.  Uses SPI. */
List *
created_partitions(void)
{
	static SPIPlanPtr plan;

	return spi_query_oids(
		&plan,
		"SELECT DISTINCT objid FROM pg_event_trigger_ddl_commands() JOIN pg_class"
		" ON oid = objid AND classid = 'pg_class'::regclass WHERE relispartition"
		" AND command_tag IN ('CREATE TABLE', 'CREATE FOREIGN TABLE')");
}
