/*
 * row_types.c
 *		Following a composite type that a count's query reads, as it gains or loses an attribute.
 */
#include "postgres.h"

#include "catalog/pg_type.h"
#include "nodes/nodeFuncs.h"
#include "utils/lsyscache.h"

#include "track/trust/trust.h"

static bool
type_is_in_use(Oid type)
{
	return dependents_of(TypeRelationId, type, InvalidOid, NULL) != NIL ||
		   dependents_of(TypeRelationId, get_array_type(type), InvalidOid, NULL) != NIL;
}

/* Groups would become equal, and the bucket table's index be out of order. */
static void
refuse_dropping_from_key(Oid view, const TrackedQuery *query, Oid row_type)
{
	ListCell *cell;

	foreach(cell, query->keys)
		if (list_member_oid(add_row_types(NIL, exprType(lfirst(cell))), row_type))
			ereport(
				ERROR, errcode(ERRCODE_DEPENDENT_OBJECTS_STILL_EXIST),
				errmsg("cannot drop a column of \"%s\" because tracked count \"%s\" "
					   "groups by that type",
					   get_rel_name(row_type), get_rel_name(view)),
				errhint("Remove the count with sc_untrack(), and track it again "
						"afterwards."));
}

/* A column that is only grouped by or counted means the same with another attribute. */
static bool
computes_with(const TrackedQuery *query, Oid row_type)
{
	ListCell *cell;

	foreach(cell, query_expressions(query))
		if (lfirst(cell) != NULL && !IsA(lfirst(cell), Var) &&
			list_member_oid(row_types_in(lfirst(cell)), row_type))
			return true;
	return false;
}

/* The row type is given by its pg_class entry. */
void
note_attribute_change(Oid row_type, bool dropping)
{
	ListCell *cell;

	if (!type_is_in_use(get_rel_type_id(row_type)))
		return;
	foreach(cell, tracked_views())
	{
		Oid view = lfirst_oid(cell);
		TrackedParts parts;
		TrackedQuery tracked;
		Query *query;

		if (!read_parts(view, &parts) ||
			!list_member_oid(counters_tracking(parts.source), view) ||
			(query = query_of_view(parts.query)) == NULL ||
			!list_member_oid(row_types_in(parsed_clauses(query)), row_type))
			continue;
		tracked = analyze_query(query, parts.inserts_only);
		if (dropping)
			refuse_dropping_from_key(view, &tracked, row_type);
		if (!can_recount(&parts) || !computes_with(&tracked, row_type))
			continue;
		/* A writer that counted by the old type must commit before a repair can look. */
		lock_whole_source(parts.source, ShareLock);
		mark_stale(view);
	}
}
