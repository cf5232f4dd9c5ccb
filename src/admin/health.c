/*
 * health.c
 *		Noticing a counter that its owner has broken.
 *
 * What goes over every counter, sc_status and sc_compact(), must not fail for
 * everybody because of one.
 */
#include "postgres.h"

#include "access/xact.h"
#include "utils/resowner.h"

#include "admin/admin.h"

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

/* Runs an action in a subtransaction.  If it fails, undoes it and returns the error. */
ErrorData *
attempt_on_counter(void (*action)(Oid view), Oid view)
{
	MemoryContext context = CurrentMemoryContext;
	ResourceOwner owner = CurrentResourceOwner;
	ErrorData *volatile failure = NULL;

	BeginInternalSubTransaction(NULL);
	PG_TRY();
	{
		action(view);
		ReleaseCurrentSubTransaction();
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
examine(Oid view)
{
	CounterTable *table = counter_try_open(view, AccessShareLock);

	if (table != NULL)
		table_prepare_for_writes(table);
}

/* Why the counter cannot be used, or NULL if it can or is gone */
const char *
counter_fault(Oid view)
{
	ErrorData *failure = attempt_on_counter(examine, view);

	if (failure == NULL)
		return NULL;
	if (!error_is_lasting(failure))
		ReThrowError(failure);
	return failure->message;
}
