/*
 * spread.h
 *		Which bucket to try next.
 */
#ifndef SC_SPREAD_H
#define SC_SPREAD_H

#include "table/node.h"

typedef enum Spreading
{
	SPREAD_BY_CLOCK,
	SPREAD_NEVER /* take the lowest free bucket */
} Spreading;

/* The search for one key's bucket */
typedef struct Spread
{
	struct Heat *heat; /* NULL for SPREAD_NEVER */
	int32 first;	   /* the bucket of slot 0 */
	int width;
	int slot;
	int busy; /* buckets found busy at this width */
} Spread;

extern int clock_buckets;

extern void spread_init(void);
extern int32 spread_first(Spread *spread, Oid relid, uint32 key_hash,
						  Spreading spreading);
extern int32 spread_next(Spread *spread);
extern void spread_taken(const Spread *spread);

#endif /* SC_SPREAD_H */
