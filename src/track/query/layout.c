/*
 * layout.c
 *		A tracked count's bucket table.
 *
 * A list of its column names has the keys, the measures, then the bucket.
 */
#include "postgres.h"

#include "catalog/pg_type.h"
#include "commands/defrem.h"
#include "nodes/nodeFuncs.h"
#include "utils/builtins.h"
#include "utils/fmgroids.h"
#include "utils/lsyscache.h"
#include "utils/ruleutils.h"

#include "support/sql.h"
#include "table/merge.h"
#include "track/query/query.h"

static const char *
quoted(List *names, int position)
{
	return quote_identifier(strVal(list_nth(names, position)));
}

static List *
add_unique_name(List *names, const char *wish)
{
	char *name = makeObjectName(wish, NULL, NULL);

	for (int attempt = 1; list_member(names, makeString(name)); attempt++)
		name = makeObjectName(wish, NULL, psprintf("%d", attempt));
	return lappend(names, makeString(name));
}

static const char *
name_of_key(const TrackedQuery *query, int position)
{
	ListCell *cell;

	foreach(cell, query->targets)
	{
		const TargetEntry *target = lfirst(cell);

		if (!target->resjunk && position_in(query->keys, target->expr) == position)
			return target->resname;
	}
	return "sc_key";
}

/* For a new bucket table */
List *
choose_column_names(const TrackedQuery *query)
{
	List *names = NIL;
	ListCell *cell;

	for (int i = 0; i < count_key_columns(query); i++)
		names = add_unique_name(names, name_of_key(query, i));
	foreach(cell, query->measures)
		names = add_unique_name(names, ((Measure *) lfirst(cell))->name);
	return add_unique_name(names, "bucket");
}

List *
stored_column_names(const CounterTable *table)
{
	List *names = NIL;

	for (int i = 0; i < table->ncolumns; i++)
		names = lappend(names, makeString(table->columns[i].name));
	return lappend(names, makeString(table->bucket.name));
}

/* As in a column's definition */
char *
type_sql(Oid type, int32 typmod, Oid collation)
{
	char *name = format_type_with_typemod(type, typmod);

	if (!OidIsValid(collation) || !type_is_collatable(type))
		return name;
	return psprintf("%s COLLATE %s", name, generate_collation_name(collation));
}

/* The counter type that a measure is stored as, or NULL if it keeps its own */
static const char *
counter_type_of(const Measure *measure)
{
	if (measure->kind == MEASURE_MERGE)
		return NULL;
	if (measure->type == INT8OID)
		return "sc_count";
	return measure->type == NUMERICOID ? "sc_sum" : NULL;
}

/* InvalidOid if the column's type merges by itself */
Oid
merge_aggregate_of(const Measure *measure)
{
	if (counter_type_of(measure) != NULL || type_merges_itself(measure->type))
		return InvalidOid;
	if (measure->kind == MEASURE_SUM)
		return measure->type == INTERVALOID ? F_SUM_INTERVAL : F_SUM_MONEY;
	return measure->aggregate;
}

/* A group's key may be NULL, so there is a unique constraint for a primary key. */
void
create_bucket_table(const char *name, const char *persistence,
					const TrackedQuery *query, List *names)
{
	int nkeys = count_key_columns(query);
	const char *bucket = quoted(names, list_length(names) - 1);
	StringInfoData columns;
	StringInfoData keys;
	ListCell *cell;

	initStringInfo(&columns);
	initStringInfo(&keys);
	for (int i = 0; i < nkeys; i++)
	{
		Node *key = query->keys != NIL ? list_nth(query->keys, i) : NULL;

		appendStringInfo(
			&columns, "%s %s, ", quoted(names, i),
			key != NULL ? type_sql(exprType(key), exprTypmod(key), exprCollation(key))
						: "boolean");
		appendStringInfo(&keys, "%s, ", quoted(names, i));
	}
	appendStringInfo(&columns, "%s integer NOT NULL, ", bucket);
	foreach(cell, query->measures)
	{
		Measure *measure = lfirst(cell);
		const char *counter_type = counter_type_of(measure);

		appendStringInfo(
			&columns, "%s %s%s, ", quoted(names, nkeys + foreach_current_index(cell)),
			counter_type != NULL ? psprintf("%s.%s", extension_prefix(), counter_type)
								 : type_sql(measure->type, -1,
											exprCollation((Node *) measure->argument)),
			measure->kind == MEASURE_COUNT ? " NOT NULL" : "");
	}
	/* With room to spare, a page is pruned once for several updates (table/buckets.c). */
	spi_run("CREATE %s TABLE %s (%sUNIQUE NULLS NOT DISTINCT (%s%s)) USING heap"
			" WITH (fillfactor = 85)",
			persistence, name, columns.data, keys.data, bucket);
	spi_run("ALTER TABLE %s REPLICA IDENTITY FULL", name);
}
