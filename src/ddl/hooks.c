/*
 * hooks.c
 *		Keeping what is in memory sound through this transaction's own DDL.
 *
 * Pending deltas are written before DDL that changes a table's columns, their
 * types or the bounds of its partitions, and they go with a table that is
 * truncated or dropped.  A rollback to a savepoint undoes either.  What changes
 * a table by any other route is caught by table/redefined.c.
 *
 * These hooks, unlike event triggers, cannot be turned off and see every side
 * effect of a command.  But they exist only once the library is loaded.
 */
#include "postgres.h"

#include "access/xact.h"
#include "catalog/dependency.h"
#include "catalog/namespace.h"
#include "catalog/objectaccess.h"
#include "catalog/pg_class.h"
#include "catalog/pg_trigger.h"
#include "tcop/utility.h"
#include "utils/lsyscache.h"

#include "ddl/ddl.h"
#include "support/role.h"
#include "table/kind.h"
#include "write/pending.h"
#include "write/write.h"

static object_access_hook_type next_object_access_hook;
static ProcessUtility_hook_type next_utility_hook;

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

/* Writes the pending deltas whose meaning the statement could change. */
static void
flush_before_ddl(Node *statement)
{
	RangeVar *target = table_to_be_reshaped(statement);
	bool alters_domain = IsA(statement, AlterDomainStmt);
	Oid relid;

	if (XactReadOnly || (target == NULL && !alters_domain) || pending_tables() == NIL)
		return;
	relid = alters_domain ? InvalidOid : RangeVarGetRelid(target, NoLock, true);

	/*
	 * A domain's new constraint is checked against stored keys only.  And the
	 * attributes of a composite type decide how its values sort and hash.
	 */
	if (alters_domain || pending_keys_hold(relid))
		flush_all_tables();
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

	if (inside_counter() &&
		(IsA(statement, TruncateStmt) || IsA(statement, VacuumStmt) ||
		 GetCommandLogLevel(statement) == LOGSTMT_DDL))
		ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
				errmsg("cannot execute %s in a function that a counter calls",
					   CreateCommandName(statement)));
	if (run_enable_always(statement))
		return;
	flush_before_ddl(statement);
	next_utility_hook(planned, text, read_only_tree, context, params, environment, dest,
					  completion);
}

static void
before_table_drop(Oid relid)
{
	ListCell *cell;

	pending_discard(relid);
	forget_unlinked(relid);
	foreach(cell, counter_kinds)
	{
		const CounterKind *kind = lfirst(cell);

		if (kind->before_table_drop != NULL)
			kind->before_table_drop(relid);
	}
}

/* A table or a composite type gains or loses a column. */
static void
on_attribute_change(Oid row_type, bool dropping)
{
	ListCell *cell;

	/* By CASCADE or by inheritance, since flush_before_ddl sees to a direct change */
	if (pending_keys_hold(row_type))
		ereport(ERROR, errcode(ERRCODE_OBJECT_IN_USE),
				errmsg("cannot change the columns of \"%s\" because pending increments "
					   "have keys of that type",
					   get_rel_name(row_type)),
				errhint("Change them in a transaction of their own."));
	foreach(cell, counter_kinds)
	{
		const CounterKind *kind = lfirst(cell);

		if (kind->on_attribute_change != NULL)
			kind->on_attribute_change(row_type, dropping);
	}
}

static void
on_object_access(ObjectAccessType access, Oid class, Oid object, int subobject,
				 void *arg)
{
	if (next_object_access_hook != NULL)
		next_object_access_hook(access, class, object, subobject, arg);
	if (class == TriggerRelationId && access == OAT_DROP &&
		!(((ObjectAccessDrop *) arg)->dropflags & PERFORM_DELETION_INTERNAL))
		before_trigger_drop(object);
	if (class != RelationRelationId)
		return;

	if (access == OAT_TRUNCATE)
		pending_discard(object);
	else if (access == OAT_DROP && subobject == 0)
		before_table_drop(object);
	else if ((access == OAT_DROP || access == OAT_POST_CREATE) && subobject > 0)
		on_attribute_change(object, access == OAT_DROP);
}

void
ddl_hooks_init(void)
{
	next_object_access_hook = object_access_hook;
	object_access_hook = on_object_access;
	next_utility_hook =
		ProcessUtility_hook != NULL ? ProcessUtility_hook : standard_ProcessUtility;
	ProcessUtility_hook = on_utility;
}
