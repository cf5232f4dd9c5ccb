/*
 * cursors.h
 *		The moment that a function sees when a cursor calls it.
 */
#ifndef SC_CURSORS_H
#define SC_CURSORS_H

#include "utils/snapshot.h"

#include "write/pending.h"

extern void cursors_init(void);
extern void overtake_cursors(void);
extern const PendingSnapshot *deltas_of_cursor(Snapshot snapshot);

#endif /* SC_CURSORS_H */
