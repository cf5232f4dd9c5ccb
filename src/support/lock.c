/*
 * lock.c
 *		Locks that last as long as the work that they protect.
 *
 * A lock belongs to the current resource owner.  In a cursor that is the
 * cursor's own, which a failed FETCH releases, while the deltas that its
 * earlier FETCHes added stay pending.  The locks here belong to the current
 * (sub)transaction instead, so they go exactly when its work does.
 *
 * After an error, aborting restores CurrentResourceOwner.
 */
#include "postgres.h"

#include "storage/lmgr.h"
#include "utils/resowner.h"

#include "support/lock.h"

void
lock_relation_until_end(Oid relid, LOCKMODE lockmode)
{
	ResourceOwner caller = CurrentResourceOwner;

	CurrentResourceOwner = CurTransactionResourceOwner;
	LockRelationOid(relid, lockmode);
	CurrentResourceOwner = caller;
}

/* False if the lock is not free, and we were not to wait. */
bool
lock_until_end(const LOCKTAG *tag, LOCKMODE lockmode, bool wait)
{
	ResourceOwner caller = CurrentResourceOwner;
	LockAcquireResult result;

	CurrentResourceOwner = CurTransactionResourceOwner;
	result = LockAcquire(tag, lockmode, false, !wait);
	CurrentResourceOwner = caller;
	return result != LOCKACQUIRE_NOT_AVAIL;
}

/* Gives back what lock_until_end has just taken. */
void
unlock_before_end(const LOCKTAG *tag, LOCKMODE lockmode)
{
	ResourceOwner caller = CurrentResourceOwner;

	CurrentResourceOwner = CurTransactionResourceOwner;
	LockRelease(tag, lockmode, false);
	CurrentResourceOwner = caller;
}
