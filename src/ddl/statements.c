/*
 * statements.c
 *		What a DDL statement has just done, for event triggers.
 *
 * Names must resolve as they did for the statement, so call the functions that
 * take one before pinning search_path.
 */
#include "postgres.h"

#include "catalog/index.h"
#include "catalog/namespace.h"
#include "catalog/pg_constraint.h"
#include "catalog/pg_inherits.h"
#include "catalog/pg_policy.h"
#include "catalog/pg_rewrite.h"
#include "catalog/pg_trigger.h"
#include "catalog/pg_type.h"
#include "commands/event_trigger.h"
#include "commands/trigger.h"
#include "tcop/pquery.h"
#include "utils/lsyscache.h"

#include "ddl/ddl.h"
#include "support/sql.h"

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

/* The last of this type in an ALTER TABLE, or NULL */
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

/* Does it add or drop a column, or change one's type? */
bool
reshapes_rows(Node *statement)
{
	return find_subcommand(statement, AT_AddColumn) != NULL ||
		   find_subcommand(statement, AT_DropColumn) != NULL ||
		   find_subcommand(statement, AT_AlterColumnType) != NULL;
}

/* Does it change when triggers fire? */
bool
switches_triggers(Node *statement)
{
	static const AlterTableType types[] = {AT_EnableTrig,		 AT_EnableAlwaysTrig,
										   AT_EnableReplicaTrig, AT_DisableTrig,
										   AT_EnableTrigAll,	 AT_DisableTrigAll,
										   AT_EnableTrigUser,	 AT_DisableTrigUser};

	for (size_t i = 0; i < lengthof(types); i++)
		if (find_subcommand(statement, types[i]) != NULL)
			return true;
	return false;
}

/* The relation whose owner was set, or InvalidOid */
static Oid
reowned_relation(Node *statement, Oid *owner)
{
	AlterTableCmd *command = find_subcommand(statement, AT_ChangeOwner);

	if (command == NULL)
		return InvalidOid;
	*owner = get_rolespec_oid(command->newowner, true);
	return altered_relation(statement);
}

/* All but the effects */
DdlCommand
describe_command(Node *statement)
{
	DdlCommand command = {.statement = statement};

	command.altered = altered_relation(statement);
	command.attached = attached_partition(statement);
	command.detached = detached_partition(statement, &command.detached_concurrently);
	command.reowned = reowned_relation(statement, &command.new_owner);
	return command;
}

static void
add_relation(CommandEffects *effects, Oid relid, bool created)
{
	effects->tables =
		list_concat(lappend_oid(effects->tables, relid),
					catalog_oids(InheritsRelationId, InheritsRelidSeqnoIndexId,
								 Anum_pg_inherits_inhrelid, relid,
								 Anum_pg_inherits_inhparent, NULL));
	effects->touched_tables =
		list_concat(lappend_oid(effects->touched_tables, IndexGetRelation(relid, true)),
					catalog_oids(ConstraintRelationId, ConstraintRelidTypidNameIndexId,
								 Anum_pg_constraint_conrelid, relid,
								 Anum_pg_constraint_confrelid, NULL));
	if (created && get_rel_relispartition(relid))
		effects->new_partitions =
			list_append_unique_oid(effects->new_partitions, relid);
}

static void
add_trigger(CommandEffects *effects, Oid trigger)
{
	ListCell *cell;

	foreach(cell,
			catalog_oids(TriggerRelationId, TriggerOidIndexId, Anum_pg_trigger_oid,
						 trigger, Anum_pg_trigger_tgrelid, NULL))
	{
		effects->touched_tables =
			lappend_oid(effects->touched_tables, lfirst_oid(cell));
		if (get_trigger_oid(lfirst_oid(cell), LINK_TRIGGER, true) == trigger)
			effects->linked_tables =
				lappend_oid(effects->linked_tables, lfirst_oid(cell));
	}
}

/*
 * For ddl_command_end, and a caller that is connected to SPI.  This runs after
 * everybody's DDL, so it probes the catalogs' indexes itself: a join would be
 * at the mercy of the session's planner settings.
 */
CommandEffects
command_effects(void)
{
	static SPIPlanPtr plan;
	CommandEffects effects = {0};

	spi_read_kept(
		&plan,
		"SELECT classid, objid, command_tag FROM pg_event_trigger_ddl_commands()");
	for (uint64 i = 0; i < SPI_processed; i++)
	{
		Oid class = spi_oid(i, 1);
		Oid object = spi_oid(i, 2);
		CommandTag tag = GetCommandTagEnum(spi_text(i, 3));
		List *touched = NIL;

		if (class == RelationRelationId)
			add_relation(&effects, object,
						 tag == CMDTAG_CREATE_TABLE ||
							 tag == CMDTAG_CREATE_FOREIGN_TABLE);
		else if (class == TriggerRelationId)
			add_trigger(&effects, object);
		else if (class == RewriteRelationId)
			touched =
				catalog_oids(RewriteRelationId, RewriteOidIndexId, Anum_pg_rewrite_oid,
							 object, Anum_pg_rewrite_ev_class, NULL);
		else if (class == PolicyRelationId)
			touched =
				catalog_oids(PolicyRelationId, PolicyOidIndexId, Anum_pg_policy_oid,
							 object, Anum_pg_policy_polrelid, NULL);
		else if (class == TypeRelationId)
			touched = dependents_of(TypeRelationId, object, RelationRelationId, NULL);
		effects.touched_tables = list_concat(effects.touched_tables, touched);
	}
	effects.tables = distinct_oids(effects.tables);
	effects.touched_tables =
		distinct_oids(list_concat(effects.touched_tables, effects.tables));
	return effects;
}

/*
 * For an sql_drop trigger that is connected to SPI.  The link, which had the kind, has
 * gone.  Only the built-in counters have this trigger too, and they cannot be dropped.
 */
bool
drops_sharded_table(void)
{
	spi_read_latest(
		"SELECT FROM pg_event_trigger_dropped_objects() WHERE "
		"object_type = 'trigger' AND address_names[3] = 'sc_refuse_update'");
	return SPI_processed > 0;
}
