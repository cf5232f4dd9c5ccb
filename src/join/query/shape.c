/*
 * shape.c
 *		Taking a query with joins, subqueries or DISTINCT apart, or refusing it.
 *
 * A subquery in an expression becomes one more item of FROM, grouped by the values that
 * it equates with the row around it.  Another tracked count is replaced by its query.
 */
#include "postgres.h"

#include "catalog/pg_aggregate.h"
#include "catalog/pg_operator.h"
#include "catalog/pg_type.h"
#include "miscadmin.h"
#include "nodes/makefuncs.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/optimizer.h"
#include "parser/parsetree.h"
#include "rewrite/rewriteManip.h"
#include "utils/fmgroids.h"
#include "utils/lsyscache.h"
#include "utils/typcache.h"

#include "join/query/query.h"

/* One SELECT that is being read */
typedef struct Level
{
	JoinQuery *whole;
	Query *query;
	int offset; /* of its range table within the whole */
	struct Level *outer;
	List *subqueries; /* found in expressions, and not yet joined */
} Level;

static Select *read_select(JoinQuery *whole, Query *query, Level *outer);
static Node *read_expression(Node *node, void *arg);

static bool
has_distinct_aggregate(Node *node, void *arg)
{
	if (node == NULL)
		return false;
	if (IsA(node, Aggref))
		return ((Aggref *) node)->aggdistinct != NIL;
	return expression_tree_walker(node, has_distinct_aggregate, arg);
}

static bool
has_extreme(Node *node, void *arg)
{
	if (node == NULL)
		return false;
	if (IsA(node, Aggref))
		return is_standard_aggregate((Aggref *) node, "min") ||
			   is_standard_aggregate((Aggref *) node, "max");
	return expression_tree_walker(node, has_extreme, arg);
}

/* Is it more than a count on one table can keep? */
bool
needs_stages(Query *query)
{
	Node *results = (Node *) list_make2(query->targetList, query->havingQual);
	int tables = 0;
	ListCell *cell;

	foreach(cell, query->rtable)
	{
		const RangeTblEntry *entry = lfirst(cell);

		if (entry->rtekind == RTE_SUBQUERY ||
			(entry->rtekind == RTE_FUNCTION && has_extreme(results, NULL)) ||
			(entry->rtekind == RTE_RELATION && entry->inFromCl &&
			 (++tables > 1 || entry->relkind == RELKIND_VIEW)))
			return true;
	}
	return query->hasSubLinks || has_distinct_aggregate(results, NULL);
}

/* An entry of which the deparser reads only the column names */
static RangeTblEntry *
entry_with_columns(List *names)
{
	RangeTblEntry *entry = makeNode(RangeTblEntry);

	entry->rtekind = RTE_VALUES;
	entry->eref = makeAlias("", list_copy(names));
	return entry;
}

/* A function's columns can share a name, and a stage has to tell them apart. */
static List *
numbered_columns(const RangeTblEntry *function)
{
	List *names = NIL;

	for (int i = 1; i <= list_length(function->eref->colnames); i++)
		names = lappend(names, makeString(psprintf("c%d", i)));
	return names;
}

static void
add_ranges(Level *level)
{
	ListCell *cell;

	level->offset = list_length(level->whole->rtable);
	foreach(cell, level->query->rtable)
	{
		RangeTblEntry *entry = lfirst(cell);
		char *alias = entry->eref->aliasname;

		if (entry->rtekind == RTE_FUNCTION)
			entry = entry_with_columns(numbered_columns(entry));
		else if (entry->rtekind == RTE_RELATION && entry->relkind != RELKIND_VIEW)
			entry = entry_for_table(entry->relid);
		else
			entry = entry_with_columns(entry->eref->colnames);
		(void) add_range(level->whole, entry, alias);
	}
}

