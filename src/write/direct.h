/*
 * direct.h
 *		Updating a claimed row without a statement.
 */
#ifndef SC_DIRECT_H
#define SC_DIRECT_H

#include "write/upsert.h"

extern bool can_update_directly(CounterTable *table, const BucketWrite *write);
extern bool update_directly(CounterTable *table, BucketWrite *write);

#endif /* SC_DIRECT_H */
