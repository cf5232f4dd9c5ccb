/*
 * changes.h
 *		When this transaction last changed each counter, other than by adding.
 */
#ifndef SC_CHANGES_H
#define SC_CHANGES_H

#include "datatype/timestamp.h"
#include "lib/ilist.h"

#include "table/table.h"

/* Tells whether a rollback has undone a change that was made before the watch began */
typedef struct ChangeWatch
{
	bool undone;
	SubTransactionId subxact;
	dlist_node link;
	MemoryContextCallback end;
} ChangeWatch;

/* A prime, so that tables whose OIDs are evenly spaced get different bits */
#define LEAF_SET_BITS 509

/* A set of tables of fixed size.  It can seem to have some that were never added. */
typedef struct LeafSet
{
	uint64 words[LEAF_SET_BITS / 64 + 1];
} LeafSet;

extern void changes_at_xact_end(void);
extern void changes_at_subxact_end(bool committed, SubTransactionId subxact);
extern void note_change(const CounterTable *table);
extern void note_writing(Oid leaf);
extern bool is_being_written(Oid leaf);
extern bool changed_since(const CounterTable *table, CommandId command);
extern bool any_counter_changed_since(CommandId command);
extern const ChangeWatch *watch_changes(const CounterTable *table, bool with_deltas);

/* For the upkeep worker */
extern void note_spare_rows(Oid leaf);
extern const LeafSet *leaves_with_spare_rows(void);
extern void note_unsettled_key(void);
extern void note_row_read(const CounterTable *table, int32 bucket);
extern bool any_key_unsettled(void);
extern void note_lapse(TimestampTz at);
extern TimestampTz earliest_lapse(void);

static inline bool
leaf_set_has(const LeafSet *set, Oid leaf)
{
	return (set->words[leaf % LEAF_SET_BITS / 64] >> (leaf % LEAF_SET_BITS % 64) & 1) !=
		   0;
}

static inline void
leaf_set_add(LeafSet *set, Oid leaf)
{
	set->words[leaf % LEAF_SET_BITS / 64] |= UINT64CONST(1)
											 << (leaf % LEAF_SET_BITS % 64);
}

/* Returns whether the first set has grown. */
static inline bool
leaf_set_add_all(LeafSet *set, const LeafSet *other)
{
	uint64 added = 0;

	for (size_t i = 0; i < lengthof(set->words); i++)
	{
		added |= other->words[i] & ~set->words[i];
		set->words[i] |= other->words[i];
	}
	return added != 0;
}

#endif /* SC_CHANGES_H */
