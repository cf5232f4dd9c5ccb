/*
 * delta_search.c
 *		Planning which of its transaction's pending deltas a scan has to read.
 *
 * The query's conditions on key columns narrow the search as they would a btree
 * scan: equalities on leading columns, then a range on the next.  If another
 * order of the columns would narrow it further, a second search is planned for
 * a key index in that order (write/key_index.c).  If the arms of an OR each
 * narrow it further, each gets searches of its own.
 *
 * A search may find too much, since the merge node tests every condition again.
 */
#include "postgres.h"

#include "access/nbtree.h"
#include "nodes/makefuncs.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/clauses.h"
#include "optimizer/optimizer.h"
#include "utils/lsyscache.h"

#include "read/planning.h"

#define NUM_STEP_KINDS (STEP_UPPER + 1)

/* How much a step is taken to narrow a search.  Two bounds are worth less than an equality. */
#define CONSTANT_BOUND_WORTH 1
#define VARYING_BOUND_WORTH 2
#define EQUALITY_WORTH 5

/* A key column compared with something that is known before the scan */
typedef struct Comparison
{
	int position;
	StepKind kind;
	bool exclusive;
	Oid order_proc;
	Node *value;
	struct Comparison *next; /* on the next column, in a row comparison */
} Comparison;

typedef struct Narrowing
{
	PlannerInfo *root;
	const CounterTable *table;
	Index rti;
	Comparison *best[INDEX_MAX_KEYS][NUM_STEP_KINDS];
} Narrowing;

bool
can_evaluate_twice(Node *expression)
{
	return !contain_volatile_functions(expression) && !contain_subplans(expression);
}

/* The position of the key column that this is, or -1 */
static int
key_position(const Narrowing *of, Node *expression)
{
	while (IsA(expression, RelabelType))
		expression = (Node *) ((RelabelType *) expression)->arg;
	if (!IsA(expression, Var) || (Index) ((Var *) expression)->varno != of->rti)
		return -1;
	for (int i = 0; i < of->table->nkeys; i++)
		if (of->table->columns[i].attnum == ((Var *) expression)->varattno)
			return i;
	return -1;
}

static Comparison *
new_comparison(Comparison comparison)
{
	return memcpy(palloc(sizeof(Comparison)), &comparison, sizeof(Comparison));
}

/* NULL unless the operator compares a key column, on its left, as the key's index does */
static Comparison *
compare_column(const Narrowing *of, Oid operator, Oid collation, Node *column,
			   Node *value)
{
	int position = key_position(of, column);
	const KeyOps *ops;
	int strategy;
	Oid left;
	Oid right;
	Oid order_proc = InvalidOid;

	if (position < 0 || bms_is_member((int) of->rti, pull_varnos(of->root, value)) ||
		!can_evaluate_twice(value))
		return NULL;
	ops = &of->table->keys[position];
	strategy = get_op_opfamily_strategy(operator, ops->opfamily);
	if (strategy == InvalidStrategy || collation != ops->collation)
		return NULL;
	op_input_types(operator, & left, &right);
	if (left != ops->opcintype)
		return NULL;
	if (right != left && !OidIsValid(order_proc = get_opfamily_proc(
										 ops->opfamily, left, right, BTORDER_PROC)))
		return NULL;

	return new_comparison(
		(Comparison){.position = position,
					 .kind = strategy == BTEqualStrategyNumber	? STEP_EQUAL
							 : strategy > BTEqualStrategyNumber ? STEP_LOWER
																: STEP_UPPER,
					 .exclusive = strategy == BTLessStrategyNumber ||
								  strategy == BTGreaterStrategyNumber,
					 .order_proc = order_proc,
					 .value = value});
}

static Comparison *
compare_either_side(const Narrowing *of, Oid operator, Oid collation, Node *left,
					Node *right)
{
	if (key_position(of, left) >= 0)
		return compare_column(of, operator, collation, left, right);
	return compare_column(of, get_commutator(operator), collation, right, left);
}

