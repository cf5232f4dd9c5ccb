/*
 * spelling.c
 *		Conditions that tell equal keys apart.
 *
 * Some types call different values equal: 'a' and 'A' in citext, 1.0 and 1.00 in numeric.
 * Those are one key, whose rows are merged whatever their spellings.  A policy that passed
 * one spelling and not another would let a tenant add to, or read, somebody else's key.
 * So it may use such a column only in its type's own comparisons.
 */
#include "postgres.h"

#include "access/nbtree.h"
#include "catalog/pg_language.h"
#include "catalog/pg_proc.h"
#include "catalog/pg_type.h"
#include "miscadmin.h"
#include "nodes/nodeFuncs.h"
#include "utils/lsyscache.h"
#include "utils/syscache.h"
#include "utils/typcache.h"

#include "table/policy.h"

typedef struct Search
{
	int rti;
	Index depth; /* in subqueries */
	const Var *found;
} Search;

static bool has_one_spelling(Oid type, int32 typmod, Oid collation);

static bool
attributes_have_one_spelling(Oid row_type)
{
	TupleDesc tupdesc = lookup_rowtype_tupdesc_copy(row_type, -1);

	for (int i = 0; i < tupdesc->natts; i++)
	{
		const FormData_pg_attribute *attribute = TupleDescAttr(tupdesc, i);

		if (!attribute->attisdropped &&
			!has_one_spelling(attribute->atttypid, attribute->atttypmod,
							  attribute->attcollation))
			return false;
	}
	return true;
}

/* False also if the type does not say */
static bool
has_one_spelling(Oid type, int32 typmod, Oid collation)
{
	const TypeCacheEntry *order;
	Oid equal_image;

	check_stack_depth();
	type = getBaseTypeAndTypmod(type, &typmod);
	if (OidIsValid(get_element_type(type)))
		return has_one_spelling(get_element_type(type), typmod, collation);
	if (type_is_range(type))
		return has_one_spelling(get_range_subtype(type), -1, get_range_collation(type));
	if (get_typtype(type) == TYPTYPE_COMPOSITE)
		return attributes_have_one_spelling(type);

	/* A declared scale or length fixes the trailing zeros or blanks. */
	if (type == NUMERICOID || (type == BPCHAROID && typmod < 0))
		return typmod >= 0;
	order = lookup_type_cache(type, TYPECACHE_BTREE_OPFAMILY);
	equal_image = get_opfamily_proc(order->btree_opf, order->btree_opintype,
									order->btree_opintype, BTEQUALIMAGE_PROC);
	return OidIsValid(equal_image) &&
		   DatumGetBool(OidFunctionCall1Coll(equal_image, collation,
											 ObjectIdGetDatum(order->btree_opintype)));
}

/* NULL unless this is a column of the table, perhaps relabelled */
static const Var *
as_column(const Node *node, const Search *search)
{
	while (IsA(node, RelabelType))
		node = (Node *) ((const RelabelType *) node)->arg;
	return IsA(node, Var) && ((const Var *) node)->varno == search->rti &&
				   ((const Var *) node)->varlevelsup == search->depth
			   ? (const Var *) node
			   : NULL;
}

/* We take it that an extension's own operators, such as ltree's <@, agree with its =. */
static bool
is_own_operator(Oid operator, Oid type)
{
	Oid family = lookup_type_cache(type, TYPECACHE_BTREE_OPFAMILY)->btree_opf;
	Oid language;
	Oid left;
	Oid right;

	if (op_in_opfamily(operator, family) ||
		op_in_opfamily(get_negator(operator), family))
		return true;
	op_input_types(operator, & left, &right);
	language = GetSysCacheOid1(PROCOID, Anum_pg_proc_prolang,
							   ObjectIdGetDatum(get_opcode(operator)));
	return type >= FirstNormalObjectId && (left == type || right == type) &&
		   get_op_rettype(operator) == BOOLOID &&
		   (language == ClanguageId || language == INTERNALlanguageId);
}

/* Are values that are equal under a column's collation equal under the other too? */
static bool
compares_alike(Oid own, Oid other)
{
	return own == other || !OidIsValid(own) || get_collation_isdeterministic(own);
}

static bool reads_spelling(Node *node, Search *search);

static bool
operands_read_spelling(Oid operator, Oid collation, List *operands, Search *search)
{
	ListCell *cell;

	foreach(cell, operands)
	{
		const Var *column = as_column(lfirst(cell), search);

		if ((column == NULL || !compares_alike(column->varcollid, collation) ||
			 !is_own_operator(operator, getBaseType(column->vartype))) &&
			reads_spelling(lfirst(cell), search))
			return true;
	}
	return false;
}

static bool
reads_spelling(Node *node, Search *search)
{
	const Var *column;
	bool found;

	if (node == NULL)
		return false;
	if ((column = as_column(node, search)) != NULL)
	{
		if (!has_one_spelling(column->vartype, column->vartypmod, column->varcollid))
			search->found = column;
		return search->found != NULL;
	}
	if (IsA(node, NullTest) && as_column((Node *) ((NullTest *) node)->arg, search))
		return false;
	if (IsA(node, OpExpr) || IsA(node, DistinctExpr))
		return operands_read_spelling(((OpExpr *) node)->opno,
									  ((OpExpr *) node)->inputcollid,
									  ((OpExpr *) node)->args, search);
	if (IsA(node, ScalarArrayOpExpr))
		return operands_read_spelling(((ScalarArrayOpExpr *) node)->opno,
									  ((ScalarArrayOpExpr *) node)->inputcollid,
									  ((ScalarArrayOpExpr *) node)->args, search);
	if (!IsA(node, Query))
		return expression_tree_walker(node, reads_spelling, search);
	search->depth++;
	found = query_tree_walker((Query *) node, reads_spelling, search, 0);
	search->depth--;
	return found;
}

/* A column of this range table entry whose equal values the condition could tell apart, or 0 */
static AttrNumber
spelling_read_by(Node *condition, int rti)
{
	Search search = {rti};

	return reads_spelling(condition, &search) ? search.found->varattno
											  : InvalidAttrNumber;
}

/* What is wrong with the policy in that way, or NULL */
char *
spelling_fault(const Policy *policy, Oid relid)
{
	AttrNumber column =
		spelling_read_by((Node *) list_make2(policy->using, policy->with_check), 1);

	return column == InvalidAttrNumber
			   ? NULL
			   : psprintf("policy \"%s\" can tell equal values of \"%s\" apart",
						  policy->name, get_attname(relid, column, false));
}

/* For the conditions that are about to bind somebody.  A restore lets any policy pass. */
void
refuse_spelling(List *conditions, int rti, Oid relid)
{
	AttrNumber column = spelling_read_by((Node *) conditions, rti);

	if (column != InvalidAttrNumber)
		ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
				errmsg("a policy on \"%s\" can tell equal values of \"%s\" apart",
					   get_rel_name(relid), get_attname(relid, column, false)),
				errhint(COMPARE_AS_OWN_TYPE));
}
