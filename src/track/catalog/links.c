/*
 * links.c
 *		Finding a tracked count's parts from its view, and the count from a part.
 *
 * Locking rules: the source table is locked before the counter, as its writers
 * and TRUNCATE do.  Reading the counter does not lock the source.
 *
 * The view's owner can make it name any relation as a part.  So a part is
 * locked, changed or run only once it is seen to name the view in turn.
 */
#include "postgres.h"

#include "catalog/pg_proc.h"
#include "catalog/pg_rewrite.h"
#include "catalog/pg_type.h"
#include "miscadmin.h"
#include "nodes/makefuncs.h"
#include "storage/lmgr.h"
#include "utils/builtins.h"
#include "utils/inval.h"
#include "utils/catcache.h"
#include "utils/lsyscache.h"
#include "utils/syscache.h"

#include "table/table.h"
#include "track/catalog/catalog.h"

#define REPLACEMENT_PREFIX "_sc_retrack_"

/* False unless it is a call of _sc_track_ready with constants */
static bool
read_ready_call(FuncExpr *call, TrackedParts *parts)
{
	Datum values[4];

	if (!is_call_of((Node *) call, "_sc_track_ready"))
		return false;
	for (int i = 0; i < (int) lengthof(values); i++)
	{
		Const *argument = list_nth(call->args, i);

		if (!IsA(argument, Const) || argument->constisnull || !argument->constbyval)
			return false;
		values[i] = argument->constvalue;
	}
	*parts = (TrackedParts){DatumGetObjectId(values[0]), DatumGetObjectId(values[1]),
							DatumGetObjectId(values[2]), DatumGetBool(values[3])};
	return true;
}

/* False if this is not the view of a tracked count.  Keeps no lock. */
bool
read_parts(Oid view, TrackedParts *parts)
{
	Query *query = query_of_view(view);
	ListCell *cell;

	if (query == NULL)
		return false;
	foreach(cell, make_ands_implicit((Expr *) query->jointree->quals))
		if (read_ready_call(lfirst(cell), parts))
			return true;
	return false;
}

/* read_parts, for a relation that a user has named */
TrackedParts
required_parts(Oid view)
{
	TrackedParts parts;

	if (!read_parts(view, &parts))
		ereport(ERROR, errcode(ERRCODE_WRONG_OBJECT_TYPE),
				errmsg("\"%s\" is not a tracked count", get_rel_name(view)),
				errhint("The view sc_status lists the counters and their kinds."));
	return parts;
}

/* Without its triggers, a count can still be repaired by an owner who could make them. */
TrackedParts
lock_source_first(Oid view, LOCKMODE lockmode)
{
	TrackedParts parts = required_parts(view);

	if (find_count_trigger(view, parts.source, COUNTS_ROWS) == NULL &&
		pg_class_aclcheck(parts.source, owner_of(view), ACL_TRIGGER) != ACLCHECK_OK)
		ereport(
			ERROR, errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
			errmsg("permission denied for table %s", get_rel_name(parts.source)),
			errdetail("It has no trigger of \"%s\", whose owner may not create one.",
					  get_rel_name(view)));
	lock_relation_until_end(parts.source, lockmode);
	return parts;
}

/*
 * Keeps out other repairs and sc_retrack, and returns the parts.  We wait for those
 * without the source, which sc_retrack needs to itself before it can end.
 */
TrackedParts
lock_for_refill(Oid view)
{
	for (;;)
	{
		TrackedParts parts = lock_source_first(view, AccessShareLock);
		LOCKTAG tag;

		SET_LOCKTAG_RELATION(tag, MyDatabaseId, view);
		if (lock_until_end(&tag, ShareUpdateExclusiveLock, false))
			break;
		SET_LOCKTAG_RELATION(tag, MyDatabaseId, parts.source);
		unlock_before_end(&tag, AccessShareLock);
		LockRelationOid(view, ShareUpdateExclusiveLock);
		UnlockRelationOid(view, ShareUpdateExclusiveLock);
	}

	/* The view may have been replaced while we waited for the source. */
	AcceptInvalidationMessages();
	return lock_source_first(view, AccessShareLock);
}

/* Does reading the count read its source too, for a min or max? */
bool
view_reads_source(Oid view)
{
	const Query *query = query_of_view(view);

	return query != NULL && query->hasSubLinks;
}