/* As much of it as follows the key's columns.  Only its last pair can exclude the bound. */
static Comparison *
compare_rows(const Narrowing *of, const RowCompareExpr *rows)
{
	Comparison *first = NULL;
	Comparison *last = NULL;

	for (int i = 0; i < list_length(rows->opnos); i++)
	{
		Comparison *pair = compare_either_side(
			of, list_nth_oid(rows->opnos, i), list_nth_oid(rows->inputcollids, i),
			list_nth(rows->largs, i), list_nth(rows->rargs, i));

		if (pair == NULL || pair->kind == STEP_EQUAL ||
			(last != NULL &&
			 (pair->position != last->position + 1 || pair->kind != last->kind)))
			break;
		pair->exclusive &= i == list_length(rows->opnos) - 1;
		if (last != NULL)
			last->next = pair;
		else
			first = pair;
		last = pair;
	}
	return first;
}

static Comparison *
compare_with_array(const Narrowing *of, const ScalarArrayOpExpr *any)
{
	Comparison *comparison = compare_column(of, any->opno, any->inputcollid,
											linitial(any->args), lsecond(any->args));

	if (comparison == NULL || comparison->kind != STEP_EQUAL || !any->useOr)
		return NULL;
	comparison->kind = STEP_EQUAL_ANY;
	return comparison;
}

/* In a search, NULL equals NULL. */
static Comparison *
compare_with_null(const Narrowing *of, const NullTest *test)
{
	int position = key_position(of, (Node *) test->arg);

	if (position < 0 || test->nulltesttype != IS_NULL || test->argisrow)
		return NULL;
	return new_comparison((Comparison){
		.position = position, .kind = STEP_EQUAL, .value = makeBoolConst(false, true)});
}

static Comparison *
find_comparison(const Narrowing *of, Node *condition)
{
	OpExpr *binary = (OpExpr *) condition;

	if (is_opclause(condition) && list_length(binary->args) == 2)
		return compare_either_side(of, binary->opno, binary->inputcollid,
								   linitial(binary->args), lsecond(binary->args));
	if (IsA(condition, RowCompareExpr))
		return compare_rows(of, (RowCompareExpr *) condition);
	if (IsA(condition, ScalarArrayOpExpr))
		return compare_with_array(of, (ScalarArrayOpExpr *) condition);
	if (IsA(condition, NullTest))
		return compare_with_null(of, (NullTest *) condition);
	return NULL;
}

static int
worth(const Comparison *comparison)
{
	if (comparison == NULL)
		return 0;
	if (comparison->kind == STEP_EQUAL || comparison->kind == STEP_EQUAL_ANY)
		return EQUALITY_WORTH;
	return IsA(comparison->value, Const) ? CONSTANT_BOUND_WORTH : VARYING_BOUND_WORTH;
}

static int
range_worth(const Narrowing *of, int position)
{
	return worth(of->best[position][STEP_LOWER]) +
		   worth(of->best[position][STEP_UPPER]);
}

/* The comparisons that narrow a search of the columns in this order */
static List *
usable_comparisons(const Narrowing *of, List *order)
{
	List *usable = NIL;
	bool has_array = false;
	int column = 0;

	for (; column < list_length(order); column++)
	{
		Comparison *const *best = of->best[list_nth_int(order, column)];

		if (best[STEP_EQUAL] == NULL && (best[STEP_EQUAL_ANY] == NULL || has_array))
			break;
		has_array |= best[STEP_EQUAL] == NULL;
		usable = lappend(usable,
						 best[best[STEP_EQUAL] != NULL ? STEP_EQUAL : STEP_EQUAL_ANY]);
	}
	for (int kind = STEP_LOWER; column < list_length(order) && kind <= STEP_UPPER;
		 kind++)
	{
		Comparison *bound = of->best[list_nth_int(order, column)][kind];

		for (int i = column; bound != NULL && i < list_length(order) &&
							 bound->position == list_nth_int(order, i);
			 i++, bound = bound->next)
			usable = lappend(usable, bound);
	}
	return usable;
}

