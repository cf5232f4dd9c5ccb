/*
 * eligible.c
 *		Whether a transaction has done nothing but add to counters.
 *
 * Once a member's group has committed, nothing may fail the member.  But after
 * our turn, COMMIT can still fail for NOTIFY, for an ON COMMIT action, or in
 * another library's callback, as postgres_fdw's does.  PostgreSQL does not say
 * whether any of those is due.  So we watch all that the transaction runs, nested
 * or not, and allow only what is known to leave nothing for the commit:
 *
 * 	- BEGIN, COMMIT and EXECUTE;
 * 	- a SELECT of no relation, or an INSERT whose one relation is a view with
 * 	  no triggers but ours;
 * 	- functions that are not volatile, and sc_increment.
 *
 * Functions are seen as PostgreSQL prepares to call them.  That covers those in
 * no plan: a parameter's domain constraint, a call that the planner evaluates,
 * one in a PL/pgSQL expression, and the protocol's FunctionCall message.
 */
#include "postgres.h"

#include "access/xact.h"
#include "catalog/objectaccess.h"
#include "catalog/pg_proc.h"
#include "executor/executor.h"
#include "miscadmin.h"
#include "replication/origin.h"
#include "replication/syncrep.h"
#include "storage/predicate.h"
#include "storage/predicate_internals.h"
#include "tcop/utility.h"
#include "utils/lsyscache.h"

#include "share/share.h"

static bool share_commits = true;

/* False for the transaction that loads the library, whose start we have not seen */
static bool only_adds;

static ExecutorStart_hook_type next_executor_start_hook;
static ProcessUtility_hook_type next_utility_hook;
static object_access_hook_type next_object_access_hook;

/*
 * A commit that is not flushed has no wait to share.  One that waits for a
 * standby can wait for ever, and a member could not be cancelled meanwhile.
 */
static bool
settings_allow_sharing(void)
{
	return share_commits && synchronous_commit > SYNCHRONOUS_COMMIT_OFF &&
		   (synchronous_commit == SYNCHRONOUS_COMMIT_LOCAL_FLUSH ||
			SyncRepStandbyNames[0] == '\0');
}

static bool
names_only_its_view(const PlannedStmt *statement)
{
	int target = 0;
	ListCell *cell;

	/* Citus plans an INSERT that has no result relation here. */
	if (statement->commandType == CMD_INSERT && statement->resultRelations != NIL)
		target = linitial_int(statement->resultRelations);

	/* The target of any other write is a relation that is not allowed here. */
	foreach(cell, statement->rtable)
	{
		const RangeTblEntry *entry = lfirst(cell);

		if (entry->rtekind == RTE_RELATION &&
			(entry->relkind != RELKIND_VIEW ||
			 foreach_current_index(cell) + 1 != target))
			return false;
	}
	return true;
}

/* PostgreSQL calls a trigger's function without telling the object access hook. */
static bool
has_only_our_triggers(const EState *estate)
{
	List *targets = estate->es_opened_result_relations;
	const TriggerDesc *triggers =
		list_length(targets) == 1 ? linitial_node(ResultRelInfo, targets)->ri_TrigDesc
								  : NULL;

	if (triggers == NULL)
		return false;
	for (int i = 1; i < triggers->numtriggers; i++)
		if (triggers->triggers[i].tgfoid != triggers->triggers[0].tgfoid)
			return false;
	return is_extension_function(triggers->triggers[0].tgfoid, "_sc_view_write");
}

static void
on_executor_start(QueryDesc *query, int flags)
{
	only_adds = only_adds && settings_allow_sharing() &&
				names_only_its_view(query->plannedstmt);
	next_executor_start_hook(query, flags);
	if (only_adds && query->operation == CMD_INSERT)
		only_adds = has_only_our_triggers(query->estate);
}

static bool
is_harmless_utility(const Node *statement)
{
	TransactionStmtKind kind;

	if (!IsA(statement, TransactionStmt))
		return IsA(statement, ExecuteStmt);

	/* After an error, ROLLBACK comes when the next transaction's record has begun. */
	kind = ((const TransactionStmt *) statement)->kind;
	return kind == TRANS_STMT_BEGIN || kind == TRANS_STMT_START ||
		   kind == TRANS_STMT_COMMIT || kind == TRANS_STMT_ROLLBACK;
}

static void
on_utility(PlannedStmt *planned, const char *text, bool read_only_tree,
		   ProcessUtilityContext context, ParamListInfo params,
		   QueryEnvironment *environment, DestReceiver *dest,
		   QueryCompletion *completion)
{
	bool harmless = is_harmless_utility(planned->utilityStmt);

	/* Twice, since a command such as CALL can end in another transaction. */
	only_adds = only_adds && harmless;
	next_utility_hook(planned, text, read_only_tree, context, params, environment, dest,
					  completion);
	only_adds = only_adds && harmless;
}

static void
on_object_access(ObjectAccessType access, Oid class, Oid object, int subobject,
				 void *arg)
{
	if (next_object_access_hook != NULL)
		next_object_access_hook(access, class, object, subobject, arg);
	if (only_adds && access == OAT_FUNCTION_EXECUTE)
		only_adds = is_extension_function(object, "sc_increment") ||
					func_volatile(object) != PROVOLATILE_VOLATILE;
}

/*
 * A SERIALIZABLE transaction that has read nothing conflicts only with the readers of what
 * it writes, and a SERIALIZABLE leader gets those conflicts in its place.  With no read
 * and no write of its own, the member cannot fail to serialize.
 */
static bool
has_read_nothing(void)
{
	SERIALIZABLEXACT *transaction = ShareSerializableXact();
	bool no_locks;

	/* A split of an index page moves other transactions' locks. */
	LWLockAcquire(SerializablePredicateListLock, LW_SHARED);
	no_locks = transaction != NULL && holds_no_predicate_lock(transaction);
	LWLockRelease(SerializablePredicateListLock);
	return no_locks;
}

/* Ask once, at its commit. */
bool
transaction_may_share(void)
{
	bool may_share =
		only_adds && settings_allow_sharing() &&
		!TransactionIdIsValid(GetTopTransactionIdIfAny()) &&
		(!IsolationIsSerializable() || has_read_nothing()) &&
		/* ON COMMIT DELETE ROWS is due even if a statement was only parsed. */
		(MyXactFlags & XACT_FLAGS_ACCESSEDTEMPNAMESPACE) == 0 &&
		/* Its commit record has to name the origin, and advance it. */
		replorigin_session_origin == InvalidRepOriginId &&
		/* A worker or a procedure can do things that no hook sees. */
		MyBackendType == B_BACKEND && !SPI_inside_nonatomic_context();

	/* The hooks need not look at the statements of the write itself. */
	only_adds = false;
	return may_share;
}

void
eligible_at_xact_end(void)
{
	only_adds = true;
}

void
share_init(void)
{
	DefineCustomBoolVariable(
		"sharded_counter.share_commits",
		"Lets transactions that only add to a counter share one write and one commit.",
		NULL, &share_commits, true, PGC_USERSET, SETTING_FLAGS, NULL, NULL, NULL);

	next_executor_start_hook =
		ExecutorStart_hook != NULL ? ExecutorStart_hook : standard_ExecutorStart;
	ExecutorStart_hook = on_executor_start;
	next_utility_hook =
		ProcessUtility_hook != NULL ? ProcessUtility_hook : standard_ProcessUtility;
	ProcessUtility_hook = on_utility;
	next_object_access_hook = object_access_hook;
	object_access_hook = on_object_access;
}
