/*
 * request.c
 *		Turning the arguments of sc_create_index into the parts of an index.
 *
 * The user's text goes to the parser and no further.  The index is made from the
 * view's own expressions, which is also what lets the planner match it to a query.
 */
#include "postgres.h"

#include "access/relation.h"
#include "catalog/dependency.h"
#include "catalog/namespace.h"
#include "catalog/pg_am.h"
#include "commands/defrem.h"
#include "nodes/makefuncs.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/optimizer.h"
#include "parser/parse_collate.h"
#include "parser/parse_expr.h"
#include "parser/parse_relation.h"
#include "parser/parse_target.h"
#include "parser/parser.h"
#include "rewrite/rewriteManip.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"
#include "utils/varlena.h"

#include "index/index.h"
#include "support/role.h"
#include "table/kind.h"
#include "table/privileges.h"
#include "table/storage.h"
#include "table/totals_index.h"

#define BEFORE_COLUMNS "CREATE INDEX ON counter ("

/* Opens a counter that the caller may give an index on totals. */
CounterTable *
open_to_index(Oid view, LOCKMODE lockmode)
{
	CounterTable *root;

	check_owner(view);
	root = counter_open(view, lockmode);
	check_owner(root->relid);
	refuse_distributed(root, "an index on totals");

	/* Its keys would never settle. */
	if (!kind_can_be_indexed(root->kind))
		ereport(ERROR, errcode(ERRCODE_WRONG_OBJECT_TYPE),
				errmsg("cannot index %s counter \"%s\"", root->kind->name,
					   get_rel_name(view)),
				errdetail("It keeps each key in several rows."));
	return root;
}

static int
hint_at_columns(void)
{
	return errhint("List columns of the counter, or expressions in parentheses, as in "
				   "'community_id, (up - down) DESC'.");
}

/* Makes an error's position point into the column list. */
static void
locate_error_in_columns(void *columns)
{
	int position = geterrposition() - (int) strlen(BEFORE_COLUMNS);

	errposition(0);
	if (position > 0)
	{
		internalerrposition(position);
		internalerrquery(columns);
	}
	if (geterrcode() == ERRCODE_SYNTAX_ERROR)
		hint_at_columns();
	errcontext("the column list of sc_create_index");
}

static void
refuse_columns(const char *what)
{
	ereport(ERROR, errcode(ERRCODE_SYNTAX_ERROR),
			errmsg("the column list of an index on totals cannot have %s", what),
			hint_at_columns());
}

/*
 * Gives an expression Vars of the view, as CREATE INDEX would of a table.  Its text may be
 * the owner's, as in sc_shard, and parsing a constant runs the checks of its domains.
 */
static void
analyze_expression(ParseState *parser, IndexElem *column, Oid owner)
{
	SavedRole saved;

	column->indexcolname = FigureIndexColname(column->expr);
	become_owner(owner, false, &saved);
	column->expr = transformExpr(parser, column->expr, EXPR_KIND_INDEX_EXPRESSION);
	restore_role(&saved);
	assign_expr_collations(parser, column->expr);
}

static void
analyze_name(Relation view, IndexElem *column)
{
	AttrNumber attnum = get_attnum(RelationGetRelid(view), column->name);
	Form_pg_attribute attribute;

	if (attnum <= 0)
		ereport(ERROR, errcode(ERRCODE_UNDEFINED_COLUMN),
				errmsg("column \"%s\" of counter \"%s\" does not exist", column->name,
					   RelationGetRelationName(view)));
	attribute = TupleDescAttr(RelationGetDescr(view), attnum - 1);
	column->expr = (Node *) makeVar(1, attnum, attribute->atttypid,
									attribute->atttypmod, attribute->attcollation, 0);
	column->indexcolname = column->name;
	column->name = NULL;
}

