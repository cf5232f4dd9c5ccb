/*
 * state.c
 *		A tracked count's state table.
 *
 * It has a row for each reason not to read the count: a backfill that has not
 * finished, or a change that no trigger saw.  A repair deletes the rows that its
 * snapshot saw.  No rows means ready, which is also what a schema-only restore
 * needs.  A row that only asks for the count to be verified (adopt.c) is no reason.
 *
 * Snapshot rules: those changes alter the query's result for older snapshots
 * too, while the counts that they see stay as they were.  So a reader also
 * takes account of rows that are newer than its snapshot, deleted since or not.  That
 * snapshot keeps VACUUM from removing them.  A change of partitions that the counts follow
 * concerns only such readers, so its row is deleted at once.
 */
#include "postgres.h"

#include "access/heapam.h"
#include "access/htup_details.h"
#include "access/relation.h"
#include "access/tableam.h"
#include "access/xact.h"
#include "catalog/pg_type.h"
#include "miscadmin.h"
#include "storage/bufmgr.h"
#include "storage/procarray.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"
#include "utils/snapmgr.h"

#include "support/role.h"
#include "support/sql.h"
#include "track/catalog/catalog.h"
#include "worker/upkeep.h"

/* Changes one of a count's tables, as it is in the active snapshot. */
static void
run_as_owner_of(Oid relid, const char *sql)
{
	SavedRole saved;
	SPIPlanPtr plan;

	Assert(ActiveSnapshotSet());
	become_owner_of_rows(owner_of(relid), &saved);
	spi_connect();
	if ((plan = SPI_prepare(sql, 0, NULL)) == NULL ||
		SPI_execute_snapshot(plan, NULL, NULL, GetActiveSnapshot(), InvalidSnapshot,
							 false, true, 0) < 0)
		elog(ERROR, "could not run %s", sql);
	spi_finish();
	restore_role(&saved);
}

/* Those of the bucket table or the state table that the active snapshot sees */
void
delete_visible_rows(Oid relid)
{
	run_as_owner_of(relid, psprintf("DELETE FROM %s", qualified_name(relid)));
}

/* One that sees all that has been done so far, at any isolation level */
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

/* Of the bucket table or the state table, whatever the transaction's snapshot */
void
empty_part(Oid relid)
{
	push_fresh_snapshot();
	delete_visible_rows(relid);
	PopActiveSnapshot();
}

/* It also asks for the upkeep worker, if that can do anything about it. */
void
insert_state(Oid table, const char *state)
{
	PushActiveSnapshot(GetTransactionSnapshot());
	run_as_owner_of(table, psprintf("INSERT INTO %s VALUES (%s)", qualified_name(table),
									quote_literal_cstr(state)));
	PopActiveSnapshot();
	if (strcmp(state, STATE_BACKFILLING) != 0 &&
		strcmp(state, STATE_REPARTITIONED) != 0)
		request_mending();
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

/* The row is any version in the table, whoever can see it. */
static void
apply_state_row(State *state, TupleTableSlot *slot, Snapshot snapshot)
{
	BufferHeapTupleTableSlot *stored = (BufferHeapTupleTableSlot *) slot;
	TransactionId creator;
	bool visible;
	bool is_ours;
	bool is_newer;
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

	is_ours = TransactionIdIsCurrentTransactionId(creator);
	is_newer = is_newer_than(creator, snapshot);
	if (!visible && !is_newer && !is_ours)
		return;
	stored_name = slot_getattr(slot, 1, &isnull);
	name = isnull ? STATE_STALE : TextDatumGetCString(stored_name);
	if (outdated && strcmp(name, STATE_REPARTITIONED) == 0)
	{
		state->is_repartitioned |= is_newer;
		state->we_repartitioned |= is_ours;
		return;
	}
	if (!visible && !is_newer)
		return;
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

/* For the active snapshot.  It knows nothing of the reasons that have no row. */
State
read_state(Oid state_table)
{
	char *link = NULL;
	State state = {.view = linked_view(state_table, &link),
				   .owner = owner_of(state_table)};
	Relation rel = NULL;
	TupleTableSlot *slot;
	TableScanDesc scan;

	Assert(ActiveSnapshotSet());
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

/* Tells older snapshots that rows which they would see have come or gone with a partition. */
void
note_repartitioning(const TrackedParts *parts)
{
	push_fresh_snapshot();
	if (!read_state(parts->state).we_repartitioned)
	{
		insert_state(parts->state, STATE_REPARTITIONED);
		run_as_owner_of(
			parts->state,
			psprintf("DELETE FROM %s WHERE %s = '" STATE_REPARTITIONED "'",
					 qualified_name(parts->state),
					 quote_identifier(get_attname(parts->state, 1, false))));
	}
	PopActiveSnapshot();
}

/* In the present */
static bool
has_row_for(Oid table, const char *name)
{
	State state;

	push_fresh_snapshot();
	state = read_state(table);
	PopActiveSnapshot();
	return strcmp(name, STATE_UNVERIFIED) == 0 ? state.is_unverified : state.lasts;
}

/*
 * Gives the count a row that says so, unless it has one that will do.  A repair that is
 * under way deletes the rows that its snapshot saw, so one will do only if we hold those off.
 * A count that has lost its state table cannot be read anyway.
 */
void
ensure_state(Oid view, const TrackedParts *parts, const char *name)
{
	LOCKTAG tag;

	Assert(strcmp(name, STATE_STALE) == 0 || strcmp(name, STATE_UNVERIFIED) == 0);
	if (!is_state_of(view, parts->state))
		return;
	SET_LOCKTAG_RELATION(tag, MyDatabaseId, view);
	if (has_row_for(parts->state, name) &&
		lock_until_end(&tag, ShareUpdateExclusiveLock, false) &&
		has_row_for(parts->state, name))
		request_mending();
	else
		insert_state(parts->state, name);
}

/* The count stays readable, and the upkeep worker compares it with its table once. */
void
ask_for_verification(Oid view, const TrackedParts *parts)
{
	if (can_recount(parts))
		ensure_state(view, parts, STATE_UNVERIFIED);
}

bool
is_unverified(const TrackedParts *parts)
{
	return read_state(parts->state).is_unverified;
}
