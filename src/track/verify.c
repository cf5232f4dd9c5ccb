/*
 * verify.c
 *		Comparing a tracked count with its query.
 *
 * PostgreSQL runs the user's own query, so this checks our counting rather
 * than repeating it.  Both sides are read in the caller's snapshot.
 */
#include "postgres.h"

#include "executor/tstoreReceiver.h"
#include "funcapi.h"
#include "utils/builtins.h"
#include "utils/ruleutils.h"

#include "admin/admin.h"
#include "table/privileges.h"
#include "table/role.h"
#include "table/sql.h"
#include "track/track.h"

PG_FUNCTION_INFO_V1(sc_verify);

/* The query's columns are c0, c1, ... here.  These list its keys or the others. */
static char *
list_columns(const TrackedQuery *query, bool keys, bool with_names)
{
	StringInfoData sql;
	ListCell *cell;

	initStringInfo(&sql);
	foreach(cell, query->targets)
	{
		const TargetEntry *target = lfirst(cell);

		if ((position_in(query->keys, target->expr) >= 0) != keys)
			continue;
		appendStringInfo(&sql, "%sc%d", sql.len > 0 ? ", " : "",
						 foreach_current_index(cell));
		if (with_names)
			appendStringInfo(&sql, " AS %s", quote_identifier(target->resname));
	}
	return sql.data;
}

static char *
as_json(const TrackedQuery *query, bool keys)
{
	return psprintf("(SELECT to_jsonb(j.*) FROM (SELECT %s) j)",
					list_columns(query, keys, true));
}

/* Groups are matched up by all their keys, so those that a query leaves out are added. */
static Query *
with_all_keys(Query *query)
{
	int added = 0;
	ListCell *cell;

	foreach(cell, query->targetList)
	{
		TargetEntry *target = lfirst(cell);

		if (target->resjunk)
			target->resname = psprintf("sc_key_%d", ++added);
		target->resjunk = false;
	}
	return query;
}

/* GROUP BY matches the two sides up, since it takes NULL keys as equal. */
static char *
comparison_sql(const Tracker *tracker)
{
	Query *definition = with_all_keys(query_of_view(tracker->parts.query));
	TrackedQuery analyzed = analyze_query(definition, false);
	const TrackedQuery *query = &analyzed;
	char *grouping = query->keys != NIL ? list_columns(query, true, false) : "()";
	StringInfoData aliases;

	initStringInfo(&aliases);
	for (int i = 0; i < list_length(query->targets); i++)
		appendStringInfo(&aliases, ", c%d", i);
	return psprintf(
		"SELECT * FROM (SELECT %s AS key,"
		" (array_agg(%s) FILTER (WHERE is_query))[1] AS expected,"
		" (array_agg(%s) FILTER (WHERE NOT is_query))[1] AS actual"
		" FROM (SELECT true, * FROM (%s) query UNION ALL SELECT false, * FROM (%s) counts) sides (is_query%s)"
		" GROUP BY %s) compared WHERE expected IS DISTINCT FROM actual ORDER BY key",
		as_json(query, true), as_json(query, false), as_json(query, false),
		pg_get_querydef(definition, false),
		counts_sql(query, tracker->table->relid, stored_column_names(tracker->table),
				   "true"),
		aliases.data, grouping);
}

Datum
sc_verify(PG_FUNCTION_ARGS)
{
	Oid view = DatumGetObjectId(required_argument(fcinfo, 0, "counters").value);
	ReturnSetInfo *result = (ReturnSetInfo *) fcinfo->resultinfo;
	DestReceiver *dest = CreateDestReceiver(DestTuplestore);
	Tracker *tracker;
	SavedRole saved;

	counter_check_privilege(view, ACL_SELECT);
	if (lock_source_first(view, AccessShareLock).inserts_only)
		refuse_for_inserts_only(view, "verify");
	tracker = tracker_open(view, AccessShareLock);
	check_row_security(tracker->parts.source, tracker->table->owner);

	InitMaterializedSRF(fcinfo, 0);
	SetTuplestoreDestReceiverParams(dest, result->setResult, CurrentMemoryContext,
									false, result->setDesc,
									"unexpected result of comparison");
	become_owner(tracker->table->owner, true, &saved);
	pin_count_settings(tracker->settings);
	spi_read_into(comparison_sql(tracker), CURSOR_OPT_PARALLEL_OK, dest);
	restore_role(&saved);
	return (Datum) 0;
}
