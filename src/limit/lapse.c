/*
 * lapse.c
 *		Telling the upkeep worker when a limit's rows will next need sweeping.
 */
#include "postgres.h"

#include "utils/timestamp.h"

#include "limit/limit.h"
#include "write/changes.h"

/* What is listed may turn out to be in use, and is then looked at again this much later. */
#define RETRY_USECS USECS_PER_MINUTE

/* For each row that a sweep reads: has its time come?  Asks for the next sweep as well. */
bool
is_due_for_sweep(TimestampTz time)
{
	TimestampTz now = GetCurrentTimestamp();

	note_lapse(time > now ? time : now + RETRY_USECS);
	return time <= now;
}
