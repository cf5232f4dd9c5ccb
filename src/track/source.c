/*
 * source.c
 *		Which tables can be tracked, and the triggers that they get.
 *
 * PostgreSQL copies row triggers to partitions, present and future.  TRUNCATE
 * triggers it does not, so each leaf gets its own.  Every trigger names the
 * counter's view in its WHEN, and so depends on it.
 *
 * An inserts_only count ignores TRUNCATE, but has those triggers too: they tell
 * that a restore has finished loading a partition.
 */
#include "postgres.h"

#include "access/relation.h"
#include "catalog/catalog.h"
#include "catalog/pg_authid.h"
#include "catalog/pg_inherits.h"
#include "catalog/pg_trigger.h"
#include "commands/defrem.h"
#include "commands/trigger.h"
#include "miscadmin.h"
#include "storage/bufmgr.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"
#include "utils/rls.h"

#include "admin/admin.h"
#include "table/role.h"
#include "table/sql.h"
#include "table/storage.h"
#include "track/track.h"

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

void
check_source(Oid source, Oid owner)
{
	ListCell *cell;

	foreach(cell, find_all_inheritors(source, AccessShareLock, NULL))
		check_source_table(lfirst_oid(cell));
	check_row_security(source, owner);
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
	{
		LOCKTAG tag;
		Relation rel;

		SET_LOCKTAG_RELATION(tag, MyDatabaseId, lfirst_oid(cell));
		if (!holds_lock(&tag, RowExclusiveLock))
			continue;
		rel = relation_open(lfirst_oid(cell), NoLock);
		if (rel->rd_refcnt > 1)
			ereport(ERROR, errcode(ERRCODE_OBJECT_IN_USE),
					errmsg("cannot change the triggers of \"%s\" while a statement in "
						   "this session is writing to it",
						   RelationGetRelationName(rel)));
		relation_close(rel, NoLock);
	}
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

/* The views of the counts that a table's rows go into.  Takes no lock on the table. */
List *
counters_tracking(Oid relid)
{
	List *views = NIL;
	ListCell *cell;

	foreach(cell, count_triggers_on(relid))
	{
		const CountTrigger *trigger = lfirst(cell);
		TrackedParts parts;

		if (trigger->job == COUNTS_ROWS && !list_member_oid(views, trigger->view) &&
			read_parts(trigger->view, &parts) && is_within_source(relid, parts.source))
			views = lappend_oid(views, trigger->view);
	}
	return views;
}

/* A name after the counter's that no trigger of the table has */
static const char *
choose_trigger_name(Oid relid, Oid view, const char *event)
{
	char *name = makeObjectName(get_rel_name(view), NULL, event);

	for (int attempt = 1; OidIsValid(get_trigger_oid(relid, name, true)); attempt++)
		name =
			makeObjectName(get_rel_name(view), NULL, psprintf("%s%d", event, attempt));
	return quote_identifier(name);
}

/* What follows the table's name and a dot */
const char *
source_column_sql(const Tracker *tracker, int attnum)
{
	Oid source = tracker->parts.source;

	return attnum == InvalidAttrNumber
			   ? "*"
			   : quote_identifier(get_attname(source, (AttrNumber) attnum, false));
}

static char *
row_arguments(const Tracker *tracker, const char *row)
{
	StringInfoData sql;
	ListCell *cell;

	initStringInfo(&sql);
	appendStringInfo(&sql, "%s.tableoid", row);
	foreach(cell, tracker->query.columns)
		appendStringInfo(&sql, ", %s.%s", row,
						 source_column_sql(tracker, lfirst_int(cell)));
	return sql.data;
}

static void
create_row_trigger(const Tracker *tracker, const char *event, const char *arguments)
{
	Oid view = tracker->table->view;
	Oid source = tracker->parts.source;

	spi_run("CREATE TRIGGER %s AFTER %s ON %s FOR EACH ROW "
			"WHEN (%s._sc_track_row('%u'::regclass, %s)) "
			"EXECUTE FUNCTION %s._sc_link('" LINK_SOURCE "')",
			choose_trigger_name(source, view, event), event, qualified_name(source),
			extension_prefix(), view, arguments, extension_prefix());
}

static void
create_truncate_trigger(Oid view, Oid relid, const char *timing)
{
	spi_run("CREATE TRIGGER %s %s TRUNCATE ON %s WHEN ('%u'::regclass IS NOT NULL) "
			"EXECUTE FUNCTION %s._sc_track_truncate()",
			choose_trigger_name(relid, view, "truncate"), timing, qualified_name(relid),
			view, extension_prefix());
}

/*
 * Gives the leaves under a partition their TRUNCATE triggers.  Whoever adds a
 * partition need have no rights to the extension's schema, nor the counter's
 * owner to the partition, so the superuser makes them.
 */
void
watch_truncation(Oid view, Oid top)
{
	SavedRole saved;
	ListCell *cell;

	become_owner_for_ddl(BOOTSTRAP_SUPERUSERID, &saved);
	spi_connect();
	foreach(cell, leaf_tables(top, AccessShareLock))
		if (find_count_trigger(view, lfirst_oid(cell), WATCHES_TRUNCATION) == NULL)
			create_truncate_trigger(view, lfirst_oid(cell), "BEFORE");
	spi_finish();
	restore_role(&saved);
}

void
unwatch_truncation(Oid view, Oid top)
{
	ListCell *cell;

	foreach(cell, leaf_tables(top, AccessShareLock))
	{
		const CountTrigger *trigger =
			find_count_trigger(view, lfirst_oid(cell), WATCHES_TRUNCATION);

		if (trigger != NULL)
			drop_trigger(trigger->oid);
	}
}

/* A function that takes "any" loses to one of the same name with exact types. */
static void
refuse_overloads(void)
{
	spi_run(
		"SELECT FROM pg_proc WHERE proname = '_sc_track_row' AND pronamespace = '%u'",
		extension_schema());
	if (SPI_processed != 1)
		ereport(ERROR, errcode(ERRCODE_AMBIGUOUS_FUNCTION),
				errmsg("schema %s has a function \"%s\" that is not the extension's",
					   extension_prefix(), "_sc_track_row"));
}

/* The count's triggers on the source itself, or on one partition */
List *
source_triggers_of(Oid view, Oid source)
{
	List *triggers = count_triggers_on(source);
	ListCell *cell;

	foreach(cell, triggers)
		if (((CountTrigger *) lfirst(cell))->view != view)
			triggers = foreach_delete_current(triggers, cell);
	return triggers;
}

/*
 * Is a new or restored trigger to fire ALWAYS?  It goes by the former one for the same
 * event, or else that for INSERT, or else any.  A disabled one no longer tells.
 */
bool
should_fire_always(List *former, const CountTrigger *trigger)
{
	const CountTrigger *for_insert = NULL;
	bool any_did = false;
	ListCell *cell;

	foreach(cell, former)
	{
		const CountTrigger *model = lfirst(cell);

		if (model->firing == TRIGGER_DISABLED)
			continue;
		if ((model->events & trigger->events & TRIGGER_TYPE_EVENT_MASK) != 0)
			return fires_on_replica(model->firing);
		if (TRIGGER_FOR_INSERT(model->events))
			for_insert = model;
		any_did |= fires_on_replica(model->firing);
	}
	return for_insert != NULL ? fires_on_replica(for_insert->firing) : any_did;
}

/* A logical subscriber may have changed when the triggers fire. */
static void
keep_firing(Oid view, List *former)
{
	ListCell *cell;

	foreach(cell, triggers_of_count(view, NULL))
	{
		const CountTrigger *trigger = lfirst(cell);

		if (trigger->job != LINKS_QUERY && !trigger->is_clone &&
			should_fire_always(former, trigger))
			spi_run("ALTER TABLE %s ENABLE ALWAYS TRIGGER %s",
					qualified_name(trigger->relid), quote_identifier(trigger->name));
	}
}

/* Does a row trigger pass the columns that the query reads, in order, after each tableoid? */
static bool
passes_query_columns(const Tracker *tracker, const CountTrigger *trigger)
{
	List *expected = tracker->query.columns;
	List *columns = NIL;
	ListCell *cell;

	if (!IsA(trigger->condition, FuncExpr) || trigger->has_column_list)
		return false;
	if (tracker->parts.inserts_only && TRIGGER_FOR_DELETE(trigger->events))
		return true;
	for_each_from(cell, ((FuncExpr *) trigger->condition)->args, 1)
	{
		const Var *column = lfirst(cell);

		if (!IsA(column, Var))
			return false;
		if (column->varattno >= 0)
			columns = lappend_int(columns, column->varattno);
	}
	return equal(columns, TRIGGER_FOR_UPDATE(trigger->events)
							  ? list_concat_copy(expected, expected)
							  : expected);
}

/* Has the source a trigger that would count a row again, or by other columns? */
bool
has_stray_trigger(const Tracker *tracker)
{
	int events = 0;
	ListCell *cell;

	foreach(cell, count_triggers_on(tracker->parts.source))
	{
		const CountTrigger *trigger = lfirst(cell);

		if (trigger->view != tracker->table->view || trigger->job != COUNTS_ROWS)
			continue;
		if ((events & trigger->events & TRIGGER_TYPE_EVENT_MASK) != 0 ||
			!passes_query_columns(tracker, trigger))
			return true;
		events |= trigger->events;
	}
	return false;
}

/* The events, as in tgtype, for which the source should have a trigger and has none */
int
missing_events(const Tracker *tracker)
{
	Oid source = tracker->parts.source;
	int events = TRIGGER_TYPE_INSERT | TRIGGER_TYPE_TRUNCATE;
	ListCell *cell;

	/* An inserts_only count has to tell a row that changes partition from a new one. */
	if (!tracker->parts.inserts_only ||
		get_rel_relkind(source) == RELKIND_PARTITIONED_TABLE)
		events |= TRIGGER_TYPE_DELETE;
	if (!tracker->parts.inserts_only && tracker->query.columns != NIL)
		events |= TRIGGER_TYPE_UPDATE;
	foreach(cell, source_triggers_of(tracker->table->view, source))
		events &= ~((CountTrigger *) lfirst(cell))->events;
	return events;
}

/*
 * Those that are missing.  They fire when the former ones did, if there were any.  This
 * waits for the source's open writers, and holds off new ones until commit.
 */
void
create_source_triggers(const Tracker *tracker, List *former)
{
	char *old = row_arguments(tracker, "OLD");
	char *new = row_arguments(tracker, "NEW");
	Oid source = tracker->parts.source;
	int events = missing_events(tracker);

	refuse_running_write(source);

	/* The caller may be a superuser, and the owner have pointed the count elsewhere. */
	check_source_privileges(&tracker->query, tracker->table->owner);
	if (TRIGGER_FOR_INSERT(events))
		create_row_trigger(tracker, "insert", new);
	if (TRIGGER_FOR_DELETE(events))
		create_row_trigger(tracker, "delete",
						   tracker->parts.inserts_only ? "OLD.tableoid, OLD.ctid"
													   : old);
	if (TRIGGER_FOR_UPDATE(events))
		create_row_trigger(tracker, "update", psprintf("%s, %s", old, new));
	if (TRIGGER_FOR_TRUNCATE(events))
		create_truncate_trigger(tracker->table->view, source, "AFTER");
	watch_truncation(tracker->table->view, source);
	refuse_overloads();
	keep_firing(tracker->table->view, former);
}
