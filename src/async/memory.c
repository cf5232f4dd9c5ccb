/*
 * memory.c
 *		The one fixed area of shared memory that the queues of all databases share.
 */
#include "postgres.h"

#include "port/pg_bitutils.h"
#include "storage/ipc.h"
#include "storage/shmem.h"
#include "utils/guc.h"
#include "utils/memutils.h"

#include "async/memory.h"

#define SHARED_NAME "sharded_counter"

/* Queues beyond one for each possible worker, which keep idle databases' figures */
#define SPARE_QUEUES 64

/* About two short keys */
#define BYTES_PER_CHAIN 256

typedef struct Directory
{
	LWLockPadded *locks;
	Queue queues[FLEXIBLE_ARRAY_MEMBER];
} Directory;

QueueMemory queue_memory;

static int async_memory = 16 * 1024;
static void (*fill_new_memory)(void);
static shmem_request_hook_type next_request_hook;
static shmem_startup_hook_type next_startup_hook;

/* Returns the size of the shared memory, and points into it if it is given. */
static Size
lay_out(char *base)
{
	Size memory = (Size) async_memory * 1024;
	Size chains_at;
	Size area_at;

	queue_memory.nqueues = max_worker_processes + SPARE_QUEUES;
	queue_memory.chains_per_stripe =
		pg_prevpower2_32((uint32) (memory / NUM_STRIPES / BYTES_PER_CHAIN));
	chains_at = MAXALIGN(sizeof(Directory) + queue_memory.nqueues * sizeof(Queue));
	area_at =
		chains_at + sizeof(slist_head) * NUM_STRIPES * queue_memory.chains_per_stripe;
	if (base != NULL)
	{
		queue_memory.queues = ((Directory *) base)->queues;
		queue_memory.chains = (slist_head *) (base + chains_at);
		queue_memory.area = base + area_at;
	}
	return area_at + memory;
}

static void
request_memory(void)
{
	if (next_request_hook != NULL)
		next_request_hook();
	RequestAddinShmemSpace(lay_out(NULL));
	RequestNamedLWLockTranche(SHARED_NAME, NUM_STRIPES + 1);
}

/* Finds the shared memory, or in the postmaster makes it. */
static void
set_up_memory(void)
{
	Size memory = (Size) async_memory * 1024;
	Directory *directory;
	bool found;

	if (next_startup_hook != NULL)
		next_startup_hook();

	LWLockAcquire(AddinShmemInitLock, LW_EXCLUSIVE);
	directory = ShmemInitStruct(SHARED_NAME, lay_out(NULL), &found);
	lay_out((char *) directory);
	if (!found)
	{
		memset(directory, 0, (char *) queue_memory.area - (char *) directory);
		directory->locks = GetNamedLWLockTranche(SHARED_NAME);
		queue_memory.keys = dsa_create_in_place(queue_memory.area, memory,
												directory->locks->lock.tranche, NULL);
		dsa_pin(queue_memory.keys);
		/* It never grows, so its addresses are the same in every process. */
		dsa_set_size_limit(queue_memory.keys, memory);
	}
	queue_memory.locks = directory->locks;
	LWLockRelease(AddinShmemInitLock);

	if (!found)
	{
		fill_new_memory();
		dsa_detach(queue_memory.keys);
		queue_memory.keys = NULL;
	}
}

/* Only while the library is being preloaded.  The postmaster calls load on each new memory. */
void
queue_init(void (*load)(void))
{
	fill_new_memory = load;
	DefineCustomIntVariable(
		"sharded_counter.async_memory",
		"Sets the shared memory for asynchronous increments that are not yet written.",
		NULL, &async_memory, 16 * 1024, 1024, 1024 * 1024, PGC_POSTMASTER, GUC_UNIT_KB,
		NULL, NULL, NULL);
	next_request_hook = shmem_request_hook;
	shmem_request_hook = request_memory;
	next_startup_hook = shmem_startup_hook;
	shmem_startup_hook = set_up_memory;
}

bool
queues_exist(void)
{
	return queue_memory.queues != NULL;
}

/* Comes before the first key that this process adds or frees. */
void
attach_keys(void)
{
	MemoryContext caller;

	if (likely(queue_memory.keys != NULL))
		return;
	caller = MemoryContextSwitchTo(TopMemoryContext);
	queue_memory.keys = dsa_attach_in_place(queue_memory.area, NULL);
	dsa_pin_mapping(queue_memory.keys);
	on_shmem_exit(dsa_on_shmem_exit_release_in_place,
				  PointerGetDatum(queue_memory.area));
	MemoryContextSwitchTo(caller);
}