static Node *
read_var(Level *level, const Var *var)
{
	const RangeTblEntry *entry;
	Var *column;

	for (Index up = 0; up < var->varlevelsup; up++)
		level = level->outer;
	entry = rt_fetch(var->varno, level->query->rtable);
	if (var->varattno <= 0)
		refuse_query(psprintf("%s of \"%s\" in a join, a subquery or with DISTINCT",
							  var->varattno == 0 ? "a whole row" : "a system column",
							  entry->eref->aliasname),
					 "Name the table's own columns.");
	if (stands_for_expressions(entry))
		return read_expression(list_nth(expressions_of(entry), var->varattno - 1),
							   level);
	column = makeVar(level->offset + var->varno, var->varattno, var->vartype,
					 var->vartypmod, var->varcollid, 0);
	level->whole->columns_read = lappend(level->whole->columns_read, column);
	return (Node *) column;
}

/* Groups a subquery by what it equates with the row around it, to be joined on that. */
static void
group_by_correlation(JoinQuery *whole, From *item)
{
	Select *select = item->select;
	Relids own = select->from->relids;
	List *others = NIL;
	ListCell *cell;

	foreach(cell, select->from->conditions)
	{
		OpExpr *test = lfirst(cell);
		Relids outside = bms_difference(relids_of(test), own);
		Expr *inner;
		Expr *outer;

		if (bms_is_empty(outside))
			others = lappend(others, test);
		else if (equates((Node *) test, own, outside, &inner, &outer) &&
				 matches_one_group(test, inner))
		{
			select->keys = list_append_unique(select->keys, inner);
			test->args = linitial(test->args) == inner
							 ? list_make2(add_output(whole, item, inner), outer)
							 : list_make2(outer, add_output(whole, item, inner));
			item->on = lappend(item->on, test);
		}
		else
			refuse_query(
				psprintf("%s in a subquery", expression_sql(whole, test)),
				"A subquery can compare its rows with the row around it only by "
				"\"=\". Write it as a LEFT JOIN with GROUP BY.");
	}
	select->from->conditions = others;
}

static List *
expressions_in_from(const From *from)
{
	List *own = list_make3(from->conditions, from->functions,
						   from->kind == FROM_JOIN ? from->on : NIL);

	return from->kind != FROM_JOIN ? own
								   : list_make3(own, expressions_in_from(from->left),
												expressions_in_from(from->right));
}

/* Checks a SELECT that is whole. */
static void
check_expressions(const JoinQuery *whole, const Select *select)
{
	Node *all = (Node *) list_make4(select->keys, select->outputs, select->having,
									expressions_in_from(select->from));
	ListCell *cell;

	foreach(cell, pull_var_clause(all, PVC_RECURSE_AGGREGATES))
		if (!reads_only(lfirst(cell), select->from->relids))
			refuse_query(
				psprintf("a subquery that reads %s from outside",
						 expression_sql(whole, lfirst(cell))),
				"Only a subquery with aggregates and no GROUP BY can, and only in "
				"its WHERE.");
	refuse_mutable_expression(all, deparse_context_of(whole));
}

static From *
read_subquery(Level *level, Query *query, int varno)
{
	From *item = palloc(sizeof(From));

	*item = (From){.kind = FROM_SUBQUERY,
				   .relids = bms_make_singleton(varno),
				   .varno = varno,
				   .select = read_select(level->whole, query, level)};
	item->select->is_per_row = item->select->is_grouped && item->select->keys == NIL;
	if (item->select->is_per_row)
		group_by_correlation(level->whole, item);
	check_expressions(level->whole, item->select);
	return item;
}

/* Makes it select count(*) > 0. */
static void
count_instead_of_existing(Query *query)
{
	Aggref *count = makeNode(Aggref);
	Const *zero = makeConst(INT8OID, -1, InvalidOid, sizeof(int64), Int64GetDatum(0),
							false, FLOAT8PASSBYVAL);
	Expr *test = make_opclause(Int8LessOperator, BOOLOID, false, (Expr *) zero,
							   (Expr *) count, InvalidOid, InvalidOid);

	if (query->hasAggs || query->groupClause != NIL || query->havingQual != NULL)
		refuse_query("aggregates or GROUP BY in EXISTS", "Join the subquery instead.");
	count->aggfnoid = F_COUNT_;
	count->aggtype = INT8OID;
	count->aggstar = true;
	count->aggkind = AGGKIND_NORMAL;
	query->targetList = list_make1(makeTargetEntry(test, 1, "exists", false));
	query->hasAggs = true;
}

