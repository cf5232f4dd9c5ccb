/*
 * group.c
 *		Committing as a group's leader, or as one of its members.
 *
 * An error never comes with a count, nor a success without one.  A member whose
 * leader commits has no write left to do, and can no longer fail.  Any other
 * member is dismissed with its deltas still pending, and writes them itself.
 *
 * A leader must not fail for what a member brought.  On a table with plain writes
 * (table/writable.c) that leaves overflow, so every merge is tried before any row
 * is written.  If one fails, the members are dismissed, and whoever is at fault
 * meets the error alone.
 *
 * Locking rules: members cannot be cancelled, and the deadlock detector does not
 * know that they wait.  So a leader with members waits for no lock that it can
 * foresee.  It has had the table's since its call, and dismisses them if it cannot
 * have the indexes' at once.  What remains, such as a catalog under VACUUM FULL or
 * a row that was updated by hand, gets a time limit.
 *
 * Every member holds the table's lock too, so all agree on its columns.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "replication/syncrep.h"
#include "storage/lmgr.h"
#include "storage/proc.h"
#include "tcop/tcopprot.h"
#include "utils/datum.h"

#include "share/share.h"
#include "table/kind.h"
#include "table/merge.h"
#include "table/storage.h"
#include "write/pending.h"
#include "write/write.h"

/* How long a leader may wait for a lock, in units of deadlock_timeout */
#define LEADER_LOCK_TIMEOUTS 10

/* From a member's outcome until its transaction has ended */
static bool committed_by_leader;
static bool session_exits_on_error;
static CommandDest session_output;

/* While a leader has members */
static bool limits_lock_waits;
static int session_lock_timeout;

/* False if they do not fit */
static bool
pack_deltas(const CounterTable *table, NullableDatum **deltas, int count,
			Parcel *parcel)
{
	char *end = parcel->bytes;

	for (int n = 0; n < count; n++)
		for (int i = 0; i < table->ncolumns; i++)
		{
			const Column *column = &table->columns[i];
			NullableDatum value = deltas[n][i];

			if (datumEstimateSpace(value.value, value.isnull, column->byval,
								   column->len) >
				(Size) (parcel->bytes + MAX_SHARED_BYTES - end))
				return false;
			datumSerialize(value.value, value.isnull, column->byval, column->len, &end);
		}
	parcel->count = count;
	return true;
}

static int
compare_deltas(const void *a, const void *b, void *table)
{
	return key_compare(table, *(NullableDatum *const *) a, *(NullableDatum *const *) b);
}

/* One delta for each key in the parcels, in key order.  NULL if a merge fails. */
static NullableDatum **
unpack_deltas(CounterTable *table, List *parcels, int *count)
{
	NullableDatum **deltas =
		palloc(list_length(parcels) * MAX_SHARED_DELTAS * sizeof(NullableDatum *));
	int unpacked = 0;
	ListCell *cell;

	foreach(cell, parcels)
	{
		Parcel *parcel = lfirst(cell);
		char *position = parcel->bytes;

		for (int n = 0; n < parcel->count; n++)
		{
			NullableDatum *row = deltas[unpacked++] = row_alloc(table);

			for (int i = 0; i < table->ncolumns; i++)
				row[i].value = datumRestore(&position, &row[i].isnull);
		}
	}
	qsort_arg(deltas, unpacked, sizeof(NullableDatum *), compare_deltas, table);

	*count = 0;
	for (int n = 0; n < unpacked; n++)
		if (*count == 0 || key_compare(table, deltas[*count - 1], deltas[n]) != 0)
			deltas[(*count)++] = deltas[n];
		else if (!row_try_merge(table, deltas[*count - 1], deltas[n]))
			return NULL;
	return deltas;
}

/* ALTER INDEX can lock an index without its table. */
static bool
try_lock_indexes(const CounterTable *table)
{
	ListCell *cell;

	foreach(cell, table->indexes)
		if (!ConditionalLockRelationOid(lfirst_oid(cell), RowExclusiveLock))
			return false;
	return table_is_current(table);
}

