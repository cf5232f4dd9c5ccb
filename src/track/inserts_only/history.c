/*
 * history.c
 *		Handing an inserts_only count's totals over to its replacement.
 *
 * Snapshot rules: the totals are those of the snapshot in which the replacement has
 * counted nothing (backfill.c).  From then on its own triggers count what arrives.
 */
#include "postgres.h"

#include "catalog/pg_type.h"
#include "nodes/makefuncs.h"
#include "nodes/nodeFuncs.h"
#include "parser/parse_coerce.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"

#include "support/role.h"
#include "support/sql.h"
#include "track/inserts_only/inserts_only.h"
#include "write/write.h"

struct History
{
	Oid view;	   /* the old count's */
	int *columns;  /* for each of the new bucket table's, its old position or -1 */
	bool is_whole; /* there is no -1 */
};

/* The old query and the new */
typedef struct Comparison
{
	Oid view;
	const TrackedQuery *old;
	const TrackedQuery *new;
} Comparison;

static void
refuse_loss(Oid view, const char *detail)
{
	ereport(
		ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
		errmsg("cannot retrack \"%s\" without losing history", get_rel_name(view)),
		errdetail_internal("%s", detail),
		errhint("Keep its WHERE, GROUP BY and aggregates, or track the new query under "
				"another name."));
}

/*
 * Two tables have the same expression if it reads columns of the same names.  Implicit
 * casts are shown, since a stored query has them written out.
 */
static char *
as_text(const TrackedQuery *query, const void *expression)
{
	return expression == NULL ? "" : expression_text(query, expression, true);
}

static bool
is_same(const Comparison *comparison, const void *old, const void *new)
{
	return strcmp(as_text(comparison->old, old), as_text(comparison->new, new)) == 0;
}

/* The position of the old measure of this kind, over these expressions, or -1 */
static int
old_measure(const Comparison *comparison, const Measure *new)
{
	ListCell *cell;

	foreach(cell, comparison->old->measures)
	{
		const Measure *old = lfirst(cell);

		if (old->kind == new->kind &&
			is_same(comparison, old->argument, new->argument) &&
			is_same(comparison, old->filter, new->filter) &&
			(old->kind != MEASURE_MERGE ||
			 strcmp(qualified_function_name(old->aggregate),
					qualified_function_name(new->aggregate)) == 0))
			return foreach_current_index(cell);
	}
	return -1;
}

/*
 * A new sum of x covers only the rows that remain, so an average must not divide it
 * by an old count of x.  A FILTER that changes nothing gives it a count of its own.
 */
static bool
separate_new_sums(Node *node, void *arg)
{
	const Comparison *comparison = arg;
	Aggref *call = (Aggref *) node;
	Expr *always = (Expr *) makeBoolConst(true, false);
	Measure count = {MEASURE_COUNT};
	Measure sum;

	if (node == NULL)
		return false;
	if (!IsA(node, Aggref))
		return expression_tree_walker(node, separate_new_sums, arg);
	if (!is_standard_aggregate(call, "sum") && !is_standard_aggregate(call, "avg"))
		return false;

	count.argument = linitial_node(TargetEntry, call->args)->expr;
	count.filter = call->aggfilter;
	sum = count;
	sum.kind = MEASURE_SUM;
	if (old_measure(comparison, &count) >= 0 && old_measure(comparison, &sum) < 0)
		call->aggfilter = count.filter == NULL
							  ? always
							  : make_andclause(list_make2(always, count.filter));
	return false;
}

/* The new query must have the same keys, in any order. */
static void
match_keys(const Comparison *comparison, History *history)
{
	const TrackedQuery *old = comparison->old;
	const TrackedQuery *new = comparison->new;

	if (list_length(old->keys) != list_length(new->keys))
		refuse_loss(comparison->view, "The new query has another GROUP BY.");
	history->columns[0] = 0;
	for (int i = 0; i < list_length(new->keys); i++)
	{
		history->columns[i] = -1;
		for (int j = 0; j < list_length(old->keys); j++)
			if (is_same(comparison, list_nth(old->keys, j), list_nth(new->keys, i)))
				history->columns[i] = j;
		if (history->columns[i] < 0)
			refuse_loss(comparison->view, "The new query has another GROUP BY.");
	}
}

