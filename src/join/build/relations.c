/*
 * relations.c
 *		Creating the relations of one part.
 *
 * A base is a tracked count like any other.  A stage is a counter whose view names a second
 * view, which works out its deltas.  Parts hold the tables' values, so nobody gets a grant.
 */
#include "postgres.h"

#include "catalog/pg_type.h"
#include "nodes/makefuncs.h"
#include "nodes/nodeFuncs.h"
#include "parser/parsetree.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/typcache.h"

#include "ddl/ddl.h"
#include "join/build/build.h"
#include "support/sql.h"
#include "table/node.h"

static NewRelation
name_next_part(const Build *build)
{
	return named_after(&build->view, build->view.schema,
					   psprintf("%d", list_length(build->parts) + 1));
}

static void
refuse_unordered_keys(const Build *build, List *keys)
{
	ListCell *cell;

	foreach(cell, keys)
	{
		Oid type = exprType(lfirst(cell));

		if (get_typtype(type) == TYPTYPE_PSEUDO ||
			!OidIsValid(lookup_type_cache(type, TYPECACHE_LT_OPR)->lt_opr))
			refuse_query(psprintf("%s, whose type %s has no order",
								  expression_sql(build->query, lfirst(cell)),
								  format_type_be(type)),
						 type == RECORDOID ? "Count the rows of a subquery that groups by its fields." : "Cast it to a type that has one, or join it when you read the count.");
	}
}

static Part *
new_part(Build *build, Grouping grouping, Oid table, const char *bucket)
{
	Part *part = palloc(sizeof(Part));
	char *name = get_rel_name(table);

	*part = (Part){.table = table,
				   .varno = add_range(build->query, entry_for_table(table), name),
				   .alias = quote_identifier(name),
				   .bucket = quote_identifier(bucket),
				   .grouping = grouping};
	return part;
}

static Var *
column_of(const Part *part, const char *name)
{
	Var *column = makeVar(part->varno, get_attnum(part->table, name), InvalidOid, -1,
						  InvalidOid, 0);

	get_atttypetypmodcoll(part->table, column->varattno, &column->vartype,
						  &column->vartypmod, &column->varcollid);
	return column;
}

static char *
aggregate_sql(const Build *build, const Measure *measure)
{
	return psprintf(
		"%s(%s)%s", measure->kind == MEASURE_SUM ? "sum" : "count",
		measure->argument != NULL ? expression_sql(build->query, measure->argument) : "*",
		measure->filter != NULL
			? psprintf(" FILTER (WHERE %s)", expression_sql(build->query, measure->filter))
			: "");
}

static char *
base_sql(const Build *build, const From *table, Grouping grouping, List *conditions)
{
	StringInfoData columns;
	StringInfoData keys;
	ListCell *cell;

	initStringInfo(&columns);
	initStringInfo(&keys);
	foreach(cell, grouping.keys)
	{
		int number = foreach_current_index(cell) + 1;

		appendStringInfo(&columns, ", %s AS sc_key_%d",
						 expression_sql(build->query, lfirst(cell)), number);
		appendStringInfo(&keys, "%s%d", number > 1 ? ", " : " GROUP BY ", number);
	}
	foreach(cell, grouping.measures)
		appendStringInfo(&columns, ", %s AS sc_total_%d", aggregate_sql(build, lfirst(cell)),
						 foreach_current_index(cell));
	return psprintf("SELECT %s FROM %s %s WHERE %s%s", columns.data + 1,
					qualified_name(rt_fetch(table->varno, build->query->rtable)->relid),
					quote_identifier(list_nth(build->query->aliases, table->varno - 1)),
					conjunction_sql(build, conditions, NIL), keys.data);
}

/* The base may have put keys together that read back the same, and has counts of its own. */
static void
find_base_columns(Part *base, const Tracker *tracker)
{
	const TrackedQuery *query = &tracker->query;
	const Column *columns = tracker->table->columns;
	ListCell *cell;

	for (int i = 0; i < list_length(base->grouping.keys); i++)
	{
		int key = position_in(query->keys, list_nth_node(TargetEntry, query->targets, i)->expr);

		base->key_columns = lappend(base->key_columns, column_of(base, columns[key].name));
	}
	Assert(list_length(query->values) == list_length(base->grouping.measures));
	foreach(cell, query->values)
	{
		int column = tracker->table->nkeys + ((AggregateValue *) lfirst(cell))->measure;

		base->measure_columns =
			lappend(base->measure_columns, column_of(base, columns[column].name));
	}
}

