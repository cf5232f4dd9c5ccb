/*
 * events.c
 *		Keeping a count through joins whole under DDL, and under writes to its tables.
 *
 * Its bases follow what happens to their own tables, as any tracked count does.
 */
#include "postgres.h"

#include "catalog/namespace.h"
#include "catalog/pg_rewrite.h"
#include "commands/trigger.h"
#include "miscadmin.h"
#include "replication/logicalworker.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/ruleutils.h"

#include "ddl/ddl.h"
#include "join/life/life.h"
#include "support/pinning.h"
#include "support/sql.h"
#include "table/privileges.h"

/* The relations whose count has been dropped, by schema and name */
#define ORPHANED_PARTS_SQL \
	"SELECT address_names[1], address_names[2] FROM pg_event_trigger_dropped_objects()" \
	" WHERE object_type = 'trigger' AND address_names[3] = '" PART_TRIGGER "'" \
	" AND NOT original"

/* The definition that the view had which a command is replacing, in TopMemoryContext */
static char *former_definition;

/* Takes no lock unless the view has the trigger. */
static Oid
whole_of_view(Oid view)
{
	return get_rel_relkind(view) == RELKIND_VIEW &&
				   OidIsValid(get_trigger_oid(view, PART_TRIGGER, true))
			   ? whole_named_on(view)
			   : InvalidOid;
}

/* One that has taken in this count's query, or InvalidOid */
static Oid
count_built_on(Oid view)
{
	TrackedParts parts;
	ListCell *rule;
	ListCell *reader;

	if (!read_parts(view, &parts) && !is_joined_count(view))
		return InvalidOid;
	foreach(rule, dependents_of(RelationRelationId, view, RewriteRelationId, NULL))
		foreach(reader,
				catalog_oids(RewriteRelationId, RewriteOidIndexId, Anum_pg_rewrite_oid,
							 lfirst_oid(rule), Anum_pg_rewrite_ev_class, NULL))
			if (OidIsValid(whole_of_view(lfirst_oid(reader))))
				return whole_of_view(lfirst_oid(reader));
	return InvalidOid;
}

void
refuse_if_built_on(Oid view, const char *verb)
{
	Oid above = count_built_on(view);

	if (OidIsValid(above))
		ereport(
			ERROR, errcode(ERRCODE_DEPENDENT_OBJECTS_STILL_EXIST),
			errmsg("cannot %s \"%s\" because tracked count \"%s\" is built on it", verb,
				   get_rel_name(view), get_rel_name(above)),
			errhint(
				"Remove that count with sc_untrack(), and track it again afterwards."));
}

/* This locks what the view reads. */
static char *
definition_of(Oid view)
{
	int guc_level = pin_session_settings();
	Query *query = query_of_view(view);
	char *definition = query != NULL ? pg_get_querydef(query, false) : NULL;

	AtEOXact_GUC(false, guc_level);
	return definition;
}

/* A restore may first create a view empty, if it rests on a primary key. */
static bool
replaces_view(const Node *statement)
{
	return IsA(statement, ViewStmt) && ((const ViewStmt *) statement)->replace &&
		   !session_is_restoring();
}

void
join_before_ddl(Node *statement)
{
	Oid view;
	char *definition;

	if (!replaces_view(statement))
		return;
	view = RangeVarGetRelid(((ViewStmt *) statement)->view, NoLock, true);
	definition = OidIsValid(view) && owns_relation(view, GetUserId()) &&
						 (OidIsValid(whole_of_view(view)) ||
						  OidIsValid(count_built_on(count_claimed_by(view))))
					 ? definition_of(view)
					 : NULL;
	if (former_definition != NULL)
		pfree(former_definition);
	former_definition = NULL;
	if (definition != NULL)
		former_definition = MemoryContextStrdup(TopMemoryContext, definition);
}

/* The stages were made from the views as they were. */
static void
refuse_new_definition(Oid view)
{
	Oid whole = whole_of_view(view);

	if (former_definition == NULL ||
		strcmp(former_definition, definition_of(view)) == 0)
		return;
	if (OidIsValid(whole))
		ereport(
			ERROR, errcode(ERRCODE_DEPENDENT_OBJECTS_STILL_EXIST),
			errmsg("cannot replace view \"%s\" because tracked count \"%s\" needs it",
				   get_rel_name(view), get_rel_name(whole)),
			errhint("Give the count a new query with sc_retrack()."));
	refuse_if_built_on(count_claimed_by(view), "replace");
}

/* The command may be a superuser's, so only relations that name each other follow. */
static void
follow_owner(Oid relid, Oid owner)
{
	Oid whole = OidIsValid(whole_of_view(relid))
					? whole_of_view(relid)
					: count_shown_for(count_claimed_by(relid));
	List *relids = is_joined_count(whole) ? relations_of(whole) : NIL;
	ListCell *cell;

	foreach(cell, list_member_oid(relids, relid) ? relids : NIL)
		if (owner_of(lfirst_oid(cell)) != owner)
			set_owner(lfirst_oid(cell), owner);
}

void
join_after_ddl(const DdlCommand *command)
{
	const Node *statement = command->statement;
	ListCell *cell;

	/* Otherwise the TRIGGER privilege would be enough to have a table dropped. */
	if (IsA(statement, CreateTrigStmt) &&
		strcmp(((const CreateTrigStmt *) statement)->trigname, PART_TRIGGER) == 0)
		foreach(cell, command->effects.touched_tables)
			check_owner(lfirst_oid(cell));
	foreach(cell, replaces_view(statement) ? command->effects.tables : NIL)
		if (get_rel_relkind(lfirst_oid(cell)) == RELKIND_VIEW)
			refuse_new_definition(lfirst_oid(cell));
	if (OidIsValid(command->reowned))
		follow_owner(command->reowned, command->new_owner);
}

/*
 * A count's view has gone, and the parts that did not take it along go after it.  A table
 * without a link is not ours to drop here, whatever its trigger was called.
 */
void
join_after_drop(void)
{
	static SPIPlanPtr plan;
	List *orphans = NIL;
	List *relids = NIL;
	ListCell *cell;

	spi_read_kept(&plan, ORPHANED_PARTS_SQL);
	for (uint64 i = 0; i < SPI_processed; i++)
		orphans = lappend_oid(
			orphans,
			get_relname_relid(spi_text(i, 2), get_namespace_oid(spi_text(i, 1), true)));
	foreach(cell, orphans)
	{
		ChainPart base = {.view = linked_view(lfirst_oid(cell), NULL), .is_base = true};

		if (OidIsValid(base.view) && read_parts(base.view, &base.base))
			relids = list_concat(relids, relations_of_part(&base, InvalidOid));
		else if (OidIsValid(base.view) ||
				 get_rel_relkind(lfirst_oid(cell)) == RELKIND_VIEW)
			relids = lappend_oid(relids, lfirst_oid(cell));
	}
	if (relids != NIL)
		pin_setting("client_min_messages", "warning");
	foreach(cell, relids)
		drop_relation(lfirst_oid(cell), DROP_CASCADE);
}

/* A subscription's first copy and a dump's rows would collide with what has been filed here. */
void
follow_write_to_stage(Oid stage, Oid table, bool inserting)
{
	Oid whole = count_shown_for(stage);
	List *bases = owner_of(whole) == owner_of(table) ? bases_of(whole) : NIL;

	if (bases == NIL)
		return;
	(void) lock_filing(whole, true);
	if (inserting && (IsLogicalWorker() || session_is_restoring()))
		empty_part(table);
	if (!IsLogicalWorker())
		mark_stale(linitial_oid(bases));
}
