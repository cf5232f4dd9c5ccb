/*
 * parts.c
 *		Creating and dropping the parts of a tracked count.
 *
 * Callers are connected to SPI, and to create have pinned the session's settings.
 */
#include "postgres.h"

#include "access/xact.h"
#include "catalog/pg_inherits.h"
#include "commands/defrem.h"
#include "commands/trigger.h"
#include "miscadmin.h"
#include "storage/lmgr.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/ruleutils.h"

#include "ddl/ddl.h"
#include "support/pinning.h"
#include "support/sql.h"
#include "track/life/life.h"

/* For a procedure that fills a count, and cannot commit */
void
require_read_committed(const char *procedure)
{
	if (IsolationUsesXactSnapshot())
		ereport(
			ERROR, errcode(ERRCODE_ACTIVE_SQL_TRANSACTION),
			errmsg("%s cannot run inside a REPEATABLE READ or SERIALIZABLE transaction",
				   procedure),
			errdetail(
				"The transaction's snapshot could miss rows that have to be counted."),
			errhint("Call it outside a transaction block, or at READ COMMITTED."));
}

NewRelation
new_relation(Oid schema, char *name)
{
	return (NewRelation){schema, name,
						 quote_qualified_identifier(get_namespace_name(schema), name)};
}

NewRelation
named_after(const NewRelation *view, Oid schema, const char *suffix)
{
	return new_relation(schema,
						ChooseRelationName(view->name, NULL, suffix, schema, false));
}

Oid
oid_of(const NewRelation *relation)
{
	return get_relname_relid(relation->name, relation->schema);
}

/* The definition of a count's view */
char *
view_sql(const TrackedQuery *query, const TrackedParts *parts, Oid buckets, List *names)
{
	char *condition = psprintf(
		"%s._sc_track_ready('%u'::regclass, '%u'::regclass, '%u'::regclass, %s)",
		extension_prefix(), parts->state, parts->query, parts->source,
		parts->inserts_only ? "true" : "false");

	if (looks_up_extremes(query) &&
		((Measure *) llast(query->measures))->kind == MEASURE_MERGE)
		condition = psprintf("%s AND %s", condition, source_lock_sql(query));
	return counts_sql(query, buckets, names, condition);
}

/* CREATE OR REPLACE VIEW by itself would drop the options, security_barrier among them. */
void
replace_view(Oid view, const char *select)
{
	spi_run("CREATE OR REPLACE VIEW %s %s AS %s", qualified_name(view),
			options_clause(view, "WITH"), select);
}

void
create_view_triggers(Oid view)
{
	spi_run("CREATE TRIGGER sc_write INSTEAD OF INSERT OR UPDATE OR DELETE ON %s "
			"FOR EACH ROW EXECUTE FUNCTION %s._sc_track_refuse()",
			qualified_name(view), extension_prefix());
	spi_run("CREATE TRIGGER sc_refuse_write BEFORE INSERT OR UPDATE OR DELETE ON %s "
			"EXECUTE FUNCTION %s._sc_track_refuse()",
			qualified_name(view), extension_prefix());
}

void
link_parts(Oid view, const TrackedParts *parts, Oid buckets, List *record)
{
	link_query(view, parts->query, record);
	create_link(buckets, view, LINK_BUCKETS);
	create_link(parts->state, view, LINK_STATE);
	guard_part(buckets);
	guard_part(parts->state);
}

