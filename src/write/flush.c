/*
 * flush.c
 *		Writing a table's pending deltas, and keeping them sound through DDL.
 *
 * They are normally written at commit (commit.c), so no row is locked while the
 * application thinks.  They are also written before DDL that changes a table's
 * columns, their types or the bounds of its partitions, and they go with a table
 * that is truncated or dropped.  A rollback to a savepoint undoes either.  What
 * changes a table by any other route is caught by table/redefined.c.
 */
#include "postgres.h"

#include "access/xact.h"
#include "catalog/namespace.h"
#include "catalog/objectaccess.h"
#include "catalog/pg_class.h"
#include "tcop/utility.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"

#include "table/merge.h"
#include "table/owner.h"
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
write_by_clock(CounterTable *table, PendingScan *scan, WriteMode mode, Oid caller)
{
	Writer *writer = writer_begin(table, mode, caller);
	NullableDatum *delta;

	while ((delta = pending_scan_next(scan)) != NULL)
		writer_add(writer, delta);
	writer_end(writer);
}

/* Leaves the deltas pending too.  Returns whether a user's function may have run. */
bool
write_pending(Oid relid, WriteMode mode)
{
	CounterTable *table = table_get(relid);
	PendingStore *store = pending_store(table, NULL);
	PendingScan *scan = pending_scan_begin(store, NULL, NULL, ForwardScanDirection);

	if (delegate != NULL && strcmp(table->kind, delegated_kind) == 0)
		write_by_delegate(table, scan, mode);
	else
		write_by_clock(table, scan, mode, pending_added_by(store));
	pending_scan_end(scan);
	return table->pin_settings || !table_is_current(table) ||
		   !merges_without_user_code(table);
}

static void
flush_leaf(Oid relid)
{
	if (inside_counter())
		ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
				errmsg("cannot write pending increments from a function that a counter "
					   "calls"));
	(void) write_pending(relid, WRITE_EARLY);
	pending_discard(relid);
	CommandCounterIncrement();
}

/* Writes what is pending for a table and its partitions now. */
void
flush_table(Oid relid)
{
	ListCell *cell;

	foreach(cell, pending_tables())
		if (is_or_is_under(lfirst_oid(cell), relid))
			flush_leaf(lfirst_oid(cell));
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
before_ddl(Node *statement)
{
	RangeVar *target = table_to_be_reshaped(statement);
	bool alters_domain = IsA(statement, AlterDomainStmt);
	Oid relid;
	ListCell *cell;

	if (XactReadOnly || (target == NULL && !alters_domain) || pending_tables() == NIL)
		return;
	relid = alters_domain ? InvalidOid : RangeVarGetRelid(target, NoLock, true);

	/*
	 * A domain's new constraint is checked against stored keys only.  And the
	 * attributes of a composite type decide how its values sort and hash.
	 */
	if (alters_domain || pending_keys_hold(relid))
		foreach(cell, pending_tables())
			flush_leaf(lfirst_oid(cell));
	else
		flush_table(relid);
}

static void
on_utility(PlannedStmt *planned, const char *text, bool read_only_tree,
		   ProcessUtilityContext context, ParamListInfo params,
		   QueryEnvironment *environment, DestReceiver *dest,
		   QueryCompletion *completion)
{
	Node *statement = planned->utilityStmt;
	/* Only these write to a foreign table without the executor. */
	bool may_write_remotely = IsA(statement, CopyStmt) || IsA(statement, TruncateStmt);

	if (inside_counter() &&
		(IsA(statement, TruncateStmt) || IsA(statement, VacuumStmt) ||
		 GetCommandLogLevel(statement) == LOGSTMT_DDL))
		ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
				errmsg("cannot execute %s in a function that a counter calls",
					   CreateCommandName(statement)));
	before_ddl(statement);
	next_utility_hook(planned, text, read_only_tree, context, params, environment, dest,
					  completion);
	if (may_write_remotely)
		commit_before_other_callbacks();
}

static void
on_object_access(ObjectAccessType access, Oid class, Oid object, int subobject,
				 void *arg)
{
	if (next_object_access_hook != NULL)
		next_object_access_hook(access, class, object, subobject, arg);
	if (class != RelationRelationId)
		return;
	if ((access == OAT_DROP || access == OAT_TRUNCATE) && subobject == 0)
		pending_discard(object);
	/* By CASCADE or by inheritance, since before_ddl has seen to a direct change. */
	if ((access == OAT_DROP || access == OAT_POST_CREATE) && subobject > 0 &&
		pending_keys_hold(object))
		ereport(ERROR, errcode(ERRCODE_OBJECT_IN_USE),
				errmsg("cannot change the columns of \"%s\" because pending increments "
					   "have keys of that type",
					   get_rel_name(object)),
				errhint("Change them in a transaction of their own."));
}

void
flush_init(void)
{
	next_object_access_hook = object_access_hook;
	object_access_hook = on_object_access;
	next_utility_hook =
		ProcessUtility_hook != NULL ? ProcessUtility_hook : standard_ProcessUtility;
	ProcessUtility_hook = on_utility;
}
