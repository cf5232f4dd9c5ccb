/*
 * quiet.c
 *		Partitions that must not be written while they join or leave a count.
 *
 * Their rows are read at one moment of the statement, and PostgreSQL does its part at another.
 * Its lock keeps other sessions out in between, but not a user's trigger or event trigger.  A
 * row that one of those writes would be counted twice, or never taken back out.  That is rare,
 * and makes the count stale.
 */
#include "postgres.h"

#include "lib/ilist.h"

#include "track/capture/capture.h"

typedef struct QuietTable
{
	dlist_node link;
	Oid view;
	Oid relid;
	MemoryContextCallback forget;
} QuietTable;

static dlist_head quiet_tables = DLIST_STATIC_INIT(quiet_tables);

/* It may be called again. */
static void
forget_table(void *arg)
{
	dlist_node *link = &((QuietTable *) arg)->link;

	dlist_delete(link);
	link->next = link->prev = link;
}

/* Until end_quiet, or the end of the memory context */
void
begin_quiet(Oid view, Oid relid, MemoryContext lifetime)
{
	QuietTable *quiet = MemoryContextAlloc(lifetime, sizeof(QuietTable));

	*quiet =
		(QuietTable){.view = view, .relid = relid, .forget = {forget_table, quiet}};
	MemoryContextRegisterResetCallback(lifetime, &quiet->forget);
	dlist_push_head(&quiet_tables, &quiet->link);
}

/* False if it had not begun */
bool
end_quiet(Oid view, Oid relid)
{
	dlist_iter iter;

	dlist_foreach(iter, &quiet_tables)
	{
		QuietTable *quiet = dlist_container(QuietTable, link, iter.cur);

		if (quiet->view == view && quiet->relid == relid)
		{
			forget_table(quiet);
			return true;
		}
	}
	return false;
}

/* A statement is changing the rows of this leaf. */
void
break_quiet(Oid view, Oid leaf)
{
	dlist_iter iter;

	dlist_foreach(iter, &quiet_tables)
	{
		const QuietTable *quiet = dlist_container(QuietTable, link, iter.cur);

		if (quiet->view == view && is_within_source(leaf, quiet->relid))
			mark_stale(view);
	}
}

/* After DDL.  Any table that remains was not dealt with as its statement seemed to say. */
void
abandon_quiet_tables(void)
{
	while (!dlist_is_empty(&quiet_tables))
	{
		QuietTable *quiet = dlist_head_element(QuietTable, link, &quiet_tables);

		mark_stale(quiet->view);
		forget_table(quiet);
	}
}
