/*
 * retrack.c
 *		sc_retrack: giving a tracked count a new query.
 *
 * It tracks the query as a second count, fills that, and switches (switch.c).  Each
 * step commits, and until the last the old count is as it was.
 *
 * Locking rules: throughout, ShareUpdateExclusiveLock on the view keeps out repairs,
 * index builds and other calls, and ShareLock on its query keeps out DELETE (expire.c).
 */
#include "postgres.h"

#include "miscadmin.h"
#include "storage/lmgr.h"
#include "storage/proc.h"
#include "storage/procarray.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"
#include "utils/snapmgr.h"

#include "ddl/ddl.h"
#include "index/index.h"
#include "monitor/monitor.h"
#include "support/arguments.h"
#include "support/pinning.h"
#include "support/procedure.h"
#include "support/role.h"
#include "support/sql.h"
#include "support/subtransaction.h"
#include "support/version.h"
#include "table/privileges.h"
#include "track/life/life.h"

PG_FUNCTION_INFO_V1(sc_retrack);

/* Transactions that began before the backfill ended get this long to read the old count. */
#define SNAPSHOT_WAIT_MS 2000
#define SNAPSHOT_POLL_MS 10

/* For fill_replacement, since attempt_on_counter passes only the view */
static const History *history_to_keep;

static void
blame_index(void *name)
{
	errcontext("keeping index \"%s\", which sc_drop_index() can remove", (char *) name);
}

/* They are quickest to make, and hold nobody up, while the table is empty. */
static void
copy_indexes(Oid view, Oid replacement)
{
	const CounterTable *table = counter_open(view, AccessShareLock);
	ListCell *cell;

	foreach(cell, totals_indexes_of(table))
	{
		ErrorContextCallback context = {error_context_stack, blame_index,
										get_rel_name(lfirst_oid(cell))};

		error_context_stack = &context;
		build_index_now(replacement, index_column_list(table, lfirst_oid(cell)), NULL);
		error_context_stack = context.previous;
	}
	copy_hand_made_indexes(table, bucket_table_of(replacement));
}

/* Once a count has no index, its next replacement does without them. */
static bool
indexes_need_bounds(const Count *count)
{
	const CounterTable *table = counter_open(count->view, AccessShareLock);

	return (table->nbounds > 0 || count->is_compound) &&
		   totals_indexes_of(table) != NIL;
}

/* Tells the user if the count's names now mean another table or column. */
static void
announce_move(Oid view)
{
	const Tracker *tracker = tracker_try_open(view, AccessShareLock);
	const char *name = tracker != NULL ? name_with_new_meaning(tracker) : NULL;

	if (name != NULL)
		ereport(NOTICE, errmsg("tracked count \"%s\" moves to what is now %s",
							   get_rel_name(view), name));
}

static void
copy_options(Oid from, Oid to)
{
	char *options = options_clause(from, "SET");

	if (*options != '\0')
		spi_run("ALTER TABLE %s %s", qualified_name(to), options);
}

/* It gets the count's grants at the switch.  Until then, default ones could show too much. */
static void
set_up_parts(const Count *old, Oid replacement)
{
	Count new = count_of(replacement);
	ListCell *cell;

	foreach(cell,
			list_make4_oid(replacement, new.buckets, new.parts.state, new.parts.query))
		if (OidIsValid(lfirst_oid(cell)))
			clear_grants(lfirst_oid(cell));
	copy_options(old->parts.query, new.parts.query);
	copy_options(old->buckets, new.buckets);
	copy_row_security(old->buckets, new.buckets);
}

/* Its hidden tables would reach a subscriber that does not have them. */
static void
refuse_published_compound(Oid view)
{
	ereport(
		ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
		errmsg("cannot retrack \"%s\" to or from joins while new tables are published",
			   get_rel_name(view)),
		errhint(
			"Remove it with sc_untrack(), and track it again, on the subscribers first."));
}

