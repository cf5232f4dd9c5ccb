/*
 * request.c
 *		Turning the arguments of sc_create_index into the parts of an index.
 *
 * The user's text goes to the parser and no further.  The index is made from the
 * view's own expressions, which is also what lets the planner match it to a query.
 */
#include "postgres.h"

#include "access/genam.h"
#include "catalog/namespace.h"
#include "catalog/pg_am.h"
#include "commands/defrem.h"
#include "nodes/makefuncs.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/optimizer.h"
#include "parser/parser.h"
#include "rewrite/rewriteManip.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"
#include "utils/varlena.h"

#include "index/index.h"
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
	return errhint(
		"List columns of the counter, each with ASC or DESC and NULLS FIRST or "
		"LAST, as in 'community_id, score DESC'.");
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

/* Returns IndexElems that have only a name and an order. */
static List *
parse_columns(const char *columns)
{
	ErrorContextCallback context = {error_context_stack, locate_error_in_columns,
									unconstify(char *, columns)};
	List *statements;
	IndexStmt *parsed;
	ListCell *cell;

	/* The new line keeps a comment from hiding the parenthesis. */
	error_context_stack = &context;
	statements =
		raw_parser(psprintf(BEFORE_COLUMNS "%s\n)", columns), RAW_PARSE_DEFAULT);
	error_context_stack = context.previous;

	parsed = castNode(IndexStmt, linitial_node(RawStmt, statements)->stmt);
	if (list_length(statements) > 1 || parsed->indexIncludingParams != NIL ||
		parsed->options != NIL || parsed->whereClause != NULL)
		refuse_columns("other clauses or statements");
	foreach(cell, parsed->indexParams)
	{
		const IndexElem *column = lfirst(cell);

		if (column->name == NULL)
			refuse_columns("an expression");
		if (column->collation != NIL || column->opclass != NIL)
			refuse_columns("a collation or an operator class");
	}
	return parsed->indexParams;
}

/* An expression of the view, as one of an index on its bucket table */
static Node *
over_bucket_table(const Query *view, Node *expression)
{
	expression = copyObject(expression);
	ChangeVarNodes(expression,
				   linitial_node(RangeTblRef, view->jointree->fromlist)->rtindex, 1, 0);
	return expression;
}

static void
resolve_column(const CounterTable *root, const Query *view, IndexElem *column)
{
	AttrNumber attnum = get_attnum(root->view, column->name);
	Node *value;

	if (attnum <= 0)
		ereport(ERROR, errcode(ERRCODE_UNDEFINED_COLUMN),
				errmsg("column \"%s\" of counter \"%s\" does not exist", column->name,
					   get_rel_name(root->view)));
	value = (Node *) list_nth_node(TargetEntry, view->targetList, attnum - 1)->expr;
	if (!is_stored_value(value))
		ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
				errmsg("cannot index column \"%s\" of counter \"%s\"", column->name,
					   get_rel_name(root->view)),
				errdetail("It is worked out when the counter is read."));
	if (!OidIsValid(GetDefaultOpClass(exprType(value), BTREE_AM_OID)))
		ereport(ERROR, errcode(ERRCODE_UNDEFINED_OBJECT),
				errmsg("cannot index column \"%s\" of counter \"%s\"", column->name,
					   get_rel_name(root->view)),
				errdetail("Type %s has no order.", format_type_be(exprType(value))));

	while (IsA(value, RelabelType))
		value = (Node *) ((RelabelType *) value)->arg;
	column->expr = over_bucket_table(view, value);
	column->indexcolname = column->name;
	column->name = NULL;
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
	List *names = NIL;
	StringInfoData label;
	ListCell *cell;

	request->view = root->view;
	request->columns = parse_columns(columns);
	initStringInfo(&label);
	foreach(cell, request->columns)
	{
		IndexElem *column = lfirst(cell);

		if (list_member(names, makeString(column->name)))
			ereport(ERROR, errcode(ERRCODE_DUPLICATE_COLUMN),
					errmsg("column \"%s\" is listed twice", column->name));
		names = lappend(names, makeString(column->name));
		appendStringInfo(&label, "%s%s", label.len > 0 ? "_" : "", column->name);
		resolve_column(root, view, column);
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

static Node *
comparable(Node *value)
{
	value = eval_const_expressions(NULL, value);
	while (IsA(value, RelabelType))
		value = (Node *) ((RelabelType *) value)->arg;
	return value;
}

/* The column of the view that an index holds as a table's column, or else as an expression */
static const char *
column_shown_as(const CounterTable *root, AttrNumber attnum, Node *expression)
{
	const Query *view = query_of_view(root->view);
	ListCell *cell;

	foreach(cell, view->targetList)
	{
		const TargetEntry *target = lfirst(cell);
		Node *value = (Node *) target->expr;

		if (target->resjunk || !is_stored_value(value))
			continue;
		value = comparable(over_bucket_table(view, value));
		if (expression != NULL ? equal(value, comparable(expression))
							   : IsA(value, Var) && ((Var *) value)->varattno == attnum)
			return get_attname(root->view, target->resno, false);
	}
	return NULL;
}

/* As sc_create_index takes them, leaving out any that the view does not show */
char *
index_column_list(const CounterTable *root, Oid index_oid)
{
	Relation index = index_open(index_oid, AccessShareLock);
	List *expressions = RelationGetIndexExpressions(index);
	int expressions_read = 0;
	StringInfoData columns;

	initStringInfo(&columns);
	for (int i = 0; i < index->rd_index->indnkeyatts; i++)
	{
		AttrNumber attnum = index->rd_index->indkey.values[i];
		const char *name = column_shown_as(
			root, attnum,
			attnum == 0 ? list_nth(expressions, expressions_read++) : NULL);

		if (name != NULL)
			appendStringInfo(&columns, "%s%s %s NULLS %s", columns.len > 0 ? ", " : "",
							 quote_identifier(name),
							 index->rd_indoption[i] & INDOPTION_DESC ? "DESC" : "ASC",
							 index->rd_indoption[i] & INDOPTION_NULLS_FIRST ? "FIRST"
																			: "LAST");
	}
	index_close(index, AccessShareLock);
	return columns.data;
}
