/*
 * row_types.c
 *		The composite types that an expression handles.
 *
 * ALTER TYPE, or ALTER TABLE for a table's row type, changes what such an
 * expression means without touching the table that it is on.  A composite type
 * is known here by its pg_class entry, as invalidations know it.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "catalog/pg_type.h"
#include "miscadmin.h"
#include "nodes/nodeFuncs.h"
#include "utils/lsyscache.h"
#include "utils/typcache.h"

#include "compat.h"
#include "support/catalog.h"

/* Adds the composite types that a value of this type can hold, at any depth. */
List *
add_row_types(List *relids, Oid type)
{
	TupleDesc tupdesc;

	check_stack_depth();
	if (type < FirstNormalObjectId)
		return relids;
	type = getBaseType(type);
	if (OidIsValid(get_element_type(type)))
		return add_row_types(relids, get_element_type(type));
	if (type_is_multirange(type))
		return add_row_types(relids, get_multirange_range(type));
	if (type_is_range(type))
		return add_row_types(relids, get_range_subtype(type));
	if (get_typtype(type) != TYPTYPE_COMPOSITE ||
		list_member_oid(relids, get_typ_typrelid(type)))
		return relids;

	relids = lappend_oid(relids, get_typ_typrelid(type));
	tupdesc = lookup_rowtype_tupdesc_copy(type, -1);
	for (int i = 0; i < tupdesc->natts; i++)
		relids = add_row_types(relids, TupleDescAttr(tupdesc, i)->atttypid);
	FreeTupleDesc(tupdesc);
	return relids;
}

static bool
is_column_or_field(const Node *node)
{
	while (IsA(node, FieldSelect))
		node = (const Node *) ((const FieldSelect *) node)->arg;
	return IsA(node, Var);
}

/* Every value in an expression starts at one of these nodes, or is a part of one. */
static bool
find_row_types(Node *node, void *relids)
{
	if (node == NULL)
		return false;
	/* One field of a column means the same whatever its other fields are. */
	if (is_column_or_field(node))
	{
		*(List **) relids = add_row_types(*(List **) relids, exprType(node));
		return false;
	}
	if (IsA(node, Const) || IsA(node, FuncExpr) || IsA(node, OpExpr) ||
		IsA(node, RowExpr) || IsA(node, CoerceViaIO) || IsA(node, ConvertRowtypeExpr) ||
		is_json_expression(node))
		*(List **) relids = add_row_types(*(List **) relids, exprType(node));
	return expression_tree_walker(node, find_row_types, relids);
}

List *
row_types_in(Node *expression)
{
	List *relids = NIL;

	(void) find_row_types(expression, &relids);
	return relids;
}
