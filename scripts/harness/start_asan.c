/*
 * start_asan.c
 *		Lets the sanitizers work in a server that was built without them.
 */
#include <stdlib.h>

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
