/*
 * from.c
 *		A query's FROM: one table, and the functions that make many rows of each of its.
 *
 * In an analysed query the table is the first relation, and the functions follow in the
 * order of FROM.  So each reads only relations before it.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "nodes/makefuncs.h"
#include "nodes/nodeFuncs.h"
#include "nodes/plannodes.h"
#include "optimizer/optimizer.h"
#include "parser/parsetree.h"
#include "utils/ruleutils.h"

#include "track/query/query.h"

/* What FROM has, numbered as in the user's query */
typedef struct FromItems
{
	Query *query;
	int source; /* its range table index, or 0 */
	List *function_indexes;
	List *expansions;
	List *conditions; /* of inner joins */
} FromItems;

static void
refuse_join(void)
{
	refuse_query("a join", ONE_TABLE_ONLY);
}

void
refuse_partial_scan(const RangeTblEntry *table)
{
	if (table->tablesample != NULL)
		refuse_query("TABLESAMPLE", "Leave it out.");
	if (!table->inh && table->relkind == RELKIND_PARTITIONED_TABLE)
		refuse_query("ONLY on a partitioned table", "Leave it out.");
}

static void
add_table(FromItems *items, int rti, const RangeTblEntry *rte)
{
	if (items->source != 0)
		refuse_join();
	refuse_partial_scan(rte);
	items->source = rti;
}

static void
add_function(FromItems *items, int rti, const RangeTblEntry *rte)
{
	Expansion *expansion = palloc(sizeof(Expansion));

	*expansion = (Expansion){rte->functions, rte->eref->colnames, rte->funcordinality};
	items->expansions = lappend(items->expansions, expansion);
	items->function_indexes = lappend_int(items->function_indexes, rti);
}

static void
add_item(FromItems *items, Node *item)
{
	JoinExpr *join = (JoinExpr *) item;

	if (IsA(item, RangeTblRef))
	{
		int rti = ((RangeTblRef *) item)->rtindex;
		RangeTblEntry *rte = rt_fetch(rti, items->query->rtable);

		if (rte->rtekind == RTE_RELATION)
			add_table(items, rti, rte);
		else if (rte->rtekind == RTE_FUNCTION)
			add_function(items, rti, rte);
		else
			refuse_query(rte->rtekind == RTE_SUBQUERY ? "a subquery"
													  : "a FROM item that is no table",
						 "Select from the table itself.");
		return;
	}

	check_stack_depth();
	add_item(items, castNode(JoinExpr, item)->larg);
	add_item(items, join->rarg);
	if (join->usingClause != NIL || join->isNatural || join->alias != NULL)
		refuse_query("USING, NATURAL or an alias on a join to a function",
					 "Write the condition with ON, and name each side.");
	if (join->jointype == JOIN_INNER)
		items->conditions =
			list_concat(items->conditions, make_ands_implicit((Expr *) join->quals));
	else if (join->jointype == JOIN_LEFT && IsA(join->rarg, RangeTblRef) &&
			 ((RangeTblRef *) join->rarg)->rtindex != items->source)
	{
		((Expansion *) llast(items->expansions))->is_outer = true;
		((Expansion *) llast(items->expansions))->condition = (Expr *) join->quals;
	}
	else
		refuse_query("an outer join that keeps a function's rows",
					 "Put the table first, and LEFT JOIN each function to it.");
}

static FromItems
items_of(Query *query)
{
	FromItems items = {query};
	ListCell *cell;

	if (query->jointree->fromlist == NIL)
		refuse_query("no table", "Add a FROM clause.");
	foreach(cell, query->jointree->fromlist)
		add_item(&items, lfirst(cell));
	if (items.source == 0)
		refuse_query("a FROM item that is no table", "Select from the table itself.");
	return items;
}

static bool
renumber_relations(Node *node, void *arg)
{
	const FromItems *items = arg;
	Var *column = (Var *) node;
	int varno = SOURCE_VARNO;
	ListCell *cell;

	if (node == NULL)
		return false;
	if (!IsA(node, Var))
		return expression_tree_walker(node, renumber_relations, arg);

	foreach(cell, items->function_indexes)
		if (lfirst_int(cell) == column->varno)
			varno = FIRST_EXPANSION_VARNO + foreach_current_index(cell);
	if (column->varno != items->source &&
		(varno == SOURCE_VARNO || column->varattno == InvalidAttrNumber))
		refuse_query("the whole row of a function", "Name the function's columns.");
	column->varno = varno;
	column->varnosyn = varno;
	return false;
}

static Node *
renumbered(FromItems *items, const void *part)
{
	Node *copy = copyObject(over_input(items->query, part));

	(void) renumber_relations(copy, items);
	return copy;
}