/* Every read scans this index, so VACUUM must not leave it many dead entries. */
static void
index_unfiled_rows(const Part *base, const CounterTable *table)
{
	StringInfoData keys;

	initStringInfo(&keys);
	for (int i = 0; i < table->nkeys; i++)
		appendStringInfo(&keys, ", %s", quote_identifier(table->columns[i].name));
	spi_run("CREATE INDEX ON %s (%s) WHERE %s <> %d", qualified_name(base->table),
			keys.data + 1, base->bucket, FILED_BUCKET);
	spi_run("ALTER TABLE %s SET (autovacuum_vacuum_scale_factor = 0.01,"
			" autovacuum_vacuum_threshold = 5000, vacuum_index_cleanup = on)",
			qualified_name(base->table));
}

/* It gets its triggers later, from start_counting. */
Part *
create_base(Build *build, const From *table, Grouping grouping, List *conditions)
{
	NewCount count = {.view = name_next_part(build), .is_part = true, .settings = build->settings};
	Oid schema = count.view.schema;
	const Tracker *tracker;
	Part *base;
	ListCell *cell;

	refuse_unordered_keys(build, grouping.keys);
	count.parsed = parse_query(base_sql(build, table, grouping, conditions));
	count.query = analyze_query(count.parsed, false);
	count.definition = named_after(&count.view, schema, "query");
	count.buckets = named_after(&count.view, schema, "buckets");
	count.state = named_after(&count.view, schema, "state");
	tracker = tracker_open(create_count(&count), RowExclusiveLock);

	base = new_part(build, grouping, tracker->table->relid, tracker->table->bucket.name);
	base->view = tracker->table->view;
	find_base_columns(base, tracker);
	index_unfiled_rows(base, tracker->table);
	foreach(cell, list_make4_oid(base->view, base->table, tracker->parts.query,
								 tracker->parts.state))
		clear_grants(lfirst_oid(cell));
	build->parts = lappend(build->parts, base);
	build->bases = lappend_oid(build->bases, base->view);
	return base;
}

static Node *
without_relabeling(Node *value)
{
	return IsA(value, RelabelType) ? (Node *) ((RelabelType *) value)->arg : value;
}

/* The input's key that holds a value, from 1, or else 0 */
static int
key_holding(Part *input, Node *value)
{
	Node *column = without_relabeling((Node *) over_parts(value, list_make1(input)));

	return list_member(input->key_columns, column) ? ((Var *) column)->varattno : 0;
}

/* The same, or one that the join equates with it */
static int
key_equal_to(Part *input, Expr *key, List *equalities)
{
	int position = key_holding(input, (Node *) key);
	ListCell *cell;

	foreach(cell, equalities)
	{
		const OpExpr *test = lfirst(cell);

		for (int side = 0; side < 2 && position == 0; side++)
			if (equal(without_relabeling(list_nth(test->args, side)), key) &&
				matches_one_group(test, key))
				position = key_holding(input, list_nth(test->args, 1 - side));
	}
	return position;
}

static char *
shared_keys_sql(List *keys, List *inputs, List *equalities)
{
	StringInfoData sql;
	ListCell *key;
	ListCell *input;

	initStringInfo(&sql);
	foreach(key, keys)
		foreach(input, inputs)
			appendStringInfo(&sql, "%s%d", sql.len > 0 ? "," : "",
							 key_equal_to(lfirst(input), lfirst(key), equalities));
	return sql.data;
}

