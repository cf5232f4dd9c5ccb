/*
 * unbroken.c
 *		Refusing what would leave an inserts_only count to miss rows.
 *
 * A migration may interrupt the count: suspend it, replace its query, or give its table's
 * name to another.  That is harmless while no row arrives, and sc_retrack ends it.  So it
 * is the commit that is refused.
 *
 * The lists here only say which counts to look at, so a rollback need not shorten them.
 */
#include "postgres.h"

#include "catalog/namespace.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"

#include "ddl/ddl.h"
#include "monitor/monitor.h"
#include "track/inserts_only/inserts_only.h"

/* Views, in TopTransactionContext */
static List *interrupted;
static List *maybe_swapped;

static List *
with_view(List *views, Oid view)
{
	MemoryContext caller = MemoryContextSwitchTo(TopTransactionContext);

	views = list_append_unique_oid(views, view);
	MemoryContextSwitchTo(caller);
	return views;
}

void
refuse_losing_trigger(const CountTrigger *trigger, const char *verb)
{
	ereport(ERROR, errcode(ERRCODE_DEPENDENT_OBJECTS_STILL_EXIST),
			errmsg("cannot %s trigger \"%s\" because tracked count \"%s\" needs it",
				   verb, trigger->name, get_rel_name(trigger->view)),
			errdetail("The count has inserts_only, so rows that it misses or counts "
					  "twice cannot be put right."),
			errhint("To remove the count and its history, run: %s;",
					call_sql("SELECT", "sc_untrack", trigger->view)));
}

/* The count is stale, and has to be retracked in this transaction. */
void
note_interruption(Oid view)
{
	if (!OidIsValid(view_replaced_by(view)))
		interrupted = with_view(interrupted, view);
}

/*
 * For rows that arrive at a count which cannot count them.  If it was like that before this
 * transaction, the harm is done, and to fail the table's writers would only add to it.
 */
void
refuse_rows_if_interrupted(Oid view)
{
	if (list_member_oid(interrupted, view))
		ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				errmsg("cannot add rows while tracked count \"%s\" is not counting",
					   get_rel_name(view)),
				errhint("Add them after: %s;", call_sql("CALL", "sc_retrack", view)));
}

/* A table or a schema is about to get this name. */
static void
note_new_name(const char *name)
{
	ListCell *cell;

	foreach(cell, name != NULL ? query_links() : NIL)
	{
		const CountTrigger *link = lfirst(cell);

		if (record_has_name(link->arguments, name))
			maybe_swapped = with_view(maybe_swapped, link->view);
	}
}

static void
note_new_table(const RangeVar *table)
{
	if (table != NULL && table->relpersistence != RELPERSISTENCE_TEMP)
		note_new_name(table->relname);
}

/* A column of the table is about to get a name, which another may have had. */
static void
note_new_column(const RangeVar *table)
{
	ListCell *cell;

	foreach(cell, counters_tracking(RangeVarGetRelid(table, NoLock, true)))
		maybe_swapped = with_view(maybe_swapped, lfirst_oid(cell));
}

/* Before any DDL.  A restore only brings back what there was. */
void
note_changed_names(Node *statement)
{
	if (session_is_restoring())
		return;
	if (IsA(statement, RenameStmt))
	{
		const RenameStmt *rename = (RenameStmt *) statement;

		if (rename->renameType == OBJECT_COLUMN)
			note_new_column(rename->relation);
		else
			note_new_name(rename->newname);
	}
	else if (IsA(statement, AlterObjectSchemaStmt))
		note_new_table(((AlterObjectSchemaStmt *) statement)->relation);
	else if (IsA(statement, CreateStmt))
		note_new_table(((CreateStmt *) statement)->relation);
	else if (IsA(statement, CreateTableAsStmt))
		note_new_table(((CreateTableAsStmt *) statement)->into->rel);
	else if (IsA(statement, CreateSchemaStmt))
		note_new_name(((CreateSchemaStmt *) statement)->schemaname);
	else if (reshapes_rows(statement))
		note_new_column(((AlterTableStmt *) statement)->relation);
}

static void
refuse_commit(Oid view, const char *reason, const char *alternative)
{
	ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
			errmsg("cannot commit, because tracked count \"%s\" would miss rows",
				   get_rel_name(view)),
			errdetail("It has inserts_only, and %s.%s", reason, alternative),
			errhint("Before COMMIT, in the same transaction, run: %s;",
					call_sql("CALL", "sc_retrack", view)));
}

/* Is it still an inserts_only count of the user's own? */
static bool
keeps_history(Oid view, TrackedParts *parts)
{
	return read_parts(view, parts) && parts->inserts_only &&
		   !OidIsValid(view_replaced_by(view)) && is_state_of(view, parts->state);
}

/* Raises an error if this transaction would leave a count missing rows. */
void
unbroken_before_commit(void)
{
	TrackedParts parts;
	ListCell *cell;

	if (likely(interrupted == NIL && maybe_swapped == NIL))
		return;
	PushActiveSnapshot(GetTransactionSnapshot());
	foreach(cell, interrupted)
		if (keeps_history(lfirst_oid(cell), &parts) && state_lasts(&parts))
			refuse_commit(lfirst_oid(cell),
						  "is suspended or has had its query replaced", "");
	foreach(cell, maybe_swapped)
	{
		const Tracker *tracker =
			keeps_history(lfirst_oid(cell), &parts)
				? tracker_try_open(lfirst_oid(cell), AccessShareLock)
				: NULL;
		const char *name = tracker != NULL ? name_with_new_meaning(tracker) : NULL;

		if (name != NULL)
			refuse_commit(
				lfirst_oid(cell),
				psprintf("%s is no longer the one that it counts", name),
				" To go on counting the renamed one, retrack before its name is used again.");
	}
	PopActiveSnapshot();
}

void
unbroken_at_xact_end(void)
{
	interrupted = NIL;
	maybe_swapped = NIL;
}

/* A count whose table's name means another has been missing that one's rows. */
void
check_adopted_names(Oid view)
{
	const Tracker *tracker = tracker_try_open(view, AccessShareLock);

	if (tracker != NULL && name_with_new_meaning(tracker) != NULL)
		mark_stale(view);
}
