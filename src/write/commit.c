/*
 * commit.c
 *		Writing the pending deltas as the transaction commits, or prepares.
 *
 * That happens in a pre-commit callback, after deferred triggers, and an error
 * there aborts the whole transaction.  Two things are late by then:
 *
 *	- PostgreSQL has closed the transaction's cursors.  The write can run a
 *	  user's function, which can leave another open, so we close them again.
 *	- A foreign data wrapper commits its remote transaction in a callback of
 *	  its own, and callbacks run newest first.  So after a statement that used
 *	  a foreign table we register once more, which puts us ahead of it.
 */
#include "postgres.h"

#include "access/xact.h"
#include "executor/executor.h"
#include "utils/memutils.h"
#include "utils/portal.h"

#include "write/pending.h"
#include "write/write.h"

static ExecutorStart_hook_type next_executor_start_hook;
static ExecutorEnd_hook_type next_executor_end_hook;

static LateCollector late_collector;
static bool committing;
static uint64 extra_registrations;

/* Lets one feature collect increments at the last moment before they are written. */
void
commit_collect_late(LateCollector collector)
{
	Assert(late_collector == NULL);
	late_collector = collector;
}

static void
write_deltas(bool preparing)
{
	bool read_only = XactReadOnly;
	bool ran_user_code = false;
	ListCell *cell;

	if (late_collector != NULL)
		late_collector(preparing);
	pending_close();

	/* The increments were made before any SET TRANSACTION READ ONLY. */
	XactReadOnly = false;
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
	for (; extra_registrations > 0; extra_registrations--)
		UnregisterXactCallback(before_commit, NULL);
	committing = false;
}

/* Call after a statement that may have made a foreign data wrapper register. */
void
commit_before_foreign_servers(void)
{
	if (committing)
		return;
	RegisterXactCallback(before_commit, NULL);
	extra_registrations++;
}

static bool
names_foreign_table(const PlannedStmt *statement)
{
	ListCell *cell;

	foreach(cell, statement->rtable)
		if (lfirst_node(RangeTblEntry, cell)->relkind == RELKIND_FOREIGN_TABLE)
			return true;
	return false;
}

static bool
routed_to_foreign_table(const EState *estate)
{
	ListCell *cell;

	foreach(cell, estate->es_tuple_routing_result_relations)
		if (lfirst_node(ResultRelInfo, cell)->ri_FdwRoutine != NULL)
			return true;
	return false;
}

/* Would a remote transaction that began now miss its wrapper's callback?  That is a PANIC. */
static bool
is_too_late_for_foreign_tables(void)
{
	return committing && extra_registrations == 0;
}

static void
refuse_foreign_table(void)
{
	ereport(
		ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
		errmsg("cannot begin to use a foreign table while counters are being written"),
		errdetail("The transaction is already committing."));
}

static void
before_execution(QueryDesc *query, int flags)
{
	if (is_too_late_for_foreign_tables() && names_foreign_table(query->plannedstmt))
		refuse_foreign_table();
	next_executor_start_hook(query, flags);
}

static void
after_execution(QueryDesc *query)
{
	if (names_foreign_table(query->plannedstmt) ||
		routed_to_foreign_table(query->estate))
	{
		if (is_too_late_for_foreign_tables())
			refuse_foreign_table();
		commit_before_foreign_servers();
	}
	next_executor_end_hook(query);
}

void
commit_init(void)
{
	RegisterXactCallback(at_xact_event, NULL);
	next_executor_start_hook =
		ExecutorStart_hook != NULL ? ExecutorStart_hook : standard_ExecutorStart;
	ExecutorStart_hook = before_execution;
	next_executor_end_hook =
		ExecutorEnd_hook != NULL ? ExecutorEnd_hook : standard_ExecutorEnd;
	ExecutorEnd_hook = after_execution;
}
