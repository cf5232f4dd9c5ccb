/*
 * stats.h
 *		The type sc_stats, unpacked.
 */
#ifndef SC_STATS_H
#define SC_STATS_H

#include "fmgr.h"

/* Of the stored and the binary form.  Every later release must read this one. */
#define STATS_VERSION 1

typedef enum StatsField
{
	STATS_SUM,
	STATS_SQUARES,
	STATS_MIN,
	STATS_MAX,
	STATS_FIELDS
} StatsField;

typedef struct Stats
{
	int64 count;				/* at least 1 */
	Datum fields[STATS_FIELDS]; /* numerics */
} Stats;

extern Stats stats_unpack(Datum stored);
extern Datum stats_pack(const Stats *stats);
extern bool is_finite_numeric(Datum number);

#endif /* SC_STATS_H */
