/*
 * source_triggers.c
 *		The triggers that a tracked table gets.
 *
 * PostgreSQL copies row triggers to partitions, present and future.  TRUNCATE
 * triggers it does not, so each leaf gets its own.  Every trigger names the
 * counter's view in its WHEN, and so depends on it.
 *
 * An inserts_only count ignores TRUNCATE, but has those triggers too: they tell
 * that a restore has finished loading a partition, and that it was counted.
 */
#include "postgres.h"

#include "access/sysattr.h"
#include "access/table.h"
#include "access/xact.h"
#include "catalog/pg_authid.h"
#include "catalog/pg_trigger.h"
#include "commands/defrem.h"
#include "utils/builtins.h"
#include "utils/inval.h"
#include "utils/lsyscache.h"

#include "ddl/ddl.h"
#include "support/role.h"
#include "support/sql.h"
#include "track/capture/capture.h"

static bool renewing;

/* A name after the counter's that no trigger of the table has */
static const char *
choose_trigger_name(Oid relid, Oid view, const char *event)
{
	char *name = makeObjectName(get_rel_name(view), NULL, event);

	for (int n = 1; OidIsValid(get_trigger_oid(relid, name, true)); n++)
		name = makeObjectName(get_rel_name(view), NULL, psprintf("%s%d", event, n));
	return name;
}

/* A count that ignores deletes must still hear of a row that changes partition. */
static bool
watches_departures(const TrackedParts *parts)
{
	return !can_recount(parts) &&
		   get_rel_relkind(parts->source) == RELKIND_PARTITIONED_TABLE;
}

/* Might the count have to look at the stored row?  See in_transit.c and virtual.c. */
static bool
needs_ctids(const TrackedParts *parts, List *columns)
{
	return watches_departures(parts) || reads_virtual_column(parts->source, columns);
}

