/*
 * joins.c
 *		Making a stage for each join, and asking its two sides for what it needs.
 *
 * Each side is grouped by the values that the stage needs of it, and totals the measures
 * that read it alone.  So a post's comments reach the join as one row.
 */
#include "postgres.h"

#include "catalog/pg_type.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/clauses.h"
#include "parser/parsetree.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/typcache.h"

#include "join/build/build.h"

typedef struct Side
{
	const From *from;
	bool is_nullable;
	Grouping grouping;
	List *spellings;
	List *conditions;
} Side;

typedef struct Joining
{
	Side sides[2];
	List *equalities;
	List *on;	 /* the other conditions of a LEFT JOIN */
	List *where; /* on the joined rows */

	/* While looking through an expression: a condition keeps this part of it from running. */
	bool is_guarded;
	Node *done; /* that condition, which has been looked through */
} Joining;

/* A subquery's groups and a function's rows are what they are. */
static bool
takes_requests(const Side *side, const void *expression)
{
	return (side->from->kind == FROM_TABLE || side->from->kind == FROM_JOIN) &&
		   reads_only(expression, side->from->relids);
}

/* PostgreSQL takes others for strict that are not, such as a cast to a domain. */
static bool
has_more_than_calls(Node *node, void *arg)
{
	if (node == NULL)
		return false;
	switch (nodeTag(node))
	{
		case T_BoolExpr:
		case T_CoerceViaIO:
		case T_CollateExpr:
		case T_Const:
		case T_FieldSelect:
		case T_FuncExpr:
		case T_NamedArgExpr:
		case T_OpExpr:
		case T_RelabelType:
		case T_SubscriptingRef:
		case T_Var:
			return expression_tree_walker(node, has_more_than_calls, arg);
		default:
			return true;
	}
}

/* Is it null for a row that a LEFT JOIN has filled with nulls? */
static bool
is_strict(const void *expression)
{
	return relids_of(expression) != NULL &&
		   !contain_nonstrict_functions((Node *) expression) &&
		   !has_more_than_calls((Node *) expression, NULL);
}

static bool
has_collate_clause(Node *node, void *arg)
{
	return node != NULL && (IsA(node, CollateExpr) ||
							expression_tree_walker(node, has_collate_clause, arg));
}

/* Could a column hold its result, and mean the same? */
static bool
can_be_key(Node *node)
{
	switch (nodeTag(node))
	{
		case T_BoolExpr:
		case T_BooleanTest:
		case T_CaseExpr:
		case T_CoalesceExpr:
		case T_CoerceViaIO:
		case T_DistinctExpr:
		case T_FieldSelect:
		case T_FuncExpr:
		case T_MinMaxExpr:
		case T_NullIfExpr:
		case T_NullTest:
		case T_OpExpr:
		case T_RelabelType:
		case T_ScalarArrayOpExpr:
		case T_SubscriptingRef:
			return !expression_returns_set(node) &&
				   get_typtype(exprType(node)) != TYPTYPE_PSEUDO &&
				   OidIsValid(lookup_type_cache(exprType(node), TYPECACHE_LT_OPR)->lt_opr) &&
				   !(OidIsValid(exprCollation(node)) && has_collate_clause(node, NULL));
		default:
			return false;
	}
}

/* The one that is evaluated for every row, or NULL if none depends on a condition */
static Node *
deciding_operand(Node *node)
{
	const CaseExpr *choice = (const CaseExpr *) node;

	if (IsA(node, CoalesceExpr))
		return linitial(((CoalesceExpr *) node)->args);
	if (!IsA(node, CaseExpr))
		return NULL;
	return (Node *) (choice->arg != NULL ? choice->arg
										 : linitial_node(CaseWhen, choice->args)->expr);
}

