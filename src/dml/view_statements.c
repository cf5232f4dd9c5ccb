/*
 * view_statements.c
 *		The running statements that write to a view.
 *
 * The view's trigger is told nothing of its statement, so those that are running are
 * listed here.  One can be missing: an INSERT whose trigger is what loads the library.
 * We meet that only at its end.  A DELETE has loaded it by being planned.
 */
#include "postgres.h"

#include "access/xact.h"
#include "commands/copy.h"
#include "executor/executor.h"
#include "parser/parse_relation.h"
#include "utils/snapmgr.h"

#include "dml/dml.h"

/* It lasts as long as the statement's executor. */
typedef struct ViewStatement
{
	EState *estate;
	bool has_new_snapshot;
	dlist_node link;
	MemoryContextCallback end;
} ViewStatement;

static dlist_head statements = DLIST_STATIC_INIT(statements); /* innermost first */

/* Makes the filter go by the statement, if that is the one which fires the trigger. */
bool
bind_filter(KeyFilter *filter, EState *estate, const Trigger *trigger)
{
	ListCell *cell;

	foreach(cell, estate->es_opened_result_relations)
	{
		const ResultRelInfo *target = lfirst(cell);
		const TriggerDesc *triggers =
			target->ri_TrigDesc; /* the statement's own copy */

		for (int i = 0; triggers != NULL && i < triggers->numtriggers; i++)
			if (&triggers->triggers[i] == trigger)
			{
				RangeTblEntry *entry =
					exec_rt_fetch(target->ri_RangeTableIndex, estate);

				filter->use = FOR_STATEMENT;
				filter->role = permissions_in(estate, entry)->checkAsUser;
				filter->reads =
					(permissions_in(estate, entry)->requiredPerms & ACL_SELECT) != 0;
				return true;
			}
	}
	return false;
}

/* For an INSTEAD OF trigger on a counter's view */
KeyFilter
filter_for_trigger(FunctionCallInfo fcinfo)
{
	const Trigger *trigger = ((TriggerData *) fcinfo->context)->tg_trigger;
	KeyFilter filter = {fcinfo->flinfo->fn_mcxt, FOR_UNKNOWN_STATEMENT};
	dlist_iter iter;

	dlist_foreach(iter, &statements)
		if (bind_filter(&filter, dlist_container(ViewStatement, link, iter.cur)->estate,
						trigger))
			return filter;

	/* COPY passes no hook.  It reads nothing, and never goes through another view. */
	if (error_context_stack != NULL &&
		error_context_stack->callback == CopyFromErrorCallback)
		filter.use = FOR_STATEMENT;
	return filter;
}

static void
forget_statement(void *statement)
{
	dlist_delete(&((ViewStatement *) statement)->link);
}

/* Lists a statement whose executor has just started. */
void
note_view_statement(const QueryDesc *query, bool has_new_snapshot)
{
	MemoryContext context = query->estate->es_query_cxt;
	ViewStatement *statement = MemoryContextAlloc(context, sizeof(ViewStatement));

	Assert(!has_new_snapshot || !IsolationUsesXactSnapshot());
	*statement = (ViewStatement){.estate = query->estate,
								 .has_new_snapshot = has_new_snapshot,
								 .end = {forget_statement, statement}};
	MemoryContextRegisterResetCallback(context, &statement->end);
	dlist_push_head(&statements, &statement->link);
}

/* If the statement was given a new snapshot, makes that active, for the caller to pop. */
bool
push_new_snapshot(const QueryDesc *query)
{
	dlist_iter iter;

	dlist_foreach(iter, &statements)
	{
		const ViewStatement *statement = dlist_container(ViewStatement, link, iter.cur);

		if (statement->has_new_snapshot && statement->estate == query->estate)
		{
			PushActiveSnapshot(query->snapshot);
			return true;
		}
	}
	return false;
}