/* Of _sc_track_row, after the view, for one event as in tgtype */
static char *
row_arguments(const TrackedParts *parts, int event, List *columns)
{
	List *rows = NIL;
	StringInfoData sql;
	ListCell *row;
	ListCell *cell;

	if (TRIGGER_FOR_DELETE(event) && watches_departures(parts))
		return ", OLD.tableoid, OLD.ctid";
	if (!TRIGGER_FOR_INSERT(event))
		rows = lappend(rows, "OLD");
	if (!TRIGGER_FOR_DELETE(event))
		rows = lappend(rows, "NEW");

	initStringInfo(&sql);
	foreach(row, rows)
	{
		appendStringInfo(&sql, ", %s.tableoid", (char *) lfirst(row));
		foreach(cell, columns)
			appendStringInfo(&sql, ", %s.%s", (char *) lfirst(row),
							 source_column_sql(parts->source, lfirst_int(cell)));
	}
	foreach(row, needs_ctids(parts, columns) ? rows : NIL)
		appendStringInfo(&sql, ", %s.ctid", (char *) lfirst(row));
	return sql.data;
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

/* Given a name, it replaces that trigger. */
static void
create_row_trigger(Oid view, const TrackedParts *parts, int event, List *columns,
				   const char *name)
{
	const char *word = TRIGGER_FOR_INSERT(event)   ? "insert"
					   : TRIGGER_FOR_DELETE(event) ? "delete"
												   : "update";
	const char *command = name != NULL ? "CREATE OR REPLACE" : "CREATE";

	if (name == NULL)
		name = choose_trigger_name(parts->source, view, word);
	spi_run("%s TRIGGER %s AFTER %s ON %s FOR EACH ROW "
			"WHEN (%s._sc_track_row('%u'::regclass%s)) "
			"EXECUTE FUNCTION %s._sc_link('" LINK_SOURCE "')",
			command, quote_identifier(name), word, qualified_name(parts->source),
			extension_prefix(), view, row_arguments(parts, event, columns),
			extension_prefix());
	refuse_overloads();
}

/* The timing is BEFORE for a leaf partition, and AFTER for the source. */
static void
create_truncate_trigger(Oid view, Oid relid, const char *timing)
{
	const char *name = choose_trigger_name(relid, view, "truncate");

	spi_run("CREATE TRIGGER %s %s TRUNCATE ON %s WHEN ('%u'::regclass IS NOT NULL) "
			"EXECUTE FUNCTION %s._sc_track_truncate()",
			quote_identifier(name), timing, qualified_name(relid), view,
			extension_prefix());
	fire_trigger_always(relid, name);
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

/* For a table that has left an inserts_only count's source; see reattach.c. */
void
watch_deletes(Oid view, Oid relid)
{
	const char *name = choose_trigger_name(relid, view, "left");
	SavedRole saved;

	become_owner_for_ddl(BOOTSTRAP_SUPERUSERID, &saved);
	spi_connect();
	spi_run("CREATE TRIGGER %s AFTER DELETE ON %s FOR EACH ROW "
			"WHEN (%s._sc_track_row('%u'::regclass, OLD.tableoid, OLD.ctid)) "
			"EXECUTE FUNCTION %s._sc_link('" LINK_SOURCE "')",
			quote_identifier(name), qualified_name(relid), extension_prefix(), view,
			extension_prefix());
	refuse_overloads();
	spi_finish();
	restore_role(&saved);
	fire_trigger_always(relid, name);

	/* The count's description lists such tables. */
	CacheInvalidateRelcacheByRelid(view);
}

/* The leaf need not have the trigger. */
void
unwatch_truncation(Oid view, Oid leaf)
{
	const CountTrigger *trigger = find_count_trigger(view, leaf, WATCHES_TRUNCATION);

	if (trigger != NULL)
		drop_trigger(trigger->oid);
}

/* The columns that a row trigger passes, ctids apart.  False if it is not of our making. */
static bool
read_passed_columns(const CountTrigger *trigger, List **columns, bool *has_ctid)
{
	ListCell *cell;

	*columns = NIL;
	*has_ctid = false;
	if (!IsA(trigger->condition, FuncExpr) || trigger->has_column_list)
		return false;
	for_each_from(cell, ((FuncExpr *) trigger->condition)->args, 1)
	{
		const Var *column = lfirst(cell);

		if (!IsA(column, Var))
			return false;
		if (column->varattno >= 0)
			*columns = lappend_int(*columns, column->varattno);
		*has_ctid |= column->varattno == SelfItemPointerAttributeNumber;
	}
	return true;
}

/* Does a row trigger pass the columns that the query reads, in order, after each tableoid? */
static bool
passes_query_columns(const Tracker *tracker, const CountTrigger *trigger)
{
	List *expected = tracker->query.columns;
	List *columns;
	bool has_ctid;

	if (!read_passed_columns(trigger, &columns, &has_ctid))
		return false;
	if (TRIGGER_FOR_DELETE(trigger->events) && !can_recount(&tracker->parts))
		return true;
	return equal(columns, TRIGGER_FOR_UPDATE(trigger->events)
							  ? list_concat_copy(expected, expected)
							  : expected);
}

/* A trigger of the source that would count a row again, or by other columns, or NULL */
const CountTrigger *
stray_trigger(const Tracker *tracker)
{
	int events = 0;
	ListCell *cell;

	foreach(cell, source_triggers_of(tracker->table->view, tracker->parts.source))
	{
		const CountTrigger *trigger = lfirst(cell);

		if (trigger->job != COUNTS_ROWS)
			continue;
		if ((events & trigger->events & TRIGGER_TYPE_EVENT_MASK) != 0 ||
			!passes_query_columns(tracker, trigger))
			return trigger;
		events |= trigger->events;
	}
	return NULL;
}

/* As in tgtype */
static int
events_without_trigger(const TrackedParts *parts, bool reads_columns, List *triggers)
{
	int events = TRIGGER_TYPE_INSERT | TRIGGER_TYPE_TRUNCATE;
	ListCell *cell;

	if (can_recount(parts) || watches_departures(parts))
		events |= TRIGGER_TYPE_DELETE;
	if (can_recount(parts) && reads_columns)
		events |= TRIGGER_TYPE_UPDATE;
	foreach(cell, triggers)
		if (((CountTrigger *) lfirst(cell))->relid == parts->source)
			events &= ~((CountTrigger *) lfirst(cell))->events;
	return events;
}

/* The events, as in tgtype, for which the source should have a trigger and has none */
static int
missing_events(const Tracker *tracker)
{
	return events_without_trigger(
		&tracker->parts, tracker->query.columns != NIL,
		source_triggers_of(tracker->table->view, tracker->parts.source));
}

/* The same for a reader, which has the count's triggers and no Tracker */
bool
lacks_a_trigger(const TrackedParts *parts, List *triggers)
{
	bool reads_columns = false;
	ListCell *cell;

	foreach(cell, triggers)
	{
		const CountTrigger *trigger = lfirst(cell);
		List *columns;
		bool has_ctid;

		if (trigger->relid == parts->source && trigger->job == COUNTS_ROWS &&
			read_passed_columns(trigger, &columns, &has_ctid))
			reads_columns |= columns != NIL;
	}
	return events_without_trigger(parts, reads_columns, triggers) != 0;
}

/*
 * Makes those that are missing, and turns all on.  This waits for the source's open
 * writers, and holds off new ones until commit.
 */
void
create_source_triggers(const Tracker *tracker)
{
	static const int row_events[] = {TRIGGER_TYPE_INSERT, TRIGGER_TYPE_DELETE,
									 TRIGGER_TYPE_UPDATE};
	Oid view = tracker->table->view;
	Oid source = tracker->parts.source;
	int events = missing_events(tracker);

	refuse_running_write(source);

	/* The caller may be a superuser, and the owner have pointed the count elsewhere. */
	check_source_privileges(&tracker->query, tracker->table->owner);
	for (size_t i = 0; i < lengthof(row_events); i++)
		if ((events & row_events[i]) != 0)
			create_row_trigger(view, &tracker->parts, row_events[i],
							   tracker->query.columns, NULL);
	if (TRIGGER_FOR_TRUNCATE(events))
		create_truncate_trigger(view, source, "AFTER");
	watch_truncation(view, source);
	arm_triggers(view, source, true);
}

/* For a suspended count: it reads no column, and hears of each new row. */
void
watch_inserts(Oid view, const TrackedParts *parts)
{
	create_row_trigger(view, parts, TRIGGER_TYPE_INSERT, NIL, NULL);
	arm_triggers(view, parts->source, true);
}

/* If so, a trigger that is being replaced misses no row. */
bool
is_renewing_triggers(void)
{
	return renewing;
}

/* Adds the ctids to the source's row triggers that have come to need them. */
void
renew_triggers(Oid view, const TrackedParts *parts)
{
	ListCell *cell;

	foreach(cell, renewing ? NIL : source_triggers_of(view, parts->source))
	{
		const CountTrigger *trigger = lfirst(cell);
		List *columns;
		bool has_ctid;

		if (trigger->job != COUNTS_ROWS ||
			!read_passed_columns(trigger, &columns, &has_ctid) || has_ctid ||
			!needs_ctids(parts, columns))
			continue;
		if (TRIGGER_FOR_UPDATE(trigger->events))
			columns = list_truncate(columns, list_length(columns) / 2);
		renewing = true;
		PG_TRY();
		{
			create_row_trigger(view, parts, trigger->events, columns, trigger->name);
		}
		PG_FINALLY();
		{
			renewing = false;
		}
		PG_END_TRY();
	}
}

/* Is one off, on the source or on a partition? */
bool
has_idle_trigger(Oid view, Oid source)
{
	ListCell *cell;

	foreach(cell, triggers_under(view, source))
		if (is_idle(lfirst(cell)))
			return true;
	return false;
}

/* Why the source's rows are not being counted, or NULL if they are */
const char *
trigger_fault(const Tracker *tracker)
{
	if (missing_events(tracker) != 0)
		return "a trigger on its table is missing";
	if (has_idle_trigger(tracker->table->view, tracker->parts.source))
		return "a trigger on its table is disabled";
	return NULL;
}

/* It takes no ownership of the table, unlike ALTER TABLE. */
void
fire_trigger_always(Oid relid, const char *name)
{
	Relation rel = table_open(relid, ShareRowExclusiveLock);

	set_trigger_firing(rel, name, TRIGGER_FIRES_ALWAYS);
	table_close(rel, NoLock);
	CommandCounterIncrement();
}

/* Those of one count, or of any if the view is invalid, on a table and its partitions */
void
arm_triggers(Oid view, Oid top, bool also_idle)
{
	ListCell *cell;

	foreach(cell, triggers_under(view, top))
	{
		const CountTrigger *trigger = lfirst(cell);

		if (trigger->job != LINKS_QUERY && trigger->firing != TRIGGER_FIRES_ALWAYS &&
			(also_idle || !is_idle(trigger)))
			fire_trigger_always(trigger->relid, trigger->name);
	}
}
