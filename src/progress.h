/*
 * progress.h
 *		Notices from long runs.  Short runs stay silent.
 */
#ifndef SC_PROGRESS_H
#define SC_PROGRESS_H

#include "utils/timestamp.h"

#define PROGRESS_INTERVAL_MS 2000

typedef struct Progress
{
	TimestampTz last_report;
} Progress;

static inline void
progress_start(Progress *progress)
{
	progress->last_report = GetCurrentTimestamp();
}

/* If this is true, the caller reports. */
static inline bool
progress_is_due(Progress *progress)
{
	TimestampTz now = GetCurrentTimestamp();

	if (!TimestampDifferenceExceeds(progress->last_report, now, PROGRESS_INTERVAL_MS))
		return false;
	progress->last_report = now;
	return true;
}

#endif /* SC_PROGRESS_H */
