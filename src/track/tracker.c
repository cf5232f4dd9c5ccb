/*
 * tracker.c
 *		Finding a tracked count's parts from its view.
 *
 * Locking rules: the source table is locked before the counter, as its writers
 * and TRUNCATE do.  Reading the counter does not lock the source.
 *
 * The view's owner can make it name any relation as a part.  So a part is
 * locked, changed or run only once it is seen to name the view in turn.
 */
#include "postgres.h"

#include "catalog/partition.h"
#include "catalog/pg_type.h"
#include "miscadmin.h"
#include "nodes/makefuncs.h"
#include "nodes/nodeFuncs.h"
#include "storage/lmgr.h"
#include "utils/builtins.h"
#include "utils/inval.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"

#include "track/track.h"

static bool
read_ready_call(FuncExpr *call, TrackedParts *parts)
{
	Datum values[4];

	if (!is_call_of((Node *) call, "_sc_track_ready"))
		return false;
	for (int i = 0; i < (int) lengthof(values); i++)
	{
		Const *argument = list_nth(call->args, i);

		if (!IsA(argument, Const) || argument->constisnull || !argument->constbyval)
			return false;
		values[i] = argument->constvalue;
	}
	*parts = (TrackedParts){DatumGetObjectId(values[0]), DatumGetObjectId(values[1]),
							DatumGetObjectId(values[2]), DatumGetBool(values[3])};
	return true;
}

/* False if this is not the view of a tracked count.  Keeps no lock. */
bool
read_parts(Oid view, TrackedParts *parts)
{
	Query *query = query_of_view(view);
	ListCell *cell;

	if (query == NULL)
		return false;
	foreach(cell, make_ands_implicit((Expr *) query->jointree->quals))
		if (read_ready_call(lfirst(cell), parts))
			return true;
	return false;
}

static TrackedParts
required_parts(Oid view)
{
	TrackedParts parts;

	if (!read_parts(view, &parts))
		ereport(ERROR, errcode(ERRCODE_WRONG_OBJECT_TYPE),
				errmsg("\"%s\" is not a tracked count", get_rel_name(view)),
				errhint("The view sc_status lists the counters and their kinds."));
	return parts;
}

/* Without its triggers, a count can still be repaired by an owner who could make them. */
TrackedParts
lock_source_first(Oid view, LOCKMODE lockmode)
{
	TrackedParts parts = required_parts(view);

	if (find_count_trigger(view, parts.source, COUNTS_ROWS) == NULL &&
		pg_class_aclcheck(parts.source, owner_of(view), ACL_TRIGGER) != ACLCHECK_OK)
		ereport(
			ERROR, errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
			errmsg("permission denied for table %s", get_rel_name(parts.source)),
			errdetail("It has no trigger of \"%s\", whose owner may not create one.",
					  get_rel_name(view)));
	lock_relation_until_end(parts.source, lockmode);
	return parts;
}

/*
 * Keeps out other repairs and sc_retrack, and returns the parts.  We wait for those
 * without the source, which sc_retrack needs to itself before it can end.
 */
TrackedParts
lock_for_refill(Oid view)
{
	for (;;)
	{
		TrackedParts parts = lock_source_first(view, AccessShareLock);
		LOCKTAG tag;

		SET_LOCKTAG_RELATION(tag, MyDatabaseId, view);
		if (lock_until_end(&tag, ShareUpdateExclusiveLock, false))
			break;
		SET_LOCKTAG_RELATION(tag, MyDatabaseId, parts.source);
		unlock_before_end(&tag, AccessShareLock);
		LockRelationOid(view, ShareUpdateExclusiveLock);
		UnlockRelationOid(view, ShareUpdateExclusiveLock);
	}

	/* The view may have been replaced while we waited for the source. */
	AcceptInvalidationMessages();
	return lock_source_first(view, AccessShareLock);
}

bool
is_state_of(Oid view, Oid relid)
{
	char *link = NULL;

	return linked_view(relid, &link) == view && strcmp(link, LINK_STATE) == 0;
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

	if (query->source != tracker->parts.source || table->kind != &tracked_kind ||
		!is_state_of(table->view, tracker->parts.state) ||
		table->nkeys != count_key_columns(query) ||
		table->nvalues != list_length(query->measures))
		return false;
	for (int i = 0; i < table->nkeys; i++)
		if (table->columns[i].type !=
			(query->keys != NIL ? exprType(list_nth(query->keys, i)) : BOOLOID))
			return false;
	for (int i = 0; i < table->nvalues; i++)
		if (getBaseType(table->columns[table->nkeys + i].type) !=
			getBaseType(((Measure *) list_nth(query->measures, i))->type))
			return false;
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
	if (!parts_agree(tracker))
		return NULL;
	check_trusted(table, table->view);
	check_trusted(table, tracker->parts.query);

	table_watch_row_types(table, (Node *) query_expressions(&tracker->query));
	if (needs_of((Node *) query_expressions(&tracker->query)) != NEEDS_NOTHING ||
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
is_out_of_joint(Oid view)
{
	const Tracker *tracker = tracker_try_open(view, AccessShareLock);

	return tracker == NULL || stray_trigger(tracker) != NULL;
}

/* For a count that has no Tracker.  That fails nobody, unless it has no state table either. */
void
require_stale(Oid view)
{
	TrackedParts parts = required_parts(view);

	if (!ensure_stale(view, &parts))
		report_altered_parts(view);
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
		if (is_within_source(relid, required_parts(view).source))
			require_stale(view);
		return NULL;
	}
	return tracker->parts.source == source ? tracker
										   : tracker_open_for_table(view, relid);
}

/* Are the table's rows among the source's? */
bool
is_within_source(Oid relid, Oid source)
{
	return relid == source || (get_rel_relispartition(relid) &&
							   list_member_oid(get_partition_ancestors(relid), source));
}
