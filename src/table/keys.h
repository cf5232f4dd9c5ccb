/*
 * keys.h
 *		How keys compare and hash, which may be by a user's functions.
 */
#ifndef SC_KEYS_H
#define SC_KEYS_H

#include "support/role.h"
#include "table/table.h"

typedef struct KeyGuard
{
	KeyOps *keys; /* NULL if they run no user's code */
	SavedRole saved;
} KeyGuard;

extern void describe_key(KeyOps *ops, Relation index, int position,
						 const Column *column);

extern KeyGuard guard_user_code(const CounterTable *table);

/* key_compare, key_hash and bucket scans do this for themselves. */
static inline KeyGuard
guard_keys(const CounterTable *table)
{
	return unlikely(table->keys_run_user_code) ? guard_user_code(table)
											   : (KeyGuard){NULL};
}

static inline void
unguard_keys(KeyGuard guard)
{
	if (likely(guard.keys == NULL))
		return;
	guard.keys->are_running = false;
	leave_counter(&guard.saved);
}

#endif /* SC_KEYS_H */