/* The new query must keep each old aggregate, and may add more. */
static void
match_measures(const Comparison *comparison, History *history)
{
	int nkeys = count_key_columns(comparison->new);
	Bitmapset *kept = NULL;
	ListCell *cell;

	foreach(cell, comparison->new->measures)
	{
		int position = old_measure(comparison, lfirst(cell));

		history->columns[nkeys + foreach_current_index(cell)] =
			position >= 0 ? nkeys + position : -1;
		history->is_whole &= position >= 0;
		if (position >= 0)
			kept = bms_add_member(kept, position);
	}
	foreach(cell, comparison->old->values)
	{
		const AggregateValue *value = lfirst(cell);

		if (!bms_is_member(value->measure, kept))
			refuse_loss(comparison->view,
						psprintf("The new query lacks %s.",
								 as_text(comparison->old, value->call)));
	}
}

/* The type that the new bucket table will have in this position */
static Oid
new_type(const TrackedQuery *query, int position)
{
	int nkeys = count_key_columns(query);

	if (position >= nkeys)
		return ((Measure *) list_nth(query->measures, position - nkeys))->type;
	return query->keys != NIL ? exprType(list_nth(query->keys, position)) : BOOLOID;
}

/* A column may only become wider. */
static void
check_types(const Comparison *comparison, const History *history)
{
	const CounterTable *old = counter_open(comparison->view, AccessShareLock);
	int nkeys = count_key_columns(comparison->new);

	if (old->nkeys != nkeys || old->nvalues != list_length(comparison->old->measures))
		refuse_loss(comparison->view, "Its query no longer fits its bucket table.");
	for (int i = 0; i < nkeys + list_length(comparison->new->measures); i++)
	{
		Oid to = new_type(comparison->new, i);
		Oid from =
			history->columns[i] >= 0 ? old->columns[history->columns[i]].type : to;

		if (!can_coerce_type(1, &from, &to, COERCION_IMPLICIT))
			refuse_loss(
				comparison->view,
				psprintf(
					"Column \"%s\" would go from type %s to %s, which is no widening.",
					old->columns[history->columns[i]].name,
					format_type_be(getBaseType(from)), format_type_be(to)));
	}
}

/* A stored minimum or maximum says nothing of that in another order. */
static void
check_collations(const Comparison *comparison, const History *history)
{
	const CounterTable *old = counter_open(comparison->view, AccessShareLock);
	ListCell *cell;

	foreach(cell, comparison->new->measures)
	{
		const Measure *measure = lfirst(cell);
		int position = history->columns[old->nkeys + foreach_current_index(cell)];

		if (position >= 0 && measure->kind == MEASURE_MERGE &&
			OidIsValid(old->columns[position].collation) &&
			old->columns[position].collation !=
				exprCollation((Node *) measure->argument))
			refuse_loss(comparison->view,
						psprintf("Column \"%s\" would have another collation.",
								 old->columns[position].name));
	}
}

/* Raises an error if any would be lost.  It may reword the new query. */
static History *
match_queries(Oid view, const TrackedQuery *old, NewCount *count)
{
	Comparison comparison = {view, old, &count->query};
	History *history = palloc(sizeof(History));

	if (strcmp(expansions_text(old), expansions_text(&count->query)) != 0)
		refuse_loss(
			view,
			"The new query has other functions in FROM, or other names for their columns.");
	if (!is_same(&comparison, old->where, count->query.where))
		refuse_loss(view, "The new query has another WHERE.");
	(void) separate_new_sums((Node *) count->parsed->targetList, &comparison);
	(void) separate_new_sums(count->parsed->havingQual, &comparison);
	count->query = analyze_query(count->parsed, true);

	*history = (History){
		view,
		palloc((count_key_columns(&count->query) + list_length(count->query.measures)) *
			   sizeof(int)),
		true};
	match_keys(&comparison, history);
	match_measures(&comparison, history);
	check_types(&comparison, history);
	check_collations(&comparison, history);
	return history;
}

