/*
 * index_conditions.c
 *		Holding the keys that no index scan returned to that scan's conditions.
 *
 * The merge node trusts the index below it, as any node trusts its input.  But a
 * key that has only a pending delta, or that an index on totals has yet to settle,
 * did not come through the index.  It is tested here, at an index's cost:
 *
 * 	- An operand, the side of a condition that reads no column, is evaluated once
 * 	  for each scan.  The index scan, the search of the deltas and this file share
 * 	  that one value.
 * 	- The array of an "= ANY" is sorted once, and searched by halves.
 */
#include "postgres.h"

#include "access/nbtree.h"
#include "executor/executor.h"
#include "nodes/makefuncs.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/optimizer.h"
#include "utils/array.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"

#include "read/merge_scan.h"

typedef struct Operand
{
	ExprState shared; /* gives the value, and evaluates it if it is not known */
	ExprState *state;
	struct IndexConditions *owner;
	ParamExecData *param; /* where a Test reads it, or NULL */
	NullableDatum value;
	bool is_known;
} Operand;

typedef enum TestKind
{
	TEST_AND,
	TEST_OR,
	TEST_IN_ARRAY,
	TEST_EXPRESSION
} TestKind;

typedef struct Test
{
	TestKind kind;
	List *parts;		   /* of an AND or an OR */
	ExprState *expression; /* or what is looked for in the array */

	Operand *array;
	Oid collation;
	FmgrInfo compare;	   /* the expression with an element */
	SortSupportData order; /* of the elements */
	Datum *elements;	   /* sorted, without nulls */
	int nelements;
} Test;

struct IndexConditions
{
	PlanState *node;
	int next_param;
	List *operands;
	List *array_tests;
	Test *test;
	MemoryContext scan_context; /* has the operands' values, until a rewind */
	bool is_ready;
};

/* Is this argument of a condition worth evaluating only once? */
static bool
is_operand(Node *argument)
{
	return !IsA(argument, Const) && !contain_var_clause(argument);
}

/* The lists of arguments that an index can take operands from */
static List *
argument_lists(Node *condition)
{
	if (IsA(condition, OpExpr))
		return list_make1(((OpExpr *) condition)->args);
	if (IsA(condition, ScalarArrayOpExpr))
		return list_make1(((ScalarArrayOpExpr *) condition)->args);
	if (IsA(condition, RowCompareExpr))
		return list_make2(((RowCompareExpr *) condition)->largs,
						  ((RowCompareExpr *) condition)->rargs);
	return NIL;
}

/* For the planner, which reserves an executor parameter for each.  It may count too many. */
int
count_operands(List *conditions)
{
	int count = 0;
	ListCell *cell;
	ListCell *list;
	ListCell *argument;

	foreach(cell, conditions)
	{
		if (is_andclause(lfirst(cell)) || is_orclause(lfirst(cell)))
			count += count_operands(((BoolExpr *) lfirst(cell))->args);
		foreach(list, argument_lists(lfirst(cell)))
			foreach(argument, (List *) lfirst(list))
				count += !IsA(lfirst(argument), Const) && !IsA(lfirst(argument), Var);
	}
	return count;
}

static Datum
operand_value(ExprState *shared, ExprContext *unused, bool *isnull)
{
	Operand *operand = (Operand *) shared;

	if (!operand->is_known)
	{
		MemoryContext caller = MemoryContextSwitchTo(operand->owner->scan_context);

		operand->value.value =
			ExecEvalExpr(operand->state, operand->owner->node->ps_ExprContext,
						 &operand->value.isnull);
		operand->is_known = true;
		MemoryContextSwitchTo(caller);
	}
	*isnull = operand->value.isnull;
	return operand->value.value;
}

static Operand *
find_or_add_operand(IndexConditions *conditions, Expr *expression)
{
	Operand *operand;
	ListCell *cell;

	foreach(cell, conditions->operands)
		if (equal(((Operand *) lfirst(cell))->shared.expr, expression))
			return lfirst(cell);
	operand = palloc(sizeof(Operand));
	*operand = (Operand){
		.shared = {.type = T_ExprState, .expr = expression, .evalfunc = operand_value},
		.state = ExecInitExpr(expression, conditions->node),
		.owner = conditions};
	conditions->operands = lappend(conditions->operands, operand);
	return operand;
}

