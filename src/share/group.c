/*
 * group.c
 *		Committing as a group's leader, or as one of its members.
 *
 * An error never comes with a count, nor a success without one.  A member whose
 * leader commits has no write left to do, and can no longer fail.  Any other
 * member is dismissed with its deltas still pending, and writes them itself.
 *
 * A leader must not fail for what a member brought, so its write is tentative
 * (write/tentative.c).  If that does not go through, the members are dismissed, and
 * whoever is at fault meets the error alone.  The one exception is a serialization
 * failure, since a SERIALIZABLE leader has its members' conflicts.
 *
 * Locking rules: members cannot be cancelled, and the deadlock detector does not
 * know that they wait.  So nothing may keep their leader for long.  It waits for
 * no index's lock, no client (client.c) and no standby.  If its write takes longer
 * than anybody's deadlock_timeout, a timer dismisses the members, and the leader
 * takes their deltas out again when it can.  After the write only another library
 * could make it wait for a lock, and that wait gets a time limit.
 *
 * Every member holds the table's lock too, so all agree on its columns.
 */
#include "postgres.h"

#include "access/xact.h"
#include "access/xlog.h"
#include "access/xloginsert.h"
#include "catalog/pg_control.h"
#include "miscadmin.h"
#include "postmaster/interrupt.h"
#include "replication/syncrep.h"
#include "replication/walsender.h"
#include "storage/lmgr.h"
#include "storage/proc.h"
#include "tcop/tcopprot.h"
#include "utils/datum.h"
#include "utils/timeout.h"

#include "share/share.h"
#include "table/kind.h"
#include "table/merge.h"
#include "table/storage.h"
#include "write/pending.h"
#include "write/write.h"

/* How long a leader may wait for a lock after its write, in units of deadlock_timeout */
#define LEADER_LOCK_TIMEOUTS 10

/* From a member's outcome until its transaction has ended */
static bool committed_by_leader;
static bool session_exits_on_error;
static CommandDest session_output;

/* From a leader's write for its members until its transaction has ended */
static bool commits_for_members;
static int session_lock_timeout;
static int session_synchronous_commit;

/* Runs during that write */
static TimeoutId write_timer = MAX_TIMEOUTS;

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

static void
stop_write_timer(void)
{
	if (write_timer != MAX_TIMEOUTS && get_timeout_active(write_timer))
		disable_timeout(write_timer, false);
}

/* Until the transaction ends.  SET LOCAL would cost more than the rest of the write. */
static void
hasten_commit(int deadlock_timeout)
{
	int limit =
		(int) Min((int64) deadlock_timeout * LEADER_LOCK_TIMEOUTS, PG_INT32_MAX);

	commits_for_members = true;
	session_lock_timeout = LockTimeout;
	session_synchronous_commit = synchronous_commit;
	if (LockTimeout == 0 || LockTimeout > limit)
		LockTimeout = limit;
	synchronous_commit = SYNCHRONOUS_COMMIT_LOCAL_FLUSH;
}

/* False, with nothing written, if the leader is to write alone after all */
static bool
lead(CounterTable *table)
{
	int deadlock_timeout;
	List *parcels = lane_close_group(&deadlock_timeout);
	TentativeWrite *write = NULL;
	NullableDatum **deltas;
	int count;

	if (parcels == NIL)
		return false;

	/* Once the timer runs, the parcels can go back to their owners at any moment. */
	deltas = unpack_deltas(table, lappend(parcels, my_parcel()), &count);
	withhold_notices(true);
	if (write_timer == MAX_TIMEOUTS)
		write_timer = RegisterTimeout(USER_TIMEOUT, lane_dismiss_members);
	enable_timeout_after(write_timer, deadlock_timeout);
	if (deltas != NULL && try_lock_indexes(table))
		write = write_tentatively(table, deltas, count);
	stop_write_timer();

	if (write != NULL && lane_has_members())
		hasten_commit(deadlock_timeout);
	else
	{
		lane_dismiss_members();
		if (write != NULL)
			undo_tentative_write(write);
	}
	withhold_notices(false);
	return commits_for_members;
}

/*
 * After the group's commit.  We saw no synchronous standby, but a reload that we have
 * yet to process may have named one.  No two may wait for one LSN, so each logs its own.
 */
static void
wait_for_new_standby(void)
{
	char nothing = 0;
	XLogRecPtr end;

	if (likely(!ConfigReloadPending) || !SyncRepRequested())
		return;
	XLogBeginInsert();
	XLogRegisterData(&nothing, sizeof(nothing));
	end = XLogInsert(RM_XLOG_ID, XLOG_NOOP);
	XLogFlush(end);
	SyncRepWaitForLSN(end, true);
}

/* False if the member was dismissed.  Interrupts are held. */
static bool
follow(void)
{
	if (!lane_await_leader())
		return false;
	committed_by_leader = true;
	wait_for_new_standby();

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
	if (role == LEADS)
		never_wait_for_client();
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
	stop_write_timer();
	lane_leave(committed);
	release_client();
	eligible_at_xact_end();

	if (commits_for_members)
	{
		commits_for_members = false;
		LockTimeout = session_lock_timeout;
		synchronous_commit = session_synchronous_commit;
		if (committed)
			wait_for_new_standby();
	}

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
