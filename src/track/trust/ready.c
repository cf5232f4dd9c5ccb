/*
 * ready.c
 *		Whether a tracked count may be read, and the error if not.
 */
#include "postgres.h"

#include "access/xact.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"

#include "monitor/monitor.h"
#include "table/node.h"
#include "table/table.h"
#include "track/trust/trust.h"
#include "worker/upkeep.h"

PG_FUNCTION_INFO_V1(sc_track_ready);

/* With the reasons that have no row in the state table */
static State
state_of_parts(const TrackedParts *parts)
{
	State state = read_state(parts->state);

	if ((state.name == NULL || state.is_newer) &&
		(is_about_to_be_stale(state.view) || !triggers_cover_source(state.view, parts)))
	{
		state.name = STATE_STALE;
		state.is_newer = false;
		state.lasts = true;
	}
	return state;
}

/* NULL if the count is ready */
const char *
current_state(const TrackedParts *parts)
{
	State state = state_of_parts(parts);

	return state.is_newer ? NULL : state.name;
}

void
refuse_old_snapshot(Oid view)
{
	ereport(
		ERROR, errcode(ERRCODE_T_R_SERIALIZATION_FAILURE),
		errmsg("tracked count \"%s\" is stale for this snapshot", get_rel_name(view)),
		errdetail(
			"It was filled, or its table's partitions changed, after the snapshot "
			"was taken."),
		errhint("The transaction might succeed if retried."));
}

/* For a state that has a name */
static void
refuse_read(const State *state, const TrackedParts *parts)
{
	char *name = get_rel_name(count_shown_for(state->view));
	char *literal = quote_literal_cstr(qualified_name(count_shown_for(state->view)));

	Assert(state->name != NULL);
	if (state->is_newer || !state->lasts)
		refuse_old_snapshot(count_shown_for(state->view));
	if (strcmp(state->name, STATE_BACKFILLING) == 0)
		ereport(
			ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
			errmsg("tracked count \"%s\" has not finished its backfill", name),
			errhint(
				"If sc_track was interrupted, remove the count with sc_untrack(), or to "
				"finish it, run: SELECT %s.sc_repair(%s);",
				extension_prefix(), literal));
	refuse_if_suspended(state->view, record_of(state->view, parts->query));
	if (can_recount(parts))
		request_mending();
	ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
			errmsg("tracked count \"%s\" is stale", name),
			errdetail("Its table, its triggers or its own parts were changed in a way "
					  "that it could not follow."),
			errhint("Run: %s;", recount_sql(state->view, parts)));
}

/* A subscriber's bucket table is empty until its first copy. */
static void
refuse_unfinished_copy(Oid view)
{
	const CounterTable *table = table_if_cached(view);

	if (is_being_copied(table != NULL ? table->relid : bucket_table_of(view)))
		ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				errmsg("tracked count \"%s\" is being copied from its publisher",
					   get_rel_name(count_shown_for(view))),
				errhint("Wait until pg_subscription_rel shows its tables as ready."));
}

/*
 * Could a reader whose snapshot is older than the source's partitions read the source in it?
 * At READ COMMITTED a statement that does has waited for the change before taking its snapshot.
 * The others get the counts as they were, so that partitions come and go without failing them.
 */
static bool
would_notice_partitions(Oid view)
{
	return IsolationUsesXactSnapshot() || view_reads_source(view);
}

/* Raises an error unless the count may be read in the active snapshot. */
void
require_ready(const TrackedParts *parts)
{
	State state = state_of_parts(parts);

	if (state.name != NULL)
		refuse_read(&state, parts);
	if (state.is_repartitioned && would_notice_partitions(state.view))
		refuse_old_snapshot(count_shown_for(state.view));
	if (state.is_unverified)
	{
		request_mending();
		refuse_unfinished_restore(state.view);
	}
	refuse_unfinished_copy(state.view);
	check_row_security(parts->source, state.owner);
	check_reader_of_extremes(state.view, parts->source);
}

/* _sc_track_ready(state, query, source, inserts_only): true, or an error */
Datum
sc_track_ready(PG_FUNCTION_ARGS)
{
	/* A join may ask again for each row, under the same snapshot. */
	if (fcinfo->flinfo->fn_extra == NULL)
	{
		require_ready(&(TrackedParts){PG_GETARG_OID(0), PG_GETARG_OID(1),
									  PG_GETARG_OID(2), PG_GETARG_BOOL(3)});
		fcinfo->flinfo->fn_extra = fcinfo->flinfo;
	}
	PG_RETURN_BOOL(true);
}

/* The statement that makes a stale count readable.  A subscriber may not correct a copy. */
char *
recount_sql(Oid view, const TrackedParts *parts)
{
	return !can_recount(parts) || needs_retracking(view) ||
				   is_copy_of_publisher(bucket_table_of(view))
			   ? call_sql("CALL", "sc_retrack", view)
			   : call_sql("SELECT", "sc_repair", view);
}
