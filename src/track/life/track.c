/*
 * track.c
 *		sc_track and sc_untrack.
 *
 * sc_track takes two transactions.  The first creates the parts, marked as
 * backfilling, and last of all the triggers, so that writers are held as
 * briefly as can be.  The second is a repair, which they do not notice.
 */
#include "postgres.h"

#include "catalog/namespace.h"
#include "utils/builtins.h"
#include "utils/guc.h"
#include "utils/lsyscache.h"
#include "utils/snapmgr.h"
#include "utils/varlena.h"

#include "support/arguments.h"
#include "support/pinning.h"
#include "support/procedure.h"
#include "support/sql.h"
#include "support/subtransaction.h"
#include "support/version.h"
#include "table/privileges.h"
#include "track/life/life.h"

PG_FUNCTION_INFO_V1(sc_track);
PG_FUNCTION_INFO_V1(sc_untrack);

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

/* Returns the view. */
static Oid
create_any_count(text *name, char *query_text, bool inserts_only)
{
	NewCount count = {.view = resolve_new_view(name),
					  .parsed = parse_query(query_text),
					  .inserts_only = inserts_only};
	bool is_compound = !inserts_only && compound_counts->is_needed_for(count.parsed);
	int guc_level;
	Oid view;

	if (!is_compound)
		count.query = analyze_query(count.parsed, inserts_only);
	count.definition = named_after(&count.view, count.view.schema, "query");
	count.buckets = named_after(&count.view, count.view.schema, "buckets");
	count.state = named_after(&count.view, count.view.schema, "state");

	guc_level = pin_session_settings();
	count.settings = settings_to_record();
	view = is_compound ? compound_counts->create(&count) : create_count(&count);
	if (!is_compound)
		warn_of_row_security(view);
	AtEOXact_GUC(false, guc_level);
	return view;
}

/* Holding one table's writers while we wait for another's could deadlock with them. */
void
start_counting_all(Oid view, bool can_commit)
{
	List *counts = compound_counts->is_one(view) ? compound_counts->bases(view)
												 : list_make1_oid(view);
	ListCell *cell;

	foreach(cell, counts)
	{
		int guc_level = pin_session_settings();

		PushActiveSnapshot(GetTransactionSnapshot());
		start_counting(lfirst_oid(cell));
		PopActiveSnapshot();
		AtEOXact_GUC(false, guc_level);
		if (can_commit)
			SPI_commit_and_chain();
	}
}

void
drop_any_count(Oid view)
{
	if (compound_counts->is_one(view))
		compound_counts->untrack(view);
	else
		drop_count(view);
}

/* With any replacement that sc_retrack has left behind */
static void
untrack(Oid view)
{
	Oid replacement;

	if (!compound_counts->is_one(view))
		(void) lock_source_first(view, AccessExclusiveLock);
	replacement = replacement_of(view);
	drop_any_count(view);
	if (OidIsValid(replacement))
		drop_any_count(replacement);
}

static void
backfill(Oid view)
{
	if (compound_counts->is_one(view))
		compound_counts->fill(view);
	else
		(void) repair(view, NULL);
}

/*
 * An interrupted backfill is left to be finished.  One that met a row it cannot
 * count is removed, or its triggers would refuse to let that row be corrected.
 */
static void
backfill_or_remove(Oid view)
{
	ErrorData *failure = try_on_relation(backfill, view);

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
	require_current_catalog();
	can_commit = connect_procedure(fcinfo);
	if (!can_commit)
		require_read_committed("sc_track");

	PushActiveSnapshot(GetTransactionSnapshot());
	view = create_any_count(name, query, inserts_only);
	PopActiveSnapshot();
	start_counting_all(view, can_commit);
	if (can_commit)
		backfill_or_remove(view);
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
	refuse_hidden_part(view);
	compound_counts->refuse_if_built_on(view, "untrack");
	if (!compound_counts->is_one(view))
		refuse_dependents_of_count(view);
	untrack(view);
	spi_finish();
	PG_RETURN_VOID();
}
