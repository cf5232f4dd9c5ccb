/*
 * staleness.c
 *		Counts that DDL makes stale where no event trigger can tell.
 *
 * Dropping a partition, or adding or dropping an attribute of a composite type
 * that a query reads, can be the side effect of almost any command.  The object
 * access hook sees them all, but runs in the middle of a catalog change, where
 * no statement can.  So it only lists the count.  The state row is written at
 * the next event trigger, repair or commit, and until then reads look here too.
 * A statement on the count's own tables (guard.c) is listed too, since it may be
 * about to empty the state table.
 */
#include "postgres.h"

#include "access/xact.h"
#include "catalog/partition.h"
#include "catalog/pg_inherits.h"
#include "catalog/pg_proc.h"
#include "catalog/pg_rewrite.h"
#include "catalog/pg_type.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/optimizer.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/syscache.h"

#include "track/inserts_only.h"

typedef struct StaleCount
{
	Oid view;
	SubTransactionId since;
	SubTransactionId written_in; /* invalid until it has its state row */
} StaleCount;

static List *stale_counts; /* in TopTransactionContext */
static bool too_late;	   /* has the commit written the last state rows? */

void
mark_stale(Oid view)
{
	Tracker *tracker = tracker_try_open(view, RowExclusiveLock);

	if (tracker == NULL)
		require_stale(view);
	else if (!tracker->parts.inserts_only)
		add_state(tracker, STATE_STALE);
}

/* Is the count listed here, and still without its state row? */
bool
is_about_to_be_stale(Oid view)
{
	ListCell *cell;

	foreach(cell, stale_counts)
	{
		const StaleCount *count = lfirst(cell);

		if (count->view == view && count->written_in == InvalidSubTransactionId)
			return true;
	}
	return false;
}

void
write_stale_states(void)
{
	/* A trigger on a state table could add to the list meanwhile. */
	for (int i = 0; i < list_length(stale_counts); i++)
	{
		StaleCount *count = list_nth(stale_counts, i);

		if (count->written_in != InvalidSubTransactionId)
			continue;
		count->written_in = GetCurrentSubTransactionId();
		if (get_rel_name(count->view) != NULL)
			mark_stale(count->view);
	}
}

/* Unless it has inserts_only */
void
list_as_stale(Oid view)
{
	MemoryContext caller;
	StaleCount *count;
	TrackedParts parts;

	if (is_about_to_be_stale(view) || !read_parts(view, &parts) || parts.inserts_only)
		return;
	/* ON COMMIT DROP, which comes after the last chance to write a state row */
	if (too_late)
		ereport(
			ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
			errmsg("cannot change a type that tracked count \"%s\" reads during commit",
				   get_rel_name(view)));
	caller = MemoryContextSwitchTo(TopTransactionContext);
	count = palloc(sizeof(StaleCount));
	*count = (StaleCount){.view = view, .since = GetCurrentSubTransactionId()};
	stale_counts = lappend(stale_counts, count);
	MemoryContextSwitchTo(caller);
}

/* The count has just been emptied along with its source. */
void
unlist_as_stale(Oid view)
{
	ListCell *cell;

	foreach(cell, stale_counts)
	{
		StaleCount *count = lfirst(cell);

		if (count->view == view && count->written_in == InvalidSubTransactionId)
			count->written_in = GetCurrentSubTransactionId();
	}
}

/* By the time of sql_drop, nothing would tell whose partition it was. */
void
note_dropped_partition(Oid relid)
{
	List *views = NIL;
	ListCell *cell;

	if (get_rel_relkind(relid) != RELKIND_RELATION || !get_rel_relispartition(relid))
		return;
	/* A parent that is being dropped too may have lost its triggers already. */
	foreach(cell, get_partition_ancestors(relid))
		views = list_concat_unique_oid(views, counters_tracking(lfirst_oid(cell)));
	if (views != NIL && !holds_no_rows(relid))
		foreach(cell, views)
			list_as_stale(lfirst_oid(cell));
}

static bool
type_is_in_use(Oid type)
{
	return dependents_of(TypeRelationId, type, InvalidOid, NULL) != NIL ||
		   dependents_of(TypeRelationId, get_array_type(type), InvalidOid, NULL) != NIL;
}

