/*
 * partitions.c
 *		Whether a count's triggers still match its source's partitions.
 *
 * Our event triggers give every new leaf a TRUNCATE trigger, and take it from
 * one that leaves.  Where they did not fire, as with event_triggers = off, the
 * TRUNCATE triggers and the leaves differ, and rows may have come or gone
 * uncounted.  So a read compares the two, and fails until a repair.
 *
 * Snapshot rules: a read does not lock the source, so partitions can change
 * under the comparison.  It reads both catalogs in one snapshot.
 */
#include "postgres.h"

#include "access/relation.h"
#include "catalog/pg_inherits.h"
#include "rewrite/rewriteHandler.h"
#include "storage/sinval.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"
#include "utils/ruleutils.h"
#include "utils/snapmgr.h"

#include "admin/admin.h"
#include "track/track.h"

typedef struct Mismatch
{
	List *parents; /* the partitioned tables that were looked at */
	bool has_unwatched_leaf;
	List *strays; /* the OIDs of TRUNCATE triggers on tables that have left */
} Mismatch;

static bool
sorted_list_has(const List *oids, Oid oid)
{
	ListCell wanted = {.oid_value = oid};

	return oids != NIL &&
		   bsearch(&wanted, oids->elements, list_length(oids), sizeof(ListCell),
				   (int (*)(const void *, const void *)) list_oid_cmp);
}

static Mismatch
compare_partitions(Oid view, Oid source)
{
	Snapshot snapshot = RegisterSnapshot(GetCatalogSnapshot(InheritsRelationId));
	List *triggers = triggers_of_count(view, snapshot);
	List *tables = list_make1_oid(source);
	List *watched = NIL;
	Mismatch mismatch = {0};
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

		if (kind == RELKIND_PARTITIONED_TABLE)
		{
			mismatch.parents = lappend_oid(mismatch.parents, relid);
			tables = list_concat(tables,
								 catalog_oids(InheritsRelationId, InheritsParentIndexId,
											  Anum_pg_inherits_inhparent, relid,
											  Anum_pg_inherits_inhrelid, snapshot));
		}
		else if (kind != '\0' && !sorted_list_has(watched, relid))
			mismatch.has_unwatched_leaf = true;
	}
	UnregisterSnapshot(snapshot);
	list_sort(tables, list_oid_cmp);

	/* Anybody can put such a trigger on a table of their own, which never was a partition. */
	foreach(cell, triggers)
	{
		CountTrigger *trigger = lfirst(cell);

		if (trigger->job == WATCHES_TRUNCATION &&
			!sorted_list_has(tables, trigger->relid) &&
			has_privs_of_role(owner_of(trigger->relid), owner_of(source)))
			mismatch.strays = lappend_oid(mismatch.strays, trigger->oid);
	}
	return mismatch;
}

/* Has a partition come or gone without our event triggers firing? */
bool
partitions_changed_unseen(Oid view, Oid source)
{
	CounterTable *table = table_if_cached(view);
	TrackedCache *cache = tracked_cache(table);
	uint64 messages_before = SharedInvalidMessageCounter;
	Mismatch mismatch;
	ListCell *cell;

	if ((cache != NULL && cache->matched_source == source) ||
		get_rel_relkind(source) != RELKIND_PARTITIONED_TABLE)
		return false;
	mismatch = compare_partitions(view, source);
	if (mismatch.has_unwatched_leaf || mismatch.strays != NIL)
		return true;

	/* A change of partitions invalidates their parent, and with that this description. */
	if (cache != NULL && SharedInvalidMessageCounter == messages_before)
	{
		foreach(cell, mismatch.parents)
			table_watch(table, lfirst_oid(cell));
		cache->matched_source = source;
	}
	return false;
}

/* Does what the event triggers would have. */
void
follow_unseen_partitions(const Tracker *tracker)
{
	Oid view = tracker->table->view;
	Mismatch mismatch = compare_partitions(view, tracker->parts.source);
	ListCell *cell;

	if (mismatch.parents == NIL ||
		(!mismatch.has_unwatched_leaf && mismatch.strays == NIL))
		return;
	/* Snapshots from before the repair must go on failing. */
	add_state(tracker, STATE_STALE);
	watch_truncation(view, tracker->parts.source);
	foreach(cell, mismatch.strays)
		drop_trigger(lfirst_oid(cell));
}

/* NULL unless the column is a virtual generated one */
static char *
virtual_expression(Oid relid, const char *column)
{
	AttrNumber attnum = get_attnum(relid, column);
	char generated = get_attgenerated(relid, attnum);
	Relation rel;
	Node *expression;

	if (generated == '\0' || generated == ATTRIBUTE_GENERATED_STORED)
		return NULL;
	rel = relation_open(relid, AccessShareLock);
	expression = build_column_default(rel, attnum);
	relation_close(rel, NoLock);
	return deparse_expression(expression, deparse_context_for("t", relid), false,
							  false);
}

/* The names of the source's columns that the query reads */
static List *
columns_read(const Tracker *tracker)
{
	Relation source = relation_open(tracker->parts.source, AccessShareLock);
	List *columns = tracker->query.columns;
	List *names = NIL;

	for (int i = 0; i < RelationGetNumberOfAttributes(source); i++)
	{
		Form_pg_attribute column = TupleDescAttr(RelationGetDescr(source), i);

		if (!column->attisdropped && (list_member_int(columns, column->attnum) ||
									  list_member_int(columns, InvalidAttrNumber)))
			names = lappend(names, pstrdup(NameStr(column->attname)));
	}
	relation_close(source, NoLock);
	return names;
}

/*
 * The query works a virtual column out by the source's expression, and a row
 * trigger by its partition's.  Raises an error if they differ, at or under top.
 */
void
check_virtual_columns(const Tracker *tracker, Oid top)
{
	ListCell *column;
	ListCell *table;

	foreach(column, columns_read(tracker))
	{
		char *name = lfirst(column);
		char *expected = virtual_expression(tracker->parts.source, name);

		foreach(table, expected != NULL
						   ? find_all_inheritors(top, AccessShareLock, NULL)
						   : NIL)
		{
			char *actual = virtual_expression(lfirst_oid(table), name);

			if (actual == NULL || strcmp(actual, expected) != 0)
				ereport(
					ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
					errmsg(
						"\"%s\" cannot be tracked: its virtual column \"%s\" differs "
						"from that of \"%s\"",
						get_rel_name(lfirst_oid(table)), name,
						get_rel_name(tracker->parts.source)),
					errhint("Give the column the expression %s.", expected));
		}
	}
}