/* Creates the replacement but for its triggers.  Returns what it is to take over, or NULL. */
static const History *
create_replacement(const Count *old, char *query, bool with_bounds)
{
	Oid view = old->view;
	const TrackedParts *parts = &old->parts;
	Oid state = old->is_compound ? old->buckets : parts->state;
	NewCount count = {.view =
						  new_relation(get_rel_namespace(view), replacement_name(view)),
					  .parsed = query != NULL ? parse_query(query) : NULL,
					  .inserts_only = parts->inserts_only};
	const History *history = NULL;
	int guc_level = pin_session_settings();
	bool is_compound;
	SavedRole saved;
	Oid replacement;

	/* Parsing and planning run the owner's functions on constants. */
	become_owner_for_ddl(owner_of(view), &saved);
	if (query == NULL && old->is_compound)
		count.parsed = compound_counts->reread(view);
	else if (query == NULL)
	{
		count.parsed = reread_query(view, parts);
		announce_move(view);
	}
	is_compound = !parts->inserts_only && compound_counts->is_needed_for(count.parsed);
	if (!is_compound)
	{
		count.query = analyze_query(count.parsed, parts->inserts_only);
		if (with_bounds || indexes_need_bounds(old))
			store_extremes(&count.query);
	}
	count.definition =
		named_after(&count.view, get_rel_namespace(parts->query), "query");
	count.buckets =
		named_after(&count.view, get_rel_namespace(old->buckets), "buckets");
	count.state = named_after(&count.view, get_rel_namespace(state), "state");
	count.is_unlogged =
		publishes_new_tables(old->buckets) || publishes_new_tables(state);
	if (count.is_unlogged && (is_compound || old->is_compound))
		refuse_published_compound(view);
	count.settings =
		query != NULL
			? settings_to_record()
			: recorded_settings(old->is_compound ? compound_counts->record(view)
												 : record_of(view, parts->query));
	if (kind_of_count(parts)->plan_history != NULL)
		history = kind_of_count(parts)->plan_history(view, query, &count);

	replacement = is_compound ? compound_counts->create(&count) : create_count(&count);
	check_switchable(view, replacement);
	set_up_parts(old, replacement);
	copy_indexes(view, replacement);
	restore_role(&saved);
	AtEOXact_GUC(false, guc_level);
	return history;
}

/* If there is one.  See lock_for_switch for patience. */
static void
remove_replacement(Oid view, bool patient)
{
	if (!OidIsValid(replacement_of(view)))
		return;
	lock_for_switch(view, patient);
	drop_any_count(replacement_of(view));
}

static void
try_removing_replacement(Oid view)
{
	PushActiveSnapshot(GetTransactionSnapshot());
	remove_replacement(view, false);
	PopActiveSnapshot();
}

static Oid
required_replacement(Oid view)
{
	Oid replacement = replacement_of(view);

	if (!OidIsValid(replacement))
		ereport(ERROR, errcode(ERRCODE_UNDEFINED_TABLE),
				errmsg("the replacement of \"%s\" was dropped", get_rel_name(view)));
	return replacement;
}

/* Unlike removing it, this needs no lock that the source's users hold. */
static void
suspend_replacement(Oid view)
{
	Oid replacement = required_replacement(view);
	int guc_level = pin_session_settings();
	Count count = count_of(replacement);

	PushActiveSnapshot(GetTransactionSnapshot());
	if (!count.is_compound)
		link_query(replacement, count.parts.query,
				   suspended_record(replacement, &count.parts));
	PopActiveSnapshot();
	AtEOXact_GUC(false, guc_level);
}

static void
fill_replacement(Oid view)
{
	Oid replacement = required_replacement(view);

	if (compound_counts->is_one(replacement))
		compound_counts->fill(replacement);
	else
		(void) repair(replacement, history_to_keep);
}

/* The last step, which holds up the count's users for a moment */
static void
finish(Oid view)
{
	int guc_level;

	PushActiveSnapshot(GetTransactionSnapshot());
	lock_for_switch(view, true);
	(void) required_replacement(view);
	compound_counts->refuse_if_built_on(view, "retrack");
	guc_level = pin_session_settings();
	switch_to_replacement(view);
	AtEOXact_GUC(false, guc_level);
	PopActiveSnapshot();
}

/* A snapshot from before the backfill cannot read the replacement, and would get 40001. */
static void
finish_after_older_snapshots(Oid view)
{
	int count;
	VirtualTransactionId *older =
		GetCurrentVirtualXIDs(ReadNextTransactionId() - 1, true, false,
							  PROC_IS_AUTOVACUUM | PROC_IN_VACUUM, &count);

	for (int waited = 0; count > 0 && waited < SNAPSHOT_WAIT_MS;
		 waited += SNAPSHOT_POLL_MS)
	{
		while (count > 0 && VirtualXactLock(older[count - 1], false))
			count--;
		pg_usleep(count > 0 ? SNAPSHOT_POLL_MS * 1000L : 0);
		CHECK_FOR_INTERRUPTS();
	}
	finish(view);
}