/* Every view that calls _sc_track_ready */
List *
tracked_views(void)
{
	Oid types[] = {REGCLASSOID, REGCLASSOID, REGCLASSOID, BOOLOID};
	Oid function = GetSysCacheOid3(
		PROCNAMEARGSNSP, Anum_pg_proc_oid, CStringGetDatum("_sc_track_ready"),
		PointerGetDatum(buildoidvector(types, lengthof(types))),
		ObjectIdGetDatum(extension_schema()));
	List *views = NIL;
	ListCell *cell;

	foreach(cell, dependents_of(ProcedureRelationId, function, RewriteRelationId, NULL))
		views = list_concat(views, catalog_oids(RewriteRelationId, RewriteOidIndexId,
												Anum_pg_rewrite_oid, lfirst_oid(cell),
												Anum_pg_rewrite_ev_class, NULL));
	return views;
}

/* Groups would become equal, and the bucket table's index be out of order. */
static void
refuse_dropping_from_key(Oid view, const TrackedQuery *query, Oid row_type)
{
	ListCell *cell;

	foreach(cell, query->keys)
		if (list_member_oid(add_row_types(NIL, exprType(lfirst(cell))), row_type))
			ereport(
				ERROR, errcode(ERRCODE_DEPENDENT_OBJECTS_STILL_EXIST),
				errmsg("cannot drop a column of \"%s\" because tracked count \"%s\" "
					   "groups by that type",
					   get_rel_name(row_type), get_rel_name(view)),
				errhint("Remove the count with sc_untrack(), and track it again "
						"afterwards."));
}

/* A column that is only grouped by or counted means the same with another attribute. */
static bool
computes_with(const TrackedQuery *query, Oid row_type)
{
	ListCell *cell;

	foreach(cell, query_expressions(query))
		if (lfirst(cell) != NULL && !IsA(lfirst(cell), Var) &&
			list_member_oid(row_types_in(lfirst(cell)), row_type))
			return true;
	return false;
}

static bool
mentions(Query *query, Oid row_type)
{
	return list_member_oid(
		row_types_in((Node *) list_make3(over_input(query, query->targetList),
										 over_input(query, query->havingQual),
										 query->jointree->quals)),
		row_type);
}

/* The row type is given by its pg_class entry. */
void
note_attribute_change(Oid row_type, bool dropping)
{
	ListCell *cell;

	if (!type_is_in_use(get_rel_type_id(row_type)))
		return;
	foreach(cell, tracked_views())
	{
		Oid view = lfirst_oid(cell);
		TrackedParts parts;
		TrackedQuery tracked;
		Query *query;

		if (!read_parts(view, &parts) ||
			!list_member_oid(counters_tracking(parts.source), view) ||
			(query = query_of_view(parts.query)) == NULL || !mentions(query, row_type))
			continue;
		tracked = analyze_query(query, parts.inserts_only);
		if (dropping)
			refuse_dropping_from_key(view, &tracked, row_type);
		if (parts.inserts_only || !computes_with(&tracked, row_type))
			continue;
		/* A writer that counted by the old type must commit before a repair can look. */
		lock_relation_until_end(parts.source, ShareLock);
		(void) find_all_inheritors(parts.source, ShareLock, NULL);
		list_as_stale(view);
	}
}

/* Returns whether a user's function may have run. */
bool
staleness_before_commit(void)
{
	too_late = true;
	unbroken_before_commit();
	write_stale_states();
	restore_before_commit();
	return stale_counts != NIL;
}

void
staleness_at_xact_end(void)
{
	stale_counts = NIL;
	too_late = false;
	unbroken_at_xact_end();
	restore_at_xact_end();
}

/* Subtransactions are numbered as they start, so those from this one on are inside it. */
void
staleness_at_subxact_end(bool committed, SubTransactionId subxact,
						 SubTransactionId parent)
{
	ListCell *cell;

	restore_at_subxact_end(committed, subxact, parent);
	if (committed)
		return;
	foreach(cell, stale_counts)
	{
		StaleCount *count = lfirst(cell);

		if (count->since >= subxact)
			stale_counts = foreach_delete_current(stale_counts, cell);
		else if (count->written_in >= subxact)
			count->written_in = InvalidSubTransactionId;
	}
}