/* Makes keys of the largest parts of an expression that one side can work out. */
static bool
request_values(Node *node, void *arg)
{
	Joining *join = arg;
	bool was_guarded = join->is_guarded;
	Node *was_done = join->done;

	if (node == NULL || node == join->done)
		return false;
	for (Side *side = join->sides; side < join->sides + 2; side++)
		if (takes_requests(side, node) &&
			(IsA(node, Var) ||
			 (!join->is_guarded && can_be_key(node) && (!side->is_nullable || is_strict(node)))))
		{
			Expr *spelling = spelling_of((Expr *) node);

			side->grouping.keys = list_append_unique(side->grouping.keys, node);
			if (spelling != NULL)
				side->spellings = lappend(side->spellings, spelling);
			return false;
		}
	if (deciding_operand(node) != NULL)
	{
		(void) request_values(deciding_operand(node), join);
		join->done = deciding_operand(node);
		join->is_guarded = true;
	}
	(void) expression_tree_walker(node, request_values, join);
	join->is_guarded = was_guarded;
	join->done = was_done;
	return false;
}

static void
request_measure(Joining *join, const Measure *measure)
{
	for (Side *side = join->sides; side < join->sides + 2; side++)
		if (takes_requests(side, list_make2(measure->argument, measure->filter)) &&
			(!side->is_nullable || is_strict(measure->argument) || is_strict(measure->filter)))
		{
			(void) add_total(&side->grouping.measures, *measure);
			return;
		}
	(void) request_values((Node *) measure->filter, join);
	join->is_guarded = measure->filter != NULL;
	(void) request_values((Node *) measure->argument, join);
	join->is_guarded = false;
}

/* A condition that decides which rows pair up */
static void
place_pairing_condition(Joining *join, Node *condition)
{
	Side *left = &join->sides[0];
	Side *right = &join->sides[1];
	Expr *operands[2];

	if (takes_requests(right, condition))
		right->conditions = lappend(right->conditions, condition);
	else if (right->from->kind != FROM_FUNCTION &&
			 equates(condition, left->from->relids, right->from->relids, &operands[0],
					 &operands[1]))
		join->equalities = lappend(join->equalities, condition);
	else if (right->is_nullable)
		join->on = lappend(join->on, condition);
	else
		join->where = lappend(join->where, condition);
}

static void
place_conditions(Joining *join, const From *from, List *conditions)
{
	Side *left = &join->sides[0];
	Side *right = &join->sides[1];
	ListCell *cell;

	foreach(cell, from->on)
		place_pairing_condition(join, lfirst(cell));
	foreach(cell, from->right->kind == FROM_SUBQUERY ? from->right->conditions : NIL)
		place_pairing_condition(join, lfirst(cell));
	if (from->left->kind == FROM_SUBQUERY)
		join->where = list_concat(join->where, from->left->conditions);
	foreach(cell, conditions)
		if (takes_requests(left, lfirst(cell)))
			left->conditions = lappend(left->conditions, lfirst(cell));
		else if (from->keeps_left)
			join->where = lappend(join->where, lfirst(cell));
		else
			place_pairing_condition(join, lfirst(cell));

	/* A partner that such a condition rejects may as well be missing, which it rejects too. */
	foreach(cell, from->keeps_left ? conditions : NIL)
		if (takes_requests(right, lfirst(cell)) &&
			find_nonnullable_rels(lfirst(cell)) != NULL)
			right->conditions = lappend(right->conditions, lfirst(cell));
}

/* The equalities come first, so that each side's own index can serve the join. */
static void
request_all(Joining *join, const From *from, Grouping grouping)
{
	ListCell *cell;

	(void) request_values(
		(Node *) list_make4(join->equalities, join->on, join->where, grouping.keys), join);
	foreach(cell, from->right->functions)
		(void) request_values((Node *) lfirst_node(FuncExpr, cell)->args, join);
	foreach(cell, grouping.measures)
		request_measure(join, lfirst(cell));
	for (Side *side = join->sides; side < join->sides + 2; side++)
		side->grouping.keys = list_concat_unique(side->grouping.keys, side->spellings);
}

static Part *
build_side(Build *build, const Side *side, SubqueryBuilder build_subquery)
{
	Part *part;
	ListCell *cell;

	if (side->from->kind != FROM_SUBQUERY)
		return build_from(build, side->from, side->grouping, side->conditions,
						  build_subquery);
	part = build_subquery(build, side->from);

	/* Only a subquery for each row has values where it has no rows, such as a count of 0. */
	if (side->is_nullable && !side->from->select->is_per_row)
		foreach(cell, part->outputs)
			if (!is_strict(lfirst(cell)))
				lfirst(cell) =
					only_if(is_not_null(linitial(part->measure_columns)), lfirst(cell));
	return part;
}

