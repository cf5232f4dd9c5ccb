/*
 * privileges.h
 *		Who may do what to a counter.
 */
#ifndef SC_PRIVILEGES_H
#define SC_PRIVILEGES_H

#include "utils/acl.h"

#include "compat.h"

extern bool counter_has_privilege(Oid view, AclMode privilege);
extern void counter_check_privilege(Oid view, AclMode privilege);
extern void check_owner(Oid relid);
extern void check_can_write(const char *command);

#endif /* SC_PRIVILEGES_H */