static int
total_worth(List *comparisons)
{
	int total = 0;
	ListCell *cell;

	foreach(cell, comparisons)
		total += worth(lfirst(cell));
	return total;
}

static List *
key_order(const CounterTable *table)
{
	List *order = NIL;

	for (int i = 0; i < table->nkeys; i++)
		order = lappend_int(order, i);
	return order;
}

/* The columns with an equality, then one with a list, then the one with the best range */
static List *
narrowest_order(const Narrowing *of, bool equalities_only)
{
	List *order = NIL;
	int listed = -1;
	int ranged = -1;

	for (int i = 0; i < of->table->nkeys; i++)
	{
		if (of->best[i][STEP_EQUAL] != NULL)
			order = lappend_int(order, i);
		else if (of->best[i][STEP_EQUAL_ANY] != NULL && listed < 0)
			listed = i;
		else if (range_worth(of, i) > (ranged >= 0 ? range_worth(of, ranged) : 0))
			ranged = i;
	}
	if (listed >= 0 && !equalities_only)
		order = lappend_int(order, listed);
	if (ranged >= 0 && !equalities_only)
		order = lappend_int(order, ranged);
	return list_concat_unique_int(order, key_order(of->table));
}

static List *
make_search(List *order, List *comparisons, List **values)
{
	List *steps = NIL;
	ListCell *cell;

	foreach(cell, comparisons)
	{
		Comparison *comparison = lfirst(cell);

		steps = lappend(steps, list_make4_int(comparison->kind, comparison->exclusive,
											  (int) comparison->order_proc,
											  list_length(*values)));
		*values = lappend(*values, copyObject(comparison->value));
	}
	return list_make2(order, steps);
}

static void
narrow_by(Narrowing *of, List *conditions)
{
	ListCell *cell;

	foreach(cell, conditions)
	{
		Comparison *found = find_comparison(of, lfirst(cell));

		if (found != NULL &&
			worth(found) > worth(of->best[found->position][found->kind]))
			of->best[found->position][found->kind] = found;
	}
}

static int
best_worth(const Narrowing *of)
{
	return total_worth(usable_comparisons(of, narrowest_order(of, false)));
}

/* A Narrowing for each arm of the OR, or NIL unless every one improves on the rest of the WHERE */
static List *
narrow_by_arms(const Narrowing *of, const BoolExpr *alternatives)
{
	List *arms = NIL;
	ListCell *cell;

	foreach(cell, alternatives->args)
	{
		Narrowing *arm = memcpy(palloc(sizeof(Narrowing)), of, sizeof(Narrowing));

		narrow_by(arm, make_ands_implicit(lfirst(cell)));
		if (best_worth(arm) <= best_worth(of))
			return NIL;
		arms = lappend(arms, arm);
	}
	return arms;
}

static List *
plan_arm(const Narrowing *of, bool stops_early, List **values)
{
	List *in_key_order = usable_comparisons(of, key_order(of->table));
	List *order = narrowest_order(of, stops_early);
	List *by_index = usable_comparisons(of, order);
	List *searches =
		list_make1(make_search(key_order(of->table), in_key_order, values));

	if (total_worth(by_index) > total_worth(in_key_order))
		searches = lappend(searches, make_search(order, by_index, values));
	return searches;
}

/*
 * Returns MERGE_PLAN_ARMS, and in *values what their steps compare with.  A
 * query that stops early in key order gets no OR or key index that needs a sort.
 */
List *
plan_delta_searches(PlannerInfo *root, const CounterTable *table, Index rti,
					List *conditions, bool stops_early, List **values)
{
	Narrowing of = {root, table, rti};
	List *arms = NIL;
	List *planned = NIL;
	ListCell *cell;

	narrow_by(&of, conditions);
	foreach(cell, conditions)
		if (arms == NIL && !stops_early && is_orclause(lfirst(cell)))
			arms = narrow_by_arms(&of, lfirst(cell));
	foreach(cell, arms != NIL ? arms : list_make1(&of))
		planned = lappend(planned, plan_arm(lfirst(cell), stops_early, values));
	return planned;
}
