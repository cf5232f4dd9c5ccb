/*
 * privileges.c
 *		Who may do what to a counter.
 *
 * Callers are checked against the counter's view, never its bucket table, which
 * is read and written with its owner's rights (role.c).
 */
#include "postgres.h"

#include "catalog/objectaddress.h"
#include "catalog/pg_class.h"
#include "miscadmin.h"
#include "utils/lsyscache.h"

#include "support/role.h"
#include "table/privileges.h"

bool
counter_has_privilege(Oid view, AclMode privilege)
{
	return pg_class_aclcheck(view, GetUserId(), privilege) == ACLCHECK_OK ||
		   (privilege != ACL_DELETE &&
			pg_attribute_aclcheck_all(view, GetUserId(), privilege, ACLMASK_ALL) ==
				ACLCHECK_OK);
}

void
counter_check_privilege(Oid view, AclMode privilege)
{
	if (!counter_has_privilege(view, privilege))
		aclcheck_error(ACLCHECK_NO_PRIV, OBJECT_VIEW, get_rel_name(view));
}

void
check_owner(Oid relid)
{
	if (!owns_relation(relid, GetUserId()))
		aclcheck_error(ACLCHECK_NOT_OWNER, get_relkind_objtype(get_rel_relkind(relid)),
					   get_rel_name(relid));
}

/* Every call that changes a counter starts here. */
void
check_can_write(const char *command)
{
	PreventCommandIfReadOnly(command);
	PreventCommandIfParallelMode(command);
	if (inside_counter())
		ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
				errmsg("cannot change a counter from a function that a counter calls"));
}
