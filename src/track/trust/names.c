/*
 * names.c
 *		What the names in a count's record mean now.
 *
 * The query's view follows its table and columns through renames, as any view does.  The
 * names tell a plain rename from a swap, after which a name means something new.
 */
#include "postgres.h"

#include "catalog/namespace.h"
#include "nodes/nodeFuncs.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/ruleutils.h"

#include "ddl/ddl.h"
#include "track/trust/trust.h"

/* What the recorded names mean now */
typedef struct Meanings
{
	Oid old_table;
	Oid new_table;
	List *old_columns; /* attribute numbers */
	List *new_columns;
	const char *changed; /* a name that has a new meaning, if any has */
	int rti;
} Meanings;

/* A name that no longer means anything has been plainly renamed, and keeps its object. */
static Meanings
meanings_of(List *record, const TrackedQuery *query)
{
	const char *schema = recorded_value(record, RECORDED_SCHEMA);
	const char *table = recorded_value(record, RECORDED_TABLE);
	List *names = recorded_values(record, RECORDED_COLUMN);
	Meanings meanings = {query->source, query->source, named_columns(query)};
	Oid named = schema != NULL && table != NULL
					? get_relname_relid(table, get_namespace_oid(schema, true))
					: InvalidOid;
	ListCell *cell;

	if (OidIsValid(named) && named != query->source &&
		(get_rel_relkind(named) == RELKIND_RELATION ||
		 get_rel_relkind(named) == RELKIND_PARTITIONED_TABLE))
	{
		meanings.new_table = named;
		meanings.changed = psprintf("table %s", qualified_name(named));
	}
	foreach(cell, meanings.old_columns)
	{
		char *present =
			get_attname(query->source, (AttrNumber) lfirst_int(cell), false);
		char *name = list_length(names) == list_length(meanings.old_columns)
						 ? list_nth(names, foreach_current_index(cell))
						 : present;
		AttrNumber attnum = get_attnum(meanings.new_table, name);

		if (attnum == InvalidAttrNumber)
			attnum = get_attnum(meanings.new_table, present);
		else if (attnum != lfirst_int(cell) && meanings.changed == NULL)
			meanings.changed = psprintf("column %s", quote_identifier(name));
		meanings.new_columns = lappend_int(meanings.new_columns, attnum);
	}
	return meanings;
}

/* Points each Var of the source at the column that its recorded name now means. */
static bool
use_new_columns(Node *node, void *arg)
{
	const Meanings *meanings = arg;
	Var *column = (Var *) node;
	ListCell *old;
	ListCell *new;

	if (node == NULL)
		return false;
	if (!IsA(node, Var))
		return expression_tree_walker(node, use_new_columns, arg);

	forboth(old, meanings->old_columns, new, meanings->new_columns)
	{
		if (column->varno != meanings->rti || column->varattno != lfirst_int(old))
			continue;
		if (lfirst_int(new) == InvalidAttrNumber)
			ereport(ERROR, errcode(ERRCODE_UNDEFINED_COLUMN),
					errmsg("column \"%s\" of relation \"%s\" does not exist",
						   get_attname(meanings->old_table, column->varattno, false),
						   get_rel_name(meanings->new_table)),
					errhint("Give sc_retrack a query for the new table."));
		column->varattno = column->varattnosyn = (AttrNumber) lfirst_int(new);
		break;
	}
	return false;
}

/* The count's columns may have been renamed in its view alone. */
static void
use_names_of_view(Query *query, Oid view)
{
	ListCell *cell;

	foreach(cell, query->targetList)
	{
		TargetEntry *target = lfirst(cell);
		char *name = get_attname(view, target->resno, true);

		if (!target->resjunk && name != NULL)
			target->resname = name;
	}
}

/* A count's query, or NULL if it has lost it */
static Query *
linked_query(Oid view, const TrackedParts *parts)
{
	return find_count_trigger(view, parts->query, LINKS_QUERY) != NULL
			   ? query_of_view(parts->query)
			   : NULL;
}

/* The caller has checked the count's links. */
static char *
query_text(Oid view, const TrackedParts *parts, List *record)
{
	Query *query = linked_query(view, parts);
	TrackedQuery analyzed;
	Meanings meanings;

	if (is_suspended(record))
		return pstrdup(recorded_value(record, RECORDED_QUERY));
	if (query == NULL)
		elog(ERROR, "tracked count %u has no query", view);

	analyzed = analyze_query(query, parts->inserts_only);
	meanings = meanings_of(record, &analyzed);
	meanings.rti = find_source(query);
	(void) query_tree_walker(query, use_new_columns, &meanings, QTW_IGNORE_JOINALIASES);
	replace_source(query, meanings.new_table);
	use_names_of_view(query, view);
	return pg_get_querydef(query, false);
}

