/*
 * commit.c
 *		Writing the pending deltas as the transaction commits, or prepares.
 *
 * That happens in a pre-commit callback, after deferred triggers, and an error
 * there aborts the whole transaction.  PostgreSQL has closed the transaction's
 * cursors by then.  The write can run a user's function, which can leave another
 * open, so we close them again.
 *
 * Callbacks run newest first, and can only be added at the front.  To get ahead
 * of another library's, we register again; the first of ours to run does the work.
 */
#include "postgres.h"

#include "access/xact.h"
#include "utils/memutils.h"
#include "utils/portal.h"

#include "write/pending.h"
#include "write/write.h"

#define MAX_STEPS 2

static CommitStep steps[MAX_STEPS];
static int nsteps;
static bool committing;

/* The extra registrations that exist are numbered from oldest to newest. */
static uintptr_t oldest_registration = 1;
static uintptr_t newest_registration;

/* Lets a feature do its last work of a transaction, just before the deltas are written. */
void
commit_add_step(CommitStep step)
{
	Assert(nsteps < MAX_STEPS);
	steps[nsteps++] = step;
}

bool
commit_has_begun(void)
{
	return committing;
}

static void
write_deltas(bool preparing)
{
	bool read_only = XactReadOnly;
	bool ran_user_code = false;
	ListCell *cell;

	/* The changes were made before any SET TRANSACTION READ ONLY. */
	XactReadOnly = false;
	for (int i = 0; i < nsteps; i++)
		ran_user_code |= steps[i](preparing);
	pending_close();
	foreach(cell, pending_tables())
		ran_user_code |= write_pending(lfirst_oid(cell), WRITE_AT_COMMIT);
	XactReadOnly = read_only;
	while (ran_user_code && PreCommit_Portals(preparing))
		;
}

static void
before_commit(XactEvent event, void *arg)
{
	MemoryContext caller;

	if (committing ||
		(event != XACT_EVENT_PRE_COMMIT && event != XACT_EVENT_PRE_PREPARE))
		return;
	committing = true;

	/* In a procedure, the current context lasts for all of its transactions. */
	caller = MemoryContextSwitchTo(TopTransactionContext);
	write_deltas(event == XACT_EVENT_PRE_PREPARE);
	MemoryContextSwitchTo(caller);
}

/* The extra registrations are newer than this one, so PostgreSQL's loop is past them. */
static void
at_xact_event(XactEvent event, void *arg)
{
	before_commit(event, NULL);
	if (event != XACT_EVENT_COMMIT && event != XACT_EVENT_ABORT &&
		event != XACT_EVENT_PREPARE)
		return;
	committing = false;
	for (uintptr_t number = newest_registration; number > oldest_registration; number--)
		UnregisterXactCallback(before_commit, (void *) (number - 1));
	oldest_registration = Max(oldest_registration, newest_registration);
}

/* Puts the write ahead of every callback so far, for the rest of the session. */
void
commit_before_other_callbacks(void)
{
	if (!committing)
		RegisterXactCallback(before_commit, (void *) ++newest_registration);
}

void
commit_init(void)
{
	RegisterXactCallback(at_xact_event, NULL);
}
