/*
 * attempt.c
 *		Work on a counter that may fail, as when its owner has broken it.
 *
 * What goes over every counter, sc_status and sc_compact(), must not fail for
 * everybody because of one.
 */
#include "postgres.h"

#include "access/xact.h"
#include "utils/resowner.h"

#include "admin/admin.h"

typedef struct CounterAction
{
	void (*function)(Oid view);
	Oid view;
} CounterAction;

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
attempt(void (*action)(void *arg), void *arg, bool keep)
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
act_on_counter(void *arg)
{
	const CounterAction *action = arg;

	action->function(action->view);
}

ErrorData *
attempt_on_counter(void (*action)(Oid view), Oid view)
{
	return attempt(act_on_counter, &(CounterAction){action, view}, true);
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
