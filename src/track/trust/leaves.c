/*
 * leaves.c
 *		Rows that come or go with a whole partition, and fire no row trigger.
 *
 * The partition is read once, under the statement's own exclusive lock, and its rows are counted
 * as if they were inserted or deleted.  One that leaves is read before the statement, while it
 * is still whole, and one that joins is read after it (capture/quiet.c).  Where that cannot be
 * done, the count becomes stale.
 *
 * Snapshot rules: an older snapshot has the old counts, but its queries get the new partitions.
 * So the change leaves a row in the state table, by which ready.c can refuse such a reader.
 *
 * Locking rules: for the same reason a recount must not have a partition join between its
 * snapshot and its scan.  So it holds ShareLock on the count as an object, and we hold
 * RowExclusiveLock there.
 */
#include "postgres.h"

#include "catalog/namespace.h"
#include "catalog/partition.h"
#include "miscadmin.h"
#include "utils/inval.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"

#include "ddl/ddl.h"
#include "table/node.h"
#include "track/trust/trust.h"

/* See the locking rules above.  Afterwards the source's partitions are known as they are. */
void
lock_partitioning(Oid view, LOCKMODE lockmode)
{
	LOCKTAG tag;

	/* The object itself, 0, is taken by remove/compaction.c. */
	SET_LOCKTAG_OBJECT(tag, MyDatabaseId, RelationRelationId, view, 1);
	(void) lock_until_end(&tag, lockmode, true);
	AcceptInvalidationMessages();
}

/* Adds or subtracts all the rows of a leaf.  The tracker may be NULL. */
static bool
count_leaf(Tracker *tracker, Oid leaf, DeltaConsumer consume)
{
	bool is_stale;

	/* A subscriber may not change its copy of the counts. */
	if (tracker == NULL || is_within_subscription(tracker->table->relid))
		return false;

	/* It may be stale because of these very rows, which it could not count. */
	push_fresh_snapshot();
	is_stale = state_lasts(&tracker->parts);
	PopActiveSnapshot();
	if (is_stale)
		return false;

	lock_partitioning(tracker->table->view, RowExclusiveLock);
	note_repartitioning(&tracker->parts);
	return scan_leaf(tracker, leaf, consume);
}

/* A leaf that came or went where no event trigger saw is known by this. */
static bool
is_watched(Oid view, Oid leaf)
{
	return find_count_trigger(view, leaf, WATCHES_TRUNCATION) != NULL;
}

/* For a leaf that we have to ourselves, and that is about to go or be emptied */
void
take_leaf_out(Oid view, Oid leaf, MemoryContext statement)
{
	Assert(get_rel_relkind(leaf) == RELKIND_RELATION &&
		   is_locked_in(leaf, AccessExclusiveLock));
	break_quiet(view, leaf);
	if (!holds_no_rows(leaf) &&
		!(is_watched(view, leaf) && !has_idle_trigger(view, leaf) &&
		  count_leaf(tracker_try_open(view, RowExclusiveLock), leaf, subtract_delta)))
		mark_stale(view);
	begin_quiet(view, leaf, statement);
}

/* The count is stale unless the leaf was taken out beforehand. */
static void
note_leaf_gone(Oid view, Oid leaf)
{
	if (!end_quiet(view, leaf) && !holds_no_rows(leaf))
		mark_stale(view);
}

/* InvalidOid unless the table is a partition, and not on its way out */
static Oid
parent_of(Oid relid)
{
	List *ancestors = get_partition_ancestors(relid);

	return ancestors != NIL ? linitial_oid(ancestors) : InvalidOid;
}

/* If counts have the partition's rows, locks it as DROP and DETACH do, and returns its leaves. */
static List *
lock_leaving(Oid partition)
{
	Oid parent = parent_of(partition);

	if (!OidIsValid(parent) || recountable_counts_of(parent) == NIL)
		return NIL;
	lock_relation_until_end(parent, AccessExclusiveLock);
	lock_relation_until_end(partition, AccessExclusiveLock);

	/* It may have gone while we waited. */
	return parent_of(partition) == parent ? leaf_tables(partition, AccessExclusiveLock)
										  : NIL;
}

