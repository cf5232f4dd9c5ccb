/*
 * changes_sql.c
 *		The query by which a stage turns its inputs' changes into its own deltas.
 *
 * An input is read in two ways.  Its table has the rows as they were filed.  And for each
 * group that has changed since, _sc_join_changes gives the filed row with the sign -1, and
 * the present one with +1, in the bucket column.  A filed row that has not changed is "kept".
 *
 * Each query takes out what the filed rows gave, and puts in what the present ones give.
 * It never pairs a replaced row with a new one.  The user's expressions have never met such
 * a pair, and could fail on it.
 *
 * OFFSET 0 makes each look at a table a search for one changed row's partners, so that the
 * cost follows the changes, whatever the statistics say.
 */
#include "postgres.h"

#include "catalog/pg_type.h"
#include "nodes/nodeFuncs.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"

#include "join/build/build.h"
#include "table/node.h"

static char *
changes_of(const Part *part, bool only_present)
{
	return psprintf("%s._sc_join_changes(NULL::%s, %s) %s", extension_prefix(),
					qualified_name(part->table), only_present ? "true" : "false",
					part->alias);
}

static char *
sign_of(const Part *part)
{
	return psprintf("%s.%s", part->alias, part->bucket);
}

static char *
is_kept(const Part *part)
{
	return psprintf("%s._sc_join_kept('%u'::regclass, %s.ctid)", extension_prefix(),
					part->table, part->alias);
}

/* The part's filed rows that meet a condition, with their place as "sc_place" */
static char *
filed_rows(const Part *part, const char *condition)
{
	return psprintf("(SELECT %1$s.*, %1$s.ctid AS sc_place FROM %2$s"
					" WHERE %3$s = %4$d AND %5$s OFFSET 0) %1$s",
					part->alias, qualified_name(part->table), sign_of(part), FILED_BUCKET,
					condition);
}

static char *
summand_sql(const Summand *summand, const char *sign)
{
	const char *times = summand->weight != NULL
							? psprintf("(%s)::bigint * %s", sign, summand->weight)
							: psprintf("(%s)::bigint", sign);

	/* An interval's own multiplication is by a float, and so not exact. */
	if (summand->type == INTERVALOID)
		return psprintf("%s._sc_times(%s, %s)", extension_prefix(), summand->value, times);
	return psprintf("(%s) * (%s)", summand->value != NULL ? summand->value : "1", times);
}

/* One branch of the query.  Its rows are deltas: the keys, then the measures. */
static char *
term(const Projection *projection, const char *sign, const char *from, const char *where)
{
	StringInfoData sql;
	int column = 0;
	ListCell *cell;

	initStringInfo(&sql);
	foreach(cell, projection->keys != NIL ? projection->keys : list_make1("true"))
		appendStringInfo(&sql, ", %s AS c%d", (char *) lfirst(cell), ++column);
	foreach(cell, projection->summands)
		appendStringInfo(&sql, ", %s AS c%d", summand_sql(lfirst(cell), sign), ++column);

	/* The query's own conditions must see only rows that it has. */
	return psprintf("SELECT %s FROM %s WHERE %s", sql.data + 1, from,
					where != NULL ? psprintf("CASE WHEN %s THEN %s END", where,
											 projection->where)
								  : projection->where);
}

/* For a stage with one input.  What is joined to each of its rows, if anything, is a function. */
char *
regrouping_sql(const Projection *projection, const Part *input, const char *joined)
{
	return term(projection, sign_of(input),
				psprintf("%s %s", changes_of(input, false), joined), NULL);
}

/* The right side's filed rows that go with a left row: all of them, or else the kept ones */
static char *
filed_partners(const Pairing *pairing, const char *all)
{
	return filed_rows(pairing->right, psprintf("%s AND (%s OR %s)", pairing->equalities, all,
											   is_kept(pairing->right)));
}

/* The right side's changes, each with the kept left rows that go with it */
static char *
kept_and_changed(const Pairing *pairing)
{
	return psprintf(
		"%s JOIN LATERAL %s ON %s", changes_of(pairing->right, false),
		filed_rows(pairing->left,
				   psprintf("%s AND %s", pairing->equalities, is_kept(pairing->left))),
		pairing->others);
}

static char *
has_no_filed_partner(const Pairing *pairing, const char *all)
{
	return psprintf("NOT EXISTS (SELECT FROM %s WHERE %s)", filed_partners(pairing, all),
					pairing->others);
}

static char *
with_null_partner(const Pairing *pairing, const char *rows)
{
	return psprintf("%s LEFT JOIN %s ON false", rows, qualified_name(pairing->right->table));
}

/* The rows that a LEFT JOIN adds for want of a partner */
static char *
unpaired_sql(const Projection *projection, const Pairing *pairing)
{
	const Part *left = pairing->left;
	const Part *right = pairing->right;
	char *is_replaced = psprintf("%s < 0", sign_of(left));
	char *replaced = psprintf("(SELECT * FROM %s WHERE %s) %s", changes_of(left, false),
							  is_replaced, left->alias);
	char *present =
		psprintf("(SELECT * FROM %s WHERE NOT EXISTS (SELECT FROM %s WHERE %s AND %s)"
				 " OFFSET 0) %s",
				 changes_of(left, true), changes_of(right, true), pairing->equalities,
				 pairing->others, left->alias);

	/* A kept row with a new partner had none if none is filed; others have none if none is kept. */
	char *kept = psprintf(
		"(SELECT DISTINCT ON (%1$s.sc_place) %1$s.*, %2$s AS sc_sign FROM %3$s"
		" ORDER BY %1$s.sc_place, %2$s DESC) %1$s",
		left->alias, sign_of(right), kept_and_changed(pairing));

	return psprintf(
		"%s UNION ALL %s UNION ALL %s",
		term(projection, "-1", with_null_partner(pairing, replaced),
			 has_no_filed_partner(pairing, "true")),
		term(projection, "1", with_null_partner(pairing, present),
			 has_no_filed_partner(pairing, "false")),
		term(projection, psprintf("-%s.sc_sign", left->alias),
			 with_null_partner(pairing, kept),
			 has_no_filed_partner(pairing, psprintf("%s.sc_sign > 0", left->alias))));
}