/* Until the transaction ends.  SET LOCAL would cost more than the rest of the write. */
static void
limit_lock_waits(void)
{
	int limit = (int) Min((int64) DeadlockTimeout * LEADER_LOCK_TIMEOUTS, PG_INT32_MAX);

	limits_lock_waits = true;
	session_lock_timeout = LockTimeout;
	if (LockTimeout == 0 || LockTimeout > limit)
		LockTimeout = limit;
}

static void
restore_lock_waits(void)
{
	if (limits_lock_waits)
		LockTimeout = session_lock_timeout;
	limits_lock_waits = false;
}

/* False, with nothing written, if the leader is to write alone after all */
static bool
lead(CounterTable *table)
{
	List *parcels = lane_close_group();
	NullableDatum **deltas;
	int count;

	if (parcels == NIL)
		return false;

	limit_lock_waits();
	if (try_lock_indexes(table) &&
		(deltas = unpack_deltas(table, lappend(parcels, my_parcel()), &count)) !=
			NULL &&
		try_write_together(table, deltas, count))
		return true;

	lane_dismiss_members();
	restore_lock_waits();
	return false;
}

/* False if the member was dismissed.  Interrupts are held. */
static bool
follow(void)
{
	XLogRecPtr commit_end;

	if (!lane_await_leader(&commit_end))
		return false;
	committed_by_leader = true;

	/*
	 * We saw no synchronous standby, but one may have been named since.  The
	 * leader's wait for it is no help: that can be cancelled, or be left out.
	 */
	SyncRepWaitForLSN(commit_end, true);

	/*
	 * Some library's callback may fail even a transaction that has not used it.
	 * The client must not hear of that as an error, which it might retry.  Losing
	 * the connection tells it that the outcome is unknown.
	 */
	session_exits_on_error = ExitOnAnyError;
	session_output = whereToSendOutput;
	ExitOnAnyError = true;
	whereToSendOutput = DestNone;
	return true;
}

/* The table that all the pending deltas are for, if a group could write it */
static CounterTable *
table_to_share(void)
{
	List *relids = pending_tables();
	CounterTable *table;

	if (list_length(relids) != 1)
		return NULL;
	table = table_get(linitial_oid(relids));
	if (table_is_distributed(table) || table->kind->write_delta != NULL)
		return NULL;
	table_prepare_for_writes(table);
	return table->has_plain_writes ? table : NULL;
}

/* True if the pending deltas have been written, here or by another transaction */
bool
share_before_commit(bool preparing, bool *ran_user_code)
{
	NullableDatum *deltas[MAX_SHARED_DELTAS];
	CounterTable *table;
	int32 first_bucket;
	Parcel *parcel;
	GroupRole role;
	int count;

	if (!transaction_may_share() || preparing || (table = table_to_share()) == NULL ||
		(count = pending_list(pending_store(table, NULL), deltas, lengthof(deltas))) <=
			0 ||
		(parcel = my_parcel()) == NULL || !pack_deltas(table, deltas, count, parcel))
		return false;
	first_bucket = first_own_bucket();

	/* From joining on, a cancel could not take the deltas back. */
	HOLD_INTERRUPTS();
	role = lane_enter(table->relid, first_bucket);
	if (role == IS_MEMBER && follow())
		return true;
	RESUME_INTERRUPTS();
	CHECK_FOR_INTERRUPTS();

	if (role != LEADS || !lead(table))
		return false;

	/* New statistics, with their expressions, can arrive in the middle of the write. */
	*ran_user_code |= !table_is_current(table);
	return true;
}

void
share_at_xact_end(bool committed)
{
	lane_leave(committed);
	restore_lock_waits();
	eligible_at_xact_end();

	if (!committed_by_leader)
		return;
	committed_by_leader = false;
	if (!committed)
	{
		ereport(LOG, errmsg("increments of a failed transaction had already been "
							"committed with those of others"));
		return;
	}
	ExitOnAnyError = session_exits_on_error;
	whereToSendOutput = session_output;

	/* A cancel or a timeout that came too late must not fail what remains of the command. */
	QueryCancelPending = false;
#if HAS_TRANSACTION_TIMEOUT
	TransactionTimeoutPending = false;
#endif
	RESUME_INTERRUPTS();
}
