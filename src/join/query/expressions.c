/*
 * expressions.c
 *		Looking into a join query's expressions, making new ones, and printing them.
 */
#include "postgres.h"

#include "catalog/pg_type.h"
#include "nodes/makefuncs.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/optimizer.h"
#include "parser/parse_collate.h"
#include "parser/parsetree.h"
#include "utils/lsyscache.h"
#include "utils/ruleutils.h"
#include "utils/typcache.h"

#include "join/query/query.h"

RangeTblEntry *
entry_for_table(Oid relid)
{
	RangeTblEntry *entry = makeNode(RangeTblEntry);

	entry->rtekind = RTE_RELATION;
	entry->relid = relid;
	entry->eref = makeAlias("", NIL);
	return entry;
}

/* Returns the varno. */
int
add_range(JoinQuery *query, RangeTblEntry *entry, char *alias)
{
	query->rtable = lappend(query->rtable, entry);
	query->aliases = lappend(query->aliases, alias);
	return list_length(query->rtable);
}

List *
deparse_context_of(const JoinQuery *query)
{
	PlannedStmt statement = {.type = T_PlannedStmt, .rtable = query->rtable};

	return deparse_context_for_plan_tree(&statement, query->aliases);
}

/*
 * It reads back the same, for every cast is spelled out.  But a COLLATE clause overrules other
 * collations and a column does not, which can show where one has taken the other's place.
 */
char *
expression_sql(const JoinQuery *query, const void *expression)
{
	Node *read_back = copyObject((Node *) expression);

	assign_expr_collations(make_parsestate(NULL), read_back);
	if (!equal(read_back, expression))
		refuse_query("a COLLATE clause that meets another collation further out",
					 "Put COLLATE on an operand of the expression where the two meet.");
	return deparse_expression(read_back, deparse_context_of(query), true, true);
}

Relids
relids_of(const void *expression)
{
	Relids relids = NULL;
	ListCell *cell;

	foreach(cell, pull_var_clause((Node *) expression, PVC_RECURSE_AGGREGATES))
		relids = bms_add_member(relids, lfirst_node(Var, cell)->varno);
	return relids;
}

/* Does it read some of these relations, and no other? */
bool
reads_only(const void *expression, Relids relids)
{
	Relids read = relids_of(expression);

	return read != NULL && bms_is_subset(read, relids);
}

/* Is it an "=" that an index could serve, between the one set of relations and the other? */
bool
equates(Node *condition, Relids one, Relids other, Expr **of_one, Expr **of_other)
{
	const OpExpr *test = (const OpExpr *) condition;

	if (!is_opclause(test) || list_length(test->args) != 2 ||
		!op_mergejoinable(test->opno, exprType(linitial(test->args))))
		return false;
	for (int side = 0; side < 2; side++)
	{
		*of_one = list_nth(test->args, side);
		*of_other = list_nth(test->args, 1 - side);
		if (reads_only(*of_one, one) && reads_only(*of_other, other))
			return true;
	}
	return false;
}

/* Can one value of the outer side match only one group of the inner side? */
bool
matches_one_group(const OpExpr *test, Expr *inner)
{
	Oid collation = exprCollation((Node *) inner);
	const TypeCacheEntry *type =
		lookup_type_cache(exprType((Node *) inner), TYPECACHE_BTREE_OPFAMILY);

	return op_in_opfamily(test->opno, type->btree_opf) &&
		   (collation == test->inputcollid ||
			(get_collation_isdeterministic(collation) &&
			 get_collation_isdeterministic(test->inputcollid)));
}

/* The value, or null unless the condition holds.  There need be no condition. */
Expr *
only_if(Expr *condition, Expr *value)
{
	Node *node = (Node *) value;
	Oid type = getBaseType(exprType(node));
	CaseWhen *when;
	CaseExpr *result;

	if (condition == NULL)
		return value;
	when = makeNode(CaseWhen);
	when->expr = condition;
	when->result = value;
	result = makeNode(CaseExpr);
	result->casetype = type;
	result->casecollid = exprCollation(node);
	result->args = list_make1(when);
	result->defresult = (Expr *) makeNullConst(type, -1, get_typcollation(type));
	return (Expr *) result;
}

Expr *
is_not_null(Expr *value)
{
	NullTest *test = makeNode(NullTest);

	test->arg = value;
	test->nulltesttype = IS_NOT_NULL;
	return (Expr *) test;
}

/* Gives a subquery a column that the user did not ask for, and returns that. */
Expr *
add_output(JoinQuery *query, const From *subquery, Expr *value)
{
	Alias *names = rt_fetch(subquery->varno, query->rtable)->eref;
	Select *select = subquery->select;
	TargetEntry *output = makeTargetEntry(
		value, (AttrNumber) (list_length(select->outputs) + 1), NULL, true);
	Var *column = makeVarFromTargetEntry(subquery->varno, output);

	select->outputs = lappend(select->outputs, output);
	while (list_length(names->colnames) < output->resno)
		names->colnames = lappend(names->colnames, makeString("value"));
	query->columns_read = lappend(query->columns_read, column);
	return (Expr *) column;
}
