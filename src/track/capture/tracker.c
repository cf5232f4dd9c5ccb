/*
 * tracker.c
 *		A tracked count that is ready to count rows, kept with its table's description.
 */
#include "postgres.h"

#include "catalog/pg_type.h"
#include "miscadmin.h"
#include "nodes/nodeFuncs.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"

#include "table/bounds.h"
#include "track/capture/capture.h"

/* By the last argument of _sc_track_ready */
static const TrackedKind *kinds[2];

void
register_tracked_kind(const TrackedKind *kind, bool inserts_only)
{
	Assert(kinds[inserts_only] == NULL && kind->fill != NULL);
	register_kind(&kind->counter);
	kinds[inserts_only] = kind;
}

const TrackedKind *
kind_of_count(const TrackedParts *parts)
{
	return kinds[parts->inserts_only];
}

/* NULL unless there is a description, and it is of a tracked count */
TrackedCache *
tracked_cache(CounterTable *table)
{
	if (table == NULL ||
		(table->kind != &kinds[0]->counter && table->kind != &kinds[1]->counter))
		return NULL;
	if (table->kind_cache == NULL)
		table->kind_cache =
			MemoryContextAllocZero(table->context, sizeof(TrackedCache));
	return table->kind_cache;
}

/* Its owner decides what the expressions are, and they run as the bucket table's. */
static void
check_trusted(const CounterTable *table, Oid view)
{
	if (!has_privs_of_role(owner_of(view), table->owner))
		ereport(
			ERROR, errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
			errmsg(
				"view \"%s\" belongs to a role without the rights of the owner of %s",
				get_rel_name(view), table->name),
			errhint("Run: ALTER VIEW %s OWNER TO %s;", qualified_name(view),
					quote_identifier(GetUserNameFromId(table->owner, false))));
}

/* The owner can alter the parts, and we pass raw datums from one to the other. */
static bool
parts_agree(const Tracker *tracker)
{
	const CounterTable *table = tracker->table;
	const TrackedQuery *query = &tracker->query;

	if (query->source != tracker->parts.source ||
		table->kind != &kind_of_count(&tracker->parts)->counter ||
		!is_state_of(table->view, tracker->parts.state) ||
		table->nkeys != count_key_columns(query) ||
		table->nvalues != list_length(query->measures))
		return false;
	for (int i = 0; i < table->nkeys; i++)
		if (table->columns[i].type !=
			(query->keys != NIL ? exprType(list_nth(query->keys, i)) : BOOLOID))
			return false;
	for (int i = table->nkeys; i < table->ncolumns; i++)
	{
		const Measure *measure = list_nth(query->measures, i - table->nkeys);

		if (getBaseType(table->columns[i].type) != getBaseType(measure->type) ||
			(table->kind->has_bounds &&
			 (measure->kind == MEASURE_MERGE) != (i >= first_bound(table))))
			return false;
	}
	return true;
}

/* NULL if the parts do not agree, or the count is suspended */
static Tracker *
build_tracker(CounterTable *table)
{
	Tracker *tracker = palloc0(sizeof(Tracker));
	const CountTrigger *link;
	Query *query;

	tracker->table = table;
	tracker->parts = required_parts(table->view);
	table_watch(table, tracker->parts.query);
	link = find_count_trigger(table->view, tracker->parts.query, LINKS_QUERY);
	if (link == NULL || is_suspended(link->arguments) ||
		(query = query_of_view(tracker->parts.query)) == NULL)
		return NULL;
	tracker->query = analyze_query(query, tracker->parts.inserts_only);
	if (table->nbounds > 0)
		store_extremes(&tracker->query);
	if (!parts_agree(tracker))
		return NULL;
	check_trusted(table, table->view);
	check_trusted(table, tracker->parts.query);

	table_watch_row_types(table, (Node *) query_expressions(&tracker->query));
	if (environment_for((Node *) query_expressions(&tracker->query)) !=
			IN_ANY_SESSION ||
		list_member_int(tracker->query.columns, InvalidAttrNumber) ||
		reads_virtual_column(tracker->parts.source, tracker->query.columns))
		tracker->settings = resolve_settings(link->arguments);
	return tracker;
}

/*
 * Locks the counter.  The caller has locked the source, or a partition of it.  NULL
 * if the count cannot be kept up.
 */
Tracker *
tracker_try_open(Oid view, LOCKMODE lockmode)
{
	CounterTable *table = counter_open(view, lockmode);
	TrackedCache *cache = tracked_cache(table);

	/* For another kind of counter, build_tracker raises the error. */
	if (cache == NULL || cache->tracker == NULL)
	{
		MemoryContext context = AllocSetContextCreate(
			CurrentMemoryContext, "sharded_counter tracker", ALLOCSET_SMALL_SIZES);
		MemoryContext caller = MemoryContextSwitchTo(context);
		Tracker *tracker = build_tracker(table);

		if (tracker != NULL)
			tracker->program = build_row_program(tracker);
		MemoryContextSwitchTo(caller);
		if (tracker == NULL)
		{
			MemoryContextDelete(context);
			return NULL;
		}
		MemoryContextSetParent(context, table->context);
		Assert(cache != NULL);
		cache->tracker = tracker;
	}
	return cache->tracker;
}

/* Raises the error for a count that has no Tracker. */
void
report_altered_parts(Oid view)
{
	refuse_if_suspended(view, record_of(view, required_parts(view).query));
	ereport(
		ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
		errmsg("the parts of tracked count \"%s\" were altered", get_rel_name(view)),
		errhint("Run: CALL %s.sc_retrack(%s);", extension_prefix(),
				quote_literal_cstr(qualified_name(view))));
}

/* The same, but it raises an error in place of NULL. */
Tracker *
tracker_open(Oid view, LOCKMODE lockmode)
{
	Tracker *tracker = tracker_try_open(view, lockmode);

	if (tracker == NULL)
		report_altered_parts(view);
	return tracker;
}

/* Would its triggers count wrongly, or not at all?  A repair cannot help with that. */
bool
needs_retracking(Oid view)
{
	const Tracker *tracker = tracker_try_open(view, AccessShareLock);

	return tracker == NULL || stray_trigger(tracker) != NULL;
}

/*
 * For a trigger on a table.  NULL, with no lock, if the count is not of its rows, as
 * when a migration has copied the trigger.  Also NULL if the count cannot be kept up:
 * that must not fail the table's writers, so the count becomes stale instead.
 */
Tracker *
tracker_open_for_table(Oid view, Oid relid)
{
	const TrackedCache *cache = tracked_cache(table_if_cached(view));
	Oid source =
		cache != NULL && cache->tracker != NULL && cache->tracker->table->view == view
			? cache->tracker->parts.source
			: required_parts(view).source;
	Tracker *tracker;

	if (!is_within_source(relid, source))
		return NULL;
	if ((tracker = tracker_try_open(view, RowExclusiveLock)) == NULL)
	{
		TrackedParts parts = required_parts(view);

		if (!is_within_source(relid, parts.source))
			return NULL;
		if (!is_state_of(view, parts.state))
			report_altered_parts(view);

		/* Only sc_retrack deletes its state rows, and that waits for us.  So one is enough. */
		if (!state_lasts(&parts))
			mark_stale(view);
		return NULL;
	}
	return tracker->parts.source == source ? tracker
										   : tracker_open_for_table(view, relid);
}
