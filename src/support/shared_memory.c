/*
 * shared_memory.c
 *		Shared memory for a library that need not be preloaded.
 *
 * The first backend to ask creates a dynamic segment, which lasts until the
 * server stops or restarts after a crash.  Those who use one must be able to do
 * without it, so failing to get it is no error.
 */
#include "postgres.h"

#include "storage/dsm.h"
#include "storage/lwlock.h"
#include "storage/shmem.h"
#include "utils/resowner.h"
#include "utils/timestamp.h"
#include "utils/wait_event.h"

#include "compat.h"
#include "support/shared_memory.h"

#define RETRY_MS 60000

#if HAS_DSM_REGISTRY
#include "storage/dsm_registry.h"
#else
/* The handle fits in the room that PostgreSQL leaves spare in its main segment. */
static void *
GetNamedDSMSegment(const char *name, size_t size, void (*set_up)(void *), bool *found)
{
	dsm_handle *handle;
	dsm_segment *segment;

	LWLockAcquire(AddinShmemInitLock, LW_EXCLUSIVE);
	handle = ShmemInitStruct(name, sizeof(dsm_handle), found);
	if (!*found)
		*handle = DSM_HANDLE_INVALID;

	if (*handle == DSM_HANDLE_INVALID)
	{
		segment = dsm_create(size, 0);
		set_up(dsm_segment_address(segment));
		dsm_pin_segment(segment);
		*handle = dsm_segment_handle(segment);
	}
	else if ((segment = dsm_attach(*handle)) == NULL)
		elog(ERROR, "could not map dynamic shared memory segment");
	dsm_pin_mapping(segment);
	LWLockRelease(AddinShmemInitLock);
	return dsm_segment_address(segment);
}
#endif

/*
 * NULL if it cannot be had just now.  The caller holds no lightweight lock.
 *
 * This is called inside COMMIT, where a subtransaction cannot be rolled back.
 * None is needed: with no resource owner, an error leaves only its locks behind.
 */
void *
attach_shared_memory(SharedMemory *memory, Size size)
{
	MemoryContext context = CurrentMemoryContext;
	ResourceOwner owner = CurrentResourceOwner;
	ErrorData *volatile failure = NULL;
	bool found;

	if (memory->address != NULL ||
		(memory->failed_at != 0 &&
		 !TimestampDifferenceExceeds(memory->failed_at, GetCurrentTimestamp(),
									 RETRY_MS)))
		return memory->address;

	CurrentResourceOwner = NULL;
	PG_TRY();
	{
		memory->address =
			GetNamedDSMSegment(memory->name, size, memory->set_up, &found);
	}
	PG_CATCH();
	{
		CurrentResourceOwner = owner;
		if (geterrcode() == ERRCODE_QUERY_CANCELED)
			PG_RE_THROW();
		LWLockReleaseAll();
		pgstat_report_wait_end();
		MemoryContextSwitchTo(context);
		failure = CopyErrorData();
		FlushErrorState();
	}
	PG_END_TRY();
	CurrentResourceOwner = owner;

	if (failure != NULL)
	{
		memory->failed_at = GetCurrentTimestamp();
		ereport(LOG_SERVER_ONLY, errcode(failure->sqlerrcode),
				errmsg("doing without shared memory \"%s\": %s", memory->name,
					   failure->message));
	}
	return memory->address;
}