/* If a step fails, the replacement goes too, or the source's writers would keep paying for it. */
static void
commit_step(void (*step)(Oid view), Oid view)
{
	ErrorData *failure = try_on_relation(step, view);

	if (failure != NULL && try_on_relation(try_removing_replacement, view) != NULL)
	{
		(void) try_on_relation(suspend_replacement, view);
		ereport(
			WARNING, errmsg("could not remove \"%s\"", replacement_name(view)),
			errhint(
				"The next sc_retrack of the count removes it, or sc_untrack() can."));
	}
	SPI_commit_and_chain();
	if (failure != NULL)
		ReThrowError(failure);
}

/* Returns the count's parts, which cannot change from here on. */
static Count
lock_count(Oid view)
{
	Count count;
	ListCell *cell;

	check_owner(view);
	refuse_hidden_part(view);
	if (compound_counts->is_one(view))
		lock_relation_until_end(view, ShareUpdateExclusiveLock);
	else
		(void) lock_for_refill(view);
	compound_counts->refuse_if_built_on(view, "retrack");
	count = count_of(view);
	foreach(cell, count.is_compound ? compound_counts->sources(view)
									: list_make1_oid(count.parts.source))
	{
		LockRelationOid(lfirst_oid(cell), AccessShareLock);
		refuse_running_write(lfirst_oid(cell));
	}
	lock_relation_until_end(count.parts.query, ShareLock);
	return count;
}

/* The caller is connected to SPI. */
static void
retrack(Oid view, char *query, bool with_bounds, bool can_commit)
{
	Count old = lock_count(view);
	const History *history;

	if (can_commit)
	{
		/* An abort releases these too. */
		LockRelationIdForSession(&(LockRelId){view, MyDatabaseId},
								 ShareUpdateExclusiveLock);
		LockRelationIdForSession(&(LockRelId){old.parts.query, MyDatabaseId},
								 ShareLock);
	}

	PushActiveSnapshot(GetTransactionSnapshot());
	remove_replacement(view, true);
	history = create_replacement(&old, query, with_bounds);
	PopActiveSnapshot();
	start_counting_all(required_replacement(view), can_commit);

	history_to_keep = history;
	if (can_commit)
	{
		commit_step(fill_replacement, view);
		commit_step(finish_after_older_snapshots, view);
		UnlockRelationIdForSession(&(LockRelId){view, MyDatabaseId},
								   ShareUpdateExclusiveLock);
		UnlockRelationIdForSession(&(LockRelId){old.parts.query, MyDatabaseId},
								   ShareLock);
	}
	else
	{
		fill_replacement(view);
		finish(view);
	}
}

/* The kind's store_bounds.  Nothing else about the count may change unasked. */
Oid
retrack_with_bounds(Oid view, bool can_commit)
{
	char *name = get_rel_name(view);
	Oid schema = get_rel_namespace(view);
	const char *moved;

	if (!can_commit)
		require_read_committed("sc_create_index on a min or max");
	(void) lock_count(view);
	if ((moved = name_with_new_meaning(tracker_open(view, AccessShareLock))) != NULL)
		ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				errmsg("cannot index a min or max of \"%s\"", name),
				errdetail(
					"That takes a recount, and %s is no longer the one that it counts.",
					moved),
				errhint("Run: %s;", call_sql("CALL", "sc_retrack", view)));
	ereport(NOTICE, errmsg("counting \"%s\" again, to store its min and max", name));
	retrack(view, NULL, true, can_commit);
	return get_relname_relid(name, schema);
}

/* sc_retrack(counters regclass, query text) */
Datum
sc_retrack(PG_FUNCTION_ARGS)
{
	Oid view = DatumGetObjectId(required_argument(fcinfo, 0, "counters").value);
	char *query = PG_ARGISNULL(1) ? NULL : TextDatumGetCString(PG_GETARG_DATUM(1));
	bool can_commit;

	check_can_write("sc_retrack()");
	require_current_catalog();
	if (!(can_commit = connect_procedure(fcinfo)))
		require_read_committed("sc_retrack");
	retrack(view, query, false, can_commit);
	finish_procedure(can_commit);
	PG_RETURN_VOID();
}