/* Copies the query's clauses.  The conditions of its inner joins become part of WHERE. */
TrackedQuery
read_clauses(Query *query)
{
	FromItems items = items_of(query);
	Expr *where = (Expr *) query->jointree->quals;
	ListCell *cell;

	if (items.conditions != NIL)
		where = make_ands_explicit(
			list_concat(items.conditions, make_ands_implicit(where)));
	foreach(cell, items.expansions)
	{
		Expansion *expansion = lfirst(cell);

		expansion->functions = (List *) renumbered(&items, expansion->functions);
		expansion->condition = (Expr *) renumbered(&items, expansion->condition);
	}
	return (TrackedQuery){.source = rt_fetch(items.source, query->rtable)->relid,
						  .expansions = items.expansions,
						  .where = (Expr *) renumbered(&items, where),
						  .targets = (List *) renumbered(&items, query->targetList),
						  .having = (Expr *) renumbered(&items, query->havingQual)};
}

/* The range table index of the only table */
int
find_source(Query *query)
{
	return items_of(query).source;
}

/* The calls in FROM, and the conditions of its outer joins */
List *
expansion_expressions(List *expansions)
{
	List *expressions = NIL;
	ListCell *cell;
	ListCell *function;

	foreach(cell, expansions)
	{
		const Expansion *expansion = lfirst(cell);

		foreach(function, expansion->functions)
			expressions =
				lappend(expressions, lfirst_node(RangeTblFunction, function)->funcexpr);
		expressions = lappend(expressions, expansion->condition);
	}
	return expressions;
}

/* Returns how many of the item's columns are not the table's. */
static int
forget_table_columns(Query *query, Node *item)
{
	JoinExpr *join = (JoinExpr *) item;
	RangeTblEntry *rte =
		rt_fetch(IsA(item, JoinExpr) ? join->rtindex : ((RangeTblRef *) item)->rtindex,
				 query->rtable);

	if (rte->rtekind == RTE_RELATION)
		rte->eref->colnames = NIL;
	else if (rte->rtekind == RTE_JOIN)
	{
		int left = forget_table_columns(query, join->larg);
		int right = forget_table_columns(query, join->rarg);

		rte->joinleftcols = rte->joinrightcols = NIL;
		for (int i = 1; i <= left; i++)
			rte->joinleftcols = lappend_int(rte->joinleftcols, i);
		for (int i = 1; i <= right; i++)
			rte->joinrightcols = lappend_int(rte->joinrightcols, i);
		rte->joinaliasvars = list_truncate(rte->joinaliasvars, left + right);
		rte->eref->colnames = list_truncate(rte->eref->colnames, left + right);
	}
	return list_length(rte->eref->colnames);
}

/*
 * Puts another table in the query, which is then fit only to be printed.  The deparser
 * finds a join's columns by their old numbers, so the table's are passed off as new.
 */
void
replace_source(Query *query, Oid table)
{
	RangeTblEntry *source = rt_fetch(find_source(query), query->rtable);
	ListCell *cell;

	source->relid = table;
	source->inh = true;
	source->alias = makeAlias("sc_source", NIL);
	foreach(cell, query->jointree->fromlist)
		(void) forget_table_columns(query, lfirst(cell));
}

List *
deparse_context_of_query(const TrackedQuery *query)
{
	PlannedStmt *statement = makeNode(PlannedStmt);
	RangeTblEntry *rte = makeNode(RangeTblEntry);
	List *names = list_make1("t");
	ListCell *cell;

	rte->rtekind = RTE_RELATION;
	rte->relid = query->source;
	rte->eref = makeAlias("t", NIL);
	statement->rtable = list_make1(rte);
	foreach(cell, query->expansions)
	{
		names = lappend(names, psprintf("f%d", list_length(names)));
		rte = makeNode(RangeTblEntry);
		rte->rtekind = RTE_FUNCTION;
		rte->eref = makeAlias(llast(names), ((Expansion *) lfirst(cell))->names);
		statement->rtable = lappend(statement->rtable, rte);
	}
	return deparse_context_for_plan_tree(statement, names);
}

/*
 * An expression of an analysed query, as text.  If exact, it shows implicit casts, and
 * which relation each column is of.
 */
char *
expression_text(const TrackedQuery *query, const void *expression, bool exact)
{
	return deparse_expression((Node *) expression, deparse_context_of_query(query),
							  exact && query->expansions != NIL, exact);
}

/* Text that two queries share if their functions make the same rows, under the same names */
char *
expansions_text(const TrackedQuery *query)
{
	StringInfoData text;
	ListCell *cell;

	initStringInfo(&text);
	foreach(cell, query->expansions)
	{
		Expansion *expansion = lfirst(cell);
		List *expressions = expansion_expressions(list_make1(expansion));

		appendStringInfo(&text, "%d %d %s %s;", expansion->is_outer,
						 expansion->has_ordinality, nodeToString(expansion->names),
						 expression_text(query, expressions, true));
	}
	return text.data;
}
