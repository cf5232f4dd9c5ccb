/*
 * column_list.c
 *		Writing an index on totals out as sc_create_index would take it.
 *
 * That is how an index gets from one table to another, whose columns may differ: through
 * sc_retrack, sc_unshard, or a dump of named counters.
 */
#include "postgres.h"

#include "access/genam.h"
#include "nodes/makefuncs.h"
#include "nodes/nodeFuncs.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"
#include "utils/ruleutils.h"

#include "index/index.h"
#include "support/pinning.h"
#include "table/totals_index.h"

typedef struct Unexpansion
{
	List *targets; /* the view's, over the bucket table */
	bool has_failed;
} Unexpansion;

/* An index stores a column without these. */
static Node *
without_labels(Node *value)
{
	if (IsA(value, RelabelType))
		return without_labels((Node *) ((RelabelType *) value)->arg);
	if (IsA(value, CollateExpr))
		return without_labels((Node *) ((CollateExpr *) value)->arg);
	return value;
}

/* The column of the view that is this expression, or NULL */
static Node *
shown_as(const Unexpansion *of, Node *expression, bool ignore_labels)
{
	ListCell *cell;

	foreach(cell, of->targets)
	{
		TargetEntry *target = lfirst(cell);
		Node *value = (Node *) target->expr;

		if (!target->resjunk &&
			(ignore_labels ? equal(without_labels(value), without_labels(expression))
						   : equal(value, expression)))
			return (Node *) makeVarFromTargetEntry(1, target);
	}
	return NULL;
}

/* The deparser takes some arguments for constants without looking, so those stay. */
static Node *
over_view(Node *node, void *arg)
{
	Unexpansion *of = arg;
	Node *column;

	if (node == NULL || IsA(node, Const))
		return node;
	if ((column = shown_as(of, node, false)) != NULL ||
		(IsA(node, Var) && (column = shown_as(of, node, true)) != NULL))
		return column;
	of->has_failed |= IsA(node, Var);
	return expression_tree_mutator(node, over_view, arg);
}

/* NULL if the view does not show all that it reads */
static const char *
column_sql(Oid view, List *targets, Node *expression)
{
	Unexpansion of = {targets};
	Node *column = shown_as(&of, expression, true);

	if (column != NULL)
		return quote_identifier(get_attname(view, ((Var *) column)->varattno, false));
	column = over_view(expression, &of);
	if (of.has_failed)
		return NULL;
	return psprintf("(%s)", deparse_expression(
								column, deparse_context_for(get_rel_name(view), view),
								false, false));
}

/* Leaves out any column that cannot be said in the view's terms. */
char *
index_column_list(const CounterTable *root, Oid index_oid)
{
	Relation index = index_open(index_oid, AccessShareLock);
	const Query *view = query_of_view(root->view);
	List *targets = (List *) over_bucket_table(view, (Node *) view->targetList);
	int guc_level = pin_session_settings();
	StringInfoData columns;
	ListCell *cell;

	initStringInfo(&columns);
	foreach(cell, totals_index_columns(index))
	{
		const char *sql = column_sql(root->view, targets, lfirst(cell));
		int16 option = index->rd_indoption[foreach_current_index(cell)];

		if (sql != NULL)
			appendStringInfo(&columns, "%s%s %s NULLS %s", columns.len > 0 ? ", " : "",
							 sql, option & INDOPTION_DESC ? "DESC" : "ASC",
							 option & INDOPTION_NULLS_FIRST ? "FIRST" : "LAST");
	}
	AtEOXact_GUC(false, guc_level);
	index_close(index, AccessShareLock);
	return columns.data;
}
