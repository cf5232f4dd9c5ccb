/*
 * casts.c
 *		Keeping the casts for a column's old type from rounding its new values.
 *
 * PostgreSQL prints a query with the casts that it added by itself, and they cannot be
 * told from the user's: sum(x) of a domain becomes sum(x::integer).  They lose nothing
 * while x keeps its type.  So a query that is read again may gain no cast that can.
 */
#include "postgres.h"

#include "catalog/pg_type.h"
#include "nodes/nodeFuncs.h"
#include "parser/parse_coerce.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"

#include "track/track.h"

/* NULL if the node is no cast, or one that leaves the value's bytes alone */
static Node *
argument_of_cast(Node *node)
{
	if (IsA(node, CoerceViaIO))
		return (Node *) ((CoerceViaIO *) node)->arg;
	if (IsA(node, FuncExpr) &&
		(((FuncExpr *) node)->funcformat == COERCE_EXPLICIT_CAST ||
		 ((FuncExpr *) node)->funcformat == COERCE_IMPLICIT_CAST))
		return linitial(((FuncExpr *) node)->args);
	return NULL;
}

static bool
add_lossy_casts(Node *node, void *arg)
{
	List **casts = arg;
	Node *argument;

	if (node == NULL)
		return false;
	if ((argument = argument_of_cast(node)) != NULL)
	{
		Oid from = getBaseType(exprType(argument));
		Oid to = exprType(node);

		if (TypeCategory(to) != TYPCATEGORY_STRING &&
			!can_coerce_type(1, &from, &to, COERCION_IMPLICIT))
			*casts = lappend(
				*casts, psprintf("%s to %s", format_type_be(from), format_type_be(to)));
	}
	return expression_tree_walker(node, add_lossy_casts, arg);
}

/* Each as "numeric to integer".  The caller has pinned the session's settings. */
List *
lossy_casts(const TrackedQuery *query)
{
	List *casts = NIL;

	(void) add_lossy_casts(query_clauses(query), &casts);
	return casts;
}

/* Each of the former casts excuses one of the query's. */
void
refuse_new_casts(Oid view, const TrackedQuery *query, List *former)
{
	ListCell *cell;

	foreach(cell, lossy_casts(query))
	{
		int i = 0;

		while (i < list_length(former) &&
			   strcmp(list_nth(former, i), lfirst(cell)) != 0)
			i++;
		if (i == list_length(former))
			ereport(
				ERROR, errcode(ERRCODE_DATATYPE_MISMATCH),
				errmsg("the query of \"%s\" would now have a cast from %s",
					   get_rel_name(view), (char *) lfirst(cell)),
				errdetail("PostgreSQL may have added it for a column's former type."),
				errhint("Give sc_retrack the query."));
		former = list_delete_nth_cell(former, i);
	}
}
