/*
 * key_list.h
 *		A list of keys that is written once, read once, and outlasts transactions.
 */
#ifndef SC_KEY_LIST_H
#define SC_KEY_LIST_H

#include "table/table.h"

typedef struct KeyList KeyList;

extern KeyList *key_list_begin(void);
extern void key_list_add(KeyList *list, const CounterTable *table,
						 const NullableDatum *key);
extern bool key_list_fits(const KeyList *list, const CounterTable *table);
extern bool key_list_next(KeyList *list, NullableDatum *key);
extern void key_list_end(KeyList *list);

#endif /* SC_KEY_LIST_H */