/* The tables that the statement names, and that the user may drop */
static List *
tables_to_drop(const DropStmt *statement)
{
	List *tables = NIL;
	ListCell *cell;

	foreach(cell, statement->objects)
	{
		Oid relid =
			RangeVarGetRelid(makeRangeVarFromNameList(lfirst(cell)), NoLock, true);

		if (OidIsValid(relid) && (owns_relation(relid, GetUserId()) ||
								  owns_schema(get_rel_namespace(relid), GetUserId())))
			tables = lappend_oid(tables, relid);
	}
	return tables;
}

static bool
is_within_any(Oid relid, List *tables)
{
	ListCell *cell;

	foreach(cell, tables)
		if (is_within_source(relid, lfirst_oid(cell)))
			return true;
	return false;
}

/* These tables are about to leave their parents.  One may be under another. */
static void
take_tables_out(List *tables)
{
	List *leaves = NIL;
	ListCell *leaf;
	ListCell *cell;

	foreach(cell, tables)
		leaves = list_concat(leaves, lock_leaving(lfirst_oid(cell)));
	foreach(leaf, distinct_oids(leaves))
		foreach(cell, recountable_counts_of(lfirst_oid(leaf)))
			if (!is_within_any(required_parts(lfirst_oid(cell)).source, tables))
				take_leaf_out(lfirst_oid(cell), lfirst_oid(leaf),
							  CurTransactionContext);
}

/*
 * ATTACH lets the source's readers go on.  One that looks up a min or max could then have a
 * plan without the partition, and counts with it.  So they wait, if it brings any rows.
 */
static void
lock_out_lookups(Oid view, Oid partition)
{
	if (view_reads_source(view) && !holds_no_rows(partition))
		lock_relation_until_end(required_parts(view).source, AccessExclusiveLock);
}

static void
before_attach(Oid parent, Oid partition)
{
	ListCell *cell;

	foreach(cell, recountable_counts_of(parent))
	{
		lock_out_lookups(lfirst_oid(cell), partition);
		begin_quiet(lfirst_oid(cell), partition, CurTransactionContext);
	}
}

/* Before any DDL.  PostgreSQL has yet to check the user's rights. */
void
before_partition_ddl(Node *statement)
{
	Oid parent = altered_relation(statement);
	bool concurrent = false;
	Oid attached;
	Oid detached;
	ListCell *cell;

	if (IsA(statement, DropStmt) &&
		((DropStmt *) statement)->removeType == OBJECT_TABLE)
		take_tables_out(tables_to_drop((DropStmt *) statement));
	if (!OidIsValid(parent) || !owns_relation(parent, GetUserId()))
		return;
	attached = attached_partition(statement);
	detached = detached_partition(statement, &concurrent);
	if (OidIsValid(attached) && owns_relation(attached, GetUserId()))
		before_attach(parent, attached);

	/*
	 * DETACH CONCURRENTLY hides the partition's rows from the source in its first transaction,
	 * while older ones can still write them.  No event fires at the end of that.
	 */
	if (concurrent)
		foreach(cell, recountable_counts_of(parent))
			mark_stale(lfirst_oid(cell));
	else if (OidIsValid(detached) && parent_of(detached) == parent)
		take_tables_out(list_make1_oid(detached));
}

/* Also for a table that was created as a partition, and so has no rows yet */
void
follow_attach(Oid view, Tracker *tracker, Oid top)
{
	bool was_quiet = end_quiet(view, top);
	ListCell *cell;

	/* Its first rows may have come while the statement waited for it. */
	lock_out_lookups(view, top);
	foreach(cell, leaf_tables(top, NoLock))
		if (is_watched(view, lfirst_oid(cell)) ||
			(!holds_no_rows(lfirst_oid(cell)) &&
			 !(was_quiet && count_leaf(tracker, lfirst_oid(cell), add_delta))))
			mark_stale(view);
}

void
follow_detach(Oid view, Oid leaf)
{
	note_leaf_gone(view, leaf);
	unwatch_truncation(view, leaf);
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
		views = list_concat_unique_oid(views, recountable_counts_of(lfirst_oid(cell)));
	foreach(cell, views)
		note_leaf_gone(lfirst_oid(cell), relid);
}