/* NULL if the old count never finished its backfill.  A NULL query means that it stays. */
const History *
plan_history(Oid view, const char *query, NewCount *count)
{
	TrackedParts parts = required_parts(view);
	List *record = record_of(view, parts.query);
	const char *state = current_state(&parts);
	TrackedQuery old;

	/* Under other settings, new rows could fall in other groups than the old ones. */
	count->settings = recorded_settings(record);
	if (state != NULL && strcmp(state, STATE_BACKFILLING) == 0)
		return NULL;
	old = analyze_query(query == NULL || is_suspended(record)
							? query_by_recorded_names(view, &parts)
							: query_of_view(parts.query),
						true);
	flush_table(bucket_table_of(view));
	return match_queries(view, &old, count);
}

/* Even an implicit cast can round or cut a value, which then does not survive the way back. */
static void
check_values_fit(const CounterTable *old, const Column *from, const Column *to)
{
	Oid base = getBaseType(from->type);
	const char *name = quote_identifier(from->name);
	char *old_type = format_type_with_typemod(base, -1);
	char *new_type = format_type_with_typemod(to->type, to->typmod);

	if ((from->type == to->type && from->typmod == to->typmod) ||
		!can_coerce_type(1, &to->type, &base, COERCION_EXPLICIT))
		return;

	/* Arrays compare by their element type's own equality, in whatever schema. */
	spi_read_latest(
		psprintf("SELECT FROM %s WHERE ARRAY[%s::%s::%s] <> ARRAY[%s::%s] LIMIT 1",
				 qualified_name(old->relid), name, new_type, old_type, name, old_type));
	if (SPI_processed > 0)
		refuse_loss(old->view,
					psprintf("Column \"%s\" has a value that type %s cannot hold.",
							 from->name, new_type));
}

/* Selects the old bucket table's rows in the new one's layout. */
static char *
history_sql(const History *history, const CounterTable *old, const CounterTable *new)
{
	StringInfoData sql;

	initStringInfo(&sql);
	for (int i = 0; i < new->ncolumns; i++)
	{
		const Column *column = &new->columns[i];
		const char *value = column->notnull ? "0" : "NULL";

		if (history->columns[i] >= old->ncolumns)
			report_redefined(old);
		if (history->columns[i] >= 0)
			value = quote_identifier(old->columns[history->columns[i]].name);
		appendStringInfo(&sql, "%s%s::%s", i > 0 ? ", " : "", value,
						 format_type_with_typemod(column->type, column->typmod));
	}
	return psprintf("SELECT %s FROM %s", sql.data, qualified_name(old->relid));
}

static void
add_old_bucket(NullableDatum *row, void *table)
{
	collect(table, row);
}

/* Only in those that the history lacks */
static void
count_in_new_measures(Tracker *tracker, NullableDatum *delta, const void *arg)
{
	const CounterTable *table = tracker->table;
	const History *history = arg;

	for (int i = table->nkeys; i < table->ncolumns; i++)
		if (history->columns[i] >= 0)
			delta[i] = (NullableDatum){Int64GetDatum(0), !table->columns[i].notnull};
	collect(tracker->table, delta);
}

/*
 * Adds the old count's rows, as the active snapshot sees them, to the pending deltas.  New
 * measures get the rows that the source still has.
 */
void
copy_history(const History *history, Tracker *tracker)
{
	const CounterTable *old = counter_open(history->view, AccessShareLock);
	List *types = NIL;
	SavedRole saved;
	char *sql;

	Assert(!can_recount(&tracker->parts) && history->view != tracker->table->view);
	become_owner_of_rows(old->owner, &saved);
	pin_count_settings(tracker->settings);
	sql = history_sql(history, old, tracker->table);
	for (int i = 0; i < tracker->table->ncolumns; i++)
	{
		types = lappend_oid(types, tracker->table->columns[i].type);
		if (history->columns[i] >= 0)
			check_values_fit(old, &old->columns[history->columns[i]],
							 &tracker->table->columns[i]);
	}
	for_each_row(tracker->table, sql, types, add_old_bucket, tracker->table);
	restore_role(&saved);
	if (!history->is_whole)
		scan_source(tracker, tracker->parts.source, tracker->table->owner, NULL,
					count_in_new_measures, history);
}