/* Returns IndexElems that have only an order, and an expression over the view. */
static List *
parse_columns(const CounterTable *root, const char *columns)
{
	ErrorContextCallback context = {error_context_stack, locate_error_in_columns,
									unconstify(char *, columns)};
	/* The new line keeps a comment from hiding the parenthesis. */
	char *statement = psprintf(BEFORE_COLUMNS "%s\n)", columns);
	Relation view = relation_open(root->view, NoLock);
	ParseState *parser = make_parsestate(NULL);
	List *statements;
	IndexStmt *parsed;
	ListCell *cell;

	parser->p_sourcetext = statement;
	addNSItemToQuery(
		parser,
		addRangeTableEntryForRelation(parser, view, AccessShareLock, NULL, false, true),
		false, true, true);
	error_context_stack = &context;
	statements = raw_parser(statement, RAW_PARSE_DEFAULT);
	error_context_stack = context.previous;

	parsed = castNode(IndexStmt, linitial_node(RawStmt, statements)->stmt);
	if (list_length(statements) > 1 || parsed->indexIncludingParams != NIL ||
		parsed->options != NIL || parsed->whereClause != NULL)
		refuse_columns("other clauses or statements");
	foreach(cell, parsed->indexParams)
	{
		IndexElem *column = lfirst(cell);

		if (column->collation != NIL || column->opclass != NIL ||
			(column->expr != NULL && IsA(column->expr, CollateClause)))
			refuse_columns("a collation or an operator class");
		if (column->name != NULL)
			analyze_name(view, column);
		else
		{
			error_context_stack = &context;
			analyze_expression(parser, column, root->owner);
			error_context_stack = context.previous;
		}
	}
	free_parsestate(parser);
	relation_close(view, NoLock);
	return parsed->indexParams;
}

/* An expression of the view, as one of an index on its bucket table */
Node *
over_bucket_table(const Query *view, Node *expression)
{
	expression = copyObject(expression);
	ChangeVarNodes(expression,
				   linitial_node(RangeTblRef, view->jointree->fromlist)->rtindex, 1, 0);
	return expression;
}

/* Puts the view's own expressions in place of its columns. */
static Node *
expand_columns(Node *node, void *view)
{
	if (node == NULL)
		return NULL;
	if (!IsA(node, Var))
		return expression_tree_mutator(node, expand_columns, view);
	if (((Var *) node)->varattno <= 0)
		refuse_columns("a whole row");
	return over_bucket_table(view, (Node *) list_nth_node(TargetEntry,
														  ((Query *) view)->targetList,
														  ((Var *) node)->varattno - 1)
									   ->expr);
}

static void
refuse_column(const CounterTable *root, const IndexElem *column, int code,
			  const char *why)
{
	ereport(ERROR, errcode(code),
			IsA(column->expr, Var)
				? errmsg("cannot index column \"%s\" of counter \"%s\"",
						 column->indexcolname, get_rel_name(root->view))
				: errmsg("cannot index an expression of counter \"%s\"",
						 get_rel_name(root->view)),
			errdetail_internal("%s", why));
}

/* Puts some column in place of each subquery, which is how a view looks a min or max up. */
static Node *
as_if_stored(Node *node, void *unused)
{
	if (node != NULL && IsA(node, SubLink))
		return (Node *) makeVar(1, 1, exprType(node), -1, exprCollation(node), 0);
	return expression_tree_mutator(node, as_if_stored, NULL);
}

/* As CREATE INDEX judges it.  Planning runs functions on constants. */
static bool
is_immutable(const CounterTable *root, Node *expression)
{
	SavedRole saved;
	bool is_mutable;

	become_owner(root->owner, true, &saved);
	is_mutable =
		contain_mutable_functions((Node *) expression_planner((Expr *) expression));
	restore_role(&saved);
	return !is_mutable;
}

/* A dump leaves out indexes on the extension's own tables, and so cannot order them. */
static bool
can_be_restored(const CounterTable *root, Node *expression)
{
	return !OidIsValid(getExtensionOfObject(RelationRelationId, root->relid)) ||
		   !calls_users_code(expression, NULL);
}

