/*
 * shared_memory.h
 *		Shared memory for a library that need not be preloaded.
 */
#ifndef SC_SHARED_MEMORY_H
#define SC_SHARED_MEMORY_H

#include "datatype/timestamp.h"

/* A segment of shared memory.  Keep it in a static variable, with the first two fields set. */
typedef struct SharedMemory
{
	/* A library of another version may be running too, so change it with the layout. */
	const char *name;
	void (*set_up)(void *address);

	void *address;
	TimestampTz failed_at;
} SharedMemory;

extern void *attach_shared_memory(SharedMemory *memory, Size size);

#endif /* SC_SHARED_MEMORY_H */
