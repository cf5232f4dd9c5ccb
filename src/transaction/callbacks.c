/*
 * callbacks.c
 *		The steps of commit, prepare, abort and savepoints, in order.
 *
 * No other file registers a transaction callback.  One that has work to do at
 * such a moment offers a function, and that is called from here.
 *
 * PostgreSQL runs callbacks newest first, and can add one only at the front.  To
 * get ahead of another library's we register again; whichever of ours runs first
 * does the work.
 */
#include "postgres.h"

#include "access/xact.h"
#include "utils/memutils.h"
#include "utils/portal.h"

#include "async/async.h"
#include "citus/citus.h"
#include "share/share.h"
#include "table/builtin.h"
#include "track/track.h"
#include "transaction/transaction.h"
#include "worker/upkeep.h"
#include "write/changes.h"
#include "write/pending.h"
#include "write/write.h"

static bool committing;

/* The extra registrations that exist are numbered from oldest to newest. */
static uintptr_t oldest_registration = 1;
static uintptr_t newest_registration;

/*
 * Before the commit or prepare record, after deferred triggers.  An error here
 * aborts the whole transaction.
 */
static void
before_commit(bool preparing)
{
	bool read_only = XactReadOnly;
	bool ran_user_code;

	/* The changes were made before any SET TRANSACTION READ ONLY. */
	XactReadOnly = false;

	/* These can still add deltas, or run statements that do. */
	batch_before_commit(preparing);
	ran_user_code = write_tables_with_triggers();
	ran_user_code |= track_before_commit();

	/* From here on a new delta would be lost, so it is an error. */
	pending_close();
	if (!share_before_commit(preparing, &ran_user_code))
		ran_user_code |= write_all_pending();

	/* Only the write can tell whether it leaves work behind. */
	upkeep_before_commit();

	XactReadOnly = read_only;

	/* PostgreSQL has closed the cursors already, but a user's function can open more. */
	while (ran_user_code && PreCommit_Portals(preparing))
		;
}

/* After a commit, a prepare or an abort.  The outcome is final, so nothing here may fail. */
static void
at_xact_end(bool committed)
{
	/* Other processes are waiting to hear the outcome. */
	share_at_xact_end(committed);
	drain_at_xact_end(committed);
	batch_at_xact_end(committed);

	/* These only forget what belonged to the transaction. */
	track_at_xact_end();
	builtin_at_xact_end();
	citus_at_xact_end();
	changes_at_xact_end();
	pending_at_xact_end();

	/* Last, since the others hold pointers to descriptions. */
	free_stale_tables();
}

/* After a savepoint is released or rolled back.  The steps are independent, and cannot fail. */
static void
at_subxact_end(bool committed, SubTransactionId subxact, SubTransactionId parent)
{
	track_at_subxact_end(committed, subxact, parent);
	batch_at_subxact_end(committed, subxact, parent);
	changes_at_subxact_end(committed, subxact);
	pending_at_subxact_end(committed, subxact, parent);
}

static void
on_pre_commit(XactEvent event, void *arg)
{
	MemoryContext caller;

	if (committing ||
		(event != XACT_EVENT_PRE_COMMIT && event != XACT_EVENT_PRE_PREPARE))
		return;
	committing = true;

	/* In a procedure, the current context lasts for all of its transactions. */
	caller = MemoryContextSwitchTo(TopTransactionContext);
	before_commit(event == XACT_EVENT_PRE_PREPARE);
	MemoryContextSwitchTo(caller);
}

static void
on_xact_event(XactEvent event, void *arg)
{
	on_pre_commit(event, NULL);
	if (event != XACT_EVENT_COMMIT && event != XACT_EVENT_ABORT &&
		event != XACT_EVENT_PREPARE)
		return;
	at_xact_end(event == XACT_EVENT_COMMIT);
	committing = false;

	/* All are newer than this registration, so PostgreSQL's loop is past them. */
	for (uintptr_t number = newest_registration; number > oldest_registration; number--)
		UnregisterXactCallback(on_pre_commit, (void *) (number - 1));
	oldest_registration = Max(oldest_registration, newest_registration);
}

static void
on_subxact_event(SubXactEvent event, SubTransactionId subxact, SubTransactionId parent,
				 void *arg)
{
	if (event == SUBXACT_EVENT_COMMIT_SUB || event == SUBXACT_EVENT_ABORT_SUB)
		at_subxact_end(event == SUBXACT_EVENT_COMMIT_SUB, subxact, parent);
}

bool
commit_has_begun(void)
{
	return committing;
}

/* Puts before_commit ahead of every callback so far, for the rest of the session. */
void
commit_before_other_callbacks(void)
{
	if (!committing)
		RegisterXactCallback(on_pre_commit, (void *) ++newest_registration);
}

void
transaction_init(void)
{
	RegisterXactCallback(on_xact_event, NULL);
	RegisterSubXactCallback(on_subxact_event, NULL);
}