static Node *
read_sublink(Level *level, SubLink *link)
{
	Query *query = copyObject(castNode(Query, link->subselect));
	RangeTblEntry *entry = entry_with_columns(NIL);
	TargetEntry *output;
	From *item;
	Expr *value;

	if (link->subLinkType == EXISTS_SUBLINK)
		count_instead_of_existing(query);
	else if (link->subLinkType != EXPR_SUBLINK)
		refuse_query("a subquery after IN, ANY, ALL or ARRAY",
					 "Use EXISTS, or a join.");
	if (!query->hasAggs || query->groupClause != NIL)
		refuse_query(
			"a subquery in an expression that has no aggregate, or has GROUP BY",
			"Write it as a LEFT JOIN, or track a min() or max() and look its row up when you "
			"read the count.");
	item = read_subquery(level, query, add_range(level->whole, entry, "subquery"));
	output = linitial(item->select->outputs);
	level->subqueries = lappend(level->subqueries, item);
	value = add_output(level->whole, item, only_if(item->select->having, output->expr));
	item->select->having = NULL;
	return (Node *) value;
}

static Node *
read_expression(Node *node, void *arg)
{
	if (node == NULL)
		return NULL;
	if (IsA(node, Var))
		return read_var(arg, (Var *) node);
	if (IsA(node, SubLink))
		return read_sublink(arg, (SubLink *) node);
	if (IsA(node, GroupingFunc))
		refuse_query("GROUPING()", "Leave it out.");
	if (IsA(node, Aggref) && ((Aggref *) node)->agglevelsup > 0)
		refuse_query("an outer query's aggregate in a subquery", "Move it out.");
	return expression_tree_mutator(node, read_expression, arg);
}

static List *
read_conditions(Level *level, Node *quals)
{
	List *conditions = NIL;
	ListCell *cell;

	if (!is_andclause(quals))
		return quals != NULL ? list_make1(read_expression(quals, level)) : NIL;
	foreach(cell, ((BoolExpr *) quals)->args)
		conditions = list_concat(conditions, read_conditions(level, lfirst(cell)));
	return conditions;
}

static void
read_functions(Level *level, const RangeTblEntry *entry, From *item)
{
	ListCell *cell;

	item->kind = FROM_FUNCTION;
	item->with_ordinality = entry->funcordinality;
	foreach(cell, entry->functions)
	{
		const RangeTblFunction *function = lfirst(cell);

		if (!IsA(function->funcexpr, FuncExpr) || function->funccolnames != NIL ||
			((FuncExpr *) function->funcexpr)->funcformat != COERCE_EXPLICIT_CALL)
			refuse_query(
				psprintf("\"%s\" in FROM, which is no plain call of a function",
						 entry->eref->aliasname),
				"Call a function that declares its own columns.");
		item->functions =
			lappend(item->functions, read_expression(function->funcexpr, level));
	}
}

static From *
read_item(Level *level, int rti)
{
	const RangeTblEntry *entry = rt_fetch(rti, level->query->rtable);
	int varno = level->offset + rti;
	From *item = palloc(sizeof(From));

	*item =
		(From){.kind = FROM_TABLE, .relids = bms_make_singleton(varno), .varno = varno};
	if (entry->rtekind == RTE_SUBQUERY)
		item = read_subquery(level, entry->subquery, varno);
	else if (entry->rtekind == RTE_FUNCTION)
		read_functions(level, entry, item);
	else if (entry->rtekind != RTE_RELATION)
		refuse_query(
			psprintf("\"%s\" in FROM, which is no table", entry->eref->aliasname),
			"Store its rows in a table.");
	else if (entry->relkind == RELKIND_VIEW)
		item = read_subquery(level, query_of_count(entry->relid), varno);
	else
	{
		refuse_partial_scan(entry);
		if (level->query->querySource == QSRC_ORIGINAL)
			refuse_bucket_table(entry->relid);
	}

	if (item->kind != FROM_SUBQUERY || item->select->having == NULL)
		return item;
	if (item->select->is_per_row)
		refuse_query(
			psprintf("HAVING without GROUP BY in \"%s\"", entry->eref->aliasname),
			"Move the condition to the WHERE of the query around it.");
	item->conditions = list_make1(add_output(level->whole, item, item->select->having));
	item->select->having = NULL;
	return item;
}

