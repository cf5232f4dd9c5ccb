/*
 * query.h
 *		A query over several tables, as a tree of joins and groupings.
 *
 * All its levels share one range table, so a Var means the same wherever it stands.
 */
#ifndef SC_JOIN_QUERY_H
#define SC_JOIN_QUERY_H

#include "nodes/pathnodes.h"

#include "track/query/query.h"

typedef enum FromKind
{
	FROM_TABLE,
	FROM_SUBQUERY,
	FROM_FUNCTION, /* only ever the right side of a join */
	FROM_JOIN
} FromKind;

typedef struct From
{
	FromKind kind;
	Relids relids;
	List *conditions; /* on its rows */

	int varno; /* unless it is a join */
	struct Select *select;
	List *functions; /* FuncExprs */
	bool with_ordinality;

	struct From *left;
	struct From *right;
	bool keeps_left; /* it is a LEFT JOIN */
	List *on;		 /* of that, or of the one that a subquery for each row will be */
} From;

typedef struct Select
{
	From *from;
	List *keys;
	List
		*outputs; /* TargetEntries; the query's own come first, and the rest are junk */
	Expr *having;
	bool is_grouped;

	/* It has aggregates but no GROUP BY, and so one row for each row around it. */
	bool is_per_row;
} Select;

typedef struct JoinQuery
{
	List *rtable;
	List *aliases;
	List *columns_read; /* Vars */
	Select *select;
} JoinQuery;

/* What the view of a stage names */
typedef struct StageCall
{
	Oid query;	  /* the view with the count's query; in a hidden stage, the next */
	Oid changes;  /* the view that works out this stage's deltas */
	List *inputs; /* the views of the parts that it reads; none if it is suspended */

	/* For each key, and then each input: the input's key that equals it, from 1, or else 0 */
	List *shared_keys;
} StageCall;

/* counts.c */
extern bool read_stage_call(Oid view, StageCall *call);
extern Query *query_of_count(Oid view);

/* expressions.c */
extern RangeTblEntry *entry_for_table(Oid relid);
extern int add_range(JoinQuery *query, RangeTblEntry *entry, char *alias);
extern List *deparse_context_of(const JoinQuery *query);
extern char *expression_sql(const JoinQuery *query, const void *expression);
extern Relids relids_of(const void *expression);
extern bool reads_only(const void *expression, Relids relids);
extern bool equates(Node *condition, Relids one, Relids other, Expr **of_one,
					Expr **of_other);
extern bool matches_one_group(const OpExpr *test, Expr *inner);
extern Expr *only_if(Expr *condition, Expr *value);
extern Expr *is_not_null(Expr *value);
extern Expr *add_output(JoinQuery *query, const From *subquery, Expr *value);

/* spelling.c */
extern Expr *spelling_of(Expr *value);

/* shape.c */
extern bool needs_stages(Query *query);
extern JoinQuery *analyze_join_query(Query *query);

/* join_order.c */
extern From *make_join(From *left, From *right, bool keeps_left, List *on);
extern bool follows_rows(const From *item);
extern From *join_items(const JoinQuery *query, List *items, List *conditions);

/* unique.c */
extern void require_unique_key(const JoinQuery *query, const From *join,
							   List *conditions);
extern List *row_identity(JoinQuery *query, const From *from);

#endif /* SC_JOIN_QUERY_H */
