/*
 * subtransaction.c
 *		Work that may fail without failing its caller.
 */
#include "postgres.h"

#include "access/xact.h"
#include "utils/resowner.h"

#include "support/subtransaction.h"

typedef struct RelationAction
{
	void (*function)(Oid relid);
	Oid relid;
} RelationAction;

/* Would trying again later fail in the same way? */
bool
error_is_lasting(const ErrorData *error)
{
	int category = ERRCODE_TO_CATEGORY(error->sqlerrcode);

	return category != ERRCODE_OPERATOR_INTERVENTION &&
		   category != ERRCODE_TRANSACTION_ROLLBACK &&
		   category != ERRCODE_INSUFFICIENT_RESOURCES &&
		   error->sqlerrcode != ERRCODE_LOCK_NOT_AVAILABLE;
}

/* Runs an action in a subtransaction, and returns its error or NULL.  Only a success can be kept. */
ErrorData *
try_in_subtransaction(void (*action)(void *arg), void *arg, bool keep)
{
	MemoryContext context = CurrentMemoryContext;
	ResourceOwner owner = CurrentResourceOwner;
	ErrorData *volatile failure = NULL;

	BeginInternalSubTransaction(NULL);
	PG_TRY();
	{
		action(arg);
		if (keep)
			ReleaseCurrentSubTransaction();
		else
			RollbackAndReleaseCurrentSubTransaction();
	}
	PG_CATCH();
	{
		MemoryContextSwitchTo(context);
		failure = CopyErrorData();
		FlushErrorState();
		RollbackAndReleaseCurrentSubTransaction();
	}
	PG_END_TRY();
	MemoryContextSwitchTo(context);
	CurrentResourceOwner = owner;
	return failure;
}

static void
act_on_relation(void *arg)
{
	const RelationAction *action = arg;

	action->function(action->relid);
}

ErrorData *
try_on_relation(void (*action)(Oid relid), Oid relid)
{
	return try_in_subtransaction(act_on_relation, &(RelationAction){action, relid},
								 true);
}