/* A query's text is printed and read under these, whichever sessions do so. */
static int
pin_recorded_settings(List *record)
{
	int guc_level = NewGUCNestLevel();

	pin_count_settings(resolve_settings(record));
	return guc_level;
}

/* A count's query, of whatever its recorded names mean now */
Query *
query_by_recorded_names(Oid view, const TrackedParts *parts)
{
	List *record = record_of(view, parts->query);
	int guc_level = pin_recorded_settings(record);
	Query *query =
		parse_adjusted_query(query_text(view, parts, record), untype_literals);

	AtEOXact_GUC(false, guc_level);
	return query;
}

/* The lossy casts of a count's query, with the types that it last counted */
static List *
casts_of_count(Oid view, const TrackedParts *parts)
{
	List *record = record_of(view, parts->query);
	TrackedQuery query;

	if (is_suspended(record))
		return recorded_values(record, RECORDED_CAST);
	query = analyze_query(query_of_view(parts->query), parts->inserts_only);
	return lossy_casts(&query);
}

/*
 * The record that suspends a count, after which any trigger that it still has does
 * nothing.  Its query names the table and the columns that it counts.
 */
List *
suspended_record(Oid view, const TrackedParts *parts)
{
	List *record = record_of(view, parts->query);
	int guc_level = pin_recorded_settings(record);
	ListCell *cell;

	record =
		lappend(record, psprintf(RECORDED_QUERY "=%s", query_text(view, parts, NIL)));
	AtEOXact_GUC(false, guc_level);
	foreach(cell, casts_of_count(view, parts))
		record = lappend(record, psprintf(RECORDED_CAST "=%s", (char *) lfirst(cell)));
	return record;
}

/* Such as "table public.orders", or NULL if every recorded name means what it did */
const char *
name_with_new_meaning(const Tracker *tracker)
{
	return meanings_of(record_of(tracker->table->view, tracker->parts.query),
					   &tracker->query)
		.changed;
}

/* A suspended count keeps those that it has. */
static void
write_names(Oid view, bool replace)
{
	int guc_level = begin_ddl("CREATE TRIGGER");
	TrackedParts parts;
	Query *query;

	if (read_parts(view, &parts) && (query = linked_query(view, &parts)) != NULL)
	{
		List *record = record_of(view, parts.query);

		if (!is_suspended(record))
		{
			TrackedQuery analyzed = analyze_query(query, parts.inserts_only);
			List *settings = recorded_settings(record);
			List *names = replace || recorded_value(record, RECORDED_TABLE) == NULL
							  ? with_names(NIL, &analyzed)
							  : list_difference_ptr(record, settings);

			if (settings == NIL)
				settings = default_settings_to_record();
			if (replace ||
				list_length(settings) + list_length(names) > list_length(record))
				link_query(view, parts.query, list_concat(settings, names));
		}
	}
	end_ddl(guc_level);
}

/* 1.0 recorded neither names nor settings. */
void
complete_record(Oid view)
{
	write_names(view, false);
}

/* Names go with columns by position, so they fit only one query. */
void
record_names_of_new_query(Oid view)
{
	write_names(view, true);
}

/* Adds a hint to an error that only a new query would cure. */
static void
ask_for_query(void *arg)
{
	int category = ERRCODE_TO_CATEGORY(geterrcode());

	if (category == ERRCODE_FEATURE_NOT_SUPPORTED ||
		category == ERRCODE_DATA_EXCEPTION ||
		(category == ERRCODE_SYNTAX_ERROR_OR_ACCESS_RULE_VIOLATION &&
		 geterrcode() != ERRCODE_INSUFFICIENT_PRIVILEGE))
		errhint("Give sc_retrack a query that fits the table as it is now.");
}

/* The count's own query for sc_retrack, or an error if the user has to give one */
Query *
reread_query(Oid view, const TrackedParts *parts)
{
	ErrorContextCallback context = {error_context_stack, ask_for_query};
	TrackedQuery analyzed;
	Query *query;

	error_context_stack = &context;
	query = query_by_recorded_names(view, parts);
	analyzed = analyze_query(query, parts->inserts_only);
	refuse_mutable(&analyzed);
	error_context_stack = context.previous;
	refuse_new_casts(view, &analyzed, casts_of_count(view, parts));
	return query;
}
