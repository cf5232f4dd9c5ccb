/*
 * state.c
 *		Whether a tracked count may be read.
 *
 * Its state table has a row for each reason not to: a backfill that has not
 * finished, or a change that no trigger saw.  A repair deletes the rows that its
 * snapshot saw.  No rows means ready, which is also what a schema-only restore
 * needs.  A row that only asks for the count to be verified (adopt.c) is no reason.
 *
 * Snapshot rules: those changes alter the query's result for older snapshots
 * too, while the counts that they see stay as they were.  So a reader also
 * takes account of rows that are newer than its snapshot, deleted since or not.  That
 * snapshot keeps VACUUM from removing them.
 */
#include "postgres.h"

#include "access/heapam.h"
#include "access/relation.h"
#include "access/xact.h"
#include "catalog/pg_type.h"
#include "miscadmin.h"
#include "storage/bufmgr.h"
#include "storage/procarray.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/snapmgr.h"

#include "support/role.h"
#include "support/sql.h"
#include "track/track.h"
#include "worker/upkeep.h"

PG_FUNCTION_INFO_V1(sc_track_ready);

typedef struct State
{
	Oid view;
	Oid owner;
	const char *name;	/* NULL if ready */
	bool is_newer;		/* than the snapshot, which itself sees no reason */
	bool lasts;			/* a new snapshot would find a reason too */
	bool is_unverified; /* in the present, whatever the snapshot */
	bool is_retracked;	/* likewise */
} State;

static void
run_as(Oid owner, const char *sql)
{
	SavedRole saved;
	SPIPlanPtr plan;

	become_owner_of_rows(owner, &saved);
	spi_connect();
	if ((plan = SPI_prepare(sql, 0, NULL)) == NULL ||
		SPI_execute_snapshot(plan, NULL, NULL, GetActiveSnapshot(), InvalidSnapshot,
							 false, true, 0) < 0)
		elog(ERROR, "could not run %s", sql);
	spi_finish();
	restore_role(&saved);
}

/* Changes one of the counter's tables, as they are in the active snapshot. */
void
run_as_owner(const Tracker *tracker, const char *sql)
{
	run_as(tracker->table->owner, sql);
}

void
push_fresh_snapshot(void)
{
	CommandCounterIncrement();
	PushActiveSnapshot(GetLatestSnapshot());
}

/* Of the bucket table or the state table, in the present */
bool
part_is_empty(Oid relid)
{
	Relation rel = relation_open(relid, AccessShareLock);
	TupleTableSlot *slot = table_slot_create(rel, NULL);
	TableScanDesc scan = table_beginscan(rel, SnapshotSelf, 0, NULL);
	bool found = table_scan_getnextslot(scan, ForwardScanDirection, slot);

	table_endscan(scan);
	ExecDropSingleTupleTableSlot(slot);
	relation_close(rel, NoLock);
	return !found;
}

void
empty_part(Oid relid)
{
	push_fresh_snapshot();
	run_as(owner_of(relid), psprintf("DELETE FROM %s", qualified_name(relid)));
	PopActiveSnapshot();
}

void
insert_state(Oid owner, Oid table, const char *state)
{
	PushActiveSnapshot(GetTransactionSnapshot());
	run_as(owner, psprintf("INSERT INTO %s VALUES (%s)", qualified_name(table),
						   quote_literal_cstr(state)));
	PopActiveSnapshot();
	if (strcmp(state, STATE_BACKFILLING) != 0)
		request_mending();
}

void
add_state(const Tracker *tracker, const char *state)
{
	insert_state(tracker->table->owner, tracker->parts.state, state);
}

/* Our own ATTACH is newer too: others may have written the partition since the snapshot. */
static bool
is_newer_than(TransactionId xid, Snapshot snapshot)
{
	if (TransactionIdIsCurrentTransactionId(xid))
		return IsolationUsesXactSnapshot();
	return TransactionIdIsNormal(xid) && XidInMVCCSnapshot(xid, snapshot) &&
		   !TransactionIdIsInProgress(xid) && TransactionIdDidCommit(xid);
}

static void
apply_state_row(State *state, TupleTableSlot *slot, Snapshot snapshot)
{
	BufferHeapTupleTableSlot *stored = (BufferHeapTupleTableSlot *) slot;
	TransactionId creator;
	bool visible;
	bool outdated;
	bool isnull;
	Datum stored_name;
	const char *name;

	LockBuffer(stored->buffer, BUFFER_LOCK_SHARE);
	visible =
		HeapTupleSatisfiesVisibility(stored->base.tuple, snapshot, stored->buffer);
	creator = HeapTupleHeaderGetXmin(stored->base.tuple->t_data);
	outdated =
		!HeapTupleSatisfiesVisibility(stored->base.tuple, SnapshotSelf, stored->buffer);
	LockBuffer(stored->buffer, BUFFER_LOCK_UNLOCK);

	if (!visible && !is_newer_than(creator, snapshot))
		return;
	stored_name = slot_getattr(slot, 1, &isnull);
	name = isnull ? STATE_STALE : TextDatumGetCString(stored_name);
	if (strcmp(name, STATE_UNVERIFIED) == 0)
	{
		state->is_unverified |= !outdated;
		return;
	}
	state->is_retracked |= !outdated && strcmp(name, STATE_RETRACKED) == 0;
	if (!visible && state->name != NULL)
		return;
	if (strcmp(name, STATE_BACKFILLING) == 0)
		state->name = STATE_BACKFILLING;
	else if (state->name == NULL || state->is_newer)
		state->name = STATE_STALE;
	state->is_newer = !visible;
	state->lasts |= !outdated;
}

