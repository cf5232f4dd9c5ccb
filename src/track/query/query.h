/*
 * query.h
 *		Understanding a tracked query, and the table that it reads.
 */
#ifndef SC_TRACK_QUERY_H
#define SC_TRACK_QUERY_H

#include "executor/tuptable.h"
#include "nodes/parsenodes.h"

#include "table/table.h"

/* Other counts that need more go to join/, and never get this hint. */
#define ONE_TABLE_ONLY \
	"An inserts_only count is of one table. Join when you read the counter."

typedef enum MeasureKind
{
	MEASURE_COUNT, /* of the rows whose argument, if any, is not null */
	MEASURE_SUM,
	MEASURE_MERGE /* min, max or sc_merge */
} MeasureKind;

/* What one merged column accumulates.  The first counts the group's rows. */
typedef struct Measure
{
	MeasureKind kind;
	Expr *argument;
	Expr *filter;
	Oid type;	   /* stored, without any domain of ours */
	Oid aggregate; /* for MEASURE_MERGE */
	char *name;	   /* to suggest for its column */
} Measure;

typedef enum ValueKind
{
	VALUE_COUNT,
	VALUE_SUM,
	VALUE_AVG,
	VALUE_MERGE,
	VALUE_EXTREME /* a min or max whose rows can go; its measure is 0 unless it has a bound */
} ValueKind;

/* How one of the query's aggregates is read */
typedef struct AggregateValue
{
	Aggref *call;
	ValueKind kind;
	int measure;
	int count; /* for a sum or an average, the measure that counts its values */
} AggregateValue;

/* A function in FROM, which makes any number of rows of each row before it */
typedef struct Expansion
{
	List *functions; /* RangeTblFunction; several for ROWS FROM */
	List *names;	 /* of its columns */
	bool has_ordinality;
	bool is_outer;	 /* it is on the right of a LEFT JOIN */
	Expr *condition; /* that join's */
} Expansion;

/* In the Vars of a TrackedQuery */
#define SOURCE_VARNO 1
#define FIRST_EXPANSION_VARNO 2

typedef struct TrackedQuery
{
	Oid source;
	List *expansions;
	Expr *where;
	List *keys; /* expressions; if none, the table's key is a constant */
	List *measures;
	List *values;  /* an AggregateValue for each different aggregate */
	List *targets; /* the select list, and then as junk the keys that it leaves out */
	Expr *having;
	List *columns; /* the source's that are counted by, ascending; 0 is the whole row */
} TrackedQuery;

/* Where an expression has to be evaluated; each includes those before it. */
typedef enum Environment
{
	IN_ANY_SESSION,
	IN_RECORDED_ZONE,
	UNDER_RECORDED_SETTINGS,
	AS_OWNER
} Environment;

/* query.c */
extern void refuse_clauses(const Query *query);
extern Oid sum_type(const char *function, Oid argument);
extern ValueKind kind_of_value(const Aggref *call, bool inserts_only);
extern bool is_standard_aggregate(const Aggref *call, const char *name);
extern int position_in(List *expressions, const void *expression);
extern Node *query_clauses(const TrackedQuery *query);
extern List *query_expressions(const TrackedQuery *query);
extern void find_columns(TrackedQuery *tracked);
extern Node *parsed_clauses(Query *query);
extern bool is_same_query(Query *one, Query *other);
extern TrackedQuery analyze_query(Query *query, bool inserts_only);
extern int count_key_columns(const TrackedQuery *query);

/* source.c */
extern void check_source_table(Oid relid);
extern void check_row_security(Oid source, Oid owner);
extern void refuse_bucket_table(Oid relid);
extern void check_source(Oid source, Oid owner);
extern bool is_locked_in(Oid relid, LOCKMODE lockmode);
extern bool is_in_use_under(Oid relid, LOCKMODE lockmode);
extern void lock_whole_source(Oid source, LOCKMODE lockmode);
extern void refuse_running_write(Oid source);
extern bool holds_no_rows(Oid relid);
extern TupleTableSlot *fetch_row_version(Relation rel, ItemPointer tid);
extern bool is_within_source(Oid relid, Oid source);
extern bool may_read_source(const TrackedQuery *query, Oid role);
extern void check_source_privileges(const TrackedQuery *query, Oid owner);
extern const char *source_column_sql(Oid source, int attnum);

/* by_day.c */
extern bool reads_clock(const Node *node);
extern void refuse_condition_on_present(Query *query, Oid schema, const char *name);

/* casts.c */
extern List *lossy_casts(const TrackedQuery *query);
extern void refuse_new_casts(Oid view, const TrackedQuery *query, List *former);
extern void untype_literals(SelectStmt *select);

/* environment.c */
extern Environment environment_for(Node *expression);

/* extremes.c */
extern bool looks_up_extremes(const TrackedQuery *query);
extern char *extreme_sql(const TrackedQuery *query, const Aggref *call, List *keys);
extern void store_extremes(TrackedQuery *query);
extern char *source_lock_sql(const TrackedQuery *query);
extern char *bounds_sql(const TrackedQuery *query, List *keys);
extern void require_indexes_for_extremes(const TrackedQuery *query);
extern void check_reader_of_extremes(Oid view, Oid source);

/* from.c */
extern void refuse_partial_scan(const RangeTblEntry *table);
extern TrackedQuery read_clauses(Query *query);
extern int find_source(Query *query);
extern List *expansion_expressions(List *expansions);
extern void replace_source(Query *query, Oid table);
extern List *deparse_context_of_query(const TrackedQuery *query);
extern char *expression_text(const TrackedQuery *query, const void *expression,
							 bool exact);
extern char *expansions_text(const TrackedQuery *query);

/* immutable.c */
extern void refuse_other_operators(Node *asked, Node *stored);
extern void refuse_mutable_expression(Node *expression, List *deparse_context);
extern void refuse_changed_operators(const TrackedQuery *asked,
									 const TrackedQuery *stored);
extern void refuse_mutable(const TrackedQuery *query);

/* layout.c */
extern List *choose_column_names(const TrackedQuery *query);
extern List *stored_column_names(const CounterTable *table);
extern char *type_sql(Oid type, int32 typmod, Oid collation);
extern Oid merge_aggregate_of(const Measure *measure);
extern void create_bucket_table(const char *name, const char *persistence,
								const TrackedQuery *query, List *names);

/* parse.c */
extern void refuse_query(const char *what, const char *remedy);
extern Query *parse_query(char *text);
extern Query *parse_adjusted_query(char *text, void (*adjust)(SelectStmt *select));

/* view.c */
extern char *counts_sql(const TrackedQuery *query, Oid table, List *names,
						const char *condition);

#endif /* SC_TRACK_QUERY_H */