static char *
stage_condition(const Build *build, const Part *stage, const char *bucket, Oid changes,
				List *inputs, List *equalities)
{
	List *aggregates = NIL;
	StringInfoData views;
	ListCell *cell;

	foreach(cell, stage->grouping.measures)
		aggregates = lappend_oid(aggregates, merge_aggregate_of(lfirst(cell)));
	initStringInfo(&views);
	foreach(cell, inputs)
		appendStringInfo(&views, ", '%u'::regclass", ((Part *) lfirst(cell))->view);
	return psprintf("%s AND %s <> 0 AND %s._sc_join_stage('%u'::regclass, '%u'::regclass, '{%s}'%s)",
					per_key_condition(bucket, aggregates), measure_sql(build, stage, 0),
					extension_prefix(), stage->grouping.outputs != NIL ? build->definition : changes, changes, shared_keys_sql(stage->grouping.keys, inputs, equalities), views.data);
}

/* The equalities are those of a join.  The view of the count itself is left to the caller. */
Part *
create_stage(Build *build, Grouping grouping, List *inputs, List *equalities, const char *changes)
{
	bool is_hidden = grouping.outputs == NIL;
	NewRelation view = is_hidden ? name_next_part(build) : build->view;
	NewRelation table = named_after(&view, view.schema, "buckets");
	NewRelation deltas = named_after(&view, view.schema, "changes");
	TrackedQuery layout = {
		.keys = grouping.keys, .measures = grouping.measures, .targets = grouping.outputs};
	List *names = choose_column_names(&layout);
	int nkeys = count_key_columns(&layout);
	Part *stage;

	refuse_unordered_keys(build, grouping.keys);
	create_bucket_table(table.qualified, "", &layout, names);
	set_leaf_options(oid_of(&table));
	spi_run("CREATE VIEW %s AS %s", deltas.qualified, changes);
	clear_grants(oid_of(&table));
	clear_grants(oid_of(&deltas));
	build->changes = lappend_oid(build->changes, oid_of(&deltas));

	stage = new_part(build, grouping, oid_of(&table), strVal(llast(names)));
	for (int i = 0; i < list_length(grouping.keys); i++)
		stage->key_columns =
			lappend(stage->key_columns, column_of(stage, strVal(list_nth(names, i))));
	for (int i = 0; i < list_length(grouping.measures); i++)
		stage->measure_columns = lappend(
			stage->measure_columns, column_of(stage, strVal(list_nth(names, nkeys + i))));
	stage->condition =
		stage_condition(build, stage, strVal(llast(names)), oid_of(&deltas), inputs, equalities);
	if (!is_hidden)
		return stage;

	spi_run("CREATE VIEW %s AS SELECT FROM %s WHERE %s", view.qualified, table.qualified,
			stage->condition);
	stage->view = oid_of(&view);
	clear_grants(stage->view);
	link_stage(stage->view, stage->table);
	build->parts = lappend(build->parts, stage);
	return stage;
}

/* For a stage that searches the part by these values, given as SQL */
void
create_lookup_index(const Part *part, List *values)
{
	StringInfoData columns;
	ListCell *cell;

	if (values == NIL)
		return;
	initStringInfo(&columns);
	foreach(cell, values)
		appendStringInfo(&columns, ", (%s)", (char *) lfirst(cell));
	spi_run("CREATE INDEX ON %s (%s) WHERE %s = %d", qualified_name(part->table),
			columns.data + 1, part->bucket, FILED_BUCKET);
}

void
link_stage(Oid view, Oid table)
{
	create_link(table, view, LINK_BUCKETS);
	guard_part(table);
}

/* A record of the settings in another, and of a query */
List *
with_query_text(List *record, const char *text)
{
	return lappend(recorded_settings(record), psprintf(RECORDED_QUERY "=%s", text));
}

/* A part's table, or a view, which can have no constraint trigger but can have a record */
void
mark_part(Oid relid, Oid whole, List *record)
{
	if (get_rel_relkind(relid) == RELKIND_VIEW)
		link_view(relid, PART_TRIGGER, whole, record);
	else
		spi_run("CREATE CONSTRAINT TRIGGER " PART_TRIGGER " AFTER DELETE ON %s FROM %s"
				" FOR EACH ROW WHEN (false) EXECUTE FUNCTION %s._sc_link('part')",
				qualified_name(relid), qualified_name(whole), extension_prefix());
}