static From *read_from(Level *level, Node *tree);

static bool
is_true(Node *condition)
{
	return IsA(condition, Const) && !((Const *) condition)->constisnull &&
		   DatumGetBool(((Const *) condition)->constvalue);
}

static From *
read_outer_join(Level *level, const JoinExpr *join)
{
	Node *kept = join->jointype == JOIN_LEFT ? join->larg : join->rarg;
	Node *other = join->jointype == JOIN_LEFT ? join->rarg : join->larg;
	List *subqueries = level->subqueries;
	From *left;
	From *right;
	List *on;

	if (join->jointype == JOIN_FULL)
		refuse_query("FULL JOIN", "Track each side's LEFT JOIN.");
	level->subqueries = NIL;
	left = read_from(level, kept);
	right = IsA(other, RangeTblRef) ? read_item(level, ((RangeTblRef *) other)->rtindex)
									: read_from(level, other);
	on = read_conditions(level, join->quals);
	if (level->subqueries != NIL)
		refuse_query("a subquery in the ON of an outer join",
					 "Move it into a subquery in FROM.");
	level->subqueries = subqueries;

	if (right->kind == FROM_SUBQUERY && right->select->is_per_row)
	{
		if (join->quals != NULL && !is_true(join->quals))
			refuse_query("a condition on the LEFT JOIN of a subquery without GROUP BY",
						 "Write ON true.");
		on = right->on;
	}
	if (!bms_is_subset(relids_of(list_make2(right->functions, on)),
					   bms_union(left->relids, right->relids)))
		refuse_query("an outer join that refers to a table outside it",
					 "Write that table before it, with JOIN in place of the comma.");
	return make_join(left, right, true, on);
}

/* Lists the items that are inner-joined, and the conditions on them. */
static void
gather_items(Level *level, Node *tree, List **items, List **conditions)
{
	const JoinExpr *join = (const JoinExpr *) tree;
	ListCell *cell;

	check_stack_depth();
	if (IsA(tree, RangeTblRef))
		*items = lappend(*items, read_item(level, ((RangeTblRef *) tree)->rtindex));
	else if (IsA(tree, JoinExpr) && join->jointype != JOIN_INNER)
		*items = lappend(*items, read_outer_join(level, join));
	else
	{
		foreach(cell, IsA(tree, JoinExpr) ? list_make2(join->larg, join->rarg)
										  : castNode(FromExpr, tree)->fromlist)
			gather_items(level, lfirst(cell), items, conditions);
		*conditions = list_concat(
			*conditions,
			read_conditions(level, IsA(tree, JoinExpr) ? join->quals
													   : ((FromExpr *) tree)->quals));
	}
}

/* It joins the level's subqueries too, as far as they have been read. */
static From *
read_from(Level *level, Node *tree)
{
	List *items = NIL;
	List *conditions = NIL;

	gather_items(level, tree, &items, &conditions);
	items = list_concat(items, level->subqueries);
	level->subqueries = NIL;
	return join_items(level->whole, items, conditions);
}

static Select *
read_select(JoinQuery *whole, Query *query, Level *outer)
{
	Level level = {.whole = whole, .query = copyObject(query), .outer = outer};
	Select *select = palloc0(sizeof(Select));
	ListCell *cell;

	check_stack_depth();
	query = level.query;
	query->hasSubLinks = false;
	refuse_clauses(query);
	add_ranges(&level);
	select->is_grouped =
		query->hasAggs || query->groupClause != NIL || query->havingQual != NULL;
	select->outputs = (List *) read_expression((Node *) query->targetList, &level);
	select->having = (Expr *) read_expression(query->havingQual, &level);
	foreach(cell, query->groupClause)
		select->keys = list_append_unique(
			select->keys, get_sortgroupclause_expr(lfirst(cell), select->outputs));
	select->from = read_from(&level, (Node *) query->jointree);
	return select;
}

JoinQuery *
analyze_join_query(Query *query)
{
	JoinQuery *whole = palloc0(sizeof(JoinQuery));

	whole->select = read_select(whole, query, NULL);
	check_expressions(whole, whole->select);
	return whole;
}
