/*
 * record.c
 *		What a count records beside its query: settings, and the names that it read.
 *
 * The record is the arguments of the link on the query's view, each 'name=value'.
 */
#include "postgres.h"

#include "access/sysattr.h"
#include "optimizer/optimizer.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"

#include "support/sql.h"
#include "track/catalog/catalog.h"

/* NULL unless the entry has this name */
static const char *
value_in(const char *entry, const char *name)
{
	size_t length = strlen(name);

	return strncmp(entry, name, length) == 0 && entry[length] == '='
			   ? entry + length + 1
			   : NULL;
}

List *
recorded_values(List *record, const char *name)
{
	List *values = NIL;
	ListCell *cell;

	foreach(cell, record)
		if (value_in(lfirst(cell), name) != NULL)
			values = lappend(values, unconstify(char *, value_in(lfirst(cell), name)));
	return values;
}

/* NULL if there is none */
const char *
recorded_value(List *record, const char *name)
{
	List *values = recorded_values(record, name);

	return values != NIL ? linitial(values) : NULL;
}

/* Is this what the count's table or its schema was called? */
bool
record_has_name(List *record, const char *name)
{
	const char *schema = recorded_value(record, RECORDED_SCHEMA);
	const char *table = recorded_value(record, RECORDED_TABLE);

	return (schema != NULL && strcmp(schema, name) == 0) ||
		   (table != NULL && strcmp(table, name) == 0);
}

bool
is_suspended(List *record)
{
	return recorded_value(record, RECORDED_QUERY) != NULL;
}

/* A list of 'name=value', or NIL if the query's view has lost its link */
List *
record_of(Oid view, Oid query)
{
	const CountTrigger *link = find_count_trigger(view, query, LINKS_QUERY);

	return link != NULL ? link->arguments : NIL;
}

/* The entries that are not about the query */
List *
recorded_settings(List *record)
{
	List *settings = NIL;
	ListCell *cell;

	foreach(cell, record)
		if (value_in(lfirst(cell), RECORDED_SCHEMA) == NULL &&
			value_in(lfirst(cell), RECORDED_TABLE) == NULL &&
			value_in(lfirst(cell), RECORDED_COLUMN) == NULL &&
			value_in(lfirst(cell), RECORDED_CAST) == NULL &&
			value_in(lfirst(cell), RECORDED_QUERY) == NULL)
			settings = lappend(settings, lfirst(cell));
	return settings;
}

/* Those that the query names anywhere, ascending.  A dump keeps that order. */
List *
named_columns(const TrackedQuery *query)
{
	Bitmapset *columns = NULL;
	List *attnums = NIL;
	int member = -FirstLowInvalidHeapAttributeNumber;

	pull_varattnos(query_clauses(query), 1, &columns);
	while ((member = bms_next_member(columns, member)) >= 0)
		attnums = lappend_int(attnums, member + FirstLowInvalidHeapAttributeNumber);
	return attnums;
}

/* A record of these settings, and of the query's names as they are now */
List *
with_names(List *settings, const TrackedQuery *query)
{
	List *record = list_copy(settings);
	ListCell *cell;

	record =
		lappend(record, psprintf(RECORDED_SCHEMA "=%s",
								 get_namespace_name(get_rel_namespace(query->source))));
	record =
		lappend(record, psprintf(RECORDED_TABLE "=%s", get_rel_name(query->source)));
	foreach(cell, named_columns(query))
		record = lappend(
			record,
			psprintf(RECORDED_COLUMN "=%s",
					 get_attname(query->source, (AttrNumber) lfirst_int(cell), false)));
	return record;
}

/* A view can have no constraint trigger, so its link names the counter in WHEN. */
void
link_view(Oid query, const char *trigger, Oid view, List *record)
{
	StringInfoData arguments;
	ListCell *cell;

	initStringInfo(&arguments);
	foreach(cell, record)
		appendStringInfo(&arguments, "%s%s", arguments.len > 0 ? ", " : "",
						 quote_literal_cstr(lfirst(cell)));
	spi_run(
		"CREATE OR REPLACE TRIGGER %s AFTER DELETE ON %s WHEN ('%u'::regclass IS NULL) "
		"EXECUTE FUNCTION %s._sc_link(%s)",
		trigger, qualified_name(query), view, extension_prefix(), arguments.data);
}

void
link_query(Oid view, Oid query, List *record)
{
	link_view(query, LINK_TRIGGER, view, record);
}

void
refuse_if_suspended(Oid view, List *record)
{
	if (is_suspended(record))
		ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				errmsg("tracked count \"%s\" is suspended", get_rel_name(view)),
				errhint("Run: CALL %s.sc_retrack(%s);", extension_prefix(),
						quote_literal_cstr(qualified_name(view))));
}
