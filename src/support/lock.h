/*
 * lock.h
 *		Locks that last as long as the work that they protect.
 */
#ifndef SC_LOCK_H
#define SC_LOCK_H

#include "storage/lock.h"

extern void lock_relation_until_end(Oid relid, LOCKMODE lockmode);
extern bool lock_until_end(const LOCKTAG *tag, LOCKMODE lockmode, bool wait);
extern void unlock_before_end(const LOCKTAG *tag, LOCKMODE lockmode);

#endif /* SC_LOCK_H */