static char *
function_join_sql(const Build *build, const Joining *join, List *parts)
{
	const From *from = join->sides[1].from;
	StringInfoData calls;
	StringInfoData columns;
	ListCell *cell;

	initStringInfo(&calls);
	initStringInfo(&columns);
	foreach(cell, from->functions)
	{
		FuncExpr call = *lfirst_node(FuncExpr, cell);

		call.args = (List *) over_parts(call.args, parts);
		appendStringInfo(&calls, ", %s", expression_sql(build->query, &call));
	}
	foreach(cell, rt_fetch(from->varno, build->query->rtable)->eref->colnames)
		appendStringInfo(&columns, ", %s", strVal(lfirst(cell)));
	return psprintf("%s JOIN LATERAL ROWS FROM (%s) %s %s (%s) ON %s",
					join->sides[1].is_nullable ? "LEFT" : "", calls.data + 1,
					from->with_ordinality ? "WITH ORDINALITY" : "",
					quote_identifier(list_nth(build->query->aliases, from->varno - 1)),
					columns.data + 1, conjunction_sql(build, join->on, parts));
}

static void
index_for_join(const Build *build, const Joining *join, int side, const Part *part)
{
	List *leading = list_truncate(list_copy(part->key_columns), list_length(join->equalities));
	List *values = NIL;
	bool has_index = true;
	ListCell *cell;

	foreach(cell, join->equalities)
	{
		Expr *operands[2];
		Expr *value;

		(void) equates(lfirst(cell), join->sides[0].from->relids, join->sides[1].from->relids,
					   &operands[0], &operands[1]);
		value = over_parts(operands[side], list_make1(unconstify(Part *, part)));
		has_index &= list_member(leading, IsA(value, RelabelType)
											  ? ((RelabelType *) value)->arg
											  : value);
		values = lappend(values, expression_sql(build->query, value));
	}
	if (!has_index)
		create_lookup_index(part, values);
}

static Part *
build_join(Build *build, const From *from, Grouping grouping, List *conditions,
		   SubqueryBuilder build_subquery)
{
	Joining join = {{{from->left, false, counting_rows_by(NIL)},
				  {from->right, from->keeps_left, counting_rows_by(NIL)}}};
	Pairing pairing = {.keeps_left = from->keeps_left};
	Projection projection;
	List *parts;

	require_unique_key(build->query, from, list_concat_copy(from->on, conditions));
	place_conditions(&join, from, conditions);
	request_all(&join, from, grouping);
	parts = list_make1(build_side(build, &join.sides[0], build_subquery));
	if (from->right->kind == FROM_FUNCTION)
	{
		projection = project(build, grouping, join.where, parts, NULL);
		return create_stage(build, grouping, parts, NIL, regrouping_sql(&projection, linitial(parts),
										   function_join_sql(build, &join, parts)));
	}

	parts = lappend(parts, build_side(build, &join.sides[1], build_subquery));
	pairing.left = linitial(parts);
	pairing.right = lsecond(parts);
	pairing.equalities = conjunction_sql(build, join.equalities, parts);
	pairing.others = conjunction_sql(build, join.on, parts);
	index_for_join(build, &join, 0, pairing.left);
	index_for_join(build, &join, 1, pairing.right);
	projection =
		project(build, grouping, join.where, parts, from->keeps_left ? pairing.right : NULL);
	return create_stage(build, grouping, parts, join.equalities, join_sql(&projection, &pairing));
}

/* Makes a part that holds this grouping of those rows that meet the conditions. */
Part *
build_from(Build *build, const From *from, Grouping grouping, List *conditions,
		   SubqueryBuilder build_subquery)
{
	Projection projection;
	List *parts;

	conditions = list_concat_copy(from->conditions, conditions);
	if (from->kind == FROM_TABLE)
		return create_base(build, from, grouping, conditions);
	if (from->kind == FROM_JOIN)
		return build_join(build, from, grouping, conditions, build_subquery);

	Assert(from->kind == FROM_SUBQUERY);
	parts = list_make1(build_subquery(build, from));
	projection = project(build, grouping, conditions, parts, NULL);
	return create_stage(build, grouping, parts, NIL, regrouping_sql(&projection, linitial(parts), ""));
}