/* Makes its expression one over the bucket table. */
static void
resolve_column(IndexRequest *request, const CounterTable *root, Query *view,
			   IndexElem *column)
{
	Node *value = expand_columns(column->expr, view);

	if (view->hasAggs)
		refuse_column(root, column, ERRCODE_FEATURE_NOT_SUPPORTED,
					  "Without GROUP BY, the counter has only one row.");
	if (!OidIsValid(GetDefaultOpClass(exprType(value), BTREE_AM_OID)))
		refuse_column(
			root, column, ERRCODE_UNDEFINED_OBJECT,
			psprintf("Type %s has no order.", format_type_be(exprType(value))));
	if (!is_immutable(root, as_if_stored(value, NULL)))
		refuse_column(root, column, ERRCODE_INVALID_OBJECT_DEFINITION,
					  "It calls a function that is not marked IMMUTABLE.");
	if (!can_be_restored(root, value))
		refuse_column(
			root, column, ERRCODE_FEATURE_NOT_SUPPORTED,
			"An index on named counters can call only PostgreSQL's built-in functions.");

	request->needs_bounds |= checkExprHasSubLink(value);
	while (IsA(value, RelabelType))
		value = (Node *) ((RelabelType *) value)->arg;
	column->expr = value;
}

static char *
resolve_name(const CounterTable *root, text *name)
{
	RangeVar *wanted = makeRangeVarFromNameList(textToQualifiedNameList(name));
	char *schema = get_namespace_name(get_rel_namespace(root->relid));

	if (wanted->catalogname != NULL ||
		(wanted->schemaname != NULL && strcmp(wanted->schemaname, schema) != 0))
		ereport(ERROR, errcode(ERRCODE_INVALID_NAME),
				errmsg("an index on counter \"%s\" must be in schema \"%s\"",
					   get_rel_name(root->view), schema));
	if (OidIsValid(get_relname_relid(wanted->relname, get_rel_namespace(root->relid))))
		ereport(ERROR, errcode(ERRCODE_DUPLICATE_TABLE),
				errmsg("relation \"%s\" already exists", wanted->relname));
	return wanted->relname;
}

/* The name may be NULL.  The result is in the current memory context. */
IndexRequest *
make_index_request(const CounterTable *root, const char *columns, text *name)
{
	IndexRequest *request = palloc0(sizeof(IndexRequest));
	Query *view = query_of_view(root->view);
	List *listed = NIL;
	StringInfoData label;
	ListCell *cell;

	request->view = root->view;
	request->columns = parse_columns(root, columns);
	initStringInfo(&label);
	foreach(cell, request->columns)
	{
		IndexElem *column = lfirst(cell);

		if (IsA(column->expr, Var) && list_member(listed, column->expr))
			ereport(ERROR, errcode(ERRCODE_DUPLICATE_COLUMN),
					errmsg("column \"%s\" is listed twice", column->indexcolname));
		listed = lappend(listed, column->expr);
		appendStringInfo(&label, "%s%s", label.len > 0 ? "_" : "",
						 column->indexcolname != NULL ? column->indexcolname : "expr");
		resolve_column(request, root, view, column);
	}

	/* Emptied groups would otherwise gather at one end of the index. */
	foreach(cell, make_ands_implicit((Expr *) view->jointree->quals))
		if (is_stored_value(lfirst(cell)))
			request->shown =
				lappend(request->shown, over_bucket_table(view, lfirst(cell)));

	request->label = label.data;
	request->name =
		name != NULL ? resolve_name(root, name)
					 : ChooseRelationName(get_rel_name(root->view), request->label,
										  "idx", get_rel_namespace(root->relid), false);
	if (strncmp(request->name, UNFINISHED, strlen(UNFINISHED)) == 0)
		ereport(ERROR, errcode(ERRCODE_RESERVED_NAME),
				errmsg("index name \"%s\" is reserved", request->name),
				errdetail("Names that start with \"%s\" are for builds under way.",
						  UNFINISHED));
	return request;
}
