/*
 * reattach.c
 *		Remembering the tables that an inserts_only count has counted, after they leave.
 *
 * A partition that is detached with rows, or a source that is swapped out, keeps the
 * count's TRUNCATE trigger as a mark.  Outside the source that trigger does nothing.
 */
#include "postgres.h"

#include "utils/builtins.h"
#include "utils/lsyscache.h"

#include "admin/admin.h"
#include "track/inserts_only.h"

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

void
mark_as_counted(Oid view, List *tables)
{
	ListCell *cell;

	foreach(cell, tables)
		watch_truncation(view, lfirst_oid(cell));
}
