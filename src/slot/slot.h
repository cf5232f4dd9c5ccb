/*
 * slot.h
 *		Slots: a limit on the work that is in flight.
 *
 * A slot is a key of the counter, and is one row unless two transactions change it
 * at once.  Then the second adds a row, so as not to wait.  The slot is held until the
 * latest expiry of its rows, unless one of them says that it is released.
 */
#ifndef SC_SLOT_H
#define SC_SLOT_H

#include "limit/limit.h"
#include "table/kind.h"
#include "write/claim.h"

/* The positions in a row of sc_slot_buckets */
enum
{
	SLOT_KEY,
	SLOT_ACQUIRED_AT, /* later for each new slot of a key */
	SLOT_ID,
	SLOT_KEY_COLUMNS,
	SLOT_EXPIRES_AT = SLOT_KEY_COLUMNS,
	SLOT_RELEASED,
	SLOT_OLDEST_HELD,
	SLOT_COLUMNS
};

/* All the slots of one key at one moment, under the key's brief lock */
typedef struct Pool
{
	CounterTable *table;
	Claim lock;
	Snapshot snapshot;
	TimestampTz now;
} Pool;

/* What the row versions of one slot say */
typedef struct Slot
{
	NullableDatum key[SLOT_KEY_COLUMNS];
	List *buckets;			 /* of its firm rows */
	TimestampTz expires_at;	 /* the latest of the firm and the open ones */
	TimestampTz oldest_held; /* no slot that was acquired earlier can be held again */
	bool is_released;		 /* by a firm row */
	bool is_in_use;			 /* another transaction is changing it */
	bool is_being_released;	 /* by an open row */
	bool will_have_row;		 /* if every open change commits */
	bool could_be_held;		 /* now, or after any rollback, our own included */
} Slot;

/* pool.c */
extern void pool_begin(Pool *pool, CounterTable *table, NullableDatum key);
extern void pool_end(Pool *pool);
extern List *recent_slots(const Pool *pool, NullableDatum key);
extern bool is_passed_over(const Pool *pool, const Slot *slot);
extern Slot *read_slot(const Pool *pool, const NullableDatum *key);
extern bool find_slot_key(CounterTable *table, Datum id, NullableDatum *key);

/* change.c */
extern Verdict slot_acquire(CounterTable *table, NullableDatum key, int32 limit,
							Span lifetime, NullableDatum *id);
extern bool slot_renew(CounterTable *table, Datum id, Span lifetime);
extern bool slot_release(CounterTable *table, Datum id);
extern int slot_sweep(CounterTable *table, const NullableDatum *key);

/* slot.c */
extern const CounterKind slot_kind;

/* Does it count against the limit? */
static inline bool
is_held(const Pool *pool, const Slot *slot)
{
	return !slot->is_released && slot->expires_at > pool->now;
}

#endif /* SC_SLOT_H */
