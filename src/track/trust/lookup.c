/*
 * lookup.c
 *		Looking up, in the source, a stored min or max that is in doubt (table/bounds.h).
 *
 * Snapshot rules: a group's rows and its bounds change in one transaction.  So the lookup
 * is made in the snapshot in which the bounds were read.  A partition that is emptied or leaves
 * does so for older snapshots too, and a reader would get its old count with a new max.  It is
 * refused.  Compaction may store such a max, since the partition's values are among the removed.
 *
 * Locking rules: the view locks the source (source_lock_sql), but a partition is locked only by
 * a lookup.  Compaction does not wait for the source.  A repair judges the bounds in one snapshot
 * and corrects them later, so none is renewed without the lock that repairs take.
 */
#include "postgres.h"

#include "access/xact.h"
#include "storage/lmgr.h"
#include "utils/lsyscache.h"
#include "utils/rls.h"
#include "utils/snapmgr.h"

#include "support/pinning.h"
#include "support/role.h"
#include "support/sql.h"
#include "table/bounds.h"
#include "track/trust/trust.h"

/* It takes the group's keys, and selects a value for each bound. */
static SPIPlanPtr
prepare_lookup(const Tracker *tracker)
{
	const CounterTable *table = tracker->table;
	Oid types[INDEX_MAX_KEYS];
	List *keys = NIL;
	SPIPlanPtr plan;

	for (int i = 0; i < table->nkeys; i++)
	{
		types[i] = table->columns[i].type;
		keys = lappend(keys, psprintf("$%d", i + 1));
	}
	plan = SPI_prepare_cursor(bounds_sql(&tracker->query, keys), table->nkeys, types,
							  CURSOR_OPT_GENERIC_PLAN);
	if (plan == NULL)
		elog(ERROR, "SPI_prepare returned %s", SPI_result_code_string(SPI_result));
	return plan;
}

/* Its text may have names that have changed.  An outer lookup may still be running it. */
static SPIPlanPtr
lookup_plan(const Tracker *tracker, bool may_be_nested)
{
	SPIPlanPtr *kept = &tracker->table->plans[LOOK_UP_BOUNDS];
	SPIPlanPtr plan;

	if (kept_plan_is_usable(*kept))
		return *kept;
	plan = prepare_lookup(tracker);
	if (*kept != NULL && may_be_nested)
		return plan;
	SPI_keepplan(plan);
	if (*kept != NULL)
		SPI_freeplan(*kept);
	return *kept = plan;
}

static void
look_up(const Tracker *tracker, NullableDatum *row, Snapshot snapshot)
{
	const CounterTable *table = tracker->table;
	MemoryContext caller = CurrentMemoryContext;
	bool may_be_nested = inside_counter();
	Datum keys[INDEX_MAX_KEYS];
	char nulls[INDEX_MAX_KEYS];
	SavedRole saved;

	for (int i = 0; i < table->nkeys; i++)
	{
		keys[i] = row[i].value;
		nulls[i] = row[i].isnull ? 'n' : ' ';
	}
	lock_relation_until_end(tracker->parts.source, AccessShareLock);
	check_row_security(tracker->parts.source, table->owner);
	become_owner(table->owner, true, &saved);
	pin_count_settings(tracker->settings);
	spi_connect();
	if (SPI_execute_snapshot(lookup_plan(tracker, may_be_nested), keys, nulls, snapshot,
							 InvalidSnapshot, true, false, 0) != SPI_OK_SELECT ||
		SPI_processed != 1 || SPI_tuptable->tupdesc->natts != table->nbounds)
		elog(ERROR, "could not look up the min or max of %s", table->name);

	MemoryContextSwitchTo(caller);
	for (int i = 0; i < table->nbounds; i++)
	{
		int added = first_bound(table) + 2 * i;
		NullableDatum value;

		if (getBaseType(SPI_gettypeid(SPI_tuptable->tupdesc, i + 1)) !=
			getBaseType(table->columns[added].type))
			report_redefined(table);
		value.value = SPI_getbinval(SPI_tuptable->vals[0], SPI_tuptable->tupdesc, i + 1,
									&value.isnull);
		row[added] = value_copy(&table->columns[added], value);
		row[added + 1].isnull = true;
	}
	spi_finish();
	restore_role(&saved);
}

/* Call after a lookup, whose locks keep out any further change. */
static void
check_source_is_as_it_was(const Tracker *tracker, Snapshot snapshot)
{
	State state;

	PushActiveSnapshot(snapshot);
	state = read_state(tracker->parts.state);
	PopActiveSnapshot();
	if (state.is_repartitioned || state.is_newer)
		refuse_old_snapshot(tracker->table->view);
}

/* The kind's finish_row, for all of a group's rows merged */
void
resolve_bounds(CounterTable *table, NullableDatum *row, Snapshot snapshot)
{
	if (table->nbounds == 0)
		return;
	if (row_is_hidden(table, row))
		for (int i = first_bound(table); i < table->ncolumns; i++)
			row[i].isnull = true;
	else if (row_is_in_doubt(table, row))
	{
		const Tracker *tracker = tracker_open(table->view, AccessShareLock);

		check_same_layout(table, tracker->table);
		look_up(tracker, row, snapshot != NULL ? snapshot : GetActiveSnapshot());
		if (snapshot != NULL)
			check_source_is_as_it_was(tracker, snapshot);
	}
}

/* In a restore, the source may not have its rows yet. */
bool
may_renew_bounds(CounterTable *table)
{
	const Tracker *tracker = tracker_try_open(table->view, AccessShareLock);
	bool is_ready;

	if (tracker == NULL || IsolationUsesXactSnapshot() ||
		!ConditionalLockRelationOid(tracker->parts.source, AccessShareLock) ||
		!ConditionalLockRelationOid(table->view, ShareUpdateExclusiveLock))
		return false;
	push_fresh_snapshot();
	is_ready =
		current_state(&tracker->parts) == NULL && !counts_are_being_loaded(table->view);
	PopActiveSnapshot();
	return is_ready && may_read_source(&tracker->query, table->owner) &&
		   check_enable_rls(tracker->parts.source, table->owner, true) != RLS_ENABLED;
}
