/*
 * parse.c
 *		Reading a query's text.
 */
#include "postgres.h"

#include "parser/analyze.h"
#include "parser/parser.h"

#include "track/query/query.h"

void
refuse_query(const char *what, const char *remedy)
{
	ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
			errmsg("cannot track a query with %s", what), errhint("%s", remedy));
}

/* Makes an error's position point into the query, not into the CALL. */
static void
locate_error_in_query(void *text)
{
	int position = geterrposition();

	if (position > 0)
	{
		errposition(0);
		internalerrposition(position);
		internalerrquery(text);
	}
}

/* Names resolve through the caller's search_path, this once. */
Query *
parse_query(char *text)
{
	return parse_adjusted_query(text, NULL);
}

/* The function, if given, may change the statement before it is analysed. */
Query *
parse_adjusted_query(char *text, void (*adjust)(SelectStmt *select))
{
	ErrorContextCallback context = {error_context_stack, locate_error_in_query, text};
	List *statements;
	SelectStmt *select;
	Query *query;

	error_context_stack = &context;
	statements = raw_parser(text, RAW_PARSE_DEFAULT);
	if (list_length(statements) != 1)
		refuse_query(statements == NIL ? "no statement" : "more than one statement",
					 "Give one SELECT.");
	select = (SelectStmt *) linitial_node(RawStmt, statements)->stmt;
	if (!IsA(select, SelectStmt) || select->intoClause != NULL)
		refuse_query("a statement other than SELECT", "Give one SELECT.");
	if (adjust != NULL)
		adjust(select);
	query = parse_analyze_fixedparams(linitial(statements), text, NULL, 0, NULL);
	error_context_stack = context.previous;
	if (query->commandType != CMD_SELECT)
		refuse_query("INTO", "Leave it out.");
	return query;
}
