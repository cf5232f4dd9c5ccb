/*
 * environment.c
 *		What it takes to evaluate an expression alike for every writer.
 *
 * Becoming the count's owner is slow, so an expression is spared it when it
 * plainly runs no user's code.  That is decided by a list of the nodes known to
 * be harmless: any other, such as one that a later PostgreSQL adds, may run some.
 */
#include "postgres.h"

#include "catalog/pg_language.h"
#include "catalog/pg_proc.h"
#include "catalog/pg_type.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/optimizer.h"
#include "utils/lsyscache.h"
#include "utils/syscache.h"

#include "track/query/query.h"

/* Does the node run nothing but its children, and what check_functions_in_node reports? */
static bool
is_transparent(const Node *node)
{
	switch (nodeTag(node))
	{
		case T_ArrayCoerceExpr:
		case T_ArrayExpr:
		case T_BoolExpr:
		case T_BooleanTest:
		case T_CaseExpr:
		case T_CaseTestExpr:
		case T_CoalesceExpr:
		case T_CoerceViaIO:
		case T_CollateExpr:
		case T_Const:
		case T_DistinctExpr:
		case T_FieldSelect:
		case T_FuncExpr:
		case T_List:
		case T_MinMaxExpr:
		case T_NullIfExpr:
		case T_NullTest:
		case T_OpExpr:
		case T_RelabelType:
		case T_RowCompareExpr:
		case T_RowExpr:
		case T_ScalarArrayOpExpr:
		case T_SubscriptingRef:
		case T_Var:
			return true;
		default:
			return false;
	}
}

static bool
is_user_function(Oid function, void *arg)
{
	Oid language;

	if (function < FirstUnpinnedObjectId)
		return false;
	language =
		GetSysCacheOid1(PROCOID, Anum_pg_proc_prolang, ObjectIdGetDatum(function));
	return language != ClanguageId && language != INTERNALlanguageId;
}

/* A C function that makes such a value, as hstore's populate_record does, checks its domains. */
static bool
may_hold_domain(Oid type)
{
	if (OidIsValid(get_element_type(type)))
		type = get_element_type(type);
	return type >= FirstUnpinnedObjectId && get_typtype(type) != TYPTYPE_BASE &&
		   get_typtype(type) != TYPTYPE_ENUM;
}

static bool
contains_user_code(Node *node, void *arg)
{
	if (node == NULL)
		return false;
	if (!is_transparent(node) ||
		((IsA(node, FuncExpr) || IsA(node, OpExpr)) && may_hold_domain(exprType(node))))
		return true;
	return check_functions_in_node(node, is_user_function, NULL) ||
		   expression_tree_walker(node, contains_user_code, NULL);
}

/* A JSON path can parse a time. */
static bool
has_time_zone(Oid type)
{
	return type == TIMESTAMPTZOID || type == TIMETZOID || type == JSONPATHOID;
}

static bool
handles_time_zones(Oid function)
{
	Oid *types;
	int nargs;
	bool handles = has_time_zone(get_func_signature(function, &types, &nargs));

	for (int i = 0; i < nargs; i++)
		handles |= has_time_zone(types[i]);
	return handles;
}

/*
 * A leakproof function is a plain comparison or cast.  Of the other immutable
 * ones, PostgreSQL's may read the time zone, and an extension's anything.
 */
static bool
note_settings_read(Oid function, void *arg)
{
	Environment *environment = arg;

	if (get_func_leakproof(function))
		return false;
	if (function >= FirstUnpinnedObjectId)
		*environment = UNDER_RECORDED_SETTINGS;
	else if (handles_time_zones(function))
		*environment = Max(*environment, IN_RECORDED_ZONE);
	return false;
}

static bool
find_settings_read(Node *node, void *environment)
{
	return node != NULL &&
		   (check_functions_in_node(node, note_settings_read, environment) ||
			expression_tree_walker(node, find_settings_read, environment));
}

/* The least that gives every writer the same result, and no user's code the writer's rights */
Environment
environment_for(Node *expression)
{
	Environment environment = IN_ANY_SESSION;

	/* A function that was replaced since may have been inlined as current_user. */
	if (contains_user_code(expression, NULL) || contain_mutable_functions(expression))
		return AS_OWNER;
	(void) find_settings_read(expression, &environment);
	return environment;
}
