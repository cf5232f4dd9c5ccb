/*
 * reservations.h
 *		The table sc_quota_reservations.
 */
#ifndef SC_RESERVATIONS_H
#define SC_RESERVATIONS_H

#include "quota/quota.h"

/* A reservation can be settled for this long after it expires. */
#define GRACE_USECS USECS_PER_DAY

typedef struct Reservation
{
	NullableDatum key[QUOTA_KEY_COLUMNS]; /* valid until the scan moves on */
	TimestampTz resets_at;				  /* the end of its period */
	TimestampTz expires_at;
	int64 amount;
	bool released; /* its amount is no longer in the quota's rows */
	int32 node;	   /* the only one that may change it */
	ItemPointerData tid;
} Reservation;

typedef struct Reservations
{
	Relation heap;
	int ncolumns;
	Relation index;
	IndexScanDesc scan;
	Snapshot snapshot;
	const NullableDatum *time_zone; /* if the scan wants only one; it is in no index */
	TupleTableSlot *slot;
	Reservation found;
} Reservations;

extern void reservations_open(Reservations *reservations, const CounterTable *table,
							  LOCKMODE lockmode);
extern void reservations_close(Reservations *reservations);

/* Scans come in the order of quota, then those not released, then expiry. */
extern void seek_all(Reservations *reservations, Snapshot snapshot);
extern void seek_id(Reservations *reservations, Snapshot snapshot, Datum id);
extern void seek_expiring(Reservations *reservations, Snapshot snapshot,
						  const NullableDatum *key, bool released, TimestampTz after,
						  TimestampTz until);
extern bool next_reservation(Reservations *reservations);
extern bool lock_reservation(Reservations *reservations, bool wait);

extern Datum insert_reservation(Reservations *reservations,
								const Reservation *reservation);
extern List *add_found_tid(const Reservations *reservations, List *tids);
extern void delete_reservations(Reservations *reservations, List *tids);

extern void sum_reservations(Reservations *reservations, Period period, int64 *by_age);
extern int release_reservations(Reservations *reservations, const Quota *quota,
								bool wait, Usage *change);

static inline int32
own_node(void)
{
	return first_own_bucket() / BUCKETS_PER_NODE;
}

#endif /* SC_RESERVATIONS_H */
