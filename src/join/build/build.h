/*
 * build.h
 *		Turning a join query into parts: a base for each table, and stages above them.
 *
 * Callers are connected to SPI, and have pinned the session's settings.
 */
#ifndef SC_JOIN_BUILD_H
#define SC_JOIN_BUILD_H

#include "join/query/query.h"
#include "track/life/life.h"

/* A count that is being made */
typedef struct Build
{
	JoinQuery *query;
	NewRelation view;
	Oid definition; /* the view with its query */
	char *text;		/* of that, and the settings, to record */
	List *settings;
	List *parts;	/* the hidden ones so far */
	List *changes;	/* the stages' views for those */
	List *bases;	/* the views of those that count a table */
} Build;

/* What a part is to hold.  Its first measure counts the rows of each group. */
typedef struct Grouping
{
	List *keys;
	List *measures;
	List *outputs; /* to name the keys by, if this is the count itself and no hidden part */
} Grouping;

/* A part that has been made, as the stage above reads it */
typedef struct Part
{
	Oid view; /* invalid for the count itself, until the end */
	Oid table;
	int varno;
	const char *alias;	/* quoted */
	const char *bucket; /* that column, quoted */
	Grouping grouping;
	List *key_columns; /* a Var for each key, and for each measure */
	List *measure_columns;
	char *condition; /* that makes a scan of its table into the view */

	/* If it stands for a subquery: the subquery's varno, and an expression for each column */
	int subquery;
	List *outputs;
	bool rows_count_once; /* each group is one row, however many it has counted */
} Part;

/* A measure's value for one row of a stage, as SQL.  NULL stands for one. */
typedef struct Summand
{
	const char *value;
	const char *weight;
	Oid type;
} Summand;

/* What a stage selects from each of its rows */
typedef struct Projection
{
	List *keys; /* SQL */
	List *summands;
	const char *where;
} Projection;

/* How a stage joins two parts.  The conditions are SQL. */
typedef struct Pairing
{
	const Part *left;
	const Part *right;
	bool keeps_left;
	const char *equalities;
	const char *others; /* the rest of a LEFT JOIN's conditions */
} Pairing;

/* relations.c */
extern Part *create_base(Build *build, const From *table, Grouping grouping,
						 List *conditions);
extern Part *create_stage(Build *build, Grouping grouping, List *inputs, List *equalities,
						  const char *changes);
extern void create_lookup_index(const Part *part, List *values);
extern void link_stage(Oid view, Oid table);
extern List *with_query_text(List *record, const char *text);
extern void mark_part(Oid relid, Oid whole, List *record);

/* readings.c */
extern int add_total(List **measures, Measure measure);
extern int position_of_total(List *measures, const Measure *measure);
extern Grouping counting_rows_by(List *keys);
extern Expr *over_parts(const void *expression, List *parts);
extern char *sql_over_parts(const Build *build, const void *expression, List *parts);
extern char *conjunction_sql(const Build *build, List *conditions, List *parts);
extern char *measure_sql(const Build *build, const Part *part, int position);
extern Expr *parse_over_part(const Part *part, const char *sql);
extern Projection project(const Build *build, Grouping grouping, List *conditions,
						  List *parts, const Part *nullable);

/* changes_sql.c */
extern char *regrouping_sql(const Projection *projection, const Part *input,
							const char *joined);
extern char *join_sql(const Projection *projection, const Pairing *pairing);
extern List *matchable_keys(const Build *build, const Part *part, int nkeys);
extern char *all_equal_sql(List *left, List *right);
extern char *extremes_sql(const Build *build, const Part *values, int nkeys, List *calls,
						  List *arguments);

/* joins.c */
typedef Part *(*SubqueryBuilder)(Build *build, const From *subquery);
extern Part *build_from(Build *build, const From *from, Grouping grouping,
						List *conditions, SubqueryBuilder build_subquery);

/* groups.c */
extern Oid build_count(Build *build);

#endif /* SC_JOIN_BUILD_H */