/* In place of ExecInitExpr, for an expression that has one value throughout a scan */
ExprState *
shared_operand(IndexConditions *conditions, Expr *expression)
{
	return &find_or_add_operand(conditions, expression)->shared;
}

static bool
share_with_index_scans(PlanState *node, void *conditions)
{
	IndexRuntimeKeyInfo *keys = NULL;
	int nkeys = 0;

	if (IsA(node, IndexScanState))
	{
		keys = ((IndexScanState *) node)->iss_RuntimeKeys;
		nkeys = ((IndexScanState *) node)->iss_NumRuntimeKeys;
	}
	else if (IsA(node, BitmapIndexScanState))
	{
		keys = ((BitmapIndexScanState *) node)->biss_RuntimeKeys;
		nkeys = ((BitmapIndexScanState *) node)->biss_NumRuntimeKeys;
	}
	for (int i = 0; i < nkeys; i++)
		keys[i].key_expr = shared_operand(conditions, keys[i].key_expr->expr);
	return walk_input_nodes(node, share_with_index_scans, conditions);
}

static Param *
param_for_operand(IndexConditions *conditions, Node *expression)
{
	ParamExecData *params = conditions->node->state->es_param_exec_vals;
	Operand *operand = find_or_add_operand(conditions, (Expr *) expression);
	Param *param = makeNode(Param);

	if (operand->param == NULL)
		operand->param = &params[conditions->next_param++];
	param->paramkind = PARAM_EXEC;
	param->paramid = (int) (operand->param - params);
	param->paramtype = exprType(expression);
	param->paramtypmod = exprTypmod(expression);
	param->paramcollid = exprCollation(expression);
	return param;
}

/* False unless the operator is the equality of a B-tree family that can sort the elements */
static bool
prepare_array_search(Test *test, const ScalarArrayOpExpr *any)
{
	List *families = any->useOr ? get_mergejoin_opfamilies(any->opno) : NIL;
	Oid compare;
	Oid less;
	Oid left;
	Oid right;

	if (families == NIL)
		return false;
	op_input_types(any->opno, &left, &right);
	compare = get_opfamily_proc(linitial_oid(families), left, right, BTORDER_PROC);
	less =
		get_opfamily_member(linitial_oid(families), right, right, BTLessStrategyNumber);
	if (!OidIsValid(compare) || !OidIsValid(less))
		return false;

	fmgr_info(compare, &test->compare);
	test->collation = test->order.ssup_collation = any->inputcollid;
	test->order.ssup_cxt = CurrentMemoryContext;
	PrepareSortSupportFromOrderingOp(less, &test->order);
	return true;
}

static Test *
prepare_test(IndexConditions *conditions, Node *condition)
{
	ScalarArrayOpExpr *any = (ScalarArrayOpExpr *) condition;
	Test *test = palloc0(sizeof(Test));
	ListCell *cell;
	ListCell *argument;

	if (is_andclause(condition) || is_orclause(condition))
	{
		test->kind = is_andclause(condition) ? TEST_AND : TEST_OR;
		foreach(cell, ((BoolExpr *) condition)->args)
			test->parts = lappend(test->parts, prepare_test(conditions, lfirst(cell)));
	}
	else if (IsA(condition, ScalarArrayOpExpr) &&
			 !contain_var_clause(lsecond(any->args)) && prepare_array_search(test, any))
	{
		test->kind = TEST_IN_ARRAY;
		test->expression = ExecInitExpr(linitial(any->args), conditions->node);
		test->array = find_or_add_operand(conditions, lsecond(any->args));
		conditions->array_tests = lappend(conditions->array_tests, test);
	}
	else
	{
		condition = copyObject(condition);
		foreach(cell, argument_lists(condition))
			foreach(argument, (List *) lfirst(cell))
				if (is_operand(lfirst(argument)))
					lfirst(argument) = param_for_operand(conditions, lfirst(argument));
		test->kind = TEST_EXPRESSION;
		test->expression = ExecInitExpr((Expr *) condition, conditions->node);
	}
	return test;
}

/* Call before the node's inputs are first run. */
IndexConditions *
index_conditions_begin(CustomScanState *node)
{
	IndexConditions *conditions = palloc0(sizeof(IndexConditions));
	List *planned = merge_plan_expressions(node, MERGE_INDEX_CONDITIONS);

	conditions->node = &node->ss.ps;
	conditions->next_param = intVal(merge_plan_item(node, MERGE_PLAN_PARAM)) + 1;
	conditions->scan_context = AllocSetContextCreate(
		CurrentMemoryContext, "sharded_counter operands", ALLOCSET_SMALL_SIZES);
	conditions->test = prepare_test(conditions, (Node *) make_andclause(planned));
	(void) walk_input_nodes(&node->ss.ps, share_with_index_scans, conditions);
	return conditions;
}

