/*
 * keys.h
 *		How keys compare and hash, which may be by a user's functions.
 */
#ifndef SC_KEYS_H
#define SC_KEYS_H

#include "table/role.h"
#include "table/table.h"

typedef struct KeyGuard
{
	bool is_up;
	SavedRole saved;
} KeyGuard;

extern void describe_key(KeyOps *ops, Relation index, int position,
						 const Column *column);

/* key_compare, key_hash and bucket scans do this for themselves. */
static inline KeyGuard
guard_keys(const CounterTable *table)
{
	KeyGuard guard = {.is_up = table->keys_run_user_code};

	if (unlikely(guard.is_up))
		enter_counter(&guard.saved);
	return guard;
}

static inline void
unguard_keys(KeyGuard guard)
{
	if (unlikely(guard.is_up))
		leave_counter(&guard.saved);
}

#endif /* SC_KEYS_H */
