/*
 * tracker.c
 *		Finding a tracked count's parts from its view.
 *
 * Locking rules: the source table is locked before the counter, as its writers
 * and TRUNCATE do.  Reading the counter does not lock the source.
 */
#include "postgres.h"

#include "access/relation.h"
#include "catalog/partition.h"
#include "catalog/pg_type.h"
#include "nodes/makefuncs.h"
#include "nodes/nodeFuncs.h"
#include "rewrite/rewriteHandler.h"
#include "storage/lmgr.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/rel.h"

#include "track/track.h"

/* A copy of a view's query, or NULL if there is no such view */
static Query *
query_of_view(Oid view)
{
	Relation rel = try_relation_open(view, AccessShareLock);
	Query *query = NULL;

	if (rel == NULL)
		return NULL;
	if (rel->rd_rel->relkind == RELKIND_VIEW)
		query = copyObject(get_view_query(rel));
	relation_close(rel, AccessShareLock);
	return query;
}

static bool
read_ready_call(FuncExpr *call, TrackedParts *parts)
{
	Datum values[4];

	if (!IsA(call, FuncExpr) || list_length(call->args) != lengthof(values) ||
		strcmp(get_func_name(call->funcid), "_sc_track_ready") != 0)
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

TrackedParts
lock_source_first(Oid view, LOCKMODE lockmode)
{
	TrackedParts parts = required_parts(view);

	LockRelationOid(parts.source, lockmode);
	return parts;
}

/* The owner can alter the parts, and we pass raw datums from one to the other. */
static bool
parts_agree(const Tracker *tracker)
{
	const CounterTable *table = tracker->table;
	const TrackedQuery *query = &tracker->query;

	if (query->source != tracker->parts.source ||
		strcmp(table->kind, KIND_TRACKED) != 0 ||
		table->nkeys != Max(list_length(query->keys), 1) ||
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

static Tracker *
build_tracker(CounterTable *table)
{
	Tracker *tracker = palloc0(sizeof(Tracker));
	Query *query;

	tracker->table = table;
	tracker->parts = required_parts(table->view);
	if ((query = query_of_view(tracker->parts.query)) != NULL)
		tracker->query = analyze_query(query, tracker->parts.inserts_only);
	if (query == NULL || !parts_agree(tracker))
		ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				errmsg("the parts of tracked count \"%s\" were altered",
					   get_rel_name(table->view)),
				errhint("Remove it with sc_untrack(), and track the query again."));
	return tracker;
}

/* Locks the counter.  The caller has locked the source, or a partition of it. */
Tracker *
tracker_open(Oid view, LOCKMODE lockmode)
{
	CounterTable *table = counter_open(view, lockmode);

	if (table->tracker == NULL)
	{
		MemoryContext context = AllocSetContextCreate(
			CurrentMemoryContext, "sharded_counter tracker", ALLOCSET_SMALL_SIZES);
		MemoryContext caller = MemoryContextSwitchTo(context);
		Tracker *tracker = build_tracker(table);

		tracker->evaluator = build_evaluator(tracker);
		MemoryContextSwitchTo(caller);
		MemoryContextSetParent(context, table->context);
		table->tracker = tracker;
	}
	return table->tracker;
}

/* Are the table's rows among the source's? */
bool
is_within_source(Oid relid, Oid source)
{
	return relid == source || (get_rel_relispartition(relid) &&
							   list_member_oid(get_partition_ancestors(relid), source));
}
