/*
 * changes.h
 *		When this transaction last changed each counter, other than by adding.
 */
#ifndef SC_CHANGES_H
#define SC_CHANGES_H

#include "table/table.h"

extern void changes_at_xact_end(void);
extern void note_change(const CounterTable *table);
extern bool changed_since(const CounterTable *table, CommandId command);

#endif /* SC_CHANGES_H */
