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

extern void changes_at_xact_end(void);
extern void changes_at_subxact_end(bool committed, SubTransactionId subxact);
extern void note_change(const CounterTable *table);
extern bool changed_since(const CounterTable *table, CommandId command);
extern const ChangeWatch *watch_changes(const CounterTable *table, bool with_deltas);

/* For the upkeep worker */
extern bool any_counter_changed(void);
extern void note_unsettled_key(void);
extern void note_row_read(const CounterTable *table, int32 bucket);
extern bool any_key_unsettled(void);
extern void note_lapse(TimestampTz at);
extern TimestampTz earliest_lapse(void);

#endif /* SC_CHANGES_H */
