/*
 * track.c
 *		sc_track and sc_untrack.
 *
 * sc_track takes two transactions.  The first creates the parts, marked as
 * backfilling, and last of all the triggers, so that writers are held as
 * briefly as can be.  The second is a repair, which they do not notice.
 */
#include "postgres.h"

#include "access/xact.h"
#include "catalog/namespace.h"
#include "catalog/pg_inherits.h"
#include "commands/defrem.h"
#include "miscadmin.h"
#include "parser/analyze.h"
#include "parser/parser.h"
#include "storage/lmgr.h"
#include "utils/builtins.h"
#include "utils/guc.h"
#include "utils/lsyscache.h"
#include "utils/ruleutils.h"
#include "utils/snapmgr.h"
#include "utils/varlena.h"

#include "admin/admin.h"
#include "table/pinning.h"
#include "table/privileges.h"
#include "table/sql.h"
#include "track/track.h"

PG_FUNCTION_INFO_V1(sc_track);
PG_FUNCTION_INFO_V1(sc_untrack);

/* A relation that we are about to create */
typedef struct NewRelation
{
	Oid schema;
	char *name;
	char *qualified;
} NewRelation;

/* Makes an error's position point into the query, not into the CALL. */
static void
locate_error_in_query(void *text)
{
	int position = geterrposition();

	if (position > 0)
	{
		errposition(0);
		internalerrposition(position);
		internalerrquery(text);
	}
}

/* Names resolve through the caller's search_path, this once. */
static Query *
parse_query(char *text)
{
	ErrorContextCallback context = {error_context_stack, locate_error_in_query, text};
	List *statements;
	SelectStmt *select;
	Query *query;

	error_context_stack = &context;
	statements = raw_parser(text, RAW_PARSE_DEFAULT);
	if (list_length(statements) != 1)
		refuse_query(statements == NIL ? "no statement" : "more than one statement",
					 "Give one SELECT.");
	select = (SelectStmt *) linitial_node(RawStmt, statements)->stmt;
	if (!IsA(select, SelectStmt) || select->intoClause != NULL)
		refuse_query("a statement other than SELECT", "Give one SELECT.");
	query = parse_analyze_fixedparams(linitial(statements), text, NULL, 0, NULL);
	error_context_stack = context.previous;
	if (query->commandType != CMD_SELECT)
		refuse_query("INTO", "Leave it out.");
	return query;
}

static NewRelation
new_relation(Oid schema, char *name)
{
	return (NewRelation){schema, name,
						 quote_qualified_identifier(get_namespace_name(schema), name)};
}

static NewRelation
named_after(const NewRelation *view, const char *suffix)
{
	return new_relation(view->schema, ChooseRelationName(view->name, NULL, suffix,
														 view->schema, false));
}

static Oid
oid_of(const NewRelation *relation)
{
	return get_relname_relid(relation->name, relation->schema);
}

static NewRelation
resolve_new_view(text *name)
{
	RangeVar *wanted = makeRangeVarFromNameList(textToQualifiedNameList(name));
	Oid schema = RangeVarGetAndCheckCreationNamespace(wanted, NoLock, NULL);

	if (isAnyTempNamespace(schema))
		ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
				errmsg("a tracked count cannot be temporary"));
	if (OidIsValid(get_relname_relid(wanted->relname, schema)))
		ereport(ERROR, errcode(ERRCODE_DUPLICATE_TABLE),
				errmsg("relation \"%s\" already exists", wanted->relname));
	return new_relation(schema, wanted->relname);
}

/* The triggers will show the owner every value that the query reads. */
static void
check_source_privileges(const TrackedQuery *query)
{
	bool may_select =
		pg_class_aclcheck(query->source, GetUserId(), ACL_SELECT) == ACLCHECK_OK;
	bool may_select_columns = query->columns != NIL;
	ListCell *cell;

	foreach(cell, query->columns)
		if (pg_attribute_aclcheck(query->source, (AttrNumber) lfirst_int(cell),
								  GetUserId(), ACL_SELECT) != ACLCHECK_OK)
			may_select_columns = false;
	if (!(may_select || may_select_columns) ||
		pg_class_aclcheck(query->source, GetUserId(), ACL_TRIGGER) != ACLCHECK_OK)
		ereport(ERROR, errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
				errmsg("permission denied for table %s", get_rel_name(query->source)),
				errdetail(
					"Tracking a table takes the SELECT and TRIGGER privileges on it."));
}

static void
create_view_triggers(const NewRelation *view, const NewRelation *query)
{
	spi_run("CREATE TRIGGER sc_write INSTEAD OF INSERT OR UPDATE OR DELETE ON %s "
			"FOR EACH ROW EXECUTE FUNCTION %s._sc_track_refuse()",
			view->qualified, extension_prefix());
	spi_run("CREATE TRIGGER sc_refuse_write BEFORE INSERT OR UPDATE OR DELETE ON %s "
			"EXECUTE FUNCTION %s._sc_track_refuse()",
			view->qualified, extension_prefix());

	/* A view can have no constraint trigger, so its link names the counter in WHEN. */
	spi_run("CREATE TRIGGER " LINK_TRIGGER
			" AFTER DELETE ON %s WHEN ('%u'::regclass IS NULL) "
			"EXECUTE FUNCTION %s._sc_link(%s)",
			query->qualified, oid_of(view), extension_prefix(), settings_to_record());
}