/* A Sort that has yet to run passes no rescan on, so a scan may hold the old values. */
static bool
forget_runtime_keys(PlanState *node, void *unused)
{
	if (IsA(node, IndexScanState))
		((IndexScanState *) node)->iss_RuntimeKeysReady = false;
	else if (IsA(node, BitmapIndexScanState))
		((BitmapIndexScanState *) node)->biss_RuntimeKeysReady = false;
	return walk_input_nodes(node, forget_runtime_keys, NULL);
}

void
index_conditions_rewind(IndexConditions *conditions)
{
	ListCell *cell;

	foreach(cell, conditions->operands)
		((Operand *) lfirst(cell))->is_known = false;
	(void) walk_input_nodes(conditions->node, forget_runtime_keys, NULL);
	MemoryContextReset(conditions->scan_context);
	conditions->is_ready = false;
}

static int
compare_elements(const void *a, const void *b, void *order)
{
	return ApplySortComparator(*(const Datum *) a, false, *(const Datum *) b, false,
							   order);
}

static void
sort_elements(Test *test)
{
	ArrayType *array;
	ArrayIterator iterator;
	NullableDatum next;

	test->nelements = 0;
	next.value = operand_value(&test->array->shared, NULL, &next.isnull);
	if (next.isnull)
		return;
	array = DatumGetArrayTypeP(next.value);
	test->elements =
		palloc(ArrayGetNItems(ARR_NDIM(array), ARR_DIMS(array)) * sizeof(Datum));
	iterator = array_create_iterator(array, 0, NULL);
	while (array_iterate(iterator, &next.value, &next.isnull))
		if (!next.isnull)
			test->elements[test->nelements++] = next.value;
	qsort_arg(test->elements, test->nelements, sizeof(Datum), compare_elements,
			  &test->order);
}

static void
evaluate_operands(IndexConditions *conditions)
{
	MemoryContext caller = MemoryContextSwitchTo(conditions->scan_context);
	ListCell *cell;

	foreach(cell, conditions->operands)
	{
		Operand *operand = lfirst(cell);

		if (operand->param != NULL)
			operand->param->value =
				operand_value(&operand->shared, NULL, &operand->param->isnull);
	}
	foreach(cell, conditions->array_tests)
		sort_elements(lfirst(cell));
	conditions->is_ready = true;
	MemoryContextSwitchTo(caller);
}

static bool
is_in_array(Test *test, Datum value)
{
	int low = 0;
	int high = test->nelements;

	while (low < high)
	{
		int middle = low + (high - low) / 2;
		int order = DatumGetInt32(FunctionCall2Coll(&test->compare, test->collation,
													value, test->elements[middle]));

		if (order == 0)
			return true;
		if (order > 0)
			low = middle + 1;
		else
			high = middle;
	}
	return false;
}

/* There is no NOT above a leaf, so null can stand for false. */
static bool
passes(Test *test, ExprContext *econtext)
{
	NullableDatum result;
	ListCell *cell;

	if (test->kind == TEST_AND || test->kind == TEST_OR)
	{
		foreach(cell, test->parts)
			if (passes(lfirst(cell), econtext) == (test->kind == TEST_OR))
				return test->kind == TEST_OR;
		return test->kind == TEST_AND;
	}
	result.value = ExecEvalExpr(test->expression, econtext, &result.isnull);
	return !result.isnull &&
		   (test->kind == TEST_IN_ARRAY ? is_in_array(test, result.value)
										: DatumGetBool(result.value));
}

/* Would the index scan have returned this row?  It becomes the node's scan tuple, afresh. */
bool
index_conditions_hold(IndexConditions *conditions, TupleTableSlot *row)
{
	ExprContext *econtext = conditions->node->ps_ExprContext;
	MemoryContext caller;
	bool hold;

	ResetExprContext(econtext);
	if (!conditions->is_ready)
		evaluate_operands(conditions);
	econtext->ecxt_scantuple = row;
	caller = MemoryContextSwitchTo(econtext->ecxt_per_tuple_memory);
	hold = passes(conditions->test, econtext);
	MemoryContextSwitchTo(caller);
	return hold;
}