char *
join_sql(const Projection *projection, const Pairing *pairing)
{
	const Part *left = pairing->left;
	const Part *right = pairing->right;
	char *changed_and_filed =
		psprintf("%s JOIN LATERAL %s ON %s", changes_of(left, false),
				 filed_partners(pairing, psprintf("%s < 0", sign_of(left))), pairing->others);
	char *both_changed =
		psprintf("%s JOIN %s ON %s AND %s", changes_of(left, true), changes_of(right, true),
				 pairing->equalities, pairing->others);
	char *paired =
		psprintf("%s UNION ALL %s UNION ALL %s",
				 term(projection, sign_of(left), changed_and_filed, NULL),
				 term(projection, sign_of(right), kept_and_changed(pairing), NULL),
				 term(projection, "1", both_changed, NULL));

	return pairing->keeps_left
			   ? psprintf("%s UNION ALL %s", paired, unpaired_sql(projection, pairing))
			   : paired;
}

/*
 * A part's first keys, in a form whose "=" takes nulls for equal and can use an index.
 * An array does that for its elements, but takes a null array for an empty one.
 */
static List *
matchable(List *columns, const Part *part)
{
	List *values = NIL;
	ListCell *cell;

	foreach(cell, columns)
	{
		Oid type = exprType(list_nth(part->key_columns, foreach_current_index(cell)));

		values = lappend(values, psprintf("ARRAY[%s]", (char *) lfirst(cell)));
		if (type_is_array(type))
			values = lappend(values, psprintf("%s IS NULL", (char *) lfirst(cell)));
	}
	return values;
}

static List *
first_keys(const Build *build, const Part *part, int nkeys)
{
	List *columns = NIL;

	for (int i = 0; i < nkeys; i++)
		columns =
			lappend(columns, expression_sql(build->query, list_nth(part->key_columns, i)));
	return columns;
}

List *
matchable_keys(const Build *build, const Part *part, int nkeys)
{
	return matchable(first_keys(build, part, nkeys), part);
}

char *
all_equal_sql(List *left, List *right)
{
	char *sql = "true";
	ListCell *one;
	ListCell *other;

	forboth(one, left, other, right)
		sql = psprintf("%s AND (%s) = (%s)", sql, (char *) lfirst(one),
					   (char *) lfirst(other));
	return sql;
}

/*
 * For a stage with one row for each group of the input's first keys: its min and max calls,
 * each of a later key, given as SQL.  A group that has no such value has no row.
 */
char *
extremes_sql(const Build *build, const Part *values, int nkeys, List *calls,
			 List *arguments)
{
	char *changed = "";
	char *keys = "";
	char *extremes = "";
	char *found = "";
	List *group = NIL;
	char *in_group;
	ListCell *cell;

	foreach(cell, first_keys(build, values, nkeys))
	{
		changed = psprintf("%s%s AS k%d, ", changed, (char *) lfirst(cell),
						   foreach_current_index(cell));
		group = lappend(group, psprintf("sc_group.k%d", foreach_current_index(cell)));
		keys = psprintf("%s%d, ", keys, foreach_current_index(cell) + 1);
	}
	in_group = all_equal_sql(matchable_keys(build, values, nkeys), matchable(group, values));
	foreach(cell, calls)
	{
		int i = foreach_current_index(cell);
		bool is_max = is_standard_aggregate(lfirst(cell), "max");
		char *value = list_nth(arguments, i);

		changed = psprintf("%s%s(%s) FILTER (WHERE %s > 0) AS e%d, ", changed,
						   is_max ? "max" : "min", value, sign_of(values), i);
		extremes = psprintf(
			"%s%s(CASE WHEN sc_sign > 0 THEN sc_group.e%d END, (SELECT %s FROM %s"
			" WHERE %s = %d AND %s AND %s IS DISTINCT FROM NULL"
			" AND (sc_sign < 0 OR %s) ORDER BY 1 %s LIMIT 1)) AS e%d, ",
			extremes, is_max ? "greatest" : "least", i, value,
			qualified_name(values->table), sign_of(values), FILED_BUCKET, in_group,
			value, is_kept(values), is_max ? "DESC" : "ASC", i);
		found = psprintf("%s%se%d", found, i > 0 ? ", " : "", i);
	}
	foreach(cell, group)
		extremes = psprintf("%s, %s", (char *) list_nth(group, nkeys - 1 - foreach_current_index(cell)),
							extremes);
	return psprintf(
		"SELECT * FROM (SELECT %ssc_sign::bigint FROM (SELECT %scount(*) FROM %s GROUP BY %s())"
		" sc_group, (VALUES (-1), (1)) sc_signs (sc_sign) OFFSET 0) sc_extremes"
		" WHERE num_nonnulls(%s) > 0",
		extremes, changed, changes_of(values, false), keys, found);
}