/* Does the table's link make it this count's state table? */
bool
is_state_of(Oid view, Oid relid)
{
	char *link = NULL;

	return linked_view(relid, &link) == view && strcmp(link, LINK_STATE) == 0;
}

/* A count whose links are not all there is being made or changed by us. */
bool
is_linked_up(Oid view, TrackedParts *parts)
{
	return read_parts(view, parts) && is_state_of(view, parts->state) &&
		   find_count_trigger(view, parts->query, LINKS_QUERY) != NULL &&
		   table_lookup(bucket_table_of(view)) != NULL;
}

/* The count that a view or a table claims to be part of, or else the relation itself */
Oid
count_claimed_by(Oid relid)
{
	Oid view;
	ListCell *cell;

	foreach(cell, count_triggers_on(relid))
		if (((CountTrigger *) lfirst(cell))->job == LINKS_QUERY)
			return ((CountTrigger *) lfirst(cell))->view;
	view = linked_view(relid, NULL);
	return OidIsValid(view) ? view : relid;
}

/* The count whose bucket table or state table this is, or InvalidOid */
Oid
count_stored_in(Oid relid, TrackedParts *parts)
{
	Oid view = linked_view(relid, NULL);

	return OidIsValid(view) && read_parts(view, parts) &&
				   (relid == parts->state || relid == bucket_table_of(view))
			   ? view
			   : InvalidOid;
}

/* The views of the counts that a table's rows go into.  Takes no lock on the table. */
List *
counters_tracking(Oid relid)
{
	List *views = NIL;
	ListCell *cell;

	foreach(cell, count_triggers_on(relid))
	{
		const CountTrigger *trigger = lfirst(cell);
		TrackedParts parts;

		if (trigger->job == COUNTS_ROWS && !list_member_oid(views, trigger->view) &&
			read_parts(trigger->view, &parts) && is_within_source(relid, parts.source))
			views = lappend_oid(views, trigger->view);
	}
	return views;
}

/* Those of them that are meant to equal their queries */
List *
recountable_counts_of(Oid relid)
{
	List *views = counters_tracking(relid);
	TrackedParts parts;
	ListCell *cell;

	foreach(cell, views)
		if (!read_parts(lfirst_oid(cell), &parts) || !can_recount(&parts))
			views = foreach_delete_current(views, cell);
	return views;
}

/* Every view that calls _sc_track_ready */
List *
tracked_views(void)
{
	CatCList *named =
		SearchSysCacheList1(PROCNAMEARGSNSP, CStringGetDatum("_sc_track_ready"));
	List *rules = NIL;
	List *views = NIL;
	ListCell *cell;

	for (int i = 0; i < named->n_members; i++)
	{
		Form_pg_proc form = (Form_pg_proc) GETSTRUCT(&named->members[i]->tuple);

		if (form->pronamespace == extension_schema())
			rules = list_concat(rules, dependents_of(ProcedureRelationId, form->oid,
													 RewriteRelationId, NULL));
	}
	ReleaseSysCacheList(named);
	foreach(cell, rules)
		views = list_concat(views, catalog_oids(RewriteRelationId, RewriteOidIndexId,
												Anum_pg_rewrite_oid, lfirst_oid(cell),
												Anum_pg_rewrite_ev_class, NULL));
	return views;
}

/* Of the view that sc_retrack fills beside this one */
char *
replacement_name(Oid view)
{
	return psprintf(REPLACEMENT_PREFIX "%u", view);
}

/* The reverse of replacement_of, by the name alone */
Oid
view_replaced_by(Oid view)
{
	const char *name = get_rel_name(view);

	return name != NULL &&
				   strncmp(name, REPLACEMENT_PREFIX, strlen(REPLACEMENT_PREFIX)) == 0 &&
				   strchr(name + strlen(REPLACEMENT_PREFIX), '_') == NULL
			   ? atooid(name + strlen(REPLACEMENT_PREFIX))
			   : InvalidOid;
}

/* The view of the count that is to replace this one, or InvalidOid */
Oid
replacement_of(Oid view)
{
	Oid relid = get_relname_relid(replacement_name(view), get_rel_namespace(view));

	return owner_of(relid) == owner_of(view) && OidIsValid(bucket_table_of(relid))
			   ? relid
			   : InvalidOid;
}
