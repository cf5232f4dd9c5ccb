/*
 * reattach.c
 *		Remembering the tables that an inserts_only count has counted, after they leave.
 *
 * A partition that is detached with rows, or a source that is swapped out, keeps the
 * count's TRUNCATE trigger as a mark.  Outside the source that trigger does nothing.
 * The table also gets one for DELETE, since its rows may be on their way back (in_transit.c).
 * A statement that reads it may insert no other rows into the source: they would be copies.
 */
#include "postgres.h"

#include "utils/builtins.h"
#include "utils/lsyscache.h"

#include "ddl/ddl.h"
#include "monitor/monitor.h"
#include "track/inserts_only/inserts_only.h"

/* Nothing tells which of its rows are new since it left. */
void
refuse_counted_partition(Oid view, Oid top)
{
	ListCell *cell;

	foreach(cell, leaf_tables(top, NoLock))
	{
		Oid leaf = lfirst_oid(cell);
		const CountTrigger *mark = find_count_trigger(view, leaf, WATCHES_TRUNCATION);

		if (mark != NULL && !holds_no_rows(leaf))
			ereport(
				ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				errmsg("cannot attach \"%s\", whose rows \"%s\" has counted before",
					   get_rel_name(leaf), get_rel_name(view)),
				errdetail("If its rows are all new, first run: DROP TRIGGER %s ON %s;",
						  quote_identifier(mark->name), qualified_name(leaf)),
				errhint("Run: BEGIN; %s; this statement; %s; COMMIT;",
						call_sql("SELECT", "sc_suspend", view),
						call_sql("CALL", "sc_retrack", view)));
	}
}

/* Has a table that is being attached any rows without the mark? */
bool
has_uncounted_rows(Oid view, Oid top)
{
	ListCell *cell;

	foreach(cell, leaf_tables(top, NoLock))
		if (find_count_trigger(view, lfirst_oid(cell), WATCHES_TRUNCATION) == NULL &&
			!holds_no_rows(lfirst_oid(cell)))
			return true;
	return false;
}

/* Those that hold rows, in its source or out of it.  The caller has locked them. */
List *
tables_counted_by(Oid view)
{
	List *tables = NIL;
	ListCell *cell;

	foreach(cell, triggers_of_count(view, NULL))
	{
		const CountTrigger *trigger = lfirst(cell);

		if (trigger->job == WATCHES_TRUNCATION &&
			get_rel_relkind(trigger->relid) == RELKIND_RELATION &&
			!holds_no_rows(trigger->relid))
			tables = lappend_oid(tables, trigger->relid);
	}
	return tables;
}

/* For a table that has left the source.  An empty one is free to come back. */
void
mark_as_counted(Oid view, Oid leaf)
{
	if (holds_no_rows(leaf))
		unwatch_truncation(view, leaf);
	else
	{
		watch_truncation(view, leaf);
		watch_deletes(view, leaf);
	}
}

/* A table that has been attached has its parent's triggers again. */
void
unwatch_deletes(Oid view, Oid top)
{
	ListCell *leaf;
	ListCell *cell;

	foreach(leaf, leaf_tables(top, NoLock))
		foreach(cell, source_triggers_of(view, lfirst_oid(leaf)))
		{
			const CountTrigger *trigger = lfirst(cell);

			if (trigger->job == COUNTS_ROWS && !trigger->is_clone)
				drop_trigger(trigger->oid);
		}
}

/*
 * The count, if it has inserts_only and this table has left its source.  Anybody can put the
 * mark on a table of their own, and must not get to insert rows uncounted by that.
 */
Tracker *
tracker_of_former_table(Oid view, Oid relid)
{
	TrackedParts parts;

	return read_parts(view, &parts) && parts.inserts_only &&
				   !is_within_source(relid, parts.source) &&
				   has_privs_of_role(owner_of(relid), owner_of(parts.source)) &&
				   find_count_trigger(view, relid, WATCHES_TRUNCATION) != NULL
			   ? tracker_try_open(view, AccessShareLock)
			   : NULL;
}

/* Those that have left the source with rows.  They may have been dropped since. */
static List *
former_tables(const Tracker *tracker)
{
	TrackedCache *cache = tracked_cache(tracker->table);
	List *tables = NIL;
	MemoryContext caller;
	ListCell *cell;

	if (cache->knows_former_tables)
		return cache->former_tables;
	foreach(cell, triggers_of_count(tracker->table->view, NULL))
	{
		const CountTrigger *trigger = lfirst(cell);

		if (trigger->job == COUNTS_ROWS && !trigger->is_clone &&
			trigger->relid != tracker->parts.source)
			tables = lappend_oid(tables, trigger->relid);
	}
	caller = MemoryContextSwitchTo(tracker->table->context);
	cache->former_tables = list_copy(tables);
	cache->knows_former_tables = true;
	MemoryContextSwitchTo(caller);
	return cache->former_tables;
}

/* One that a statement of this session has open, or InvalidOid */
Oid
former_table_being_read(const Tracker *tracker)
{
	ListCell *cell;

	foreach(cell, former_tables(tracker))
	{
		Oid relid = lfirst_oid(cell);

		if ((is_in_use_under(relid, AccessShareLock) ||
			 is_in_use_under(relid, RowShareLock)) &&
			tracker_of_former_table(tracker->table->view, relid) != NULL)
			return relid;
	}
	return InvalidOid;
}

void
refuse_copied_row(const Tracker *tracker, Oid former)
{
	const CountTrigger *mark =
		find_count_trigger(tracker->table->view, former, WATCHES_TRUNCATION);

	ereport(
		ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
		errmsg("cannot copy rows from \"%s\", which \"%s\" has counted before",
			   get_rel_name(former), get_rel_name(tracker->table->view)),
		mark == NULL
			? 0
			: errdetail("If the rows are new, first run: DROP TRIGGER %s ON %s;",
						quote_identifier(mark->name), qualified_name(former)),
		errhint("Delete them as you insert them, as in: WITH moved AS (DELETE FROM %s "
				"RETURNING *) INSERT INTO %s TABLE moved;",
				qualified_name(former), qualified_name(tracker->parts.source)));
}
