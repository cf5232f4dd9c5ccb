/*
 * parts.c
 *		Creating, listing and dropping the relations of a count through joins.
 *
 * Locking rules: as for any tracked count, the tables come first, and then the count's view.
 */
#include "postgres.h"

#include "access/xact.h"
#include "catalog/dependency.h"
#include "catalog/pg_trigger.h"
#include "nodes/nodeFuncs.h"
#include "rewrite/rewriteSupport.h"
#include "storage/lmgr.h"
#include "utils/lsyscache.h"
#include "utils/rls.h"
#include "utils/ruleutils.h"

#include "ddl/ddl.h"
#include "join/life/life.h"
#include "support/pinning.h"
#include "support/sql.h"

/* Or a stage of one.  The view may be half dropped already. */
bool
is_joined_count(Oid view)
{
	StageCall call;

	return OidIsValid(get_rewrite_oid(view, ViewSelectRuleName, true)) &&
		   read_stage_call(view, &call);
}

/* The view first, and only those that name it or the whole count in turn */
List *
relations_of_part(const ChainPart *part, Oid whole)
{
	List *relids = list_make1_oid(part->view);

	if (linked_view(bucket_table_of(part->view), NULL) == part->view)
		relids = lappend_oid(relids, bucket_table_of(part->view));
	if (!part->is_base)
	{
		if (part->view == whole && whole_named_on(part->stage.query) == whole)
			relids = lappend_oid(relids, part->stage.query);
		if (part->stage.inputs != NIL && whole_named_on(part->stage.changes) == whole)
			relids = lappend_oid(relids, part->stage.changes);
		return relids;
	}
	if (find_count_trigger(part->view, part->base.query, LINKS_QUERY) != NULL)
		relids = lappend_oid(relids, part->base.query);
	if (is_state_of(part->view, part->base.state))
		relids = lappend_oid(relids, part->base.state);
	return relids;
}

/* Its view, its table and its query, and then the hidden ones in the order that readers lock them */
List *
relations_of(Oid view)
{
	List *relids = NIL;
	ListCell *cell;

	foreach(cell, parts_of(view))
		relids = list_concat(relations_of_part(lfirst(cell), view), relids);
	return relids;
}

/* The tables that have its triggers, partitions included */
List *
sources_of(Oid view)
{
	List *sources = NIL;
	ListCell *base;
	ListCell *cell;

	foreach(base, bases_of(view))
		foreach(cell, triggers_of_count(lfirst_oid(base), NULL))
			if (((CountTrigger *) lfirst(cell))->job != LINKS_QUERY)
				sources = lappend_oid(sources, ((CountTrigger *) lfirst(cell))->relid);
	return distinct_oids(sources);
}

static void
warn_of_source_policies(const Build *build, Oid view)
{
	ListCell *cell;

	foreach(cell, build->bases)
	{
		Oid source = required_parts(lfirst_oid(cell)).source;

		if (check_enable_rls(source, InvalidOid, true) == RLS_NONE)
			continue;
		ereport(
			WARNING,
			errmsg("tracked count \"%s\" shows its readers every group, though table "
				   "\"%s\" has row security",
				   get_rel_name(view), get_rel_name(source)),
			errhint(
				"Group by the columns that the table's policies read, and create such "
				"policies on %s.",
				qualified_name(bucket_table_of(view))));
		return;
	}
}

/* Like create_count */
Oid
create_joined_count(const NewCount *count)
{
	char *text = pg_get_querydef(copyObject(count->parsed), false);
	Build build = {.view = count->view, .settings = count->settings, .text = text};
	Oid view;

	refuse_condition_on_present(count->parsed, count->view.schema, count->view.name);
	build.query = analyze_join_query(count->parsed);
	spi_run("CREATE VIEW %s WITH (security_invoker) AS %s", count->definition.qualified,
			text);
	build.definition = oid_of(&count->definition);
	refuse_other_operators((Node *) count->parsed,
						   (Node *) query_of_view(build.definition));
	view = build_count(&build);
	if (!OidIsValid(view_replaced_by(view)))
		warn_of_source_policies(&build, view);
	return view;
}

/* With the bases' triggers.  It is an error if anything else depends on them. */
void
drop_hidden_parts(List *relids)
{
	ObjectAddresses *addresses = new_object_addresses();
	ListCell *cell;

	foreach(cell, relids)
	{
		ObjectAddress address;

		LockRelationOid(lfirst_oid(cell), AccessExclusiveLock);
		drop_triggers_of(lfirst_oid(cell));
		if (OidIsValid(get_trigger_oid(lfirst_oid(cell), PART_TRIGGER, true)))
			drop_trigger(get_trigger_oid(lfirst_oid(cell), PART_TRIGGER, false));
		ObjectAddressSet(address, RelationRelationId, lfirst_oid(cell));
		add_exact_object_address(&address, addresses);
	}
	performMultipleDeletions(addresses, DROP_RESTRICT, PERFORM_DELETION_INTERNAL);
	CommandCounterIncrement();
}

/* The caller is connected to SPI. */
void
untrack_joined_count(Oid view)
{
	int guc_level = pin_session_settings();
	List *relids;
	ListCell *cell;

	foreach(cell, list_concat(sources_of(view), relations_of(view)))
		LockRelationOid(lfirst_oid(cell), AccessExclusiveLock);
	relids = relations_of(view);
	refuse_dependents(relids, "untrack");
	drop_hidden_parts(relids);
	AtEOXact_GUC(false, guc_level);
}
