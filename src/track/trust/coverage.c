/*
 * coverage.c
 *		Whether a count's triggers still cover its source and its partitions.
 *
 * Our event triggers give every new leaf a TRUNCATE trigger, take it from one that
 * leaves, and make the count stale when a trigger is lost.  Where they did not fire, as
 * with event_triggers = off, or a restore was left unfinished, rows may have come or gone
 * uncounted.  So a read looks at the triggers, and fails until a repair.
 *
 * Snapshot rules: a read does not lock the source, so partitions can change
 * under the comparison.  It reads both catalogs in one snapshot.
 */
#include "postgres.h"

#include "catalog/pg_inherits.h"
#include "storage/sinval.h"
#include "utils/lsyscache.h"
#include "utils/snapmgr.h"

#include "ddl/ddl.h"
#include "track/trust/trust.h"

typedef struct Mismatch
{
	List *parents; /* the partitioned tables that were looked at */
	bool has_unwatched_leaf;
	bool lacks_trigger; /* or has one that is off */
	List *strays;		/* the OIDs of TRUNCATE triggers on tables that have left */
} Mismatch;

static bool
sorted_list_has(const List *oids, Oid oid)
{
	ListCell wanted = {.oid_value = oid};

	return oids != NIL &&
		   bsearch(&wanted, oids->elements, list_length(oids), sizeof(ListCell),
				   (int (*)(const void *, const void *)) list_oid_cmp);
}

/* Compares the source's partitions with the tables that have the count's triggers. */
static Mismatch
compare_partitions(Oid view, const TrackedParts *parts)
{
	Oid source = parts->source;
	Snapshot snapshot = RegisterSnapshot(GetCatalogSnapshot(InheritsRelationId));
	List *triggers = triggers_of_count(view, snapshot);
	List *tables = list_make1_oid(source);
	List *watched = NIL;
	Mismatch mismatch = {.lacks_trigger = lacks_a_trigger(parts, triggers)};
	ListCell *cell;

	foreach(cell, triggers)
		if (((CountTrigger *) lfirst(cell))->job == WATCHES_TRUNCATION)
			watched = lappend_oid(watched, ((CountTrigger *) lfirst(cell))->relid);
	list_sort(watched, list_oid_cmp);

	/* The list grows as it is read. */
	for (int i = 0; i < list_length(tables); i++)
	{
		Oid relid = list_nth_oid(tables, i);
		char kind = get_rel_relkind(relid);

		/* A plain source has no children, unless they inherit from it unseen. */
		if (kind == RELKIND_PARTITIONED_TABLE || relid == source)
			tables = list_concat(tables,
								 catalog_oids(InheritsRelationId, InheritsParentIndexId,
											  Anum_pg_inherits_inhparent, relid,
											  Anum_pg_inherits_inhrelid, snapshot));
		if (kind == RELKIND_PARTITIONED_TABLE)
			mismatch.parents = lappend_oid(mismatch.parents, relid);
		else if (kind != '\0' && !sorted_list_has(watched, relid))
			mismatch.has_unwatched_leaf = true;
	}
	UnregisterSnapshot(snapshot);
	list_sort(tables, list_oid_cmp);

	/*
	 * Anybody can put a trigger on a table of their own, which never was a partition.  And
	 * an inserts_only count leaves its mark on those that were.
	 */
	foreach(cell, triggers)
	{
		CountTrigger *trigger = lfirst(cell);

		if (sorted_list_has(tables, trigger->relid))
			mismatch.lacks_trigger |= is_idle(trigger);
		else if (trigger->job == WATCHES_TRUNCATION && can_recount(parts) &&
				 mismatch.parents != NIL &&
				 has_privs_of_role(owner_of(trigger->relid), owner_of(source)))
			mismatch.strays = lappend_oid(mismatch.strays, trigger->oid);
	}
	return mismatch;
}

/* Is every trigger there and on, and has no partition come or gone unseen? */
bool
triggers_cover_source(Oid view, const TrackedParts *parts)
{
	CounterTable *table = table_if_cached(view);
	TrackedCache *cache = tracked_cache(table);
	uint64 messages_before = SharedInvalidMessageCounter;
	Mismatch mismatch;
	ListCell *cell;

	if (cache != NULL && cache->matched_source == parts->source)
		return true;
	mismatch = compare_partitions(view, parts);
	if (mismatch.lacks_trigger || mismatch.has_unwatched_leaf || mismatch.strays != NIL)
		return false;

	/* A change of partitions invalidates their parent, and with that this description. */
	if (cache != NULL && SharedInvalidMessageCounter == messages_before)
	{
		table_watch(table, parts->source);
		foreach(cell, mismatch.parents)
			table_watch(table, lfirst_oid(cell));
		cache->matched_source = parts->source;
	}
	return true;
}

/* Does what the event triggers would have. */
void
follow_unseen_partitions(const Tracker *tracker)
{
	Oid view = tracker->table->view;
	Mismatch mismatch = compare_partitions(view, &tracker->parts);
	ListCell *cell;

	if (mismatch.parents == NIL ||
		(!mismatch.has_unwatched_leaf && mismatch.strays == NIL))
		return;
	/* Snapshots from before the repair must go on failing. */
	mark_stale(view);
	watch_truncation(view, tracker->parts.source);
	foreach(cell, mismatch.strays)
		drop_trigger(lfirst_oid(cell));
}
