/*
 * start_asan.c
 *		Lets the sanitizers work in a server that was built without them.
 */
#include "postgres.h"

#include "utils/memutils.h"

/*
 * An AllocSet gives a chunk a block of its own if four would not fit into its
 * largest block.  These are the least sizes that leave a shared class of 8
 * bytes, which palloc(0) needs.  A server that checks its contexts wants more,
 * and wipes freed memory itself.
 */
#if defined(MEMORY_CONTEXT_CHECKING)
#define BLOCK_SIZE 1024
#elif PG_VERSION_NUM >= 160000
#define BLOCK_SIZE 104
#else
#define BLOCK_SIZE 136
#endif

/* The server's children, such as a shell, load this library too. */
#pragma weak AllocSetContextCreateInternal

/*
 * The extension is compiled to create its contexts here.  Their chunks come
 * from malloc, which ASan watches.  The block that survives a reset has no
 * room, and a deleted context of this size is not kept for reuse.
 */
MemoryContext
create_watched_context(MemoryContext parent, const char *name, Size min_size,
					   Size first_block, Size largest_block)
{
	return AllocSetContextCreateInternal(parent, name, BLOCK_SIZE, BLOCK_SIZE,
										 BLOCK_SIZE);
}

/* NOLINTBEGIN(bugprone-reserved-identifier) */
extern void __asan_init(void);

/*
 * Left alone ASan starts on the first intercepted call, and a packaged postgres
 * hangs there.  Linked with -z initfirst, this runs before any other library.
 */
__attribute__((constructor)) static void
start_asan(void)
{
	__asan_init();
}

/* UBSan reads /proc/self/environ late, when the process title has overwritten it. */
const char *
__ubsan_default_options(void)
{
	const char *options = getenv("UBSAN_OPTIONS");

	return options != NULL ? options : "";
}
/* NOLINTEND(bugprone-reserved-identifier) */
