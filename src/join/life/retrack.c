/*
 * retrack.c
 *		What sc_retrack and sc_suspend need to do with a count through joins.
 *
 * The trigger on its query's view has a record: the settings, and the query's text as it was
 * when the count was made.  A suspended count has nothing left but that, its view and its table.
 */
#include "postgres.h"

#include "access/relation.h"
#include "access/xact.h"
#include "commands/defrem.h"
#include "nodes/makefuncs.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"
#include "utils/ruleutils.h"

#include "ddl/ddl.h"
#include "join/life/life.h"
#include "support/role.h"

static StageCall
stage_call_of(Oid view)
{
	StageCall call = {0};

	(void) read_stage_call(view, &call);
	return call;
}

List *
record_of_joined_count(Oid view)
{
	return part_trigger_arguments(stage_call_of(view).query);
}

/* Has another table or column taken the name of one that it counts? */
static bool
names_have_moved(Oid view)
{
	ListCell *cell;

	foreach(cell, bases_of(view))
	{
		const Tracker *base = tracker_try_open(lfirst_oid(cell), AccessShareLock);

		if (base != NULL && name_with_new_meaning(base) != NULL)
			return true;
	}
	return false;
}

static char *
text_of_query(Oid view)
{
	StageCall call = stage_call_of(view);
	const char *recorded = recorded_value(record_of_joined_count(view), RECORDED_QUERY);

	return recorded != NULL && (call.inputs == NIL || names_have_moved(view))
			   ? pstrdup(recorded)
			   : pg_get_querydef(query_of_view(call.query), false);
}

/* A suspended count's columns may have other types by now, which its literals must follow. */
Query *
reread_joined_query(Oid view)
{
	Query *query = parse_adjusted_query(
		text_of_query(view),
		stage_call_of(view).inputs == NIL ? untype_literals : NULL);
	ListCell *cell;

	/* The view's columns may have been renamed. */
	foreach(cell, query->targetList)
	{
		TargetEntry *target = lfirst(cell);
		char *name = target->resjunk ? NULL : get_attname(view, target->resno, true);

		if (name != NULL)
			target->resname = name;
	}
	return query;
}

/* Drops the link and the marks that name the view, and returns the relations that had marks. */
List *
unlink_joined_count(Oid view)
{
	List *marked = NIL;
	ListCell *cell;

	foreach(cell, relations_of(view))
	{
		Oid trigger = get_trigger_oid(lfirst_oid(cell), PART_TRIGGER, true);

		if (!OidIsValid(trigger))
			continue;
		drop_trigger(trigger);
		marked = lappend_oid(marked, lfirst_oid(cell));
	}
	drop_trigger(get_trigger_oid(bucket_table_of(view), LINK_TRIGGER, false));
	return marked;
}

/* For a relation that is named after the replacement which it was made for */
static void
name_after_count(Oid relid, const char *prefix, Oid view)
{
	const char *name = get_rel_name(relid);

	if (strncmp(name, prefix, strlen(prefix)) == 0 && name[strlen(prefix)] == '_')
		rename_relation(relid, ChooseRelationName(get_rel_name(view), NULL,
												  name + strlen(prefix) + 1,
												  get_rel_namespace(relid), false));
}

/* The reverse, for the view that has taken over a replacement's parts */
void
relink_joined_count(Oid view, List *marked, List *record, const char *replacement)
{
	Oid query = stage_call_of(view).query;
	ListCell *cell;
	ListCell *each;

	link_stage(view, bucket_table_of(view));
	foreach(cell, marked)
		mark_part(lfirst_oid(cell), view, lfirst_oid(cell) == query ? record : NIL);
	foreach(cell, relations_of(view))
	{
		Relation rel = relation_open(lfirst_oid(cell), AccessExclusiveLock);
		List *indexes = RelationGetIndexList(rel);

		relation_close(rel, NoLock);
		foreach(each, lcons_oid(lfirst_oid(cell), indexes))
			name_after_count(lfirst_oid(each), replacement, view);
	}

	/* A base's triggers are named after it. */
	foreach(cell, bases_of(view))
	{
		foreach(each, triggers_of_count(lfirst_oid(cell), NULL))
		{
			const CountTrigger *trigger = lfirst(each);

			if (trigger->job != LINKS_QUERY && !trigger->is_clone)
				drop_trigger(trigger->oid);
		}
		create_source_triggers(tracker_open(lfirst_oid(cell), AccessExclusiveLock));
	}
}

/* The view as it is, but with no inputs */
static char *
suspended_view_sql(Oid view)
{
	Query *select = query_of_view(view);
	ListCell *cell;

	foreach(cell, make_ands_implicit((Expr *) select->jointree->quals))
		if (is_call_of(lfirst(cell), "_sc_join_stage"))
		{
			List *arguments = lfirst_node(FuncExpr, cell)->args;

			lsecond(arguments) = linitial(arguments);
			llast_node(ArrayExpr, arguments)->elements = NIL;
		}
	foreach(cell, select->targetList)
		lfirst_node(TargetEntry, cell)->resname =
			get_attname(view, lfirst_node(TargetEntry, cell)->resno, false);
	return pg_get_querydef(select, false);
}

/* The caller has locked it as for a switch. */
void
suspend_joined_count(Oid view)
{
	Oid query = stage_call_of(view).query;
	List *record = with_query_text(record_of_joined_count(view), text_of_query(view));
	List *hidden = list_copy_tail(relations_of(view), 3);
	SavedRole saved;

	drop_trigger(get_trigger_oid(query, PART_TRIGGER, false));

	/* Parsing a constant runs the checks of its domains. */
	become_owner_for_ddl(owner_of(view), &saved);
	replace_view(view, suspended_view_sql(view));
	replace_view(query, nulls_like(query));
	restore_role(&saved);
	drop_hidden_parts(hidden);
	mark_part(query, view, record);
}
