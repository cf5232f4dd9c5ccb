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
	bool (*must_stop)(void); /* for a run that gives way to others; else NULL */
	bool stopped;
} Progress;

static inline void
progress_start(Progress *progress)
{
	*progress = (Progress){.last_report = GetCurrentTimestamp()};
}

static inline bool
progress_must_stop(Progress *progress)
{
	if (!progress->stopped && progress->must_stop != NULL)
		progress->stopped = progress->must_stop();
	return progress->stopped;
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
