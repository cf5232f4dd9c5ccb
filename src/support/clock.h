/*
 * clock.h
 *		A clock for measuring waits.
 */
#ifndef SC_CLOCK_H
#define SC_CLOCK_H

#include "portability/instr_time.h"

/* In microseconds.  It is the same in all processes, and is never set back. */
static inline int64
monotonic_time(void)
{
	instr_time now;

	INSTR_TIME_SET_CURRENT(now);
	return (int64) INSTR_TIME_GET_MICROSEC(now);
}

#endif /* SC_CLOCK_H */
