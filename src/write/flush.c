/*
 * flush.c
 *		When pending deltas are written, and when they are dropped.
 *
 * They are written just before COMMIT or PREPARE, after deferred triggers, so
 * no row is locked while the application thinks.  An error there aborts the
 * whole transaction.  They are also written before DDL that changes a table's
 * columns or the bounds of its partitions, and they go with a table that is
 * truncated or dropped.  A rollback to a savepoint undoes either.
 */
#include "postgres.h"

#include "access/xact.h"
#include "catalog/namespace.h"
#include "catalog/objectaccess.h"
#include "catalog/pg_class.h"
#include "tcop/utility.h"
#include "utils/memutils.h"

#include "write/pending.h"
#include "write/write.h"

static object_access_hook_type next_object_access_hook;
static ProcessUtility_hook_type next_utility_hook;

static const char *delegated_kind;
static DeltaWriter delegate;

/* Lets one kind of counter choose the buckets for its own deltas. */
void
flush_delegate(const char *kind, DeltaWriter write_delta)
{
	Assert(delegate == NULL);
	delegated_kind = kind;
	delegate = write_delta;
}

static void
write_by_delegate(CounterTable *table, PendingScan *scan, WriteMode mode)
{
	MemoryContext scratch = AllocSetContextCreate(
		CurrentMemoryContext, "sharded_counter delta", ALLOCSET_DEFAULT_SIZES);
	NullableDatum *delta;

	while ((delta = pending_scan_next(scan)) != NULL)
	{
		MemoryContext caller = MemoryContextSwitchTo(scratch);

		delegate(table, delta, mode);
		MemoryContextSwitchTo(caller);
		MemoryContextReset(scratch);
	}
	MemoryContextDelete(scratch);
}

static void
write_by_clock(CounterTable *table, PendingScan *scan, WriteMode mode)
{
	Writer *writer = writer_begin(table, mode);
	NullableDatum *delta;

	while ((delta = pending_scan_next(scan)) != NULL)
		writer_add(writer, delta);
	writer_end(writer);
}

static void
write_table(Oid relid, WriteMode mode)
{
	CounterTable *table = table_get(relid);
	PendingScan *scan = pending_scan_begin(pending_store(relid), NULL, NULL);

	if (delegate != NULL && strcmp(table->kind, delegated_kind) == 0)
		write_by_delegate(table, scan, mode);
	else
		write_by_clock(table, scan, mode);
	pending_scan_end(scan);
}

static void
before_commit(XactEvent event, void *arg)
{
	bool read_only = XactReadOnly;
	MemoryContext caller;
	ListCell *cell;

	if (event != XACT_EVENT_PRE_COMMIT && event != XACT_EVENT_PRE_PREPARE)
		return;

	/* In a procedure, the current context lasts for all of its transactions. */
	caller = MemoryContextSwitchTo(TopTransactionContext);
	pending_close();
	/* The increments were made before any SET TRANSACTION READ ONLY. */
	XactReadOnly = false;
	foreach(cell, pending_tables())
		write_table(lfirst_oid(cell), WRITE_AT_COMMIT);
	XactReadOnly = read_only;
	MemoryContextSwitchTo(caller);
}

/* Writes what is pending for a table and its partitions now. */
void
flush_table(Oid relid)
{
	ListCell *cell;

	foreach(cell, pending_tables())
		if (is_or_is_under(lfirst_oid(cell), relid))
		{
			write_table(lfirst_oid(cell), WRITE_EARLY);
			pending_discard(lfirst_oid(cell));
			CommandCounterIncrement();
		}
}

static RangeVar *
table_to_be_reshaped(Node *statement)
{
	if (IsA(statement, AlterTableStmt))
		return ((AlterTableStmt *) statement)->relation;
	/* A new partition takes keys from the default one. */
	if (IsA(statement, CreateStmt) && ((CreateStmt *) statement)->partbound != NULL)
		return linitial(((CreateStmt *) statement)->inhRelations);
	return NULL;
}

static void
before_utility(PlannedStmt *statement, const char *text, bool read_only_tree,
			   ProcessUtilityContext context, ParamListInfo params,
			   QueryEnvironment *environment, DestReceiver *dest,
			   QueryCompletion *completion)
{
	RangeVar *target = table_to_be_reshaped(statement->utilityStmt);

	if (target != NULL && pending_tables() != NIL && !XactReadOnly)
		flush_table(RangeVarGetRelid(target, NoLock, true));
	/* A domain's new constraint is checked against stored keys only. */
	if (IsA(statement->utilityStmt, AlterDomainStmt) && !XactReadOnly)
		while (pending_tables() != NIL)
			flush_table(linitial_oid(pending_tables()));
	next_utility_hook(statement, text, read_only_tree, context, params, environment,
					  dest, completion);
}

static void
on_object_access(ObjectAccessType access, Oid class, Oid object, int subobject,
				 void *arg)
{
	if (next_object_access_hook != NULL)
		next_object_access_hook(access, class, object, subobject, arg);
	if ((access == OAT_DROP || access == OAT_TRUNCATE) && class == RelationRelationId &&
		subobject == 0)
		pending_discard(object);
}

void
flush_init(void)
{
	RegisterXactCallback(before_commit, NULL);
	next_object_access_hook = object_access_hook;
	object_access_hook = on_object_access;
	next_utility_hook =
		ProcessUtility_hook != NULL ? ProcessUtility_hook : standard_ProcessUtility;
	ProcessUtility_hook = before_utility;
}