static Oid
create_parts(const NewRelation *view, Query *parsed, const TrackedQuery *query,
			 bool inserts_only)
{
	NewRelation definition = named_after(view, "query");
	NewRelation buckets = named_after(view, "buckets");
	NewRelation state = named_after(view, "state");
	List *names = choose_column_names(query);

	spi_run("CREATE VIEW %s AS %s", definition.qualified,
			pg_get_querydef(parsed, false));
	create_bucket_table(buckets.qualified, query, names);
	set_leaf_options(oid_of(&buckets));
	spi_run("CREATE TABLE %s (state text NOT NULL) USING heap", state.qualified);
	spi_run("ALTER TABLE %s REPLICA IDENTITY FULL", state.qualified);
	spi_run(
		"CREATE VIEW %s AS %s AND %s._sc_track_ready('%u'::regclass, '%u'::regclass, "
		"'%u'::regclass, %s)",
		view->qualified, counts_sql(query, buckets.qualified, names),
		extension_prefix(), oid_of(&state), oid_of(&definition), query->source,
		inserts_only ? "true" : "false");
	create_view_triggers(view, &definition);
	create_link(oid_of(&buckets), oid_of(view), tracked_kind.name);
	create_link(oid_of(&state), oid_of(view), LINK_STATE);
	return oid_of(view);
}

static Oid
start_tracking(text *name, char *query_text, bool inserts_only)
{
	NewRelation view = resolve_new_view(name);
	Query *parsed = parse_query(query_text);
	TrackedQuery query = analyze_query(parsed, inserts_only);
	int guc_level;
	Tracker *tracker;

	check_source_privileges(&query);
	check_source(query.source, GetUserId());
	guc_level = pin_session_settings();
	refuse_mutable(&query);
	tracker = tracker_open(create_parts(&view, parsed, &query, inserts_only),
						   RowExclusiveLock);
	refuse_changed_operators(&query, &tracker->query);
	add_state(tracker, STATE_BACKFILLING);
	create_source_triggers(tracker);
	AtEOXact_GUC(false, guc_level);
	return tracker->table->view;
}

static void
untrack(Oid view)
{
	TrackedParts parts = lock_source_first(view, AccessExclusiveLock);
	int guc_level = pin_session_settings();
	bool has_query;
	ListCell *cell;

	(void) find_all_inheritors(parts.source, AccessExclusiveLock, NULL);
	LockRelationOid(view, AccessExclusiveLock);
	has_query = find_count_trigger(view, parts.query, LINKS_QUERY) != NULL;

	/* Without these in the way, DROP VIEW stops at what the user built on the view. */
	foreach(cell, triggers_of_count(view, NULL))
		if (!((CountTrigger *) lfirst(cell))->is_clone)
			drop_trigger(((CountTrigger *) lfirst(cell))->oid);
	spi_run("DROP VIEW %s", qualified_name(view));
	if (has_query)
		spi_run("DROP VIEW %s", qualified_name(parts.query));
	AtEOXact_GUC(false, guc_level);
}

static void
backfill(Oid view)
{
	(void) repair(view);
}

/*
 * An interrupted backfill is left to be finished.  One that met a row it cannot
 * count is removed, or its triggers would refuse to let that row be corrected.
 */
static void
backfill_or_remove(Oid view)
{
	ErrorData *failure = attempt_on_counter(backfill, view);

	if (failure == NULL)
		return;
	if (error_is_lasting(failure) && get_rel_name(view) != NULL)
	{
		PushActiveSnapshot(GetTransactionSnapshot());
		untrack(view);
		PopActiveSnapshot();
		SPI_commit();
	}
	ReThrowError(failure);
}

/* sc_track(name text, query text, inserts_only boolean) */
Datum
sc_track(PG_FUNCTION_ARGS)
{
	text *name = DatumGetTextPP(required_argument(fcinfo, 0, "name").value);
	char *query = TextDatumGetCString(required_argument(fcinfo, 1, "query").value);
	bool inserts_only =
		DatumGetBool(required_argument(fcinfo, 2, "inserts_only").value);
	bool can_commit;
	Oid view;

	check_can_write("sc_track()");
	can_commit = connect_procedure(fcinfo);
	if (!can_commit && IsolationUsesXactSnapshot())
		ereport(
			ERROR, errcode(ERRCODE_ACTIVE_SQL_TRANSACTION),
			errmsg(
				"sc_track cannot run inside a REPEATABLE READ or SERIALIZABLE transaction"),
			errdetail(
				"The transaction's snapshot could miss rows that have to be counted."),
			errhint("Call it outside a transaction block, or at READ COMMITTED."));

	PushActiveSnapshot(GetTransactionSnapshot());
	view = start_tracking(name, query, inserts_only);
	PopActiveSnapshot();
	if (can_commit)
	{
		SPI_commit_and_chain();
		backfill_or_remove(view);
	}
	else
		backfill(view);
	finish_procedure(can_commit);
	PG_RETURN_VOID();
}

Datum
sc_untrack(PG_FUNCTION_ARGS)
{
	Oid view = DatumGetObjectId(required_argument(fcinfo, 0, "counters").value);

	check_can_write("sc_untrack()");
	check_owner(view);
	spi_connect();
	untrack(view);
	spi_finish();
	PG_RETURN_VOID();
}