static Oid
create_parts(const NewCount *count)
{
	List *names = choose_column_names(&count->query);
	TrackedParts parts = {.source = count->query.source,
						  .inserts_only = count->inserts_only};
	const char *persistence = count->is_unlogged ? "UNLOGGED" : "";
	Oid buckets;
	Oid view;

	spi_run("CREATE VIEW %s WITH (security_invoker) AS %s", count->definition.qualified,
			pg_get_querydef(copyObject(count->parsed), false));
	parts.query = oid_of(&count->definition);
	create_bucket_table(count->buckets.qualified, persistence, &count->query, names);
	buckets = oid_of(&count->buckets);
	set_leaf_options(buckets);
	spi_run("CREATE %s TABLE %s (state text NOT NULL) USING heap", persistence,
			count->state.qualified);
	spi_run("ALTER TABLE %s REPLICA IDENTITY FULL", count->state.qualified);
	parts.state = oid_of(&count->state);
	spi_run("CREATE VIEW %s AS %s", count->view.qualified,
			view_sql(&count->query, &parts, buckets, names));
	view = oid_of(&count->view);

	create_view_triggers(view);
	link_parts(view, &parts, buckets, with_names(count->settings, &count->query));
	return view;
}

/* Creates all but the source's triggers, and returns the view. */
Oid
create_count(const NewCount *count)
{
	const TrackedQuery *query = &count->query;
	Oid owner = GetUserId();
	Oid view;

	check_source_privileges(query, owner);
	check_source(query->source, owner);
	if (!count->is_part)
		refuse_bucket_table(query->source);
	refuse_condition_on_present(count->parsed, count->view.schema, count->view.name);
	refuse_mutable(query);
	require_indexes_for_extremes(query);
	view = create_parts(count);
	refuse_changed_operators(query, &tracker_open(view, RowExclusiveLock)->query);
	return view;
}

/* This holds the source's writers until commit.  The count then needs its backfill. */
void
start_counting(Oid view)
{
	const Tracker *tracker = tracker_open(view, RowExclusiveLock);

	insert_state(tracker->parts.state, STATE_BACKFILLING);
	create_source_triggers(tracker);
}

/* On any table, and the link on the query's view */
void
drop_triggers_of(Oid view)
{
	ListCell *cell;

	foreach(cell, triggers_of_count(view, NULL))
		if (!((CountTrigger *) lfirst(cell))->is_clone)
			drop_trigger(((CountTrigger *) lfirst(cell))->oid);
}

void
drop_count(Oid view)
{
	TrackedParts parts = lock_source_first(view, AccessExclusiveLock);
	int guc_level = pin_session_settings();
	Oid buckets;
	bool has_query;

	(void) find_all_inheritors(parts.source, AccessExclusiveLock, NULL);
	LockRelationOid(view, AccessExclusiveLock);
	has_query = find_count_trigger(view, parts.query, LINKS_QUERY) != NULL;

	/* Whoever asked for this needs no notice of what goes. */
	pin_setting("client_min_messages", "warning");

	/* Without these in the way, DROP VIEW stops at what the user built on the view. */
	drop_triggers_of(view);

	/* A table that is still linked refuses to lose a history along with its view. */
	if (linked_view(buckets = bucket_table_of(view), NULL) == view)
		drop_trigger(get_trigger_oid(buckets, LINK_TRIGGER, false));
	else
		buckets = InvalidOid;
	spi_run("DROP VIEW %s", qualified_name(view));
	if (OidIsValid(buckets))
		drop_relation(buckets, DROP_RESTRICT);
	if (has_query)
		spi_run("DROP VIEW %s", qualified_name(parts.query));
	AtEOXact_GUC(false, guc_level);
}

/*
 * For sc_untrack, where PostgreSQL's own error would advise a CASCADE that cannot be
 * given.  It takes the locks that drop_count will.
 */
void
refuse_dependents_of_count(Oid view)
{
	TrackedParts parts = lock_source_first(view, AccessExclusiveLock);
	int guc_level = pin_session_settings();
	List *relations;

	(void) find_all_inheritors(parts.source, AccessExclusiveLock, NULL);
	LockRelationOid(view, AccessExclusiveLock);
	relations = list_make2_oid(view, bucket_table_of(view));
	if (find_count_trigger(view, parts.query, LINKS_QUERY) != NULL)
		relations = lappend_oid(relations, parts.query);
	if (is_state_of(view, parts.state))
		relations = lappend_oid(relations, parts.state);
	refuse_dependents(relations, "untrack");
	AtEOXact_GUC(false, guc_level);
}
