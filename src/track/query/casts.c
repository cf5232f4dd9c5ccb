/*
 * casts.c
 *		Reading a query again, though it has the casts for its columns' old types.
 *
 * PostgreSQL prints a query with the casts that it added by itself, and they cannot be
 * told from the user's: sum(x) of a domain becomes sum(x::integer).  They lose nothing
 * while x keeps its type.  So a query that is read again may gain no cast that can.
 *
 * It prints a type on each literal too, which may not compare with a column's new type.
 */
#include "postgres.h"

#include "catalog/namespace.h"
#include "catalog/pg_type.h"
#include "nodes/nodeFuncs.h"
#include "parser/parse_coerce.h"
#include "parser/parse_type.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"

#include "track/query/query.h"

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

static Node *
without_casts(Node *node)
{
	while (node != NULL && IsA(node, TypeCast))
		node = ((TypeCast *) node)->arg;
	return node;
}

static bool
is_cast_to_string(const Node *node)
{
	return node != NULL && IsA(node, TypeCast) &&
		   TypeCategory(typenameTypeId(NULL, ((TypeCast *) node)->typeName)) ==
			   TYPCATEGORY_STRING;
}

/* As in 'paid'::text */
static bool
is_typed_string(Node *node)
{
	return is_cast_to_string(node) && IsA(without_casts(node), A_Const);
}

/*
 * Is it a column that can only have been printed beside a string while it was one?  An
 * enum's cast to text is not immutable, so that is what a varchar had.
 */
static bool
was_string_column(Node *node, Oid source)
{
	ColumnRef *column = (ColumnRef *) without_casts(node);
	Oid type;

	if (column == NULL || !IsA(column, ColumnRef) ||
		!IsA(llast(column->fields), String))
		return false;
	type = get_atttype(source, get_attnum(source, strVal(llast(column->fields))));
	if (!OidIsValid(type))
		return false;
	return (Node *) column == node ? TypeCategory(type) != TYPCATEGORY_STRING
								   : is_cast_to_string(node) && type_is_enum(type);
}

/* What a column is compared with: one value, or the list that IN is printed as an array of */
static List *
compared_values(const A_Expr *comparison)
{
	const char *name = strVal(llast(comparison->name));
	Node *array = without_casts(comparison->rexpr);

	if (comparison->kind == AEXPR_OP &&
		(strcmp(name, "=") == 0 || strcmp(name, "<>") == 0))
		return list_make1(comparison->rexpr);
	if (((comparison->kind == AEXPR_OP_ANY && strcmp(name, "=") == 0) ||
		 (comparison->kind == AEXPR_OP_ALL && strcmp(name, "<>") == 0)) &&
		IsA(array, A_ArrayExpr))
		return ((A_ArrayExpr *) array)->elements;
	return NIL;
}

/* Puts state = 'paid'::text back as the user wrote it. */
static void
untype_comparison(A_Expr *comparison)
{
	List *literals = NIL;
	ListCell *cell;

	foreach(cell, compared_values(comparison))
	{
		if (!is_typed_string(lfirst(cell)))
			return;
		literals = lappend(literals, without_casts(lfirst(cell)));
	}
	if (literals == NIL)
		return;
	comparison->lexpr = without_casts(comparison->lexpr);
	if (comparison->kind == AEXPR_OP)
		comparison->rexpr = linitial(literals);
	else
	{
		comparison->kind = AEXPR_IN;
		comparison->rexpr = (Node *) literals;
	}
}

static bool
untype_comparisons(Node *node, void *source)
{
	if (node == NULL)
		return false;
	if (IsA(node, A_Expr) &&
		was_string_column(((A_Expr *) node)->lexpr, *(Oid *) source))
		untype_comparison((A_Expr *) node);
	return raw_expression_tree_walker(node, untype_comparisons, source);
}

/* For a query that PostgreSQL printed, before it is analysed again */
void
untype_literals(SelectStmt *select)
{
	Node *first = select->fromClause != NIL ? linitial(select->fromClause) : NULL;
	Oid source;

	while (first != NULL && IsA(first, JoinExpr))
		first = ((JoinExpr *) first)->larg;
	if (first == NULL || !IsA(first, RangeVar))
		return;
	source = RangeVarGetRelid((RangeVar *) first, NoLock, true);
	(void) untype_comparisons((Node *) select, &source);
}