static State
read_state(Oid state_table)
{
	char *link = NULL;
	State state = {.view = linked_view(state_table, &link),
				   .owner = owner_of(state_table)};
	Relation rel = NULL;
	TupleTableSlot *slot;
	TableScanDesc scan;

	if (OidIsValid(state.view) && strcmp(link, LINK_STATE) == 0)
		rel = relation_open(state_table, AccessShareLock);
	if (rel == NULL || rel->rd_tableam != GetHeapamTableAmRoutine() ||
		RelationGetNumberOfAttributes(rel) < 1 ||
		TupleDescAttr(RelationGetDescr(rel), 0)->atttypid != TEXTOID)
		ereport(ERROR, errcode(ERRCODE_WRONG_OBJECT_TYPE),
				errmsg("\"%s\" is not the state table of a tracked count",
					   get_rel_name(state_table)),
				errhint("If a restore is running, wait for it to finish."));

	slot = table_slot_create(rel, NULL);
	scan = table_beginscan(rel, SnapshotAny, 0, NULL);
	while (table_scan_getnextslot(scan, ForwardScanDirection, slot))
		apply_state_row(&state, slot, GetActiveSnapshot());
	table_endscan(scan);
	ExecDropSingleTupleTableSlot(slot);
	relation_close(rel, AccessShareLock);
	return state;
}

/*
 * For a count that cannot be kept up, and may have no Tracker.  False if it has no
 * state table either.  Only sc_retrack cures such a count, and that waits for us.
 */
bool
ensure_stale(Oid view, const TrackedParts *parts)
{
	if (!is_state_of(view, parts->state))
		return false;
	if (!read_state(parts->state).lasts)
		insert_state(owner_of(parts->state), parts->state, STATE_STALE);
	return true;
}

/*
 * Gives the count a row that says so, unless one will do that it has.  A repair that is
 * under way deletes the rows that its snapshot saw, so one will do only if we hold those off.
 */
void
ensure_state(Oid view, const TrackedParts *parts, const char *name)
{
	LOCKTAG tag;
	State state;

	if (!is_state_of(view, parts->state))
		return;
	SET_LOCKTAG_RELATION(tag, MyDatabaseId, view);
	if (lock_until_end(&tag, ShareUpdateExclusiveLock, false))
	{
		push_fresh_snapshot();
		state = read_state(parts->state);
		PopActiveSnapshot();
		if (strcmp(name, STATE_UNVERIFIED) == 0 ? state.is_unverified : state.lasts)
		{
			request_mending();
			return;
		}
	}
	insert_state(owner_of(parts->state), parts->state, name);
}

/* The count stays readable, and the upkeep worker compares it with its table once. */
void
ask_for_verification(Oid view, const TrackedParts *parts)
{
	if (!parts->inserts_only)
		ensure_state(view, parts, STATE_UNVERIFIED);
}

bool
is_unverified(const TrackedParts *parts)
{
	return read_state(parts->state).is_unverified;
}

/* Has the publisher given its count another query? */
bool
is_retracked_by_publisher(const TrackedParts *parts)
{
	return read_state(parts->state).is_retracked;
}

/* Would a new snapshot find a reason in the state table? */
bool
state_lasts(const TrackedParts *parts)
{
	return read_state(parts->state).lasts;
}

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

static void
refuse_read(const State *state, const TrackedParts *parts)
{
	char *name = get_rel_name(state->view);
	char *literal = quote_literal_cstr(qualified_name(state->view));

	if (state->is_newer || !state->lasts)
		ereport(
			ERROR, errcode(ERRCODE_T_R_SERIALIZATION_FAILURE),
			errmsg("tracked count \"%s\" is stale for this snapshot", name),
			errdetail(
				"It was filled, or its table's partitions changed, after the snapshot "
				"was taken."),
			errhint("The transaction might succeed if retried."));
	if (strcmp(state->name, STATE_BACKFILLING) == 0)
		ereport(
			ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
			errmsg("tracked count \"%s\" has not finished its backfill", name),
			errhint(
				"If sc_track was interrupted, remove the count with sc_untrack(), or to "
				"finish it, run: SELECT %s.sc_repair(%s);",
				extension_prefix(), literal));
	refuse_if_suspended(state->view, record_of(state->view, parts->query));
	if (!parts->inserts_only)
		request_mending();
	ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
			errmsg("tracked count \"%s\" is stale", name),
			errdetail("Its table, its triggers or its own parts were changed in a way "
					  "that it could not follow."),
			errhint("Run: %s;", recount_sql(state->view, parts)));
}

static void
refuse_unfinished_copy(Oid view)
{
	const CounterTable *table = table_if_cached(view);

	if (is_being_copied(table != NULL ? table->relid : bucket_table_of(view)))
		ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				errmsg("tracked count \"%s\" is being copied from its publisher",
					   get_rel_name(view)),
				errhint("Wait until pg_subscription_rel shows its tables as ready."));
}

/* _sc_track_ready(state, query, source, inserts_only): true, or an error */
Datum
sc_track_ready(PG_FUNCTION_ARGS)
{
	/* A join may ask again for each row, under the same snapshot. */
	if (fcinfo->flinfo->fn_extra == NULL)
	{
		TrackedParts parts = {PG_GETARG_OID(0), PG_GETARG_OID(1), PG_GETARG_OID(2),
							  PG_GETARG_BOOL(3)};
		State state = state_of_parts(&parts);

		if (state.name != NULL)
			refuse_read(&state, &parts);
		if (state.is_unverified)
		{
			request_mending();
			refuse_unfinished_restore(state.view);
		}
		refuse_unfinished_copy(state.view);
		check_row_security(parts.source, state.owner);
		check_reader_of_extremes(state.view, parts.source);
		fcinfo->flinfo->fn_extra = fcinfo->flinfo;
	}
	PG_RETURN_BOOL(true);
}
